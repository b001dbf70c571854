//! A write in a cache that has Redis.
//!
//! It goes to Redis first, and fences this process when its reply comes, when it fails, or when
//! its caller is cancelled. That one fence voids whatever was read or loaded meanwhile.
//! A write that was not confirmed is queued before the fence, so later fills bypass Redis.

use crate::entry::Delivery;
use crate::error::{Error, ErrorKind};
use crate::flow::write::Effect;
use crate::flow::{AnyKey, AnyValue, Core};
use crate::redis::{Change, L2, Target};

/// Applies its effects when dropped.
struct Fence<'a, K: AnyKey, V: AnyValue> {
    core: &'a Core<K, V>,
    effects: Vec<Effect<K, V>>,
}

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
    pub(in crate::flow) async fn write_shared(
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
