//! The library's decoders, under the module names by which they know each other, and their checks.

#[allow(dead_code)]
#[path = "../../src/redis/envelope.rs"]
mod envelope;
#[allow(dead_code)]
#[path = "../../src/redis/key_format.rs"]
mod key_format;
#[allow(dead_code)]
#[path = "../../src/redis/keys.rs"]
mod keys;
#[allow(dead_code)]
#[path = "../../src/redis/link/offset.rs"]
mod link;
#[allow(dead_code)]
#[path = "../../src/redis/notice.rs"]
mod notice;
#[allow(dead_code)]
#[path = "../../src/redis/values.rs"]
mod values;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::num::NonZeroU64;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::envelope::{Body, Envelope, Kind, Stamp, TagCounter, Token, Version};
use self::key_format::KeyFormat;
use self::keys::Names;
use self::link::{Offset, RedisTime};
use self::notice::Notice;
use self::values::ValueFormat;
use crate::codec::{Bincode, Codec, Json, MessagePack};
use crate::entry::Deadlines;

pub(crate) const MAX_VALUE_SIZE: usize = 4096;

/// Every shape in serde's data model that recurses or carries a length.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Shape {
    Unit,
    Number(i128),
    Text(String),
    Boxed(Box<Shape>),
    Pair(char, Option<Box<Shape>>),
    List(Vec<Shape>),
    Units(Vec<()>),
    Map(BTreeMap<String, Shape>),
    Named { id: u64, rest: Vec<Shape> },
}

pub(crate) fn key(suffix: &[u8]) {
    key_of::<String>(suffix);
    key_of::<(u64, Option<String>)>(suffix);
    key_of::<Shape>(suffix);
}

/// Whatever a notice names is a key that leads back to itself.
fn key_of<K: Serialize + DeserializeOwned + Eq + Debug>(suffix: &[u8]) {
    let (format, names) = (KeyFormat::<K>::new(), Names::new("herdless", "fuzz", 0));
    let Some(key) = format.parse(suffix) else { return };
    let text = format.text(&key, usize::MAX).expect("a key that was read can be written");
    assert_eq!(format.parse(names.suffix(&names.address(&text))), Some(key));
}

pub(crate) fn notice(message: &[u8]) {
    if let Some(notice) = Notice::parse(message) {
        assert_eq!(Notice::parse(&notice.encode()), Some(notice));
    }
}

pub(crate) fn envelope(bytes: &[u8]) {
    Stamp::parse(bytes);
    let Ok(envelope) = Envelope::parse(bytes) else { return };
    assert_eq!(Envelope::parse(&envelope.encode()).as_ref(), Ok(&envelope));
    envelope.body.iter().for_each(unpack);
}

/// Goes straight to the codecs, which few inputs would reach through an envelope.
pub(crate) fn payload(choice: u8, payload: &[u8]) {
    let time = RedisTime(0);
    unpack(&Body {
        fill: Token(NonZeroU64::MIN),
        kind: if choice & 4 == 0 { Kind::Plain } else { Kind::Lz4 },
        version: Version { schema: 0, codec: u16::from(choice & 3) },
        counter: TagCounter(0),
        deadlines: Deadlines {
            loaded_at: time,
            refresh_at: time,
            fresh_until: time,
            stale_until: time,
        },
        tags: Vec::new(),
        payload,
        inputs: Vec::new(),
    });
}

fn unpack(body: &Body<'_>) {
    match body.version.codec {
        1 => unpack_as::<Shape>(MessagePack, body),
        2 => unpack_as::<Shape>(Json, body),
        3 => unpack_as::<Shape>(Bincode, body),
        _ => unpack_as::<serde_json::Value>(MessagePack, body),
    }
}

fn unpack_as<V: 'static>(codec: impl Codec<V>, body: &Body<'_>) {
    let format = ValueFormat {
        codec: Box::new(codec),
        version: body.version,
        compress_above: None,
        max_size: MAX_VALUE_SIZE,
    };
    format.unpack(body, body.deadlines.map(|time| Offset::default().to_local(time)), None);
}
