//! Giving a new value its tags, its deadlines and its weight, by the policy and the user's functions.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::Clock;
use crate::entry::{Admission, Item, Provenance, Record};
use crate::error::{Error, catch_panic};
use crate::policy::Policy;

type Hook<K, V, T> = Option<Box<dyn Fn(&K, &V) -> T + Send + Sync>>;

/// The user's functions of a key and its value. None is called under a lock.
pub(crate) struct Hooks<K, V> {
    pub(crate) weigher: Hook<K, V, u32>,
    pub(crate) tags: Hook<K, V, Vec<String>>,
    pub(crate) ttl: Hook<K, V, Duration>,
}

pub(crate) struct RecordMaker<K, V> {
    hooks: Hooks<K, V>,
    policy: Arc<Policy>,
    clock: Clock,
}

/// Where a new value comes from.
#[derive(Clone, Copy)]
pub(crate) enum NewValue {
    Loaded {
        took: Duration,
    },
    /// With a TTL of its own, or the cache's.
    Set {
        ttl: Option<Duration>,
    },
}

impl<K, V> RecordMaker<K, V> {
    pub(crate) fn new(hooks: Hooks<K, V>, policy: Arc<Policy>, clock: Clock) -> Self {
        Self { hooks, policy, clock }
    }

    /// Fails if one of the user's functions panics.
    pub(crate) fn make(
        &self,
        key: &K,
        value: Option<V>,
        made: NewValue,
    ) -> Result<Admission<V>, Error> {
        let (ttl, load_time) = match made {
            NewValue::Loaded { took } => (None, Some(took)),
            NewValue::Set { ttl } => (ttl, None),
        };
        let (now, took) = (self.clock.now(), load_time.unwrap_or_default());
        let record = match value {
            None => Record {
                content: None,
                deadlines: self.policy.for_absence(now, took),
                provenance: Provenance::default(),
            },
            Some(value) => {
                let ttl = match (ttl, &self.hooks.ttl) {
                    (Some(ttl), _) => ttl,
                    (None, Some(ttl)) => {
                        catch_panic("the `ttl_with` function", || ttl(key, &value))?
                    }
                    (None, None) => self.policy.ttl.load(),
                };
                let tags = match &self.hooks.tags {
                    Some(tags) => catch_panic("the `tags` function", || tags(key, &value))?.into(),
                    None => Box::default(),
                };
                let item = Item { value, tags, loaded_at: now, clock: self.clock.clone() };
                let deadlines = self.policy.for_value(now, ttl, took);
                Record {
                    content: Some(Arc::new(item)),
                    deadlines,
                    provenance: Provenance::default(),
                }
            }
        };
        Ok(Admission { load_time, ..self.admission(key, record)? })
    }

    /// Gives a record its weight and its deadlines in L1, whichever tier it comes from.
    pub(crate) fn admission(&self, key: &K, record: Record<V>) -> Result<Admission<V>, Error> {
        let weight = match (&self.hooks.weigher, &record.content) {
            // Entries of no weight would never be evicted.
            (Some(weigh), Some(item)) => {
                Some(catch_panic("the weigher", || weigh(key, &item.value))?.max(1))
            }
            _ => None,
        };
        let hit_until = self.policy.hit_until(|| self.clock.now(), &record.deadlines);
        let refresh_due = self.policy.refresh_due(&record.deadlines);
        Ok(Admission { record, weight, hit_until, refresh_due, load_time: None, failures: 0 })
    }
}
