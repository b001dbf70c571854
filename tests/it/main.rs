//! Every integration test, in one binary. Those that need Redis start a real server on loopback.

mod support;

// The six promises.
mod one_load;

// Defences against breakdown, penetration and avalanche.

// Batches, tags and data.

// Production topologies, and proof under faults.

// Stats, events and metrics.
