use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::polling_lock::PollingLock;
use super::tiers::Entry;
use crate::{Answer, Contender, Instance, Setup};

const GRACE: Duration = Duration::from_secs(300);

/// Without this pause, every request would ask Redis while a peer refreshes.
const RETRY: Duration = Duration::from_millis(50);

/// The usual logical expiry: an entry outlives its TTL and is served stale, while whoever wins
/// `SET NX` reloads it in the background. A key that was never cached takes the polling lock.
pub const LOGICAL_EXPIRY: Contender =
    Contender { name: "logical-expiry", start: |setup| Box::pin(start(setup)) };

async fn start(setup: Setup) -> Result<Box<dyn Instance>> {
    Ok(Box::new(Arc::new(LogicalExpiry {
        lock: PollingLock::connect(setup, GRACE).await?,
        refreshing: Mutex::default(),
        stop: CancellationToken::new(),
    })))
}

struct LogicalExpiry {
    lock: PollingLock,
    refreshing: Mutex<HashSet<u64>>,
    stop: CancellationToken,
}

impl LogicalExpiry {
    async fn refresh(self: Arc<Self>, key: u64) {
        match self.newer_entry(key).await {
            Some(entry) => self.lock.tiers.local.insert(key, entry).await,
            None => tokio::time::sleep(RETRY).await,
        }
        self.refreshing.lock().remove(&key);
    }

    async fn newer_entry(&self, key: u64) -> Option<Arc<Entry>> {
        let lock = match self.lock.tiers.read(key).await {
            Ok(Some(entry)) if entry.is_fresh() => return Some(entry),
            Ok(_) => self.lock.tiers.try_lock(key).await,
            Err(error) => Err(error),
        };
        match lock {
            Ok(token) => self.lock.load_under_lock(key, token?).await.ok(),
            Err(_) => self.lock.load(key).await.ok(),
        }
    }
}

#[async_trait]
impl Instance for Arc<LogicalExpiry> {
    async fn get(&self, key: u64) -> Result<Option<Answer>> {
        let entry = self.lock.entry(key).await?;
        if !entry.is_fresh() && self.refreshing.lock().insert(key) {
            let refresh = self.clone().refresh(key);
            tokio::spawn(self.stop.clone().run_until_cancelled_owned(refresh));
        }
        Ok(entry.answer())
    }

    async fn invalidate(&self, key: u64) -> Result<()> {
        self.lock.tiers.invalidate(key).await
    }

    async fn shutdown(&self) {
        self.stop.cancel();
    }
}
