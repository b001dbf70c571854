//! Standalone, Sentinel and Cluster: every feature on each, through failovers and faults.

mod cluster;
mod failover;
mod faults;
mod log;
mod switchboard;

use std::ops::Range;

use herdless::{Cache, Delivery, ErrorKind, LinkState, Redis, RedisBuilder, Source};
use testbed::{Cluster, Deployment, Sentinel, Server, Topology, eventually};

pub(crate) use self::failover::{replicate, stall_replication};
pub(crate) use self::log::Log;
pub(crate) use self::switchboard::Switchboard;
use crate::support::{Instance, Origin, assert_idle, local, patient, spawn_get, value};

/// The keys that [`exercise`] uses, which fall on all three shards of a cluster.
const KEYS: Range<u64> = 0..12;
pub(crate) const REGISTER: &str = "herdless:test#register";

pub(crate) fn connect(options: RedisBuilder, deployment: &Deployment) -> Redis {
    let urls = deployment.urls();
    match deployment.topology() {
        Topology::Standalone => options.open(&urls[0]),
        Topology::Sentinel => options.sentinel(Sentinel::SERVICE, urls),
        Topology::Cluster => options.cluster(urls),
    }
    .unwrap()
}

/// The name in Redis of a key of the cache `test`.
pub(crate) fn address(key: u64) -> String {
    format!("herdless:test:{key}")
}

pub(crate) async fn key_on(cluster: &Cluster, shard: &Server) -> u64 {
    for key in 100..200 {
        if cluster.owner(address(key)).await.port() == shard.port() {
            return key;
        }
    }
    panic!("the shard owns no key");
}

pub(crate) async fn until_link(cache: &Instance, state: LinkState) {
    let what = format!("the link is {state:?}");
    eventually(&what, || async { cache.stats().link == state }).await;
}

pub(crate) async fn until_fresh(cache: &Instance, key: u64, version: u64) {
    eventually(&format!("key {key} is fresh at version {version}"), || async {
        cache.get(&key).await.unwrap().is_some_and(|it| *it == version && !it.is_stale())
    })
    .await;
}

async fn until_replayed(cache: &Instance) {
    eventually("the link is up with nothing queued", || async {
        let stats = cache.stats();
        (stats.link, stats.queued_writes) == (LinkState::Up, 0)
    })
    .await;
}

/// A value and where it came from.
pub(crate) async fn read(cache: &Instance, key: u64) -> (u64, Source) {
    let cached = cache.get(&key).await.unwrap().unwrap();
    (*cached, cached.source())
}

/// Checks that a cache on `redis` is not ready, says why, and still answers from the origin.
pub(crate) async fn assert_refused(redis: Redis, kind: ErrorKind, cause: &str) {
    let cache = Origin::default().attach(local().redis(redis));
    let error = cache.ready().await.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?} for {cause:?}");
    assert_eq!(read(&cache, 1).await, (1, Source::Origin));
    assert_idle([&*cache]).await;
}

/// Every feature that uses Redis, on two instances that each have a link of their own.
pub(crate) async fn exercise(link: impl Fn() -> Redis) {
    let origin = Origin::default();
    let parity = |key: &u64, _: &u64| vec![["even", "odd"][*key as usize % 2].to_owned()];
    let a = origin.serve(local().redis(link()).tags(parity)).await;
    let b = origin.serve(local().redis(link()).tags(parity)).await;
    let confirmed = |delivery: Result<_, _>| assert_eq!(delivery.unwrap(), Delivery::Confirmed);
    // `a` loads what has changed, so `b` has nothing to load whenever its notice comes.
    let both_see = async |versions: &dyn Fn(u64) -> u64, loads: usize| {
        let batch = a.get_many(KEYS).await.unwrap();
        for key in KEYS {
            assert_eq!(*batch[&key], versions(key), "key {key}");
            until_fresh(&b, key, versions(key)).await;
        }
        assert_eq!(origin.loads(), loads);
    };

    origin.hold_next(usize::MAX);
    let herd: Vec<_> = (0..100).map(|n| spawn_get([&a, &b][n % 2], 0)).collect();
    let waits = || a.stats().lease_waits + b.stats().lease_waits;
    eventually("one instance waits for the other", || async { waits() == 1 }).await;
    origin.release();
    for caller in herd {
        assert_eq!(value(caller.await.unwrap()), Some(1));
    }
    assert_eq!(origin.loads(), 1);

    a.get_many(KEYS).await.unwrap();
    assert_eq!(b.get_many(KEYS).await.unwrap().len(), KEYS.count());
    both_see(&|_| 1, 12).await;

    KEYS.for_each(|key| origin.write(key, 2));
    confirmed(a.invalidate_many(KEYS).await);
    both_see(&|_| 2, 24).await;

    confirmed(a.set_many(KEYS.map(|key| (key, 3))).await);
    both_see(&|_| 3, 24).await;

    KEYS.for_each(|key| origin.write(key, 4));
    confirmed(a.invalidate_tag("odd").await);
    both_see(&|key| 3 + key % 2, 30).await;

    KEYS.for_each(|key| origin.write(key, 5));
    confirmed(a.clear().await);
    both_see(&|_| 5, 42).await;

    origin.set_failing(true);
    assert_eq!(a.reload(&0).await.unwrap_err().kind(), ErrorKind::Loader);
    origin.set_failing(false);
    origin.write(0, 6);
    assert_eq!(value(a.reload(&0).await), Some(6));
    until_fresh(&b, 0, 6).await;

    assert_idle([&*a, &*b]).await;
    for stats in [a.stats(), b.stats()] {
        assert_eq!((stats.link, stats.redis_errors), (LinkState::Up, 0), "{stats:?}");
    }
}

/// Keys that could break a protocol, a glob or a cluster's routing.
async fn exercise_odd_keys(deployment: &Deployment) {
    let cache = || -> Cache<String, usize> {
        Cache::builder("{odd} keys").redis(connect(patient(), deployment)).build().unwrap()
    };
    let (a, b) = (cache(), cache());
    let odd =
        ["", " ", "\0\u{1}\u{ff}", "ключ🔑", "{}", "}{", "a b\r\nc", "%7B", "*", "\"1\"", "1"];
    let tagged = (0..30).map(|n| format!("{{same}}{n}"));
    let keys: Vec<_> = odd.into_iter().map(String::from).chain(tagged).collect();
    a.set_many(keys.iter().cloned().zip(0..)).await.unwrap();
    b.ready().await.unwrap();
    for (number, key) in keys.iter().enumerate() {
        assert_eq!(b.get_cached(key).await.unwrap().as_deref(), Some(&number), "{key:?}");
    }
    for primary in deployment.primaries().await {
        assert!(!primary.keys("*same*").await.is_empty(), "a brace became a hash tag");
    }
    a.invalidate_many(keys.clone()).await.unwrap();
    for key in &keys {
        eventually("the notice comes", || async { b.get_cached(key).await.unwrap().is_none() })
            .await;
    }
    assert_idle([&a, &b]).await;
}

async fn everything_works_on(topology: Topology) {
    let deployment = topology.start().await;
    exercise(|| connect(patient(), &deployment)).await;
    for primary in deployment.primaries().await {
        assert!(!primary.keys("herdless:test:*").await.is_empty());
    }
    exercise_odd_keys(&deployment).await;

    let url = &deployment.urls()[0];
    let (right, wrong) = match topology {
        Topology::Standalone => {
            ("Redis::open", [patient().cluster([url]), patient().sentinel("any", [url])])
        }
        Topology::Sentinel => ("Redis::sentinel", [patient().open(url), patient().cluster([url])]),
        Topology::Cluster => {
            ("Redis::cluster", [patient().open(url), patient().sentinel("any", [url])])
        }
    };
    for redis in wrong {
        assert_refused(redis.unwrap(), ErrorKind::RedisUnsupported, right).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn everything_works_on_one_server() {
    everything_works_on(Topology::Standalone).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn everything_works_under_sentinel() {
    everything_works_on(Topology::Sentinel).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn everything_works_on_a_cluster() {
    everything_works_on(Topology::Cluster).await;
}
