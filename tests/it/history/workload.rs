//! The callers: random reads, writes and cancellations on every instance.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use herdless::{Cached, Error, LoadingCache};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep, timeout};

use super::fleet::{Fleet, INSTANCES, KEYS_PER_TAG, STRICT_INSTANCE, tag};
use super::origin::{Origin, Row};
use super::record::{Answer, Read, ReadKind, Recorder, Write, WriteKind};
use crate::support::ms;

/// Enough that those who wait for a dead holder's lease do not bring the rest to a halt.
const CALLERS_PER_INSTANCE: usize = 48;
/// Calls that a caller makes between two looks at its pace.
const BURST: u32 = 4;
/// A cancelled `set` can still be stored until its command deadline, so its row stays locked.
const SET_IN_DOUBT: Duration = ms(400);

#[derive(Default)]
struct Progress {
    operations: AtomicU64,
    stopped: AtomicBool,
}

pub(super) struct Workload {
    progress: Arc<Progress>,
    callers: JoinSet<()>,
}

impl Workload {
    /// `rate` is the most calls a second, by all callers together.
    pub(super) fn start(fleet: &Fleet, rate: Option<u32>, rng: &mut Rng) -> Self {
        let progress = Arc::<Progress>::default();
        let callers = INSTANCES * CALLERS_PER_INSTANCE;
        let pace = rate.map(|rate| ms(1_000) * BURST * callers as u32 / rate);
        let run =
            |number| Caller::new(fleet, number % INSTANCES, rng.fork()).run(pace, progress.clone());
        Self { callers: (0..callers).map(run).collect(), progress }
    }

    pub(super) fn operations(&self) -> u64 {
        self.progress.operations.load(Relaxed)
    }

    /// Returns the number of calls that were made.
    pub(super) async fn stop(self) -> u64 {
        self.progress.stopped.store(true, Relaxed);
        timeout(testbed::PATIENCE, self.callers.join_all()).await.expect("every call ends");
        self.progress.operations.load(Relaxed)
    }
}

/// Has every instance read this many keys.
pub(super) async fn read_first(keys: u64, fleet: &Fleet) {
    for instance in 0..INSTANCES {
        let caller = Caller::new(fleet, instance, Rng::with_seed(0));
        caller.read_batch((0..keys).collect()).await;
    }
}

struct Caller {
    instance: usize,
    cache: LoadingCache<u64, Row>,
    origin: Arc<Origin>,
    recorder: Arc<Recorder>,
    rng: Rng,
}

impl Caller {
    fn new(fleet: &Fleet, instance: usize, rng: Rng) -> Self {
        let (origin, recorder) = (fleet.origin.clone(), fleet.recorder.clone());
        Self { instance, cache: fleet.caches[instance].clone(), origin, recorder, rng }
    }

    async fn run(mut self, pace: Option<Duration>, progress: Arc<Progress>) {
        let mut ticks = pace.map(interval);
        while !progress.stopped.load(Relaxed) {
            if let Some(ticks) = &mut ticks {
                ticks.tick().await;
            }
            tokio::task::yield_now().await;
            for _ in 0..BURST {
                self.call().await;
                progress.operations.fetch_add(1, Relaxed);
            }
        }
    }

    fn keys(&self) -> u64 {
        self.origin.row_locks.len() as u64
    }

    /// The hot keys make the races. The cold ones stay unwritten for long enough to show the result.
    fn key(&mut self) -> u64 {
        (self.rng.f64().powi(4) * self.keys() as f64) as u64
    }

    async fn call(&mut self) {
        let key = self.key();
        let patience = (self.rng.u8(..12) == 0).then(|| ms(self.rng.u64(..4)));
        match self.rng.u32(..100_000) {
            0 => self.write(WriteKind::Clear, key, None).await,
            1..150 => self.write(WriteKind::Tag(tag(key)), key, patience).await,
            150..750 => self.write(WriteKind::Set, key, patience).await,
            750..2_200 => self.write(WriteKind::Invalidate, key, patience).await,
            2_200..5_000 => {
                let keys = (0..self.rng.u8(2..8)).map(|_| self.key()).collect();
                cancel_after(patience, self.read_batch(keys)).await;
            }
            5_000..15_000 => _ = cancel_after(patience, self.read(key, ReadKind::Peek)).await,
            15_000..20_000 => _ = cancel_after(patience, self.read(key, ReadKind::Strict)).await,
            _ => _ = cancel_after(patience, self.read(key, ReadKind::Normal)).await,
        }
    }

    async fn read(&self, key: u64, kind: ReadKind) {
        let start = self.recorder.now();
        let result = match kind {
            ReadKind::Normal => self.cache.get(&key).await,
            ReadKind::Strict => self.cache.get_strict(&key).await,
            ReadKind::Peek => self.cache.get_cached(&key).await,
        };
        // To a peek, `None` only means "not cached".
        if kind != ReadKind::Peek || !matches!(result, Ok(None)) {
            self.note(key, start, kind, result);
        }
    }

    async fn read_batch(&self, keys: Vec<u64>) {
        let start = self.recorder.now();
        let results = self.cache.get_each(keys.clone()).await.unwrap();
        for key in keys {
            self.note(key, start, ReadKind::Normal, results[&key].clone());
        }
    }

    fn note(
        &self,
        key: u64,
        start: Duration,
        kind: ReadKind,
        result: Result<Option<Cached<Row>>, Error>,
    ) {
        let kind = match kind {
            ReadKind::Normal if self.instance == STRICT_INSTANCE => ReadKind::Strict,
            kind => kind,
        };
        let answer = match result {
            Ok(Some(it)) => Answer::Value { row: *it, stale: it.is_stale(), source: it.source() },
            Ok(None) => Answer::Absent,
            Err(error) => Answer::Failed(error.kind()),
        };
        let read =
            Read { instance: self.instance, key, span: self.recorder.since(start), kind, answer };
        self.recorder.note(|history| history.reads.push(read));
    }

    /// Changes rows at the origin, and then tells the cache.
    async fn write(&mut self, kind: WriteKind, key: u64, patience: Option<Duration>) {
        let keys = match kind {
            WriteKind::Set | WriteKind::Invalidate => key..key + 1,
            WriteKind::Tag(tag) => tag * KEYS_PER_TAG..(tag + 1) * KEYS_PER_TAG,
            WriteKind::Clear => 0..self.keys(),
        };
        let lock = |key| Some((key, self.origin.row_locks[key as usize].try_lock().ok()?));
        let mut locks: Vec<_> = keys.filter_map(lock).collect();
        if matches!(kind, WriteKind::Tag(_)) {
            // Absence has no tags, so a tag cannot announce a new row.
            locks.retain(|(key, _)| self.origin.state(*key).exists);
        }
        if locks.is_empty() {
            return self.read(key, ReadKind::Normal).await;
        }
        let start = self.recorder.now();
        let exists = kind != WriteKind::Invalidate || self.rng.u8(..6) > 0;
        let rows: Vec<_> =
            locks.iter().map(|(key, _)| (*key, self.origin.write(*key, exists))).collect();
        let tell = async {
            match kind {
                WriteKind::Set => self.cache.set(key, Row::new(key, rows[0].1, start)).await,
                WriteKind::Invalidate => self.cache.invalidate(&key).await,
                WriteKind::Tag(tag) => self.cache.invalidate_tag(&tag.to_string()).await,
                WriteKind::Clear => self.cache.clear().await,
            }
        };
        let outcome = cancel_after(patience, tell).await.map(|it| it.map_err(|error| error.kind()));
        let write = Write {
            instance: self.instance,
            span: self.recorder.since(start),
            kind,
            rows,
            outcome,
        };
        self.recorder.note(|history| history.writes.push(write));
        if kind == WriteKind::Set && outcome.is_none() {
            sleep(SET_IN_DOUBT).await;
        }
        drop(locks);
        self.read(key, ReadKind::Normal).await;
    }
}

/// The call is polled at least once.
async fn cancel_after<T>(patience: Option<Duration>, call: impl Future<Output = T>) -> Option<T> {
    match patience {
        Some(patience) => timeout(patience, call).await.ok(),
        None => Some(call.await),
    }
}
