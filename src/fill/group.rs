//! The keys that go through a fill together, and how they are split.

use std::time::Duration;

use tokio::time::Instant;
use tracing::Span;

use crate::entry::{AnyKey, AnyValue};
use crate::job::{Job, Step};
use crate::origin::Loader;
use crate::policy::backoff;

/// One call's keys that missed, or those of them that are at the same step.
pub(super) struct Group<K, V> {
    pub(super) jobs: Vec<Job<K, V>>,
    pub(super) loader: Loader<K, V>,
    pub(super) deadline: Instant,
    pub(super) span: Span,
    pub(super) has_waited: bool,
}

impl<K: AnyKey, V: AnyValue> Group<K, V> {
    pub(super) fn is_at(&self, step: Step) -> bool {
        self.jobs.first().is_some_and(|job| job.step == step)
    }

    /// Adds to `groups` one for each step that its jobs are at, and one for each key that a
    /// single-key loader is to load. So what is leased is loaded before any wait, and two batches
    /// that each hold some of the other's leases cannot deadlock.
    pub(super) fn split_into(self, groups: &mut Vec<Self>) {
        let (Loader::Shared(loader), 2..) = (&self.loader, self.jobs.len()) else {
            return groups.extend(Some(self).filter(|group| !group.jobs.is_empty()));
        };
        let (mut asking, mut waiting, mut loading) = (Vec::new(), Vec::new(), Vec::new());
        let mut alone = Vec::new();
        for job in self.jobs {
            match job.step {
                Step::AskRedis => asking.push(job),
                Step::WaitForPeer => waiting.push(job),
                _ if self.loader.takes_batches() && !job.waiters().loads_alone() => {
                    loading.push(job)
                }
                _ => alone.push(vec![job]),
            }
        }
        let parts = [asking, waiting, loading].into_iter().filter(|jobs| !jobs.is_empty());
        groups.extend(parts.chain(alone).map(|jobs| Self {
            jobs,
            loader: loader.share(),
            span: self.span.clone(),
            ..self
        }));
    }

    /// When to read again with no notice, since a lease holder that has died tells no one.
    pub(super) fn next_poll(&mut self) -> Instant {
        let mut pauses = backoff(Duration::from_millis(125), Duration::from_millis(250));
        let pause = pauses.nth(self.has_waited.into()).unwrap_or_default();
        self.has_waited = true;
        (Instant::now() + pause).min(self.deadline)
    }
}
