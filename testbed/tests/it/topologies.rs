use testbed::{Cluster, Sentinel, Topology, eventually};

async fn survives_two_crashes(topology: Topology) {
    let deployment = topology.start().await;
    for _ in 0..2 {
        let old = deployment.owner("key").await.port();
        deployment.crash_owner("key").await;
        let new = deployment.owner("key").await;
        assert_eq!(new.port() == old, topology == Topology::Standalone);
        let write = || async { new.try_run::<()>(&["SET", "key", "1"]).await.is_ok() };
        eventually("the new primary takes writes", write).await;

        deployment.heal().await;
        assert_eq!(deployment.keys("*").await, ["key"]);
    }
}

#[tokio::test]
async fn standalone_survives_two_crashes() {
    survives_two_crashes(Topology::Standalone).await;
}

#[tokio::test]
async fn sentinel_survives_two_crashes() {
    survives_two_crashes(Topology::Sentinel).await;
}

#[tokio::test]
async fn cluster_survives_two_crashes() {
    survives_two_crashes(Topology::Cluster).await;
}

#[tokio::test]
async fn sentinel_fails_over_on_request_with_passwords() {
    let builder = Sentinel::builder().password("data");
    let sentinel = builder.sentinel_password("watch").start().await;
    let old = sentinel.primary().await;
    assert_ne!(sentinel.failover().await.port(), old.port());
    sentinel.settle().await;
    assert_eq!(old.info("role").await.unwrap(), "slave");
}

#[tokio::test]
async fn cluster_migrates_a_slot_in_steps_and_fails_over_on_request() {
    let cluster = Cluster::with_replicas().await;
    let (from, to) = (cluster.owner("a").await, cluster.owner("b").await);
    from.run::<()>(&["MSET", "{a}1", "1", "{a}2", "2"]).await;

    let migration = cluster.begin_migration(cluster.slot("a").await, to).await;
    assert_eq!(migration.move_keys(1).await, 1);
    let missing = from.try_run::<()>(&["GET", "{a}3"]).await.unwrap_err();
    assert_eq!(missing.code(), Some("ASK"));
    migration.finish().await;
    assert_eq!(cluster.owner("a").await.port(), to.port());

    let successor = cluster.failover(to).await;
    assert_eq!(cluster.owner("a").await.port(), successor.port());
    assert_eq!(successor.keys("*").await, ["{a}1", "{a}2"]);
}
