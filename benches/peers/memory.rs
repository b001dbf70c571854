//! `cargo bench --bench memory -- --help`

use std::alloc::System;

use herdless_benches::micro;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn main() -> anyhow::Result<()> {
    micro::memory::main(&herdless_peers::rivals()?, ALLOCATOR)
}
