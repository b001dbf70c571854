//! Reads that race a write, a reload or a failover.
