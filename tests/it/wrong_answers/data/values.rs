//! A value reaches other instances as it was written, or not at all.

use std::borrow::Cow;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::fmt::Debug;
use std::io;
use std::time::{Duration, SystemTime};

use herdless::codec::{Bincode, Json, MessagePack};
use herdless::{BoxError, Cache, Codec, ErrorKind, Source};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use testbed::Server;
use uuid::Uuid;

use crate::support::{assert_idle, patient};

const SECRET: &str = "hunter2";

trait Value: Clone + Debug + Send + Sync + 'static {}
impl<V: Clone + Debug + Send + Sync + 'static> Value for V {}

async fn start<V: Value>(server: &Server, codec: impl Codec<V>) -> Cache<u64, V> {
    let redis = patient().open(server.url()).unwrap();
    let cache = Cache::builder("test").redis_with_codec(redis, codec).schema_version(1);
    let cache = cache.build().unwrap();
    cache.ready().await.unwrap();
    cache
}

/// What B reads after A has set `row`.
async fn shared<V: Value>(server: &Server, codec: impl Codec<V> + Copy, row: V) -> V {
    let (a, b) = (start(server, codec).await, start(server, codec).await);
    a.set(1, row).await.unwrap();
    let copy = V::clone(&b.get_cached(&1).await.unwrap().unwrap());
    a.invalidate(&1).await.unwrap();
    assert_idle([&a, &b]).await;
    copy
}

/// `set` fails and names `cause`, and each instance gets the true value from its own load.
async fn refused<V: Value>(server: &Server, codec: impl Codec<V> + Copy, row: V, cause: &str) {
    let (a, b) = (start(server, codec).await, start(server, codec).await);
    let error = a.set(1, row.clone()).await.unwrap_err();
    let told = error.to_string();
    assert_eq!(error.kind(), ErrorKind::InvalidValue);
    assert!(told.contains(cause) && !told.contains(SECRET), "{row:?}: {told}");
    for cache in [&a, &b] {
        let loaded = row.clone();
        let found = cache.get_with(&1, || async { io::Result::Ok(Some(loaded)) }).await;
        let found = found.unwrap().unwrap();
        assert_eq!((format!("{:?}", *found), found.source()), (format!("{row:?}"), Source::Origin));
        assert_idle([cache]).await;
    }
    assert_eq!(b.stats().encode_failures, 1);
    assert!(server.keys("herdless:test:*").await.is_empty());
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Row<T> {
    id: u8,
    cell: T,
}

fn row<T>(cell: T) -> Row<T> {
    Row { id: 1, cell }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Either<A, B> {
    First(A),
    Second(B),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flat<T> {
    #[serde(flatten)]
    inner: T,
}

#[tokio::test]
async fn an_untagged_variant_never_comes_back_as_another() {
    let server = &Server::start().await;
    // serde cannot read a `u128` into an untagged enum, from any format.
    let whole = Either::<u128, String>::First(5);
    refused(server, MessagePack, whole.clone(), "untagged").await;
    refused(server, MessagePack, row(vec![whole.clone()]), "`cell`").await;
    refused(server, Json, whole, "untagged enum Either").await;
    refused(server, Json, row(Either::<u8, u64>::Second(5)), "`cell`").await;
    refused(server, Json, Either::<String, String>::Second(SECRET.into()), "variant").await;
    let text = Either::<u128, String>::Second("5".into());
    assert_eq!(shared(server, MessagePack, text.clone()).await, text);
}

#[tokio::test]
async fn a_value_that_cannot_be_read_back_is_refused_with_the_cause() {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Big { number: u128 },
    }
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Login {
        #[serde(skip_serializing)]
        #[allow(dead_code)]
        password: String,
    }
    let server = &Server::start().await;
    let raw = RawValue::from_string(format!("[ {SECRET:?} ]")).unwrap();
    refused(server, MessagePack, raw.clone(), "expected any valid JSON value").await;
    assert_eq!(shared(server, Json, raw.clone()).await.get(), raw.get());
    refused(server, MessagePack, Tagged::Big { number: 5 }, "u128 is not supported").await;
    refused(server, Json, Flat { inner: row(5_i128) }, "i128 is not supported").await;
    let login = Login { password: SECRET.into() };
    refused(server, MessagePack, login, "missing field `password`").await;
    refused(server, Json, f64::INFINITY, "expected f64").await;
    refused(server, Bincode, json!(SECRET), "cannot read back").await;
}

#[tokio::test]
async fn a_value_that_would_be_altered_is_refused_and_the_field_is_named() {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Computed {
        #[serde(skip_deserializing)]
        total: u8,
    }
    let server = &Server::start().await;
    refused(server, MessagePack, Some(None::<u8>), "`Some(None)`").await;
    refused(server, MessagePack, row(Some(())), "`cell`").await;
    refused(server, MessagePack, row(Some(json!(null))), "`cell`").await;
    refused(server, Json, HashMap::from([(SECRET.to_owned(), Some(None::<u8>))]), "changed").await;
    refused(server, Json, row(Some(f64::NAN)), "`cell`").await;
    refused(server, Json, row(vec![Computed { total: 7 }]), "`total`").await;
    assert_eq!(shared(server, Bincode, row(Some(None::<u8>))).await, row(Some(None)));
}

#[tokio::test]
async fn a_custom_codec_must_read_what_it_writes() {
    #[derive(Clone, Copy)]
    struct OneWay;
    impl Codec<String> for OneWay {
        fn id(&self) -> u16 {
            256
        }
        fn encode(&self, value: &String, out: &mut Vec<u8>) -> Result<(), BoxError> {
            out.extend(value.bytes());
            Ok(())
        }
        fn decode(&self, bytes: &[u8]) -> Result<String, BoxError> {
            Err(String::from_utf8_lossy(bytes).into())
        }
    }
    refused(&Server::start().await, OneWay, SECRET.to_owned(), "cannot read back").await;
}

/// Written as one string, in an order that differs from one copy to the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
struct Letters(HashSet<char>);

impl From<String> for Letters {
    fn from(text: String) -> Self {
        Self(text.chars().collect())
    }
}

impl From<Letters> for String {
    fn from(letters: Letters) -> Self {
        letters.0.into_iter().collect()
    }
}

#[tokio::test]
async fn ordinary_values_are_not_refused() {
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
    struct Attributes {
        #[serde(skip)]
        memo: u8,
        #[serde(skip_serializing)]
        legacy: Option<String>,
        #[serde(default, alias = "labels", skip_serializing_if = "Vec::is_empty")]
        tags: Vec<String>,
    }
    let server = &Server::start().await;
    let sets: HashMap<String, HashSet<u32>> =
        (0..50).map(|size| (size.to_string(), (0..size).collect())).collect();
    let ordinary = (
        Flat { inner: sets },
        (Decimal::new(100, 2), Uuid::from_u128(7), SystemTime::now(), Duration::MAX, u128::MAX),
        json!({ "z": [1, -2, 0.1, null], "a": {} }),
        Attributes::default(),
        Letters::from("abcdefgh".to_owned()),
    );
    assert_eq!(shared(server, MessagePack, ordinary.clone()).await, ordinary);
    assert_eq!(shared(server, Json, ordinary.clone()).await, ordinary);
    refused(server, Json, (ordinary.4, Some(None::<u8>)), "changed").await;

    let heap = BinaryHeap::from_iter(0..100);
    assert_eq!(shared(server, Bincode, heap).await.into_sorted_vec(), Vec::from_iter(0..100));
    assert_eq!(shared(server, MessagePack, Cow::Borrowed("text")).await, "text");
    let (nan, zero) = shared(server, MessagePack, (Some(f64::NAN), -0.0_f32)).await;
    assert!(nan.unwrap().is_nan() && zero.is_sign_negative());
    assert!(shared(server, Json, -0.0_f64).await.is_sign_negative());
}
