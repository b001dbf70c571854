//! What the bytes under a key mean to a fill: a value, a peer's lease, or an entry to take over.

use crate::clock::Time;
use crate::entry::Record;
use crate::protocol::Query;
use crate::redis::envelope::{Body, Envelope, MetadataVersion, Token, Unreadable};
use crate::redis::lease::MAX_LEASE;
use crate::redis::link::Offset;
use crate::redis::metadata::TagRecords;
use crate::redis::values::ValueFormat;

/// All that is needed to judge one entry.
pub(super) struct Judge<'a, V> {
    pub(super) values: &'a ValueFormat<V>,
    pub(super) metadata: MetadataVersion,
    /// Given if [`tags_to_check`] asked for them.
    pub(super) records: Option<&'a TagRecords<'a>>,
    pub(super) offset: Offset,
    pub(super) query: Query,
}

pub(super) enum Judgement<V> {
    Found(Record<V>),
    /// The entry is valid, but has no value that will do.
    Lacking {
        stale: Option<Record<V>>,
        lease: Option<(Token, Time)>,
        old_value: OldValue,
    },
    /// It was invalidated by a tag or a `clear`.
    Invalid,
    Unreadable,
    /// A newer release or schema wrote it, and keeps it. So two versions never overwrite each other
    /// in a loop.
    Newer,
}

/// What becomes of the value under a lease that is taken.
#[derive(Clone, Copy)]
pub(super) enum OldValue {
    Keep,
    Replace,
}

/// The tags to look up, if the metadata must be read to judge this entry. For a tagged one it
/// always must, since the notice of its invalidation may be late or lost.
pub(super) fn tags_to_check<'e, 'a>(
    envelope: &'e Envelope<'a>,
    metadata: MetadataVersion,
) -> Option<&'e [&'a str]> {
    // Generations have no order: only Redis can tell whether ours or the entry's is the old one.
    if envelope.generation != metadata.generation {
        return Some(&[]);
    }
    let body = envelope.body.as_ref()?;
    (!body.tags.is_empty()).then_some(&body.tags)
}

impl<V: 'static> Judge<'_, V> {
    pub(super) fn judge(&self, envelope: &Result<Envelope<'_>, Unreadable>) -> Judgement<V> {
        let envelope = match envelope {
            Err(Unreadable::NewerFormat) => return Judgement::Newer,
            Err(Unreadable::Malformed) => return Judgement::Unreadable,
            Ok(envelope) if envelope.generation != self.metadata.generation => {
                return Judgement::Invalid;
            }
            Ok(envelope) => envelope,
        };
        let now = Time::now();
        let lease = envelope.lease.map(|(token, lapses)| (token, self.offset.to_local(lapses)));
        let lease = lease.filter(|(_, lapses)| now < *lapses && *lapses <= now + MAX_LEASE);
        match &envelope.body {
            Some(body) => self.judge_body(body, lease, now),
            None => Judgement::Lacking { stale: None, lease, old_value: OldValue::Replace },
        }
    }

    fn judge_body(&self, body: &Body<'_>, lease: Option<(Token, Time)>, now: Time) -> Judgement<V> {
        let stamp = MetadataVersion { counter: body.counter, ..self.metadata };
        let offset = self.offset.for_entry(body.deadlines.loaded_at);
        let deadlines = body.deadlines.map(|time| offset.to_local(time));
        if body.version > self.values.version {
            return Judgement::Newer;
        }
        if self.records.is_some_and(|records| !records.allow(stamp, body.tags.iter().copied())) {
            return Judgement::Invalid;
        }
        if body.version != self.values.version {
            return Judgement::Unreadable;
        }
        // Redis's clock has stepped back, so nothing tells how old the value is.
        if deadlines.loaded_at > now {
            return Judgement::Invalid;
        }
        let lacking = |stale| Judgement::Lacking { stale, lease, old_value: OldValue::Keep };
        let will_do = now < self.query.want.met_until(&deadlines);
        if !will_do && !(self.query.takes_stale && now < deadlines.stale_until) {
            return lacking(None);
        }
        match self.values.unpack(body, deadlines) {
            Some(record) if will_do => Judgement::Found(record),
            Some(stale) => lacking(Some(stale)),
            None => Judgement::Unreadable,
        }
    }
}
