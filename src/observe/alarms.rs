//! Telling a penetration flood and an avalanche from ordinary traffic, a second at a time.
//!
//! A surge must be large in itself, a real share of the work, and well above this cache's own
//! recent past. So a cache that always sees many absent keys does not warn for ever.

use super::events::Event;
use super::stats::Stats;

const MIN_KEYS: u64 = 100;
const RISE: f64 = 3.0;
/// The weight of the latest second in the running mean.
const ADAPTATION: f64 = 0.2;

#[derive(Default)]
pub(crate) struct Alarms {
    absent: RunningMean,
    expired: RunningMean,
}

/// A running mean of one count.
#[derive(Default)]
struct RunningMean(f64);

impl RunningMean {
    fn is_exceeded_by(&mut self, count: u64) -> bool {
        let exceeded = count >= MIN_KEYS && count as f64 > RISE * self.0;
        self.0 += ADAPTATION * (count as f64 - self.0);
        exceeded
    }
}

impl Alarms {
    pub(crate) fn review<K>(&mut self, second: &Stats) -> impl Iterator<Item = Event<K>> {
        let rejected = second.validator_rejections + second.filter_rejections;
        let (absent, expired) = (second.absent_loads + rejected, second.expired_fills);
        let not_hits = second.l1_misses.saturating_sub(second.merged_callers) + rejected;
        let flood = self.absent.is_exceeded_by(absent) && 2 * absent >= not_hits;
        let wave = self.expired.is_exceeded_by(expired) && 20 * expired >= second.l1_entries;
        let flood =
            flood.then_some(Event::AbsentSurge { keys: absent, loaded: second.absent_loads });
        flood.into_iter().chain(wave.then_some(Event::ExpiryWave { keys: expired }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn raised(alarms: &mut Alarms, second: &Stats) -> usize {
        alarms.review::<()>(second).count()
    }

    #[test]
    fn a_steady_level_stops_warning_and_a_rise_over_it_warns_again() {
        let absent = |keys| Stats { absent_loads: keys, l1_misses: keys, ..Stats::default() };
        let mut alarms = Alarms::default();
        let warnings: Vec<_> = (0..6).map(|_| raised(&mut alarms, &absent(1_000))).collect();
        assert_eq!(warnings, [1, 1, 0, 0, 0, 0]);
        assert_eq!(raised(&mut alarms, &absent(10_000)), 1);
    }

    #[test]
    fn a_small_share_of_a_large_cache_is_no_surge() {
        let second = Stats {
            absent_loads: 500,
            expired_fills: 500,
            l1_misses: 5_000,
            l1_entries: 100_000,
            ..Stats::default()
        };
        assert_eq!(raised(&mut Alarms::default(), &second), 0);
    }
}
