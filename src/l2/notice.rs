//! The messages on a cache's channel: `<kind> <sender>`, then the rest, as text.

use bytes::Bytes;

use super::envelope::TagCounter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Notice<'a> {
    /// Who published it. An instance has already applied its own invalidations.
    pub(super) sender: &'a [u8],
    pub(super) topic: Topic<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topic<'a> {
    /// The key with this suffix was set or invalidated.
    Key(&'a [u8]),
    /// The lease on the key with this suffix has ended.
    Wake(&'a [u8]),
    Tag(TagCounter, &'a str),
    Clear,
}

impl<'a> Notice<'a> {
    pub(super) fn parse(message: &'a [u8]) -> Option<Self> {
        let mut words = message.splitn(3, |byte| *byte == b' ');
        let (kind, sender) = (words.next()?, words.next()?);
        let topic = match (kind, words.next()) {
            (b"key", Some(suffix)) => Topic::Key(suffix),
            (b"wake", Some(suffix)) => Topic::Wake(suffix),
            (b"tag", Some(rest)) => {
                let (counter, tag) = str::from_utf8(rest).ok()?.split_once(' ')?;
                Topic::Tag(TagCounter(counter.parse().ok()?), tag)
            }
            (b"clear", None) => Topic::Clear,
            _ => return None,
        };
        Some(Self { sender, topic })
    }

    pub(super) fn encode(&self) -> Bytes {
        let sender = self.sender;
        match self.topic {
            Topic::Key(suffix) => [b"key ", sender, b" ", suffix].concat(),
            Topic::Wake(suffix) => [b"wake ", sender, b" ", suffix].concat(),
            Topic::Tag(counter, tag) => {
                [b"tag ", sender, format!(" {} {tag}", counter.0).as_bytes()].concat()
            }
            Topic::Clear => [b"clear ", sender].concat(),
        }
        .into()
    }
}
