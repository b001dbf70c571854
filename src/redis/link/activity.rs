//! Telling a dead Redis from one whose bytes are still arriving, and from a connection whose own
//! task has not been given a turn.
//!
//! A deadline counts only silence. In a stampede the runtime's queue can be longer than the command
//! deadline, so that is not counted either: giving up on a healthy Redis then would send every
//! instance to the origin, just when it matters most.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::side::LARGE;
use crate::clock::Time;

/// A shorter wait for a turn is the ordinary cost of a busy runtime.
const NOTABLE: Duration = Duration::from_millis(10);
/// However starved the task is, a deadline moves by no more than this.
const MAX_EXTENSION: Duration = Duration::from_secs(2);
/// However steadily bytes trickle in, a deadline moves by no more than this.
pub(super) const MAX_TRANSFER: Duration = Duration::from_secs(10);
/// Bridges the gap between one large reply and the next.
const CLOGGED_FOR: Duration = Duration::from_millis(50);

/// What one connection has received, and how long its task has been ready to run but not running.
#[derive(Default)]
pub(super) struct Activity {
    task: AtomicWaker,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default)]
struct State {
    ready_since: Option<Time>,
    /// The sum of the notable waits that have ended.
    total: Duration,
    heard_at: Option<Instant>,
    /// Bytes received since an exchange last ended.
    received: usize,
    clogged_until: Option<Instant>,
}

impl State {
    fn total_at(self, now: Time) -> Duration {
        let waited = self.ready_since.map(|since| now.since(since));
        self.total + waited.filter(|waited| *waited >= NOTABLE).unwrap_or_default()
    }
}

impl Wake for Activity {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.state.lock().ready_since.get_or_insert_with(Time::now);
        self.task.wake();
    }
}

impl Activity {
    pub(super) fn note_received(&self, bytes: usize) {
        let (now, mut state) = (Instant::now(), self.state.lock());
        state.heard_at = Some(now);
        state.received = state.received.saturating_add(bytes);
        if state.received >= LARGE {
            state.clogged_until = Some(now + CLOGGED_FOR);
        }
    }

    pub(super) fn note_exchange_ended(&self) {
        self.state.lock().received = 0;
    }

    /// Whether a large reply is arriving.
    pub(super) fn is_clogged(&self) -> bool {
        self.state.lock().clogged_until.is_some_and(|until| Instant::now() < until)
    }

    /// Runs `work`, which must be the whole of its task, and measures that task's lag.
    pub(super) async fn measure(self: Arc<Self>, work: impl Future<Output = ()>) {
        let (mut work, waker) = (pin!(work), Waker::from(self.clone()));
        let poll = |context: &mut Context<'_>| {
            self.task.register(context.waker());
            let mut state = self.state.lock();
            *state = State { total: state.total_at(Time::now()), ready_since: None, ..*state };
            drop(state);
            work.as_mut().poll(&mut Context::from_waker(&waker))
        };
        std::future::poll_fn(poll).await;
    }

    /// Waits for `reply` until the connection has been silent for `limit`, counting from `since`.
    pub(super) async fn allow<T>(
        &self,
        since: Instant,
        limit: Duration,
        reply: impl Future<Output = T>,
    ) -> Option<T> {
        let before = self.state.lock().total_at(Time::now());
        let (mut reply, mut until) = (pin!(reply), since + limit);
        loop {
            if let Ok(reply) = timeout_at(until, &mut reply).await {
                return Some(reply);
            }
            let state = *self.state.lock();
            let lag = state.total_at(Time::now()).saturating_sub(before);
            // A task that has only just been woken may be about to read the reply.
            let imminent = if state.ready_since.is_some() { NOTABLE } else { Duration::ZERO };
            let silent_from = state.heard_at.unwrap_or(since).clamp(since, since + MAX_TRANSFER);
            let extended = silent_from + limit + (lag + imminent).min(MAX_EXTENSION);
            if extended <= until {
                return None;
            }
            until = extended;
        }
    }
}
