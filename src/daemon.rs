//! A background task that starts on first use, outlives no owner, and survives its runtime.
//!
//! A handle may be built outside any runtime, or kept in a static while runtimes come and go. So
//! whoever needs the task asks for it, and starts it again if it is gone or nothing polls it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::runtime::{Handle, Id};
use tokio_util::task::AbortOnDropHandle;

use crate::clock::{AtomicTime, Time};
use crate::error::{Error, ErrorKind};

const PULSE: Duration = Duration::from_secs(1);
const STALLED_AFTER: Duration = Duration::from_secs(2);

/// `S` is the state that lives and dies with one run of the task.
pub(crate) struct Daemon<S>(RwLock<Option<Run<S>>>);

struct Run<S> {
    state: S,
    task: AbortOnDropHandle<()>,
    runtime: Id,
    pulse: Arc<AtomicTime>,
}

impl<S> Run<S> {
    fn serves(&self, runtime: &Handle) -> bool {
        // A stall in the caller's own runtime is not cured by starting again in it.
        !self.task.is_finished()
            && (self.runtime == runtime.id() || Time::now() < self.pulse.get() + STALLED_AFTER)
    }
}

impl<S: Clone> Daemon<S> {
    pub(crate) fn new() -> Self {
        Self(RwLock::new(None))
    }

    /// Starts the task in the caller's runtime, unless it is running.
    pub(crate) fn ensure<F>(&self, runtime: &Handle, start: impl FnOnce() -> (S, F))
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let running = |slot: &Option<Run<S>>| slot.as_ref().is_some_and(|run| run.serves(runtime));
        if running(&self.0.read()) {
            return;
        }
        let mut slot = self.0.write();
        if running(&slot) {
            return;
        }
        let (state, work) = start();
        let pulse = Arc::new(AtomicTime::new(Time::now()));
        let task = AbortOnDropHandle::new(runtime.spawn(with_pulse(work, pulse.clone())));
        let ended = slot.replace(Run { state, task, runtime: runtime.id(), pulse });
        drop(slot);
        drop(ended);
    }

    pub(crate) fn current(&self) -> Option<S> {
        self.0.read().as_ref().map(|run| run.state.clone())
    }

    pub(crate) fn stop(&self) {
        let ended = self.0.write().take();
        drop(ended);
    }
}

async fn with_pulse(work: impl Future<Output = ()>, pulse: Arc<AtomicTime>) {
    let beat = async {
        loop {
            pulse.set(Time::now());
            tokio::time::sleep(PULSE).await;
        }
    };
    tokio::select! { () = work => {}, () = beat => {} }
}

pub(crate) fn runtime() -> Result<Handle, Error> {
    Handle::try_current().map_err(|_| {
        Error::new(ErrorKind::Runtime, "this call needs a tokio runtime, and there is none")
    })
}
