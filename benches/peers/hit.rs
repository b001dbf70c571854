//! `cargo bench --bench hit -- --help`

use herdless_benches::micro;

fn main() -> anyhow::Result<()> {
    micro::hit::main(&herdless_peers::rivals()?)
}
