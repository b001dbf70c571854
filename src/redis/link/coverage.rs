//! Until when a subscriber is known to hear of writes, for each primary.

use crate::clock::Time;

#[derive(Clone)]
pub(in crate::redis) struct Coverage(pub(super) Time);

impl Coverage {
    /// Until then, a write on any primary would be heard.
    pub(in crate::redis) fn everywhere(&self) -> Time {
        self.0
    }

    /// Until then, a write of this Redis key would be heard.
    pub(in crate::redis) fn of(&self, _key: &[u8]) -> Time {
        self.0
    }
}
