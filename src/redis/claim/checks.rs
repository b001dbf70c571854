//! What else must be read from Redis before some entries can be judged: tag records and inputs.

use std::sync::Arc;

use foldhash::HashMap;

use super::inputs::InputCheck;
use crate::inputs::{Inputs, Recorder};
use crate::protocol::Claim;
use crate::redis::envelope::{Envelope, Input, MetadataVersion, Unreadable};
use crate::redis::link::Fault;
use crate::redis::metadata::{Metadata, TagRecords};
use crate::redis::namespace::Namespace;
use crate::redis::registry::Registry;

pub(super) struct Checks<'a> {
    envelopes: &'a [Result<Envelope<'a>, Unreadable>],
    metadata: MetadataVersion,
    records: Option<Result<TagRecords<'a>, Fault>>,
    inputs: InputCheck<'a>,
    /// For each entry that has inputs, by its index.
    recorders: HashMap<usize, (&'a [Input<'a>], Recorder)>,
}

/// What there is to know of one entry besides its bytes.
type Results<'r, 'a> = (Option<&'r TagRecords<'a>>, Option<Arc<Inputs>>);

impl<'a> Checks<'a> {
    pub(super) fn new(
        envelopes: &'a [Result<Envelope<'a>, Unreadable>],
        metadata: MetadataVersion,
        namespace: &Namespace,
        registry: &Registry,
    ) -> Self {
        let mut inputs = InputCheck::new(registry);
        let with_inputs = envelopes.iter().enumerate().filter_map(|(index, envelope)| {
            let current =
                envelope.as_ref().ok().filter(|it| it.generation == metadata.generation)?;
            let listed = &current.body.as_ref().filter(|body| !body.inputs.is_empty())?.inputs;
            Some((index, (&listed[..], inputs.add(listed, namespace, registry))))
        });
        let recorders = with_inputs.collect();
        Self { envelopes, metadata, records: None, inputs, recorders }
    }

    fn tags(&self) -> impl Iterator<Item = &'a [&'a str]> + use<'a> {
        let metadata = self.metadata;
        self.envelopes.iter().flatten().filter_map(move |it| tags_to_check(it, metadata))
    }

    pub(super) fn needs_redis(&self) -> bool {
        !self.recorders.is_empty() || self.tags().next().is_some()
    }

    pub(super) async fn ask_redis(&mut self, namespace: &Namespace, metadata: &Metadata) {
        let (read, query) = metadata.query(self.tags().flatten().copied().collect());
        let mut commands = self.inputs.commands();
        commands.push(read);
        let mut replies = namespace.run(&commands).await;
        self.records = replies.pop().map(|reply| metadata.records(query, reply));
        self.inputs.take_replies(replies.into_iter());
    }

    /// The error is how the entry's claim ends if it cannot be judged.
    pub(super) fn results<T>(&mut self, index: usize) -> Result<Results<'_, 'a>, Claim<T>> {
        let inputs = self.recorders.remove(&index);
        let inputs = inputs.map_or(Ok(None), |(listed, it)| self.inputs.verdict(listed, it));
        let envelope = self.envelopes[index].as_ref();
        let checked = envelope.is_ok_and(|it| tags_to_check(it, self.metadata).is_some());
        match (self.records.as_ref().filter(|_| checked), inputs) {
            (Some(Err(_)), _) | (_, Err(_)) => Err(Claim::Failed),
            (Some(Ok(records)), _) if !records.allow(self.metadata, []) => Err(Claim::Changed),
            (records, Ok(inputs)) => Ok((records.and_then(|it| it.as_ref().ok()), inputs)),
        }
    }
}

/// The tags to look up, if the metadata must be read to judge this entry. For a tagged one it
/// always must, since the notice of its invalidation may be late or lost.
fn tags_to_check<'e, 'a>(
    envelope: &'e Envelope<'a>,
    metadata: MetadataVersion,
) -> Option<&'e [&'a str]> {
    // Generations have no order: only Redis can tell whether ours or the entry's is the old one.
    if envelope.generation != metadata.generation {
        return Some(&[]);
    }
    let body = envelope.body.as_ref()?;
    (!body.tags.is_empty()).then_some(&body.tags)
}
