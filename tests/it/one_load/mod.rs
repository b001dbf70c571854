//! Promise 1: however many callers and instances miss a key, the origin sees one load.

mod failures;
mod leases;
pub(crate) mod peer;
pub(crate) mod rig;
mod singleflight;
mod wall_clock;

use futures_util::future::join_all;
use herdless::Source;
use testbed::{Relay, Server, eventually};

use self::peer::Peer;
use self::rig::{FOREVER, KEY, Pair, until};
use crate::support::{Instance, Origin, assert_idle, local, ms, shared, spawn_get, value};

async fn instances(count: usize, url: &str, origin: &Origin) -> Vec<Instance> {
    join_all((0..count).map(|_| origin.serve(shared(url).lease(FOREVER)))).await
}

/// 1,000 callers of one key. The load ends when every other instance is waiting for it.
async fn herd(instances: &[Instance], origin: &Origin, key: u64) {
    let waits = || instances.iter().map(|cache| cache.stats().lease_waits).sum::<u64>();
    let all_waiting = waits() + instances.len() as u64 - 1;
    origin.hold_next(usize::MAX);
    let callers: Vec<_> =
        instances.iter().cycle().take(1_000).map(|cache| spawn_get(cache, key)).collect();
    eventually("the others wait for the lease", || async { waits() == all_waiting }).await;
    origin.release();
    for caller in callers {
        assert_eq!(value(caller.await.unwrap()), Some(1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_herd_on_four_instances_makes_one_load() {
    let (server, origin) = (Server::start().await, Origin::default());
    let instances = instances(4, &server.url(), &origin).await;
    herd(&instances, &origin, 7).await;
    assert_eq!(origin.loads(), 1);
    assert_eq!(server.keys("herdless:test:*").await, [KEY]);
    assert_idle(instances.iter().map(|cache| &**cache)).await;
}

/// Heartbeats and a waiter's timer add commands with time, so the cheapest herd is the measure.
#[tokio::test]
async fn a_herd_costs_at_most_thirty_commands() {
    let (server, origin) = (Server::start().await, Origin::default());
    let instances = instances(4, &server.url(), &origin).await;
    let mut costs = Vec::new();
    for key in 0..40 {
        let mark = server.commands().await;
        herd(&instances, &origin, key).await;
        let cost = server.commands_since(&mark).await;
        if cost.total() <= 30 {
            return assert_idle(instances.iter().map(|cache| &**cache)).await;
        }
        costs.push(cost);
    }
    panic!("every herd cost more: {costs:?}");
}

#[tokio::test]
async fn a_herd_across_processes_makes_one_load() {
    let server = Server::start().await;
    let mut peers = join_all((0..4).map(|_| Peer::start(&server, 60_000, 0))).await;
    for peer in &mut peers {
        peer.ask("hold").await;
    }
    join_all(peers.iter_mut().map(|peer| peer.ask("spawn 250"))).await;
    for peer in &mut peers {
        rig::promptly(async {
            while peer.number("loads").await + peer.number("waits").await == 0 {}
        })
        .await;
    }
    join_all(peers.iter_mut().map(|peer| peer.ask("release"))).await;

    let mut loads = 0;
    for peer in &mut peers {
        assert_eq!(peer.number("sum").await, 250);
        peer.ask("idle").await;
        loads += peer.number("loads").await;
    }
    assert_eq!(loads, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_herd_with_no_redis_makes_one_load() {
    let origin = Origin::default();
    let cache = origin.serve(local()).await;
    for key in 0..200 {
        // Not gated, so that callers also arrive while the flight lands.
        for caller in join_all((0..20).map(|_| spawn_get(&cache, key))).await {
            assert_eq!(value(caller.unwrap()), Some(1));
        }
    }
    assert_eq!(origin.loads(), 200);
    assert_idle([&*cache]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_first_calls_of_new_instances_wait_for_their_connections() {
    let (server, origin) = (Server::start().await, Origin::default());
    let relay = Relay::start(&server).await;
    relay.all().replies().delay(ms(20));
    let instances: Vec<_> = (0..4).map(|_| origin.attach(shared(&relay.url()))).collect();
    for caller in join_all((0..400).map(|n| spawn_get(&instances[n % 4], 7))).await {
        assert_eq!(value(caller.unwrap()), Some(1));
    }
    assert_eq!(origin.loads(), 1);
    assert_idle(instances.iter().map(|cache| &**cache)).await;
}

#[tokio::test]
async fn absence_is_loaded_once_for_all_instances() {
    let pair = Pair::start().await;
    pair.origin.write(7, None);
    for cache in [&pair.a, &pair.a, &pair.b, &pair.b] {
        assert_eq!(value(cache.get(&7).await), None);
    }
    assert_eq!(pair.origin.loads(), 1);
    pair.finish().await;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Connecting,
    Leasing,
    WaitingForPeer,
    Loading,
    Committing,
}

/// Aborts the first `aborted` of 251 callers while their fill is at `stage`.
async fn abort_callers(stage: Stage, aborted: usize) {
    let Pair { a, b, origin, relay, server: _server } = &Pair::start().await;
    let unconnected = origin.attach(shared(&relay.url()));
    let cache = if stage == Stage::Connecting { &unconnected } else { a };
    let replies = relay.commands().replies();
    origin.hold_next(1);
    match stage {
        Stage::Connecting => replies.hold(),
        Stage::Leasing => replies.hold_from(KEY),
        Stage::WaitingForPeer => {
            spawn_get(b, 7);
            origin.until_loads(1).await;
        }
        Stage::Loading | Stage::Committing => {}
    }
    let mut callers = vec![spawn_get(cache, 7)];
    until(cache, "the flight starts", |stats| stats.flights == 1).await;
    callers.extend((0..250).map(|_| spawn_get(cache, 7)));
    until(cache, "all have joined", |stats| stats.merged_callers == 250).await;
    match stage {
        Stage::Connecting | Stage::Leasing => replies.held().await,
        Stage::WaitingForPeer => until(a, "it waits", |stats| stats.lease_waits == 1).await,
        Stage::Loading => origin.until_loads(1).await,
        Stage::Committing => {
            origin.until_loads(1).await;
            replies.hold_from(KEY);
            origin.release();
            replies.held().await;
        }
    }
    for caller in callers.drain(..aborted) {
        caller.abort();
        assert!(caller.await.unwrap_err().is_cancelled(), "{stage:?}");
    }
    replies.release();
    origin.release();

    for caller in callers {
        assert_eq!(value(caller.await.unwrap()), Some(1), "{stage:?}");
    }
    assert_idle([&**cache, &**b]).await;
    assert_eq!(cache.get(&7).await.unwrap().unwrap().source(), Source::L1, "{stage:?}");
    assert_eq!(value(b.get(&7).await), Some(1));
    assert_eq!(origin.loads(), 1, "{stage:?}");
}

#[tokio::test]
async fn cancelled_callers_neither_stop_nor_repeat_the_load() {
    use Stage::*;
    for stage in [Connecting, Leasing, WaitingForPeer, Loading, Committing] {
        abort_callers(stage, 1).await;
        abort_callers(stage, 251).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn thousands_of_waiters_open_no_connections() {
    let pair = Pair::with(|options| options.load_timeout(FOREVER)).await;
    let Pair { a, b, origin, relay, server } = &pair;
    origin.hold_next(usize::MAX);
    let mut callers: Vec<_> = (0..100).map(|key| spawn_get(b, key)).collect();
    origin.until_loads(100).await;
    callers.extend((0..5_000).map(|n| spawn_get(a, n % 100)));
    until(a, "all wait", |stats| (stats.lease_waits, stats.merged_callers) == (100, 4_900)).await;
    assert_eq!(server.clients().await, 4);
    origin.release();

    for caller in callers {
        assert_eq!(value(caller.await.unwrap()), Some(1));
    }
    assert_eq!((origin.loads(), relay.all().counts().connections), (100, 2));
    pair.finish().await;
}
