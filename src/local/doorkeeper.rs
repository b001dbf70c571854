//! Keeps keys that are asked for only once out of a full L1, as TinyLFU's doorkeeper does.
//!
//! moka would nearly always reject them, but only after the work of an insert and an eviction.

use fastbloom::BloomFilter;
use parking_lot::Mutex;

use crate::entry::KeyHash;

/// Keys remembered for each entry. After as many reads, moka too forgets a key that it saw once.
const KEYS_PER_ENTRY: usize = 10;
const FEWEST_KEYS: usize = 1_000;
/// A new key that is taken for a known one is merely left to moka.
const FALSE_POSITIVE_RATE: f64 = 0.05;

/// It takes no memory until it is first asked.
#[derive(Default)]
pub(super) struct Doorkeeper(Mutex<Option<Memory>>);

struct Memory {
    keys: BloomFilter,
    room: usize,
}

impl Doorkeeper {
    /// True if this key has not come lately. It is known from then on.
    pub(super) fn is_first_visit(&self, hash: KeyHash, entries: impl FnOnce() -> usize) -> bool {
        // Letting the key in is better than waiting.
        let Some(mut memory) = self.0.try_lock() else { return false };
        memory.take_if(|memory| memory.room == 0);
        let memory = memory.get_or_insert_with(|| {
            let room = entries().saturating_mul(KEYS_PER_ENTRY).max(FEWEST_KEYS);
            Memory {
                keys: BloomFilter::with_false_pos(FALSE_POSITIVE_RATE).expected_items(room),
                room,
            }
        });
        let is_first_visit = !memory.keys.insert_hash(hash.0);
        memory.room -= usize::from(is_first_visit);
        is_first_visit
    }
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use foldhash::quality::FixedState;

    use super::*;

    #[test]
    fn a_key_is_known_on_its_second_visit_until_ten_times_the_entries_have_come() {
        let doorkeeper = Doorkeeper::default();
        let first_visits = |keys: std::ops::Range<u64>| {
            let hashes = keys.map(|key| KeyHash(FixedState::default().hash_one(key)));
            hashes.filter(|hash| doorkeeper.is_first_visit(*hash, || 1_000)).count()
        };
        assert!(first_visits(0..9_000) > 8_550);
        assert_eq!(first_visits(0..9_000), 0);
        assert!(first_visits(9_000..12_000) > 2_700);
        assert!(first_visits(0..1_000) > 950);
    }
}
