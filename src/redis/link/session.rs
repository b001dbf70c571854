//! One connection for commands, to one primary with one history.
//!
//! It ends when it closes, when a heartbeat goes unanswered, or when the server behind it turns
//! out to be a replica or to have another replication id. A command that times out does not end
//! it, but brings the next heartbeat forward.

use std::pin::pin;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use redis::{Pipeline, Value, cmd};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::dial::{Connection, Endpoint, within};
use super::fault::Fault;
use super::offset::{Offset, RedisTime};
use super::server::Identity;
use super::settings::{Settings, heartbeat};
use crate::clock::{AtomicTime, Time, deadline_after};

/// Staging that fails has sent its value twice, and the cause may last: a full server, say.
const STAGING_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Session {
    connection: Connection,
    identity: Identity,
    /// A bit for each script whose source has been sent.
    scripts: AtomicU32,
    staging_resumes: AtomicTime,
    beat_now: Notify,
    ended_by: OnceLock<Fault>,
}

impl Session {
    pub(super) async fn open(
        endpoint: &Endpoint,
        settings: &Settings,
    ) -> Result<(Self, Offset), Fault> {
        let handshake = async {
            let connection = settings.dialer.dial(endpoint, None).await?;
            let select = async {
                match settings.database {
                    0 => Ok(()),
                    database => connection.ask(cmd("SELECT").arg(database)).await,
                }
            };
            let (identity, selected, offset) = tokio::join!(
                Identity::ask(&connection, settings.mode),
                select,
                read_clock(&connection)
            );
            let (identity, (), offset) = (identity?, selected?, offset?);
            let (scripts, beat_now, ended_by) = Default::default();
            let staging_resumes = AtomicTime::new(Time::LONG_AGO);
            Ok((
                Self { connection, identity, scripts, staging_resumes, beat_now, ended_by },
                offset,
            ))
        };
        within(settings.connect_timeout(), handshake).await
    }

    #[cfg(feature = "cluster")]
    pub(super) fn connection(&self) -> &Connection {
        &self.connection
    }

    pub(super) fn identity(&self) -> Identity {
        self.identity
    }

    /// True the first time for each script.
    pub(super) fn first_use(&self, script_bit: u32) -> bool {
        self.scripts.load(Ordering::Relaxed) & script_bit == 0
            && self.scripts.fetch_or(script_bit, Ordering::Relaxed) & script_bit == 0
    }

    pub(super) fn may_stage(&self) -> bool {
        Time::now() >= self.staging_resumes.get()
    }

    pub(super) fn pause_staging(&self) {
        self.staging_resumes.set(Time::now() + STAGING_PAUSE);
    }

    pub(super) fn beat_now(&self) {
        self.beat_now.notify_one();
    }

    /// Fails every command that is still waiting. Returns the first cause that was given.
    pub(super) fn end(&self, cause: Fault) -> Fault {
        let cause = self.ended_by.get_or_init(|| cause).clone();
        self.connection.close();
        cause
    }

    /// With `checks_history`, the replies count only if the server's identity is still the same.
    pub(super) async fn send(
        &self,
        mut pipeline: Pipeline,
        checks_history: bool,
        deadline: Instant,
    ) -> Result<Vec<Value>, Fault> {
        let checks = checks_history && matches!(self.identity, Identity::Reported(_));
        if checks {
            pipeline.add_command(self.identity.query());
        }
        let Some(values) =
            self.connection.allow(deadline, pin!(self.connection.send(&pipeline))).await
        else {
            self.beat_now();
            return Err(Fault::timeout());
        };
        if let Some(cause) = self.ended_by.get() {
            return Err(Fault::cut_short(cause));
        }
        let mut values = values?;
        if checks {
            self.identity
                .verify(values.pop())
                .map_err(|cause| Fault::cut_short(&self.end(cause)))?;
        }
        Ok(values)
    }

    /// Waits for the next heartbeat, which checks the server's identity and reads its clock.
    pub(super) async fn beat(&self, settings: &Settings) -> Result<Offset, Fault> {
        tokio::select! {
            fault = self.connection.closed() => return Err(fault),
            _ = tokio::time::timeout(heartbeat(), self.beat_now.notified()) => {}
        }
        let limit = (2 * settings.command_timeout).max(Duration::from_millis(400));
        let query = self.identity.query();
        let both =
            async { tokio::try_join!(read_clock(&self.connection), self.connection.ask(&query)) };
        let answers = self.connection.allow(deadline_after(limit), both).await;
        let (offset, identity) = answers.ok_or_else(Fault::timeout)??;
        self.identity.verify(Some(identity))?;
        Ok(offset)
    }
}

async fn read_clock(connection: &Connection) -> Result<Offset, Fault> {
    let sent = Time::now();
    let (seconds, micros): (i64, i64) = connection.ask(&cmd("TIME")).await?;
    let reading = RedisTime(seconds.saturating_mul(1_000_000).saturating_add(micros));
    Ok(Offset::measured(sent, reading, Time::now()))
}
