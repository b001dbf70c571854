//! A write costs the entries that it names, once, whatever happens to its reply.

use herdless::{Delivery, LinkState, Redis};
use testbed::{eventually, within};

use crate::one_load::rig::{Pair, fresh, until_heard};
use crate::support::{Instance, ms, shared, value};

#[derive(Clone, Copy, Debug)]
enum Sweep {
    Tag,
    Clear,
}

async fn tagged_pair() -> Pair {
    let pair = Pair::with(|options| options.tags(|_, _| vec!["all".to_owned()])).await;
    pair.b.get(&7).await.unwrap();
    pair.origin.write(7, 2);
    pair
}

/// Redis runs A's sweep and B reloads. After `meanwhile`, the reply is lost.
async fn lose_the_reply(pair: &Pair, sweep: Sweep, meanwhile: impl Future<Output = ()>) {
    let Pair { a, b, relay, .. } = pair;
    relay.commands().replies().hold_from("herdless:test#0");
    let write = async {
        match sweep {
            Sweep::Tag => a.invalidate_tag("all").await,
            Sweep::Clear => a.clear().await,
        }
    };
    let lose = async {
        eventually("B reloads", || async { value(b.get(&7).await) == Some(2) }).await;
        relay.commands().refuse();
        meanwhile.await;
        relay.commands().cut();
    };
    assert_eq!(tokio::join!(write, lose).0.unwrap(), Delivery::Queued);
}

async fn is_caught_up(cache: &Instance) -> bool {
    let stats = cache.stats();
    stats.link == LinkState::Up && stats.queued_writes == 0
}

#[tokio::test]
async fn a_sweep_whose_reply_is_lost_takes_effect_once() {
    for sweep in [Sweep::Tag, Sweep::Clear] {
        let pair = tagged_pair().await;
        let Pair { a, b, origin, relay, .. } = &pair;
        lose_the_reply(&pair, sweep, async {}).await;
        // A write that is queued later is not lost with the sweep's replay.
        assert_eq!([fresh(b.get(&7).await), fresh(b.get(&8).await)], [2, 1]);
        origin.write(8, 2);
        assert_eq!(a.invalidate(&8).await.unwrap(), Delivery::Queued);
        let loads = origin.loads();

        relay.all().restore();
        within(ms(2_000), "A catches up", || is_caught_up(a)).await;
        until_heard(a, b).await;
        assert_eq!([fresh(b.get(&7).await), fresh(a.get(&7).await)], [2, 2]);
        assert_eq!(origin.loads(), loads, "{sweep:?}");
        assert_eq!(fresh(b.get(&8).await), 2);
        pair.finish().await;
    }
}

#[tokio::test]
async fn a_sweep_that_redis_lost_with_its_reply_takes_effect_again() {
    for sweep in [Sweep::Tag, Sweep::Clear] {
        let pair = tagged_pair().await;
        let Pair { a, b, origin, relay, server } = &pair;
        server.save_snapshot().await;
        // B leaves, so that only A can put the write back.
        lose_the_reply(&pair, sweep, async { _ = b.shutdown().await }).await;
        server.restart_from_snapshot().await;
        relay.all().restore();
        eventually("A catches up", || is_caught_up(a)).await;
        let newcomer = origin.serve(shared(&server.url())).await;
        assert_eq!(fresh(newcomer.get(&7).await), 2, "{sweep:?}");
        pair.finish().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stall_during_a_write_larger_than_the_queue_costs_only_its_keys() {
    const KEYS: u64 = 150_000;
    let pair = Pair::linked(Redis::builder(), |options| options).await;
    let Pair { a, b, origin, server, .. } = &pair;
    b.set_many([0, KEYS - 1, KEYS].map(|key| (key, 5))).await.unwrap();
    server.freeze();
    assert_eq!(a.invalidate_many(0..KEYS).await.unwrap(), Delivery::Queued);
    server.thaw();
    within(ms(60_000), "A catches up", || is_caught_up(a)).await;
    until_heard(a, b).await;
    for cache in [a, b] {
        for (key, version) in [(0, 1), (KEYS - 1, 1), (KEYS, 5)] {
            assert_eq!(value(cache.get(&key).await), Some(version), "{key}");
        }
    }
    assert_eq!(origin.loads(), 2);
    pair.finish().await;
}
