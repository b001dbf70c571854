//! avalanche
