//! The cap on concurrent loads, and the bounded queue before it.
//!
//! A freed permit passes straight to the head of the queue, where callers stand before background
//! fills. A load that a running loader waits for may borrow that loader's permit instead, since
//! otherwise loaders that read the cache could hold every permit and wait for ever.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::demand::{Demand, Running, Upstream};
use crate::error::{Error, ErrorKind};
use crate::policy::NOT_ZERO;

/// A cap on concurrent loads that several caches share, as they share a database.
///
/// ```
/// # use herdless::{Cache, OriginLimit};
/// let pool = OriginLimit::new(32, 10_000);
/// let users: Cache<u64, String> = Cache::builder("users").origin_limit(pool.clone()).build()?;
/// let teams: Cache<u64, String> = Cache::builder("teams").origin_limit(pool).build()?;
/// # Ok::<(), herdless::Error>(())
/// ```
#[derive(Clone)]
pub struct OriginLimit(Arc<Limit>);

struct Limit {
    max_running: usize,
    max_queued: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: usize,
    queue: BTreeMap<Place, oneshot::Sender<Permit>>,
    arrivals: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Caller,
    Background,
}

type Place = (Priority, u64);

pub(crate) struct Permit {
    limit: OriginLimit,
    /// If it is borrowed: the turn to use it, and its owner, kept so that the permit stays taken.
    loan: Option<(OwnedSemaphorePermit, Arc<Running>)>,
}

/// A place in the queue, given up on drop. A permit that was already sent to it passes on.
struct Queued<'a> {
    limit: &'a Limit,
    place: Place,
    /// Closed if the queue was full, or a caller took the place.
    turn: oneshot::Receiver<Permit>,
}

impl OriginLimit {
    /// At most `max_concurrent_loads` run at once, and at most `max_queued_loads` wait.
    ///
    /// ```
    /// # use herdless::OriginLimit;
    /// let pool = OriginLimit::new(32, 10_000);
    /// ```
    pub fn new(max_concurrent_loads: usize, max_queued_loads: usize) -> Self {
        Self(Arc::new(Limit {
            max_running: max_concurrent_loads,
            max_queued: max_queued_loads,
            state: Mutex::default(),
        }))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        Error::require(self.0.max_running > 0, "max_concurrent_loads", NOT_ZERO)
    }

    /// The loads that are running, and those that are queued.
    pub(crate) fn usage(&self) -> (usize, usize) {
        let state = self.0.state.lock();
        (state.running, state.queue.len())
    }

    pub(super) fn try_acquire(&self) -> Option<Permit> {
        self.take_free(&mut self.0.state.lock())
    }

    fn take_free(&self, state: &mut State) -> Option<Permit> {
        (state.running < self.0.max_running).then(|| {
            state.running += 1;
            Permit { limit: self.clone(), loan: None }
        })
    }

    pub(super) async fn acquire(&self, demands: &[Arc<Demand>]) -> Result<Permit, Error> {
        let priority = || match demands.iter().any(|demand| demand.callers() > 0) {
            true => Priority::Caller,
            false => Priority::Background,
        };
        let mut queued = self.enqueue(priority());
        loop {
            let upstream = Upstream::of(demands);
            let grown = upstream.grown();
            // Read after the growth, so that a caller who joins in between is not missed.
            if queued.place.0 != priority() {
                if let Ok(permit) = queued.turn.try_recv() {
                    return Ok(permit);
                }
                drop(queued);
                queued = self.enqueue(priority());
            }
            let mut loans: FuturesUnordered<_> = upstream
                .loaders
                .into_iter()
                .filter(|loader| Arc::ptr_eq(&loader.permit.limit.0, &self.0))
                .map(|loader| async {
                    Some((loader.loan.clone().acquire_owned().await.ok()?, loader))
                })
                .collect();
            let can_borrow = !loans.is_empty();
            if queued.turn.is_terminated() && !can_borrow {
                return Err(self.overloaded());
            }
            tokio::select! {
                biased;
                turn = &mut queued.turn, if !queued.turn.is_terminated() => if let Ok(permit) = turn {
                    return Ok(permit);
                },
                Some(loan @ Some(_)) = loans.next() => return Ok(Permit { limit: self.clone(), loan }),
                () = grown => {}
            }
        }
    }

    fn enqueue(&self, priority: Priority) -> Queued<'_> {
        let (sender, turn) = oneshot::channel();
        let mut state = self.0.state.lock();
        state.arrivals += 1;
        let place = (priority, state.arrivals);
        if let Some(permit) = self.take_free(&mut state) {
            drop(state);
            let _ = sender.send(permit);
        } else {
            state.queue.insert(place, sender);
            let shed = (state.queue.len() > self.0.max_queued).then(|| state.queue.pop_last());
            drop(state);
            drop(shed);
        }
        Queued { limit: &self.0, place, turn }
    }

    fn overloaded(&self) -> Error {
        let Limit { max_running, max_queued, .. } = *self.0;
        let message = format!(
            "the origin is overloaded: {max_running} loads are running and {max_queued} are queued"
        );
        Error::new(ErrorKind::Overloaded, message)
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        let left = self.limit.state.lock().queue.remove(&self.place);
        drop(left);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.loan.is_some() {
            return;
        }
        let mut state = self.limit.0.state.lock();
        match state.queue.pop_first() {
            Some((_, next)) => {
                drop(state);
                // If the waiter has just left, this permit is dropped in turn and goes to the next.
                let _ = next.send(Permit { limit: self.limit.clone(), loan: None });
            }
            None => state.running -= 1,
        }
    }
}

impl fmt::Debug for OriginLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OriginLimit")
            .field("max_concurrent_loads", &self.0.max_running)
            .field("max_queued_loads", &self.0.max_queued)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::LocalBoxFuture;

    use super::*;

    struct Waiter<'a> {
        demand: Arc<Demand>,
        turn: LocalBoxFuture<'a, Result<Permit, Error>>,
        id: usize,
    }

    /// The limit as two plain lists: callers, then background fills.
    #[derive(Default)]
    struct Model {
        running: usize,
        queue: Vec<(Priority, usize)>,
        ended: Vec<(usize, bool)>,
    }

    impl Model {
        fn arrive(&mut self, limit: &Limit, priority: Priority, id: usize) {
            self.leave(id);
            if self.running < limit.max_running {
                self.running += 1;
                return self.ended.push((id, true));
            }
            self.queue.push((priority, id));
            self.queue.sort_by_key(|(priority, _)| *priority);
            if self.queue.len() > limit.max_queued {
                self.ended.push((self.queue.pop().unwrap().1, false));
            }
        }

        fn leave(&mut self, id: usize) {
            self.queue.retain(|(_, other)| *other != id);
        }

        fn release(&mut self) {
            match self.queue.is_empty() {
                true => self.running -= 1,
                false => self.ended.push((self.queue.remove(0).1, true)),
            }
        }
    }

    #[test]
    fn arrivals_promotions_departures_and_releases_follow_the_model() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let limit = &OriginLimit::new(random.usize(1..4), random.usize(0..6));
            let (mut model, mut waiters) = (Model::default(), Vec::<Waiter<'_>>::new());
            let mut permits = Vec::new();
            for id in 0..100 {
                let chosen = random.usize(..waiters.len().max(1));
                match random.u8(..7) {
                    0 | 1 if permits.pop().is_some() => model.release(),
                    2 if !waiters.is_empty() => model.leave(waiters.remove(chosen).id),
                    3 if waiters.get(chosen).is_some_and(|w| w.demand.callers() == 0) => {
                        waiters[chosen].demand.add_caller().unwrap();
                        model.arrive(&limit.0, Priority::Caller, waiters[chosen].id);
                    }
                    _ => {
                        let demand = Arc::<Demand>::default();
                        let priority = random.choice([Priority::Caller, Priority::Background]);
                        if priority == Some(Priority::Caller) {
                            demand.add_caller().unwrap();
                        }
                        model.arrive(&limit.0, priority.unwrap(), id);
                        let demands = [demand.clone()];
                        let turn = async move { limit.acquire(&demands).await }.boxed_local();
                        waiters.push(Waiter { demand, turn, id });
                    }
                }
                // Twice, since a waiter may shed one that was polled before it.
                let mut ended = Vec::new();
                for _ in 0..2 {
                    waiters.retain_mut(|waiter| {
                        let Some(turn) = (&mut waiter.turn).now_or_never() else { return true };
                        ended.push((waiter.id, turn.is_ok()));
                        permits.extend(turn);
                        false
                    });
                }
                assert_eq!(ended, std::mem::take(&mut model.ended), "seed {seed}, step {id}");
                assert_eq!(limit.usage(), (permits.len(), model.queue.len()), "seed {seed}");
            }
            drop((permits, waiters));
            assert_eq!(limit.usage(), (0, 0), "seed {seed}");
        }
    }

    #[test]
    fn a_shed_background_fill_that_a_caller_has_joined_queues_again() {
        let limit = OriginLimit::new(1, 2);
        let permit = limit.try_acquire();
        let demands = [Arc::<Demand>::default()];
        let _earlier = limit.enqueue(Priority::Background);
        let mut turn = limit.acquire(&demands).boxed();
        assert!((&mut turn).now_or_never().is_none());

        let caller = limit.enqueue(Priority::Caller);
        demands[0].add_caller().unwrap();
        assert!((&mut turn).now_or_never().is_none());
        drop((caller, permit));
        assert!(turn.now_or_never().unwrap().is_ok());
    }
}
