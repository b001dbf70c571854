//! A read that missed: ask the guards, start or join the key's flight, and wait for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::job::{Filled, Job, Outcome, Purpose};
use super::plan::{Staleness, Tolerance, may_stand_in};
use super::read::{Seen, answer};
use super::{Answer, AnyKey, AnyValue, Core, Means, Mode};
use crate::clock::deadline_after;
use crate::entry::{Cached, Freshness, Item, Key, Source, Want};
use crate::error::{Error, ErrorKind, catch_panic};
use crate::flight::{Arrival, Delay, Joined, News};
use crate::local::{Seq, Standing, Validity};
use crate::observe::Counter;
use crate::origin::{Demand, NestedWait};

/// A fill ends itself at the load timeout. Its callers give up this much later, in case its
/// loader blocks the thread or its runtime is not being driven.
const GRACE: Duration = Duration::from_millis(50);

/// The terms of one call that missed.
pub(super) struct Call {
    mode: Mode,
    /// Any load with a later ticket began after this call did, so its result will do.
    arrived: Seq,
    soft_deadline: Instant,
    pub(super) deadline: Instant,
}

/// A caller who waits for a flight.
pub(super) struct Passenger<V> {
    arrival: Arrival<Outcome<V>>,
    demand: Arc<Demand>,
    _nested: Option<NestedWait>,
}

/// With the job, for the caller who is to start the flight.
type Joining<K, V> = (Passenger<V>, Option<Job<K, V>>);

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(super) async fn miss(
        self: &Arc<Self>,
        key: Key<K>,
        mode: Mode,
        seen: Option<Seen>,
        means: impl FnOnce() -> Result<Means<K, V>, Error>,
    ) -> Answer<V> {
        if mode == Mode::Reload {
            self.bloom.iter().for_each(|bloom| bloom.announce(key.hash));
        }
        if self.turns_away(&key, seen)? {
            return Ok(None);
        }
        let call = self.call(mode);
        let first = loop {
            let passenger = match self.join_flight(&key, &call, seen)? {
                (passenger, None) => passenger,
                (passenger, Some(job)) => {
                    self.launch([job], means(), Purpose::Caller(call.deadline));
                    break passenger;
                }
            };
            if let Some(answer) = self.follow(&key, passenger, &call).await {
                return answer;
            }
        };
        self.follow_own(&key, first, &call).await
    }

    /// The value that stands in for a failed or slow fill. It is looked up anew, and not kept from
    /// the start of the call, so that an invalidated value never does.
    pub(super) fn stand_in(&self, key: &Key<K>, call: &Call, why: Staleness) -> Option<Cached<V>> {
        let now = self.clock.now();
        self.l1.inspect(key.borrowed(), now, |entry, standing| {
            // What was loaded during this call is not stale to it, even with the link down.
            let current = standing == Standing::Current
                || (standing == Standing::CutOff && entry.born > call.arrived);
            if self.tolerance(call.mode) == Tolerance::FreshOnly
                || !may_stand_in(entry, &self.policy, now)
            {
                None
            } else if current && now < entry.hit_until {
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

    /// Fails if the caller is a loader that the flight is itself waiting for.
    pub(super) fn join_flight(
        &self,
        key: &Key<K>,
        call: &Call,
        seen: Option<Seen>,
    ) -> Result<Joining<K, V>, Error> {
        let Joined { arrival, shared: demand, pilot } = self.work.flights.join(key.clone());
        let _nested = demand.add_caller()?;
        let want = if call.mode == Mode::Reload { Want::Reload } else { Want::Fresh };
        let job = pilot.map(|pilot| Job::new(pilot, key.clone(), want, seen.map(|seen| seen.born)));
        if job.is_none() {
            self.observer.count(Counter::MergedCallers);
        }
        Ok((Passenger { arrival, demand, _nested }, job))
    }

    /// Waits for a flight that this call started. If that dies, starting another would fare no better.
    pub(super) async fn follow_own(
        self: &Arc<Self>,
        key: &Key<K>,
        passenger: Passenger<V>,
        call: &Call,
    ) -> Answer<V> {
        self.follow(key, passenger, call)
            .await
            .unwrap_or_else(|| self.recover(key, call, Error::interrupted()))
    }

    /// Waits for the flight. `None` means that its result will not do, and the caller goes round.
    pub(super) async fn follow(
        self: &Arc<Self>,
        key: &Key<K>,
        mut passenger: Passenger<V>,
        call: &Call,
    ) -> Option<Answer<V>> {
        let (mut until, last) = (call.soft_deadline, call.deadline + GRACE);
        loop {
            let stand_in = match timeout_at(until, passenger.arrival.news()).await {
                Ok(News::Landed(Ok(filled))) if self.will_do(&filled, call) => {
                    let Filled { record, source, .. } = filled;
                    return Some(Ok(answer(record.content, source, Freshness::Fresh)));
                }
                Ok(News::Landed(Ok(_)) | News::Abandoned) => return self.go_round(key, call),
                Ok(News::Landed(Err(error))) => return Some(self.recover(key, call, error)),
                Ok(News::Delayed(Delay::Setback)) => {
                    // A fresh one is this very flight's, which is about to land.
                    self.stand_in(key, call, Staleness::RedisDown).filter(Cached::is_stale)
                }
                Ok(News::Delayed(Delay::Progress)) => {
                    until = call.soft_deadline;
                    self.serve_now(key.borrowed(), call.mode).flatten()
                }
                Err(_) if until == last => {
                    self.work.flights.detach_this(key, &passenger.demand);
                    return Some(self.recover(key, call, Error::timeout()));
                }
                Err(_) => {
                    until = last;
                    self.stand_in(key, call, Staleness::SoftTimeout)
                }
            };
            if stand_in.is_some() {
                return Some(Ok(stand_in));
            }
        }
    }

    fn will_do(&self, filled: &Filled<V>, call: &Call) -> bool {
        let began_later = filled.began > call.arrived;
        // Invalidating a tag or a gap in the link detaches no flight.
        let still_valid = || self.l1.judge(filled.began, &filled.record.content) == Validity::Valid;
        match call.mode {
            Mode::Reload => began_later && filled.want == Want::Reload,
            Mode::Normal | Mode::Strict => began_later || (filled.valid && still_valid()),
        }
    }

    fn go_round(self: &Arc<Self>, key: &Key<K>, call: &Call) -> Option<Answer<V>> {
        match self.start() {
            // A call that began before the shutdown is seen through.
            Err(error) if error.kind() != ErrorKind::ShutDown => Some(Err(error)),
            _ => {
                (Instant::now() >= call.deadline).then(|| self.recover(key, call, Error::timeout()))
            }
        }
    }

    /// The stale value, else the fallback, else the error.
    fn recover(&self, key: &Key<K>, call: &Call, error: Error) -> Answer<V> {
        if error.kind() == ErrorKind::InvalidKey {
            return Err(error);
        }
        if let Some(stale) = self.stand_in(key, call, Staleness::OriginFailed) {
            return Ok(Some(stale));
        }
        let fallback =
            self.hooks.fallback.as_ref().filter(|_| self.tolerance(call.mode) == Tolerance::Stale);
        let Some(value) = fallback.map_or(Ok(None), |fallback| {
            catch_panic("the fallback", || fallback(&key.value, &error))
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
