//! The register in Redis: one that is lost, damaged or set back.

use herdless::{Delivery, LinkState};
use testbed::{Server, eventually, within};

use super::{SWEEPS, Shop, Sweep, link_is, settles_on};
use crate::support::{Origin, assert_idle, ms, shared, spawn_get, value};

const REGISTER: &str = "herdless:test#register";

#[tokio::test]
async fn a_lost_or_damaged_register_brings_no_value_back() {
    let damages: [&[&str]; 4] = [
        &["DEL", REGISTER],
        &["SET", REGISTER, "another program's"],
        &["ZREM", REGISTER, "generation"],
        &["ZREM", REGISTER, "counter", "#shop:1"],
    ];
    for damage in damages {
        let shop = Shop::open().await;
        shop.a.get(&10).await.unwrap();
        shop.origin.write(10, 2);
        Sweep::Tag.on(&shop.a).await;
        shop.server.run::<()>(damage).await;
        assert_eq!(value(shop.a.get(&10).await), Some(2));
        assert_eq!(shop.newcomer_reads(10).await, Some(2));

        shop.origin.write(10, 3);
        Sweep::Tag.on(&shop.b).await;
        assert_eq!(value(shop.b.get(&10).await), Some(3));
        settles_on(&shop.a, 10, 3).await;
        shop.close().await;
    }
}

#[tokio::test]
async fn a_register_restored_from_before_a_sweep_brings_no_value_back() {
    for sweep in SWEEPS {
        let shop = Shop::open().await;
        shop.a.get(&10).await.unwrap();
        shop.server.save_snapshot().await;
        shop.origin.write(10, 2);
        sweep.on(&shop.b).await;
        settles_on(&shop.a, 10, 2).await;
        // The writer is gone, so nobody replays its sweep.
        shop.b.shutdown().await;
        shop.relay.all().disconnect();
        link_is(&shop.a, LinkState::Down).await;
        shop.server.restart_from_snapshot().await;
        shop.relay.all().restore();
        link_is(&shop.a, LinkState::Up).await;

        assert_eq!(value(shop.a.get(&10).await), Some(2), "{sweep:?}");
        assert_eq!(shop.newcomer_reads(10).await, Some(2));
        shop.close().await;
    }
}

#[tokio::test]
async fn a_notice_with_a_false_counter_makes_no_entry_immune() {
    let shop = Shop::open().await;
    shop.a.get(&20).await.unwrap();
    shop.origin.write(20, 2);
    shop.server.run::<()>(&["DEL", "herdless:test:20"]).await;
    let notice = format!("tag stranger {} shop:2", u64::MAX);
    shop.server.run::<()>(&["PUBLISH", "herdless:test#0", &notice]).await;
    settles_on(&shop.a, 20, 2).await;

    shop.a.get(&10).await.unwrap();
    shop.origin.write(10, 2);
    Sweep::Tag.on(&shop.a).await;
    settles_on(&shop.a, 10, 2).await;
    assert_eq!(shop.newcomer_reads(10).await, Some(2));
    shop.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_emptied_redis_is_noticed_in_two_seconds_and_refilled_under_the_limit() {
    for restart in [false, true] {
        let (server, origin) = (Server::start().await, Origin::default());
        let a = origin.serve(shared(&server.url()).max_concurrent_loads(4)).await;
        a.set_many((0..100).map(|key| (key, 5))).await.unwrap();
        match restart {
            true => server.restart().await,
            false => server.run(&["FLUSHALL"]).await,
        }
        let noticed = || async { a.get_cached(&0).await.unwrap().is_none_or(|row| row.is_stale()) };
        within(ms(2_000), "the old value is no longer fresh", noticed).await;
        let back = || async { a.get_cached(&0).await.unwrap().is_none() };
        eventually("the old value is gone", back).await;
        link_is(&a, LinkState::Up).await;

        origin.hold_next(usize::MAX);
        let callers: Vec<_> = (0..300).map(|n| spawn_get(&a, n % 100)).collect();
        eventually("the rest are queued", || async { a.stats().queued_loads == 96 }).await;
        origin.until_loads(4).await;
        assert_eq!(origin.loads(), 4);
        origin.release();
        for caller in callers {
            assert_eq!(value(caller.await.unwrap()), Some(1));
        }
        assert_eq!(origin.loads(), 100);
        assert_idle([&*a]).await;
    }
}

#[tokio::test]
async fn a_full_redis_still_takes_a_sweep() {
    for sweep in SWEEPS {
        let shop = Shop::open().await;
        shop.b.get(&10).await.unwrap();
        shop.origin.write(10, 2);
        shop.server.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
        assert_eq!(sweep.on(&shop.a).await, Delivery::Confirmed);
        assert_eq!(value(shop.a.get(&10).await), Some(2));
        settles_on(&shop.b, 10, 2).await;
        shop.close().await;
    }
}
