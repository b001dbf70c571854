//! A read of many keys: the steps of a single read, with the misses sharing one fill.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, FuturesUnordered};

use super::job::Purpose;
use super::plan::Refresh;
use super::read::{Look, Seen};
use super::{Answer, AnyKey, AnyValue, Core, Means, Mode};
use crate::entry::{Cached, Key};
use crate::error::Error;
use crate::origin::Loader;

/// Enough to overlap Redis with the origin, and few enough to leave room in the origin's queue.
const CHUNKS_AT_ONCE: usize = 4;

type Miss<K> = (Key<K>, Option<Seen>);

/// How a batch's answers are kept.
pub(crate) trait Gather<K, V>: Sized {
    fn with_capacity(keys: usize) -> Self;
    /// An error ends the call. Fills that have begun go on.
    fn add(&mut self, key: K, answer: Answer<V>) -> Result<(), Error>;
}

/// Stops at the first error.
impl<K: AnyKey, V> Gather<K, V> for HashMap<K, Cached<V>> {
    fn with_capacity(keys: usize) -> Self {
        Self::with_capacity(keys)
    }

    #[inline]
    fn add(&mut self, key: K, answer: Answer<V>) -> Result<(), Error> {
        if let Some(value) = answer? {
            self.insert(key, value);
        }
        Ok(())
    }
}

/// Keeps each key's own result.
impl<K: AnyKey, V> Gather<K, V> for HashMap<K, Answer<V>> {
    fn with_capacity(keys: usize) -> Self {
        Self::with_capacity(keys)
    }

    #[inline]
    fn add(&mut self, key: K, answer: Answer<V>) -> Result<(), Error> {
        self.insert(key, answer);
        Ok(())
    }
}

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(crate) async fn read_many<G: Gather<K, V>>(
        self: &Arc<Self>,
        keys: Vec<K>,
        loader: &Loader<K, V>,
    ) -> Result<G, Error> {
        let mut answers = G::with_capacity(keys.len());
        let mut rest = Vec::new();
        for key in keys {
            let lent = self.l1.key_ref(&key);
            match self.hit(lent) {
                Some(hit) => answers.add(key, Ok(hit))?,
                None => rest.push(Key { hash: lent.hash, value: Arc::new(key) }),
            }
        }
        if rest.is_empty() {
            return Ok(answers);
        }
        self.start()?;
        let mut distinct = foldhash::HashSet::default();
        rest.retain(|key| distinct.insert(key.clone()));
        drop(distinct);
        let chunks = rest.chunks(self.origin.max_batch_size).map(<[_]>::to_vec).collect::<Vec<_>>();
        let mut chunks = stream::iter(chunks)
            .map(|chunk| self.read_chunk(chunk, loader))
            .buffer_unordered(CHUNKS_AT_ONCE);
        while let Some(chunk) = chunks.next().await {
            for (key, answer) in chunk {
                answers.add(K::clone(&key.value), answer)?;
            }
        }
        Ok(answers)
    }

    /// Each chunk has a load timeout of its own.
    async fn read_chunk(
        self: &Arc<Self>,
        keys: Vec<Key<K>>,
        loader: &Loader<K, V>,
    ) -> Vec<(Key<K>, Answer<V>)> {
        let mut answers = Vec::with_capacity(keys.len());
        let (mut misses, mut refreshes) = (Vec::<Miss<K>>::new(), Vec::new());
        for key in keys {
            match self.look(key.borrowed(), Mode::Normal, Refresh::IfDue) {
                Look::Answer(answer, due) => {
                    refreshes.extend(due.and_then(|due| self.refresh_job(key.clone(), due)));
                    answers.push((key, Ok(answer)));
                }
                Look::Miss(seen) => match self.turns_away(&key, seen) {
                    Ok(false) => misses.push((key, seen)),
                    verdict => answers.push((key, verdict.map(|_| None))),
                },
            }
        }
        self.launch(refreshes, Ok(Means::Loader(loader.clone())), Purpose::Background);
        self.fill_misses(misses, loader, &mut answers).await;
        answers
    }

    async fn fill_misses(
        self: &Arc<Self>,
        mut misses: Vec<Miss<K>>,
        loader: &Loader<K, V>,
        answers: &mut Vec<(Key<K>, Answer<V>)>,
    ) {
        let call = &self.call(Mode::Normal);
        let mut started = Vec::with_capacity(misses.len());
        // Another caller's flight may not do, and then no slow key must delay the second try.
        let mut joined = FuturesUnordered::new();
        loop {
            let mut jobs = Vec::with_capacity(misses.len());
            for (key, seen) in misses.drain(..) {
                match self.join_flight(&key, call, seen) {
                    Err(cycle) => answers.push((key, Err(cycle))),
                    Ok((passenger, Some(job))) => {
                        started.push((key, passenger));
                        jobs.push(job);
                    }
                    Ok((passenger, None)) => joined
                        .push(async move { (self.follow(&key, passenger, call).await, key, seen) }),
                }
            }
            self.launch(jobs, Ok(Means::Loader(loader.clone())), Purpose::Caller(call.deadline));
            let most = joined.len().max(1);
            let Some(ended) = joined.by_ref().ready_chunks(most).next().await else { break };
            for (answer, key, seen) in ended {
                match answer {
                    Some(answer) => answers.push((key, answer)),
                    None => misses.push((key, seen)),
                }
            }
        }
        // These flights run by themselves and the deadlines are fixed, so waiting in turn is no slower.
        for (key, passenger) in started {
            let answer = self.follow_own(&key, passenger, call).await;
            answers.push((key, answer));
        }
    }
}
