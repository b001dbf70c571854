//! Where fills that start together meet, to share one task and one exchange with Redis.
//!
//! A party takes whoever arrives before its task first runs. There is no timer, so a lone fill
//! waits for no one. Parties are kept apart by thread, which spares a shared lock; by runtime, so
//! that one which has stalled holds up no other; and by shard, for the same reason.

use std::any::Any;
use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::Poll;

use parking_lot::Mutex;
use thread_local::ThreadLocal;
use tokio::runtime::Id;

use crate::redis::ShardId;

/// `None` once the party has left.
type Members<T> = Mutex<Option<Vec<T>>>;
/// It leads to [`Members`], whose type is erased to keep its bounds off the public handle.
type Door = ((Id, ShardId), Weak<dyn Any + Send + Sync>);

#[derive(Default)]
pub(in crate::flow) struct Lobby {
    doors: ThreadLocal<RefCell<Vec<Door>>>,
    parties: Arc<AtomicUsize>,
}

/// Dropping it drops its members.
pub(in crate::flow) struct Party<T> {
    members: Arc<Members<T>>,
    parties: Arc<AtomicUsize>,
}

impl Lobby {
    /// Joins the open party if it has fewer than `most` members, or returns a new one, which the
    /// caller must see off.
    pub(in crate::flow) fn enter<T: Send + 'static>(
        &self,
        place: (Id, ShardId),
        most: usize,
        member: T,
    ) -> Option<Party<T>> {
        let mut doors = self.doors.get_or_default().borrow_mut();
        if let Some(open) =
            doors.iter().find(|(at, _)| *at == place).and_then(|(_, door)| door.upgrade())
            && let Some(open) = open.downcast_ref::<Members<T>>()
            && let Some(members) = open.lock().as_mut().filter(|members| members.len() < most)
        {
            members.push(member);
            return None;
        }
        let others = self.parties.fetch_add(1, Ordering::Relaxed);
        let mut members = Vec::with_capacity(if others == 0 { 1 } else { most });
        members.push(member);
        let members = Arc::new(Mutex::new(Some(members)));
        doors.retain(|(at, door)| *at != place && door.strong_count() > 0);
        doors.push((place, Arc::downgrade(&members) as _));
        Some(Party { members, parties: self.parties.clone() })
    }
}

impl<T> Party<T> {
    pub(in crate::flow) fn is_alone(&self) -> bool {
        self.parties.load(Ordering::Relaxed) == 1
    }

    /// Closes the door. If other parties are about, more callers are likely to be ready to run, so
    /// it first goes to the back of the run queue.
    pub(in crate::flow) async fn leave(&self) -> Vec<T> {
        let mut linger = !self.is_alone();
        // `yield_now` would also wait for a turn of the I/O driver.
        let requeue = std::future::poll_fn(|context| match std::mem::take(&mut linger) {
            true => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
            false => Poll::Ready(()),
        });
        requeue.await;
        self.members.lock().take().unwrap_or_default()
    }
}

impl<T> Drop for Party<T> {
    fn drop(&mut self) {
        self.parties.fetch_sub(1, Ordering::Relaxed);
    }
}
