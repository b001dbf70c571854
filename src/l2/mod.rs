//! The shared tier: typed entries in Redis, one string key each, with the lease inside it.
//!
//! [`L2`] knows a cache's key and value types. Its [`Space`] does all that needs no types.

mod backlog;
mod claim;
mod envelope;
mod habits;
mod keys;
mod lease;
mod link;
mod notice;
mod register;
mod scripts;
mod space;
mod tend;
mod values;
mod waiting;
mod write;

use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use self::backlog::Target;
pub(crate) use self::claim::{Ask, Finding, Intent, Verdict};
use self::envelope::Version;
use self::habits::Habits;
pub(crate) use self::habits::Opening;
pub(crate) use self::keys::{Address, KeyFormat};
pub(crate) use self::lease::{Commit, Fate, Lease, Reach};
pub(crate) use self::link::Shard;
pub use self::link::{Credentials, Redis, RedisBuilder};
use self::space::SpaceOptions;
pub(crate) use self::space::{Mirror, Signal, Space};
pub(crate) use self::values::Packed;
use self::values::ValueFormat;
pub(crate) use self::waiting::Rival;
pub(crate) use self::write::Change;
use crate::codec::Codec;
use crate::entry::Record;
use crate::error::{Error, ErrorKind};
use crate::observe::Counters;
use crate::policy::NOT_ZERO;

/// Half of what Redis takes in one string, which leaves room for tags and framing.
const MAX_VALUE_SIZE: usize = 256 << 20;
/// A notice carries the key, and Redis drops a subscriber that has 32 MB unread.
const MAX_KEY_SIZE: usize = 1 << 20;
const MIN_LEASE: Duration = Duration::from_millis(50);

pub(crate) struct L2<K, V> {
    pub(crate) space: Arc<Space>,
    keys: KeyFormat<K>,
    values: ValueFormat<V>,
    max_key_size: usize,
    pub(crate) habits: Habits,
}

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
        let Self {
            connection,
            schema_version,
            compress_above,
            max_key_size,
            max_value_size,
            max_queued_writes,
            lease,
        } = self;
        Error::require(
            (1..=MAX_KEY_SIZE).contains(&max_key_size),
            "max_key_size",
            "must be from 1 byte to 1 MiB",
        )?;
        Error::require(
            (1..=MAX_VALUE_SIZE).contains(&max_value_size),
            "max_value_size",
            "must be from 1 byte to 256 MiB",
        )?;
        Error::require(
            (MIN_LEASE..=lease::MAX_LEASE).contains(&lease),
            "lease",
            "must be from 50 ms to 60 s",
        )?;
        Error::require(max_queued_writes > 0, "max_queued_writes", NOT_ZERO)?;
        let Some((redis, keys, codec)) = connection else { return Ok(None) };
        Error::require(
            schema_version.is_some() || !codec.needs_schema_version(),
            "schema_version",
            "is required by this codec, which can misread a changed type with no error",
        )?;
        let seed = getrandom::u64().map_err(|cause| {
            Error::new(ErrorKind::Runtime, format!("no random numbers: {cause}"))
        })?;
        let version = Version { schema: schema_version.unwrap_or(0), codec: codec.id() };
        let values = ValueFormat { codec, version, compress_above, max_size: max_value_size };
        Ok(Some(Box::new(move |mirror| {
            let space = Space::new(
                redis.into_link(),
                &name,
                &SpaceOptions { lease, max_queued_writes, seed },
                counters,
                mirror,
            );
            space.register.retain_for(lifetime);
            L2 { space, keys, values, max_key_size, habits: Habits::new() }
        })))
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

impl<K, V: 'static> L2<K, V> {
    pub(crate) fn address(&self, key: &K) -> Result<Address, Error> {
        Ok(self.space.names.address(&self.keys.text(key, self.max_key_size)?))
    }

    pub(crate) fn shard(&self, address: &Address) -> Shard {
        self.space.link.shard(&address.0)
    }

    /// The key that a notice names, if it is one of this cache's type.
    pub(crate) fn key_from(&self, suffix: &[u8]) -> Option<K> {
        self.keys.parse(suffix)
    }

    pub(crate) fn key_at(&self, address: &Address) -> Option<K> {
        self.key_from(self.space.names.suffix(address))
    }

    /// A notice carries the tag, so one too long for a notice is invalidated with everything else.
    pub(crate) fn tag_target(&self, tag: &str) -> Target {
        if tag.len() > MAX_KEY_SIZE { Target::All } else { Target::Tag(tag.to_owned()) }
    }

    /// `None` for a record that is not to be cached.
    pub(crate) fn pack(&self, record: &Record<V>) -> Result<Option<Packed>, Error> {
        let packed = self.values.pack(record)?;
        self.habits.note_size(packed.as_ref().map_or(0, Packed::len));
        Ok(packed)
    }
}
