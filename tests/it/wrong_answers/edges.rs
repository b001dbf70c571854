//! Values built from other values, where a read or a write meets them at an awkward moment.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use herdless::{BoxError, Builder, Cache, Error, LinkState, Singleflight};
use testbed::{Server, eventually};
use tokio::runtime::Handle;

use crate::support::{Answer, Instance, Origin, patient, spawn_get, value};

fn lasting(name: &str) -> Builder<u64, u64> {
    Cache::builder(name).ttl(Duration::from_secs(600))
}

fn labelled(answer: Answer) -> Option<(u64, bool)> {
    answer.unwrap().map(|cached| (*cached, cached.is_stale()))
}

async fn copy(rows: Instance, key: u64) -> Result<Option<u64>, Error> {
    Ok(rows.get(&key).await?.map(|row| *row))
}

/// No gate can stop a write halfway, so two threads meet many times, each a little differently.
#[tokio::test]
async fn a_page_whose_row_is_read_halfway_through_a_tags_invalidation_is_not_kept() {
    let origin = Origin::default();
    let rows = origin.serve(lasting("rows").tags(|_, _| vec!["t".into()])).await;
    let pages = lasting("pages").build().unwrap();
    let (asked, written) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
    let end = Instant::now() + Duration::from_secs(4);
    let writer = std::thread::spawn({
        let (rows, runtime) = (rows.clone(), Handle::current());
        let (asked, written) = (Arc::downgrade(&asked), written.clone());
        move || {
            while let Some(round) = asked.upgrade().map(|asked| asked.load(SeqCst)) {
                if round != written.load(SeqCst) {
                    runtime.block_on(rows.invalidate_tag("t")).unwrap();
                    written.store(round, SeqCst);
                }
            }
        }
    });
    for round in (1..=20_000).take_while(|_| Instant::now() < end) {
        assert_eq!(value(rows.get(&1).await), Some(round));
        origin.write(1, round + 1);
        pages.invalidate(&1).await.unwrap();
        let (input, asked) = (rows.clone(), asked.clone());
        let race = || async move {
            asked.store(round, SeqCst);
            (0..round % 300).for_each(|step| _ = std::hint::black_box(step));
            copy(input, 1).await
        };
        pages.get_with(&1, race).await.unwrap();
        while written.load(SeqCst) != round && !writer.is_finished() {
            std::thread::yield_now();
        }
        let page = pages.get_strict_with(&1, || copy(rows.clone(), 1)).await;
        assert_eq!(labelled(page), Some((round + 1, false)));
    }
    drop(asked);
    writer.join().unwrap();
}

#[tokio::test]
async fn a_read_after_a_write_is_not_built_from_singleflight_work_from_before_it() {
    let (origin, gate) = (Origin::default(), Origin::default());
    let rows = origin.serve(lasting("rows")).await;
    let (input, held, runs) = (rows.clone(), gate.clone(), Singleflight::<u64, Option<u64>>::new());
    let render = move |key| {
        let (rows, gate, runs) = (input.clone(), held.clone(), runs.clone());
        async move {
            let work = || async move {
                let row = copy(rows, 1).await.unwrap();
                gate.load(1).await.unwrap();
                row
            };
            runs.run(1, work).await.map(|row| row.map(|row| row + key))
        }
    };
    let pages = lasting("pages").build_with_loader(render).unwrap();
    gate.hold_next(1);
    let early = spawn_get(&pages, 10);
    gate.until_loads(1).await;
    origin.write(1, 2);
    rows.invalidate(&1).await.unwrap();

    let release = async {
        eventually("both pages are loading", || async { pages.stats().running_loads == 2 }).await;
        gate.release();
    };
    let (late, ()) = tokio::join!(pages.get_strict(&20), release);
    assert_eq!(labelled(late), Some((22, false)));
    early.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_cached_key_that_a_batch_is_also_loading_is_an_input_of_its_other_keys() {
    const PARENT: u64 = 1;
    const CHILD: u64 = 2;
    let handle = Arc::new(std::sync::OnceLock::<Instance>::new());
    let (origin, own) = (Origin::default(), Arc::downgrade(&handle));
    let table = origin.clone();
    let load = move |keys: Vec<u64>| {
        let (own, table) = (own.upgrade().unwrap(), table.clone());
        async move {
            let mut found = HashMap::new();
            for key in keys {
                let row = match key {
                    CHILD => value(own.get().unwrap().get_cached(&PARENT).await).map(|it| it * 10),
                    _ => table.clone().load(key).await?,
                };
                found.extend(row.map(|row| (key, row)));
            }
            Ok::<_, BoxError>(found)
        }
    };
    let tree = handle.get_or_init(|| lasting("tree").build_with_batch_loader(load).unwrap());
    assert_eq!(value(tree.get(&PARENT).await), Some(1));
    let (parent, child) = tokio::join!(tree.reload(&PARENT), tree.get(&CHILD));
    assert_eq!((value(parent), value(child)), (Some(1), Some(10)));
    assert_eq!(tree.stats().loads, 2, "the two keys share a batch");

    origin.write(PARENT, 2);
    tree.set(PARENT, 2).await.unwrap();
    assert_eq!(labelled(tree.get(&CHILD).await), Some((20, false)));
}

#[tokio::test]
async fn a_page_ends_with_a_write_to_a_row_whose_cache_was_built_anew() {
    let (server, origin) = (Server::start().await, Origin::default());
    let redis = patient().open(server.url()).unwrap();
    let pages = lasting("pages").redis(redis.clone()).build().unwrap();
    pages.ready().await.unwrap();
    let rows = origin.serve(lasting("rows").redis(redis.clone())).await;
    assert_eq!(value(pages.get_with(&1, || copy(rows, 1)).await), Some(1));

    let rows = origin.serve(lasting("rows").redis(redis)).await;
    origin.write(1, 2);
    rows.invalidate(&1).await.unwrap();
    assert_eq!(labelled(pages.get_with(&1, || copy(rows.clone(), 1)).await), Some((2, false)));
}

#[tokio::test]
async fn an_absence_built_from_a_fallback_is_not_rebuilt_by_every_read() {
    let origin = Origin::default();
    let rows = origin.serve(lasting("rows").fallback(|_, _| Some(0))).await;
    let only_if_listed = move |key| {
        let row = copy(rows.clone(), key);
        async move { row.await.map(|row| row.filter(|row| *row > 0)) }
    };
    let pages = lasting("pages").build_with_loader(only_if_listed).unwrap();
    origin.set_failing(true);
    for _ in 0..100 {
        assert_eq!(value(pages.get(&1).await), None);
    }
    assert!(origin.loads() < 20, "{} loads of a failing origin", origin.loads());
}

#[tokio::test]
async fn a_page_that_gave_up_on_a_slow_row_ends_when_the_row_is_written() {
    let origin = Origin::default();
    let rows = origin.serve(lasting("rows")).await;
    let (input, asked) = (rows.clone(), origin.clone());
    let pages = lasting("pages").build().unwrap();
    let impatient = || async move {
        tokio::select! {
            row = copy(input, 1) => row,
            () = asked.until_loads(1) => Ok(Some(0)),
        }
    };
    origin.hold_next(1);
    assert_eq!(value(pages.get_with(&1, impatient).await), Some(0));
    origin.release();

    rows.set(1, 2).await.unwrap();
    assert_eq!(labelled(pages.get_with(&1, || copy(rows.clone(), 1)).await), Some((2, false)));
}

#[tokio::test]
async fn a_cache_that_is_only_an_input_of_values_from_redis_does_its_upkeep() {
    let (server, origin) = (Server::start().await, Origin::default());
    let redis = patient().open(server.url()).unwrap();
    let rows = origin.serve(lasting("rows").redis(redis.clone())).await;
    let pages = lasting("pages").redis(redis).build().unwrap();
    pages.get_with(&1, || copy(rows.clone(), 1)).await.unwrap();

    let redis = patient().open(server.url()).unwrap();
    let never_called = lasting("rows").redis(redis.clone()).build().unwrap();
    let pages = lasting("pages").redis(redis).build().unwrap();
    assert_eq!(value(pages.get_cached(&1).await), Some(1));
    eventually("it has caught up", || async { never_called.stats().link == LinkState::Up }).await;
}
