//! How values become bytes in Redis.
//!
//! | Codec | Feature | Survives a changed type | Use it for |
//! |---|---|---|---|
//! | [`MessagePack`] (default) | | yes | nearly any serde type |
//! | `Json` | `json` | yes | values that people or other languages read |
//! | `Bincode` | `bincode` | no: needs a schema version | the smallest encoding |
//! | [`Raw`] | | | bytes that are already encoded |
//!
//! The three serde codecs read up to 256 levels of nesting, where each struct, collection, enum and
//! `Some` is a level, and refuse a length that the payload is too short to hold. What they cannot
//! read is a counted miss. A value that does not read back as it was written is never stored: see
//! [`Codec::verify`].

mod bounded;
mod fingerprint;
mod round_trip;

use serde::Serialize;
use serde::de::{DeserializeOwned, DeserializeSeed};

use self::bounded::Budget;
use crate::error::BoxError;

/// Turns values into bytes and back. Give one to [`redis_with_codec`](crate::Builder::redis_with_codec).
///
/// ```
/// use herdless::{BoxError, Cache, Redis, codec::Codec};
///
/// struct Utf8;
///
/// impl Codec<String> for Utf8 {
///     fn id(&self) -> u16 {
///         256
///     }
///     fn encode(&self, value: &String, out: &mut Vec<u8>) -> Result<(), BoxError> {
///         out.extend_from_slice(value.as_bytes());
///         Ok(())
///     }
///     fn decode(&self, bytes: &[u8]) -> Result<String, BoxError> {
///         Ok(str::from_utf8(bytes)?.to_owned())
///     }
/// }
///
/// let redis = Redis::open("redis://127.0.0.1")?;
/// let pages: Cache<u64, String> = Cache::builder("pages").redis_with_codec(redis, Utf8).build()?;
/// # Ok::<(), herdless::Error>(())
/// ```
pub trait Codec<V>: Send + Sync + 'static {
    /// Stored with each value, so that no codec is given another's bytes. Use 256 or above.
    fn id(&self) -> u16;

    /// Writes the value into `out`, which is empty.
    ///
    /// # Errors
    ///
    /// The value cannot be encoded. The error reaches the caller of `set`, so it should not quote
    /// the value.
    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError>;

    /// Reads a value from bytes, which may be anything.
    ///
    /// # Errors
    ///
    /// The bytes are not a `V`. The cache counts that, and treats it as a miss.
    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError>;

    /// Checks that `bytes`, which `encode` has just written, give `value` back. By default they
    /// need only decode. The serde codecs also compare the two values, as far as serde shows them:
    /// a field under `#[serde(skip)]` or `#[serde(skip_serializing)]` is not seen.
    ///
    /// # Errors
    ///
    /// Other instances would not read this value. It is not stored in Redis, and the error reaches
    /// the caller of `set`, so it should not quote the value.
    fn verify(&self, value: &V, bytes: &[u8]) -> Result<(), BoxError> {
        let _ = value;
        self.decode(bytes).map(drop).map_err(round_trip::unreadable)
    }

    /// True if a changed type can be misread with no error. The builder then insists on a
    /// [schema version](crate::Builder::schema_version).
    fn needs_schema_version(&self) -> bool {
        false
    }
}

/// The default codec: MessagePack with named fields, which survives added, removed and reordered
/// fields. Like JSON, it cannot tell `Some(None)` from `None`, so that value is refused.
///
/// ```
/// # use herdless::{Cache, Redis, codec::MessagePack};
/// # let redis = Redis::open("redis://127.0.0.1")?;
/// let names: Cache<u64, String> = Cache::builder("names").redis_with_codec(redis, MessagePack).build()?;
/// # Ok::<(), herdless::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct MessagePack;

impl<V: Serialize + DeserializeOwned> Codec<V> for MessagePack {
    fn id(&self) -> u16 {
        1
    }

    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        // serde buffers `flatten` and `untagged` content as human-readable, so a UUID or an
        // address inside one is only read back if it was written that way.
        Ok(value.serialize(
            &mut rmp_serde::Serializer::new(out).with_struct_map().with_human_readable(),
        )?)
    }

    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError> {
        let mut reader = rmp_serde::Deserializer::from_read_ref(bytes).with_human_readable();
        Ok(Budget::of(bytes).seed().deserialize(&mut reader)?)
    }

    fn verify(&self, value: &V, bytes: &[u8]) -> Result<(), BoxError> {
        round_trip::check(value, || self.decode(bytes))
    }
}

/// JSON. Arrays and objects nest up to 127 deep. It has only `null` for NaN, the infinities and
/// `Some(None)`, so a value that holds one is refused.
///
/// ```
/// # use herdless::{Cache, Redis, codec::Json};
/// # let redis = Redis::open("redis://127.0.0.1")?;
/// let names: Cache<u64, String> = Cache::builder("names").redis_with_codec(redis, Json).build()?;
/// # Ok::<(), herdless::Error>(())
/// ```
#[cfg(feature = "json")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

#[cfg(feature = "json")]
impl<V: Serialize + DeserializeOwned> Codec<V> for Json {
    fn id(&self) -> u16 {
        2
    }

    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        Ok(serde_json::to_writer(out, value)?)
    }

    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError> {
        let mut reader = serde_json::Deserializer::from_slice(bytes);
        let value = Budget::of(bytes).seed().deserialize(&mut reader)?;
        reader.end()?;
        Ok(value)
    }

    fn verify(&self, value: &V, bytes: &[u8]) -> Result<(), BoxError> {
        round_trip::check(value, || self.decode(bytes))
    }
}

/// bincode 2: compact, but it can misread a changed type with no error. Raise the schema version
/// with every change. It cannot read `flatten`, `tag`, `untagged` or skipped fields.
///
/// ```
/// # use herdless::{Cache, Redis, codec::Bincode};
/// # let redis = Redis::open("redis://127.0.0.1")?;
/// let points: Cache<u64, (f32, f32)> =
///     Cache::builder("points").redis_with_codec(redis, Bincode).schema_version(1).build()?;
/// # Ok::<(), herdless::Error>(())
/// ```
#[cfg(feature = "bincode")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Bincode;

#[cfg(feature = "bincode")]
impl<V: Serialize + DeserializeOwned> Codec<V> for Bincode {
    fn id(&self) -> u16 {
        3
    }

    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        bincode::serde::encode_into_std_write(value, out, bincode::config::standard())?;
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError> {
        let (budget, config) = (Budget::of(bytes), bincode::config::standard());
        match bincode::serde::seed_decode_from_slice(budget.seed(), bytes, config)? {
            (value, read) if read == bytes.len() => Ok(value),
            _ => Err("bytes are left over after the value".into()),
        }
    }

    fn verify(&self, value: &V, bytes: &[u8]) -> Result<(), BoxError> {
        round_trip::check(value, || self.decode(bytes))
    }

    fn needs_schema_version(&self) -> bool {
        true
    }
}

/// Bytes as they are, for `Vec<u8>`, `Box<[u8]>`, `Arc<[u8]>` or `Bytes`.
///
/// ```
/// # use herdless::{Cache, Redis, codec::Raw};
/// # let redis = Redis::open("redis://127.0.0.1")?;
/// let images: Cache<String, Vec<u8>> = Cache::builder("images").redis_with_codec(redis, Raw).build()?;
/// # Ok::<(), herdless::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw;

impl<V: AsRef<[u8]> + From<Vec<u8>>> Codec<V> for Raw {
    fn id(&self) -> u16 {
        4
    }

    fn encode(&self, value: &V, out: &mut Vec<u8>) -> Result<(), BoxError> {
        out.extend_from_slice(value.as_ref());
        Ok(())
    }

    fn decode(&self, bytes: &[u8]) -> Result<V, BoxError> {
        Ok(bytes.to_vec().into())
    }

    fn verify(&self, _: &V, _: &[u8]) -> Result<(), BoxError> {
        Ok(())
    }
}
