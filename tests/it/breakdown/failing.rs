//! A slow or failing origin: timeouts, retries, back-off and the fallback.

use herdless::{Builder, CircuitBreaker, ErrorKind, Retry, Source};
use testbed::eventually;

use super::Got::{Fresh, Stale};
use super::{Rig, at_once, got, secs};
use crate::support::{ms, spawn_get, value};

#[tokio::test]
async fn the_soft_timeout_frees_a_reader_who_has_a_stale_value_and_the_load_goes_on() {
    let rig = Rig::new(|cache| cache.soft_timeout(ms(10))).aged(secs(110)).await;
    rig.origin.hold_next(usize::MAX);
    let cold = spawn_get(&rig.cache, 8);
    for _ in 0..3 {
        assert_eq!(got(at_once(rig.cache.get(&7)).await), Stale(1));
    }
    assert!(!cold.is_finished());
    rig.origin.release();
    assert_eq!(got(cold.await.unwrap()), Fresh(1));
    rig.idle().await;
    assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Fresh(2), 3));
}

#[tokio::test]
async fn the_load_timeout_gives_the_stale_value_or_an_error() {
    let rig = Rig::new(|cache| cache.load_timeout(ms(30)));
    rig.cache.set(7, 1).await.unwrap();
    rig.clock.advance(secs(110));
    rig.origin.hold_next(usize::MAX);
    assert_eq!(got(rig.read(7).await), Stale(1));
    assert_eq!(rig.read(8).await.unwrap_err().kind(), ErrorKind::Timeout);
}

#[tokio::test]
async fn retries_are_opt_in_counted_and_chosen_by_the_predicate() {
    let retry = || Retry::new(3, ms(1));
    let cases = [
        (None, 1),
        (Some(retry()), 4),
        (Some(retry().when(|_| false)), 1),
        (Some(retry().when(|error| error.loader_error::<std::io::Error>().is_some())), 4),
    ];
    for (retry, loads) in cases {
        let rig = Rig::new(|cache| retry.into_iter().fold(cache, Builder::retry));
        rig.origin.set_failing(true);
        let (first, second) = tokio::join!(rig.read(7), rig.read(7));
        assert_eq!(
            [first, second].map(|answer| answer.unwrap_err().kind()),
            [ErrorKind::Loader; 2]
        );
        assert_eq!((rig.origin.loads() as u64, rig.cache.stats().load_retries), (loads, loads - 1));
    }
}

#[tokio::test]
async fn a_retry_waits_without_a_permit_and_its_success_hides_the_failure() {
    let rig = Rig::new(|cache| cache.retry(Retry::new(1_000, ms(1))));
    rig.origin.set_failing(true);
    let reader = spawn_get(&rig.cache, 7);
    rig.origin.until_loads(2).await;
    eventually("the permit is free", || async { rig.cache.stats().running_loads == 0 }).await;
    rig.origin.set_failing(false);
    assert_eq!(got(reader.await.unwrap()), Fresh(1));
    rig.idle().await;
}

#[tokio::test]
async fn a_retry_that_cannot_start_leaves_the_loaders_error() {
    let too_late = Rig::new(|cache| cache.retry(Retry::new(3, secs(60))).load_timeout(secs(50)));
    let breaker = CircuitBreaker::new(1, secs(10));
    let blocked = Rig::new(|cache| cache.retry(Retry::new(3, ms(1))).circuit_breaker(breaker));
    for rig in [too_late, blocked] {
        rig.origin.set_failing(true);
        assert_eq!(rig.read(7).await.unwrap_err().kind(), ErrorKind::Loader);
        assert_eq!((rig.origin.loads(), rig.cache.stats().load_retries), (1, 0));
    }
}

#[tokio::test]
async fn reloads_behind_a_covering_value_back_off_whatever_the_request_rate() {
    // In the refresh window, in the revalidation window, and past both.
    for (age, window) in [(90, 0), (100, 60), (100, 0)] {
        let rig = Rig::new(|cache| cache.stale_while_revalidate(secs(window)));
        let rig = rig.aged(secs(age)).await;
        rig.origin.set_failing(true);
        for _ in 0..2_000 {
            assert_eq!(value(rig.read(7).await), Some(1));
            rig.clock.advance(ms(10));
        }
        // Pauses double from 100-200 ms to 2-4 s.
        assert!((9..=16).contains(&rig.origin.loads()), "{}", rig.origin.loads());

        rig.origin.set_failing(false);
        rig.clock.advance(secs(4));
        rig.read(7).await.unwrap();
        assert_eq!(got(rig.read(7).await), Fresh(2));
    }
}

#[tokio::test]
async fn with_no_covering_value_every_read_tries_the_origin() {
    for (window, age) in [(0, 100), (300, 400)] {
        let rig = Rig::new(|cache| cache.stale_if_error(secs(window))).aged(secs(age)).await;
        rig.origin.set_failing(true);
        for _ in 0..20 {
            assert_eq!(rig.read(7).await.unwrap_err().kind(), ErrorKind::Loader);
        }
        assert_eq!(rig.origin.loads(), 21);
    }
}

#[tokio::test]
async fn a_failure_early_in_a_life_is_retried_after_a_pause_and_not_at_its_end() {
    let rig = Rig::new(|cache| cache.l1_ttl(secs(5))).aged(secs(5)).await;
    rig.origin.set_failing(true);
    for _ in 0..10 {
        assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Stale(1), 2));
    }
    rig.origin.set_failing(false);
    rig.clock.advance(secs(1));
    assert_eq!(got(rig.read(7).await), Fresh(2));
}

#[tokio::test]
async fn a_failed_forced_reload_starts_no_early_refresh() {
    let rig = Rig::new(|cache| cache).aged(secs(5)).await;
    rig.origin.set_failing(true);
    rig.cache.reload(&7).await.unwrap_err();
    rig.clock.advance(secs(10));
    assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Fresh(1), 2));
}

#[tokio::test]
async fn the_fallback_comes_after_a_stale_value_and_is_labelled_and_never_stored() {
    let fallback = |key: &u64, _: &_| (*key != 9).then_some(99);
    let rig = Rig::new(|cache| cache.fallback(fallback)).aged(secs(110)).await;
    rig.origin.set_failing(true);
    assert_eq!(got(rig.read(7).await), Stale(1));

    let stand_in = rig.read(8).await.unwrap().unwrap();
    assert_eq!((*stand_in, stand_in.source(), stand_in.is_stale()), (99, Source::Fallback, true));
    assert_eq!(value(rig.cache.get_cached(&8).await), None);
    assert_eq!(rig.cache.get_strict(&8).await.unwrap_err().kind(), ErrorKind::Loader);
    assert_eq!(rig.read(9).await.unwrap_err().kind(), ErrorKind::Loader);

    rig.origin.set_failing(false);
    rig.origin.write(10, None);
    assert_eq!((got(rig.read(8).await), value(rig.read(10).await)), (Fresh(1), None));
}
