//! Waiting for another instance's lease: woken by its notice, or by a timer if it has died.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::envelope::Token;
use super::keys::Address;
use super::link::{Command, Fault};
use super::namespace::Namespace;
use super::scripts;
use crate::clock::{Time, deadline_after};

/// A lease that a peer holds.
pub(super) struct Holder {
    pub(super) address: Address,
    pub(super) token: Token,
    pub(super) lapses_at: Time,
}

/// The fills that are waiting, by the suffix of each key that they wait for.
#[derive(Default)]
pub(super) struct LeaseWaiters(Mutex<HashMap<Vec<u8>, Vec<Arc<Notify>>>>);

struct Registration<'a> {
    waiters: &'a LeaseWaiters,
    suffixes: Vec<&'a [u8]>,
    notify: Arc<Notify>,
}

impl LeaseWaiters {
    /// Returns when one of the leases may have ended, or at `until`.
    pub(super) async fn wait(
        &self,
        namespace: &Namespace,
        holders: &[&Holder],
        until: Instant,
    ) -> Result<(), Fault> {
        // Registered before the holder is asked to publish, so that its notice cannot slip past.
        let registration = self.register(
            holders.iter().map(|holder| namespace.names.suffix(&holder.address)).collect(),
        );
        let ask = |holder: &&Holder| {
            Command::script(&scripts::WAIT, &holder.address.0).arg(holder.token.bytes())
        };
        for reply in namespace.run(&holders.iter().map(ask).collect::<Vec<_>>()).await {
            match reply {
                Ok(reply) if !reply.is_yes() => return Ok(()),
                Ok(_) => {}
                // A Redis that refuses this write will refuse the holder's commit too.
                Err(fault) => return Err(fault),
            }
        }
        let first_lapse =
            holders.iter().map(|holder| deadline_after(holder.lapses_at.since(Time::now())));
        let _ = tokio::time::timeout_at(
            first_lapse.fold(until, Instant::min),
            registration.notify.notified(),
        )
        .await;
        Ok(())
    }

    pub(super) fn wake(&self, suffix: &[u8]) {
        let notifies = self.0.lock().remove(suffix);
        notifies.iter().flatten().for_each(|notify| notify.notify_one());
    }

    pub(super) fn wake_all(&self) {
        let notifies = std::mem::take(&mut *self.0.lock());
        notifies.values().flatten().for_each(|notify| notify.notify_one());
    }

    fn register<'a>(&'a self, suffixes: Vec<&'a [u8]>) -> Registration<'a> {
        let notify = Arc::new(Notify::new());
        let mut waiting = self.0.lock();
        for suffix in &suffixes {
            waiting.entry(suffix.to_vec()).or_default().push(notify.clone());
        }
        Registration { waiters: self, suffixes, notify }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut waiting = self.waiters.0.lock();
        for suffix in &self.suffixes {
            if let Some(notifies) = waiting.get_mut(*suffix) {
                notifies.retain(|notify| !Arc::ptr_eq(notify, &self.notify));
                if notifies.is_empty() {
                    waiting.remove(*suffix);
                }
            }
        }
    }
}
