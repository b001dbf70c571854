//! Who is waiting for a flight, which decides its place in the origin's queue.
//!
//! A loader that reads a cache waits for another flight. Those waits form a graph, which lets the
//! awaited flight borrow the loader's permit, and turns a cycle into an error at once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use foldhash::HashSet;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::breaker::Circuit;
use super::permits::Permit;
use crate::error::{Error, ErrorKind};

tokio::task_local! {
    /// The load that the current task is running.
    static RUNNING: Arc<Running>;
}

/// The callers of one flight.
#[derive(Default)]
pub(crate) struct Waiters {
    callers: AtomicU64,
    /// Those callers that are loaders themselves.
    loaders: Mutex<Vec<Arc<Running>>>,
    /// How often a first caller or another loader has joined.
    changes: AtomicU64,
    changed: Notify,
}

/// A loader, or a `Singleflight`'s work, that is being polled.
pub(crate) struct Running {
    pub(super) permit: Option<Permit>,
    /// Held by the one load that has borrowed the permit.
    pub(super) loan: LazyLock<Arc<Semaphore>>,
    /// The flights that it is loading for.
    serves: Vec<Arc<Waiters>>,
    /// The circuit whose half-open probe it is.
    pub(super) probes: Option<Arc<Mutex<Circuit>>>,
}

/// The loaders that wait for some flights, directly or through other flights.
pub(super) struct Upstream {
    pub(super) loaders: Vec<Arc<Running>>,
    /// Those flights and the loaders' own, each with its count of changes from before it was read.
    flights: Vec<(Arc<Waiters>, u64)>,
}

/// One loader's wait for a flight: an edge of the graph, until it is dropped.
pub(crate) struct NestedWait {
    waiters: Arc<Waiters>,
    loader: Arc<Running>,
}

impl Running {
    pub(super) fn new(
        serves: &[Arc<Waiters>],
        permit: Option<Permit>,
        probes: Option<Arc<Mutex<Circuit>>>,
    ) -> Arc<Self> {
        let loan = LazyLock::new((|| Arc::new(Semaphore::new(1))) as fn() -> _);
        Arc::new(Self { permit, loan, serves: serves.to_vec(), probes })
    }

    /// Work that holds no permit.
    pub(crate) fn unlimited(serves: Arc<Waiters>) -> Arc<Self> {
        Self::new(&[serves], None, None)
    }

    /// Runs `work` as this load, so that the flights which it waits for know of it.
    pub(crate) fn scope<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        RUNNING.scope(self, work)
    }
}

impl Waiters {
    /// Counts the current task among the flight's callers.
    pub(crate) fn add_caller(self: &Arc<Self>) -> Result<Option<NestedWait>, Error> {
        let first = self.callers.fetch_add(1, Ordering::AcqRel) == 0;
        let wait = RUNNING
            .try_with(|loader| NestedWait { waiters: self.clone(), loader: loader.clone() })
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
            self.changes.fetch_add(1, Ordering::SeqCst);
            self.changed.notify_waiters();
        }
        Ok(wait)
    }

    /// Zero for a background fill that no one has joined.
    pub(crate) fn callers(&self) -> u64 {
        self.callers.load(Ordering::Acquire)
    }
}

impl Upstream {
    pub(super) fn of(flights: &[Arc<Waiters>]) -> Self {
        let mut found = Self { loaders: Vec::new(), flights: Vec::new() };
        let (mut unvisited, mut seen) = (flights.to_vec(), HashSet::default());
        while let Some(waiters) = unvisited.pop() {
            let changes = waiters.changes.load(Ordering::SeqCst);
            for loader in waiters.loaders.lock().iter() {
                if seen.insert(Arc::as_ptr(loader)) {
                    unvisited.extend_from_slice(&loader.serves);
                    found.loaders.push(loader.clone());
                }
            }
            found.flights.push((waiters, changes));
        }
        found
    }

    /// Ends when another caller may have joined one of the flights, perhaps with a permit to lend.
    pub(super) fn changed(&self) -> impl Future<Output = ()> + use<> {
        let changed = |(waiters, seen): (Arc<Waiters>, u64)| async move {
            let notified = waiters.changed.notified();
            if waiters.changes.load(Ordering::SeqCst) == seen {
                notified.await;
            }
        };
        let mut flights: FuturesUnordered<_> = self.flights.iter().cloned().map(changed).collect();
        async move {
            if flights.next().await.is_none() {
                std::future::pending().await
            }
        }
    }
}

impl Drop for NestedWait {
    fn drop(&mut self) {
        let mut loaders = self.waiters.loaders.lock();
        if let Some(position) = loaders.iter().position(|loader| Arc::ptr_eq(loader, &self.loader))
        {
            loaders.swap_remove(position);
        }
    }
}
