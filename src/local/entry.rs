//! What L1 keeps for one key: the content, its deadlines, and the state of its refreshes.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};
use std::time::Duration;

use super::ledger::Seq;
use crate::clock::{AtomicTime, Time};
use crate::entry::{Content, Deadlines, Record};
use crate::policy::refresh_pause;

// What a hit reads comes first, to share a cache line with the key.
#[repr(C)]
pub(crate) struct Entry<V> {
    pub(crate) content: Content<V>,
    /// The end of freshness, or of the shorter lifetime in L1.
    pub(crate) hit_until: Time,
    /// When a read next starts a refresh. Each attempt and each failure moves it on.
    pub(super) refresh_due: AtomicTime,
    /// The entry is known to have been valid at this [`Seq`].
    pub(super) checked: AtomicU64,
    /// The tick in which moka last heard of a read.
    pub(super) reported: AtomicU16,
    failures: AtomicU8,
    load_micros: Option<NonZeroU32>,
    /// Its ticket's number, which no other entry has.
    pub(crate) born: Seq,
    pub(crate) deadlines: Deadlines,
}

/// A record with the terms on which L1 takes it.
pub(crate) struct Admission<V> {
    pub(crate) record: Record<V>,
    pub(crate) weight: Option<u32>,
    pub(crate) hit_until: Time,
    pub(crate) refresh_due: Time,
    /// If this instance loaded it.
    pub(crate) load_time: Option<Duration>,
}

impl<V> Entry<V> {
    pub(super) fn new(admission: &Admission<V>, born: Seq) -> Self {
        let Record { content, deadlines } = &admission.record;
        Self {
            content: content.clone(),
            hit_until: admission.hit_until,
            refresh_due: AtomicTime::new(admission.refresh_due),
            checked: AtomicU64::new(born.0),
            reported: AtomicU16::new(0),
            failures: AtomicU8::new(0),
            load_micros: admission.load_time.map(|took| {
                NonZeroU32::MIN.saturating_add(took.as_micros().try_into().unwrap_or(u32::MAX))
            }),
            born,
            deadlines: *deadlines,
        }
    }

    pub(crate) fn load_time(&self) -> Option<Duration> {
        self.load_micros.map(|micros| Duration::from_micros(u64::from(micros.get() - 1)))
    }

    /// True for one caller each time that a refresh falls due.
    pub(crate) fn claim_refresh(&self, now: Time) -> bool {
        let due = self.refresh_due.get();
        now >= due
            && self
                .refresh_due
                .advance(due, now + refresh_pause(self.failures.load(Ordering::Relaxed)))
    }

    /// Whether the last attempt to replace this entry failed.
    pub(crate) fn is_covering(&self) -> bool {
        self.failures.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn note_failed_fill(&self, now: Time) {
        let failures = self.failures.load(Ordering::Relaxed).saturating_add(1);
        self.failures.store(failures, Ordering::Relaxed);
        self.refresh_due.set(now + refresh_pause(failures));
    }
}
