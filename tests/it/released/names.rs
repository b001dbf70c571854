//! The names that 0.1.0 gives to keys of many types.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use herdless::Cache;
use rust_decimal::Decimal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Inherited, pinned};
use crate::support::value;

/// The entry under `name` is the one that `key` reads, and the one that it invalidates.
async fn is_named<K>(redis: &Inherited, key: K, name: &str)
where
    K: Serialize + DeserializeOwned + Hash + Eq + Clone + Send + Sync + 'static,
{
    redis.store(&format!("herdless:test:{name}"), pinned::LOADED).await;
    let cache = Cache::<K, u64>::builder("test").redis(redis.link()).build().unwrap();
    cache.ready().await.unwrap();
    assert_eq!(value(cache.get_cached(&key).await), Some(1), "{name}");
    cache.invalidate(&key).await.unwrap();
    assert_eq!(redis.server.keys("herdless:test:*").await, [""; 0], "{name}");
    cache.shutdown().await;
}

#[tokio::test]
async fn numbers_and_other_scalars_keep_their_names() {
    let redis = &Inherited::start().await;
    is_named(redis, -7_i8, "-7").await;
    is_named(redis, u64::MAX, "18446744073709551615").await;
    is_named(redis, u128::MAX, "340282366920938463463374607431768211455").await;
    is_named(redis, i128::MIN, "-170141183460469231731687303715884105728").await;
    is_named(redis, true, "true").await;
    is_named(redis, 'é', "%C3%A9").await;
    is_named(redis, (), "null").await;
    is_named(redis, None::<u8>, "null").await;
    is_named(redis, Some(5), "5").await;
}

#[tokio::test]
async fn text_keeps_its_names() {
    let redis = &Inherited::start().await;
    for (key, name) in [
        ("", ""),
        ("null", "null"),
        ("user:7#a/b?c=*", "user:7#a/b?c=*"),
        ("100% {sure}", "100%25%20%7Bsure%7D"),
        ("a\n\t\0\x7f", "a%0A%09%00%7F"),
        (r#"a"b\c"#, r#"a"b\c"#),
        ("🐘", "%F0%9F%90%98"),
    ] {
        is_named(redis, key.to_owned(), name).await;
    }
    is_named(redis, Some("null".to_owned()), r#""null""#).await;
    is_named(redis, ("a\n\u{1}\"é /".to_owned(),), r#"["a\n\u0001\"%C3%A9%20/"]"#).await;
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Id(u32);

/// Its fields are not in alphabetical order.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Query {
    shop: Id,
    language: Option<String>,
    #[serde(rename = "by")]
    order: Order,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Order {
    Newest,
    Near(Id),
    Between(u8, u8),
    Price { rising: bool },
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged {
    User { id: u8 },
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(u8),
    Text(String),
}

#[tokio::test]
async fn structs_and_enums_keep_their_names() {
    let redis = &Inherited::start().await;
    is_named(redis, Id(7), "7").await;
    let query = Query { shop: Id(7), language: None, order: Order::Newest };
    is_named(redis, query, r#"%7B"shop":7,"language":null,"by":"Newest"%7D"#).await;
    is_named(redis, Order::Newest, "Newest").await;
    is_named(redis, Order::Near(Id(7)), r#"%7B"Near":7%7D"#).await;
    is_named(redis, Order::Between(1, 2), r#"%7B"Between":[1,2]%7D"#).await;
    is_named(redis, Order::Price { rising: true }, r#"%7B"Price":%7B"rising":true%7D%7D"#).await;
    is_named(redis, Tagged::User { id: 7 }, r#"%7B"type":"User","id":7%7D"#).await;
    is_named(redis, Untagged::Number(7), "7").await;
    is_named(redis, Untagged::Text("7".into()), r#""7""#).await;
}

#[tokio::test]
async fn collections_and_well_known_types_keep_their_names() {
    let redis = &Inherited::start().await;
    is_named(redis, vec![0_u8, 255], "[0,255]").await;
    is_named(redis, Vec::<u8>::new(), "[]").await;
    is_named(redis, BTreeSet::from([10, 9]), "[9,10]").await;
    is_named(redis, BTreeMap::from([(10, 'a'), (9, 'b')]), r#"%7B"9":"b","10":"a"%7D"#).await;
    is_named(redis, Uuid::from_u128(0xabc), "00000000-0000-0000-0000-000000000abc").await;
    is_named(redis, Decimal::new(1250, 2), "12.50").await;
    is_named(redis, "::1".parse::<IpAddr>().unwrap(), "::1").await;
    is_named(redis, "127.0.0.1:80".parse::<SocketAddr>().unwrap(), "127.0.0.1:80").await;
    is_named(redis, PathBuf::from("/a b/c"), "/a%20b/c").await;
    is_named(redis, Duration::from_millis(1_500), r#"%7B"secs":1,"nanos":500000000%7D"#).await;
}

/// A float that can be a key, by its bits.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
struct Float(u64);

impl From<f64> for Float {
    fn from(number: f64) -> Self {
        Self(number.to_bits())
    }
}

impl From<Float> for f64 {
    fn from(Float(bits): Float) -> Self {
        Self::from_bits(bits)
    }
}

/// Exponents above zero are left out, since 0.1.0 spells them as its serde_json does.
#[tokio::test]
async fn floats_keep_their_names() {
    let redis = &Inherited::start().await;
    for (number, name) in [
        (0.5, "0.5"),
        (-3.0, "-3.0"),
        (48.00493583415597, "48.00493583415597"),
        (1e15, "1000000000000000.0"),
        (0.00001, "0.00001"),
        (1.5e-7, "1.5e-7"),
    ] {
        is_named(redis, Float::from(number), name).await;
    }
}
