//! One primary: its command connection, heartbeat and breaker.
//!
//! A node is connecting (the first time only), up, or down. While it is down, commands fail at
//! once and only its own task dials. A command that times out does not take it down, but sends a
//! probe, which does if it too goes unanswered.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use redis::{InfoDict, cmd};
use tokio::sync::{Notify, watch};

use super::dial::{Connection, Endpoint, within};
use super::fault::Fault;
use super::hello::{Mode, Role, vet};
use super::net::Net;
use super::offset::{Offset, RedisTime};
use super::{Settings, heartbeat, reconnect_pauses};
use crate::clock::{AtomicTime, Time, deadline_after};
use crate::error::Error;

/// Names a primary's history. It changes with a failover or a restart, either of which can lose
/// confirmed writes. If the ACL forbids `INFO`, it changes with every connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::redis) struct ReplicationId(pub(in crate::redis) u64);

pub(super) struct Node {
    pub(super) endpoint: Endpoint,
    state: watch::Sender<State>,
    /// That of the latest session, even if it has ended.
    pub(super) lineage: AtomicCell<Option<ReplicationId>>,
    /// It owns slots, and the listeners have been told so.
    pub(super) introduced: AtomicBool,
}

enum State {
    Connecting,
    Up(Arc<Session>),
    Down(Error),
}

/// One command connection, and what is known of the server behind it.
pub(super) struct Session {
    pub(super) connection: Connection,
    pub(super) lineage: ReplicationId,
    /// The scripts whose source has been sent.
    pub(super) scripts: AtomicU32,
    /// Large values are not staged before this.
    pub(super) stages_from: AtomicTime,
    /// Asks for a heartbeat now.
    pub(super) probe: Notify,
    /// A write was refused with READONLY, so the address may lead to another server by now.
    pub(super) demoted: AtomicBool,
    role: Role,
    offset: AtomicCell<Offset>,
}

impl Node {
    pub(super) fn new(endpoint: Endpoint) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            state: watch::Sender::new(State::Connecting),
            lineage: AtomicCell::new(None),
            introduced: AtomicBool::new(false),
        })
    }

    pub(super) fn session(&self) -> Result<Arc<Session>, Fault> {
        match &*self.state.borrow() {
            State::Up(session) => Ok(session.clone()),
            State::Down(cause) => Err(Fault::not_sent(cause.clone())),
            State::Connecting => Err(Fault::not_connected()),
        }
    }

    pub(super) fn is_connecting(&self) -> bool {
        matches!(*self.state.borrow(), State::Connecting)
    }

    /// Waits out the first attempt to connect.
    pub(super) async fn first_session(&self) -> Result<Arc<Session>, Fault> {
        if self.is_connecting() {
            let _ =
                self.state.subscribe().wait_for(|state| !matches!(state, State::Connecting)).await;
        }
        self.session()
    }

    pub(super) async fn keep_connected(self: Arc<Self>, settings: Arc<Settings>, net: Weak<Net>) {
        let enter = |state| {
            let Some(net) = net.upgrade() else { return };
            if let State::Up(session) = &state {
                self.lineage.store(Some(session.lineage));
                net.review_lineages();
            }
            self.state.send_replace(state);
            net.node_changed();
        };
        let mut pauses = reconnect_pauses();
        let mut next = Session::open(&self.endpoint, &settings).await;
        loop {
            next = match next {
                Ok(session) => {
                    let (session, opened) = (Arc::new(session), Time::now());
                    enter(State::Up(session.clone()));
                    let successor = session.watch_over(&self.endpoint, &settings).await;
                    if let Err(fault) = &successor {
                        enter(State::Down(fault.error.clone()));
                        session.connection.close();
                    }
                    if Time::now().since(opened) > Duration::from_secs(1) {
                        pauses = reconnect_pauses();
                    }
                    successor
                }
                Err(fault) => {
                    enter(State::Down(fault.error));
                    tokio::time::sleep(pauses.next().unwrap_or_default()).await;
                    Session::open(&self.endpoint, &settings).await
                }
            };
        }
    }
}

impl Session {
    async fn open(endpoint: &Endpoint, settings: &Settings) -> Result<Self, Fault> {
        let handshake = async {
            let connection = settings.dialer.dial(endpoint, None).await?;
            let mode =
                if settings.topology.is_cluster() { Mode::Cluster } else { Mode::Standalone };
            let info = cmd("INFO").arg("replication").clone();
            let select = async {
                match settings.database {
                    0 => Ok(()),
                    database => connection.ask(cmd("SELECT").arg(database)).await,
                }
            };
            let (role, info, selected) =
                tokio::join!(vet(&connection, mode), connection.ask::<InfoDict>(&info), select);
            let role = role?;
            selected?;
            let history = info.ok().and_then(|info| info.get::<String>("master_replid"));
            let hasher = foldhash::quality::FixedState::default();
            // A replica reports its primary's history, of which it may lack the end.
            let lineage = ReplicationId(
                history.map_or_else(|| fastrand::u64(..), |id| hasher.hash_one((id, role))),
            );
            let offset = AtomicCell::new(read_clock(&connection).await?);
            let (scripts, probe, demoted) = Default::default();
            let stages_from = AtomicTime::new(Time::LONG_AGO);
            Ok(Self { connection, lineage, scripts, stages_from, probe, demoted, role, offset })
        };
        within(settings.connect_timeout(), handshake).await
    }

    pub(super) fn offset(&self) -> Offset {
        self.offset.load()
    }

    /// Beats until the connection fails, or a better one is open to take its place.
    async fn watch_over(&self, endpoint: &Endpoint, settings: &Settings) -> Result<Self, Fault> {
        let patience = (2 * settings.command_timeout).max(Duration::from_millis(400));
        let mut measured = Time::now();
        loop {
            tokio::select! {
                fault = self.connection.closed() => return Err(fault),
                _ = tokio::time::timeout(heartbeat(), self.probe.notified()) => {}
            }
            let reading =
                self.connection.lag.allow(deadline_after(patience), read_clock(&self.connection));
            let offset = reading.await.ok_or_else(Fault::timeout)??;
            let now = Time::now();
            self.offset.store(self.offset().narrowed(now.since(measured), offset));
            measured = now;
            // Any change of role needs a new session, since it is a change of history.
            if (self.demoted.swap(false, Ordering::Relaxed) || self.role == Role::Replica)
                && let Ok(successor) = Self::open(endpoint, settings).await
                && (self.role, successor.role) != (Role::Replica, Role::Replica)
            {
                return Ok(successor);
            }
        }
    }
}

async fn read_clock(connection: &Connection) -> Result<Offset, Fault> {
    let sent = Time::now();
    let (seconds, micros): (i64, i64) = connection.ask(&cmd("TIME")).await?;
    Ok(Offset::measured(
        sent,
        RedisTime(seconds.saturating_mul(1_000_000).saturating_add(micros)),
        Time::now(),
    ))
}
