//! Redis's clock as seen from here. Deadlines travel in its time, never in an instance's.

use std::time::Duration;

use crate::clock::Time;

/// Two honest clocks drift apart by less than one part in this many.
const DRIFT: u32 = 2_000;

/// Microseconds since 1970, by Redis's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::redis) struct RedisTime(pub(in crate::redis) i64);

impl RedisTime {
    pub(in crate::redis) fn millis(self) -> u64 {
        (self.0 / 1000).try_into().unwrap_or(0)
    }
}

/// Bounds on Redis's time minus ours, in microseconds. Each conversion takes the bound that makes
/// its result early, so no trip through Redis can extend a deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::redis) struct Offset {
    least: i64,
    most: i64,
}

impl Offset {
    /// From a reading of `TIME` that was made between `sent` and `received`.
    pub(super) fn measured(sent: Time, reading: RedisTime, received: Time) -> Self {
        let minus = |time: Time| reading.0.saturating_sub(time.0 / 1000);
        Self { least: minus(received).saturating_sub(1), most: minus(sent).saturating_add(1) }
    }

    /// A slow reply gives wide bounds, so the old ones still count unless a clock has stepped.
    pub(super) fn narrowed(self, age: Duration, new: Self) -> Self {
        let drift = (age / DRIFT).as_micros().try_into().unwrap_or(i64::MAX);
        let least = self.least.saturating_sub(drift).max(new.least);
        let most = self.most.saturating_add(drift).min(new.most);
        if least <= most { Self { least, most } } else { new }
    }

    pub(in crate::redis) fn to_redis(self, time: Time) -> RedisTime {
        RedisTime(time.0.div_euclid(1000).saturating_add(self.least))
    }

    pub(in crate::redis) fn to_local(self, time: RedisTime) -> Time {
        Time(time.0.saturating_sub(self.most).saturating_mul(1000))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECOND: i64 = 1_000_000_000;

    /// Redis's clock, which runs `ahead` of ours by that many nanoseconds.
    fn reading(time: Time, ahead: i64) -> RedisTime {
        RedisTime((time.0 + ahead).div_euclid(1000))
    }

    /// One `TIME`: when it is sent, and how long each way takes.
    #[derive(Clone, Copy, Debug)]
    struct Trip(i64, i64, i64);

    impl Trip {
        fn measure(self, ahead: i64) -> Offset {
            let Self(sent, out, back) = self;
            Offset::measured(Time(sent), reading(Time(sent + out), ahead), Time(sent + out + back))
        }
    }

    fn trip() -> impl Strategy<Value = Trip> {
        let leg = || prop_oneof![0..2_000_i64, 0..SECOND];
        (0..1_000_000 * SECOND, leg(), leg()).prop_map(|(sent, out, back)| Trip(sent, out, back))
    }

    fn ahead() -> impl Strategy<Value = i64> {
        1_000_000_000 * SECOND..2_000_000_000 * SECOND
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5_000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_deadline_reaches_a_peer_early_by_at_most_the_round_trips(
            (ours, theirs) in (trip(), trip()),
            (our_lag, their_lag) in (ahead(), ahead()),
            deadline in 0..1_000_000 * SECOND,
        ) {
            let stamped = ours.measure(our_lag).to_redis(Time(deadline));
            prop_assert!(stamped <= reading(Time(deadline), our_lag));
            let seen = theirs.measure(their_lag).to_local(stamped);
            let early = (deadline + our_lag) - (seen.0 + their_lag);
            let round_trips = ours.1 + ours.2 + theirs.1 + theirs.2;
            prop_assert!((0..=round_trips + 6_000).contains(&early), "{early}");
        }

        #[test]
        fn narrowing_follows_a_drifting_clock_and_never_widens(
            first in trip(),
            mut ahead in ahead(),
            beats in prop::collection::vec((trip(), 0..SECOND, -400..=400_i64), 1..20),
        ) {
            let (mut offset, mut now) = (first.measure(ahead), first.0 + first.1 + first.2);
            for (Trip(_, out, back), pause, parts_per_million) in beats {
                let age = pause + out + back;
                ahead += age * parts_per_million / 1_000_000;
                let new = Trip(now + pause, out, back).measure(ahead);
                offset = offset.narrowed(Duration::from_nanos(age as u64), new);
                now += age;
                prop_assert!(new.least <= offset.least && offset.most <= new.most);
                prop_assert!((offset.least * 1000..=offset.most * 1000).contains(&ahead));
            }
        }

        #[test]
        fn a_clock_that_steps_is_believed_at_once(
            (old, new) in (trip(), trip()),
            ahead in ahead(),
            step in prop_oneof![-3_600 * SECOND..-5 * SECOND, 5 * SECOND..3_600 * SECOND],
        ) {
            let new = new.measure(ahead + step);
            prop_assert_eq!(old.measure(ahead).narrowed(Duration::from_secs(1), new), new);
        }

        #[test]
        fn no_reading_overflows(times in any::<[i64; 4]>(), age in any::<Duration>()) {
            let offset = Offset::measured(Time(times[0]), RedisTime(times[1]), Time(times[2]));
            let offset = offset.narrowed(age, Offset::default()).narrowed(age, offset);
            offset.to_redis(Time(times[3])).millis();
            offset.to_local(RedisTime(times[3]));
        }
    }
}
