//! The per-key map of shared futures. It knows nothing of caching.
//!
//! The first to join a key gets its [`Pilot`] and does the work; everyone gets an [`Arrival`].
//! - The pilot frees the key's slot before it wakes anyone, so whoever retries starts anew.
//! - A dropped pilot wakes its waiters with [`News::Abandoned`].
//! - Nothing is woken under a lock.
//!
//! `futures`' `Shared` would do, but it wakes the very task that finds it ready, which then costs
//! that task a trip to the back of the run queue and the runtime a worker's wake-up.

use std::borrow::Borrow;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use parking_lot::Mutex;
use tokio::sync::Notify;

const STRIPES: usize = 32;

/// `T` is a flight's result. `M` is what its pilot and its waiters share meanwhile.
pub(crate) struct Flights<K, T, M> {
    stripes: [Arc<Stripe<K, T, M>>; STRIPES],
    hasher: RandomState,
}

type Stripe<K, T, M> = Mutex<HashMap<K, (Arc<Board<T>>, Arc<M>)>>;

/// A waiter's end of a flight.
pub(crate) struct Arrival<T> {
    board: Arc<Board<T>>,
    delays_heard: usize,
}

/// Where the pilot posts its news, and then rings the bell.
struct Board<T> {
    delays: Mutex<Vec<Delay>>,
    /// `None` inside if the flight was abandoned.
    end: OnceLock<Option<T>>,
    bell: Notify,
}

/// The pilot's end of the board. Dropping it ends the flight.
struct Herald<T>(Arc<Board<T>>);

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
    // Dropped in this order: the slot is free by the time that the herald wakes the waiters.
    slot: Slot<K, T, M>,
    herald: Herald<T>,
}

struct Slot<K: Hash + Eq, T, M> {
    stripe: Arc<Stripe<K, T, M>>,
    key: K,
    shared: Arc<M>,
}

impl<K: Hash + Eq + Clone, T: Clone, M: Default> Flights<K, T, M> {
    pub(crate) fn new() -> Self {
        Self { stripes: std::array::from_fn(|_| Arc::default()), hasher: RandomState::default() }
    }

    pub(crate) fn join(&self, key: K) -> Joined<K, T, M> {
        let stripe = self.stripe(&key);
        let (board, shared, pilot) = match stripe.lock().entry(key) {
            Entry::Occupied(flight) => {
                let (board, shared) = flight.get().clone();
                (board, shared, None)
            }
            Entry::Vacant(vacancy) => {
                let (delays, end, bell) = Default::default();
                let (board, shared) = (Arc::new(Board { delays, end, bell }), Arc::<M>::default());
                let key = vacancy.key().clone();
                vacancy.insert((board.clone(), shared.clone()));
                let slot = Slot { stripe: stripe.clone(), key, shared: shared.clone() };
                let herald = Herald(board.clone());
                (board, shared, Some(Pilot { slot, herald }))
            }
        };
        Joined { arrival: Arrival { board, delays_heard: 0 }, shared, pilot }
    }

    /// The key's flight goes on for its waiters, and later callers start a new one.
    pub(crate) fn detach<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        let detached = self.stripe(key).lock().remove_entry(key);
        drop(detached);
    }

    /// Detaches the key's flight if it is still the one that shares `shared`.
    pub(crate) fn detach_this(&self, key: &K, shared: &Arc<M>) {
        vacate(self.stripe(key), key, shared);
    }

    pub(crate) fn detach_all(&self) {
        for stripe in &self.stripes {
            let detached = std::mem::take(&mut *stripe.lock());
            drop(detached);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.stripes.iter().map(|stripe| stripe.lock().len()).sum()
    }

    fn stripe<Q: Hash + ?Sized>(&self, key: &Q) -> &Arc<Stripe<K, T, M>> {
        &self.stripes[self.hasher.hash_one(key) as usize % STRIPES]
    }
}

/// After a detach the slot may belong to a newer flight, which must stay.
fn vacate<K: Hash + Eq, T, M>(stripe: &Stripe<K, T, M>, key: &K, shared: &Arc<M>) {
    let mut flights = stripe.lock();
    let ours = flights.get(key).is_some_and(|(_, holder)| Arc::ptr_eq(holder, shared));
    let vacated = ours.then(|| flights.remove_entry(key));
    drop(flights);
    drop(vacated);
}

impl<K: Hash + Eq, T, M> Drop for Slot<K, T, M> {
    fn drop(&mut self) {
        vacate(&self.stripe, &self.key, &self.shared);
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
    pub(crate) fn announce(&self, delay: Delay) {
        self.herald.0.delays.lock().push(delay);
        self.herald.0.bell.notify_waiters();
    }

    pub(crate) fn land(self, result: T) {
        drop(self.slot);
        let _ = self.herald.0.end.set(Some(result));
    }
}

impl<T> Drop for Herald<T> {
    fn drop(&mut self) {
        self.0.end.get_or_init(|| None);
        self.0.bell.notify_waiters();
    }
}

impl<T: Clone> Arrival<T> {
    /// Safe to cancel.
    pub(crate) async fn news(&mut self) -> News<T> {
        let board = &*self.board;
        loop {
            // Made before the board is read, so that no ring can fall between.
            let rung = board.bell.notified();
            // Read first and told last, so that no delay is missed.
            let end = board.end.get();
            if let Some(&delay) = board.delays.lock().get(self.delays_heard) {
                self.delays_heard += 1;
                return News::Delayed(delay);
            }
            if let Some(end) = end {
                return end.clone().map_or(News::Abandoned, News::Landed);
            }
            rung.await;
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
