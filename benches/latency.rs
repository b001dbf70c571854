//! `cargo bench --bench latency -- --help`

use herdless_benches::baselines::{LOGICAL_EXPIRY, NO_PROTECTION, POLLING_LOCK};
use herdless_benches::{HERDLESS, HERDLESS_WITH_BLOOM, latency};

fn main() -> anyhow::Result<()> {
    latency::main(&[NO_PROTECTION, POLLING_LOCK, LOGICAL_EXPIRY, HERDLESS], &[HERDLESS_WITH_BLOOM])
}
