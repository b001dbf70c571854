//! Telling a slow Redis from a connection whose own task has not been given a turn.
//!
//! In a stampede the runtime's queue can be longer than the command deadline. Giving up on a
//! healthy Redis then would send every instance to the origin, just when it matters most.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::clock::Time;

/// A shorter wait for a turn is the ordinary cost of a busy runtime.
const NOTABLE: Duration = Duration::from_millis(10);
/// However starved the task is, a deadline moves by no more than this.
const MAX_EXTENSION: Duration = Duration::from_secs(2);

/// The time that one task has spent ready to run, but not running.
#[derive(Default)]
pub(super) struct Lag {
    task: AtomicWaker,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default)]
struct State {
    ready_since: Option<Time>,
    /// The sum of the notable waits that have ended.
    total: Duration,
}

impl State {
    fn total_at(self, now: Time) -> Duration {
        let waited = self.ready_since.map(|since| now.since(since));
        self.total + waited.filter(|waited| *waited >= NOTABLE).unwrap_or_default()
    }
}

impl Wake for Lag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.state.lock().ready_since.get_or_insert_with(Time::now);
        self.task.wake();
    }
}

impl Lag {
    /// Runs `work`, which must be the whole of its task, and measures that task's lag.
    pub(super) async fn measure(self: Arc<Self>, work: impl Future<Output = ()>) {
        let (mut work, waker) = (pin!(work), Waker::from(self.clone()));
        let poll = |context: &mut Context<'_>| {
            self.task.register(context.waker());
            let mut state = self.state.lock();
            *state = State { total: state.total_at(Time::now()), ready_since: None };
            drop(state);
            work.as_mut().poll(&mut Context::from_waker(&waker))
        };
        std::future::poll_fn(poll).await;
    }

    /// Waits for `reply` until the deadline, which the task's lag meanwhile moves on.
    pub(super) async fn allow<T>(
        &self,
        deadline: Instant,
        reply: impl Future<Output = T>,
    ) -> Option<T> {
        let before = self.state.lock().total_at(Time::now());
        let (mut reply, mut until) = (pin!(reply), deadline);
        loop {
            if let Ok(reply) = timeout_at(until, &mut reply).await {
                return Some(reply);
            }
            let state = *self.state.lock();
            let lag = state.total_at(Time::now()).saturating_sub(before);
            // A task that has only just been woken may be about to read the reply.
            let imminent = if state.ready_since.is_some() { NOTABLE } else { Duration::ZERO };
            let extended = deadline + (lag + imminent).min(MAX_EXTENSION);
            if extended <= until {
                return None;
            }
            until = extended;
        }
    }
}
