//! The per-key map of shared futures. It knows nothing of caching.
//!
//! The first to join a key gets its [`Pilot`] and does the work; everyone gets an [`Arrival`].
//! - The pilot frees the key's slot before it wakes anyone, so whoever retries starts anew.
//! - A dropped pilot wakes its waiters with [`News::Abandoned`].
//! - `Shared` wraps only a channel: a panic inside a `Shared` would wake no one.
//! - Nothing is woken under a lock.

use std::borrow::Borrow;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use foldhash::HashMap;
use foldhash::quality::RandomState;
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use parking_lot::Mutex;

const SHARDS: usize = 32;

/// `T` is a flight's result. `M` is what its pilot and its waiters share meanwhile.
pub(crate) struct Flights<K, T, M> {
    shards: [Arc<Shard<K, T, M>>; SHARDS],
    hasher: RandomState,
}

type Shard<K, T, M> = CachePadded<Mutex<HashMap<K, (Arrival<T>, Arc<M>)>>>;

/// A waiter's end of a flight.
#[derive(Clone)]
pub(crate) struct Arrival<T>(Shared<oneshot::Receiver<Message<T>>>);

#[derive(Clone)]
enum Message<T> {
    Landed(T),
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    Delayed(Delay, Arrival<T>),
}

pub(crate) enum News<T> {
    Landed(T),
    /// The pilot has met a delay. A waiter may leave, or ask for the next news.
    Delayed(Delay),
    Abandoned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "redis"), expect(dead_code))]
pub(crate) enum Delay {
    /// There is more to do, but something has been found on the way.
    Progress,
    /// The quick way has failed.
    Setback,
}

pub(crate) struct Joined<K: Hash + Eq, T, M> {
    pub(crate) arrival: Arrival<T>,
    pub(crate) shared: Arc<M>,
    /// For the one caller who started the flight.
    pub(crate) pilot: Option<Pilot<K, T, M>>,
}

pub(crate) struct Pilot<K: Hash + Eq, T, M> {
    // Dropped in this order: the slot is free by the time that the sender wakes the waiters.
    slot: Slot<K, T, M>,
    sender: oneshot::Sender<Message<T>>,
}

struct Slot<K: Hash + Eq, T, M> {
    shard: Arc<Shard<K, T, M>>,
    key: K,
    shared: Arc<M>,
}

impl<K: Hash + Eq + Clone, T: Clone, M: Default> Flights<K, T, M> {
    pub(crate) fn new() -> Self {
        Self { shards: std::array::from_fn(|_| Arc::default()), hasher: RandomState::default() }
    }

    pub(crate) fn join(&self, key: K) -> Joined<K, T, M> {
        let shard = self.shard(&key);
        let mut flights = shard.lock();
        match flights.entry(key) {
            Entry::Occupied(flight) => {
                let (arrival, shared) = flight.get().clone();
                Joined { arrival, shared, pilot: None }
            }
            Entry::Vacant(vacancy) => {
                let (sender, receiver) = oneshot::channel();
                let (arrival, shared) = (Arrival(receiver.shared()), Arc::<M>::default());
                let key = vacancy.key().clone();
                vacancy.insert((arrival.clone(), shared.clone()));
                let slot = Slot { shard: shard.clone(), key, shared: shared.clone() };
                Joined { arrival, shared, pilot: Some(Pilot { slot, sender }) }
            }
        }
    }

    /// The key's flight goes on for its waiters, and later callers start a new one.
    pub(crate) fn detach<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        let detached = self.shard(key).lock().remove_entry(key);
        drop(detached);
    }

    /// Detaches the key's flight if it is still the one that shares `shared`.
    pub(crate) fn detach_this(&self, key: &K, shared: &Arc<M>) {
        vacate(self.shard(key), key, shared);
    }

    pub(crate) fn detach_all(&self) {
        for shard in &self.shards {
            let detached = std::mem::take(&mut *shard.lock());
            drop(detached);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().len()).sum()
    }

    fn shard<Q: Hash + ?Sized>(&self, key: &Q) -> &Arc<Shard<K, T, M>> {
        &self.shards[self.hasher.hash_one(key) as usize % SHARDS]
    }
}

/// After a detach the slot may belong to a newer flight, which must stay.
fn vacate<K: Hash + Eq, T, M>(shard: &Shard<K, T, M>, key: &K, shared: &Arc<M>) {
    let mut flights = shard.lock();
    let ours = flights.get(key).is_some_and(|(_, holder)| Arc::ptr_eq(holder, shared));
    let vacated = ours.then(|| flights.remove_entry(key));
    drop(flights);
    drop(vacated);
}

impl<K: Hash + Eq, T, M> Drop for Slot<K, T, M> {
    fn drop(&mut self) {
        vacate(&self.shard, &self.key, &self.shared);
    }
}

impl<K: Hash + Eq, T: Clone, M> Pilot<K, T, M> {
    pub(crate) fn key(&self) -> &K {
        &self.slot.key
    }

    pub(crate) fn shared(&self) -> &Arc<M> {
        &self.slot.shared
    }

    /// Gives [`News::Delayed`] to every waiter, present and future.
    #[cfg(feature = "redis")]
    pub(crate) fn announce(&mut self, delay: Delay) {
        let (sender, receiver) = oneshot::channel();
        let sender = std::mem::replace(&mut self.sender, sender);
        let _ = sender.send(Message::Delayed(delay, Arrival(receiver.shared())));
    }

    pub(crate) fn land(self, result: T) {
        drop(self.slot);
        let _ = self.sender.send(Message::Landed(result));
    }
}

impl<T: Clone> Arrival<T> {
    /// Safe to cancel. Not to be called again after `Landed` or `Abandoned`.
    pub(crate) async fn news(&mut self) -> News<T> {
        match (&mut self.0).await {
            Ok(Message::Landed(result)) => News::Landed(result),
            Ok(Message::Delayed(delay, rest)) => {
                *self = rest;
                News::Delayed(delay)
            }
            Err(oneshot::Canceled) => News::Abandoned,
        }
    }

    /// The result, or `None` if the flight was abandoned.
    pub(crate) async fn landed(mut self) -> Option<T> {
        loop {
            match self.news().await {
                News::Landed(result) => return Some(result),
                News::Delayed(_) => {}
                News::Abandoned => return None,
            }
        }
    }
}
