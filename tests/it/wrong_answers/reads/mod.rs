//! Reads that race a write, a reload or a failover.

mod joining;
mod reload;
mod rollback;
mod spelling;
