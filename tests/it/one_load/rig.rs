//! Two instances on one Redis, the first behind a relay, and the waits that tests of them share.

use std::time::Duration;

use herdless::{Builder, Cache, LinkState, RedisBuilder, Stats};
use testbed::{Relay, Server, eventually};

use crate::support::{Answer, Instance, Origin, assert_idle, local, patient, shared};

/// Longer than any test waits, so a call that waited it out would fail its test.
pub(crate) const FOREVER: Duration = Duration::from_secs(60);

/// Key 7 in Redis.
pub(crate) const KEY: &str = "herdless:test:7";

pub(crate) type Options = Builder<u64, u64>;

pub(crate) struct Pair {
    pub(crate) a: Instance,
    pub(crate) b: Instance,
    pub(crate) origin: Origin,
    /// Carries all of A's traffic.
    pub(crate) relay: Relay,
    pub(crate) server: Server,
}

impl Pair {
    pub(crate) async fn start() -> Self {
        Self::with(|options| options).await
    }

    pub(crate) async fn with(options: impl Fn(Options) -> Options) -> Self {
        Self::linked(patient(), options).await
    }

    /// `link` is A's. Unless the options say so, no lease lapses and no stale value ends a wait.
    pub(crate) async fn linked(link: RedisBuilder, options: impl Fn(Options) -> Options) -> Self {
        let (server, origin) = (Server::start().await, Origin::default());
        let relay = Relay::start(&server).await;
        let options = |base: Options| options(base.lease(FOREVER).soft_timeout(FOREVER));
        let a = origin.attach(options(local().redis(link.open(relay.url()).unwrap())));
        until_up(&a).await;
        let b = origin.serve(options(shared(&server.url()))).await;
        Self { a, b, origin, relay, server }
    }

    pub(crate) async fn finish(&self) {
        assert_idle([&*self.a, &*self.b]).await;
    }
}

pub(crate) async fn until(cache: &Cache<u64, u64>, what: &str, holds: impl Fn(Stats) -> bool) {
    eventually(what, || async { holds(cache.stats()) }).await;
}

pub(crate) async fn until_up(cache: &Cache<u64, u64>) {
    eventually("the link is up", || async { cache.ready().await.is_ok() }).await;
}

pub(crate) async fn until_down(cache: &Cache<u64, u64>) {
    until(cache, "the link is down", |stats| stats.link == LinkState::Down).await;
}

/// Repeats an invalidation that Redis cannot take, until the overfull queue has become a `clear`.
pub(crate) async fn until_overflowed(cache: &Cache<u64, u64>, key: u64) {
    eventually("the queue overflows", || async {
        cache.invalidate(&key).await.unwrap();
        cache.stats().queued_writes == 1
    })
    .await;
}

/// Returns once `to` has applied every notice that has been published so far.
pub(crate) async fn until_heard(from: &Cache<u64, u64>, to: &Cache<u64, u64>) {
    const MARKER: u64 = u64::MAX;
    to.set(MARKER, 0).await.unwrap();
    from.invalidate(&MARKER).await.unwrap();
    eventually("the notice arrives", || async { to.get_cached(&MARKER).await.unwrap().is_none() })
        .await;
}

pub(crate) async fn until_no_entries(server: &Server) {
    eventually("Redis holds no entry", || async {
        server.keys("herdless:test:*").await.is_empty()
    })
    .await;
}

#[track_caller]
pub(crate) fn fresh(answer: Answer) -> u64 {
    let cached = answer.unwrap().unwrap();
    assert!(!cached.is_stale(), "{} is stale", *cached);
    *cached
}

#[track_caller]
pub(crate) fn stale(answer: Answer) -> u64 {
    let cached = answer.unwrap().unwrap();
    assert!(cached.is_stale(), "{} is fresh", *cached);
    *cached
}

/// Fails if the call does not end within the testbed's patience, which is less than [`FOREVER`].
pub(crate) async fn promptly<F: Future>(call: F) -> F::Output {
    tokio::time::timeout(testbed::PATIENCE, call).await.expect("the call did not end")
}
