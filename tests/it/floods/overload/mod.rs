//! A runtime, a Redis or an origin that has more to do than it can.

mod block_on;
mod cold_keys;
mod filter_scans;
mod refused_writes;
