//! What every connection of a link is made with, and the link's timing.

use std::time::Duration;

use super::dial::Dialer;
use super::server::Mode;
use crate::clock::Time;
use crate::policy::backoff;

pub(in crate::redis) struct Settings {
    pub(in crate::redis) mode: Mode,
    pub(in crate::redis) dialer: Dialer,
    pub(in crate::redis) database: i64,
    pub(in crate::redis) key_prefix: String,
    pub(in crate::redis) command_timeout: Duration,
}

impl Settings {
    pub(super) fn connect_timeout(&self) -> Duration {
        (5 * self.command_timeout).max(Duration::from_secs(1))
    }
}

/// The time to the next heartbeat. Its jitter keeps instances from beating in step.
pub(in crate::redis) fn heartbeat() -> Duration {
    Duration::from_millis(fastrand::u64(400..=600))
}

/// Runs `connection` again whenever it ends, after a pause of 10 ms to half a second.
pub(super) async fn keep_redialling<F: Future<Output = ()>>(connection: impl Fn() -> F) {
    let from_the_start = || backoff(Duration::from_millis(10), Duration::from_millis(250));
    let mut pauses = from_the_start();
    loop {
        let started = Time::now();
        connection().await;
        if Time::now().since(started) > Duration::from_secs(1) {
            pauses = from_the_start();
        }
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
    }
}
