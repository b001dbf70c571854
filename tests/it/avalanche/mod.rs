//! Many keys expire together, or Redis is lost: jitter, the origin limit and the circuit breaker.

mod breaker;
mod limit;
#[path = "../../../examples/defences/avalanche.rs"]
mod scenario;

use testbed::Server;

use crate::breakdown::{Rig, secs};
use crate::support::{Origin, assert_idle, local, shared};

#[tokio::test]
async fn keys_that_are_loaded_together_expire_over_the_jitter_window() {
    let without = scenario::mass_expiry(local().jitter(0.0), 1_000).await.unwrap();
    assert_eq!(without, [0, 0, 0, 0, 0, 0, 1_000]);
    let [early, window @ ..] = scenario::mass_expiry(local(), 100_000).await.unwrap();
    assert_eq!((early, window.iter().sum()), (0, 100_000_usize));
    assert!(window.iter().all(|keys| (15_700..17_700).contains(keys)), "{window:?}");
}

#[tokio::test]
async fn jitter_spreads_the_reloads_of_values_and_of_absences() {
    for (row, life) in [(Some(1), 100), (None, 30)] {
        for (jitter, loads) in [(0.0, 0..=0), (0.2, 400..=600)] {
            let rig = Rig::new(|cache| cache.jitter(jitter).refresh_ahead(false));
            (0..1_000).for_each(|key| rig.origin.write(key, row));
            rig.cache.get_many(0..1_000).await.unwrap();
            rig.clock.advance(secs(life * 9 / 10));
            rig.cache.get_many(0..1_000).await.unwrap();
            assert!(loads.contains(&(rig.origin.loads() - 1_000)), "{}", rig.origin.loads());
            rig.idle().await;
        }
    }
}

#[tokio::test]
async fn expiries_in_redis_are_jittered_too() {
    const EXPIRIES: &str = "local t = {} for i, key in ipairs(redis.call('KEYS', ARGV[1])) do \
                            t[i] = redis.call('TTL', key) end return t";
    for (jitter, spread) in [(0.0, 0..100), (0.1, 8_000..10_100)] {
        let server = Server::start().await;
        let options = shared(&server.url()).ttl(secs(100_000)).stale_if_error(secs(0));
        let cache = Origin::default().serve(options.jitter(jitter)).await;
        cache.get_many(0..100).await.unwrap();
        cache.set_many((100..200).map(|key| (key, 1))).await.unwrap();
        for keys in ["herdless:test:??", "herdless:test:???"] {
            let ttls: Vec<i64> = server.run(&["EVAL", EXPIRIES, "0", keys]).await;
            let (least, most) = (ttls.iter().min().unwrap(), ttls.iter().max().unwrap());
            assert!(*most <= 100_001 && spread.contains(&(most - least)), "{least} to {most}");
        }
        assert_idle([&*cache]).await;
    }
}

#[tokio::test]
async fn with_redis_killed_under_load_the_origin_never_sees_more_than_the_limit() {
    for (limit, most_at_once) in [(usize::MAX, 33..=128), (32, 32..=32)] {
        let server = Server::start().await;
        let builder = shared(&server.url()).max_concurrent_loads(limit).load_timeout(secs(60));
        let counts = scenario::redis_killed(&server, builder, 128).await.unwrap();
        assert_eq!((counts.loads, counts.failed), (640, 0));
        assert!(most_at_once.contains(&counts.most_at_once), "{counts:?}");
    }
}
