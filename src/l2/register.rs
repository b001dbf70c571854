//! A cache's register in Redis (its generation and tag records), and what this instance knows of it.
//!
//! It is one key, so it is lost whole or not at all, and a lost register makes every entry a miss.
//! Knowledge is updated before L1 is fenced, so a ticket taken after the fence sees the update.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use redis::Value;

use super::envelope::{Generation, TagCounter};
use super::link::{Command, Fault};
use super::scripts;
use super::space::{News, Space};

/// How long the register outlasts the last instance that used it, and that instance's entries.
const LINGER: Duration = Duration::from_secs(86_400);
/// A score is a double, which holds this many bits exactly.
const GENERATION_MASK: u64 = (1 << 52) - 1;

/// The register as known before a load began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub(super) generation: Generation,
    pub(super) counter: TagCounter,
}

#[derive(Default)]
pub(super) struct Register {
    knowledge: Mutex<Knowledge>,
    /// Reads go one at a time, since generations have no order by which to sort their replies.
    reading: tokio::sync::Mutex<()>,
    /// The longest that an entry has been stored for, in ms. Tag records are kept that long.
    retention: AtomicU64,
}

/// Requests for a read are numbered. A read answers all that were made before it was sent.
#[derive(Default)]
struct Knowledge {
    view: Option<View>,
    asked: u64,
    answered: u64,
    /// The view is not to be used until this request is answered.
    doubted: u64,
    failed: Option<(u64, Fault)>,
}

/// The register's answer about some tags.
pub(super) struct Records<'a> {
    view: Option<View>,
    floor: TagCounter,
    tags: HashMap<&'a str, TagCounter>,
}

impl Register {
    pub(super) fn view(&self) -> Option<View> {
        let knowledge = self.knowledge.lock();
        knowledge.view.filter(|_| knowledge.answered >= knowledge.doubted)
    }

    pub(super) fn doubt(&self) {
        let mut knowledge = self.knowledge.lock();
        knowledge.asked += 1;
        knowledge.doubted = knowledge.asked;
    }

    pub(super) fn raise_counter(&self, counter: TagCounter) {
        if let Some(view) = &mut self.knowledge.lock().view {
            view.counter = view.counter.max(counter);
        }
    }

    pub(super) fn retain_for(&self, span: Duration) {
        let millis = span.as_millis().min(u128::from(u64::MAX >> 20)) as u64;
        if millis > self.retention.load(Ordering::Relaxed) {
            self.retention.fetch_max(millis, Ordering::Relaxed);
        }
    }

    pub(super) fn retention(&self) -> Duration {
        Duration::from_millis(self.retention.load(Ordering::Relaxed))
    }
}

impl Records<'_> {
    /// Whether an entry that was stamped with `stamp` and has these tags is still valid.
    pub(super) fn allow<'t>(&self, stamp: View, mut tags: impl Iterator<Item = &'t str>) -> bool {
        self.view.is_some_and(|view| view.generation == stamp.generation)
            && tags.all(|tag| *self.tags.get(tag).unwrap_or(&self.floor) <= stamp.counter)
    }
}

impl Space {
    /// The view, read first if it is in doubt.
    pub(super) async fn view(&self) -> Result<View, Fault> {
        match self.register.view() {
            Some(view) => Ok(view),
            None => Box::pin(self.reread_register()).await,
        }
    }

    /// The view as of a read that is sent after this call. Concurrent calls share one.
    pub(super) async fn reread_register(&self) -> Result<View, Fault> {
        let Register { knowledge, reading, .. } = &self.register;
        let request = {
            let mut knowledge = knowledge.lock();
            knowledge.asked += 1;
            knowledge.asked
        };
        let read = async {
            let _turn = reading.lock().await;
            loop {
                let answers = {
                    let knowledge = knowledge.lock();
                    match (&knowledge.view, &knowledge.failed) {
                        (Some(view), _) if knowledge.answered >= request.max(knowledge.doubted) => {
                            return Ok(*view);
                        }
                        (_, Some((answers, fault))) if *answers >= request => {
                            return Err(fault.clone());
                        }
                        _ => knowledge.asked,
                    }
                };
                match self.read_or_open_register().await {
                    Ok(view) => self.learn(view, answers),
                    Err(fault) => knowledge.lock().failed = Some((answers, fault)),
                }
            }
        };
        tokio::time::timeout_at(self.link.deadline(), read)
            .await
            .unwrap_or_else(|_| Err(Fault::timeout()))
    }

    async fn read_or_open_register(&self) -> Result<View, Fault> {
        match self.read_records(&[]).await?.view {
            Some(view) => Ok(view),
            None => self.open_register().await,
        }
    }

    /// Makes the register if it is lost, drops its expired records, and renews its expiry.
    pub(super) async fn open_register(&self) -> Result<View, Fault> {
        let retention = self.register.retention();
        let generation = (self.token().0.get() & GENERATION_MASK).max(1);
        let open = Command::script(&scripts::OPEN, &self.names.register)
            .arg(retention)
            .arg(generation)
            .arg(retention + LINGER);
        let (generation, counter) = self.run_one(open).await?.parse()?;
        Ok(View { generation: Generation(generation), counter: TagCounter(counter) })
    }

    fn learn(&self, view: View, answers: u64) {
        let mut knowledge = self.register.knowledge.lock();
        match &mut knowledge.view {
            Some(known) if known.generation == view.generation => {
                known.counter = known.counter.max(view.counter)
            }
            Some(known) => {
                *known = view;
                // Fills that the fence lets through wait until the new view is in force.
                knowledge.doubted = knowledge.doubted.max(answers);
                drop(knowledge);
                self.tell(News::Cleared);
                knowledge = self.register.knowledge.lock();
            }
            None => knowledge.view = Some(view),
        }
        knowledge.answered = answers;
    }

    pub(super) async fn read_records<'a>(&self, tags: &[&'a str]) -> Result<Records<'a>, Fault> {
        self.records_from(
            tags,
            self.run_one(self.ask_for_records(tags)).await.map(|reply| reply.value),
        )
    }

    pub(super) fn ask_for_records(&self, tags: &[&str]) -> Command {
        let ask = Command::native("ZMSCORE", &self.names.register)
            .arg("generation")
            .arg("counter")
            .arg("floor");
        tags.iter().fold(ask, |ask, tag| ask.arg(format!("#{tag}")))
    }

    pub(super) fn records_from<'a>(
        &self,
        tags: &[&'a str],
        reply: Result<Value, Fault>,
    ) -> Result<Records<'a>, Fault> {
        let scores: Vec<Option<f64>> = match reply {
            Err(fault) if fault.is_wrong_type() => Vec::new(),
            reply => redis::from_redis_value(reply?).map_err(|_| Fault::garbled())?,
        };
        let mut scores = scores.into_iter().map(|score| score.map(|score| score.abs() as u64));
        let mut next = || scores.next().flatten();
        let (Some(generation), Some(counter), Some(floor)) = (next(), next(), next()) else {
            return Ok(Records {
                view: None,
                floor: TagCounter::default(),
                tags: HashMap::default(),
            });
        };
        let tags = tags.iter().filter_map(|tag| Some((*tag, TagCounter(next()?)))).collect();
        let view = View { generation: Generation(generation), counter: TagCounter(counter) };
        Ok(Records { view: Some(view), floor: TagCounter(floor), tags })
    }

    /// Takes note of what a check of tags has shown in passing.
    pub(super) fn compare(&self, records: &Records<'_>) {
        match (self.register.view(), records.view) {
            (Some(known), Some(seen)) if known.generation == seen.generation => {
                self.register.raise_counter(seen.counter)
            }
            (Some(_), _) => self.register.doubt(),
            (None, _) => {}
        }
    }
}
