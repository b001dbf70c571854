//! Many instances whose Bloom filters fall into doubt at the same moment.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream;
use herdless::BloomFilter;
use testbed::{Relay, Server, eventually};

use crate::one_load::rig::{until, until_down, until_up};
use crate::support::{Origin, assert_idle, ms, shared, value};

const INSTANCES: usize = 30;

#[derive(Default)]
struct Scans {
    running: AtomicUsize,
    most_at_once: AtomicUsize,
}

/// A filter of key 7 alone, whose scan takes a while.
fn filter(scans: Arc<Scans>) -> BloomFilter<u64> {
    BloomFilter::new(100, 1e-9, Duration::from_secs(600), move || {
        let scans = scans.clone();
        stream::once(async move {
            scans.most_at_once.fetch_max(scans.running.fetch_add(1, SeqCst) + 1, SeqCst);
            tokio::time::sleep(ms(100)).await;
            scans.running.fetch_sub(1, SeqCst);
            Ok::<_, Infallible>(7)
        })
    })
}

#[tokio::test]
async fn after_a_blip_or_a_clear_the_scans_are_spread_out() {
    let (server, origin, scans) = (Server::start().await, Origin::default(), Arc::default());
    let relay = Relay::start(&server).await;
    let writer = origin.serve(shared(&server.url())).await;
    let instance = |_| origin.serve(shared(&relay.url()).bloom_filter(filter(Arc::clone(&scans))));
    let fleet = join_all((0..INSTANCES).map(instance)).await;
    let all_active = || async { fleet.iter().all(|cache| cache.stats().filter_active) };
    eventually("the filters are filled", all_active).await;

    scans.most_at_once.store(0, SeqCst);
    relay.all().disconnect();
    join_all(fleet.iter().map(|cache| until_down(cache))).await;
    relay.all().restore();
    join_all(fleet.iter().map(|cache| until_up(cache))).await;
    // An instance that waits for its scan denies nothing.
    let waiting = fleet.iter().rev().find(|cache| !cache.stats().filter_active).unwrap();
    assert_eq!(value(waiting.get(&8).await), Some(1));
    eventually("the filters are rebuilt", all_active).await;

    writer.clear().await.unwrap();
    join_all(fleet.iter().map(|it| until(it, "it hears", |stats| !stats.filter_active))).await;
    eventually("the filters are rebuilt", all_active).await;
    let most = scans.most_at_once.load(SeqCst);
    assert!(most <= INSTANCES / 3, "{most} scans at once");
    assert_idle(fleet.iter().map(|cache| &**cache)).await;
}
