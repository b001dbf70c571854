//! The database that the caches are there to protect.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::cli;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A row of the origin.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    /// The key that it belongs to.
    pub key: u64,
    /// Microseconds into this process, so that age is known without asking the cache.
    loaded_at: u64,
    /// The writes that the origin had taken when the load began.
    pub(crate) version: u64,
    payload: String,
}

impl Item {
    /// When the origin returned it.
    pub fn loaded_at(&self) -> Instant {
        *EPOCH + Duration::from_micros(self.loaded_at)
    }
}

/// How an [`Origin`] behaves.
#[derive(Args, Clone, Copy, Debug, Serialize)]
pub struct OriginOptions {
    /// How long the origin takes over one load
    #[arg(long, default_value = "80ms", value_parser = cli::duration, value_name = "TIME")]
    #[serde(rename = "origin_latency_ms", serialize_with = "crate::report::as_ms")]
    pub origin_latency: Duration,

    /// Loads that the origin runs at once, for all instances together. The rest queue
    #[arg(long, default_value_t = 128, value_parser = cli::count(1, 1_000_000))]
    pub pool_size: usize,

    /// Bytes in a value
    #[arg(long, default_value_t = 200, value_parser = cli::count(0, 8 << 20))]
    pub value_size: usize,
}

/// A table with the keys below `rows`, behind a connection pool.
#[derive(Debug)]
pub struct Origin {
    /// The first key that does not exist.
    pub rows: u64,
    payload: String,
    pub(crate) pool: Semaphore,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    latency: Duration,
    loads: Vec<Instant>,
    latest_load: Duration,
    version: u64,
}

impl Origin {
    /// An origin that nobody has asked yet.
    pub fn new(options: OriginOptions, rows: u64) -> Arc<Self> {
        use rand::distr::{Alphanumeric, SampleString};
        Arc::new(Self {
            rows,
            // Random, so that compression is no shortcut.
            payload: Alphanumeric.sample_string(&mut rand::rng(), options.value_size),
            pool: Semaphore::new(options.pool_size),
            state: Mutex::new(State {
                latency: options.origin_latency,
                loads: Vec::new(),
                latest_load: Duration::ZERO,
                version: 0,
            }),
        })
    }

    /// Reads a row. It counts as a load from the moment that it asks for a connection.
    pub async fn load(&self, key: u64) -> Result<Option<Item>> {
        let latency = {
            let mut state = self.state.lock();
            state.loads.push(Instant::now());
            state.latency
        };
        let _connection = self.pool.acquire().await?;
        // As a query sees the snapshot from when it began.
        let (start, version) = (Instant::now(), self.state.lock().version);
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        self.state.lock().latest_load = start.elapsed();
        Ok((key < self.rows).then(|| Item {
            key,
            loaded_at: EPOCH.elapsed().as_micros() as u64,
            version,
            payload: self.payload.clone(),
        }))
    }

    /// Changes every row, and returns the version that loads see from now on.
    pub fn write(&self) -> u64 {
        let mut state = self.state.lock();
        state.version += 1;
        state.version
    }

    /// Changes how long later loads take.
    pub fn set_latency(&self, latency: Duration) {
        self.state.lock().latency = latency;
    }

    /// When each load since the last call was asked for.
    pub fn take_loads(&self) -> Vec<Instant> {
        std::mem::take(&mut self.state.lock().loads)
    }

    /// How long the latest load really took, which timers make a little more than was asked.
    pub fn latest_load(&self) -> Duration {
        self.state.lock().latest_load
    }
}
