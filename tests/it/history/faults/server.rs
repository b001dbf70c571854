//! Faults of a server.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use testbed::{Deployment, Sentinel, Server, eventually};
use tokio::time::{sleep, timeout};

use super::Fault::{self, *};
use super::past_the_bound;
use crate::history::caller::Caller;
use crate::history::calls::Call;
use crate::history::fleet::{Fleet, INSTANCES, NAME};
use crate::history::record::Cause;
use crate::support::ms;

/// The type of the cluster bus's packets that carry a `PUBLISH`.
const PUBLISH_PACKETS: &str = "4";

/// Everything has been repaired when this returns.
pub(super) async fn strike(deployment: &Deployment, fleet: &Fleet, fault: Fault, rng: &mut Rng) {
    let key = match rng.u8(..4) {
        0 => format!("herdless:{NAME}#register"),
        _ => format!("herdless:{NAME}:{}", rng.u8(..8)),
    };
    let (primary, saved) = (deployment.owner(&key).await, fleet.recorder.now());
    // The writes of this time are lost. It is no fault yet, so that they count as heard.
    let time_to_lose = match (fault, deployment) {
        (Failover, Deployment::Standalone(_)) => Some(ms(rng.u64(300..2_500))),
        (Rollback, _) => Some(ms(rng.u64(3_000..4_000))),
        _ => None,
    };
    if let Some(time) = time_to_lose {
        primary.save_snapshot().await;
        sleep(time).await;
    }
    let start = fleet.recorder.now();
    match fault {
        Rollback => roll_back(primary, fleet, saved, rng).await,
        Demote => demote(primary, fleet, rng).await,
        LeadToReplica => lead_to_replica(deployment, fleet, rng).await,
        _ => disturb(deployment, primary, &key, fault, rng).await,
    }
    if fault == Failover && time_to_lose.is_some() {
        fleet.recorder.trouble(saved, Cause::Failover, None);
    }
    deployment.heal().await;
    fleet.recorder.trouble(start, Cause::Fault(fault), None);
}

/// The faults that concern the servers alone. `primary` holds `key`.
async fn disturb(
    deployment: &Deployment,
    primary: &Server,
    key: &str,
    fault: Fault,
    rng: &mut Rng,
) {
    let length = ms(rng.u64(300..2_500));
    match (fault, deployment) {
        (Kill, Deployment::Standalone(_)) => {
            primary.kill();
            sleep(length).await;
        }
        (Kill, _) => deployment.crash_owner(key).await,
        (Failover, Deployment::Standalone(_)) => primary.restart_from_snapshot().await,
        (Failover, Deployment::Sentinel(it)) => {
            let request = ["SENTINEL", "FAILOVER", Sentinel::SERVICE];
            hand_over(primary, &it.sentinels()[0], &request).await;
        }
        (Failover, Deployment::Cluster(it)) => {
            hand_over(primary, it.replica_of(primary).await, &["CLUSTER", "FAILOVER"]).await;
        }
        (Freeze, _) => {
            primary.freeze();
            sleep(length).await;
            primary.thaw();
        }
        (RestartEmpty, _) => primary.restart().await,
        (FlushScripts, _) => primary.run(&["SCRIPT", "FLUSH"]).await,
        (FlushData, _) => _ = primary.try_run::<()>(&["FLUSHALL"]).await,
        (OutOfMemory, _) => {
            primary.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
            sleep(length).await;
            primary.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;
        }
        (Reshard, Deployment::Cluster(it)) => {
            let mut others = it.primaries().await;
            others.retain(|other| other.port() != primary.port());
            let to = rng.choice(others).unwrap();
            let migration = it.begin_migration(it.slot(key).await, to).await;
            sleep(length / 8).await;
            migration.move_keys(1).await;
            sleep(length / 8).await;
            migration.finish().await;
        }
        (DropOnBus, _) => {
            filter_bus(deployment, PUBLISH_PACKETS).await;
            sleep(past_the_bound(rng)).await;
            filter_bus(deployment, "-1").await;
        }
        _ => unreachable!("{fault:?} does not strike this kind of server"),
    }
}

async fn filter_bus(deployment: &Deployment, packets: &str) {
    for node in deployment.nodes() {
        node.run::<()>(&["DEBUG", "DROP-CLUSTER-PACKET-FILTER", packets]).await;
    }
}

/// Goes back to the snapshot that was taken at `saved`. One instance is cut off meanwhile, so that
/// only those who heard its writes can keep the old values out.
async fn roll_back(primary: &Server, fleet: &Fleet, saved: Duration, rng: &mut Rng) {
    let writer = rng.usize(..INSTANCES);
    let wires = &fleet.wires[writer];
    let _turn = wires.turn.lock().await;
    let start = fleet.recorder.now();
    wires.relays.iter().for_each(|relay| relay.all().disconnect());

    let mut steps = redis::pipe();
    steps.atomic().cmd("DEBUG").arg(&["RELOAD", "NOSAVE"]).cmd("DEBUG").arg("CHANGE-REPL-ID");
    // Neither step is replicated, so the pair must sync anew, even if they have swapped roles.
    for peer in ["replica", "master"] {
        steps.cmd("CLIENT").arg(&["KILL", "TYPE", peer]);
    }
    let config = redis::AsyncConnectionConfig::new()
        .set_connection_timeout(Some(testbed::PATIENCE))
        .set_response_timeout(Some(testbed::PATIENCE));
    let client = redis::Client::open(primary.url()).unwrap();
    let mut admin = client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
    steps.exec_async(&mut admin).await.unwrap();
    fleet.recorder.trouble(saved, Cause::Failover, None);

    // Once before any heartbeat can have shown the rollback, and once when every write is overdue.
    tokio::join!(peek_at_cold_keys(fleet), sleep(past_the_bound(rng)));
    peek_at_cold_keys(fleet).await;
    wires.restore();
    fleet.recorder.trouble(start, Cause::Fault(Cut), Some(writer));
}

/// The callers have long since brought the new values of the hot keys into L1.
async fn peek_at_cold_keys(fleet: &Fleet) {
    let peek = |instance| async move {
        let caller = &Caller::new(fleet, instance);
        stream::iter(10..200)
            .for_each_concurrent(16, |key| caller.read(Call::GetCached, key))
            .await;
    };
    join_all((0..INSTANCES).map(peek)).await;
}

async fn demote(primary: &Server, fleet: &Fleet, rng: &mut Rng) {
    let _dead = follow_a_dead_primary(primary).await;
    let start = fleet.recorder.now();
    sleep(past_the_bound(rng)).await;
    fleet.recorder.trouble(start, Cause::NoPrimary, None);
    primary.run::<()>(&["REPLICAOF", "NO", "ONE"]).await;
}

async fn lead_to_replica(deployment: &Deployment, fleet: &Fleet, rng: &mut Rng) {
    let source = match deployment {
        // Sentinels do not discover a replica's replica, so they never promote this one.
        Deployment::Sentinel(it) => it.replica().await,
        _ => &deployment.nodes()[0],
    };
    let follow = ["--replicaof", "127.0.0.1", &source.port().to_string()];
    let replica = Server::builder().args(follow).start().await;
    eventually("the replica syncs", || async {
        let info = replica.try_run::<String>(&["INFO", "replication"]).await;
        info.is_ok_and(|info| info.contains("master_link_status:up"))
    })
    .await;

    let instance = rng.usize(..INSTANCES);
    let wires = &fleet.wires[instance];
    let _turn = wires.turn.lock().await;
    let start = fleet.recorder.now();
    wires.divert(replica.addr());
    sleep(ms(rng.u64(300..1_000))).await;
    let _dead = follow_a_dead_primary(&replica).await;
    sleep(past_the_bound(rng)).await;
    fleet.recorder.trouble(start, Cause::NoPrimary, Some(instance));
    wires.end_diversion();
    replica.kill();
}

/// Returns the dead primary, whose port stays reserved while it is kept.
async fn follow_a_dead_primary(server: &Server) -> Server {
    let dead = Server::start().await;
    dead.kill();
    server.run::<()>(&["REPLICAOF", "127.0.0.1", &dead.port().to_string()]).await;
    dead
}

/// Asks until the primary has stepped down, since a busy host can make an attempt time out.
async fn hand_over(primary: &Server, asked: &Server, request: &[&str]) {
    for _ in 0..5 {
        let _ = asked.try_run::<()>(request).await;
        let demoted = async {
            // Sentinel closes a deposed primary's connections.
            while !(primary.try_run::<String>(&["INFO", "replication"]).await)
                .is_ok_and(|info| info.contains("role:slave"))
            {
                sleep(ms(50)).await;
            }
        };
        if timeout(Duration::from_secs(8), demoted).await.is_ok() {
            return;
        }
    }
    panic!("the primary did not step down");
}
