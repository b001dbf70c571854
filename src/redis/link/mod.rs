//! The link: connections, routing, the subscription and the heartbeat, for any topology.
//!
//! Every topology is a set of primaries that own slots: one that owns them all, or a cluster's.
//! Each has a [node](node) with one connection for commands, its own breaker and its own clock.
//! One [subscription](subscription) carries the notices of every cache on the link.

#[cfg(feature = "cluster")]
mod cluster;
mod command;
mod coverage;
pub(super) mod credentials;
pub(super) mod dial;
mod exchange;
mod fault;
mod hello;
mod lag;
mod net;
mod node;
mod offset;
#[cfg(feature = "sentinel")]
pub(super) mod sentinel;
mod subscribers;
mod subscription;
#[cfg(feature = "tls")]
pub(super) mod tls;
pub(super) mod url;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;

pub(super) use self::command::{Command, Reply, Script};
pub(super) use self::coverage::Coverage;
pub use self::credentials::Credentials;
use self::dial::{Dialer, Endpoint};
pub(super) use self::fault::Fault;
use self::net::Net;
pub(super) use self::node::ReplicationId;
pub(super) use self::offset::{Offset, RedisTime};
pub(super) use self::subscribers::Subscriber;
use self::subscribers::Subscribers;
use crate::clock::deadline_after;
use crate::daemon::Daemon;
use crate::policy::backoff;

pub(super) struct Link {
    settings: Arc<Settings>,
    subscribers: Arc<Subscribers>,
    supervisor: Daemon<Arc<Net>>,
    /// Keeps the last listener's leaving from stopping a run that a new one has just found going.
    door: Mutex<()>,
}

/// Tells whether two keys have the same primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ShardId(usize);

pub(super) struct Settings {
    pub(super) topology: Topology,
    pub(super) dialer: Dialer,
    pub(super) database: i64,
    pub(super) key_prefix: String,
    pub(super) command_timeout: Duration,
}

#[derive(Debug)]
pub(super) enum Topology {
    Standalone(Endpoint),
    #[cfg(feature = "sentinel")]
    Sentinel(sentinel::Sentinels),
    #[cfg(feature = "cluster")]
    Cluster(Vec<Endpoint>),
}

impl Topology {
    fn is_cluster(&self) -> bool {
        match self {
            #[cfg(feature = "cluster")]
            Self::Cluster(_) => true,
            _ => false,
        }
    }
}

impl Settings {
    fn connect_timeout(&self) -> Duration {
        (5 * self.command_timeout).max(Duration::from_secs(1))
    }
}

/// The time to the next heartbeat. Its jitter keeps instances from beating in step.
pub(super) fn heartbeat() -> Duration {
    Duration::from_millis(fastrand::u64(400..=600))
}

/// The pauses between attempts to connect: from 10 ms to at most half a second.
fn reconnect_pauses() -> impl Iterator<Item = Duration> {
    backoff(Duration::from_millis(10), Duration::from_millis(250))
}

impl Link {
    pub(super) fn new(settings: Settings) -> Self {
        let (subscribers, door) = Default::default();
        Self { settings: Arc::new(settings), subscribers, supervisor: Daemon::new(), door }
    }

    pub(super) fn start(&self, runtime: &Handle) {
        let start = || {
            self.subscribers.restarted();
            let net = Net::new(self.settings.clone(), self.subscribers.clone());
            (net.clone(), net.supervise())
        };
        self.supervisor.ensure(runtime, start);
    }

    pub(super) fn attach(&self, listener: &Arc<dyn Subscriber>) {
        let _door = self.door.lock();
        self.subscribers.add(listener);
    }

    /// The connections close with the last listener, and open again for a new one.
    pub(super) fn detach(&self, listener: &dyn Subscriber) {
        let _door = self.door.lock();
        if self.subscribers.remove(listener) == 0 {
            self.supervisor.stop();
        }
    }

    /// Sends the commands within one command deadline. One reply for each, in order.
    pub(super) async fn run(&self, commands: &[Command]) -> Vec<Result<Reply, Fault>> {
        match self.supervisor.current() {
            Some(net) => net.run(commands, self.deadline()).await,
            None => commands.iter().map(|_| Err(Fault::not_connected())).collect(),
        }
    }

    /// The clock of the primary that owns `key`, or why that primary cannot be used.
    pub(super) fn offset(&self, key: &[u8]) -> Result<Offset, Fault> {
        let net = self.supervisor.current().ok_or_else(Fault::not_connected)?;
        Ok(net.owner(key)?.session()?.offset())
    }

    /// The history that `key`'s primary had when it was last reached.
    pub(super) fn replication_id(&self, key: &[u8]) -> Option<ReplicationId> {
        self.supervisor.current()?.owner(key).ok()?.lineage.load()
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.settings.topology.is_cluster()
    }

    /// The default outside a cluster, and for a key that has no known owner.
    pub(super) fn shard(&self, key: &[u8]) -> ShardId {
        let net = self.is_cluster().then(|| self.supervisor.current()).flatten();
        let owner = net.and_then(|net| net.owner(key).ok());
        ShardId(owner.map_or(0, |node| Arc::as_ptr(&node).addr()))
    }

    pub(super) fn any_primary_answers(&self) -> bool {
        self.supervisor
            .current()
            .is_some_and(|net| net.primaries().iter().any(|node| node.session().is_ok()))
    }

    pub(super) fn all_primaries_answer(&self) -> bool {
        self.supervisor.current().is_some_and(|net| net.all_primaries_answer())
    }

    pub(super) fn deadline(&self) -> Instant {
        deadline_after(self.command_timeout())
    }

    pub(super) fn command_timeout(&self) -> Duration {
        self.settings.command_timeout
    }

    pub(super) fn connect_timeout(&self) -> Duration {
        self.settings.connect_timeout()
    }

    pub(super) fn key_prefix(&self) -> &str {
        &self.settings.key_prefix
    }

    pub(super) fn database(&self) -> i64 {
        self.settings.database
    }
}
