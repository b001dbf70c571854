//! Bytes in Redis and on the channel that no instance would have written.

use std::sync::atomic::{AtomicUsize, Ordering};

use herdless::codec::{Bincode, Json, MessagePack, Raw};
use herdless::{BoxError, Codec, Source};
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use testbed::{Server, eventually};

use super::{Tree, Value, read, start, store, stored, with};
use crate::support::{Origin, assert_idle, shared, value};

#[tokio::test]
async fn bytes_cut_short_and_foreign_values_are_counted_misses_and_get_replaced() {
    let (server, origin) = (Server::start().await, Origin::default());
    let a = origin.serve(shared(&server.url()).tags(|_, _| vec!["tag".into()])).await;
    a.set(1, 5).await.unwrap();
    let entry = stored(&server).await;
    for len in 0..entry.len() {
        store(&server, &format!("herdless:test:{}", 100 + len), &entry[..len]).await;
    }
    store(&server, "herdless:test:97", &[&entry[..], b"!"].concat()).await;
    server.run::<()>(&["RPUSH", "herdless:test:98", "a list"]).await;
    server.run::<()>(&["HSET", "herdless:test:99", "a", "hash"]).await;

    let keys = 97..100 + entry.len() as u64;
    let b = origin.serve(shared(&server.url())).await;
    for (cache, source) in [(&a, Source::Origin), (&b, Source::L2)] {
        let page = cache.get_many(keys.clone()).await.unwrap();
        assert!(keys.clone().all(|key| (*page[&key], page[&key].source()) == (1, source)));
    }
    assert_eq!(a.stats().decode_failures, keys.count() as u64);
    assert_idle([&*a, &*b]).await;
}

#[tokio::test]
async fn no_damaged_byte_of_an_entry_fails_a_read() {
    let (server, origin) = (Server::start().await, Origin::default());
    let a = origin.serve(shared(&server.url()).tags(|_, _| vec!["tag".into()])).await;
    a.set(1, 1).await.unwrap();
    let (entry, mut damaged) = (stored(&server).await, redis::cmd("MSET"));
    let mut keys = 100..100;
    // The last byte is the value, and one that is changed into another value cannot be told.
    for at in 0..entry.len() - 1 {
        for byte in [0, 1, 0x7f, 0x80, 0xff] {
            let mut bytes = entry.clone();
            bytes[at] = byte;
            damaged.arg(format!("herdless:test:{}", keys.end)).arg(bytes);
            keys.end += 1;
        }
    }
    server.query::<()>(&damaged).await.unwrap();
    let page = a.get_many(keys.clone()).await.unwrap();
    assert!(keys.into_iter().all(|key| *page[&key] == 1));
    assert_idle([&*a]).await;
}

/// Writes any bytes under another codec's id.
struct Forger(u16);

impl Codec<Vec<u8>> for Forger {
    fn id(&self) -> u16 {
        self.0
    }

    fn encode(&self, value: &Vec<u8>, out: &mut Vec<u8>) -> Result<(), BoxError> {
        Raw.encode(value, out)
    }

    fn decode(&self, bytes: &[u8]) -> Result<Vec<u8>, BoxError> {
        Raw.decode(bytes)
    }
}

async fn are_misses<V: Value>(server: &Server, codec: impl Codec<V>, row: V, bad: &[Vec<u8>]) {
    let forger = start(with(server, Forger(codec.id()))).await;
    forger.set_many((0..).zip(bad.to_vec())).await.unwrap();
    let reader = start(with(server, codec)).await;
    for key in 0..bad.len() as u64 {
        assert_eq!(read(&reader, key, &row).await, (row.clone(), Source::Origin));
    }
    assert_eq!(reader.stats().decode_failures, bad.len() as u64);
    assert_idle([&forger]).await;
    assert_idle([&reader]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn deep_nesting_is_a_miss_and_not_a_stack_overflow() {
    let server = Server::start().await;
    let deep = |level: &[u8]| level.repeat(200_000);
    let bad = [deep(b"\x81\xa5Boxed"), deep(b"\x81\x02"), deep(b"\x81\xa4List\x91")];
    are_misses(&server, MessagePack, Tree::Leaf, &bad).await;
    let bad = [deep(b"\x91"), deep(b"\x81\xa1a")];
    are_misses(&server, MessagePack, serde_json::Value::Null, &bad).await;
    are_misses(&server, Json, Tree::Leaf, &[deep(b"{\"Boxed\":"), deep(b"{\"List\":[")]).await;
    are_misses(&server, Bincode, Tree::Leaf, &[deep(b"\x02"), deep(b"\x03\x01")]).await;

    // This type recurses without reading a byte.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);
    are_misses(&server, MessagePack, Chain(None), &[b"1".to_vec()]).await;
    are_misses(&server, Json, Chain(None), &[b"1".to_vec()]).await;
}

/// The elements for which [`Trusting`] would have reserved room.
static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// A list of lists that believes every length.
#[derive(Clone, Debug, PartialEq, Serialize)]
struct Trusting([u8; 0]);

impl<'de> Deserialize<'de> for Trusting {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        reader.deserialize_seq(Self([]))
    }
}

impl<'de> Visitor<'de> for Trusting {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Self, A::Error> {
        RESERVED.fetch_add(elements.size_hint().unwrap_or(0), Ordering::Relaxed);
        while elements.next_element::<Self>()?.is_some() {}
        Ok(self)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_length_that_lies_is_a_miss_and_reserves_nothing() {
    let server = Server::start().await;
    let huge = b"\xfd\xff\xff\xff\xff\xff\xff\xff\x0f".to_vec();
    let bad = [b"\xdd\xff\xff\xff\xff".to_vec(), b"\xdc\x0f\xff".repeat(100)];
    are_misses(&server, MessagePack, Trusting([]), &bad).await;
    are_misses(&server, Bincode, Trusting([]), &[huge.clone(), b"\xfb\xff\x0f".repeat(100)]).await;
    assert!(RESERVED.load(Ordering::Relaxed) < 10_000);

    are_misses(&server, MessagePack, String::new(), &[b"\xdb\xff\xff\xff\xff".to_vec()]).await;
    are_misses(&server, Bincode, String::new(), std::slice::from_ref(&huge)).await;
    // Elements of no size would never run out.
    are_misses(&server, Bincode, vec![()], &[huge]).await;
}

#[tokio::test]
async fn arbitrary_messages_on_the_channel_do_no_harm() {
    let (server, origin) = (Server::start().await, Origin::default());
    let a = origin.serve(shared(&server.url())).await;
    let b = origin.serve(shared(&server.url())).await;
    let mut random = fastrand::Rng::with_seed(4);
    let deep = [b"key x ", &b"[".repeat(500_000)[..]].concat();
    let starts: [&[u8]; 7] =
        [b"", b"key ", b"key x ", b"wake x %", b"tag x ", b"tag x 1 ", b"clear "];
    let noise = (0..140).map(|n| {
        let tail = Vec::from_iter((0..n / 7).map(|_| random.u8(..)));
        [starts[n % 7], &tail].concat()
    });
    for message in noise.chain([deep]) {
        server
            .query::<()>(redis::cmd("PUBLISH").arg("herdless:test#0").arg(message))
            .await
            .unwrap();
        assert_eq!(value(a.get(&1).await), Some(1));
    }
    origin.write(1, 2);
    b.invalidate(&1).await.unwrap();
    eventually("A still hears notices", || async { value(a.get(&1).await) == Some(2) }).await;
    assert_idle([&*a, &*b]).await;
}
