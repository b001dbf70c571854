//! amalgam-cache, wired as its Redis example is: L2, the backplane and the distributed locker.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use amalgam::provider::{
    MessagePackSerializer, RedisBackplane, RedisDistributedCache, RedisDistributedLocker,
};
use amalgam::{Cache, EagerThreshold, EntryOptions, FactoryError, Timeout};
use anyhow::Result;
use async_trait::async_trait;
use herdless_benches::micro::{AMALGAM, Config, Key, Rival, Source, Subject, TTL, Value};
use herdless_benches::{Answer, Contender, Instance, Item, Origin, Setup};
use serde::Serialize;
use serde::de::DeserializeOwned;

async fn build<V>(capacity: u64, options: EntryOptions, url: Option<&str>) -> Result<Cache<Arc<V>>>
where
    V: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    let mut builder = Cache::builder().max_capacity(capacity).default_options(options);
    if let Some(url) = url {
        builder = builder
            .distributed(Arc::new(RedisDistributedCache::connect(url).await?))
            .serializer(Arc::new(MessagePackSerializer))
            .backplane(Arc::new(RedisBackplane::connect(url).await?))
            .distributed_locker(Arc::new(RedisDistributedLocker::connect(url).await?))
            .distributed_circuit_breaker(Duration::from_secs(2))
            .backplane_circuit_breaker(Duration::from_secs(2));
    }
    Ok(builder.try_build_ready().await?)
}

pub(crate) fn rival() -> Rival {
    Rival::new::<Calls, Calls>(AMALGAM)
}

/// With no option but the TTL, which is its quickest. Its keys are strings, so an integer is
/// written out on the stack.
struct Calls {
    cache: Cache<Arc<Value>>,
    source: Arc<Source>,
}

impl<K: Key> Subject<K> for Calls {
    async fn start(Config { capacity, source, redis }: Config) -> Result<Self> {
        let url = redis.as_ref().map(|(url, _)| url.as_str());
        Ok(Self { cache: build(capacity, EntryOptions::new(TTL), url).await?, source })
    }

    async fn get(&self, key: &K) -> Result<Option<u64>> {
        let (source, id) = (self.source.clone(), key.id());
        let load = move |_| async move { Ok::<_, Infallible>(Arc::new(source.load(id).await)) };
        Ok(Some(self.cache.get_or_set(key.text(&mut itoa::Buffer::new()), load).await?.id))
    }

    #[inline]
    async fn hit(&self, key: &K) -> Result<Option<u64>> {
        Ok(self.cache.try_get(key.text(&mut itoa::Buffer::new())).await?.map(|value| value.id))
    }

    async fn set(&self, key: K, value: Value) -> Result<()> {
        Ok(self.cache.set(key.text(&mut itoa::Buffer::new()), Arc::new(value)).await?)
    }

    async fn invalidate(&self, key: &K) -> Result<()> {
        Ok(self.cache.remove(key.text(&mut itoa::Buffer::new())).await?)
    }

    async fn shutdown(&self) {
        let _ = self.cache.shutdown().await;
    }
}

/// With its defences on, at the settings that herdless has by default.
pub(crate) const CONTENDER: Contender =
    Contender { name: AMALGAM, start: |setup| Box::pin(Service::start(setup)) };

struct Service {
    cache: Cache<Arc<Option<Item>>>,
    origin: Arc<Origin>,
}

impl Service {
    async fn start(setup: Setup) -> Result<Box<dyn Instance>> {
        let after = |ms| Timeout::After(Duration::from_millis(ms));
        // Its jitter lengthens a life, where the others' shortens it.
        let options = EntryOptions::new(setup.ttl.mul_f64(0.9))
            .with_jitter_max(setup.ttl.mul_f64(0.1))
            .with_eager_refresh(EagerThreshold::new(0.8))
            .with_fail_safe(true, Some(setup.ttl + Duration::from_secs(300)), None)
            .with_factory_timeouts(after(1_000), after(10_000), true)
            .with_distributed_timeouts(after(200), after(200));
        let cache = build(setup.capacity, options, Some(&setup.redis_url)).await?;
        Ok(Box::new(Self { cache, origin: setup.origin }))
    }
}

#[async_trait]
impl Instance for Service {
    async fn get(&self, key: u64) -> Result<Option<Answer>> {
        let origin = self.origin.clone();
        let load = move |_| async move {
            let item = origin.load(key).await;
            item.map(Arc::new).map_err(|error| FactoryError::new(error.to_string()))
        };
        let item = self.cache.get_or_set(itoa::Buffer::new().format(key), load).await?;
        Ok(Option::as_ref(&item).map(Answer::from))
    }

    async fn invalidate(&self, key: u64) -> Result<()> {
        Ok(self.cache.remove(itoa::Buffer::new().format(key)).await?)
    }

    async fn shutdown(&self) {
        let _ = self.cache.shutdown().await;
    }
}
