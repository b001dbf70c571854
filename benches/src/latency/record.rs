//! From single requests to the figures of a run.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::writes::Missed;
use crate::report;

/// The steps of a run's timeline.
const SLICES: usize = 60;

/// The points of the percentile curve for each further nine.
const POINTS_PER_NINE: f64 = 20.0;

/// How a request ended.
#[derive(Debug)]
pub(super) enum Outcome {
    Fresh,
    /// With a value older than the TTL, whatever the cache says of it.
    Stale,
    /// With a value older than a finished write.
    Outdated(Missed),
    Failed(anyhow::Error),
}

pub(super) struct Recorder {
    duration: Duration,
    /// In nanoseconds, failed requests included.
    latency: Histogram<u64>,
    /// The same, by when requests were due.
    slices: Vec<Histogram<u64>>,
    stale: u64,
    older_than_own_write: u64,
    older_than_any_write: u64,
    first_failure: Option<String>,
    succeeded: u64,
}

/// One cache's run of one scenario.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Measurement {
    pub(super) name: &'static str,
    pub(super) requests: u64,
    pub(super) failed: u64,
    pub(super) first_failure: Option<String>,
    pub(super) stale: u64,
    /// Answers older than a write that had finished on the reader's instance.
    pub(super) older_than_own_write: u64,
    /// The same for a write on any instance, the reader's included.
    pub(super) older_than_any_write: u64,
    pub(super) failed_writes: u64,
    pub(super) origin_loads: usize,
    pub(super) redis_commands: Option<u64>,
    pub(super) p50_ms: f64,
    pub(super) p99_ms: f64,
    pub(super) p999_ms: f64,
    pub(super) max_ms: f64,
    pub(super) percentiles: Vec<Percentile>,
    pub(super) timeline: Vec<Slice>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Percentile {
    pub(super) quantile: f64,
    pub(super) ms: f64,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Slice {
    pub(super) middle_s: f64,
    /// `None` if no request was due.
    pub(super) p99_ms: Option<f64>,
    pub(super) origin_loads_per_s: f64,
}

impl Recorder {
    pub(super) fn new(duration: Duration) -> Self {
        // Sized now, so that recording allocates nothing.
        let histogram = |digits| {
            let mut histogram = Histogram::new_with_max(60_000_000_000, digits).expect("bounds");
            histogram.auto(true);
            histogram
        };
        Self {
            duration,
            latency: histogram(3),
            slices: vec![histogram(2); SLICES],
            stale: 0,
            older_than_own_write: 0,
            older_than_any_write: 0,
            first_failure: None,
            succeeded: 0,
        }
    }

    pub(super) fn record(&mut self, due: Duration, latency: Duration, outcome: Outcome) {
        let (nanos, slice) = (latency.as_nanos() as u64, self.slice_of(due));
        self.latency += nanos;
        self.slices[slice] += nanos;
        self.stale += u64::from(matches!(outcome, Outcome::Stale));
        self.older_than_own_write +=
            u64::from(matches!(outcome, Outcome::Outdated(Missed::OwnWrite)));
        self.older_than_any_write += u64::from(matches!(outcome, Outcome::Outdated(_)));
        match outcome {
            Outcome::Fresh | Outcome::Stale | Outcome::Outdated(_) => self.succeeded += 1,
            Outcome::Failed(error) => {
                (self.first_failure).get_or_insert_with(|| format!("{error:#}"));
            }
        }
    }

    /// By subtraction, so that a request whose task panicked is among them.
    pub(super) fn failed(&self, requests: u64) -> u64 {
        requests - self.succeeded
    }

    /// `loads` are the times at which the origin was asked, from the start of the run.
    pub(super) fn finish(
        &self,
        name: &'static str,
        requests: u64,
        loads: &[Duration],
        redis_commands: Option<u64>,
    ) -> Measurement {
        let at = |quantile| quantile_ms(&self.latency, quantile);
        let points = ((requests as f64).log10() * POINTS_PER_NINE).ceil() as u32;
        let percentile = |point| {
            let quantile = 1.0 - 0.1_f64.powf(f64::from(point) / POINTS_PER_NINE);
            let ms = at(quantile);
            Percentile { quantile, ms }
        };
        Measurement {
            name,
            requests,
            failed: self.failed(requests),
            first_failure: self.first_failure.clone(),
            stale: self.stale,
            older_than_own_write: self.older_than_own_write,
            older_than_any_write: self.older_than_any_write,
            failed_writes: 0,
            origin_loads: loads.len(),
            redis_commands,
            p50_ms: at(0.5),
            p99_ms: at(0.99),
            p999_ms: at(0.999),
            max_ms: at(1.0),
            percentiles: (0..=points).map(percentile).collect(),
            timeline: self.timeline(loads),
        }
    }

    fn timeline(&self, loads: &[Duration]) -> Vec<Slice> {
        let width = self.duration.as_secs_f64() / SLICES as f64;
        let mut counts = [0_u32; SLICES];
        for &load in loads.iter().filter(|&&load| load < self.duration) {
            counts[self.slice_of(load)] += 1;
        }
        let slice = |(index, latency): (usize, &Histogram<u64>)| Slice {
            middle_s: (index as f64 + 0.5) * width,
            p99_ms: (!latency.is_empty()).then(|| quantile_ms(latency, 0.99)),
            origin_loads_per_s: f64::from(counts[index]) / width,
        };
        self.slices.iter().enumerate().map(slice).collect()
    }

    fn slice_of(&self, time: Duration) -> usize {
        (time.as_nanos() * SLICES as u128 / self.duration.as_nanos()) as usize
    }
}

fn quantile_ms(nanos: &Histogram<u64>, quantile: f64) -> f64 {
    report::ms(Duration::from_nanos(nanos.value_at_quantile(quantile)))
}
