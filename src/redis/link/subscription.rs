//! The one connection that carries every cache's notices.
//!
//! Notices are handled inside the connection's task, in order with its replies. So once a `PING`
//! is answered, every notice published before it was sent has been applied, and listeners may
//! trust their entries for [`LIVENESS`] from the moment of sending.

use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use redis::{PushInfo, PushKind, Value};

use super::dial::{Connection, within};
use super::fault::{Fault, unavailable};
use super::net::Net;
use super::node::{Node, Session};
use super::subscribers::Subscriber;
use super::{heartbeat, reconnect_pauses};
use crate::clock::{Time, deadline_after};
use crate::error::Error;

const LIVENESS: Duration = Duration::from_millis(1800);

/// The listeners of each channel, held weakly, or the link would keep its own caches alive.
type Channels = HashMap<Bytes, Arc<Vec<Weak<dyn Subscriber>>>>;
/// Those that are heard on this connection.
type Hearers = Mutex<Channels>;

pub(super) async fn keep_subscribed(net: &Net) {
    let mut pauses = reconnect_pauses();
    loop {
        let (node, session) = choose_carrier(net).await;
        let started = Time::now();
        let fault = tokio::select! {
            biased;
            fault = carrier_lost(net, &node, &session) => fault,
            Err(fault) = listen(net, &node) => fault,
            // No one is told of a loss: the new subscription declares the gap, and the last
            // `PING`'s deadline bounds it.
            () = safer_carrier(net, &node) => continue,
        };
        drop(session);
        net.subscribers.lost(&fault.error);
        if Time::now().since(started) > Duration::from_secs(1) {
            pauses = reconnect_pauses();
        } else {
            tokio::time::sleep(pauses.next().unwrap_or_default()).await;
        }
    }
}

/// Waits for a primary that is up, and meanwhile tells the listeners why there is none.
async fn choose_carrier(net: &Net) -> (Arc<Node>, Arc<Session>) {
    let mut changed = net.changed.subscribe();
    // Each primary that connects after the subscription causes a gap, so slow ones get a moment.
    let grace = LazyLock::new(|| deadline_after(net.settings.command_timeout / 2));
    loop {
        let mut primaries = net.primaries();
        let connecting = primaries.iter().any(|node| node.is_connecting());
        if connecting && tokio::time::timeout_at(*grace, changed.changed()).await.is_ok() {
            continue;
        }
        fastrand::shuffle(&mut primaries);
        primaries.sort_by_cached_key(|node| anchors_on(net, node));
        if let Some(carrier) =
            primaries.iter().find_map(|node| Some((node.clone(), node.session().ok()?)))
        {
            return carrier;
        }
        let cause = primaries.iter().find_map(|node| node.session().err()).map(|fault| fault.error);
        if let Some(cause) = cause.or_else(|| net.trouble()).filter(|_| !connecting) {
            net.subscribers.lost(&cause);
        }
        let _ = changed.changed().await;
    }
}

fn anchors_on(net: &Net, node: &Arc<Node>) -> usize {
    let is_here = |listener: &&Arc<dyn Subscriber>| {
        net.owner(listener.anchor()).is_ok_and(|owner| Arc::ptr_eq(&owner, node))
    };
    net.subscribers.listeners().iter().filter(is_here).count()
}

/// Waits until the carrier holds an anchor, and a primary that holds none is up.
async fn safer_carrier(net: &Net, carrier: &Arc<Node>) {
    let mut changed = net.changed.subscribe();
    let is_safe = |node: &Arc<Node>| anchors_on(net, node) == 0 && node.session().is_ok();
    while anchors_on(net, carrier) == 0 || !net.primaries().iter().any(is_safe) {
        let _ = changed.changed().await;
    }
}

/// The subscription ends with the carrier's command connection, and with its time as a primary.
async fn carrier_lost(net: &Net, node: &Arc<Node>, session: &Arc<Session>) -> Fault {
    let mut changed = net.changed.subscribe();
    loop {
        match node.session() {
            Err(fault) => return fault,
            Ok(current)
                if Arc::ptr_eq(&current, session)
                    && net.primaries().iter().any(|primary| Arc::ptr_eq(primary, node)) => {}
            Ok(_) => return Fault::not_sent(unavailable("has a new primary")),
        }
        let _ = changed.changed().await;
    }
}

async fn listen(net: &Net, node: &Node) -> Result<(), Fault> {
    let patience = net.settings.connect_timeout();
    let hearers = Arc::new(Hearers::default());
    let deliver = {
        let hearers = hearers.clone();
        Box::new(move |push| deliver(&hearers, &push))
    };
    let connection =
        within(patience, net.settings.dialer.dial(&node.endpoint, Some(deliver))).await?;
    net.subscribers.connected();
    let mut grown = net.subscribers.grown.subscribe();
    loop {
        within(patience, beat(net, &connection, &hearers)).await?;
        tokio::select! {
            fault = connection.closed() => return Err(fault),
            _ = tokio::time::timeout(heartbeat(), grown.changed()) => {}
        }
    }
}

/// Brings the channels in line with the listeners, and proves that notices arrive.
async fn beat(net: &Net, connection: &Connection, hearers: &Hearers) -> Result<(), Fault> {
    let until = Time::now() + LIVENESS;
    let mut wanted = Channels::default();
    for listener in net.subscribers.listeners() {
        let listeners = wanted.entry(listener.channel().clone()).or_default();
        Arc::make_mut(listeners).push(Arc::downgrade(&listener));
    }
    let before = hearers.lock().clone();
    let refused = resubscribe(connection, &before, &wanted).await?;
    let heard = wanted.iter().filter(|(channel, _)| !refused.contains_key(*channel));
    *hearers.lock() =
        heard.map(|(channel, listeners)| (channel.clone(), listeners.clone())).collect();
    connection.ask::<()>(&redis::cmd("PING")).await?;
    for (channel, listeners) in &wanted {
        let known = |weak| {
            before
                .get(channel)
                .is_some_and(|known| known.iter().any(|other| Weak::ptr_eq(other, weak)))
        };
        for (weak, listener) in listeners.iter().filter_map(|weak| Some((weak, weak.upgrade()?))) {
            if let Some(cause) = refused.get(channel) {
                listener.lost(cause);
            } else if known(weak) {
                listener.alive(super::Coverage(until));
            } else {
                listener.subscribed(super::Coverage(until));
            }
        }
    }
    Ok(())
}

/// Returns the channels that were refused, with the reason.
async fn resubscribe(
    connection: &Connection,
    before: &Channels,
    wanted: &Channels,
) -> Result<HashMap<Bytes, Error>, Fault> {
    let mut client = connection.client.clone();
    // An ACL may refuse a channel, and so does a full Redis 8. The other channels go on.
    let mut refused = HashMap::default();
    for channel in wanted.keys().filter(|channel| !before.contains_key(*channel)) {
        match client.subscribe(&channel[..]).await.map_err(Fault::from) {
            Err(fault) if fault.is_refusal() => {
                let error = fault.error;
                let message =
                    format!("cannot SUBSCRIBE to the channel {}: {error}", channel.escape_ascii());
                refused.insert(channel.clone(), Error::new(error.kind(), message));
            }
            subscribed => subscribed?,
        }
    }
    for channel in before.keys().filter(|channel| !wanted.contains_key(*channel)) {
        client.unsubscribe(&channel[..]).await?;
    }
    Ok(refused)
}

fn deliver(hearers: &Hearers, push: &PushInfo) {
    if let (PushKind::Message, [Value::BulkString(channel), Value::BulkString(message)]) =
        (&push.kind, &push.data[..])
    {
        let Some(listeners) = hearers.lock().get(&channel[..]).cloned() else { return };
        listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener.message(message));
    }
}
