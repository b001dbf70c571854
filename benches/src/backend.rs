//! The Redis that a benchmark runs against.

use anyhow::{Context, Result, ensure};
use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, AsyncConnectionConfig, Client};
use testbed::{Commands, PATIENCE, Server};

/// A throwaway server, or a corner of the user's.
pub struct Backend {
    url: String,
    /// Random, so that nothing of the user's can match it.
    namespace: String,
    place: Place,
}

enum Place {
    Throwaway(Box<Server>),
    Borrowed(MultiplexedConnection),
}

impl Backend {
    /// Connects to `url`, or starts a server if there is none.
    pub async fn open(url: Option<&str>) -> Result<Self> {
        let (url, place) = if let Some(url) = url {
            let connection = connect(url).await.context("cannot use --redis-url")?;
            (url.to_owned(), Place::Borrowed(connection))
        } else {
            ensure!(
                testbed::server_is_installed(),
                "cannot run {:?}: install Redis 7 or later, set REDIS_SERVER, or pass --redis-url",
                testbed::server_binary(),
            );
            let server = Server::start().await;
            (server.url(), Place::Throwaway(Box::new(server)))
        };
        let namespace = format!("herdless-bench-{:016x}", rand::random::<u64>());
        Ok(Self { url, namespace, place })
    }

    /// Where the server is.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// A key prefix that no earlier run has used, and that [`reset`](Self::reset) cleans.
    pub fn new_prefix(&self) -> String {
        format!("{}-{:08x}", self.namespace, rand::random::<u32>())
    }

    /// The server, if it is ours to kill and freeze.
    pub fn throwaway(&self) -> Option<&Server> {
        match &self.place {
            Place::Throwaway(server) => Some(server),
            Place::Borrowed(_) => None,
        }
    }

    /// The server's name and version, if it tells.
    pub async fn version(&self) -> Option<String> {
        let info = redis::InfoDict::new(&self.info("server").await?);
        ["valkey", "redis"].into_iter().find_map(|name| {
            let version: String = info.get(&format!("{name}_version"))?;
            Some(format!("{name} {version}"))
        })
    }

    /// The commands run so far, those inside scripts included, if the server tells.
    pub async fn commands(&self) -> Option<Commands> {
        match &self.place {
            Place::Throwaway(server) => Some(server.commands().await),
            Place::Borrowed(_) => {
                Some(Commands::parse(&self.info("commandstats").await?).without(&["info"]))
            }
        }
    }

    /// The commands run since `mark` was taken with [`commands`](Self::commands).
    pub async fn commands_since(&self, mark: Option<&Commands>) -> Option<Commands> {
        Some(self.commands().await?.since(mark?))
    }

    /// Removes what runs have stored, and undoes any fault.
    pub async fn reset(&self) -> Result<()> {
        match &self.place {
            Place::Throwaway(server) => server.restart().await,
            Place::Borrowed(connection) => self.delete_our_keys(connection.clone()).await?,
        }
        Ok(())
    }

    async fn delete_our_keys(&self, mut connection: MultiplexedConnection) -> Result<()> {
        let pattern = format!("{}-*", self.namespace);
        let mut cursor = 0;
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg((cursor, "MATCH", &pattern, "COUNT", 1_000));
            let (next, keys): (u64, Vec<Vec<u8>>) = scan.query_async(&mut connection).await?;
            if !keys.is_empty() {
                connection.unlink::<_, ()>(keys).await?;
            }
            if next == 0 {
                return Ok(());
            }
            cursor = next;
        }
    }

    async fn info(&self, section: &str) -> Option<String> {
        let mut info = redis::cmd("INFO");
        info.arg(section);
        match &self.place {
            Place::Throwaway(server) => server.query(&info).await.ok(),
            Place::Borrowed(connection) => info.query_async(&mut connection.clone()).await.ok(),
        }
    }
}

async fn connect(url: &str) -> Result<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_response_timeout(Some(PATIENCE));
    let client = Client::open(url)?;
    let connection = client.get_multiplexed_async_connection_with_config(&config);
    Ok(connection.await?)
}
