//! What a server says of itself, and whether the link can use it.

use std::collections::HashMap;
use std::hash::BuildHasher;

use redis::{Cmd, Value, cmd, from_redis_value_ref};

use super::dial::Connection;
use super::fault::{Fault, unavailable};
use crate::error::{Error, ErrorKind};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::redis) enum Mode {
    Standalone,
    Cluster,
    Sentinel,
}

/// Names a primary's history. It changes with a failover, a restart or a rollback, any of which
/// can lose confirmed writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::redis) struct ReplicationId(pub(in crate::redis) u64);

/// The primary that a connection first found, which later answers must match.
#[derive(Clone, Copy)]
pub(super) enum Identity {
    Reported(ReplicationId),
    /// `INFO` is forbidden. The id is made up for this connection, and only the role is checked.
    Assumed(ReplicationId),
}

impl Identity {
    /// Refuses a replica, as well as all that [`check_mode`] refuses.
    pub(super) async fn ask(connection: &Connection, expected: Mode) -> Result<Self, Fault> {
        let query = info_replication();
        let (hello, info) = tokio::join!(check_mode(connection, expected), connection.ask(&query));
        require_primary(&hello?)?;
        Ok(match info {
            Ok(info) if info_field(&info, "master_replid:").is_some() => {
                Self::Reported(primary_id(&info)?)
            }
            _ => Self::Assumed(ReplicationId(fastrand::u64(..))),
        })
    }

    pub(super) fn replication_id(self) -> ReplicationId {
        let (Self::Reported(id) | Self::Assumed(id)) = self;
        id
    }

    /// Whether two connections may lead to the same primary.
    pub(super) fn agrees_with(self, other: Self) -> bool {
        matches!((self, other), (Self::Assumed(_), Self::Assumed(_)))
            || self.replication_id() == other.replication_id()
    }

    /// The command whose reply [`Self::verify`] takes.
    pub(super) fn query(self) -> Cmd {
        match self {
            Self::Reported(_) => info_replication(),
            Self::Assumed(_) => cmd("HELLO"),
        }
    }

    pub(super) fn verify(self, reply: Option<Value>) -> Result<(), Fault> {
        let reply = Fault::check(reply)?;
        match self {
            Self::Reported(id) if primary_id(&reply)? == id => Ok(()),
            Self::Reported(_) => Err(Fault::unanswered("answered with another replication id")),
            Self::Assumed(_) => {
                require_primary(&redis::from_redis_value(reply).unwrap_or_default())
            }
        }
    }
}

type Hello = HashMap<String, Value>;

fn hello_field(hello: &Hello, name: &str) -> String {
    hello.get(name).and_then(|value| from_redis_value_ref(value).ok()).unwrap_or_default()
}

fn require_primary(hello: &Hello) -> Result<(), Fault> {
    if hello_field(hello, "role") == "master" { Ok(()) } else { Err(Fault::replica()) }
}

fn info_replication() -> Cmd {
    cmd("INFO").arg("replication").clone()
}

fn info_field<'a>(info: &'a Value, label: &str) -> Option<&'a str> {
    let text = match info {
        Value::BulkString(bytes) => str::from_utf8(bytes).ok()?,
        Value::VerbatimString { text, .. } => text,
        _ => return None,
    };
    text.lines().find_map(|line| line.strip_prefix(label))
}

/// A replica reports its primary's id, though it may lack the end of that history.
fn primary_id(info: &Value) -> Result<ReplicationId, Fault> {
    match (info_field(info, "role:"), info_field(info, "master_replid:")) {
        (Some("master"), Some(id)) => {
            Ok(ReplicationId(foldhash::quality::FixedState::default().hash_one(id)))
        }
        (Some(_), Some(_)) => Err(Fault::replica()),
        _ => Err(Fault::refusal(unavailable("did not report its role and replication id"))),
    }
}

/// Refuses a server that is too old, or that another constructor is meant for. No ACL can forbid
/// `HELLO`.
pub(super) async fn check_mode(connection: &Connection, expected: Mode) -> Result<Hello, Fault> {
    let unsupported =
        |problem: &str| Fault::refusal(Error::new(ErrorKind::RedisUnsupported, problem.to_owned()));
    let too_old = |version: &str| {
        unsupported(&format!("the server is too old ({version}): use Redis 7.0 or any Valkey"))
    };
    let hello = match connection.ask(&cmd("HELLO")).await {
        // Before 6.2 it is unknown, or needs an argument.
        Err(fault)
            if fault.error.kind() != ErrorKind::RedisDenied
                && fault.error.to_string().to_ascii_uppercase().contains("HELLO") =>
        {
            return Err(too_old("before 6.2"));
        }
        hello => hello?,
    };
    let version = hello_field(&hello, "version");
    let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    if major.is_none_or(|major| major < 7) {
        return Err(too_old(&format!("version {}", version.escape_debug())));
    }
    let (mode, advice) = match hello_field(&hello, "mode").as_str() {
        "cluster" => (Mode::Cluster, "the server is part of a cluster: use `Redis::cluster`"),
        "sentinel" => (Mode::Sentinel, "the server is a sentinel: use `Redis::sentinel`"),
        _ => (Mode::Standalone, "the server is standalone: use `Redis::open`"),
    };
    if mode == expected { Ok(hello) } else { Err(unsupported(advice)) }
}
