//! A read: what L1 can answer at once. What it cannot goes on to [`miss`](super::miss).

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::job::Purpose;
use super::plan::{Plan, Reload, Staleness, Tolerance, plan};
use super::{AnyKey, AnyValue, Core, Means};
use crate::clock::Time;
use crate::entry::{Cached, Content, Freshness, Key, KeyHash, Source, Want};
use crate::error::Error;
use crate::l1::{Entry, Seq, Standing};
use crate::observe::Counter;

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
    pub(super) born: Seq,
    pub(super) has_value: bool,
}

fn hit_counter<V>(content: &Content<V>) -> Counter {
    if content.is_some() { Counter::L1Hits } else { Counter::NegativeHits }
}

pub(super) fn answer<V>(
    content: Content<V>,
    source: Source,
    freshness: Freshness,
) -> Option<Cached<V>> {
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

    pub(super) fn tolerance(&self, mode: Mode) -> Tolerance {
        if mode == Mode::Normal && !self.policy.is_strict() {
            Tolerance::Stale
        } else {
            Tolerance::FreshOnly
        }
    }

    fn plan_for(&self, entry: &Entry<V>, standing: Standing, mode: Mode, now: Time) -> Plan {
        match mode {
            Mode::Reload => Plan::Fill,
            _ => plan(entry, standing, self.tolerance(mode), &self.policy, now),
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
            Some(match self.plan_for(entry, standing, mode, now) {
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
            match self.plan_for(entry, standing, mode, now) {
                Plan::Serve(_) => Some(self.count_hit(entry.content.clone())),
                Plan::ServeStale(why, _) => Some(self.count_stale(entry.content.clone(), why)),
                Plan::Retry => {
                    Some(self.count_stale(entry.content.clone(), Staleness::OriginFailed))
                }
                Plan::Fill => None,
            }
        })
    }

    pub(super) fn count_stale(&self, content: Content<V>, why: Staleness) -> Option<Cached<V>> {
        self.observer.count(why.counter());
        answer(content, Source::L1, Freshness::Stale)
    }
}
