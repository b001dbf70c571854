//! Names in Redis, and the reversible text form of a key.
//!
//! A key's text is its JSON, with the quotes left off a string wherever that reads back the same.
//! It is then percent-encoded, which keeps braces from becoming a cluster's hash tag.

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, catch_panic};

const IN_KEY: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'{').add(b'}');
const IN_NAME: &AsciiSet = &IN_KEY.add(b':').add(b'#');

/// An entry's key in Redis.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Address(pub(super) Bytes);

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

/// The names that belong to one cache.
pub(super) struct Names {
    entry_prefix: String,
    pub(super) metadata: Bytes,
    pub(super) channel: Bytes,
}

impl Names {
    pub(super) fn new(prefix: &str, cache: &str, database: i64) -> Self {
        let stem = format!("{prefix}:{}", utf8_percent_encode(cache, IN_NAME));
        Self {
            entry_prefix: format!("{stem}:"),
            metadata: format!("{stem}#register").into(),
            // A message reaches subscribers whatever database they have selected.
            channel: format!("{stem}#{database}").into(),
        }
    }

    pub(super) fn address(&self, text: &str) -> Address {
        let mut address = String::with_capacity(self.entry_prefix.len() + text.len());
        address.push_str(&self.entry_prefix);
        address.extend(utf8_percent_encode(text, IN_KEY));
        Address(address.into())
    }

    /// The address that a notice names.
    pub(super) fn address_with(&self, suffix: &[u8]) -> Address {
        Address([self.entry_prefix.as_bytes(), suffix].concat().into())
    }

    /// The part of an address that notices carry.
    pub(super) fn suffix<'a>(&self, address: &'a Address) -> &'a [u8] {
        &address.0[self.entry_prefix.len()..]
    }
}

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
    let json = serde_json::to_string(key).map_err(|_| "cannot be written as JSON")?;
    let bare = json.starts_with('"').then(|| serde_json::from_str(&json).ok()).flatten();
    bare.into_iter()
        .chain([json])
        .find(|text| read::<K>(text).as_ref() == Some(key))
        .ok_or("does not deserialise to an equal key; is a field skipped, or an `Option` nested?")
}

fn read<K: DeserializeOwned>(text: &str) -> Option<K> {
    serde_json::from_str(text).or_else(|_| serde_json::from_value(text.into())).ok()
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use proptest::prelude::*;
    use serde::Deserialize;

    use super::*;
    use crate::redis::envelope::tests::seeded;

    /// Text that is likely to be mistaken for JSON, an escape or a separator.
    const TRICKY: &str = r#"(null|true|%7B|register|[ "\\%{}\[\]:#,01a\né]){0,5}"#;

    #[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Id {
        Number(u8),
        Text(String),
    }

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

        #[test]
        fn caches_share_no_name(one in TRICKY, other in TRICKY, key in TRICKY) {
            prop_assume!(one != other);
            let (one, other) = (Names::new("p", &one, 0), Names::new("p", &other, 0));
            let address = one.address(&key).0;
            prop_assert!(!address.starts_with(other.entry_prefix.as_bytes()));
            prop_assert!(address != one.metadata && address != other.metadata);
            prop_assert!(one.metadata != other.metadata && one.channel != other.channel);
        }
    }

    #[test]
    fn a_key_that_would_share_an_entry_is_refused() {
        let error = KeyFormat::new().text(&Some(None::<u8>), 100).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidKey);
    }
}
