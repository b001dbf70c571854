//! Equal keys with different names in Redis: a write to one name ends the value under the other.

use std::collections::HashSet;
use std::hash::Hash;

use futures_util::StreamExt;
use herdless::{Cache, Delivery, LoadingCache, Source};
use redis::aio::PubSub;
use rust_decimal::Decimal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use testbed::{Server, eventually};

use crate::one_load::rig::{fresh, promptly};
use crate::support::{Origin, assert_idle, ms, patient, value};

const CHANNEL: &str = "herdless:test#0";

trait Key: Serialize + DeserializeOwned + Hash + Eq + Clone + Send + Sync + 'static {}
impl<K: Serialize + DeserializeOwned + Hash + Eq + Clone + Send + Sync + 'static> Key for K {}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Before {
    shop: u32,
    id: u32,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct After {
    id: u32,
    shop: u32,
}

const BEFORE: Before = Before { shop: 4, id: 6 };
const AFTER: After = After { id: 6, shop: 4 };

/// Every key loads row 0.
struct Fleet {
    origin: Origin,
    notices: PubSub,
    server: Server,
}

impl Fleet {
    async fn start() -> Self {
        let server = Server::start().await;
        let client = redis::Client::open(server.url()).unwrap();
        let mut notices = client.get_async_pubsub().await.unwrap();
        notices.subscribe(CHANNEL).await.unwrap();
        Self { origin: Origin::default(), notices, server }
    }

    async fn instance<K: Key>(&self) -> LoadingCache<K, u64> {
        let origin = self.origin.clone();
        let builder = Cache::builder("test").redis(patient().open(self.server.url()).unwrap());
        let cache = builder.build_with_loader(move |_| origin.clone().load(0)).unwrap();
        cache.ready().await.unwrap();
        cache
    }

    /// An instance that has loaded `key`, after which the origin has moved on to version 2.
    async fn outdated<K: Key>(&self, key: &K) -> LoadingCache<K, u64> {
        let cache = self.instance().await;
        assert_eq!(fresh(cache.get(key).await), 1);
        self.origin.write(0, 2);
        cache
    }

    /// Redis is asked first, since a load by `holder` could replace the entry by itself.
    async fn assert_replaced<K: Key>(&self, holder: &LoadingCache<K, u64>, key: &K) {
        eventually("Redis loses the old value", || async {
            value(self.instance::<K>().await.get_cached(key).await) != Some(1)
        })
        .await;
        eventually("L1 keeps the new value", || async {
            let cached = holder.get(key).await.unwrap().unwrap();
            (*cached, cached.source()) == (2, Source::L1)
        })
        .await;
        assert_idle([&**holder]).await;
    }

    /// Only the writer has published, and nobody goes on deleting.
    async fn assert_quiet(mut self) {
        eventually("the deletions end", || async {
            let mark = self.server.commands().await;
            tokio::time::sleep(ms(100)).await;
            let ran = self.server.commands_since(&mark).await;
            ran.of("del") + ran.of("unlink") == 0
        })
        .await;
        self.server.run::<()>(&["PUBLISH", CHANNEL, "wake end 0"]).await;
        let mut senders = HashSet::new();
        loop {
            let message = promptly(self.notices.on_message().next()).await.unwrap();
            match message.get_payload::<String>().unwrap().split(' ').nth(1).unwrap() {
                "end" => break,
                sender => senders.insert(sender.to_owned()),
            };
        }
        assert_eq!(senders.len(), 1, "{senders:?}");
    }
}

async fn write_across_a_deploy(write: impl AsyncFnOnce(&LoadingCache<Before, u64>)) {
    let fleet = Fleet::start().await;
    let writer = fleet.instance().await;
    assert_eq!(fresh(writer.get(&BEFORE).await), 1);
    let holder = fleet.outdated(&AFTER).await;
    write(&writer).await;
    fleet.assert_replaced(&holder, &AFTER).await;
    fleet.assert_replaced(&writer, &BEFORE).await;
    fleet.assert_quiet().await;
}

#[tokio::test]
async fn an_invalidation_reaches_a_key_with_reordered_fields() {
    write_across_a_deploy(async |cache| _ = cache.invalidate(&BEFORE).await.unwrap()).await;
}

#[tokio::test]
async fn a_set_reaches_a_key_with_reordered_fields() {
    write_across_a_deploy(async |cache| _ = cache.set(BEFORE, 2).await.unwrap()).await;
}

#[tokio::test]
async fn a_reload_reaches_a_key_with_reordered_fields() {
    write_across_a_deploy(async |cache| _ = cache.reload(&BEFORE).await.unwrap()).await;
}

#[tokio::test]
async fn an_instance_invalidates_its_spelling_of_a_key_that_it_never_read() {
    let fleet = Fleet::start().await;
    fleet.outdated(&AFTER).await.shutdown().await;
    let (writer, listener) = (fleet.instance::<Before>().await, fleet.instance::<After>().await);
    assert_eq!(writer.invalidate(&BEFORE).await.unwrap(), Delivery::Confirmed);
    eventually("the listener deletes its spelling", || async {
        fleet.server.keys("herdless:test:*").await.is_empty()
    })
    .await;
    fleet.assert_replaced(&listener, &AFTER).await;
    fleet.assert_quiet().await;
}

/// Sends the recipe for one key from docs/wire-format.md, with `spelling` for its name.
async fn send_from_a_script<K: Key>(key: K, spelling: &str) {
    let fleet = Fleet::start().await;
    let holder = fleet.outdated(&key).await;
    let script = "redis.call('DEL', KEYS[1]) redis.call('PUBLISH', ARGV[1], ARGV[2])";
    let (entry, notice) = (format!("herdless:test:{spelling}"), format!("key ops {spelling}"));
    fleet.server.run::<()>(&["EVAL", script, "1", &entry, CHANNEL, &notice]).await;
    eventually("the holder deletes its spelling", || async {
        fleet.server.keys("herdless:test:*").await.is_empty()
    })
    .await;
    fleet.assert_replaced(&holder, &key).await;
    fleet.assert_quiet().await;
}

#[tokio::test]
async fn a_script_may_put_an_encoded_space_in_a_key() {
    send_from_a_script(("a".to_owned(), 6), r#"["a",%206]"#).await;
}

#[tokio::test]
async fn a_script_may_put_a_bare_space_in_a_key() {
    send_from_a_script(("a".to_owned(), 6), r#"["a", 6]"#).await;
}

#[tokio::test]
async fn a_script_may_quote_escape_or_encode_a_key_in_its_own_way() {
    for spelling in [r#""café""#, r#""caf\u00e9""#, "caf%c3%a9"] {
        send_from_a_script("café".to_owned(), spelling).await;
    }
}

fn one_and_its_equal() -> (Decimal, Decimal) {
    (Decimal::new(10, 1), Decimal::new(100, 2))
}

#[tokio::test]
async fn a_peer_invalidates_the_equal_key_that_it_holds() {
    let (fleet, (written, held)) = (Fleet::start().await, one_and_its_equal());
    let (holder, writer) = (fleet.outdated(&held).await, fleet.instance::<Decimal>().await);
    assert_eq!(writer.invalidate(&written).await.unwrap(), Delivery::Confirmed);
    eventually("the holder deletes its spelling", || async {
        fleet.server.keys("herdless:test:*").await.is_empty()
    })
    .await;
    fleet.assert_replaced(&holder, &held).await;
    fleet.assert_quiet().await;
}

#[tokio::test]
async fn a_writer_invalidates_the_equal_key_that_it_holds() {
    let (fleet, (written, held)) = (Fleet::start().await, one_and_its_equal());
    let writer = fleet.outdated(&held).await;
    assert_eq!(writer.invalidate(&written).await.unwrap(), Delivery::Confirmed);
    assert_eq!(value(writer.get(&held).await), Some(2));
    fleet.assert_replaced(&writer, &held).await;
    fleet.assert_quiet().await;
}

#[tokio::test]
async fn a_set_invalidates_the_equal_key_that_the_writer_holds() {
    let (fleet, (written, held)) = (Fleet::start().await, one_and_its_equal());
    let writer = fleet.outdated(&held).await;
    assert_eq!(writer.set(written, 2).await.unwrap(), Delivery::Confirmed);
    assert_eq!(value(writer.get(&held).await), Some(2));
    fleet.assert_replaced(&writer, &held).await;
    fleet.assert_quiet().await;
}
