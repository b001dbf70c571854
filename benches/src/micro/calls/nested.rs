//! Pages that are built from cached rows, beside pages whose loader reads the same rows untracked.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use herdless::{Cache, LoadingCache, Redis};
use testbed::{Relay, eventually};

use super::SMALL;
use super::batches::{get_many, page};
use crate::micro::lane::{Caller, Lane, caller, check, drive};
use crate::micro::subjects::{Herdless, confirmed, link};
use crate::micro::suite::{Suite, Unit, counted};
use crate::micro::{HERDLESS, Source, TTL, Value};
use crate::report::Bound;

const UNTRACKED: &str = "untracked";
const INPUTS: u64 = 100;
/// Pages that have no row in common. A power of two, to be picked without a division.
const PAGES: u64 = 1_024;
/// More than any cache here is given, unless its row is to include evictions.
const ROOM: u64 = 200_000;

pub(super) async fn run(suite: &mut Suite) -> Result<()> {
    for place in ["local", "redis"] {
        for pages in [1, PAGES] {
            hits(suite, place, pages).await?;
        }
        invalidations(suite, place).await?;
        cold_loads(suite, place).await?;
    }
    l2_hits(suite).await?;
    exchanges(suite).await
}

/// A cache of rows, and the caches of pages that are built on it, as one process would have them.
struct Instance {
    redis: Option<Redis>,
    rows: LoadingCache<u64, Value>,
    built: Vec<Pages>,
}

#[derive(Clone)]
struct Pages {
    name: &'static str,
    cache: LoadingCache<u64, Value>,
    source: Arc<Source>,
}

impl Instance {
    async fn start(suite: &Suite, place: &str) -> Result<Self> {
        let redis = || link(&suite.backend.url(), &suite.backend.new_prefix());
        Self::on((place == "redis").then(redis).transpose()?).await
    }

    async fn on(redis: Option<Redis>) -> Result<Self> {
        let rows = Cache::builder("rows").ttl(TTL).max_capacity(ROOM).optional_redis(redis.clone());
        let Herdless(rows) = Herdless::build(rows, Source::new(SMALL)).await?;
        Ok(Self { redis, rows, built: Vec::new() })
    }

    /// Page `id` reads the rows `rows_of(id)`. They are its inputs unless `name` is [`UNTRACKED`].
    async fn pages(
        &mut self,
        name: &'static str,
        capacity: u64,
        rows_of: impl Fn(u64) -> Range<u64> + Send + Sync + 'static,
    ) -> Result<Pages> {
        let source = Source::new(SMALL);
        let (rows, origin) = (self.rows.clone(), source.clone());
        let cache = Cache::builder(name)
            .ttl(TTL)
            .max_capacity(capacity)
            .optional_redis(self.redis.clone())
            .build_with_loader(move |id| {
                let (rows, origin, ids) = (rows.clone(), origin.clone(), rows_of(id));
                async move {
                    let read = get_many(&rows, ids);
                    if name == UNTRACKED { herdless::untracked(read).await } else { read.await }?;
                    anyhow::Ok(Some(origin.load(id).await))
                }
            })?;
        cache.ready().await?;
        let pages = Pages { name, cache, source };
        self.built.push(pages.clone());
        Ok(pages)
    }

    /// Pages with 100 inputs, and pages with none.
    async fn contenders(&mut self, capacity: u64) -> Result<[Pages; 2]> {
        let rows_of = |id| page(id % PAGES, INPUTS);
        Ok([
            self.pages(HERDLESS, capacity, rows_of).await?,
            self.pages(UNTRACKED, capacity, rows_of).await?,
        ])
    }

    /// Caches rows a page at a time, which the default limit on loads has room for.
    async fn load_rows(&self, ids: Range<u64>) -> Result<()> {
        for first in ids.step_by(INPUTS as usize) {
            get_many(&self.rows, first..first + INPUTS).await?;
        }
        settle(&self.rows).await;
        Ok(())
    }

    async fn end(self) {
        for pages in self.built {
            let _ = pages.cache.shutdown().await;
        }
        let _ = self.rows.shutdown().await;
    }
}

impl Pages {
    /// Reads page `n & mask`.
    fn reader(&self, mask: u64) -> Caller {
        let cache = &self.cache;
        caller!([cache] | n | check(cache.get(&(n & mask)).await?.map(|it| it.id), n & mask)?)
    }

    /// Loads the pages below `count`, none of which may be cached.
    async fn load(&self, count: u64) -> Result<()> {
        let (before, tasks) = (self.source.loads(), if count.is_multiple_of(16) { 16 } else { 1 });
        drive(&self.reader(u64::MAX), 0, tasks, count / tasks).await?;
        ensure!(self.source.loads() - before == count, "a page outlived one of its rows");
        settle(&self.cache).await;
        Ok(())
    }
}

/// Waits for the commits that follow their answers.
async fn settle(cache: &LoadingCache<u64, Value>) {
    eventually("leases are released", || async { cache.stats().leases_held == 0 }).await;
}

/// Hits on `held` pages: in quiet, and during writes to rows that only other pages are built from.
async fn hits(suite: &mut Suite, place: &str, held: u64) -> Result<()> {
    let row = |when: &str| format!("{place}/nested/hit/{}/{when}", counted(held, "page"));
    let writes = |dependants| row(&format!("writes-with-{}", counted(dependants, "dependant")));
    // A write marks a few dependants one by one, and has another way to reach many.
    let rows = [(row("quiet"), None), (writes(1), Some(1)), (writes(48), Some(48))];
    for (row, dependants) in rows {
        if !suite.wants(&row) {
            continue;
        }
        let mut instance = Instance::start(suite, place).await?;
        let contenders = instance.contenders(ROOM).await?;
        instance.load_rows(0..held * INPUTS).await?;
        for pages in &contenders {
            pages.load(held).await?;
        }
        let lanes = contenders.iter().map(|pages| Lane::new(pages.name, pages.reader(held - 1)));
        match dependants {
            None => suite.race(&row, 1, lanes).await?,
            Some(dependants) => {
                race_during_writes(suite, &row, lanes, &mut instance, dependants).await?;
            }
        }
        let all_hit = contenders.iter().all(|pages| pages.source.loads() == held);
        ensure!(all_hit, "{row}: a page was loaded again");
        suite.within(&row, UNTRACKED, 1.05);
        instance.end().await;
    }
    Ok(())
}

/// Every millisecond, invalidates another of the rows that `dependants` other pages are built from.
async fn race_during_writes(
    suite: &mut Suite,
    row: &str,
    lanes: impl Iterator<Item = Lane>,
    instance: &mut Instance,
    dependants: u64,
) -> Result<()> {
    // Enough for a race of the default length, which then is not disturbed by loads.
    const WRITTEN: Range<u64> = PAGES * INPUTS..PAGES * INPUTS + 3_000;
    instance.load_rows(WRITTEN).await?;
    let others = instance.pages("others", ROOM, |_| WRITTEN).await?;
    others.load(dependants).await?;

    let (start, mut writes) = (Instant::now(), 0_u32);
    let mut ticks = tokio::time::interval(Duration::from_millis(1));
    let write = async {
        loop {
            for id in WRITTEN {
                ticks.tick().await;
                confirmed(instance.rows.invalidate(&id).await?)?;
                writes += 1;
            }
            instance.load_rows(WRITTEN).await?;
            others.load(dependants).await?;
        }
    };
    tokio::select! {
        raced = suite.race(row, 1, lanes) => raced,
        failed = write => failed,
    }?;
    let rate = (f64::from(writes) / start.elapsed().as_secs_f64()).round();
    suite.record(&format!("{row}/writes-a-second"), HERDLESS, Unit::Count, vec![rate]);
    Ok(())
}

/// One call in a round, on a row whose dependants have just been loaded in this process.
async fn invalidations(suite: &mut Suite, place: &str) -> Result<()> {
    const MANY: u64 = 10_000;
    const LANES: [(&str, u64); 2] = [("1-dependant", 1), ("10000-dependants", MANY)];
    let row = format!("{place}/nested/invalidate");
    if !suite.wants(&row) {
        return Ok(());
    }
    let mut instance = Instance::start(suite, place).await?;
    let mut lanes = Vec::new();
    for ((name, dependants), written) in LANES.into_iter().zip([0, 2]) {
        // Both lanes load as many pages, so that the processor's caches are equally cold.
        let other = written + 1;
        let rows_of = move |id| page(if id < dependants { written } else { other }, 1);
        let (pages, rows) = (instance.pages(name, ROOM, rows_of).await?, &instance.rows);
        let load = caller!(
            [rows, pages] | _ | {
                confirmed(rows.invalidate(&other).await?)?;
                pages.load(MANY).await?
            }
        );
        let invalidate = caller!([rows] | _ | confirmed(rows.invalidate(&written).await?)?);
        lanes.push(Lane::new(name, invalidate).after(load, 1));
    }
    suite.race(&row, 1, lanes).await?;
    let [(one, _), (many, _)] = LANES;
    suite.ratio(format!("{row}: {many} / {one}"), [(&row, many), (&row, one)], 1.25);
    instance.end().await;
    Ok(())
}

/// Every page is new and finds its cache full. Its rows are in memory.
async fn cold_loads(suite: &mut Suite, place: &str) -> Result<()> {
    let row = format!("{place}/nested/cold-load");
    if !suite.wants(&row) {
        return Ok(());
    }
    let mut instance = Instance::start(suite, place).await?;
    let contenders = instance.contenders(PAGES).await?;
    instance.load_rows(0..PAGES * INPUTS).await?;
    for pages in &contenders {
        pages.load(PAGES).await?;
    }
    let lanes = contenders.map(|it| Lane::new(it.name, it.reader(u64::MAX)).starting_at(PAGES));
    suite.race(&row, 1, lanes).await?;
    instance.end().await;
    Ok(())
}

/// Each page is new to an instance that has read none of its rows. Another has just built it.
async fn l2_hits(suite: &mut Suite) -> Result<()> {
    const MOST_IN_A_ROUND: u64 = 256;
    let row = "redis/nested/l2-hit";
    if !suite.wants(row) {
        return Ok(());
    }
    let (url, prefix) = (suite.backend.url(), suite.backend.new_prefix());
    let mut builder = Instance::on(Some(link(&url, &prefix)?)).await?;
    let mut reader = Instance::on(Some(link(&url, &prefix)?)).await?;
    let (built, read) = (builder.contenders(ROOM).await?, reader.contenders(ROOM).await?);
    let lanes = built.iter().zip(&read).map(|(built, read)| {
        let cache = &built.cache;
        let build = caller!(
            [cache] | n | {
                cache.get(&n).await?;
                settle(&cache).await
            }
        );
        Lane::new(read.name, read.reader(u64::MAX)).after(build, MOST_IN_A_ROUND)
    });
    suite.race(row, 1, lanes).await?;
    ensure!(read.iter().all(|it| it.source.loads() == 0), "{row}: reads went to the origin");
    builder.end().await;
    reader.end().await;
    Ok(())
}

/// Counts what such an L2 hit costs, through a relay that sees the reader's traffic.
async fn exchanges(suite: &mut Suite) -> Result<()> {
    let row = "redis/nested/l2-hit/round-trips";
    if !suite.wants(row) {
        return Ok(());
    }
    let Some(server) = suite.backend.throwaway() else {
        eprintln!("Leaving out round trips: they are only counted to a throwaway server.");
        return Ok(());
    };
    let (relay, prefix) = (Relay::start(server).await, suite.backend.new_prefix());
    // Far enough away that a pipeline written in several pieces is out before its first reply.
    relay.commands().replies().delay(Duration::from_millis(20));
    let mut builder = Instance::on(Some(link(&server.url(), &prefix)?)).await?;
    let mut reader = Instance::on(Some(link(&relay.url(), &prefix)?)).await?;
    let (built, read) = (builder.contenders(ROOM).await?, reader.contenders(ROOM).await?);
    let rounds = suite.rounds() as u64;
    for (built, read) in built.iter().zip(read) {
        built.load(rounds).await?;
        let mut samples = Vec::new();
        for id in 0..rounds {
            let before = relay.commands().counts().round_trips;
            drive(&read.reader(u64::MAX), id, 1, 1).await?;
            samples.push((relay.commands().counts().round_trips - before) as f64);
        }
        ensure!(read.source.loads() == 0, "{row}: reads went to the origin");
        suite.record(row, read.name, Unit::Count, samples);
    }
    suite.target(row.to_owned(), suite.median(row, HERDLESS), Bound::AtMost(2.0));
    builder.end().await;
    reader.end().await;
    Ok(())
}
