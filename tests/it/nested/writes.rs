//! Every kind of write to a row ends what was built from it, on every instance and in Redis.

use std::ops::RangeInclusive;

use herdless::{Delivery, LinkState, Source};
use testbed::{Relay, Server};

use super::rig::{App, Site, copy, link, row_options, until_fresh};
use crate::one_load::rig::{fresh, until, until_down};
use crate::support::{Instance, Origin, value};

/// Each instance is asked for a page and a book of its own, so that none finds another's new one.
const WRITTEN: RangeInclusive<u64> = 41..=46;
const BYSTANDER: u64 = 50;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Write {
    Invalidate,
    Set,
    Reload,
    Tag,
    Clear,
}

impl Write {
    pub(super) const ALL: [Self; 5] =
        [Self::Invalidate, Self::Set, Self::Reload, Self::Tag, Self::Clear];

    /// Tells `rows` that `keys`, which are in shop 4, are at version 2.
    pub(super) async fn send(self, rows: &Instance, keys: RangeInclusive<u64>) {
        match self {
            Self::Invalidate => _ = rows.invalidate_many(keys).await.unwrap(),
            Self::Set => _ = rows.set_many(keys.map(|key| (key, 2))).await.unwrap(),
            Self::Reload => {
                for key in keys {
                    assert_eq!(value(rows.reload(&key).await), Some(2));
                }
            }
            Self::Tag => _ = rows.invalidate_tag("shop:4").await.unwrap(),
            Self::Clear => _ = rows.clear().await.unwrap(),
        }
    }
}

/// The writer builds every page and book. The peer copies pages and books from Redis and reads no
/// row, nor the page of the book that it is asked for. Then the origin changes.
async fn warm(site: &Site, writer: &App) -> App {
    writer.books.get_many(WRITTEN.chain([BYSTANDER])).await.unwrap();
    let peer = site.app().await;
    for (cache, key) in [(&peer.pages, 43), (&peer.books, 44), (&peer.books, BYSTANDER)] {
        for source in [Source::L2, Source::L1] {
            let copy = cache.get(&key).await.unwrap().unwrap();
            assert_eq!((*copy, copy.source(), copy.is_stale()), (1, source, false));
        }
    }
    WRITTEN.chain([BYSTANDER]).for_each(|key| site.origin.write(key, 2));
    peer
}

async fn assert_others_follow(site: &Site, peer: &App, write: Write) {
    let newcomer = site.app().await;
    assert_eq!(fresh(newcomer.pages.get(&45).await), 2, "a new instance's page");
    assert_eq!(fresh(newcomer.books.get(&46).await), 2, "a new instance's book");
    until_fresh(&peer.pages, 43, 2).await;
    until_fresh(&peer.books, 44, 2).await;
    let bystander = if write == Write::Clear { 2 } else { 1 };
    assert_eq!(fresh(newcomer.books.get(&BYSTANDER).await), bystander, "another row's book");
    until_fresh(&peer.books, BYSTANDER, bystander).await;
    peer.finish().await;
}

async fn cascades(write: Write) {
    let site = Site::start().await;
    let writer = site.app().await;
    let peer = warm(&site, &writer).await;
    write.send(&writer.rows, WRITTEN).await;
    assert_eq!(fresh(writer.pages.get(&41).await), 2, "the writer's page");
    assert_eq!(fresh(writer.books.get(&42).await), 2, "the writer's book");
    assert_others_follow(&site, &peer, write).await;
    writer.finish().await;
}

#[tokio::test]
async fn an_invalidation_cascades() {
    cascades(Write::Invalidate).await;
}

#[tokio::test]
async fn a_set_cascades() {
    cascades(Write::Set).await;
}

#[tokio::test]
async fn a_reload_cascades() {
    cascades(Write::Reload).await;
}

#[tokio::test]
async fn a_tag_invalidation_cascades() {
    cascades(Write::Tag).await;
}

#[tokio::test]
async fn a_clear_cascades() {
    cascades(Write::Clear).await;
}

#[tokio::test]
async fn every_write_cascades_with_no_redis() {
    for write in Write::ALL {
        let origin = Origin::default();
        let app = App::on(origin.attach(row_options(None)), None, &Origin::default(), copy).await;
        app.books.get_many([41, 42, BYSTANDER]).await.unwrap();
        [41, 42, BYSTANDER].into_iter().for_each(|key| origin.write(key, 2));
        write.send(&app.rows, 41..=42).await;
        assert_eq!([fresh(app.pages.get(&41).await), fresh(app.books.get(&42).await)], [2, 2]);
        let bystander = app.books.get(&BYSTANDER).await.unwrap().unwrap();
        assert_eq!(bystander.source() == Source::L1, write != Write::Clear, "{write:?}");
        app.finish().await;
    }
}

#[tokio::test]
async fn a_queued_write_cascades_here_at_once_and_elsewhere_when_it_is_replayed() {
    for write in Write::ALL {
        let site = Site::start().await;
        let relay = Relay::start(&site.server).await;
        let writer = site.app_with(&link(&relay.url()), |rows| rows, copy).await;
        let peer = warm(&site, &writer).await;
        relay.all().disconnect();
        until_down(&writer.rows).await;
        write.send(&writer.rows, WRITTEN).await;
        assert_eq!(value(writer.pages.get(&41).await), Some(2), "{write:?}");
        assert_eq!(value(writer.books.get(&42).await), Some(2), "{write:?}");

        relay.all().restore();
        until(&writer.rows, "the replay", |it| it.link == LinkState::Up && it.queued_writes == 0)
            .await;
        assert_others_follow(&site, &peer, write).await;
        writer.finish().await;
    }
}

#[tokio::test]
async fn a_queued_write_keeps_an_old_page_in_redis_from_coming_back() {
    for write in [Write::Invalidate, Write::Tag, Write::Clear] {
        let site = Site::start().await;
        let (builder, writer) = (site.app().await, site.app().await);
        builder.books.get_many([41, 42]).await.unwrap();
        // A primary that wants a replica serves reads and refuses writes.
        site.server.run::<()>(&["CONFIG", "SET", "min-replicas-to-write", "1"]).await;
        (41..=42).for_each(|key| site.origin.write(key, 2));
        write.send(&writer.rows, 41..=42).await;
        assert_ne!(writer.rows.stats().queued_writes, 0);
        assert_eq!(value(writer.pages.get_cached(&41).await), None, "{write:?}");
        assert_eq!(value(writer.pages.get(&41).await), Some(2), "{write:?}");
        assert_eq!(value(writer.books.get(&42).await), Some(2), "{write:?}");
        writer.finish().await;
    }
}

#[tokio::test]
async fn a_write_to_a_page_ends_its_book_and_leaves_its_row() {
    let site = Site::start().await;
    let a = site.app().await;
    a.books.get_many([1, 2]).await.unwrap();
    assert_eq!(a.pages.set_many([(1, 7), (2, 7)]).await.unwrap(), Delivery::Confirmed);
    assert_eq!([fresh(a.books.get(&1).await), fresh(site.app().await.books.get(&2).await)], [7, 7]);
    assert_eq!(a.rows.get(&1).await.unwrap().unwrap().source(), Source::L1);

    // A page that was set was built from nothing.
    site.update(&a.rows, 1, 2).await;
    assert_eq!([fresh(a.pages.get(&1).await), fresh(a.books.get(&1).await)], [7, 7]);
    a.finish().await;
}

/// Runs the script under a heading of docs/wire-format.md on a key of the rows' cache.
async fn follow_recipe(server: &Server, heading: &str, key: &str, argument: &str) {
    let page = include_str!("../../../docs/wire-format.md");
    let (_, section) = page.split_once(&format!("### {heading}\n")).unwrap();
    let script = section.split_once("EVAL \"").unwrap().1.split_once('"').unwrap().0;
    server.run::<()>(&["EVAL", script, "1", key, "herdless:rows#0", argument]).await;
}

async fn recipe_cascades(like: Write, recipe: impl AsyncFnOnce(&Server)) {
    let site = Site::start().await;
    let builder = site.app().await;
    let peer = warm(&site, &builder).await;
    recipe(&site.server).await;
    assert_others_follow(&site, &peer, like).await;
    until_fresh(&builder.pages, 41, 2).await;
    until_fresh(&builder.books, 42, 2).await;
    builder.finish().await;
}

#[tokio::test]
async fn the_recipe_for_a_key_cascades() {
    recipe_cascades(Write::Invalidate, async |server| {
        for key in WRITTEN {
            let (entry, notice) = (format!("herdless:rows:{key}"), format!("key ops {key}"));
            follow_recipe(server, "One key", &entry, &notice).await;
        }
    })
    .await;
}

#[tokio::test]
async fn the_recipe_for_a_tag_cascades() {
    recipe_cascades(Write::Tag, async |server| {
        follow_recipe(server, "One tag", "herdless:rows#register", "shop:4").await;
    })
    .await;
}

#[tokio::test]
async fn the_recipe_for_the_whole_cache_cascades() {
    recipe_cascades(Write::Clear, async |server| {
        follow_recipe(server, "The whole cache", "herdless:rows#register", "clear ops").await;
    })
    .await;
}
