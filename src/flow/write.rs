//! `set`, `invalidate`, `invalidate_tag` and `clear`, and what each does to this process.

use std::sync::Arc;
use std::time::Duration;

use super::{AnyKey, AnyValue, Core};
use crate::entry::{Delivery, Key};
use crate::error::Error;
use crate::local::{Admission, Ticket};

pub(crate) enum Write<K, V> {
    /// With a TTL of its own, or the cache's.
    Set(K, V, Option<Duration>),
    Invalidate(K),
    Tag(String),
    Clear,
}

/// What a write does to this process.
pub(super) enum Effect<K, V> {
    Store(Key<K>, Admission<V>, Option<Ticket>),
    Remove(Key<K>),
    Tag(String),
    Clear,
}

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    /// Every write takes effect. A `set` that is refused invalidates its key instead, and the
    /// first such refusal is the result.
    pub(crate) async fn write(
        self: &Arc<Self>,
        writes: impl IntoIterator<Item = Write<K, V>, IntoIter: Send>,
    ) -> Result<Delivery, Error> {
        let mut refusal = self.start().err();
        let effects = writes.into_iter().map(|write| self.effect_of(write, &mut refusal));
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            let effects = effects.collect();
            return Box::pin(self.write_shared(l2, effects, refusal)).await;
        }
        effects.for_each(|effect| self.apply_effect(&effect));
        refusal.map_or(Ok(Delivery::Confirmed), Err)
    }

    fn effect_of(&self, write: Write<K, V>, refusal: &mut Option<Error>) -> Effect<K, V> {
        match write {
            Write::Invalidate(key) => Effect::Remove(self.l1.key(key)),
            Write::Tag(tag) => Effect::Tag(tag),
            Write::Clear => Effect::Clear,
            Write::Set(key, value, ttl) => {
                let admission = self
                    .validate(&key)
                    .and_then(|()| self.seal(&key, Some(value), ttl, Duration::ZERO))
                    .and_then(|record| self.admit(&key, record));
                match admission {
                    Ok(admission) => Effect::Store(self.l1.key(key), admission, None),
                    Err(error) => {
                        refusal.get_or_insert(error);
                        Effect::Remove(self.l1.key(key))
                    }
                }
            }
        }
    }

    /// L1 is fenced before flights are detached, so no new flight can find what is being removed.
    pub(super) fn apply_effect(&self, effect: &Effect<K, V>) {
        let key = match effect {
            Effect::Store(key, ..) | Effect::Remove(key) => key,
            Effect::Tag(tag) => {
                self.l1.invalidate_tag(tag);
                return self.work.warm.review_all();
            }
            Effect::Clear => {
                // Rows may have been added unannounced: a replay queue that overflows is a `clear`.
                self.bloom.iter().for_each(|bloom| bloom.doubt());
                self.l1.clear();
                self.work.flights.detach_all();
                return self.work.warm.review_all();
            }
        };
        self.bloom.iter().for_each(|bloom| bloom.announce(key.hash));
        match effect {
            Effect::Store(_, admission, ticket) => {
                self.l1.overwrite(key, ticket.as_ref(), admission)
            }
            _ => self.l1.invalidate(key),
        }
        self.work.flights.detach(key);
        self.work.warm.review(key);
    }
}
