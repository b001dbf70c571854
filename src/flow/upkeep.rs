//! A cache's background tasks, which start with its first call.
//!
//! They hold the cache only weakly, and end when its last handle and its last fill are gone.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::JoinSet;

use super::{AnyKey, AnyValue, Core};
use crate::clock::Time;
use crate::daemon::runtime;
use crate::error::Error;

pub(super) const TICK: Duration = Duration::from_secs(1);
/// A sweep visits every entry, so a large cache sweeps less often.
const SWEEP_PAUSE_PER_ENTRY: Duration = Duration::from_micros(20);

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    /// Makes sure that the background tasks are running. Every call that is not a hit does.
    pub(super) fn start(self: &Arc<Self>) -> Result<(), Error> {
        if self.is_closed() {
            return Err(Error::shut_down());
        }
        let runtime = runtime()?;
        self.work.upkeep.ensure(&runtime, || ((), Self::run_tasks(Arc::downgrade(self))));
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            l2.space.start(&runtime);
        }
        Ok(())
    }

    pub(crate) async fn ready(self: &Arc<Self>) -> Result<(), Error> {
        self.start()?;
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            l2.space.ready().await?;
        }
        Ok(())
    }

    async fn run_tasks(weak: Weak<Self>) {
        let mut tasks = JoinSet::new();
        if let Some(core) = weak.upgrade().filter(|core| !core.is_closed()) {
            tasks.spawn(Self::tend_l1(weak.clone()));
            tasks.spawn(Self::watch(weak.clone()));
            if core.loader.is_some() {
                tasks.spawn(Self::tend_warm_keys(weak.clone(), core.work.warm.clone()));
            }
            if let Some(bloom) = &core.bloom {
                tasks.spawn(Self::tend_filter(weak, bloom.clone()));
            }
            #[cfg(feature = "redis")]
            if let Some(space) = core.l2.as_ref().map(|l2| l2.space.clone()) {
                tasks.spawn(async move { space.tend().await });
            }
        }
        // If one panics, all end, and the next call starts them again.
        tasks.join_next().await;
    }

    async fn tend_l1(core: Weak<Self>) {
        let mut swept = Time::now();
        loop {
            tokio::time::sleep(TICK).await;
            let Some(core) = core.upgrade() else { return };
            core.l1.maintain();
            let entries = u32::try_from(core.l1.len()).unwrap_or(u32::MAX);
            if core.l1.awaits_sweep() || Time::now() >= swept + SWEEP_PAUSE_PER_ENTRY * entries {
                core.l1.sweep(core.clock.now()).await;
                swept = Time::now();
            }
        }
    }
}
