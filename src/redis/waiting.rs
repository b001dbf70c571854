//! Waiting for another instance's lease: woken by its notice, or by a timer if it has died.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::envelope::Token;
use super::keys::Address;
use super::link::{Command, Fault};
use super::scripts;
use super::space::Space;
use crate::clock::{Time, deadline_after};

/// A lease that someone else holds.
pub(crate) struct Rival {
    pub(super) address: Address,
    pub(super) token: Token,
    pub(super) lapses_at: Time,
}

/// The fills that are waiting, by the suffix of each key that they wait for.
#[derive(Default)]
pub(super) struct Waiters(Mutex<HashMap<Vec<u8>, Vec<Arc<Notify>>>>);

struct Registration<'a> {
    waiters: &'a Waiters,
    suffixes: Vec<&'a [u8]>,
    bell: Arc<Notify>,
}

impl Waiters {
    pub(super) fn wake(&self, suffix: &[u8]) {
        let bells = self.0.lock().remove(suffix);
        bells.iter().flatten().for_each(|bell| bell.notify_one());
    }

    pub(super) fn wake_all(&self) {
        let bells = std::mem::take(&mut *self.0.lock());
        bells.values().flatten().for_each(|bell| bell.notify_one());
    }

    fn register<'a>(&'a self, suffixes: Vec<&'a [u8]>) -> Registration<'a> {
        let bell = Arc::new(Notify::new());
        let mut waiting = self.0.lock();
        for suffix in &suffixes {
            waiting.entry(suffix.to_vec()).or_default().push(bell.clone());
        }
        Registration { waiters: self, suffixes, bell }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut waiting = self.waiters.0.lock();
        for suffix in &self.suffixes {
            if let Some(bells) = waiting.get_mut(*suffix) {
                bells.retain(|bell| !Arc::ptr_eq(bell, &self.bell));
                if bells.is_empty() {
                    waiting.remove(*suffix);
                }
            }
        }
    }
}

impl Space {
    /// Returns when one of the leases may have ended, or at `until`.
    pub(crate) async fn wait_for(&self, rivals: &[Rival], until: Instant) -> Result<(), Fault> {
        // Registered before the holder is asked to publish, so that its notice cannot slip past.
        let registration = self
            .waiters
            .register(rivals.iter().map(|rival| self.names.suffix(&rival.address)).collect());
        let ask = |rival: &Rival| {
            Command::script(&scripts::WAIT, &rival.address.0).arg(rival.token.bytes())
        };
        for reply in self.run(&rivals.iter().map(ask).collect::<Vec<_>>()).await {
            match reply {
                Ok(reply) if !reply.is_yes() => return Ok(()),
                Ok(_) => {}
                // A Redis that refuses this write will refuse the holder's commit too.
                Err(fault) => return Err(fault),
            }
        }
        let first_lapse =
            rivals.iter().map(|rival| deadline_after(rival.lapses_at.since(Time::now())));
        let _ = tokio::time::timeout_at(
            first_lapse.fold(until, Instant::min),
            registration.bell.notified(),
        )
        .await;
        Ok(())
    }
}
