//! The builder's options for Redis, and their limits.

use std::time::Duration;

use super::handle::Redis;
use super::key_format::KeyFormat;
use super::lease::MAX_LEASE;
use crate::codec::Codec;
use crate::error::Error;
use crate::policy::NOT_ZERO;

/// Half of what Redis takes in one string, which leaves room for tags and framing.
const MAX_VALUE_SIZE: usize = 256 << 20;
/// A notice carries the key, and Redis drops a subscriber that has 32 MB unread.
pub(super) const MAX_KEY_SIZE: usize = 1 << 20;
const MIN_LEASE: Duration = Duration::from_millis(50);

type Connection<K, V> = (Redis, KeyFormat<K>, Box<dyn Codec<V>>);

pub(crate) struct RedisOptions<K, V> {
    pub(crate) connection: Option<Connection<K, V>>,
    pub(crate) schema_version: Option<u32>,
    pub(crate) compress_above: Option<usize>,
    pub(crate) max_key_size: usize,
    pub(crate) max_value_size: usize,
    pub(crate) max_queued_writes: usize,
    pub(crate) lease: Duration,
}

impl<K, V> Default for RedisOptions<K, V> {
    fn default() -> Self {
        Self {
            connection: None,
            schema_version: None,
            compress_above: None,
            max_key_size: 4 << 10,
            max_value_size: 16 << 20,
            max_queued_writes: 100_000,
            lease: Duration::from_secs(3),
        }
    }
}

impl<K, V: 'static> RedisOptions<K, V> {
    pub(crate) fn has_link(&self) -> bool {
        self.connection.is_some()
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let key_fits = (1..=MAX_KEY_SIZE).contains(&self.max_key_size);
        Error::require(key_fits, "max_key_size", "must be from 1 byte to 1 MiB")?;
        let value_fits = (1..=MAX_VALUE_SIZE).contains(&self.max_value_size);
        Error::require(value_fits, "max_value_size", "must be from 1 byte to 256 MiB")?;
        let lease_fits = (MIN_LEASE..=MAX_LEASE).contains(&self.lease);
        Error::require(lease_fits, "lease", "must be from 50 ms to 60 s")?;
        Error::require(self.max_queued_writes > 0, "max_queued_writes", NOT_ZERO)?;
        let needs_version = self.connection.as_ref().is_some_and(|it| it.2.needs_schema_version());
        Error::require(
            self.schema_version.is_some() || !needs_version,
            "schema_version",
            "is required by this codec, which can misread a changed type with no error",
        )
    }
}
