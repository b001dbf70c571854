//! Promise 6: no input panics it, nothing is left behind, and a handle works on any runtime.

mod input;
mod runtimes;
mod shutdown;
mod types;

use std::sync::Arc;

use herdless::{Cache, ErrorKind};
use testbed::{Server, eventually};
use tokio::runtime::Handle;

use crate::support::{Origin, assert_idle, local, patient, shared, spawn_get, value};

async fn until_nothing_runs(server: &Server) {
    eventually("no connection is left", || async { server.clients().await == 0 }).await;
    eventually("no task is left", || async { Handle::current().metrics().num_alive_tasks() == 0 })
        .await;
}

#[tokio::test]
async fn dropping_the_last_handle_leaves_no_task_or_connection() {
    let (server, origin) = (Server::start().await, Origin::default());
    let cache = origin.serve(shared(&server.url())).await;
    cache.get(&7).await.unwrap();
    cache.set(8, 2).await.unwrap();
    cache.keep_warm(9).unwrap();
    assert_eq!(server.clients().await, 2);
    drop(cache);
    until_nothing_runs(&server).await;
}

#[tokio::test]
async fn a_load_outlives_the_last_handle_and_then_all_is_gone() {
    let (server, origin) = (Server::start().await, Origin::default());
    let cache = origin.serve(shared(&server.url())).await;
    origin.hold_next(1);
    let caller = spawn_get(&cache, 7);
    origin.until_loads(1).await;
    caller.abort();
    caller.await.unwrap_err();
    drop(cache);
    origin.release();
    until_nothing_runs(&server).await;

    let next = origin.serve(shared(&server.url())).await;
    assert_eq!(value(next.get_cached(&7).await), Some(1));
    assert_idle([&*next]).await;
}

#[tokio::test]
async fn dropping_a_cache_whose_redis_is_down_stops_the_dialling() {
    let server = Server::start().await;
    server.kill();
    let cache = Origin::default().attach(shared(&server.url()));
    cache.invalidate(&7).await.unwrap();
    drop(cache);
    server.restart().await;
    until_nothing_runs(&server).await;
}

#[tokio::test]
async fn the_link_closes_with_its_last_cache_and_opens_for_a_new_one() {
    let (server, origin) = (Server::start().await, Origin::default());
    let redis = patient().open(server.url()).unwrap();
    let serve = || origin.serve(local().redis(redis.clone()));
    let (first, second) = (serve().await, serve().await);
    assert!(first.shutdown().await.is_clean());
    assert_eq!(first.ready().await.unwrap_err().kind(), ErrorKind::ShutDown);
    second.set(7, 2).await.unwrap();
    assert!(second.shutdown().await.is_clean());
    until_nothing_runs(&server).await;

    let third = serve().await;
    assert_eq!(value(third.get(&7).await), Some(2));
    assert_idle([&*first, &*second, &*third]).await;
}

#[tokio::test]
async fn dropping_a_cache_frees_its_values() {
    let value = Arc::new(());
    let cache = Cache::builder("test").build().unwrap();
    for key in 0..1_000 {
        cache.set(key % 100, value.clone()).await.unwrap();
    }
    drop(cache);
    eventually("every copy is dropped", || async { Arc::strong_count(&value) == 1 }).await;
}

#[tokio::test]
async fn a_weigher_bounds_l1_by_weight() {
    let options = local().max_capacity(1_000).weigher(|_, weight| *weight as u32);
    let cache = options.build().unwrap();
    for (weight, most) in [(100, 10), (0, 1_000)] {
        for key in 0..3_000 {
            cache.set(key, weight).await.unwrap();
        }
        let stats = cache.stats();
        assert!((1..=most).contains(&stats.l1_entries) && stats.l1_weight <= 1_000, "{stats:?}");
    }
    let heavy = cache.get_with(&u64::MAX, || async { Ok::<_, std::io::Error>(Some(1_001)) }).await;
    assert_eq!(value(heavy), Some(1_001), "one that cannot fit still reaches its caller");
    assert!(cache.stats().l1_weight <= 1_000);
    assert_eq!(value(cache.get_cached(&u64::MAX).await), None);
    assert_idle([&cache]).await;
}

#[tokio::test]
async fn a_value_evicted_from_l1_comes_back_from_redis() {
    let (server, origin) = (Server::start().await, Origin::default());
    let cache = origin.serve(shared(&server.url()).max_capacity(10)).await;
    for key in (0..100).chain(0..100) {
        assert_eq!(value(cache.get(&key).await), Some(1));
    }
    assert_eq!((origin.loads(), cache.stats().l1_entries), (100, 10));
    assert_idle([&*cache]).await;
}
