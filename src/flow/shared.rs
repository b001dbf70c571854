//! The steps of a read and a fill that talk to Redis. [`fill`](super::fill) puts them in order.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::Instant;
use tracing::Span;

use super::job::{Job, Loaded, isolated};
use super::plan::Staleness;
use super::{Answer, AnyKey, AnyValue, Core, Means, Mode};
use crate::clock::Time;
use crate::entry::{Cached, Freshness, Key, Record, Source, Want};
use crate::flight::Delay;
use crate::l1::{Standing, Ticket};
use crate::l2::{self, Address, Ask, Commit, Fate, Intent, L2, Opening, Reach, Rival, Verdict};
use crate::observe::Counter;

/// An entry that changes under a fill this often in a row is given up on, and loaded into L1 only.
const MAX_RESTARTS: u8 = 8;

/// A job that Redis has not settled yet.
pub(super) struct Pending<K: AnyKey, V> {
    pub(super) job: Job<K, V>,
    pub(super) address: Address,
    waited: bool,
    restarts: u8,
}

/// A fill on its way through Redis.
pub(super) struct SharedFill<K: AnyKey, V> {
    pub(super) pending: Vec<Pending<K, V>>,
    /// The leases that pending jobs found held.
    pub(super) rivals: Vec<Rival>,
    pub(super) to_load: Vec<Job<K, V>>,
    pub(super) means: Means<K, V>,
    pub(super) deadline: Instant,
    pub(super) span: Span,
}

/// When a waiter reads again with no notice, since a holder that has died tells no one.
pub(super) fn poll_pauses() -> impl Iterator<Item = Duration> {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(125))
        .with_max_delay(Duration::from_millis(250))
        .without_max_times()
        .with_jitter()
        .build()
}

impl<K: AnyKey, V> SharedFill<K, V> {
    pub(super) fn give_up_on_redis(&mut self) {
        self.to_load.extend(self.pending.drain(..).map(Pending::without_redis));
    }
}

impl<K: AnyKey, V> Pending<K, V> {
    /// Callers who have a stale value take it now. The load goes on for the others.
    fn without_redis(mut self) -> Job<K, V> {
        self.job.pilot.announce(Delay::Setback);
        self.job
    }
}

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(super) fn shared_fill(
        &self,
        l2: &L2<K, V>,
        jobs: Vec<Job<K, V>>,
        means: Means<K, V>,
        deadline: Instant,
        span: Span,
    ) -> SharedFill<K, V> {
        let mut pending = Vec::with_capacity(jobs.len());
        for job in jobs {
            match l2.address(&job.key().value) {
                Ok(address) => pending.push(Pending { job, address, waited: false, restarts: 0 }),
                Err(error) => self.fail(job, error),
            }
        }
        SharedFill { pending, rivals: Vec::new(), to_load: Vec::new(), means, deadline, span }
    }

    /// Asks Redis about every pending job of these fills, and ends those that it can answer.
    pub(super) async fn claim_round(&self, l2: &L2<K, V>, fills: &mut [SharedFill<K, V>]) {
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
            .map(|(_, pending, _)| self.ask(pending.job.key(), &pending.address, pending.job.want))
            .collect();
        let until = Time::now()
            + deadline.map_or(Duration::ZERO, |deadline| {
                deadline.saturating_duration_since(Instant::now())
            });
        // A batch settles its misses in one exchange, whatever the odds.
        let opening =
            if !is_batch && l2.habits.expects_hits() { Opening::Read } else { Opening::Lease };
        let answers = l2.claim(&asks, Intent::Lease { until, opening }).await;
        for ((index, pending, ticket), answer) in begun.into_iter().zip(answers) {
            let _in_span = fills[index].span.clone().entered();
            isolated(|| self.apply(pending, &ticket, answer, &mut fills[index]));
        }
    }

    fn ask<'a>(&self, key: &Key<K>, address: &'a Address, want: Want) -> Ask<'a> {
        let now = self.clock.now();
        let has_copy = self.l1.inspect(key.hash, &*key.value, now, |entry, standing| {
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
        answer: l2::Answer<V>,
        fill: &mut SharedFill<K, V>,
    ) {
        if answer.stale.is_some_and(|stale| self.copy(pending.job.key(), ticket, stale)) {
            pending.job.pilot.announce(Delay::Progress);
        }
        if matches!(answer.verdict, Verdict::Won(_) | Verdict::Bypass) {
            self.observer.count(Counter::L2Misses);
        }
        // Keys can be personal data, so they are logged at no higher level.
        tracing::debug!(key = %pending.address, verdict = answer.verdict.name(), "asked Redis");
        match answer.verdict {
            Verdict::Found(record) => {
                self.observer.count(Counter::L2Hits);
                match self.admit(&pending.job.key().value, record) {
                    Ok(admission) => self.succeed(pending.job, ticket, admission, Source::L2),
                    Err(error) => self.fail(pending.job, error),
                }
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

    fn copy(&self, key: &Key<K>, ticket: &Ticket, record: Record<V>) -> bool {
        self.admit(&key.value, record).is_ok_and(|admission| self.l1.store(key, ticket, &admission))
    }

    /// [`Self::commit`], in company for a single load. Whoever opened the party ends all its jobs.
    pub(super) async fn commit_together(
        &self,
        l2: &L2<K, V>,
        mut loaded: Vec<Loaded<K, V>>,
    ) -> Vec<Loaded<K, V>> {
        let [Loaded { job: Job { lease: Some(lease), .. }, .. }] = &loaded[..] else {
            return self.commit(l2, loaded).await;
        };
        let place = (tokio::runtime::Handle::current().id(), l2.shard(lease.address()));
        match self.work.commits.enter(place, l2.habits.party_size(), loaded.swap_remove(0)) {
            Some(party) => self.commit(l2, party.leave().await).await,
            None => Vec::new(),
        }
    }

    /// Commits the loads that hold a lease, ends those that were overtaken, and returns the rest.
    /// A load without a lease never commits: nothing would fence it.
    async fn commit(&self, l2: &L2<K, V>, loaded: Vec<Loaded<K, V>>) -> Vec<Loaded<K, V>> {
        let (mut kept, mut committing, mut commits) =
            (Vec::with_capacity(loaded.len()), Vec::new(), Vec::new());
        for mut one in loaded {
            let record = &one.admission.record;
            match one
                .job
                .lease
                .take()
                .filter(|_| self.l1.honours(one.job.key(), &one.ticket, &record.content))
            {
                Some(lease) => {
                    // A value that Redis cannot take still reaches its callers and L1.
                    let value = l2.pack(record).unwrap_or_else(|_| {
                        self.observer.count(Counter::EncodeFailures);
                        None
                    });
                    let reach =
                        if one.job.want == Want::Reload { Reach::Everyone } else { Reach::Waiters };
                    commits.push(Commit { lease, value, reach });
                    committing.push(one);
                }
                None => kept.push(one),
            }
        }
        if !commits.is_empty() {
            for (one, fate) in committing.into_iter().zip(l2.space.commit(commits).await) {
                match fate {
                    Fate::Refused => {
                        // What overtook the load covers the old value too, and its notice may be lost.
                        self.l1.discard_older(one.job.key(), &one.ticket);
                        self.hand_over(
                            one.job,
                            &one.ticket,
                            one.admission.record,
                            Source::Origin,
                            false,
                        );
                    }
                    Fate::Stored | Fate::Unknown => kept.push(one),
                }
            }
        }
        kept
    }

    /// The part of a read that never loads which comes after L1.
    pub(super) async fn read_shared(&self, l2: &L2<K, V>, key: &Key<K>) -> Answer<V> {
        let (address, call) = (l2.address(&key.value)?, self.call(Mode::Normal));
        for _ in 0..MAX_RESTARTS {
            if l2.space.prepare().await.is_err() {
                break;
            }
            let ticket = self.l1.ticket(key.hash);
            let Some(answer) =
                l2.claim(&[self.ask(key, &address, Want::Fresh)], Intent::Read).await.pop()
            else {
                break;
            };
            match answer.verdict {
                Verdict::Found(record) => {
                    self.observer.count(Counter::L2Hits);
                    self.copy(key, &ticket, record.clone());
                    return Ok(record
                        .content
                        .map(|item| Cached::new(item, Source::L2, Freshness::Fresh)));
                }
                Verdict::Again => {}
                Verdict::Failed => break,
                Verdict::Bypass | Verdict::Won(_) | Verdict::Held(_) => {
                    self.observer.count(Counter::L2Misses);
                    let copied = answer.stale.is_some_and(|stale| self.copy(key, &ticket, stale));
                    return Ok(copied
                        .then(|| self.serve_now(key.hash, &*key.value, Mode::Normal))
                        .flatten()
                        .flatten());
                }
            }
        }
        Ok(self.stand_in(key, &call, Staleness::RedisDown))
    }
}
