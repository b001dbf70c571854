//! What the bytes under a key mean to an inquiry: a value, a rival, or an entry to take over.

use super::{Inquiry, OldValue, Step, Verdict};
use crate::clock::Time;
use crate::entry::Record;
use crate::observe::Counter;
use crate::redis::L2;
use crate::redis::envelope::{self, Body, Envelope, Unreadable};
use crate::redis::lease::MAX_LEASE;
use crate::redis::register::{Records, View};
use crate::redis::waiting::Rival;

impl<K, V: 'static> L2<K, V> {
    pub(super) async fn judge_all(&self, inquiries: &mut [Inquiry<'_, V>], view: View) {
        let mut read = Vec::new();
        for inquiry in inquiries {
            if let Step::Judge(bytes) = &mut inquiry.step {
                read.push((std::mem::take(bytes), inquiry));
            }
        }
        let (bytes, mut inquiries): (Vec<_>, Vec<_>) = read.into_iter().unzip();
        let envelopes: Vec<_> = bytes.iter().map(|bytes| Envelope::parse(bytes)).collect();
        let readable = || envelopes.iter().flatten();
        // Generations have no order: only the register can tell whether ours or the entry's is old.
        let tags: Vec<&str> =
            readable().filter_map(|envelope| doubtful(envelope, view)).flatten().copied().collect();
        let records = match readable().any(|envelope| doubtful(envelope, view).is_some()) {
            true => Some(Box::pin(self.space.read_records(&tags)).await),
            false => None,
        };
        if let Some(Ok(records)) = &records {
            self.space.compare(records);
        }
        for ((inquiry, bytes), envelope) in inquiries.iter_mut().zip(&bytes).zip(&envelopes) {
            let records = records.as_ref().filter(|_| {
                envelope.as_ref().is_ok_and(|envelope| doubtful(envelope, view).is_some())
            });
            inquiry.step = match records {
                Some(Err(_)) => Step::Done(Verdict::Failed),
                Some(Ok(records)) if !records.allow(view, std::iter::empty()) => {
                    Step::Done(Verdict::Again)
                }
                Some(Ok(records)) => self.judge(inquiry, bytes, envelope, view, Some(records)),
                None => self.judge(inquiry, bytes, envelope, view, None),
            };
        }
    }

    fn judge(
        &self,
        inquiry: &mut Inquiry<'_, V>,
        bytes: &[u8],
        envelope: &Result<Envelope<'_>, Unreadable>,
        view: View,
        records: Option<&Records<'_>>,
    ) -> Step<V> {
        let may_lease = inquiry.may_lease;
        let take = |old_value| match may_lease {
            true => Step::Take { seen: envelope::identity(bytes).to_vec(), old_value },
            false => Step::Done(Verdict::Bypass),
        };
        let unreadable = |step| {
            self.space.counters.add(Counter::DecodeFailures, 1);
            step
        };
        let envelope = match envelope {
            Ok(envelope) => envelope,
            Err(Unreadable::NewerFormat) => return unreadable(Step::Done(Verdict::Bypass)),
            Err(Unreadable::Malformed) => return unreadable(take(OldValue::Replace)),
        };
        if envelope.generation != view.generation {
            return take(OldValue::Replace);
        }
        let now = Time::now();
        if let Some(body) = &envelope.body {
            self.habits.note_size(bytes.len());
            let stamp = View { counter: body.counter, ..view };
            // The newer version keeps the entry, so two versions never overwrite each other in a loop.
            if body.version > self.values.version {
                return unreadable(Step::Done(Verdict::Bypass));
            }
            if records.is_some_and(|records| !records.allow(stamp, body.tags.iter().copied())) {
                return take(OldValue::Replace);
            }
            match self.open(inquiry, body, now) {
                Ok(Some(record)) => return Step::Done(Verdict::Found(record)),
                Ok(None) => {}
                Err(_) => return unreadable(take(OldValue::Replace)),
            }
        }
        match inquiry.rival(envelope, now).filter(|_| may_lease) {
            Some(rival) => Step::Done(Verdict::Held(rival)),
            None => take(if envelope.body.is_some() { OldValue::Keep } else { OldValue::Replace }),
        }
    }

    /// The record, if it is what the fill wants. One that falls short may be left in `inquiry.stale`.
    fn open(
        &self,
        inquiry: &mut Inquiry<'_, V>,
        body: &Body<'_>,
        now: Time,
    ) -> Result<Option<Record<V>>, Unreadable> {
        if body.version != self.values.version {
            return Err(Unreadable::Malformed);
        }
        let deadlines = body.deadlines.map(|time| inquiry.offset.to_local(time));
        // If Redis's clock has stepped back, the value seems to come from the future.
        let ahead = deadlines.loaded_at.since(now);
        let deadlines = deadlines.map(|time| time - ahead);
        let unpack = || self.values.unpack(body, deadlines).ok_or(Unreadable::Malformed);
        if now < inquiry.ask.want.met_until(&deadlines) {
            return unpack().map(Some);
        }
        if inquiry.ask.takes_stale && now < deadlines.stale_until {
            inquiry.stale = Some(unpack()?);
        }
        Ok(None)
    }
}

impl<V> Inquiry<'_, V> {
    /// The lease in the envelope, unless it has lapsed.
    fn rival(&self, envelope: &Envelope<'_>, now: Time) -> Option<Rival> {
        let (token, deadline) = envelope.lease?;
        let lapses_at = self.offset.to_local(deadline);
        let holds = now < lapses_at && lapses_at <= now + MAX_LEASE;
        holds.then(|| Rival { address: self.ask.address.clone(), token, lapses_at })
    }
}

/// The tags to look up, if the register must be asked about this entry. A tagged one always is,
/// since the notice of its invalidation may be late or lost.
fn doubtful<'e, 'a>(envelope: &'e Envelope<'a>, view: View) -> Option<&'e [&'a str]> {
    if envelope.generation != view.generation {
        return Some(&[]);
    }
    let body = envelope.body.as_ref()?;
    (!body.tags.is_empty()).then_some(&body.tags)
}
