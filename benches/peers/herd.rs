//! `cargo bench --bench herd -- --help`

fn main() -> anyhow::Result<()> {
    herdless_benches::herd::main(&herdless_peers::contenders()?)
}
