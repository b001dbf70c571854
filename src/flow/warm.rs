//! Keys that are reloaded with no reader, and warming a list of keys.
//!
//! Every instance keeps its own schedule. The lease and the value in Redis make that one load.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::job::{Outcome, Purpose};
use super::{AnyKey, AnyValue, Core, Mode};
use crate::clock::Time;
use crate::entry::{Key, Want};
use crate::error::{Error, ErrorKind};
use crate::flight::Arrival;
use crate::l1::Standing;
use crate::policy::{NOT_ZERO, reload_pause};

/// Far below the origin's default queue, which must have room for callers.
const MAX_RUNNING: usize = 1_000;
/// A manual clock wakes no timer, so the schedule is also polled.
const LONGEST_NAP: Duration = Duration::from_millis(100);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);

/// How far a [warm-up](crate::LoadingCache::warm_up) has got.
///
/// ```
/// # use std::io;
/// # use herdless::Cache;
/// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
/// # let load = |n: u64| async move { Ok::<_, io::Error>((n < 100).then(|| n * n)) };
/// # let squares = Cache::builder("squares").build_with_loader(load)?;
/// let report = squares.warm_up([1, 2, 404], 8, |_| {}).await?;
/// assert_eq!((report.total, report.loaded, report.absent), (3, 2, 1));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WarmUp {
    /// The number of keys in the list.
    pub total: usize,
    /// Keys that now have a value.
    pub loaded: usize,
    /// Keys that do not exist.
    pub absent: usize,
    /// Keys whose load failed.
    pub failed: usize,
    /// The first of those failures.
    pub first_error: Option<Error>,
}

impl WarmUp {
    /// The keys that have been tried, out of `total`.
    ///
    /// ```
    /// # use std::io;
    /// # use herdless::Cache;
    /// # #[tokio::main] async fn main() -> Result<(), herdless::BoxError> {
    /// # let load = |n: u64| async move { Ok::<_, io::Error>((n < 100).then(|| n * n)) };
    /// # let squares = Cache::builder("squares").build_with_loader(load)?;
    /// squares.warm_up(1..=3, 8, |so_far| println!("{} of {}", so_far.done(), so_far.total)).await?;
    /// # Ok(()) }
    /// ```
    pub fn done(&self) -> usize {
        self.loaded + self.absent + self.failed
    }
}

pub(super) struct WarmKeys<K> {
    schedule: Mutex<Schedule<K>>,
    /// Lets writes skip the lock in a cache that has never had a warm key.
    in_use: AtomicBool,
    review_all: AtomicBool,
    changed: Notify,
}

struct Schedule<K> {
    keys: HashMap<Key<K>, Warm>,
    agenda: BTreeMap<Turn, Key<K>>,
    turns: u64,
    /// The keys that are here only because they are hot.
    hot: HashSet<Key<K>>,
}

/// When a key is next looked at. The number tells whether it was moved while its fill ran.
type Turn = (Time, u64);

#[derive(Clone, Copy)]
struct Warm {
    interval: Duration,
    turn: Turn,
    failures: u8,
}

impl<K: AnyKey> Schedule<K> {
    fn add(&mut self, key: &Key<K>, interval: Duration) {
        let new = Warm { interval, turn: (Time::NEVER, 0), failures: 0 };
        self.hot.remove(key);
        self.keys.entry(key.clone()).or_insert(new).interval = interval;
        self.book(key, Time::LONG_AGO);
    }

    fn remove(&mut self, key: &Key<K>) -> bool {
        self.hot.remove(key);
        self.keys.remove(key).is_some_and(|warm| self.agenda.remove(&warm.turn).is_some())
    }

    fn book(&mut self, key: &Key<K>, at: Time) -> Option<Warm> {
        let warm = self.keys.get_mut(key)?;
        self.agenda.remove(&warm.turn);
        self.turns += 1;
        warm.turn = (at, self.turns);
        self.agenda.insert(warm.turn, key.clone());
        Some(*warm)
    }
}

impl<K: AnyKey> WarmKeys<K> {
    pub(super) fn new() -> Self {
        let schedule = Schedule {
            keys: HashMap::default(),
            agenda: BTreeMap::new(),
            turns: 0,
            hot: HashSet::default(),
        };
        Self {
            schedule: Mutex::new(schedule),
            in_use: AtomicBool::new(false),
            review_all: AtomicBool::new(false),
            changed: Notify::new(),
        }
    }

    fn add(&self, key: &Key<K>, interval: Duration) {
        self.in_use.store(true, Ordering::Release);
        self.schedule.lock().add(key, interval);
        self.changed.notify_one();
    }

    /// Keeps these keys warm, in place of those that were hot before. Registered keys stay.
    pub(super) fn follow_heat(&self, hot: HashSet<Key<K>>) {
        self.in_use.store(true, Ordering::Release);
        let mut schedule = self.schedule.lock();
        for cooled in schedule.hot.difference(&hot).cloned().collect::<Vec<_>>() {
            schedule.remove(&cooled);
        }
        for key in hot {
            if !schedule.keys.contains_key(&key) {
                schedule.add(&key, Duration::MAX);
                schedule.hot.insert(key);
            }
        }
        drop(schedule);
        self.changed.notify_one();
    }

    pub(super) fn contains(&self, key: &Key<K>) -> bool {
        self.schedule.lock().keys.contains_key(key)
    }

    /// The key's entry has changed, so it may need a load sooner than planned.
    pub(super) fn review(&self, key: &Key<K>) {
        if self.in_use.load(Ordering::Acquire)
            && self.schedule.lock().book(key, Time::LONG_AGO).is_some()
        {
            self.changed.notify_one();
        }
    }

    /// Done at the next pass, so that `invalidate_tag` and `clear` take constant time.
    pub(super) fn review_all(&self) {
        if self.in_use.load(Ordering::Acquire) {
            self.review_all.store(true, Ordering::Release);
        }
    }

    /// Up to `most` keys that are due. Each is booked again at `retry_at`, in case its fill is lost.
    fn take_due(&self, now: Time, most: usize, retry_at: Time) -> Vec<(Key<K>, Warm)> {
        let mut schedule = self.schedule.lock();
        if self.review_all.swap(false, Ordering::AcqRel) {
            let healthy = schedule.keys.iter().filter(|(_, warm)| warm.failures == 0);
            for key in healthy.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
                schedule.book(&key, now);
            }
        }
        let due: Vec<_> = schedule
            .agenda
            .range(..=(now, u64::MAX))
            .take(most)
            .map(|(_, key)| key.clone())
            .collect();
        due.into_iter()
            .filter_map(|key| schedule.book(&key, retry_at).map(|warm| (key, warm)))
            .collect()
    }

    fn rebook(&self, key: &Key<K>, from: Turn, at: Time, failures: u8) {
        let mut schedule = self.schedule.lock();
        if let Some(warm) = schedule.keys.get_mut(key).filter(|warm| warm.turn == from) {
            warm.failures = failures;
            schedule.book(key, at);
        }
    }

    fn next_turn(&self) -> Option<Time> {
        self.schedule.lock().agenda.first_key_value().map(|((at, _), _)| *at)
    }
}

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(crate) fn keep_warm(self: &Arc<Self>, key: K, interval: Duration) -> Result<(), Error> {
        Error::require(!interval.is_zero(), "interval", NOT_ZERO)?;
        self.check_key(&key)?;
        self.work.warm.add(&self.l1.key(key), interval);
        // Outside a runtime, warming begins with the cache's first call inside one.
        self.start()
            .or_else(|error| if error.kind() == ErrorKind::Runtime { Ok(()) } else { Err(error) })
    }

    pub(crate) fn stop_keeping_warm(&self, key: K) -> bool {
        let key = self.l1.key(key);
        self.work.warm.schedule.lock().remove(&key)
    }

    pub(crate) async fn warm_up(
        self: &Arc<Self>,
        keys: Vec<K>,
        concurrency: usize,
        mut progress: impl FnMut(&WarmUp),
    ) -> Result<WarmUp, Error> {
        Error::require(concurrency > 0, "concurrency", NOT_ZERO)?;
        let mut report = WarmUp { total: keys.len(), ..WarmUp::default() };
        let load =
            |key: K| async move { self.read::<K>(&key, Mode::Strict, || self.own_means()).await };
        let mut answers = stream::iter(keys).map(load).buffer_unordered(concurrency);
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(Some(_)) => report.loaded += 1,
                Ok(None) => report.absent += 1,
                Err(error) => {
                    report.failed += 1;
                    report.first_error.get_or_insert(error);
                }
            }
            progress(&report);
        }
        Ok(report)
    }

    pub(super) async fn tend_warm_keys(core: Weak<Self>, warm: Arc<WarmKeys<K>>) {
        let mut running = FuturesUnordered::new();
        let mut landed = Vec::new();
        while let Some(core) = core.upgrade() {
            landed.extend(std::iter::from_fn(|| running.next().now_or_never().flatten()));
            for (key, state, outcome) in landed.drain(..) {
                core.book_after_fill(&key, state, outcome);
            }
            for (key, state, arrival) in core.warm_what_is_due(MAX_RUNNING - running.len()) {
                running.push(arrival.landed().map(move |outcome| (key, state, outcome)));
            }
            let nap = warm
                .next_turn()
                .map(|at| at.since(core.clock.now()).clamp(SHORTEST_INTERVAL, LONGEST_NAP));
            drop(core);
            tokio::select! {
                Some(fill) = running.next() => landed.push(fill),
                () = warm.changed.notified() => {}
                () = tokio::time::sleep(nap.unwrap_or_default()), if nap.is_some() => {}
            }
        }
    }

    fn warm_what_is_due(self: &Arc<Self>, most: usize) -> Vec<(Key<K>, Warm, Arrival<Outcome<V>>)> {
        let (warm, now) = (&self.work.warm, self.clock.now());
        let (mut started, mut jobs) = (Vec::new(), Vec::new());
        for (key, state) in warm.take_due(now, most, now + self.policy.load_timeout + LONGEST_NAP) {
            let want = Want::Young(state.interval);
            let held = self.l1.inspect(key.hash, &*key.value, now, |entry, standing| {
                let good_until = if standing == Standing::Unverified {
                    now
                } else {
                    want.met_until(&entry.deadlines)
                };
                Some((entry.born, good_until))
            });
            match held {
                Some((_, good_until)) if now < good_until => {
                    warm.rebook(&key, state.turn, good_until, 0)
                }
                _ => {
                    let (arrival, job) =
                        self.background_job(key.clone(), want, held.map(|(born, _)| born));
                    jobs.extend(job);
                    started.push((key, state, arrival));
                }
            }
        }
        while !jobs.is_empty() {
            let chunk = jobs.split_off(jobs.len().saturating_sub(self.origin.max_batch_size));
            self.launch(chunk, self.own_means(), Purpose::Background);
        }
        started
    }

    /// The next turn follows from the result, and not from L1, which may decline an unread key.
    fn book_after_fill(&self, key: &Key<K>, state: Warm, outcome: Option<Outcome<V>>) {
        let now = self.clock.now();
        let (at, failures) = match outcome {
            Some(Ok(filled)) if filled.record.deadlines.span().is_zero() => {
                (now + state.interval.min(self.policy.ttl.load()).max(SHORTEST_INTERVAL), 0)
            }
            Some(Ok(filled)) if filled.kept => {
                let deadlines = &filled.record.deadlines;
                (
                    Want::Young(state.interval)
                        .met_until(deadlines)
                        .max(deadlines.loaded_at + SHORTEST_INTERVAL),
                    0,
                )
            }
            Some(Ok(_)) => (now + reload_pause(0), 0),
            Some(Err(_)) | None => {
                (now + reload_pause(state.failures), state.failures.saturating_add(1))
            }
        };
        self.work.warm.rebook(key, state.turn, at, failures);
    }
}
