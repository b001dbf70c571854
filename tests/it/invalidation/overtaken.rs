//! A load that began before a write lands in neither tier, whether or not the notice arrives.

use herdless::Delivery;
use testbed::eventually;

use crate::one_load::rig::{FOREVER, KEY, Pair, promptly, until};
use crate::support::{Origin, assert_idle, local, ms, spawn_get, value};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Writer {
    Itself,
    Peer,
    PeerUnheard,
}

const WRITERS: [Writer; 3] = [Writer::Itself, Writer::Peer, Writer::PeerUnheard];

/// Moves key 7 to version 2 while A is loading it, and waits for A to hear if it will.
async fn overtake(pair: &Pair, writer: Writer) {
    if writer == Writer::PeerUnheard {
        pair.relay.drop_notices();
    }
    pair.origin.write(7, 2);
    let cache = if writer == Writer::Itself { &pair.a } else { &pair.b };
    assert_eq!(cache.invalidate(&7).await.unwrap(), Delivery::Confirmed);
    if writer == Writer::Peer {
        until(&pair.a, "the notice detaches the flight", |stats| stats.flights == 0).await;
    }
}

async fn assert_reloaded(pair: &Pair, writer: Writer) {
    until(&pair.a, "the old load is refused", |stats| stats.refused_commits == 1).await;
    assert_eq!(pair.server.keys(KEY).await, [""; 0], "{writer:?}");
    assert_eq!(value(pair.a.get(&7).await), Some(2), "{writer:?}");
    assert_eq!(value(pair.b.get(&7).await), Some(2), "{writer:?}");
    pair.finish().await;
}

#[tokio::test]
async fn a_load_that_is_overtaken_lands_in_neither_tier() {
    for writer in WRITERS {
        for old in [Some(1), None] {
            let pair = Pair::start().await;
            pair.origin.write(7, old);
            pair.origin.hold_next(1);
            let early = spawn_get(&pair.a, 7);
            pair.origin.until_loads(1).await;
            overtake(&pair, writer).await;
            pair.origin.release();
            assert_eq!(value(early.await.unwrap()), old);
            assert_reloaded(&pair, writer).await;
        }
    }
}

#[tokio::test]
async fn a_refresh_that_is_overtaken_lands_in_neither_tier() {
    for writer in WRITERS {
        let pair = Pair::with(|options| options.stale_while_revalidate(FOREVER)).await;
        pair.a.set_with_ttl(7, 0, ms(1)).await.unwrap();
        pair.origin.hold_next(1);
        eventually("a refresh begins", || async {
            assert_eq!(value(pair.a.get(&7).await), Some(0));
            pair.origin.loads() == 1
        })
        .await;
        overtake(&pair, writer).await;
        pair.origin.release();
        assert_idle([&*pair.a]).await;
        assert_reloaded(&pair, writer).await;
    }
}

#[tokio::test]
async fn a_get_after_the_invalidation_does_not_wait_for_the_old_load() {
    for writer in [Writer::Itself, Writer::Peer] {
        let pair = Pair::with(|options| options.load_timeout(FOREVER)).await;
        pair.origin.hold_next(1);
        let early = spawn_get(&pair.a, 7);
        pair.origin.until_loads(1).await;
        overtake(&pair, writer).await;
        assert_eq!(value(promptly(pair.a.get(&7)).await), Some(2));
        pair.origin.release();

        assert_eq!(value(early.await.unwrap()), Some(1));
        assert_eq!([value(pair.a.get(&7).await), value(pair.b.get(&7).await)], [Some(2); 2]);
        assert_eq!(pair.origin.loads(), 2);
        pair.finish().await;
    }
}

#[tokio::test]
async fn a_caller_who_joins_after_a_lost_notice_goes_round_again() {
    let pair = Pair::start().await;
    pair.origin.hold_next(1);
    let early = spawn_get(&pair.a, 7);
    pair.origin.until_loads(1).await;
    overtake(&pair, Writer::PeerUnheard).await;
    let late = spawn_get(&pair.a, 7);
    until(&pair.a, "it joins the old flight", |stats| stats.merged_callers == 1).await;
    pair.origin.release();
    assert_eq!((value(early.await.unwrap()), value(late.await.unwrap())), (Some(1), Some(2)));
    pair.finish().await;
}

#[tokio::test]
async fn a_commit_on_its_way_loses_to_a_set() {
    let pair = Pair::start().await;
    let Pair { a, b, origin, relay, .. } = &pair;
    relay.drop_notices();
    origin.hold_next(1);
    let early = spawn_get(a, 7);
    origin.until_loads(1).await;
    relay.commands().requests().hold_from(KEY);
    origin.release();
    relay.commands().requests().held().await;
    b.set(7, 2).await.unwrap();
    relay.commands().restore();
    assert_eq!(value(early.await.unwrap()), Some(1));
    assert_eq!(value(a.get(&7).await), Some(2));
    pair.finish().await;
}

#[tokio::test]
async fn a_set_beats_a_load_with_no_redis() {
    let origin = Origin::default();
    let cache = origin.serve(local()).await;
    origin.hold_next(1);
    let early = spawn_get(&cache, 7);
    origin.until_loads(1).await;
    assert_eq!(cache.set(7, 2).await.unwrap(), Delivery::Confirmed);
    origin.release();
    assert_eq!(value(early.await.unwrap()), Some(1));
    assert_eq!(value(cache.get(&7).await), Some(2));
    assert_idle([&*cache]).await;
}
