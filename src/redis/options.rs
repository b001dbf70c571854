//! Checking the builder's options for Redis, and making the tier from them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::envelope::Version;
use super::habits::Habits;
use super::lease::MAX_LEASE;
use super::space::SpaceOptions;
use super::values::ValueFormat;
use super::{KeyFormat, L2, Mirror, Redis, Space};
use crate::codec::Codec;
use crate::error::{Error, ErrorKind};
use crate::observe::Counters;
use crate::policy::NOT_ZERO;

/// Half of what Redis takes in one string, which leaves room for tags and framing.
const MAX_VALUE_SIZE: usize = 256 << 20;
/// A notice carries the key, and Redis drops a subscriber that has 32 MB unread.
pub(super) const MAX_KEY_SIZE: usize = 1 << 20;
const MIN_LEASE: Duration = Duration::from_millis(50);

type Connection<K, V> = (Redis, KeyFormat<K>, Box<dyn Codec<V>>);

/// The builder's options for Redis.
pub(crate) struct L2Options<K, V> {
    pub(crate) connection: Option<Connection<K, V>>,
    pub(crate) schema_version: Option<u32>,
    pub(crate) compress_above: Option<usize>,
    pub(crate) max_key_size: usize,
    pub(crate) max_value_size: usize,
    pub(crate) max_queued_writes: usize,
    pub(crate) lease: Duration,
}

impl<K, V> Default for L2Options<K, V> {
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

/// Makes the tier, once there is a cache for it to report to.
pub(crate) type Connect<K, V> = Box<dyn FnOnce(Weak<dyn Mirror>) -> L2<K, V>>;

impl<K: 'static, V: 'static> L2Options<K, V> {
    /// `lifetime` is how long an entry stays in Redis under the cache's own TTL.
    pub(crate) fn check(
        self,
        name: Arc<str>,
        lifetime: Duration,
        counters: Arc<Counters>,
    ) -> Result<Option<Connect<K, V>>, Error> {
        self.check_limits()?;
        let Self { schema_version, compress_above, max_key_size, max_queued_writes, lease, .. } =
            self;
        let Some((redis, keys, codec)) = self.connection else { return Ok(None) };
        Error::require(
            schema_version.is_some() || !codec.needs_schema_version(),
            "schema_version",
            "is required by this codec, which can misread a changed type with no error",
        )?;
        let seed = getrandom::u64().map_err(|cause| {
            Error::new(ErrorKind::Runtime, format!("no random numbers: {cause}"))
        })?;
        let version = Version { schema: schema_version.unwrap_or(0), codec: codec.id() };
        let values = ValueFormat { codec, version, compress_above, max_size: self.max_value_size };
        Ok(Some(Box::new(move |mirror| {
            let options = SpaceOptions { lease, max_queued_writes, seed };
            let space = Space::new(redis.into_link(), &name, &options, counters, mirror);
            space.register.retain_for(lifetime);
            L2 { space, keys, values, max_key_size, habits: Habits::new() }
        })))
    }

    fn check_limits(&self) -> Result<(), Error> {
        let key_fits = (1..=MAX_KEY_SIZE).contains(&self.max_key_size);
        Error::require(key_fits, "max_key_size", "must be from 1 byte to 1 MiB")?;
        let value_fits = (1..=MAX_VALUE_SIZE).contains(&self.max_value_size);
        Error::require(value_fits, "max_value_size", "must be from 1 byte to 256 MiB")?;
        let lease_fits = (MIN_LEASE..=MAX_LEASE).contains(&self.lease);
        Error::require(lease_fits, "lease", "must be from 50 ms to 60 s")?;
        Error::require(self.max_queued_writes > 0, "max_queued_writes", NOT_ZERO)
    }
}
