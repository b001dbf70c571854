//! Values and keys through Redis: codecs, compression, limits and rolling deploys.

mod bad_bytes;
mod large;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;

use herdless::codec::{Bincode, Json, MessagePack, Raw};
use herdless::{BoxError, Builder, Cache, Codec, ErrorKind, Source};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use testbed::{Server, eventually};
use uuid::Uuid;

use crate::support::{Origin, assert_idle, patient, shared, value};

const ENTRY: &str = "herdless:test:1";

trait Value: Clone + Debug + PartialEq + Send + Sync + 'static {}
impl<V: Clone + Debug + PartialEq + Send + Sync + 'static> Value for V {}

fn with<V: Value>(server: &Server, codec: impl Codec<V>) -> Builder<u64, V> {
    let redis = patient().open(server.url()).unwrap();
    Cache::builder("test").redis_with_codec(redis, codec).schema_version(1)
}

async fn start<V: Value>(builder: Builder<u64, V>) -> Cache<u64, V> {
    let cache = builder.build().unwrap();
    cache.ready().await.unwrap();
    cache
}

/// Reads a key, with an origin that has `row`.
async fn read<V: Value>(cache: &Cache<u64, V>, key: u64, row: &V) -> (V, Source) {
    let row = row.clone();
    let found = cache.get_with(&key, || async { io::Result::Ok(Some(row)) }).await;
    let found = found.unwrap().unwrap();
    (V::clone(&found), found.source())
}

async fn stored(server: &Server) -> Vec<u8> {
    server.run(&["GET", ENTRY]).await
}

async fn store(server: &Server, key: &str, bytes: &[u8]) {
    server.query::<()>(redis::cmd("SET").arg(key).arg(bytes)).await.unwrap();
}

/// A loads the value and B copies it, with and without compression.
async fn crosses<V: Value>(server: &Server, codec: impl Codec<V> + Copy, row: V) {
    for threshold in [usize::MAX, 0] {
        server.run::<()>(&["DEL", ENTRY]).await;
        let a = start(with(server, codec).compress_above(threshold)).await;
        let b = start(with(server, codec)).await;
        assert_eq!(read(&a, 1, &row).await, (row.clone(), Source::Origin));
        assert_eq!(read(&b, 1, &row).await, (row.clone(), Source::L2));
        assert_idle([&a, &b]).await;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    id: Uuid,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    #[serde(flatten)]
    price: Price,
    payments: Vec<Payment>,
    references: Vec<Reference>,
    extra: serde_json::Value,
    big: u128,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Price {
    amount: Decimal,
    list: Uuid,
    rate: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Payment {
    Cash,
    Card { token: Uuid },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Reference {
    Number(u64),
    Address(std::net::IpAddr),
    Text(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Text(String),
    Boxed(Box<Tree>),
    List(Vec<Tree>),
    Pair(char, Option<i128>),
    Named { by_id: BTreeMap<u32, Tree> },
}

#[tokio::test]
async fn awkward_serde_types_cross_with_one_load() {
    let (server, id) = (Server::start().await, Uuid::from_u128(0x1234_5678_9abc_def0 << 40));
    let order = Order {
        id,
        note: None,
        price: Price { amount: Decimal::new(1999, 2), list: id, rate: 0.1 + 0.2 },
        payments: vec![Payment::Cash, Payment::Card { token: id }],
        references: vec![
            Reference::Number(u64::MAX),
            Reference::Address([127, 0, 0, 1].into()),
            Reference::Text("é".repeat(300)),
        ],
        extra: serde_json::json!({ "a": [1, -2, 3.5, null, { "b": true }] }),
        big: u64::MAX.into(),
    };
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Wide(u128, Order);
    crosses(&server, MessagePack, Wide(u128::MAX, order.clone())).await;
    crosses(&server, Json, Wide(u128::MAX, order)).await;
}

#[tokio::test]
async fn every_codec_carries_every_shape() {
    let server = Server::start().await;
    let named = Tree::Named { by_id: BTreeMap::from([(7, Tree::Pair('é', Some(i128::MIN)))]) };
    let deep = (0..100).fold(named, |tree, _| Tree::Boxed(Box::new(tree)));
    let wide = Tree::List(vec![Tree::Leaf; 10_000]);
    let tree = Tree::List(vec![deep, wide, Tree::Text("ab".repeat(500))]);
    crosses(&server, MessagePack, tree.clone()).await;
    crosses(&server, Json, tree.clone()).await;
    crosses(&server, Bincode, tree).await;
    // A value that encodes as nil, or as nothing, is not an absence.
    crosses(&server, MessagePack, None::<u8>).await;
    crosses(&server, Bincode, ()).await;
    crosses(&server, Raw, Vec::new()).await;
    crosses(&server, Raw, Vec::from_iter((0..=255).cycle().take(5_000))).await;
}

#[tokio::test]
async fn bincode_needs_a_schema_version() {
    let redis = patient().open(Server::start().await.url()).unwrap();
    let error = Cache::<u64, u64>::builder("test").redis_with_codec(redis, Bincode).build();
    let error = error.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidOption);
    assert!(error.to_string().contains("schema_version"));
}

#[tokio::test]
async fn compression_is_used_only_above_the_threshold_and_where_it_helps() {
    let server = Server::start().await;
    let a = start(with(&server, Raw).compress_above(1_000)).await;
    let mut random = fastrand::Rng::with_seed(1);
    let noise = Vec::from_iter((0..5_000).map(|_| random.u8(..)));
    for (row, shrinks) in [(vec![7; 1_000], false), (vec![7; 1_001], true), (noise, false)] {
        a.set(1, row.clone()).await.unwrap();
        assert_eq!(stored(&server).await.ends_with(&row), !shrinks);
    }
    // As dense as LZ4 gets.
    crosses(&server, Raw, vec![0_u8; 4 << 20]).await;
    assert_idle([&a]).await;
}

#[tokio::test]
async fn the_size_limit_holds_for_the_decompressed_value() {
    let server = Server::start().await;
    for threshold in [0, usize::MAX] {
        let roomy = start(with(&server, Raw).compress_above(threshold)).await;
        roomy.set_many([(1, vec![0; 1_001]), (2, vec![0; 1_000])]).await.unwrap();
        let tight = start(with(&server, Raw).compress_above(0).max_value_size(1_000)).await;
        assert_eq!(read(&tight, 1, &vec![1]).await, (vec![1], Source::Origin));
        assert_eq!(read(&tight, 2, &vec![1]).await, (vec![0; 1_000], Source::L2));
        assert_eq!(tight.stats().decode_failures, 1);
        assert_eq!(tight.set(3, vec![0; 1_001]).await.unwrap_err().kind(), ErrorKind::InvalidValue);
        assert_idle([&roomy, &tight]).await;
    }
}

/// Text, of which some cannot be written or read.
#[derive(Clone, Copy)]
struct Touchy;

impl Codec<String> for Touchy {
    fn id(&self) -> u16 {
        256
    }

    fn encode(&self, value: &String, out: &mut Vec<u8>) -> Result<(), BoxError> {
        assert_ne!(value, "panic to write");
        out.extend(value.bytes());
        if value == "refuse" { Err("refused".into()) } else { Ok(()) }
    }

    fn decode(&self, bytes: &[u8]) -> Result<String, BoxError> {
        assert_ne!(bytes, b"panic to read");
        Ok(str::from_utf8(bytes)?.to_owned())
    }
}

#[tokio::test]
async fn a_value_that_redis_cannot_take_fails_a_set_but_reaches_a_loaders_callers() {
    let server = Server::start().await;
    let tags = |_: &u64, row: &String| vec![String::new(); if row == "tags" { 70_000 } else { 0 }];
    let a = start(with(&server, Touchy).max_value_size(100).tags(tags)).await;
    let b = start(with(&server, Touchy)).await;
    for (row, kind) in [
        ("x".repeat(101), ErrorKind::InvalidValue),
        ("refuse".to_owned(), ErrorKind::InvalidValue),
        ("tags".to_owned(), ErrorKind::InvalidValue),
        ("panic to write".to_owned(), ErrorKind::Panicked),
    ] {
        a.set(1, "old".to_owned()).await.unwrap();
        b.get_cached(&1).await.unwrap().unwrap();
        assert_eq!(a.set(1, row.clone()).await.unwrap_err().kind(), kind);
        assert!(a.get_cached(&1).await.unwrap().is_none());
        eventually("B drops it", || async { b.get_cached(&1).await.unwrap().is_none() }).await;

        assert_eq!(read(&a, 1, &row).await, (row.clone(), Source::Origin));
        assert!(server.keys(ENTRY).await.is_empty());
    }
    assert_eq!(a.stats().encode_failures, 4);

    let unreadable = a.set(2, "panic to read".to_owned()).await;
    assert_eq!(unreadable.unwrap_err().kind(), ErrorKind::Panicked);
    a.set(2, "panic to rea_".to_owned()).await.unwrap();
    let mut entry: Vec<u8> = server.run(&["GET", "herdless:test:2"]).await;
    *entry.last_mut().unwrap() = b'd';
    store(&server, "herdless:test:2", &entry).await;
    assert_eq!(read(&b, 2, &"new".to_owned()).await, ("new".to_owned(), Source::Origin));
    assert_eq!(b.stats().decode_failures, 1);
    assert_idle([&a, &b]).await;
}

#[tokio::test]
async fn the_default_codec_survives_a_changed_struct_or_counts_a_miss() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Old {
        width: u32,
        height: u32,
        gone: bool,
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct New {
        height: u32,
        added: Option<u32>,
        width: u32,
    }
    let server = Server::start().await;
    let (old, new) = (with(&server, MessagePack), with(&server, MessagePack));
    let (old, new) = (start(old).await, start(new).await);
    let old_row = Old { width: 1, height: 2, gone: true };
    let new_row = New { height: 2, added: None, width: 1 };
    read(&old, 1, &old_row).await;
    assert_eq!(read(&new, 1, &new_row).await, (new_row.clone(), Source::L2));
    read(&new, 2, &new_row).await;
    assert_eq!(read(&old, 2, &old_row).await, (old_row, Source::Origin));
    assert_eq!((old.stats().decode_failures, new.stats().decode_failures), (1, 0));
    assert_idle([&old]).await;
    assert_idle([&new]).await;
}

#[tokio::test]
async fn in_a_rolling_deploy_the_newer_version_keeps_the_entry_and_writes_reach_both() {
    let server = Server::start().await;
    type Options = fn(&Server) -> Builder<u64, u64>;
    let deploys: [(Options, Options); 3] = [
        (|server| with(server, Bincode), |server| with(server, Bincode).schema_version(2)),
        (|server| with(server, MessagePack), |server| with(server, Json)),
        (|server| with(server, Bincode), |server| with(server, MessagePack).schema_version(2)),
    ];
    for (old, new) in deploys {
        server.run::<()>(&["FLUSHALL"]).await;
        let launch =
            async |options: Options| start(options(&server).tags(|_, _| vec!["t".into()])).await;
        // Each version's origin gives rows that only it may see.
        let (old_row, new_row) = (100, 200);
        let (a, b) = (launch(old).await, launch(new).await);
        assert_eq!(read(&a, 1, &old_row).await, (old_row, Source::Origin));
        assert_eq!(read(&b, 1, &new_row).await, (new_row, Source::Origin));
        let entry = stored(&server).await;
        let (c, d) = (launch(old).await, launch(new).await);
        assert_eq!(read(&c, 1, &old_row).await, (old_row, Source::Origin));
        assert_eq!(read(&c, 1, &old_row).await, (old_row, Source::L1));
        assert_eq!(read(&d, 1, &new_row).await, (new_row, Source::L2));
        assert_eq!(stored(&server).await, entry);

        for (writer, reader) in [(&a, &b), (&b, &a)] {
            for write in 0..4 {
                read(reader, 1, &0).await;
                match write {
                    0 => writer.set(1, 7).await,
                    1 => writer.invalidate(&1).await,
                    2 => writer.invalidate_tag("t").await,
                    _ => writer.clear().await,
                }
                .unwrap();
                let gone = || async { reader.get_cached(&1).await.unwrap().is_none() };
                eventually("the other version drops its value", gone).await;
            }
        }
        assert_idle([&a, &b, &c, &d]).await;
    }
}

#[tokio::test]
async fn a_newer_format_is_left_alone_and_still_invalidated() {
    let (server, origin) = (Server::start().await, Origin::default());
    let a = origin.serve(shared(&server.url())).await;
    store(&server, ENTRY, b"\xffhl\x02 from the future").await;
    assert_eq!(value(a.get(&1).await), Some(1));
    assert_eq!(stored(&server).await, b"\xffhl\x02 from the future");
    a.invalidate(&1).await.unwrap();
    assert!(server.keys(ENTRY).await.is_empty());
    assert_idle([&*a]).await;
}

#[tokio::test]
async fn any_text_is_a_key_of_its_own() {
    let server = Server::start().await;
    let build =
        || Cache::<String, usize>::builder("test").redis(patient().open(server.url()).unwrap());
    let (a, b) = (build().build().unwrap(), build().build().unwrap());
    let keys =
        ["", " ", "%20", "a", "\"a\"", "42", "null", "{a}", "a b\r\n", "\0", "é", "#register"];
    a.set_many(keys.map(str::to_owned).into_iter().zip(0..)).await.unwrap();
    for (row, key) in keys.into_iter().enumerate() {
        assert_eq!(*b.get_cached(key).await.unwrap().unwrap(), row);
        a.invalidate(key).await.unwrap();
        eventually("B drops it", || async { b.get_cached(key).await.unwrap().is_none() }).await;
    }
    assert_eq!(a.set("x".repeat(5_000), 0).await.unwrap_err().kind(), ErrorKind::InvalidKey);
    assert_idle([&a, &b]).await;
}
