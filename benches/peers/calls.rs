//! `cargo bench --bench calls -- --help`

use herdless_benches::micro;

fn main() -> anyhow::Result<()> {
    micro::calls::main(&herdless_peers::rivals()?)
}
