//! Building a cache: checking the options and putting the parts together.

mod options;
#[cfg(feature = "redis")]
mod redis;

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use crate::cache::Cache;
use crate::clock::Clock;
use crate::error::{BoxError, Error};
use crate::flow::{Core, Hooks, Work};
use crate::guard::{Bloom, BloomFilter};
use crate::loading::LoadingCache;
use crate::local::{Capacity, L1};
use crate::observe::Observer;
use crate::origin::{Batcher, Loader, Origin, OriginOptions, boxed};
use crate::policy::{NOT_ZERO, Policy};

/// The options of a cache, from [`Cache::builder`]. A bad one is an error when the cache is built.
///
/// ```
/// # use std::time::Duration;
/// # use herdless::Cache;
/// let pages: Cache<String, String> = Cache::builder("pages")
///     .ttl(Duration::from_secs(30))
///     .stale_while_revalidate(Duration::from_secs(300))
///     .weigher(|_, page: &String| page.len() as u32)
///     .max_capacity(64 << 20)
///     .build()?;
/// # Ok::<(), herdless::Error>(())
/// ```
#[must_use]
pub struct Builder<K, V> {
    name: String,
    clock: Clock,
    policy: Policy,
    hooks: Hooks<K, V>,
    bloom: Option<BloomFilter<K>>,
    hot_keys_kept_warm: usize,
    max_capacity: u64,
    negative_capacity: u64,
    origin: OriginOptions,
    #[cfg(feature = "redis")]
    l2: crate::redis::L2Options<K, V>,
}

impl<K, V> Builder<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    pub(crate) fn new(name: String) -> Self {
        Self {
            name,
            clock: Clock::default(),
            policy: Policy::default(),
            hooks: Hooks::default(),
            bloom: None,
            hot_keys_kept_warm: 0,
            max_capacity: 10_000,
            negative_capacity: 10_000,
            origin: OriginOptions::default(),
            #[cfg(feature = "redis")]
            l2: crate::redis::L2Options::default(),
        }
    }

    /// A cache whose loader comes with each call. It needs no runtime and connects to nothing yet.
    ///
    /// ```
    /// # use herdless::Cache;
    /// let names: Cache<u64, String> = Cache::builder("names").build()?;
    ///
    /// let error = Cache::<u64, String>::builder("names").jitter(2.0).build().unwrap_err();
    /// assert!(error.to_string().contains("`jitter`"));
    /// # Ok::<(), herdless::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// An option is bad, or contradicts another. The message names it.
    pub fn build(self) -> Result<Cache<K, V>, Error> {
        Error::require(
            self.origin.retry.is_none(),
            "retry",
            "needs a cache with a loader of its own",
        )?;
        Error::require(
            self.hot_keys_kept_warm == 0,
            "keep_hot_keys_warm",
            "needs a cache with a loader of its own",
        )?;
        self.assemble(None)
    }

    /// A cache that loads with `loader`. `Ok(None)` means that the key does not exist.
    ///
    /// ```
    /// # use std::{collections::HashMap, io};
    /// # use herdless::Cache;
    /// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
    /// let db = std::sync::Arc::new(HashMap::from([(1_u64, "Ada")]));
    /// let names = Cache::builder("names").build_with_loader(move |id| {
    ///     let db = db.clone();
    ///     async move { Ok::<_, io::Error>(db.get(&id).copied()) }
    /// })?;
    /// assert_eq!(names.get(&1).await?.as_deref(), Some(&"Ada"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build).
    pub fn build_with_loader<F, E>(
        self,
        loader: impl Fn(K) -> F + Send + Sync + 'static,
    ) -> Result<LoadingCache<K, V>, Error>
    where
        F: Future<Output = Result<Option<V>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        self.assemble(Some(Loader::Single(Arc::new(move |key| boxed(loader(key))))))
            .map(LoadingCache)
    }

    /// A cache that loads many keys in one call. Keys that `loader` leaves out are absent, and keys
    /// that it adds are ignored. Single misses and refreshes that are waiting go together too.
    ///
    /// ```
    /// # use std::io;
    /// # use herdless::Cache;
    /// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
    /// let squares = Cache::builder("squares").build_with_batch_loader(|ns: Vec<u64>| async move {
    ///     Ok::<_, io::Error>(ns.into_iter().map(|n| (n, n * n)).collect())
    /// })?;
    /// assert_eq!(squares.get_many(1..=3).await?.len(), 3);
    /// assert_eq!(squares.stats().loads, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build).
    pub fn build_with_batch_loader<F, E>(
        self,
        loader: impl Fn(Vec<K>) -> F + Send + Sync + 'static,
    ) -> Result<LoadingCache<K, V>, Error>
    where
        F: Future<Output = Result<HashMap<K, V>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        self.assemble(Some(Loader::Batch(Batcher::new(loader)))).map(LoadingCache)
    }

    fn check(&self) -> Result<(), Error> {
        Error::require(
            (1..=256).contains(&self.name.len()),
            "name",
            "must be from 1 to 256 bytes long",
        )?;
        Error::require(self.max_capacity > 0, "max_capacity", NOT_ZERO)?;
        Error::require(self.negative_capacity > 0, "negative_capacity", NOT_ZERO)?;
        Error::require(
            self.hot_keys_kept_warm <= 200,
            "keep_hot_keys_warm",
            "must be at most 200",
        )?;
        let conflict = self.policy.is_strict() && self.hooks.fallback.is_some();
        Error::require(
            !conflict,
            "fallback",
            "serves values that are not current, which `strict` forbids",
        )?;
        #[cfg(all(feature = "redis", feature = "test-util"))]
        Error::require(
            self.clock.manual.is_none() || self.l2.connection.is_none(),
            "clock",
            "cannot be used with `redis`, which keeps its own time",
        )?;
        self.policy.check()
    }

    fn assemble(self, loader: Option<Loader<K, V>>) -> Result<Cache<K, V>, Error> {
        self.check()?;
        let Self { clock, policy, hooks, .. } = self;
        let name = Arc::<str>::from(self.name);
        let observer = Arc::new(Observer::new(name.clone(), clock.now()));
        let origin = Arc::new(Origin::new(
            self.origin,
            policy.load_timeout,
            clock.clone(),
            observer.clone(),
        )?);
        let bloom = self.bloom.map(Bloom::new).transpose()?.map(Arc::new);
        let capacity = if hooks.weigher.is_some() { Capacity::Weight } else { Capacity::Entries };
        let l1 = L1::new(capacity(self.max_capacity), self.negative_capacity);
        #[cfg(feature = "redis")]
        let connect =
            self.l2.check(name.clone(), policy.longest_life(), observer.counters.clone())?;
        #[cfg(feature = "redis")]
        if connect.is_some() {
            l1.set_live_until(crate::clock::Time::LONG_AGO);
        }
        Ok(Cache(Arc::new_cyclic(|_core| Core {
            #[cfg(feature = "redis")]
            l2: connect.map(|connect| connect(_core.clone() as _)),
            name,
            clock,
            policy,
            hooks,
            loader,
            hot_keys_kept_warm: self.hot_keys_kept_warm,
            bloom,
            l1,
            origin,
            observer,
            work: Work::new(),
        })))
    }
}

impl<K, V> fmt::Debug for Builder<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("name", &self.name).finish_non_exhaustive()
    }
}
