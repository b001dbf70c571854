//! Redis Sentinel: following the primary of one service.
//!
//! Every sentinel is polled, and the answer with the highest configuration epoch wins. That also
//! catches a manual failover, after which the old primary goes on taking writes that it will lose.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::cmd;

use super::dial::{Connection, Dialer, Endpoint, within};
use super::fault::{Fault, unavailable};
use super::hello::{Mode, vet};
use super::net::Net;
use crate::error::ErrorKind;

const POLL: Duration = Duration::from_millis(250);

pub(in crate::redis) struct Sentinels {
    pub(in crate::redis) service: String,
    pub(in crate::redis) endpoints: Vec<Endpoint>,
    pub(in crate::redis) dialer: Dialer,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Opinion {
    epoch: u64,
    primary: Endpoint,
}

impl Sentinels {
    pub(super) async fn follow(&self, net: &Arc<Net>) {
        // `None` until that sentinel has been tried.
        let opinions = &Mutex::new(vec![None::<Result<Opinion, Fault>>; self.endpoints.len()]);
        let poll = |(index, endpoint)| async move {
            let mut connection = None;
            loop {
                let opinion =
                    within(net.settings.connect_timeout(), self.ask(endpoint, &mut connection))
                        .await;
                {
                    let mut opinions = opinions.lock();
                    opinions[index] = Some(opinion);
                    decide(net, &opinions);
                }
                tokio::time::sleep(POLL).await;
            }
        };
        join_all(self.endpoints.iter().enumerate().map(poll)).await;
    }

    /// Keeps the connection only if it answers.
    async fn ask(
        &self,
        endpoint: &Endpoint,
        kept: &mut Option<Connection>,
    ) -> Result<Opinion, Fault> {
        let connection = match kept.take() {
            Some(connection) => connection,
            None => self.dial(endpoint).await?,
        };
        // The epoch is read first: during a failover it must not vouch for the old address.
        let state: HashMap<String, String> = connection
            .ask(cmd("SENTINEL").arg("MASTER").arg(&self.service))
            .await
            .map_err(|fault| match fault.error.to_string().contains("No such master") {
                true => Fault::refusal(unavailable(format_args!(
                    "Sentinel knows no service named {:?}",
                    self.service
                ))),
                false => fault,
            })?;
        let epoch = state
            .get("config-epoch")
            .and_then(|epoch| epoch.parse().ok())
            .ok_or_else(Fault::garbled)?;
        let (host, port): (String, u16) = connection
            .ask(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(&self.service))
            .await?;
        *kept = Some(connection);
        Ok(Opinion { epoch, primary: endpoint.neighbour(&host, port) })
    }

    /// Sentinels often have no password where the servers have one, and then refuse any.
    async fn dial(&self, endpoint: &Endpoint) -> Result<Connection, Fault> {
        let dial = async |dialer: &Dialer| {
            let connection = dialer.dial(endpoint, None).await?;
            vet(&connection, Mode::Sentinel).await.map(|_| connection)
        };
        let denied = |fault: &Fault| fault.error.kind() == ErrorKind::RedisDenied;
        match dial(&self.dialer).await {
            Err(first) if denied(&first) && self.dialer.credentials.is_some() => {
                let mut dialer = self.dialer.clone();
                dialer.credentials = None;
                let anonymous = dial(&dialer).await;
                anonymous.map_err(|second| if denied(&second) { first } else { second })
            }
            dialled => dialled,
        }
    }
}

fn decide(net: &Arc<Net>, opinions: &[Option<Result<Opinion, Fault>>]) {
    let answers = || opinions.iter().flatten();
    if let Some(best) = answers().flatten().max() {
        net.install_sole(best.primary.clone());
    } else if opinions.iter().all(Option::is_some)
        && let Some(fault) = answers()
            .filter_map(|answer| answer.as_ref().err())
            .max_by_key(|fault| fault.is_refusal())
    {
        net.report(fault.error.clone());
    }
}

impl fmt::Debug for Sentinels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sentinels")
            .field("service", &self.service)
            .field("endpoints", &self.endpoints)
            .finish_non_exhaustive()
    }
}
