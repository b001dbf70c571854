//! Delivering once a message that arrives from every primary of a cluster.
//!
//! Each connection counts its copies of a message, and a copy is new when its count passes every
//! other's. So the same bytes published twice are delivered twice, even if some copies are dropped.
//! A copy that comes after its record was forgotten is delivered again, which does no harm.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use sha1_smol::{Digest, Sha1};

/// From the last delivery. A connection that lags by more gives no coverage anyway.
const REMEMBER_FOR: Duration = Duration::from_secs(2);
const MAX_RECORDS: usize = 200_000;

#[derive(Default)]
pub(super) struct Duplicates {
    records: HashMap<Digest, Record>,
    next_sweep: Option<Instant>,
}

#[derive(Default)]
struct Record {
    expires: Option<Instant>,
    delivered: u64,
    copies: HashMap<u64, u64>,
}

impl Duplicates {
    pub(super) fn is_new(
        &mut self,
        connection: u64,
        channel: &[u8],
        message: &[u8],
        now: Instant,
    ) -> bool {
        let later = Some(now + REMEMBER_FOR);
        if self.next_sweep <= Some(now) || self.records.len() >= MAX_RECORDS {
            let keeps = self.records.len() < MAX_RECORDS;
            self.records.retain(|_, record| keeps && Some(now) < record.expires);
            self.records.shrink_to_fit();
            self.next_sweep = later;
        }
        let mut hash = Sha1::from(channel.len().to_le_bytes());
        hash.update(channel);
        hash.update(message);
        let record = self.records.entry(hash.digest()).or_default();
        if record.expires <= Some(now) {
            *record = Record::default();
        }
        let copies = record.copies.entry(connection).or_default();
        *copies += 1;
        let is_new = *copies > record.delivered;
        if is_new {
            (record.delivered, record.expires) = (*copies, later);
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

        /// Connection 0 is on the publishing node. The others lose some copies, in any order.
        #[test]
        fn each_publication_is_delivered_once(
            (published, arrivals) in (1..6_usize).prop_flat_map(|published| {
                let copies = (0..=published, 0..=published).prop_flat_map(move |(one, two)| {
                    Just([vec![0_u64; published], vec![1; one], vec![2; two]].concat()).prop_shuffle()
                });
                (Just(published), copies)
            }),
        ) {
            let (mut duplicates, now) = (Duplicates::default(), Instant::now());
            let new = arrivals.iter().filter(|from| duplicates.is_new(**from, b"c", b"m", now));
            prop_assert_eq!(new.count(), published);
        }
    }

    #[test]
    fn records_are_forgotten_by_age_and_by_number() {
        let (mut duplicates, now) = (Duplicates::default(), Instant::now());
        assert!(duplicates.is_new(0, b"c", b"m", now));
        assert!(duplicates.is_new(1, b"cm", b"", now));
        assert!(!duplicates.is_new(1, b"c", b"m", now));
        assert!(duplicates.is_new(2, b"c", b"m", now + REMEMBER_FOR));
        assert_eq!(duplicates.records.len(), 1);
        for number in 0..=MAX_RECORDS {
            assert!(duplicates.is_new(0, b"c", &number.to_le_bytes(), now + REMEMBER_FOR));
        }
        assert!(duplicates.records.len() < MAX_RECORDS);
    }
}
