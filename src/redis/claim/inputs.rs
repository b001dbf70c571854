//! Checking in Redis that the inputs which some entries list are still the values that were read.
//!
//! An input holds if its entry has the listed version, and its own cache's metadata allows it. A
//! missing input counts as invalidated.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use redis::Value;

use crate::freshness::Validity;
use crate::inputs::{Inputs, ListedInput, Recorder};
use crate::redis::envelope::{Input, STAMP_LEN, Stamp};
use crate::redis::keys::{Address, Names};
use crate::redis::link::{Command, Fault, Reply};
use crate::redis::metadata::{TagQuery, TagRecords};
use crate::redis::namespace::Namespace;
use crate::redis::registry::{Registration, Registry};

/// The check of several entries, each of whose inputs is asked about once.
pub(super) struct InputCheck<'a> {
    link: u64,
    caches: HashMap<&'a str, InputCache<'a>>,
}

/// The inputs that are in one cache.
struct InputCache<'a> {
    name: Arc<str>,
    names: Names,
    /// The caches of that name on this instance.
    built: Vec<Arc<Registration>>,
    tags: BTreeSet<&'a str>,
    /// `None` for an input that does not hold, whatever its version.
    stamps: HashMap<&'a [u8], Result<Option<Stamp>, Fault>>,
    query: Option<TagQuery<'a>>,
    records: Result<TagRecords<'a>, Fault>,
}

impl<'a> InputCheck<'a> {
    pub(super) fn new(registry: &Registry) -> Self {
        Self { link: registry.id(), caches: HashMap::default() }
    }

    /// Adds one entry's inputs. It watches them first, so that a write after the check is noticed.
    pub(super) fn add(
        &mut self,
        inputs: &[Input<'a>],
        namespace: &Namespace,
        registry: &Registry,
    ) -> Recorder {
        let mut recorder = Recorder::default();
        for Input { cache, key, version, tags } in inputs {
            let cache = self.caches.entry(cache).or_insert_with(|| InputCache {
                name: Arc::from(*cache),
                names: namespace.names_of(cache),
                built: registry.find(cache),
                tags: BTreeSet::new(),
                stamps: HashMap::default(),
                query: None,
                records: Err(Fault::garbled()),
            });
            cache.tags.extend(tags);
            cache.stamps.insert(key, Ok(None));
            let watched =
                cache.built.iter().filter(|it| it.watch(key, tags, &mut recorder)).count();
            // With no such cache here no notice would be heard, so each read must ask Redis again.
            if watched == 0 {
                recorder.note_validity(Validity::Unverified);
            }
            recorder.list(Arc::new(ListedInput {
                link: self.link,
                cache: cache.name.clone(),
                key: Box::from(*key),
                version: *version,
                tags: tags.iter().map(|tag| (*tag).to_owned()).collect(),
            }));
        }
        recorder
    }

    /// For each cache, a read of each input's stamp and then one of the metadata.
    pub(super) fn commands(&mut self) -> Vec<Command> {
        let mut commands = Vec::new();
        for InputCache { names, built, tags, stamps, query, .. } in self.caches.values_mut() {
            built.iter().for_each(|cache| cache.ensure_running());
            let log = built.first().map(|cache| cache.log());
            let is_queued =
                |address: &Address| built.iter().any(|it| it.log().lock().covers(address));
            stamps.retain(|key, _| !is_queued(&names.address_with(key)));
            let log = log.map(|log| log.lock());
            commands.extend(stamps.keys().map(|key| {
                let address = names.address_with(key);
                let read = Command::native("GETRANGE", &address.0).arg(0).arg(STAMP_LEN as u64 - 1);
                let was_written = log.as_ref().is_some_and(|log| log.was_written_lately(&address));
                if was_written { read.checking_replication_id() } else { read }
            }));
            let (read, tags) = TagQuery::new(names, tags.iter().copied().collect(), log.as_deref());
            *query = Some(tags);
            commands.push(read);
        }
        commands
    }

    /// The replies are those to [`Self::commands`], in order.
    pub(super) fn take_replies(&mut self, mut replies: impl Iterator<Item = Result<Reply, Fault>>) {
        for cache in self.caches.values_mut() {
            for (stamp, reply) in cache.stamps.values_mut().zip(&mut replies) {
                *stamp = match reply.map(|reply| reply.value) {
                    Ok(Value::BulkString(bytes)) => Ok(Stamp::parse(&bytes)),
                    Err(fault) if !fault.is_wrong_type() => Err(fault),
                    _ => Ok(None),
                };
            }
            if let Some((query, reply)) = cache.query.take().zip(replies.next()) {
                cache.records = query.parse(reply);
            }
        }
    }

    /// An entry's inputs, if they all hold. `recorder` is the one that [`Self::add`] gave for it.
    pub(super) fn verdict(
        &self,
        inputs: &[Input<'_>],
        recorder: Recorder,
    ) -> Result<Option<Arc<Inputs>>, Fault> {
        for input in inputs {
            let Some(cache) = self.caches.get(input.cache) else { return Ok(None) };
            let records = cache.records.as_ref().map_err(Fault::clone)?;
            let stamp = cache.stamps.get(input.key).cloned().unwrap_or(Ok(None))?;
            let holds = stamp.is_some_and(|stamp| {
                stamp.fill.version() == input.version
                    && records.allow(stamp.metadata, input.tags.iter().copied())
            });
            if !holds {
                return Ok(None);
            }
        }
        Ok(recorder.finish(1))
    }
}
