//! Rebuilding the Bloom filter: when it falls due, and on request.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::upkeep::TICK;
use super::{AnyKey, AnyValue, Core};
use crate::clock::Time;
use crate::error::{Error, catch_panic_async};
use crate::guard::Bloom;
use crate::observe::Event;
use crate::policy::refresh_pause;

const FILTER_POLL: Duration = Duration::from_millis(50);

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(super) async fn tend_filter(weak: Weak<Self>, bloom: Arc<Bloom<K>>) {
        let mut failures = 0_u8;
        loop {
            let turn = bloom.turn_to_rebuild().await;
            let Some(core) = weak.upgrade() else { return };
            let now = core.clock.now();
            // Subscribed before streaming, or an announcement could fall between the two.
            let rebuild = (core.l1.is_live(now) && bloom.is_due(now))
                .then(|| core.stream_into(bloom.clone()));
            drop(core);
            let mut pause = FILTER_POLL;
            if let Some(rebuild) = rebuild {
                let started = Time::now();
                failures = if rebuild.await.is_ok() { 0 } else { failures.saturating_add(1) };
                // However often the link flaps, the origin streams for at most half of the time.
                let rest = if failures == 0 {
                    (bloom.max_age() / 4).min(TICK)
                } else {
                    refresh_pause(failures)
                };
                pause = Time::now().since(started).max(rest);
            }
            drop(turn);
            tokio::time::sleep(pause).await;
        }
    }

    /// The future does not keep the cache alive, since the stream may take long.
    fn stream_into(
        &self,
        bloom: Arc<Bloom<K>>,
    ) -> impl Future<Output = Result<(), Error>> + use<K, V> {
        let (now, hash, observer) = (self.clock.now(), self.l1.hasher(), self.observer.clone());
        async move {
            let rebuilt =
                catch_panic_async("the Bloom filter's key stream", bloom.rebuild(now, hash))
                    .await
                    .and_then(|rebuilt| rebuilt);
            rebuilt.inspect_err(|error| {
                observer.emit(Event::FilterRebuildFailed { error: error.clone() })
            })
        }
    }

    pub(crate) async fn rebuild_filter(self: &Arc<Self>) -> Result<(), Error> {
        let bloom = self
            .bloom
            .as_ref()
            .ok_or_else(|| Error::option("bloom_filter", "is not set on this cache"))?;
        let _turn = bloom.turn_to_rebuild().await;
        self.start()?;
        // With Redis down the filter is built all the same, and rebuilt when the link is back.
        let _ = self.ready().await;
        self.stream_into(bloom.clone()).await
    }
}
