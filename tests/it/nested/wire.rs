//! What Redis holds for a value with inputs.

use herdless::Source;

use super::rig::Site;
use crate::one_load::rig::fresh;

async fn format_of(site: &Site, entry: &str) -> u8 {
    let bytes: Vec<u8> = site.server.run(&["GET", entry]).await;
    assert_eq!(&bytes[..3], if bytes[3] == 1 { b"\xffhl" } else { b"\xffhi" });
    bytes[3]
}

#[tokio::test]
async fn only_an_entry_with_inputs_has_format_2() {
    let site = Site::start().await;
    let a = site.app().await;
    a.books.get(&1).await.unwrap();
    assert_eq!(format_of(&site, "herdless:rows:1").await, 1);
    assert_eq!(format_of(&site, "herdless:pages:1").await, 2);
    assert_eq!(format_of(&site, "herdless:books:1").await, 2);

    a.pages.set(1, 7).await.unwrap();
    assert_eq!(format_of(&site, "herdless:pages:1").await, 1);
    a.books.reload_with(&1, || async { std::io::Result::Ok(Some(7)) }).await.unwrap();
    assert_eq!(format_of(&site, "herdless:books:1").await, 1);
    a.finish().await;
}

#[tokio::test]
async fn a_page_whose_row_is_evicted_or_replaced_is_a_miss() {
    let site = Site::start().await;
    let a = site.app().await;
    a.pages.get_many(1..=3).await.unwrap();
    site.server.run::<()>(&["DEL", "herdless:rows:1"]).await;
    // An instance of 0.1.0 gives a new fill id to each value that it refreshes.
    site.server.run::<()>(&["SETRANGE", "herdless:rows:2", "4", "fill id!"]).await;

    let b = site.app().await;
    for (key, source) in [(1, Source::Origin), (2, Source::Origin), (3, Source::L2)] {
        assert_eq!(b.pages.get(&key).await.unwrap().unwrap().source(), source, "page {key}");
    }
    b.finish().await;
}

#[tokio::test]
async fn an_entry_with_inputs_that_is_cut_short_is_replaced() {
    let site = Site::start().await;
    let a = site.app().await;
    a.pages.get(&1).await.unwrap();
    let whole: Vec<u8> = site.server.run(&["GET", "herdless:pages:1"]).await;
    for length in 84..whole.len() {
        a.pages.invalidate(&1).await.unwrap();
        let mut set = redis::cmd("SET");
        site.server.query::<()>(set.arg("herdless:pages:1").arg(&whole[..length])).await.unwrap();
        let builds = site.builds.loads();
        assert_eq!(fresh(a.pages.get(&1).await), 1);
        assert_eq!(site.builds.loads(), builds + 1, "{length} bytes were taken for an entry");
    }
    assert_eq!(site.app().await.pages.get(&1).await.unwrap().unwrap().source(), Source::L2);
    a.finish().await;
}
