//! Promise 5: the cache itself never floods the origin or stalls its callers.

mod hot_writes;
mod slow_links;
mod tags;
mod writes;
