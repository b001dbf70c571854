//! `reload` is a write: wherever it cannot commit, it invalidates.

use std::time::Duration;

use futures_util::poll;
use herdless::{ErrorKind, LinkState, Source};
use testbed::eventually;
use tokio::task::JoinHandle;

use crate::one_load::rig::{KEY, Pair, fresh, promptly, until, until_down, until_heard, until_up};
use crate::support::{Answer, Instance, ms, shared, spawn_get, value};

/// Both instances and Redis hold version 1 of key 7, and the origin has version 2.
async fn outdated() -> Pair {
    let pair = Pair::start().await;
    outdate(&pair).await;
    pair
}

async fn outdate(pair: &Pair) {
    assert_eq!([fresh(pair.a.get(&7).await), fresh(pair.b.get(&7).await)], [1, 1]);
    pair.origin.write(7, 2);
}

/// Starts a reload on A, and returns while the origin holds its load.
async fn hold_reload(pair: &Pair) -> JoinHandle<Answer> {
    let (a, loads) = (pair.a.clone(), pair.origin.loads());
    pair.origin.hold_next(1);
    let reload = tokio::spawn(async move { a.reload(&7).await });
    pair.origin.until_loads(loads + 1).await;
    reload
}

async fn cut_off(pair: &Pair) {
    pair.relay.all().disconnect();
    until_down(&pair.a).await;
}

async fn until_reads(cache: &Instance, row: Option<u64>) {
    eventually("the old value is gone", || async { value(cache.get(&7).await) == row }).await;
}

/// B comes to read `row` with no help from a read on A, and then so does everyone.
async fn assert_replaced(pair: &Pair, row: impl Into<Option<u64>>) {
    let row = row.into();
    until_reads(&pair.b, row).await;
    until_up(&pair.a).await;
    assert_eq!(value(pair.a.get(&7).await), row);
    let newcomer = pair.origin.serve(shared(&pair.server.url())).await;
    assert_eq!(value(newcomer.get(&7).await), row);
    until(&pair.a, "the queue is sent", |stats| stats.queued_writes == 0).await;
    pair.finish().await;
}

#[tokio::test]
async fn a_reload_while_cut_off_is_queued_and_replayed() {
    for row in [Some(2), None] {
        let pair = outdated().await;
        pair.origin.write(7, row);
        cut_off(&pair).await;
        assert_eq!(value(pair.a.reload(&7).await), row);
        assert_eq!(value(pair.a.get(&7).await), row);
        assert_eq!(pair.a.stats().queued_writes, 1);
        pair.relay.all().restore();
        assert_replaced(&pair, row).await;
    }
}

#[tokio::test]
async fn a_reload_that_is_cut_off_during_its_load_is_replayed() {
    let pair = outdated().await;
    let reload = hold_reload(&pair).await;
    cut_off(&pair).await;
    pair.origin.release();
    assert_eq!(value(reload.await.unwrap()), Some(2));
    pair.relay.all().restore();
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn a_reload_that_outlasts_an_outage_replaces_the_value() {
    let pair = outdated().await;
    cut_off(&pair).await;
    let reload = hold_reload(&pair).await;
    pair.relay.all().restore();
    until_up(&pair.a).await;
    pair.origin.release();
    assert_eq!(value(reload.await.unwrap()), Some(2));
    assert_eq!(value(pair.a.get(&7).await), Some(2));
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn shutdown_reports_a_reload_that_it_could_not_send() {
    let pair = outdated().await;
    cut_off(&pair).await;
    assert_eq!(value(pair.a.reload(&7).await), Some(2));
    assert!(!pair.a.shutdown().await.is_clean());
}

#[tokio::test]
async fn a_reload_invalidates_in_a_full_redis() {
    for full_at_first in [true, false] {
        let pair = outdated().await;
        let limit =
            async |bytes| pair.server.run::<()>(&["CONFIG", "SET", "maxmemory", bytes]).await;
        limit(if full_at_first { "1" } else { "0" }).await;
        let reload = hold_reload(&pair).await;
        limit("1").await;
        pair.origin.release();
        assert_eq!(value(reload.await.unwrap()), Some(2));
        assert_eq!(value(pair.a.get(&7).await), Some(2));
        until_reads(&pair.b, Some(2)).await;
        limit("0").await;
        assert_replaced(&pair, 2).await;
    }
}

#[tokio::test]
async fn a_reload_that_redis_refuses_is_queued_and_replayed() {
    let pair = outdated().await;
    pair.server.run::<()>(&["CONFIG", "SET", "min-replicas-to-write", "1"]).await;
    assert_eq!(value(pair.a.reload(&7).await), Some(2));
    assert_eq!(pair.a.stats().queued_writes, 1);
    assert_eq!(value(pair.a.get(&7).await), Some(2));
    pair.server.run::<()>(&["CONFIG", "SET", "min-replicas-to-write", "0"]).await;
    assert_replaced(&pair, 2).await;
}

async fn lose_the_lease_by(command: &[&str]) {
    let pair = outdated().await;
    let reload = hold_reload(&pair).await;
    pair.server.run::<()>(command).await;
    pair.origin.release();
    assert_eq!(value(reload.await.unwrap()), Some(2));
    assert_eq!(value(pair.a.get(&7).await), Some(2));
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn a_reload_that_lost_its_lease_invalidates() {
    // What a peer leaves behind when it takes a lapsed lease and gives it up.
    lose_the_lease_by(&["SETRANGE", KEY, "12", &"\0".repeat(17)]).await;
}

#[tokio::test]
async fn a_reload_whose_entry_was_evicted_still_tells_its_peers() {
    lose_the_lease_by(&["DEL", KEY]).await;
}

#[tokio::test]
async fn a_reload_beats_a_peers_earlier_load() {
    let pair = Pair::start().await;
    let Pair { a, b, origin, .. } = &pair;
    origin.hold_next(1);
    let early = spawn_get(b, 7);
    origin.until_loads(1).await;
    origin.write(7, 2);
    let (reloaded, ()) = tokio::join!(a.reload(&7), async { origin.release() });
    assert_eq!(value(reloaded), Some(2));
    early.await.unwrap().unwrap();
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn a_reload_of_a_value_too_large_for_redis_invalidates() {
    // MessagePack takes one byte for 1, and nine for the largest number.
    let pair = Pair::with(|options| options.max_value_size(4)).await;
    outdate(&pair).await;
    pair.origin.write(7, u64::MAX);
    assert_eq!(value(pair.a.reload(&7).await), Some(u64::MAX));
    assert_replaced(&pair, u64::MAX).await;
}

#[tokio::test]
async fn a_reload_invalidates_an_entry_of_a_newer_schema_version() {
    let pair = Pair::start().await;
    let newer = || pair.origin.serve(shared(&pair.server.url()).schema_version(2));
    let deployed = newer().await;
    assert_eq!(fresh(deployed.get(&7).await), 1);
    pair.origin.write(7, 2);

    assert_eq!(value(pair.a.reload(&7).await), Some(2));
    assert_eq!(fresh(newer().await.get(&7).await), 2);
    until_reads(&deployed, Some(2)).await;
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn a_cancelled_reload_takes_effect_everywhere() {
    let pair = outdated().await;
    let reload = hold_reload(&pair).await;
    reload.abort();
    assert!(reload.await.unwrap_err().is_cancelled());
    pair.origin.release();
    until_reads(&pair.a, Some(2)).await;
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn a_reload_that_is_cancelled_while_cut_off_is_replayed() {
    let pair = outdated().await;
    cut_off(&pair).await;
    let reload = hold_reload(&pair).await;
    reload.abort();
    assert!(reload.await.unwrap_err().is_cancelled());
    pair.origin.release();
    until_reads(&pair.a, Some(2)).await;
    pair.relay.all().restore();
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn a_reload_that_is_cancelled_behind_an_earlier_load_takes_effect() {
    let pair = Pair::start().await;
    let Pair { a, origin, .. } = &pair;
    origin.hold_next(1);
    let early = spawn_get(a, 7);
    origin.until_loads(1).await;
    origin.write(7, 2);
    let mut reload = Box::pin(a.reload(&7));
    assert!(poll!(&mut reload).is_pending());
    drop(reload);
    origin.release();
    early.await.unwrap().unwrap();
    until_reads(a, Some(2)).await;
    assert_replaced(&pair, 2).await;
}

async fn lose_the_commit(only_its_reply: bool) {
    let pair = outdated().await;
    let reload = hold_reload(&pair).await;
    let commands = pair.relay.commands();
    let lost = if only_its_reply { commands.replies() } else { commands.requests() };
    lost.hold_from(KEY);
    pair.origin.release();
    promptly(lost.held()).await;
    commands.cut();
    pair.relay.all().restore();
    assert_eq!(value(promptly(reload).await.unwrap()), Some(2));
    assert_eq!(value(pair.a.get(&7).await), Some(2));
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn a_reload_whose_commit_is_lost_is_replayed() {
    lose_the_commit(false).await;
}

#[tokio::test]
async fn a_reload_whose_reply_is_lost_replaces_the_value() {
    lose_the_commit(true).await;
}

#[tokio::test]
async fn a_reload_that_a_failover_loses_is_replayed() {
    let pair = outdated().await;
    let Pair { a, b, relay, server, .. } = &pair;
    server.save_snapshot().await;
    assert_eq!(value(a.reload(&7).await), Some(2));
    // B has gone, so only A knows of the write.
    b.shutdown().await;
    cut_off(&pair).await;
    server.restart_from_snapshot().await;
    relay.all().restore();
    until(a, "A has replayed", |it| it.link == LinkState::Up && it.queued_writes == 0).await;

    assert_eq!(value(a.get(&7).await), Some(2));
    let newcomer = pair.origin.serve(shared(&server.url())).await;
    until_reads(&newcomer, Some(2)).await;
    pair.finish().await;
}

#[tokio::test]
async fn a_reload_whose_load_fails_leaves_the_old_value() {
    for is_cut_off in [false, true] {
        let pair = outdated().await;
        let Pair { a, b, origin, relay, server } = &pair;
        if is_cut_off {
            cut_off(&pair).await;
        }
        origin.set_failing(true);
        assert_eq!(a.reload(&7).await.unwrap_err().kind(), ErrorKind::Loader);
        assert_eq!(value(a.get(&7).await), Some(1));

        relay.all().restore();
        until_up(a).await;
        until_heard(a, b).await;
        let newcomer = origin.serve(shared(&server.url())).await;
        assert_eq!([fresh(b.get(&7).await), fresh(newcomer.get(&7).await)], [1, 1]);
        assert_eq!(value(a.get(&7).await), Some(1));
        pair.finish().await;
    }
}

/// Redis holds version 1, a read on A misses L1, and A's reload of version 2 is held.
async fn reloading_from_cold() -> (Pair, JoinHandle<Answer>) {
    const L1_TTL: Duration = ms(500);
    let pair = Pair::with(|options| options.l1_ttl(L1_TTL)).await;
    outdate(&pair).await;
    let reload = hold_reload(&pair).await;
    // A reload may copy the old value from Redis, so the copy must lapse after it has begun.
    tokio::time::sleep(L1_TTL).await;
    (pair, reload)
}

#[tokio::test]
async fn get_cached_during_a_reload_does_not_keep_the_old_value() {
    let (pair, reload) = reloading_from_cold().await;
    let during = pair.a.get_cached(&7).await.unwrap();
    assert!(during.is_none_or(|old| (*old, old.source()) == (1, Source::L2)));
    pair.origin.release();
    assert_eq!(value(reload.await.unwrap()), Some(2));
    assert_eq!(fresh(pair.a.get_cached(&7).await), 2);
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn get_cached_that_is_answered_as_a_reload_ends_does_not_keep_the_old_value() {
    let (pair, reload) = reloading_from_cold().await;
    let Pair { a, b, origin, relay, .. } = &pair;
    let replies = relay.commands().replies();
    replies.hold_from(KEY);
    let commit_behind_it = async {
        promptly(replies.held()).await;
        origin.release();
        eventually("the commit runs", || async { value(b.get_cached(&7).await) != Some(1) }).await;
        relay.all().restore();
    };
    tokio::join!(a.get_cached(&7), commit_behind_it).0.unwrap();
    assert_eq!(value(reload.await.unwrap()), Some(2));
    assert_eq!(fresh(a.get(&7).await), 2);
    assert_replaced(&pair, 2).await;
}

#[tokio::test]
async fn reads_that_miss_during_a_reload_do_not_keep_the_old_value() {
    let (pair, reload) = reloading_from_cold().await;
    let Pair { a, origin, .. } = &pair;
    let (one, many, ()) = tokio::join!(a.get(&7), a.get_many([7]), async { origin.release() });
    assert!(one.is_ok() && many.is_ok());
    assert_eq!(value(reload.await.unwrap()), Some(2));
    assert_eq!(fresh(a.get(&7).await), 2);
    assert_replaced(&pair, 2).await;
}
