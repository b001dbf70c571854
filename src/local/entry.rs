//! What L1 keeps for one key: the content, its deadlines, and the state of its refreshes.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};
use std::time::Duration;

use crate::clock::{AtomicTime, Time};
use crate::entry::{Admission, Content, Deadlines, Provenance, Record, Seq};
use crate::freshness::Evidence;
use crate::plan::Stored;
use crate::policy::refresh_pause;

// What a hit reads comes first, to share a cache line with the key.
#[repr(C)]
pub(super) struct Entry<V> {
    pub(super) content: Content<V>,
    /// The end of freshness, or of the shorter lifetime in L1.
    pub(super) hit_until: Time,
    /// When a read next starts a refresh. Each attempt and each failure moves it on.
    pub(super) refresh_due: AtomicTime,
    /// The entry is known to have been valid at this [`Seq`].
    pub(super) checked: AtomicU64,
    pub(super) provenance: Provenance,
    /// The tick in which moka last heard of a read.
    pub(super) reported: AtomicU16,
    failures: AtomicU8,
    load_micros: Option<NonZeroU32>,
    /// Its ticket's number, which no other entry has.
    pub(super) ticket: Seq,
    pub(super) deadlines: Deadlines,
}

impl<V> Entry<V> {
    pub(super) fn new(admission: &Admission<V>, ticket: Seq) -> Self {
        let Record { content, deadlines, provenance } = &admission.record;
        let refresh_due = match admission.failures {
            0 => admission.refresh_due,
            failures => deadlines.loaded_at + refresh_pause(failures),
        };
        Self {
            content: content.clone(),
            hit_until: admission.hit_until,
            refresh_due: AtomicTime::new(refresh_due),
            checked: AtomicU64::new(ticket.0),
            provenance: provenance.clone(),
            reported: AtomicU16::new(0),
            failures: AtomicU8::new(admission.failures),
            load_micros: admission.load_time.map(|took| {
                NonZeroU32::MIN.saturating_add(took.as_micros().try_into().unwrap_or(u32::MAX))
            }),
            ticket,
            deadlines: *deadlines,
        }
    }

    pub(super) fn snapshot(&self, evidence: Evidence) -> Stored<V> {
        let micros = self.load_micros.map(|micros| u64::from(micros.get() - 1));
        Stored {
            record: Record {
                content: self.content.clone(),
                deadlines: self.deadlines,
                provenance: self.provenance.clone(),
            },
            ticket: self.ticket,
            hit_until: self.hit_until,
            load_time: micros.map(Duration::from_micros),
            failures: self.failures.load(Ordering::Relaxed),
            evidence,
        }
    }

    /// True for one caller each time that a refresh falls due.
    pub(super) fn claim_refresh(&self, now: Time) -> bool {
        let due = self.refresh_due.get();
        now >= due
            && self
                .refresh_due
                .advance(due, now + refresh_pause(self.failures.load(Ordering::Relaxed)))
    }

    pub(super) fn note_failed_fill(&self, now: Time) {
        let failures = self.failures.load(Ordering::Relaxed).saturating_add(1);
        self.failures.store(failures, Ordering::Relaxed);
        self.refresh_due.set(now + refresh_pause(failures));
    }
}
