//! A database of versioned rows, whose loads are sometimes slow, and sometimes fail or panic.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::{Stream, stream};
use herdless::ErrorKind;
use serde::{Deserialize, Serialize};

use super::conditions::Conditions;
use super::fleet::{INSTANCES, ttl};
use super::record::{Load, Recorder};
use crate::support::ms;

/// Longer than the load timeout, which two long loads of one key in a row could exceed.
const BETWEEN_LONG_LOADS: Duration = ms(15_000);

/// A cached value, which says where it came from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) key: u64,
    pub(super) version: u32,
    /// When its load ended, or its `set` began.
    pub(super) made: Duration,
    pub(super) ttl: Duration,
    bulk: Bulk,
}

/// This many bytes in Redis, and none in the history.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
struct Bulk(usize);

impl From<String> for Bulk {
    fn from(text: String) -> Self {
        Self(text.len())
    }
}

impl From<Bulk> for String {
    fn from(bulk: Bulk) -> Self {
        "x".repeat(bulk.0)
    }
}

#[derive(Clone, Copy)]
pub(super) struct State {
    pub(super) version: u32,
    pub(super) exists: bool,
    /// The latest version in which the row did not exist, or zero.
    pub(super) last_absent: u32,
}

pub(super) struct Origin {
    recorder: Arc<Recorder>,
    rows: Mutex<Vec<State>>,
    /// A writer holds its row until it has told the cache: racing `set`s are the application's bug.
    pub(super) row_locks: Vec<tokio::sync::Mutex<()>>,
    rng: Mutex<Rng>,
    /// Whether loads take time.
    slow: bool,
    conditions: Conditions,
    long_loads: Mutex<LongLoads>,
    pub(super) failing: AtomicBool,
    running: [AtomicUsize; INSTANCES],
    /// The most loads that one instance has run at once.
    pub(super) peak: AtomicUsize,
}

/// Loads that outlast the 2 s in which a write must be known everywhere.
#[derive(Default)]
struct LongLoads {
    /// Whether the next load that can be one is to be.
    wanted: bool,
    /// When each key last had one.
    last: HashMap<u64, Duration>,
}

struct Running<'a>(&'a AtomicUsize);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Origin {
    pub(super) fn new(
        keys: u64,
        slow: bool,
        conditions: Conditions,
        mut rng: Rng,
        recorder: Arc<Recorder>,
    ) -> Arc<Self> {
        let rows = (0..keys)
            .map(|_| State { version: 0, exists: rng.u8(..8) > 0, last_absent: 0 })
            .collect();
        Arc::new(Self {
            recorder,
            rows: Mutex::new(rows),
            row_locks: (0..keys).map(|_| tokio::sync::Mutex::new(())).collect(),
            rng: Mutex::new(rng),
            slow,
            conditions,
            long_loads: Mutex::default(),
            failing: AtomicBool::new(false),
            running: Default::default(),
            peak: AtomicUsize::new(0),
        })
    }

    pub(super) fn keys(&self) -> u64 {
        self.row_locks.len() as u64
    }

    pub(super) fn row(&self, key: u64, version: u32, made: Duration, ttl: Duration) -> Row {
        Row { key, version, made, ttl, bulk: Bulk(self.conditions.size_of(key)) }
    }

    pub(super) fn state(&self, key: u64) -> State {
        self.rows.lock().unwrap()[key as usize]
    }

    /// Returns the row's new version.
    pub(super) fn write(&self, key: u64, exists: bool) -> u32 {
        let row = &mut self.rows.lock().unwrap()[key as usize];
        let version = row.version + 1;
        *row =
            State { version, exists, last_absent: if exists { row.last_absent } else { version } };
        row.version
    }

    /// Orders one long load, or takes the order back.
    pub(super) fn want_a_long_load(&self, wanted: bool) {
        self.long_loads.lock().unwrap().wanted = wanted;
    }

    pub(super) fn key_for_a_long_load(&self, rng: &mut Rng) -> u64 {
        let mut long_loads = self.long_loads.lock().unwrap();
        let mut keys = std::iter::repeat_with(|| rng.u64(..self.keys()));
        keys.find(|key| self.book_long_load(&mut long_loads, &[*key])).unwrap()
    }

    /// Only cold keys may have one, since every caller would soon be waiting for a hot key.
    fn book_long_load(&self, long_loads: &mut LongLoads, keys: &[u64]) -> bool {
        let now = self.recorder.now();
        let rested = |key| long_loads.last.get(key).is_none_or(|at| *at + BETWEEN_LONG_LOADS < now);
        let booked = keys.iter().all(|key| *key >= self.keys() / 4 && rested(key));
        if booked {
            long_loads.last.extend(keys.iter().map(|key| (*key, now)));
        }
        booked
    }

    /// The length of this load, if it is the long one that was ordered.
    fn long_load_of(&self, keys: &[u64]) -> Option<Duration> {
        let mut long_loads = self.long_loads.lock().unwrap();
        (long_loads.wanted && self.book_long_load(&mut long_loads, keys)).then(|| {
            long_loads.wanted = false;
            ms(self.rng.lock().unwrap().u64(2_500..4_000))
        })
    }

    /// The keys that exist, for a Bloom filter. Each of the others is recorded as an absence.
    pub(super) fn scan(&self, instance: usize) -> impl Stream<Item = io::Result<u64>> + use<> {
        let start = self.recorder.now();
        let rows = (0..).zip(self.rows.lock().unwrap().clone());
        let (present, absent): (Vec<_>, Vec<_>) = rows.partition(|(_, state)| state.exists);
        let span = self.recorder.since(start);
        let absence = |(key, State { version, exists, .. })| Load {
            instance,
            key,
            span,
            version,
            exists,
            failure: None,
        };
        self.recorder.note(|history| history.scans.extend(absent.into_iter().map(absence)));
        stream::iter(present.into_iter().map(|(key, _)| Ok(key)))
    }

    pub(super) async fn load_one(
        self: Arc<Self>,
        instance: usize,
        key: u64,
        length: Option<Duration>,
    ) -> io::Result<Option<Row>> {
        Ok(self.load(instance, vec![key], length).await?.remove(&key))
    }

    /// Reads first and waits afterwards, so that writes overtake it. With no `length`, luck decides.
    pub(super) async fn load(
        self: Arc<Self>,
        instance: usize,
        keys: Vec<u64>,
        length: Option<Duration>,
    ) -> io::Result<HashMap<u64, Row>> {
        let length =
            length.or_else(|| self.long_load_of(&keys)).or(self.conditions.hot_load(&keys));
        self.peak.fetch_max(self.running[instance].fetch_add(1, SeqCst) + 1, SeqCst);
        let _running = Running(&self.running[instance]);
        let start = self.recorder.now();
        let rows: Vec<_> = keys.into_iter().map(|key| (key, self.state(key))).collect();
        let (latency, failure) = self.luck();
        if let Some(length) = length.or(self.slow.then_some(latency)) {
            tokio::time::sleep(length).await;
        }
        let span = self.recorder.since(start);
        let load = |&(key, State { version, exists, .. }): &(u64, State)| Load {
            instance,
            key,
            span,
            version,
            exists,
            failure,
        };
        self.recorder.note(|history| history.loads.extend(rows.iter().map(load)));
        match failure {
            // Unlike `panic!`, this prints nothing.
            Some(ErrorKind::Panicked) => std::panic::resume_unwind(Box::new(())),
            Some(_) => Err(io::Error::other("the origin failed")),
            None => Ok((rows.into_iter().filter(|(_, state)| state.exists))
                .map(|(key, state)| (key, self.row(key, state.version, span.end, ttl(key))))
                .collect()),
        }
    }

    fn luck(&self) -> (Duration, Option<ErrorKind>) {
        let mut rng = self.rng.lock().unwrap();
        let latency = match rng.u8(..200) {
            // Long enough for the lease to be renewed.
            0 => ms(500),
            1..20 => ms(rng.u64(20..80)),
            _ => ms(rng.u64(..8)),
        };
        let failure = match rng.u8(..if self.failing.load(SeqCst) { 3 } else { 150 }) {
            0 => Some(ErrorKind::Panicked),
            1 | 2 => Some(ErrorKind::Loader),
            _ => None,
        };
        (latency, failure)
    }
}
