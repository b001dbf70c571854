//! The callers: random reads, writes and cancellations on every instance.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{interval, timeout};

use super::caller::Caller;
use super::calls::Call;
use super::fleet::{Fleet, INSTANCES};
use crate::support::ms;

/// Enough that those who wait for a dead holder's lease do not bring the rest to a halt.
const CALLERS_PER_INSTANCE: usize = 48;
/// Calls that a caller makes between two looks at its pace.
const BURST: u32 = 4;

#[derive(Default)]
struct Progress {
    operations: AtomicU64,
    stopped: AtomicBool,
}

pub(super) struct Workload {
    progress: Arc<Progress>,
    callers: JoinSet<()>,
}

impl Workload {
    /// `rate` is the most calls a second, by all callers together.
    pub(super) fn start(fleet: &Fleet, rate: Option<u32>, rng: &mut Rng) -> Self {
        let progress = Arc::<Progress>::default();
        let callers = INSTANCES * CALLERS_PER_INSTANCE;
        let pace = rate.map(|rate| ms(1_000) * BURST * callers as u32 / rate);
        let start = |number| {
            run(Caller::new(fleet, number % INSTANCES), rng.fork(), pace, progress.clone())
        };
        Self { callers: (0..callers).map(start).collect(), progress }
    }

    pub(super) fn operations(&self) -> u64 {
        self.progress.operations.load(Relaxed)
    }

    /// Returns the number of calls that were made.
    pub(super) async fn stop(self) -> u64 {
        self.progress.stopped.store(true, Relaxed);
        timeout(testbed::PATIENCE, self.callers.join_all()).await.expect("every call ends");
        self.progress.operations.load(Relaxed)
    }
}

async fn run(caller: Caller, mut rng: Rng, pace: Option<Duration>, progress: Arc<Progress>) {
    let mut ticks = pace.map(interval);
    while !progress.stopped.load(Relaxed) {
        if let Some(ticks) = &mut ticks {
            ticks.tick().await;
        }
        tokio::task::yield_now().await;
        for _ in 0..BURST {
            caller.call(&mut rng).await;
            progress.operations.fetch_add(1, Relaxed);
        }
    }
    caller.stop_all_warming();
}

/// Has every instance read this many keys.
pub(super) async fn read_first(keys: u64, fleet: &Fleet) {
    for instance in 0..INSTANCES {
        Caller::new(fleet, instance).read_batch(Call::GetEach, (0..keys).collect()).await;
    }
}
