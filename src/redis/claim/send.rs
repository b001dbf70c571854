//! The command for each step of an inquiry, and the step that its reply leads to.

use bytes::Bytes;
use redis::Value;

use super::{Inquiry, Intent, OldValue, Step, Verdict};
use crate::clock::Time;
use crate::redis::envelope::Envelope;
use crate::redis::keys::Address;
use crate::redis::link::{Command, Fault};
use crate::redis::register::View;
use crate::redis::space::Space;
use crate::redis::{L2, scripts};

impl<K, V: 'static> L2<K, V> {
    /// Sends the next command of every inquiry that has one.
    pub(super) async fn exchange(
        &self,
        inquiries: &mut [Inquiry<'_, V>],
        view: View,
        intent: Intent,
    ) {
        let is_read = |inquiry: &&Inquiry<'_, V>| matches!(inquiry.step, Step::Read);
        let reads: Vec<_> =
            inquiries.iter().filter(is_read).map(|inquiry| inquiry.ask.address).collect();
        let (mut senders, replies): (Vec<_>, _) = if reads.len() == inquiries.len() {
            (inquiries.iter_mut().collect(), self.space.read_all(&reads).await)
        } else {
            let (senders, commands): (_, Vec<_>) = inquiries
                .iter_mut()
                .filter_map(|inquiry| self.command(inquiry, view).map(|command| (inquiry, command)))
                .unzip();
            (senders, self.space.values(&commands).await)
        };
        let mut unanswered = Vec::new();
        for (inquiry, reply) in senders.iter_mut().zip(replies) {
            if !matches!(inquiry.step, Step::Read)
                && reply.as_ref().is_err_and(Fault::is_unanswered)
            {
                unanswered.push((inquiry.token, inquiry.ask.address.clone()));
            }
            inquiry.step = self.next_step(inquiry, reply, view, intent);
        }
        // A request that timed out may still be granted, and peers would wait for no one.
        if !unanswered.is_empty() {
            self.space.release_later(unanswered);
        }
    }

    fn command(&self, inquiry: &Inquiry<'_, V>, view: View) -> Option<Command> {
        let (key, length) = (&inquiry.ask.address.0, self.space.leases.length);
        let lease = || {
            let lease = Some((inquiry.token, inquiry.offset.to_redis(Time::now() + length)));
            Envelope { generation: view.generation, lease, body: None }.encode()
        };
        Some(match &inquiry.step {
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
        inquiry: &mut Inquiry<'_, V>,
        reply: Result<Value, Fault>,
        view: View,
        intent: Intent,
    ) -> Step<V> {
        let won = |until| {
            Step::Done(Verdict::Won(self.space.hold(
                inquiry.token,
                inquiry.ask.address,
                view,
                until,
            )))
        };
        match (&inquiry.step, reply, intent) {
            (Step::ReadOrLease, Ok(Value::Nil), Intent::Lease { until, .. }) => won(until),
            (Step::Take { .. }, Ok(Value::Int(1)), Intent::Lease { until, .. }) => won(until),
            (Step::Take { .. }, Ok(_), _) => Step::Done(Verdict::Again),
            (Step::Read, Ok(Value::Nil), _) if inquiry.may_lease => Step::ReadOrLease,
            (Step::Read, Ok(Value::Nil), _) => Step::Done(Verdict::Bypass),
            (_, Ok(Value::BulkString(bytes)), _) => Step::Judge(bytes),
            (_, Err(fault), _) if fault.is_wrong_type() => Step::Judge(Vec::new()),
            // Read-or-lease is a write. A full or read-only Redis can still serve what it has.
            (Step::ReadOrLease, Err(fault), _) if fault.is_refusal() => {
                inquiry.may_lease = false;
                Step::Read
            }
            _ => Step::Done(Verdict::Failed),
        }
    }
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
