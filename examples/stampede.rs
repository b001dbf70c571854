//! The main job: 1,000 callers miss one key at once, and the origin takes 80 ms.
//!
//! With `redis-server` on the PATH, it also runs four instances on a throwaway server, and then
//! kills that server under traffic.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use herdless::{BoxError, Builder, Cache, LoadingCache, Redis};
use testbed::Server;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

const CALLERS: usize = 1_000;
const QUERY_TIME: Duration = Duration::from_millis(80);
const POOL_SIZE: usize = 50;

/// Stands in for a database behind a connection pool.
struct Origin {
    pool: Semaphore,
    loads: AtomicUsize,
}

impl Origin {
    fn new() -> Arc<Self> {
        Arc::new(Self { pool: Semaphore::new(POOL_SIZE), loads: AtomicUsize::new(0) })
    }

    async fn product(self: Arc<Self>, id: u64) -> Result<Option<String>, Infallible> {
        let _connection = self.pool.acquire().await;
        self.loads.fetch_add(1, Ordering::Relaxed);
        tokio::time::sleep(QUERY_TIME).await;
        Ok(Some(format!("product {id}")))
    }

    fn loads(&self) -> usize {
        self.loads.load(Ordering::Relaxed)
    }

    fn behind(
        self: &Arc<Self>,
        cache: Builder<u64, String>,
    ) -> Result<LoadingCache<u64, String>, herdless::Error> {
        let origin = self.clone();
        cache.build_with_loader(move |id| origin.clone().product(id))
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    println!(
        "{CALLERS} callers ask for one cold key. The origin takes {QUERY_TIME:?} and has {POOL_SIZE} connections.\n"
    );
    println!("{:<32}{:>12}{:>10}{:>10}", "", "origin loads", "p50", "p99");

    let origin = Origin::new();
    let latencies = herd(|_| origin.clone().product(42)).await?;
    print_row("no cache", &origin, &latencies);

    let origin = Origin::new();
    let alone = [origin.behind(Cache::builder("products"))?];
    print_row("herdless, in process", &origin, &herd_on(&alone).await?);

    if !testbed::server_is_installed() {
        println!(
            "\nLeft out, since redis-server is not on the PATH: four instances that share one"
        );
        println!("load, and stale values while Redis is down.");
        return Ok(());
    }
    let (server, origin) = (Server::start().await, Origin::new());
    let mut instances = Vec::new();
    for _ in 0..4 {
        let cache = origin.behind(Cache::builder("products").redis(Redis::open(server.url())?))?;
        cache.ready().await?;
        instances.push(cache);
    }
    print_row("herdless, 4 instances on Redis", &origin, &herd_on(&instances).await?);

    println!("\nThe same instances under steady traffic, for a second each:\n");
    println!(
        "{:<16}{:>8}{:>8}{:>8}{:>14}{:>10}",
        "", "fresh", "stale", "failed", "origin loads", "slowest"
    );
    traffic("Redis up", &instances, &origin).await;
    tokio::join!(traffic("Redis killed", &instances, &origin), async { server.kill() });
    server.restart().await;
    for cache in &instances {
        testbed::eventually("the link is back", || async { cache.ready().await.is_ok() }).await;
    }
    traffic("Redis back", &instances, &origin).await;
    Ok(())
}

async fn herd_on(instances: &[LoadingCache<u64, String>]) -> Result<Vec<Duration>, BoxError> {
    herd(|caller| {
        let cache = instances[caller % instances.len()].clone();
        async move { cache.get(&42).await }
    })
    .await
}

/// Each caller's latency, in order.
async fn herd<F, T, E>(call: impl Fn(usize) -> F) -> Result<Vec<Duration>, BoxError>
where
    F: Future<Output = Result<T, E>> + Send + 'static,
    E: Into<BoxError> + Send + 'static,
{
    let mut callers = JoinSet::new();
    for caller in 0..CALLERS {
        let (call, started) = (call(caller), Instant::now());
        callers.spawn(async move { call.await.map(|_| started.elapsed()) });
    }
    let latencies: Result<Vec<_>, E> = callers.join_all().await.into_iter().collect();
    let mut latencies = latencies.map_err(Into::into)?;
    latencies.sort();
    Ok(latencies)
}

fn print_row(name: &str, origin: &Origin, latencies: &[Duration]) {
    let millis = |percentile: usize| latencies[latencies.len() * percentile / 100].as_millis();
    println!("{name:<32}{:>12}{:>7} ms{:>7} ms", origin.loads(), millis(50), millis(99));
}

async fn traffic(name: &str, instances: &[LoadingCache<u64, String>], origin: &Origin) {
    let (mut fresh, mut stale, mut failed, mut slowest) = (0, 0, 0, Duration::ZERO);
    let (loads_before, mut pace) =
        (origin.loads(), tokio::time::interval(Duration::from_millis(1)));
    for cache in instances.iter().cycle().take(1_000) {
        pace.tick().await;
        let started = Instant::now();
        match cache.get(&42).await {
            Ok(Some(product)) if product.is_stale() => stale += 1,
            Ok(_) => fresh += 1,
            Err(_) => failed += 1,
        }
        slowest = slowest.max(started.elapsed());
    }
    let loads = origin.loads() - loads_before;
    println!("{name:<16}{fresh:>8}{stale:>8}{failed:>8}{loads:>14}{slowest:>10.1?}");
}
