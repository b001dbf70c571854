//! What is built from a stale value is stale, and a strict read is strict all the way down.

use herdless::Source;
use testbed::{Relay, eventually};

use super::rig::{App, Site, assert_origin_failed, built_on, copy, link, options, until_fresh};
use crate::one_load::rig::{FOREVER, fresh, stale, until_down};
use crate::support::{Instance, ms, spawn_get, value};

const OLD: u64 = 5;

/// The origin is failing, and row 1 has expired.
async fn with_an_expired_row(site: &Site) -> App {
    let app = site.app().await;
    expire_row(site, &app.rows).await;
    site.origin.set_failing(true);
    app
}

async fn expire_row(site: &Site, rows: &Instance) {
    site.origin.write(1, 2);
    rows.set_with_ttl(1, OLD, ms(1)).await.unwrap();
    eventually("the row expires", || async {
        rows.get_cached(&1).await.unwrap().is_none_or(|row| row.is_stale())
    })
    .await;
}

/// The origin is failing, and rows have a fallback.
async fn with_a_fallback(site: &Site) -> App {
    site.origin.write(1, 2);
    site.origin.set_failing(true);
    site.app_with(&site.link(), |rows| rows.fallback(|_, _| Some(OLD)), copy).await
}

async fn is_labelled_until_the_origin_is_back(site: &Site, app: App) {
    for _ in 0..2 {
        assert_eq!([stale(app.books.get(&1).await), stale(app.pages.get(&1).await)], [OLD; 2]);
        assert!(app.pages.get_many([1]).await.unwrap()[&1].is_stale());
        assert!(app.pages.get_cached(&1).await.unwrap().is_none_or(|page| page.is_stale()));
    }
    let newcomer = site.app().await;
    assert_eq!(value(newcomer.pages.get_cached(&1).await), None);
    assert_eq!(value(newcomer.books.get_cached(&1).await), None);

    site.origin.set_failing(false);
    until_fresh(&app.books, 1, 2).await;
    assert_eq!([fresh(app.pages.get(&1).await), fresh(newcomer.books.get(&1).await)], [2, 2]);
    app.finish().await;
}

#[tokio::test]
async fn a_page_from_a_stale_row_is_stale_until_the_row_is_fresh() {
    let site = Site::start().await;
    is_labelled_until_the_origin_is_back(&site, with_an_expired_row(&site).await).await;
}

#[tokio::test]
async fn a_page_from_a_fallback_is_stale_until_the_row_is_fresh() {
    let site = Site::start().await;
    is_labelled_until_the_origin_is_back(&site, with_a_fallback(&site).await).await;
}

async fn is_strict_all_the_way_down(site: &Site, app: App) {
    let strict = options("strict", app.redis.as_ref()).strict();
    let strict = built_on(&app.rows, strict, &site.builds, copy).await;
    assert_origin_failed(strict.get(&1).await);
    assert_origin_failed(strict.get_many([1]).await);
    assert_origin_failed(app.books.get_strict(&1).await);
    // Nor will the stale page and book that an ordinary read leaves in L1 do.
    assert_eq!(stale(app.books.get(&1).await), OLD);
    assert_origin_failed(app.pages.get_strict(&1).await);
    assert_origin_failed(app.books.get_strict(&1).await);

    site.origin.set_failing(false);
    assert_eq!([fresh(strict.get(&1).await), fresh(app.books.get_strict(&1).await)], [2, 2]);
    app.finish().await;
}

#[tokio::test]
async fn a_strict_read_is_not_built_from_a_stale_row() {
    let site = Site::start().await;
    is_strict_all_the_way_down(&site, with_an_expired_row(&site).await).await;
}

#[tokio::test]
async fn a_strict_read_is_not_built_from_a_fallback() {
    let site = Site::start().await;
    is_strict_all_the_way_down(&site, with_a_fallback(&site).await).await;
}

#[tokio::test]
async fn a_strict_read_does_not_take_a_stale_page_from_a_load_that_it_joined() {
    let site = Site::start().await;
    let app = with_an_expired_row(&site).await;
    site.builds.hold_next(1);
    let ordinary = spawn_get(&app.pages, 1);
    site.builds.until_loads(1).await;
    site.origin.set_failing(false);
    let (strict, ()) = tokio::join!(app.pages.get_strict(&1), async { site.builds.release() });
    assert_eq!(fresh(strict), 2);
    let ordinary = ordinary.await.unwrap().unwrap().unwrap();
    assert_eq!(ordinary.is_stale(), *ordinary == OLD);
    app.finish().await;
}

#[tokio::test]
async fn a_row_that_is_being_revalidated_is_stale_and_a_strict_page_waits_for_it() {
    let site = Site::start().await;
    let app = site.app_with(&site.link(), |rows| rows.stale_while_revalidate(FOREVER), copy).await;
    expire_row(&site, &app.rows).await;
    site.origin.hold_next(1);
    assert_eq!(stale(app.pages.get(&1).await), OLD);
    site.origin.until_loads(1).await;
    let (strict, ()) = tokio::join!(app.books.get_strict(&1), async { site.origin.release() });
    assert_eq!(fresh(strict), 2);
    app.finish().await;
}

#[tokio::test]
async fn a_page_built_while_cut_off_from_a_row_in_l1_is_stale() {
    let site = Site::start().await;
    let relay = Relay::start(&site.server).await;
    let app = site.app_with(&link(&relay.url()), |rows| rows, copy).await;
    app.rows.get_many([1, 2]).await.unwrap();
    relay.all().disconnect();
    until_down(&app.rows).await;
    let peer = site.app().await;
    site.update(&peer.rows, 1, 2).await;
    site.update(&peer.rows, 2, 2).await;
    eventually("the row is stale", || async {
        app.rows.get(&1).await.unwrap().unwrap().is_stale()
    })
    .await;
    assert_eq!(stale(app.pages.get(&1).await), 1);
    assert_eq!(fresh(app.pages.get_strict(&2).await), 2);

    relay.all().restore();
    until_fresh(&app.pages, 1, 2).await;
    app.finish().await;
}

#[tokio::test]
async fn one_stale_row_in_a_batch_makes_the_page_stale() {
    let site = Site::start().await;
    let sum =
        async |rows: Instance, _| Ok(rows.get_many(0..3).await?.values().map(|it| **it).sum());
    let app = site.app_with(&site.link(), |rows| rows, sum).await;
    app.rows.get_many([0, 2]).await.unwrap();
    expire_row(&site, &app.rows).await;
    site.origin.set_failing(true);
    assert_eq!(stale(app.pages.get(&0).await), OLD + 2);
    app.finish().await;
}

#[tokio::test]
async fn a_stale_page_is_not_rebuilt_by_every_read() {
    let site = Site::start().await;
    let app = with_an_expired_row(&site).await;
    for _ in 0..500 {
        assert_eq!(stale(app.pages.get(&1).await), OLD);
        tokio::task::yield_now().await;
    }
    assert!(site.builds.loads() <= 20, "{} builds", site.builds.loads());
    app.finish().await;
}

#[tokio::test]
async fn a_stale_page_ends_with_its_row() {
    let site = Site::start().await;
    let app = with_an_expired_row(&site).await;
    assert_eq!(stale(app.books.get(&1).await), OLD);
    app.rows.invalidate(&1).await.unwrap();
    assert_origin_failed(app.pages.get(&1).await);
    assert_origin_failed(app.books.get(&1).await);
    app.finish().await;
}

#[tokio::test]
async fn an_expired_page_whose_row_was_written_never_stands_in() {
    let site = Site::start().await;
    let app = async || {
        let redis = site.link();
        let rows = site.origin.serve(options("rows", Some(&redis))).await;
        let brief = options("pages", Some(&redis)).ttl(ms(1));
        (built_on(&rows, brief, &site.builds, copy).await, rows)
    };
    let (pages, rows) = app().await;
    assert_eq!(pages.get(&1).await.unwrap().unwrap().source(), Source::Origin);
    eventually("it expires", || async { value(pages.get_cached(&1).await).is_none() }).await;
    site.builds.set_failing(true);
    assert_eq!(stale(pages.get(&1).await), 1);

    site.update(&rows, 1, 2).await;
    assert_origin_failed(pages.get(&1).await);
    assert_origin_failed(app().await.0.get(&1).await);
}

#[tokio::test]
async fn an_absence_built_from_a_stale_row_is_not_remembered_as_fresh() {
    let site = Site::start().await;
    let app = with_an_expired_row(&site).await;
    let page = async |app: &App| {
        let rows = app.rows.clone();
        let unless_old = || async { copy(rows, 1).await.map(|row| (row != OLD).then_some(row)) };
        value(app.pages.get_with(&1, unless_old).await)
    };
    assert_eq!(page(&app).await, None);
    site.origin.set_failing(false);
    assert_eq!(page(&site.app().await).await, Some(2));
    eventually("the page exists", || async { page(&app).await == Some(2) }).await;
    app.finish().await;
}
