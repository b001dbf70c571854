//! The cap on concurrent loads, and its queue.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use herdless::{Cache, ErrorKind, OriginLimit};
use testbed::eventually;
use tokio::sync::oneshot;

use crate::breakdown::Got::{Fresh, Stale};
use crate::breakdown::{Rig, at_once, got, secs};
use crate::support::{assert_idle, local, ms, spawn_get, value};

async fn until_usage(cache: &Cache<u64, u64>, running: u64, queued: u64) {
    eventually("the limit fills", || async {
        let stats = cache.stats();
        (stats.running_loads, stats.queued_loads) == (running, queued)
    })
    .await;
}

#[tokio::test]
async fn loads_are_capped_by_default() {
    for (limit, running) in [(None, 128), (Some(usize::MAX), 300)] {
        let rig = Rig::new(|cache| limit.into_iter().fold(cache, |c, n| c.max_concurrent_loads(n)));
        rig.origin.hold_next(usize::MAX);
        let callers: Vec<_> = (0..300).map(|key| spawn_get(&rig.cache, key)).collect();
        until_usage(&rig.cache, running, 300 - running).await;
        assert_eq!(rig.origin.loads() as u64, running);
        rig.origin.release();
        for caller in callers {
            assert_eq!(got(caller.await.unwrap()), Fresh(1));
        }
        rig.idle().await;
    }
}

#[tokio::test]
async fn an_overloaded_call_gets_the_stale_value_else_the_fallback_else_an_error() {
    let fallback = |key: &u64, _: &_| (*key == 8).then_some(99);
    let rig =
        Rig::new(|cache| cache.max_concurrent_loads(1).max_queued_loads(1).fallback(fallback));
    let rig = rig.aged(secs(110)).await;
    rig.origin.hold_next(usize::MAX);
    let callers = [1, 2].map(|key| spawn_get(&rig.cache, key));
    until_usage(&rig.cache, 1, 1).await;

    assert_eq!(got(at_once(rig.cache.get(&7)).await), Stale(1));
    assert_eq!(got(at_once(rig.cache.get(&8)).await), Stale(99));
    assert_eq!(at_once(rig.cache.get(&9)).await.unwrap_err().kind(), ErrorKind::Overloaded);
    rig.origin.release();
    for caller in callers {
        assert_eq!(got(caller.await.unwrap()), Fresh(1));
    }
    assert_eq!((rig.origin.loads(), rig.cache.stats().loads_shed), (3, 3));
    rig.idle().await;
}

#[tokio::test]
async fn callers_go_before_refreshes_and_take_their_places() {
    let rig = Rig::new(|cache| cache.max_concurrent_loads(1).max_queued_loads(4));
    rig.cache.set_many([(1, 1), (2, 1), (3, 1)]).await.unwrap();
    rig.clock.advance(secs(95));
    rig.origin.hold_next(1);
    let _first = spawn_get(&rig.cache, 0);
    until_usage(&rig.cache, 1, 0).await;

    let order = Arc::new(Mutex::new(Vec::new()));
    let get = |key| {
        let (cache, order) = (rig.cache.clone(), order.clone());
        let load = move || async move {
            order.lock().unwrap().push(key);
            Ok::<_, Infallible>(Some(2))
        };
        tokio::spawn(async move { cache.get_with(&key, load).await })
    };
    for (queued, key) in (1..).zip([1, 2, 3, 4]) {
        get(key);
        until_usage(&rig.cache, 1, queued).await;
    }
    get(5);
    eventually("the last refresh is shed", || async { rig.cache.stats().loads_shed == 1 }).await;

    // Key 2 expires, so that its refresh gains a caller.
    rig.clock.advance(secs(5));
    let joined = get(2);
    eventually("it joins", || async { rig.cache.stats().merged_callers == 1 }).await;
    tokio::task::yield_now().await;
    rig.origin.release();
    assert_eq!(got(joined.await.unwrap()), Fresh(2));
    rig.idle().await;
    assert_eq!(*order.lock().unwrap(), [4, 5, 2, 1]);
}

#[tokio::test]
async fn caches_can_share_one_limit() {
    let one = OriginLimit::new(2, 100);
    for (other, loads) in [(one.clone(), 2), (OriginLimit::new(2, 100), 4)] {
        let rigs = [one.clone(), other].map(|limit| Rig::new(|cache| cache.origin_limit(limit)));
        for rig in &rigs {
            rig.origin.hold_next(usize::MAX);
            (0..5).for_each(|key| drop(spawn_get(&rig.cache, key)));
        }
        until_usage(&rigs[1].cache, 2, if loads == 2 { 8 } else { 3 }).await;
        assert_eq!(rigs[0].origin.loads() + rigs[1].origin.loads(), loads);
        rigs.iter().for_each(|rig| rig.origin.release());
        assert_idle(rigs.iter().map(|rig| &*rig.cache)).await;
    }
}

#[tokio::test]
async fn a_queue_that_times_out_behind_a_hung_origin_does_not_pour_into_it() {
    let rig = Rig::new(|cache| cache.max_concurrent_loads(2).load_timeout(ms(200)));
    rig.origin.hold_next(usize::MAX);
    let answers = rig.cache.get_each(0..200).await.unwrap();
    assert!(answers.into_values().all(|answer| answer.unwrap_err().kind() == ErrorKind::Timeout));
    rig.idle().await;
    assert_eq!((rig.origin.loads(), rig.cache.stats().loads_shed), (2, 198));
}

#[tokio::test]
async fn a_permit_is_lent_through_a_cache_that_has_another_limit() {
    let limit = OriginLimit::new(1, 10);
    let outer = local().origin_limit(limit.clone()).load_timeout(secs(3_600)).build().unwrap();
    let inner = Rig::new(|cache| cache.origin_limit(limit));
    let leaf = inner.cache.clone();
    let middle = local().load_timeout(secs(3_600)).build_with_loader(move |key| {
        let leaf = leaf.clone();
        async move { leaf.get(&key).await.map(|found| found.map(|version| *version)) }
    });
    let middle = middle.unwrap();

    // The outer loader has the only permit, and joins the middle flight after the leaf has queued.
    let (go, gate) = oneshot::channel();
    let (cache, next) = (outer.clone(), middle.clone());
    let load = || async move {
        gate.await.unwrap();
        next.get(&7).await.map(|found| found.map(|version| *version))
    };
    let reader = tokio::spawn(async move { cache.get_with(&7, load).await });
    until_usage(&outer, 1, 0).await;
    let _other = spawn_get(&middle, 7);
    until_usage(&outer, 1, 1).await;
    go.send(()).unwrap();

    assert_eq!(value(at_once(reader).await.unwrap()), Some(1));
    assert_idle([&outer, &*middle, &*inner.cache]).await;
}
