//! Waiting for a permit: in the queue, or on loan.
//!
//! A load that a running loader waits for may borrow that loader's permit, since otherwise loaders
//! that read the cache could hold every permit and wait for ever.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::permits::{OriginLimit, Permit, Priority};
use super::waiters::{Waiters, WaitingLoaders};
use crate::error::Error;

/// A permit for a load that serves these flights.
pub(super) async fn acquire(
    limit: &OriginLimit,
    flights: &[Arc<Waiters>],
) -> Result<Permit, Error> {
    let priority = || match flights.iter().any(|waiters| waiters.callers() > 0) {
        true => Priority::Caller,
        false => Priority::Background,
    };
    let mut queued = limit.enqueue(priority());
    loop {
        let waiting = WaitingLoaders::of(flights);
        let changed = waiting.changed();
        // Read after `changed` is set up, so that a caller who joins in between is not missed.
        if queued.priority() != priority() {
            if let Ok(permit) = queued.turn.try_recv() {
                return Ok(permit);
            }
            drop(queued);
            queued = limit.enqueue(priority());
        }
        let mut loans: FuturesUnordered<_> = (waiting.loaders.into_iter())
            .filter(|loader| loader.admitted.as_ref().is_some_and(|it| limit.issued(&it.permit)))
            .map(|loader| async { Some((loader.loan.clone().acquire_owned().await.ok()?, loader)) })
            .collect();
        if queued.turn.is_terminated() && loans.is_empty() {
            return Err(limit.overloaded());
        }
        tokio::select! {
            biased;
            turn = &mut queued.turn, if !queued.turn.is_terminated() => if let Ok(permit) = turn {
                return Ok(permit);
            },
            Some(Some(loan)) = loans.next() => return Ok(limit.borrow(loan)),
            () = changed => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::LocalBoxFuture;

    use super::*;

    struct Waiter<'a> {
        flight: Arc<Waiters>,
        turn: LocalBoxFuture<'a, Result<Permit, Error>>,
        id: usize,
    }

    /// The limit as two plain lists: callers, then background fills.
    #[derive(Default)]
    struct Model {
        max_running: usize,
        max_queued: usize,
        running: usize,
        queue: Vec<(Priority, usize)>,
        ended: Vec<(usize, bool)>,
    }

    impl Model {
        fn arrive(&mut self, priority: Priority, id: usize) {
            self.leave(id);
            if self.running < self.max_running {
                self.running += 1;
                return self.ended.push((id, true));
            }
            self.queue.push((priority, id));
            self.queue.sort_by_key(|(priority, _)| *priority);
            if self.queue.len() > self.max_queued {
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
            let (max_running, max_queued) = (random.usize(1..4), random.usize(0..6));
            let limit = &OriginLimit::new(max_running, max_queued);
            let model = Model { max_running, max_queued, ..Model::default() };
            let (mut model, mut waiters) = (model, Vec::<Waiter<'_>>::new());
            let mut permits = Vec::new();
            for id in 0..100 {
                let chosen = random.usize(..waiters.len().max(1));
                match random.u8(..7) {
                    0 | 1 if permits.pop().is_some() => model.release(),
                    2 if !waiters.is_empty() => model.leave(waiters.remove(chosen).id),
                    3 if waiters.get(chosen).is_some_and(|w| w.flight.callers() == 0) => {
                        waiters[chosen].flight.add_caller(None, false).ok().unwrap();
                        model.arrive(Priority::Caller, waiters[chosen].id);
                    }
                    _ => {
                        let flight = Arc::<Waiters>::default();
                        let priority = random.choice([Priority::Caller, Priority::Background]);
                        if priority == Some(Priority::Caller) {
                            flight.add_caller(None, false).ok().unwrap();
                        }
                        model.arrive(priority.unwrap(), id);
                        let flights = [flight.clone()];
                        let turn = async move { acquire(limit, &flights).await }.boxed_local();
                        waiters.push(Waiter { flight, turn, id });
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
        let flights = [Arc::<Waiters>::default()];
        let _earlier = limit.enqueue(Priority::Background);
        let mut turn = acquire(&limit, &flights).boxed();
        assert!((&mut turn).now_or_never().is_none());

        let caller = limit.enqueue(Priority::Caller);
        flights[0].add_caller(None, false).ok().unwrap();
        assert!((&mut turn).now_or_never().is_none());
        drop((caller, permit));
        assert!(turn.now_or_never().unwrap().is_ok());
    }
}
