//! Every public call but a plain hit, on small and large inputs.

mod batches;
mod local;
mod nested;
mod remote;
mod tags;

use anyhow::Result;

use super::Rival;
use super::suite::Suite;
use crate::cli::Shared;

const CAPACITY: u64 = 10_000;
const SMALL: usize = 100;
const VALUE_SIZES: [(usize, &str); 3] = [(SMALL, "100B"), (10_000, "10kB"), (1_000_000, "1MB")];

/// Runs the benchmark as the command line says. The rivals take part in the `local` rows.
pub fn main(rivals: &[Rival]) -> Result<()> {
    Suite::main("calls", rivals, Shared::runtime, async |suite| {
        local::run(suite).await?;
        remote::run(suite).await?;
        batches::run(suite).await?;
        nested::run(suite).await?;
        tags::run(suite).await
    })
}

/// As many entries as fit in 100 MB, up to the usual capacity.
fn capacity_for(value_size: usize) -> u64 {
    CAPACITY.min(100_000_000 / value_size as u64)
}
