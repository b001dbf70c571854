//! The reversible text form of a key, which is the same in every build.
//!
//! A key's text is its JSON, with the quotes left off a string wherever that reads back the same.

use std::io::{self, Write};

use percent_encoding::percent_decode;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, catch_panic};

/// Serde's view of `K`, kept as functions so that the cache itself asks nothing of serde.
pub(crate) struct KeyFormat<K> {
    write: fn(&K) -> Result<String, &'static str>,
    read: fn(&str) -> Option<K>,
}

impl<K> KeyFormat<K> {
    pub(crate) fn new() -> Self
    where
        K: Serialize + DeserializeOwned + Eq,
    {
        Self { write, read }
    }

    pub(super) fn text(&self, key: &K, max_size: usize) -> Result<String, Error> {
        let invalid = |problem| Error::new(ErrorKind::InvalidKey, format!("the key {problem}"));
        let text = catch_panic("the key's serialisation", || (self.write)(key))?
            .map_err(|problem| invalid(problem.to_owned()))?;
        if text.len() > max_size {
            return Err(invalid(format!(
                "is {} bytes long, and `max_key_size` is {max_size}",
                text.len()
            )));
        }
        Ok(text)
    }

    /// `None` if no key of this type has that suffix.
    pub(super) fn parse(&self, suffix: &[u8]) -> Option<K> {
        let text = percent_decode(suffix).decode_utf8().ok()?;
        catch_panic("the key's deserialisation", || (self.read)(&text)).ok()?
    }
}

/// Only text that reads back as the same key is used, so two keys can never share an entry.
fn write<K: Serialize + DeserializeOwned + Eq>(key: &K) -> Result<String, &'static str> {
    let json = to_json(key).ok_or("cannot be written as JSON")?;
    let bare = json.starts_with('"').then(|| serde_json::from_str(&json).ok()).flatten();
    let sorted = json.contains('{').then(|| with_sorted_maps::<K>(&json)).flatten();
    [bare, sorted, Some(json)]
        .into_iter()
        .flatten()
        .find(|text| read::<K>(text).as_ref() == Some(key))
        .ok_or(
            "does not deserialise to an equal key; is a field skipped, an `Option` nested, or a \
             float not finite?",
        )
}

fn read<K: DeserializeOwned>(text: &str) -> Option<K> {
    serde_json::from_str(text).or_else(|_| serde_json::from_value(text.into())).ok()
}

/// With serde_json's `preserve_order`, which any crate in a build can turn on, a `Value` keeps its
/// members in the order of insertion. Going through `K` again gives structs their own order back.
fn with_sorted_maps<K: Serialize + DeserializeOwned>(json: &str) -> Option<String> {
    let mut tree: serde_json::Value = serde_json::from_str(json).ok()?;
    tree.sort_all_objects();
    to_json(&read::<K>(&tree.to_string())?)
}

fn to_json(key: &impl Serialize) -> Option<String> {
    let mut writer = serde_json::Serializer::with_formatter(Vec::with_capacity(64), FixedFloats);
    key.serialize(&mut writer).ok()?;
    String::from_utf8(writer.into_inner()).ok()
}

/// Always writes `1e+16`, where some versions of serde_json write `1e16`.
struct FixedFloats;

impl serde_json::ser::Formatter for FixedFloats {
    fn write_f32<W: Write + ?Sized>(&mut self, out: &mut W, float: f32) -> io::Result<()> {
        write_float(out, float)
    }

    fn write_f64<W: Write + ?Sized>(&mut self, out: &mut W, float: f64) -> io::Result<()> {
        write_float(out, float)
    }
}

fn write_float(out: &mut (impl Write + ?Sized), float: impl ryu::Float) -> io::Result<()> {
    let text = ryu::Buffer::new().format(float).replace('e', "e+").replace("+-", "-");
    out.write_all(text.as_bytes())
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use proptest::prelude::*;
    use serde::Deserialize;

    use super::*;
    use crate::redis::envelope::tests::seeded;
    use crate::redis::keys::{Names, tests::TRICKY};

    #[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Id {
        Number(u8),
        Text(String),
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Floats((f64, f32, f32, f32));

    impl Eq for Floats {}

    /// Reading back the same shows that no other key has this address.
    fn reads_back<K: Serialize + DeserializeOwned + Eq + Debug>(key: K) {
        let (format, names) = (KeyFormat::new(), Names::new("p", "c", 0));
        let address = names.address(&format.text(&key, usize::MAX).unwrap());
        let plain = |byte: &u8| byte.is_ascii_graphic() && !b"{}".contains(byte);
        assert!(address.0.iter().all(plain));
        assert_eq!(format.parse(names.suffix(&address)), Some(key));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn text_reads_back(text in prop_oneof![TRICKY, "(?s).*"]) {
            reads_back(text.clone());
            reads_back(Some(text.clone()));
            reads_back(Id::Text(text.clone()));
            reads_back((text.clone(), text));
        }

        #[test]
        fn other_keys_read_back(key: (i128, u64, Option<bool>, Vec<u8>), letter: char, id: u8) {
            reads_back(key.0);
            reads_back(key);
            reads_back(letter);
            reads_back(Id::Number(id));
        }

        /// The oracle is the serde_json of `Cargo.lock`, which spells floats as format 1 does.
        #[test]
        fn floats_have_one_spelling(bits: u64, digits in -999..999_i32, exponent in -30..30) {
            let round = f64::from(digits) * 10_f64.powi(exponent);
            let halves = f64::from(digits) * 2_f64.powi(exponent);
            for wide in [f64::from_bits(bits), round, halves] {
                let floats = (wide, round as f32, halves as f32, f32::from_bits(bits as u32));
                prop_assume!(wide.is_finite() && floats.3.is_finite());
                let key = Floats(floats);
                let text = KeyFormat::new().text(&key, usize::MAX).unwrap();
                prop_assert_eq!(&text, &serde_json::to_string(&key).unwrap());
                prop_assert_eq!(read(&text.replace("e+", "e")), Some(Floats(floats)));
                reads_back(key);
            }
        }
    }

    #[test]
    fn a_key_that_would_share_an_entry_is_refused() {
        let error = KeyFormat::new().text(&Some(None::<u8>), 100).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidKey);
    }
}
