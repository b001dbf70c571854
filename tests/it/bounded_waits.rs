//! bounded_waits
