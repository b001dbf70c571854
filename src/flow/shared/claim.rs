//! A fill's questions to Redis, and what comes of each answer.

use std::time::Duration;

use tokio::time::Instant;
use tracing::Span;

use crate::clock::Time;
use crate::entry::{Key, Record, Source, Want};
use crate::flight::Delay;
use crate::flow::job::{Job, isolated};
use crate::flow::{AnyKey, AnyValue, Core, Means};
use crate::local::{Standing, Ticket};
use crate::observe::Counter;
use crate::policy::backoff;
use crate::redis::{Address, Ask, Finding, Intent, L2, Opening, Rival, Verdict};

/// An entry that changes under a fill this often in a row is given up on, and loaded into L1 only.
pub(super) const MAX_RESTARTS: u8 = 8;

/// A job that Redis has not settled yet.
pub(in crate::flow) struct Pending<K: AnyKey, V> {
    pub(in crate::flow) job: Job<K, V>,
    pub(in crate::flow) address: Address,
    waited: bool,
    restarts: u8,
}

/// A fill on its way through Redis.
pub(in crate::flow) struct SharedFill<K: AnyKey, V> {
    pub(in crate::flow) pending: Vec<Pending<K, V>>,
    /// The leases that pending jobs found held.
    pub(in crate::flow) rivals: Vec<Rival>,
    pub(in crate::flow) to_load: Vec<Job<K, V>>,
    pub(in crate::flow) means: Means<K, V>,
    pub(in crate::flow) deadline: Instant,
    pub(in crate::flow) span: Span,
}

/// When a waiter reads again with no notice, since a holder that has died tells no one.
pub(in crate::flow) fn poll_pauses() -> impl Iterator<Item = Duration> {
    backoff(Duration::from_millis(125), Duration::from_millis(250))
}

impl<K: AnyKey, V> SharedFill<K, V> {
    pub(in crate::flow) fn give_up_on_redis(&mut self) {
        self.to_load.extend(self.pending.drain(..).map(Pending::without_redis));
    }
}

impl<K: AnyKey, V> Pending<K, V> {
    /// Callers who have a stale value take it now. The load goes on for the others.
    fn without_redis(self) -> Job<K, V> {
        self.job.pilot.announce(Delay::Setback);
        self.job
    }
}

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(in crate::flow) fn shared_fill(
        &self,
        l2: &L2<K, V>,
        jobs: impl ExactSizeIterator<Item = Job<K, V>>,
        means: Means<K, V>,
        deadline: Instant,
        span: Span,
    ) -> SharedFill<K, V> {
        let mut pending = Vec::with_capacity(jobs.len());
        for job in jobs {
            match l2.address(&job.key.value) {
                Ok(address) => pending.push(Pending { job, address, waited: false, restarts: 0 }),
                Err(error) => self.fail(job, error),
            }
        }
        SharedFill { pending, rivals: Vec::new(), to_load: Vec::new(), means, deadline, span }
    }

    /// Asks Redis about every pending job of these fills, and ends those that it can answer.
    pub(in crate::flow) async fn claim_round(&self, l2: &L2<K, V>, fills: &mut [SharedFill<K, V>]) {
        // Before the tickets, since what it learns may void all earlier ones.
        if l2.space.prepare().await.is_err() {
            return fills.iter_mut().for_each(SharedFill::give_up_on_redis);
        }
        let is_batch = fills.iter().any(|fill| fill.pending.len() > 1);
        let deadline = fills.iter().map(|fill| fill.deadline).max();
        let mut begun = Vec::with_capacity(fills.iter().map(|fill| fill.pending.len()).sum());
        for (index, fill) in fills.iter_mut().enumerate() {
            begun.extend(fill.pending.drain(..).filter_map(|pending| {
                let (job, ticket) = isolated(|| self.begin(pending.job))??;
                Some((index, Pending { job, ..pending }, ticket))
            }));
        }
        let asks: Vec<_> = begun
            .iter()
            .map(|(_, pending, _)| self.ask(&pending.job.key, &pending.address, pending.job.want))
            .collect();
        let until = Time::now()
            + deadline.map_or(Duration::ZERO, |deadline| {
                deadline.saturating_duration_since(Instant::now())
            });
        // A batch settles its misses in one exchange, whatever the odds.
        let opening = if is_batch { Opening::Lease } else { l2.habits.opening() };
        let findings = l2.claim(&asks, Intent::Lease { until, opening }).await;
        for ((index, pending, ticket), finding) in begun.into_iter().zip(findings) {
            let _in_span = fills[index].span.clone().entered();
            isolated(|| self.apply(pending, &ticket, finding, &mut fills[index]));
        }
    }

    pub(super) fn ask<'a>(&self, key: &Key<K>, address: &'a Address, want: Want) -> Ask<'a> {
        let now = self.clock.now();
        let has_copy = self.l1.inspect(key.borrowed(), now, |entry, standing| {
            (standing != Standing::Unverified
                && entry.content.is_some()
                && now < entry.deadlines.stale_until)
                .then_some(())
        });
        Ask { address, want, takes_stale: has_copy.is_none() }
    }

    fn apply(
        &self,
        mut pending: Pending<K, V>,
        ticket: &Ticket,
        finding: Finding<V>,
        fill: &mut SharedFill<K, V>,
    ) {
        if finding.stale.is_some_and(|stale| self.copy(&pending.job.key, ticket, stale)) {
            pending.job.pilot.announce(Delay::Progress);
        }
        if matches!(finding.verdict, Verdict::Won(_) | Verdict::Bypass) {
            self.observer.count(Counter::L2Misses);
        }
        // Keys can be personal data, so they are logged at no higher level.
        tracing::debug!(key = %pending.address, verdict = finding.verdict.name(), "asked Redis");
        match finding.verdict {
            Verdict::Found(record) => {
                self.observer.count(Counter::L2Hits);
                self.adopt(pending.job, ticket, record);
            }
            Verdict::Won(lease) => {
                pending.job.lease = Some(lease);
                fill.to_load.push(pending.job);
            }
            Verdict::Held(rival) => {
                self.observer.counters.add(Counter::LeaseWaits, (!pending.waited).into());
                fill.rivals.push(rival);
                fill.pending.push(Pending { waited: true, restarts: 0, ..pending });
            }
            Verdict::Again if pending.restarts < MAX_RESTARTS => {
                fill.pending.push(Pending { restarts: pending.restarts + 1, ..pending })
            }
            Verdict::Again | Verdict::Bypass => fill.to_load.push(pending.job),
            Verdict::Failed => fill.to_load.push(pending.without_redis()),
        }
    }

    /// Ends a job with the value from Redis. A full L1 passes over one that a single caller wants,
    /// since reading it again would cost no load.
    fn adopt(&self, job: Job<K, V>, ticket: &Ticket, record: Record<V>) {
        let key = &job.key;
        let in_passing = job.want == Want::Fresh && job.callers() == 1;
        match self.admit(&key.value, record) {
            Ok(admission) if in_passing && self.l1.would_reject(key, &admission) => {
                let valid = self.l1.honours(key, ticket, &admission.record.content);
                self.hand_over(job, ticket, admission.record, Source::L2, valid);
            }
            Ok(admission) => self.succeed(job, ticket, admission, Source::L2),
            Err(error) => self.fail(job, error),
        }
    }

    pub(super) fn copy(&self, key: &Key<K>, ticket: &Ticket, record: Record<V>) -> bool {
        self.admit(&key.value, record).is_ok_and(|admission| self.l1.store(key, ticket, &admission))
    }
}
