//! A read: a hit, else what L1 can serve while it refreshes, else the result of the key's flight.

mod answers;
mod call;

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;

use scopeguard::ScopeGuard;
use tokio::time::Instant;

pub(crate) use self::answers::{Answer, Answers, Fallback, Look, Mode};
use self::answers::{DueRefresh, Unusable, answer};
use self::call::Call;
use crate::entry::{AnyKey, AnyValue, Cached, Key, KeyRef, Label, Want};
use crate::error::{Error, ErrorKind};
use crate::fetch::Fetcher;
use crate::fill::{Filler, Purpose};
use crate::freshness::{Refresh, Staleness};
use crate::guard::Guards;
use crate::job::{Job, KeyFlights, Request};
use crate::lifecycle::Lifecycle;
use crate::observe::Counter;
use crate::origin::Loader;
use crate::protocol::{Claim, Intent};

pub(crate) struct Reader<K, V> {
    pub(crate) answers: Answers<K, V>,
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
        // 1. A fresh hit.
        let key = self.key_ref(key);
        if mode != Mode::Reload
            && let Some(hit) = self.hit(key)
        {
            return Ok(hit);
        }
        self.lifecycle.ensure_running()?;

        // 2. An entry that may be served at once, perhaps as stale, and perhaps with a refresh.
        let unusable = match self.look(key, mode) {
            Look::Answer(answer, due) => {
                if let Some(job) = due.and_then(|due| self.refresh_job(key.owned(), due)) {
                    self.filler.start(vec![job], loader(), Purpose::Background);
                }
                return Ok(answer);
            }
            Look::Miss(unusable) => unusable,
        };

        // 3. A miss. It is boxed, so that the future of a hit stays small.
        let key = key.owned();
        Box::pin(async move {
            let call = self.call(mode);
            let purpose = Purpose::Caller(call.deadline);
            self.miss(&key, unusable, &call, |job| self.filler.start(vec![job], loader(), purpose))
                .await
        })
        .await
    }

    /// Asks the guards, and then waits for the key's flight. `start` is given the job if this call
    /// is to lead that flight.
    pub(crate) async fn miss(
        &self,
        key: &Key<K>,
        unusable: Option<Unusable>,
        call: &Call<'_, K, V>,
        start: impl FnOnce(Job<K, V>),
    ) -> Answer<V> {
        if call.mode == Mode::Reload {
            self.guards.bloom().inspect(|bloom| bloom.announce(key.hash));
        }
        if self.is_ruled_out(key, unusable)? {
            return Ok(None);
        }
        loop {
            let (waiter, job) = call.join(key, unusable.map(|entry| entry.born))?;
            if let Some(job) = job {
                start(job);
                // If a flight of its own dies, starting another would fare no better.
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
                // A call that began before the shutdown is seen through.
                Err(error) if error.kind() != ErrorKind::ShutDown => return Err(error),
                _ if Instant::now() >= call.deadline => return call.recover(key, Error::timeout()),
                _ => {}
            }
        }
    }

    /// A read that never loads, and never waits for a load.
    pub(crate) async fn read_cached<Q>(&self, key: &Q) -> Answer<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let key = self.key_ref(key);
        if let Some(hit) = self.hit(key) {
            return Ok(hit);
        }
        self.lifecycle.ensure_running()?;
        if let Some(answer) = self.answers.serve_now(key, Mode::Normal) {
            return Ok(answer);
        }
        let key = key.owned();
        match (self.is_ruled_out(&key, None)?, &self.fetcher) {
            (false, Some(fetcher)) => Box::pin(self.read_redis(fetcher, &key)).await,
            _ => Ok(None),
        }
    }

    async fn read_redis(&self, fetcher: &Fetcher<K, V>, key: &Key<K>) -> Answer<V> {
        let (mut entry, call) = (fetcher.remote.entry(&key.value)?, self.call(Mode::Normal));
        loop {
            let request = Request { key, entry: &mut entry, want: Want::Fresh, waiters: None };
            return match fetcher.fetch(vec![request], Intent::Read).await.pop().map(|it| it.claim) {
                Some(Claim::Changed) => continue,
                Some(Claim::Found(filled)) => {
                    filled.map(|it| answer(it.record.content, it.source, Label::Fresh))
                }
                Some(Claim::Failed) => Ok(call.stand_in(key, Staleness::RedisDown)),
                // Redis may have had a stale value, which L1 now has.
                _ => Ok(self.answers.serve_now(key.borrowed(), Mode::Normal).flatten()),
            };
        }
    }

    /// Asks the guards. If they let the key through, the read counts as a miss.
    fn is_ruled_out(&self, key: &Key<K>, unusable: Option<Unusable>) -> Result<bool, Error> {
        let Answers { l1, clock, observer, .. } = &self.answers;
        let filter_denies = || {
            let bloom = self.guards.bloom().filter(|_| !unusable.is_some_and(|it| it.has_value));
            bloom
                .is_some_and(|bloom| l1.is_live(clock.now()) && bloom.denies(key.hash, clock.now()))
        };
        let counter = if !self.guards.accepts(&key.value)? {
            Counter::ValidatorRejections
        } else if filter_denies() {
            Counter::FilterRejections
        } else {
            Counter::L1Misses
        };
        observer.count(counter);
        Ok(counter != Counter::L1Misses)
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

    /// The caller undertakes to start any refresh that it is given.
    pub(crate) fn look<Q>(&self, key: KeyRef<'_, Q>, mode: Mode) -> Look<V>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.answers.look(key, mode, Refresh::IfDue)
    }

    /// The job of a refresh that has fallen due, unless its key has a flight already.
    pub(crate) fn refresh_job(&self, key: Key<K>, due: DueRefresh) -> Option<Job<K, V>> {
        self.filler.refresh(key, due.want, Some(due.born)).1
    }

    pub(crate) fn call(&self, mode: Mode) -> Call<'_, K, V> {
        Call::new(&self.answers, &self.flights, mode)
    }
}
