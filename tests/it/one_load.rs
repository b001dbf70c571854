//! Promise 1: however many callers and instances miss a key, the origin sees one load.

use herdless::{ErrorKind, Source};
use testbed::{Server, eventually};

use crate::support::{Origin, assert_idle, ms, shared, spawn_get, value};

#[tokio::test(flavor = "multi_thread")]
async fn a_herd_on_four_instances_makes_one_load() {
    let (server, origin) = (Server::start().await, Origin::default());
    let mut instances = Vec::new();
    for _ in 0..4 {
        instances.push(origin.serve(shared(&server.url())).await);
    }
    origin.hold_next(usize::MAX);
    let callers: Vec<_> = (0..1_000).map(|n| spawn_get(&instances[n % 4], 7)).collect();
    let waiting = || instances.iter().map(|cache| cache.stats().lease_waits).sum::<u64>();
    eventually("three instances wait for the lease", || async { waiting() == 3 }).await;
    origin.release();

    for caller in callers {
        assert_eq!(value(caller.await.unwrap()), Some(1));
    }
    assert_eq!(origin.loads(), 1);
    assert_eq!(server.keys("herdless:test:*").await, ["herdless:test:7"]);
    assert_idle(instances.iter().map(|cache| &**cache)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_is_not_cached_and_frees_the_lease_at_once() {
    let (server, origin) = (Server::start().await, Origin::default());
    let a = origin.serve(shared(&server.url()).lease(ms(60_000))).await;
    let b = origin.serve(shared(&server.url())).await;
    origin.set_failing(true);
    assert_eq!(a.get(&7).await.unwrap_err().kind(), ErrorKind::Loader);

    origin.set_failing(false);
    origin.write(7, 2);
    assert_eq!(value(b.get(&7).await), Some(2));
    assert_eq!(a.get(&7).await.unwrap().unwrap().source(), Source::L2);
    origin.until_loads(2).await;
    assert_idle([&*a, &*b]).await;
}
