//! Writes that Redis has not confirmed, and recent ones that a failover could lose.
//!
//! While a write is queued, fills of what it covers bypass Redis, or they would bring back what it
//! removed. Only invalidations are replayed, so replaying one twice or late is harmless.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::keys::Address;
use super::link::Lineage;
use crate::clock::Time;

/// Longer than a deposed primary goes on taking writes, with Sentinel's and Cluster's defaults.
const RECENT_FOR: Duration = Duration::from_secs(60);
/// Past this the oldest go, which replication is the most likely to have carried.
const MAX_RECENT: usize = 100_000;

/// What a write invalidates.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Key(Address),
    Tag(String),
    All,
}

/// The number of writes that had been queued at some moment.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mark(u64);

pub(super) struct Backlog {
    capacity: usize,
    queued: HashMap<Target, Mark>,
    /// How many of those are tags or `All`, which may cover any key.
    broad: usize,
    mark: Mark,
    recent: VecDeque<(Time, Lineage, Target)>,
    /// The histories that the current primaries hold.
    lineages: Vec<Lineage>,
    failovers: u64,
}

impl Backlog {
    pub(super) fn new(capacity: usize) -> Self {
        let (queued, recent, lineages) = Default::default();
        Self { capacity, queued, broad: 0, mark: Mark::default(), recent, lineages, failovers: 0 }
    }

    pub(super) fn covers(&self, address: &Address) -> bool {
        !self.queued.is_empty()
            && (self.broad > 0 || self.queued.contains_key(&Target::Key(address.clone())))
    }

    pub(super) fn len(&self) -> usize {
        self.queued.len()
    }

    /// To be read before a write is sent, and given to [`Self::confirm`].
    pub(super) fn mark(&self) -> Mark {
        self.mark
    }

    pub(super) fn failovers(&self) -> u64 {
        self.failovers
    }

    pub(super) fn targets(&self) -> Vec<Target> {
        self.queued.keys().cloned().collect()
    }

    /// A queue that overflows becomes a `clear`.
    pub(super) fn queue(&mut self, mut target: Target) {
        let overflows = self.queued.len() >= self.capacity && !self.queued.contains_key(&target);
        if overflows || target == Target::All || self.queued.contains_key(&Target::All) {
            (target, self.queued, self.broad) = (Target::All, HashMap::default(), 0);
        }
        self.mark.0 += 1;
        let broad = usize::from(!matches!(target, Target::Key(_)));
        if self.queued.insert(target, self.mark).is_none() {
            self.broad += broad;
        }
    }

    /// A write that was sent at `sent` has taken effect, which settles any queued before it.
    pub(super) fn confirm(&mut self, target: Target, sent: Mark, by: Lineage, now: Time) {
        if !self.lineages.contains(&by) {
            return self.queue(target);
        }
        if self.queued.get(&target).is_some_and(|queued| *queued <= sent) {
            self.queued.remove(&target);
            self.broad -= usize::from(!matches!(target, Target::Key(_)));
        }
        if self.recent.len() == MAX_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((now, by, target));
    }

    /// Queues again the recent writes that were confirmed by a primary which is gone.
    pub(super) fn follow(&mut self, lineages: &[Lineage]) {
        self.lineages = lineages.to_vec();
        self.failovers += 1;
        for (at, by, target) in std::mem::take(&mut self.recent) {
            if lineages.contains(&by) {
                self.recent.push_back((at, by, target));
            } else {
                self.queue(target);
            }
        }
    }

    /// Called only while every primary answers, so that a slow failover outlasts no record.
    pub(super) fn forget_old(&mut self, now: Time) {
        let old = self.recent.partition_point(|(at, ..)| *at + RECENT_FOR < now);
        self.recent.drain(..old);
        self.recent.shrink_to(2 * self.recent.len());
    }
}
