//! Turning a record into the last arguments of a script that stores it. See `lua/store.lua`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::envelope::{MetadataVersion, Token};
use super::link::{Command, Offset};
use super::metadata::Metadata;
use super::values::Packed;

pub(super) struct Store {
    metadata: Arc<Metadata>,
    /// As of the last check of the ACL. Staging a large value needs `RENAME`.
    may_rename: AtomicBool,
}

impl Store {
    pub(super) fn new(metadata: Arc<Metadata>) -> Self {
        Self { metadata, may_rename: AtomicBool::new(false) }
    }

    pub(super) fn allow_staging(&self, may_rename: bool) {
        self.may_rename.store(may_rename, Ordering::Relaxed);
    }

    /// Ends a script's arguments with the expiry and the envelope that it is to store.
    pub(super) fn add_value(
        &self,
        script: Command,
        value: &Packed,
        fill: Token,
        metadata: MetadataVersion,
        offset: Offset,
    ) -> Command {
        let (envelope, expiry) = value.stamp(fill, metadata, offset);
        self.metadata.retain_for(expiry);
        let script = script.arg(expiry);
        match self.may_rename.load(Ordering::Relaxed) {
            true => script.stageable_arg(envelope, fill.0),
            false => script.arg(envelope),
        }
    }
}
