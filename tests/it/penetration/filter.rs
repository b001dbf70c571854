//! The Bloom filter never says "absent" of a key that was streamed or announced.

use std::io;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use herdless::{BloomFilter, Builder, Delivery, ErrorKind, Event, LinkState};
use testbed::{Relay, Server, eventually};
use tokio::sync::watch;

use crate::breakdown::{Rig, at_once, secs};
use crate::support::{Instance, Origin, assert_idle, local, shared, value};

const MAX_AGE: Duration = secs(3_600);

/// Streams the keys below 100. The origin has every row, so any other key that is absent was denied.
#[derive(Clone, Default)]
struct Keys(watch::Sender<State>);

#[derive(Default)]
struct State {
    streams: usize,
    /// What a stream does halfway.
    halfway: Halfway,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Halfway {
    #[default]
    GoOn,
    Wait,
    Fail,
    Panic,
}

impl Keys {
    fn guard(&self, cache: Builder<u64, u64>) -> Builder<u64, u64> {
        let state = self.0.clone();
        cache.bloom_filter(BloomFilter::new(1_000, 1e-9, MAX_AGE, move || {
            state.send_modify(|state| state.streams += 1);
            let mut state = state.subscribe();
            let halfway = async move {
                let going = state.wait_for(|state| state.halfway != Halfway::Wait);
                match going.map(|state| state.unwrap().halfway).await {
                    Halfway::Fail => Err(io::Error::other("the cursor is lost")),
                    Halfway::Panic => panic!("the stream panics"),
                    _ => Ok(50),
                }
            };
            let keys = |keys: std::ops::Range<u64>| stream::iter(keys.map(Ok));
            keys(0..50).chain(stream::once(halfway)).chain(keys(51..100))
        }))
    }

    fn set(&self, halfway: Halfway) {
        self.0.send_modify(|state| state.halfway = halfway);
    }

    fn streams(&self) -> usize {
        self.0.borrow().streams
    }

    async fn until_streams(&self, streams: usize) {
        eventually("a stream begins", || async { self.streams() >= streams }).await;
    }

    async fn rig(&self) -> Rig {
        let rig = Rig::new(|cache| self.guard(cache));
        rig.cache.rebuild_filter().await.unwrap();
        rig
    }

    async fn instance(&self, cache: Builder<u64, u64>) -> Instance {
        let cache = Origin::default().serve(self.guard(cache)).await;
        until_active(&cache, true).await;
        cache
    }
}

async fn until_active(cache: &Instance, active: bool) {
    eventually("the filter changes state", || async { cache.stats().filter_active == active })
        .await;
}

async fn denies(cache: &Instance, key: u64) -> bool {
    value(at_once(cache.get(&key)).await).is_none()
}

async fn assert_admits(cache: &Instance, keys: std::ops::Range<u64>) {
    assert_eq!(cache.get_many(keys.clone()).await.unwrap().len(), keys.count());
}

#[tokio::test]
async fn a_filter_says_maybe_until_it_is_filled() {
    let keys = Keys::default();
    keys.set(Halfway::Wait);
    let rig = Rig::new(|cache| keys.guard(cache));
    assert_admits(&rig.cache, 1_000..1_100).await;
    keys.until_streams(1).await;
    assert_admits(&rig.cache, 60..110).await;
    assert_eq!(rig.origin.loads(), 150);

    keys.set(Halfway::GoOn);
    until_active(&rig.cache, true).await;
    assert!(rig.cache.get_many(2_000..2_100).await.unwrap().is_empty());
    assert_eq!((rig.origin.loads(), rig.cache.stats().filter_rejections), (150, 100));
    assert_admits(&rig.cache, 0..110).await;
    rig.idle().await;
}

#[tokio::test]
async fn a_filter_is_rebuilt_at_half_its_age_and_stands_aside_at_the_whole() {
    let keys = Keys::default();
    let rig = keys.rig().await;
    keys.set(Halfway::Wait);
    rig.clock.advance(MAX_AGE / 2);
    keys.until_streams(2).await;
    assert!(denies(&rig.cache, 1_000).await);
    assert_admits(&rig.cache, 0..100).await;

    rig.clock.advance(MAX_AGE / 2);
    assert!(!denies(&rig.cache, 1_000).await);
    keys.set(Halfway::GoOn);
    until_active(&rig.cache, true).await;
    keys.set(Halfway::Wait);
    assert!(denies(&rig.cache, 1_001).await);

    // Its age counts from when its stream began.
    rig.clock.advance(MAX_AGE / 2);
    assert!(!denies(&rig.cache, 1_001).await);
    rig.idle().await;
}

#[tokio::test]
async fn half_a_stream_never_becomes_the_filter() {
    for (halfway, kind) in
        [(Halfway::Fail, ErrorKind::Loader), (Halfway::Panic, ErrorKind::Panicked)]
    {
        let keys = Keys::default();
        keys.set(halfway);
        let rig = Rig::new(|cache| keys.guard(cache));
        let mut events = rig.cache.events();
        assert_eq!(rig.cache.rebuild_filter().await.unwrap_err().kind(), kind);
        assert!(matches!(at_once(events.recv()).await, Some(Event::FilterRebuildFailed { .. })));
        keys.until_streams(2).await;
        assert!(!denies(&rig.cache, 99).await && !denies(&rig.cache, 1_000).await);

        keys.set(Halfway::GoOn);
        until_active(&rig.cache, true).await;
        keys.set(halfway);
        assert_eq!(rig.cache.rebuild_filter().await.unwrap_err().kind(), kind);
        assert_admits(&rig.cache, 0..100).await;
        assert!(denies(&rig.cache, 1_001).await);

        rig.clock.advance(MAX_AGE);
        assert!(!denies(&rig.cache, 1_001).await);
        rig.idle().await;
    }
}

#[tokio::test]
async fn a_cancelled_rebuild_leaves_the_filter_whole_and_the_next_one_free() {
    let keys = Keys::default();
    let rig = keys.rig().await;
    keys.set(Halfway::Wait);
    tokio::select! {
        _ = rig.cache.rebuild_filter() => unreachable!("the stream is held"),
        () = keys.until_streams(2) => keys.set(Halfway::GoOn),
    }
    assert_admits(&rig.cache, 0..100).await;
    at_once(rig.cache.rebuild_filter()).await.unwrap();
    rig.idle().await;
}

#[tokio::test]
async fn an_announced_key_outlasts_rebuilds_from_a_stream_that_lags() {
    let rig = Keys::default().rig().await;
    rig.cache.announce([1_000]).await.unwrap();
    for _ in 0..4 {
        rig.cache.rebuild_filter().await.unwrap();
        rig.clock.advance(secs(1));
    }
    assert!(!denies(&rig.cache, 1_000).await && denies(&rig.cache, 1_001).await);
    rig.idle().await;
}

#[tokio::test]
async fn a_forced_reload_finds_a_row_that_the_filter_lacks() {
    let rig = Keys::default().rig().await;
    assert!(denies(&rig.cache, 1_000).await);
    assert_eq!(value(rig.cache.reload(&1_000).await), Some(1));
    rig.idle().await;
}

#[tokio::test]
async fn keys_that_a_peer_adds_during_the_first_fill_or_a_rebuild_are_kept() {
    let (server, keys) = (Server::start().await, Keys::default());
    let b = Origin::default().serve(shared(&server.url())).await;
    keys.set(Halfway::Wait);
    let a = Origin::default().serve(keys.guard(shared(&server.url()))).await;
    for first in [1_000, 2_000] {
        let rebuild = async {
            if first > 1_000 {
                a.rebuild_filter().await.unwrap();
            }
        };
        let streams = if first > 1_000 { keys.streams() } else { 0 };
        keys.set(Halfway::Wait);
        tokio::join!(rebuild, async {
            keys.until_streams(streams + 1).await;
            a.set(0, 5).await.unwrap();
            b.set(first, 2).await.unwrap();
            b.invalidate(&(first + 1)).await.unwrap();
            b.announce([first + 2]).await.unwrap();
            // Notices arrive in order, so this one shows that A has heard the others.
            b.invalidate(&0).await.unwrap();
            eventually("A hears", || async { value(a.get(&0).await) == Some(1) }).await;
            assert_admits(&a, 0..100).await;
            keys.set(Halfway::GoOn);
        });
        until_active(&a, true).await;
        assert_admits(&a, first..first + 3).await;
        assert!(denies(&a, first + 3).await);
    }
    assert_idle([&*a, &*b]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_key_is_denied_while_rebuilds_race_announcements() {
    let cache = Keys::default().instance(local().max_capacity(1)).await;
    let writer = cache.clone();
    let writer = tokio::spawn(async move {
        for key in 1_000..3_000 {
            writer.announce([key]).await.unwrap();
            assert!(!denies(&writer, key).await && !denies(&writer, key % 100).await);
        }
    });
    while !writer.is_finished() {
        cache.rebuild_filter().await.unwrap();
    }
    writer.await.unwrap();
    assert_admits(&cache, 1_000..3_000).await;
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn after_a_gap_only_a_stream_that_began_later_is_trusted() {
    let (server, keys) = (Server::start().await, Keys::default());
    let relay = Relay::start(&server).await;
    let a = keys.instance(shared(&relay.url())).await;
    let b = Origin::default().serve(shared(&server.url())).await;

    let streams = keys.streams();
    keys.set(Halfway::Wait);
    let (rebuilt, ()) = tokio::join!(a.rebuild_filter(), async {
        keys.until_streams(streams + 1).await;
        relay.all().disconnect();
        until_active(&a, false).await;
        b.announce(1_000..1_003).await.unwrap();
        assert!(!denies(&a, 1_000).await);

        relay.all().restore();
        eventually("the link is back", || async { a.stats().link == LinkState::Up }).await;
        assert!(!denies(&a, 1_001).await);
        keys.set(Halfway::GoOn);
    });
    keys.set(Halfway::Wait);
    rebuilt.unwrap();
    assert!(!denies(&a, 1_002).await);

    keys.set(Halfway::GoOn);
    until_active(&a, true).await;
    assert!(denies(&a, 2_000).await);
    assert_idle([&*a, &*b]).await;
}

#[tokio::test]
async fn a_silent_link_puts_the_filter_aside() {
    let (server, keys) = (Server::start().await, Keys::default());
    let relay = Relay::start(&server).await;
    let a = keys.instance(shared(&relay.url())).await;
    keys.set(Halfway::Wait);
    relay.subscription().discard();
    until_active(&a, false).await;
    assert!(!denies(&a, 1_000).await);
    assert_idle([&*a]).await;
}

#[tokio::test]
async fn queued_announcements_reach_a_peer_even_if_the_queue_overflows() {
    for (room, filter_stays) in [(10, true), (2, false)] {
        let (server, keys) = (Server::start().await, Keys::default());
        let relay = Relay::start(&server).await;
        let b = Origin::default().serve(shared(&relay.url()).max_queued_writes(room)).await;
        let a = keys.instance(shared(&server.url())).await;
        keys.set(Halfway::Wait);

        relay.all().disconnect();
        eventually("B is cut off", || async { b.stats().link == LinkState::Down }).await;
        assert_eq!(b.announce(1_000..1_005).await.unwrap(), Delivery::Queued);
        if !filter_stays {
            crate::one_load::rig::until_overflowed(&b, 1_000).await;
        }
        relay.all().restore();
        for key in 1_000..1_005 {
            eventually("A lets it through", || async { !denies(&a, key).await }).await;
        }
        assert_eq!(denies(&a, 2_000).await, filter_stays);
        assert_idle([&*a, &*b]).await;
    }
}

#[tokio::test]
async fn a_filter_that_was_built_before_the_link_came_up_is_not_trusted() {
    let (server, keys) = (Server::start().await, Keys::default());
    let relay = Relay::start(&server).await;
    relay.all().refuse();
    let a = Origin::default().attach(keys.guard(shared(&relay.url())));
    a.rebuild_filter().await.unwrap();
    keys.set(Halfway::Wait);
    assert!(!denies(&a, 1_000).await);

    relay.all().restore();
    keys.until_streams(2).await;
    assert!(!denies(&a, 1_001).await);
    assert_idle([&*a]).await;
}

#[tokio::test]
async fn a_start_up_on_redis_streams_the_keys_once() {
    let (server, keys) = (Server::start().await, Keys::default());
    for streams in 1..=2 {
        let cache = keys.instance(shared(&server.url())).await;
        assert_admits(&cache, 0..100).await;
        assert!(denies(&cache, 1_000).await);
        assert_eq!(keys.streams(), streams);
        assert_idle([&*cache]).await;
    }
}

#[test]
fn a_bad_filter_is_an_error_that_names_it() {
    let cases = [
        (0, 0.01, MAX_AGE),
        (usize::MAX, 0.01, MAX_AGE),
        (1, 0.0, MAX_AGE),
        (1, 1.0, MAX_AGE),
        (1, f64::NAN, MAX_AGE),
        (1, 0.01, Duration::ZERO),
    ];
    for (expected, rate, max_age) in cases {
        let filter = BloomFilter::new(expected, rate, max_age, stream::empty::<io::Result<u64>>);
        let error = local().bloom_filter(filter).build().unwrap_err();
        assert!(error.to_string().contains("bloom_filter"), "{error}");
    }
}
