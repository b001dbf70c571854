//! A cache's register in Redis (its generation and tag records), and what this instance knows of it.
//!
//! It is one key, so it is lost whole or not at all, and a lost register makes every entry a miss.
//! One whose counter has gone back has lost invalidations, and is replaced as if it were lost.
//! Knowledge is updated before L1 is fenced, so a ticket taken after the fence sees the update.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use redis::Value;
use tokio::time::timeout_at;

pub(crate) use super::envelope::View;
use super::envelope::{Generation, TagCounter};
use super::link::{Command, Fault};
use super::scripts;
use super::space::{Signal, Space};

/// How long the register outlasts the last instance that used it, and that instance's entries.
const LINGER: Duration = Duration::from_secs(86_400);
/// A score is a double, which holds this many bits exactly.
const GENERATION_MASK: u64 = (1 << 52) - 1;

#[derive(Default)]
pub(super) struct Register {
    knowledge: Mutex<Knowledge>,
    /// Reads take turns, so that those who wait can share the next one.
    turns: Mutex<Arc<tokio::sync::Mutex<()>>>,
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
    /// A read that does not answer this request may be older than a tag's invalidation.
    raised: u64,
    failed: Option<(u64, Fault)>,
}

/// The register's answer about some tags.
pub(super) struct Records<'a> {
    view: Option<View>,
    floor: TagCounter,
    tags: HashMap<&'a str, TagCounter>,
}

impl Knowledge {
    fn ask(&mut self) -> u64 {
        self.asked += 1;
        self.asked
    }

    fn view(&self) -> Option<View> {
        self.view.filter(|_| self.answered >= self.doubted)
    }

    fn raise_counter(&mut self, counter: TagCounter) {
        self.raised = self.ask();
        if let Some(view) = &mut self.view {
            view.counter = view.counter.max(counter);
        }
    }

    /// Takes in a read, and returns true if it ends a generation. A new view is not in force until
    /// [`Self::settle`].
    fn learn(&mut self, view: View, answers: u64) -> bool {
        match &mut self.view {
            // A read that was overtaken by a later one.
            _ if answers <= self.answered => false,
            Some(known) if known.generation == view.generation => {
                known.counter = known.counter.max(view.counter);
                false
            }
            known => {
                // A counter that was raised meanwhile went to the old view, or to none.
                self.doubted = self.doubted.max(self.raised).max(answers);
                known.replace(view).is_some()
            }
        }
    }

    fn settle(&mut self, answers: u64) {
        self.answered = self.answered.max(answers);
    }
}

impl Register {
    pub(super) fn view(&self) -> Option<View> {
        self.knowledge.lock().view()
    }

    pub(super) fn doubt(&self) {
        let mut knowledge = self.knowledge.lock();
        knowledge.doubted = knowledge.ask();
    }

    pub(super) fn raise_counter(&self, counter: TagCounter) {
        self.knowledge.lock().raise_counter(counter);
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
        let Some(view) = self.view else { return false };
        // A stamp from beyond the counter would outrank invalidations that are still to come.
        let valid = |tag| *self.tags.get(tag).unwrap_or(&self.floor)..=view.counter;
        view.generation == stamp.generation && tags.all(|tag| valid(tag).contains(&stamp.counter))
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
        let (request, deadline) = (self.register.knowledge.lock().ask(), self.link.deadline());
        let turns = self.register.turns.lock().clone();
        let Ok(_turn) = timeout_at(deadline, turns.lock()).await else {
            // The turn may be with a task that nobody polls any more, so later reads queue anew.
            let mut current = self.register.turns.lock();
            if Arc::ptr_eq(&current, &turns) {
                *current = Arc::default();
            }
            return Err(Fault::timeout());
        };
        timeout_at(deadline, self.answer(request)).await.unwrap_or_else(|_| Err(Fault::timeout()))
    }

    async fn answer(&self, request: u64) -> Result<View, Fault> {
        let knowledge = &self.register.knowledge;
        loop {
            let (answers, least) = {
                let knowledge = knowledge.lock();
                match (knowledge.view(), &knowledge.failed) {
                    (Some(view), _) if knowledge.answered >= request => return Ok(view),
                    (_, Some((answers, fault))) if *answers >= request => return Err(fault.clone()),
                    _ => (knowledge.asked, knowledge.view.map(|view| view.counter)),
                }
            };
            match self.read_or_open_register(least.unwrap_or_default()).await {
                Ok(view) => {
                    // Fills that the fence lets through wait until the new view is in force.
                    let cleared = knowledge.lock().learn(view, answers);
                    if cleared {
                        self.tell(Signal::Cleared);
                    }
                    knowledge.lock().settle(answers);
                }
                Err(fault) => knowledge.lock().failed = Some((answers, fault)),
            }
        }
    }

    /// `least` is a counter that was known before this read.
    async fn read_or_open_register(&self, least: TagCounter) -> Result<View, Fault> {
        match self.read_records(&[]).await?.view {
            Some(view) if view.counter >= least => Ok(view),
            _ => self.open_register_from(least).await,
        }
    }

    /// Makes the register if it is lost, drops its expired records, and renews its expiry.
    pub(super) async fn open_register(&self) -> Result<View, Fault> {
        self.open_register_from(TagCounter::default()).await
    }

    async fn open_register_from(&self, least: TagCounter) -> Result<View, Fault> {
        let retention = self.register.retention();
        let generation = (self.token().0.get() & GENERATION_MASK).max(1);
        let open = Command::script(&scripts::OPEN, &self.names.register)
            .arg(retention)
            .arg(generation)
            .arg(retention + LINGER)
            .arg(least.0);
        let (generation, counter) = self.run_one(open).await?.parse()?;
        Ok(View { generation: Generation(generation), counter: TagCounter(counter) })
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

#[cfg(test)]
mod tests {
    use super::*;

    fn view(generation: u64, counter: u64) -> View {
        View { generation: Generation(generation), counter: TagCounter(counter) }
    }

    fn read(knowledge: &mut Knowledge, view: View, answers: u64) -> bool {
        let cleared = knowledge.learn(view, answers);
        knowledge.settle(answers);
        cleared
    }

    #[test]
    fn a_new_view_that_a_tag_notice_overtook_is_read_again() {
        let mut knowledge = Knowledge::default();
        for (generation, clears) in [(1, false), (2, true)] {
            let sent = knowledge.ask();
            knowledge.raise_counter(TagCounter(9));
            assert_eq!(read(&mut knowledge, view(generation, 5), sent), clears);
            assert_eq!(knowledge.view(), None);

            let sent = knowledge.ask();
            knowledge.raise_counter(TagCounter(10));
            assert!(!read(&mut knowledge, view(generation, 9), sent));
            assert_eq!(knowledge.view(), Some(view(generation, 10)));
        }
    }

    #[test]
    fn a_late_reply_brings_no_generation_back() {
        let mut knowledge = Knowledge::default();
        let (early, late) = (knowledge.ask(), knowledge.ask());
        read(&mut knowledge, view(2, 5), late);
        assert!(!read(&mut knowledge, view(1, 5), early));
        assert_eq!(knowledge.view(), Some(view(2, 5)));
    }
}
