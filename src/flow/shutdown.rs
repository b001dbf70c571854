//! A cache's orderly end, and the report of what it left undone.

use std::sync::atomic::Ordering;

use super::{AnyKey, AnyValue, Core};
use crate::clock::Time;

/// What [`shutdown`](crate::Cache::shutdown) could not finish.
///
/// ```
/// # use herdless::{Cache, Redis};
/// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
/// # let names: Cache<u64, &str> = Cache::builder("names").build()?;
/// let report = names.shutdown().await;
/// if !report.undelivered.is_empty() {
///     eprintln!("{} invalidations never reached Redis", report.undelivered.len());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shutdown<K> {
    /// Invalidations that never reached Redis. Other instances may serve the old values until
    /// those expire.
    pub undelivered: Vec<Undelivered<K>>,
    /// Leases that could not be released. They lapse by themselves.
    pub unreleased_leases: usize,
}

impl<K> Shutdown<K> {
    /// True if nothing was left undone.
    ///
    /// ```
    /// # use herdless::Cache;
    /// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
    /// # let names: Cache<u64, &str> = Cache::builder("names").build()?;
    /// assert!(names.shutdown().await.is_clean());
    /// # Ok(()) }
    /// ```
    pub fn is_clean(&self) -> bool {
        self.undelivered.is_empty() && self.unreleased_leases == 0
    }
}

/// An invalidation that never reached Redis.
///
/// ```
/// # use herdless::{Cache, Undelivered};
/// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
/// # let names: Cache<u64, &str> = Cache::builder("names").build()?;
/// for write in names.shutdown().await.undelivered {
///     match write {
///         Undelivered::Key(id) => eprintln!("invalidate {id}"),
///         Undelivered::Tag(tag) => eprintln!("invalidate the tag {tag}"),
///         Undelivered::All => eprintln!("clear the cache"),
///     }
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Undelivered<K> {
    /// A `set` or an `invalidate` of this key.
    Key(K),
    /// An `invalidate_tag`.
    Tag(String),
    /// A `clear`, or more writes than the queue holds.
    All,
}

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(crate) async fn shutdown(&self) -> Shutdown<K> {
        self.work.closed.store(true, Ordering::Release);
        self.l1.set_live_until(Time::LONG_AGO);
        self.l1.clear();
        self.work.upkeep.stop();
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            use crate::redis::Target;
            let (targets, unreleased_leases) = l2.space.close().await;
            let describe = |target| match target {
                Target::Key(address) => {
                    l2.key_at(&address).map_or(Undelivered::All, Undelivered::Key)
                }
                Target::Tag(tag) => Undelivered::Tag(tag),
                Target::All => Undelivered::All,
            };
            return Shutdown {
                undelivered: targets.into_iter().map(describe).collect(),
                unreleased_leases,
            };
        }
        Shutdown { undelivered: Vec::new(), unreleased_leases: 0 }
    }
}
