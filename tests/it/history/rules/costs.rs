//! The rules on what a run may cost: how long a read waits, and how often the origin loads.

use std::time::Duration;

use super::{Rule, Verdict};
use crate::history::fleet::{INSTANCES, JITTER, MAX_LOADS, NEGATIVE_TTL, WARM_KEYS, ttl};
use crate::history::record::{Load, Span, Wait};
use crate::history::timeline::Spells;
use crate::support::ms;

/// One that began too early for the read, two under peers' leases, and its own.
const LOADS_WAITED_FOR: u32 = 4;
/// Around each load: a claim, a wait or an upload, and a commit.
const EXCHANGES_PER_LOAD: u32 = 3;
/// What a busy host can add to each exchange, in delays too short to be recorded as stalls.
const BUSY_HOST: Duration = ms(75);
/// Of one key on one instance: one that a write has overtaken, and the one that follows it.
const LOADS_AT_ONCE: usize = 2;
/// The shortest period at which callers keep a key warm.
const WARM_PERIOD: Duration = ms(200);

impl Verdict<'_> {
    /// Time counts only while all is calm and no instance is at its origin limit.
    pub(super) fn judge_waits(&mut self) {
        let queueing = (0..INSTANCES).flat_map(|instance| self.times_at_limit(instance));
        let excused: Spells = self.timeline.disturbances().chain(queueing).collect();
        for wait @ &Wait { key, span, .. } in &self.history.waits {
            let counted = span.length() - excused.time_in(span);
            if counted.is_zero() {
                continue;
            }
            let loads = self.reaching(&self.loads[key as usize], span, ms(0));
            let Some(longest) = loads.map(|load| load.span.length()).max() else { continue };
            let one_load = longest + EXCHANGES_PER_LOAD * (self.conditions.exchange() + BUSY_HOST);
            let limit = LOADS_WAITED_FOR * one_load + self.slack();
            let evidence = || format!("{wait:?}\n  {counted:?} of it count, against {limit:?}");
            self.require(Rule::BoundedWait, counted <= limit, Some(key), span.end, evidence);
        }
    }

    fn times_at_limit(&self, instance: usize) -> Vec<Span> {
        let loads = self.history.loads.iter().filter(|load| load.instance == instance);
        let mut spans: Vec<_> = loads.map(|load| load.span).collect();
        // A batch leaves a record for each key, and holds one permit.
        spans.dedup_by_key(|span| (span.start, span.end));
        let mut steps: Vec<_> = spans.iter().flat_map(|it| [(it.start, 1), (it.end, -1)]).collect();
        steps.sort();
        let mut running = 0;
        let at_limit = |pair: &[(Duration, isize)]| {
            running += pair[0].1;
            (running >= MAX_LOADS as isize).then(|| Span::new(pair[0].0, pair[1].0))
        };
        steps.windows(2).filter_map(at_limit).collect()
    }

    /// `written` has the time in which each write of the key can cause a load.
    pub(super) fn judge_budget(&mut self, key: u64, written: &[Span]) {
        let loads = self.loads[key as usize].clone();
        (0..INSTANCES).for_each(|instance| self.judge_loads_at_once(key, instance, &loads));
        for calm in self.timeline.calms() {
            let begun_by = |time| loads.partition_point(|load| load.span.start < time);
            let loads = &loads[begun_by(calm.start)..begun_by(calm.end)];
            let Some(last) = loads.last() else { continue };
            let span = Span::new(calm.start, last.span.start);
            let writes = written.iter().filter(|it| it.overlaps(span)).count();
            let failures = loads.iter().filter(|load| load.failure.is_some()).count();
            let expiries = span.length().div_duration_f64(refresh_period(key, loads)) as usize;
            // The first is for the cold start, or for whatever the last fault has cost.
            let budget = INSTANCES * (1 + writes + failures) + expiries;
            let evidence = || {
                let causes = format!("{writes} writes, {failures} failures, {expiries} expiries");
                format!("{} loads of key {key} in {span:?}, for {causes}", loads.len())
            };
            self.require(Rule::LoadBudget, loads.len() <= budget, Some(key), span.end, evidence);
        }
    }

    /// This is the whole budget during a fault, when every strict read may need a load.
    fn judge_loads_at_once(&mut self, key: u64, instance: usize, loads: &[&Load]) {
        let mut running: Vec<Span> = Vec::new();
        for load in loads.iter().filter(|load| load.instance == instance) {
            running.retain(|span| span.end > load.span.start);
            running.push(load.span);
            let holds = running.len() <= LOADS_AT_ONCE;
            let evidence = || format!("{} loads at once with {load:?}", running.len());
            self.require(Rule::LoadBudget, holds, Some(key), load.span.start, evidence);
        }
    }
}

/// The least time from a load to the refresh of its result.
fn refresh_period(key: u64, loads: &[&Load]) -> Duration {
    if WARM_KEYS.contains(&key) {
        return WARM_PERIOD / INSTANCES as u32;
    }
    let was_absent = loads.iter().any(|load| !load.exists);
    let life = if was_absent { ttl(key).min(NEGATIVE_TTL) } else { ttl(key) };
    life.mul_f64((1.0 - JITTER) / 2.0)
}
