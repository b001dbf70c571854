//! Models of the flight map.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use shuttle::future::block_on;
use shuttle::thread::spawn;

use crate::flight::{Delay, Flights, Joined, Update};
use crate::{exhaust, sample};

const KEY: u8 = 0;

type Map = Flights<u8, u32, ()>;

fn is_taken(flights: &Map) -> bool {
    flights.join(KEY).leader.is_none()
}

/// Joins until a flight completes, and does the work if it is the leader.
fn get(flights: &Map, load: impl Fn() -> u32) -> u32 {
    loop {
        let Joined { receiver, leader, .. } = flights.join(KEY);
        if let Some(leader) = leader {
            leader.complete(load());
        }
        if let Some(result) = block_on(receiver.result()) {
            return result;
        }
    }
}

#[test]
fn callers_who_meet_have_one_leader_and_one_result() {
    exhaust(|| {
        let flights = Arc::new(Map::new());
        let other = flights.clone();
        let other = spawn(move || other.join(KEY));
        let mut callers = [flights.join(KEY), other.join().unwrap()];
        let mut leaders: Vec<_> = callers.iter_mut().filter_map(|it| it.leader.take()).collect();
        assert_eq!(leaders.len(), 1);
        spawn(move || leaders.remove(0).complete(7));
        for caller in callers {
            assert_eq!(block_on(caller.receiver.result()), Some(7));
        }
    });
}

#[test]
fn the_waiter_who_takes_the_result_is_the_last() {
    sample(|| {
        let flights = Arc::new(Map::new());
        let leader = flights.join(KEY).leader.unwrap();
        let wait = |flights: Arc<Map>| {
            if let Joined { receiver, leader: None, .. } = flights.join(KEY) {
                assert_eq!(block_on(receiver.result()), Some(7));
            }
        };
        let early = [(); 2].map(|()| flights.join(KEY).receiver);
        let early = early.map(|receiver| spawn(move || block_on(receiver.result())));
        let late = spawn(move || wait(flights));
        leader.complete(7);
        assert_eq!(early.map(|waiter| waiter.join().unwrap()), [Some(7); 2]);
        late.join().unwrap();
    });
}

#[test]
fn the_slot_is_free_before_a_waiter_wakes() {
    fn model(completes: bool) {
        let flights = Map::new();
        let Joined { receiver, leader, .. } = flights.join(KEY);
        spawn(move || leader.filter(|_| completes).map(|leader| leader.complete(7)));
        assert_eq!(block_on(receiver.result()), completes.then_some(7));
        assert!(!is_taken(&flights), "a retry joined the flight that had ended");
    }
    exhaust(|| model(true));
    exhaust(|| model(false));
}

#[test]
fn a_detached_flight_leaves_its_successor_alone() {
    exhaust(|| {
        let flights = Arc::new(Map::new());
        let Joined { receiver, shared, leader, .. } = flights.join(KEY);
        let old = flights.clone();
        let old = spawn(move || {
            old.detach_this(&KEY, &shared);
            leader.unwrap().complete(1);
        });
        flights.detach(&KEY);
        let successor = flights.join(KEY);
        assert!(successor.leader.is_some());
        old.join().unwrap();
        assert!(is_taken(&flights), "the old flight freed the new one's slot");
        assert_eq!(block_on(receiver.result()), Some(1));
    });
}

#[test]
fn a_late_waiter_hears_the_delay_and_then_the_result() {
    exhaust(|| {
        let flights = Map::new();
        let leader = flights.join(KEY).leader.unwrap();
        spawn(move || {
            leader.report_delay(Delay::Failure);
            leader.complete(7);
        });
        let Joined { mut receiver, leader: None, .. } = flights.join(KEY) else { return };
        assert!(matches!(block_on(receiver.next()), Update::Delayed(Delay::Failure)));
        assert!(matches!(block_on(receiver.next()), Update::Completed(7)));
    });
}

#[test]
fn an_abandoned_flight_strands_no_one_and_loads_never_overlap() {
    sample(|| {
        let shared = Arc::new((Map::new(), AtomicU32::new(0)));
        let doomed = shared.0.join(KEY);
        let caller = |_| {
            let shared = shared.clone();
            spawn(move || {
                get(&shared.0, || {
                    assert_eq!(shared.1.fetch_add(1, SeqCst), 0, "two loads at once");
                    shared.1.fetch_sub(1, SeqCst)
                })
            })
        };
        let callers = [0, 1, 2].map(caller);
        drop(doomed);
        callers.into_iter().for_each(|caller| assert_eq!(caller.join().unwrap(), 1));
        assert_eq!(shared.0.len(), 0);
    });
}

#[test]
fn no_one_joins_a_load_from_before_a_detach() {
    fn model(detach: fn(&Map)) {
        let shared = Arc::new((Map::new(), AtomicU32::new(1)));
        let read = |shared: &(Map, AtomicU32)| get(&shared.0, || shared.1.load(SeqCst));
        let readers = [shared.clone(), shared.clone()].map(|shared| spawn(move || read(&shared)));
        shared.1.store(2, SeqCst);
        detach(&shared.0);
        assert_eq!(read(&shared), 2);
        readers.into_iter().for_each(|reader| drop(reader.join()));
        assert_eq!(shared.0.len(), 0);
    }
    sample(|| model(|flights| flights.detach(&KEY)));
    sample(|| model(Map::supersede_all));
    sample(|| model(|flights| flights.supersede(&KEY, |()| {})));
}
