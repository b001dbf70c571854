//! One key's entry in Redis, as a fill knows it from one step to the next.

use super::envelope::Contents;
use super::keys::Address;
use super::lease::Lease;
use super::waiting::Holder;

/// Dropping it releases the lease.
pub(crate) struct RedisEntry {
    pub(super) address: Address,
    pub(super) lease: Option<Lease>,
    /// The value that the lease has left readable.
    pub(super) old_value: Option<Contents>,
    /// The peer's lease that the last claim found.
    pub(super) holder: Option<Holder>,
    /// How many claims in a row have found the entry changing.
    pub(super) restarts: u8,
}

impl RedisEntry {
    pub(super) fn new(address: Address) -> Self {
        Self { address, lease: None, old_value: None, holder: None, restarts: 0 }
    }
}
