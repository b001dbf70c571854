//! An error or a panic reaches every waiter, frees the lease at once and is not cached.

use std::future::Ready;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use herdless::{BoxError, Codec, ErrorKind, Source};
use testbed::{Server, eventually};

use super::rig::{FOREVER, Options, Pair, promptly, until, until_no_entries};
use crate::support::{Answer, Instance, Origin, assert_idle, local, ms, patient, spawn_get, value};

/// Panics until it is disarmed.
#[derive(Clone, Default)]
struct Trap(Arc<AtomicBool>);

impl Trap {
    fn spring(&self) {
        assert!(self.0.load(Ordering::SeqCst), "a panic that the test intends");
    }

    fn disarm(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl Codec<u64> for Trap {
    fn id(&self) -> u16 {
        256
    }

    fn encode(&self, value: &u64, out: &mut Vec<u8>) -> Result<(), BoxError> {
        self.spring();
        out.extend(value.to_be_bytes());
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Result<u64, BoxError> {
        self.spring();
        Ok(u64::from_be_bytes(bytes.try_into()?))
    }
}

/// What 50 callers get who all wait for one load.
async fn crowd(cache: &Instance, origin: &Origin) -> Vec<Answer> {
    origin.hold_next(1);
    let callers: Vec<_> = (0..50).map(|_| spawn_get(cache, 7)).collect();
    until(cache, "all have joined", |stats| stats.merged_callers == 49).await;
    origin.release();
    promptly(join_all(callers)).await.into_iter().map(Result::unwrap).collect()
}

fn all_panicked(answers: Vec<Answer>, culprit: &str) {
    for error in answers.into_iter().map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Panicked);
        assert!(error.to_string().contains(culprit), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_reaches_every_local_waiter_and_the_peer_goes_ahead() {
    let Pair { a, server, origin, relay: _relay, .. } = &Pair::start().await;
    let healthy = Origin::default();
    let b = healthy.serve(crate::support::shared(&server.url()).load_timeout(FOREVER)).await;
    origin.hold_next(1);
    origin.set_failing(true);
    let on_a: Vec<_> = (0..250).map(|_| spawn_get(a, 7)).collect();
    origin.until_loads(1).await;
    let on_b: Vec<_> = (0..50).map(|_| spawn_get(&b, 7)).collect();
    until(a, "all have joined", |stats| stats.merged_callers == 249).await;
    until(&b, "B waits", |stats| stats.lease_waits == 1).await;
    origin.release();

    let errors: Vec<_> =
        join_all(on_a).await.into_iter().map(|caller| caller.unwrap().unwrap_err()).collect();
    let first = errors[0].loader_error::<io::Error>().unwrap();
    assert!(errors.iter().all(|error| std::ptr::eq(error.loader_error().unwrap(), first)));
    for caller in promptly(join_all(on_b)).await {
        assert_eq!(value(caller.unwrap()), Some(1));
    }
    assert_eq!(a.get(&7).await.unwrap().unwrap().source(), Source::L2);
    assert_eq!((origin.loads(), healthy.loads()), (1, 1));
    assert_idle([&**a, &*b]).await;
}

#[tokio::test]
async fn a_panic_in_the_loaders_future_reaches_every_waiter() {
    let (server, origin, trap) = (Server::start().await, Origin::default(), Trap::default());
    let (source, in_loader) = (origin.clone(), trap.clone());
    let cache = crate::support::shared(&server.url())
        .lease(FOREVER)
        .build_with_loader(move |key| {
            let (load, trap) = (source.clone().load(key), in_loader.clone());
            async move { load.await.inspect(|_| trap.spring()) }
        })
        .unwrap();
    all_panicked(crowd(&cache, &origin).await, "the loader");
    trap.disarm();
    assert_eq!(value(cache.get(&7).await), Some(1));
    assert_eq!(origin.loads(), 2);
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn a_panic_in_the_closure_that_makes_the_future_is_an_error() {
    fn broken() -> Ready<io::Result<Option<u64>>> {
        panic!("a panic that the test intends")
    }
    let pair = Pair::start().await;
    let options = crate::support::shared(&pair.server.url()).lease(FOREVER);
    let loading = options.build_with_loader(|_| broken()).unwrap();
    all_panicked(vec![pair.a.get_with(&7, broken).await, loading.get(&7).await], "the loader");
    assert_eq!(value(pair.a.get(&7).await), Some(1));
    assert_idle([&*pair.a, &*loading]).await;
}

#[tokio::test]
async fn a_panic_in_a_callback_reaches_every_waiter() {
    type Install = fn(Options, Trap) -> Options;
    fn hook<T: Clone>(trap: Trap, result: T) -> impl Fn(&u64, &u64) -> T {
        move |_, _| {
            trap.spring();
            result.clone()
        }
    }
    let callbacks: [(&str, Install); 3] = [
        ("weigher", |options, trap| options.weigher(hook(trap, 1))),
        ("tags", |options, trap| options.tags(hook(trap, Vec::new()))),
        ("ttl_with", |options, trap| options.ttl_with(hook(trap, FOREVER))),
    ];
    for (name, install) in callbacks {
        let trap = Trap::default();
        let pair = Pair::with(|options| install(options, trap.clone())).await;
        all_panicked(crowd(&pair.a, &pair.origin).await, name);
        assert_eq!(pair.a.set(8, 1).await.unwrap_err().kind(), ErrorKind::Panicked);
        trap.disarm();
        assert_eq!(value(pair.b.get(&7).await), Some(1));
        assert_eq!(value(pair.a.get(&7).await), Some(1));
        pair.finish().await;
    }
}

#[tokio::test]
async fn a_panic_in_the_codec_costs_only_the_sharing() {
    let (server, origin) = (Server::start().await, Origin::default());
    let serve = |trap: &Trap| {
        let redis = patient().open(server.url()).unwrap();
        origin.serve(local().redis_with_codec(redis, trap.clone()).lease(FOREVER))
    };
    let sound = Trap::default();
    sound.disarm();
    let (broken, sound) = (serve(&Trap::default()).await, serve(&sound).await);
    for answer in crowd(&broken, &origin).await {
        assert_eq!(value(answer), Some(1));
    }
    until_no_entries(&server).await;

    sound.set(8, 5).await.unwrap();
    assert_eq!(value(broken.get(&8).await), Some(1));
    let stats = broken.stats();
    assert_eq!((stats.encode_failures, stats.decode_failures), (2, 1));
    assert_idle([&*broken, &*sound]).await;
}

#[tokio::test]
async fn a_panic_in_a_refresh_leaves_the_old_value_and_frees_the_lease() {
    let pair = Pair::with(|options| options.stale_while_revalidate(FOREVER)).await;
    let Pair { a, b, origin, .. } = &pair;
    a.set_with_ttl(7, 1, ms(1)).await.unwrap();
    origin.write(7, 2);
    eventually("the refresh panics", || async {
        let load = || async { Ok::<_, io::Error>(Some(0)).inspect(|_| Trap::default().spring()) };
        assert_eq!(value(a.get_with(&7, load).await), Some(1));
        a.stats().load_errors > 0
    })
    .await;
    assert_eq!(value(b.get_strict(&7).await), Some(2));
    assert_eq!(value(a.get_strict(&7).await), Some(2));
    pair.finish().await;
}
