//! A read of many keys: the steps of a single read, with the misses sharing one fill.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Poll;

use futures_util::StreamExt;
use futures_util::stream::{self, FuturesUnordered};
use parking_lot::Mutex;

use crate::entry::{AnyKey, AnyValue, Cached, Key};
use crate::error::Error;
use crate::fill::Purpose;
use crate::origin::{self, SharedLoader};
use crate::read::{Answer, Look, Mode, Reader, give_runtime_a_turn};

/// Enough to overlap Redis with the origin, and few enough to leave room in the origin's queue.
const CHUNKS_AT_ONCE: usize = 4;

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

pub(crate) async fn read_many<K: AnyKey, V: AnyValue, G: Gather<K, V>>(
    reader: &Reader<K, V>,
    keys: Vec<K>,
    loader: &SharedLoader<K, V>,
    max_batch_size: usize,
) -> Result<G, Error> {
    let (mut answers, mut rest) = (G::with_capacity(keys.len()), Vec::new());
    // A loader must know more of its inputs than a hit tells.
    let takes_hits = origin::recording_load().is_none();
    for key in keys {
        let lent = reader.key_ref(&key);
        match takes_hits.then(|| reader.hit(lent)).flatten() {
            Some(hit) => answers.add(key, Ok(hit))?,
            None => rest.push(Key { hash: lent.hash, value: Arc::new(key) }),
        }
    }
    if rest.is_empty() {
        return Ok(answers);
    }
    reader.lifecycle.ensure_running()?;
    let mut distinct = foldhash::HashSet::default();
    rest.retain(|key| distinct.insert(key.clone()));
    drop(distinct);
    let chunks = rest.chunks(max_batch_size).map(|chunk| read_chunk(reader, chunk, loader));
    let mut chunks = stream::iter(chunks.collect::<Vec<_>>()).buffer_unordered(CHUNKS_AT_ONCE);
    while let Some(chunk) = chunks.next().await {
        for (key, answer) in chunk {
            answers.add(K::clone(&key.value), answer)?;
        }
    }
    Ok(answers)
}

/// Each chunk has a load timeout of its own.
async fn read_chunk<'a, K: AnyKey, V: AnyValue>(
    reader: &Reader<K, V>,
    keys: &'a [Key<K>],
    loader: &SharedLoader<K, V>,
) -> Vec<(&'a Key<K>, Answer<V>)> {
    let outer_load = origin::recording_load();
    let mode = outer_load.as_ref().map_or(Mode::Normal, |load| Mode::Normal.within(load));
    let (call, jobs) = (&reader.call(mode), &Mutex::new(Vec::new()));
    let (mut answers, mut refreshes) = (Vec::with_capacity(keys.len()), Vec::new());
    let (mut misses, mut any_stale) = (FuturesUnordered::new(), false);
    for key in keys {
        let (mode, input) = reader.begin_input(outer_load.clone(), key, mode);
        match reader.look(key, mode) {
            Look::Answer(served, due) => {
                any_stale |= served.is_stale();
                refreshes.extend(due.and_then(|due| reader.refresh_job(key.clone(), due)));
                answers.push((key, reader.finish_input(input, key, Ok(served))));
            }
            Look::Miss(unusable) => misses.push(async move {
                let served = reader.miss(key, unusable, call, |job| jobs.lock().push(job)).await;
                (key, reader.finish_input(input, key, served))
            }),
        }
    }
    reader.filler.start(refreshes, Ok(loader.share()), Purpose::Background);
    // The flights that the misses come to lead within one poll are started as one fill. So tokio's
    // budget must not cut a poll short.
    tokio::task::unconstrained(std::future::poll_fn(|context| {
        let mut next = misses.poll_next_unpin(context);
        while let Poll::Ready(Some(answer)) = next {
            answers.push(answer);
            next = misses.poll_next_unpin(context);
        }
        let jobs = std::mem::take(&mut *jobs.lock());
        reader.filler.start(jobs, Ok(loader.share()), Purpose::Caller(call.deadline));
        next.map(drop)
    }))
    .await;
    if any_stale {
        give_runtime_a_turn().await;
    }
    answers
}
