//! `invalidate_tag` and `clear`: they beat entries, loads in flight and outages.

mod register;

use herdless::{Builder, Cache, Delivery, ErrorKind, LinkState, Source};
use testbed::{Relay, Server, eventually};

use crate::support::{Instance, Origin, assert_idle, local, ms, patient, shared, spawn_get, value};

/// Keys 10 to 19 are in `shop:1`, and so on. Odd keys are in `odd` too.
fn tagged(builder: Builder<u64, u64>) -> Builder<u64, u64> {
    builder.tags(|key, _| {
        let odd = (key % 2 == 1).then(|| "odd".to_owned());
        odd.into_iter().chain([format!("shop:{}", key / 10)]).collect()
    })
}

/// The two ways to invalidate key 10 without naming it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sweep {
    Tag,
    Clear,
}

const SWEEPS: [Sweep; 2] = [Sweep::Tag, Sweep::Clear];

impl Sweep {
    async fn on(self, cache: &Instance) -> Delivery {
        match self {
            Self::Tag => cache.invalidate_tag("shop:1").await.unwrap(),
            Self::Clear => cache.clear().await.unwrap(),
        }
    }
}

/// Two instances, of which A reaches Redis through the relay.
struct Shop {
    a: Instance,
    b: Instance,
    origin: Origin,
    relay: Relay,
    server: Server,
}

impl Shop {
    async fn open() -> Self {
        let (server, origin) = (Server::start().await, Origin::default());
        let relay = Relay::start(&server).await;
        let a = origin.serve(tagged(shared(&relay.url()))).await;
        let b = origin.serve(tagged(shared(&server.url()))).await;
        Self { a, b, origin, relay, server }
    }

    /// What an instance that starts now reads.
    async fn newcomer_reads(&self, key: u64) -> Option<u64> {
        let newcomer = self.origin.serve(tagged(shared(&self.server.url()))).await;
        let answer = value(newcomer.get(&key).await);
        assert_idle([&*newcomer]).await;
        answer
    }

    async fn close(self) {
        assert_idle([&*self.a, &*self.b]).await;
    }
}

async fn settles_on(cache: &Instance, key: u64, version: u64) {
    let fresh = || async {
        cache.get(&key).await.unwrap().is_some_and(|row| *row == version && !row.is_stale())
    };
    eventually("the instance has the new value", fresh).await;
}

async fn link_is(cache: &Instance, state: LinkState) {
    eventually("the link changes state", || async { cache.stats().link == state }).await;
}

#[tokio::test]
async fn a_tag_takes_its_entries_from_both_tiers_and_leaves_the_rest() {
    let shop = Shop::open().await;
    let Shop { a, b, origin, .. } = &shop;
    for key in [10, 11, 20, 21] {
        a.get(&key).await.unwrap();
        b.get(&key).await.unwrap();
        origin.write(key, 2);
    }
    assert_eq!(a.invalidate_tag("odd").await.unwrap(), Delivery::Confirmed);
    assert_eq!(shop.newcomer_reads(21).await, Some(2));
    settles_on(b, 11, 2).await;
    for (key, version) in [(10, 1), (11, 2), (20, 1), (21, 2)] {
        assert_eq!(value(a.get(&key).await), Some(version));
        assert_eq!(value(b.get(&key).await), Some(version));
        assert_eq!(shop.newcomer_reads(key).await, Some(version));
    }
    assert_eq!(origin.loads(), 6);
    shop.close().await;
}

#[tokio::test]
async fn without_redis_a_sweep_beats_entries_and_loads_in_flight() {
    for sweep in SWEEPS {
        let origin = Origin::default();
        let cache = origin.serve(tagged(local())).await;
        cache.set_many([(10, 1), (20, 1)]).await.unwrap();
        origin.hold_next(1);
        let early = spawn_get(&cache, 11);
        origin.until_loads(1).await;
        [10, 11, 20].into_iter().for_each(|key| origin.write(key, 2));
        sweep.on(&cache).await;
        origin.release();

        assert_eq!(value(cache.get(&11).await), Some(2));
        assert_eq!(value(early.await.unwrap()), Some(1));
        assert_eq!(value(cache.get(&10).await), Some(2));
        assert_eq!(value(cache.get(&20).await), Some(if sweep == Sweep::Tag { 1 } else { 2 }));
        assert_idle([&*cache]).await;
    }
}

#[tokio::test]
async fn a_swept_value_never_stands_in_for_a_failing_loader() {
    for sweep in SWEEPS {
        let shop = Shop::open().await;
        shop.a.get(&10).await.unwrap();
        shop.b.get(&10).await.unwrap();
        shop.origin.set_failing(true);
        sweep.on(&shop.a).await;
        assert_eq!(shop.a.get(&10).await.unwrap_err().kind(), ErrorKind::Loader);
        eventually("B fails too", || async { shop.b.get(&10).await.is_err() }).await;
        assert!(shop.b.get_cached(&10).await.unwrap().is_none());
        shop.close().await;
    }
}

#[tokio::test]
async fn a_sweep_beats_a_load_in_flight_and_whoever_joins_it_later() {
    for sweep in SWEEPS {
        for (by_peer, notice_lost) in [(false, false), (true, false), (true, true)] {
            let shop = Shop::open().await;
            let Shop { a, b, origin, .. } = &shop;
            if notice_lost {
                shop.relay.drop_notices();
            }
            origin.hold_next(1);
            let early = spawn_get(a, 10);
            origin.until_loads(1).await;
            origin.write(10, 2);
            sweep.on(if by_peer { b } else { a }).await;

            let (late, ()) = tokio::join!(biased; a.get(&10), async { origin.release() });
            assert_eq!(value(late), Some(2), "{sweep:?} {by_peer} {notice_lost}");
            assert_eq!(value(early.await.unwrap()), Some(1));
            assert_eq!(value(a.get(&10).await), Some(2));
            assert_eq!(shop.newcomer_reads(10).await, Some(2));
            shop.close().await;
        }
    }
}

#[tokio::test]
async fn a_sweep_beats_a_refresh_in_flight() {
    for sweep in SWEEPS {
        let (server, origin) = (Server::start().await, Origin::default());
        let options = tagged(shared(&server.url())).stale_while_revalidate(ms(60_000));
        let a = origin.serve(options).await;
        let b = origin.serve(tagged(shared(&server.url()))).await;
        a.set_with_ttl(10, 1, ms(1)).await.unwrap();
        origin.hold_next(1);
        let refreshing = || async { a.get(&10).await.is_ok() && origin.loads() == 1 };
        eventually("a refresh is held", refreshing).await;
        origin.write(10, 2);
        sweep.on(&b).await;
        origin.release();
        assert_idle([&*a]).await;

        assert_eq!(value(b.get(&10).await), Some(2));
        settles_on(&a, 10, 2).await;
        assert_idle([&*a, &*b]).await;
    }
}

#[tokio::test]
async fn clear_beats_an_absence_that_is_stored_or_in_flight() {
    let shop = Shop::open().await;
    let Shop { a, b, origin, .. } = &shop;
    [10, 11].into_iter().for_each(|key| origin.write(key, None));
    assert_eq!(value(a.get(&10).await), None);
    origin.hold_next(1);
    let early = spawn_get(a, 11);
    origin.until_loads(2).await;
    [10, 11].into_iter().for_each(|key| origin.write(key, 2));
    b.clear().await.unwrap();

    // The old load still holds its lease, and nobody waits for it.
    assert_eq!(value(b.get(&11).await), Some(2));
    origin.release();
    assert_eq!(value(early.await.unwrap()), None);
    assert_eq!(value(a.get(&11).await), Some(2));
    settles_on(a, 10, 2).await;
    shop.close().await;
}

#[tokio::test]
async fn an_instance_that_missed_the_notice_does_not_copy_a_dead_entry_from_redis() {
    let shop = Shop::open().await;
    shop.relay.drop_notices();
    // A heartbeat between the two calls would hide the fault, so there are several rounds.
    for key in 10..15 {
        shop.b.get(&key).await.unwrap();
        shop.origin.write(key, 2);
        Sweep::Tag.on(&shop.b).await;
        assert_eq!(value(shop.a.get(&key).await), Some(2));
    }
    shop.close().await;
}

#[tokio::test]
async fn a_value_set_after_a_sweep_stays() {
    for sweep in SWEEPS {
        let shop = Shop::open().await;
        for version in 5..10 {
            sweep.on(&shop.a).await;
            shop.a.set(10, version).await.unwrap();
            let row = shop.a.get(&10).await.unwrap().unwrap();
            assert_eq!((*row, row.source()), (version, Source::L1));
        }
        assert_eq!(shop.newcomer_reads(10).await, Some(9));
        assert_eq!(shop.origin.loads(), 0);
        shop.close().await;
    }
}

#[tokio::test]
async fn a_sweep_while_cut_off_holds_here_and_is_replayed() {
    for sweep in SWEEPS {
        let shop = Shop::open().await;
        let Shop { a, b, origin, relay, .. } = &shop;
        for key in [10, 12] {
            a.get(&key).await.unwrap();
            b.get(&key).await.unwrap();
            origin.write(key, 2);
        }
        relay.all().disconnect();
        link_is(a, LinkState::Down).await;
        assert_eq!(sweep.on(a).await, Delivery::Queued);
        assert_eq!(value(a.get(&10).await), Some(2));
        assert_eq!(value(b.get(&10).await), Some(1));

        relay.all().restore();
        link_is(a, LinkState::Up).await;
        assert_eq!(value(a.get(&12).await), Some(2));
        settles_on(b, 10, 2).await;
        assert_eq!(a.stats().queued_writes, 0);
        shop.close().await;
    }
}

#[tokio::test]
async fn an_instance_that_was_cut_off_finds_out_about_a_sweep() {
    for sweep in SWEEPS {
        let shop = Shop::open().await;
        shop.a.get(&10).await.unwrap();
        shop.relay.all().disconnect();
        link_is(&shop.a, LinkState::Down).await;
        shop.origin.write(10, 2);
        sweep.on(&shop.b).await;
        shop.relay.all().restore();
        link_is(&shop.a, LinkState::Up).await;
        assert_eq!(value(shop.a.get(&10).await), Some(2));
        shop.close().await;
    }
}

#[tokio::test]
async fn a_sweep_is_a_few_commands_and_touches_no_other_cache() {
    let (server, origin) = (Server::start().await, Origin::default());
    let redis = patient().open(server.url()).unwrap();
    let in_one_shop = |builder: Builder<u64, u64>| builder.tags(|_, _| vec!["shop:1".into()]);
    let a = origin.serve(in_one_shop(local().redis(redis.clone()))).await;
    let mut others = Vec::new();
    for builder in [
        Cache::builder("test:1").redis(redis.clone()),
        Cache::builder("test#register").redis(redis),
        shared(&format!("{}/1", server.url().trim_end_matches('/'))),
        local().redis(patient().key_prefix("other").open(server.url()).unwrap()),
    ] {
        let other = origin.serve(in_one_shop(builder)).await;
        other.set(10, 5).await.unwrap();
        others.push(other);
    }
    a.set_many((0..2_000).map(|key| (key, 5))).await.unwrap();

    let mark = server.commands().await;
    for sweep in SWEEPS {
        sweep.on(&a).await;
    }
    let commands = server.commands_since(&mark).await.without(&["info", "time", "zmscore"]);
    assert!(commands.total() < 100, "{commands:?}");
    for banned in ["keys", "scan", "flushdb", "flushall"] {
        assert_eq!(commands.of(banned), 0);
    }
    assert_eq!(value(a.get(&10).await), Some(1));
    for other in &others {
        assert_eq!(value(other.get(&10).await), Some(5));
    }
    assert_idle(others.iter().chain([&a]).map(|cache| &**cache)).await;
}

#[tokio::test]
async fn a_hit_on_a_tagged_entry_asks_redis_nothing() {
    let shop = Shop::open().await;
    shop.a.get(&11).await.unwrap();
    shop.a.invalidate_tag("another").await.unwrap();
    // Nothing else runs on this thread, so a hit that needed Redis could not be ready.
    let hit = futures_util::FutureExt::now_or_never(shop.a.get(&11)).unwrap().unwrap().unwrap();
    assert_eq!((hit.source(), hit.is_stale()), (Source::L1, false));
    shop.close().await;
}

#[tokio::test]
async fn any_text_is_a_tag() {
    let (server, origin) = (Server::start().await, Origin::default());
    let long = "x".repeat(100_000);
    let tags = ["", " ", "a b\r\n", "generation", "counter", "#floor", "{é}\0", "12 a", &long];
    let tags = tags.map(str::to_owned);
    let build = || {
        let tags = tags.clone();
        shared(&server.url()).tags(move |key, _| vec![tags[*key as usize].clone()])
    };
    let (a, b) = (origin.serve(build()).await, origin.serve(build()).await);
    let keys = 0..tags.len() as u64;
    b.get_many(keys.clone()).await.unwrap();
    keys.clone().for_each(|key| origin.write(key, 2));
    for (key, tag) in keys.clone().zip(&tags) {
        a.invalidate_tag(tag).await.unwrap();
        settles_on(&b, key, 2).await;
        for later in key + 1..keys.end {
            assert_eq!(value(a.get(&later).await), Some(1));
        }
    }
    assert_idle([&*a, &*b]).await;
}

#[tokio::test]
async fn a_tag_that_l1_has_forgotten_still_counts() {
    let cache = tagged(local()).build().unwrap();
    cache.set(10, 1).await.unwrap();
    for tag in 1..110_000 {
        cache.invalidate_tag(&format!("shop:{tag}")).await.unwrap();
    }
    assert!(cache.get_cached(&10).await.unwrap().is_none());
    cache.set(10, 2).await.unwrap();
    cache.invalidate_tag("another").await.unwrap();
    assert_eq!(value(cache.get_cached(&10).await), Some(2));
    assert_idle([&cache]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn under_constant_reads_a_writer_never_sees_what_it_swept() {
    let shop = Shop::open().await;
    let readers = [shop.a.clone(), shop.b.clone()].map(|cache| {
        tokio::spawn(async move {
            for key in (10..14).cycle().take(1_000_000) {
                cache.get(&key).await.unwrap();
                tokio::task::yield_now().await;
            }
        })
    });
    for version in 2..100 {
        (10..14).for_each(|key| shop.origin.write(key, version));
        let writer = if version % 2 == 0 { &shop.a } else { &shop.b };
        let sweep = if version % 5 == 0 { Sweep::Clear } else { Sweep::Tag };
        assert_eq!(sweep.on(writer).await, Delivery::Confirmed);
        for row in writer.get_many(10..14).await.unwrap().values() {
            assert_eq!(**row, version, "{sweep:?}");
        }
    }
    for reader in readers {
        reader.abort();
        assert!(!reader.await.is_err_and(|ended| ended.is_panic()));
    }
    shop.close().await;
}
