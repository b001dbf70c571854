//! Many keys expire together, or Redis is lost.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use herdless::{BoxError, Builder};
use testbed::Server;
use tokio::task::JoinSet;

/// Loads the keys in one instant of a manual clock, with the default TTL of 60 s. Counts those that
/// expire in each of its last seven seconds, each of which is a load for its next reader.
#[cfg(feature = "test-util")]
pub(crate) async fn mass_expiry(
    builder: Builder<u64, u64>,
    keys: u64,
) -> Result<[usize; 7], BoxError> {
    let clock = herdless::ManualClock::new();
    let builder = builder.clock(clock.clone()).max_capacity(keys).load_timeout(Duration::MAX);
    let cache = builder.build_with_batch_loader(|ids| async move {
        Ok::<_, Infallible>(ids.into_iter().map(|id| (id, id)).collect())
    })?;
    cache.get_many(0..keys).await?;
    clock.advance(Duration::from_secs(53));

    let (mut fresh, mut expired): (Vec<_>, _) = ((0..keys).collect(), [0; 7]);
    for expired in &mut expired {
        clock.advance(Duration::from_secs(1));
        for id in std::mem::take(&mut fresh) {
            match cache.get_cached(&id).await? {
                Some(_) => fresh.push(id),
                None => *expired += 1,
            }
        }
    }
    Ok(expired)
}

#[derive(Debug)]
pub(crate) struct Counts {
    pub(crate) loads: usize,
    pub(crate) most_at_once: usize,
    pub(crate) failed: usize,
}

#[derive(Default)]
struct Origin {
    loads: AtomicUsize,
    running: AtomicUsize,
    most_at_once: AtomicUsize,
}

impl Origin {
    async fn product(self: Arc<Self>, id: u64) -> Result<Option<u64>, Infallible> {
        self.loads.fetch_add(1, SeqCst);
        self.most_at_once.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
        tokio::time::sleep(Duration::from_millis(80)).await;
        self.running.fetch_sub(1, SeqCst);
        Ok(Some(id))
    }
}

/// Each caller reads five cold keys in turn. Redis is killed after a fifth of the loads.
pub(crate) async fn redis_killed(
    server: &Server,
    builder: Builder<u64, u64>,
    callers: u64,
) -> Result<Counts, BoxError> {
    let origin = Arc::new(Origin::default());
    let source = origin.clone();
    let cache = builder.build_with_loader(move |id| source.clone().product(id))?;
    cache.ready().await?;

    let mut failures = JoinSet::new();
    for caller in 0..callers {
        let cache = cache.clone();
        failures.spawn(async move {
            let mut failed = 0;
            for id in 5 * caller..5 * (caller + 1) {
                failed += usize::from(!matches!(cache.get(&id).await, Ok(Some(got)) if *got == id));
            }
            failed
        });
    }
    testbed::eventually("the traffic flows", || async {
        origin.loads.load(SeqCst) as u64 >= callers
    })
    .await;
    server.kill();
    let failed = failures.join_all().await.into_iter().sum();
    testbed::eventually("the cache is idle", || async {
        let stats = cache.stats();
        stats.flights + stats.leases_held + stats.running_loads + stats.queued_loads == 0
    })
    .await;
    let (loads, most_at_once) = (origin.loads.load(SeqCst), origin.most_at_once.load(SeqCst));
    Ok(Counts { loads, most_at_once, failed })
}
