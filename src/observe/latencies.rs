//! How long loads took.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;
use serde::ser::SerializeStruct;

/// A distribution of durations, accurate to 1%. It serialises as a count and some quantiles.
///
/// ```
/// # use std::io;
/// # use herdless::Cache;
/// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
/// # let load = |n: u64| async move { Ok::<_, io::Error>((n < 100).then(|| n * n)) };
/// # let squares = Cache::builder("squares").build_with_loader(load)?;
/// squares.get(&3).await?;
/// let latency = squares.stats().load_latency;
/// println!("{} loads, p99 {:?}", latency.count(), latency.quantile(0.99));
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Latencies(Option<Histogram<u64>>);

impl Latencies {
    /// The number of durations.
    ///
    /// ```
    /// # use std::io;
    /// # use herdless::Cache;
    /// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
    /// # let load = |n: u64| async move { Ok::<_, io::Error>((n < 100).then(|| n * n)) };
    /// # let squares = Cache::builder("squares").build_with_loader(load)?;
    /// squares.get(&3).await?;
    /// assert_eq!(squares.stats().load_latency.count(), 1);
    /// # Ok(()) }
    /// ```
    pub fn count(&self) -> u64 {
        self.0.as_ref().map_or(0, Histogram::len)
    }

    /// The duration that this share of them did not exceed: 0.99 for the p99, 1.0 for the longest.
    ///
    /// ```
    /// # use std::io;
    /// # use herdless::Cache;
    /// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
    /// # let load = |n: u64| async move { Ok::<_, io::Error>((n < 100).then(|| n * n)) };
    /// # let squares = Cache::builder("squares").build_with_loader(load)?;
    /// squares.get(&3).await?;
    /// let latency = squares.stats().load_latency;
    /// assert!(latency.quantile(0.5) <= latency.quantile(1.0));
    /// # Ok(()) }
    /// ```
    pub fn quantile(&self, quantile: f64) -> Duration {
        Duration::from_micros(
            self.0.as_ref().map_or(0, |micros| micros.value_at_quantile(quantile)),
        )
    }

    /// Each recorded duration, with how often it occurred.
    #[cfg(feature = "metrics")]
    pub(super) fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        let recorded = self.0.iter().flat_map(Histogram::iter_recorded);
        recorded.map(|bucket| {
            (Duration::from_micros(bucket.value_iterated_to()), bucket.count_at_value())
        })
    }

    pub(super) fn record(&mut self, took: Duration) {
        if self.0.is_none() {
            self.0 = Histogram::new(2).ok();
        }
        if let Some(micros) = &mut self.0 {
            let _ = micros.record(took.as_micros().try_into().unwrap_or(u64::MAX));
        }
    }

    pub(super) fn since(&self, earlier: &Self) -> Self {
        let Some(earlier) = &earlier.0 else { return self.clone() };
        Self(
            self.0
                .clone()
                .and_then(|mut micros| micros.subtract(earlier).is_ok().then_some(micros)),
        )
    }
}

impl Serialize for Latencies {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Latencies", 5)?;
        fields.serialize_field("count", &self.count())?;
        for (name, quantile) in [
            ("p50_seconds", 0.5),
            ("p90_seconds", 0.9),
            ("p99_seconds", 0.99),
            ("max_seconds", 1.0),
        ] {
            fields.serialize_field(name, &self.quantile(quantile).as_secs_f64())?;
        }
        fields.end()
    }
}

impl fmt::Debug for Latencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Latencies")
            .field("count", &self.count())
            .field("p50", &self.quantile(0.5))
            .field("p99", &self.quantile(0.99))
            .finish()
    }
}
