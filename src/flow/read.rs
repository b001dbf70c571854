//! A read: what L1 can answer at once. What it cannot goes on to [`miss`](super::miss).

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::job::Purpose;
use super::plan::{Plan, Refresh, Staleness, Tolerance, plan};
use super::{AnyKey, AnyValue, Core, Means};
use crate::entry::{Cached, Content, Freshness, KeyRef, Source, Want};
use crate::error::Error;
use crate::local::Seq;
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
    Answer(Option<Cached<V>>, Option<Due>),
    Miss(Option<Seen>),
}

/// An entry that this caller is the one to refresh.
pub(super) struct Due {
    pub(super) born: Seq,
    pub(super) want: Want,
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
    pub(crate) fn hit<Q>(&self, key: KeyRef<'_, Q>) -> Option<Option<Cached<V>>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let content = self.l1.hit(key, self.clock.now());
        self.observer.read(key.hash, content.as_ref().map(hit_counter));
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
        let key = self.l1.key_ref(key);
        if mode != Mode::Reload
            && let Some(hit) = self.hit(key)
        {
            return Ok(hit);
        }
        self.start()?;
        let seen = match self.look(key, mode, Refresh::IfDue) {
            Look::Answer(answer, due) => {
                if let Some(job) = due.and_then(|due| self.refresh_job(key.owned(), due)) {
                    self.launch([job], means(), Purpose::Background);
                }
                return Ok(answer);
            }
            Look::Miss(seen) => seen,
        };
        // Boxed, so that the future of a hit stays small.
        Box::pin(self.miss(key.owned(), mode, seen, means)).await
    }

    /// A read that never loads, and never waits for a load.
    pub(crate) async fn read_cached<Q>(self: &Arc<Self>, key: &Q) -> Answer<V>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let key = self.l1.key_ref(key);
        if let Some(hit) = self.hit(key) {
            return Ok(hit);
        }
        self.start()?;
        if let Some(answer) = self.serve_now(key, Mode::Normal) {
            return Ok(answer);
        }
        let key = key.owned();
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

    /// With [`Refresh::IfDue`], the caller undertakes to start any refresh that it is given.
    pub(super) fn look<Q>(&self, key: KeyRef<'_, Q>, mode: Mode, refresh: Refresh) -> Look<V>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let now = self.clock.now();
        let look = self.l1.inspect(key, now, |entry, standing| {
            let plan = match mode {
                Mode::Reload => Plan::Fill,
                _ => plan(entry, standing, self.tolerance(mode), &self.policy, now),
            };
            let claim = || refresh == Refresh::IfDue && entry.claim_refresh(now);
            let answer = |answer, refresh| {
                let expired = now >= entry.deadlines.fresh_until;
                let want = if expired { Want::Revalidation } else { Want::Young(Duration::MAX) };
                let due = Due { born: entry.born, want };
                Look::Answer(answer, (refresh == Refresh::IfDue && claim()).then_some(due))
            };
            let stale = |why| self.count_stale(entry.content.clone(), why);
            Some(match plan {
                Plan::Serve(refresh) => answer(self.count_hit(entry.content.clone()), refresh),
                Plan::ServeStale(why, refresh) => answer(stale(why), refresh),
                Plan::Retry if !claim() => answer(stale(Staleness::OriginFailed), Refresh::No),
                Plan::Retry | Plan::Fill => {
                    Look::Miss(Some(Seen { born: entry.born, has_value: entry.content.is_some() }))
                }
            })
        });
        look.unwrap_or(Look::Miss(None))
    }

    /// [`Self::look`] for a caller who will start no refresh.
    pub(super) fn serve_now<Q>(&self, key: KeyRef<'_, Q>, mode: Mode) -> Option<Option<Cached<V>>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        match self.look(key, mode, Refresh::No) {
            Look::Answer(answer, _) => Some(answer),
            Look::Miss(_) => None,
        }
    }

    pub(super) fn count_stale(&self, content: Content<V>, why: Staleness) -> Option<Cached<V>> {
        self.observer.count(why.counter());
        answer(content, Source::L1, Freshness::Stale)
    }
}
