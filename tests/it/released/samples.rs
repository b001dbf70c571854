//! The caches and values from which the pinned entries came. They must not change.

use std::collections::BTreeMap;

use herdless::codec::{Bincode, Json, Raw};
use herdless::{BoxError, Builder, Cache, Codec, Redis};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Product {
    id: Uuid,
    name: String,
    weight: f64,
    serial: u128,
    offset: i32,
    note: Option<String>,
    sizes: BTreeMap<u8, bool>,
    states: Vec<State>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum State {
    New,
    Stocked(u32),
    Sold { to: char },
}

pub(super) fn product() -> Option<Product> {
    Some(Product {
        id: Uuid::from_u128(0x0123_4567_89ab_cdef_0123_4567_89ab_cdef),
        name: "café".into(),
        weight: 1.25,
        serial: 1 << 70,
        offset: -300,
        note: None,
        sizes: [(8, true), (9, false)].into(),
        states: vec![State::New, State::Stocked(70_000), State::Sold { to: 'x' }],
    })
}

pub(super) fn repetitive() -> Option<String> {
    Some("herd ".repeat(4_000))
}

/// More than 8 KiB, so it is staged on its way to Redis.
pub(super) fn large() -> Option<Vec<u8>> {
    Some((0..=255).cycle().take(10_000).collect())
}

struct Digits;

impl Codec<u64> for Digits {
    fn id(&self) -> u16 {
        300
    }

    fn encode(&self, value: &u64, out: &mut Vec<u8>) -> Result<(), BoxError> {
        out.extend(value.to_string().bytes());
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Result<u64, BoxError> {
        Ok(str::from_utf8(bytes)?.parse()?)
    }
}

pub(super) fn message_pack(redis: Redis) -> Builder<u64, Product> {
    Cache::builder("test").redis(redis)
}

pub(super) fn json(redis: Redis) -> Builder<u64, Product> {
    Cache::builder("test").redis_with_codec(redis, Json)
}

pub(super) fn bincode(redis: Redis) -> Builder<u64, Product> {
    Cache::builder("test").redis_with_codec(redis, Bincode).schema_version(3)
}

pub(super) fn raw(redis: Redis) -> Builder<u64, Vec<u8>> {
    Cache::builder("test").redis_with_codec(redis, Raw)
}

pub(super) fn own_codec(redis: Redis) -> Builder<u64, u64> {
    Cache::builder("test").redis_with_codec(redis, Digits)
}

pub(super) fn compressed(redis: Redis) -> Builder<u64, String> {
    Cache::builder("test").redis(redis).compress_above(100)
}

pub(super) fn plain(redis: Redis) -> Builder<u64, u64> {
    Cache::builder("test").redis(redis)
}

pub(super) fn tagged(redis: Redis) -> Builder<u64, u64> {
    plain(redis).tags(|_, _| vec!["shop:4".into(), "two wörds".into()])
}
