//! `set`, `invalidate`, `invalidate_tag`, `clear`, and other instances' notices of them.
//!
//! A write goes to Redis first, and fences this process when its reply comes, when it fails, or
//! when its caller is cancelled. That one fence voids whatever was read or loaded meanwhile.
//! A write that was not confirmed is queued before the fence, so later fills bypass Redis.

use std::sync::Arc;
use std::time::Duration;

use super::{AnyKey, AnyValue, Core};
use crate::entry::{Delivery, Key};
use crate::error::{Error, ErrorKind};
use crate::l1::{Admission, Ticket};
#[cfg(feature = "redis")]
use crate::l2::{Change, L2, Mirror, News, Target};

pub(crate) enum Write<K, V> {
    /// With a TTL of its own, or the cache's.
    Set(K, V, Option<Duration>),
    Invalidate(K),
    Tag(String),
    Clear,
}

/// What a write does to this process.
enum Effect<K, V> {
    Store(Key<K>, Admission<V>, Option<Ticket>),
    Remove(Key<K>),
    Tag(String),
    Clear,
}

/// Applies its effects when dropped.
#[cfg(feature = "redis")]
struct Fence<'a, K: AnyKey, V: AnyValue> {
    core: &'a Core<K, V>,
    effects: Vec<Effect<K, V>>,
}

#[cfg(feature = "redis")]
impl<K: AnyKey, V: AnyValue> Drop for Fence<'_, K, V> {
    fn drop(&mut self) {
        for effect in self.effects.drain(..) {
            self.core.apply_effect(&match effect {
                // Cancelled before it had a ticket, so a later write may have overtaken it unseen.
                Effect::Store(key, _, None) => Effect::Remove(key),
                effect => effect,
            });
        }
    }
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
                let admission = match self.accepts(&key) {
                    Ok(true) => self
                        .seal(&key, Some(value), ttl, Duration::ZERO)
                        .and_then(|record| self.admit(&key, record)),
                    Ok(false) => {
                        Err(Error::new(ErrorKind::InvalidKey, "the key validator refused the key"))
                    }
                    Err(panic) => Err(panic),
                };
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
    fn apply_effect(&self, effect: &Effect<K, V>) {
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

#[cfg(feature = "redis")]
impl<K: AnyKey, V: AnyValue> Core<K, V> {
    async fn write_shared(
        &self,
        l2: &L2<K, V>,
        effects: Vec<Effect<K, V>>,
        mut refusal: Option<Error>,
    ) -> Result<Delivery, Error> {
        let unusable = refusal
            .as_ref()
            .is_some_and(|error| matches!(error.kind(), ErrorKind::Runtime | ErrorKind::ShutDown));
        let mut changes = Vec::with_capacity(effects.len());
        let mut fence = Fence { core: self, effects: Vec::with_capacity(effects.len()) };
        for effect in effects {
            let (effect, change, error) = Self::change_for(l2, effect);
            refusal = refusal.or(error);
            fence.effects.push(effect);
            changes.extend(change);
        }
        let clears = changes.iter().any(|change| change.target == Target::All);
        // Declared after the fence, so dropped before it.
        let outgoing = l2.space.outgoing(changes);
        if let Some(error) = refusal.take_if(|_| unusable) {
            return Err(error);
        }
        let prepared = l2.space.prepare().await;
        for effect in &mut fence.effects {
            if let Effect::Store(key, _, ticket) = effect {
                *ticket = Some(self.l1.ticket(key.hash));
            }
        }
        let sent = outgoing.send(prepared).await;
        drop(fence);
        if clears && sent.is_ok() {
            // Finding the new generation clears L1 once more, which must not hit later writes.
            let _ = l2.space.prepare().await;
        }
        match (refusal, sent) {
            (Some(error), _) => Err(error),
            (None, Ok(())) => Ok(Delivery::Confirmed),
            (None, Err(_)) if self.is_closed() => Err(Error::shut_down()),
            // Replaying will not help until someone changes the ACL.
            (None, Err(fault))
                if fault.is_refusal() && fault.error.kind() == ErrorKind::RedisDenied =>
            {
                Err(fault.error)
            }
            (None, Err(_)) => Ok(Delivery::Queued),
        }
    }

    /// What to send for an effect. A `set` that Redis cannot take becomes an invalidation.
    fn change_for(
        l2: &L2<K, V>,
        effect: Effect<K, V>,
    ) -> (Effect<K, V>, Option<Change>, Option<Error>) {
        let delete = |target| Some(Change { target, value: None });
        let (key, value) = match &effect {
            Effect::Clear => return (effect, delete(Target::All), None),
            Effect::Tag(tag) => {
                let target = l2.tag_target(tag);
                return (effect, delete(target), None);
            }
            Effect::Remove(key) => (key, Ok(None)),
            Effect::Store(key, admission, _) => (key, l2.pack(&admission.record)),
        };
        match (l2.address(&key.value).map(Target::Key), value) {
            (Ok(target), Ok(value)) => (effect, Some(Change { target, value }), None),
            (Ok(target), Err(error)) => (Effect::Remove(key.clone()), delete(target), Some(error)),
            (Err(error), _) => (Effect::Remove(key.clone()), None, Some(error)),
        }
    }
}

#[cfg(feature = "redis")]
impl<K: AnyKey, V: AnyValue> Mirror for Core<K, V> {
    fn hear(&self, news: News<'_>) {
        match news {
            News::Key(suffix) => {
                if let Some(key) = self.l2.as_ref().and_then(|l2| l2.key_from(suffix)) {
                    self.apply_effect(&Effect::Remove(self.l1.key(key)));
                }
            }
            News::Tag(tag) => self.apply_effect(&Effect::Tag(tag.to_owned())),
            News::Cleared => self.apply_effect(&Effect::Clear),
            News::Gap => {
                self.bloom.iter().for_each(|bloom| bloom.doubt());
                self.l1.note_gap();
                self.work.warm.review_all();
            }
            News::LiveUntil(_) if self.is_closed() => {}
            News::LiveUntil(until) => self.l1.set_live_until(until),
            News::Link(state, cause) => {
                self.observer.emit(crate::observe::Event::LinkChanged { state, cause })
            }
        }
    }
}
