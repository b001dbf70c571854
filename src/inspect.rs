//! A look at a whole cache from outside: its stats and its hottest keys.

use std::sync::Arc;

use crate::clock::{Clock, Time};
use crate::entry::{AnyKey, AnyValue, Key};
use crate::guard::Bloom;
use crate::job::KeyFlights;
use crate::local::L1;
use crate::observe::{HotKey, Observer, Stats};
use crate::origin::Origin;
use crate::remote::Remote;

pub(crate) struct Inspector<K, V> {
    pub(crate) clock: Clock,
    pub(crate) observer: Arc<Observer<K>>,
    pub(crate) l1: Arc<L1<K, V>>,
    pub(crate) flights: Arc<KeyFlights<K, V>>,
    pub(crate) origin: Arc<Origin<K>>,
    pub(crate) bloom: Option<Arc<Bloom<K>>>,
    pub(crate) remote: Option<Arc<Remote<K, V>>>,
}

impl<K: AnyKey, V: AnyValue> Inspector<K, V> {
    pub(crate) fn stats(&self) -> Stats {
        let (mut stats, now) = (self.observer.snapshot(), self.clock.now());
        let (entries, weight) = self.l1.size();
        (stats.l1_entries, stats.l1_weight) = (entries as u64, weight);
        stats.flights = self.flights.len() as u64;
        stats.filter_active = now < self.l1.heard_until()
            && self.bloom.as_ref().is_some_and(|bloom| bloom.is_trusted(now));
        self.origin.add_gauges(&mut stats);
        self.remote.iter().for_each(|remote| remote.add_gauges(&mut stats));
        stats
    }

    /// The hottest keys that can be named, with their reads a second.
    pub(crate) fn hottest(&self, now: Time) -> impl Iterator<Item = (Key<K>, f64)> {
        self.observer.hot_keys.readings(now).into_iter().filter_map(|reading| {
            let value = reading.name.or_else(|| self.l1.key_with(reading.hash).map(Arc::new))?;
            Some((Key { hash: reading.hash, value }, reading.per_second))
        })
    }

    pub(crate) fn hot_keys(&self, count: usize) -> Vec<HotKey<K>> {
        let now = self.clock.now();
        let describe = |(key, reads_per_second): (Key<K>, f64)| {
            let stored = self.l1.get(key.borrowed(), now);
            HotKey {
                key: Arc::unwrap_or_clone(key.value),
                reads_per_second,
                load_time: stored.as_ref().and_then(|stored| stored.load_time),
                expires_in: stored.map(|stored| stored.record.deadlines.fresh_until.since(now)),
            }
        };
        self.hottest(now).take(count).map(describe).collect()
    }
}
