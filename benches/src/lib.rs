//! What the benchmarks share: an origin, the caches that compete in front of it, and workloads.
//!
//! To measure another cache, implement [`Instance`], name it in a [`Contender`], and pass that to
//! [`latency::main`] or [`herd::main`] beside the others.

#![warn(missing_docs)]

pub mod baselines;
pub mod cli;
pub mod herd;
pub mod latency;
pub mod micro;
pub mod report;

mod backend;
mod contender;
mod origin;
mod subject;

pub use backend::Backend;
pub use contender::{Answer, Contender, Fleet, Instance, Setup, Starting};
pub use origin::{Item, Origin, OriginOptions};
pub use subject::{HERDLESS, HERDLESS_WITH_BLOOM};
