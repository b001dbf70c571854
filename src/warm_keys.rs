//! Which keys are kept warm, and when each is next looked at.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock::Time;
use crate::entry::{AnyKey, Key};
use crate::freshness::Validity;
use crate::inputs::Inputs;

pub(crate) struct WarmKeys<K> {
    schedule: Mutex<Schedule<K>>,
    /// Lets writes skip the lock in a cache that has never had a warm key.
    in_use: AtomicBool,
    review_all: AtomicBool,
    changed: Notify,
}

struct Schedule<K> {
    keys: HashMap<Key<K>, Warm>,
    queue: BTreeMap<Turn, Key<K>>,
    turns: u64,
    /// The keys that are here only because they are hot.
    hot: HashSet<Key<K>>,
    /// Those of the keys' current values. A write to one of them tells this cache nothing.
    inputs: HashMap<Key<K>, Arc<Inputs>>,
}

/// When a key is next looked at. The number tells whether it was moved while its fill ran.
type Turn = (Time, u64);

#[derive(Clone, Copy)]
pub(crate) struct Warm {
    pub(crate) interval: Duration,
    pub(crate) turn: Turn,
    pub(crate) failures: u8,
}

impl<K: AnyKey> Schedule<K> {
    fn add(&mut self, key: &Key<K>, interval: Duration) {
        let new = Warm { interval, turn: (Time::NEVER, 0), failures: 0 };
        self.hot.remove(key);
        self.keys.entry(key.clone()).or_insert(new).interval = interval;
        self.schedule_at(key, Time::LONG_AGO);
    }

    fn remove(&mut self, key: &Key<K>) -> bool {
        self.hot.remove(key);
        self.inputs.remove(key);
        self.keys.remove(key).is_some_and(|warm| self.queue.remove(&warm.turn).is_some())
    }

    fn schedule_at(&mut self, key: &Key<K>, at: Time) -> Option<Warm> {
        let warm = self.keys.get_mut(key)?;
        self.queue.remove(&warm.turn);
        self.turns += 1;
        warm.turn = (at, self.turns);
        self.queue.insert(warm.turn, key.clone());
        Some(*warm)
    }
}

impl<K: AnyKey> WarmKeys<K> {
    pub(crate) fn new() -> Self {
        let schedule = Schedule {
            keys: HashMap::default(),
            queue: BTreeMap::new(),
            turns: 0,
            hot: HashSet::default(),
            inputs: HashMap::default(),
        };
        Self {
            schedule: Mutex::new(schedule),
            in_use: AtomicBool::new(false),
            review_all: AtomicBool::new(false),
            changed: Notify::new(),
        }
    }

    pub(crate) fn add(&self, key: &Key<K>, interval: Duration) {
        self.in_use.store(true, Ordering::Release);
        self.schedule.lock().add(key, interval);
        self.changed.notify_one();
    }

    pub(crate) fn remove(&self, key: &Key<K>) -> bool {
        self.schedule.lock().remove(key)
    }

    /// Keeps these keys warm, in place of those that were hot before. Registered keys stay.
    pub(crate) fn set_hot_keys(&self, hot: HashSet<Key<K>>) {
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

    pub(crate) fn contains(&self, key: &Key<K>) -> bool {
        self.schedule.lock().keys.contains_key(key)
    }

    /// The key's entry has changed, so it may need a load sooner than planned.
    pub(crate) fn review(&self, key: &Key<K>) {
        if self.in_use.load(Ordering::Acquire)
            && self.schedule.lock().schedule_at(key, Time::LONG_AGO).is_some()
        {
            self.changed.notify_one();
        }
    }

    /// Done at the next pass, so that `invalidate_tag` and `clear` take constant time.
    pub(crate) fn review_all(&self) {
        if self.in_use.load(Ordering::Acquire) {
            self.review_all.store(true, Ordering::Release);
        }
    }

    /// Makes the keys due whose values have lost an input.
    pub(crate) fn review_inputs(&self) {
        let mut schedule = self.schedule.lock();
        let lost = schedule.inputs.extract_if(|_, it| it.validity() == Validity::Invalidated);
        for (key, _) in lost.collect::<Vec<_>>() {
            schedule.schedule_at(&key, Time::LONG_AGO);
        }
    }

    pub(crate) fn set_inputs(&self, key: &Key<K>, inputs: Option<Arc<Inputs>>) {
        let mut schedule = self.schedule.lock();
        match inputs.filter(|_| schedule.keys.contains_key(key)) {
            Some(inputs) => schedule.inputs.insert(key.clone(), inputs),
            None => schedule.inputs.remove(key),
        };
    }

    /// Up to `most` keys that are due. Each is scheduled again at `retry_at`, in case its fill is lost.
    pub(crate) fn take_due(&self, now: Time, most: usize, retry_at: Time) -> Vec<(Key<K>, Warm)> {
        let mut schedule = self.schedule.lock();
        if self.review_all.swap(false, Ordering::AcqRel) {
            let healthy = schedule.keys.iter().filter(|(_, warm)| warm.failures == 0);
            for key in healthy.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
                schedule.schedule_at(&key, now);
            }
        }
        let due: Vec<_> = schedule
            .queue
            .range(..=(now, u64::MAX))
            .take(most)
            .map(|(_, key)| key.clone())
            .collect();
        due.into_iter()
            .filter_map(|key| schedule.schedule_at(&key, retry_at).map(|warm| (key, warm)))
            .collect()
    }

    pub(crate) fn reschedule(&self, key: &Key<K>, from: Turn, at: Time, failures: u8) {
        let mut schedule = self.schedule.lock();
        if let Some(warm) = schedule.keys.get_mut(key).filter(|warm| warm.turn == from) {
            warm.failures = failures;
            schedule.schedule_at(key, at);
        }
    }

    /// Ends when a key may have become due sooner than planned.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }

    pub(crate) fn next_turn(&self) -> Option<Time> {
        self.schedule.lock().queue.first_key_value().map(|((at, _), _)| *at)
    }
}
