//! What every connection of a link is made with, and the link's timing.

use std::pin::pin;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::dial::{Dialer, within};
use super::fault::Fault;
use super::server::Mode;
use crate::clock::Time;
use crate::policy::backoff;

pub(in crate::redis) struct Settings {
    pub(in crate::redis) mode: Mode,
    pub(in crate::redis) dialer: Dialer,
    pub(in crate::redis) database: i64,
    pub(in crate::redis) key_prefix: String,
    pub(in crate::redis) command_timeout: Duration,
    /// When the next step of connecting should be answered, judging by those so far.
    pub(in crate::redis) next_step_due: Mutex<Option<Instant>>,
}

impl Settings {
    /// The limit on each step of connecting.
    pub(super) fn connect_timeout(&self) -> Duration {
        (5 * self.command_timeout).max(Duration::from_secs(1))
    }

    /// One round trip of a handshake.
    pub(super) async fn step<T>(
        &self,
        step: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let started = Instant::now();
        let answer = within(self.connect_timeout(), step).await?;
        let mut due = self.next_step_due.lock();
        *due = due.max(Some(Instant::now() + started.elapsed()));
        Ok(answer)
    }

    /// Waits until the deadline, and then until a step is a command timeout overdue.
    pub(super) async fn while_connecting<F: Future>(
        &self,
        mut deadline: Instant,
        connected: F,
    ) -> Option<F::Output> {
        let (mut connected, latest) = (pin!(connected), deadline + 5 * self.connect_timeout());
        loop {
            if let Ok(output) = timeout_at(deadline, &mut connected).await {
                return Some(output);
            }
            let overdue = (*self.next_step_due.lock())? + self.command_timeout;
            deadline = Some(overdue.min(latest)).filter(|later| *later > deadline)?;
        }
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
