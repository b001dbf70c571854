//! The keys and values that every cache is given.

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Zipf};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Long enough that nothing expires or is refreshed in a run.
pub const TTL: Duration = Duration::from_secs(3600);

const KEY_PREFIX: &str = "product:";

/// An integer or a string that stands for a number.
pub trait Key: Hash + Eq + Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The key for `id`.
    fn of(id: u64) -> Self;
    /// The reverse.
    fn id(&self) -> u64;
    /// The key for caches that only take strings, without allocating.
    fn text<'a>(&'a self, buffer: &'a mut itoa::Buffer) -> &'a str;
    /// Whichever list is of this type.
    fn pick<'a>(integers: &'a [u64], strings: &'a [String]) -> &'a [Self];
}

impl Key for u64 {
    #[inline]
    fn of(id: u64) -> Self {
        id
    }

    #[inline]
    fn id(&self) -> u64 {
        *self
    }

    #[inline]
    fn text<'a>(&'a self, buffer: &'a mut itoa::Buffer) -> &'a str {
        buffer.format(*self)
    }

    fn pick<'a>(integers: &'a [u64], _: &'a [String]) -> &'a [Self] {
        integers
    }
}

impl Key for String {
    fn of(id: u64) -> Self {
        [KEY_PREFIX, itoa::Buffer::new().format(id)].concat()
    }

    fn id(&self) -> u64 {
        self[KEY_PREFIX.len()..].parse().expect("a key made by `of`")
    }

    #[inline]
    fn text<'a>(&'a self, _: &'a mut itoa::Buffer) -> &'a str {
        self
    }

    fn pick<'a>(_: &'a [u64], strings: &'a [String]) -> &'a [Self] {
        strings
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum KeyType {
    Integer,
    String,
}

impl KeyType {
    pub(super) const ALL: [(Self, &str); 2] = [(Self::Integer, "int"), (Self::String, "string")];
}

/// What is cached.
#[derive(Debug, Serialize, Deserialize)]
pub struct Value {
    /// The number of its key, by which every answer is checked.
    pub id: u64,
    /// Its bulk.
    pub payload: String,
}

/// An origin that answers at once, so that only the cache is timed.
#[derive(Debug)]
pub struct Source {
    payload: String,
    loads: AtomicU64,
    /// Callers of a herd that have yet to ask. A load waits for them.
    stragglers: AtomicUsize,
}

impl Source {
    pub(super) fn new(value_size: usize) -> Arc<Self> {
        let payload = Alphanumeric.sample_string(&mut StdRng::seed_from_u64(1), value_size);
        Arc::new(Self { payload, loads: 0.into(), stragglers: 0.into() })
    }

    /// Loads a value.
    pub async fn load(&self, id: u64) -> Value {
        self.count_load();
        while self.stragglers.load(Relaxed) > 0 {
            tokio::task::yield_now().await;
        }
        self.value(id)
    }

    pub(super) fn value(&self, id: u64) -> Value {
        Value { id, payload: self.payload.clone() }
    }

    pub(super) fn count_load(&self) {
        self.loads.fetch_add(1, Relaxed);
    }

    pub(super) fn loads(&self) -> u64 {
        self.loads.load(Relaxed)
    }

    pub(super) fn expect_callers(&self, callers: usize) {
        self.stragglers.store(callers, Relaxed);
    }

    pub(super) fn arrive(&self) {
        self.stragglers.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pattern {
    Hot,
    Zipf,
    Uniform,
}

/// Keys drawn beforehand and laid out in order, so that the next one costs next to nothing.
pub(super) struct Trace {
    pub(super) ids: Vec<u64>,
    pub(super) strings: Vec<String>,
}

impl Pattern {
    pub(super) const ALL: [(Self, &str); 3] =
        [(Self::Hot, "hot"), (Self::Zipf, "zipf"), (Self::Uniform, "uniform")];

    /// Its length is a power of two, and enough to reach nearly all of the keys.
    pub(super) fn trace(self, keys: u64) -> Arc<Trace> {
        let mut rng = StdRng::seed_from_u64(1);
        let zipf = Zipf::new(keys as f64, 1.0).expect("at least one key");
        let length = if self == Self::Hot { 64 } else { (3 * keys).next_power_of_two() };
        let draw = |_| match self {
            Self::Hot => keys / 2,
            // Scattered by a prime, so that popular entries are not neighbours in memory.
            Self::Zipf => zipf.sample(&mut rng) as u64 * 1_000_003 % keys,
            Self::Uniform => rng.random_range(0..keys),
        };
        let ids: Vec<_> = (0..length).map(draw).collect();
        Arc::new(Trace { strings: ids.iter().copied().map(String::of).collect(), ids })
    }
}
