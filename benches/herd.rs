//! `cargo bench --bench herd -- --help`

use herdless_benches::{HERDLESS, baselines, herd};

fn main() -> anyhow::Result<()> {
    herd::main(&[baselines::POLLING_LOCK, HERDLESS])
}
