//! How long values live, and when an old one may be served.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use crossbeam_utils::atomic::AtomicCell;

use crate::clock::Time;
use crate::entry::Deadlines;
use crate::error::Error;

pub(crate) struct Policy {
    // An operator can change these two on a running cache. A fresh hit reads neither.
    pub(crate) ttl: AtomicCell<Duration>,
    pub(crate) strict: AtomicBool,

    pub(crate) jitter: f64,
    pub(crate) refresh_ahead: bool,
    pub(crate) l1_ttl: Option<Duration>,
    pub(crate) negative_ttl: Duration,
    pub(crate) stale_while_revalidate: Duration,
    pub(crate) stale_if_error: Duration,
    pub(crate) soft_timeout: Duration,
    pub(crate) load_timeout: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            ttl: AtomicCell::new(Duration::from_secs(60)),
            strict: AtomicBool::new(false),
            jitter: 0.1,
            refresh_ahead: true,
            l1_ttl: None,
            negative_ttl: Duration::from_secs(30),
            stale_while_revalidate: Duration::ZERO,
            stale_if_error: Duration::from_secs(300),
            soft_timeout: Duration::from_secs(1),
            load_timeout: Duration::from_secs(10),
        }
    }
}

pub(crate) const NOT_ZERO: &str = "must be greater than zero";

impl Policy {
    pub(crate) fn check(&self) -> Result<(), Error> {
        Error::require(!self.ttl.load().is_zero(), "ttl", NOT_ZERO)?;
        Error::require(self.l1_ttl != Some(Duration::ZERO), "l1_ttl", NOT_ZERO)?;
        Error::require(!self.load_timeout.is_zero(), "load_timeout", NOT_ZERO)?;
        Error::require(
            (0.0..1.0).contains(&self.jitter),
            "jitter",
            "must be at least 0 and below 1",
        )?;
        Error::require(
            !self.is_strict() || self.stale_while_revalidate.is_zero(),
            "stale_while_revalidate",
            "serves stale values, which `strict` forbids",
        )
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.strict.load(Ordering::Acquire)
    }

    /// The deadlines of a value that took `load_time` to load.
    ///
    /// A strict cache stamps the stale window too, so that it has values to serve if it is
    /// switched to stale serving in an incident.
    pub(crate) fn for_value(&self, now: Time, ttl: Duration, load_time: Duration) -> Deadlines {
        self.deadlines(now, ttl, if ttl.is_zero() { ttl } else { self.stale_window() }, load_time)
    }

    fn stale_window(&self) -> Duration {
        self.stale_while_revalidate.max(self.stale_if_error)
    }

    /// How long a value is kept under the cache's own TTL.
    #[cfg(feature = "redis")]
    pub(crate) fn longest_life(&self) -> Duration {
        self.ttl.load().saturating_add(self.stale_window())
    }

    /// Absence cannot carry the stale label, so it has no stale window.
    pub(crate) fn for_absence(&self, now: Time, load_time: Duration) -> Deadlines {
        self.deadlines(now, self.negative_ttl.min(self.ttl.load()), Duration::ZERO, load_time)
    }

    fn deadlines(
        &self,
        now: Time,
        ttl: Duration,
        window: Duration,
        load_time: Duration,
    ) -> Deadlines {
        let life = self.jittered((now + ttl).since(now));
        // The lead leaves room for a reload twice as slow as this load. Its random part keeps
        // keys that were loaded together from being refreshed together.
        let lead = (life / 10).max(load_time.saturating_mul(2)).min(life);
        let lead = lead.mul_f64(1.0 + fastrand::f64() / 4.0).min(life / 2);
        let fresh_until = now + life;
        Deadlines {
            loaded_at: now,
            refresh_at: fresh_until - lead,
            fresh_until,
            stale_until: fresh_until + window,
        }
    }

    /// When L1 must ask Redis again about a copy that it takes now.
    pub(crate) fn hit_until(&self, now: impl FnOnce() -> Time, deadlines: &Deadlines) -> Time {
        let limit = self.l1_ttl.map_or(Time::NEVER, |ttl| now() + self.jittered(ttl));
        limit.min(deadlines.fresh_until)
    }

    fn jittered(&self, life: Duration) -> Duration {
        life.saturating_sub(life.mul_f64(self.jitter * fastrand::f64()))
    }
}

/// The pause before a key is reloaded in the background again, after this many failed loads.
pub(crate) fn reload_pause(failures: u8) -> Duration {
    const LONGEST: Duration = Duration::from_secs(4);
    let mut pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(LONGEST / 2)
        .without_max_times()
        .with_jitter()
        .build();
    pauses.nth(failures.into()).unwrap_or(LONGEST)
}
