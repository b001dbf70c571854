//! Spawning a task whose first step is taken at once.
//!
//! A lone fill begins by handing a command to the connection's task. Doing that on the caller's
//! thread, and becoming a task only when there is a reply, saves a turn of the scheduler and often
//! the wake-up of another thread. No loader runs this way.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;

/// Kept alive by the wakers that the future has left with whatever it waits for.
struct Dormant {
    runtime: Handle,
    state: Mutex<State>,
}

enum State {
    Polling,
    Waiting(BoxFuture<'static, ()>),
    Woken,
}

/// The future must wait on a timer among other things, so that it is woken at the latest then, or
/// when the runtime shuts down.
pub(in crate::flow) fn spawn(runtime: Handle, mut future: BoxFuture<'static, ()>) {
    let dormant = Arc::new(Dormant { runtime, state: Mutex::new(State::Polling) });
    let waker = Waker::from(dormant.clone());
    if future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
        let before = std::mem::replace(&mut *dormant.state.lock(), State::Waiting(future));
        if matches!(before, State::Woken) {
            waker.wake();
        }
    }
}

impl Wake for Dormant {
    fn wake(self: Arc<Self>) {
        let before = std::mem::replace(&mut *self.state.lock(), State::Woken);
        if let State::Waiting(future) = before {
            self.runtime.spawn(future);
        }
    }
}
