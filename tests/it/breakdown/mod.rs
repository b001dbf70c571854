//! A hot key expires: refresh-ahead, stale values, lifetimes, keys kept warm and a failing origin.

mod failing;
#[path = "../../../examples/defences/breakdown.rs"]
mod scenario;
mod warm;

use std::time::Duration;

use herdless::{Builder, ManualClock, Source};
use testbed::{Server, eventually};

use crate::support::{Answer, Instance, Origin};
use crate::support::{assert_idle, local, ms, patient, shared, spawn_get, value};

pub(crate) const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// An in-process cache whose values live exactly 100 s of a manual clock. It has no timeout that
/// a test could sit out, so a read that waits where it must not fails by [`at_once`].
pub(crate) struct Rig {
    pub(crate) cache: Instance,
    pub(crate) origin: Origin,
    pub(crate) clock: ManualClock,
}

impl Rig {
    pub(crate) fn new(options: impl FnOnce(Builder<u64, u64>) -> Builder<u64, u64>) -> Self {
        let (origin, clock) = (Origin::default(), ManualClock::new());
        let builder = local().clock(clock.clone()).ttl(secs(100)).jitter(0.0);
        let builder = builder.soft_timeout(Duration::MAX).load_timeout(secs(3_600));
        Self { cache: origin.attach(options(builder)), origin, clock }
    }

    /// Reads the key, and lets any reload that this starts come to its end.
    pub(crate) async fn read(&self, key: u64) -> Answer {
        let answer = at_once(self.cache.get(&key)).await;
        self.idle().await;
        answer
    }

    /// Caches version 1 of key 7, writes version 2, and lets time pass.
    pub(crate) async fn aged(self, by: Duration) -> Self {
        assert_eq!(value(self.read(7).await), Some(1));
        self.origin.write(7, 2);
        self.clock.advance(by);
        self
    }

    pub(crate) async fn idle(&self) {
        // Lets a fill that needs no timer end before the first look.
        tokio::task::yield_now().await;
        assert_idle([&*self.cache]).await;
    }
}

pub(crate) async fn at_once<T>(call: impl Future<Output = T>) -> T {
    tokio::time::timeout(testbed::PATIENCE, call).await.expect("the call waited")
}

#[derive(Debug, PartialEq)]
pub(crate) enum Got {
    Fresh(u64),
    Stale(u64),
}
use Got::{Fresh, Stale};

pub(crate) fn got(answer: Answer) -> Got {
    let cached = answer.unwrap().expect("a value");
    if cached.is_stale() { Stale(*cached) } else { Fresh(*cached) }
}

#[tokio::test]
async fn four_instances_never_wait_for_a_hot_key_and_load_it_once_a_lifetime() {
    let server = Server::start().await;
    let run = |refresh_ahead| scenario::hot_key(&server, patient, secs(3), refresh_ahead);
    let (without, with) = tokio::try_join!(run(false), run(true)).unwrap();

    assert!(without.waited > 100 && (4..=5).contains(&without.loads), "{without:?}");
    assert!(with.requests > 20_000 && (5..=6).contains(&with.loads), "{with:?}");
    assert_eq!((with.waited, with.stale), (0, 0), "{with:?}");
}

#[tokio::test]
async fn refresh_ahead_takes_the_load_off_the_reader() {
    for (on, loads, misses) in [(true, 6, 1), (false, 6, 6)] {
        let rig = Rig::new(|cache| cache.refresh_ahead(on));
        for _ in 0..=500 {
            assert_eq!(got(rig.read(7).await), Fresh(1));
            rig.clock.advance(secs(1));
        }
        assert_eq!((rig.origin.loads(), rig.cache.stats().l1_misses), (loads, misses));
    }
}

#[tokio::test]
async fn a_slow_refresh_is_one_load_and_holds_up_no_reader() {
    let rig = Rig::new(|cache| cache).aged(secs(90)).await;
    rig.origin.hold_next(usize::MAX);
    for _ in 0..90 {
        assert_eq!(got(at_once(rig.cache.get(&7)).await), Fresh(1));
        rig.clock.advance(ms(100));
        tokio::task::yield_now().await;
    }
    rig.origin.release();
    rig.idle().await;
    assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Fresh(2), 2));
}

#[tokio::test]
async fn a_key_that_took_long_to_load_is_refreshed_earlier() {
    for (load_time, loads) in [(0, 1), (15, 2)] {
        let rig = Rig::new(|cache| cache);
        rig.origin.hold_next(1);
        let first = spawn_get(&rig.cache, 7);
        rig.origin.until_loads(1).await;
        rig.clock.advance(secs(load_time));
        rig.origin.release();
        first.await.unwrap().unwrap();

        rig.clock.advance(secs(70));
        assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Fresh(1), loads));
    }
}

#[tokio::test]
async fn only_keys_that_are_read_are_refreshed() {
    let rig = Rig::new(|cache| cache);
    rig.cache.get_many(0..100).await.unwrap();
    rig.clock.advance(secs(95));
    rig.cache.get_cached(&0).await.unwrap();
    rig.cache.get_many(1..4).await.unwrap();
    rig.idle().await;
    assert_eq!((rig.origin.loads(), rig.cache.stats().refreshes), (103, 3));
}

#[tokio::test]
async fn a_refresh_that_finds_the_row_gone_ends_the_value() {
    for negative_ttl in [secs(0), secs(30)] {
        let rig = Rig::new(|cache| cache.negative_ttl(negative_ttl)).aged(secs(95)).await;
        rig.origin.write(7, None);
        assert_eq!(got(rig.read(7).await), Fresh(1));
        assert_eq!(value(rig.read(7).await), None);
    }
}

#[tokio::test]
async fn stale_while_revalidate_answers_at_once_and_reloads_once() {
    let rig = Rig::new(|cache| cache.stale_while_revalidate(secs(50))).aged(secs(149)).await;
    rig.origin.hold_next(usize::MAX);
    for _ in 0..100 {
        assert_eq!(got(at_once(rig.cache.get(&7)).await), Stale(1));
    }
    rig.origin.release();
    rig.idle().await;
    assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Fresh(2), 2));
}

#[tokio::test]
async fn without_a_window_or_past_it_the_reader_waits_for_the_new_value() {
    for window in [0, 50] {
        let rig = Rig::new(|cache| cache.stale_while_revalidate(secs(window)));
        let rig = rig.aged(secs(100 + window)).await;
        assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Fresh(2), 2));
    }
}

#[tokio::test]
async fn new_instances_take_a_stale_value_from_redis_and_share_one_reload() {
    let (server, origin) = (Server::start().await, Origin::default());
    let options = || {
        let cache = shared(&server.url()).lease(secs(60)).soft_timeout(Duration::MAX);
        cache.stale_while_revalidate(secs(600)).load_timeout(secs(600))
    };
    let a = origin.serve(options()).await;
    a.set_with_ttl(7, 0, ms(1)).await.unwrap();
    eventually("it expires", || async { got(a.get_cached(&7).await) == Stale(0) }).await;

    origin.hold_next(usize::MAX);
    let (b, c) = (origin.serve(options()).await, origin.serve(options()).await);
    for cache in [&b, &c, &a] {
        assert_eq!(got(at_once(cache.get(&7)).await), Stale(0));
    }
    origin.release();
    assert_idle([&*a, &*b, &*c]).await;
    for cache in [&a, &b, &c] {
        assert_eq!(got(cache.get(&7).await), Fresh(1));
    }
    assert_eq!(origin.loads(), 1);
}

#[tokio::test]
async fn one_read_can_be_strict_or_force_a_reload() {
    let rig = Rig::new(|cache| cache.stale_while_revalidate(secs(50))).aged(secs(110)).await;
    assert_eq!(got(rig.cache.get_strict(&7).await), Fresh(2));
    rig.origin.write(7, 3);
    assert_eq!((got(rig.cache.get_strict(&7).await), rig.origin.loads()), (Fresh(2), 2));
    assert_eq!((got(rig.cache.reload(&7).await), rig.origin.loads()), (Fresh(3), 3));

    rig.origin.set_failing(true);
    assert!(rig.cache.reload(&7).await.is_err());
    assert_eq!(got(rig.read(7).await), Fresh(3));
}

#[tokio::test]
async fn a_forced_reload_replaces_the_value_on_every_instance() {
    let (server, origin) = (Server::start().await, Origin::default());
    let a = origin.serve(shared(&server.url())).await;
    let b = origin.serve(shared(&server.url())).await;
    assert_eq!(value(b.get(&7).await), Some(1));
    origin.write(7, 2);
    assert_eq!(value(a.reload(&7).await), Some(2));
    eventually("B has it", || async { value(b.get(&7).await) == Some(2) }).await;
    assert_eq!(origin.loads(), 2);
    assert_idle([&*a, &*b]).await;
}

#[tokio::test]
async fn a_running_cache_switches_between_strict_and_stale() {
    let rig = Rig::new(Builder::strict).aged(secs(110)).await;
    rig.origin.set_failing(true);
    assert!(rig.read(7).await.is_err());
    rig.cache.set_strict(false);
    assert_eq!(got(rig.read(7).await), Stale(1));
    rig.cache.set_strict(true);
    assert!(rig.read(7).await.is_err());
}

#[tokio::test]
async fn a_new_ttl_holds_for_later_loads_only() {
    let rig = Rig::new(|cache| cache).aged(secs(0)).await;
    assert!(rig.cache.set_ttl(secs(0)).is_err());
    rig.cache.set_ttl(secs(1_000)).unwrap();
    for (wait, loads) in [(100, 2), (800, 2), (200, 3)] {
        rig.clock.advance(secs(wait));
        assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Fresh(2), loads));
    }
}

#[tokio::test]
async fn each_entry_can_have_its_own_ttl() {
    for (key, version, loads) in [(0, 1, 100), (10, 1, 10), (10, 5, 2)] {
        let ttl = |key: &u64, version: &u64| secs(key * version);
        let rig = Rig::new(|cache| cache.refresh_ahead(false).ttl_with(ttl));
        rig.origin.write(key, version);
        for _ in 0..100 {
            assert_eq!(got(rig.read(key).await), Fresh(version));
            rig.clock.advance(secs(1));
        }
        assert_eq!(rig.origin.loads(), loads);
    }
}

#[tokio::test]
async fn a_short_life_in_l1_asks_redis_again_and_not_the_origin() {
    let (server, origin) = (Server::start().await, Origin::default());
    let cache = origin.serve(shared(&server.url()).ttl(secs(600)).l1_ttl(ms(20))).await;
    let source = || async { cache.get(&7).await.unwrap().unwrap().source() };
    assert_eq!(source().await, Source::Origin);
    for _ in 0..3 {
        eventually("Redis is asked", || async { source().await == Source::L2 }).await;
    }
    assert_eq!(origin.loads(), 1);
    assert_idle([&*cache]).await;
}
