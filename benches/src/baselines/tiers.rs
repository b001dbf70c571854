//! moka and Redis, as the baselines use them.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use futures_util::StreamExt;
use redis::aio::{ConnectionManager, ConnectionManagerConfig, PubSub};
use redis::io::tcp::TcpSettings;
use redis::{AsyncTypedCommands, Client, IntoConnectionInfo, RedisResult, Script};
use redis::{ExistenceCheck, SetExpiry, SetOptions};
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use crate::{Answer, Item, Setup};

const COMMAND_DEADLINE: Duration = Duration::from_millis(200);
const LOCK_MS: u64 = 3_000;
const UNLOCK: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0";

/// A value or its absence. The deadlines travel with it, so that a copy in moka lives no longer.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    item: Option<Item>,
    fresh_until: SystemTime,
    kept_until: SystemTime,
}

impl Entry {
    pub(super) fn new(item: Option<Item>, ttl: Duration, grace: Duration) -> Arc<Self> {
        let fresh_until = SystemTime::now() + ttl;
        Arc::new(Self { item, fresh_until, kept_until: fresh_until + grace })
    }

    pub(super) fn is_fresh(&self) -> bool {
        SystemTime::now() < self.fresh_until
    }

    pub(super) fn answer(&self) -> Option<Answer> {
        self.item.as_ref().map(Answer::from)
    }

    fn time_left(&self) -> Duration {
        (self.kept_until.duration_since(SystemTime::now())).unwrap_or_default()
    }
}

struct OwnDeadline;

impl moka::Expiry<u64, Arc<Entry>> for OwnDeadline {
    fn expire_after_create(&self, _: &u64, entry: &Arc<Entry>, _: Instant) -> Option<Duration> {
        Some(entry.time_left())
    }

    fn expire_after_update(
        &self,
        _: &u64,
        entry: &Arc<Entry>,
        _: Instant,
        _: Option<Duration>,
    ) -> Option<Duration> {
        Some(entry.time_left())
    }
}

pub(super) struct Tiers {
    pub(super) setup: Setup,
    pub(super) local: moka::future::Cache<u64, Arc<Entry>>,
    redis: ConnectionManager,
    unlock: Script,
    _listener: AbortOnDropHandle<()>,
}

/// Proof of holding a key's lock.
pub(super) struct Token(u64);

impl Tiers {
    pub(super) async fn connect(setup: Setup) -> Result<Self> {
        let target = setup.redis_url.as_str().into_connection_info()?;
        let target = target.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        // By default, callers wait seconds for reconnection attempts. This way they fail at once.
        let config = ConnectionManagerConfig::new().set_number_of_retries(0);
        let client = Client::open(target)?;
        let mut subscription = client.get_async_pubsub().await?;
        subscription.subscribe(channel(&setup)).await?;
        let mut redis = ConnectionManager::new_with_config(client, config).await?;
        let unlock = Script::new(UNLOCK);
        unlock.load_async(&mut redis).await?;
        let local = moka::future::Cache::builder()
            .max_capacity(setup.capacity)
            .expire_after(OwnDeadline)
            .build();
        let listener = tokio::spawn(drop_published_keys(subscription, local.clone()));
        Ok(Self { setup, local, redis, unlock, _listener: AbortOnDropHandle::new(listener) })
    }

    pub(super) async fn read(&self, key: u64) -> Result<Option<Arc<Entry>>> {
        let mut redis = self.redis.clone();
        let get = redis::Cmd::get(self.name("item", key));
        let bytes: Option<Vec<u8>> = in_time(get.query_async(&mut redis)).await?;
        let entry = bytes.and_then(|bytes| rmp_serde::from_slice(&bytes).ok());
        Ok(entry.map(Arc::new))
    }

    /// A failure is ignored, since the caller has its value either way.
    pub(super) async fn write(&self, key: u64, entry: &Entry) {
        let bytes = rmp_serde::to_vec_named(entry).expect("an entry can be encoded");
        let ms = (entry.time_left().as_millis() as u64).max(1);
        let mut redis = self.redis.clone();
        let _ = in_time(redis.pset_ex(self.name("item", key), bytes, ms)).await;
    }

    /// Redis goes first, or a reader here would copy the old value back from it.
    pub(super) async fn invalidate(&self, key: u64) -> Result<()> {
        let mut commands = redis::pipe();
        commands.del(self.name("item", key)).publish(channel(&self.setup), key);
        let sent = in_time(commands.exec_async(&mut self.redis.clone())).await;
        self.local.invalidate(&key).await;
        sent
    }

    pub(super) async fn try_lock(&self, key: u64) -> Result<Option<Token>> {
        let token = rand::random();
        let options = SetOptions::default()
            .conditional_set(ExistenceCheck::NX)
            .with_expiration(SetExpiry::PX(LOCK_MS));
        let mut redis = self.redis.clone();
        let reply = in_time(redis.set_options(self.name("lock", key), token, options)).await?;
        Ok(reply.map(|_| Token(token)))
    }

    /// A failure is ignored, since the lock expires.
    pub(super) async fn unlock(&self, key: u64, token: Token) {
        let mut call = self.unlock.key(self.name("lock", key));
        let mut redis = self.redis.clone();
        let _ = in_time(call.arg(token.0).invoke_async::<()>(&mut redis)).await;
    }

    fn name(&self, kind: &str, key: u64) -> String {
        format!("{}:{kind}:{key}", self.setup.prefix)
    }
}

fn channel(setup: &Setup) -> String {
    format!("{}:invalidated", setup.prefix)
}

async fn drop_published_keys(subscription: PubSub, local: moka::future::Cache<u64, Arc<Entry>>) {
    let mut messages = subscription.into_on_message();
    while let Some(message) = messages.next().await {
        if let Ok(key) = message.get_payload::<u64>() {
            local.invalidate(&key).await;
        }
    }
}

/// The client's own timeout does not cover the wait for a connection.
async fn in_time<T>(command: impl Future<Output = RedisResult<T>>) -> Result<T> {
    Ok(tokio::time::timeout(COMMAND_DEADLINE, command).await??)
}
