//! Delivering once a message that arrives from every primary of a cluster.
//!
//! Each connection counts its copies of a message, and a copy is new when its count passes every
//! other's. So the same bytes published twice are delivered twice, even if some copies are dropped.
//! A copy that cannot be counted is delivered again, which does no harm.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use sha1_smol::{Digest, Sha1};

/// From the latest copy. A connection that lags by more is closed, under default options.
const REMEMBER_FOR: Duration = Duration::from_secs(5);
const MAX_RECORDS: usize = 100_000;

/// The connection that brought a copy, and since when it has heard that channel.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub(super) connection: u64,
    pub(super) since: Instant,
}

#[derive(Default)]
pub(super) struct Duplicates {
    records: HashMap<Digest, Record>,
    next_sweep: Option<Instant>,
}

struct Record {
    first: Instant,
    latest: Instant,
    delivered: u64,
    copies: HashMap<u64, u64>,
}

impl Duplicates {
    pub(super) fn is_new(
        &mut self,
        source: Source,
        channel: &[u8],
        message: &[u8],
        now: Instant,
    ) -> bool {
        let is_full = self.records.len() >= MAX_RECORDS;
        if is_full || self.next_sweep <= Some(now) {
            self.records.retain(|_, record| !is_full && now < record.latest + REMEMBER_FOR);
            self.records.shrink_to_fit();
            self.next_sweep = Some(now + REMEMBER_FOR);
        }
        let mut hash = Sha1::from(channel.len().to_le_bytes());
        hash.update(channel);
        hash.update(message);
        let empty = Record { first: now, latest: now, delivered: 0, copies: HashMap::default() };
        let record = self.records.entry(hash.digest()).or_insert(empty);
        record.latest = now;
        // It missed the first copies, so its count would hide a new one behind them.
        if record.first < source.since {
            return true;
        }
        let copies = record.copies.entry(source.connection).or_default();
        *copies += 1;
        let is_new = *copies > record.delivered;
        record.delivered = record.delivered.max(*copies);
        is_new
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn from(connection: u64, since: Instant) -> Source {
        Source { connection, since }
    }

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
            let new = arrivals.iter().filter(|it| duplicates.is_new(from(**it, now), b"c", b"m", now));
            prop_assert_eq!(new.count(), published);
        }
    }

    #[test]
    fn a_connection_that_subscribed_after_the_first_copy_is_always_believed() {
        let (mut duplicates, now) = (Duplicates::default(), Instant::now());
        let later = now + Duration::from_secs(1);
        assert!(duplicates.is_new(from(0, now), b"c", b"m", now));
        assert!(duplicates.is_new(from(1, later), b"c", b"m", later));
    }

    #[test]
    fn records_are_forgotten_by_age_and_by_number() {
        let (mut duplicates, now) = (Duplicates::default(), Instant::now());
        assert!(duplicates.is_new(from(0, now), b"c", b"m", now));
        assert!(duplicates.is_new(from(1, now), b"cm", b"", now));
        assert!(!duplicates.is_new(from(1, now), b"c", b"m", now));
        assert!(duplicates.is_new(from(2, now), b"c", b"m", now + REMEMBER_FOR));
        assert_eq!(duplicates.records.len(), 1);
        for number in 0..=MAX_RECORDS {
            assert!(duplicates.is_new(
                from(0, now),
                b"c",
                &number.to_le_bytes(),
                now + REMEMBER_FOR
            ));
        }
        assert!(duplicates.records.len() < MAX_RECORDS);
    }
}
