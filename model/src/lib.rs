//! Runs the library's own flight map, L1 and watches under shuttle, which picks the schedule.
//!
//! Shuttle may switch threads at every lock and atomic, and treats all atomics as `SeqCst`. An
//! operation of tokio's `Notify` counts as one step. A waiter that is never woken is a deadlock,
//! which fails the model.

#![cfg(test)]
#![allow(dead_code, unused_imports, reason = "the models do not call all that the library does")]

#[path = "../../src/clock.rs"]
mod clock;
#[path = "../../src/entry.rs"]
mod entry;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/flight.rs"]
mod flight;
#[path = "../../src/freshness.rs"]
mod freshness;
#[path = "../../src/inputs/mod.rs"]
mod inputs;
mod local;
#[path = "../../src/plan.rs"]
mod plan;
#[path = "../../src/policy.rs"]
mod policy;
#[path = "../../src/protocol.rs"]
mod protocol;

mod models {
    mod flights;
    mod l1;
}

/// Tries every schedule.
fn exhaust(model: fn()) {
    let scheduler = shuttle::scheduler::DfsScheduler::new(None, false);
    println!("{} schedules", shuttle::Runner::new(scheduler, config()).run(model));
}

/// For a model with too many: uniform schedules, then ones that aim at bugs of up to three switches.
fn sample(model: fn()) {
    use shuttle::scheduler::{PctScheduler, RandomScheduler};
    let schedules = std::env::var("MODEL_SCHEDULES").map_or(2_000, |it| it.parse().unwrap());
    shuttle::Runner::new(RandomScheduler::new(schedules), config()).run(model);
    shuttle::Runner::new(PctScheduler::new(3, schedules), config()).run(model);
}

fn config() -> shuttle::Config {
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 18;
    config.silence_warnings = true;
    config
}
