//! The lease lasts as long as its holder loads, and no longer.

use std::time::Instant;

use herdless::{Redis, Source};
use testbed::{Server, eventually};

use super::peer::Peer;
use super::rig::{FOREVER, KEY, Pair, promptly, until, until_no_entries};
use crate::support::{Origin, assert_idle, ms, shared, spawn_get, value};

#[tokio::test]
async fn a_load_of_five_lease_lengths_is_one_load() {
    // A holder that is starved of CPU for most of a lease does lose it, so it cannot be short.
    let lease = ms(2_000);
    let pair = Pair::with(|options| options.lease(lease).load_timeout(FOREVER)).await;
    let Pair { a, b, origin, .. } = &pair;
    origin.hold_next(1);
    let holder = spawn_get(a, 7);
    origin.until_loads(1).await;
    let waiter = spawn_get(b, 7);
    tokio::time::sleep(5 * lease).await;
    origin.release();

    assert_eq!(value(holder.await.unwrap()), Some(1));
    assert_eq!(waiter.await.unwrap().unwrap().unwrap().source(), Source::L2);
    assert_eq!((origin.loads(), a.stats().leases_lost), (1, 0));
    pair.finish().await;
}

#[tokio::test]
async fn a_killed_holder_costs_one_lease() {
    let (server, origin) = (Server::start().await, Origin::default());
    let survivor = origin.serve(shared(&server.url())).await;
    let mut holder = Peer::start(&server, 2_000, 0).await;
    holder.ask("hold").await;
    holder.ask("spawn 1").await;
    eventually("the lease is taken", || async { server.keys(KEY).await.len() == 1 }).await;
    let waiter = spawn_get(&survivor, 7);
    until(&survivor, "it waits", |stats| stats.lease_waits == 1).await;
    assert_eq!(origin.loads(), 0);
    holder.kill().await;
    let killed = Instant::now();

    assert_eq!(value(waiter.await.unwrap()), Some(1));
    assert!(killed.elapsed() < ms(3_500), "{:?}", killed.elapsed());
    assert_eq!(origin.loads(), 1);
    assert_idle([&*survivor]).await;
}

/// The old value keeps the key alive, so the lease's own deadline is all that ends it.
#[tokio::test]
async fn a_killed_refresher_is_taken_over() {
    let (server, origin) = (Server::start().await, Origin::default());
    let survivor = origin.serve(shared(&server.url())).await;
    let mut holder = Peer::start(&server, 300, 0).await;
    holder.ask("hold").await;
    holder.ask("set 9 1").await;
    promptly(async { while holder.ask("peek").await != "none" {} }).await;
    holder.ask("spawn 1").await;
    promptly(async { while holder.number("loads").await == 0 {} }).await;
    holder.kill().await;

    assert_eq!(value(survivor.get_strict(&7).await), Some(1));
    assert_idle([&*survivor]).await;
}

/// Leaves A loading version 1 under a lease that has lapsed, with its renewals held in the relay.
async fn lapsed() -> (Pair, tokio::task::JoinHandle<crate::support::Answer>) {
    let pair = Pair::with(|options| options.lease(ms(200))).await;
    pair.origin.hold_next(1);
    let late = spawn_get(&pair.a, 7);
    pair.origin.until_loads(1).await;
    pair.relay.commands().requests().hold();
    until_no_entries(&pair.server).await;
    (pair, late)
}

#[tokio::test]
async fn a_lapsed_holder_cannot_replace_its_successors_value() {
    let (pair, late) = lapsed().await;
    pair.origin.write(7, 2);
    assert_eq!(value(pair.b.get(&7).await), Some(2));
    let stored: Vec<u8> = pair.server.run(&["GET", KEY]).await;
    pair.relay.all().restore();
    pair.origin.release();

    assert_eq!(value(late.await.unwrap()), Some(1));
    assert_eq!(value(pair.a.get(&7).await), Some(2));
    assert_eq!(pair.server.run::<Vec<u8>>(&["GET", KEY]).await, stored);
    pair.finish().await;
}

#[tokio::test]
async fn a_lapsed_holder_can_neither_renew_nor_release_its_successors_lease() {
    let (pair, late) = lapsed().await;
    let origin = Origin::default();
    let successor = origin.serve(shared(&pair.server.url()).lease(FOREVER)).await;
    origin.hold_next(1);
    let load = spawn_get(&successor, 7);
    origin.until_loads(1).await;
    let lease: Vec<u8> = pair.server.run(&["GET", KEY]).await;
    pair.origin.set_failing(true);
    pair.origin.release();
    late.await.unwrap().unwrap_err();
    pair.relay.all().restore();
    assert!(pair.a.shutdown().await.is_clean());

    assert_eq!(pair.server.run::<Vec<u8>>(&["GET", KEY]).await, lease);
    origin.release();
    assert_eq!(value(load.await.unwrap()), Some(1));
    assert_idle([&*pair.a, &*successor]).await;
}

#[tokio::test]
async fn a_lease_granted_after_its_deadline_is_given_back() {
    let link = Redis::builder().command_timeout(ms(1_000));
    let pair = Pair::linked(link, |options| options).await;
    pair.origin.hold_next(1);
    pair.relay.commands().replies().hold_from(KEY);
    let caller = spawn_get(&pair.a, 7);
    pair.origin.until_loads(1).await;
    until_no_entries(&pair.server).await;
    pair.relay.all().restore();
    assert_eq!(pair.a.stats().leases_held, 0);
    pair.origin.release();

    assert_eq!(value(caller.await.unwrap()), Some(1));
    assert_eq!(pair.server.keys(KEY).await, [""; 0], "a load without a lease never commits");
    pair.finish().await;
}

/// With no notice a waiter pauses for at least 125 ms, so one quicker wake-up proves the push.
#[tokio::test]
async fn a_waiter_is_woken_by_a_commit_and_by_a_release() {
    let pair = Pair::start().await;
    let Pair { a, b, origin, server, .. } = &pair;
    for (failing, keys) in [(false, 0..100), (true, 100..200)] {
        origin.set_failing(failing);
        let mut quickest = FOREVER;
        for key in keys {
            let loads = origin.loads();
            origin.hold_next(1);
            spawn_get(b, key);
            origin.until_loads(loads + 1).await;
            let (mark, started) = (server.commands().await, Instant::now());
            let waiter = spawn_get(a, key);
            let marked = || async { server.commands_since(&mark).await.of("setrange") > 0 };
            eventually("it asks for a notice", marked).await;
            origin.release();
            assert_eq!(waiter.await.unwrap().is_err(), failing);
            quickest = quickest.min(started.elapsed());
            if quickest < ms(125) {
                break;
            }
        }
        assert!(quickest < ms(125), "{quickest:?}");
    }
    pair.finish().await;
}

#[tokio::test]
async fn a_waiter_that_hears_nothing_still_finds_the_value() {
    let pair = Pair::start().await;
    pair.relay.drop_notices();
    pair.origin.hold_next(1);
    spawn_get(&pair.b, 7);
    pair.origin.until_loads(1).await;
    let waiter = spawn_get(&pair.a, 7);
    until(&pair.a, "it waits", |stats| stats.lease_waits == 1).await;
    pair.origin.release();
    assert_eq!(value(waiter.await.unwrap()), Some(1));
    assert_eq!(pair.origin.loads(), 1);
    pair.finish().await;
}

#[tokio::test]
async fn scripts_flushed_between_lease_and_commit_go_unnoticed() {
    let pair = Pair::start().await;
    pair.a.get(&1).await.unwrap();
    pair.origin.hold_next(1);
    let caller = spawn_get(&pair.a, 7);
    pair.origin.until_loads(2).await;
    pair.server.run::<()>(&["SCRIPT", "FLUSH"]).await;
    pair.origin.release();
    assert_eq!(value(caller.await.unwrap()), Some(1));
    assert_eq!(pair.b.get(&7).await.unwrap().unwrap().source(), Source::L2);
    assert_eq!(pair.a.stats().redis_errors, 0);
    pair.finish().await;
}
