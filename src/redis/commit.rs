//! Storing a loaded value, if its entry still carries the lease's token.

use std::sync::Arc;

use parking_lot::Mutex;

use super::keys::Address;
use super::lease::Lease;
use super::link::{Command, Fault, Reply};
use super::metadata::Metadata;
use super::namespace::Namespace;
use super::notice::Topic;
use super::replay::{Mark, ReplayLog, Target};
use super::scripts;
use super::store::Store;
use super::values::Packed;
use crate::entry::Want;
use crate::protocol::Committed;

/// A finished load, on its way to Redis.
pub(super) struct Commit<'a> {
    pub(super) address: &'a Address,
    pub(super) lease: Lease,
    /// `None` removes the old value and stores nothing.
    pub(super) value: Option<Packed>,
    /// Every instance hears of a reload. Other fills wake only those that wait for the lease.
    pub(super) want: Want,
}

pub(super) struct Committer {
    pub(super) namespace: Arc<Namespace>,
    pub(super) metadata: Arc<Metadata>,
    pub(super) log: Arc<Mutex<ReplayLog>>,
    pub(super) store: Arc<Store>,
}

impl Commit<'_> {
    fn tags(&self) -> impl Iterator<Item = &str> {
        self.value.iter().flat_map(|value| &value.tags).map(String::as_str)
    }
}

impl Committer {
    /// Commits in one exchange. The metadata is read in the same exchange, which shows a `clear`
    /// or a tag's invalidation even if its notice has not arrived.
    pub(super) async fn commit(&self, commits: &[Commit<'_>]) -> Vec<Committed> {
        commits.iter().for_each(|commit| commit.lease.note_committing());
        let (read, query) = self.metadata.query(commits.iter().flat_map(Commit::tags).collect());
        let commands: Vec<_> = commits.iter().map(|it| self.command(it)).chain([read]).collect();
        let mut replies = self.namespace.run(&commands).await;
        let records = replies.pop().map(|it| self.metadata.records(query.ignoring_queued(), it));
        let records = records.and_then(Result::ok);
        let outcome = |(commit, reply): (&Commit<'_>, _)| {
            let outcome = self.take_reply(commit, reply);
            let allowed =
                records.as_ref().is_none_or(|it| it.allow(commit.lease.metadata, commit.tags()));
            if allowed { outcome } else { Committed::Refused }
        };
        commits.iter().zip(replies).map(outcome).collect()
    }

    fn command(&self, Commit { address, lease, value, want }: &Commit<'_>) -> Command {
        let suffix = self.namespace.names.suffix(address);
        let (topic, when) = match want {
            Want::Reload => (Topic::Key(suffix), "always"),
            _ => (Topic::Wake(suffix), "waiters"),
        };
        let command = Command::script(&scripts::COMMIT, &address.0)
            .arg(lease.token.bytes())
            .arg(&self.namespace.names.channel)
            .arg(self.namespace.notice(topic))
            .arg(when);
        match (value, self.namespace.link.offset(&address.0)) {
            (Some(value), Ok(offset)) => {
                self.store.add_value(command, value, lease.token, lease.metadata, offset)
            }
            _ => command,
        }
    }

    fn take_reply(&self, commit: &Commit<'_>, reply: Result<Reply, Fault>) -> Committed {
        let reply = match reply {
            Ok(reply) => reply,
            Err(fault) if fault.is_refusal() => return Committed::Skipped,
            Err(_) => return Committed::Failed,
        };
        commit.lease.forget();
        if !reply.is_yes() {
            return Committed::Refused;
        }
        if commit.want == Want::Reload {
            // The default mark settles no queued write: the load may be older than any of them.
            let target = Target::Key(commit.address.clone());
            self.log.lock().confirm(target, Mark::default(), reply.replication_id);
        }
        Committed::Stored
    }
}
