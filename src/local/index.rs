//! The entries: moka decides which stay, and a lock-free index finds them.
//!
//! moka holds an eviction [`Handle`] for each entry in place of its key, and its listener removes
//! the entry that has that very handle. So the index never holds what moka has let go.
//! Callers serialise the changes to one key. The listener takes none of their locks.

use std::borrow::Borrow;
use std::hash::{BuildHasherDefault, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use moka::notification::RemovalCause;
use moka::policy::EvictionPolicy;
use papaya::{Equivalent, Guard};

use super::entry::Entry;
use crate::clock::{AtomicTime, Time};
use crate::entry::{Key, KeyHash, KeyRef, Seq};
use crate::error::catch_panic;

/// moka hears of reads for this many rounds of maintenance after it last evicted for size.
const PRESSURE_ROUNDS: u8 = 3;
/// moka hears of each entry at most once in 2^22 ns, about 4 ms.
const TICK_BITS: u32 = 22;
const FLUSH_PAUSE: Duration = Duration::from_millis(1);

type Map<K, V> = papaya::HashMap<IndexKey<K>, Entry<V>, BuildHasherDefault<Prehashed>>;
/// A moka cache of handles and their weights, which decides what is evicted.
type Policy = moka::sync::Cache<Handle, u32, BuildHasherDefault<Prehashed>>;

#[derive(Clone, Copy)]
pub(crate) enum Capacity {
    Entries(u64),
    Weight(u64),
}

pub(super) struct Index<K, V> {
    shared: Arc<Shared<K, V>>,
    values: Policy,
    /// Apart from the values, so that a flood of unknown keys cannot push those out.
    absences: Policy,
    next_flush: CachePadded<AtomicTime>,
}

struct Shared<K, V> {
    map: Map<K, V>,
    pressure: AtomicU8,
}

/// It hashes as its key does, so moka's frequency sketch counts keys and not handles.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Handle {
    hash: KeyHash,
    number: Seq,
}

struct IndexKey<K> {
    handle: Handle,
    key: K,
}

impl<K, V> Index<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    pub(super) fn new(capacity: Capacity, max_absences: u64) -> Self {
        let shared = Arc::new(Shared { map: Map::default(), pressure: AtomicU8::new(0) });
        let policy = |capacity, policy, on_size: fn(&AtomicU8)| {
            let shared = shared.clone();
            let builder = moka::sync::Cache::builder().eviction_policy(policy);
            let builder = match capacity {
                // Given any weigher, moka makes its frequency sketch a quarter of the size.
                Capacity::Entries(most) => builder.max_capacity(most),
                Capacity::Weight(most) => builder.max_capacity(most).weigher(|_, weight| *weight),
            };
            let on_removal = move |handle: Arc<Handle>, _, cause| {
                if cause == RemovalCause::Size {
                    on_size(&shared.pressure);
                    // Removing may drop values, and one panic would turn the listener off for good.
                    let _ = catch_panic("a value's `Drop`", || {
                        shared.map.pin().remove(&*handle).is_some()
                    });
                }
            };
            builder.eviction_listener(on_removal).build_with_hasher(BuildHasherDefault::default())
        };
        let values = policy(capacity, EvictionPolicy::tiny_lfu(), |pressure| {
            // Hits read this cache line, so it is written only when it changes.
            if pressure.load(Ordering::Relaxed) != PRESSURE_ROUNDS {
                pressure.store(PRESSURE_ROUNDS, Ordering::Relaxed);
            }
        });
        let absences = policy(Capacity::Entries(max_absences), EvictionPolicy::lru(), |_| {});
        Self { shared, values, absences, next_flush: AtomicTime::new(Time::LONG_AGO).into() }
    }

    /// Looks at a key's entry. With `read_at`, that counts as a use of it.
    #[inline]
    pub(super) fn find<Q, T>(
        &self,
        key: KeyRef<'_, Q>,
        read_at: Option<Time>,
        look: impl FnOnce(&K, &Entry<V>) -> Option<T>,
    ) -> Option<T>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let guard = self.shared.map.guard();
        let (held, entry) = self.shared.map.get_key_value(&key, &guard)?;
        if let Some(now) = read_at
            && self.is_evicting()
        {
            self.report_read(held.handle, entry, now);
        }
        look(&held.key, entry)
    }

    pub(super) fn key_with(&self, hash: KeyHash) -> Option<K> {
        self.shared.map.pin().get_key_value(&hash).map(|(held, _)| held.key.clone())
    }

    #[inline]
    fn is_evicting(&self) -> bool {
        self.shared.pressure.load(Ordering::Relaxed) > 0
    }

    /// Whether a new value of this weight would have to win a place. Evictions alone do not show
    /// that, since a value that is heavier than the whole capacity causes one too.
    pub(super) fn is_full_for(&self, weight: u32) -> bool {
        let needed = self.weight().saturating_add(weight.into());
        self.is_evicting() && self.values.policy().max_capacity().is_some_and(|most| needed > most)
    }

    #[inline(never)]
    fn report_read(&self, handle: Handle, entry: &Entry<V>, now: Time) {
        let tick = (now.0 >> TICK_BITS) as u16;
        if entry.reported.load(Ordering::Relaxed) != tick && entry.content.is_some() {
            entry.reported.store(tick, Ordering::Relaxed);
            self.values.get(&handle);
        }
    }

    /// `weight` is given if the cache weighs its entries.
    pub(super) fn insert(&self, key: &Key<K>, entry: Entry<V>, weight: Option<u32>) {
        let map = self.shared.map.pin();
        let policy = self.policy(&entry);
        let (handle, handle_fits) = match map.get_key_value(&key.borrowed()) {
            Some((held, old)) if std::ptr::eq(self.policy(old), policy) => {
                (held.handle, weight.is_none())
            }
            other => {
                if let Some((held, old)) = other {
                    self.remove(held.handle, old);
                }
                (Handle { hash: key.hash, number: entry.ticket }, false)
            }
        };
        // The index comes first, since moka may reject the handle and notify at once.
        let replaced = map.insert(IndexKey { handle, key: K::clone(&key.value) }, entry).is_some();
        if !replaced && self.is_evicting() {
            // Admission goes by how often a key was asked for, misses included.
            policy.get(&handle);
        }
        // Without `replaced`, moka evicted the handle since we looked, and must be given it again.
        if !(replaced && handle_fits) {
            policy.insert(handle, weight.unwrap_or(1));
        }
        if replaced {
            self.flush();
        }
    }

    pub(super) fn remove_if(&self, key: KeyRef<'_, K>, is_dead: impl FnOnce(&Entry<V>) -> bool) {
        let map = self.shared.map.pin();
        if let Some((held, entry)) = map.get_key_value(&key)
            && is_dead(entry)
        {
            self.remove(held.handle, entry);
        }
    }

    fn remove(&self, handle: Handle, entry: &Entry<V>) {
        self.shared.map.pin().remove(&handle);
        self.policy(entry).invalidate(&handle);
        self.flush();
    }

    /// The map frees removed entries 32 at a time on each thread, which a few large values would
    /// take long to reach. Freeing sooner interrupts every core, so a burst does it only now and then.
    fn flush(&self) {
        let now = Time::now_at_most();
        if now >= self.next_flush.get() {
            self.next_flush.set(now + FLUSH_PAUSE);
            self.shared.map.guard().flush();
        }
    }

    fn policy(&self, entry: &Entry<V>) -> &Policy {
        if entry.content.is_some() { &self.values } else { &self.absences }
    }

    /// Visits every entry, and lets other tasks run now and then.
    pub(super) async fn scan(&self, mut visit: impl FnMut(KeyRef<'_, K>, &Entry<V>)) {
        let map = self.shared.map.pin_owned();
        for (position, (held, entry)) in map.iter().enumerate() {
            visit(KeyRef { hash: held.handle.hash, value: &held.key }, entry);
            if position % 128 == 127 {
                tokio::task::yield_now().await;
            }
        }
    }

    /// moka has no thread of its own, and hits on the index give it no chance to work.
    pub(super) fn run_pending_tasks(&self) {
        self.values.run_pending_tasks();
        self.absences.run_pending_tasks();
    }

    pub(super) fn ease_pressure(&self) {
        let ease = |rounds: u8| rounds.checked_sub(1);
        let _ = self.shared.pressure.fetch_update(Ordering::Relaxed, Ordering::Relaxed, ease);
    }

    pub(super) fn len(&self) -> usize {
        self.shared.map.len()
    }

    pub(super) fn weight(&self) -> u64 {
        self.values.weighted_size()
    }
}

/// Passes on a [`KeyHash`], which is already seeded and mixed.
#[derive(Default)]
struct Prehashed(u64);

impl Hasher for Prehashed {
    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }

    #[inline]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    fn write(&mut self, _: &[u8]) {
        unreachable!("only a `KeyHash` is hashed");
    }
}

impl Hash for Handle {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.hash.hash(state);
    }
}

impl<K> Equivalent<IndexKey<K>> for Handle {
    fn equivalent(&self, held: &IndexKey<K>) -> bool {
        *self == held.handle
    }
}

impl<K> Equivalent<IndexKey<K>> for KeyHash {
    fn equivalent(&self, held: &IndexKey<K>) -> bool {
        *self == held.handle.hash
    }
}

impl<K> Hash for IndexKey<K> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.handle.hash(state);
    }
}

impl<K: Eq> PartialEq for IndexKey<K> {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl<K: Eq> Eq for IndexKey<K> {}

impl<K: Borrow<Q>, Q: Eq + ?Sized> Equivalent<IndexKey<K>> for KeyRef<'_, Q> {
    #[inline]
    fn equivalent(&self, held: &IndexKey<K>) -> bool {
        self.value == held.key.borrow()
    }
}
