//! A comparison is only worth something if the baselines work and the generator hides nothing.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use herdless_benches::baselines::{LOGICAL_EXPIRY, NO_PROTECTION, POLLING_LOCK};
use herdless_benches::latency::{Missed, Request, Writes, generate};
use herdless_benches::{Backend, Contender, Fleet, Origin, OriginOptions, Setup};
use testbed::{Server, eventually};

const LOAD: Duration = Duration::from_millis(100);
const LONG: Duration = Duration::from_secs(60);

/// Two instances, before an origin that has the key 0 and no other.
async fn fleet(backend: &Backend, contender: Contender, ttl: Duration) -> Arc<Fleet> {
    let origin = OriginOptions { origin_latency: LOAD, pool_size: 100, value_size: 10 };
    let setup = Setup {
        redis_url: backend.url(),
        prefix: backend.new_prefix(),
        ttl,
        capacity: 100,
        origin: Origin::new(origin, 1),
    };
    Fleet::start(contender, 2, setup).await.unwrap()
}

async fn loads_for_a_herd(fleet: &Fleet, key: u64) -> usize {
    let callers = (0..20).map(|caller| fleet.get(caller % 2, key));
    try_join_all(callers).await.unwrap();
    fleet.setup.origin.take_loads().len()
}

#[tokio::test]
async fn the_locking_baselines_load_once_and_outlive_redis() {
    for contender in [POLLING_LOCK, LOGICAL_EXPIRY] {
        let backend = Backend::open(None).await.unwrap();
        let fleet = fleet(&backend, contender, LONG).await;
        for key in [0, 1] {
            assert_eq!(loads_for_a_herd(&fleet, key).await, 1);
            assert_eq!(loads_for_a_herd(&fleet, key).await, 0);
        }
        backend.throwaway().unwrap().kill();
        assert_eq!(loads_for_a_herd(&fleet, 2).await, 2);
    }
}

#[tokio::test]
async fn logical_expiry_serves_the_old_value_and_then_a_new_one() {
    let backend = Backend::open(None).await.unwrap();
    let fleet = fleet(&backend, LOGICAL_EXPIRY, LOAD).await;
    let loaded_at = || async { fleet.get(0, 0).await.unwrap().unwrap().loaded_at };
    let first = loaded_at().await;
    tokio::time::sleep(LOAD).await;
    assert_eq!(loaded_at().await, first);
    eventually("it is reloaded", || async { loaded_at().await > first }).await;
}

#[tokio::test]
async fn a_baseline_invalidates_on_every_instance() {
    for contender in [NO_PROTECTION, POLLING_LOCK, LOGICAL_EXPIRY] {
        let backend = Backend::open(None).await.unwrap();
        let fleet = fleet(&backend, contender, LONG).await;
        let version = async |instance| fleet.get(instance, 0).await.unwrap().unwrap().version;
        assert_eq!((version(0).await, version(1).await), (0, 0));
        Writes::new(2).write(&fleet, 0, 0).await.unwrap();
        assert_eq!(version(0).await, 1);
        eventually("the peer drops its copy", || async { version(1).await == 1 }).await;
    }
}

#[tokio::test]
async fn an_answer_has_missed_only_the_writes_that_finished_before_its_read() {
    let backend = Backend::open(None).await.unwrap();
    let fleet = fleet(&backend, NO_PROTECTION, LONG).await;
    let writes = Writes::new(2);
    let missed = async |instance| writes.read(&fleet, instance, 0).await.unwrap().1;
    // It invalidates another key, so the load that it overtakes is sure to stay cached.
    let write = async {
        let origin = &fleet.setup.origin;
        eventually("a load has begun", || async { !origin.take_loads().is_empty() }).await;
        writes.write(&fleet, 0, 1).await.unwrap();
    };
    assert_eq!(tokio::join!(missed(0), write).0, None);
    assert_eq!(missed(0).await, Some(Missed::OwnWrite));
    assert_eq!(missed(1).await, Some(Missed::PeerWrite));

    writes.write(&fleet, 0, 0).await.unwrap();
    assert_eq!(missed(0).await, None);
}

#[tokio::test]
async fn a_borrowed_redis_is_left_as_it_was() {
    let server = Server::start().await;
    server.run::<()>(&["SET", "theirs", "1"]).await;
    let backend = Backend::open(Some(&server.url())).await.unwrap();
    for contender in [NO_PROTECTION, POLLING_LOCK, herdless_benches::HERDLESS] {
        let fleet = fleet(&backend, contender, LONG).await;
        loads_for_a_herd(&fleet, 0).await;
        fleet.shutdown().await;
    }
    assert!(server.keys("*").await.len() > 3);
    backend.reset().await.unwrap();
    assert_eq!(server.keys("*").await, ["theirs"]);
}

#[tokio::test]
async fn a_stall_counts_against_every_request_that_was_due_in_it() {
    let request = |key| Request { due: Duration::from_millis(key), instance: 0, key };
    let stall_once = |request: Request| async move {
        if request.key == 0 {
            std::thread::sleep(LOAD);
        }
    };
    let ends = Arc::new(Mutex::new(Vec::new()));
    let sink = ends.clone();
    let record = move |request: Request, latency, ()| {
        sink.lock().unwrap().push(request.due + latency);
    };
    let requests = (0..50).map(request).collect();
    let run = generate(requests, Instant::now(), stall_once, record);
    run.await.unwrap();

    let ends = ends.lock().unwrap();
    assert_eq!(ends.len(), 50);
    assert!(ends.iter().all(|&end| end >= LOAD));
}
