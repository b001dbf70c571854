//! What services write for themselves, written with care.
//!
//! All three keep moka in front of Redis, use herdless's codec and its 200 ms deadline on Redis
//! commands, and go to the origin when Redis fails. The two that protect the origin also merge
//! callers within a process, jitter their TTLs and remember absence. To invalidate, all
//! three delete the key in Redis and publish it, and every instance drops its copy.

mod direct;
mod logical_expiry;
mod no_protection;
mod polling_lock;
mod tiers;

pub(crate) use direct::Recipe;
pub use logical_expiry::LOGICAL_EXPIRY;
pub use no_protection::NO_PROTECTION;
pub use polling_lock::POLLING_LOCK;
