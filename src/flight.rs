//! The per-key map of shared futures. It knows nothing of caching.
//!
//! The first to join a key gets its [`Pilot`] and does the work; everyone gets an [`Arrival`].
//! - The pilot frees the key's slot before it wakes anyone, so whoever retries starts anew.
//! - A dropped pilot wakes its waiters with [`News::Abandoned`].
//! - Nothing is woken or dropped under a lock, and freeing a slot calls no `Hash` or `Eq`.
//!
//! `futures`' `Shared` would do, but it wakes the very task that finds it ready, which then costs
//! that task a trip to the back of the run queue and the runtime a worker's wake-up.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::quality::RandomState;
use hashbrown::HashTable;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

const STRIPES: usize = 32;

/// `T` is a flight's result. `M` is what its pilot and its waiters share meanwhile.
pub(crate) struct Flights<K, T, M> {
    stripes: [Arc<Stripe<K, T, M>>; STRIPES],
    hasher: RandomState,
}

type Stripe<K, T, M> = Mutex<HashTable<Flight<K, T, M>>>;

struct Flight<K, T, M> {
    hash: u64,
    key: K,
    board: Arc<Board<T>>,
    shared: Arc<M>,
}

/// A waiter's end of a flight.
pub(crate) struct Arrival<T> {
    board: Arc<Board<T>>,
    delays_heard: usize,
}

/// Where the pilot posts its news, and then rings the bell.
struct Board<T> {
    notes: RwLock<Notes<T>>,
    /// Once the flight has ended this can only fall, and the last arrival takes the result itself.
    arrivals: AtomicUsize,
    bell: Notify,
}

struct Notes<T> {
    delays: Vec<Delay>,
    /// With no result if the flight was abandoned. Only the last arrival writes after this is set,
    /// so no one waits for a reader who is cloning it.
    end: Option<Option<T>>,
}

/// The pilot's end of the board. Dropping it ends the flight.
struct Herald<T> {
    board: Arc<Board<T>>,
    result: Option<T>,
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

pub(crate) struct Joined<K, T, M> {
    pub(crate) arrival: Arrival<T>,
    pub(crate) shared: Arc<M>,
    /// For the one caller who started the flight.
    pub(crate) pilot: Option<Pilot<K, T, M>>,
}

pub(crate) struct Pilot<K, T, M> {
    // Dropped in this order: the slot is free by the time that the herald wakes the waiters.
    slot: Slot<K, T, M>,
    herald: Herald<T>,
}

struct Slot<K, T, M> {
    stripe: Arc<Stripe<K, T, M>>,
    hash: u64,
    shared: Arc<M>,
}

impl<K: Hash + Eq, T: Clone, M: Default> Flights<K, T, M> {
    pub(crate) fn new() -> Self {
        Self { stripes: std::array::from_fn(|_| Arc::default()), hasher: RandomState::default() }
    }

    pub(crate) fn join(&self, key: K) -> Joined<K, T, M> {
        let (stripe, hash) = self.place(&key);
        let mut flights = stripe.lock();
        if let Some(Flight { board, shared, .. }) = flights.find(hash, |flight| flight.key == key) {
            return Joined { arrival: Arrival::new(board), shared: shared.clone(), pilot: None };
        }
        let (board, shared) = (Arc::new(Board::new()), Arc::<M>::default());
        let arrival = Arrival::new(&board);
        let flight = Flight { hash, key, board: board.clone(), shared: shared.clone() };
        flights.insert_unique(hash, flight, |flight| flight.hash);
        let slot = Slot { stripe: stripe.clone(), hash, shared: shared.clone() };
        Joined {
            arrival,
            shared,
            pilot: Some(Pilot { slot, herald: Herald { board, result: None } }),
        }
    }

    /// The key's flight goes on for its waiters, and later callers start a new one.
    pub(crate) fn detach<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        let (stripe, hash) = self.place(key);
        remove(stripe, hash, |flight| flight.key.borrow() == key);
    }

    /// Detaches the key's flight if it is still the one that shares `shared`.
    pub(crate) fn detach_this(&self, key: &K, shared: &Arc<M>) {
        let (stripe, hash) = self.place(key);
        vacate(stripe, hash, shared);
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

    fn place<Q: Hash + ?Sized>(&self, key: &Q) -> (&Arc<Stripe<K, T, M>>, u64) {
        let hash = self.hasher.hash_one(key);
        // A table goes by the lowest and the highest bits.
        (&self.stripes[(hash >> 32) as usize % STRIPES], hash)
    }
}

fn remove<K, T, M>(stripe: &Stripe<K, T, M>, hash: u64, is_it: impl Fn(&Flight<K, T, M>) -> bool) {
    let removed = stripe.lock().find_entry(hash, is_it).ok().map(|flight| flight.remove().0);
    drop(removed);
}

/// After a detach the slot may belong to a newer flight, which must stay.
fn vacate<K, T, M>(stripe: &Stripe<K, T, M>, hash: u64, shared: &Arc<M>) {
    remove(stripe, hash, |flight| Arc::ptr_eq(&flight.shared, shared));
}

impl<K, T, M> Drop for Slot<K, T, M> {
    fn drop(&mut self) {
        vacate(&self.stripe, self.hash, &self.shared);
    }
}

impl<K, T, M> Pilot<K, T, M> {
    pub(crate) fn shared(&self) -> &Arc<M> {
        &self.slot.shared
    }

    /// Gives [`News::Delayed`] to every waiter, present and future.
    #[cfg(feature = "redis")]
    pub(crate) fn announce(&self, delay: Delay) {
        self.herald.board.post(|notes| notes.delays.push(delay));
    }

    pub(crate) fn land(mut self, result: T) {
        self.herald.result = Some(result);
    }
}

impl<T> Drop for Herald<T> {
    fn drop(&mut self) {
        self.board.post(|notes| notes.end = Some(self.result.take()));
    }
}

impl<T> Board<T> {
    fn new() -> Self {
        let notes = RwLock::new(Notes { delays: Vec::new(), end: None });
        Self { notes, arrivals: AtomicUsize::new(0), bell: Notify::new() }
    }

    fn post(&self, write: impl FnOnce(&mut Notes<T>)) {
        write(&mut self.notes.write());
        self.bell.notify_waiters();
    }

    fn read(&self, delays_heard: &mut usize) -> Option<News<T>>
    where
        T: Clone,
    {
        let notes = self.notes.read();
        if let Some(&delay) = notes.delays.get(*delays_heard) {
            *delays_heard += 1;
            return Some(News::Delayed(delay));
        }
        let end = notes.end.as_ref()?;
        let result = if self.arrivals.load(Ordering::Acquire) > 1 {
            end.clone()
        } else {
            drop(notes);
            self.notes.write().end.as_mut()?.take()
        };
        Some(result.map_or(News::Abandoned, News::Landed))
    }
}

impl<T> Drop for Arrival<T> {
    fn drop(&mut self) {
        self.board.arrivals.fetch_sub(1, Ordering::Release);
    }
}

impl<T: Clone> Arrival<T> {
    /// Called under the map's lock, so before the flight can end.
    fn new(board: &Arc<Board<T>>) -> Self {
        board.arrivals.fetch_add(1, Ordering::Relaxed);
        Self { board: board.clone(), delays_heard: 0 }
    }

    /// Safe to cancel. Not to be called again after `Landed` or `Abandoned`.
    pub(crate) async fn news(&mut self) -> News<T> {
        loop {
            // Made before the board is read, so that no ring can fall between.
            let rung = self.board.bell.notified();
            if let Some(news) = self.board.read(&mut self.delays_heard) {
                return news;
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
