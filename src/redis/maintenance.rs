//! A cache's background work in Redis: replay, rereading the metadata, and checking what it refuses.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::envelope::TagCounter;
use super::link::{Command, Fault, heartbeat};
use super::metadata::Metadata;
use super::namespace::Namespace;
use super::replay::ReplayLog;
use super::scripts;
use super::status::{Phase, Status};
use super::value_args::ValueArgs;
use super::write::WriteSender;
use crate::clock::Time;
use crate::error::{Error, ErrorKind};
use crate::policy::backoff;

/// How often the metadata's expiry is renewed, at most and at least.
const RENEW_EVERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// After rounds that go unanswered. With jitter, the longest still catches up within 2 s of Redis.
const BACK_OFF: (Duration, Duration) = (Duration::from_millis(400), Duration::from_millis(750));

pub(super) struct Maintenance {
    pub(super) namespace: Arc<Namespace>,
    pub(super) metadata: Arc<Metadata>,
    pub(super) log: Arc<Mutex<ReplayLog>>,
    pub(super) status: Arc<Status>,
    pub(super) value_args: Arc<ValueArgs>,
    pub(super) writes: Arc<WriteSender>,
    /// Cuts short the wait for the next round.
    pub(super) wake: Arc<Notify>,
}

impl Maintenance {
    /// Never returns.
    pub(super) async fn run(&self) {
        let mut renewed_at = Time::LONG_AGO;
        let mut pauses = None;
        loop {
            let catching_up = matches!(self.status.phase(), Phase::CatchingUp | Phase::Impaired(_));
            let outcome = self.round(catching_up).await;
            let failed = outcome.is_err();
            pauses = outcome
                .as_ref()
                .is_err_and(Fault::is_unanswered)
                .then(|| pauses.unwrap_or_else(|| backoff(BACK_OFF.0, BACK_OFF.1)));
            self.status.update(|phase| match (phase, outcome) {
                (Phase::CatchingUp | Phase::Impaired(_), outcome) if catching_up => {
                    Some(outcome.map_or_else(|fault| Phase::Impaired(fault.error), |()| Phase::Up))
                }
                // A timeout does not change the phase: the link detects dead connections.
                (Phase::Up, Err(fault)) if fault.is_refusal() => Some(Phase::Impaired(fault.error)),
                _ => None,
            });
            let now = Time::now();
            if self.namespace.link.all_primaries_answer() {
                self.log.lock().forget_old(now);
            }
            let renew_every = self.metadata.retention().clamp(RENEW_EVERY.0, RENEW_EVERY.1);
            // A full Redis must keep its metadata too.
            let answers = matches!(self.status.phase(), Phase::Up | Phase::Impaired(_));
            if answers && now > renewed_at + renew_every {
                renewed_at = now;
                let _ = self.metadata.open(TagCounter::default()).await;
            }
            if failed {
                // Not woken by writes, or replays that fail would follow their rate.
                let pause = pauses.as_mut().and_then(Iterator::next).unwrap_or_else(heartbeat);
                self.status.wait_for(pause, |phase| matches!(phase, Phase::CatchingUp)).await;
            } else {
                let _ = tokio::time::timeout(heartbeat(), self.wake.notified()).await;
            }
        }
    }

    /// The replay goes first, since it may hold a `clear`.
    async fn round(&self, catching_up: bool) -> Result<(), Fault> {
        let Namespace { link, names, .. } = &*self.namespace;
        if !link.any_primary_answers() {
            return Err(link.offset(&names.metadata).err().unwrap_or_else(Fault::not_connected));
        }
        let replayed = self.writes.replay().await;
        if catching_up {
            self.check_acl().await?;
        }
        self.metadata.reread().await.and(replayed)?;
        self.check_writes().await
    }

    /// After a refusal, tries a write that changes nothing, on the same key and so the same primary.
    /// If that is refused too, the next round tries again.
    async fn check_writes(&self) -> Result<(), Fault> {
        let Some(key) = self.namespace.take_refused_key() else { return Ok(()) };
        let write = Command::native("SETRANGE", &key).arg("0").arg("");
        self.namespace.run_one(write).await.err().filter(Fault::is_refusal).map_or(Ok(()), Err)
    }

    async fn check_acl(&self) -> Result<(), Fault> {
        let names = &self.namespace.names;
        let check = Command::script(&scripts::CHECK_ACL, &names.metadata)
            .arg(names.address("0").0)
            .arg(&names.channel);
        let (forbidden, may_rename): (String, bool) =
            self.namespace.run_one(check).await?.parse()?;
        self.value_args.allow_staging(may_rename);
        if forbidden.is_empty() {
            return Ok(());
        }
        let message =
            format!("Redis's ACL forbids {forbidden} on this cache's keys or channel (NOPERM)");
        Err(Fault::refusal(Error::new(ErrorKind::RedisDenied, message)))
    }
}
