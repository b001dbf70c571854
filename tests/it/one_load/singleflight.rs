//! `Singleflight`: one test for each way in which a call can end.

use std::future::{Ready, pending};
use std::hash::{Hash, Hasher};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::Poll;

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, poll};
use herdless::{Error, ErrorKind, Singleflight};
use tokio::sync::oneshot;

use super::rig::promptly;

type Flights = Singleflight<String, u64>;
type Call<'a> = BoxFuture<'a, Result<u64, Error>>;

fn unwanted() -> Ready<u64> {
    panic!("a caller who joins must not start work")
}

async fn started(mut call: Call<'_>) -> Call<'_> {
    assert!(poll!(&mut call).is_pending());
    call
}

/// Starts work that returns what it is sent, and panics if the sender is dropped.
async fn lead(flights: &Flights) -> (oneshot::Sender<u64>, Call<'_>) {
    let (sender, gate) = oneshot::channel();
    (sender, started(flights.run("key".into(), || gate.map(Result::unwrap)).boxed()).await)
}

async fn join(flights: &Flights) -> Call<'_> {
    started(flights.run("key".into(), unwanted).boxed()).await
}

#[tokio::test]
async fn a_result_is_shared_and_not_kept() {
    let flights = Flights::new();
    let clone = flights.clone();
    let ((gate, first), second) = (lead(&flights).await, join(&clone).await);
    assert_eq!(flights.run("other".into(), || async { 3 }).await.unwrap(), 3);
    assert_eq!(flights.len(), 1);
    gate.send(1).unwrap();
    assert_eq!((first.await.unwrap(), second.await.unwrap()), (1, 1));
    assert!(flights.is_empty());
    assert_eq!(flights.run("key".into(), || async { 2 }).await.unwrap(), 2);
}

#[tokio::test]
async fn a_panic_in_the_work_is_an_error_for_every_caller() {
    let flights = Flights::new();
    let (gate, first) = lead(&flights).await;
    let mut calls = join_all((0..1_000).map(|_| join(&flights))).await;
    calls.push(first);
    drop(gate);
    for result in promptly(join_all(calls)).await {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Panicked);
    }
    assert!(flights.is_empty());
}

#[tokio::test]
async fn a_panic_in_the_closure_is_an_error() {
    let flights = Flights::new();
    assert_eq!(flights.run("key".into(), unwanted).await.unwrap_err().kind(), ErrorKind::Panicked);
    assert!(flights.is_empty());
}

#[tokio::test]
async fn work_outlives_its_cancelled_callers() {
    let flights = Flights::new();
    let (gate, first) = lead(&flights).await;
    drop((first, join(&flights).await));
    tokio::task::yield_now().await;
    let late = join(&flights).await;
    gate.send(1).unwrap();
    assert_eq!(late.await.unwrap(), 1);
}

#[tokio::test]
async fn forgotten_work_answers_its_own_callers_and_leaves_its_successor_alone() {
    let flights = Flights::new();
    let (old_gate, old) = lead(&flights).await;
    flights.forget("key");
    let (new_gate, new) = lead(&flights).await;
    old_gate.send(1).unwrap();
    assert_eq!(old.await.unwrap(), 1);
    let joined = join(&flights).await;
    new_gate.send(2).unwrap();
    assert_eq!((new.await.unwrap(), joined.await.unwrap()), (2, 2));
}

#[tokio::test]
async fn work_that_asks_for_its_own_key_gets_an_error() {
    let flights = Flights::new();
    let inner = flights.clone();
    let work = || async move {
        let own = inner.run("key".into(), unwanted).await;
        assert_eq!(own.unwrap_err().kind(), ErrorKind::Cycle);
        inner.run("other".into(), || async { 3 }).await.unwrap()
    };
    assert_eq!(promptly(flights.run("key".into(), work)).await.unwrap(), 3);
}

#[test]
fn a_runtime_that_stops_is_an_error_for_callers_elsewhere() {
    let runtime = || tokio::runtime::Builder::new_current_thread().build().unwrap();
    let (flights, doomed, other) = (Flights::new(), runtime(), runtime());
    drop(doomed.block_on(started(flights.run("key".into(), pending).boxed())));
    let call = other.block_on(join(&flights));
    drop(doomed);
    assert_eq!(other.block_on(call).unwrap_err().kind(), ErrorKind::Runtime);
    assert!(flights.is_empty());
}

#[test]
fn no_runtime_is_an_error() {
    let flights = Flights::new();
    let result = flights.run("key".into(), unwanted).now_or_never().unwrap();
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Runtime);
    assert!(flights.is_empty());
}

#[tokio::test]
async fn a_lone_caller_gets_the_result_itself_and_not_a_copy() {
    let flights = Singleflight::<u8, Vec<u8>>::new();
    let made = vec![7; 1_000];
    let address = made.as_ptr().addr();
    let result = flights.run(1, || async { made }).await.unwrap();
    assert_eq!(result.as_ptr().addr(), address);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_holds_a_result_once_its_only_caller_has_it() {
    let flights = Singleflight::<u8, Arc<u8>>::new();
    let mut still_shared = 0;
    for _ in 0..20_000 {
        let result = flights.run(1, || async { Arc::new(7) }).await.unwrap();
        still_shared += usize::from(Arc::into_inner(result).is_none());
    }
    assert_eq!(still_shared, 0);
}

/// Its first copy panics.
struct Brittle(Arc<AtomicBool>);

impl Clone for Brittle {
    fn clone(&self) -> Self {
        assert!(self.0.swap(true, Ordering::SeqCst), "the first copy fails");
        Self(self.0.clone())
    }
}

#[tokio::test]
async fn a_result_whose_clone_panics_harms_only_the_caller_who_copies_it() {
    let flights = Singleflight::<u8, Brittle>::new();
    let call = || AssertUnwindSafe(flights.run(1, || async { Brittle(Arc::default()) }));
    let ends = promptly(join_all((0..3).map(|_| call().catch_unwind()))).await;
    assert_eq!(ends.iter().filter(|end| end.is_err()).count(), 1);
    assert_eq!(ends.iter().filter(|end| matches!(end, Ok(Ok(_)))).count(), 2);
    assert!(flights.is_empty());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn callers_who_leave_as_a_flight_lands_take_the_result_from_no_one() {
    let flights = Singleflight::<u8, Vec<u8>>::new();
    let caller = |leaves: bool| {
        let flights = flights.clone();
        tokio::spawn(async move {
            for _ in 0..5_000 {
                let mut call = pin!(flights.run(1, || async { vec![7] }));
                match poll!(&mut call) {
                    Poll::Ready(result) => assert_eq!(result.unwrap(), [7]),
                    Poll::Pending if leaves => tokio::task::yield_now().await,
                    Poll::Pending => assert_eq!(call.await.unwrap(), [7]),
                }
            }
        })
    };
    promptly(join_all([false, true, false, true].map(caller)))
        .await
        .into_iter()
        .for_each(Result::unwrap);
}

/// All are equal. `Hash` panics once each time that the flag is raised.
#[derive(Clone, Default)]
struct Moody(Arc<AtomicBool>);

impl Hash for Moody {
    fn hash<H: Hasher>(&self, _: &mut H) {
        assert!(!self.0.swap(false, Ordering::SeqCst), "this hash fails");
    }
}

impl PartialEq for Moody {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Moody {}

#[tokio::test]
async fn a_hash_that_panics_as_the_work_lands_does_not_spoil_the_key() {
    let (flights, key) = (Singleflight::<Moody, u64>::new(), Moody::default());
    let flag = key.0.clone();
    let work = || async move {
        flag.store(true, Ordering::SeqCst);
        1
    };
    assert_eq!(promptly(flights.run(key, work)).await.unwrap(), 1);
    let next = promptly(flights.run(Moody::default(), || async { 2 })).await;
    assert_eq!((next.map_err(|error| error.kind()), flights.len()), (Ok(2), 0));
}

/// Looks at the map when it is dropped.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Nosy;

static WATCHED: LazyLock<Singleflight<Nosy, u64>> = LazyLock::new(Singleflight::new);

impl Drop for Nosy {
    fn drop(&mut self) {
        WATCHED.len();
    }
}

#[test]
fn the_key_of_a_caller_who_joins_is_not_dropped_under_the_lock() {
    let (done, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let calls = join_all([(); 2].map(|()| WATCHED.run(Nosy, || async { 1 })));
        done.send(runtime.block_on(calls).len())
    });
    assert_eq!(ended.recv_timeout(testbed::PATIENCE), Ok(2));
}
