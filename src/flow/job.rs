//! One key's part in a fill, and the ways in which it ends.

use std::sync::Arc;

use tokio::time::Instant;

use super::read::Due;
use super::{AnyKey, AnyValue, Core};
use crate::entry::{Key, Record, Source, Want};
use crate::error::{Error, catch_panic};
use crate::flight::{Arrival, Pilot};
use crate::local::{Admission, Seq, Standing, Ticket};
use crate::observe::{Counter, Event};
use crate::origin::{Demand, Load, Loader};

/// This many callers of one fill are reported as a stampede.
const STAMPEDE: u64 = 10;

/// Dropping it frees all that it holds: the lease, and then the flight's slot.
pub(super) struct Job<K: AnyKey, V> {
    #[cfg(feature = "redis")]
    pub(super) lease: Option<crate::redis::Lease>,
    pub(super) pilot: Pilot<Key<K>, Outcome<V>, Demand>,
    pub(super) key: Key<K>,
    pub(super) want: Want,
    /// The L1 entry that the fill is to replace.
    seen: Option<Seq>,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// The fill ends by this caller's deadline.
    Caller(Instant),
    Background,
}

/// How a fill reaches the origin.
pub(crate) enum Means<K, V> {
    /// The future of one `get_with`, for a fill of one key.
    Once(Load<V>),
    Loader(Loader<K, V>),
}

/// A job that has its ticket, and may read or load its value.
pub(super) type Begun<K, V> = (Job<K, V>, Ticket);

/// A job that has its value from the origin.
pub(super) struct Loaded<K: AnyKey, V> {
    pub(super) job: Job<K, V>,
    pub(super) ticket: Ticket,
    pub(super) admission: Admission<V>,
}

/// One job's step among many. If a key's `Clone` or a value's `Drop` panics, only that job is lost.
pub(super) fn isolated<T>(step: impl FnOnce() -> T) -> Option<T> {
    catch_panic("a fill", step).ok()
}

pub(super) type Outcome<V> = Result<Filled<V>, Error>;

pub(super) struct Filled<V> {
    pub(super) record: Record<V>,
    pub(super) source: Source,
    pub(super) want: Want,
    /// The number of the ticket under which it was read or loaded.
    pub(super) began: Seq,
    /// False if an invalidation overtook it. Then only callers from before `began` may have it.
    pub(super) valid: bool,
}

impl<V> Clone for Filled<V> {
    fn clone(&self) -> Self {
        Self { record: self.record.clone(), ..*self }
    }
}

impl<K: AnyKey, V> Job<K, V> {
    pub(super) fn new(
        pilot: Pilot<Key<K>, Outcome<V>, Demand>,
        key: Key<K>,
        want: Want,
        seen: Option<Seq>,
    ) -> Self {
        Self {
            #[cfg(feature = "redis")]
            lease: None,
            pilot,
            key,
            want,
            seen,
        }
    }

    pub(super) fn callers(&self) -> u64 {
        self.pilot.shared().callers()
    }

    /// Those who wait for it, as the origin takes them.
    pub(super) fn demand(&self) -> &[Arc<Demand>] {
        std::slice::from_ref(self.pilot.shared())
    }
}

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    /// The key's flight, with its job if there was none yet.
    pub(super) fn background_job(
        &self,
        key: Key<K>,
        want: Want,
        seen: Option<Seq>,
    ) -> (Arrival<Outcome<V>>, Option<Job<K, V>>) {
        let joined = self.work.flights.join(key.clone());
        let job = joined.pilot.map(|pilot| Job::new(pilot, key, want, seen));
        self.observer.counters.add(Counter::Refreshes, job.is_some().into());
        (joined.arrival, job)
    }

    /// The job of refreshing an entry that has fallen due, unless its key has a flight already.
    pub(super) fn refresh_job(&self, key: Key<K>, due: Due) -> Option<Job<K, V>> {
        self.background_job(key, due.want, Some(due.born)).1
    }

    pub(super) fn count_expiry(&self, job: &Job<K, V>) {
        if job.seen.is_some() {
            let (key, now) = (&job.key, self.clock.now());
            let expired = self
                .l1
                .inspect(key.borrowed(), now, |entry, _| Some(now >= entry.deadlines.fresh_until));
            self.observer.counters.add(Counter::ExpiredFills, (expired == Some(true)).into());
        }
    }

    /// Takes a ticket, unless L1 has been filled since the job's caller looked, which ends the job.
    /// The ticket comes first, so a `set` either shows here or revokes it.
    pub(super) fn begin(&self, job: Job<K, V>) -> Option<Begun<K, V>> {
        let key = &job.key;
        let ticket = self.l1.ticket(key.hash);
        let now = self.clock.now();
        let filled = self.l1.inspect(key.borrowed(), now, |entry, standing| {
            let new = Some(entry.born) != job.seen && standing != Standing::Unverified;
            let will_do = now < entry.hit_until && now < job.want.met_until(&entry.deadlines);
            (new && will_do)
                .then(|| Record { content: entry.content.clone(), deadlines: entry.deadlines })
        });
        let Some(record) = filled else { return Some((job, ticket)) };
        let want = job.want;
        self.land(
            job,
            Ok(Filled { record, source: Source::L1, want, began: ticket.issued(), valid: true }),
        );
        None
    }

    /// Stores the result in L1 if the ticket still holds, and gives it to the waiters.
    pub(super) fn succeed(
        &self,
        job: Job<K, V>,
        ticket: &Ticket,
        admission: Admission<V>,
        source: Source,
    ) {
        let valid = self.l1.store(&job.key, ticket, &admission);
        self.hand_over(job, ticket, admission.record, source, valid);
    }

    pub(super) fn hand_over(
        &self,
        job: Job<K, V>,
        ticket: &Ticket,
        record: Record<V>,
        source: Source,
        valid: bool,
    ) {
        if !valid && source == Source::Origin {
            self.observer.count(Counter::RefusedCommits);
        }
        let want = job.want;
        self.land(job, Ok(Filled { record, source, want, began: ticket.issued(), valid }));
    }

    fn land(&self, job: Job<K, V>, outcome: Outcome<V>) {
        let callers = job.callers();
        #[cfg(feature = "redis")]
        drop(job.lease);
        job.pilot.land(outcome);
        if callers >= STAMPEDE {
            self.observer.emit(Event::StampedeAbsorbed { key: K::clone(&job.key.value), callers });
        }
    }

    /// The error is not cached, but refreshes of the entry that covers for it back off.
    pub(super) fn fail(&self, job: Job<K, V>, error: Error) {
        let (key, now) = (&job.key, self.clock.now());
        self.l1.inspect(key.borrowed(), now, |entry, _| {
            entry.note_failed_fill(now);
            Some(())
        });
        self.observer.heat.name(key);
        if matches!(job.want, Want::Young(_) | Want::Revalidation) {
            self.observer
                .emit(Event::RefreshFailed { key: K::clone(&key.value), error: error.clone() });
        }
        self.land(job, Err(error));
    }
}
