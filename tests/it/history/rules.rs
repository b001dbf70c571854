//! The promises, as rules over a history. docs/testing.md has them in words.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::time::Duration;

use herdless::Source;

use super::fleet::{JITTER, NEGATIVE_TTL, STALE_WINDOW, STRICT_INSTANCE, ttl};
use super::record::{Answer, History, Load, Read, ReadKind, Span, Write, WriteKind};
use super::timeline::Timeline;
use crate::support::ms;

/// Promise 2: by then an instance has had a notice, or knows that it is cut off.
const NOTICE: Duration = ms(2_000);
/// From a loader's return to its flight's end, and the error in an estimate of Redis's clock.
const SLACK: Duration = ms(300);
/// No load takes this long, so none that began earlier matters to a read.
const HORIZON: Duration = ms(20_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rule {
    OneLoad,
    OwnWrite,
    FencedRedis,
    PeerWrite,
    NoticeHeard,
    Lifetime,
    Strict,
    RightKey,
    NoFailure,
    Recovery,
}

#[derive(Debug)]
struct Violation {
    rule: Rule,
    key: Option<u64>,
    at: Duration,
    evidence: String,
}

/// A write, with what the timeline says of it.
#[derive(Debug)]
struct Settled<'a> {
    write: &'a Write,
    at: Option<Duration>,
}

/// What the rules need to know of an answer.
#[derive(Clone, Copy)]
struct Seen {
    version: u32,
    exists: bool,
    claims_fresh: bool,
    read_from_redis: bool,
}

pub(super) struct Verdict<'a> {
    history: &'a History,
    timeline: Timeline<'a>,
    writes: Vec<Settled<'a>>,
    /// For each key, the places in `writes` of those that made versions 1, 2 and so on.
    versions: Vec<Vec<usize>>,
    /// For each key, in order of their start.
    loads: Vec<Vec<&'a Load>>,
    violations: Vec<Violation>,
    /// How often each rule had something to say, which shows that none passes by never applying.
    pub(super) applied: BTreeMap<Rule, u64>,
}

impl<'a> Verdict<'a> {
    pub(super) fn on(history: &'a History, keys: u64) -> Self {
        let timeline = Timeline::new(history);
        let settle = |write| Settled { write, at: timeline.settled(write) };
        let writes = history.writes.iter().map(settle).collect();
        let mut versions = vec![Vec::new(); keys as usize];
        for (place, write) in history.writes.iter().enumerate() {
            for (key, version) in &write.rows {
                versions[*key as usize].push(place);
                assert_eq!(versions[*key as usize].len(), *version as usize);
            }
        }
        let mut loads = vec![Vec::new(); keys as usize];
        history.loads.iter().for_each(|load| loads[load.key as usize].push(load));
        loads.iter_mut().for_each(|loads| loads.sort_by_key(|load| load.span.start));
        let (violations, applied) = Default::default();
        let mut verdict = Self { history, timeline, writes, versions, loads, violations, applied };
        history.reads.iter().for_each(|read| verdict.judge_read(read));
        (0..keys).for_each(|key| verdict.judge_loads(key));
        for write in &history.writes {
            let holds = !matches!(write.outcome, Some(Err(_)));
            verdict.require(Rule::NoFailure, holds, None, write.span.end, || format!("{write:?}"));
        }
        for sample in verdict.timeline.recoveries().collect::<Vec<_>>() {
            verdict.require(Rule::Recovery, sample.up, None, sample.span.end, || {
                format!("{sample:?}")
            });
        }
        verdict
    }

    fn require(
        &mut self,
        rule: Rule,
        holds: bool,
        key: Option<u64>,
        at: Duration,
        evidence: impl FnOnce() -> String,
    ) {
        *self.applied.entry(rule).or_default() += 1;
        if !holds {
            self.violations.push(Violation { rule, key, at, evidence: evidence() });
        }
    }

    fn require_of(&mut self, read: &Read, rule: Rule, holds: bool) {
        self.require(rule, holds, Some(read.key), read.span.end, || format!("{read:?}"));
    }

    fn judge_read(&mut self, read: &Read) {
        let seen = match read.answer {
            Answer::Value { row, stale, source } => {
                self.require_of(read, Rule::RightKey, row.key == read.key);
                if read.kind == ReadKind::Strict || read.instance == STRICT_INSTANCE {
                    self.require_of(read, Rule::Strict, !stale);
                }
                let life = ttl(read.key) + if stale { STALE_WINDOW } else { ms(0) };
                let expired = self.timeline.exceeds(row.made, read.span.start, life + SLACK);
                self.require_of(read, Rule::Lifetime, !expired);
                let read_from_redis = read.kind == ReadKind::Peek && source == Source::L2;
                Seen { version: row.version, exists: true, claims_fresh: !stale, read_from_redis }
            }
            Answer::Absent => {
                // Absence carries no version, so it counts as the newest that it can be.
                let loads = self.loads_for(read, NEGATIVE_TTL);
                let absences = loads.filter(|load| !load.exists && load.failure.is_none());
                let version = absences.map(|load| load.version).max();
                self.require_of(read, Rule::Lifetime, version.is_some());
                let Some(version) = version else { return };
                // Nor a label: an instance that is cut off keeps it, unless the read is strict.
                let claims_fresh = read.kind == ReadKind::Strict;
                Seen { version, exists: false, claims_fresh, read_from_redis: false }
            }
            Answer::Failed(kind) => {
                let explains =
                    |load: &Load| load.instance == read.instance && load.failure == Some(kind);
                let explained = self.loads_for(read, ms(0)).any(explains);
                return self.require_of(read, Rule::NoFailure, explained);
            }
        };
        self.judge_version(read, seen);
    }

    /// The loads whose result may have reached the read, if results are kept for `life`.
    fn loads_for(&self, read: &Read, life: Duration) -> impl Iterator<Item = &'a Load> {
        let (loads, span) = (&self.loads[read.key as usize], read.span);
        let begun = &loads[..loads.partition_point(|load| load.span.start <= span.end)];
        (begun.iter().rev().copied())
            .take_while(move |load| load.span.start + HORIZON > span.start)
            .filter(move |load| !self.timeline.exceeds(load.span.end, span.start, life + SLACK))
    }

    /// No write that is newer than the answer may bind the read.
    fn judge_version(&mut self, read: &Read, seen: Seen) {
        let places = &self.versions[read.key as usize];
        let (older, newer) = places.split_at((seen.version as usize).min(places.len()));
        let binding = |place: &usize| Some((self.binds(&self.writes[*place], read, seen)?, *place));
        let mut begun =
            newer.iter().take_while(|it| self.writes[**it].write.span.start < read.span.start);
        let (broken, kept) = (begun.find_map(binding), older.last().and_then(binding));
        if let Some((rule, place)) = broken.or(kept) {
            let evidence = broken.map(|_| format!("{read:?}\n  after {:?}", self.writes[place]));
            let (key, at) = (Some(read.key), read.span.end);
            self.require(rule, broken.is_none(), key, at, || evidence.unwrap_or_default());
        }
    }

    /// The rule, if any, by which the read must show this write or a later one.
    fn binds(&self, settled: &Settled<'_>, read: &Read, seen: Seen) -> Option<Rule> {
        let (write, start) = (settled.write, read.span.start);
        if !seen.exists && matches!(write.kind, WriteKind::Tag(_)) {
            return None;
        }
        if write.instance == read.instance {
            return (write.span.end < start).then_some(Rule::OwnWrite);
        }
        let at = settled.at.filter(|at| *at < start)?;
        if seen.read_from_redis {
            Some(Rule::FencedRedis)
        } else if !self.timeline.exceeds(at, start, NOTICE) {
            None
        } else if seen.claims_fresh {
            Some(Rule::PeerWrite)
        } else {
            let delivery = Span::new(write.span.start, at + NOTICE);
            self.timeline.is_calm_for(read.instance, delivery).then_some(Rule::NoticeHeard)
        }
    }

    /// In calm, no load follows another while that one runs, or its result is too young to refresh.
    fn judge_loads(&mut self, key: u64) {
        let loads = self.loads[key as usize].clone();
        let writes = self.writes.iter().filter(|it| it.write.touches(key));
        let written: Vec<_> = writes
            .map(|it| Span::new(it.write.span.start, it.at.map_or(Duration::MAX, |at| at + NOTICE)))
            .collect();
        for (place, load) in loads.iter().enumerate() {
            let life = if load.exists { ttl(key) } else { NEGATIVE_TTL };
            let young = match load.failure {
                Some(_) => ms(0),
                None => life.mul_f64((1.0 - JITTER) / 2.0).saturating_sub(SLACK),
            };
            let enough_until = load.span.end + young;
            let next = loads.get(place + 1).filter(|next| next.span.start < enough_until);
            let span = Span::new(load.span.start, next.map_or(load.span.end, |it| it.span.start));
            if self.timeline.is_calm(span) && !written.iter().any(|it| it.overlaps(span)) {
                let evidence = || format!("{next:?}\n  after {load:?}");
                self.require(Rule::OneLoad, next.is_none(), Some(key), span.end, evidence);
            }
        }
    }

    /// The first violations of each rule, with what went before them. Empty if there is none.
    pub(super) fn complaints(&self) -> String {
        let mut by_rule = BTreeMap::<_, Vec<_>>::new();
        self.violations.iter().for_each(|it| by_rule.entry(it.rule).or_default().push(it));
        let mut text = String::new();
        for (rule, mut violations) in by_rule {
            writeln!(text, "\nviolated: {rule:?}, {} times", violations.len()).unwrap();
            violations.dedup_by(|next, kept| next.at < kept.at + NOTICE);
            for violation in violations.iter().take(3) {
                writeln!(text, "- {}", violation.evidence).unwrap();
                self.context(violation).iter().for_each(|it| writeln!(text, "    {it}").unwrap());
            }
        }
        text
    }

    fn context(&self, violation: &Violation) -> Vec<String> {
        let recent = Span::new(violation.at, violation.at).widened(3 * NOTICE, ms(0));
        let mut lines = Vec::new();
        if let Some(key) = violation.key {
            let writes = self.history.writes.iter().filter(|it| it.touches(key));
            lines.extend(writes.map(|it| (it.span, format!("{it:?}"))));
            lines.extend(self.loads[key as usize].iter().map(|it| (it.span, format!("{it:?}"))));
            lines.retain(|(span, _)| span.start <= violation.at);
            lines.sort_by_key(|(span, _)| span.start);
            lines.drain(..lines.len().saturating_sub(12));
        }
        let troubles = self.history.troubles.iter().filter(|it| it.span.overlaps(recent));
        lines.extend(troubles.map(|it| (it.span, format!("{it:?}"))));
        lines.sort_by_key(|(span, _)| span.start);
        lines.into_iter().map(|(_, line)| line.chars().take(240).collect()).collect()
    }
}
