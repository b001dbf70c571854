//! A call that missed: its deadlines, its wait for a flight, and which results will do for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::answers::{Answer, Answers, Mode, answer};
use crate::clock::{Time, deadline_after};
use crate::entry::{AnyKey, AnyValue, Cached, Key, Label, Seq, Want};
use crate::error::Error;
use crate::flight::{Delay, Joined, Receiver, Update};
use crate::freshness::{Freshness, Staleness, Validity, freshness};
use crate::job::{Filled, Job, KeyFlights, Outcome};
use crate::observe::Counter;
use crate::origin::{NestedWait, Waiters};

/// A fill ends itself at the load timeout. Its callers give up this much later, in case its
/// loader blocks the thread or its runtime is not being driven.
const GRACE: Duration = Duration::from_millis(50);

pub(crate) struct Call<'a, K, V> {
    answers: &'a Answers<K, V>,
    flights: &'a KeyFlights<K, V>,
    pub(super) mode: Mode,
    /// Whatever has a later ticket was obtained after this call began.
    arrived: Seq,
    arrived_at: Time,
    soft_deadline: Instant,
    pub(crate) deadline: Instant,
}

/// A call's place among the waiters of one flight.
pub(super) struct Waiter<V> {
    receiver: Receiver<Outcome<V>>,
    waiters: Arc<Waiters>,
    leads: bool,
    _nested: Option<NestedWait>,
}

/// With the job, for the caller who is to start the fill.
type Joining<K, V> = (Waiter<V>, Option<Job<K, V>>);

impl<'a, K: AnyKey, V: AnyValue> Call<'a, K, V> {
    pub(super) fn new(
        answers: &'a Answers<K, V>,
        flights: &'a KeyFlights<K, V>,
        mode: Mode,
    ) -> Self {
        let deadline = deadline_after(answers.policy.load_timeout);
        let soft_deadline = deadline_after(answers.policy.soft_timeout).min(deadline);
        let (arrived, arrived_at) = (answers.l1.sequence(), answers.clock.now());
        Self { answers, flights, mode, arrived, arrived_at, soft_deadline, deadline }
    }

    /// Fails if the caller is a loader that the flight is itself waiting for.
    pub(super) fn join(&self, key: &Key<K>, replaces: Option<Seq>) -> Result<Joining<K, V>, Error> {
        let Joined { receiver, shared: waiters, leader } = self.flights.join(key.clone());
        let _nested = waiters.add_caller()?;
        let want = if self.mode == Mode::Reload { Want::Reload } else { Want::Fresh };
        let job = leader.map(|leader| Job::new(leader, key.clone(), want, replaces));
        if job.is_none() {
            self.answers.observer.count(Counter::MergedCallers);
        }
        Ok((Waiter { receiver, waiters, leads: job.is_some(), _nested }, job))
    }

    /// Waits for the flight. `None` means that it died, or that its result will not do.
    pub(super) async fn wait(&self, key: &Key<K>, mut waiter: Waiter<V>) -> Option<Answer<V>> {
        let (mut until, last) = (self.soft_deadline, self.deadline + GRACE);
        loop {
            let stand_in = match timeout_at(until, waiter.receiver.next()).await {
                Ok(Update::Completed(Ok(filled))) => {
                    return self.take(key, filled, waiter.leads).map(Ok);
                }
                Ok(Update::Completed(Err(error))) => return Some(self.recover(key, error)),
                Ok(Update::Abandoned) => return None,
                // A fresh one is this very flight's, which is about to complete.
                Ok(Update::Delayed(Delay::Failure)) => {
                    self.stand_in(key, Staleness::RedisDown).filter(Cached::is_stale)
                }
                Ok(Update::Delayed(Delay::Progress)) => {
                    until = self.soft_deadline;
                    self.answers.serve_now(key.borrowed(), self.mode).flatten()
                }
                Err(_) if until == last => {
                    self.flights.detach_this(key, &waiter.waiters);
                    return Some(self.recover(key, Error::timeout()));
                }
                Err(_) => {
                    until = last;
                    self.stand_in(key, Staleness::SoftTimeout)
                }
            };
            if stand_in.is_some() {
                return Some(Ok(stand_in));
            }
        }
    }

    /// The answer that a flight's result gives this call, if it gives one. A flight that the call
    /// leads has obtained or checked its result during the call.
    fn take(&self, key: &Key<K>, filled: Filled<V>, leads: bool) -> Option<Option<Cached<V>>> {
        let Filled { record, source, want, ticket, started, overtaken } = filled;
        let obtained_during_call = leads || ticket > self.arrived;
        if self.mode == Mode::Reload && !(obtained_during_call && want == Want::Reload) {
            return None;
        }
        // Invalidating a tag, a gap and a silent link detach no flight, so they are checked here.
        let now = self.arrived_at;
        let mut evidence = self.answers.l1.evidence(&key.value, &record, ticket, now);
        evidence.obtained_during_call = obtained_during_call;
        if overtaken {
            evidence.validity = Validity::Invalidated;
        }
        // A value that is not cached at all still serves those who came before its load ended.
        let load_ended = record.deadlines.loaded_at + Duration::from_nanos(1);
        let fresh_until = record.deadlines.fresh_until.max(load_ended);
        match freshness(fresh_until, evidence.with_load_from(started), now) {
            Freshness::Fresh => Some(answer(record.content, source, Label::Fresh)),
            Freshness::CutOff => self.answers.serve_now(key.borrowed(), self.mode),
            _ => None,
        }
    }

    pub(super) fn stand_in(&self, key: &Key<K>, why: Staleness) -> Option<Cached<V>> {
        self.answers.stand_in(key, self.mode, self.arrived, why)
    }

    pub(super) fn recover(&self, key: &Key<K>, error: Error) -> Answer<V> {
        self.answers.recover(key, self.mode, self.arrived, error)
    }
}
