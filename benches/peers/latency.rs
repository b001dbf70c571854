//! `cargo bench --bench latency -- --help`

fn main() -> anyhow::Result<()> {
    herdless_benches::latency::main(&herdless_peers::contenders()?, &[])
}
