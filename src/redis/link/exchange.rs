//! Sending commands: one pipeline for each primary, all under one deadline.
//!
//! A command is sent again only when the server says that it did not run it: for an unknown
//! script, or for a slot that has moved. A script with a staged value is sent again, unstaged,
//! after most other errors; those scripts can run twice without harm.

use std::sync::Arc;

use futures_util::future::join_all;
use redis::{Pipeline, ServerError, Value};
use tokio::time::{Instant, timeout_at};

use super::command::{Command, Reply, ScriptBy, Setup};
use super::fault::Fault;
use super::node::Node;
use super::router::Router;
use super::server::Mode;
use super::session::Session;

/// Enough for MOVED, ASK and NOSCRIPT in turn, with a slot that moves on meanwhile.
const MAX_ROUNDS: usize = 6;

/// One sending of the command at `index`.
#[derive(Clone, Copy)]
struct Attempt {
    index: usize,
    script_by: ScriptBy,
    setup: Option<Setup>,
}

/// The attempts of one round, by node.
type Batches = Vec<(Arc<Node>, Vec<Attempt>)>;

fn add(batches: &mut Batches, node: Arc<Node>, attempt: Attempt) {
    match batches.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &node)) {
        Some((_, attempts)) => attempts.push(attempt),
        None => batches.push((node, vec![attempt])),
    }
}

/// One reply for each command, in order.
pub(super) async fn run(
    router: &Router,
    commands: &[Command],
    deadline: Instant,
) -> Vec<Result<Reply, Fault>> {
    let mut replies: Vec<_> = commands.iter().map(|_| None).collect();
    let mut batches = Batches::new();
    for (index, command) in commands.iter().enumerate() {
        // If staging fails it is sent again, which must not put it after a later write of its key.
        let stages = command.can_stage()
            && commands[index + 1..].iter().all(|later| later.key() != command.key());
        let attempt =
            Attempt { index, script_by: ScriptBy::Hash, setup: stages.then_some(Setup::Staging) };
        match router.owner(command.key()) {
            Ok(node) => add(&mut batches, node, attempt),
            Err(fault) => replies[index] = Some(Err(fault)),
        }
    }
    for _ in 0..MAX_ROUNDS {
        let mut sent = std::mem::take(&mut batches);
        let sends = sent
            .iter_mut()
            .map(|(node, attempts)| send(router, node, attempts, commands, deadline));
        let results = join_all(sends).await;
        for ((node, attempts), result) in sent.iter().zip(results) {
            let (session, values) = match result {
                Ok(answered) => answered,
                Err(fault) => {
                    attempts.iter().for_each(|it| replies[it.index] = Some(Err(fault.clone())));
                    continue;
                }
            };
            let (mut values, replication_id) =
                (values.into_iter(), session.identity().replication_id());
            for attempt in attempts {
                // The reply to a setup command is skipped.
                let value = values.nth(attempt.setup.iter().len());
                if let Some(Value::ServerError(error)) = &value
                    && let Some((node, again)) = retry(router, node, &session, *attempt, error)
                {
                    add(&mut batches, node, again);
                }
                replies[attempt.index] =
                    Some(Fault::check(value).map(|value| Reply { value, replication_id }));
            }
        }
        if batches.is_empty() {
            break;
        }
    }
    replies.into_iter().map(|reply| reply.unwrap_or_else(|| Err(Fault::garbled()))).collect()
}

/// Leaves each attempt as it was in fact sent.
async fn send(
    router: &Router,
    node: &Node,
    attempts: &mut [Attempt],
    commands: &[Command],
    deadline: Instant,
) -> Result<(Arc<Session>, Vec<Value>), Fault> {
    // A node that is importing its first slot is in no layout yet, so it is never announced.
    let importing = attempts.iter().all(|attempt| attempt.setup == Some(Setup::Asking));
    let usable = async {
        let session = node.first_session().await?;
        if !importing {
            router.until_announced(session.identity().replication_id()).await;
        }
        Ok::<_, Fault>(session)
    };
    let session = timeout_at(deadline, usable).await.map_err(|_| Fault::timeout())??;
    let (mut pipeline, mut checks_history) = (Pipeline::with_capacity(attempts.len()), false);
    for Attempt { index, script_by, setup } in attempts {
        let command = &commands[*index];
        // The first use of a script on a connection sends its source, which saves a round trip.
        if command.script_bit().is_some_and(|bit| session.first_use(bit)) {
            *script_by = ScriptBy::Source;
        }
        setup.take_if(|it| *it == Setup::Staging && !session.may_stage());
        command.add_to(&mut pipeline, *script_by, *setup);
        checks_history |= command.checks_history();
    }
    let values = session.send(pipeline, checks_history, deadline).await?;
    Ok((session, values))
}

/// Where and how to send a refused command again, if that can help.
fn retry(
    router: &Router,
    node: &Arc<Node>,
    session: &Session,
    attempt: Attempt,
    error: &ServerError,
) -> Option<(Arc<Node>, Attempt)> {
    match error.code() {
        "NOSCRIPT" => Some((node.clone(), Attempt { script_by: ScriptBy::Source, ..attempt })),
        code @ ("MOVED" | "ASK") if router.settings().mode == Mode::Cluster => {
            let setup = (code == "ASK").then_some(Setup::Asking);
            if setup.is_none() {
                router.request_layout();
            }
            let (host, port) = error.details()?.split_once(' ')?.1.rsplit_once(':')?;
            let endpoint = node.endpoint().neighbour(host, port.parse().ok()?);
            Some((router.redirect(&endpoint), Attempt { setup, ..attempt }))
        }
        "READONLY" => {
            session.end(Fault::replica());
            None
        }
        _ if attempt.setup == Some(Setup::Staging) => {
            session.pause_staging();
            Some((node.clone(), Attempt { setup: None, ..attempt }))
        }
        _ => None,
    }
}
