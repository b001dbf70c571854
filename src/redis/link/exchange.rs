//! Sending commands: one pipeline for each primary, all under one deadline.
//!
//! A command is sent again only when the server says that it did not run it: for an unknown
//! script, or for a slot that has moved. A script with a staged value is sent again, unstaged,
//! after most other errors; those scripts can run twice without harm.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use redis::{Pipeline, ServerError, Value};
use tokio::time::{Instant, timeout_at};

use super::command::{Command, Preamble, Reply, Spelling, Verb};
use super::dial::Endpoint;
use super::fault::Fault;
use super::net::Net;
use super::node::{Node, Session};
use crate::clock::Time;

/// Enough for MOVED, ASK and NOSCRIPT in turn, with a slot that moves on meanwhile.
const MAX_ROUNDS: usize = 6;
/// Staging that fails has sent its value twice, and the cause may last: a full server, say.
const STAGING_PAUSE: Duration = Duration::from_secs(60);

/// One sending of the command at `index`.
#[derive(Clone, Copy)]
struct Attempt {
    index: usize,
    spelling: Spelling,
    preamble: Option<Preamble>,
}

type Parcels = Vec<(Arc<Node>, Vec<Attempt>)>;

fn address(parcels: &mut Parcels, node: Arc<Node>, attempt: Attempt) {
    match parcels.iter_mut().find(|(addressee, _)| Arc::ptr_eq(addressee, &node)) {
        Some((_, attempts)) => attempts.push(attempt),
        None => parcels.push((node, vec![attempt])),
    }
}

impl Attempt {
    fn first(commands: &[Command], index: usize) -> Self {
        let command = &commands[index];
        // If staging fails it is sent again, which must not put it after a later write of its key.
        let stages = command.can_stage()
            && commands[index + 1..].iter().all(|later| later.key != command.key);
        Self { index, spelling: Spelling::Hash, preamble: stages.then_some(Preamble::Staging) }
    }
}

impl Net {
    pub(super) async fn run(
        self: &Arc<Self>,
        commands: &[Command],
        deadline: Instant,
    ) -> Vec<Result<Reply, Fault>> {
        let mut replies: Vec<_> = commands.iter().map(|_| None).collect();
        let mut parcels = Parcels::new();
        for (index, command) in commands.iter().enumerate() {
            match self.owner(&command.key) {
                Ok(node) => address(&mut parcels, node, Attempt::first(commands, index)),
                Err(fault) => replies[index] = Some(Err(fault)),
            }
        }
        for _ in 0..MAX_ROUNDS {
            let mut sent = std::mem::take(&mut parcels);
            let sends = sent
                .iter_mut()
                .map(|(node, attempts)| self.send(node, attempts, commands, deadline));
            let results = join_all(sends).await;
            for ((node, attempts), result) in sent.iter().zip(results) {
                match result {
                    Ok((session, values)) => {
                        for (attempt, value) in attempts.iter().zip(values) {
                            let reply = self.receive(node, &session, *attempt, value, &mut parcels);
                            replies[attempt.index] = Some(reply);
                        }
                    }
                    Err(fault) => {
                        for attempt in attempts {
                            replies[attempt.index] = Some(Err(fault.clone()));
                        }
                    }
                }
            }
            if parcels.is_empty() {
                break;
            }
        }
        replies.into_iter().map(|reply| reply.unwrap_or_else(|| Err(Fault::garbled()))).collect()
    }

    /// One value for each attempt.
    async fn send(
        &self,
        node: &Node,
        attempts: &mut [Attempt],
        commands: &[Command],
        deadline: Instant,
    ) -> Result<(Arc<Session>, Vec<Value>), Fault> {
        // A node that is importing its first slot is in no layout yet.
        let asking = |attempt: &Attempt| attempt.preamble == Some(Preamble::Asking);
        if !node.introduced.load(Ordering::Acquire) && !attempts.iter().all(asking) {
            let introduced = timeout_at(deadline, self.until_introduced(node));
            introduced.await.map_err(|_| Fault::timeout())?;
        }
        let session = match node.session() {
            Err(_) if node.is_connecting() => {
                timeout_at(deadline, node.first_session()).await.map_err(|_| Fault::timeout())??
            }
            session => session?,
        };
        let pipeline = session.pipeline(attempts, commands);
        let mut client = session.connection.client.clone();
        let replies = pin!(client.send_packed_commands(&pipeline, 0, pipeline.len()));
        let Some(values) = session.connection.lag.allow(deadline, replies).await else {
            session.probe.notify_one();
            return Err(Fault::timeout());
        };
        let mut values = values?;
        if values.len() > attempts.len() {
            let mut all = values.into_iter();
            let own_value = |attempt: &Attempt| all.nth(attempt.preamble.iter().len());
            values = attempts.iter().filter_map(own_value).collect();
        }
        Ok((session, values))
    }

    /// The reply so far. A command that can be sent again is added to `next`.
    fn receive(
        self: &Arc<Self>,
        node: &Arc<Node>,
        session: &Session,
        attempt: Attempt,
        value: Value,
        next: &mut Parcels,
    ) -> Result<Reply, Fault> {
        let Value::ServerError(error) = value else {
            return Ok(Reply { value, lineage: session.lineage });
        };
        match error.code() {
            "NOSCRIPT" => {
                address(next, node.clone(), Attempt { spelling: Spelling::Source, ..attempt });
            }
            code @ ("MOVED" | "ASK") if self.settings.topology.is_cluster() => {
                let preamble = (code == "ASK").then_some(Preamble::Asking);
                if preamble.is_none() {
                    self.outdated.notify_one();
                }
                if let Some(endpoint) = node.endpoint.redirected(&error) {
                    address(next, self.redirect(endpoint), Attempt { preamble, ..attempt });
                }
            }
            "READONLY" => session.demoted.store(true, Ordering::Relaxed),
            _ if attempt.preamble == Some(Preamble::Staging) => {
                session.stages_from.set(Time::now() + STAGING_PAUSE);
                address(next, node.clone(), Attempt { preamble: None, ..attempt });
            }
            _ => {}
        }
        Err(Fault::from(&error))
    }
}

impl Session {
    /// Leaves each attempt as it is in fact sent.
    fn pipeline(&self, attempts: &mut [Attempt], commands: &[Command]) -> Pipeline {
        let mut pipeline = Pipeline::with_capacity(attempts.len());
        for Attempt { index, spelling, preamble } in attempts {
            let command = &commands[*index];
            // The first use of a script on a connection sends its source, which saves a round trip.
            if let Verb::Script(script) = command.verb
                && self.scripts.load(Ordering::Relaxed) & script.bit == 0
            {
                self.scripts.fetch_or(script.bit, Ordering::Relaxed);
                *spelling = Spelling::Source;
            }
            preamble.take_if(|it| *it == Preamble::Staging && Time::now() < self.stages_from.get());
            command.add_to(&mut pipeline, *spelling, *preamble);
        }
        pipeline
    }
}

impl Endpoint {
    /// A node that this one names. An empty host means "the host that you reached me at".
    pub(super) fn neighbour(&self, host: &str, port: u16) -> Self {
        match self {
            Self::Tcp(own, _) if host.is_empty() => Self::Tcp(own.clone(), port),
            _ => Self::Tcp(host.to_owned(), port),
        }
    }

    fn redirected(&self, redirection: &ServerError) -> Option<Self> {
        let (host, port) = redirection.details()?.split_once(' ')?.1.rsplit_once(':')?;
        Some(self.neighbour(host, port.parse().ok()?))
    }
}
