//! The link: connections, routing, the subscription and the heartbeat, for any topology.
//!
//! Every topology is a set of primaries that own slots: one that owns them all, or a cluster's.
//! Each has a [node](node) with one connection for commands, its own breaker and its own clock.
//! One [subscription](subscription) carries the notices of every cache on the link.

mod audience;
#[cfg(feature = "cluster")]
mod cluster;
mod command;
mod credentials;
mod dial;
mod exchange;
mod fault;
mod handle;
mod hello;
mod lag;
mod net;
mod node;
mod offset;
#[cfg(feature = "sentinel")]
mod sentinel;
mod subscription;
#[cfg(feature = "tls")]
mod tls;
mod url;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;

use self::audience::Audience;
pub(super) use self::audience::Listener;
pub(super) use self::command::{Command, Reply, Script};
pub use self::credentials::Credentials;
use self::dial::{Dialer, Endpoint};
pub(super) use self::fault::Fault;
pub use self::handle::{Redis, RedisBuilder};
use self::net::Net;
pub(super) use self::node::Lineage;
pub(super) use self::offset::{Offset, RedisTime};
use crate::clock::deadline_after;
use crate::daemon::Daemon;
use crate::policy::backoff;

pub(super) struct Link {
    settings: Arc<Settings>,
    audience: Arc<Audience>,
    supervisor: Daemon<Arc<Net>>,
    /// Keeps the last listener's leaving from stopping a run that a new one has just found going.
    door: Mutex<()>,
}

/// Tells whether two keys have the same primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Shard(usize);

struct Settings {
    topology: Topology,
    dialer: Dialer,
    database: i64,
    key_prefix: String,
    command_timeout: Duration,
}

#[derive(Debug)]
enum Topology {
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
    fn new(settings: Settings) -> Self {
        let (audience, door) = Default::default();
        Self { settings: Arc::new(settings), audience, supervisor: Daemon::new(), door }
    }

    pub(super) fn start(&self, runtime: &Handle) {
        let start = || {
            self.audience.restarted();
            let net = Net::new(self.settings.clone(), self.audience.clone());
            (net.clone(), net.supervise())
        };
        self.supervisor.ensure(runtime, start);
    }

    pub(super) fn attach(&self, listener: &Arc<dyn Listener>) {
        let _door = self.door.lock();
        self.audience.add(listener);
    }

    /// The connections close with the last listener, and open again for a new one.
    pub(super) fn detach(&self, listener: &dyn Listener) {
        let _door = self.door.lock();
        if self.audience.remove(listener) == 0 {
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

    pub(super) fn is_cluster(&self) -> bool {
        self.settings.topology.is_cluster()
    }

    /// The default outside a cluster, and for a key that has no known owner.
    pub(super) fn shard(&self, key: &[u8]) -> Shard {
        let net = self.is_cluster().then(|| self.supervisor.current()).flatten();
        let owner = net.and_then(|net| net.owner(key).ok());
        Shard(owner.map_or(0, |node| Arc::as_ptr(&node).addr()))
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
