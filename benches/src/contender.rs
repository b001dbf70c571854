//! What a cache must offer to be measured.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures_util::future::{BoxFuture, join_all};

use crate::{Item, Origin};

/// A way to cache.
#[derive(Clone, Copy, Debug)]
pub struct Contender {
    /// Its name in results and in `--contenders`.
    pub name: &'static str,
    /// Starts one instance, with connections of its own, and waits until it is ready.
    pub start: fn(Setup) -> Starting,
}

/// An instance on its way.
pub type Starting = BoxFuture<'static, Result<Box<dyn Instance>>>;

/// What every contender is given.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Where Redis is.
    pub redis_url: String,
    /// Every key and channel must begin with this.
    pub prefix: String,
    /// How long a value may be served as fresh.
    pub ttl: Duration,
    /// Entries in process memory.
    pub capacity: u64,
    /// Where values come from.
    pub origin: Arc<Origin>,
}

/// The cache of one service process.
#[async_trait]
pub trait Instance: Send + Sync {
    /// Reads through to the origin. `None` means that the key does not exist.
    async fn get(&self, key: u64) -> Result<Option<Answer>>;

    /// Drops the key from Redis and from every instance, after the origin has changed.
    async fn invalidate(&self, key: u64) -> Result<()>;

    /// Ends background work, so that it does not disturb the next run.
    async fn shutdown(&self) {}
}

/// What a benchmark checks of a value.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    /// The key that the value belongs to.
    pub key: u64,
    /// When the origin returned it.
    pub loaded_at: Instant,
    /// The writes to the origin that it shows.
    pub version: u64,
}

impl From<&Item> for Answer {
    fn from(item: &Item) -> Self {
        Self { key: item.key, loaded_at: item.loaded_at(), version: item.version }
    }
}

/// Instances of one contender that share a Redis and an origin.
pub struct Fleet {
    /// What they were given.
    pub setup: Setup,
    instances: Vec<Box<dyn Instance>>,
}

impl Fleet {
    /// Starts `count` instances.
    pub async fn start(contender: Contender, count: usize, setup: Setup) -> Result<Arc<Self>> {
        let mut instances = Vec::new();
        for _ in 0..count {
            let instance = (contender.start)(setup.clone()).await;
            instances.push(instance.with_context(|| format!("starting {}", contender.name))?);
        }
        Ok(Arc::new(Self { setup, instances }))
    }

    /// Asks one instance. A wrong answer is an error, however quick.
    pub async fn get(&self, instance: usize, key: u64) -> Result<Option<Answer>> {
        let answer = self.instances[instance].get(key).await?;
        let expected = (key < self.setup.origin.rows).then_some(key);
        ensure!(
            answer.map(|answer| answer.key) == expected,
            "wrong answer for key {key}: {answer:?}"
        );
        Ok(answer)
    }

    /// Invalidates a key through one instance.
    pub async fn invalidate(&self, instance: usize, key: u64) -> Result<()> {
        self.instances[instance].invalidate(key).await
    }

    /// Shuts every instance down.
    pub async fn shutdown(&self) {
        join_all(self.instances.iter().map(|instance| instance.shutdown())).await;
    }
}
