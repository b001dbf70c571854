//! Calls on many keys, beside as many single calls in a row. Times are for the whole batch.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::Range;

use anyhow::{Result, ensure};
use herdless::LoadingCache;
use testbed::Relay;

use super::{CAPACITY, SMALL};
use crate::micro::lane::{Lane, caller, check, drive};
use crate::micro::subjects::{Herdless, confirmed};
use crate::micro::suite::{Suite, Unit};
use crate::micro::{Config, HERDLESS, Subject, Value};
use crate::report::Bound;

const IN_A_ROW: &str = "one-by-one";
const PAGE: u64 = 100;

/// Where the keys of a batch are found.
#[derive(Clone, Copy, PartialEq)]
enum Tier {
    L1,
    L2,
    Origin,
}

pub(super) async fn run(suite: &mut Suite) -> Result<()> {
    for (place, tier, name, batch) in [
        ("local", Tier::L1, "hit", PAGE),
        ("local", Tier::L1, "hit", 10_000),
        ("local", Tier::Origin, "miss", PAGE),
        ("local", Tier::Origin, "miss", 10_000),
        ("redis", Tier::L2, "l2-hit", PAGE),
        ("redis", Tier::Origin, "cold-fill", PAGE),
    ] {
        let row = format!("{place}/get_many/{name}/{batch}-keys");
        if suite.wants(&row) {
            reads(suite, &row, place == "redis", tier, batch).await?;
        }
    }
    for place in ["local", "redis"] {
        writes(suite, place).await?;
    }
    exchanges(suite).await
}

async fn with_batch_loader(config: &Config) -> Result<LoadingCache<u64, Value>> {
    let source = config.source.clone();
    let cache = Herdless::builder(config)?.build_with_batch_loader(move |ids: Vec<u64>| {
        source.count_load();
        let values: HashMap<_, _> = ids.into_iter().map(|id| (id, source.value(id))).collect();
        async { Ok::<_, Infallible>(values) }
    })?;
    cache.ready().await?;
    Ok(cache)
}

pub(super) fn page(number: u64, size: u64) -> Range<u64> {
    number * size..(number + 1) * size
}

pub(super) async fn get_many(cache: &LoadingCache<u64, Value>, ids: Range<u64>) -> Result<()> {
    let values = cache.get_many(ids.clone()).await?;
    ensure!(values.len() == ids.count(), "a batch lacks keys");
    values.iter().try_for_each(|(id, value)| check(Some(value.id), *id))
}

async fn reads(suite: &mut Suite, row: &str, redis: bool, tier: Tier, batch: u64) -> Result<()> {
    let (capacity, pages) = match tier {
        Tier::L1 => (2 * batch, 1),
        Tier::L2 => (batch, 100),
        Tier::Origin => (CAPACITY, u64::MAX),
    };
    let config = || Config::new(capacity, SMALL, redis.then_some(&suite.backend));
    let (batched, single) = (config(), config());
    let sources = [batched.source.clone(), single.source.clone()];
    let loads = || sources.iter().map(|source| source.loads()).sum::<u64>();
    let (batched, single) =
        (with_batch_loader(&batched).await?, Herdless::<u64>::start(single).await?);

    let together = caller!([batched] | n | get_many(&batched, page(n % pages, batch)).await?);
    let in_a_row = caller!(
        [single]
            | n
            | for id in page(n % pages, batch) {
                check(single.get(&id).await?, id)?;
            }
    );
    if tier != Tier::Origin {
        drive(&together, 0, 1, pages).await?;
        drive(&in_a_row, 0, pages, 1).await?;
    }
    let filled = loads();
    suite.race(row, 1, [Lane::new(HERDLESS, together), Lane::new(IN_A_ROW, in_a_row)]).await?;
    ensure!(tier == Tier::Origin || loads() == filled, "{row}: reads went to the origin");
    if tier == Tier::L2 {
        suite.faster(row, &[IN_A_ROW], 10.0);
    }
    let _ = batched.shutdown().await;
    single.shutdown().await;
    Ok(())
}

async fn writes(suite: &mut Suite, place: &str) -> Result<()> {
    let rows = ["set_many", "invalidate_many"].map(|call| format!("{place}/{call}/{PAGE}-keys"));
    if !rows.iter().any(|row| suite.wants(row)) {
        return Ok(());
    }
    let config = Config::new(CAPACITY, SMALL, (place == "redis").then_some(&suite.backend));
    let (cache, source) = (with_batch_loader(&config).await?, config.source);
    let pages = CAPACITY / PAGE / 2;
    let ids = move |n| page(n % pages, PAGE);
    let set_many = || {
        caller!(
            [cache, source] | n | {
                let write =
                    cache.set_many(ids(n).map(|id| (id, source.value(id))).collect::<Vec<_>>());
                confirmed(write.await?)?
            }
        )
    };
    let set = caller!(
        [cache, source]
            | n
            | for id in ids(n) {
                confirmed(cache.set(id, source.value(id)).await?)?;
            }
    );
    suite.race(&rows[0], 1, [Lane::new(HERDLESS, set_many()), Lane::new(IN_A_ROW, set)]).await?;

    let together = caller!([cache] | n | confirmed(cache.invalidate_many(ids(n)).await?)?);
    let in_a_row = caller!(
        [cache]
            | n
            | for id in ids(n) {
                confirmed(cache.invalidate(&id).await?)?;
            }
    );
    let lanes = [Lane::new(HERDLESS, together), Lane::new(IN_A_ROW, in_a_row)];
    suite.race(&rows[1], 1, lanes.map(|lane| lane.after(set_many(), pages))).await?;
    let _ = cache.shutdown().await;
    Ok(())
}

/// Counts what a cold batch costs, through a relay that sees the traffic.
async fn exchanges(suite: &mut Suite) -> Result<()> {
    let rows = [("loader-calls", 1.0), ("round-trips", 2.0)]
        .map(|(what, most)| (format!("redis/get_many/cold-fill/{PAGE}-keys/{what}"), most));
    if !rows.iter().any(|(row, _)| suite.wants(row)) {
        return Ok(());
    }
    let Some(server) = suite.backend.throwaway() else {
        eprintln!("Leaving out round trips: they are only counted to a throwaway server.");
        return Ok(());
    };
    let relay = Relay::start(server).await;
    // Far enough away that a pipeline written in several pieces is out before its first reply.
    relay.commands().replies().delay(std::time::Duration::from_millis(20));
    let redis = Some((relay.url(), suite.backend.new_prefix()));
    let config = Config { redis, ..Config::new(CAPACITY, SMALL, None) };
    let cache = with_batch_loader(&config).await?;
    let totals = || [config.source.loads(), relay.commands().counts().round_trips];

    get_many(&cache, page(0, PAGE)).await?;
    let mut samples = [Vec::new(), Vec::new()];
    for round in 1..=suite.rounds() as u64 {
        // A commit that follows the answer belongs to its batch.
        let idle = || {
            testbed::eventually("leases are released", || async { cache.stats().leases_held == 0 })
        };
        idle().await;
        let before = totals();
        get_many(&cache, page(round, PAGE)).await?;
        idle().await;
        for ((samples, after), before) in samples.iter_mut().zip(totals()).zip(before) {
            samples.push((after - before) as f64);
        }
    }
    for ((row, most), samples) in rows.into_iter().zip(samples) {
        suite.record(&row, HERDLESS, Unit::Count, samples);
        suite.target(row.clone(), suite.median(&row, HERDLESS), Bound::AtMost(most));
    }
    let _ = cache.shutdown().await;
    Ok(())
}
