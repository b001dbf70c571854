//! The faults. They come in storms: one strikes a server while three strike links or the origin.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use testbed::{Deployment, Relay, Sentinel, Server};
use tokio::time::{sleep, timeout};

use super::fleet::{Fleet, INSTANCES, NAME};
use super::record::Cause;
use crate::support::ms;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    /// A primary dies, and stays dead until it is replaced.
    Kill,
    /// A primary hands over. A standalone server goes back to a snapshot, which also loses writes.
    Failover,
    Freeze,
    RestartEmpty,
    FlushScripts,
    FlushData,
    OutOfMemory,
    Reshard,

    Cut,
    /// Connections stay open, and carry nothing.
    Blackhole,
    DelayReplies,
    /// Commands reach Redis after their callers have given up.
    DelayRequests,
    DelayNotices,
    CutSubscription,
    SilenceSubscription,
    OriginOutage,
}

use Fault::*;

const ON_SERVERS: [Fault; 8] =
    [Kill, Failover, Freeze, RestartEmpty, FlushScripts, FlushData, OutOfMemory, Reshard];
const ELSEWHERE: [Fault; 8] = [
    Cut,
    Blackhole,
    DelayReplies,
    DelayRequests,
    DelayNotices,
    CutSubscription,
    SilenceSubscription,
    OriginOutage,
];

/// Deals every kind once before it deals any twice.
struct Deck {
    kinds: Vec<Fault>,
    left: Vec<Fault>,
    rng: Rng,
}

impl Deck {
    fn deal(&mut self) -> Fault {
        if self.left.is_empty() {
            self.left = self.kinds.clone();
            self.rng.shuffle(&mut self.left);
        }
        self.left.pop().unwrap()
    }
}

pub(super) struct Weather<'a> {
    deployment: &'a Deployment,
    fleet: &'a Fleet,
    on_servers: Deck,
    elsewhere: Deck,
    pub(super) struck: BTreeMap<Fault, u64>,
}

impl<'a> Weather<'a> {
    pub(super) fn new(deployment: &'a Deployment, fleet: &'a Fleet, rng: &mut Rng) -> Self {
        let mut kinds = ON_SERVERS.to_vec();
        kinds.retain(|kind| *kind != Reshard || matches!(deployment, Deployment::Cluster(_)));
        // Even the shortest run loses a primary.
        let left = vec![if rng.bool() { Kill } else { Failover }];
        let on_servers = Deck { kinds, left, rng: rng.fork() };
        let elsewhere = Deck { kinds: ELSEWHERE.to_vec(), left: Vec::new(), rng: rng.fork() };
        Self { deployment, fleet, on_servers, elsewhere, struck: BTreeMap::new() }
    }

    pub(super) fn faults(&self) -> u64 {
        self.struck.values().sum()
    }

    /// Everything has been repaired when this returns.
    pub(super) async fn storm(&mut self) {
        let (deployment, fleet) = (self.deployment, self.fleet);
        let (major, minor) = (self.on_servers.deal(), [(); 3].map(|()| self.elsewhere.deal()));
        let on_links = async {
            for fault in minor {
                strike_instance(fleet, fault, &mut self.elsewhere.rng).await;
            }
        };
        let on_server = async {
            let rng = &mut self.on_servers.rng;
            sleep(ms(rng.u64(..1_500))).await;
            let start = fleet.recorder.now();
            strike_server(deployment, fleet, major, rng).await;
            deployment.heal().await;
            fleet.recorder.trouble(start, Cause::Fault(major), None);
        };
        tokio::join!(on_links, on_server);
        for fault in minor.into_iter().chain([major]) {
            *self.struck.entry(fault).or_default() += 1;
        }
    }
}

async fn strike_instance(fleet: &Fleet, fault: Fault, rng: &mut Rng) {
    let instance = rng.usize(..INSTANCES);
    // One in four outlasts the time for which an instance may trust its entries.
    let length = ms(if rng.u8(..4) == 0 { rng.u64(2_200..3_000) } else { rng.u64(200..900) });
    if fault == OriginOutage {
        fleet.origin.failing.store(true, SeqCst);
        sleep(length).await;
        return fleet.origin.failing.store(false, SeqCst);
    }
    let (start, relays) = (fleet.recorder.now(), &fleet.wires[instance].relays);
    let strike: &dyn Fn(&Relay, u64) = &|relay, share| match fault {
        Cut => relay.all().disconnect(),
        Blackhole => relay.all().discard(),
        DelayReplies => relay.commands().replies().delay(ms(20 + 2 * share)),
        DelayRequests => relay.commands().requests().delay(ms(100 + 5 * share)),
        DelayNotices => relay.subscription().replies().delay(ms(100 + 6 * share)),
        CutSubscription => relay.subscription().disconnect(),
        SilenceSubscription => relay.subscription().discard(),
        _ => unreachable!("{fault:?} strikes a server"),
    };
    let share = rng.u64(..100);
    relays.iter().for_each(|relay| strike(relay, share));
    sleep(length).await;
    relays.iter().for_each(|relay| relay.all().restore());
    fleet.recorder.trouble(start, Cause::Fault(fault), Some(instance));
}

async fn strike_server(deployment: &Deployment, fleet: &Fleet, fault: Fault, rng: &mut Rng) {
    let key = match rng.u8(..4) {
        0 => format!("herdless:{NAME}#register"),
        _ => format!("herdless:{NAME}:{}", rng.u8(..8)),
    };
    let (primary, length) = (deployment.owner(&key).await, ms(rng.u64(300..2_500)));
    match (fault, deployment) {
        (Kill, Deployment::Standalone(_)) => {
            primary.kill();
            sleep(length).await;
        }
        (Kill, _) => deployment.crash_owner(&key).await,
        (Failover, Deployment::Standalone(_)) => {
            let start = fleet.recorder.now();
            primary.save_snapshot().await;
            sleep(length).await;
            primary.restart_from_snapshot().await;
            fleet.recorder.trouble(start, Cause::Failover, None);
        }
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
            let migration = it.begin_migration(it.slot(&key).await, to).await;
            sleep(length / 8).await;
            migration.move_keys(1).await;
            sleep(length / 8).await;
            migration.finish().await;
        }
        _ => unreachable!("{fault:?} does not strike this kind of server"),
    }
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
