//! A cache's background tasks, from its first call to its shutdown.
//!
//! They hold the cache only weakly, and end when its last handle and its last fill are gone.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::JoinSet;

use super::{AnyKey, AnyValue, Core};
use crate::clock::Time;
use crate::error::{Error, shielded_async};
use crate::guard::Bloom;
use crate::observe::Event;
use crate::policy::reload_pause;

pub(super) const TICK: Duration = Duration::from_secs(1);
/// A sweep visits every entry, so a large cache sweeps less often.
const SWEEP_PAUSE_PER_ENTRY: Duration = Duration::from_micros(20);
const FILTER_POLL: Duration = Duration::from_millis(50);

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
    /// Makes sure that the background tasks are running. Every call that is not a hit does.
    pub(super) fn start(self: &Arc<Self>) -> Result<(), Error> {
        if self.is_closed() {
            return Err(Error::shut_down());
        }
        self.work.upkeep.ensure(|| ((), Self::run_tasks(Arc::downgrade(self))))?;
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            l2.space.start()?;
        }
        Ok(())
    }

    pub(crate) async fn ready(self: &Arc<Self>) -> Result<(), Error> {
        self.start()?;
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            l2.space.ready().await?;
        }
        Ok(())
    }

    async fn run_tasks(weak: Weak<Self>) {
        let mut tasks = JoinSet::new();
        if let Some(core) = weak.upgrade().filter(|core| !core.is_closed()) {
            tasks.spawn(Self::tend_l1(weak.clone()));
            tasks.spawn(Self::watch(weak.clone()));
            if core.loader.is_some() {
                tasks.spawn(Self::tend_warm_keys(weak.clone(), core.work.warm.clone()));
            }
            if let Some(bloom) = &core.bloom {
                tasks.spawn(Self::tend_filter(weak, bloom.clone()));
            }
            #[cfg(feature = "redis")]
            if let Some(space) = core.l2.as_ref().map(|l2| l2.space.clone()) {
                tasks.spawn(async move { space.tend().await });
            }
        }
        // If one panics, all end, and the next call starts them again.
        tasks.join_next().await;
    }

    async fn tend_l1(core: Weak<Self>) {
        let mut swept = Time::now();
        loop {
            tokio::time::sleep(TICK).await;
            let Some(core) = core.upgrade() else { return };
            core.l1.maintain();
            let entries = u32::try_from(core.l1.len()).unwrap_or(u32::MAX);
            if Time::now() >= swept + SWEEP_PAUSE_PER_ENTRY * entries {
                core.l1.sweep(core.clock.now()).await;
                swept = Time::now();
            }
        }
    }

    async fn tend_filter(weak: Weak<Self>, bloom: Arc<Bloom<K>>) {
        let mut failures = 0_u8;
        loop {
            let turn = bloom.turn_to_rebuild().await;
            let Some(core) = weak.upgrade() else { return };
            let now = core.clock.now();
            // Subscribed before streaming, or an announcement could fall between the two.
            let rebuild = (core.l1.is_live(now) && bloom.is_due(now))
                .then(|| core.stream_into(bloom.clone()));
            drop(core);
            let mut pause = FILTER_POLL;
            if let Some(rebuild) = rebuild {
                let started = Time::now();
                failures = if rebuild.await.is_ok() { 0 } else { failures.saturating_add(1) };
                // However often the link flaps, the origin streams for at most half of the time.
                let rest = if failures == 0 {
                    (bloom.max_age() / 4).min(TICK)
                } else {
                    reload_pause(failures)
                };
                pause = Time::now().since(started).max(rest);
            }
            drop(turn);
            tokio::time::sleep(pause).await;
        }
    }

    /// The future does not keep the cache alive, since the stream may take long.
    fn stream_into(
        &self,
        bloom: Arc<Bloom<K>>,
    ) -> impl Future<Output = Result<(), Error>> + use<K, V> {
        let (now, hash, observer) = (self.clock.now(), self.l1.hasher(), self.observer.clone());
        async move {
            let rebuilt = shielded_async("the Bloom filter's key stream", bloom.rebuild(now, hash))
                .await
                .and_then(|rebuilt| rebuilt);
            rebuilt.inspect_err(|error| {
                observer.emit(Event::FilterRebuildFailed { error: error.clone() })
            })
        }
    }

    pub(crate) async fn rebuild_filter(self: &Arc<Self>) -> Result<(), Error> {
        let bloom = self
            .bloom
            .as_ref()
            .ok_or_else(|| Error::option("bloom_filter", "is not set on this cache"))?;
        let _turn = bloom.turn_to_rebuild().await;
        self.start()?;
        // With Redis down the filter is built all the same, and rebuilt when the link is back.
        let _ = self.ready().await;
        self.stream_into(bloom.clone()).await
    }

    pub(crate) async fn shutdown(&self) -> Shutdown<K> {
        self.work.closed.store(true, Ordering::Release);
        self.l1.set_live_until(Time::LONG_AGO);
        self.l1.clear();
        self.work.upkeep.stop();
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            use crate::l2::Target;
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
