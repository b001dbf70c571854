//! A cache's background work in Redis (heartbeat, replay, watchdog), and its orderly end.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::backlog::Target;
use super::link::{Command, Fault, heartbeat};
use super::scripts;
use super::space::{Phase, Space};
use crate::clock::Time;
use crate::error::{Error, ErrorKind};

const PRUNE_EVERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

impl Space {
    pub(crate) async fn tend(&self) {
        tokio::join!(self.watch_leases(), self.keep_in_step());
    }

    async fn keep_in_step(&self) {
        let mut pruned_at = Time::LONG_AGO;
        loop {
            let catching_up =
                matches!(*self.phase.borrow(), Phase::CatchingUp | Phase::Impaired(_));
            let outcome = self.beat(catching_up).await;
            let failed = outcome.is_err();
            self.shift(|phase| match (phase, outcome) {
                (Phase::CatchingUp | Phase::Impaired(_), Ok(())) if catching_up => Some(Phase::Up),
                (Phase::CatchingUp | Phase::Impaired(_), Err(fault)) if catching_up => {
                    Some(Phase::Impaired(fault.error))
                }
                // One slow reply is the link's to judge.
                (Phase::Up, Err(fault)) if fault.is_refusal() => Some(Phase::Impaired(fault.error)),
                _ => None,
            });
            let now = Time::now();
            if self.link.all_primaries_answer() {
                self.backlog.lock().forget_old(now);
            }
            if matches!(*self.phase.borrow(), Phase::Up)
                && now > pruned_at + self.register.retention().clamp(PRUNE_EVERY.0, PRUNE_EVERY.1)
            {
                pruned_at = now;
                let _ = self.open_register().await;
            }
            if failed {
                // Not woken by chores, or replays that fail would follow the rate of writes.
                self.until_phase(heartbeat(), |phase| matches!(phase, Phase::CatchingUp)).await;
            } else {
                let _ = tokio::time::timeout(heartbeat(), self.chores.notified()).await;
            }
        }
    }

    /// The backlog goes first, since it may hold a `clear`.
    async fn beat(&self, catching_up: bool) -> Result<(), Fault> {
        if !self.link.any_primary_answers() {
            let cause = self.link.offset(&self.names.register).err();
            return Err(cause.unwrap_or_else(Fault::not_connected));
        }
        let replayed = self.replay().await;
        if catching_up {
            self.check_rights().await?;
        }
        self.reread_register().await.and(replayed)
    }

    async fn check_rights(&self) -> Result<(), Fault> {
        let check = Command::script(&scripts::RIGHTS, &self.names.register)
            .arg(self.names.address("0").0)
            .arg(&self.names.channel);
        let (forbidden, may_rename): (String, bool) = self.run_one(check).await?.parse()?;
        self.may_rename.store(may_rename, Ordering::Relaxed);
        if forbidden.is_empty() {
            return Ok(());
        }
        let message =
            format!("Redis's ACL forbids {forbidden} on this cache's keys or channel (NOPERM)");
        Err(Fault::refusal(Error::new(ErrorKind::RedisDenied, message)))
    }

    /// Releases the leases and sends what is queued. Returns the writes that it could not send,
    /// and the number of leases that it could not release.
    pub(crate) async fn close(&self) -> (Vec<Target>, usize) {
        // A write on its way would be cut off with the link, and be in no report.
        self.writing.close();
        let _ = tokio::time::timeout(self.link.connect_timeout(), self.writing.wait()).await;
        let (leases, mut unreleased) = (self.surrender_leases(), 0);
        if !self.is_closed() && self.queued_writes() + leases.len() > 0 {
            // Redis may be back already, with the link about to find out.
            if let Ok(runtime) = crate::daemon::runtime() {
                self.start(&runtime);
            }
            let connected = |phase: &Phase| !matches!(phase, Phase::Starting | Phase::Down(_));
            self.until_phase(self.link.connect_timeout(), connected).await;
            (unreleased, _) = tokio::join!(self.release(&leases), self.replay());
        }
        self.shift(|_| Some(Phase::Closed));
        self.link.detach(self);
        self.waiters.wake_all();
        (self.backlog.lock().targets(), unreleased)
    }
}
