//! Promise 3: staleness is bounded and labelled.

use std::time::Instant;

use futures_util::future::join_all;
use herdless::{ErrorKind, ManualClock, Source};
use testbed::{Server, eventually};
use tokio::runtime::Handle;

use crate::one_load::peer::Peer;
use crate::one_load::rig::{
    FOREVER, KEY, Options, Pair, fresh, promptly, stale, until, until_down,
};
use crate::support::{Instance, Origin, assert_idle, local, ms, shared, spawn_get, value};

const HOUR: i64 = 3_600;

/// A cache with a TTL of exactly 10 s, which holds version 1 of key 7. The origin has version 2.
async fn aging(options: impl FnOnce(Options) -> Options) -> (Instance, Origin, ManualClock) {
    let (origin, clock) = (Origin::default(), ManualClock::new());
    let base = local().clock(clock.clone()).ttl(ms(10_000)).jitter(0.0).refresh_ahead(false);
    let cache = origin.serve(options(base)).await;
    cache.get(&7).await.unwrap();
    origin.write(7, 2);
    (cache, origin, clock)
}

#[tokio::test]
async fn a_value_is_fresh_for_its_ttl_however_often_it_is_read() {
    let (cache, _, clock) = aging(|options| options).await;
    for step in 1..=9 {
        clock.advance(ms(1_111));
        assert_eq!(cache.get(&7).await.unwrap().unwrap().age(), ms(step * 1_111));
    }
    assert_eq!(fresh(cache.get(&7).await), 1);
    clock.advance(ms(1));
    assert_eq!(fresh(cache.get(&7).await), 2);
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn an_old_value_covers_for_a_failing_origin_only_within_its_window() {
    let (cache, origin, clock) = aging(|options| options.stale_if_error(ms(5_000))).await;
    origin.set_failing(true);
    for step in [10_000, 2_000, 2_999] {
        clock.advance(ms(step));
        assert_eq!(stale(cache.get(&7).await), 1);
    }
    assert_eq!(cache.get_strict(&7).await.unwrap_err().kind(), ErrorKind::Loader);
    clock.advance(ms(1));
    assert_eq!(cache.get(&7).await.unwrap_err().kind(), ErrorKind::Loader);
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn a_strict_cache_gives_the_error() {
    let (cache, origin, clock) = aging(Options::strict).await;
    origin.set_failing(true);
    clock.advance(ms(10_000));
    assert_eq!(cache.get(&7).await.unwrap_err().kind(), ErrorKind::Loader);
    assert_eq!(value(cache.get_cached(&7).await), None);
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn absence_has_no_stale_window() {
    let (cache, origin, clock) = aging(|options| options).await;
    origin.write(8, None);
    assert_eq!(value(cache.get(&8).await), None);
    origin.set_failing(true);
    clock.advance(ms(9_999));
    assert_eq!(value(cache.get(&8).await), None);
    clock.advance(ms(1));
    assert_eq!(cache.get(&8).await.unwrap_err().kind(), ErrorKind::Loader);
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn a_set_can_have_a_ttl_of_its_own() {
    let (cache, origin, clock) = aging(|options| options).await;
    for (key, ttl) in [(1, ms(1_000)), (2, ms(60_000)), (3, std::time::Duration::MAX), (7, ms(0))] {
        cache.set_with_ttl(key, 9, ttl).await.unwrap();
    }
    for (step, expected) in [
        (0, [true, true, true, false]),
        (1_000, [false, true, true, false]),
        (58_999, [false, true, true, false]),
        (1, [false, false, true, false]),
    ] {
        clock.advance(ms(step));
        let found = join_all([1, 2, 3, 7].iter().map(|key| cache.get_cached(key))).await;
        assert_eq!(found.into_iter().map(|it| value(it).is_some()).collect::<Vec<_>>(), expected);
    }
    assert_eq!(origin.loads(), 1);
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn a_ttl_of_its_own_reaches_redis() {
    let pair = Pair::with(|options| options.jitter(0.0).stale_if_error(ms(0))).await;
    let Pair { a, b, server, .. } = &pair;
    a.set_with_ttl(7, 2, ms(600_000)).await.unwrap();
    assert!((540_000..=600_000).contains(&server.run::<i64>(&["PTTL", KEY]).await));
    a.set_with_ttl(7, 3, std::time::Duration::MAX).await.unwrap();
    assert_eq!(fresh(b.get(&7).await), 3);
    a.set_with_ttl(7, 4, ms(0)).await.unwrap();
    assert_eq!(server.keys(KEY).await, [""; 0]);
    assert_eq!(value(a.get_cached(&7).await), None);
    pair.finish().await;
}

#[tokio::test]
async fn a_copy_from_redis_expires_with_the_original() {
    let pair = Pair::with(|options| options.refresh_ahead(false)).await;
    let Pair { a, b, .. } = &pair;
    a.set_with_ttl(7, 9, ms(2_000)).await.unwrap();
    let stored = tokio::time::Instant::now();
    tokio::time::sleep_until(stored + ms(700)).await;
    let copy = b.get(&7).await.unwrap().unwrap();
    assert_eq!((*copy, copy.source()), (9, Source::L2));
    assert!(copy.age() >= ms(700));
    tokio::time::sleep_until(stored + ms(2_000)).await;
    assert_eq!(fresh(b.get(&7).await), 1);
    pair.finish().await;
}

#[tokio::test]
async fn five_instances_refresh_a_key_with_one_load() {
    let (server, origin) = (Server::start().await, Origin::default());
    // An instance that is too slow for the window still starts the same reload.
    let options = || shared(&server.url()).lease(FOREVER).stale_while_revalidate(FOREVER);
    let instances = join_all((0..5).map(|_| origin.serve(options()))).await;
    origin.hold_next(1);
    instances[0].set_with_ttl(7, 0, ms(1_000)).await.unwrap();
    eventually("every instance wants a refresh", || async {
        for cache in &instances {
            assert_eq!(value(cache.get(&7).await), Some(0));
        }
        instances.iter().map(|cache| cache.stats().lease_waits).sum::<u64>() == 4
    })
    .await;
    origin.release();

    assert_idle(instances.iter().map(|cache| &**cache)).await;
    for cache in &instances {
        assert_eq!(fresh(cache.get(&7).await), 1);
    }
    assert_eq!(origin.loads(), 1);
}

#[tokio::test]
async fn keys_that_are_read_once_leave_no_work_behind() {
    let (origin, clock) = (Origin::default(), ManualClock::new());
    let cache = origin.serve(local().max_capacity(100).clock(clock.clone())).await;
    tokio::task::yield_now().await;
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let at_rest = tasks();
    for key in 0..100_000 {
        cache.get(&key).await.unwrap();
    }
    assert!(cache.stats().l1_entries <= 100);
    assert_eq!(tasks(), at_rest);

    clock.advance(ms(3_600_000));
    until(&cache, "dead entries are swept", |stats| stats.l1_entries == 0).await;
    assert_eq!((origin.loads(), tasks()), (100_000, at_rest));
    assert_idle([&*cache]).await;
}

/// `first` holds the lease, `second` waits for it, and both agree on the age and the expiry.
/// `meanwhile` is how far their clocks step while the lease is held.
async fn share_a_key(skews: [i64; 2], meanwhile: i64) {
    let server = Server::start().await;
    let (mut first, mut second) = tokio::join!(
        Peer::start(&server, 30_000, skews[0]),
        Peer::start(&server, 30_000, skews[1])
    );
    first.ask("hold").await;
    first.ask("spawn 1").await;
    promptly(async { while first.number("loads").await == 0 {} }).await;
    first.step_clock_to(skews[0] + meanwhile).await;
    second.ask("spawn 1").await;
    promptly(async { while second.number("waits").await == 0 {} }).await;
    first.ask("release").await;
    assert_eq!((first.number("sum").await, second.number("sum").await), (1, 1));
    assert_eq!(second.number("loads").await, 0);
    assert!(first.number("age").await < 30 && second.number("age").await < 30);
    assert!((300_000..=360_000).contains(&server.run::<i64>(&["PTTL", KEY]).await));

    assert_eq!(first.ask("set 5 2000").await, "Confirmed");
    let stored = Instant::now();
    promptly(async { while second.ask("get").await != "5 L1" {} }).await;
    second.step_clock_to(skews[1] + meanwhile).await;
    second.ask("write 6").await;
    tokio::time::sleep_until((stored + ms(2_000)).into()).await;
    assert_eq!(second.ask("get").await, "6 Origin");
    assert_eq!(first.ask("get").await, "6 L2");
    first.ask("idle").await;
    second.ask("idle").await;
}

#[tokio::test]
async fn wall_clocks_that_agree_with_redis_share_a_key() {
    share_a_key([0, 0], 0).await;
}

#[tokio::test]
async fn wall_clocks_an_hour_either_side_of_redis_change_nothing() {
    tokio::join!(share_a_key([HOUR, -HOUR], 0), share_a_key([-HOUR, HOUR], 0));
}

#[tokio::test]
async fn wall_clocks_that_step_back_change_nothing() {
    share_a_key([0, 0], -HOUR).await;
}

#[tokio::test]
async fn a_read_that_never_loads_finds_either_tier_and_waits_for_no_load() {
    let pair = Pair::with(|options| options.load_timeout(FOREVER)).await;
    let Pair { a, b, origin, server, .. } = &pair;
    assert_eq!(value(a.get_cached(&7).await), None);
    assert_eq!(server.keys(KEY).await, [""; 0], "it takes no lease");
    origin.hold_next(1);
    let load = spawn_get(b, 7);
    origin.until_loads(1).await;
    for cache in [a, b] {
        assert_eq!(value(promptly(cache.get_cached(&7)).await), None);
    }
    origin.release();
    load.await.unwrap().unwrap();
    for source in [Source::L2, Source::L1] {
        assert_eq!(a.get_cached(&7).await.unwrap().unwrap().source(), source);
    }
    assert_eq!(origin.loads(), 1);
    pair.finish().await;
}

/// A holds version 1, which has expired. Redis holds version 2, fresh but due for a refresh.
async fn behind_redis(options: impl Fn(Options) -> Options) -> Pair {
    let pair = Pair::with(|base| options(base.refresh_ahead(false))).await;
    let Pair { a, b, origin, server, .. } = &pair;
    a.set_with_ttl(7, 1, ms(1)).await.unwrap();
    eventually("it expires", || async {
        a.get_cached(&7).await.unwrap().is_none_or(|it| it.is_stale())
    })
    .await;
    origin.write(7, 2);
    assert_eq!(fresh(b.get_strict(&7).await), 2);
    // Copies "loaded at" over "due for a refresh at".
    let age = "redis.call('SETRANGE', KEYS[1], 60, redis.call('GETRANGE', KEYS[1], 52, 59))";
    server.run::<()>(&["EVAL", age, "1", KEY]).await;
    pair
}

#[tokio::test]
async fn without_refresh_ahead_a_revalidation_takes_a_fresh_value_from_redis() {
    let pair = behind_redis(|options| options.stale_while_revalidate(FOREVER)).await;
    assert_eq!(stale(pair.a.get(&7).await), 1);
    pair.finish().await;
    assert_eq!((fresh(pair.a.get(&7).await), pair.origin.loads()), (2, 1));
}

#[tokio::test]
async fn a_strict_read_that_joins_a_failing_revalidation_gets_the_fresh_value_in_redis() {
    let pair = behind_redis(|options| options.stale_while_revalidate(FOREVER)).await;
    pair.origin.set_failing(true);
    assert_eq!(stale(pair.a.get(&7).await), 1);
    assert_eq!(fresh(pair.a.get_strict(&7).await), 2);
    pair.finish().await;
}

#[tokio::test]
async fn without_refresh_ahead_a_failed_reload_starts_no_load_before_the_ttl_ends() {
    let (cache, origin, clock) = aging(|options| options.stale_while_revalidate(FOREVER)).await;
    origin.set_failing(true);
    let _ = cache.reload(&7).await;
    origin.set_failing(false);
    clock.advance(ms(9_999));
    assert_eq!(fresh(cache.get(&7).await), 1);
    assert_idle([&*cache]).await;
    assert_eq!(origin.loads(), 2);
    clock.advance(ms(1));
    assert_eq!(stale(cache.get(&7).await), 1);
    assert_idle([&*cache]).await;
    assert_eq!((fresh(cache.get(&7).await), origin.loads()), (2, 3));
}

#[tokio::test]
async fn without_refresh_ahead_an_expired_value_is_reloaded_while_redis_is_down() {
    let pair = Pair::with(|options| options.refresh_ahead(false).l1_ttl(ms(1))).await;
    let Pair { a, origin, server, .. } = &pair;
    a.set_with_ttl(7, 0, ms(500)).await.unwrap();
    a.set(8, 0).await.unwrap();
    server.kill();
    until_down(a).await;
    eventually("the expired key is reloaded", || async {
        assert_eq!(stale(a.get(&8).await), 0);
        value(a.get(&7).await) == Some(1)
    })
    .await;
    pair.finish().await;
    assert_eq!(origin.loads(), 1);
}
