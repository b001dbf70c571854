//! The open loop: a request goes out when it is due, and is timed from then.
//!
//! A closed loop waits for each answer, so it sends least when the system is slowest and hides the
//! very tail that it is meant to show.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

/// One read or write.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// When it is due, from the start of the run.
    pub due: Duration,
    /// The instance that receives it.
    pub instance: usize,
    /// What it asks for.
    pub key: u64,
}

/// Runs `call` in a task of its own for each request, and waits for all of them.
///
/// `record` gets each result, with the time from when the request was due until it was answered.
pub async fn generate<F: Future + Send + 'static>(
    requests: Arc<[Request]>,
    start: Instant,
    call: impl Fn(Request) -> F + Send + 'static,
    record: impl Fn(Request, Duration, F::Output) + Send + Sync + 'static,
) -> Result<()> {
    let (runtime, record) = (Handle::current(), Arc::new(record));
    // On a thread of its own, since tokio's timers are only good to a millisecond.
    let pacer = tokio::task::spawn_blocking(move || {
        let tasks = TaskTracker::new();
        for &request in requests.iter() {
            let due = start + request.due;
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let (answer, record) = (call(request), record.clone());
            let timed = async move {
                let answer = answer.await;
                record(request, due.elapsed(), answer);
            };
            tasks.spawn_on(timed, &runtime);
        }
        tasks
    });
    let tasks = pacer.await?;
    tasks.close();
    tasks.wait().await;
    Ok(())
}
