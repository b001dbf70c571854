//! The origin's circuit breaker.

use herdless::{BreakerState, Builder, CircuitBreaker, ErrorKind, Event};
use testbed::eventually;

use crate::breakdown::Got::{Fresh, Stale};
use crate::breakdown::{Rig, at_once, got, secs};
use crate::support::spawn_get;

fn breaker() -> CircuitBreaker {
    CircuitBreaker::new(3, secs(10))
}

async fn trip(rig: &Rig) {
    rig.origin.set_failing(true);
    for key in 100..103 {
        assert_eq!(rig.read(key).await.unwrap_err().kind(), ErrorKind::Loader);
    }
    assert_eq!(rig.cache.stats().breaker, BreakerState::Open);
}

#[tokio::test]
async fn a_breaker_spares_a_failing_origin_if_the_errors_count() {
    let only_timeouts = breaker().when(|error| error.kind() == ErrorKind::Timeout);
    // Three failures, and then a probe every ten seconds.
    for (breaker, loads) in [(None, 100), (Some(breaker()), 12), (Some(only_timeouts), 100)] {
        let rig = Rig::new(|cache| breaker.into_iter().fold(cache, Builder::circuit_breaker));
        rig.origin.set_failing(true);
        for key in 0..100 {
            rig.read(key).await.unwrap_err();
            rig.clock.advance(secs(1));
        }
        assert_eq!(rig.origin.loads(), loads);
    }
}

#[tokio::test]
async fn an_open_circuit_gives_the_stale_value_else_the_fallback_else_an_error() {
    let fallback = |key: &u64, _: &_| (*key == 8).then_some(99);
    let rig = Rig::new(|cache| cache.circuit_breaker(breaker()).fallback(fallback));
    let rig = rig.aged(secs(110)).await;
    trip(&rig).await;
    assert_eq!((got(rig.read(7).await), got(rig.read(8).await)), (Stale(1), Stale(99)));
    assert_eq!(rig.read(9).await.unwrap_err().kind(), ErrorKind::CircuitOpen);
    assert_eq!(rig.origin.loads(), 4);
}

#[tokio::test]
async fn one_probe_goes_through_and_its_success_closes_the_circuit() {
    let rig = Rig::new(|cache| cache.circuit_breaker(breaker()));
    let mut events = rig.cache.events();
    trip(&rig).await;
    rig.origin.set_failing(false);
    rig.origin.hold_next(1);
    rig.clock.advance(secs(10));
    let probe = spawn_get(&rig.cache, 7);
    rig.origin.until_loads(4).await;
    assert_eq!(at_once(rig.cache.get(&8)).await.unwrap_err().kind(), ErrorKind::CircuitOpen);

    rig.origin.release();
    assert_eq!((got(probe.await.unwrap()), got(rig.read(8).await)), (Fresh(1), Fresh(1)));
    for expected in [BreakerState::Open, BreakerState::HalfOpen, BreakerState::Closed] {
        let event = at_once(events.recv()).await;
        assert!(matches!(event, Some(Event::BreakerChanged { state }) if state == expected));
    }
}

#[tokio::test]
async fn loads_that_were_queued_when_it_opened_never_run() {
    let rig = Rig::new(|cache| cache.circuit_breaker(breaker()).max_concurrent_loads(1));
    rig.origin.set_failing(true);
    rig.origin.hold_next(1);
    (0..50).for_each(|key| drop(spawn_get(&rig.cache, key)));
    eventually("they queue", || async { rig.cache.stats().queued_loads == 49 }).await;
    rig.origin.release();
    rig.idle().await;
    assert_eq!((rig.origin.loads(), rig.cache.stats().loads_blocked), (3, 47));
}

#[tokio::test]
async fn a_probe_whose_loader_reads_the_cache_can_close_the_circuit() {
    let rig = Rig::new(|cache| cache.circuit_breaker(breaker()));
    trip(&rig).await;
    rig.origin.set_failing(false);
    rig.clock.advance(secs(10));
    let cache = rig.cache.clone();
    let load = || async move { cache.get(&8).await.map(|parent| parent.map(|parent| *parent + 1)) };
    assert_eq!(got(rig.cache.get_with(&7, load).await), Fresh(2));
    assert_eq!(rig.cache.stats().breaker, BreakerState::Closed);
    rig.idle().await;
}
