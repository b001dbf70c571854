//! The one seam to Redis. A cache without Redis has no [`Remote`].
//!
//! Without the `redis` feature these types have no values, so the code that uses them compiles
//! unchanged and never runs.

#[cfg(not(feature = "redis"))]
mod disabled;

#[cfg(not(feature = "redis"))]
pub(crate) use self::disabled::{RedisEntry, RedisOptions, Remote, ShardId};
#[cfg(feature = "redis")]
pub(crate) use crate::redis::{RedisEntry, RedisOptions, Remote, ShardId};
