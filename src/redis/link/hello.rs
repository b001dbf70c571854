//! What a server says of itself, and whether the link can use it.

use std::collections::HashMap;

use redis::{Value, cmd};

use super::dial::Connection;
use super::fault::Fault;
use crate::error::{Error, ErrorKind};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Standalone,
    Cluster,
    Sentinel,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Primary,
    Replica,
}

/// Refuses a server that is too old, or that another constructor is meant for. No ACL can forbid
/// `HELLO`.
pub(super) async fn vet(connection: &Connection, expected: Mode) -> Result<Role, Fault> {
    let unsupported =
        |problem: &str| Fault::refusal(Error::new(ErrorKind::RedisUnsupported, problem.to_owned()));
    let too_old = |version: &str| {
        unsupported(&format!("the server is too old ({version}): use Redis 7.0 or any Valkey"))
    };
    let hello: HashMap<String, Value> = match connection.ask(&cmd("HELLO")).await {
        // Before 6.2 it is unknown, or needs an argument.
        Err(fault)
            if fault.error.kind() != ErrorKind::RedisDenied
                && fault.error.to_string().to_ascii_uppercase().contains("HELLO") =>
        {
            return Err(too_old("before 6.2"));
        }
        hello => hello?,
    };
    let field = |name| -> String {
        let text = hello.get(name).and_then(|value| redis::from_redis_value_ref(value).ok());
        text.unwrap_or_default()
    };
    let version = field("version");
    let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    if major.is_none_or(|major| major < 7) {
        return Err(too_old(&format!("version {}", version.escape_debug())));
    }
    let (mode, advice) = match field("mode").as_str() {
        "cluster" => (Mode::Cluster, "the server is part of a cluster: use `Redis::cluster`"),
        "sentinel" => (Mode::Sentinel, "the server is a sentinel: use `Redis::sentinel`"),
        _ => (Mode::Standalone, "the server is standalone: use `Redis::open`"),
    };
    if mode != expected {
        return Err(unsupported(advice));
    }
    Ok(if field("role") == "master" { Role::Primary } else { Role::Replica })
}
