//! A cache that keeps a database standing.
