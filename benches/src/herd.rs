//! A herd on a cold key: every caller of every instance asks at the same moment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use serde::Serialize;
use serde_json::json;
use testbed::Commands;
use tokio::sync::{Barrier, watch};
use tokio::task::JoinSet;

use crate::baselines::POLLING_LOCK;
use crate::report::{self, Bound, Host, Target};
use crate::{Backend, Contender, Fleet, HERDLESS, Origin, OriginOptions, Setup, cli};

/// The shape for which the targets are set.
const STANDARD: Shape = Shape { instances: 4, waiters: 250 };

/// Time for commands that follow the last answer, such as an unlock, to be counted.
const AFTERMATH: Duration = Duration::from_millis(10);

/// Sends a herd at a cold key, round after round, and reports the medians.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo bench --bench herd --")]
struct Options {
    /// Instances, each with its own connections. A list such as 1,4,32 runs each
    #[arg(long, default_value = "4", value_delimiter = ',', value_parser = cli::count(1, 32))]
    instances: Vec<usize>,

    /// Callers on each instance. A list such as 1,250,10000 runs each
    #[arg(long, default_value = "250", value_delimiter = ',', value_parser = cli::count(1, 10_000))]
    waiters: Vec<usize>,

    /// Herds to measure, each on a new key, after one to warm up
    #[arg(long, default_value_t = 51, value_parser = cli::count(1, 10_000))]
    rounds: usize,

    #[command(flatten)]
    origin: OriginOptions,

    #[command(flatten)]
    shared: cli::Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Shape {
    instances: usize,
    waiters: usize,
}

struct Round {
    loads: u64,
    commands: Option<Commands>,
    p50: Duration,
    p99: Duration,
    /// The p99 less the time that the origin took.
    excess: Duration,
}

/// Medians over the rounds, unless named otherwise.
#[derive(Serialize)]
struct Summary {
    contender: &'static str,
    #[serde(flatten)]
    shape: Shape,
    loads: u64,
    most_loads: u64,
    redis_commands: Option<u64>,
    commands_by_name: BTreeMap<String, u64>,
    p50_ms: f64,
    p99_ms: f64,
    p99_beyond_load_ms: f64,
    worst_p99_beyond_load_ms: f64,
}

/// Runs the benchmark as the command line says.
pub fn main(contenders: &[Contender]) -> Result<()> {
    let Some(options) = cli::parse::<Options>() else {
        return Ok(());
    };
    let contenders = options.shared.select(contenders)?;
    (options.shared.runtime()?).block_on(run(&options, &contenders))
}

async fn run(options: &Options, contenders: &[Contender]) -> Result<()> {
    let path = options.shared.out_dir()?.join("herd.json");
    let backend = Backend::open(options.shared.redis_url.as_deref()).await?;
    let shapes = options.instances.iter().flat_map(|&instances| {
        (options.waiters.iter()).map(move |&waiters| Shape { instances, waiters })
    });
    let shapes: Vec<_> = shapes.collect();
    let progress = report::progress(shapes.len() * contenders.len());
    let (mut results, mut targets) = (Vec::new(), Vec::new());
    for shape in shapes {
        let title = format!("{} x {} callers", shape.instances, shape.waiters);
        let mut summaries = Vec::new();
        for &contender in contenders {
            report::announce(&progress, format!("{title}: {}", contender.name));
            let rounds = measure(options, &backend, contender, shape).await;
            backend.reset().await?;
            summaries.push(Summary::of(contender, shape, rounds?));
            progress.inc(1);
        }
        progress.suspend(|| print(options, &title, &summaries));
        targets.extend(targets_of(&title, &summaries).unwrap_or_default());
        results.extend(summaries);
    }
    progress.finish_and_clear();
    report::print_targets(&targets);

    let results = json!({
        "host": Host::describe(&backend).await,
        "origin": options.origin,
        "rounds": options.rounds,
        "results": results,
        "targets": targets,
    });
    report::write_json(&path, &results)?;
    println!("\nWrote {}", path.display());
    Ok(())
}

async fn measure(
    options: &Options,
    backend: &Backend,
    contender: Contender,
    shape: Shape,
) -> Result<Vec<Round>> {
    let keys = options.rounds as u64 + 1;
    let setup = Setup {
        redis_url: backend.url(),
        prefix: backend.new_prefix(),
        ttl: Duration::from_secs(60),
        capacity: 10_000,
        origin: Origin::new(options.origin, keys),
    };
    let fleet = Fleet::start(contender, shape.instances, setup).await?;
    let rounds = async {
        let mut rounds = Vec::new();
        for key in 0..keys {
            rounds.push(round(backend, &fleet, shape, key).await?);
        }
        // The first one has loaded scripts and grown buffers.
        anyhow::Ok(rounds.split_off(1))
    };
    let rounds = rounds.await;
    fleet.shutdown().await;
    rounds.context(contender.name)
}

async fn round(backend: &Backend, fleet: &Arc<Fleet>, shape: Shape, key: u64) -> Result<Round> {
    let count = shape.instances * shape.waiters;
    let assembled = Arc::new(Barrier::new(count + 1));
    let (start, gate) = watch::channel(());
    let mut callers = JoinSet::new();
    for caller in 0..count {
        let (fleet, assembled, mut gate) = (fleet.clone(), assembled.clone(), gate.clone());
        callers.spawn(async move {
            assembled.wait().await;
            gate.changed().await?;
            fleet.get(caller % shape.instances, key).await?;
            anyhow::Ok(Instant::now())
        });
    }
    assembled.wait().await;
    let mark = backend.commands().await;

    // All are timed from here, so waiting for a turn on a thread counts too.
    let due = Instant::now();
    start.send(())?;
    let answered = callers.join_all().await.into_iter();
    let mut answered = answered.collect::<Result<Vec<_>>>()?;
    tokio::time::sleep(AFTERMATH).await;
    let commands = backend.commands_since(mark.as_ref()).await;

    answered.sort();
    let percentile = |percent: usize| answered[(count * percent).div_ceil(100) - 1] - due;
    let origin = &fleet.setup.origin;
    Ok(Round {
        loads: origin.take_loads().len() as u64,
        commands,
        p50: percentile(50),
        p99: percentile(99),
        excess: percentile(99).saturating_sub(origin.latest_load()),
    })
}

impl Summary {
    fn of(contender: Contender, shape: Shape, rounds: Vec<Round>) -> Self {
        let total = |round: &Round| round.commands.as_ref().map(Commands::total);
        let commands = median(&rounds, total).commands.as_ref();
        let by_name = commands.into_iter().flat_map(Commands::iter);
        let worst = rounds.iter().map(|round| round.excess).max();
        Self {
            contender: contender.name,
            shape,
            loads: median(&rounds, |round| round.loads).loads,
            most_loads: rounds.iter().map(|round| round.loads).max().unwrap_or(0),
            redis_commands: commands.map(Commands::total),
            commands_by_name: by_name.map(|(name, n)| (name.to_owned(), n)).collect(),
            p50_ms: report::ms(median(&rounds, |round| round.p50).p50),
            p99_ms: report::ms(median(&rounds, |round| round.p99).p99),
            p99_beyond_load_ms: report::ms(median(&rounds, |round| round.excess).excess),
            worst_p99_beyond_load_ms: report::ms(worst.unwrap_or_default()),
        }
    }
}

fn median<T: Ord>(rounds: &[Round], figure: impl Fn(&Round) -> T) -> &Round {
    let mut sorted: Vec<_> = rounds.iter().collect();
    sorted.sort_by_key(|round| figure(round));
    sorted[sorted.len() / 2]
}

fn print(options: &Options, title: &str, summaries: &[Summary]) {
    let (latency, rounds) = (options.origin.origin_latency, options.rounds);
    println!("\n{title}, cold key, {latency:?} load; medians of {rounds} rounds");
    let header =
        ["", "loads", "(most)", "Redis commands", "p50", "p99", "p99 beyond the load", "(worst)"];
    let row = |summary: &Summary| {
        [
            summary.contender.to_owned(),
            summary.loads.to_string(),
            summary.most_loads.to_string(),
            report::count(summary.redis_commands),
            report::time(summary.p50_ms),
            report::time(summary.p99_ms),
            report::time(summary.p99_beyond_load_ms),
            report::time(summary.worst_p99_beyond_load_ms),
        ]
    };
    println!("{}", report::table(header, summaries.iter().map(row)));
    for summary in summaries.iter().filter(|it| it.redis_commands.is_some()) {
        let calls = summary.commands_by_name.iter();
        let calls: Vec<_> = calls.map(|(name, n)| format!("{n} {name}")).collect();
        println!("{}: {}", summary.contender, calls.join(", "));
    }
}

fn targets_of(title: &str, summaries: &[Summary]) -> Option<Vec<Target>> {
    let find = |it: Contender| summaries.iter().find(|summary| summary.contender == it.name);
    let ours = find(HERDLESS)?;
    let standard = |max| match ours.shape == STANDARD {
        true => Bound::AtMost(max),
        false => Bound::Unbounded,
    };
    let target = |what, measured, bound| Target::new(format!("{title}: {what}"), measured, bound);
    let loads = target("most loads in a round", ours.most_loads as f64, Bound::AtMost(1.0));
    let commands = ours.redis_commands.map(|count| {
        target("Redis commands, with scripts and heartbeats", count as f64, standard(30.0))
    });
    let excess = find(POLLING_LOCK).map(|lock| {
        let ratio = ours.p99_beyond_load_ms / lock.p99_beyond_load_ms;
        target("p99 beyond the load / the polling lock's", ratio, standard(0.25))
    });
    Some([Some(loads), commands, excess].into_iter().flatten().collect())
}
