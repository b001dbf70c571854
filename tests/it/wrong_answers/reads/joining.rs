//! Callers who join a load on an instance that cannot hear writes.

use std::time::Duration;

use futures_util::future::join_all;
use herdless::{Cached, Delivery, Redis};

use crate::one_load::rig::{Pair, fresh, until_down, until_up};
use crate::support::{ms, spawn_get};

/// After a confirmed write, no instance calls the old value fresh for longer than this.
const BOUND: Duration = ms(2_000);

#[derive(Clone, Copy, PartialEq)]
enum Outage {
    BeforeTheLoad,
    DuringTheLoad,
    /// The connections stay open, and nothing arrives.
    Silent,
}

#[track_caller]
fn assert_new_or_stale(cached: &Cached<u64>, read: &str) {
    assert!(**cached == 2 || cached.is_stale(), "{read} called the old value fresh");
}

/// Each kind of read has a key of its own, so that none is helped by another's load.
async fn join_a_load_that_missed_a_write(outage: Outage) {
    let pair = Pair::linked(Redis::builder().command_timeout(ms(600)), |options| options).await;
    let Pair { a, b, origin, relay, .. } = &pair;
    if outage == Outage::BeforeTheLoad {
        relay.all().disconnect();
        until_down(a).await;
    }
    origin.hold_next(5);
    let early = [0, 1, 2, 3, 4].map(|key| spawn_get(a, key));
    origin.until_loads(5).await;
    match outage {
        Outage::Silent => relay.all().discard(),
        _ => relay.all().disconnect(),
    }
    (0..5).for_each(|key| origin.write(key, 2));
    assert_eq!(b.invalidate_many(0..5).await.unwrap(), Delivery::Confirmed);
    tokio::time::sleep(BOUND).await;

    let release = async { origin.release() };
    let (strict, normal, many, each, ()) =
        tokio::join!(a.get_strict(&0), a.get(&1), a.get_many([2]), a.get_each([3]), release);
    assert_eq!(fresh(strict), 2);
    assert_new_or_stale(&normal.unwrap().unwrap(), "get");
    assert_new_or_stale(&many.unwrap()[&2], "get_many");
    assert_new_or_stale(&each.unwrap()[&3].clone().unwrap().unwrap(), "get_each");

    // Nobody joined the last load, which has only just put its value in L1.
    join_all(early).await.into_iter().for_each(|answer| drop(answer.unwrap().unwrap()));
    if let Some(cached) = a.get_cached(&4).await.unwrap() {
        assert_new_or_stale(&cached, "get_cached");
    }
    assert_new_or_stale(&a.get(&4).await.unwrap().unwrap(), "a later get");
    assert_eq!(fresh(a.get_strict(&4).await), 2);
    pair.finish().await;
}

#[tokio::test]
async fn a_long_load_that_was_cut_off_is_not_fresh_to_a_late_caller() {
    join_a_load_that_missed_a_write(Outage::DuringTheLoad).await;
}

#[tokio::test]
async fn a_long_load_that_began_in_an_outage_is_not_fresh_to_a_late_caller() {
    join_a_load_that_missed_a_write(Outage::BeforeTheLoad).await;
}

#[tokio::test]
async fn a_long_load_on_a_link_that_went_silent_is_not_fresh_to_a_late_caller() {
    join_a_load_that_missed_a_write(Outage::Silent).await;
}

#[tokio::test]
async fn a_load_that_spans_an_outage_is_not_fresh_once_the_link_is_back() {
    let pair = Pair::start().await;
    let Pair { a, b, origin, relay, .. } = &pair;
    origin.hold_next(1);
    let early = spawn_get(a, 7);
    origin.until_loads(1).await;
    relay.all().disconnect();
    until_down(a).await;
    origin.write(7, 2);
    assert_eq!(b.invalidate(&7).await.unwrap(), Delivery::Confirmed);
    tokio::time::sleep(BOUND).await;
    relay.all().restore();
    until_up(a).await;

    let (late, ()) = tokio::join!(a.get_strict(&7), async { origin.release() });
    assert_eq!(fresh(late), 2);
    early.await.unwrap().unwrap();
    assert_eq!([fresh(a.get(&7).await), fresh(b.get(&7).await)], [2, 2]);
    pair.finish().await;
}

#[tokio::test]
async fn a_young_load_serves_its_herd_with_the_link_down() {
    let pair = Pair::start().await;
    let Pair { a, origin, relay, .. } = &pair;
    relay.all().disconnect();
    until_down(a).await;
    origin.hold_next(1);
    let first = spawn_get(a, 7);
    origin.until_loads(1).await;

    let herd = join_all((0..20).map(|_| a.get_strict(&7)));
    let (herd, normal, ()) = tokio::join!(herd, a.get(&7), async { origin.release() });
    for answer in herd.into_iter().chain([normal, first.await.unwrap()]) {
        assert_eq!(fresh(answer), 1);
    }
    assert_eq!(origin.loads(), 1);
    pair.finish().await;
}

#[tokio::test]
async fn a_long_load_serves_a_late_caller_while_the_link_is_up() {
    let pair = Pair::start().await;
    let Pair { a, origin, .. } = &pair;
    origin.hold_next(1);
    let first = spawn_get(a, 7);
    origin.until_loads(1).await;
    tokio::time::sleep(BOUND).await;

    let (late, ()) = tokio::join!(a.get_strict(&7), async { origin.release() });
    assert_eq!([fresh(first.await.unwrap()), fresh(late)], [1, 1]);
    assert_eq!(origin.loads(), 1);
    pair.finish().await;
}
