//! The bytes under an entry's key: a fixed header that holds the lease, then perhaps a body.
//!
//! docs/wire-format.md has the layout, and `lua/header.lua` repeats the header's offsets.

use std::num::NonZeroU64;

use bytes::{Buf, BufMut};

use super::link::RedisTime;
use crate::entry::Deadlines;

const MAGIC: &[u8; 3] = b"\xffhl";
const FORMAT: u8 = 1;
/// The start of the header, which changes with every fill and every lease.
const IDENTITY_LEN: usize = 28;
const HEADER_LEN: usize = 37;
const FIXED_BODY_LEN: usize = 55;

/// A random number that names one lease or one stored value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Token(pub(super) NonZeroU64);

/// A random number that names the time between two `clear`s. Generations have no order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Generation(pub(super) u64);

/// Rises with every `invalidate_tag`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TagCounter(pub(super) u64);

/// Who can read a payload. Where two differ, the greater keeps the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub(super) schema: u32,
    pub(super) codec: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Envelope<'a> {
    pub(super) generation: Generation,
    pub(super) lease: Option<(Token, RedisTime)>,
    pub(super) body: Option<Body<'a>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Body<'a> {
    pub(super) fill: Token,
    pub(super) kind: Kind,
    pub(super) version: Version,
    /// As known before the value was loaded.
    pub(super) counter: TagCounter,
    pub(super) deadlines: Deadlines<RedisTime>,
    pub(super) tags: Vec<&'a str>,
    pub(super) payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Absent = 0,
    Plain = 1,
    Lz4 = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unreadable {
    NewerFormat,
    Malformed,
}

/// What a script compares to see whether the entry has changed since it was read.
pub(super) fn identity(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().min(IDENTITY_LEN)]
}

impl<'a> Envelope<'a> {
    /// Lengths must fit in 32 bits, which the limit on a value's size sees to.
    pub(super) fn encode(&self) -> Vec<u8> {
        let body_len = self.body.as_ref().map_or(0, |body| FIXED_BODY_LEN + body.variable_len());
        let mut out = Vec::with_capacity(HEADER_LEN + body_len);
        out.put_slice(MAGIC);
        out.put_u8(FORMAT);
        out.put_u64(self.body.as_ref().map_or(0, |body| body.fill.0.get()));
        out.put_u64(self.lease.map_or(0, |(token, _)| token.0.get()));
        out.put_i64(self.lease.map_or(0, |(_, deadline)| deadline.0));
        out.put_u8(0);
        out.put_u64(self.generation.0);
        if let Some(body) = &self.body {
            body.encode(&mut out);
        }
        out
    }

    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Unreadable> {
        match bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first) {
            Some((&FORMAT, rest)) => Self::parse_current(rest).ok_or(Unreadable::Malformed),
            Some((&format, _)) if format > FORMAT => Err(Unreadable::NewerFormat),
            _ => Err(Unreadable::Malformed),
        }
    }

    fn parse_current(mut rest: &'a [u8]) -> Option<Self> {
        let fill = NonZeroU64::new(rest.try_get_u64().ok()?).map(Token);
        let token = NonZeroU64::new(rest.try_get_u64().ok()?).map(Token);
        let deadline = RedisTime(rest.try_get_i64().ok()?);
        let _has_waiters = rest.try_get_u8().ok()?;
        let generation = Generation(rest.try_get_u64().ok()?);
        let body = match fill {
            Some(fill) => Some(Body::parse(fill, rest)?),
            None => rest.is_empty().then_some(None)?,
        };
        Some(Self { generation, lease: token.map(|token| (token, deadline)), body })
    }
}

impl<'a> Body<'a> {
    /// The bytes taken by the tags and the payload.
    pub(super) fn variable_len(&self) -> usize {
        self.tags.iter().map(|tag| 4 + tag.len()).sum::<usize>() + self.payload.len()
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let Deadlines { loaded_at, refresh_at, fresh_until, stale_until } = self.deadlines;
        out.put_u32(self.version.schema);
        out.put_u16(self.version.codec);
        out.put_u8(self.kind as u8);
        out.put_u64(self.counter.0);
        for time in [loaded_at, refresh_at, fresh_until, stale_until] {
            out.put_i64(time.0);
        }
        out.put_u32(self.tags.len() as u32);
        for chunk in self.tags.iter().map(|tag| tag.as_bytes()).chain([self.payload]) {
            out.put_u32(chunk.len() as u32);
            out.put_slice(chunk);
        }
    }

    fn parse(fill: Token, mut rest: &'a [u8]) -> Option<Self> {
        let version = Version { schema: rest.try_get_u32().ok()?, codec: rest.try_get_u16().ok()? };
        let kind =
            *[Kind::Absent, Kind::Plain, Kind::Lz4].get(usize::from(rest.try_get_u8().ok()?))?;
        let counter = TagCounter(rest.try_get_u64().ok()?);
        let mut time = || rest.try_get_i64().ok().map(RedisTime);
        let times @ [loaded_at, refresh_at, fresh_until, stale_until] =
            [time()?, time()?, time()?, time()?];
        let deadlines = Deadlines { loaded_at, refresh_at, fresh_until, stale_until };
        let tag_count = rest.try_get_u32().ok()?;
        let tags = (0..tag_count)
            .map(|_| str::from_utf8(chunk(&mut rest)?).ok())
            .collect::<Option<_>>()?;
        let payload = chunk(&mut rest)?;
        (rest.is_empty() && times.is_sorted()).then_some(Self {
            fill,
            kind,
            version,
            counter,
            deadlines,
            tags,
            payload,
        })
    }
}

fn chunk<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = rest.try_get_u32().ok()? as usize;
    rest.split_off(..len)
}
