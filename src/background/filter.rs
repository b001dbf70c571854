//! Rebuilding the Bloom filter: when it falls due, and on request.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::clock::{Clock, Time};
use crate::entry::{AnyKey, AnyValue};
use crate::error::{Error, catch_panic_async};
use crate::guard::Bloom;
use crate::local::L1;
use crate::observe::{Event, Observer};
use crate::policy::refresh_pause;

const POLL: Duration = Duration::from_millis(50);
const LONGEST_REST: Duration = Duration::from_secs(1);

pub(crate) struct FilterRebuilder<K, V> {
    pub(crate) bloom: Arc<Bloom<K>>,
    pub(crate) l1: Arc<L1<K, V>>,
    pub(crate) clock: Clock,
    pub(crate) observer: Arc<Observer<K>>,
}

impl<K: AnyKey, V: AnyValue> FilterRebuilder<K, V> {
    pub(super) async fn run(this: Weak<Self>) {
        let Some(bloom) = this.upgrade().map(|this| this.bloom.clone()) else { return };
        let (mut failures, mut start_at) = (0_u8, None);
        loop {
            let turn = bloom.turn_to_rebuild().await;
            let rebuild_if_time = |this: Arc<Self>| {
                start_at = this.is_due().then(|| start_at.unwrap_or_else(|| this.pick_start()));
                start_at.take_if(|at| *at <= Time::now()).map(|_| this.rebuild())
            };
            let Some(rebuild) = this.upgrade().map(rebuild_if_time) else { return };
            let mut pause = POLL;
            if let Some(rebuild) = rebuild {
                let started = Time::now();
                failures = if rebuild.await.is_ok() { 0 } else { failures.saturating_add(1) };
                let rest = match failures {
                    0 => (bloom.max_age() / 4).min(LONGEST_REST),
                    failures => refresh_pause(failures),
                };
                // However often the link flaps, the origin streams for at most half of the time.
                pause = Time::now().since(started).max(rest);
            }
            drop(turn);
            tokio::time::sleep(pause).await;
        }
    }

    /// Only once subscribed, or an announcement could fall between the stream and the subscription.
    fn is_due(&self) -> bool {
        let now = self.clock.now();
        now < self.l1.heard_until() && self.bloom.is_due(now)
    }

    /// A cache without Redis has no peers to keep apart from.
    fn pick_start(&self) -> Time {
        let share = if self.l1.heard_until() == Time::NEVER { 0.0 } else { fastrand::f64() };
        Time::now() + self.bloom.longest_delay().mul_f64(share)
    }

    pub(crate) async fn rebuild_now(&self) -> Result<(), Error> {
        let _turn = self.bloom.turn_to_rebuild().await;
        self.rebuild().await
    }

    /// The future does not keep the cache alive, since the stream may take long.
    fn rebuild(&self) -> impl Future<Output = Result<(), Error>> + use<K, V> {
        let (bloom, observer) = (self.bloom.clone(), self.observer.clone());
        let (now, hash) = (self.clock.now(), self.l1.hasher());
        async move {
            let stream =
                catch_panic_async("the Bloom filter's key stream", bloom.rebuild(now, hash));
            let rebuilt = stream.await.and_then(|rebuilt| rebuilt);
            rebuilt
                .inspect_err(|it| observer.emit(Event::FilterRebuildFailed { error: it.clone() }))
        }
    }
}
