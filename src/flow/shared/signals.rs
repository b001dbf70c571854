//! What other instances' writes, and the state of the link, do to this process.

use crate::flow::write::Effect;
use crate::flow::{AnyKey, AnyValue, Core};
use crate::observe::Event;
use crate::redis::{Mirror, Signal};

impl<K: AnyKey, V: AnyValue> Mirror for Core<K, V> {
    fn hear(&self, signal: Signal<'_>) {
        match signal {
            Signal::Key(suffix) => {
                if let Some(key) = self.l2.as_ref().and_then(|l2| l2.key_from(suffix)) {
                    self.apply_effect(&Effect::Remove(self.l1.key(key)));
                }
            }
            Signal::Tag(tag) => self.apply_effect(&Effect::Tag(tag.to_owned())),
            Signal::Cleared => self.apply_effect(&Effect::Clear),
            Signal::Gap => {
                self.bloom.iter().for_each(|bloom| bloom.doubt());
                self.l1.note_gap();
                self.work.warm.review_all();
            }
            Signal::LiveUntil(_) if self.is_closed() => {}
            Signal::LiveUntil(until) => self.l1.set_live_until(until),
            Signal::Link(state, cause) => self.observer.emit(Event::LinkChanged { state, cause }),
        }
    }
}
