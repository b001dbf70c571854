use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use super::tiers::{Entry, Tiers};
use crate::{Answer, Contender, Instance};

/// Plain cache-aside: moka, then Redis, then the origin, by every caller for itself.
pub const NO_PROTECTION: Contender = Contender {
    name: "no-protection",
    start: |setup| Box::pin(async { Ok(Box::new(CacheAside(Tiers::connect(setup).await?)) as _) }),
};

struct CacheAside(Tiers);

#[async_trait]
impl Instance for CacheAside {
    async fn get(&self, key: u64) -> Result<Option<Answer>> {
        let Self(tiers) = self;
        if let Some(entry) = tiers.local.get(&key).await {
            return Ok(entry.answer());
        }
        let entry = match tiers.read(key).await {
            Ok(Some(entry)) => entry,
            read => {
                let Some(item) = tiers.setup.origin.load(key).await? else {
                    return Ok(None);
                };
                let entry = Entry::new(Some(item), tiers.setup.ttl, Duration::ZERO);
                if read.is_ok() {
                    tiers.write(key, &entry).await;
                }
                entry
            }
        };
        let answer = entry.answer();
        tiers.local.insert(key, entry).await;
        Ok(answer)
    }

    async fn invalidate(&self, key: u64) -> Result<()> {
        self.0.invalidate(key).await
    }
}
