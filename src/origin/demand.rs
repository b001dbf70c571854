//! Who is waiting for a flight, which decides its place before the origin.
//!
//! A loader that reads the cache waits for another flight. Those waits form a graph, which lets
//! the awaited flight borrow the loader's permit, and turns a cycle into an error at once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use foldhash::HashSet;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::breaker::Circuit;
use super::limit::Permit;
use crate::error::{Error, ErrorKind};

tokio::task_local! {
    /// The load that the current task is running.
    pub(super) static RUNNING: Arc<Running>;
}

#[derive(Default)]
pub(crate) struct Demand {
    callers: AtomicU64,
    loaders: Mutex<Vec<Arc<Running>>>,
    /// How often a first caller or another loader has joined.
    growth: AtomicU64,
    grown: Notify,
}

/// A loader that is being polled.
pub(super) struct Running {
    pub(super) permit: Permit,
    /// Held by the one load that has borrowed the permit.
    pub(super) loan: LazyLock<Arc<Semaphore>>,
    /// The flights that it is loading for.
    pub(super) serves: Vec<Arc<Demand>>,
    /// The circuit whose half-open probe it is.
    pub(super) probes: Option<Arc<Mutex<Circuit>>>,
}

/// All that cannot go on until one of some flights lands.
pub(super) struct Upstream {
    pub(super) loaders: Vec<Arc<Running>>,
    /// Those flights and the loaders' own, each with its growth from before it was looked at.
    flights: Vec<(Arc<Demand>, u64)>,
}

/// One loader's wait for a flight: an edge of the graph, until it is dropped.
pub(crate) struct NestedWait {
    demand: Arc<Demand>,
    loader: Arc<Running>,
}

impl Demand {
    /// Counts the current task among the flight's callers.
    pub(crate) fn add_caller(self: &Arc<Self>) -> Result<Option<NestedWait>, Error> {
        let first = self.callers.fetch_add(1, Ordering::AcqRel) == 0;
        let wait = RUNNING
            .try_with(|loader| NestedWait { demand: self.clone(), loader: loader.clone() })
            .ok();
        if let Some(wait) = &wait {
            // The edge goes in first, so that of two loaders that close a cycle, one sees it.
            self.loaders.lock().push(wait.loader.clone());
            let upstream = Upstream::of(&wait.loader.serves);
            if upstream.flights.iter().any(|(flight, _)| Arc::ptr_eq(flight, self)) {
                let message = "a loader asked for a key whose load is waiting for that loader";
                return Err(Error::new(ErrorKind::Cycle, message));
            }
        }
        if first || wait.is_some() {
            self.growth.fetch_add(1, Ordering::SeqCst);
            self.grown.notify_waiters();
        }
        Ok(wait)
    }

    /// Zero for a background fill that no one has joined.
    pub(crate) fn callers(&self) -> u64 {
        self.callers.load(Ordering::Acquire)
    }
}

impl Upstream {
    pub(super) fn of(demands: &[Arc<Demand>]) -> Self {
        let mut found = Self { loaders: Vec::new(), flights: Vec::new() };
        let (mut unvisited, mut seen) = (demands.to_vec(), HashSet::default());
        while let Some(demand) = unvisited.pop() {
            let growth = demand.growth.load(Ordering::SeqCst);
            for loader in demand.loaders.lock().iter() {
                if seen.insert(Arc::as_ptr(loader)) {
                    unvisited.extend_from_slice(&loader.serves);
                    found.loaders.push(loader.clone());
                }
            }
            found.flights.push((demand, growth));
        }
        found
    }

    /// Ends once there may be more to it. A loader with a permit to lend can join at any distance.
    pub(super) fn grown(&self) -> impl Future<Output = ()> + use<> {
        let grown = |(demand, seen): (Arc<Demand>, u64)| async move {
            let notified = demand.grown.notified();
            if demand.growth.load(Ordering::SeqCst) == seen {
                notified.await;
            }
        };
        let mut flights: FuturesUnordered<_> = self.flights.iter().cloned().map(grown).collect();
        async move {
            if flights.next().await.is_none() {
                std::future::pending().await
            }
        }
    }
}

impl Drop for NestedWait {
    fn drop(&mut self) {
        let mut loaders = self.demand.loaders.lock();
        if let Some(position) = loaders.iter().position(|loader| Arc::ptr_eq(loader, &self.loader))
        {
            loaders.swap_remove(position);
        }
    }
}
