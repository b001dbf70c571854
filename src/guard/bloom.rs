//! The Bloom filter of existing keys. A wrong "absent" is the one thing that it must never say.
//!
//! Announced keys are kept apart from streamed ones, and outlast any number of rebuilds: they are
//! forgotten only for a stream that began at least `max_age` after them. So a stream may lag, as a
//! replica or an open transaction does. All filters have one size and one hash, so announcing a key
//! that was also streamed adds no false positives.
//!
//! A key is denied only while the stream is young enough, and no announcement can have been missed
//! since it began.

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

/// Of one filter. There are four during a rebuild.
const MAX_BITS: usize = 1 << 31;

/// Instances that lose trust in their filters together start their streams within this many times
/// the length of one. So about one instance in this many is streaming at any moment.
const SPREAD: u32 = 50;

type KeySource<K> = dyn Fn() -> BoxStream<'static, Result<K, BoxError>> + Send + Sync;

/// A guard that answers "absent" for keys that are not in the origin, without asking anyone.
///
/// The cache fills it from a stream of the existing keys, and rebuilds it in the background before
/// it reaches `max_age`. `set`, `invalidate` and [`announce`](crate::Cache::announce) add a key on
/// every instance, for at least `max_age` even if the stream lacks it. A row that appears unannounced
/// is denied for at most `max_age`. While the filter is unfilled, too old, or may have missed an
/// announcement, it lets every key through. After a lost connection or a `clear`, instances rebuild
/// at random times, within 50 times the length of a stream and at most half of `max_age`.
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
    /// `expected_keys`. It takes 3.6 bytes a key at 1%. `keys` is called for each rebuild.
    ///
    /// ```
    /// # use std::{io, time::Duration};
    /// # use herdless::BloomFilter;
    /// let ids = || futures_util::stream::iter([1, 2, 3].map(Ok::<u64, io::Error>));
    /// let filter = BloomFilter::new(1_000_000, 0.01, Duration::from_secs(600), ids);
    /// ```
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
    rebuilds_required: AtomicU64,
    rebuilding: tokio::sync::Mutex<()>,
}

struct Filters {
    streamed: Option<(AtomicBloomFilter, Snapshot)>,
    announced: AtomicBloomFilter,
    /// What was announced before that, and until when.
    earlier: Option<(AtomicBloomFilter, Time)>,
    /// How long the last two streams took.
    stream_times: [Option<Duration>; 2],
}

impl Filters {
    fn contain(&self, hash: KeyHash) -> bool {
        self.streamed.as_ref().is_some_and(|(filter, _)| filter.contains_hash(hash.0))
            || self.announced.contains_hash(hash.0)
            || self.earlier.as_ref().is_some_and(|(filter, _)| filter.contains_hash(hash.0))
    }
}

/// The state of things when a stream began.
#[derive(Clone, Copy)]
struct Snapshot {
    at: Time,
    rebuilds_required: u64,
}

impl<K> Bloom<K> {
    pub(crate) fn new(options: BloomFilter<K>) -> Result<Self, Error> {
        let BloomFilter { expected_keys, false_positive_rate: rate, max_age, .. } = options;
        let require = |holds, problem: &str| Error::require(holds, "bloom_filter", problem);
        require(expected_keys > 0, &format!("expected_keys {NOT_ZERO}"))?;
        require(!max_age.is_zero(), &format!("max_age {NOT_ZERO}"))?;
        require(rate > 0.0 && rate < 1.0, "false_positive_rate must lie between 0 and 1")?;
        // The count is bounded first, since `optimal_size` overflows on a huge one.
        require(
            expected_keys <= MAX_BITS && fastbloom::optimal_size(expected_keys, rate) <= MAX_BITS,
            "would take more than 1 GiB",
        )?;
        let filters = ShardedLock::new(Filters {
            streamed: None,
            announced: options.empty(),
            earlier: None,
            stream_times: [None; 2],
        });
        Ok(Self {
            options,
            filters,
            rebuilds_required: AtomicU64::new(0),
            rebuilding: tokio::sync::Mutex::new(()),
        })
    }

    pub(crate) fn denies(&self, hash: KeyHash, now: Time) -> bool {
        self.when_younger_than(self.options.max_age, now, |filters| !filters.contain(hash))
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

    /// The longest that a rebuild which is due may be put off. A gap or a `clear` reaches every
    /// instance at once, and they must not all stream at once.
    pub(crate) fn longest_delay(&self) -> Duration {
        let Ok(filters) = self.filters.read() else { return Duration::ZERO };
        let required = self.rebuilds_required.load(Ordering::SeqCst);
        if filters.streamed.as_ref().is_none_or(|(_, it)| it.rebuilds_required == required) {
            return Duration::ZERO;
        }
        // The shorter, so that one stream that stalled does not keep the filter aside for long.
        let stream_time = filters.stream_times.into_iter().flatten().min().unwrap_or_default();
        stream_time.saturating_mul(SPREAD).min(self.max_age() / 2)
    }

    fn when_younger_than(
        &self,
        age: Duration,
        now: Time,
        ask: impl FnOnce(&Filters) -> bool,
    ) -> bool {
        let Ok(filters) = self.filters.read() else { return false };
        filters.streamed.as_ref().is_some_and(|(_, snapshot)| {
            now < snapshot.at + age
                && snapshot.rebuilds_required == self.rebuilds_required.load(Ordering::SeqCst)
                && ask(&filters)
        })
    }

    pub(crate) fn announce(&self, hash: KeyHash) {
        if let Ok(filters) = self.filters.read() {
            filters.announced.insert_hash(hash.0);
        }
    }

    /// Announcements may have been missed, so the filter lets every key through until it is rebuilt.
    pub(crate) fn require_rebuild(&self) {
        self.rebuilds_required.fetch_add(1, Ordering::SeqCst);
    }

    /// One rebuild runs at a time, and holds this.
    pub(crate) async fn turn_to_rebuild(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.rebuilding.lock().await
    }

    /// `now` is from before the call. A stream that fails, or is dropped, changes nothing.
    pub(crate) async fn rebuild(
        &self,
        now: Time,
        hash: impl Fn(&K) -> KeyHash,
    ) -> Result<(), Error> {
        let snapshot =
            Snapshot { at: now, rebuilds_required: self.rebuilds_required.load(Ordering::SeqCst) };
        let (began, streamed) = (Time::now(), self.options.empty());
        let stream = async {
            let mut chunks = (self.options.source)().map_ok(|key| hash(&key)).ready_chunks(1024);
            while let Some(chunk) = chunks.next().await {
                for hash in chunk {
                    streamed.insert_hash(hash.map_err(Error::loader)?.0);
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
            let took = Time::now().since(began);
            filters.streamed = Some((streamed, snapshot));
            filters.stream_times = [filters.stream_times[1], Some(took)];
            if filters.earlier.as_ref().is_none_or(|(_, until)| *until + self.max_age() <= now) {
                let until = now + took;
                filters.earlier = Some((std::mem::replace(&mut filters.announced, empty), until));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::hash::BuildHasher;
    use std::io;
    use std::sync::Arc;

    use futures_util::stream;
    use parking_lot::Mutex;

    use super::*;

    const MAX_AGE: Duration = Duration::from_secs(600);

    /// What the next stream gives. `None` is an error.
    type Rows = Arc<Mutex<Vec<Option<u64>>>>;

    fn hash(key: &u64) -> KeyHash {
        KeyHash(foldhash::quality::FixedState::with_seed(1).hash_one(key))
    }

    fn filter(expected_keys: usize, rate: f64) -> (Bloom<u64>, Rows) {
        let rows = Rows::default();
        let source = rows.clone();
        let keys = move || {
            stream::iter(source.lock().clone()).map(|row| row.ok_or(io::Error::other("lost")))
        };
        (Bloom::new(BloomFilter::new(expected_keys, rate, MAX_AGE, keys)).unwrap(), rows)
    }

    #[tokio::test]
    async fn no_order_of_events_denies_a_key_that_was_streamed_or_lately_announced() {
        for seed in 0..200 {
            let (mut random, (bloom, rows)) = (fastrand::Rng::with_seed(seed), filter(64, 1e-9));
            let (mut now, mut trusted_until) = (Time(0), Time::LONG_AGO);
            let (mut streamed, mut announced) = (Vec::new(), HashMap::new());
            for _ in 0..60 {
                match random.u8(..8) {
                    0 => {
                        bloom.require_rebuild();
                        trusted_until = Time::LONG_AGO;
                    }
                    1 | 2 => now = now + MAX_AGE.mul_f64(random.f64()),
                    3 | 4 => {
                        let key = random.u64(..40);
                        bloom.announce(hash(&key));
                        announced.insert(key, now);
                    }
                    _ => {
                        let row = |_| Some(random.u64(..44)).filter(|key| *key < 40);
                        let next: Vec<_> = (0..4).map(row).collect();
                        rows.lock().clone_from(&next);
                        assert_eq!(bloom.rebuild(now, hash).await.is_err(), next.contains(&None));
                        if !next.contains(&None) {
                            (streamed, trusted_until) = (next, now + MAX_AGE);
                            announced.retain(|_, at| now < *at + MAX_AGE);
                        }
                    }
                }
                for key in streamed.iter().flatten().chain(announced.keys()) {
                    assert!(!bloom.denies(hash(key), now), "seed {seed}, key {key}");
                }
                assert_eq!(bloom.denies(hash(&99), now), now < trusted_until, "seed {seed}");
            }
        }
    }

    #[tokio::test]
    async fn an_announced_key_that_no_stream_has_is_forgotten_in_the_end() {
        let (bloom, _) = filter(64, 1e-9);
        bloom.announce(hash(&7));
        for (now, denied) in [(Time(0), false), (Time(0) + MAX_AGE * 2, true)] {
            bloom.rebuild(now, hash).await.unwrap();
            assert_eq!(bloom.denies(hash(&7), now), denied);
        }
    }

    #[tokio::test]
    async fn the_false_positive_rate_holds_even_if_every_key_is_announced_too() {
        for rate in [0.1, 0.01] {
            let (bloom, rows) = filter(10_000, rate);
            *rows.lock() = (0..10_000).map(Some).collect();
            for _ in 0..2 {
                (0..10_000).for_each(|key| bloom.announce(hash(&key)));
                bloom.rebuild(Time(0), hash).await.unwrap();
            }
            let passed = (10_000..60_000).filter(|key| !bloom.denies(hash(key), Time(0))).count();
            assert!(passed as f64 <= 50_000.0 * rate * 1.25, "{passed} at {rate}");
        }
    }
}
