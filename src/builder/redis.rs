//! The options of a cache that has Redis.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Builder;
use crate::codec::{Codec, MessagePack};
use crate::l2::{KeyFormat, Redis};

/// Redis.
impl<K, V> Builder<K, V> {
    /// Shares entries, loads and invalidations with every instance that has a cache of this name.
    ///
    /// Equal keys must serialise alike, and a key must deserialise to an equal one.
    pub fn redis(self, redis: Redis) -> Self
    where
        K: Serialize + DeserializeOwned + Eq,
        V: Serialize + DeserializeOwned,
    {
        self.redis_with_codec(redis, MessagePack)
    }

    /// [`redis`](Self::redis) with another [codec](crate::codec) for the values.
    pub fn redis_with_codec(mut self, redis: Redis, codec: impl Codec<V>) -> Self
    where
        K: Serialize + DeserializeOwned + Eq,
    {
        self.l2.connection = Some((redis, KeyFormat::new(), Box::new(codec)));
        self
    }

    /// Raise it when old code must not read new values, or the other way round. Default: 0.
    ///
    /// While two versions run, the higher one keeps the entries in Redis, the lower one loads those
    /// keys into its L1 only, and invalidations reach both.
    pub fn schema_version(mut self, version: u32) -> Self {
        self.l2.schema_version = Some(version);
        self
    }

    /// Compresses values of more than this many bytes with LZ4. Any instance can read them.
    /// Default: no compression.
    pub fn compress_above(mut self, bytes: usize) -> Self {
        self.l2.compress_above = Some(bytes);
        self
    }

    /// The longest key, in bytes of its text form. A longer one is an error. Default: 4 KiB.
    pub fn max_key_size(mut self, bytes: usize) -> Self {
        self.l2.max_key_size = bytes;
        self
    }

    /// The largest value in Redis, with its tags and before compression. A larger one is an error
    /// for `set`; from a loader it reaches its callers and L1 only. Default: 16 MiB.
    pub fn max_value_size(mut self, bytes: usize) -> Self {
        self.l2.max_value_size = bytes;
        self
    }

    /// How long other instances wait for one that has died while loading. A live one renews its
    /// lease, so this need not cover the load. From 50 ms to 60 s. Default: 3 s.
    pub fn lease(mut self, length: Duration) -> Self {
        self.l2.lease = length;
        self
    }

    /// How many distinct invalidations are kept for replay while Redis is down. One more turns
    /// them all into a `clear`. Default: 100,000.
    pub fn max_queued_writes(mut self, writes: usize) -> Self {
        self.l2.max_queued_writes = writes;
        self
    }
}
