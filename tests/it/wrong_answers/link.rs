//! Replicas, rollbacks and dropped notices: a link that has no proof of hearing every write.

use std::time::Duration;

use herdless::{Delivery, ErrorKind, LinkState, Source};
use testbed::{Cluster, Relay, Server, eventually, within};

use crate::support::{Instance, Origin, assert_idle, local, patient, shared, value};
use crate::topologies::{
    REGISTER, Switchboard, address, key_on, read, replicate, stall_replication, until_fresh,
    until_link,
};

/// Within this, no instance calls an overwritten value fresh.
const BOUND: Duration = Duration::from_secs(2);

async fn is_fresh_at(cache: &Instance, key: u64, version: u64) -> bool {
    cache.get(&key).await.unwrap().is_some_and(|it| *it == version && !it.is_stale())
}

/// The bound is the promise, so this waits it out.
async fn assert_not_fresh_after_the_bound(cache: &Instance, key: u64, old: u64) {
    tokio::time::sleep(BOUND).await;
    assert!(!is_fresh_at(cache, key, old).await, "key {key} is fresh at its old version");
}

async fn until_cause(cache: &Instance, words: &str) {
    eventually(words, || async {
        cache.ready().await.is_err_and(|error| {
            error.kind() == ErrorKind::RedisUnavailable && error.to_string().contains(words)
        })
    })
    .await;
    assert!(cache.stats().last_link_error.unwrap().contains(words));
}

async fn write(origin: &Origin, writer: &Instance, key: u64, version: u64) {
    origin.write(key, version);
    assert_eq!(writer.invalidate(&key).await.unwrap(), Delivery::Confirmed);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_makes_nothing_fresh_and_ready_says_what_it_is() {
    let ((primary, replica), origin) =
        (tokio::join!(Server::start(), Server::start()), Origin::default());
    replicate(&replica, &primary).await;
    let b = origin.serve(shared(&primary.url())).await;
    b.get(&7).await.unwrap();
    stall_replication(&primary, &replica).await;

    let a = origin.attach(shared(&replica.url()));
    until_cause(&a, "is a replica").await;
    assert_eq!((read(&a, 7).await, a.stats().link), ((1, Source::Origin), LinkState::Down));
    write(&origin, &b, 7, 2).await;
    assert!(!is_fresh_at(&a, 7, 1).await);
    assert_eq!(value(a.get_strict(&7).await), Some(2));
    let ran = replica.commands().await;
    assert_eq!(["get", "mget", "eval", "subscribe"].map(|name| ran.of(name)), [0; 4]);

    replica.run::<()>(&["REPLICAOF", "NO", "ONE"]).await;
    until_link(&a, LinkState::Up).await;
    assert_idle([&*a, &*b]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_that_becomes_a_replica_under_open_connections_counts_as_down() {
    for rule in ["+info", "-info"] {
        let ((server, primary), origin) =
            (tokio::join!(Server::start(), Server::start()), Origin::default());
        server.run::<()>(&["ACL", "SETUSER", "default", rule]).await;
        let a = origin.serve(shared(&server.url())).await;
        until_fresh(&a, 7, 1).await;
        // It never syncs, so it keeps its data and its replication id.
        primary.freeze();
        server.run::<()>(&["REPLICAOF", "127.0.0.1", &primary.port().to_string()]).await;
        assert_not_fresh_after_the_bound(&a, 7, 1).await;
        until_cause(&a, "is a replica").await;
        assert_idle([&*a]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscription_that_a_balancer_sends_elsewhere_proves_nothing() {
    for (rule, cause) in
        [("+info", "is a replica"), ("-info", "is a replica"), ("+info", "replication id")]
    {
        let ((primary, other), origin) =
            (tokio::join!(Server::start(), Server::start()), Origin::default());
        if cause == "is a replica" {
            replicate(&other, &primary).await;
            stall_replication(&primary, &other).await;
        }
        primary.run::<()>(&["ACL", "SETUSER", "default", rule]).await;
        let balancer = Switchboard::to(&primary).await;
        let a = origin.serve(shared(&balancer.url)).await;
        until_fresh(&a, 7, 1).await;

        balancer.switch(&other);
        primary.run::<()>(&["CLIENT", "KILL", "TYPE", "pubsub"]).await;
        until_cause(&a, cause).await;
        let b = origin.serve(shared(&primary.url())).await;
        write(&origin, &b, 7, 2).await;
        assert!(!is_fresh_at(&a, 7, 1).await, "{rule} {cause}");

        balancer.switch(&primary);
        until_fresh(&a, 7, 2).await;
        assert_idle([&*a, &*b]).await;
    }
}

/// `writer` invalidates the key 7, and the server takes that back without closing a connection.
async fn write_and_roll_back(server: &Server, origin: &Origin, writer: &Instance) {
    writer.get(&7).await.unwrap();
    let old: Vec<u8> = server.run(&["GET", &address(7)]).await;
    write(origin, writer, 7, 2).await;
    server.query::<()>(redis::cmd("SET").arg(address(7)).arg(old)).await.unwrap();
    server.run::<()>(&["DEBUG", "CHANGE-REPL-ID"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_heartbeat_takes_a_rollback_under_open_connections_for_a_failover() {
    let (server, origin) = (Server::start().await, Origin::default());
    let writer = origin.serve(shared(&server.url())).await;
    write_and_roll_back(&server, &origin, &writer).await;
    eventually("the delete is sent again", || async { server.keys("*:7").await.is_empty() }).await;
    until_fresh(&writer, 7, 2).await;
    assert_idle([&*writer]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_does_not_read_its_own_invalidated_value_straight_after_a_rollback() {
    let (server, origin) = (Server::start().await, Origin::default());
    let writer = origin.serve(shared(&server.url())).await;
    write_and_roll_back(&server, &origin, &writer).await;
    assert_eq!(value(writer.get(&7).await), Some(2));
    assert_idle([&*writer]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_notice_that_the_cluster_bus_drops_is_heard_from_its_own_primary() {
    let (cluster, origin) = (Cluster::start().await, Origin::default());
    let options = || local().redis(patient().cluster(cluster.urls()).unwrap());
    let (a, b) = (origin.serve(options()).await, origin.serve(options()).await);
    let mut keys = Vec::new();
    for node in cluster.nodes() {
        keys.push(key_on(&cluster, node).await);
        // The bus's packet type for PUBLISH.
        node.run::<()>(&["DEBUG", "DROP-CLUSTER-PACKET-FILTER", "4"]).await;
    }
    // The second round publishes the same bytes as the first.
    for version in [1, 2] {
        for &key in &keys {
            until_fresh(&b, key, version).await;
            write(&origin, &a, key, version + 1).await;
            within(BOUND, "the notice is heard", || is_fresh_at(&b, key, version + 1)).await;
        }
    }
    assert_idle([&*a, &*b]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shard_that_cannot_be_heard_makes_only_its_own_keys_stale() {
    let (cluster, origin) = (Cluster::start().await, Origin::default());
    let cache = origin.serve(local().redis(patient().cluster(cluster.urls()).unwrap())).await;
    let register = cluster.owner(REGISTER).await;
    let mut others = cluster.nodes().iter().filter(|node| node.port() != register.port());
    let (bad, good) = (others.next().unwrap(), others.next().unwrap());
    let (bad_key, good_key) = (key_on(&cluster, bad).await, key_on(&cluster, good).await);
    until_fresh(&cache, bad_key, 1).await;
    until_fresh(&cache, good_key, 1).await;
    let silence = async |node: &Server| {
        node.run::<()>(&["ACL", "SETUSER", "default", "resetchannels"]).await;
    };

    silence(bad).await;
    assert_not_fresh_after_the_bound(&cache, bad_key, 1).await;
    assert!(is_fresh_at(&cache, good_key, 1).await, "another shard's key is stale");
    silence(register).await;
    assert_not_fresh_after_the_bound(&cache, good_key, 1).await;
    assert_idle([&*cache]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscription_that_answers_but_loses_messages_ends_freshness() {
    let (server, origin) = (Server::start().await, Origin::default());
    let relay = Relay::start(&server).await;
    let a = origin.serve(shared(&relay.url())).await;
    let b = origin.serve(shared(&server.url())).await;
    until_fresh(&a, 7, 1).await;
    relay.drop_messages();
    write(&origin, &b, 7, 2).await;
    assert_not_fresh_after_the_bound(&a, 7, 1).await;
    until_cause(&a, "does not deliver published messages").await;
    relay.subscription().restore();
    until_fresh(&a, 7, 2).await;
    assert_idle([&*a, &*b]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_acl_that_grants_only_the_caches_channel_still_gives_fresh_values() {
    let (server, origin) = (Server::start().await, Origin::default());
    server.run::<()>(&["ACL", "SETUSER", "default", "resetchannels", "&herdless:test#0"]).await;
    let cache = origin.serve(shared(&server.url())).await;
    until_fresh(&cache, 7, 1).await;
    let pings = || async { server.commands().await.of("ping") >= 5 };
    eventually("the first heartbeat has run out", pings).await;
    let held = cache.get(&7).await.unwrap().unwrap();
    assert_eq!((held.source(), held.is_stale()), (Source::L1, false));
    assert_idle([&*cache]).await;
}
