//! Resharding, and shards that fail with no replica to take over.

use herdless::{Delivery, Redis, Source};
use testbed::{Cluster, Server, eventually};

use super::failover::Pair;
use super::{KEYS, REGISTER, address, exercise, key_on, read, until_replayed};
use crate::support::{Origin, assert_idle, local, ms, patient, value};

/// The shard after the one that owns `slot`.
async fn next_shard(cluster: &Cluster, slot: u16) -> &Server {
    let (nodes, owner) = (cluster.nodes(), cluster.slot_owner(slot).await.port());
    &nodes[(nodes.iter().position(|node| node.port() == owner).unwrap() + 1) % nodes.len()]
}

#[tokio::test(flavor = "multi_thread")]
async fn everything_works_at_each_stage_of_resharding() {
    let (cluster, origin) = (Cluster::start().await, Origin::default());
    let link = || patient().cluster(&cluster.urls()[..1]).unwrap();
    let writer = origin.serve(local().redis(link())).await;
    let reader = origin.serve(local().redis(link())).await;
    writer.get_many(100..103).await.unwrap();

    let mut migrations = Vec::new();
    for key in KEYS.chain(100..104).map(address).chain([REGISTER.to_owned()]) {
        let slot = cluster.slot(key).await;
        migrations.push(cluster.begin_migration(slot, next_shard(&cluster, slot).await).await);
    }
    assert_eq!(read(&reader, 100).await, (1, Source::L2));

    // A lease moves with its key, and the commit follows it.
    origin.hold_next(1);
    let reload = tokio::spawn({
        let writer = writer.clone();
        async move { writer.reload(&100).await }
    });
    origin.until_loads(4).await;
    for migration in &migrations {
        migration.move_keys(usize::from(u8::MAX)).await;
    }
    origin.release();
    reload.await.unwrap().unwrap();
    assert_eq!(read(&reader, 101).await, (1, Source::L2));
    assert_eq!(read(&writer, 103).await, (1, Source::Origin));
    assert_eq!(read(&reader, 103).await, (1, Source::L2));
    assert_eq!((writer.stats().refused_commits, origin.loads()), (0, 5));
    exercise(link).await;

    // That ended with a `clear`. A value that is set before its notice arrives is born dead.
    for cache in [&writer, &reader] {
        eventually("the clear is heard of", || async {
            cache.get_cached(&103).await.unwrap().is_none()
        })
        .await;
    }
    writer.set_many([(101, 2), (102, 2)]).await.unwrap();
    assert_eq!(read(&reader, 101).await, (2, Source::L2));
    for migration in migrations {
        migration.finish().await;
    }
    assert_eq!(read(&reader, 102).await, (2, Source::L2));
    assert_eq!(writer.stats().redis_errors + reader.stats().redis_errors, 0);
    assert_idle([&*writer, &*reader]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn slots_move_under_traffic_with_no_error() {
    let cluster = Cluster::start().await;
    let pair = Pair::on(|| patient().cluster(cluster.urls()).unwrap()).await;
    pair.under_traffic(async {
        for key in (1_000..1_012).map(address).chain([REGISTER.to_owned()]) {
            let slot = cluster.slot(key).await;
            cluster.migrate([slot], next_shard(&cluster, slot).await).await;
        }
    })
    .await;
    for stats in [pair.a.stats(), pair.b.stats()] {
        assert_eq!((stats.redis_errors, stats.stale_redis_down), (0, 0), "{stats:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_shard_degrades_only_its_own_keys() {
    let cluster = Cluster::start().await;
    let mut keys = Vec::new();
    for shard in cluster.nodes() {
        keys.push((shard, key_on(&cluster, shard).await));
    }
    let link = || Redis::builder().command_timeout(ms(1_000)).cluster(cluster.urls()).unwrap();

    let register = cluster.owner(REGISTER).await;
    let other = cluster.nodes().iter().find(|node| node.port() != register.port()).unwrap();
    let pair = Pair::on(link).await;
    let without = async |bad: &Server| {
        for &(_, key) in keys.iter().filter(|(shard, _)| shard.port() == bad.port()) {
            let version = pair.write(key);
            assert_eq!(pair.a.invalidate(&key).await.unwrap(), Delivery::Queued);
            assert_eq!(value(pair.a.get(&key).await), Some(version));
        }
        for &(_, key) in keys.iter().filter(|(shard, _)| shard.port() != bad.port()) {
            if bad.port() == register.port() {
                // A `clear` could go unheard, so L1 is stale, but the other shards are still used.
                let version = pair.write(key);
                assert_eq!(pair.a.invalidate(&key).await.unwrap(), Delivery::Confirmed);
                eventually("the notice is heard", || async {
                    value(pair.b.get(&key).await) == Some(version)
                })
                .await;
            } else {
                eventually("another shard's key is unaffected", || pair.is_coherent(key)).await;
            }
        }
        assert_eq!(pair.b.get_many(0..12).await.unwrap().len(), 12);
    };
    let healed = async || {
        cluster.settle().await;
        until_replayed(&pair.a).await;
        for &(_, key) in &keys {
            eventually("the shard is used again", || pair.is_coherent(key)).await;
        }
    };
    let through_a_freeze = async |frozen: &Server| {
        frozen.freeze();
        without(frozen).await;
        frozen.thaw();
        healed().await;
    };

    healed().await;
    through_a_freeze(register).await;
    through_a_freeze(other).await;
    let dead = other;
    dead.kill();
    without(dead).await;

    // An instance that starts now can use the other shards too.
    let late = Pair::on(link).await;
    for &(_, key) in keys.iter().filter(|(shard, _)| shard.port() != dead.port()) {
        eventually("a new instance uses a good shard", || late.is_coherent(key)).await;
    }
    assert_idle([&*pair.a, &*pair.b, &*late.a, &*late.b]).await;
}
