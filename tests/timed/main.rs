//! Tests of the default deadlines that keep the processor busy themselves. Beside other tests, a
//! relay or a server that is not given its turn would look frozen, so these run one at a time.

mod slow_links;
#[allow(dead_code, reason = "`it` uses the rest")]
#[path = "../it/support/mod.rs"]
mod support;

use tokio::sync::{Mutex, MutexGuard};

async fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::const_new(());
    TURN.lock().await
}
