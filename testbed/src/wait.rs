//! Waiting for a condition instead of a guessed delay.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// How long the testbed waits for anything. Only a failing test on a busy host spends it.
pub const PATIENCE: Duration = Duration::from_secs(30);

const PAUSE: Duration = Duration::from_millis(5);

/// Polls until `condition` holds, and panics with `what` after [`PATIENCE`].
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let server = testbed::Server::start().await;
/// server.run::<()>(&["SET", "key", "value", "PX", "20"]).await;
/// testbed::eventually("the key expires", || async { server.keys("*").await.is_empty() }).await;
/// # }
/// ```
pub async fn eventually<F: Future<Output = bool>>(what: &str, condition: impl FnMut() -> F) {
    within(PATIENCE, what, condition).await;
}

/// Like [`eventually`], for when the time limit is what the test is about.
pub async fn within<F>(limit: Duration, what: &str, mut condition: impl FnMut() -> F)
where
    F: Future<Output = bool>,
{
    poll(limit, what, || {
        let holds = condition();
        async { holds.await.then_some(()) }
    })
    .await;
}

/// Like [`eventually`], and returns what `probe` found.
pub async fn eventually_some<T, F>(what: &str, probe: impl FnMut() -> F) -> T
where
    F: Future<Output = Option<T>>,
{
    poll(PATIENCE, what, probe).await
}

async fn poll<T, F>(limit: Duration, what: &str, mut probe: impl FnMut() -> F) -> T
where
    F: Future<Output = Option<T>>,
{
    let search = async {
        loop {
            if let Some(found) = probe().await {
                return found;
            }
            sleep(PAUSE).await;
        }
    };
    timeout(limit, search).await.unwrap_or_else(|_| panic!("not within {limit:?}: {what}"))
}
