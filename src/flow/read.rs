//! A read: answer from L1, or start or join the key's flight and wait for it.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::job::{Job, Outcome, Purpose};
use super::plan::{Plan, Reload, Staleness, Tolerance, may_stand_in, plan};
use super::{AnyKey, AnyValue, Core, Means};
use crate::clock::deadline_after;
use crate::entry::{Cached, Content, Freshness, Item, Key, KeyHash, Source, Want};
use crate::error::{Error, ErrorKind, shielded};
use crate::flight::{Arrival, Delay, News};
use crate::l1::{Seq, Standing, Validity};
use crate::observe::Counter;
use crate::origin::{Demand, NestedWait};

/// A fill ends itself at the load timeout. Its callers give up this much later, in case its
/// loader blocks the thread or its runtime is not being driven.
const GRACE: Duration = Duration::from_millis(50);

pub(crate) type Answer<V> = Result<Option<Cached<V>>, Error>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Normal,
    Strict,
    Reload,
}

/// What L1 makes of a read.
pub(super) enum Look<V> {
    /// With the entry's number, if this caller is the one to reload it in the background.
    Answer(Option<Cached<V>>, Option<Seq>),
    Miss(Option<Seen>),
}

/// The entry that a read could not use.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    born: Seq,
    has_value: bool,
}

/// The terms of one call that missed.
pub(super) struct Call {
    mode: Mode,
    /// Any load with a later ticket began after this call did, so its result will do.
    arrived: Seq,
    soft_deadline: Instant,
    pub(super) deadline: Instant,
}

/// A caller's place on a flight.
pub(super) struct Seat<V> {
    arrival: Arrival<Outcome<V>>,
    demand: Arc<Demand>,
    _nested: Option<NestedWait>,
}

pub(super) enum Boarding<K: AnyKey, V> {
    Answered(Answer<V>),
    /// With the job, for the caller who is to start the flight.
    Seated(Seat<V>, Option<Job<K, V>>),
}

fn hit_counter<V>(content: &Content<V>) -> Counter {
    if content.is_some() { Counter::L1Hits } else { Counter::NegativeHits }
}

fn answer<V>(content: Content<V>, source: Source, freshness: Freshness) -> Option<Cached<V>> {
    content.map(|item| Cached::new(item, source, freshness))
}

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    /// The path that nearly every read takes. It allocates nothing and takes no lock.
    #[inline]
    pub(crate) fn hit<Q>(&self, hash: KeyHash, key: &Q) -> Option<Option<Cached<V>>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let content = self.l1.hit(hash, key, self.clock.now());
        self.observer.read(hash, content.as_ref().map(hit_counter));
        Some(answer(content?, Source::L1, Freshness::Fresh))
    }

    fn count_hit(&self, content: Content<V>) -> Option<Cached<V>> {
        self.observer.count(hit_counter(&content));
        answer(content, Source::L1, Freshness::Fresh)
    }

    /// `means` is called at most once, and only if this call starts a fill.
    #[inline]
    pub(crate) async fn read<Q>(
        self: &Arc<Self>,
        key: &Q,
        mode: Mode,
        means: impl FnOnce() -> Result<Means<K, V>, Error>,
    ) -> Answer<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let hash = self.l1.hash(key);
        if mode != Mode::Reload
            && let Some(hit) = self.hit(hash, key)
        {
            return Ok(hit);
        }
        let owned = || Key { hash, value: Arc::new(key.to_owned().into()) };
        let seen = match self.start().map(|()| self.look(hash, key, mode))? {
            Look::Answer(answer, reload) => {
                if let Some(job) = reload.and_then(|born| {
                    self.background_job(owned(), Want::Young(Duration::MAX), Some(born)).1
                }) {
                    self.launch(vec![job], means(), Purpose::Background);
                }
                return Ok(answer);
            }
            Look::Miss(seen) => seen,
        };
        // Boxed, so that the future of a hit stays small.
        Box::pin(self.miss(owned(), mode, seen, means)).await
    }

    async fn miss(
        self: &Arc<Self>,
        key: Key<K>,
        mode: Mode,
        seen: Option<Seen>,
        means: impl FnOnce() -> Result<Means<K, V>, Error>,
    ) -> Answer<V> {
        if self.turns_away(&key, seen)? {
            return Ok(None);
        }
        let call = self.call(mode);
        loop {
            match self.board(&key, &call, seen) {
                Boarding::Answered(answer) => return answer,
                Boarding::Seated(seat, Some(job)) => {
                    self.launch(vec![job], means(), Purpose::Caller(call.deadline));
                    return self
                        .follow(&key, seat, &call)
                        .await
                        .unwrap_or_else(|| Err(Error::interrupted()));
                }
                Boarding::Seated(seat, None) => {
                    if let Some(answer) = self.follow(&key, seat, &call).await {
                        return answer;
                    }
                }
            }
        }
    }

    /// A read that never loads, and never waits for a load.
    pub(crate) async fn read_cached<Q>(self: &Arc<Self>, key: &Q) -> Answer<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let hash = self.l1.hash(key);
        if let Some(hit) = self.hit(hash, key) {
            return Ok(hit);
        }
        self.start()?;
        if let Some(answer) = self.serve_now(hash, key, Mode::Normal) {
            return Ok(answer);
        }
        let key = Key { hash, value: Arc::new(key.to_owned().into()) };
        if self.turns_away(&key, None)? {
            return Ok(None);
        }
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            return Box::pin(self.read_shared(l2, &key)).await;
        }
        Ok(None)
    }

    fn tolerance(&self, mode: Mode) -> Tolerance {
        if mode == Mode::Normal && !self.policy.is_strict() {
            Tolerance::Stale
        } else {
            Tolerance::FreshOnly
        }
    }

    pub(super) fn look<Q>(&self, hash: KeyHash, key: &Q, mode: Mode) -> Look<V>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let now = self.clock.now();
        let look = self.l1.inspect(hash, key, now, |entry, standing| {
            let claim =
                |reload| (reload == Reload::IfDue && entry.claim_reload(now)).then_some(entry.born);
            let plan = if mode == Mode::Reload {
                Plan::Fill
            } else {
                plan(entry, standing, self.tolerance(mode), &self.policy, now)
            };
            Some(match plan {
                Plan::Serve(reload) => {
                    Look::Answer(self.count_hit(entry.content.clone()), claim(reload))
                }
                Plan::ServeStale(why, reload) => {
                    Look::Answer(self.count_stale(entry.content.clone(), why), claim(reload))
                }
                Plan::Retry if !entry.claim_reload(now) => Look::Answer(
                    self.count_stale(entry.content.clone(), Staleness::OriginFailed),
                    None,
                ),
                Plan::Retry | Plan::Fill => {
                    Look::Miss(Some(Seen { born: entry.born, has_value: entry.content.is_some() }))
                }
            })
        });
        look.unwrap_or(Look::Miss(None))
    }

    /// [`Self::look`] for a caller who will start no reload, and so must claim none.
    pub(super) fn serve_now<Q>(
        &self,
        hash: KeyHash,
        key: &Q,
        mode: Mode,
    ) -> Option<Option<Cached<V>>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let now = self.clock.now();
        self.l1.inspect(hash, key, now, |entry, standing| {
            match plan(entry, standing, self.tolerance(mode), &self.policy, now) {
                _ if mode == Mode::Reload => None,
                Plan::Serve(_) => Some(self.count_hit(entry.content.clone())),
                Plan::ServeStale(why, _) => Some(self.count_stale(entry.content.clone(), why)),
                Plan::Retry => {
                    Some(self.count_stale(entry.content.clone(), Staleness::OriginFailed))
                }
                Plan::Fill => None,
            }
        })
    }

    fn count_stale(&self, content: Content<V>, why: Staleness) -> Option<Cached<V>> {
        self.observer.count(why.counter());
        answer(content, Source::L1, Freshness::Stale)
    }

    /// The value that stands in for a failed or slow fill. It is looked up anew, and not kept from
    /// the start of the call, so that an invalidated value never does.
    pub(super) fn stand_in(&self, key: &Key<K>, mode: Mode, why: Staleness) -> Option<Cached<V>> {
        let now = self.clock.now();
        self.l1.inspect(key.hash, &*key.value, now, |entry, standing| {
            if self.tolerance(mode) == Tolerance::FreshOnly
                || !may_stand_in(entry, &self.policy, now)
            {
                None
            } else if standing == Standing::Current && now < entry.hit_until {
                answer(entry.content.clone(), Source::L1, Freshness::Fresh)
            } else {
                self.count_stale(entry.content.clone(), why)
            }
        })
    }

    /// Asks the guards. If they let the key through, the read counts as a miss.
    pub(super) fn turns_away(&self, key: &Key<K>, seen: Option<Seen>) -> Result<bool, Error> {
        if !self.accepts(&key.value)? {
            self.observer.count(Counter::ValidatorRejections);
            return Ok(true);
        }
        if let Some(bloom) = &self.bloom
            && !seen.is_some_and(|seen| seen.has_value)
            && let now = self.clock.now()
            && self.l1.is_live(now)
            && bloom.denies(key.hash, now)
        {
            self.observer.count(Counter::FilterRejections);
            return Ok(true);
        }
        self.observer.count(Counter::L1Misses);
        Ok(false)
    }

    pub(super) fn call(&self, mode: Mode) -> Call {
        let deadline = deadline_after(self.policy.load_timeout);
        let soft_deadline = deadline_after(self.policy.soft_timeout).min(deadline);
        Call { mode, arrived: self.l1.now(), soft_deadline, deadline }
    }

    pub(super) fn board(&self, key: &Key<K>, call: &Call, seen: Option<Seen>) -> Boarding<K, V> {
        let joined = self.work.flights.join(key.clone());
        let nested = match joined.shared.add_caller() {
            Ok(nested) => nested,
            Err(cycle) => return Boarding::Answered(Err(cycle)),
        };
        let want = if call.mode == Mode::Reload { Want::Reload } else { Want::Fresh };
        let job = joined.pilot.map(|pilot| Job::new(pilot, want, seen.map(|seen| seen.born)));
        if job.is_none() {
            self.observer.count(Counter::MergedCallers);
        }
        Boarding::Seated(
            Seat { arrival: joined.arrival, demand: joined.shared, _nested: nested },
            job,
        )
    }

    /// Waits for the flight. `None` means that its result will not do, and the caller goes round.
    pub(super) async fn follow(
        self: &Arc<Self>,
        key: &Key<K>,
        mut seat: Seat<V>,
        call: &Call,
    ) -> Option<Answer<V>> {
        let (mut until, last) = (call.soft_deadline, call.deadline + GRACE);
        loop {
            let stand_in = match timeout_at(until, seat.arrival.news()).await {
                Ok(News::Landed(Ok(filled))) => {
                    let content = filled.record.content;
                    let began_later = filled.began > call.arrived;
                    let will_do = match call.mode {
                        Mode::Reload => began_later && filled.want == Want::Reload,
                        // Invalidating a tag or a gap in the link detaches no flight.
                        _ => {
                            began_later
                                || (filled.kept
                                    && self.l1.judge(filled.began, &content) == Validity::Valid)
                        }
                    };
                    return match will_do {
                        true => Some(Ok(answer(content, filled.source, Freshness::Fresh))),
                        false => self.go_round(key, call),
                    };
                }
                Ok(News::Landed(Err(error))) => return Some(self.recover(key, call.mode, error)),
                Ok(News::Abandoned) => return self.go_round(key, call),
                Ok(News::Delayed(Delay::Setback)) => {
                    self.stand_in(key, call.mode, Staleness::RedisDown)
                }
                Ok(News::Delayed(Delay::Progress)) => {
                    until = call.soft_deadline;
                    self.serve_now(key.hash, &*key.value, call.mode).flatten()
                }
                Err(_) if until == last => {
                    self.work.flights.detach_this(key, &seat.demand);
                    return Some(self.recover(key, call.mode, Error::timeout()));
                }
                Err(_) => {
                    until = last;
                    self.stand_in(key, call.mode, Staleness::SoftTimeout)
                }
            };
            if stand_in.is_some() {
                return Some(Ok(stand_in));
            }
        }
    }

    fn go_round(self: &Arc<Self>, key: &Key<K>, call: &Call) -> Option<Answer<V>> {
        match self.start() {
            Err(error) => Some(Err(error)),
            Ok(()) => (Instant::now() >= call.deadline)
                .then(|| self.recover(key, call.mode, Error::timeout())),
        }
    }

    /// The stale value, else the fallback, else the error.
    fn recover(&self, key: &Key<K>, mode: Mode, error: Error) -> Answer<V> {
        if matches!(error.kind(), ErrorKind::InvalidKey | ErrorKind::ShutDown) {
            return Err(error);
        }
        if let Some(stale) = self.stand_in(key, mode, Staleness::OriginFailed) {
            return Ok(Some(stale));
        }
        let fallback =
            self.hooks.fallback.as_ref().filter(|_| self.tolerance(mode) == Tolerance::Stale);
        let Some(value) = fallback.map_or(Ok(None), |fallback| {
            shielded("the fallback", || fallback(&key.value, &error))
        })?
        else {
            return Err(error);
        };
        self.observer.count(Counter::Fallbacks);
        let item = Item {
            value,
            tags: Box::default(),
            loaded_at: self.clock.now(),
            clock: self.clock.clone(),
        };
        Ok(answer(Some(Arc::new(item)), Source::Fallback, Freshness::Stale))
    }
}
