//! The tables, and herdless's targets.

use super::Comparison;
use super::options::Options;
use super::record::Measurement;
use super::scenario::Scenario;
use crate::baselines::POLLING_LOCK;
use crate::report::{self, Bound, Target};
use crate::{Contender, HERDLESS};

pub(super) fn print(comparison: &Comparison) {
    let header =
        ["", "p50", "p99", "p99.9", "max", "origin loads", "Redis commands", "past TTL", "failed"];
    let row = |run: &Measurement| {
        [
            run.name.to_owned(),
            report::time(run.p50_ms),
            report::time(run.p99_ms),
            report::time(run.p999_ms),
            report::time(run.max_ms),
            run.origin_loads.to_string(),
            report::count(run.redis_commands),
            run.stale.to_string(),
            run.failed.to_string(),
        ]
    };
    let runs = comparison.contenders.iter().chain([&comparison.floor]);
    println!("\n{}: {}", comparison.scenario, comparison.description);
    println!("{}", report::table(header, runs.map(row)));
    if comparison.scenario == Scenario::FlashSale {
        print_writes(&comparison.contenders);
    }
    for run in &comparison.contenders {
        if let Some(error) = &run.first_failure {
            println!("{}'s first failure: {error}", run.name);
        }
    }
}

fn print_writes(runs: &[Measurement]) {
    let header =
        ["", "reads", "older than a write on its instance", "on any instance", "failed writes"];
    let row = |run: &Measurement| {
        [
            run.name.to_owned(),
            run.requests.to_string(),
            run.older_than_own_write.to_string(),
            run.older_than_any_write.to_string(),
            run.failed_writes.to_string(),
        ]
    };
    println!("\n{}", report::table(header, runs.iter().map(row)));
}

/// The targets whose runs are among `comparisons`.
pub(super) fn targets(options: &Options, comparisons: &[Comparison]) -> Vec<Target> {
    use Bound::{AtLeast, AtMost, Unbounded};
    use Scenario::{
        ColdHerd, FlashSale, HotKeyExpiry, MassExpiry, RedisFrozen, RedisKilled, Steady,
    };

    let find = |scenario, contender: Contender| {
        let comparison = comparisons.iter().find(|it| it.scenario == scenario)?;
        let mut runs = comparison.contenders.iter();
        runs.find(|run| run.name == contender.name)
    };
    let mut targets = Vec::new();
    let mut add = |scenario: Scenario, what: &str, measured: Option<f64>, bound| {
        let what = format!("{scenario}: {what}");
        targets.extend(measured.map(|measured| Target::new(what, measured, bound)));
    };

    let (ours, lock) = (find(ColdHerd, HERDLESS), find(ColdHerd, POLLING_LOCK));
    let loads = ours.map(|run| (run.origin_loads * options.herd) as f64 / run.requests as f64);
    add(ColdHerd, "loads for each herd", loads, AtMost(1.0));
    let excess = |run: &Measurement| run.p99_ms - report::ms(options.origin.origin_latency);
    let ratio = ours.zip(lock).map(|(a, b)| excess(a) / excess(b));
    add(ColdHerd, "p99 beyond the load / the polling lock's", ratio, AtMost(0.25));

    let (ours, lock) = (find(HotKeyExpiry, HERDLESS), find(HotKeyExpiry, POLLING_LOCK));
    let ratio = lock.zip(ours).map(|(a, b)| a.p999_ms / b.p999_ms);
    add(HotKeyExpiry, "the polling lock's p99.9 / ours", ratio, AtLeast(50.0));
    let stale = ours.map(|run| run.stale as f64);
    add(HotKeyExpiry, "answers past their TTL", stale, AtMost(0.0));

    let ours = find(FlashSale, HERDLESS);
    add(FlashSale, "failed reads", ours.map(|run| run.failed as f64), AtMost(0.0));
    // A write that fails never finishes, so no answer could count as older than it.
    add(FlashSale, "failed writes", ours.map(|run| run.failed_writes as f64), AtMost(0.0));
    let older = ours.map(|run| run.older_than_own_write as f64);
    add(FlashSale, "answers older than a write on their instance", older, AtMost(0.0));
    let loads = ours.map(|run| run.p99_ms / report::ms(options.sale_latency));
    add(FlashSale, "p99 / one load", loads, AtMost(3.0));

    for outage in [RedisKilled, RedisFrozen] {
        let ours = find(outage, HERDLESS);
        let failed = ours.map(|run| run.failed as f64);
        add(outage, "failed requests", failed, AtMost(0.0));
        let over = |healthy| Some(ours?.p99_ms / find(healthy, HERDLESS)?.p99_ms);
        add(outage, "p99 / the same run with Redis healthy", over(MassExpiry), AtMost(2.0));
        add(outage, "p99 / the steady run, where nothing expires", over(Steady), Unbounded);
    }
    targets
}
