//! A cache's typed keys to their names in Redis, and back.

use std::sync::Arc;

use super::key_format::KeyFormat;
use super::keys::Address;
use super::namespace::Namespace;
use super::replay::Target;
use crate::error::Error;

pub(super) struct Addresses<K> {
    pub(super) namespace: Arc<Namespace>,
    pub(super) format: KeyFormat<K>,
    pub(super) max_key_size: usize,
}

impl<K> Addresses<K> {
    pub(super) fn of(&self, key: &K) -> Result<Address, Error> {
        Ok(self.namespace.names.address(&self.format.text(key, self.max_key_size)?))
    }

    /// `None` if no key of this cache's type has that address.
    pub(super) fn key_at(&self, address: &Address) -> Option<K> {
        self.format.parse(self.namespace.names.suffix(address))
    }

    /// Equal keys can serialise differently. These are the entries that a write to `written` would
    /// leave behind, of keys that are equal to its own.
    pub(super) fn other_spellings<'a>(
        &self,
        written: &Address,
        equal_keys: impl IntoIterator<Item = &'a K>,
    ) -> impl Iterator<Item = Target>
    where
        K: 'a,
    {
        let addresses = equal_keys.into_iter().filter_map(|key| self.of(key).ok());
        addresses.filter(move |address| address != written).map(Target::Spelling)
    }
}
