//! The most-read keys of the last five to ten seconds, in fixed memory.
//!
//! Every read is counted while traffic is light. As it grows, ever fewer are sampled and each
//! counts for more, so that a hit almost never writes to shared memory. Keys are held by their
//! hash, so that sampling a hit allocates nothing.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use foldhash::{HashMap, HashMapExt};
use parking_lot::Mutex;
use serde::Serialize;

use crate::clock::Time;
use crate::entry::{Key, KeyHash};

/// When this many keys are tracked, the colder half is dropped.
const CAPACITY: usize = 448;
const HALF_WINDOW: Duration = Duration::from_secs(5);
/// After this many samples within one tick, the sampling rate halves.
const SAMPLES_PER_STEP: u64 = 1 << 15;
/// 2^64 over the golden ratio: its multiples are evenly spread and follow no short cycle of keys.
const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;

/// One of the [hottest keys](crate::Cache::hot_keys) on this instance.
///
/// ```
/// # use std::io;
/// # use herdless::Cache;
/// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
/// # let load = |n: u64| async move { Ok::<_, io::Error>((n < 100).then(|| n * n)) };
/// # let squares = Cache::builder("squares").build_with_loader(load)?;
/// squares.get(&3).await?;
/// for hot in squares.hot_keys(10) {
///     println!("{}: {:.0} reads a second", hot.key, hot.reads_per_second);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HotKey<K> {
    /// The key. It may be personal data.
    pub key: K,
    /// An estimate, over the last five to ten seconds.
    pub reads_per_second: f64,
    /// How long its value took to load, if this instance loaded it.
    pub load_time: Option<Duration>,
    /// How much longer it is fresh: zero if it has expired, `None` if it is not in L1.
    pub expires_in: Option<Duration>,
}

pub(crate) struct HotKeyTracker<K> {
    /// A read is sampled if its spread number is at most this.
    threshold: AtomicU64,
    table: CachePadded<Mutex<Table<K>>>,
}

struct Table<K> {
    keys: HashMap<KeyHash, Tally<K>>,
    /// When the earlier and the current half of the window began.
    began: [Time; 2],
    /// One read in 2^shift is sampled.
    shift: u32,
    samples_this_step: u64,
    reads_this_tick: u64,
}

struct Tally<K> {
    reads: [u64; 2],
    /// For a key that L1 may not be able to name.
    name: Option<Arc<K>>,
}

pub(crate) struct Reading<K> {
    pub(crate) hash: KeyHash,
    pub(crate) name: Option<Arc<K>>,
    pub(crate) per_second: f64,
}

impl<K> Tally<K> {
    fn total(&self) -> u64 {
        self.reads[0] + self.reads[1]
    }
}

impl<K> HotKeyTracker<K> {
    pub(super) fn new(now: Time) -> Self {
        // With twice the room, the map reuses its memory and never grows.
        let keys = HashMap::with_capacity(2 * CAPACITY);
        let table =
            Table { keys, began: [now; 2], shift: 0, samples_this_step: 0, reads_this_tick: 0 };
        Self { threshold: AtomicU64::new(u64::MAX), table: Mutex::new(table).into() }
    }

    /// `number` counts this thread's reads.
    #[inline]
    pub(super) fn offer(&self, hash: KeyHash, number: u64) {
        if number.wrapping_mul(SPREAD) <= self.threshold.load(Ordering::Relaxed) {
            self.sample(hash);
        }
    }

    /// A sample is dropped rather than waited for.
    #[cold]
    fn sample(&self, hash: KeyHash) {
        let Some(mut table) = self.table.try_lock() else { return };
        let weight = 1 << table.shift;
        if table.keys.len() == CAPACITY {
            table.drop_colder_half();
        }
        table.keys.entry(hash).or_insert(Tally { reads: [0; 2], name: None }).reads[1] += weight;
        table.reads_this_tick += weight;
        table.samples_this_step += 1;
        if table.samples_this_step == SAMPLES_PER_STEP {
            let shift = table.shift + 1;
            self.set_shift(&mut table, shift);
        }
    }

    fn set_shift(&self, table: &mut Table<K>, shift: u32) {
        table.shift = shift.min(32);
        table.samples_this_step = 0;
        self.threshold.store(u64::MAX >> table.shift, Ordering::Relaxed);
    }

    /// Keeps the key itself, so that it stays in the list while it is out of L1.
    pub(crate) fn remember_key(&self, key: &Key<K>) {
        if let Some(tally) = self.table.lock().keys.get_mut(&key.hash) {
            tally.name.get_or_insert_with(|| key.value.clone());
        }
    }

    /// Fits the sampling rate to the traffic since the last tick, and moves the window on.
    pub(crate) fn tick(&self, now: Time) {
        let mut table = self.table.lock();
        let reads = std::mem::take(&mut table.reads_this_tick);
        self.set_shift(&mut table, (reads / SAMPLES_PER_STEP + 1).next_power_of_two().ilog2());
        if now.since(table.began[1]) >= HALF_WINDOW {
            table.began = [table.began[1], now];
            table.keys.retain(|_, tally| {
                tally.reads = [tally.reads[1], 0];
                tally.total() > 0
            });
        }
    }

    /// Every tracked key, hottest first.
    pub(crate) fn readings(&self, now: Time) -> Vec<Reading<K>> {
        let table = self.table.lock();
        let seconds = now.since(table.began[0]).as_secs_f64().max(0.1);
        let mut tallies: Vec<_> = table
            .keys
            .iter()
            .map(|(hash, tally)| (tally.total(), *hash, tally.name.clone()))
            .collect();
        drop(table);
        tallies.sort_unstable_by_key(|(reads, ..)| Reverse(*reads));
        tallies
            .into_iter()
            .map(|(reads, hash, name)| Reading { hash, name, per_second: reads as f64 / seconds })
            .collect()
    }
}

impl<K> Table<K> {
    fn drop_colder_half(&mut self) {
        let mut totals = [0; CAPACITY];
        totals.iter_mut().zip(self.keys.values()).for_each(|(total, tally)| *total = tally.total());
        let median = *totals.select_nth_unstable(CAPACITY / 2).1;
        self.keys.retain(|_, tally| tally.total() > median);
    }
}
