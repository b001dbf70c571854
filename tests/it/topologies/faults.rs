//! One server that freezes, goes away, fills up, forgets its scripts or holds foreign data.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use herdless::{Cache, Delivery, LinkState, Redis, Source};
use testbed::{Relay, Server, eventually};

use super::{Log, address, read, until_fresh, until_link, until_replayed};
use crate::support::{Origin, assert_idle, local, ms, patient, shared, spawn_get, value};

/// What an instance is doing when Redis freezes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Connect,
    Lease,
    Wait,
    Commit,
    Set,
    Invalidate,
    Tag,
    Clear,
}

async fn freeze_at(step: Step) {
    // Long enough for a second one to show on a busy machine.
    const DEADLINE: Duration = Duration::from_secs(2);
    let (server, origin) = (Server::start().await, Origin::default());
    let tags = |_: &u64, _: &u64| vec!["all".to_owned()];
    let redis = Redis::builder().command_timeout(DEADLINE).open(server.url()).unwrap();
    let cache = origin.attach(local().redis(redis).tags(tags));
    let peer = origin.serve(shared(&server.url()).tags(tags)).await;
    if step != Step::Connect {
        cache.ready().await.unwrap();
    }
    let mut under_way = None;
    match step {
        Step::Connect | Step::Lease => {}
        Step::Wait | Step::Commit => {
            origin.hold_next(1);
            if step == Step::Wait {
                spawn_get(&peer, 7);
                origin.until_loads(1).await;
            }
            under_way = Some(spawn_get(&cache, 7));
            origin.until_loads(1).await;
            let waits = u64::from(step == Step::Wait);
            eventually("it waits", || async { cache.stats().lease_waits == waits }).await;
        }
        _ => assert_eq!(value(peer.get(&7).await), Some(1)),
    }

    server.freeze();
    let frozen = Instant::now();
    origin.release();
    if matches!(step, Step::Connect | Step::Lease | Step::Wait | Step::Commit) {
        let caller = under_way.unwrap_or_else(|| spawn_get(&cache, 7));
        assert_eq!(value(caller.await.unwrap()), Some(1), "{step:?}");
    } else {
        origin.write(7, 2);
        let delivery = match step {
            Step::Set => cache.set(7, 2).await,
            Step::Invalidate => cache.invalidate(&7).await,
            Step::Tag => cache.invalidate_tag("all").await,
            _ => cache.clear().await,
        };
        assert_eq!(delivery.unwrap(), Delivery::Queued, "{step:?}");
    }
    assert!(frozen.elapsed() < 2 * DEADLINE, "{step:?} took {:?}", frozen.elapsed());

    server.thaw();
    until_replayed(&cache).await;
    let version = origin.clone().load(7).await.unwrap().unwrap();
    for instance in [&cache, &peer] {
        until_fresh(instance, 7, version).await;
    }
    origin.write(7, 3);
    assert_eq!(peer.invalidate(&7).await.unwrap(), Delivery::Confirmed);
    until_fresh(&cache, 7, 3).await;
    assert_idle([&*cache, &*peer]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_freeze_at_any_step_costs_one_deadline_and_does_no_harm() {
    use Step::*;
    join_all([Connect, Lease, Wait, Commit, Set, Invalidate, Tag, Clear].map(freeze_at)).await;
}

#[tokio::test]
async fn reconnects_and_log_lines_do_not_follow_the_request_rate() {
    let (server, origin, log) = (Server::start().await, Origin::default(), Log::capture());
    let relay = Relay::start(&server).await;
    let cache = origin.serve(shared(&relay.url())).await;
    let (before, cut) = (relay.all().counts().connections, Instant::now());
    relay.all().disconnect();
    until_link(&cache, LinkState::Down).await;
    for key in 0..2_000 {
        assert_eq!(value(cache.get(&key).await), Some(1));
        assert_eq!(cache.invalidate(&key).await.unwrap(), Delivery::Queued);
    }

    // The pause between attempts doubles from 10 ms to at least 250 ms.
    let attempts = relay.all().counts().connections - before;
    assert!(u128::from(attempts) <= 8 + cut.elapsed().as_millis() / 250, "{attempts}");
    assert!((1..10).contains(&log.text().lines().count()), "{}", log.text());
    relay.all().restore();
    until_replayed(&cache).await;
    assert_idle([&*cache]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_caller_notices_a_script_flush_between_lease_and_commit() {
    let (server, origin) = (Server::start().await, Origin::default());
    let a = origin.serve(shared(&server.url()).lease(ms(60_000))).await;
    let b = origin.serve(shared(&server.url())).await;
    a.get(&1).await.unwrap();
    origin.hold_next(1);
    let caller = spawn_get(&a, 7);
    origin.until_loads(2).await;
    server.run::<()>(&["SCRIPT", "FLUSH"]).await;
    origin.release();

    assert_eq!(value(caller.await.unwrap()), Some(1));
    assert_eq!(read(&b, 7).await, (1, Source::L2));
    assert_eq!((a.stats().redis_errors, origin.loads()), (0, 2));
    assert_idle([&*a, &*b]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn foreign_data_under_our_key_is_a_counted_miss() {
    let (server, origin) = (Server::start().await, Origin::default());
    let foreign = [("SET", "hello"), ("SET", ""), ("RPUSH", "item"), ("SADD", "member")];
    let a = origin.serve(shared(&server.url())).await;
    let b = origin.serve(shared(&server.url())).await;
    for (key, (command, data)) in (1..).zip(foreign) {
        server.run::<()>(&[command, &address(key), data]).await;
        assert_eq!(read(&a, key).await, (1, Source::Origin));
        assert_eq!(read(&b, key).await, (1, Source::L2));
        let stats = a.stats();
        assert_eq!((stats.decode_failures, stats.l2_misses, stats.redis_errors), (key, key, 0));
    }
    assert_idle([&*a, &*b]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_server_serves_what_it_has_and_still_takes_invalidations() {
    let (server, origin) = (Server::start().await, Origin::default());
    let builder = |redis| local().redis(redis).tags(|key, _| vec![format!("tag {key}")]);
    let [link_a, link_b] = [(); 2].map(|()| patient().open(server.url()).unwrap());
    let a = origin.serve(builder(link_a)).await;
    let b = origin.serve(builder(link_b.clone())).await;
    a.get_many(1..=4).await.unwrap();
    server.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;

    // A full Redis 8 refuses a new subscription, which must not cost the link its old ones.
    let late = origin.attach(Cache::builder("late").redis(link_b));
    assert!(late.ready().await.err().is_none_or(|error| error.to_string().contains("OOM")));
    for key in 1..=4 {
        assert_eq!(read(&b, key).await, (1, Source::L2));
        origin.write(key, 2);
    }
    assert_eq!(read(&b, 5).await, (1, Source::Origin));
    assert!(b.stats().last_link_error.unwrap().contains("OOM"));
    for key in 1..=4 {
        let delivery = match key {
            1 => a.invalidate(&1).await,
            2 => a.set(2, 2).await,
            3 => a.invalidate_tag("tag 3").await,
            _ => a.clear().await,
        };
        assert_eq!(delivery.unwrap(), Delivery::Confirmed, "key {key}");
        until_fresh(&b, key, 2).await;
    }

    server.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;
    assert_eq!(read(&a, 6).await, (1, Source::Origin));
    assert_eq!(read(&b, 6).await, (1, Source::L2));
    until_link(&late, LinkState::Up).await;
    assert_idle([&*a, &*b, &*late]).await;
}
