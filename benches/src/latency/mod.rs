//! Tail latency under open-loop load, in eight scenarios.

mod generator;
mod options;
mod plot;
mod record;
mod run;
mod scenario;
mod summary;
mod writes;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;
use serde_json::json;

pub use self::generator::{Request, generate};
pub use self::writes::{Missed, Writes};

use self::options::Options;
use self::record::Measurement;
use self::scenario::Scenario;
use crate::report::{self, Host};
use crate::{Backend, Contender, cli};

/// One scenario, run by every contender.
#[derive(Serialize)]
struct Comparison {
    scenario: Scenario,
    description: String,
    /// The same arrivals with no cache to call.
    floor: Measurement,
    contenders: Vec<Measurement>,
}

/// Runs the benchmark as the command line says.
///
/// Those in `guarded` differ only in how they treat unknown keys, and run only that scenario.
pub fn main(contenders: &[Contender], guarded: &[Contender]) -> Result<()> {
    let Some(options) = cli::parse::<Options>() else {
        return Ok(());
    };
    options.check()?;
    let selected = options.shared.select(&[contenders, guarded].concat())?;
    let line_up = |scenario| {
        let mut contenders = selected.clone();
        if scenario != Scenario::UnknownKeys {
            contenders.retain(|it| guarded.iter().all(|guard| guard.name != it.name));
        }
        (scenario, contenders)
    };
    let programme = scenarios(&options)?.into_iter().map(line_up).collect();
    (options.shared.runtime()?).block_on(run(&options, programme))
}

async fn run(options: &Options, programme: Vec<(Scenario, Vec<Contender>)>) -> Result<()> {
    let dir = options.shared.out_dir()?;
    let backend = Backend::open(options.shared.redis_url.as_deref()).await?;
    let progress = report::progress(programme.iter().map(|(_, line_up)| line_up.len()).sum());
    let mut comparisons: Vec<Comparison> = Vec::new();
    for (scenario, contenders) in programme {
        let plan = scenario.plan(options)?;
        let alike = |done: &&Comparison| done.scenario.is_bursty() == scenario.is_bursty();
        let floor = match comparisons.iter().find(alike) {
            Some(done) => done.floor.clone(),
            None => {
                progress.set_message(format!("{scenario}: the generator's floor"));
                run::floor(options, &plan).await?
            }
        };
        let mut comparison = Comparison {
            scenario,
            description: scenario.describe(options),
            floor,
            contenders: Vec::new(),
        };
        for contender in contenders {
            report::announce(&progress, format!("{scenario}: {}", contender.name));
            let measurement = run::measure(options, &backend, &plan, contender).await;
            backend.reset().await?;
            comparison.contenders.push(measurement?);
            progress.inc(1);
        }
        progress.suspend(|| summary::print(&comparison));
        plot::draw(&dir, &comparison, &plan)?;
        comparisons.push(comparison);
    }
    progress.finish_and_clear();

    let targets = summary::targets(options, &comparisons);
    report::print_targets(&targets);
    let results = json!({
        "host": Host::describe(&backend).await,
        "options": options,
        "scenarios": comparisons,
        "targets": targets,
    });
    report::write_json(&dir.join("latency.json"), &results)?;
    println!("\nWrote latency.json and the plots to {}", dir.display());
    Ok(())
}

fn scenarios(options: &Options) -> Result<Vec<Scenario>> {
    let mut scenarios = Scenario::value_variants().to_vec();
    scenarios.retain(|it| options.scenarios.is_empty() || options.scenarios.contains(it));
    if options.shared.redis_url.is_some() {
        for scenario in scenarios.extract_if(.., |scenario| scenario.fault().is_some()) {
            eprintln!("Leaving out {scenario}: it is only done to a throwaway server.");
        }
    }
    ensure!(!scenarios.is_empty(), "no scenario is left to run");
    Ok(scenarios)
}
