//! What a cache tells its operator: counters, snapshots and events.

mod events;
mod stats;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use thread_local::ThreadLocal;

use self::events::Outbox;
pub use self::events::{Event, Events};
pub(crate) use self::stats::Counter;
pub use self::stats::{BreakerState, Latencies, LinkState, Stats};
use crate::error::{Error, ErrorKind};

pub(crate) struct Observer<K> {
    pub(crate) counters: Arc<Counters>,
    load_latency: Mutex<Latencies>,
    outbox: Outbox<K>,
}

/// Each thread has counters of its own, so that counting a hit writes to no shared memory.
#[derive(Default)]
pub(crate) struct Counters(ThreadLocal<CachePadded<[AtomicU64; Counter::COUNT]>>);

impl Counters {
    #[inline]
    pub(crate) fn add(&self, counter: Counter, amount: u64) {
        let own = self.0.get_or(|| CachePadded::new(std::array::from_fn(|_| AtomicU64::new(0))));
        let cell = &own[counter as usize];
        cell.store(cell.load(Ordering::Relaxed) + amount, Ordering::Relaxed);
    }

    fn total(&self, counter: Counter) -> u64 {
        self.0.iter().map(|own| own[counter as usize].load(Ordering::Relaxed)).sum()
    }
}

impl<K: Clone> Observer<K> {
    pub(crate) fn new(name: Arc<str>) -> Self {
        Self { counters: Arc::default(), load_latency: Mutex::default(), outbox: Outbox::new(name) }
    }

    #[inline]
    pub(crate) fn count(&self, counter: Counter) {
        self.counters.add(counter, 1);
    }

    pub(crate) fn load_ended(&self, took: Duration, error: Option<&Error>) {
        self.load_latency.lock().record(took);
        match error.map(Error::kind) {
            Some(ErrorKind::Timeout) => self.count(Counter::LoadTimeouts),
            Some(_) => self.count(Counter::LoadErrors),
            None => {}
        }
    }

    pub(crate) fn emit(&self, event: Event<K>) {
        self.outbox.send(event);
    }

    pub(crate) fn events(&self) -> Events<K> {
        self.outbox.subscribe()
    }

    /// The counters and latencies. The caller adds the gauges.
    pub(crate) fn snapshot(&self) -> Stats {
        let mut stats = Stats::from_counters(|counter| self.counters.total(counter));
        stats.load_latency = self.load_latency.lock().clone();
        stats
    }
}
