//! `untracked` leaves a loader's reads out of its inputs, and `tracked` brings a task's reads in.

use herdless::{Error, Source, tracked, untracked};

use super::rig::{App, Site, assert_origin_failed, copy, options, until_fresh};
use crate::one_load::rig::{fresh, stale};
use crate::support::Instance;

const FALLBACK: u64 = 5;

/// Row 1 is read in passing, and gives the tens. Rows 0 and 2 are read before and after it.
async fn with_an_aside(rows: Instance, _: u64) -> Result<u64, Error> {
    let hundreds = copy(rows.clone(), 0).await?;
    let tens = untracked(copy(rows.clone(), 1)).await?;
    Ok(hundreds * 100 + tens * 10 + copy(rows, 2).await?)
}

async fn in_a_task(rows: Instance, key: u64) -> Result<u64, Error> {
    tokio::spawn(tracked(copy(rows, key))).await.unwrap()
}

#[tokio::test]
async fn an_untracked_read_is_no_input_and_those_around_it_are() {
    let site = Site::start().await;
    let app = async || site.app_with(&site.link(), |rows| rows, with_an_aside).await;
    let a = app().await;
    assert_eq!(fresh(a.pages.get(&9).await), 111);
    site.update(&a.rows, 1, 2).await;
    assert_eq!([fresh(a.pages.get(&9).await), fresh(app().await.pages.get(&9).await)], [111; 2]);

    site.update(&a.rows, 0, 2).await;
    assert_eq!(fresh(a.pages.get(&9).await), 221);
    site.update(&a.rows, 2, 2).await;
    assert_eq!(fresh(a.pages.get(&9).await), 222);
    a.finish().await;
}

#[tokio::test]
async fn a_read_that_runs_beside_an_untracked_one_is_an_input() {
    let site = Site::start().await;
    let both = async |rows: Instance, _| {
        let (tens, ones) = tokio::join!(untracked(copy(rows.clone(), 1)), copy(rows, 2));
        Ok(tens? * 10 + ones?)
    };
    let a = site.app_with(&site.link(), |rows| rows, both).await;
    assert_eq!(fresh(a.pages.get(&9).await), 11);
    site.update(&a.rows, 1, 2).await;
    assert_eq!(fresh(a.pages.get(&9).await), 11);
    site.update(&a.rows, 2, 2).await;
    assert_eq!(fresh(a.pages.get(&9).await), 22);
    a.finish().await;
}

#[tokio::test]
async fn an_untracked_fallback_from_this_process_leaves_the_page_fresh_and_shared() {
    let site = Site::start().await;
    site.origin.set_failing(true);
    let rows = site.origin.attach(options("rows", None).fallback(|_, _| Some(FALLBACK)));
    let aside = |rows, key| untracked(copy(rows, key));
    let a = App::on(rows, Some(&site.link()), &site.builds, aside).await;
    assert_eq!(fresh(a.pages.get(&1).await), FALLBACK);
    assert_eq!(site.server.run::<Vec<u8>>(&["GET", "herdless:pages:1"]).await[3], 1);
    assert_eq!(site.app().await.pages.get(&1).await.unwrap().unwrap().source(), Source::L2);
    a.finish().await;
}

#[tokio::test]
async fn a_load_that_an_untracked_read_starts_has_its_own_inputs() {
    let site = Site::start().await;
    let a = site.app().await;
    let pages = a.pages.clone();
    let aside = || async { untracked(copy(pages, 1)).await.map(Some) };
    assert_eq!(fresh(a.books.get_with(&1, aside).await), 1);
    site.update(&a.rows, 1, 2).await;
    assert_eq!([fresh(a.pages.get(&1).await), fresh(a.books.get(&1).await)], [2, 1]);
    a.finish().await;
}

#[tokio::test]
async fn a_read_in_a_spawned_task_is_an_input_only_if_it_is_tracked() {
    let site = Site::start().await;
    let spawning = async |rows: Instance, key| match key {
        0 => tokio::spawn(copy(rows, key)).await.unwrap(),
        _ => in_a_task(rows, key).await,
    };
    let app = async || site.app_with(&site.link(), |rows| rows, spawning).await;
    let (a, b) = (app().await, app().await);
    for key in 0..4 {
        assert_eq!([fresh(a.pages.get(&key).await), fresh(b.pages.get(&key).await)], [1, 1]);
        site.update(&a.rows, key, 2).await;
    }
    assert_eq!([fresh(a.pages.get(&0).await), fresh(a.pages.get(&1).await)], [1, 2]);
    assert_eq!(fresh(app().await.pages.get(&2).await), 2);
    until_fresh(&b.pages, 3, 2).await;
    assert_eq!(site.builds.loads(), 7);
    a.finish().await;
}

#[tokio::test]
async fn a_tracked_task_carries_staleness_out_and_strictness_in() {
    let site = Site::start().await;
    site.origin.set_failing(true);
    let redis = site.link();
    let a = site.app_with(&redis, |rows| rows.fallback(|_, _| Some(FALLBACK)), in_a_task).await;
    assert_eq!(stale(a.pages.get(&1).await), FALLBACK);
    assert_origin_failed(a.pages.get_strict(&2).await);
    a.finish().await;
}

#[tokio::test]
async fn outside_a_loader_both_only_run_their_future() {
    let site = Site::start().await;
    let a = site.app().await;
    assert_eq!(untracked(copy(a.pages.clone(), 1)).await.unwrap(), 1);
    assert_eq!(in_a_task(a.pages.clone(), 2).await.unwrap(), 1);
    for key in [1, 2] {
        site.update(&a.rows, key, 2).await;
        assert_eq!(fresh(a.pages.get(&key).await), 2);
    }
    a.finish().await;
}
