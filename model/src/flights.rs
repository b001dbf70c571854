//! Models of the flight map.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use shuttle::future::block_on;
use shuttle::thread::spawn;

use crate::flight::{Delay, Flights, Joined, News};
use crate::{exhaust, sample};

const KEY: u8 = 0;

type Map = Flights<u8, u32, ()>;

fn is_taken(flights: &Map) -> bool {
    flights.join(KEY).pilot.is_none()
}

/// Joins until a flight lands, and does the work if it is the pilot.
fn get(flights: &Map, load: impl Fn() -> u32) -> u32 {
    loop {
        let Joined { arrival, pilot, .. } = flights.join(KEY);
        if let Some(pilot) = pilot {
            pilot.land(load());
        }
        if let Some(result) = block_on(arrival.landed()) {
            return result;
        }
    }
}

#[test]
fn callers_who_meet_have_one_pilot_and_one_result() {
    exhaust(|| {
        let flights = Arc::new(Map::new());
        let rival = flights.clone();
        let rival = spawn(move || rival.join(KEY));
        let mut callers = [flights.join(KEY), rival.join().unwrap()];
        let mut pilots: Vec<_> = callers.iter_mut().filter_map(|it| it.pilot.take()).collect();
        assert_eq!(pilots.len(), 1);
        spawn(move || pilots.remove(0).land(7));
        for caller in callers {
            assert_eq!(block_on(caller.arrival.landed()), Some(7));
        }
    });
}

#[test]
fn the_waiter_who_takes_the_result_is_the_last() {
    sample(|| {
        let flights = Arc::new(Map::new());
        let pilot = flights.join(KEY).pilot.unwrap();
        let wait = |flights: Arc<Map>| {
            if let Joined { arrival, pilot: None, .. } = flights.join(KEY) {
                assert_eq!(block_on(arrival.landed()), Some(7));
            }
        };
        let early = [(); 2].map(|()| flights.join(KEY).arrival);
        let early = early.map(|arrival| spawn(move || block_on(arrival.landed())));
        let late = spawn(move || wait(flights));
        pilot.land(7);
        assert_eq!(early.map(|waiter| waiter.join().unwrap()), [Some(7); 2]);
        late.join().unwrap();
    });
}

#[test]
fn the_slot_is_free_before_a_waiter_wakes() {
    fn model(lands: bool) {
        let flights = Map::new();
        let Joined { arrival, pilot, .. } = flights.join(KEY);
        spawn(move || pilot.filter(|_| lands).map(|pilot| pilot.land(7)));
        assert_eq!(block_on(arrival.landed()), lands.then_some(7));
        assert!(!is_taken(&flights), "a retry joined the flight that had ended");
    }
    exhaust(|| model(true));
    exhaust(|| model(false));
}

#[test]
fn a_detached_flight_leaves_its_successor_alone() {
    exhaust(|| {
        let flights = Arc::new(Map::new());
        let Joined { arrival, shared, pilot } = flights.join(KEY);
        let old = flights.clone();
        let old = spawn(move || {
            old.detach_this(&KEY, &shared);
            pilot.unwrap().land(1);
        });
        flights.detach(&KEY);
        let successor = flights.join(KEY);
        assert!(successor.pilot.is_some());
        old.join().unwrap();
        assert!(is_taken(&flights), "the old flight freed the new one's slot");
        assert_eq!(block_on(arrival.landed()), Some(1));
    });
}

#[test]
fn a_late_waiter_hears_the_delay_and_then_the_result() {
    exhaust(|| {
        let flights = Map::new();
        let pilot = flights.join(KEY).pilot.unwrap();
        spawn(move || {
            pilot.announce(Delay::Setback);
            pilot.land(7);
        });
        let Joined { mut arrival, pilot: None, .. } = flights.join(KEY) else { return };
        assert!(matches!(block_on(arrival.news()), News::Delayed(Delay::Setback)));
        assert!(matches!(block_on(arrival.news()), News::Landed(7)));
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
    sample(|| model(Map::detach_all));
}
