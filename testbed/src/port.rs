//! Ports that stay ours while nothing listens on them.

use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;

/// Below the ephemeral ranges of Linux and macOS, so no client socket is handed one of these.
const CANDIDATES: Range<u16> = 12_000..32_000;

/// A TCP port that no other testbed, in any process, picks until this is dropped.
#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) number: u16,
    /// The UDP port of the same number is the lock: it is machine-wide and dies with us.
    _lock: UdpSocket,
}

impl Port {
    pub(crate) fn reserve() -> Self {
        std::iter::repeat_with(|| fastrand::u16(CANDIDATES))
            .take(1_000)
            .find_map(|number| {
                let _lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
                Some(Self { number, _lock })
            })
            .expect("no loopback port could be reserved")
    }
}
