//! The caches on a link, and what the link tells them.
//!
//! All calls to subscribers are made under one lock, so they come in order. In particular, no
//! message from a history that has ended is delivered after `primaries_changed`.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use crossbeam_utils::atomic::AtomicCell;
use foldhash::HashMap;
use parking_lot::{Mutex, ReentrantMutex};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::coverage::Coverage;
use super::duplicates::{Duplicates, Source};
use super::layout::Layout;
use super::server::ReplicationId;
use crate::clock::Time;
use crate::error::Error;

/// These are called from the link's own tasks, and must not block.
pub(in crate::redis) trait Subscriber: Send + Sync {
    fn channel(&self) -> &Bytes;
    fn message(&self, message: &[u8]);
    /// A subscription has started. Earlier notices may have been missed.
    fn subscribed(&self, coverage: Coverage);
    /// Replaces the last coverage, which may have been longer.
    fn alive(&self, coverage: Coverage);
    /// No primary's notices reach it.
    fn lost(&self, cause: &Error);
    /// The link is making its first connection, or its first on a new runtime.
    fn restarted(&self);
    /// Called before any command reaches a primary whose history is new.
    fn primaries_changed(&self, current: &[ReplicationId]);
}

/// For each channel that a connection asked for: since when it is heard, or why it was refused.
pub(super) type Channels = HashMap<Bytes, Result<Instant, Error>>;

/// The subscription on one primary.
#[derive(Clone, Default)]
pub(super) enum SubscriptionState {
    #[default]
    Starting,
    Live {
        until: Time,
        channels: Arc<Channels>,
        history_ended: CancellationToken,
    },
    Down(Error),
}

impl SubscriptionState {
    pub(super) fn hears_everything(&self) -> bool {
        matches!(self, Self::Live { until, channels, .. }
            if Time::now() < *until && channels.values().all(Result::is_ok))
    }

    /// Since when and until when the channel is heard, or why it is not. `None` if not yet known.
    fn hears(&self, channel: &Bytes) -> Option<Result<(Instant, Time), Error>> {
        match self {
            Self::Live { until, channels, history_ended } if !history_ended.is_cancelled() => {
                Some(channels.get(channel)?.clone().map(|since| (since, *until)))
            }
            Self::Down(cause) => Some(Err(cause.clone())),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Subscribers {
    calling: ReentrantMutex<()>,
    /// Its receivers are woken when a subscriber comes or goes.
    by_channel: watch::Sender<HashMap<Bytes, Vec<Arc<Entry>>>>,
    announced: watch::Sender<Announced>,
    duplicates: Mutex<Duplicates>,
    update_requested: Notify,
}

pub(super) struct Entry {
    /// Weak, or the link would keep its own caches alive.
    subscriber: Weak<dyn Subscriber>,
    /// When `subscribed` was last called, unless it has been `lost` since.
    last_gap: AtomicCell<Option<Instant>>,
}

/// The histories that the subscribers have been told of.
#[derive(Default)]
struct Announced {
    layout: Layout<Option<ReplicationId>>,
    ids: Vec<ReplicationId>,
    /// Cancelled, and replaced, when any of them ends.
    history_ended: CancellationToken,
}

impl Subscribers {
    pub(super) fn add(&self, subscriber: &Arc<dyn Subscriber>) {
        let _calling = self.calling.lock();
        let entry =
            Entry { subscriber: Arc::downgrade(subscriber), last_gap: AtomicCell::new(None) };
        self.by_channel.send_modify(|all| {
            all.entry(subscriber.channel().clone()).or_default().push(Arc::new(entry));
        });
        let ids = self.announced.borrow().ids.clone();
        subscriber.primaries_changed(&ids);
        self.request_update();
    }

    /// Removes those that were dropped too. Returns whether any remain.
    pub(super) fn remove(&self, leaving: Option<&dyn Subscriber>) -> bool {
        let stays = |entry: &Arc<Entry>| {
            entry.subscriber.strong_count() > 0
                && leaving.is_none_or(|it| !std::ptr::addr_eq(entry.subscriber.as_ptr(), it))
        };
        self.by_channel.send_modify(|all| {
            all.retain(|_, entries| {
                entries.retain(stays);
                !entries.is_empty()
            });
        });
        !self.by_channel.borrow().is_empty()
    }

    /// The channels that are wanted, as the keys of a map.
    pub(super) fn channels(&self) -> watch::Receiver<HashMap<Bytes, Vec<Arc<Entry>>>> {
        self.by_channel.subscribe()
    }

    pub(super) fn restarted(&self) {
        let _calling = self.calling.lock();
        self.for_each(|entry, subscriber| {
            entry.last_gap.store(None);
            subscriber.restarted();
        });
    }

    /// The next update calls `subscribed`, though no subscription has started.
    pub(super) fn request_gap(&self) {
        self.for_each(|entry, _| entry.last_gap.store(None));
    }

    pub(super) fn replication_id(&self, key: &[u8]) -> Option<ReplicationId> {
        *self.announced.borrow().layout.owner(key)?
    }

    pub(super) fn is_announced(&self, id: ReplicationId) -> bool {
        self.announced.borrow().ids.contains(&id)
    }

    /// Returns a token that is cancelled when any primary's history ends.
    pub(super) async fn until_announced(&self, id: ReplicationId) -> CancellationToken {
        let mut announced = self.announced.subscribe();
        let found = announced.wait_for(|announced| announced.ids.contains(&id)).await;
        found.map(|announced| announced.history_ended.clone()).unwrap_or_default()
    }

    /// `copy_from` is given if other connections receive the same messages.
    pub(super) fn deliver(
        &self,
        channel: &[u8],
        message: &[u8],
        copy_from: Option<Source>,
        history_ended: &CancellationToken,
    ) {
        let _calling = self.calling.lock();
        let is_new =
            |source| self.duplicates.lock().is_new(source, channel, message, Instant::now());
        if !history_ended.is_cancelled() && copy_from.is_none_or(is_new) {
            let entries = self.by_channel.borrow().get(channel).cloned().unwrap_or_default();
            entries
                .iter()
                .filter_map(|entry| entry.subscriber.upgrade())
                .for_each(|it| it.message(message));
        }
    }

    pub(super) fn request_update(&self) {
        self.update_requested.notify_one();
    }

    pub(super) async fn update_requested(&self) {
        self.update_requested.notified().await;
    }

    /// Tells everyone how things stand. Returns how soon to call it again if nothing changes.
    pub(super) fn update(
        &self,
        subscriptions: &Layout<SubscriptionState>,
        histories: Layout<Option<ReplicationId>>,
        lookup_error: Option<&Error>,
        grace: Duration,
    ) -> Duration {
        let _calling = self.calling.lock();
        self.announce(histories);
        let mut wait = Duration::MAX;
        self.for_each(|entry, subscriber| {
            wait = wait.min(entry.update(subscriber, subscriptions, lookup_error, grace));
        });
        wait
    }

    fn announce(&self, layout: Layout<Option<ReplicationId>>) {
        let mut ids: Vec<_> = layout.primaries().iter().flatten().copied().collect();
        ids.sort();
        let mut changed = false;
        self.announced.send_if_modified(|announced| {
            if announced.ids.iter().any(|id| !ids.contains(id)) {
                std::mem::take(&mut announced.history_ended).cancel();
            }
            // Commands for a new history must wait for the calls below, so its id is added there.
            changed = announced.ids != ids;
            announced.ids.retain(|id| ids.contains(id));
            announced.layout = layout;
            false
        });
        if changed {
            self.for_each(|_, subscriber| subscriber.primaries_changed(&ids));
            self.announced.send_modify(|announced| announced.ids = ids);
        }
    }

    fn for_each(&self, mut call: impl FnMut(&Entry, &dyn Subscriber)) {
        let entries: Vec<_> = self.by_channel.borrow().values().flatten().cloned().collect();
        let mut any_dropped = false;
        for entry in entries {
            match entry.subscriber.upgrade() {
                Some(subscriber) => call(&entry, &*subscriber),
                None => any_dropped = true,
            }
        }
        if any_dropped {
            self.remove(None);
        }
    }
}

impl Entry {
    /// Each subscription that starts is a gap. So that those which start together make one gap,
    /// it is put off for up to `grace` while others have yet to answer. Returns the time left.
    fn update(
        &self,
        subscriber: &dyn Subscriber,
        subscriptions: &Layout<SubscriptionState>,
        lookup_error: Option<&Error>,
        grace: Duration,
    ) -> Duration {
        let heard = subscriptions.map(|state| state.hears(subscriber.channel()));
        let (all, now) = (heard.primaries(), Instant::now());
        let answers = || all.iter().flatten();
        let all_answered = answers().count() == all.len();
        if all_answered && answers().all(Result::is_err) {
            self.last_gap.store(None);
            let cause = answers().find_map(|answer| answer.as_ref().err()).or(lookup_error);
            cause.inspect(|cause| subscriber.lost(cause));
            return Duration::MAX;
        }
        let is_declared = |since: Instant| self.last_gap.load().is_some_and(|gap| since < gap);
        let coverage = || {
            Coverage::new(heard.map(|answer| match answer {
                Some(Ok((since, until))) if is_declared(*since) => *until,
                _ => Time::LONG_AGO,
            }))
        };
        let started =
            answers().flatten().map(|(since, _)| *since).filter(|it| !is_declared(*it)).min();
        let left =
            started.map_or(Duration::MAX, |since| (since + grace).saturating_duration_since(now));
        if started.is_some() && (all_answered || left.is_zero()) {
            self.last_gap.store(Some(now));
            subscriber.subscribed(coverage());
            return Duration::MAX;
        }
        if self.last_gap.load().is_some() {
            subscriber.alive(coverage());
        }
        left
    }
}
