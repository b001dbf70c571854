//! What the released version stored in Redis, and what it can read.
//!
//! `wire.rs` checks the documented format. These tests hold us to bytes that 0.1.0 really wrote.

mod entries;
mod envelope;
mod names;
mod notices;
mod pinned;
mod samples;

use herdless::Redis;
use testbed::Server;

use crate::support::patient;

const ENTRY: &str = "herdless:test:1";
const REGISTER: &str = "herdless:test#register";
const CHANNEL: &str = "herdless:test#0";

/// A Redis as 0.1.0 left it a moment ago.
struct Inherited {
    server: Server,
    /// The microseconds from the capture to this server's start. Pinned times move on by as much.
    shift: i64,
}

impl Inherited {
    async fn start() -> Self {
        let server = Server::start().await;
        let shift = redis_time(&server).await - pinned::CAPTURED_AT;
        for (member, score) in pinned::REGISTER {
            // A tag counter is a time.
            let score = match member {
                "generation" | "floor" => score,
                _ => score + score.signum() * shift,
            };
            server.run::<()>(&["ZADD", REGISTER, &score.to_string(), member]).await;
        }
        server.run::<()>(&["EXPIRE", REGISTER, "86400"]).await;
        Self { server, shift }
    }

    fn link(&self) -> Redis {
        patient().open(self.server.url()).unwrap()
    }

    async fn store(&self, name: &str, entry: &[u8]) {
        self.store_aged(name, entry, 0).await;
    }

    /// Stores a pinned entry as if it had been written `seconds` ago.
    async fn store_aged(&self, name: &str, entry: &[u8], seconds: i64) {
        let mut entry = entry.to_vec();
        // The lease's end, the tag counter, and the body's four times.
        for at in [20, 44, 52, 60, 68, 76] {
            let Some(field) = entry.get_mut(at..at + 8) else { break };
            let time = i64::from_be_bytes((&*field).try_into().unwrap());
            if time != 0 {
                field.copy_from_slice(&(time + self.shift - seconds * 1_000_000).to_be_bytes());
            }
        }
        let mut set = redis::cmd("SET");
        self.server.query::<()>(set.arg(name).arg(entry).arg("EX").arg(360)).await.unwrap();
    }

    async fn stored(&self) -> Vec<u8> {
        self.server.run(&["GET", ENTRY]).await
    }

    async fn score(&self, member: &str) -> i64 {
        self.server.run::<f64>(&["ZSCORE", REGISTER, member]).await as i64
    }
}

async fn redis_time(server: &Server) -> i64 {
    let (seconds, micros): (i64, i64) = server.run(&["TIME"]).await;
    seconds * 1_000_000 + micros
}
