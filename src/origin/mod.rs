//! Calling the loader: the limit and its queue, batches, retries and the circuit breaker.

mod batch;
mod breaker;
mod call;
mod error_filter;
mod limit;
mod load_time;
mod loader;
mod permits;
mod retry;
mod scope;
mod waiters;

pub(crate) use self::batch::BatchLoader;
pub use self::breaker::CircuitBreaker;
pub(crate) use self::call::{Origin, OriginOptions};
pub(crate) use self::loader::{Loader, SharedLoader, boxed};
pub use self::permits::OriginLimit;
pub use self::retry::Retry;
pub(crate) use self::scope::{join, recording_load, run_as};
pub use self::scope::{tracked, untracked};
pub(crate) use self::waiters::{NestedWait, RunningLoad, Waiters};
