use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use async_trait::async_trait;

use super::tiers::{Entry, Tiers, Token};
use crate::{Answer, Contender, Instance, Setup};

const POLL: Duration = Duration::from_millis(50);
const MAX_POLLS: usize = 200;
const JITTER: f64 = 0.1;

/// The usual lock: moka merges a process's callers, one process wins `SET NX` and loads, and the
/// others read again every 50 ms.
pub const POLLING_LOCK: Contender = Contender {
    name: "polling-lock",
    start: |setup| {
        Box::pin(async { Ok(Box::new(PollingLock::connect(setup, Duration::ZERO).await?) as _) })
    },
};

pub(super) struct PollingLock {
    pub(super) tiers: Tiers,
    /// How long entries are kept past their TTL.
    grace: Duration,
}

impl PollingLock {
    pub(super) async fn connect(setup: Setup, grace: Duration) -> Result<Self> {
        let tiers = Tiers::connect(setup).await?;
        Ok(Self { tiers, grace })
    }

    pub(super) async fn entry(&self, key: u64) -> Result<Arc<Entry>> {
        // Boxed, so that a hit does not pay for the size of a fill's future.
        let fill = async { Box::pin(self.fill(key)).await };
        let entry = self.tiers.local.try_get_with(key, fill).await;
        entry.map_err(|error| anyhow!(error))
    }

    async fn fill(&self, key: u64) -> Result<Arc<Entry>> {
        for _ in 0..MAX_POLLS {
            let lock = match self.tiers.read(key).await {
                Ok(Some(entry)) => return Ok(entry),
                Ok(None) => self.tiers.try_lock(key).await,
                Err(error) => Err(error),
            };
            match lock {
                Ok(Some(token)) => return self.load_under_lock(key, token).await,
                Ok(None) => tokio::time::sleep(POLL).await,
                Err(_) => return self.load(key).await,
            }
        }
        bail!("gave up waiting for the lock")
    }

    pub(super) async fn load_under_lock(&self, key: u64, token: Token) -> Result<Arc<Entry>> {
        // The last holder may have stored the value between our read and our lock.
        let entry = match self.tiers.read(key).await {
            Ok(Some(entry)) if entry.is_fresh() => Ok(entry),
            _ => {
                let loaded = self.load(key).await;
                if let Ok(entry) = &loaded {
                    self.tiers.write(key, entry).await;
                }
                loaded
            }
        };
        self.tiers.unlock(key, token).await;
        entry
    }

    pub(super) async fn load(&self, key: u64) -> Result<Arc<Entry>> {
        let Setup { origin, ttl, .. } = &self.tiers.setup;
        let ttl = ttl.mul_f64(1.0 - JITTER * rand::random::<f64>());
        Ok(Entry::new(origin.load(key).await?, ttl, self.grace))
    }
}

#[async_trait]
impl Instance for PollingLock {
    async fn get(&self, key: u64) -> Result<Option<Answer>> {
        Ok(self.entry(key).await?.answer())
    }

    async fn invalidate(&self, key: u64) -> Result<()> {
        self.tiers.invalidate(key).await
    }
}
