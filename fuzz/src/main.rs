//! Feeds arbitrary bytes to everything that reads from Redis or from the channel.
//!
//! The first byte picks the decoder. A panic, a stack overflow, a hang, a reading that does not
//! write back the same, and allocation out of proportion to the input are all failures.

#![no_main]

#[allow(dead_code)]
#[path = "../../src/clock.rs"]
mod clock;
#[allow(dead_code)]
#[path = "../../src/codec/mod.rs"]
mod codec;
#[allow(dead_code)]
#[path = "../../src/entry.rs"]
mod entry;
#[allow(dead_code)]
#[path = "../../src/error.rs"]
mod error;
#[allow(dead_code)]
#[path = "../../src/freshness.rs"]
mod freshness;
#[allow(dead_code, unused_imports)]
#[path = "../../src/inputs/mod.rs"]
mod inputs;
mod redis;

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let region = Region::new(ALLOCATOR);
    match choice {
        b'k' => redis::key(bytes),
        b'n' => redis::notice(bytes),
        b'e' => redis::envelope(bytes),
        _ => redis::payload(choice, bytes),
    }
    // An honest byte can stand for a whole map node, and LZ4 can give up to the size limit.
    let allowed = (1 << 20) + 1024 * (bytes.len() + redis::MAX_VALUE_SIZE);
    let allocated = region.change().bytes_allocated;
    assert!(allocated <= allowed, "{} bytes made it allocate {allocated}", bytes.len());
});
