//! Taking loaded values to Redis.

use crate::entry::{Source, Want};
use crate::flow::job::{Job, Loaded};
use crate::flow::{AnyKey, AnyValue, Core};
use crate::observe::Counter;
use crate::redis::{Commit, Fate, L2, Reach};

impl<K: AnyKey, V: AnyValue> Core<K, V> {
    /// [`Self::commit`], in company for a single load. Whoever opened the party ends all its jobs.
    pub(in crate::flow) async fn commit_together(
        &self,
        l2: &L2<K, V>,
        mut loaded: Vec<Loaded<K, V>>,
    ) -> Vec<Loaded<K, V>> {
        let [Loaded { job: Job { lease: Some(lease), .. }, .. }] = &loaded[..] else {
            return self.commit(l2, loaded).await;
        };
        let place = (tokio::runtime::Handle::current().id(), l2.shard(&lease.address));
        match self.work.lobbies.commits.enter(place, l2.habits.party_size(), loaded.swap_remove(0))
        {
            Some(party) => self.commit(l2, party.leave().await).await,
            None => Vec::new(),
        }
    }

    /// Commits the loads that hold a lease, ends those that were overtaken, and returns the rest.
    async fn commit(&self, l2: &L2<K, V>, mut loaded: Vec<Loaded<K, V>>) -> Vec<Loaded<K, V>> {
        let (mut committing, mut commits) = (Vec::new(), Vec::new());
        for (position, one) in loaded.iter_mut().enumerate() {
            if let Some(commit) = self.commit_for(l2, one) {
                committing.push(position);
                commits.push(commit);
            }
        }
        if commits.is_empty() {
            return loaded;
        }
        let fates = committing.into_iter().zip(l2.space.commit(commits).await);
        for (position, _) in fates.filter(|(_, fate)| *fate == Fate::Refused).rev() {
            let Loaded { job, ticket, admission } = loaded.swap_remove(position);
            // What overtook the load covers the old value too, and its notice may be lost.
            self.l1.discard_older(&job.key, &ticket);
            self.hand_over(job, &ticket, admission.record, Source::Origin, false);
        }
        loaded
    }

    /// A load without a lease never commits: nothing would fence it.
    fn commit_for(&self, l2: &L2<K, V>, loaded: &mut Loaded<K, V>) -> Option<Commit> {
        let Loaded { job, ticket, admission } = loaded;
        let record = &admission.record;
        let lease =
            job.lease.take().filter(|_| self.l1.honours(&job.key, ticket, &record.content))?;
        // A value that Redis cannot take still reaches its callers and L1.
        let value = l2.pack(record).unwrap_or_else(|_| {
            self.observer.count(Counter::EncodeFailures);
            None
        });
        let reach = if job.want == Want::Reload { Reach::Everyone } else { Reach::Waiters };
        Some(Commit { lease, value, reach })
    }
}
