//! One interface over the three ways to run Redis.

use crate::{Cluster, Commands, Sentinel, Server};

/// A way to run Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    /// One server.
    Standalone,
    /// A primary, a replica and three sentinels.
    Sentinel,
    /// Three primaries with a replica each.
    Cluster,
}

impl Topology {
    /// All three.
    pub const ALL: [Self; 3] = [Self::Standalone, Self::Sentinel, Self::Cluster];

    /// Starts the servers and waits until they are ready.
    pub async fn start(self) -> Deployment {
        match self {
            Self::Standalone => Deployment::Standalone(Box::new(Server::start().await)),
            Self::Sentinel => Deployment::Sentinel(Box::new(Sentinel::start().await)),
            Self::Cluster => Deployment::Cluster(Cluster::with_replicas().await),
        }
    }
}

/// The running servers of a [`Topology`].
#[derive(Debug)]
pub enum Deployment {
    /// One server.
    Standalone(Box<Server>),
    /// Servers under Sentinel.
    Sentinel(Box<Sentinel>),
    /// A cluster.
    Cluster(Cluster),
}

impl Deployment {
    /// Which kind this is.
    pub fn topology(&self) -> Topology {
        match self {
            Self::Standalone(_) => Topology::Standalone,
            Self::Sentinel(_) => Topology::Sentinel,
            Self::Cluster(_) => Topology::Cluster,
        }
    }

    /// What a client is given: the server's URL, the sentinels', or the nodes'.
    pub fn urls(&self) -> Vec<String> {
        match self {
            Self::Standalone(server) => vec![server.url()],
            Self::Sentinel(sentinel) => sentinel.urls(),
            Self::Cluster(cluster) => cluster.urls(),
        }
    }

    /// Every server that holds data, whatever its role and state.
    pub fn nodes(&self) -> &[Server] {
        match self {
            Self::Standalone(server) => std::slice::from_ref(server),
            Self::Sentinel(sentinel) => sentinel.nodes(),
            Self::Cluster(cluster) => cluster.nodes(),
        }
    }

    /// The servers that take writes.
    pub async fn primaries(&self) -> Vec<&Server> {
        match self {
            Self::Standalone(server) => vec![server],
            Self::Sentinel(sentinel) => vec![sentinel.primary().await],
            Self::Cluster(cluster) => cluster.primaries().await,
        }
    }

    /// The primary of a Redis key.
    pub async fn owner(&self, key: impl AsRef<[u8]>) -> &Server {
        match self {
            Self::Standalone(server) => server,
            Self::Sentinel(sentinel) => sentinel.primary().await,
            Self::Cluster(cluster) => cluster.owner(key).await,
        }
    }

    /// Runs a command, such as `FLUSHALL`, on every primary.
    pub async fn run_on_primaries(&self, words: &[&str]) {
        for primary in self.primaries().await {
            primary.run::<()>(words).await;
        }
    }

    /// The keys that match a glob on any primary, sorted.
    pub async fn keys(&self, pattern: &str) -> Vec<String> {
        let mut keys = Vec::new();
        for primary in self.primaries().await {
            keys.extend(primary.keys(pattern).await);
        }
        keys.sort();
        keys
    }

    /// The primaries' [`Server::commands`], summed. Those of sentinels and replicas are among them.
    pub async fn commands(&self) -> Commands {
        let mut each = Vec::new();
        for primary in self.primaries().await {
            each.push(primary.commands().await);
        }
        each.into_iter().sum()
    }

    /// Kills the primary of `key`, and returns once another is announced.
    ///
    /// A standalone server has no successor, so it restarts empty.
    pub async fn crash_owner(&self, key: impl AsRef<[u8]>) {
        match self {
            Self::Standalone(server) => server.restart().await,
            Self::Sentinel(sentinel) => _ = sentinel.crash_primary().await,
            Self::Cluster(cluster) => _ = cluster.crash(cluster.owner(key).await).await,
        }
    }

    /// Restarts every data node that is dead or frozen, and waits until all have their roles.
    pub async fn heal(&self) {
        for node in self.nodes().iter().filter(|node| !node.is_up()) {
            match self {
                Self::Sentinel(sentinel) => sentinel.restore_replica().await,
                Self::Standalone(_) | Self::Cluster(_) => node.restart().await,
            }
        }
        match self {
            Self::Standalone(_) => {}
            Self::Sentinel(sentinel) => sentinel.settle().await,
            Self::Cluster(cluster) => cluster.settle().await,
        }
    }
}
