//! A handle belongs to no runtime.

use futures_util::FutureExt;
use herdless::{Delivery, ErrorKind, Redis, Source};
use testbed::{Server, eventually};
use tokio::runtime::{Builder, Runtime};

use crate::one_load::rig::{FOREVER, promptly, until, until_heard, until_no_entries, until_up};
use crate::support::{Origin, assert_idle, local, ms, shared, spawn_get, value};

/// One that runs only inside `block_on`.
fn on_demand() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn threaded() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

fn server() -> Server {
    on_demand().block_on(Server::start())
}

#[test]
fn with_no_runtime_a_miss_is_an_error() {
    let (server, origin) = (server(), Origin::default());
    for options in [local(), shared(&server.url())] {
        let cache = origin.attach(options);
        let errors = [
            cache.get(&7).now_or_never().unwrap().unwrap_err(),
            cache.invalidate(&7).now_or_never().unwrap().unwrap_err(),
            cache.ready().now_or_never().unwrap().unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Runtime; 3]);
        on_demand().block_on(async {
            assert_eq!(value(cache.get(&7).await), Some(1));
            assert_idle([&*cache]).await;
        });
    }
}

#[test]
fn a_handle_built_outside_any_runtime_works_in_one_after_another() {
    let (server, origin) = (server(), Origin::default());
    let [a, b] = [(); 2].map(|()| origin.attach(shared(&server.url())));
    for (round, runtime) in (0..).zip([on_demand, threaded, on_demand, threaded]) {
        runtime().block_on(async {
            assert_eq!(a.get(&round).await.unwrap().unwrap().source(), Source::Origin);
            assert_eq!(b.get(&round).await.unwrap().unwrap().source(), Source::L2);
            assert_eq!(a.set(round, 2).await.unwrap(), Delivery::Confirmed);
            until_heard(&a, &b).await;
            assert_eq!(value(b.get(&round).await), Some(2));
            assert_idle([&*a, &*b]).await;
        });
    }
    assert_eq!(origin.loads(), 4);
}

#[test]
fn callers_on_concurrent_runtimes_share_one_load() {
    let (server, origin) = (server(), Origin::default());
    let cache = origin.attach(shared(&server.url()));
    let runtimes = [threaded(), threaded(), threaded()];
    origin.hold_next(1);
    let spawn = |runtime: &Runtime| {
        let _inside = runtime.enter();
        spawn_get(&cache, 7)
    };
    let callers: Vec<_> = runtimes.iter().cycle().take(30).map(spawn).collect();
    on_demand().block_on(async {
        until(&cache, "all have joined", |stats| stats.merged_callers == 29).await;
        origin.release();
        for caller in callers {
            assert_eq!(value(caller.await.unwrap()), Some(1));
        }
        assert_eq!((origin.loads(), server.clients().await), (1, 2));
        assert_idle([&*cache]).await;
    });
}

#[test]
fn the_link_moves_out_of_a_runtime_that_nobody_drives() {
    let (server, origin) = (server(), Origin::default());
    let link = Redis::builder().command_timeout(ms(1_000)).open(server.url()).unwrap();
    let cache = origin.attach(local().redis(link));
    let parked = on_demand();
    parked.block_on(cache.get(&7)).unwrap();
    on_demand().block_on(async {
        let peer = origin.serve(shared(&server.url())).await;
        origin.write(7, 2);
        peer.invalidate(&7).await.unwrap();
        eventually("it catches up", || async { value(cache.get(&7).await) == Some(2) }).await;
        until_up(&cache).await;
        until_heard(&peer, &cache).await;
        peer.set(8, 3).await.unwrap();
        assert_eq!(value(cache.get(&8).await), Some(3));
        assert_idle([&*cache, &*peer]).await;
    });
}

#[test]
fn a_runtime_can_stop_during_loads_and_refreshes() {
    let (server, origin) = (server(), Origin::default());
    for runtime in [on_demand, threaded] {
        let options = shared(&server.url()).lease(ms(300)).stale_while_revalidate(FOREVER);
        let cache = origin.attach(options.max_concurrent_loads(2));
        origin.hold_next(usize::MAX);
        runtime().block_on(async {
            cache.invalidate_many(0..10).await.unwrap();
            cache.set_with_ttl(0, 0, ms(1)).await.unwrap();
            eventually("a refresh runs", || async {
                cache.get(&0).await.unwrap();
                cache.stats().running_loads == 1
            })
            .await;
            (1..10).for_each(|key| drop(spawn_get(&cache, key)));
            until(&cache, "the rest queue", |stats| stats.queued_loads == 8).await;
        });
        origin.release();
        runtime().block_on(async {
            assert_idle([&*cache]).await;
            for key in 0..10 {
                assert_eq!(value(cache.get_strict(&key).await), Some(1));
            }
            assert_idle([&*cache]).await;
        });
    }
}

#[test]
fn a_caller_elsewhere_takes_over_from_a_runtime_that_stops() {
    let origin = Origin::default();
    let (cache, doomed) = (origin.attach(local().load_timeout(FOREVER)), threaded());
    origin.hold_next(1);
    doomed.block_on(async {
        spawn_get(&cache, 7);
        origin.until_loads(1).await;
    });
    on_demand().block_on(async {
        let caller = spawn_get(&cache, 7);
        until(&cache, "it joins", |stats| stats.merged_callers == 1).await;
        doomed.shutdown_background();
        assert_eq!(value(promptly(caller).await.unwrap()), Some(1));
        assert_idle([&*cache]).await;
    });
}

#[test]
fn the_leases_of_a_runtime_that_stops_are_released_by_the_next() {
    let (server, origin) = (server(), Origin::default());
    let cache = origin.attach(shared(&server.url()).lease(ms(12_000)));
    origin.hold_next(1);
    on_demand().block_on(async {
        spawn_get(&cache, 7);
        origin.until_loads(1).await;
    });
    on_demand().block_on(async {
        let mark = server.commands().await;
        cache.ready().await.unwrap();
        until_no_entries(&server).await;
        assert!(server.commands_since(&mark).await.of("del") > 0, "it only lapsed");
        assert_idle([&*cache]).await;
    });
}
