//! Other Rust caches, as contenders in the benchmarks of herdless.
//!
//! Run `cargo bench --bench NAME` in this directory, with the names and flags of the main ones.

mod amalgam_cache;
mod multi_tier;
mod quick;

use anyhow::{Result, ensure};
use herdless_benches::micro::{self, Rival};
use herdless_benches::{Contender, HERDLESS, baselines};

/// The caches of `hit`, `calls` and `memory`.
pub fn rivals() -> Result<Vec<Rival>> {
    require_throwaway_server()?;
    let peers = [amalgam_cache::rival(), multi_tier::rival(), quick::rival()];
    Ok([&micro::rivals()[..], &peers].concat())
}

/// The caches of `herd` and `latency`.
pub fn contenders() -> Result<Vec<Contender>> {
    require_throwaway_server()?;
    Ok(vec![baselines::POLLING_LOCK, amalgam_cache::CONTENDER, multi_tier::CONTENDER, HERDLESS])
}

/// The peers get no key prefix, which would cost them time on every call.
fn require_throwaway_server() -> Result<()> {
    ensure!(
        !std::env::args().any(|arg| arg.starts_with("--redis-url")),
        "--redis-url cannot be used here: the peers do not keep to a key prefix"
    );
    Ok(())
}
