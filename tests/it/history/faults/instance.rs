//! Faults of one instance's link, and of the origin.

use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use futures_util::future::join_all;
use testbed::Relay;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::Fault::{self, *};
use super::past_the_bound;
use crate::history::caller::Caller;
use crate::history::calls::Call;
use crate::history::fleet::{Fleet, INSTANCES};
use crate::history::record::Cause;
use crate::support::ms;

pub(super) async fn strike(fleet: &Fleet, fault: Fault, rng: &mut Rng) {
    let instance = rng.usize(..INSTANCES);
    // A short loss of messages could fall between two heartbeats, where nothing shows it.
    let is_long = rng.u8(..4) == 0 || fault == DropMessages;
    let length = if is_long { past_the_bound(rng) } else { ms(rng.u64(200..900)) };
    if fault == OriginOutage {
        fleet.origin.failing.store(true, SeqCst);
        sleep(length).await;
        return fleet.origin.failing.store(false, SeqCst);
    }
    let _turn = fleet.wires[instance].turn.lock().await;
    if fault == CutDuringLoad {
        return cut_during_load(fleet, instance, rng).await;
    }
    let (start, relays) = (fleet.recorder.now(), &fleet.wires[instance].relays);
    let one_way = fleet.conditions.round_trip / 2;
    let strike: &dyn Fn(&Relay, u64) = &|relay, share| match fault {
        Cut => relay.all().disconnect(),
        Blackhole => relay.all().discard(),
        DelayReplies => relay.commands().replies().delay(one_way + ms(20 + 2 * share)),
        DelayRequests => relay.commands().requests().delay(one_way + ms(100 + 5 * share)),
        DelayNotices => relay.subscription().replies().delay(one_way + ms(100 + 6 * share)),
        CutSubscription => relay.subscription().disconnect(),
        SilenceSubscription => relay.subscription().discard(),
        DropMessages => relay.drop_messages(),
        _ => unreachable!("{fault:?} strikes a server"),
    };
    let share = rng.u64(..100);
    relays.iter().for_each(|relay| strike(relay, share));
    sleep(length).await;
    fleet.wires[instance].restore();
    fleet.recorder.trouble(start, Cause::Fault(fault), Some(instance));
}

async fn cut_during_load(fleet: &Fleet, instance: usize, rng: &mut Rng) {
    let caller = &Caller::new(fleet, instance);
    let peer = Caller::new(fleet, (instance + rng.usize(1..INSTANCES)) % INSTANCES);
    let (key, length) = (fleet.origin.key_for_a_long_load(rng), ms(rng.u64(2_800..4_000)));
    caller.write(Call::Invalidate, key, None, rng).await;
    let (began, has_begun) = oneshot::channel();
    let overtake = async {
        if has_begun.await.is_err() {
            return;
        }
        let (start, relays) = (fleet.recorder.now(), &fleet.wires[instance].relays);
        match rng.bool() {
            true => relays.iter().for_each(|relay| relay.all().disconnect()),
            false => relays.iter().for_each(|relay| relay.all().discard()),
        }
        let join = |tenth: u32| async move {
            sleep(length * tenth / 10).await;
            tokio::join!(caller.read(Call::GetStrict, key), caller.read(Call::Get, key));
        };
        let write = rng.choice([Call::Invalidate, Call::Set, Call::Reload]).unwrap();
        tokio::join!(peer.write(write, key, None, rng), join_all((1..10).map(join)));
        fleet.wires[instance].restore();
        fleet.recorder.trouble(start, Cause::Fault(CutDuringLoad), Some(instance));
    };
    tokio::join!(caller.read_slowly(key, length, began), overtake);
}
