//! Storing a loaded value, if its entry still carries the lease's token.

use super::lease::Lease;
use super::link::{Command, Fault, Reply};
use super::notice::Topic;
use super::scripts;
use super::space::Space;
use super::values::Packed;

/// A finished load, on its way to Redis.
pub(crate) struct Commit {
    pub(crate) lease: Lease,
    /// `None` removes the old value and stores nothing.
    pub(crate) value: Option<Packed>,
    pub(crate) reach: Reach,
}

/// Who hears of a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Ordinary fills never evict a peer's copy.
    Waiters,
    Everyone,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Stored,
    /// An invalidation overtook the load, or the lease lapsed.
    Refused,
    /// Redis failed.
    Unknown,
}

impl Space {
    /// Commits in one exchange. The register is read in the same exchange, which shows a `clear`
    /// or a tag's invalidation even if its notice has not arrived.
    pub(crate) async fn commit(&self, commits: Vec<Commit>) -> Vec<Fate> {
        commits.iter().for_each(|commit| commit.lease.note_committing());
        let tags: Vec<&str> = commits.iter().flat_map(Commit::tags).collect();
        let mut commands: Vec<_> =
            commits.iter().map(|commit| self.commit_command(commit)).collect();
        commands.push(self.ask_for_records(&tags));
        let mut replies = self.run(&commands).await;
        let records = replies
            .pop()
            .and_then(|reply| self.records_from(&tags, reply.map(|reply| reply.value)).ok());
        if let Some(records) = &records {
            self.compare(records);
        }
        let fate = |(commit, reply): (&Commit, Result<Reply, Fault>)| {
            let overtaken = records
                .as_ref()
                .is_some_and(|records| !records.allow(commit.lease.view, commit.tags()));
            let stored = reply.ok().map(|reply| reply.is_yes());
            if stored.is_some() {
                commit.lease.forget();
            }
            match stored {
                _ if overtaken => Fate::Refused,
                Some(true) => Fate::Stored,
                Some(false) => Fate::Refused,
                None => Fate::Unknown,
            }
        };
        commits.iter().zip(replies).map(fate).collect()
    }

    fn commit_command(&self, Commit { lease, value, reach }: &Commit) -> Command {
        let suffix = self.names.suffix(&lease.address);
        let (topic, when) = match reach {
            Reach::Waiters => (Topic::Wake(suffix), "waiters"),
            Reach::Everyone => (Topic::Key(suffix), "always"),
        };
        let command = Command::script(&scripts::COMMIT, &lease.address.0)
            .arg(lease.token.bytes())
            .arg(&self.names.channel)
            .arg(self.notice(topic))
            .arg(when);
        match (value, self.link.offset(&lease.address.0)) {
            (Some(value), Ok(offset)) => {
                self.storing(command, value, lease.token, lease.view, offset)
            }
            _ => command,
        }
    }
}

impl Commit {
    fn tags(&self) -> impl Iterator<Item = &str> {
        self.value.iter().flat_map(|value| &value.tags).map(String::as_str)
    }
}
