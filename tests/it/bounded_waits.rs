//! Promise 5: every wait has a deadline, and one that cannot end is an error at once.

use std::io;
use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt, join_all};
use herdless::{Cache, Error, ErrorKind, ManualClock};
use tokio::sync::{Barrier, oneshot};
use tokio::time::Instant;

use crate::one_load::rig::{FOREVER, Pair, fresh, promptly, stale, until, until_no_entries};
use crate::support::{Answer, Origin, assert_idle, local, ms, shared, spawn_get, value};

#[tokio::test]
async fn a_loader_that_never_returns_is_dropped_and_frees_both_locks() {
    let pair = Pair::start().await;
    let options = shared(&pair.server.url()).lease(FOREVER).load_timeout(ms(1_000));
    let cache = pair.origin.serve(options.max_concurrent_loads(1)).await;
    let (alive, dropped) = oneshot::channel::<()>();
    let hang = || async move {
        let _alive = alive;
        std::future::pending::<io::Result<Option<u64>>>().await
    };
    assert_eq!(cache.get_with(&7, hang).await.unwrap_err().kind(), ErrorKind::Timeout);
    promptly(dropped).await.unwrap_err();
    until_no_entries(&pair.server).await;
    assert_eq!((cache.stats().leases_won, cache.stats().load_timeouts), (1, 1));
    assert_eq!(value(cache.get(&7).await), Some(1));
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn waiting_for_a_peer_ends_at_the_load_timeout() {
    let pair = Pair::with(|options| options.load_timeout(FOREVER)).await;
    let waiter = pair.origin.serve(shared(&pair.server.url()).load_timeout(ms(300))).await;
    pair.origin.hold_next(1);
    let holder = spawn_get(&pair.a, 7);
    pair.origin.until_loads(1).await;
    assert_eq!(promptly(waiter.get(&7)).await.unwrap_err().kind(), ErrorKind::Timeout);
    assert_idle([&*waiter]).await;
    pair.origin.release();
    assert_eq!(value(holder.await.unwrap()), Some(1));
    assert_eq!(pair.origin.loads(), 1);
    pair.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_caller_with_a_stale_value_waits_only_for_the_soft_timeout() {
    let (origin, clock) = (Origin::default(), ManualClock::new());
    let cache = origin.serve(local().clock(clock.clone())).await;
    cache.get(&7).await.unwrap();
    clock.advance(ms(60_000));
    origin.write(7, 2);
    origin.hold_next(1);
    let started = Instant::now();
    assert_eq!(stale(cache.get(&7).await), 1);
    assert_eq!(started.elapsed(), ms(1_000));

    origin.release();
    assert_idle([&*cache]).await;
    assert_eq!((fresh(cache.get(&7).await), origin.loads()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn time_in_the_queue_counts_towards_the_load_timeout() {
    let origin = Origin::default();
    let cache = origin.serve(local().max_concurrent_loads(1).max_queued_loads(2)).await;
    origin.hold_next(usize::MAX);
    let started = Instant::now();
    let callers: Vec<_> = (0..3).map(|key| spawn_get(&cache, key)).collect();
    until(&cache, "two are queued", |stats| stats.queued_loads == 2).await;
    assert_eq!(cache.get(&3).await.unwrap_err().kind(), ErrorKind::Overloaded);
    for caller in join_all(callers).await {
        assert_eq!(caller.unwrap().unwrap_err().kind(), ErrorKind::Timeout);
    }
    assert_eq!(started.elapsed(), ms(10_000));
    assert_idle([&*cache]).await;
}

/// Reads `key` with a loader that passes the barrier, and then reads `next(key)` in the same way.
fn chain(
    cache: Cache<u64, u64>,
    key: u64,
    next: fn(u64) -> Option<u64>,
    barrier: Arc<Barrier>,
) -> BoxFuture<'static, Answer> {
    let inner = cache.clone();
    let load = move || async move {
        barrier.wait().await;
        let Some(key) = next(key) else { return Ok::<_, Error>(Some(0)) };
        Ok(chain(inner, key, next, Arc::new(Barrier::new(1))).await?.map(|depth| *depth + 1))
    };
    async move { cache.get_with(&key, load).await }.boxed()
}

#[tokio::test]
async fn loaders_that_hold_every_permit_can_read_other_keys() {
    let pair = Pair::with(|options| options.max_concurrent_loads(2).load_timeout(FOREVER)).await;
    let both_running = Arc::new(Barrier::new(2));
    let read =
        |key| chain(Cache::clone(&pair.a), key, |key| key.checked_sub(2), both_running.clone());
    let (even, odd) = promptly(async { tokio::join!(read(10), read(11)) }).await;
    assert_eq!((value(even), value(odd)), (Some(5), Some(5)));
    pair.finish().await;
}

fn is_cycle(error: &Error) -> bool {
    error.kind() == ErrorKind::Cycle || error.loader_error().is_some_and(is_cycle)
}

#[tokio::test]
async fn loaders_that_wait_for_each_other_get_an_error_at_once() {
    let pair = Pair::with(|options| options.load_timeout(FOREVER)).await;
    let cache = || Cache::clone(&pair.a);
    let itself = promptly(chain(cache(), 7, Some, Arc::new(Barrier::new(1)))).await;
    assert!(is_cycle(&itself.unwrap_err()));

    let both_running = Arc::new(Barrier::new(2));
    let read = |key| chain(cache(), key, |key| Some(key ^ 1), both_running.clone());
    for answer in promptly(join_all([read(0), read(1)])).await {
        assert!(is_cycle(&answer.unwrap_err()));
    }
    pair.finish().await;
}

#[tokio::test]
async fn a_loader_can_write_to_its_own_cache() {
    let pair = Pair::with(|options| options.max_concurrent_loads(1)).await;
    let inner = pair.a.clone();
    let load = || async move { inner.set(7, 2).await.map(|_| Some(1)) };
    assert_eq!(value(pair.a.get_with(&7, load).await), Some(1));
    assert_eq!([value(pair.a.get(&7).await), value(pair.b.get(&7).await)], [Some(2); 2]);
    pair.finish().await;
}

#[tokio::test]
async fn a_runtime_too_busy_to_send_a_command_does_not_blame_redis() {
    let (server, origin) = (testbed::Server::start().await, Origin::default());
    let writer = origin.serve(crate::support::shared(&server.url())).await;
    writer.set(7, 2).await.unwrap();
    let redis = herdless::Redis::builder().command_timeout(ms(500)).open(server.url()).unwrap();
    let reader = origin.serve(local().redis(redis)).await;

    let mut read = std::pin::pin!(reader.get(&7));
    assert!(futures_util::FutureExt::now_or_never(&mut read).is_none());
    // The connection's task has the command, and no thread on which to send it.
    std::thread::sleep(ms(700));
    assert_eq!(value(read.await), Some(2));
    assert_eq!((origin.loads(), reader.stats().redis_errors), (0, 0));
    assert_idle([&*writer, &*reader]).await;
}
