//! Requests for keys that exist nowhere.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use herdless::{BloomFilter, BoxError, Cache, Redis, Source};

/// The real keys in demand. They fit in L1, so only the flood could cost them a hit.
const POPULAR: u64 = 1_000;
const ROUNDS: u64 = 10;

#[derive(Debug)]
pub(crate) struct Counts {
    /// Requests for unknown keys that Redis was asked about.
    pub(crate) reached_redis: u64,
    /// Loads of unknown keys.
    pub(crate) loads: u64,
    /// Out of all the real keys.
    pub(crate) real_denied: u64,
    pub(crate) real_hit_ratio: f64,
}

/// The keys below `real` exist. The popular ones are read between rounds of the flood.
pub(crate) async fn unknown_keys(
    redis: Redis,
    real: u64,
    requests: u64,
    filtered: bool,
) -> Result<Counts, BoxError> {
    let hour = Duration::from_secs(3_600);
    let mut builder = Cache::builder("products").redis(redis).ttl(hour).max_capacity(2 * POPULAR);
    if filtered {
        let keys = move || stream::iter((0..real).map(Ok::<_, Infallible>));
        builder = builder.bloom_filter(BloomFilter::new(real.try_into()?, 0.01, hour, keys));
    }
    let cache = builder.build_with_loader(move |id: u64| async move {
        Ok::<_, Infallible>((id < real).then_some(id))
    })?;
    cache.ready().await?;
    testbed::eventually("the filter is filled", || async {
        cache.stats().filter_active == filtered
    })
    .await;

    let (mut random, mut hits, mut reached_redis) = (fastrand::Rng::with_seed(1), 0_u32, 0);
    for _ in 0..ROUNDS {
        for id in 0..POPULAR {
            let product = cache.get(&id).await?.ok_or("a real key is absent")?;
            hits += u32::from(product.source() == Source::L1);
        }
        let (before, cache) = (cache.stats(), &cache);
        stream::iter(0..requests / ROUNDS)
            .map(|_| Ok(random.u64(real..)))
            .try_for_each_concurrent(64, |id| async move {
                tokio::task::consume_budget().await;
                cache.get(&id).await.map(drop)
            })
            .await?;
        let flood = cache.stats() - before;
        reached_redis += flood.l2_hits + flood.l2_misses;
    }

    let before = cache.stats();
    if filtered {
        // `get_cached` asks the filter as `get` does, and spares a million loads.
        let cache = &cache;
        stream::iter((0..real).map(Ok))
            .try_for_each_concurrent(256, |id| async move { cache.get_cached(&id).await.map(drop) })
            .await?;
    }
    Ok(Counts {
        reached_redis,
        loads: before.absent_loads,
        real_denied: (cache.stats() - before).filter_rejections,
        real_hit_ratio: f64::from(hits) / (ROUNDS * POPULAR) as f64,
    })
}
