//! Writes that Redis has not confirmed, and recent ones that a failover could lose.
//!
//! While a write is queued, fills of what it covers bypass Redis, or they would bring back what it
//! removed. Only invalidations are replayed, so replaying one twice or late is harmless.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::keys::Address;
use super::link::ReplicationId;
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
    recent: VecDeque<(Time, ReplicationId, Target)>,
    /// The histories that the current primaries hold.
    lineages: Vec<ReplicationId>,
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
    pub(super) fn confirm(&mut self, target: Target, sent: Mark, by: ReplicationId, now: Time) {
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
    pub(super) fn follow(&mut self, lineages: &[ReplicationId]) {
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const KEYS: u8 = 6;

    #[derive(Clone, Debug)]
    enum Step {
        /// A write that could not be sent.
        Fail(u8),
        /// A write that runs at once, and whose reply is on its way.
        Send(u8),
        Replay,
        /// One of the replies on their way arrives, or is lost.
        Reply(usize, bool),
        /// The primary is replaced by one that has none of its writes.
        Failover,
    }

    fn address(number: u8) -> Address {
        Address(vec![number].into())
    }

    fn target(number: u8) -> Target {
        match number {
            ..KEYS => Target::Key(address(number)),
            KEYS => Target::All,
            _ => Target::Tag(number.to_string()),
        }
    }

    fn steps() -> impl Strategy<Value = Vec<Step>> {
        let step = prop_oneof![
            3 => (0..KEYS + 3).prop_map(Step::Fail),
            3 => (0..KEYS + 3).prop_map(Step::Send),
            2 => Just(Step::Replay),
            8 => (0..64_usize, prop::bool::weighted(0.8)).prop_map(|(n, ok)| Step::Reply(n, ok)),
            1 => Just(Step::Failover),
        ];
        prop::collection::vec(step, 0..80)
    }

    struct Sent {
        target: Target,
        mark: Mark,
        by: ReplicationId,
        /// The step at which the caller made it, unless it is a replay.
        made: Option<usize>,
    }

    /// A backlog, and the truth about the primary.
    struct World {
        backlog: Backlog,
        primary: ReplicationId,
        /// The step at which the present primary last ran each write.
        ran: HashMap<Target, usize>,
        /// The writes whose calls have returned, and the step at which each was made.
        returned: Vec<(Target, usize)>,
        in_flight: Vec<Sent>,
    }

    impl World {
        fn new(capacity: usize) -> Self {
            let (mut backlog, primary) = (Backlog::new(capacity), ReplicationId(0));
            backlog.follow(&[primary]);
            let (ran, returned, in_flight) = Default::default();
            Self { backlog, primary, ran, returned, in_flight }
        }

        fn send(&mut self, target: Target, now: usize, made: Option<usize>) {
            self.ran.insert(target.clone(), now);
            self.in_flight.push(Sent { target, mark: self.backlog.mark(), by: self.primary, made });
        }

        fn take(&mut self, step: &Step, now: usize) {
            match *step {
                Step::Fail(number) => {
                    self.backlog.queue(target(number));
                    self.returned.push((target(number), now));
                }
                Step::Send(number) => self.send(target(number), now, Some(now)),
                Step::Replay => {
                    self.backlog.targets().into_iter().for_each(|it| self.send(it, now, None));
                }
                Step::Reply(..) if self.in_flight.is_empty() => {}
                Step::Reply(which, arrives) => {
                    let sent = self.in_flight.remove(which % self.in_flight.len());
                    self.returned.extend(sent.made.map(|made| (sent.target.clone(), made)));
                    if arrives {
                        self.backlog.confirm(sent.target, sent.mark, sent.by, Time(0));
                    } else if sent.made.is_some() {
                        self.backlog.queue(sent.target);
                    }
                }
                Step::Failover => {
                    self.primary.0 += 1;
                    self.ran.clear();
                    self.backlog.follow(&[self.primary]);
                }
            }
        }

        fn check(&self) {
            let queued = self.backlog.targets();
            for (target, made) in &self.returned {
                let safe = [target, &Target::All].into_iter().any(|cover| {
                    queued.contains(cover) || self.ran.get(cover).is_some_and(|ran| ran >= made)
                });
                assert!(safe, "the write of step {made} is neither in Redis nor queued");
            }
            assert!(queued.len() <= self.backlog.capacity);
            let broad = queued.iter().any(|target| !matches!(target, Target::Key(_)));
            for key in 0..KEYS {
                let covered = broad || queued.contains(&target(key));
                assert_eq!(self.backlog.covers(&address(key)), covered);
            }
        }
    }

    proptest! {
        #![proptest_config(Config {
            cases: 1_000,
            rng_seed: RngSeed::Fixed(0x6865_7264),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn no_write_is_lost_and_replay_drains_the_queue(capacity in 1..10_usize, steps in steps()) {
            let mut world = World::new(capacity);
            for (now, step) in steps.iter().enumerate() {
                world.take(step, now);
                world.check();
            }
            for _ in 0..2 {
                world.take(&Step::Replay, steps.len());
                while !world.in_flight.is_empty() {
                    world.take(&Step::Reply(0, true), steps.len());
                    world.check();
                }
            }
            prop_assert_eq!(world.backlog.len(), 0);
        }
    }

    #[test]
    fn a_failover_replays_only_recent_writes_of_the_primary_that_is_gone() {
        let (mut backlog, [gone, other, new]) = (Backlog::new(10), [1, 2, 3].map(ReplicationId));
        backlog.follow(&[gone, other]);
        let later = Time(1) + RECENT_FOR;
        backlog.confirm(target(0), backlog.mark(), gone, Time(0));
        backlog.confirm(target(1), backlog.mark(), gone, later);
        backlog.confirm(target(2), backlog.mark(), other, later);
        backlog.forget_old(later);
        backlog.follow(&[new, other]);
        assert!(backlog.targets() == [target(1)]);
    }
}
