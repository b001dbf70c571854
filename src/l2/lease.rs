//! Leases that this instance holds: the guard, the watchdog, and the fenced commit.
//!
//! Safety rests on the token alone: a commit stores only while the entry still carries it.
//! Deadlines only decide when a peer may take over.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::envelope::Token;
use super::keys::Address;
use super::link::Command;
use super::notice::Topic;
use super::register::View;
use super::scripts;
use super::space::Space;
use super::values::Packed;
use crate::clock::Time;
use crate::observe::Counter;

/// The longest lease that can be set. A deadline further off than this is a clock's fault.
pub(super) const MAX_LEASE: Duration = Duration::from_secs(60);

pub(super) struct Leases {
    pub(super) length: Duration,
    held: Mutex<HashMap<Token, Held>>,
    /// Given up at that time, and kept until the release has been tried. Its task may never run:
    /// the cache may be shut down first, or the runtime stop.
    unwanted: Mutex<HashMap<Token, (Address, Time)>>,
}

struct Held {
    address: Address,
    renew_at: Time,
    /// The load timeout, which holds even if the loader blocks its thread and cannot be dropped.
    give_up_at: Time,
    /// Its commit has been sent, which ends it too.
    committing: bool,
}

/// The right to commit one key. It is renewed while it exists, and released when dropped.
pub(crate) struct Lease {
    space: Arc<Space>,
    token: Token,
    address: Address,
    view: View,
}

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

impl Leases {
    pub(super) fn new(length: Duration) -> Self {
        Self { length, held: Mutex::default(), unwanted: Mutex::default() }
    }

    fn unwanted_before(&self, time: Time) -> Vec<(Token, Address)> {
        let unwanted = self.unwanted.lock();
        let due = unwanted.iter().filter(|(_, (_, since))| *since < time);
        due.map(|(token, (address, _))| (*token, address.clone())).collect()
    }
}

impl Token {
    pub(super) fn bytes(self) -> Vec<u8> {
        self.0.get().to_be_bytes().to_vec()
    }
}

impl Lease {
    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    /// Once the lease is known to be gone, there is nothing to release.
    fn forget(&self) -> Option<Held> {
        self.space.leases.held.lock().remove(&self.token)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.forget().is_some() {
            self.space.release_later(vec![(self.token, self.address.clone())]);
        }
    }
}

impl Space {
    pub(super) fn hold(
        self: &Arc<Self>,
        token: Token,
        address: &Address,
        view: View,
        give_up_at: Time,
    ) -> Lease {
        let renew_at = Time::now() + self.leases.length / 4;
        self.leases.held.lock().insert(
            token,
            Held { address: address.clone(), renew_at, give_up_at, committing: false },
        );
        self.counters.add(Counter::LeasesWon, 1);
        Lease { space: self.clone(), token, address: address.clone(), view }
    }

    pub(crate) fn leases_held(&self) -> usize {
        self.leases.held.lock().len()
    }

    pub(super) fn release_later(self: &Arc<Self>, leases: Vec<(Token, Address)>) {
        let now = Time::now();
        let unwanted = leases.iter().map(|(token, address)| (*token, (address.clone(), now)));
        self.leases.unwanted.lock().extend(unwanted);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let space = self.clone();
            runtime.spawn(async move { space.release(&leases).await });
        }
    }

    /// Gives up every lease, for the caller to release.
    pub(super) fn surrender_leases(&self) -> Vec<(Token, Address)> {
        let mut leases: Vec<_> =
            self.leases.held.lock().drain().map(|(token, held)| (token, held.address)).collect();
        leases.extend(self.leases.unwanted_before(Time::NEVER));
        leases
    }

    /// Returns how many could not be released. Those lapse by themselves.
    pub(super) async fn release(&self, leases: &[(Token, Address)]) -> usize {
        let release = |(token, address): &(Token, Address)| {
            let wake = self.notice(Topic::Wake(self.names.suffix(address)));
            Command::script(&scripts::RELEASE, &address.0)
                .arg(token.bytes())
                .arg(&self.names.channel)
                .arg(wake)
        };
        let commands: Vec<_> = leases.iter().map(release).collect();
        let replies = self.run(&commands).await;
        let mut unwanted = self.leases.unwanted.lock();
        for (token, _) in leases {
            unwanted.remove(token);
        }
        replies.iter().filter(|reply| reply.is_err()).count()
    }

    /// The watchdog. It also sends the releases whose own tasks have not.
    pub(super) async fn watch_leases(&self) {
        loop {
            let last_round = Time::now();
            tokio::time::sleep(self.leases.length / 12).await;
            let orphans = self.leases.unwanted_before(last_round);
            tokio::join!(self.renew(), self.release(&orphans));
        }
    }

    /// Renews each lease before a third of it has passed, all in one exchange.
    async fn renew(&self) {
        let (now, length) = (Time::now(), self.leases.length);
        let (mut tokens, mut commands) = (Vec::new(), Vec::new());
        for (token, held) in self.leases.held.lock().iter_mut() {
            if (held.renew_at..held.give_up_at).contains(&now)
                && let Ok(offset) = self.link.offset(&held.address.0)
            {
                held.renew_at = now + length / 4;
                let deadline = offset.to_redis(now + length).0.to_be_bytes().to_vec();
                tokens.push(*token);
                commands.push(
                    Command::script(&scripts::RENEW, &held.address.0)
                        .arg(token.bytes())
                        .arg(deadline)
                        .arg(length),
                );
            }
        }
        for (token, reply) in tokens.into_iter().zip(self.run(&commands).await) {
            if reply.is_ok_and(|reply| !reply.is_yes())
                && let Entry::Occupied(held) = self.leases.held.lock().entry(token)
                && !held.get().committing
            {
                held.remove();
                self.counters.add(Counter::LeasesLost, 1);
            }
        }
    }

    /// Commits in one exchange. The register is read in the same exchange, which shows a `clear`
    /// or a tag's invalidation even if its notice has not arrived.
    pub(crate) async fn commit(&self, commits: Vec<Commit>) -> Vec<Fate> {
        for Commit { lease, .. } in &commits {
            self.leases.held.lock().entry(lease.token).and_modify(|held| held.committing = true);
        }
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
        let fate = |(commit, reply): (&Commit, Result<_, _>)| {
            let overtaken = records
                .as_ref()
                .is_some_and(|records| !records.allow(commit.lease.view, commit.tags()));
            let stored = reply.ok().map(|reply: super::link::Reply| reply.is_yes());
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
                let (envelope, expiry) = value.stamp(lease.token, lease.view, offset);
                self.register.retain_for(expiry);
                command.arg(expiry).storing(envelope, lease.token.0)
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
