//! A hot key expires.

use std::convert::Infallible;
use std::time::Duration;

use herdless::{BoxError, Cache, RedisBuilder, Stats};
use testbed::Server;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};

/// From after the first load.
#[derive(Debug, Default)]
pub(crate) struct Counts {
    pub(crate) requests: u64,
    /// Requests that L1 did not answer at once.
    pub(crate) waited: u64,
    pub(crate) stale: u64,
    pub(crate) loads: u64,
}

/// Four instances each read the key every 2 ms, for five times its TTL.
pub(crate) async fn hot_key(
    server: &Server,
    link: fn() -> RedisBuilder,
    ttl: Duration,
    refresh_ahead: bool,
) -> Result<Counts, BoxError> {
    let mut instances = Vec::new();
    for _ in 0..4 {
        let cache = Cache::builder(format!("refresh-{refresh_ahead}"))
            .redis(link().open(server.url())?)
            .ttl(ttl)
            .refresh_ahead(refresh_ahead)
            .build_with_loader(|id: u64| async move {
                sleep(Duration::from_millis(80)).await;
                Ok::<_, Infallible>(Some(id))
            })?;
        cache.ready().await?;
        instances.push(cache);
    }
    let mut before: Vec<Stats> = Vec::new();
    for cache in &instances {
        cache.get(&42).await?;
        before.push(cache.stats());
    }

    let (mut requests, mut counts) = (JoinSet::new(), Counts::default());
    let (end, mut pace) = (Instant::now() + 5 * ttl, interval(Duration::from_millis(2)));
    while pace.tick().await < end {
        for cache in instances.clone() {
            requests.spawn(async move { cache.get(&42).await });
        }
    }
    for answer in requests.join_all().await {
        counts.requests += 1;
        counts.stale += u64::from(answer?.ok_or("the key is absent")?.is_stale());
    }
    for (cache, before) in instances.iter().zip(before) {
        testbed::eventually("the last refresh ends", || async {
            let stats = cache.stats();
            stats.flights + stats.leases_held + stats.running_loads == 0
        })
        .await;
        let stats = cache.stats() - before;
        counts.waited += stats.l1_misses;
        counts.loads += stats.loads;
    }
    Ok(counts)
}
