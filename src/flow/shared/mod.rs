//! The steps of reads, fills and writes that talk to Redis. [`fill`](super::fill) orders a fill's.

mod claim;
mod commit;
pub(super) mod eager;
mod lobby;
mod read;
mod signals;
mod write;

pub(super) use self::claim::{SharedFill, poll_pauses};
use self::lobby::Lobby;

#[derive(Default)]
pub(super) struct Lobbies {
    pub(super) claims: Lobby,
    commits: Lobby,
}
