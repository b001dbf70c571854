//! What the released version stored in Redis, and what it can read.
