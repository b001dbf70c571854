//! Who asks for what and when, and what goes wrong meanwhile.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Exp, Zipf};
use serde::Serialize;

use super::generator::Request;
use super::options::Options;
use crate::OriginOptions;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Scenario {
    Steady,
    ColdHerd,
    HotKeyExpiry,
    MassExpiry,
    UnknownKeys,
    FlashSale,
    RedisKilled,
    RedisFrozen,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Kill,
    Freeze,
}

/// A scenario worked out in full, so that every contender gets the very same.
pub(super) struct Plan {
    pub(super) requests: Arc<[Request]>,
    /// Changes to the origin, each followed by an invalidation.
    pub(super) writes: Arc<[Request]>,
    pub(super) origin: OriginOptions,
    pub(super) duration: Duration,
    pub(super) ttl: Duration,
    /// The keys below this are cached before the run.
    pub(super) warm_keys: u64,
    /// The keys below this exist.
    pub(super) rows: u64,
    /// What happens to Redis, and when. It lasts to the end.
    pub(super) fault: Option<(Fault, Duration)>,
}

impl Scenario {
    pub(super) fn fault(self) -> Option<Fault> {
        match self {
            Self::RedisKilled => Some(Fault::Kill),
            Self::RedisFrozen => Some(Fault::Freeze),
            _ => None,
        }
    }

    pub(super) fn is_bursty(self) -> bool {
        self == Self::ColdHerd
    }

    pub(super) fn describe(self, options: &Options) -> String {
        let Options { keys, herd, sale_interval, sale_latency, .. } = options;
        let fault_time = fault_time(options);
        let what = match self {
            Self::Steady => {
                let percent = (options.cold_share * 1e6).round() / 1e4;
                format!("{keys} warm keys, {percent}% of requests for new ones")
            }
            Self::ColdHerd => format!("each second, {herd} callers at once on a new key"),
            Self::HotKeyExpiry => "every request for one key, which expires".to_owned(),
            Self::MassExpiry => format!("{keys} keys loaded together expire together"),
            Self::UnknownKeys => format!("half of the requests for {keys} keys that do not exist"),
            Self::FlashSale => {
                format!("one key, invalidated every {sale_interval:?}, loads in {sale_latency:?}")
            }
            Self::RedisKilled => format!("mass expiry, with Redis dead from {fault_time:?} on"),
            Self::RedisFrozen => format!("mass expiry, with Redis frozen from {fault_time:?} on"),
        };
        let round_trip = options.round_trip.map(|time| format!("; round trip {time:?}"));
        let bandwidth = options.bandwidth.map(|bytes| format!("; {bytes} bytes/s"));
        let link: String = round_trip.into_iter().chain(bandwidth).collect();
        format!("{what}; TTL {:?}{link}", self.ttl(options))
    }

    pub(super) fn plan(self, options: &Options) -> Result<Plan> {
        let (requests, warm_keys, rows) = match self {
            Self::ColdHerd => {
                let herds = options.duration.as_secs_f64().ceil() as u64;
                (bursts(options, herds), 0, herds)
            }
            Self::HotKeyExpiry | Self::FlashSale => (arrivals(options, |_| 0)?, 1, 1),
            _ => {
                let (mut requests, rows) = popular_keys(options)?;
                if self == Self::UnknownKeys {
                    flood(options, &mut requests, rows);
                }
                (requests, options.keys as u64, rows)
            }
        };
        ensure!(!requests.is_empty(), "no requests: raise --rate or --duration");
        let (writes, origin_latency) = match self {
            Self::FlashSale => (sales(options), options.sale_latency),
            _ => (Vec::new(), options.origin.origin_latency),
        };
        Ok(Plan {
            requests: requests.into(),
            writes: writes.into(),
            origin: OriginOptions { origin_latency, ..options.origin },
            duration: options.duration,
            ttl: self.ttl(options),
            warm_keys,
            rows,
            fault: self.fault().map(|fault| (fault, fault_time(options))),
        })
    }

    fn ttl(self, options: &Options) -> Duration {
        options.ttl.unwrap_or(match self {
            Self::Steady | Self::ColdHerd | Self::UnknownKeys | Self::FlashSale => {
                Duration::from_secs(600).max(options.duration * 4)
            }
            // An outage in which nothing expires would not be felt behind moka.
            Self::HotKeyExpiry | Self::MassExpiry | Self::RedisKilled | Self::RedisFrozen => {
                options.duration / 2
            }
        })
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

fn fault_time(options: &Options) -> Duration {
    options.duration / 4
}

/// A Poisson process, spread at random over the instances.
fn arrivals(options: &Options, mut key: impl FnMut(&mut StdRng) -> u64) -> Result<Vec<Request>> {
    let mut rng = StdRng::seed_from_u64(options.seed);
    let gap = Exp::new(options.rate as f64)?;
    let mut due = Duration::ZERO;
    let next = || {
        due += Duration::from_secs_f64(rng.sample(gap));
        (due < options.duration).then(|| Request {
            due,
            instance: rng.random_range(0..options.instances),
            key: key(&mut rng),
        })
    };
    Ok(std::iter::from_fn(next).collect())
}

/// Zipf traffic with a trickle of new keys, and the number of rows that it needs.
fn popular_keys(options: &Options) -> Result<(Vec<Request>, u64)> {
    let rank = Zipf::new(options.keys as f64, options.skew)?;
    let mut rows = options.keys as u64;
    // Evenly spaced, since chance clusters would be spikes in every cache's timeline alike.
    let mut cold_due = 0.0;
    let requests = arrivals(options, |rng| {
        cold_due += options.cold_share;
        if cold_due >= 1.0 {
            cold_due -= 1.0;
            rows += 1;
            rows - 1
        } else {
            rng.sample(rank) as u64 - 1
        }
    })?;
    Ok((requests, rows))
}

fn flood(options: &Options, requests: &mut [Request], rows: u64) {
    let mut rng = StdRng::seed_from_u64(!options.seed);
    for request in requests {
        if rng.random() {
            request.key = rows + rng.random_range(0..options.keys as u64);
        }
    }
}

/// Evenly spaced writes to the key 0, by each instance in turn.
fn sales(options: &Options) -> Vec<Request> {
    let sale = |turn: u32| Request {
        due: options.sale_interval * turn,
        instance: turn as usize % options.instances,
        key: 0,
    };
    (0..).map(sale).take_while(|sale| sale.due < options.duration).collect()
}

fn bursts(options: &Options, herds: u64) -> Vec<Request> {
    let herd = |key| {
        (0..options.herd).map(move |caller| Request {
            due: Duration::from_secs(key),
            instance: caller % options.instances,
            key,
        })
    };
    (0..herds).flat_map(herd).collect()
}
