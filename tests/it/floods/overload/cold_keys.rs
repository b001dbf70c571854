//! More distinct cold keys than the origin's queue holds.

use futures_util::future::join_all;
use herdless::{Error, ErrorKind, Event, LinkState, Source};
use testbed::{Server, eventually};

use crate::one_load::rig::{FOREVER, fresh, promptly, until};
use crate::support::{Origin, assert_idle, shared, spawn_get};

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_cold_keys_is_shed_before_it_takes_leases() {
    const KEYS: u64 = 30_000;
    let in_redis = |key: &u64| key.is_multiple_of(100);
    let (server, origin) = (Server::start().await, Origin::default());
    let peer = origin.serve(shared(&server.url())).await;
    peer.get_many((0..KEYS).filter(in_redis)).await.unwrap();
    let options = shared(&server.url()).max_concurrent_loads(4).max_queued_loads(96);
    let cache = origin.serve(options.load_timeout(FOREVER)).await;
    let mut events = cache.events();
    origin.hold_next(4);

    let reads: Vec<_> = (0..KEYS).map(|key| spawn_get(&cache, key)).collect();
    let excess = KEYS - KEYS / 100 - 100;
    until(&cache, "the excess is shed", |stats| stats.loads_shed >= excess).await;
    origin.release();
    for (key, read) in (0..KEYS).zip(join_all(reads).await) {
        match read.unwrap() {
            Ok(value) => assert_eq!(value.unwrap().source() == Source::L2, in_redis(&key)),
            Err(error) => {
                assert_eq!((error.kind(), in_redis(&key)), (ErrorKind::Overloaded, false))
            }
        }
    }
    let stats = cache.stats();
    assert_eq!((stats.loads, stats.loads_shed, stats.link), (100, excess, LinkState::Up));
    assert!(stats.leases_won < KEYS / 2, "{} leases", stats.leases_won);
    while let Some(Some(event)) = futures_util::FutureExt::now_or_never(events.recv()) {
        assert!(!matches!(event, Event::LinkChanged { state: LinkState::Down, .. }));
    }
    assert_idle([&*cache, &*peer]).await;
}

#[tokio::test]
async fn a_full_origin_costs_no_lease_and_still_waits_for_a_peers_load() {
    let (server, origin) = (Server::start().await, Origin::default());
    let peer = origin.serve(shared(&server.url())).await;
    let options = shared(&server.url()).max_concurrent_loads(1).max_queued_loads(0);
    let cache = origin.serve(options).await;
    origin.hold_next(2);
    let reads = [spawn_get(&cache, 1), spawn_get(&peer, 2)];
    origin.until_loads(2).await;

    assert_eq!(cache.get(&3).await.unwrap_err().kind(), ErrorKind::Overloaded);
    assert_eq!((cache.stats().leases_won, cache.stats().loads_shed), (1, 1));
    let waiting = spawn_get(&cache, 2);
    eventually("it waits for the peer", || async { cache.stats().lease_waits == 1 }).await;
    origin.release();
    for read in reads.into_iter().chain([waiting]) {
        assert_eq!(fresh(promptly(read).await.unwrap()), 1);
    }
    assert_eq!(origin.loads(), 2);
    assert_idle([&*cache, &*peer]).await;
}

#[tokio::test]
async fn a_load_that_borrows_a_permit_is_not_shed_and_takes_its_lease() {
    let (server, origin) = (Server::start().await, Origin::default());
    let options = shared(&server.url()).max_concurrent_loads(1).max_queued_loads(0);
    let cache = origin.serve(options).await;
    let inner = cache.clone();
    let outer = || async move { Ok::<_, Error>(inner.get(&2).await?.map(|row| *row + 10)) };
    assert_eq!(fresh(promptly(cache.get_with(&1, outer)).await), 11);
    assert_eq!((cache.stats().leases_won, cache.stats().loads_shed), (2, 0));
    assert_idle([&*cache]).await;
}
