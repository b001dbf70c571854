//! Who is waiting for a flight, which decides its place before the origin.
//!
//! A loader that reads the cache waits for another flight. Those waits form a graph, which lets
//! the awaited flight borrow the loader's permit, and turns a cycle into an error at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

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
    /// A first caller or another loader has joined.
    pub(super) grown: Notify,
}

/// A loader that is being polled.
pub(super) struct Running {
    pub(super) permit: Permit,
    /// Held by the one load that has borrowed the permit.
    pub(super) loan: Arc<Semaphore>,
    /// The flights that it is loading for.
    pub(super) serves: Vec<Arc<Demand>>,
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
            let upstream = with_those_waiting(vec![wait.loader.clone()]);
            if upstream
                .iter()
                .flat_map(|loader| &loader.serves)
                .any(|served| Arc::ptr_eq(served, self))
            {
                let message = "a loader asked for a key whose load is waiting for that loader";
                return Err(Error::new(ErrorKind::Cycle, message));
            }
        }
        if first || wait.is_some() {
            self.grown.notify_one();
        }
        Ok(wait)
    }

    /// Zero for a background fill that no one has joined.
    pub(crate) fn callers(&self) -> u64 {
        self.callers.load(Ordering::Acquire)
    }
}

/// The loaders that cannot go on until one of these flights lands.
pub(super) fn blocked_by(demands: &[Arc<Demand>]) -> Vec<Arc<Running>> {
    with_those_waiting(demands.iter().flat_map(|demand| demand.loaders.lock().clone()).collect())
}

fn with_those_waiting(mut unvisited: Vec<Arc<Running>>) -> Vec<Arc<Running>> {
    let (mut found, mut seen) = (Vec::new(), HashSet::default());
    while let Some(loader) = unvisited.pop() {
        if seen.insert(Arc::as_ptr(&loader)) {
            unvisited.extend(loader.serves.iter().flat_map(|demand| demand.loaders.lock().clone()));
            found.push(loader);
        }
    }
    found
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
