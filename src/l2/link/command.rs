//! One-key commands, and their replies.

use std::time::Duration;

use bytes::Bytes;
use redis::{Cmd, FromRedisValue, Value};

use super::fault::Fault;
use super::node::Lineage;

pub(in crate::l2) struct Script {
    /// This script's bit in a connection's record of those that it has sent.
    pub(super) bit: u32,
    source: &'static str,
    sha: String,
}

impl Script {
    pub(in crate::l2) fn new(number: u32, source: &'static str) -> Self {
        Self { bit: 1 << number, source, sha: sha1_smol::Sha1::from(source).digest().to_string() }
    }
}

pub(in crate::l2) struct Command {
    pub(super) verb: Verb,
    pub(super) key: Bytes,
    args: Vec<Arg>,
}

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Native(&'static str),
    Script(&'static Script),
}

/// How a script is named to the server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    Hash,
    Source,
}

pub(in crate::l2) enum Arg {
    Bytes(Bytes),
    Number(u64),
}

impl Command {
    pub(in crate::l2) fn native(name: &'static str, key: &Bytes) -> Self {
        Self { verb: Verb::Native(name), key: key.clone(), args: Vec::new() }
    }

    pub(in crate::l2) fn script(script: &'static Script, key: &Bytes) -> Self {
        Self { verb: Verb::Script(script), key: key.clone(), args: Vec::with_capacity(6) }
    }

    pub(in crate::l2) fn arg(mut self, arg: impl Into<Arg>) -> Self {
        self.args.push(arg.into());
        self
    }

    pub(super) fn spell(&self, spelling: Spelling) -> Cmd {
        let size = |arg: &Arg| if let Arg::Bytes(bytes) = arg { bytes.len() } else { 20 };
        let mut cmd = Cmd::with_capacity(
            self.args.len() + 4,
            48 + self.key.len() + self.args.iter().map(size).sum::<usize>(),
        );
        match (self.verb, spelling) {
            (Verb::Native(name), _) => cmd.arg(name),
            (Verb::Script(script), Spelling::Hash) => cmd.arg("EVALSHA").arg(&script.sha).arg(1),
            (Verb::Script(script), Spelling::Source) => cmd.arg("EVAL").arg(script.source).arg(1),
        };
        cmd.arg(&self.key[..]);
        for arg in &self.args {
            match arg {
                Arg::Bytes(bytes) => cmd.arg(&bytes[..]),
                Arg::Number(number) => cmd.arg(number),
            };
        }
        cmd
    }
}

macro_rules! bytes_args {
    ($($source:ty),*) => {$(
        impl From<$source> for Arg {
            fn from(bytes: $source) -> Self {
                Self::Bytes(bytes.into())
            }
        }
    )*};
}

bytes_args!(Bytes, Vec<u8>, String, &'static str);

impl From<&Bytes> for Arg {
    fn from(bytes: &Bytes) -> Self {
        Self::Bytes(bytes.clone())
    }
}

impl From<u64> for Arg {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

/// In whole milliseconds, rounded up, since Redis refuses an expiry of zero.
impl From<Duration> for Arg {
    fn from(span: Duration) -> Self {
        Self::Number(span.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
    }
}

pub(in crate::l2) struct Reply {
    pub(in crate::l2) value: Value,
    /// The history in which the command took effect.
    pub(in crate::l2) lineage: Lineage,
}

impl Reply {
    pub(in crate::l2) fn is_yes(&self) -> bool {
        self.number() == 1
    }

    pub(in crate::l2) fn number(&self) -> u64 {
        redis::from_redis_value_ref(&self.value).unwrap_or(0)
    }

    pub(in crate::l2) fn parse<T: FromRedisValue>(self) -> Result<T, Fault> {
        T::from_redis_value(self.value).map_err(|_| Fault::garbled())
    }
}
