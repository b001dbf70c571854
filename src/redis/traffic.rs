//! What a cache's recent traffic says about its next exchange with Redis.
//!
//! Threads may overwrite each other's updates, which only blurs an estimate.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use super::link::MAX_BYTES_PER_EXCHANGE;

/// A hit in Redis adds 1 and a miss subtracts 9, so the score rises when over 90% are hits.
const MAX_CONFIDENCE: u8 = 128;
const MISS_COST: u8 = 9;
/// Large enough to spread the cost of an exchange, and small enough for several to overlap.
const MAX_BATCH: usize = 64;

/// The first command that a fill sends for its key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FirstCommand {
    /// Read-or-lease, which settles a miss in one exchange.
    Lease,
    /// A plain read, which is cheaper for a hit and costs a miss one more exchange.
    Read,
}

pub(super) struct TrafficEstimate {
    confidence: AtomicU8,
    /// Follows a larger value at once, and smaller ones slowly.
    value_size: AtomicUsize,
    /// The same, but from zero.
    seen_size: AtomicUsize,
}

impl TrafficEstimate {
    /// Values count as large until some have been seen.
    pub(super) fn new() -> Self {
        Self {
            confidence: AtomicU8::new(0),
            value_size: AtomicUsize::new(MAX_BYTES_PER_EXCHANGE / 8),
            seen_size: AtomicUsize::new(0),
        }
    }

    /// A plain read, if most keys have lately been found in Redis.
    pub(super) fn first_command(&self) -> FirstCommand {
        let expects_hits = self.confidence.load(Ordering::Relaxed) > MAX_CONFIDENCE / 2;
        if expects_hits { FirstCommand::Read } else { FirstCommand::Lease }
    }

    /// How many unrelated keys may share an exchange, and so its deadline.
    pub(super) fn batch_size(&self) -> usize {
        (MAX_BYTES_PER_EXCHANGE / self.value_size.load(Ordering::Relaxed)).clamp(1, MAX_BATCH)
    }

    pub(super) fn note_hits(&self, hits: impl Iterator<Item = bool>) {
        // A cache that has only missed so far is no longer of unknown size.
        if self.expected_size() == 0 {
            self.seen_size.fetch_max(1, Ordering::Relaxed);
        }
        let before = self.confidence.load(Ordering::Relaxed);
        let after = hits.fold(before, |confidence, hit| match hit {
            true => (confidence + 1).min(MAX_CONFIDENCE),
            false => confidence.saturating_sub(MISS_COST),
        });
        if after != before {
            self.confidence.store(after, Ordering::Relaxed);
        }
    }

    /// How large the next value may be, going only by those that have been seen.
    pub(super) fn expected_size(&self) -> usize {
        self.seen_size.load(Ordering::Relaxed)
    }

    pub(super) fn note_size(&self, bytes: usize) {
        let least = MAX_BYTES_PER_EXCHANGE / MAX_BATCH;
        for (size, bytes) in [(&self.value_size, bytes.max(least)), (&self.seen_size, bytes)] {
            let before = size.load(Ordering::Relaxed);
            let after = (before - before / 16).max(bytes);
            if after != before {
                size.store(after, Ordering::Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_shrink_at_once_for_a_large_value_and_grow_back_slowly() {
        let traffic = TrafficEstimate::new();
        let after = |count, bytes| {
            (0..count).for_each(|_| traffic.note_size(bytes));
            traffic.batch_size()
        };
        assert_eq!([after(0, 0), after(100, 200), after(1, 1 << 20)], [8, 64, 2]);
        assert_eq!([after(3, 200), after(1, 16 << 20), after(200, 0)], [2, 1, 64]);
    }
}
