//! The one fill: Redis, the lease, the origin and the commit, in that order.
//!
//! It serves foreground, background, warm-up and batch loads alike. A single key is a batch of one.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;
use tracing::Instrument;

use super::job::{Job, Loaded, Means, Purpose, isolated};
#[cfg(feature = "redis")]
use super::shared::SharedFill;
use super::{AnyKey, AnyValue, Core};
use crate::clock::{Time, deadline_after};
use crate::entry::Source;
use crate::error::Error;
use crate::l1::{Admission, Ticket};
#[cfg(feature = "redis")]
use crate::l2::L2;
use crate::observe::Counter;
use crate::origin::Loader;

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    /// Runs the fill in a task of its own, so that no caller's cancellation stops it.
    pub(super) fn launch(
        self: &Arc<Self>,
        jobs: Vec<Job<K, V>>,
        means: Result<Means<K, V>, Error>,
        purpose: Purpose,
    ) {
        if jobs.is_empty() {
            return;
        }
        let means = match means {
            Ok(means) => means,
            Err(error) => return jobs.into_iter().for_each(|job| self.fail(job, error.clone())),
        };
        jobs.iter().for_each(|job| self.count_expiry(job));
        let (cache, keys) = (&*self.name, jobs.len());
        let (span, deadline) = match purpose {
            Purpose::Caller(deadline) => {
                (tracing::info_span!("herdless.fill", cache, keys).or_current(), deadline)
            }
            Purpose::Background => {
                // Linked and not a child, or the caller's span would stay open after its answer.
                let span = tracing::info_span!(parent: None, "herdless.refresh", cache, keys);
                span.follows_from(tracing::Span::current());
                (span, deadline_after(self.policy.load_timeout))
            }
        };
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            return self.launch_shared(l2, self.shared_fill(l2, jobs, means, deadline, span));
        }
        let core = self.clone();
        tokio::spawn(async move { core.load(jobs, means, deadline).await }.instrument(span));
    }

    /// Fills of one key each go to Redis together. A batch is a party by itself.
    #[cfg(feature = "redis")]
    fn launch_shared(self: &Arc<Self>, l2: &L2<K, V>, fill: SharedFill<K, V>) {
        let runtime = tokio::runtime::Handle::current();
        let [one] = &fill.pending[..] else {
            runtime.spawn(self.clone().fill_together(vec![fill]));
            return;
        };
        if let Some(party) = self.work.claims.enter(
            (runtime.id(), l2.shard(&one.address)),
            l2.habits.party_size(),
            fill,
        ) {
            let (core, alone) = (self.clone(), party.is_alone());
            let together = Box::pin(async move { core.fill_together(party.leave().await).await });
            if alone {
                super::eager::spawn(runtime, together);
            } else {
                runtime.spawn(together);
            }
        }
    }

    /// Most fills end with their first exchange. Each of the others goes on by itself.
    #[cfg(feature = "redis")]
    async fn fill_together(self: Arc<Self>, mut fills: Vec<SharedFill<K, V>>) {
        let Some(l2) = &self.l2 else { return };
        self.claim_round(l2, &mut fills).await;
        let rest =
            fills.into_iter().filter(|fill| !(fill.pending.is_empty() && fill.to_load.is_empty()));
        for fill in rest {
            let span = fill.span.clone();
            tokio::spawn(self.clone().wait_and_load(fill).instrument(span));
        }
    }

    #[cfg(feature = "redis")]
    async fn wait_and_load(self: Arc<Self>, mut fill: SharedFill<K, V>) {
        let (deadline, mut pauses) = (fill.deadline, super::shared::poll_pauses());
        while let Some(l2) = self.l2.as_ref().filter(|_| !fill.pending.is_empty()) {
            // What was won is loaded before any wait, so that two batches which each hold part of
            // the other's leases cannot deadlock.
            if let (Means::Shared(loader), false) = (&fill.means, fill.to_load.is_empty()) {
                let (core, jobs, means) = (
                    self.clone(),
                    std::mem::take(&mut fill.to_load),
                    Means::Shared(loader.clone()),
                );
                tokio::spawn(
                    async move { core.load(jobs, means, deadline).await }.in_current_span(),
                );
            }
            let rivals = std::mem::take(&mut fill.rivals);
            let until = deadline_after(pauses.next().unwrap_or_default()).min(deadline);
            // A job with no rival can go again at once.
            if rivals.len() == fill.pending.len()
                && Box::pin(l2.space.wait_for(&rivals, until)).await.is_err()
            {
                fill.give_up_on_redis();
            } else if Instant::now() >= deadline {
                fill.pending.drain(..).for_each(|pending| self.fail(pending.job, Error::timeout()));
            } else {
                Box::pin(self.claim_round(l2, std::slice::from_mut(&mut fill))).await;
            }
        }
        self.load(fill.to_load, fill.means, deadline).await;
    }

    async fn load(&self, jobs: Vec<Job<K, V>>, means: Means<K, V>, deadline: Instant) {
        // Tickets are taken anew, so that an invalidation from before the load does not void it.
        let mut begun: Vec<_> = jobs.into_iter().filter_map(|job| self.begin(job)).collect();
        let started = self.clock.now();
        match means {
            _ if begun.is_empty() => {}
            Means::Once(load) => {
                let value = self
                    .origin
                    .call_once(std::slice::from_ref(begun[0].0.pilot.shared()), deadline, load)
                    .await;
                self.conclude(begun, value.map(|value| [value]), started).await;
            }
            Means::Shared(Loader::Single(loader)) => {
                let load_one = async |(job, ticket): (Job<K, V>, Ticket)| {
                    let load = || async { loader(K::clone(&job.key().value)).await };
                    let value = self
                        .origin
                        .call(std::slice::from_ref(job.pilot.shared()), deadline, load)
                        .await;
                    self.conclude(vec![(job, ticket)], value.map(|value| [value]), started).await;
                };
                match begun.len() {
                    1 => load_one(begun.swap_remove(0)).await,
                    _ => {
                        begun
                            .into_iter()
                            .map(load_one)
                            .collect::<FuturesUnordered<_>>()
                            .collect()
                            .await
                    }
                }
            }
            Means::Shared(Loader::Batch(batcher)) => {
                let (keys, demands) = begun
                    .iter()
                    .map(|(job, _)| (K::clone(&job.key().value), job.pilot.shared().clone()))
                    .unzip();
                let values = Box::pin(batcher.load(&self.origin, keys, demands, deadline)).await;
                self.conclude(begun, values, started).await;
            }
        }
    }

    /// Takes what the origin gave to Redis, to L1 and to the waiters.
    async fn conclude(
        &self,
        begun: Vec<(Job<K, V>, Ticket)>,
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
        let seal = |((job, ticket), value): ((Job<K, V>, Ticket), Option<V>)| {
            self.observer.counters.add(Counter::AbsentLoads, value.is_none().into());
            let key = &*job.key().value;
            match self.seal(key, value, None, load_time).and_then(|record| self.admit(key, record))
            {
                Ok(admission) => Some(Loaded {
                    job,
                    ticket,
                    admission: Admission { load_time: Some(load_time), ..admission },
                }),
                Err(error) => {
                    self.fail(job, error);
                    None
                }
            }
        };
        let loaded: Vec<_> = begun.into_iter().zip(values).filter_map(seal).collect();
        #[cfg(feature = "redis")]
        let loaded = match &self.l2 {
            Some(l2) => Box::pin(self.commit_together(l2, loaded)).await,
            None => loaded,
        };
        for Loaded { job, ticket, admission } in loaded {
            isolated(|| self.succeed(job, &ticket, admission, Source::Origin));
        }
    }
}
