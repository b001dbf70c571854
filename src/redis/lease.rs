//! Leases that this instance holds: the guard, and the watchdog that renews them.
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
use crate::clock::Time;
use crate::observe::Counter;

/// The longest lease that can be set. A deadline further off than this is a clock's fault.
pub(super) const MAX_LEASE: Duration = Duration::from_secs(60);

pub(super) struct Leases {
    pub(super) length: Duration,
    held: Mutex<HashMap<Token, Tenure>>,
    /// Given up at that time, and kept until the release has been tried. Its task may never run:
    /// the cache may be shut down first, or the runtime stop.
    unwanted: Mutex<HashMap<Token, (Address, Time)>>,
}

struct Tenure {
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
    pub(super) token: Token,
    pub(crate) address: Address,
    pub(super) view: View,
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

impl Lease {
    pub(super) fn note_committing(&self) {
        self.space.leases.held.lock().entry(self.token).and_modify(|held| held.committing = true);
    }

    /// Once the lease is known to be gone, there is nothing to release. True if it was still held.
    pub(super) fn forget(&self) -> bool {
        self.space.leases.held.lock().remove(&self.token).is_some()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.forget() {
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
            Tenure { address: address.clone(), renew_at, give_up_at, committing: false },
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
}
