//! The caches on one link, by name.

use std::any::{TypeId, type_name};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::status::Status;
use crate::error::Error;

#[derive(Default)]
pub(super) struct Registry(Mutex<HashMap<Box<str>, Vec<Weak<Registration>>>>);

/// A cache is in the registry until it drops this, or is shut down.
pub(super) struct Registration {
    types: (TypeId, &'static str),
    status: Arc<Status>,
}

impl Registry {
    /// Refuses a name that a cache of other types has, since each would read the other's values.
    pub(super) fn add<K: 'static, V: 'static>(
        &self,
        name: &str,
        status: Arc<Status>,
    ) -> Result<Arc<Registration>, Error> {
        let types @ (id, ours) = (TypeId::of::<(K, V)>(), type_name::<(K, V)>());
        let mut caches = self.0.lock();
        caches.retain(|_, namesakes| {
            namesakes.retain(|cache| cache.strong_count() > 0);
            !namesakes.is_empty()
        });
        let namesakes = caches.entry(name.into()).or_default();
        let mut open =
            namesakes.iter().filter_map(Weak::upgrade).filter(|it| !it.status.is_closed());
        if let Some((_, theirs)) = open.find(|it| it.types.0 != id).map(|it| it.types) {
            let problem = format!(
                "{name:?} is taken on this Redis link by a cache with the key and value types \
                 {theirs}, and this one has {ours}"
            );
            return Err(Error::option("name", problem));
        }
        let registration = Arc::new(Registration { types, status });
        namesakes.push(Arc::downgrade(&registration));
        Ok(registration)
    }
}
