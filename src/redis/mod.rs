//! The shared tier: typed entries in Redis, one string key each, with the lease inside it.
//!
//! [`L2`] knows a cache's key and value types. Its [`Space`] does all that needs no types.

mod backlog;
mod claim;
mod commit;
mod envelope;
mod habits;
mod handle;
mod key_format;
mod keys;
mod lease;
mod link;
mod notice;
mod options;
mod register;
mod scripts;
mod space;
mod tend;
mod values;
mod waiting;
mod write;

use std::sync::Arc;

pub(crate) use self::backlog::Target;
pub(crate) use self::claim::{Ask, Finding, Intent, Verdict};
pub(crate) use self::commit::{Commit, Fate, Reach};
use self::habits::Habits;
pub(crate) use self::habits::Opening;
pub use self::handle::{Redis, RedisBuilder};
pub(crate) use self::key_format::KeyFormat;
pub(crate) use self::keys::Address;
pub(crate) use self::lease::Lease;
pub use self::link::Credentials;
pub(crate) use self::link::ShardId;
pub(crate) use self::options::L2Options;
use self::options::MAX_KEY_SIZE;
pub(crate) use self::space::{Mirror, Signal, Space};
pub(crate) use self::values::Packed;
use self::values::ValueFormat;
pub(crate) use self::waiting::Rival;
pub(crate) use self::write::Change;
use crate::entry::Record;
use crate::error::Error;

pub(crate) struct L2<K, V> {
    pub(crate) space: Arc<Space>,
    keys: KeyFormat<K>,
    values: ValueFormat<V>,
    max_key_size: usize,
    pub(crate) habits: Habits,
}

impl<K, V: 'static> L2<K, V> {
    pub(crate) fn address(&self, key: &K) -> Result<Address, Error> {
        Ok(self.space.names.address(&self.keys.text(key, self.max_key_size)?))
    }

    pub(crate) fn shard(&self, address: &Address) -> ShardId {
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
