//! Bad input gets an error that names the cause, and gives no secret away.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use herdless::{Builder, Cache, Credentials, Delivery, Error, ErrorKind, Redis, Retry, Source};
use serde::{Deserialize, Serialize, Serializer};
use testbed::{Server, eventually};

use crate::one_load::rig::{FOREVER, Pair, until_no_entries};
use crate::support::{assert_idle, local, ms, patient, value};

const SECRET: &str = "hunter2";

/// It cannot be encoded if it is empty.
#[derive(Debug, PartialEq, Deserialize)]
struct Text(String);

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.is_empty() {
            true => Err(serde::ser::Error::custom("it is empty")),
            false => serializer.serialize_str(&self.0),
        }
    }
}

fn texts(url: &str) -> Builder<String, Text> {
    Cache::builder("test").redis(patient().open(url).unwrap()).lease(FOREVER)
}

async fn load(text: String) -> io::Result<Option<Text>> {
    Ok(Some(Text(text)))
}

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error} does not say {words}");
}

#[test]
fn a_bad_option_is_named() {
    let options = [
        ("name", Cache::builder("")),
        ("name", Cache::builder("n".repeat(257))),
        ("ttl", local().ttl(ms(0))),
        ("l1_ttl", local().l1_ttl(ms(0))),
        ("jitter", local().jitter(1.0)),
        ("jitter", local().jitter(-0.1)),
        ("jitter", local().jitter(f64::NAN)),
        ("max_capacity", local().max_capacity(0)),
        ("negative_capacity", local().negative_capacity(0)),
        ("load_timeout", local().load_timeout(ms(0))),
        ("max_concurrent_loads", local().max_concurrent_loads(0)),
        ("max_batch_size", local().max_batch_size(0)),
        ("stale_while_revalidate", local().strict().stale_while_revalidate(ms(1))),
        ("fallback", local().strict().fallback(|_, _| None)),
        ("retry", local().retry(Retry::new(1, ms(1)))),
        ("lease", local().lease(ms(49))),
        ("lease", local().lease(Duration::MAX)),
        ("max_key_size", local().max_key_size(0)),
        ("max_value_size", local().max_value_size(usize::MAX)),
        ("max_queued_writes", local().max_queued_writes(0)),
    ];
    for (name, options) in options {
        assert_error(options.build(), ErrorKind::InvalidOption, &format!("`{name}`"));
    }
    let links = [
        ("url", Redis::open("http://127.0.0.1")),
        ("url", Redis::open("")),
        ("command_timeout", Redis::builder().command_timeout(ms(0)).open("redis://127.0.0.1")),
        ("key_prefix", Redis::builder().key_prefix("{a}").open("redis://127.0.0.1")),
    ];
    for (name, link) in links {
        assert_error(link, ErrorKind::InvalidOption, &format!("`{name}`"));
    }
}

#[tokio::test]
async fn the_largest_options_work() {
    let pair = Pair::with(|options| {
        options
            .ttl(Duration::MAX)
            .l1_ttl(Duration::MAX)
            .negative_ttl(Duration::MAX)
            .stale_if_error(Duration::MAX)
            .stale_while_revalidate(Duration::MAX)
            .soft_timeout(Duration::MAX)
            .load_timeout(Duration::MAX)
            .max_capacity(u64::MAX)
            .max_concurrent_loads(usize::MAX)
            .max_queued_loads(usize::MAX)
            .max_queued_writes(usize::MAX)
    })
    .await;
    pair.origin.write(8, None);
    for cache in [&pair.a, &pair.b] {
        assert_eq!([value(cache.get(&7).await), value(cache.get(&8).await)], [Some(1), None]);
    }
    assert_eq!((pair.origin.loads(), pair.a.stats().redis_errors), (2, 0));
    pair.finish().await;
}

#[tokio::test]
async fn a_key_may_be_as_long_as_its_limit() {
    let server = Server::start().await;
    let url = server.url();
    for (options, limit) in [(texts(&url), 4_096), (texts(&url).max_key_size(10), 10)] {
        let cache = options.build_with_loader(load).unwrap();
        let (longest, too_long) = ("k".repeat(limit), "k".repeat(limit + 1));
        assert_eq!(cache.get(&longest).await.unwrap().unwrap().0, longest);
        assert_eq!(server.keys(&format!("herdless:test:{longest}")).await.len(), 1);

        let (kind, words) = (ErrorKind::InvalidKey, "`max_key_size`");
        assert_error(cache.set(too_long.clone(), Text("x".into())).await, kind, words);
        assert_error(cache.get(&too_long).await, kind, words);
        assert_error(cache.get_cached(&too_long).await, kind, words);
        assert_error(cache.invalidate(&too_long).await, kind, words);
        assert_eq!(cache.stats().loads, 1);
        assert_idle([&*cache]).await;
    }
}

#[tokio::test]
async fn a_value_may_be_sixteen_mebibytes() {
    let server = Server::start().await;
    let link = || Redis::builder().command_timeout(FOREVER).open(server.url()).unwrap();
    let build = |()| Cache::builder("test").redis(link()).build().unwrap();
    let [a, b]: [Cache<String, Text>; 2] = [(); 2].map(build);
    // MessagePack adds five bytes to a long string.
    let largest = (16 << 20) - 5;
    let delivery = a.set("key".into(), Text("v".repeat(largest))).await;
    assert_eq!(delivery.unwrap(), Delivery::Confirmed);
    assert_eq!(b.get_cached("key").await.unwrap().unwrap().0.len(), largest);
    let too_large = a.set("key".into(), Text("v".repeat(largest + 1))).await;
    assert_error(too_large, ErrorKind::InvalidValue, "`max_value_size`");
    assert_idle([&a, &b]).await;
}

#[tokio::test]
async fn a_value_that_redis_cannot_take_removes_the_old_one_and_still_loads() {
    for (bad, words) in [("v".repeat(101), "`max_value_size`"), (String::new(), "it is empty")] {
        let server = Server::start().await;
        let [a, b] = [(); 2].map(|()| texts(&server.url()).max_value_size(100).build().unwrap());
        a.set("key".into(), Text("old".into())).await.unwrap();
        assert!(b.get_cached("key").await.unwrap().is_some());
        assert_error(a.set("key".into(), Text(bad.clone())).await, ErrorKind::InvalidValue, words);
        assert!(a.get_cached("key").await.unwrap().is_none());
        eventually("B drops it", || async { b.get_cached("key").await.unwrap().is_none() }).await;

        for source in [Source::Origin, Source::L1] {
            let loaded = a.get_with("key", || load(bad.clone())).await.unwrap().unwrap();
            assert_eq!((&loaded.0, loaded.source()), (&bad, source));
        }
        until_no_entries(&server).await;
        assert_idle([&a, &b]).await;
    }
}

#[derive(Default)]
struct Log(std::sync::Mutex<Vec<u8>>);

impl io::Write for &Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_bad_url_is_not_quoted() {
    for url in [
        "redis://:{}@127.0.0.1:port",
        "redis://:{}/x@127.0.0.1",
        "redis://user:{}@",
        "redis://127.0.0.1/{}",
        "{}://127.0.0.1",
        ":{}@127.0.0.1",
        "redis+unix:///socket?db=x&pass={}",
    ] {
        let shown = format!("{:?}", Redis::open(url.replace("{}", SECRET)));
        assert!(!shown.contains(SECRET), "{shown}");
    }
}

#[tokio::test]
async fn no_password_or_value_shows_in_debug_errors_or_logs() {
    let log = Arc::new(Log::default());
    let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    // With a single subscriber, `tracing` lets other tests' threads switch call sites off for good.
    let _second = tracing::Dispatch::new(tracing_subscriber::fmt().with_writer(io::sink).finish());
    let _logging = tracing::subscriber::set_default(logger.with_writer(log.clone()).finish());
    let server = Server::builder().password(SECRET).start().await;
    let show = |it: &dyn std::fmt::Debug| tracing::info!("{it:?}");

    let link = patient().credentials(Credentials::password(SECRET));
    show(&(&link, Credentials::new("user", SECRET), Redis::open(server.url())));
    let options = texts(&server.url()).max_value_size(50);
    show(&options);
    let cache = options.build_with_loader(|_| load(SECRET.into())).unwrap();
    show(&(&cache, cache.get("key").await, cache.set("big".into(), Text(SECRET.repeat(9))).await));

    let numbers = Cache::<String, u64>::builder("test").redis(link.open(server.url()).unwrap());
    let numbers = numbers.build().unwrap();
    show(&(numbers.get_cached("key").await, numbers.stats()));
    assert_eq!(numbers.stats().decode_failures, 1);

    let panic = || async { load(SECRET.into()).await.inspect(|text| panic!("{text:?}")) };
    show(&cache.get_with("panic", panic).await);
    server.run::<()>(&["ACL", "SETUSER", "default", "-@scripting"]).await;
    show(&(cache.set("denied".into(), Text(SECRET.into())).await, cache.stats()));
    let refused = texts(&format!("redis://:{SECRET}x@{}", server.addr())).build().unwrap();
    show(&(refused.ready().await, refused.stats(), cache.shutdown().await));

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    assert!(log.contains("the link to Redis is not up") && log.contains("NOPERM"), "{log}");
    assert!(!log.contains(SECRET), "{log}");
    assert_idle([&*cache, &refused]).await;
}
