//! The Bloom filter of existing keys. A wrong "absent" is the one thing that it must never say.
//!
//! Two filters exist at all times. `serving` answers. `next` has collected every announcement
//! since the last rebuild, and the next rebuild streams into it. So a key that is announced just
//! before or during a rebuild is kept, even if the stream's snapshot lacks it.
//!
//! `serving` denies a key only while it is young enough, and no announcement can have been missed
//! since its stream began.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_utils::sync::ShardedLock;
use fastbloom::AtomicBloomFilter;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};

use crate::clock::Time;
use crate::entry::KeyHash;
use crate::error::{BoxError, Error};
use crate::policy::NOT_ZERO;

const MAX_BITS: usize = 1 << 31;

type KeySource<K> = dyn Fn() -> BoxStream<'static, Result<K, BoxError>> + Send + Sync;

/// A guard that answers "absent" for keys that are not in the origin, without asking anyone.
///
/// The cache fills it from a stream of the existing keys, and rebuilds it in the background before
/// it reaches `max_age`. `set`, `invalidate` and [`announce`](crate::Cache::announce) add a key on
/// every instance. A row that appears unannounced is denied for at most `max_age`. While the filter
/// is unfilled, too old, or may have missed an announcement, it lets every key through.
///
/// ```
/// # use std::{convert::Infallible, time::Duration};
/// # use herdless::{BloomFilter, Cache};
/// # #[tokio::main] async fn main() -> Result<(), herdless::Error> {
/// let ids = || futures_util::stream::iter((0..1_000_u64).map(Ok::<_, Infallible>));
/// let cache = Cache::builder("products")
///     .bloom_filter(BloomFilter::new(1_000, 0.000_001, Duration::from_secs(600), ids))
///     .build_with_loader(|id| async move { Ok::<_, Infallible>((id < 1_000).then_some(id)) })?;
/// cache.rebuild_filter().await?;
///
/// assert!(cache.get(&123_456).await?.is_none());
/// assert_eq!(cache.stats().loads, 0);
/// # Ok(()) }
/// ```
pub struct BloomFilter<K> {
    expected_keys: usize,
    false_positive_rate: f64,
    max_age: Duration,
    source: Box<KeySource<K>>,
}

impl<K> BloomFilter<K> {
    /// A filter that lets through `false_positive_rate` of unknown keys while it holds
    /// `expected_keys`. It takes 2.4 bytes a key at 1%. `keys` is called for each rebuild.
    pub fn new<S, E>(
        expected_keys: usize,
        false_positive_rate: f64,
        max_age: Duration,
        keys: impl Fn() -> S + Send + Sync + 'static,
    ) -> Self
    where
        S: Stream<Item = Result<K, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let source = Box::new(move || keys().map_err(|error| error.into()).boxed());
        Self { expected_keys, false_positive_rate, max_age, source }
    }

    fn empty(&self) -> AtomicBloomFilter {
        AtomicBloomFilter::with_false_pos(self.false_positive_rate)
            .expected_items(self.expected_keys)
    }
}

impl<K> fmt::Debug for BloomFilter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BloomFilter")
            .field("expected_keys", &self.expected_keys)
            .field("false_positive_rate", &self.false_positive_rate)
            .field("max_age", &self.max_age)
            .finish_non_exhaustive()
    }
}

pub(crate) struct Bloom<K> {
    options: BloomFilter<K>,
    /// If it is poisoned, every key is let through.
    filters: ShardedLock<Filters>,
    /// How often announcements may have been missed.
    doubts: AtomicU64,
    rebuilding: tokio::sync::Mutex<()>,
}

struct Filters {
    serving: Option<(AtomicBloomFilter, Snapshot)>,
    next: AtomicBloomFilter,
}

/// The state of things when a stream began.
#[derive(Clone, Copy)]
struct Snapshot {
    at: Time,
    doubts: u64,
}

impl<K> Bloom<K> {
    pub(crate) fn new(options: BloomFilter<K>) -> Result<Self, Error> {
        let BloomFilter { expected_keys, false_positive_rate: rate, max_age, .. } = options;
        let require = |holds, problem: &str| Error::require(holds, "bloom_filter", problem);
        require(expected_keys > 0, &format!("expected_keys {NOT_ZERO}"))?;
        require(!max_age.is_zero(), &format!("max_age {NOT_ZERO}"))?;
        require(rate > 0.0 && rate < 1.0, "false_positive_rate must lie between 0 and 1")?;
        require(
            fastbloom::optimal_size(expected_keys, rate) <= MAX_BITS,
            "would take more than 512 MiB",
        )?;
        let filters = ShardedLock::new(Filters { serving: None, next: options.empty() });
        Ok(Self {
            options,
            filters,
            doubts: AtomicU64::new(0),
            rebuilding: tokio::sync::Mutex::new(()),
        })
    }

    pub(crate) fn denies(&self, hash: KeyHash, now: Time) -> bool {
        self.when_younger_than(self.options.max_age, now, |filter| !filter.contains_hash(hash.0))
    }

    pub(crate) fn is_trusted(&self, now: Time) -> bool {
        self.when_younger_than(self.options.max_age, now, |_| true)
    }

    pub(crate) fn max_age(&self) -> Duration {
        self.options.max_age
    }

    /// Rebuilding starts at half the maximum age, so that a slow stream leaves no gap.
    pub(crate) fn is_due(&self, now: Time) -> bool {
        !self.when_younger_than(self.options.max_age / 2, now, |_| true)
    }

    fn when_younger_than(
        &self,
        age: Duration,
        now: Time,
        ask: impl FnOnce(&AtomicBloomFilter) -> bool,
    ) -> bool {
        let Ok(filters) = self.filters.read() else { return false };
        filters.serving.as_ref().is_some_and(|(filter, snapshot)| {
            now < snapshot.at + age
                && snapshot.doubts == self.doubts.load(Ordering::SeqCst)
                && ask(filter)
        })
    }

    pub(crate) fn announce(&self, hash: KeyHash) {
        let Ok(filters) = self.filters.read() else { return };
        filters.next.insert_hash(hash.0);
        if let Some((filter, _)) = &filters.serving {
            filter.insert_hash(hash.0);
        }
    }

    /// Announcements may have been missed, so the filter stands aside until it is rebuilt.
    pub(crate) fn doubt(&self) {
        self.doubts.fetch_add(1, Ordering::SeqCst);
    }

    /// One rebuild runs at a time, and holds this.
    pub(crate) async fn turn_to_rebuild(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.rebuilding.lock().await
    }

    /// A stream that fails leaves some real keys in `next`, which does no harm.
    pub(crate) async fn rebuild(
        &self,
        now: Time,
        hash: impl Fn(&K) -> KeyHash,
    ) -> Result<(), Error> {
        let snapshot = Snapshot { at: now, doubts: self.doubts.load(Ordering::SeqCst) };
        let stream = async {
            let mut chunks = (self.options.source)().map_ok(|key| hash(&key)).ready_chunks(1024);
            while let Some(chunk) = chunks.next().await {
                if let Ok(filters) = self.filters.read() {
                    for hash in chunk {
                        filters.next.insert_hash(hash.map_err(Error::loader)?.0);
                    }
                }
                tokio::task::yield_now().await;
            }
            Ok(())
        };
        // Past `max_age` the result would be useless, but a short `max_age` must not starve it.
        let limit = self.options.max_age.max(Duration::from_secs(10));
        let too_slow = |_| {
            Error::new(
                crate::ErrorKind::Timeout,
                "the Bloom filter's key stream took longer than `max_age`",
            )
        };
        tokio::time::timeout(limit, stream).await.map_err(too_slow)??;
        let empty = self.options.empty();
        if let Ok(mut filters) = self.filters.write() {
            filters.serving = Some((std::mem::replace(&mut filters.next, empty), snapshot));
        }
        Ok(())
    }
}
