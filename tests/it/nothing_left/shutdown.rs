//! `shutdown` releases leases, sends what is queued, and reports what it could not.

use std::collections::HashSet;

use futures_util::poll;
use herdless::{Delivery, ErrorKind, LinkState, Redis, Undelivered};

use crate::one_load::rig::{KEY, Options, Pair, promptly, until, until_down};
use crate::support::{Origin, assert_idle, local, ms, shared, spawn_get, value};

#[tokio::test]
async fn later_calls_fail() {
    let pair = Pair::start().await;
    for cache in [&pair.a, &Origin::default().serve(local()).await] {
        cache.get(&7).await.unwrap();
        assert!(cache.shutdown().await.is_clean() && cache.shutdown().await.is_clean());
        let errors = [
            cache.get(&7).await.unwrap_err(),
            cache.get_cached(&7).await.unwrap_err(),
            cache.set(7, 2).await.unwrap_err(),
            cache.get(&7).await.unwrap_err(),
            cache.invalidate(&7).await.unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::ShutDown; 5]);
        assert_idle([&**cache]).await;
    }
    assert_eq!(pair.a.stats().link, LinkState::Closed);
}

#[tokio::test]
async fn a_peer_takes_over_the_leases_at_once() {
    let pair = Pair::start().await;
    let Pair { a, b, origin, .. } = &pair;
    origin.hold_next(1);
    let holder = spawn_get(a, 7);
    origin.until_loads(1).await;
    let waiter = spawn_get(b, 7);
    until(b, "it waits", |stats| stats.lease_waits == 1).await;
    assert!(a.shutdown().await.is_clean());
    assert_eq!(value(waiter.await.unwrap()), Some(1));
    origin.release();
    assert_eq!(value(holder.await.unwrap()), Some(1));
    pair.finish().await;
}

#[tokio::test]
async fn loads_in_flight_reach_all_their_callers() {
    let pair = Pair::start().await;
    let Pair { a, b, origin, .. } = &pair;
    origin.hold_next(2);
    let mut callers = vec![spawn_get(a, 7), spawn_get(b, 8)];
    origin.until_loads(2).await;
    callers.extend([spawn_get(a, 7), spawn_get(a, 8)]);
    until(a, "both wait", |stats| (stats.merged_callers, stats.lease_waits) == (1, 1)).await;
    a.shutdown().await;
    origin.release();
    for caller in callers {
        assert_eq!(value(caller.await.unwrap()), Some(1));
    }
    pair.finish().await;
}

#[tokio::test]
async fn the_lease_of_a_load_that_has_just_failed_is_released() {
    let pair = Pair::start().await;
    let cache = pair.origin.serve(shared(&pair.server.url()).lease(ms(60_000))).await;
    pair.origin.set_failing(true);
    cache.get(&7).await.unwrap_err();
    assert!(cache.shutdown().await.is_clean());
    assert_eq!(pair.server.keys(KEY).await, [""; 0]);
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn the_queue_is_sent_if_redis_is_back_in_time() {
    let pair = Pair::start().await;
    let Pair { a, relay, server, .. } = &pair;
    a.get(&7).await.unwrap();
    relay.all().disconnect();
    until_down(a).await;
    a.invalidate(&7).await.unwrap();
    relay.all().restore();
    assert!(a.shutdown().await.is_clean());
    assert_eq!(server.keys(KEY).await, [""; 0]);
    pair.finish().await;
}

#[tokio::test]
async fn a_write_on_its_way_is_seen_through() {
    let pair = Pair::start().await;
    let Pair { a, relay, server, .. } = &pair;
    a.get(&7).await.unwrap();
    relay.commands().requests().hold();
    let (mut write, mut shutdown) = (Box::pin(a.invalidate(&7)), Box::pin(a.shutdown()));
    assert!(poll!(&mut write).is_pending() && poll!(&mut shutdown).is_pending());
    relay.all().restore();
    let (delivery, report) = tokio::join!(write, shutdown);
    assert_eq!((delivery.unwrap(), report.is_clean()), (Delivery::Confirmed, true));
    assert_eq!(server.keys(KEY).await, [""; 0]);
    pair.finish().await;
}

/// A's shutdown waits for Redis for five of these deadlines.
async fn hasty(options: impl Fn(Options) -> Options) -> Pair {
    Pair::linked(Redis::builder().command_timeout(ms(500)), options).await
}

#[tokio::test]
async fn the_report_names_what_never_reached_redis() {
    let pair = hasty(|options| options).await;
    let Pair { a, origin, server, .. } = &pair;
    origin.hold_next(1);
    let holder = spawn_get(a, 7);
    origin.until_loads(1).await;
    server.freeze();
    a.set(1, 2).await.unwrap();
    a.invalidate(&2).await.unwrap();
    a.invalidate_tag("red").await.unwrap();

    let report = promptly(a.shutdown()).await;
    assert!(!report.is_clean());
    assert_eq!(report.unreleased_leases, 1);
    let expected = [Undelivered::Key(1), Undelivered::Key(2), Undelivered::Tag("red".into())];
    assert_eq!(HashSet::from_iter(report.undelivered), HashSet::from(expected));
    origin.release();
    assert_eq!(value(holder.await.unwrap()), Some(1));
    pair.finish().await;
}

#[tokio::test]
async fn the_report_counts_a_release_that_was_still_on_its_way() {
    let pair = hasty(|options| options).await;
    let Pair { a, origin, server, .. } = &pair;
    origin.hold_next(1);
    origin.set_failing(true);
    let (answer, ()) = tokio::join!(a.get(&7), async {
        origin.until_loads(1).await;
        server.freeze();
        origin.release();
    });
    answer.unwrap_err();
    assert_eq!(promptly(a.shutdown()).await.unreleased_leases, 1);
    pair.finish().await;
}

#[tokio::test]
async fn a_queue_that_overflowed_is_reported_as_everything() {
    let pair = hasty(|options| options.max_queued_writes(2)).await;
    pair.server.kill();
    pair.a.invalidate_many(0..3).await.unwrap();
    crate::one_load::rig::until_overflowed(&pair.a, 0).await;
    assert_eq!(promptly(pair.a.shutdown()).await.undelivered, [Undelivered::All]);
    pair.finish().await;
}
