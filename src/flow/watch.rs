//! Once a second: early warnings, hot keys kept warm, and metrics.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::upkeep::TICK;
use super::{AnyKey, AnyValue, Core};
use crate::clock::Time;
use crate::entry::Key;
use crate::local::{Entry, Seq};
use crate::observe::{Alarms, Event, HotKey};

/// The hottest keys whose expiry is watched.
const WATCHED: usize = 10;
/// Below these rates, in reads a second, a key is not worth a warning or being kept warm.
const WARNING_RATE: f64 = 10.0;
const WARMING_RATE: f64 = 1.0;
/// Two ticks, so that at least one falls within it.
const WARNING_TIME: Duration = Duration::from_secs(2);

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    /// The hottest keys that can be named, with their rates.
    fn hottest(&self, now: Time) -> impl Iterator<Item = (Key<K>, f64)> {
        self.observer.heat.readings(now).into_iter().filter_map(|reading| {
            let value = reading.name.or_else(|| self.l1.key_with(reading.hash).map(Arc::new))?;
            Some((Key { hash: reading.hash, value }, reading.per_second))
        })
    }

    pub(crate) fn hot_keys(&self, count: usize) -> Vec<HotKey<K>> {
        let now = self.clock.now();
        let describe = |(key, reads_per_second): (Key<K>, f64)| {
            let held = self.l1.inspect(key.borrowed(), now, |entry, _| {
                Some((entry.load_time(), entry.deadlines.fresh_until.since(now)))
            });
            let (load_time, expires_in) = held.unzip();
            HotKey {
                key: Arc::unwrap_or_clone(key.value),
                reads_per_second,
                load_time: load_time.flatten(),
                expires_in,
            }
        };
        self.hottest(now).take(count).map(describe).collect()
    }

    pub(super) async fn watch(weak: Weak<Self>) {
        let (mut alarms, mut warned) = (Alarms::default(), Vec::new());
        #[cfg(feature = "metrics")]
        let Some(mut exporter) =
            weak.upgrade().map(|core| crate::observe::Exporter::new(core.name.clone()))
        else {
            return;
        };
        loop {
            tokio::time::sleep(TICK).await;
            let Some(core) = weak.upgrade() else { return };
            let second = core.observer.since_last_tick(core.stats());
            alarms.review(&second).for_each(|event| core.observer.emit(event));
            #[cfg(feature = "metrics")]
            exporter.export(&second);
            let now = core.clock.now();
            core.observer.heat.tick(now);
            if core.hot_keys_kept_warm > 0 {
                let hot = core
                    .hottest(now)
                    .take(core.hot_keys_kept_warm)
                    .take_while(|(_, rate)| *rate >= WARMING_RATE);
                core.work.warm.follow_heat(
                    hot.map(|(key, _)| key)
                        .filter(|key| core.check_key(&key.value).is_ok())
                        .collect(),
                );
            }
            warned = core.warn_of_expiries(now, &warned);
        }
    }

    /// Returns the entries that are about to expire, so that each is warned of only once.
    fn warn_of_expiries(&self, now: Time, warned: &[Seq]) -> Vec<Seq> {
        let mut expiring = Vec::new();
        for (key, reads_per_second) in
            self.hottest(now).take(WATCHED).take_while(|(_, rate)| *rate >= WARNING_RATE)
        {
            // Remembered, so that the key stays in the list while it is out of L1.
            self.observer.heat.name(&key);
            let is_warm = self.work.warm.contains(&key);
            let doomed = |entry: &Entry<V>, _| {
                self.will_expire(entry, is_warm, now)
                    .then(|| (entry.born, entry.deadlines.fresh_until.since(now)))
            };
            let Some((born, expires_in)) = self.l1.inspect(key.borrowed(), now, doomed) else {
                continue;
            };
            if !warned.contains(&born) {
                self.observer.emit(Event::HotKeyExpiring {
                    key: K::clone(&key.value),
                    reads_per_second,
                    expires_in,
                });
            }
            expiring.push(born);
        }
        expiring
    }

    /// Whether its readers are about to wait for the origin: nothing will refresh it in time.
    fn will_expire(&self, entry: &Entry<V>, is_warm: bool, now: Time) -> bool {
        let left = entry.deadlines.fresh_until.since(now);
        let defended =
            is_warm || self.policy.refresh_ahead || !self.policy.stale_while_revalidate.is_zero();
        entry.content.is_some()
            && !left.is_zero()
            && (entry.is_covering() || (!defended && left <= WARNING_TIME))
    }
}
