//! Which writes have finished, and so which answers are too old.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::Result;

use crate::{Answer, Fleet};

/// The latest finished writes of a run that reads and writes one key, as versions of the origin.
#[derive(Debug)]
pub struct Writes {
    by_instance: Vec<AtomicU64>,
    anywhere: AtomicU64,
}

/// A write that had finished before a read began, and that the answer does not show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missed {
    /// It was made on the reader's instance.
    OwnWrite,
    /// It was made on another instance, and the answer shows all of the reader's own.
    PeerWrite,
}

impl Writes {
    /// None yet, on any of `instances`.
    pub fn new(instances: usize) -> Self {
        let by_instance = (0..instances).map(|_| AtomicU64::new(0)).collect();
        Self { by_instance, anywhere: AtomicU64::new(0) }
    }

    /// Changes the origin, then invalidates `key`. The write is finished if that succeeds.
    pub async fn write(&self, fleet: &Fleet, instance: usize, key: u64) -> Result<()> {
        let version = fleet.setup.origin.write();
        fleet.invalidate(instance, key).await?;
        self.anywhere.fetch_max(version, SeqCst);
        self.by_instance[instance].fetch_max(version, SeqCst);
        Ok(())
    }

    /// Reads `key`, and says which write the answer has missed, if any.
    pub async fn read(
        &self,
        fleet: &Fleet,
        instance: usize,
        key: u64,
    ) -> Result<(Option<Answer>, Option<Missed>)> {
        // Taken first, since a write that finishes during the read may or may not show.
        let (own, any) = (self.by_instance[instance].load(SeqCst), self.anywhere.load(SeqCst));
        let answer = fleet.get(instance, key).await?;
        let missed = match answer {
            Some(answer) if answer.version < own => Some(Missed::OwnWrite),
            Some(answer) if answer.version < any => Some(Missed::PeerWrite),
            _ => None,
        };
        Ok((answer, missed))
    }
}
