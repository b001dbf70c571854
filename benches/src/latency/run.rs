//! One cache's run of one scenario.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, future, stream};
use parking_lot::Mutex;
use testbed::{Commands, Relay};

use super::generator::{Request, generate};
use super::options::Options;
use super::record::{Measurement, Outcome, Recorder};
use super::scenario::{Fault, Plan};
use super::writes::Writes;
use crate::{Backend, Contender, Fleet, Origin, Setup};

/// A cache starts its TTL a moment after the origin has answered, and that is not staleness.
const TTL_TOLERANCE: Duration = Duration::from_millis(10);

/// Time to set up the histograms and the generator's thread before the first request is due.
const LEAD: Duration = Duration::from_millis(20);

/// Only this many keys, the most popular, wait for the origin while caches are warmed.
const WARMED_IN_REAL_TIME: u64 = 1_000;

/// What the generator, the scheduler and the clock add to every figure.
pub(super) async fn floor(options: &Options, plan: &Plan) -> Result<Measurement> {
    let call = |_| async { Ok(Outcome::Fresh) };
    let recorder = drive(options, &plan.requests, Instant::now() + LEAD, call).await?;
    let requests = plan.requests.len() as u64;
    Ok(recorder.lock().finish("generator floor", requests, &[], Some(0)))
}

pub(super) async fn measure(
    options: &Options,
    backend: &Backend,
    plan: &Plan,
    contender: Contender,
) -> Result<Measurement> {
    let origin = Origin::new(plan.origin, plan.rows);
    let relay = slow_link(options, backend).await;
    let setup = Setup {
        redis_url: relay.as_ref().map_or_else(|| backend.url(), Relay::url),
        prefix: backend.new_prefix(),
        ttl: plan.ttl,
        capacity: options.capacity as u64,
        origin: origin.clone(),
    };
    let fleet = Fleet::start(contender, options.instances, setup).await?;
    let run = async {
        warm_up(options, plan, &fleet).await.context("warming up")?;
        let mark = backend.commands().await;
        origin.take_loads();

        let (start, writes) = (Instant::now() + LEAD, Arc::new(Writes::new(options.instances)));
        let read = {
            let (fleet, writes) = (fleet.clone(), writes.clone());
            move |request| ask(fleet.clone(), writes.clone(), request, start)
        };
        let fleet = fleet.clone();
        let write = move |request| change(fleet.clone(), writes.clone(), request);
        let (recorder, written, before_fault) = tokio::join!(
            drive(options, &plan.requests, start, read),
            drive(options, &plan.writes, start, write),
            strike(backend, plan, start),
        );
        let loads: Vec<_> = origin.take_loads().iter().map(|&at| at - start).collect();
        let commands = match plan.fault {
            Some(_) => before_fault,
            None => backend.commands().await,
        };
        let commands = commands.zip(mark).map(|(now, mark)| now.since(&mark).total());
        let requests = plan.requests.len() as u64;
        let reads = recorder?.lock().finish(contender.name, requests, &loads, commands);
        let failed_writes = written?.lock().failed(plan.writes.len() as u64);
        anyhow::Ok(Measurement { failed_writes, ..reads })
    };
    let measurement = run.await;
    fleet.shutdown().await;
    measurement.context(contender.name)
}

/// A relay before Redis, if the options ask for a round trip or a bandwidth.
async fn slow_link(options: &Options, backend: &Backend) -> Option<Relay> {
    if options.round_trip.is_none() && options.bandwidth.is_none() {
        return None;
    }
    let relay = Relay::start(backend.throwaway()?).await;
    relay.all().delay(options.round_trip.unwrap_or_default() / 2);
    if let Some(bandwidth) = options.bandwidth {
        relay.all().bandwidth(bandwidth);
    }
    Some(relay)
}

async fn drive<F>(
    options: &Options,
    requests: &Arc<[Request]>,
    start: Instant,
    call: impl Fn(Request) -> F + Send + 'static,
) -> Result<Arc<Mutex<Recorder>>>
where
    F: Future<Output = Result<Outcome>> + Send + 'static,
{
    let recorder = Arc::new(Mutex::new(Recorder::new(options.duration)));
    let (timeout, sink) = (options.timeout, recorder.clone());
    let call = move |request: Request| {
        let (deadline, answer) = (start + request.due + timeout, call(request));
        async move {
            let answer = tokio::time::timeout_at(deadline.into(), answer).await;
            answer.context("no answer within --timeout")?
        }
    };
    let record = move |request: Request, latency, outcome: Result<Outcome>| {
        let outcome = outcome.unwrap_or_else(Outcome::Failed);
        sink.lock().record(request.due, latency, outcome);
    };
    generate(requests.clone(), start, call, record).await?;
    Ok(recorder)
}

async fn ask(
    fleet: Arc<Fleet>,
    writes: Arc<Writes>,
    request: Request,
    start: Instant,
) -> Result<Outcome> {
    let (answer, missed) = writes.read(&fleet, request.instance, request.key).await?;
    let age = answer.map(|answer| (start + request.due).duration_since(answer.loaded_at));
    Ok(match (missed, age) {
        (Some(missed), _) => Outcome::Outdated(missed),
        (_, Some(age)) if age > fleet.setup.ttl + TTL_TOLERANCE => Outcome::Stale,
        _ => Outcome::Fresh,
    })
}

async fn change(fleet: Arc<Fleet>, writes: Arc<Writes>, request: Request) -> Result<Outcome> {
    writes.write(&fleet, request.instance, request.key).await?;
    Ok(Outcome::Fresh)
}

/// Causes the plan's fault on time, and returns the server's last count of commands.
async fn strike(backend: &Backend, plan: &Plan, start: Instant) -> Option<Commands> {
    let ((fault, at), server) = plan.fault.zip(backend.throwaway())?;
    tokio::time::sleep_until((start + at).into()).await;
    let commands = server.commands().await;
    match fault {
        Fault::Kill => server.kill(),
        Fault::Freeze => server.freeze(),
    }
    Some(commands)
}

/// Puts the warm keys into Redis and into every instance.
async fn warm_up(options: &Options, plan: &Plan, fleet: &Fleet) -> Result<()> {
    // The popular keys come last and at the true latency, which a cache may take note of.
    let popular = plan.warm_keys.min(WARMED_IN_REAL_TIME);
    let origin = &fleet.setup.origin;
    // With room for all in the pool, keys are loaded together and so expire together.
    origin.pool.add_permits(WARMED_IN_REAL_TIME as usize);
    origin.set_latency(Duration::ZERO);
    read_everywhere(options, fleet, popular..plan.warm_keys).await?;
    origin.set_latency(plan.origin.origin_latency);
    read_everywhere(options, fleet, 0..popular).await?;
    let extra = origin.pool.acquire_many(WARMED_IN_REAL_TIME as u32).await?;
    extra.forget();
    Ok(())
}

async fn read_everywhere(options: &Options, fleet: &Fleet, keys: Range<u64>) -> Result<()> {
    let count = options.instances;
    let read = |key: u64| async move {
        // One after another, so that the first loads and the others copy.
        for turn in 0..count {
            fleet.get((key as usize + turn) % count, key).await?;
        }
        anyhow::Ok(())
    };
    let reads = stream::iter(keys.rev()).map(read);
    let reads = reads.buffer_unordered(WARMED_IN_REAL_TIME as usize);
    reads.try_for_each(future::ok).await
}
