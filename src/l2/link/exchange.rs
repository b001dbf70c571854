//! Sending commands: one pipeline for each primary, all under one deadline.
//!
//! A command is sent again only when the server says that it did not run it: for an unknown
//! script, or for a slot that has moved.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use redis::{Pipeline, ServerError, Value};
use tokio::time::{Instant, timeout_at};

use super::command::{Command, Reply, Spelling, Verb};
use super::dial::Endpoint;
use super::fault::Fault;
use super::net::Net;
use super::node::{Node, Session};

/// Enough for MOVED, ASK and NOSCRIPT in turn, with a slot that moves on meanwhile.
const MAX_ROUNDS: usize = 6;

/// One sending of the command at `index`.
#[derive(Clone, Copy)]
struct Attempt {
    index: usize,
    spelling: Spelling,
    /// It follows an ASK redirection.
    asking: bool,
}

type Parcels = Vec<(Arc<Node>, Vec<Attempt>)>;

fn address(parcels: &mut Parcels, node: Arc<Node>, attempt: Attempt) {
    match parcels.iter_mut().find(|(addressee, _)| Arc::ptr_eq(addressee, &node)) {
        Some((_, attempts)) => attempts.push(attempt),
        None => parcels.push((node, vec![attempt])),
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
                Ok(node) => address(
                    &mut parcels,
                    node,
                    Attempt { index, spelling: Spelling::Hash, asking: false },
                ),
                Err(fault) => replies[index] = Some(Err(fault)),
            }
        }
        for _ in 0..MAX_ROUNDS {
            if parcels.is_empty() {
                break;
            }
            let sent = std::mem::take(&mut parcels);
            let results = join_all(
                sent.iter().map(|(node, attempts)| send(self, node, attempts, commands, deadline)),
            )
            .await;
            for ((node, attempts), result) in sent.iter().zip(results) {
                let (session, values) = match result {
                    Ok(answered) => answered,
                    Err(fault) => {
                        attempts
                            .iter()
                            .for_each(|attempt| replies[attempt.index] = Some(Err(fault.clone())));
                        continue;
                    }
                };
                for (attempt, value) in attempts.iter().zip(values) {
                    replies[attempt.index] = Some(match value {
                        Value::ServerError(error) => {
                            if let Some((node, attempt)) =
                                self.follow_up(node, &session, *attempt, &error)
                            {
                                address(&mut parcels, node, attempt);
                            }
                            Err(Fault::from(&error))
                        }
                        value => Ok(Reply { value, lineage: session.lineage }),
                    });
                }
            }
        }
        replies.into_iter().map(|reply| reply.unwrap_or_else(|| Err(Fault::garbled()))).collect()
    }

    fn follow_up(
        self: &Arc<Self>,
        node: &Arc<Node>,
        session: &Session,
        attempt: Attempt,
        error: &ServerError,
    ) -> Option<(Arc<Node>, Attempt)> {
        match error.code() {
            "NOSCRIPT" => Some((node.clone(), Attempt { spelling: Spelling::Source, ..attempt })),
            code @ ("MOVED" | "ASK") if self.settings.topology.is_cluster() => {
                let asking = code == "ASK";
                if !asking {
                    self.outdated.notify_one();
                }
                let (host, port) = error.details()?.split_once(' ')?.1.rsplit_once(':')?;
                Some((
                    self.redirect(node.endpoint.neighbour(host, port.parse().ok()?)),
                    Attempt { asking, ..attempt },
                ))
            }
            "READONLY" => {
                session.demoted.store(true, Ordering::Relaxed);
                None
            }
            _ => None,
        }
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
}

/// One value for each attempt.
async fn send(
    net: &Net,
    node: &Node,
    attempts: &[Attempt],
    commands: &[Command],
    deadline: Instant,
) -> Result<(Arc<Session>, Vec<Value>), Fault> {
    // A node that is importing its first slot is in no layout yet.
    if !node.introduced.load(Ordering::Acquire) && attempts.iter().any(|attempt| !attempt.asking) {
        let introduced = Box::pin(timeout_at(deadline, net.until_introduced(node)));
        introduced.await.map_err(|_| Fault::timeout())?;
    }
    let session = match node.session() {
        Err(_) if node.is_connecting() => Box::pin(timeout_at(deadline, node.first_session()))
            .await
            .map_err(|_| Fault::timeout())??,
        session => session?,
    };
    let mut pipeline = Pipeline::with_capacity(attempts.len());
    for attempt in attempts {
        let command = &commands[attempt.index];
        // The first use of a script on a connection sends its source, which saves a round trip.
        let first_use = matches!(command.verb, Verb::Script(script) if session.scripts.fetch_or(script.bit, Ordering::Relaxed) & script.bit == 0);
        if attempt.asking {
            pipeline.cmd("ASKING");
        }
        pipeline.add_command(command.spell(if first_use {
            Spelling::Source
        } else {
            attempt.spelling
        }));
    }
    let mut client = session.connection.client.clone();
    let replies = client.send_packed_commands(&pipeline, 0, pipeline.len());
    let Some(values) = session.connection.lag.allow(deadline, replies).await else {
        session.probe.notify_one();
        return Err(Fault::timeout());
    };
    let mut values = values?;
    if values.len() > attempts.len() {
        let mut all = values.into_iter();
        values = attempts.iter().filter_map(|attempt| all.nth(attempt.asking.into())).collect();
    }
    Ok((session, values))
}
