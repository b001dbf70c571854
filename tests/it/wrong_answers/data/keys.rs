//! A key has one name in Redis, whatever the build.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::Hash;

use herdless::{Cache, ErrorKind};
use ordered_float::OrderedFloat as Float;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use testbed::{Server, eventually};

use crate::support::{assert_idle, patient};

trait Key: Serialize + DeserializeOwned + Hash + Eq + Clone + Debug + Send + Sync + 'static {}
impl<K> Key for K where
    K: Serialize + DeserializeOwned + Hash + Eq + Clone + Debug + Send + Sync + 'static
{
}

async fn start<K: Key>(server: &Server) -> Cache<K, usize> {
    let cache =
        Cache::builder("test").redis(patient().open(server.url()).unwrap()).build().unwrap();
    cache.ready().await.unwrap();
    cache
}

/// A stores the key under `name`, and B reads it and hears of its invalidation.
async fn is_named<K: Key>(server: &Server, key: K, name: &str) {
    let (a, b) = (start(server).await, start::<K>(server).await);
    a.set(key.clone(), 1).await.unwrap();
    assert_eq!(server.keys("herdless:test:*").await, [format!("herdless:test:{name}")]);
    assert_eq!(*b.get_cached(&key).await.unwrap().unwrap(), 1);
    a.invalidate(&key).await.unwrap();
    eventually("B drops it", || async { b.get_cached(&key).await.unwrap().is_none() }).await;
    assert_idle([&a, &b]).await;
}

#[tokio::test]
async fn a_float_has_one_name() {
    let server = Server::start().await;
    let wide = [48.00493583415597, 1e15, 1e16, -1.5e300, 1e-5, 1e-6, -0.0].map(Float::<f64>);
    let name = "[48.00493583415597,1000000000000000.0,1e+16,-1.5e+300,0.00001,1e-6,-0.0]";
    is_named(&server, wide, name).await;
    let narrow = [0.1, 1e12, 1e13, 1e-6, 1e-7].map(Float::<f32>);
    is_named(&server, narrow, "[0.1,1000000000000.0,1e+13,0.000001,1e-7]").await;
    is_named(
        &server,
        BTreeMap::from([(Float(1e16), "1e16".to_owned())]),
        r#"%7B"1e+16":"1e16"%7D"#,
    )
    .await;
}

#[tokio::test]
async fn any_finite_float_is_a_key() {
    let (server, mut random) = (Server::start().await, fastrand::Rng::with_seed(1));
    let (a, b) = (start(&server).await, start(&server).await);
    let keys = Vec::from_iter((0..500).map(|_| (Float(random.f64() * 90.0), Float(random.f32()))));
    a.set_many(keys.iter().copied().zip(0..)).await.unwrap();
    for (row, key) in keys.iter().enumerate() {
        assert_eq!(*b.get_cached(key).await.unwrap().unwrap(), row);
    }
    let error = a.set((Float(f64::NAN), Float(0.0)), 0).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidKey);
    assert_idle([&a, &b]).await;
}

#[tokio::test]
async fn only_maps_that_keep_their_insertion_order_are_sorted() {
    #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
    struct Search {
        shops: BTreeMap<u8, u8>,
        filter: serde_json::Value,
    }
    let filter = serde_json::json!({ "z": 1e16, "a": 2 });
    let key = Search { shops: BTreeMap::from([(9, 0), (10, 0)]), filter };
    let name = r#"%7B"shops":%7B"9":0,"10":0%7D,"filter":%7B"a":2,"z":1e+16%7D%7D"#;
    is_named(&Server::start().await, key, name).await;
}
