//! Models of the tickets and the ledger, around an L1 of one entry.

#[allow(dead_code, reason = "the models do not call all that the library does")]
#[path = "../../src/local/ledger.rs"]
mod ledger;
#[path = "../../src/local/tickets.rs"]
mod tickets;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use parking_lot::Mutex;
use shuttle::thread::{JoinHandle, spawn};

use self::ledger::{Ledger, Seq, Validity};
use self::tickets::Tickets;
use crate::entry::KeyHash;
use crate::{exhaust, sample};

const KEY: KeyHash = KeyHash(0);
/// Another key under the same lock.
const NEIGHBOUR: KeyHash = KeyHash(1 << 32);

/// It takes the steps of the library's `L1`, with one slot in place of moka and the index.
struct L1 {
    tickets: Tickets,
    ledger: Ledger,
    /// The version, and the number as of which it is known to be valid.
    entry: Mutex<Option<(u32, Seq)>>,
    origin: AtomicU32,
}

fn tags() -> [String; 1] {
    ["tag".to_owned()]
}

impl L1 {
    fn new() -> Arc<Self> {
        let (ledger, entry, origin) = Default::default();
        Arc::new(Self { tickets: Tickets::new(), ledger, entry, origin })
    }

    fn meanwhile<T: Send + 'static>(self: &Arc<Self>, step: fn(&Self) -> T) -> JoinHandle<T> {
        let l1 = self.clone();
        spawn(move || step(&l1))
    }

    /// Returns whether the value was kept.
    fn fill(&self) -> bool {
        let ticket = self.tickets.issue(KEY, self.ledger.next());
        let version = self.origin.load(SeqCst);
        let desk = self.tickets.desk(KEY);
        let kept = desk.honours(&ticket)
            && self.ledger.judge(ticket.issued(), &tags()).0 != Validity::Invalidated;
        if kept {
            *self.entry.lock() = Some((version, ticket.issued()));
        }
        drop(desk);
        kept
    }

    fn invalidate(&self) {
        let mut desk = self.tickets.desk(KEY);
        desk.revoke();
        *self.entry.lock() = None;
    }

    /// The version, if it is fresh. As in the library, a passed check is noted in the entry.
    fn hit(&self) -> Option<u32> {
        let seen @ (version, checked) = (*self.entry.lock())?;
        let (Validity::Valid, as_of) = self.ledger.judge(checked, &tags()) else { return None };
        if let Some(entry) = self.entry.lock().as_mut().filter(|entry| **entry == seen) {
            entry.1 = as_of;
        }
        Some(version)
    }

    /// Changes the row and fences, after which no older version may be fresh.
    fn write(&self, fence: fn(&Self)) {
        let version = self.origin.fetch_add(1, SeqCst) + 1;
        fence(self);
        assert!(self.hit().is_none_or(|hit| hit >= version), "an invalidated value is fresh");
    }
}

const FENCES: [fn(&L1); 4] = [
    L1::invalidate,
    |l1| l1.ledger.invalidate_tag("tag"),
    |l1| l1.ledger.clear(),
    |l1| l1.ledger.gap(),
];

fn fill_races_fence<const FENCE: usize>() {
    let l1 = L1::new();
    let fill = l1.meanwhile(L1::fill);
    l1.origin.store(1, SeqCst);
    FENCES[FENCE](&l1);
    fill.join().unwrap();
    assert_ne!(l1.hit(), Some(0), "an invalidated value is fresh");
}

#[test]
fn a_fill_never_overtakes_an_invalidation() {
    exhaust(fill_races_fence::<0>);
}

#[test]
fn a_fill_never_overtakes_a_tag_a_clear_or_a_gap() {
    exhaust(fill_races_fence::<1>);
    exhaust(fill_races_fence::<2>);
    exhaust(fill_races_fence::<3>);
}

#[test]
fn a_write_to_something_else_voids_no_fill() {
    sample(|| {
        let l1 = L1::new();
        let fills = [l1.meanwhile(L1::fill), l1.meanwhile(L1::fill)];
        let neighbour = l1.tickets.issue(NEIGHBOUR, l1.ledger.next());
        l1.tickets.desk(NEIGHBOUR).revoke();
        drop(neighbour);
        l1.ledger.invalidate_tag("another");
        assert!(fills.into_iter().all(|fill| fill.join().unwrap()));
        assert_eq!(l1.hit(), Some(0));
    });
}

/// A key's count of revocations is dropped with its last ticket, and starts again from zero.
#[test]
fn a_revoked_ticket_stays_revoked_as_others_come_and_go() {
    exhaust(|| {
        let l1 = L1::new();
        let revoked = l1.tickets.issue(KEY, Seq::default());
        let other = l1.meanwhile(|l1| drop(l1.tickets.issue(KEY, Seq::default())));
        l1.tickets.desk(KEY).revoke();
        let later = l1.tickets.issue(KEY, Seq::default());
        other.join().unwrap();
        assert!(!l1.tickets.desk(KEY).honours(&revoked));
        assert!(l1.tickets.desk(KEY).honours(&later));
    });
}

#[test]
fn no_mix_of_fills_hits_and_writes_brings_a_value_back() {
    use shuttle::rand::{Rng, thread_rng};
    fn write(l1: &L1) {
        l1.write(FENCES[thread_rng().gen_range(0..FENCES.len())]);
    }
    sample(|| {
        let l1 = L1::new();
        l1.fill();
        let steps: [fn(&L1); 5] =
            [|l1| _ = l1.fill(), |l1| _ = l1.fill(), |l1| _ = l1.hit(), write, write];
        for thread in steps.map(|step| l1.meanwhile(step)) {
            thread.join().unwrap();
        }
        assert!(l1.hit().is_none_or(|hit| hit == 2), "an invalidated value is fresh");
    });
}
