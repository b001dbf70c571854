//! A synchronous caller, whose current-thread runtime runs only inside `block_on`.

use std::time::{Duration, Instant};

use herdless::Delivery;
use testbed::{PATIENCE, Server};
use tokio::runtime::{Builder, Runtime};

use crate::support::{Instance, Origin, local, ms, shared, value};

#[derive(Clone, Copy, Debug)]
enum Read {
    One,
    Many,
    Cached,
}

fn on_demand() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Reads key 7 now and then, and leaves the runtime idle in between.
fn read_until(runtime: &Runtime, cache: &Instance, read: Read, wanted: Option<u64>) {
    let once = || async {
        match read {
            Read::One => value(cache.get(&7).await),
            Read::Many => cache.get_many([7]).await.unwrap().get(&7).map(|it| **it),
            Read::Cached => value(cache.get_cached(&7).await),
        }
    };
    let began = Instant::now();
    while runtime.block_on(once()) != wanted {
        assert!(began.elapsed() < PATIENCE / 3, "{read:?} still gives the old value");
        std::thread::sleep(ms(100));
    }
}

#[test]
fn a_synchronous_caller_sees_a_peers_invalidation() {
    let sees = |read, wanted| {
        let (peer_runtime, runtime) = (Runtime::new().unwrap(), on_demand());
        let (server, origin) = (peer_runtime.block_on(Server::start()), Origin::default());
        let peer = peer_runtime.block_on(origin.serve(shared(&server.url())));
        let cache = runtime.block_on(origin.serve(shared(&server.url())));
        read_until(&runtime, &cache, Read::One, Some(1));

        origin.write(7, 2);
        assert_eq!(peer_runtime.block_on(peer.invalidate(&7)).unwrap(), Delivery::Confirmed);
        read_until(&runtime, &cache, read, wanted);
    };
    std::thread::scope(|threads| {
        for (read, wanted) in [(Read::One, Some(2)), (Read::Many, Some(2)), (Read::Cached, None)] {
            threads.spawn(move || sees(read, wanted));
        }
    });
}

#[test]
fn a_synchronous_caller_gets_an_expired_value_reloaded() {
    for read in [Read::One, Read::Many] {
        let (runtime, origin) = (on_demand(), Origin::default());
        let options = local().ttl(ms(100)).stale_while_revalidate(Duration::from_secs(600));
        let cache = runtime.block_on(origin.serve(options));
        read_until(&runtime, &cache, read, Some(1));
        origin.write(7, 2);
        read_until(&runtime, &cache, read, Some(2));
    }
}
