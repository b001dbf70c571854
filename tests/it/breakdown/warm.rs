//! Keys kept warm, and warming a list.

use std::time::Instant;

use herdless::{ErrorKind, Event};
use testbed::{Server, eventually};

use super::Got::Fresh;
use super::{Rig, at_once, got, secs};
use crate::support::{Origin, assert_idle, ms, shared, value};

impl Rig {
    async fn until_cached(&self, key: u64, version: u64) {
        let cached = || async { value(self.cache.get_cached(&key).await) == Some(version) };
        eventually("the key is warm", cached).await;
        self.idle().await;
    }

    /// Returns once the schedule has been gone through, at the cost of one load.
    async fn pass(&self, unused_key: u64) {
        self.cache.keep_warm(unused_key).unwrap();
        self.until_cached(unused_key, 1).await;
        assert!(self.cache.stop_keeping_warm(&unused_key));
    }
}

#[tokio::test]
async fn a_warm_key_is_reloaded_with_no_reader_until_it_is_removed() {
    let rig = Rig::new(|cache| cache);
    rig.cache.keep_warm(7).unwrap();
    rig.until_cached(7, 1).await;
    for version in 2..=4 {
        rig.origin.write(7, version);
        rig.clock.advance(secs(90));
        rig.until_cached(7, version).await;
    }
    assert_eq!(rig.origin.loads(), 4);

    assert!(rig.cache.stop_keeping_warm(&7) && !rig.cache.stop_keeping_warm(&7));
    rig.clock.advance(secs(100));
    rig.pass(8).await;
    assert_eq!((value(rig.cache.get_cached(&7).await), rig.origin.loads()), (None, 5));
}

#[tokio::test]
async fn a_warm_key_comes_back_after_each_kind_of_invalidation() {
    let rig = Rig::new(|cache| cache.tags(|_, _| vec!["all".into()]));
    rig.cache.keep_warm(7).unwrap();
    rig.until_cached(7, 1).await;
    for version in 2..=4 {
        rig.origin.write(7, version);
        match version {
            2 => rig.cache.invalidate(&7).await.unwrap(),
            3 => rig.cache.invalidate_tag("all").await.unwrap(),
            _ => rig.cache.clear().await.unwrap(),
        };
        rig.until_cached(7, version).await;
    }
    rig.cache.set(7, 5).await.unwrap();
    rig.pass(8).await;
    assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Fresh(5), 5));
}

#[tokio::test]
async fn a_warm_key_whose_reloads_fail_grows_old_warns_and_backs_off() {
    let rig = Rig::new(|cache| cache.ttl(secs(86_400)));
    let mut events = rig.cache.events();
    rig.cache.keep_warm_every(7, secs(10)).unwrap();
    rig.until_cached(7, 1).await;

    rig.origin.set_failing(true);
    rig.clock.advance(secs(10));
    assert!(matches!(at_once(events.recv()).await, Some(Event::RefreshFailed { key: 7, .. })));
    let old = rig.read(7).await.unwrap().unwrap();
    assert_eq!((*old, old.age()), (1, secs(10)));

    rig.origin.set_failing(false);
    rig.origin.write(7, 2);
    rig.pass(8).await;
    assert_eq!((got(rig.read(7).await), rig.origin.loads()), (Fresh(1), 3));
    rig.clock.advance(secs(1));
    rig.until_cached(7, 2).await;
}

#[tokio::test]
async fn a_warm_key_that_cannot_be_cached_is_not_loaded_in_a_loop() {
    let rig = Rig::new(|cache| cache.negative_ttl(secs(0)));
    rig.origin.write(7, None);
    rig.cache.keep_warm(7).unwrap();
    rig.origin.until_loads(1).await;
    rig.idle().await;
    rig.clock.advance(secs(50));
    rig.pass(8).await;
    assert_eq!(rig.origin.loads(), 2);
}

#[tokio::test]
async fn a_bad_key_or_interval_is_refused() {
    let rig = Rig::new(|cache| cache.key_validator(|key| *key > 0));
    assert_eq!(rig.cache.keep_warm(0).unwrap_err().kind(), ErrorKind::InvalidKey);
    assert_eq!(rig.cache.keep_warm_every(1, secs(0)).unwrap_err().kind(), ErrorKind::InvalidOption);
    assert_eq!(
        rig.cache.warm_up([1], 0, |_| {}).await.unwrap_err().kind(),
        ErrorKind::InvalidOption
    );
    rig.idle().await;
}

#[tokio::test]
async fn four_instances_share_each_reload_of_a_warm_key() {
    let (server, origin, interval) = (Server::start().await, Origin::default(), ms(100));
    let mut instances = Vec::new();
    for _ in 0..4 {
        instances.push(origin.serve(shared(&server.url()).lease(secs(60))).await);
    }
    let started = Instant::now();
    instances.iter().for_each(|cache| cache.keep_warm_every(7, interval).unwrap());
    origin.until_loads(8).await;
    // Two loads are an interval apart, less the doubt about Redis's clock. Unshared, 8 take one.
    assert!(started.elapsed() > 5 * interval, "{:?}", started.elapsed());

    origin.write(7, 2);
    for cache in &instances {
        eventually("it is new", || async { value(cache.get_cached(&7).await) == Some(2) }).await;
        cache.stop_keeping_warm(&7);
    }
    assert_idle(instances.iter().map(|cache| &**cache)).await;
}

#[tokio::test]
async fn a_warm_up_is_bounded_and_reports_each_key() {
    let rig = Rig::new(|cache| cache);
    rig.origin.write(3, None);
    rig.origin.hold_next(usize::MAX);
    let mut steps = Vec::new();
    let warm_up = rig.cache.warm_up(0..50, 4, |progress| steps.push(progress.done()));
    let (report, ()) = tokio::join!(warm_up, async {
        rig.origin.until_loads(4).await;
        assert_eq!(rig.cache.stats().flights, 4);
        rig.origin.release();
    });
    let report = report.unwrap();
    assert_eq!((report.total, report.loaded, report.absent, report.failed), (50, 49, 1, 0));
    assert_eq!(steps, Vec::from_iter(1..=50));

    rig.origin.set_failing(true);
    let report = rig.cache.warm_up(0..52, 4, |_| {}).await.unwrap();
    assert_eq!((report.failed, rig.origin.loads()), (2, 52));
    assert_eq!(report.first_error.unwrap().kind(), ErrorKind::Loader);
    rig.idle().await;
}
