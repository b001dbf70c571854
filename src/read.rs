//! A read: a hit, else what L1 can serve while it refreshes, else the result of the key's flight.

mod answers;
mod call;
mod input;

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;

use scopeguard::ScopeGuard;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::Instant;

pub(crate) use self::answers::{Answer, Answers, Fallback, Look, Mode};
use self::answers::{DueRefresh, Served, Unusable};
use self::call::Call;
use self::input::InputRead;
pub(crate) use self::input::InputTracker;
use crate::clock::Time;
use crate::entry::{AnyKey, AnyValue, Cached, Key, KeyRef, Label, Want};
use crate::error::{Error, ErrorKind};
use crate::fetch::Fetcher;
use crate::fill::{Filler, Purpose};
use crate::freshness::MAX_UNHEARD;
use crate::guard::Guards;
use crate::job::{Job, KeyFlights, Request};
use crate::lifecycle::Lifecycle;
use crate::observe::Counter;
use crate::origin::{self, Loader, RunningLoad};
use crate::plan::{Refresh, Staleness};
use crate::protocol::{Claim, Intent};

pub(crate) struct Reader<K, V> {
    pub(crate) answers: Answers<K, V>,
    pub(crate) inputs: InputTracker<K, V>,
    pub(crate) guards: Arc<Guards<K>>,
    pub(crate) flights: Arc<KeyFlights<K, V>>,
    pub(crate) filler: Arc<Filler<K, V>>,
    pub(crate) fetcher: Option<Arc<Fetcher<K, V>>>,
    pub(crate) lifecycle: Arc<Lifecycle<K, V>>,
}

impl<K: AnyKey, V: AnyValue> Reader<K, V> {
    /// `loader` is called at most once, and only if this call starts a fill.
    #[inline]
    pub(crate) async fn read<Q>(
        &self,
        key: &Q,
        mode: Mode,
        loader: impl FnOnce() -> Result<Loader<K, V>, Error>,
    ) -> Answer<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        // 1. A fresh hit. Loaders skip this, because their read must be recorded as an input.
        let (key, outer_load) = (self.key_ref(key), origin::recording_load());
        if outer_load.is_none()
            && mode != Mode::Reload
            && let Some(hit) = self.hit(key)
        {
            return Ok(hit);
        }
        // The rest is boxed, so that the future of a hit stays small.
        let key = key.owned();
        let rest = async move {
            let (mode, input) = self.begin_input(outer_load, &key, mode);
            let mut served = match self.lifecycle.ensure_running().map(|()| self.look(&key, mode)) {
                Err(error) => Err(error),
                // 2. An entry that may be served at once, perhaps as stale, perhaps with a refresh.
                Ok(Look::Answer(served, due)) => {
                    if let Some(job) = due.and_then(|due| self.refresh_job(key.clone(), due)) {
                        self.filler.start(vec![job], loader(), Purpose::Background);
                    }
                    if served.is_stale() {
                        give_runtime_a_turn().await;
                    }
                    Ok(served)
                }
                // 3. The result of the key's flight, which this call starts if there is none.
                Ok(Look::Miss(unusable)) => {
                    let call = self.call(mode);
                    let purpose = Purpose::Caller(call.deadline);
                    let start = |job| self.filler.start(vec![job], loader(), purpose);
                    self.miss(&key, unusable, &call, start).await
                }
            };
            // 4. For a loader, the answer is an input of the value that it is loading.
            let input = match (input, &mut served) {
                (Some(input), Ok(served)) if mode == Mode::Reload => {
                    Some(self.inputs.renew_after_reload(input, &key, served))
                }
                (input, _) => input,
            };
            self.finish_input(input, &key, served)
        };
        Box::pin(rest).await
    }

    /// If `outer_load` is given, the read is one of its inputs, and is as strict as that load is.
    pub(crate) fn begin_input(
        &self,
        outer_load: Option<Arc<RunningLoad>>,
        key: &Key<K>,
        mode: Mode,
    ) -> (Mode, Option<InputRead>) {
        let Some(load) = outer_load else { return (mode, None) };
        if mode != Mode::Reload {
            self.answers.count_read(key.borrowed());
        }
        (mode.within(&load), Some(self.inputs.begin(load, key)))
    }

    pub(crate) fn finish_input(
        &self,
        input: Option<InputRead>,
        key: &Key<K>,
        served: Result<Served<V>, Error>,
    ) -> Answer<V> {
        if let Some(input) = input {
            self.inputs.finish(input, key, &served);
        }
        served.map(Served::into_cached)
    }

    /// Asks the guards, and then waits for the key's flight. `start` is given the job if this call
    /// is to lead that flight.
    pub(crate) async fn miss(
        &self,
        key: &Key<K>,
        unusable: Option<Unusable>,
        call: &Call<'_, K, V>,
        start: impl FnOnce(Job<K, V>),
    ) -> Result<Served<V>, Error> {
        if call.mode == Mode::Reload {
            self.guards.bloom().inspect(|bloom| bloom.announce(key.hash));
        }
        if let Some(absent) = self.ask_guards(key, unusable)? {
            return Ok(absent);
        }
        let mut is_retry = false;
        loop {
            let (waiter, job) = call.join(key, unusable.map(|entry| entry.ticket))?;
            if let Some(mut job) = job {
                job.follows_overtaken |= is_retry;
                start(job);
                // The leader does not retry an abandoned flight: another would end in the same way.
                let answer = call.wait(key, waiter).await;
                return answer.unwrap_or_else(|| call.recover(key, Error::interrupted()));
            }
            // A reload is a write, so it takes effect even if it is cancelled before its turn.
            let cancelled = scopeguard::guard(call.mode, |mode| {
                if mode == Mode::Reload {
                    self.filler.writer.invalidate_without_waiting(key.clone());
                }
            });
            let answer = call.wait(key, waiter).await;
            ScopeGuard::into_inner(cancelled);
            if let Some(answer) = answer {
                return answer;
            }
            match self.lifecycle.ensure_running() {
                // A call that began before the shutdown may finish.
                Err(error) if error.kind() != ErrorKind::ShutDown => return Err(error),
                _ if Instant::now() >= call.deadline => return call.recover(key, Error::timeout()),
                _ => is_retry = true,
            }
        }
    }

    /// A read that never loads, and never waits for a load.
    pub(crate) async fn read_cached<Q>(&self, key: &Q) -> Answer<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let (key, outer_load) = (self.key_ref(key), origin::recording_load());
        if outer_load.is_none()
            && let Some(hit) = self.hit(key)
        {
            return Ok(hit);
        }
        let key = key.owned();
        // A loader may look at the value that it is about to replace, which is no input of its own.
        // In a batch it may be an input of the other keys.
        let is_own = |load: &Arc<RunningLoad>| {
            self.flights.shared(&key).is_some_and(|flight| load.serves_only(&flight))
        };
        let (mode, input) = match outer_load {
            Some(load) if is_own(&load) => {
                self.answers.count_read(key.borrowed());
                (Mode::Normal, None)
            }
            outer_load => self.begin_input(outer_load, &key, Mode::Normal),
        };
        let served = Box::pin(self.read_tiers(&key, mode)).await;
        self.finish_input(input, &key, served)
    }

    async fn read_tiers(&self, key: &Key<K>, mode: Mode) -> Result<Served<V>, Error> {
        self.lifecycle.ensure_running()?;
        if let Some(served) = self.answers.serve_now(key.borrowed(), mode) {
            if served.is_stale() {
                give_runtime_a_turn().await;
            }
            return Ok(served);
        }
        let absent = self.ask_guards(key, None)?;
        let (None, Some(fetcher)) = (&absent, &self.fetcher) else {
            return Ok(absent.unwrap_or_else(Served::nothing));
        };
        let (mut entry, call) = (fetcher.remote.entry(&key.value)?, self.call(mode));
        loop {
            let asked = Time::now();
            let request = Request { key, entry: &mut entry, want: Want::Fresh, waiters: None };
            let served =
                match fetcher.fetch(vec![request], Intent::Read).await.pop().map(|it| it.claim) {
                    Some(Claim::Changed) => continue,
                    // It was obtained during the call, and the claim has checked its deadline.
                    Some(Claim::Found(filled)) => {
                        Some(Served::from_fill(filled?, Label::Fresh, asked + MAX_UNHEARD))
                    }
                    Some(Claim::Failed) => call.stand_in(key, Staleness::RedisDown),
                    // Redis may have had a stale value, which L1 now has.
                    _ => self.answers.serve_now(key.borrowed(), mode),
                };
            return Ok(served.unwrap_or_else(Served::nothing));
        }
    }

    /// The guards' answer, if they rule the key out. Otherwise the read counts as a miss.
    fn ask_guards(
        &self,
        key: &Key<K>,
        unusable: Option<Unusable>,
    ) -> Result<Option<Served<V>>, Error> {
        let Answers { l1, clock, observer, .. } = &self.answers;
        if !self.guards.accepts(&key.value)? {
            observer.count(Counter::ValidatorRejections);
            return Ok(Some(Served::nothing()));
        }
        if let Some(bloom) = self.guards.bloom()
            && !unusable.is_some_and(|entry| entry.has_value)
            && let (heard_until, now) = (l1.heard_until(), clock.now())
            && now < heard_until
            && bloom.denies(key.hash, now)
        {
            observer.count(Counter::FilterRejections);
            return Ok(Some(Served { proven_until: heard_until, ..Served::nothing() }));
        }
        observer.count(Counter::L1Misses);
        Ok(None)
    }

    #[inline]
    pub(crate) fn key_ref<'a, Q: Hash + ?Sized>(&self, key: &'a Q) -> KeyRef<'a, Q> {
        self.answers.l1.key_ref(key)
    }

    #[inline]
    pub(crate) fn hit<Q>(&self, key: KeyRef<'_, Q>) -> Option<Option<Cached<V>>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.answers.hit(key)
    }

    /// The caller must start any refresh that it is given.
    pub(crate) fn look(&self, key: &Key<K>, mode: Mode) -> Look<V> {
        self.answers.look(key.borrowed(), mode, Refresh::IfDue)
    }

    /// The job of a refresh that has fallen due, unless its key has a flight already.
    pub(crate) fn refresh_job(&self, key: Key<K>, due: DueRefresh) -> Option<Job<K, V>> {
        self.filler.refresh(key, due.want, Some(due.ticket)).1
    }

    pub(crate) fn call(&self, mode: Mode) -> Call<'_, K, V> {
        Call::new(&self.answers, &self.flights, mode)
    }
}

/// Comes before a stale answer that waited for nothing. A current-thread runtime runs its tasks only
/// while a caller waits, so under `block_on` the link and the refresh would otherwise never run.
pub(crate) async fn give_runtime_a_turn() {
    if Handle::try_current().is_ok_and(|it| it.runtime_flavor() == RuntimeFlavor::CurrentThread) {
        // The first polls sockets and timers, and the second runs the tasks that those have woken.
        tokio::task::yield_now().await;
        tokio::task::yield_now().await;
    }
}
