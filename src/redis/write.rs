//! Sending `set`, `invalidate`, `invalidate_tag` and `clear`, and replaying those not confirmed.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::envelope::{MetadataVersion, TagCounter};
use super::link::{Command, Fault, MAX_BYTES_PER_EXCHANGE, Reply};
use super::metadata::Metadata;
use super::namespace::Namespace;
use super::notice::Topic;
use super::replay::{Mark, Receipt, ReplayLog, Target};
use super::scripts;
use super::value_args::ValueArgs;
use super::values::Packed;
use crate::clock::Time;

/// One exchange must fit well within the command deadline.
const MAX_WRITES_PER_EXCHANGE: usize = 500;

/// What a write invalidates, and for a `set` the value that it stores there.
pub(super) type Encoded = (Target, Option<Packed>);

struct Unconfirmed {
    target: Target,
    value: Option<Packed>,
    /// Set once Redis may have run it. Only the writes of the metadata have one.
    receipt: Option<Receipt>,
}

#[derive(Clone, Copy)]
enum Attempt {
    /// With no metadata version, a `set` only deletes.
    First(Option<MetadataVersion>),
    Replay,
}

impl From<Encoded> for Unconfirmed {
    fn from((target, value): Encoded) -> Self {
        Self { target, value, receipt: None }
    }
}

pub(super) struct WriteSender {
    pub(super) namespace: Arc<Namespace>,
    pub(super) metadata: Arc<Metadata>,
    pub(super) log: Arc<Mutex<ReplayLog>>,
    pub(super) value_args: Arc<ValueArgs>,
    /// Asks for a replay now.
    pub(super) wake_maintenance: Arc<Notify>,
    /// Counts the calls whose writes are neither confirmed nor queued yet.
    pub(super) in_progress: TaskTracker,
}

/// One call's writes. Any that is not confirmed is queued, even if the caller is cancelled.
pub(crate) struct Outgoing<'a> {
    sender: &'a WriteSender,
    unconfirmed: VecDeque<Unconfirmed>,
    _in_progress: TaskTrackerToken,
}

impl WriteSender {
    pub(super) fn outgoing(&self) -> Outgoing<'_> {
        let _in_progress = self.in_progress.token();
        Outgoing { sender: self, unconfirmed: VecDeque::new(), _in_progress }
    }

    /// Sends what is queued. What fails stays queued.
    pub(super) async fn replay(&self) -> Result<(), Fault> {
        let mut targets = self.log.lock().targets();
        // Writes that one shard refuses must not starve the others, and instances that have queued
        // the same writes each send some.
        fastrand::shuffle(&mut targets);
        let mut outcome = Ok(());
        for chunk in targets.chunks(MAX_WRITES_PER_EXCHANGE) {
            let mut writes: VecDeque<_> = {
                let log = self.log.lock();
                let queued = chunk.iter().filter(|it| log.is_queued(it));
                queued.map(|it| (it.clone(), None).into()).collect()
            };
            let count = writes.len();
            let sent = self.send(&mut writes, Attempt::Replay).await;
            if sent.as_ref().is_err_and(|fault| fault.is_unanswered() || writes.len() == count) {
                return sent;
            }
            outcome = outcome.and(sent);
        }
        outcome
    }

    /// Leaves the writes that were not confirmed.
    async fn send(
        &self,
        writes: &mut VecDeque<Unconfirmed>,
        attempt: Attempt,
    ) -> Result<(), Fault> {
        let (mut unsent, mut outcome) = (writes.len(), Ok(()));
        while unsent > 0 {
            // Read before the receipts, which must stand for every write that it settles.
            let sent = self.log.lock().mark();
            let mut bytes = 0;
            let fits = |write: &&mut Unconfirmed| {
                let room = bytes < MAX_BYTES_PER_EXCHANGE;
                bytes += write.value.as_ref().map_or(0, Packed::len);
                room
            };
            let batch =
                writes.iter_mut().take(unsent.min(MAX_WRITES_PER_EXCHANGE)).take_while(fits);
            let commands: Vec<_> = batch.map(|write| self.command(write, attempt)).collect();
            unsent -= commands.len();
            let replies = self.namespace.run(&commands).await;
            let all_refused = replies.iter().all(|it| it.as_ref().is_err_and(Fault::is_refusal));
            let mut unanswered = false;
            for reply in replies {
                let Some(mut write) = writes.pop_front() else { break };
                match reply {
                    Ok(reply) => self.confirm(write.target, sent, &reply),
                    Err(fault) => {
                        unanswered |= fault.is_unanswered();
                        write.receipt.take_if(|_| !fault.was_sent());
                        writes.push_back(write);
                        outcome = Err(fault);
                    }
                }
            }
            if unanswered || all_refused {
                break;
            }
        }
        outcome
    }

    fn confirm(&self, target: Target, sent: Mark, reply: &Reply) {
        match target {
            Target::Key(_) | Target::Spelling(_) => {}
            Target::Tag(_) => self.metadata.raise_counter(TagCounter(reply.number())),
            Target::All => self.metadata.require_reread(),
        }
        self.log.lock().confirm(target, sent, reply.replication_id);
    }

    fn receipt(&self, target: &Target, attempt: Attempt) -> Receipt {
        let new = Receipt(self.metadata.unique_score());
        match attempt {
            Attempt::First(_) => new,
            Attempt::Replay => self.log.lock().receipt(target, new),
        }
    }

    fn command(&self, write: &mut Unconfirmed, attempt: Attempt) -> Command {
        let Namespace { names, link, sender, .. } = &*self.namespace;
        let Unconfirmed { target, value, receipt } = write;
        let mut receipt = || receipt.insert(self.receipt(target, attempt)).0;
        match &*target {
            Target::All => self
                .metadata
                .with_new_generation(&scripts::CLEAR)
                .arg(&names.channel)
                .arg(self.namespace.notice(Topic::Clear))
                .arg(receipt()),
            Target::Tag(tag) => Command::script(&scripts::TAG, &names.metadata)
                .arg(&names.channel)
                .arg(sender)
                .arg(tag.clone())
                .arg(receipt()),
            Target::Spelling(address) => Command::native("DEL", &address.0),
            Target::Key(address) => {
                let notice = self.namespace.notice(Topic::Key(names.suffix(address)));
                let delete =
                    Command::script(&scripts::WRITE, &address.0).arg(&names.channel).arg(notice);
                let (Some(value), Attempt::First(Some(metadata)), Ok(offset)) =
                    (value, attempt, link.offset(&address.0))
                else {
                    return delete;
                };
                let set = delete.deadline_arg();
                self.value_args.add_value(set, value, metadata, offset)
            }
        }
    }
}

impl Outgoing<'_> {
    pub(super) fn push(&mut self, write: Encoded) {
        self.unconfirmed.push_back(write.into());
    }

    pub(super) async fn send(mut self) -> Result<(), Fault> {
        // Read here, since the caller's L1 tickets must precede it.
        let metadata = self.sender.metadata.known_version();
        self.sender.send(&mut self.unconfirmed, Attempt::First(metadata)).await
    }
}

impl Drop for Outgoing<'_> {
    fn drop(&mut self) {
        if !self.unconfirmed.is_empty() {
            let mut log = self.sender.log.lock();
            self.unconfirmed.drain(..).for_each(|it| log.queue_sent(it.target, it.receipt));
            log.limit(Time::now());
            drop(log);
            self.sender.wake_maintenance.notify_one();
        }
    }
}
