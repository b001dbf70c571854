//! The caches on a link, and what the link tells them.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::{Mutex, ReentrantMutex};
use tokio::sync::watch;

use super::coverage::Coverage;
use super::node::ReplicationId;
use crate::error::Error;

/// These are called from the link's own tasks, and must not block.
pub(in crate::redis) trait Subscriber: Send + Sync {
    fn channel(&self) -> &Bytes;
    /// The key that it needs after a gap. The subscription avoids that key's primary, so that one
    /// dead shard does not take both.
    fn anchor(&self) -> &Bytes;
    fn message(&self, message: &[u8]);
    /// It hears notices from now on, and at least until then. Earlier ones may have been missed.
    fn subscribed(&self, coverage: Coverage);
    fn alive(&self, coverage: Coverage);
    fn lost(&self, cause: &Error);
    /// The link is making its first connection, or its first on a new runtime.
    fn restarted(&self);
    /// Called before any command reaches a primary whose history is new.
    fn primaries_changed(&self, lineages: &[ReplicationId]);
}

#[derive(Default)]
pub(super) struct Subscribers {
    state: Mutex<State>,
    /// Held from a change of state until all have heard of it, so that they hear in order.
    telling: ReentrantMutex<()>,
    pub(super) grown: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    listeners: Vec<Weak<dyn Subscriber>>,
    // For a listener that joins later.
    lineages: Vec<ReplicationId>,
    trouble: Option<Error>,
}

impl Subscribers {
    pub(super) fn add(&self, listener: &Arc<dyn Subscriber>) {
        let _telling = self.telling.lock();
        let mut state = self.state.lock();
        state.listeners.retain(|listener| listener.strong_count() > 0);
        state.listeners.push(Arc::downgrade(listener));
        let (lineages, trouble) = (state.lineages.clone(), state.trouble.clone());
        drop(state);
        listener.primaries_changed(&lineages);
        if let Some(cause) = trouble {
            listener.lost(&cause);
        }
        self.grown.send_replace(());
    }

    /// Returns how many remain.
    pub(super) fn remove(&self, listener: &dyn Subscriber) -> usize {
        let mut state = self.state.lock();
        state.listeners.retain(|other| {
            other.strong_count() > 0 && !std::ptr::addr_eq(other.as_ptr(), listener)
        });
        state.listeners.len()
    }

    pub(super) fn listeners(&self) -> Vec<Arc<dyn Subscriber>> {
        self.state.lock().listeners.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn restarted(&self) {
        let _telling = self.telling.lock();
        self.connected();
        self.listeners().iter().for_each(|listener| listener.restarted());
    }

    pub(super) fn connected(&self) {
        self.state.lock().trouble = None;
    }

    pub(super) fn lost(&self, cause: &Error) {
        let _telling = self.telling.lock();
        self.state.lock().trouble = Some(cause.clone());
        self.listeners().iter().for_each(|listener| listener.lost(cause));
    }

    /// Tells everyone if the histories that `current` finds are not those last told.
    pub(super) fn review_lineages(&self, current: impl FnOnce() -> Vec<ReplicationId>) {
        let _telling = self.telling.lock();
        let lineages = current();
        if std::mem::replace(&mut self.state.lock().lineages, lineages.clone()) != lineages {
            self.listeners().iter().for_each(|listener| listener.primaries_changed(&lineages));
        }
    }
}
