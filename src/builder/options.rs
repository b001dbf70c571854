//! The options that every cache has.

use std::time::Duration;

use super::Builder;
use crate::error::Error;
use crate::guard::BloomFilter;
use crate::origin::{CircuitBreaker, OriginLimit, Retry};

/// Lifetimes.
impl<K, V> Builder<K, V> {
    /// The longest that a value is fresh. Default: 60 s.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.policy.ttl.store(ttl);
        self
    }

    /// A TTL for each value, in place of [`ttl`](Self::ttl). Zero means that it is not cached.
    pub fn ttl_with(mut self, ttl: impl Fn(&K, &V) -> Duration + Send + Sync + 'static) -> Self {
        self.hooks.ttl = Some(Box::new(ttl));
        self
    }

    /// A shorter lifetime in L1, after which a value is read from Redis again. Default: none.
    pub fn l1_ttl(mut self, ttl: Duration) -> Self {
        self.policy.l1_ttl = Some(ttl);
        self
    }

    /// Each lifetime is shortened by a random share of up to this, so that values which were
    /// loaded together do not expire together. From 0 to below 1. Default: 0.1.
    pub fn jitter(mut self, share: f64) -> Self {
        self.policy.jitter = share;
        self
    }

    /// Whether a read near the end of a value's life reloads it in the background. Default: on.
    ///
    /// "Near" is the last tenth of its life, or twice its load time if that is longer, plus a
    /// random quarter of that, and never more than half of its life.
    pub fn refresh_ahead(mut self, on: bool) -> Self {
        self.policy.refresh_ahead = on;
        self
    }

    /// [Keeps warm](crate::LoadingCache::keep_warm) this many of the hottest keys, up to 200, and
    /// lets each go when it cools below one read a second. It needs a cache with a loader of its
    /// own. Default: none.
    pub fn keep_hot_keys_warm(mut self, keys: usize) -> Self {
        self.hot_keys_kept_warm = keys;
        self
    }

    /// How long "does not exist" is remembered, at most the TTL. Zero turns it off. Default: 30 s.
    pub fn negative_ttl(mut self, ttl: Duration) -> Self {
        self.policy.negative_ttl = ttl;
        self
    }

    /// Ages values by a clock that the test moves. It cannot be used with Redis.
    #[cfg(feature = "test-util")]
    pub fn clock(mut self, clock: crate::ManualClock) -> Self {
        self.clock.manual = Some(clock);
        self
    }
}

/// Stale values.
impl<K, V> Builder<K, V> {
    /// For this long after the TTL, a read gets the old value at once, and it is reloaded behind.
    /// Default: zero.
    pub fn stale_while_revalidate(mut self, window: Duration) -> Self {
        self.policy.stale_while_revalidate = window;
        self
    }

    /// For this long after the TTL, the old value stands in when Redis or the origin fails or is
    /// slow. Default: 5 min.
    pub fn stale_if_error(mut self, window: Duration) -> Self {
        self.policy.stale_if_error = window;
        self
    }

    /// Never serves a stale value: for stock counts, prices and permissions. While Redis is down,
    /// every read goes to the origin, merged and under the limit.
    ///
    /// It is still a cache. Another instance's invalidation counts from when its notice arrives,
    /// and an instance that is cut off takes up to 2 s to notice.
    pub fn strict(mut self) -> Self {
        *self.policy.strict.get_mut() = true;
        self
    }

    /// Answers a read that has failed and has no stale value. `None` lets the error through. The
    /// value is labelled stale, with [`Source::Fallback`](crate::Source), and is never stored.
    pub fn fallback(
        mut self,
        fallback: impl Fn(&K, &Error) -> Option<V> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.fallback = Some(Box::new(fallback));
        self
    }
}

/// Size.
impl<K, V> Builder<K, V> {
    /// The number of values in L1, or their total weight with a [`weigher`](Self::weigher).
    /// Default: 10,000.
    pub fn max_capacity(mut self, capacity: u64) -> Self {
        self.max_capacity = capacity;
        self
    }

    /// Weighs each value against [`max_capacity`](Self::max_capacity). Zero counts as one.
    pub fn weigher(mut self, weigh: impl Fn(&K, &V) -> u32 + Send + Sync + 'static) -> Self {
        self.hooks.weigher = Some(Box::new(weigh));
        self
    }

    /// The number of absences that L1 remembers, apart from its values. Default: 10,000.
    pub fn negative_capacity(mut self, capacity: u64) -> Self {
        self.negative_capacity = capacity;
        self
    }
}

/// Keys.
impl<K, V> Builder<K, V> {
    /// Groups values for [`invalidate_tag`](crate::Cache::invalidate_tag). Absence has no tags.
    pub fn tags(mut self, tags: impl Fn(&K, &V) -> Vec<String> + Send + Sync + 'static) -> Self {
        self.hooks.tags = Some(Box::new(tags));
        self
    }

    /// A key for which `is_valid` is false is absent: Redis and the origin are not asked, nothing
    /// is remembered, and a `set` of it is an error.
    pub fn key_validator(mut self, is_valid: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        self.hooks.validator = Some(Box::new(is_valid));
        self
    }

    /// Answers "absent" for keys that are not in this filter of the existing ones.
    pub fn bloom_filter(mut self, filter: BloomFilter<K>) -> Self {
        self.bloom = Some(filter);
        self
    }
}

/// The origin.
impl<K, V> Builder<K, V> {
    /// A caller that has a usable stale value waits no longer than this. The load goes on.
    /// Default: 1 s.
    pub fn soft_timeout(mut self, timeout: Duration) -> Self {
        self.policy.soft_timeout = timeout;
        self
    }

    /// The hard end of one fill, queueing, retries and waiting for a peer included. The loader's
    /// future is then dropped. Default: 10 s.
    pub fn load_timeout(mut self, timeout: Duration) -> Self {
        self.policy.load_timeout = timeout;
        self
    }

    /// How many loads this cache runs at once. A batch is one load. Default: 128.
    ///
    /// A loader that reads the cache lends its place to the load that it waits for.
    pub fn max_concurrent_loads(mut self, loads: usize) -> Self {
        self.origin.max_concurrent_loads = Some(loads);
        self
    }

    /// How many more may wait, callers before background reloads. Past that, a call gets its stale
    /// value, else the fallback, else [`Overloaded`](crate::ErrorKind::Overloaded). Default: 10,000.
    pub fn max_queued_loads(mut self, loads: usize) -> Self {
        self.origin.max_queued_loads = Some(loads);
        self
    }

    /// Shares one limit with other caches, in place of the two options above.
    pub fn origin_limit(mut self, limit: OriginLimit) -> Self {
        self.origin.shared_limit = Some(limit);
        self
    }

    /// The most keys in one call of a batch loader, and in one exchange with Redis. Default: 500.
    pub fn max_batch_size(mut self, keys: usize) -> Self {
        self.origin.max_batch_size = keys;
        self
    }

    /// Tries a failed load again. It needs a cache with a loader of its own. Default: no retries.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.origin.retry = Some(retry);
        self
    }

    /// Stops calling an origin that keeps failing. Default: none.
    pub fn circuit_breaker(mut self, breaker: CircuitBreaker) -> Self {
        self.origin.breaker = Some(breaker);
        self
    }
}
