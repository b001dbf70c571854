//! Redis's clock as seen from here. Deadlines travel in its time, never in an instance's.

use std::time::Duration;

use crate::clock::Time;

/// Two honest clocks drift apart by less than one part in this many.
const DRIFT: u32 = 2_000;

/// Microseconds since 1970, by Redis's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::l2) struct RedisTime(pub(in crate::l2) i64);

impl RedisTime {
    pub(in crate::l2) fn millis(self) -> u64 {
        (self.0 / 1000).try_into().unwrap_or(0)
    }
}

/// Bounds on Redis's time minus ours, in microseconds. Each conversion takes the bound that makes
/// its result early, so no trip through Redis can extend a deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::l2) struct Offset {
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

    pub(in crate::l2) fn to_redis(self, time: Time) -> RedisTime {
        RedisTime(time.0.div_euclid(1000).saturating_add(self.least))
    }

    pub(in crate::l2) fn to_local(self, time: RedisTime) -> Time {
        Time(time.0.saturating_sub(self.most).saturating_mul(1000))
    }
}
