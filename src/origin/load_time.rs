//! How long loads have been taking, and so whether a queued one is still worth starting.
//!
//! Under a lasting overload the head of the queue is always about to time out. Were it started,
//! the origin would get a query for every request, each dropped early, and none would be answered.

use std::time::Duration;

use parking_lot::Mutex;

/// The latest load counts for one part in this many.
const SMOOTHING: u32 = 8;

pub(super) struct LoadTimeEstimate {
    /// A load that timed out counts for as long as it ran, so the mean catches up with a slowdown.
    mean: Mutex<Option<Duration>>,
    load_timeout: Duration,
}

impl LoadTimeEstimate {
    pub(super) fn new(load_timeout: Duration) -> Self {
        Self { mean: Mutex::new(None), load_timeout }
    }

    pub(super) fn record(&self, took: Duration) {
        let mut mean = self.mean.lock();
        *mean = Some(mean.map_or(took, |mean| mean - mean / SMOOTHING + took / SMOOTHING));
    }

    /// It never asks for more than half the load timeout, or a slow period would block every queued
    /// load.
    pub(super) fn allows(&self, time_left: Duration) -> bool {
        let mean = self.mean.lock().unwrap_or_default();
        time_left > mean.saturating_mul(2).min(self.load_timeout / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// One permit, and a request every 100 ms for a load of 200 ms. Gives the loads that were
    /// started and those that were answered.
    fn overload(worth_starting: impl Fn(&LoadTimeEstimate, Duration) -> bool) -> (u32, u32) {
        let (estimate, load) = (LoadTimeEstimate::new(TIMEOUT), Duration::from_millis(200));
        let (mut now, mut started, mut answered) = (Duration::ZERO, 0, 0);
        for request in 0..2_000 {
            let left = (load / 2 * request + TIMEOUT).saturating_sub(now);
            if worth_starting(&estimate, left) {
                now += load.min(left);
                estimate.record(load.min(left));
                started += 1;
                answered += u32::from(left >= load);
            }
        }
        (started, answered)
    }

    #[test]
    fn an_overloaded_origin_answers_all_that_it_is_asked() {
        assert_eq!(overload(|_, _| true), (2_000, 99));
        let (started, answered) = overload(LoadTimeEstimate::allows);
        assert_eq!(started, answered);
        assert!(answered >= 1_000, "{answered}");
    }

    #[test]
    fn no_history_admits_an_expired_load_or_refuses_a_new_one() {
        let (estimate, mut random) = (LoadTimeEstimate::new(TIMEOUT), fastrand::Rng::with_seed(1));
        for _ in 0..1_000 {
            assert!(!estimate.allows(Duration::ZERO) && estimate.allows(TIMEOUT.mul_f64(0.51)));
            estimate.record(Duration::from_nanos(random.u64(..) >> random.u32(..64)));
        }
    }
}
