//! The rig must do what it says, or the tests built on it prove nothing.

mod relay;
mod server;
mod topologies;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, RedisResult};

async fn connect(url: String) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(testbed::PATIENCE))
        .set_response_timeout(Some(testbed::PATIENCE));
    let client = Client::open(url)?;
    (client.get_multiplexed_async_connection_with_config(&config)).await
}
