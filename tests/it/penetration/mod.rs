//! Keys that exist nowhere: the validator, remembered absence and the Bloom filter.

mod filter;
#[path = "../../../examples/defences/penetration.rs"]
mod scenario;

use herdless::{ErrorKind, Source};
use testbed::{Server, eventually};

use crate::breakdown::{Rig, secs};
use crate::support::{Origin, assert_idle, patient, shared, value};

#[tokio::test]
async fn a_filter_stops_a_flood_of_unknown_keys_and_costs_real_ones_nothing() {
    let run = async |requests, filtered| {
        let server = Server::start().await;
        let redis = patient().open(server.url()).unwrap();
        scenario::unknown_keys(redis, 50_000, requests, filtered).await.unwrap()
    };
    let (without, with) = (run(2_000, false).await, run(100_000, true).await);

    assert_eq!((without.reached_redis, without.loads), (2_000, 2_000));
    assert!(with.reached_redis <= 1_500 && with.loads <= 1_500, "{with:?}");
    // Only the first of ten reads of each real key misses.
    assert_eq!((with.real_denied, with.real_hit_ratio), (0, 0.9));
}

#[tokio::test]
async fn the_validator_answers_before_redis_or_the_origin_is_asked() {
    for (limit, loads) in [(u64::MAX, 103), (100, 0)] {
        let (server, origin) = (Server::start().await, Origin::default());
        let cache = origin.serve(shared(&server.url()).key_validator(move |id| *id < limit)).await;
        (100..203).for_each(|key| origin.write(key, None));
        assert!(cache.get_many(100..200).await.unwrap().is_empty());
        for answer in
            [cache.get(&200).await, cache.get_strict(&201).await, cache.reload(&202).await]
        {
            assert_eq!(value(answer), None);
        }
        let in_redis = server.keys("herdless:test:*").await.len();
        assert_eq!([origin.loads(), in_redis, cache.stats().l1_entries as usize], [loads; 3]);
        assert_eq!(value(cache.get(&1).await), Some(1));
        assert_idle([&*cache]).await;
    }
}

#[tokio::test]
async fn a_refused_key_cannot_be_set_and_a_panicking_validator_never_means_absent() {
    let rig = Rig::new(|cache| cache.key_validator(|key| 10_u64.checked_div(*key).unwrap() > 0));
    assert_eq!(rig.cache.set(11, 1).await.unwrap_err().kind(), ErrorKind::InvalidKey);
    assert_eq!(value(rig.read(11).await), None);
    assert_eq!(rig.read(0).await.unwrap_err().kind(), ErrorKind::Panicked);
}

#[tokio::test]
async fn absence_is_remembered_for_its_own_ttl_and_at_most_the_caches() {
    for (negative_ttl, loads) in [(0, 200), (10, 20), (1_000, 2)] {
        let rig = Rig::new(|cache| cache.negative_ttl(secs(negative_ttl)).refresh_ahead(false));
        rig.origin.write(7, None);
        for _ in 0..200 {
            assert_eq!(value(rig.read(7).await), None);
            rig.clock.advance(secs(1));
        }
        assert_eq!(rig.origin.loads(), loads);
    }
}

#[tokio::test]
async fn an_expired_absence_is_never_served() {
    let rig = Rig::new(|cache| cache.stale_while_revalidate(secs(600)));
    rig.origin.write(7, None);
    assert_eq!(value(rig.read(7).await), None);
    rig.clock.advance(secs(30));
    rig.origin.set_failing(true);
    assert_eq!(rig.read(7).await.unwrap_err().kind(), ErrorKind::Loader);
}

#[tokio::test]
async fn absence_is_shared_and_a_write_ends_it_everywhere() {
    let (server, origin) = (Server::start().await, Origin::default());
    let options = || shared(&server.url()).ttl(secs(3_600)).negative_ttl(secs(600));
    let (a, b) = (origin.serve(options()).await, origin.serve(options()).await);
    for key in 1..=3 {
        origin.write(key, None);
        assert_eq!((value(a.get(&key).await), value(b.get(&key).await)), (None, None));
        origin.write(key, 2);
    }
    assert_eq!(origin.loads(), 3);
    assert!((1..=600_000).contains(&server.run::<i64>(&["PTTL", "herdless:test:1"]).await));

    a.set(1, 2).await.unwrap();
    a.invalidate(&2).await.unwrap();
    a.announce([3]).await.unwrap();
    for key in 1..=3 {
        assert_eq!(value(a.get(&key).await), Some(2));
        eventually("B has it", || async { value(b.get(&key).await) == Some(2) }).await;
    }
    assert_eq!(origin.loads(), 5);
    assert_idle([&*a, &*b]).await;
}

#[tokio::test]
async fn a_flood_of_absences_pushes_no_value_out() {
    let rig = Rig::new(|cache| cache.max_capacity(100).negative_capacity(50));
    rig.cache.get_many(0..100).await.unwrap();
    (100..3_100).for_each(|key| rig.origin.write(key, None));
    for _ in 0..2 {
        assert!(rig.cache.get_many(100..3_100).await.unwrap().is_empty());
    }
    assert_eq!(rig.cache.stats().l1_entries, 150);
    let real = rig.cache.get_many(0..100).await.unwrap();
    assert_eq!(real.values().filter(|value| value.source() == Source::L1).count(), 100);
    rig.idle().await;
}
