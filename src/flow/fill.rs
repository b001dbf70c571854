//! The one fill: Redis, the lease, the origin and the commit, in that order.
//!
//! It serves foreground, background, warm-up and batch loads alike. A single key is a batch of one.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::job::{Begun, Job, Loaded, Means, Purpose, isolated};
#[cfg(feature = "redis")]
use super::shared::{SharedFill, eager, poll_pauses};
use super::{AnyKey, AnyValue, Core};
use crate::clock::{Time, deadline_after};
use crate::entry::Source;
use crate::error::Error;
use crate::local::Admission;
use crate::observe::Counter;
use crate::origin::{LoadFn, Loader};
#[cfg(feature = "redis")]
use crate::redis::L2;

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    /// Runs the fill in a task of its own, so that no caller's cancellation stops it.
    pub(super) fn launch(
        self: &Arc<Self>,
        jobs: impl IntoIterator<Item = Job<K, V>, IntoIter: ExactSizeIterator>,
        means: Result<Means<K, V>, Error>,
        purpose: Purpose,
    ) {
        let jobs = jobs.into_iter();
        if jobs.len() == 0 {
            return;
        }
        let means = match means {
            Ok(means) => means,
            Err(error) => return jobs.for_each(|job| self.fail(job, error.clone())),
        };
        let (cache, keys) = (&*self.name, jobs.len());
        let jobs = jobs.inspect(|job| self.count_expiry(job));
        let (span, deadline) = match purpose {
            Purpose::Caller(deadline) => {
                (tracing::info_span!("herdless.fill", cache, keys).or_current(), deadline)
            }
            Purpose::Background => {
                // Linked and not a child, or the caller's span would stay open after its answer.
                let span = tracing::info_span!(parent: None, "herdless.refresh", cache, keys);
                span.follows_from(Span::current());
                (span, deadline_after(self.policy.load_timeout))
            }
        };
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            return self.launch_shared(l2, self.shared_fill(l2, jobs, means, deadline, span));
        }
        self.spawn_load(jobs.collect(), means, deadline, span);
    }

    fn spawn_load(
        self: &Arc<Self>,
        jobs: Vec<Job<K, V>>,
        means: Means<K, V>,
        deadline: Instant,
        span: Span,
    ) {
        let core = self.clone();
        let load = async move { core.load(jobs, means, deadline).await };
        // A task's own memory is over-aligned, which makes a large one slow to allocate.
        tokio::spawn(Box::pin(load).instrument(span));
    }

    async fn load(&self, jobs: Vec<Job<K, V>>, means: Means<K, V>, deadline: Instant) {
        // Tickets are taken anew, so that an invalidation from before the load does not void it.
        let begun: Vec<_> = jobs.into_iter().filter_map(|job| self.begin(job)).collect();
        let started = self.clock.now();
        match means {
            _ if begun.is_empty() => {}
            Means::Loader(Loader::Batch(batcher)) => {
                let (keys, demands) = begun
                    .iter()
                    .map(|(job, _)| (K::clone(&job.key.value), job.pilot.shared().clone()))
                    .unzip();
                let values = Box::pin(batcher.load(&self.origin, keys, demands, deadline)).await;
                self.conclude(begun, values, started).await;
            }
            Means::Loader(Loader::Single(loader)) if begun.len() == 1 => {
                self.load_one(begun, &*loader, started, deadline).await;
            }
            Means::Loader(Loader::Single(loader)) => {
                let loads = begun
                    .into_iter()
                    .map(|one| self.load_one(vec![one], &*loader, started, deadline));
                loads.collect::<FuturesUnordered<_>>().collect().await
            }
            Means::Once(load) => {
                let value = self.origin.call_once(begun[0].0.demand(), deadline, load).await;
                self.conclude(begun, value.map(|value| [value]), started).await;
            }
        }
    }

    /// `one` holds one job.
    async fn load_one(
        &self,
        one: Vec<Begun<K, V>>,
        loader: &LoadFn<K, V>,
        started: Time,
        deadline: Instant,
    ) {
        let (job, _) = &one[0];
        let load = || async { loader(K::clone(&job.key.value)).await };
        let value = self.origin.call(None, job.demand(), deadline, load).await;
        self.conclude(one, value.map(|value| [value]), started).await;
    }

    /// Takes what the origin gave to Redis, to L1 and to the waiters.
    async fn conclude(
        &self,
        begun: Vec<Begun<K, V>>,
        values: Result<impl IntoIterator<Item = Option<V>>, Error>,
        started: Time,
    ) {
        let load_time = self.clock.now().since(started);
        let values = match values {
            Ok(values) => values,
            Err(error) => {
                return begun.into_iter().for_each(|(job, _)| self.fail(job, error.clone()));
            }
        };
        let sealed = |(begun, value)| self.seal_load(begun, value, load_time);
        let loaded = begun.into_iter().zip(values).filter_map(sealed);
        let succeed = |Loaded { job, ticket, admission }| {
            isolated(|| self.succeed(job, &ticket, admission, Source::Origin));
        };
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            let not_refused = Box::pin(self.commit_together(l2, loaded.collect())).await;
            return not_refused.into_iter().for_each(succeed);
        }
        loaded.for_each(succeed);
    }

    /// `None` if one of the user's functions panicked, which ends the job.
    fn seal_load(
        &self,
        (job, ticket): Begun<K, V>,
        value: Option<V>,
        load_time: Duration,
    ) -> Option<Loaded<K, V>> {
        self.observer.counters.add(Counter::AbsentLoads, value.is_none().into());
        let key = &*job.key.value;
        match self.seal(key, value, None, load_time).and_then(|record| self.admit(key, record)) {
            Ok(admission) => {
                let admission = Admission { load_time: Some(load_time), ..admission };
                Some(Loaded { job, ticket, admission })
            }
            Err(error) => {
                self.fail(job, error);
                None
            }
        }
    }
}

#[cfg(feature = "redis")]
impl<K: AnyKey, V: AnyValue> Core<K, V> {
    /// Fills of one key each go to Redis together. A batch is a party by itself.
    fn launch_shared(self: &Arc<Self>, l2: &L2<K, V>, fill: SharedFill<K, V>) {
        let runtime = tokio::runtime::Handle::current();
        let [one] = &fill.pending[..] else {
            runtime.spawn(self.clone().fill_together(vec![fill]));
            return;
        };
        let place = (runtime.id(), l2.shard(&one.address));
        if let Some(party) = self.work.lobbies.claims.enter(place, l2.habits.party_size(), fill) {
            let (core, alone) = (self.clone(), party.is_alone());
            let together = Box::pin(async move { core.fill_together(party.leave().await).await });
            if alone {
                eager::spawn(runtime, together);
            } else {
                runtime.spawn(together);
            }
        }
    }

    /// Most fills end with their first exchange. Each of the others goes on by itself.
    async fn fill_together(self: Arc<Self>, mut fills: Vec<SharedFill<K, V>>) {
        let Some(l2) = &self.l2 else { return };
        self.claim_round(l2, &mut fills).await;
        for fill in fills {
            if !fill.pending.is_empty() {
                let span = fill.span.clone();
                tokio::spawn(self.clone().wait_and_load(fill).instrument(span));
            } else if !fill.to_load.is_empty() {
                self.spawn_load(fill.to_load, fill.means, fill.deadline, fill.span);
            }
        }
    }

    async fn wait_and_load(self: Arc<Self>, mut fill: SharedFill<K, V>) {
        let (deadline, mut pauses) = (fill.deadline, poll_pauses());
        while let Some(l2) = self.l2.as_ref().filter(|_| !fill.pending.is_empty()) {
            // What was won is loaded before any wait, so that two batches which each hold part of
            // the other's leases cannot deadlock.
            if let (Means::Loader(loader), false) = (&fill.means, fill.to_load.is_empty()) {
                let won = std::mem::take(&mut fill.to_load);
                self.spawn_load(won, Means::Loader(loader.clone()), deadline, fill.span.clone());
            }
            let rivals = std::mem::take(&mut fill.rivals);
            let until = deadline_after(pauses.next().unwrap_or_default()).min(deadline);
            // A job with no rival can go again at once.
            if rivals.len() == fill.pending.len()
                && l2.space.wait_for(&rivals, until).await.is_err()
            {
                fill.give_up_on_redis();
            } else if Instant::now() >= deadline {
                fill.pending.drain(..).for_each(|pending| self.fail(pending.job, Error::timeout()));
            } else {
                self.claim_round(l2, std::slice::from_mut(&mut fill)).await;
            }
        }
        self.load(fill.to_load, fill.means, deadline).await;
    }
}
