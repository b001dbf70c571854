//! Two caches of one name on one link must agree on their types.

use herdless::{Cache, Error, ErrorKind, Redis};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use testbed::Server;

use crate::support::patient;

#[derive(Debug, Serialize, Deserialize)]
struct Metres(u64);

#[derive(Debug, Serialize, Deserialize)]
struct Feet(u64);

fn build<V>(redis: &Redis, name: &str) -> Result<Cache<u64, V>, Error>
where
    V: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    Cache::builder(name).redis(redis.clone()).build()
}

fn assert_names(error: &Error, words: [&str; 3]) {
    assert_eq!(error.kind(), ErrorKind::InvalidOption);
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[tokio::test]
async fn a_second_type_under_one_name_is_refused_and_both_are_named() {
    let server = Server::start().await;
    let redis = patient().open(server.url()).unwrap();
    let first = build::<Metres>(&redis, "heights").unwrap();
    assert_names(&build::<Feet>(&redis, "heights").unwrap_err(), ["heights", "Metres", "Feet"]);
    let other_key = Cache::<String, Metres>::builder("heights").redis(redis.clone()).build();
    assert_names(&other_key.unwrap_err(), ["heights", "u64", "String"]);

    build::<Feet>(&redis, "depths").unwrap();
    let twin = build::<Metres>(&redis, "heights").unwrap();
    first.set(1, Metres(5)).await.unwrap();
    assert_eq!(twin.get_cached(&1).await.unwrap().unwrap().0, 5);
    drop(first);
    assert_names(&build::<Feet>(&redis, "heights").unwrap_err(), ["heights", "Metres", "Feet"]);
}

#[tokio::test]
async fn a_name_is_free_once_its_cache_is_dropped_or_shut_down() {
    let server = Server::start().await;
    let redis = patient().open(server.url()).unwrap();
    let dropped = build::<Metres>(&redis, "heights").unwrap();
    dropped.ready().await.unwrap();
    drop(dropped);
    let stopped = build::<Feet>(&redis, "heights").unwrap();
    stopped.ready().await.unwrap();
    let _ = stopped.shutdown().await;
    build::<Metres>(&redis, "heights").unwrap().ready().await.unwrap();
}
