//! The options of a cache that has Redis.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Builder;
use crate::codec::{Codec, MessagePack};
use crate::redis::{KeyFormat, Redis};

/// Redis.
impl<K, V> Builder<K, V> {
    /// Shares entries, loads and invalidations with every instance that has a cache of this name.
    ///
    /// A key must deserialise to an equal one. Other instances get only what serde writes of a
    /// value, so a field under `#[serde(skip)]` has its default there: see docs/data.md.
    ///
    /// ```
    /// # use herdless::{Cache, Redis};
    /// let redis = Redis::open("redis://127.0.0.1:6379")?;
    /// let names: Cache<u64, String> = Cache::builder("names").redis(redis).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn redis(self, redis: Redis) -> Self
    where
        K: Serialize + DeserializeOwned + Eq,
        V: Serialize + DeserializeOwned,
    {
        self.redis_with_codec(redis, MessagePack)
    }

    /// [`redis`](Self::redis) if there is a link, for a service that runs with and without one.
    ///
    /// ```
    /// # use herdless::{Cache, Redis};
    /// # let redis_url: Option<String> = None;
    /// let redis = redis_url.map(Redis::open).transpose()?;
    /// let names: Cache<u64, String> = Cache::builder("names").optional_redis(redis).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn optional_redis(self, redis: Option<Redis>) -> Self
    where
        K: Serialize + DeserializeOwned + Eq,
        V: Serialize + DeserializeOwned,
    {
        match redis {
            Some(redis) => self.redis(redis),
            None => self,
        }
    }

    /// [`redis`](Self::redis) with another [codec](crate::codec) for the values.
    ///
    /// ```
    /// # use herdless::{Cache, Redis};
    /// # let redis = Redis::open("redis://127.0.0.1")?;
    /// use herdless::codec::Raw;
    ///
    /// let images: Cache<u64, Vec<u8>> =
    ///     Cache::builder("images").redis_with_codec(redis, Raw).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn redis_with_codec(mut self, redis: Redis, codec: impl Codec<V>) -> Self
    where
        K: Serialize + DeserializeOwned + Eq,
    {
        self.0.redis.connection = Some((redis, KeyFormat::new(), Box::new(codec)));
        self
    }

    /// Raise it when old code must not read new values, or the other way round. Default: 0.
    ///
    /// While two versions run, the higher one keeps the entries in Redis, the lower one loads those
    /// keys into its L1 only, and invalidations reach both.
    ///
    /// ```
    /// # use herdless::{Cache, Redis};
    /// # let redis = Redis::open("redis://127.0.0.1")?;
    /// let names: Cache<u64, String> =
    ///     Cache::builder("names").redis(redis).schema_version(2).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn schema_version(mut self, version: u32) -> Self {
        self.0.redis.schema_version = Some(version);
        self
    }

    /// Compresses values of more than this many bytes with LZ4. Any instance can read them.
    /// Default: no compression.
    ///
    /// ```
    /// # use herdless::{Cache, Redis};
    /// # let redis = Redis::open("redis://127.0.0.1")?;
    /// let pages: Cache<u64, String> =
    ///     Cache::builder("pages").redis(redis).compress_above(4096).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn compress_above(mut self, bytes: usize) -> Self {
        self.0.redis.compress_above = Some(bytes);
        self
    }

    /// The longest key, in bytes of its text form. A longer one is an error. Default: 4 KiB.
    ///
    /// ```
    /// # use herdless::{Cache, Redis};
    /// # let redis = Redis::open("redis://127.0.0.1")?;
    /// let searches: Cache<String, Vec<u64>> =
    ///     Cache::builder("searches").redis(redis).max_key_size(16 << 10).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn max_key_size(mut self, bytes: usize) -> Self {
        self.0.redis.max_key_size = bytes;
        self
    }

    /// The largest value in Redis, with its tags and before compression. A larger one is an error
    /// for `set`; from a loader it reaches its callers and L1 only. Default: 16 MiB.
    ///
    /// ```
    /// # use herdless::{Cache, Redis};
    /// # let redis = Redis::open("redis://127.0.0.1")?;
    /// let reports: Cache<u64, String> =
    ///     Cache::builder("reports").redis(redis).max_value_size(64 << 20).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn max_value_size(mut self, bytes: usize) -> Self {
        self.0.redis.max_value_size = bytes;
        self
    }

    /// How long other instances wait for one that has died while loading. A live one renews its
    /// lease, so this need not cover the load. From 50 ms to 60 s. Default: 3 s.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use herdless::{Cache, Redis};
    /// # let redis = Redis::open("redis://127.0.0.1")?;
    /// let names: Cache<u64, String> =
    ///     Cache::builder("names").redis(redis).lease(Duration::from_secs(1)).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn lease(mut self, length: Duration) -> Self {
        self.0.redis.lease = length;
        self
    }

    /// How many distinct invalidations are kept for replay while Redis is down. A queue that
    /// stays longer than this for 5 s, and gets no shorter, becomes a `clear` at the next write
    /// that is queued. Default: 100,000.
    ///
    /// ```
    /// # use herdless::{Cache, Redis};
    /// # let redis = Redis::open("redis://127.0.0.1")?;
    /// let names: Cache<u64, String> =
    ///     Cache::builder("names").redis(redis).max_queued_writes(1_000_000).build()?;
    /// # Ok::<(), herdless::Error>(())
    /// ```
    pub fn max_queued_writes(mut self, writes: usize) -> Self {
        self.0.redis.max_queued_writes = writes;
        self
    }
}
