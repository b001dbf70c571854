//! Every kind of read in a loader is an input.

use std::collections::HashMap;
use std::io;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use herdless::{BloomFilter, Cache, Error, Source};

use super::rig::{App, NO_ROW, Site, copy, options, until_fresh, version};
use crate::one_load::rig::{FOREVER, fresh, until};
use crate::support::{Answer, Instance, assert_idle, spawn_get, value};

/// Pages that `read` builds are shared, and end with their rows, wherever it found those.
async fn is_an_input<F>(read: impl Fn(Instance, u64) -> F + Clone + Send + Sync + 'static)
where
    F: Future<Output = Result<u64, Error>> + Send + 'static,
{
    let site = Site::start().await;
    let app = async || site.app_with(&site.link(), |rows| rows, read.clone()).await;
    let (a, b) = (app().await, app().await);
    // A finds rows 0 and 1 in L1, rows 2 and 3 in Redis, and rows 4 and 5 at the origin.
    a.rows.get_many([0, 1]).await.unwrap();
    b.rows.get_many([2, 3]).await.unwrap();
    for key in 0..6 {
        assert_eq!(fresh(a.pages.get(&key).await), 1);
        assert_eq!(a.pages.get(&key).await.unwrap().unwrap().source(), Source::L1);
        assert_eq!(b.pages.get(&key).await.unwrap().unwrap().source(), Source::L2);
    }
    for key in 0..6 {
        site.update(&a.rows, key, 2).await;
    }
    let newcomer = app().await;
    for key in [0, 2, 4] {
        assert_eq!(fresh(a.pages.get(&key).await), 2, "page {key}");
        assert_eq!(fresh(newcomer.pages.get(&(key + 1)).await), 2, "page {}", key + 1);
    }
    a.finish().await;
}

#[tokio::test]
async fn get_is_an_input() {
    is_an_input(copy).await;
}

#[tokio::test]
async fn get_strict_is_an_input() {
    is_an_input(async |rows: Instance, key| version(rows.get_strict(&key).await)).await;
}

#[tokio::test]
async fn every_key_of_get_many_is_an_input() {
    is_an_input(async |rows: Instance, key| Ok(*rows.get_many([100, key, 101]).await?[&key])).await;
}

#[tokio::test]
async fn every_key_of_get_each_is_an_input() {
    is_an_input(async |rows: Instance, key| {
        version(rows.get_each([100, key]).await?[&key].clone())
    })
    .await;
}

#[tokio::test]
async fn reads_that_a_loader_joins_are_inputs() {
    is_an_input(async |rows: Instance, key| {
        let (_, row) = tokio::join!(rows.get(&100), rows.get(&key));
        version(row)
    })
    .await;
}

#[tokio::test]
async fn get_cached_is_an_input() {
    is_an_input(async |rows: Instance, key| {
        // A task of its own does the load, so `get_cached` is the only read that counts.
        spawn_get(&rows, key).await.unwrap()?;
        version(rows.get_cached(&key).await)
    })
    .await;
}

#[tokio::test]
async fn a_row_that_get_cached_finds_in_redis_is_an_input() {
    let site = Site::start().await;
    let peek = async |rows: Instance, key| version(rows.get_cached(&key).await);
    let app = async || site.app_with(&site.link(), |rows| rows, peek).await;
    let (a, b) = (app().await, app().await);
    b.rows.get_many([1, 2]).await.unwrap();
    assert_eq!([fresh(a.pages.get(&1).await), fresh(a.pages.get(&2).await)], [1, 1]);
    assert_eq!(b.pages.get(&1).await.unwrap().unwrap().source(), Source::L2);

    a.rows.set_many([(1, 2), (2, 2)]).await.unwrap();
    assert_eq!([fresh(a.pages.get(&1).await), fresh(app().await.pages.get(&2).await)], [2, 2]);
    a.finish().await;
}

#[tokio::test]
async fn a_get_cached_that_finds_nothing_is_an_input() {
    let site = Site::start().await;
    let peek = async |rows: Instance, key| version(rows.get_cached(&key).await);
    let app = async || site.app_with(&site.link(), |rows| rows, peek).await;
    let (a, b) = (app().await, app().await);
    for key in 1..=3 {
        assert_eq!(value(a.pages.get(&key).await), Some(NO_ROW));
    }
    a.rows.set(1, 2).await.unwrap();
    assert_eq!(fresh(a.pages.get(&1).await), 2);
    b.rows.set_many([(2, 2), (3, 2)]).await.unwrap();
    assert_eq!(fresh(app().await.pages.get(&2).await), 2);
    until_fresh(&a.pages, 3, 2).await;
    a.finish().await;
}

#[tokio::test]
async fn a_load_that_was_shared_with_another_caller_is_an_input() {
    let site = Site::start().await;
    let a = site.app().await;
    site.origin.hold_next(1);
    let other = spawn_get(&a.rows, 1);
    site.origin.until_loads(1).await;
    let page = spawn_get(&a.pages, 1);
    until(&a.rows, "the loader joins", |it| it.merged_callers == 1).await;
    site.origin.release();
    assert_eq!([fresh(other.await.unwrap()), fresh(page.await.unwrap())], [1, 1]);
    assert_eq!(site.app().await.pages.get(&1).await.unwrap().unwrap().source(), Source::L2);

    site.update(&a.rows, 1, 2).await;
    assert_eq!(value(site.app().await.pages.get_cached(&1).await), None);
    assert_eq!(fresh(a.pages.get(&1).await), 2);
    a.finish().await;
}

#[tokio::test]
async fn an_absence_is_an_input() {
    let site = Site::start().await;
    let either = async |rows: Instance, key| match key % 2 {
        0 => copy(rows, key).await,
        _ => Ok(rows.get_many([key]).await?.get(&key).map_or(NO_ROW, |row| **row)),
    };
    let app = async || site.app_with(&site.link(), |rows| rows, either).await;
    let (a, b) = (app().await, app().await);
    for key in 0..6 {
        site.origin.write(key, None);
        assert_eq!([fresh(a.pages.get(&key).await), fresh(b.pages.get(&key).await)], [NO_ROW; 2]);
        site.origin.write(key, 2);
    }
    assert_eq!(site.builds.loads(), 6);

    a.rows.announce(0..6).await.unwrap();
    let newcomer = app().await;
    for key in [0, 1] {
        assert_eq!(fresh(a.pages.get(&key).await), 2);
        assert_eq!(fresh(newcomer.pages.get(&(key + 2)).await), 2);
        until_fresh(&b.pages, key + 4, 2).await;
    }
    a.finish().await;
}

#[tokio::test]
async fn a_key_that_the_bloom_filter_denied_is_an_input() {
    let site = Site::start().await;
    let keys = || futures_util::stream::iter([io::Result::Ok(1)]);
    let filter = BloomFilter::new(1_000, 0.0001, FOREVER, keys);
    let a = site.app_with(&site.link(), |rows| rows.bloom_filter(filter), copy).await;
    a.rows.rebuild_filter().await.unwrap();
    assert_eq!(value(a.pages.get(&7).await), Some(NO_ROW));
    a.rows.announce([7]).await.unwrap();
    assert_eq!(fresh(a.pages.get(&7).await), 1);
    a.finish().await;
}

#[tokio::test]
async fn an_absence_has_inputs_too() {
    let site = Site::start().await;
    let (a, b) = (site.app().await, site.app().await);
    let page = async |app: &App, key| {
        let rows = app.rows.clone();
        let load = move || async move { rows.get(&key).await.map(|row| row.map(|row| *row)) };
        value(app.pages.get_with(&key, load).await)
    };
    for key in [1, 2] {
        site.origin.write(key, None);
        assert_eq!(page(&a, key).await, None);
        site.update(&a.rows, key, 2).await;
    }
    assert_eq!([page(&a, 1).await, page(&b, 2).await], [Some(2); 2]);
    a.finish().await;
}

#[tokio::test]
async fn a_batch_loader_has_inputs() {
    let site = Site::start().await;
    let app = async || {
        let redis = site.link();
        let rows = site.origin.serve(options("rows", Some(&redis))).await;
        let input = rows.clone();
        let pages = options("pages", Some(&redis)).build_with_batch_loader(move |keys| {
            let rows = input.clone();
            async move {
                let found = rows.get_many(keys).await?.into_iter();
                Ok::<HashMap<_, _>, Error>(found.map(|(key, row)| (key, *row)).collect())
            }
        });
        let pages = pages.unwrap();
        pages.ready().await.unwrap();
        (rows, pages)
    };
    let ((rows, pages), (_, peer)) = (app().await, app().await);
    pages.get_many(0..5).await.unwrap();
    assert!(peer.get_many(0..5).await.unwrap().values().all(|page| page.source() == Source::L2));

    site.update(&rows, 1, 2).await;
    assert_eq!(fresh(pages.get(&1).await), 2);
    site.update(&rows, 2, 2).await;
    assert_eq!(fresh(app().await.1.get(&2).await), 2);
    site.update(&rows, 3, 2).await;
    until_fresh(&peer, 3, 2).await;
    assert_eq!(fresh(pages.get(&4).await), 1);
    assert_idle([&*rows, &*pages, &*peer]).await;
}

/// Key 0 is `root`, and every other key is one more than the key before it.
pub(super) fn count(cache: Cache<u64, u64>, key: u64, root: u64) -> BoxFuture<'static, Answer> {
    let inner = cache.clone();
    let load = move || async move {
        let Some(before) = key.checked_sub(1) else { return Ok(Some(root)) };
        Ok::<_, Error>(count(inner, before, root).await?.map(|count| *count + 1))
    };
    async move { cache.get_with(&key, load).await }.boxed()
}

#[tokio::test]
async fn a_key_of_the_same_cache_is_an_input() {
    let site = Site::start().await;
    let instance = async || {
        let cache = options("counts", Some(&site.link())).build().unwrap();
        cache.ready().await.unwrap();
        cache
    };
    let (a, b) = (instance().await, instance().await);
    assert_eq!(fresh(count(a.clone(), 5, 0).await), 5);
    assert_eq!(b.get_cached(&5).await.unwrap().unwrap().source(), Source::L2);

    a.invalidate(&2).await.unwrap();
    let newcomer = instance().await;
    for (key, kept) in [(0, Some(0)), (1, Some(1)), (3, None), (5, None)] {
        assert_eq!(value(a.get_cached(&key).await), kept, "key {key}");
        assert_eq!(value(newcomer.get_cached(&key).await), kept, "key {key}");
    }
    testbed::eventually("B hears", || async { value(b.get_cached(&5).await).is_none() }).await;
    a.set(0, 100).await.unwrap();
    assert_eq!(fresh(count(a.clone(), 5, 100).await), 105);
    assert_idle([&a, &b]).await;
}

#[tokio::test]
async fn the_inputs_of_a_page_that_was_only_copied_count_for_a_book() {
    let site = Site::start().await;
    let (a, b) = (site.app().await, site.app().await);
    // B builds its books from pages 1 and 2 in its L1, and from pages 3 and 4 in Redis.
    a.pages.get_many(1..=4).await.unwrap();
    b.pages.get_many([1, 2]).await.unwrap();
    b.books.get_many(1..=4).await.unwrap();
    assert_eq!(site.builds.loads(), 4);
    for key in 1..=4 {
        site.update(&b.rows, key, 2).await;
    }
    for key in [1, 3] {
        assert_eq!(fresh(b.books.get(&key).await), 2);
        assert_eq!(fresh(site.app().await.books.get(&(key + 1)).await), 2);
    }
    b.finish().await;
}

#[tokio::test]
async fn a_page_has_only_the_inputs_of_its_last_load() {
    let site = Site::start().await;
    // Row 0 says which row the page shows.
    let follow = async |rows: Instance, _| copy(rows.clone(), copy(rows, 0).await?).await;
    let a = site.app_with(&site.link(), |rows| rows, follow).await;
    site.origin.write(2, 20);
    assert_eq!(fresh(a.pages.get(&9).await), 1);
    site.update(&a.rows, 0, 2).await;
    assert_eq!(fresh(a.pages.get(&9).await), 20);

    site.update(&a.rows, 1, 10).await;
    assert_eq!((fresh(a.pages.get(&9).await), site.builds.loads()), (20, 2));
    site.update(&a.rows, 2, 21).await;
    assert_eq!(fresh(a.pages.get(&9).await), 21);
    a.finish().await;
}

#[tokio::test]
async fn a_loaders_own_old_value_is_not_an_input() {
    let site = Site::start().await;
    let (a, b) = (site.app().await, site.app().await);
    for count in 1..=3 {
        let rows = a.rows.clone();
        let add_one = || async move { version(rows.get_cached(&1).await).map(|old| Some(old + 1)) };
        assert_eq!(fresh(a.rows.reload_with(&1, add_one).await), count);
        let kept = a.rows.get(&1).await.unwrap().unwrap();
        assert_eq!((*kept, kept.source(), kept.is_stale()), (count, Source::L1, false));
        assert_eq!(site.server.run::<Vec<u8>>(&["GET", "herdless:rows:1"]).await[3], 1);
    }
    assert_eq!((fresh(b.rows.get(&1).await), site.origin.loads()), (3, 0));
    a.finish().await;
}
