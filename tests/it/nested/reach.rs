//! Inputs that a peer could not check, and instances that lack an input's cache.

use std::io;

use herdless::{Cache, Source};
use testbed::{Server, eventually};

use super::rig::{App, Site, copy, link, options, row_options, until_fresh};
use crate::one_load::rig::{Options, fresh, until_up};
use crate::support::{Instance, assert_idle, ms, value};

async fn until_nothing_built_is_stored(site: &Site) {
    eventually("Redis holds no page and no book", || async {
        site.server.keys("herdless:[pb]*s:*").await.is_empty()
    })
    .await;
}

/// Books and pages on the site's Redis, over `rows`, are cached in this process and only there.
async fn cascades_here_only(site: &Site, rows: Instance) -> App {
    let app = App::on(rows, Some(&site.link()), &site.builds, copy).await;
    for version in 1..=2 {
        assert_eq!(fresh(app.books.get(&1).await), version);
        assert_eq!(app.books.get(&1).await.unwrap().unwrap().source(), Source::L1);
        assert_eq!(value(site.app().await.books.get_cached(&1).await), None);
        until_nothing_built_is_stored(site).await;
        site.update(&app.rows, 1, version + 1).await;
    }
    app.finish().await;
    app
}

#[tokio::test]
async fn a_page_on_an_in_process_cache_stays_in_this_process() {
    let site = Site::start().await;
    cascades_here_only(&site, site.origin.attach(row_options(None))).await;
}

#[tokio::test]
async fn a_page_on_another_link_stays_in_this_process_and_follows_its_peers() {
    let (site, elsewhere) = (Site::start().await, Server::start().await);
    let rows = || site.origin.serve(row_options(Some(&link(&elsewhere.url()))));
    let app = cascades_here_only(&site, rows().await).await;
    assert_eq!(fresh(app.books.get(&1).await), 3);
    site.update(&rows().await, 1, 4).await;
    until_fresh(&app.books, 1, 4).await;
}

#[tokio::test]
async fn a_page_on_another_link_to_the_same_redis_stays_in_this_process() {
    let site = Site::start().await;
    cascades_here_only(&site, site.origin.attach(row_options(Some(&site.link())))).await;
}

#[tokio::test]
async fn a_page_on_a_row_that_redis_does_not_hold_stays_in_this_process() {
    let site = Site::start().await;
    // MessagePack takes nine bytes for a number this large.
    let large = u64::MAX - 9;
    let small = site.app_with(&site.link(), |rows| rows.max_value_size(4), copy).await;
    let uncached = |rows: Options| rows.ttl_with(|_, _| ms(0));
    let uncached = site.app_with(&site.link(), uncached, copy).await;
    for (key, app) in [(1, small), (2, uncached)] {
        site.origin.write(key, large);
        assert_eq!(value(app.books.get(&key).await), Some(large));
        assert_eq!(value(site.app().await.books.get_cached(&key).await), None);
        until_nothing_built_is_stored(&site).await;

        site.update(&app.rows, key, large + 1).await;
        assert_eq!(value(app.books.get(&key).await), Some(large + 1));
        site.update(&site.app().await.rows, key, large + 2).await;
        until_fresh(&app.books, key, large + 2).await;
        app.finish().await;
    }
}

#[tokio::test]
async fn an_in_process_page_follows_a_peers_write_to_its_row() {
    let site = Site::start().await;
    let rows = site.origin.attach(row_options(Some(&site.link())));
    let (a, b) = (App::on(rows, None, &site.builds, copy).await, site.app().await);
    a.books.get_many([1, 41]).await.unwrap();
    site.update(&b.rows, 1, 2).await;
    until_fresh(&a.books, 1, 2).await;
    site.origin.write(41, 2);
    b.rows.invalidate_tag("shop:4").await.unwrap();
    until_fresh(&a.books, 41, 2).await;
    a.finish().await;
}

#[tokio::test]
async fn an_instance_without_the_rows_cache_checks_a_page_on_every_read() {
    let site = Site::start().await;
    let a = site.app().await;
    a.pages.get_many([1, 2, 41]).await.unwrap();
    let pages: Cache<u64, u64> = options("pages", Some(&site.link())).build().unwrap();
    until_up(&pages).await;
    let read = async |key| fresh(pages.get_with(&key, || async { io::Result::Ok(Some(99)) }).await);
    for key in [1, 2, 41, 1, 2, 41] {
        assert_eq!(read(key).await, 1);
    }
    // There is no notice to wait for.
    a.rows.invalidate_many([1, 2]).await.unwrap();
    assert_eq!((read(1).await, value(pages.get_cached(&2).await), read(41).await), (99, None, 1));
    a.rows.invalidate_tag("shop:4").await.unwrap();
    assert_eq!(read(41).await, 99);
    assert_idle([&pages]).await;
}

#[tokio::test]
async fn a_page_is_not_left_fresh_by_a_rows_cache_that_has_shut_down() {
    let site = Site::start().await;
    let (a, b) = (site.app().await, site.app().await);
    assert_eq!(fresh(a.pages.get(&1).await), 1);
    a.rows.shutdown().await;
    site.update(&b.rows, 1, 2).await;
    eventually("the old page is no longer fresh", || async {
        a.pages.get_cached(&1).await.unwrap().is_none_or(|page| page.is_stale())
    })
    .await;
    a.finish().await;
}
