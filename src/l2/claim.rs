//! Read-or-lease: for each key, a value from Redis, or the lease, or a rival to wait for.
//!
//! The common cases take one exchange. An entry of another generation, one whose tags need
//! checking, and one that must be taken over each add an exchange, shared by the whole batch.

use bytes::Bytes;
use redis::Value;

use super::envelope::{self, Body, Envelope, Token, Unreadable};
use super::keys::Address;
use super::lease::{Lease, MAX_LEASE};
use super::link::{Command, Fault, Offset};
use super::register::{Records, View};
use super::space::Space;
use super::waiting::Rival;
use super::{L2, scripts};
use crate::clock::Time;
use crate::entry::{Record, Want};
use crate::observe::Counter;

pub(crate) struct Ask<'a> {
    pub(crate) address: &'a Address,
    pub(crate) want: Want,
    /// Whether L1 could use a value that falls short of `want`.
    pub(crate) takes_stale: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intent {
    Read,
    /// A lease that is won is renewed until then at the latest.
    Lease {
        until: Time,
        opening: Opening,
    },
}

/// The first command for a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Opening {
    /// Read-or-lease, which settles a miss in one exchange.
    Lease,
    /// A plain read, which is cheaper for a hit and costs a miss one more exchange.
    Read,
}

pub(crate) struct Answer<V> {
    pub(crate) verdict: Verdict<V>,
    pub(crate) stale: Option<Record<V>>,
}

pub(crate) enum Verdict<V> {
    Found(Record<V>),
    Won(Lease),
    Held(Rival),
    /// The entry or the generation changed under us.
    Again,
    /// Redis has nothing for us, and is not to be written: load into L1 only.
    Bypass,
    Failed,
}

impl<V> Verdict<V> {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Found(_) => "found",
            Self::Won(_) => "lease won",
            Self::Held(_) => "lease held",
            Self::Again => "changed",
            Self::Bypass => "bypassed",
            Self::Failed => "failed",
        }
    }
}

/// One key on its way through the steps.
struct Probe<'a, V> {
    ask: &'a Ask<'a>,
    token: Token,
    offset: Offset,
    /// False once Redis has refused a write.
    may_lease: bool,
    step: Step<V>,
    stale: Option<Record<V>>,
}

enum Step<V> {
    Read,
    ReadOrLease,
    Judge(Vec<u8>),
    Take { seen: Vec<u8>, old_value: OldValue },
    Done(Verdict<V>),
}

#[derive(Clone, Copy)]
enum OldValue {
    Keep,
    Replace,
}

impl<K, V: 'static> L2<K, V> {
    /// The caller has taken its L1 tickets already. One answer for each ask, in order.
    pub(crate) async fn claim(&self, asks: &[Ask<'_>], intent: Intent) -> Vec<Answer<V>> {
        let space = &self.space;
        let (failovers, covered) = {
            let backlog = space.backlog.lock();
            (
                backlog.failovers(),
                asks.iter().map(|ask| backlog.covers(ask.address)).collect::<Vec<_>>(),
            )
        };
        let Ok(view) = space.view().await else {
            return asks.iter().map(|_| Answer { verdict: Verdict::Failed, stale: None }).collect();
        };
        let mut probes: Vec<_> = asks
            .iter()
            .zip(covered)
            .map(|(ask, covered)| self.probe(ask, covered, intent))
            .collect();
        while probes.iter().any(|probe| !matches!(probe.step, Step::Done(_))) {
            self.exchange(&mut probes, view, intent).await;
            self.judge_all(&mut probes, view).await;
        }
        // A new primary may hold what one of our own writes removed, until that is replayed.
        let settled = space.backlog.lock().failovers() == failovers;
        let answer = |probe: Probe<'_, V>| match probe.step {
            Step::Done(verdict) if settled => Answer { verdict, stale: probe.stale },
            Step::Done(verdict @ (Verdict::Won(_) | Verdict::Failed)) => {
                Answer { verdict, stale: None }
            }
            _ => Answer { verdict: Verdict::Again, stale: None },
        };
        let answers: Vec<_> = probes.into_iter().map(answer).collect();
        self.habits
            .note_hits(answers.iter().map(|answer| matches!(answer.verdict, Verdict::Found(_))));
        answers
    }

    fn probe<'a>(&self, ask: &'a Ask<'a>, covered: bool, intent: Intent) -> Probe<'a, V> {
        let offset = self.space.link.offset(&ask.address.0);
        let may_lease = intent != Intent::Read;
        let step = match offset {
            Err(_) => Step::Done(Verdict::Failed),
            Ok(_) if covered => Step::Done(Verdict::Bypass),
            Ok(_) if matches!(intent, Intent::Lease { opening: Opening::Lease, .. }) => {
                Step::ReadOrLease
            }
            Ok(_) => Step::Read,
        };
        Probe {
            ask,
            token: self.space.token(),
            offset: offset.unwrap_or_default(),
            may_lease,
            step,
            stale: None,
        }
    }

    /// Sends the next command of every probe that has one.
    async fn exchange(&self, probes: &mut [Probe<'_, V>], view: View, intent: Intent) {
        let is_read = |probe: &&Probe<'_, V>| matches!(probe.step, Step::Read);
        let reads: Vec<_> = probes.iter().filter(is_read).map(|probe| probe.ask.address).collect();
        let (mut senders, replies): (Vec<_>, _) = if reads.len() == probes.len() {
            (probes.iter_mut().collect(), self.space.read_all(&reads).await)
        } else {
            let (senders, commands): (_, Vec<_>) = probes
                .iter_mut()
                .filter_map(|probe| self.command(probe, view).map(|command| (probe, command)))
                .unzip();
            (senders, self.space.values(&commands).await)
        };
        let mut unanswered = Vec::new();
        for (probe, reply) in senders.iter_mut().zip(replies) {
            if !matches!(probe.step, Step::Read) && reply.as_ref().is_err_and(Fault::is_unanswered)
            {
                unanswered.push((probe.token, probe.ask.address.clone()));
            }
            probe.step = self.next_step(probe, reply, view, intent);
        }
        // A request that timed out may still be granted, and peers would wait for no one.
        if !unanswered.is_empty() {
            self.space.release_later(unanswered);
        }
    }

    fn command(&self, probe: &Probe<'_, V>, view: View) -> Option<Command> {
        let (key, length) = (&probe.ask.address.0, self.space.leases.length);
        let lease = || {
            let lease = Some((probe.token, probe.offset.to_redis(Time::now() + length)));
            Envelope { generation: view.generation, lease, body: None }.encode()
        };
        Some(match &probe.step {
            Step::Read => Command::native("GET", key),
            Step::ReadOrLease => {
                Command::native("SET", key).arg(lease()).arg("NX").arg("PX").arg(length).arg("GET")
            }
            Step::Take { seen, old_value } => {
                let mode = match old_value {
                    OldValue::Keep => "keep",
                    OldValue::Replace => "replace",
                };
                Command::script(&scripts::TAKE, key)
                    .arg(Bytes::copy_from_slice(seen))
                    .arg(lease())
                    .arg(length)
                    .arg(mode)
            }
            Step::Judge(_) | Step::Done(_) => return None,
        })
    }

    fn next_step(
        &self,
        probe: &mut Probe<'_, V>,
        reply: Result<Value, Fault>,
        view: View,
        intent: Intent,
    ) -> Step<V> {
        let won = |until| {
            Step::Done(Verdict::Won(self.space.hold(probe.token, probe.ask.address, view, until)))
        };
        match (&probe.step, reply, intent) {
            (Step::ReadOrLease, Ok(Value::Nil), Intent::Lease { until, .. }) => won(until),
            (Step::Take { .. }, Ok(Value::Int(1)), Intent::Lease { until, .. }) => won(until),
            (Step::Take { .. }, Ok(_), _) => Step::Done(Verdict::Again),
            (Step::Read, Ok(Value::Nil), _) if probe.may_lease => Step::ReadOrLease,
            (Step::Read, Ok(Value::Nil), _) => Step::Done(Verdict::Bypass),
            (_, Ok(Value::BulkString(bytes)), _) => Step::Judge(bytes),
            (_, Err(fault), _) if fault.is_wrong_type() => Step::Judge(Vec::new()),
            // Read-or-lease is a write. A full or read-only Redis can still serve what it has.
            (Step::ReadOrLease, Err(fault), _) if fault.is_refusal() => {
                probe.may_lease = false;
                Step::Read
            }
            _ => Step::Done(Verdict::Failed),
        }
    }

    async fn judge_all(&self, probes: &mut [Probe<'_, V>], view: View) {
        let mut read = Vec::new();
        for probe in probes {
            if let Step::Judge(bytes) = &mut probe.step {
                read.push((std::mem::take(bytes), probe));
            }
        }
        let (bytes, mut probes): (Vec<_>, Vec<_>) = read.into_iter().unzip();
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
        for ((probe, bytes), envelope) in probes.iter_mut().zip(&bytes).zip(&envelopes) {
            let records = records.as_ref().filter(|_| {
                envelope.as_ref().is_ok_and(|envelope| doubtful(envelope, view).is_some())
            });
            probe.step = match records {
                Some(Err(_)) => Step::Done(Verdict::Failed),
                Some(Ok(records)) if !records.allow(view, std::iter::empty()) => {
                    Step::Done(Verdict::Again)
                }
                Some(Ok(records)) => self.judge(probe, bytes, envelope, view, Some(records)),
                None => self.judge(probe, bytes, envelope, view, None),
            };
        }
    }

    fn judge(
        &self,
        probe: &mut Probe<'_, V>,
        bytes: &[u8],
        envelope: &Result<Envelope<'_>, Unreadable>,
        view: View,
        records: Option<&Records<'_>>,
    ) -> Step<V> {
        let may_lease = probe.may_lease;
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
            match self.open(probe, body, now) {
                Ok(Some(record)) => return Step::Done(Verdict::Found(record)),
                Ok(None) => {}
                Err(_) => return unreadable(take(OldValue::Replace)),
            }
        }
        match envelope.lease.map(|(token, deadline)| (token, probe.offset.to_local(deadline))) {
            Some((token, lapses_at))
                if may_lease && now < lapses_at && lapses_at <= now + MAX_LEASE =>
            {
                Step::Done(Verdict::Held(Rival {
                    address: probe.ask.address.clone(),
                    token,
                    lapses_at,
                }))
            }
            _ => take(if envelope.body.is_some() { OldValue::Keep } else { OldValue::Replace }),
        }
    }

    /// The record, if it is what the fill wants. One that falls short may be left in `probe.stale`.
    fn open(
        &self,
        probe: &mut Probe<'_, V>,
        body: &Body<'_>,
        now: Time,
    ) -> Result<Option<Record<V>>, Unreadable> {
        if body.version != self.values.version {
            return Err(Unreadable::Malformed);
        }
        let deadlines = body.deadlines.map(|time| probe.offset.to_local(time));
        // If Redis's clock has stepped back, the value seems to come from the future.
        let ahead = deadlines.loaded_at.since(now);
        let deadlines = deadlines.map(|time| time - ahead);
        let unpack = || self.values.unpack(body, deadlines).ok_or(Unreadable::Malformed);
        if now < probe.ask.want.met_until(&deadlines) {
            return unpack().map(Some);
        }
        if probe.ask.takes_stale && now < deadlines.stale_until {
            probe.stale = Some(unpack()?);
        }
        Ok(None)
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

impl Space {
    async fn values(&self, commands: &[Command]) -> Vec<Result<Value, Fault>> {
        self.run(commands).await.into_iter().map(|reply| reply.map(|reply| reply.value)).collect()
    }

    /// One `MGET` where the keys need not share a slot. It reads a foreign type as missing.
    async fn read_all(&self, addresses: &[&Address]) -> Vec<Result<Value, Fault>> {
        let ([first, rest @ ..], true) =
            (addresses, addresses.len() > 1 && !self.link.is_cluster())
        else {
            let gets: Vec<_> =
                addresses.iter().map(|address| Command::native("GET", &address.0)).collect();
            return self.values(&gets).await;
        };
        let get =
            rest.iter().fold(Command::native("MGET", &first.0), |get, address| get.arg(&address.0));
        match self.run_one(get).await.map(|reply| reply.value) {
            Ok(Value::Array(values)) if values.len() == addresses.len() => {
                values.into_iter().map(Ok).collect()
            }
            reply => vec![Err(reply.err().unwrap_or_else(Fault::garbled)); addresses.len()],
        }
    }
}
