//! L1's maintenance: moka's pending work, and freeing the entries that can never be served again.

use std::sync::Weak;
use std::time::Duration;

use crate::clock::{Clock, Time};
use crate::entry::{AnyKey, AnyValue};
use crate::local::L1;

const PERIOD: Duration = Duration::from_secs(1);
/// A sweep visits every entry, so a large cache sweeps less often.
const PAUSE_PER_ENTRY: Duration = Duration::from_micros(20);

pub(crate) struct Sweeper<K, V> {
    pub(crate) l1: Weak<L1<K, V>>,
    pub(crate) clock: Clock,
}

impl<K: AnyKey, V: AnyValue> Sweeper<K, V> {
    pub(super) fn run(&self) -> impl Future<Output = ()> + use<K, V> {
        let (l1, clock) = (self.l1.clone(), self.clock.clone());
        async move {
            let mut swept = Time::now();
            loop {
                tokio::time::sleep(PERIOD).await;
                let Some(l1) = l1.upgrade() else { return };
                l1.maintain();
                let entries = u32::try_from(l1.len()).unwrap_or(u32::MAX);
                if l1.awaits_sweep() || Time::now() >= swept + PAUSE_PER_ENTRY * entries {
                    l1.sweep(clock.now()).await;
                    swept = Time::now();
                }
            }
        }
    }
}
