//! Sending `set`, `invalidate`, `invalidate_tag` and `clear`, and replaying those not confirmed.

use std::collections::VecDeque;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::backlog::{Mark, Target};
use super::envelope::TagCounter;
use super::habits::MAX_BYTES_PER_EXCHANGE;
use super::link::{Command, Fault, Reply};
use super::notice::Topic;
use super::register::View;
use super::scripts;
use super::space::Space;
use super::values::Packed;
use crate::clock::Time;

// One exchange must fit well within the command deadline.
const MAX_WRITES_PER_EXCHANGE: usize = 500;

pub(crate) struct Change {
    pub(crate) target: Target,
    /// For a `set`.
    pub(crate) value: Option<Packed>,
}

/// Writes on their way. Any that is not confirmed is queued, even if the caller is cancelled.
pub(crate) struct Outgoing<'a> {
    space: &'a Space,
    unconfirmed: VecDeque<Change>,
    _writing: TaskTrackerToken,
}

impl Space {
    pub(crate) fn outgoing(&self, changes: Vec<Change>) -> Outgoing<'_> {
        Outgoing { space: self, unconfirmed: changes.into(), _writing: self.writing.token() }
    }

    /// Sends what is queued. What fails stays queued.
    pub(super) async fn replay(&self) -> Result<(), Fault> {
        let mut targets = self.backlog.lock().targets();
        // A replay may stop early, and writes that one shard refuses must not starve the others.
        fastrand::shuffle(&mut targets);
        let mut changes =
            targets.into_iter().map(|target| Change { target, value: None }).collect();
        self.deliver(&mut changes, None).await
    }

    /// Leaves the changes that were not confirmed. With no view, a `set` only deletes.
    async fn deliver(
        &self,
        changes: &mut VecDeque<Change>,
        view: Option<View>,
    ) -> Result<(), Fault> {
        let (mut unsent, mut outcome) = (changes.len(), Ok(()));
        while unsent > 0 {
            let sent = self.backlog.lock().mark();
            let mut bytes = 0;
            let fits = |change: &&Change| {
                let room = bytes < MAX_BYTES_PER_EXCHANGE;
                bytes += change.value.as_ref().map_or(0, Packed::len);
                room
            };
            let batch = changes.iter().take(unsent.min(MAX_WRITES_PER_EXCHANGE)).take_while(fits);
            let commands: Vec<_> = batch.map(|change| self.write_command(change, view)).collect();
            unsent -= commands.len();
            // Taken after the commands are made, so that it follows the deadlines inside them.
            let deadline = self.link.deadline();
            let replies = self.run(&commands).await;
            let all_refused =
                replies.iter().all(|reply| reply.as_ref().is_err_and(Fault::is_refusal));
            let (mut unanswered, mut may_yet_store) = (false, false);
            for reply in replies {
                let Some(change) = changes.pop_front() else { break };
                match reply {
                    Ok(reply) => self.confirm(change.target, sent, &reply),
                    Err(fault) => {
                        unanswered |= fault.is_unanswered();
                        may_yet_store |= fault.is_unanswered() && change.value.is_some();
                        changes.push_back(change);
                        outcome = Err(fault);
                    }
                }
            }
            if may_yet_store {
                // Once its deadline has passed, a `set` can no longer overtake a later write.
                tokio::time::sleep_until(deadline).await;
            }
            if unanswered || all_refused {
                break;
            }
        }
        outcome
    }

    fn confirm(&self, target: Target, sent: Mark, reply: &Reply) {
        match target {
            Target::Key(_) => {}
            Target::Tag(_) => self.register.raise_counter(TagCounter(reply.number())),
            Target::All => self.register.doubt(),
        }
        self.backlog.lock().confirm(target, sent, reply.lineage, Time::now());
    }

    fn write_command(&self, change: &Change, view: Option<View>) -> Command {
        let write = |key, topic| {
            Command::script(&scripts::WRITE, key).arg(&self.names.channel).arg(self.notice(topic))
        };
        match &change.target {
            Target::All => write(&self.names.register, Topic::Clear),
            Target::Tag(tag) => Command::script(&scripts::TAG, &self.names.register)
                .arg(self.register.retention())
                .arg(&self.names.channel)
                .arg(&self.sender)
                .arg(tag.clone()),
            Target::Key(address) => {
                let delete = write(&address.0, Topic::Key(self.names.suffix(address)));
                let (Some(value), Some(view), Ok(offset)) =
                    (&change.value, view, self.link.offset(&address.0))
                else {
                    return delete;
                };
                let too_late = offset.to_redis(Time::now() + self.link.command_timeout());
                self.storing(delete.arg(too_late.millis()), value, self.token(), view, offset)
            }
        }
    }
}

impl Outgoing<'_> {
    /// `prepared` is the result of [`Space::prepare`]. If that has already cost the call its
    /// command deadline, nothing is sent.
    pub(crate) async fn send(mut self, prepared: Result<View, Fault>) -> Result<(), Fault> {
        let view = match prepared {
            Err(fault) if fault.is_unanswered() => return Err(fault),
            // Taken again, since the caller's tickets must precede it.
            _ => self.space.register.view(),
        };
        self.space.deliver(&mut self.unconfirmed, view).await
    }
}

impl Drop for Outgoing<'_> {
    fn drop(&mut self) {
        if !self.unconfirmed.is_empty() {
            let mut backlog = self.space.backlog.lock();
            self.unconfirmed.drain(..).for_each(|change| backlog.queue(change.target));
            drop(backlog);
            self.space.chores.notify_one();
        }
    }
}
