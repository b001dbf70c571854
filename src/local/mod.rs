//! The in-process tier: moka, the read index, and the tickets and ledger that fence them.

mod doorkeeper;
mod entry;
mod index;
mod l1;
mod ledger;
mod tickets;

pub(crate) use self::index::Capacity;
pub(crate) use self::l1::L1;
pub(crate) use self::tickets::Ticket;
