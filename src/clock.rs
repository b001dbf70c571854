//! Monotonic time. The wall clock is never read, so its skew and its steps cannot matter.

use std::ops::{Add, Sub};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

/// Nanoseconds since this process first read the clock. Arithmetic saturates.
///
/// It is signed because a value copied from Redis may be older than the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(crate) i64);

impl Time {
    pub(crate) const LONG_AGO: Self = Self(i64::MIN);
    pub(crate) const NEVER: Self = Self(i64::MAX);

    #[inline]
    pub(crate) fn now() -> Self {
        static SOURCE: LazyLock<(quanta::Clock, u64)> = LazyLock::new(|| {
            let clock = quanta::Clock::new();
            let start = clock.raw();
            (clock, start)
        });
        let (clock, start) = &*SOURCE;
        Self(clock.delta_as_nanos(*start, clock.raw()).cast_signed())
    }

    /// Zero if `earlier` is in fact later.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

fn nanos(span: Duration) -> i64 {
    span.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;
    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(span)))
    }
}

#[derive(Debug)]
pub(crate) struct AtomicTime(AtomicI64);

impl AtomicTime {
    pub(crate) fn new(time: Time) -> Self {
        Self(AtomicI64::new(time.0))
    }

    #[inline]
    pub(crate) fn get(&self) -> Time {
        Time(self.0.load(Ordering::Acquire))
    }

    pub(crate) fn set(&self, time: Time) {
        self.0.store(time.0, Ordering::Release);
    }

    /// True for exactly one of the callers who saw `seen`.
    pub(crate) fn advance(&self, seen: Time, to: Time) -> bool {
        self.0.compare_exchange(seen.0, to.0, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }
}

/// The end of a wait, on tokio's timer. `Duration::MAX` is accepted, as "no limit".
pub(crate) fn deadline_after(wait: Duration) -> tokio::time::Instant {
    const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 86_400);
    tokio::time::Instant::now() + wait.min(TEN_YEARS)
}

/// The clock by which one cache's values age.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock {
    #[cfg(feature = "test-util")]
    pub(crate) manual: Option<ManualClock>,
}

impl Clock {
    #[inline]
    pub(crate) fn now(&self) -> Time {
        #[cfg(feature = "test-util")]
        if let Some(manual) = &self.manual {
            return Time(manual.0.load(Ordering::Acquire));
        }
        Time::now()
    }
}

/// A clock that moves only when told to, for testing expiry without sleeping.
///
/// It drives lifetimes, ages, back-off, the circuit breaker, keys kept warm and the Bloom filter's
/// age. Timeouts and retry delays run on tokio's timer, which `tokio::time::pause` controls.
///
/// ```
/// # use std::time::Duration;
/// # use herdless::{Cache, ManualClock};
/// # #[tokio::main] async fn main() -> Result<(), herdless::Error> {
/// let clock = ManualClock::new();
/// let cache = Cache::builder("sessions").clock(clock.clone()).build()?;
/// cache.set(1, "ada").await?;
/// clock.advance(Duration::from_secs(60));
/// assert!(cache.get_cached(&1).await?.is_none());
/// # Ok(()) }
/// ```
#[cfg(feature = "test-util")]
#[derive(Clone, Debug, Default)]
pub struct ManualClock(std::sync::Arc<AtomicI64>);

#[cfg(feature = "test-util")]
impl ManualClock {
    /// A clock that stands still. Its clones show the same time.
    ///
    /// ```
    /// # use herdless::{Cache, ManualClock};
    /// let names: Cache<u64, String> = Cache::builder("names").clock(ManualClock::new()).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves the clock forward.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use herdless::{Cache, ManualClock};
    /// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
    /// # let clock = ManualClock::new();
    /// # let names: Cache<u64, &str> = Cache::builder("names").clock(clock.clone()).build()?;
    /// names.set(1, "Ada").await?;
    /// clock.advance(Duration::from_secs(5));
    /// assert_eq!(names.get_cached(&1).await?.map(|name| name.age().as_secs()), Some(5));
    /// # Ok(()) }
    /// ```
    pub fn advance(&self, by: Duration) {
        let step = |now| Some((Time(now) + by).0);
        let _ = self.0.fetch_update(Ordering::AcqRel, Ordering::Acquire, step);
    }
}
