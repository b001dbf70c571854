//! Until when a subscriber is known to hear of writes, for each primary.

use super::layout::Layout;
use crate::clock::Time;

#[derive(Clone)]
pub(in crate::redis) struct Coverage {
    until: Layout<Time>,
    everywhere: Time,
}

impl Coverage {
    pub(super) fn new(until: Layout<Time>) -> Self {
        let everywhere = until.primaries().iter().copied().min().unwrap_or(Time::LONG_AGO);
        Self { until, everywhere }
    }

    /// Until then, a write on any primary would be heard.
    pub(in crate::redis) fn everywhere(&self) -> Time {
        self.everywhere
    }

    /// Until then, a write of this Redis key would be heard.
    pub(in crate::redis) fn of(&self, key: &[u8]) -> Time {
        self.until.owner(key).copied().unwrap_or(Time::LONG_AGO)
    }
}
