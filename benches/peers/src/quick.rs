//! quick_cache: the floor, a bounded map with no TTL and no second tier.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use herdless_benches::micro::{Config, Key, QUICK_CACHE, Rival, Source, Subject, Value};
use quick_cache::sync::Cache;

pub(crate) fn rival() -> Rival {
    Rival::new::<Quick<u64>, Quick<String>>(QUICK_CACHE)
}

struct Quick<K> {
    cache: Cache<K, Arc<Value>>,
    source: Arc<Source>,
}

impl<K: Key> Subject<K> for Quick<K> {
    async fn start(Config { capacity, source, .. }: Config) -> Result<Self> {
        Ok(Self { cache: Cache::new(capacity.try_into()?), source })
    }

    async fn get(&self, key: &K) -> Result<Option<u64>> {
        let load = async { Ok::<_, Infallible>(Arc::new(self.source.load(key.id()).await)) };
        Ok(Some(self.cache.get_or_insert_async(key, load).await?.id))
    }

    #[inline]
    async fn hit(&self, key: &K) -> Result<Option<u64>> {
        Ok(self.cache.get(key).map(|value| value.id))
    }

    async fn set(&self, key: K, value: Value) -> Result<()> {
        self.cache.insert(key, Arc::new(value));
        Ok(())
    }

    async fn invalidate(&self, key: &K) -> Result<()> {
        self.cache.remove(key);
        Ok(())
    }
}
