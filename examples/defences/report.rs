//! Runs each scenario at full size, and prints its counts.

use std::time::Duration;

use herdless::{BoxError, Cache, Redis};
use testbed::Server;

use super::{avalanche, breakdown, penetration};

pub(crate) async fn print(only: Option<&str>) -> Result<(), BoxError> {
    for name in only.map_or(vec!["breakdown", "penetration", "avalanche"], |name| vec![name]) {
        match name {
            "breakdown" => hot_key().await?,
            "penetration" => unknown_keys().await?,
            "avalanche" => {
                mass_expiry().await?;
                redis_killed().await?;
            }
            _ => return Err("the choices are breakdown, penetration and avalanche".into()),
        }
        println!();
    }
    Ok(())
}

async fn hot_key() -> Result<(), BoxError> {
    let (server, ttl) = (Server::start().await, Duration::from_secs(3));
    println!(
        "Breakdown: four instances read one key for five TTLs of {ttl:?}; a load takes 80 ms."
    );
    println!("{:<24}{:>12}{:>12}{:>12}{:>12}", "", "requests", "waited", "stale", "loads");
    let run = |refresh_ahead| breakdown::hot_key(&server, Redis::builder, ttl, refresh_ahead);
    let (without, with) = tokio::try_join!(run(false), run(true))?;
    for (name, counts) in [("no refresh-ahead", without), ("refresh-ahead", with)] {
        let breakdown::Counts { requests, waited, stale, loads } = counts;
        println!("{name:<24}{requests:>12}{waited:>12}{stale:>12}{loads:>12}");
    }
    Ok(())
}

async fn unknown_keys() -> Result<(), BoxError> {
    const KEYS: u64 = 1_000_000;
    println!("Penetration: {KEYS} real keys, and requests for random unknown ones.");
    println!(
        "{:<24}{:>12}{:>12}{:>12}{:>12}{:>12}",
        "", "requests", "to Redis", "loads", "real denied", "real hits"
    );
    // Every request gets through without a filter, so a tenth of them makes the point.
    let runs =
        [("no flood", 0, false), ("no filter", KEYS / 10, false), ("filter at 1%", KEYS, true)];
    for (name, requests, filtered) in runs {
        let server = Server::start().await;
        let redis = Redis::open(server.url())?;
        let penetration::Counts { reached_redis, loads, real_denied, real_hit_ratio } =
            penetration::unknown_keys(redis, KEYS, requests, filtered).await?;
        let hits = real_hit_ratio * 100.0;
        println!(
            "{name:<24}{requests:>12}{reached_redis:>12}{loads:>12}{real_denied:>12}{hits:>11.1}%"
        );
    }
    Ok(())
}

#[cfg(feature = "test-util")]
async fn mass_expiry() -> Result<(), BoxError> {
    const KEYS: u64 = 100_000;
    println!("Avalanche: {KEYS} keys are loaded at once. How many expire in each second?");
    let row = |cells: [usize; 7]| cells.map(|cell| format!("{cell:>8}")).concat();
    println!("{:<24}{}", "second", row([54, 55, 56, 57, 58, 59, 60]));
    for (name, jitter) in [("no jitter", 0.0), ("jitter 0.1", 0.1)] {
        let builder = Cache::builder("products").jitter(jitter);
        println!("{name:<24}{}", row(avalanche::mass_expiry(builder, KEYS).await?));
    }
    Ok(())
}

#[cfg(not(feature = "test-util"))]
async fn mass_expiry() -> Result<(), BoxError> {
    println!("Avalanche: mass expiry is left out, since it needs `--features test-util`.");
    Ok(())
}

async fn redis_killed() -> Result<(), BoxError> {
    println!("\nAvalanche: Redis is killed while 1,000 callers read cold keys.");
    println!("{:<24}{:>12}{:>12}{:>12}", "", "loads", "at once", "failed");
    for (name, limit) in [("no limit", usize::MAX), ("limit of 128", 128)] {
        let server = Server::start().await;
        let builder = Cache::builder("products").redis(Redis::open(server.url())?);
        let avalanche::Counts { loads, most_at_once, failed } =
            avalanche::redis_killed(&server, builder.max_concurrent_loads(limit), 1_000).await?;
        println!("{name:<24}{loads:>12}{most_at_once:>12}{failed:>12}");
    }
    Ok(())
}
