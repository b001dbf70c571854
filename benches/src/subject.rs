//! herdless, as a service would set it up.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::stream;
use herdless::{BloomFilter, Builder, Cache, LoadingCache, Redis};

use crate::{Answer, Contender, Instance, Item, Setup};

/// herdless, told only the TTL and the capacity that every contender is told.
pub const HERDLESS: Contender = Contender {
    name: "herdless",
    start: |setup| Box::pin(async { Ok(Box::new(start(Cache::builder(NAME), setup).await?) as _) }),
};

/// The same behind a Bloom filter of the origin's keys.
pub const HERDLESS_WITH_BLOOM: Contender =
    Contender { name: "herdless-bloom", start: |setup| Box::pin(start_with_bloom(setup)) };

const NAME: &str = "items";

async fn start(builder: Builder<u64, Item>, setup: Setup) -> Result<Herdless> {
    let redis = Redis::builder().key_prefix(&setup.prefix);
    let cache = builder
        .ttl(setup.ttl)
        .max_capacity(setup.capacity)
        .redis(redis.open(&setup.redis_url)?)
        .build_with_loader(move |key: u64| {
            let origin = setup.origin.clone();
            async move { origin.load(key).await }
        })?;
    cache.ready().await?;
    Ok(Herdless(cache))
}

async fn start_with_bloom(setup: Setup) -> Result<Box<dyn Instance>> {
    let rows = setup.origin.rows;
    let keys = move || stream::iter((0..rows).map(Ok::<_, Infallible>));
    let filter = BloomFilter::new(rows as usize, 0.01, Duration::from_secs(600), keys);
    let instance = start(Cache::builder(NAME).bloom_filter(filter), setup).await?;
    instance.0.rebuild_filter().await?;
    Ok(Box::new(instance))
}

struct Herdless(LoadingCache<u64, Item>);

#[async_trait]
impl Instance for Herdless {
    async fn get(&self, key: u64) -> Result<Option<Answer>> {
        Ok(self.0.get(&key).await?.as_deref().map(Answer::from))
    }

    async fn invalidate(&self, key: u64) -> Result<()> {
        // A queued write counts as finished too, since its caller carries on.
        self.0.invalidate(&key).await?;
        Ok(())
    }

    async fn shutdown(&self) {
        let _ = self.0.shutdown().await;
    }
}
