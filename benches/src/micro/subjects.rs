//! herdless and plain moka.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use herdless::{Builder, Cache, Delivery, LoadingCache, Redis};

use super::{Config, HERDLESS, Key, MOKA, Rival, Source, Subject, TTL, Value};

/// herdless and `moka::future::Cache`.
pub fn rivals() -> Vec<Rival> {
    vec![
        Rival::new::<Herdless<u64>, Herdless<String>>(HERDLESS),
        Rival::new::<Moka<u64>, Moka<String>>(MOKA),
    ]
}

/// A link that outlasts a stall of the machine, after which an outage would be what is timed.
pub(super) fn link(url: &str, prefix: &str) -> Result<Redis> {
    Ok(Redis::builder().key_prefix(prefix).command_timeout(Duration::from_secs(10)).open(url)?)
}

/// A write that was only queued has not done the work that is being timed.
pub(super) fn confirmed(delivery: Delivery) -> Result<()> {
    ensure!(delivery == Delivery::Confirmed, "a write did not reach Redis");
    Ok(())
}

#[derive(Clone)]
pub(super) struct Herdless<K>(pub(super) LoadingCache<K, Value>);

impl<K: Key> Herdless<K> {
    pub(super) fn builder(config: &Config) -> Result<Builder<K, Value>> {
        let builder = Cache::builder("values").ttl(TTL).max_capacity(config.capacity);
        Ok(match &config.redis {
            Some((url, prefix)) => builder.redis(link(url, prefix)?),
            None => builder,
        })
    }

    pub(super) async fn build(builder: Builder<K, Value>, source: Arc<Source>) -> Result<Self> {
        let cache = builder.build_with_loader(move |key: K| {
            let source = source.clone();
            async move { Ok::<_, Infallible>(Some(source.load(key.id()).await)) }
        })?;
        cache.ready().await?;
        Ok(Self(cache))
    }
}

impl<K: Key> Subject<K> for Herdless<K> {
    async fn start(config: Config) -> Result<Self> {
        Self::build(Self::builder(&config)?, config.source).await
    }

    #[inline]
    async fn get(&self, key: &K) -> Result<Option<u64>> {
        Ok(self.0.get(key).await?.map(|value| value.id))
    }

    async fn set(&self, key: K, value: Value) -> Result<()> {
        confirmed(self.0.set(key, value).await?)
    }

    async fn invalidate(&self, key: &K) -> Result<()> {
        confirmed(self.0.invalidate(key).await?)
    }

    fn misses(&self) -> u64 {
        self.0.stats().l1_misses
    }

    async fn shutdown(&self) {
        let _ = self.0.shutdown().await;
    }
}

struct Moka<K> {
    cache: moka::future::Cache<K, Arc<Value>>,
    source: Arc<Source>,
}

impl<K: Key> Subject<K> for Moka<K> {
    async fn start(Config { capacity, source, .. }: Config) -> Result<Self> {
        let cache = moka::future::Cache::builder().max_capacity(capacity).time_to_live(TTL).build();
        Ok(Self { cache, source })
    }

    async fn get(&self, key: &K) -> Result<Option<u64>> {
        let load = async { Ok::<_, Infallible>(Arc::new(self.source.load(key.id()).await)) };
        Ok(Some(self.cache.try_get_with_by_ref(key, load).await?.id))
    }

    #[inline]
    async fn hit(&self, key: &K) -> Result<Option<u64>> {
        Ok(self.cache.get(key).await.map(|value| value.id))
    }

    async fn set(&self, key: K, value: Value) -> Result<()> {
        self.cache.insert(key, Arc::new(value)).await;
        Ok(())
    }

    async fn invalidate(&self, key: &K) -> Result<()> {
        self.cache.invalidate(key).await;
        Ok(())
    }
}
