//! Redis's clock as seen from here. Deadlines travel in its time, never in an instance's.

use std::time::Duration;

use crate::clock::Time;

/// Two honest clocks drift apart by less than one part in this many.
const DRIFT: u32 = 2_000;
/// A peer may go on stamping by the old clock for this long after we have noticed a step.
const PEERS_NOTICE_WITHIN: Duration = Duration::from_secs(2);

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
    /// The earlier ones merged into one, and the latest.
    steps_back: [Option<StepBack>; 2],
}

/// Redis's clock went back, or entries moved to a primary whose clock is behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct StepBack {
    /// The old clock stamped no entry later than this.
    last_stamp: RedisTime,
    /// The old clock's upper bound.
    most: i64,
}

impl StepBack {
    fn merged(self, other: Self) -> Self {
        Self { last_stamp: self.last_stamp.max(other.last_stamp), most: self.most.max(other.most) }
    }
}

impl Offset {
    /// From a reading of `TIME` that was made between `sent` and `received`.
    pub(super) fn measured(sent: Time, reading: RedisTime, received: Time) -> Self {
        let minus = |time: Time| reading.0.saturating_sub(time.0 / 1000);
        let (least, most) = (minus(received).saturating_sub(1), minus(sent).saturating_add(1));
        Self { least, most, steps_back: [None; 2] }
    }

    /// A slow reply gives wide bounds, so the old ones still count unless a clock has stepped.
    pub(super) fn narrowed(self, measured: Time, new: Self, now: Time) -> Self {
        let drift = (now.since(measured) / DRIFT).as_micros().try_into().unwrap_or(i64::MAX);
        let least = self.least.saturating_sub(drift).max(new.least);
        let most = self.most.saturating_add(drift).min(new.most);
        if least <= most { Self { least, most, ..self } } else { new.following(self, now) }
    }

    /// These bounds, for a server that may hold entries which were stamped by the `old` clock.
    pub(super) fn following(mut self, old: Self, now: Time) -> Self {
        let last_stamp = RedisTime(((now + PEERS_NOTICE_WITHIN).0 / 1000).saturating_add(old.most));
        let step = (self.most < old.least).then_some(StepBack { last_stamp, most: old.most });
        for step in old.steps_back.into_iter().chain([step]).flatten() {
            let known = self.steps_back.into_iter().flatten();
            if known.clone().all(|known| known.merged(step) != known) {
                self.steps_back = [known.reduce(StepBack::merged), Some(step)];
            }
        }
        self
    }

    /// The bounds by which to convert an entry's deadlines. If it may have been stamped before
    /// the clock went back, they are the old clock's, or it would gain that much life.
    pub(in crate::redis) fn for_entry(self, loaded_at: RedisTime) -> Self {
        let steps = self.steps_back.into_iter().flatten().filter(|it| loaded_at <= it.last_stamp);
        Self { most: steps.map(|step| step.most).fold(self.most, i64::max), ..self }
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
                offset = offset.narrowed(Time(now), new, Time(now + age));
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
            let believed = old.measure(ahead).narrowed(Time(0), new, Time(SECOND));
            prop_assert_eq!((believed.least, believed.most), (new.least, new.most));
        }

        #[test]
        fn no_entry_gains_life_from_any_series_of_steps_and_failovers(
            mut ahead in ahead(),
            changes in prop::collection::vec(
                (SECOND..600 * SECOND, -3_600..3_600_i64, any::<bool>(), 0..SECOND / 10),
                1..8,
            ),
        ) {
            let (mut now, mut entries) = (0, Vec::new());
            let mut offset = Trip(now, 0, 0).measure(ahead);
            for (pause, step_seconds, fails_over, leg) in changes {
                let measured = Time(now);
                now += pause;
                // The second is from a peer that notices the step a second after we do.
                entries.extend([now, now + SECOND].map(|at| (Time(at), reading(Time(at), ahead))));
                ahead += step_seconds * 5 * SECOND;
                let new = Trip(now, leg, leg).measure(ahead);
                now += 2 * leg;
                offset = match fails_over {
                    true => new.following(offset, Time(now)),
                    false => offset.narrowed(measured, new, Time(now)),
                };
                for (loaded, stamp) in &entries {
                    prop_assert!(offset.for_entry(*stamp).to_local(*stamp) <= *loaded);
                }
            }
        }

        #[test]
        fn entries_lose_no_life_once_the_clock_has_made_up_its_step(
            ahead in ahead(),
            step in 5 * SECOND..3_600 * SECOND,
        ) {
            let new = Trip(0, 0, 0).measure(ahead - step);
            let offset = new.following(Trip(0, 0, 0).measure(ahead), Time(0));
            let stamp = reading(Time(step + 3 * SECOND), ahead - step);
            prop_assert_eq!(offset.for_entry(stamp).to_local(stamp), new.to_local(stamp));
        }

        #[test]
        fn no_reading_overflows(times in any::<[i64; 4]>(), (then, now) in any::<(i64, i64)>()) {
            let offset = Offset::measured(Time(times[0]), RedisTime(times[1]), Time(times[2]));
            let (then, now) = (Time(then), Time(now));
            let offset = offset.narrowed(then, Offset::default(), now).narrowed(then, offset, now);
            offset.to_redis(Time(times[3])).millis();
            offset.for_entry(RedisTime(times[0])).to_local(RedisTime(times[3]));
        }
    }
}
