//! An instance that heard a write never takes the old value back, even once the writer has gone.

use herdless::{Delivery, LinkState};
use testbed::eventually;

use crate::one_load::rig::{Options, Pair, fresh, until_down, until_heard};
use crate::support::{Instance, shared, value};

/// The listener held the first key, has also read the second since the write, and never read the
/// third.
const KEYS: [u64; 3] = [1, 2, 3];

fn tagged(options: Options) -> Options {
    options.tags(|_, _| vec!["all".into()])
}

async fn lose_a_write_that_was_heard(write: impl AsyncFnOnce(&Instance) -> Delivery) {
    let pair = Pair::with(tagged).await;
    let Pair { a: listener, b: writer, origin, relay, server } = &pair;
    writer.get_many(KEYS).await.unwrap();
    listener.get_many([1, 2]).await.unwrap();
    server.save_snapshot().await;
    KEYS.into_iter().for_each(|key| origin.write(key, 2));
    assert_eq!(write(writer).await, Delivery::Confirmed);
    until_heard(writer, listener).await;
    assert_eq!(fresh(listener.get(&2).await), 2);
    assert!(writer.shutdown().await.is_clean());

    relay.all().disconnect();
    until_down(listener).await;
    server.restart_from_snapshot().await;
    assert_eq!(server.keys("herdless:test:?").await.len(), 3, "the old values are back in Redis");
    relay.all().restore();
    // `get_cached` loads nothing, so no new value in L1 can hide an old one in Redis.
    eventually("the listener is back", || async {
        let stats = listener.stats();
        for key in KEYS {
            assert_ne!(value(listener.get_cached(&key).await), Some(1), "key {key}");
        }
        stats.link == LinkState::Up && stats.queued_writes == 0
    })
    .await;

    eventually("Redis has the write again", || async {
        let newcomer = origin.serve(tagged(shared(&server.url()))).await;
        newcomer.get_many(KEYS).await.unwrap().values().all(|version| **version == 2)
    })
    .await;
    for key in KEYS {
        assert_eq!(value(listener.get(&key).await), Some(2), "key {key}");
    }
    pair.finish().await;
}

#[tokio::test]
async fn an_invalidation_that_was_heard_survives_a_rollback() {
    lose_a_write_that_was_heard(async |cache| cache.invalidate_many(KEYS).await.unwrap()).await;
}

#[tokio::test]
async fn a_set_that_was_heard_survives_a_rollback() {
    let entries = KEYS.map(|key| (key, 2));
    lose_a_write_that_was_heard(async |cache| cache.set_many(entries).await.unwrap()).await;
}

#[tokio::test]
async fn a_reload_that_was_heard_survives_a_rollback() {
    lose_a_write_that_was_heard(async |cache| {
        for key in KEYS {
            cache.reload(&key).await.unwrap();
        }
        Delivery::Confirmed
    })
    .await;
}

#[tokio::test]
async fn a_tag_invalidation_that_was_heard_survives_a_rollback() {
    lose_a_write_that_was_heard(async |cache| cache.invalidate_tag("all").await.unwrap()).await;
}

#[tokio::test]
async fn a_clear_that_was_heard_survives_a_rollback() {
    lose_a_write_that_was_heard(async |cache| cache.clear().await.unwrap()).await;
}
