//! What the API asks of keys and values, and what it gives. Most of it is checked by compiling.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use herdless::{Cache, Cached, Error, LoadingCache, Redis, Singleflight, Source};
use serde::{Deserialize, Serialize};
use testbed::Server;

use crate::support::{assert_idle, patient};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct NotClone(usize);

fn send<F: Future + Send>(future: F) -> F {
    future
}

#[test]
fn handles_are_one_pointer_wide_and_can_go_anywhere() {
    fn handle<T: Clone + Send + Sync + Unpin + std::fmt::Debug + 'static>() -> usize {
        size_of::<T>()
    }
    let sizes = [
        handle::<Cache<String, NotClone>>(),
        handle::<LoadingCache<String, NotClone>>(),
        handle::<Singleflight<String, u8>>(),
        handle::<Redis>(),
        handle::<Error>(),
    ];
    assert_eq!(sizes, [size_of::<usize>(); 5]);
    handle::<Cached<NotClone>>();
}

#[tokio::test]
async fn keys_are_borrowed_values_need_no_clone_and_futures_are_send() -> Result<(), Error> {
    let server = Server::start().await;
    let cache: LoadingCache<String, NotClone> =
        Cache::builder("test").redis(patient().open(server.url())?).build_with_loader(
            |key: String| async move { Ok::<_, io::Error>(Some(NotClone(key.len()))) },
        )?;
    send(cache.ready()).await?;
    let first = send(cache.get("herd")).await?.unwrap();
    let again = send(cache.get_strict(&String::from("herd"))).await?.unwrap();
    assert!(std::ptr::eq(&*first, &*again));
    assert_eq!(serde_json::to_string(&first).unwrap(), "4");

    send(cache.set("herd".into(), NotClone(5))).await?;
    send(cache.set_with_ttl("flock".into(), NotClone(6), crate::support::ms(60_000))).await?;
    assert_eq!(send(cache.get_cached("herd")).await?.as_deref(), Some(&NotClone(5)));
    send(cache.invalidate("herd")).await?;
    assert_eq!(send(cache.reload("flock")).await?.as_deref(), Some(&NotClone(5)));
    assert_eq!(*first, NotClone(4), "a value outlives its entry");
    assert_idle([&*cache]).await;
    assert!(send(cache.shutdown()).await.is_clean());
    Ok(())
}

#[tokio::test]
async fn a_loader_may_borrow_and_is_polled_only_if_the_origin_is_needed() {
    let server = Server::start().await;
    let build = || -> Cache<Vec<u8>, u64> {
        Cache::builder("test").redis(patient().open(server.url()).unwrap()).build().unwrap()
    };
    let (a, b, made) = (build(), build(), AtomicU64::new(0));
    for (cache, source, calls) in
        [(&a, Source::Origin, 1), (&a, Source::L1, 1), (&b, Source::L2, 2)]
    {
        let load = || {
            let number = made.fetch_add(1, Ordering::Relaxed);
            async move { if number == 0 { Ok(Some(7)) } else { Err("it was polled") } }
        };
        let found = send(cache.get_with(&b"key"[..], load)).await.unwrap().unwrap();
        assert_eq!((*found, found.source(), made.load(Ordering::Relaxed)), (7, source, calls));
    }
    assert_idle([&a, &b]).await;
}
