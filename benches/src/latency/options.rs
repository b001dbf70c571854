use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use serde::Serialize;

use super::scenario::Scenario;
use crate::report::{as_ms, as_optional_ms};
use crate::{OriginOptions, cli};

/// The requests are laid out beforehand, in about 32 bytes each.
const MAX_REQUESTS: f64 = 100e6;

/// Sends requests on a fixed schedule, whether or not earlier ones were answered, and times each
/// from when it was due.
#[derive(Debug, Parser, Serialize)]
#[command(bin_name = "cargo bench --bench latency --")]
pub(super) struct Options {
    /// The scenarios to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    #[serde(skip)]
    pub(super) scenarios: Vec<Scenario>,

    /// Requests a second over all instances, arriving at random
    #[arg(long, default_value_t = 5_000, value_parser = cli::count(1, 1_000_000))]
    pub(super) rate: usize,

    /// How long each cache runs each scenario
    #[arg(long, default_value = "3s", value_parser = cli::duration, value_name = "TIME")]
    #[serde(rename = "duration_ms", serialize_with = "as_ms")]
    pub(super) duration: Duration,

    /// Instances, each with its own memory and connections, all in this process
    #[arg(long, default_value_t = 4, value_parser = cli::count(1, 32))]
    pub(super) instances: usize,

    /// Keys that are cached before the run
    #[arg(long, default_value_t = 1_000, value_parser = cli::count(1, 10_000_000))]
    pub(super) keys: usize,

    /// The Zipf exponent of their popularity; 0 is uniform
    #[arg(long, default_value_t = 1.0, value_parser = cli::real(0.0, 10.0))]
    pub(super) skew: f64,

    /// The share of requests for a key that exists but was never asked for
    #[arg(long, default_value_t = 0.005, value_parser = cli::real(0.0, 1.0))]
    pub(super) cold_share: f64,

    /// Entries that each instance keeps in memory
    #[arg(long, default_value_t = 10_000, value_parser = cli::count(1, 100_000_000))]
    pub(super) capacity: usize,

    /// Callers in each cold herd, over all instances
    #[arg(long, default_value_t = 1_000, value_parser = cli::count(1, 320_000))]
    pub(super) herd: usize,

    /// Time between writes in the flash sale, which the instances make in turn
    #[arg(long, default_value = "100ms", value_parser = cli::duration, value_name = "TIME")]
    #[serde(rename = "sale_interval_ms", serialize_with = "as_ms")]
    pub(super) sale_interval: Duration,

    /// How long a load takes in the flash sale, in place of --origin-latency
    #[arg(long, default_value = "150ms", value_parser = cli::duration, value_name = "TIME")]
    #[serde(rename = "sale_latency_ms", serialize_with = "as_ms")]
    pub(super) sale_latency: Duration,

    /// Time added to each round trip to Redis, by a relay in this process [default: none]
    #[arg(long, value_parser = cli::duration, value_name = "TIME", conflicts_with = "redis_url")]
    #[serde(rename = "round_trip_ms", serialize_with = "as_optional_ms")]
    pub(super) round_trip: Option<Duration>,

    /// Bytes a second to Redis and as many back, for all instances together [default: no limit]
    #[arg(long, value_parser = cli::count(1, 1 << 40), value_name = "BYTES")]
    #[arg(conflicts_with = "redis_url")]
    pub(super) bandwidth: Option<usize>,

    /// One TTL for all scenarios [default: half the duration where keys expire, else far more]
    #[arg(long, value_parser = cli::duration, value_name = "TIME")]
    #[serde(skip)]
    pub(super) ttl: Option<Duration>,

    /// A request that takes this long is given up, and counts as failed and as that slow
    #[arg(long, default_value = "5s", value_parser = cli::duration, value_name = "TIME")]
    #[serde(rename = "timeout_ms", serialize_with = "as_ms")]
    pub(super) timeout: Duration,

    /// Decides the requests, which are the same for every cache
    #[arg(long, default_value_t = 1)]
    pub(super) seed: u64,

    #[command(flatten)]
    #[serde(flatten)]
    pub(super) origin: OriginOptions,

    #[command(flatten)]
    #[serde(skip)]
    pub(super) shared: cli::Shared,
}

impl Options {
    pub(super) fn check(&self) -> Result<()> {
        let requests = self.rate.max(self.herd) as f64 * self.duration.as_secs_f64();
        ensure!(
            requests <= MAX_REQUESTS,
            "over {MAX_REQUESTS} requests in a run: lower --rate, --herd or --duration"
        );
        Ok(())
    }
}
