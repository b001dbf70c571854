//! Keys that are reloaded with no reader.
//!
//! Every instance keeps its own schedule. The lease and the value in Redis make that one load.

mod schedule;

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use self::schedule::Warm;
pub(super) use self::schedule::WarmKeys;
use super::job::{Outcome, Purpose};
use super::{AnyKey, AnyValue, Core};
use crate::entry::{Key, Want};
use crate::error::{Error, ErrorKind};
use crate::flight::Arrival;
use crate::local::Standing;
use crate::policy::{NOT_ZERO, refresh_pause};

/// Far below the origin's default queue, which must have room for callers.
const MAX_RUNNING: usize = 1_000;
/// A manual clock wakes no timer, so the schedule is also polled.
const LONGEST_NAP: Duration = Duration::from_millis(100);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    pub(crate) fn keep_warm(self: &Arc<Self>, key: K, interval: Duration) -> Result<(), Error> {
        Error::require(!interval.is_zero(), "interval", NOT_ZERO)?;
        self.check_key(&key)?;
        self.work.warm.add(&self.l1.key(key), interval);
        // Outside a runtime, warming begins with the cache's first call inside one.
        self.start()
            .or_else(|error| if error.kind() == ErrorKind::Runtime { Ok(()) } else { Err(error) })
    }

    pub(crate) fn stop_keeping_warm(&self, key: K) -> bool {
        self.work.warm.remove(&self.l1.key(key))
    }

    pub(super) async fn tend_warm_keys(core: Weak<Self>, warm: Arc<WarmKeys<K>>) {
        let mut running = FuturesUnordered::new();
        let mut landed = Vec::new();
        while let Some(core) = core.upgrade() {
            landed.extend(std::iter::from_fn(|| running.next().now_or_never().flatten()));
            for (key, state, outcome) in landed.drain(..) {
                core.book_after_fill(&key, state, outcome);
            }
            for (key, state, arrival) in core.warm_what_is_due(MAX_RUNNING - running.len()) {
                running.push(arrival.landed().map(move |outcome| (key, state, outcome)));
            }
            let nap = warm
                .next_turn()
                .map(|at| at.since(core.clock.now()).clamp(SHORTEST_INTERVAL, LONGEST_NAP));
            drop(core);
            tokio::select! {
                Some(fill) = running.next() => landed.push(fill),
                () = warm.changed.notified() => {}
                () = tokio::time::sleep(nap.unwrap_or_default()), if nap.is_some() => {}
            }
        }
    }

    fn warm_what_is_due(self: &Arc<Self>, most: usize) -> Vec<(Key<K>, Warm, Arrival<Outcome<V>>)> {
        let (warm, now) = (&self.work.warm, self.clock.now());
        let (mut started, mut jobs) = (Vec::new(), Vec::new());
        for (key, state) in warm.take_due(now, most, now + self.policy.load_timeout + LONGEST_NAP) {
            let want = Want::Young(state.interval);
            let held = self.l1.inspect(key.borrowed(), now, |entry, standing| {
                let good_until = if standing == Standing::Unverified {
                    now
                } else {
                    want.met_until(&entry.deadlines)
                };
                Some((entry.born, good_until))
            });
            match held {
                Some((_, good_until)) if now < good_until => {
                    warm.rebook(&key, state.turn, good_until, 0)
                }
                _ => {
                    let (arrival, job) =
                        self.background_job(key.clone(), want, held.map(|(born, _)| born));
                    jobs.extend(job);
                    started.push((key, state, arrival));
                }
            }
        }
        while !jobs.is_empty() {
            let chunk = jobs.split_off(jobs.len().saturating_sub(self.origin.max_batch_size));
            self.launch(chunk, self.own_means(), Purpose::Background);
        }
        started
    }

    /// The next turn follows from the result, and not from L1, which may decline an unread key.
    fn book_after_fill(&self, key: &Key<K>, state: Warm, outcome: Option<Outcome<V>>) {
        let now = self.clock.now();
        let (at, failures) = match outcome {
            Some(Ok(filled)) if filled.record.deadlines.span().is_zero() => {
                (now + state.interval.min(self.policy.ttl.load()).max(SHORTEST_INTERVAL), 0)
            }
            Some(Ok(filled)) if filled.valid => {
                let deadlines = &filled.record.deadlines;
                let due = Want::Young(state.interval).met_until(deadlines);
                (due.max(deadlines.loaded_at + SHORTEST_INTERVAL), 0)
            }
            Some(Ok(_)) => (now + refresh_pause(0), 0),
            Some(Err(_)) | None => {
                (now + refresh_pause(state.failures), state.failures.saturating_add(1))
            }
        };
        self.work.warm.rebook(key, state.turn, at, failures);
    }
}
