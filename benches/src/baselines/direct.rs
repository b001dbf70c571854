use std::time::Duration;

use anyhow::Result;

use super::polling_lock::PollingLock;
use crate::Setup;

/// The polling lock without a boxed call around it, for timing single reads.
///
/// When Redis has the key, it is moka and one `GET`. A cold key adds `SET NX`, a second `GET`, the
/// `SET` and the unlock.
pub(crate) struct Recipe(PollingLock);

impl Recipe {
    pub(crate) async fn connect(setup: Setup) -> Result<Self> {
        Ok(Self(PollingLock::connect(setup, Duration::ZERO).await?))
    }

    /// The key of the value that was found.
    pub(crate) async fn get(&self, key: u64) -> Result<Option<u64>> {
        Ok(self.0.entry(key).await?.answer().map(|answer| answer.key))
    }
}
