//! Promise 4: Redis never takes the service down.

mod ready;

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use herdless::{Delivery, LinkState, Redis, RedisBuilder, Source};
use testbed::{Server, eventually};

use crate::one_load::rig::{
    FOREVER, KEY, Pair, fresh, promptly, stale, until, until_down, until_no_entries, until_up,
};
use crate::support::{Instance, Origin, assert_idle, local, ms, shared, spawn_get, value};

/// Long enough that no busy machine makes one deadline look like two, or none like one.
const DEADLINE: Duration = ms(1_000);

fn link() -> RedisBuilder {
    Redis::builder().command_timeout(DEADLINE)
}

/// Fails if the call waits out more than this many command deadlines.
async fn costs<F: Future>(deadlines: u32, call: F) -> F::Output {
    let started = Instant::now();
    let output = promptly(call).await;
    let took = started.elapsed();
    assert!(took < DEADLINE * (deadlines + 1), "it took {took:?}");
    output
}

/// Leaves these keys past their TTL at version 0.
async fn expire(cache: &Instance, keys: &[u64]) {
    for key in keys {
        cache.set_with_ttl(*key, 0, ms(1)).await.unwrap();
        eventually("it expires", || async { cache.get_cached(key).await.unwrap().is_none() }).await;
    }
}

/// An expired key, a cold key, a read that never loads and both writes, all at once.
async fn every_call(cache: &Instance, base: u64, deadlines: u32) {
    let [expired, cold, unknown, set, removed] = [0, 1, 2, 3, 4].map(|n| base + n);
    // The reload must not land before its caller has taken the stale value.
    let slow = Origin::default();
    slow.hold_next(1);
    tokio::join!(
        async {
            let read = cache.get_with(&expired, || slow.clone().load(expired));
            assert_eq!(stale(costs(deadlines, read).await), 0);
            slow.release();
        },
        async { assert_eq!(fresh(costs(deadlines, cache.get(&cold)).await), 1) },
        async { assert_eq!(value(costs(deadlines, cache.get_cached(&unknown)).await), None) },
        async { assert_eq!(costs(deadlines, cache.set(set, 2)).await.unwrap(), Delivery::Queued) },
        async {
            let delivery = costs(deadlines, cache.invalidate(&removed)).await;
            assert_eq!(delivery.unwrap(), Delivery::Queued);
        },
    );
}

/// The link comes back with no call to prompt it, and values are shared again.
async fn assert_recovers(cache: &Instance, server: &Server) {
    until(cache, "the link is back", |it| it.link == LinkState::Up && it.queued_writes == 0).await;
    assert_eq!(fresh(cache.get(&999).await), 1);
    assert_eq!(server.keys("herdless:test:999").await.len(), 1);
    assert_idle([&**cache]).await;
}

async fn outage(fail: fn(&Server), mend: impl AsyncFnOnce(&Server)) {
    let (server, origin) = (Server::start().await, Origin::default());
    let options = local().redis(link().open(server.url()).unwrap()).soft_timeout(FOREVER);
    let cache = origin.attach(options);
    until_up(&cache).await;
    expire(&cache, &[0, 10]).await;
    fail(&server);
    every_call(&cache, 0, 1).await;
    until_down(&cache).await;
    every_call(&cache, 10, 0).await;
    mend(&server).await;
    assert_recovers(&cache, &server).await;
}

#[tokio::test]
async fn a_killed_redis_costs_at_most_one_deadline_and_then_nothing() {
    outage(Server::kill, async |server| server.restart().await).await;
}

#[tokio::test]
async fn a_frozen_redis_costs_at_most_one_deadline_and_then_nothing() {
    outage(Server::freeze, async |server| server.thaw()).await;
}

#[tokio::test]
async fn the_link_is_back_within_two_seconds() {
    let pair = Pair::start().await;
    pair.relay.all().disconnect();
    // By then the pauses between attempts are at their longest.
    let attempts = || pair.relay.all().counts().connections;
    eventually("it keeps dialling", || async { attempts() >= 10 }).await;
    pair.relay.all().restore();
    let up = || async { pair.a.stats().link == LinkState::Up };
    testbed::within(ms(2_000), "the link is back", up).await;
    pair.finish().await;
}

#[tokio::test]
async fn a_redis_that_is_absent_at_start_up_costs_nothing() {
    let (server, origin) = (Server::start().await, Origin::default());
    server.kill();
    let redis = Redis::builder().command_timeout(FOREVER).open(server.url()).unwrap();
    let cache = origin.attach(local().redis(redis));
    assert_eq!(fresh(promptly(cache.get(&7)).await), 1);
    assert_eq!(stale(promptly(cache.get(&7)).await), 1);
    assert_eq!(promptly(cache.set(8, 2)).await.unwrap(), Delivery::Queued);
    server.restart().await;
    assert_recovers(&cache, &server).await;
}

#[tokio::test]
async fn a_redis_that_is_frozen_at_start_up_costs_one_deadline() {
    let (server, origin) = (Server::start().await, Origin::default());
    server.freeze();
    let cache = origin.attach(local().redis(link().open(server.url()).unwrap()));
    let (read, write) = tokio::join!(costs(1, cache.get(&7)), costs(1, cache.set(8, 2)));
    assert_eq!((fresh(read), write.unwrap()), (1, Delivery::Queued));
    server.thaw();
    assert_recovers(&cache, &server).await;
}

#[tokio::test]
async fn a_freeze_before_the_commit_costs_one_deadline_and_the_late_commit_does_no_harm() {
    let pair = Pair::linked(link(), |options| options).await;
    let Pair { a, b, origin, server, .. } = &pair;
    origin.hold_next(1);
    let caller = spawn_get(a, 7);
    origin.until_loads(1).await;
    server.freeze();
    origin.release();
    assert_eq!(value(costs(1, caller).await.unwrap()), Some(1));
    origin.write(7, 2);
    assert_eq!(costs(1, a.invalidate(&7)).await.unwrap(), Delivery::Queued);
    server.thaw();

    assert_eq!(value(a.get(&7).await), Some(2));
    assert_recovers(a, server).await;
    assert_eq!(value(b.get(&7).await), Some(2));
    pair.finish().await;
}

#[tokio::test]
async fn a_waiter_loads_for_itself_when_redis_fails() {
    for fail in [Server::kill, Server::freeze] {
        let pair = Pair::linked(link(), |options| options.load_timeout(FOREVER)).await;
        pair.origin.hold_next(1);
        let holder = spawn_get(&pair.b, 7);
        pair.origin.until_loads(1).await;
        let waiter = spawn_get(&pair.a, 7);
        until(&pair.a, "it waits", |stats| stats.lease_waits == 1).await;
        fail(&pair.server);
        // Its next read may be half a second away.
        assert_eq!(value(costs(2, waiter).await.unwrap()), Some(1));
        pair.server.kill();
        pair.origin.release();
        assert_eq!(value(holder.await.unwrap()), Some(1));
        pair.finish().await;
    }
}

#[tokio::test]
async fn an_outage_adds_no_loads_for_warm_keys_and_data_still_moves() {
    let pair = Pair::start().await;
    let Pair { a, origin, server, .. } = &pair;
    origin.write(8, None);
    a.get(&7).await.unwrap();
    a.get(&8).await.unwrap();
    expire(a, &[9]).await;
    server.kill();
    until_down(a).await;
    for _ in 0..1_000 {
        assert_eq!((stale(a.get(&7).await), value(a.get(&8).await)), (1, None));
    }
    assert_eq!(origin.loads(), 2);
    eventually("the expired key is reloaded", || async { stale(a.get(&9).await) == 1 }).await;
    assert_eq!(origin.loads(), 3);
    pair.finish().await;
}

#[tokio::test]
async fn a_strict_cache_goes_to_the_origin_merged() {
    let pair = Pair::with(|options| options.strict()).await;
    let Pair { a, origin, server, .. } = &pair;
    a.get(&7).await.unwrap();
    server.kill();
    until_down(a).await;
    for version in [2, 3] {
        origin.write(7, version);
        for answer in join_all((0..20).map(|_| a.get(&7))).await {
            assert_eq!(fresh(answer), version);
        }
    }
    assert_eq!(origin.loads(), 3);
    pair.finish().await;
}

#[tokio::test]
async fn reconnects_do_not_follow_the_rate_of_calls() {
    let pair = Pair::start().await;
    pair.relay.all().disconnect();
    until_down(&pair.a).await;
    let (before, started) = (pair.relay.all().counts().connections, Instant::now());
    for key in 0..2_000 {
        assert_eq!(value(pair.a.get(&key).await), Some(1));
        pair.a.invalidate(&key).await.unwrap();
    }
    let dialled = pair.relay.all().counts().connections - before;
    assert!(u128::from(dialled) <= 10 + started.elapsed().as_millis() / 250, "{dialled}");
    pair.finish().await;
}

#[tokio::test]
async fn a_full_redis_serves_what_it_has_and_takes_invalidations() {
    let (server, origin) = (Server::start().await, Origin::default());
    let [a, b] = [(); 2].map(|()| origin.attach(shared(&server.url())));
    a.set(7, 5).await.unwrap();
    // Redis 8.8 takes no new subscription once it is full.
    b.ready().await.unwrap();
    server.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    assert_eq!(b.get(&7).await.unwrap().unwrap().source(), Source::L2);
    assert_eq!(value(b.get(&8).await), Some(1));
    assert_eq!(server.keys("herdless:test:*").await, [KEY]);

    origin.write(7, 6);
    assert_eq!(a.set(7, 6).await.unwrap(), Delivery::Confirmed);
    until_no_entries(&server).await;
    eventually("B hears", || async { value(b.get(&7).await) == Some(6) }).await;
    assert_idle([&*a, &*b]).await;
}
