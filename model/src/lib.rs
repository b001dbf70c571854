//! Runs the library's own flight map, tickets and ledger under shuttle, which picks the schedule.
//!
//! Shuttle may switch threads at every lock and atomic, and treats all atomics as `SeqCst`. An
//! operation of tokio's `Notify` counts as one step. A waiter that is never woken is a deadlock,
//! which fails the model.

#![cfg(test)]

#[allow(dead_code, reason = "the models do not call all that the library does")]
#[path = "../../src/flight.rs"]
mod flight;
mod flights;
mod l1;

/// What the tickets take from the library's module of this name.
mod entry {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub(crate) struct KeyHash(pub(crate) u64);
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
