//! `invalidate_tag` and `clear`, over few entries and over many, in both tiers.

use anyhow::{Result, ensure};
use herdless::LoadingCache;

use crate::micro::lane::{Caller, Lane, caller, drive};
use crate::micro::subjects::{Herdless, confirmed};
use crate::micro::suite::{Suite, Unit};
use crate::micro::{Config, Value};

const FEW: &str = "few-entries";
const MANY: &str = "many-entries";
const TAGS: [&str; 2] = ["even", "odd"];

type Cache = LoadingCache<u64, Value>;

pub(super) async fn run(suite: &mut Suite) -> Result<()> {
    let [few, _, many] = suite.sizes();
    let rows = ["invalidate_tag", "clear"].map(|call| format!("redis/{call}/{few}-and-{many}"));
    if !rows.iter().any(|row| suite.wants(row)) {
        return Ok(());
    }
    let caches = [(FEW, filled(suite, few).await?), (MANY, filled(suite, many).await?)];
    // The tag takes the even keys, and leaves the odd ones for `clear`.
    let calls: [fn(&Cache) -> Caller; 2] = [
        |cache| caller!([cache] | _ | confirmed(cache.invalidate_tag(TAGS[0]).await?)?),
        |cache| caller!([cache] | _ | confirmed(cache.clear().await?)?),
    ];
    for (witness, (row, call)) in (0..).zip(rows.iter().zip(calls)) {
        if !suite.wants(row) {
            continue;
        }
        // Only the first call finds live entries, so it is shown by itself.
        for (name, cache) in &caches {
            ensure!(cache.get_cached(&witness).await?.is_some(), "{row}: nothing to invalidate");
            let took = drive(&call(cache), 0, 1, 1).await?;
            let took = vec![took.as_nanos() as f64];
            suite.record(&format!("{row}/first"), name, Unit::Nanoseconds, took);
            ensure!(cache.get_cached(&witness).await?.is_none(), "{row}: an entry survived");
        }
        suite.race(row, 1, caches.iter().map(|(name, cache)| Lane::new(name, call(cache)))).await?;
        suite.ratio(format!("{row}: many / few"), [(row, MANY), (row, FEW)], 1.25);
    }
    for (_, cache) in caches {
        let _ = cache.shutdown().await;
    }
    Ok(())
}

async fn filled(suite: &Suite, entries: u64) -> Result<Cache> {
    const CHUNK: u64 = 250;
    const WRITERS: u64 = 4;
    let config = Config::new(2 * entries, 0, Some(&suite.backend));
    let builder = Herdless::builder(&config)?;
    let builder = builder.tags(|id: &u64, _| vec![TAGS[*id as usize % 2].to_owned()]);
    let source = config.source;
    let Herdless(cache) = Herdless::build(builder, source.clone()).await?;
    let write = caller!(
        [cache, source] | n | {
            let chunk: Vec<_> =
                (n * CHUNK..(n + 1) * CHUNK).map(|id| (id, source.value(id))).collect();
            confirmed(cache.set_many(chunk).await?)?
        }
    );
    drive(&write, 0, WRITERS, entries / CHUNK / WRITERS).await?;
    Ok(cache)
}
