//! Redis Sentinel: following the primary of one service.
//!
//! Every sentinel is polled, and the answer with the highest configuration epoch wins. That also
//! catches a manual failover, after which the old primary goes on taking writes that it will lose.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::from_redis_value;

use super::dial::{Connection, Dialer, Endpoint, within};
use super::fault::{Fault, unavailable};
use super::layout::Layout;
use super::router::Router;
use super::server::{Mode, check_mode};
use super::settings::Settings;
use crate::error::ErrorKind;

const POLL: Duration = Duration::from_millis(250);

pub(in crate::redis) struct Sentinels {
    service: String,
    endpoints: Vec<Endpoint>,
    dialer: Dialer,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Answer {
    epoch: u64,
    primary: Endpoint,
}

impl Sentinels {
    pub(in crate::redis) fn new(service: String, endpoints: Vec<Endpoint>, dialer: Dialer) -> Self {
        Self { service, endpoints, dialer }
    }

    pub(super) async fn follow(&self, router: &Router) {
        // `None` until that sentinel has been tried.
        let answers = &Mutex::new(vec![None::<Result<Answer, Fault>>; self.endpoints.len()]);
        let poll = |(index, endpoint)| async move {
            let mut connection = None;
            loop {
                let answer = self.ask(endpoint, &mut connection, router.settings()).await;
                {
                    let mut answers = answers.lock();
                    answers[index] = Some(answer);
                    decide(router, &answers);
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
        settings: &Settings,
    ) -> Result<Answer, Fault> {
        let connection = match kept.take() {
            Some(connection) => connection,
            None => self.dial(endpoint, settings).await?,
        };
        // The epoch is read first: during a failover the new one must not be paired with the old address.
        let mut both = redis::pipe();
        for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
            both.cmd("SENTINEL").arg(question).arg(&self.service);
        }
        let mut replies =
            within(settings.connect_timeout(), connection.send(&both)).await?.into_iter();
        let state = Fault::check(replies.next()).map_err(|fault| {
            match fault.error.to_string().contains("No such master") {
                true => Fault::refusal(unavailable(format_args!(
                    "Sentinel knows no service named {:?}",
                    self.service
                ))),
                false => fault,
            }
        })?;
        let state: HashMap<String, String> = from_redis_value(state).unwrap_or_default();
        let epoch = state
            .get("config-epoch")
            .and_then(|epoch| epoch.parse().ok())
            .ok_or_else(Fault::garbled)?;
        let (host, port): (String, u16) =
            from_redis_value(Fault::check(replies.next())?).map_err(|_| Fault::garbled())?;
        *kept = Some(connection);
        Ok(Answer { epoch, primary: endpoint.neighbour(&host, port) })
    }

    /// Sentinels often have no password where the servers have one, and then refuse any.
    async fn dial(&self, endpoint: &Endpoint, settings: &Settings) -> Result<Connection, Fault> {
        let dial = async |dialer: &Dialer| {
            let connection = dialer.dial(endpoint, None, settings).await?;
            settings.step(check_mode(&connection, Mode::Sentinel)).await.map(|_| connection)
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

fn decide(router: &Router, answers: &[Option<Result<Answer, Fault>>]) {
    let received = || answers.iter().flatten();
    if let Some(best) = received().flatten().max() {
        router.set_layout(&Layout::single(best.primary.clone()));
    } else if answers.iter().all(Option::is_some)
        && let Some(fault) = received()
            .filter_map(|answer| answer.as_ref().err())
            .max_by_key(|fault| fault.is_refusal())
    {
        router.lookup_failed(fault.error.clone());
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
