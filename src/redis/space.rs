//! One cache's place in Redis: its names, its state on the link, and the notices that it hears.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio_util::task::TaskTracker;

use super::backlog::Backlog;
use super::envelope::Token;
use super::keys::Names;
use super::lease::Leases;
use super::link::{Command, Coverage, Fault, Link, Offset, ReplicationId, Reply, Subscriber};
use super::notice::{Notice, Topic};
use super::register::{Register, View};
use super::values::Packed;
use super::waiting::Waiters;
use crate::clock::Time;
use crate::error::{Error, ErrorKind, catch_panic};
use crate::observe::{Counter, Counters, LinkState};

/// What the rest of the cache must hear from Redis.
pub(crate) enum Signal<'a> {
    /// Another instance set or invalidated the key with this suffix.
    Key(&'a [u8]),
    Tag(&'a str),
    Cleared,
    /// Notices may have been missed.
    Gap,
    /// Notices are known to arrive until then.
    LiveUntil(Time),
    Link(LinkState, Option<Error>),
}

pub(crate) trait Mirror: Send + Sync {
    fn hear(&self, signal: Signal<'_>);
}

pub(crate) struct Space {
    pub(super) link: Arc<Link>,
    pub(super) names: Names,
    pub(super) register: Register,
    pub(super) backlog: Mutex<Backlog>,
    /// Counts the writes that are neither confirmed nor queued yet.
    pub(super) writing: TaskTracker,
    pub(super) leases: Leases,
    pub(super) waiters: Waiters,
    pub(super) phase: watch::Sender<Phase>,
    /// Cuts short the wait for the next heartbeat.
    pub(super) chores: Notify,
    pub(super) sender: Bytes,
    /// As of the last check of the ACL. Staging needs it.
    pub(super) may_rename: AtomicBool,
    pub(super) counters: Arc<Counters>,
    last_error: Mutex<Option<Error>>,
    tokens: AtomicU64,
    mirror: Weak<dyn Mirror>,
}

#[derive(Clone)]
pub(super) enum Phase {
    /// The first connection is being set up, and calls wait for it.
    Starting,
    /// Subscribed. The register has yet to be read, and the backlog replayed.
    CatchingUp,
    Up,
    Impaired(Error),
    Down(Error),
    Closed,
}

pub(super) struct SpaceOptions {
    pub(super) lease: Duration,
    pub(super) max_queued_writes: usize,
    /// Random bits from the operating system, so that no two instances share tokens.
    pub(super) seed: u64,
}

impl Phase {
    fn state(&self) -> LinkState {
        match self {
            Self::Starting | Self::CatchingUp => LinkState::Connecting,
            Self::Up => LinkState::Up,
            Self::Impaired(_) => LinkState::Impaired,
            Self::Down(_) => LinkState::Down,
            Self::Closed => LinkState::Closed,
        }
    }

    fn cause(&self) -> Option<&Error> {
        match self {
            Self::Impaired(cause) | Self::Down(cause) => Some(cause),
            _ => None,
        }
    }
}

impl Space {
    pub(super) fn new(
        link: Arc<Link>,
        name: &str,
        options: &SpaceOptions,
        counters: Arc<Counters>,
        mirror: Weak<dyn Mirror>,
    ) -> Arc<Self> {
        let space = Arc::new(Self {
            names: Names::new(link.key_prefix(), name, link.database()),
            link,
            register: Register::default(),
            backlog: Mutex::new(Backlog::new(options.max_queued_writes)),
            writing: TaskTracker::new(),
            leases: Leases::new(options.lease),
            waiters: Waiters::default(),
            phase: watch::Sender::new(Phase::Starting),
            chores: Notify::new(),
            sender: format!("{:016x}", options.seed).into(),
            may_rename: AtomicBool::new(false),
            counters,
            last_error: Mutex::new(None),
            tokens: AtomicU64::new(options.seed),
            mirror,
        });
        space.link.attach(&(space.clone() as Arc<dyn Subscriber>));
        space
    }

    pub(crate) fn start(&self, runtime: &Handle) {
        self.link.start(runtime);
        // A call that races `close` must not leave the link open behind it.
        if self.is_closed() {
            self.link.detach(self);
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Closed)
    }

    /// The first phase that is `wanted`, unless none comes within `limit`.
    pub(super) async fn until_phase(
        &self,
        limit: Duration,
        wanted: impl Fn(&Phase) -> bool,
    ) -> Option<Phase> {
        let mut phase = self.phase.subscribe();
        let reached = tokio::time::timeout(limit, phase.wait_for(wanted)).await;
        Some(reached.ok()?.ok()?.clone())
    }

    /// Waits for the first connection and the register, for at most one command deadline each.
    /// Without that wait every deploy would be a stampede.
    pub(crate) async fn prepare(&self) -> Result<View, Fault> {
        let started = |phase: &Phase| !matches!(phase, Phase::Starting);
        if !started(&self.phase.borrow()) {
            let wait = Box::pin(self.until_phase(self.link.command_timeout(), started));
            wait.await.ok_or_else(Fault::timeout)?;
        }
        // Other caches may keep the link open, but nothing would renew this one's leases.
        if self.is_closed() {
            return Err(Fault::not_connected());
        }
        self.view().await
    }

    /// Waits until the link has either caught up or failed.
    pub(crate) async fn ready(&self) -> Result<(), Error> {
        let settled = |phase: &Phase| !matches!(phase, Phase::Starting | Phase::CatchingUp);
        match self.until_phase(10 * self.link.connect_timeout(), settled).await {
            Some(Phase::Closed) => Err(Error::shut_down()),
            Some(phase) => phase.cause().cloned().map_or(Ok(()), Err),
            None => {
                let message = "the link to Redis did not settle in time";
                Err(Error::new(ErrorKind::RedisUnavailable, message))
            }
        }
    }

    pub(crate) fn link_state(&self) -> (LinkState, Option<Error>) {
        (self.phase.borrow().state(), self.last_error.lock().clone())
    }

    pub(crate) fn queued_writes(&self) -> usize {
        self.backlog.lock().len()
    }

    /// Moves to the phase that `next` gives, if any. Nothing follows `Closed`.
    pub(super) fn shift(&self, next: impl FnOnce(&Phase) -> Option<Phase>) {
        let mut changed = None;
        self.phase.send_if_modified(|phase| {
            let Some(next) = next(phase).filter(|_| !matches!(phase, Phase::Closed)) else {
                return false;
            };
            if let Some(cause) = next.cause() {
                *self.last_error.lock() = Some(cause.clone());
            }
            let summary = |phase: &Phase| (phase.state(), phase.cause().map(Error::kind));
            changed = (summary(phase) != summary(&next))
                .then(|| Signal::Link(next.state(), next.cause().cloned()));
            *phase = next;
            true
        });
        if let Some(signal) = changed {
            self.tell(signal);
        }
    }

    /// This runs on the link's tasks, which a panic in a key's `Hash` or a value's `Drop` must not end.
    pub(super) fn tell(&self, signal: Signal<'_>) {
        let _ = catch_panic("a notice", || self.mirror.upgrade().map(|mirror| mirror.hear(signal)));
    }

    pub(super) fn token(&self) -> Token {
        Token(
            NonZeroU64::new(self.tokens.fetch_add(1, Ordering::Relaxed)).unwrap_or(NonZeroU64::MAX),
        )
    }

    pub(super) fn notice(&self, topic: Topic<'_>) -> Bytes {
        Notice { sender: &self.sender, topic }.encode()
    }

    /// Ends a script's arguments with the expiry and the envelope that it is to store.
    pub(super) fn storing(
        &self,
        script: Command,
        value: &Packed,
        fill: Token,
        view: View,
        offset: Offset,
    ) -> Command {
        let (envelope, expiry) = value.stamp(fill, view, offset);
        self.register.retain_for(expiry);
        let script = script.arg(expiry);
        match self.may_rename.load(Ordering::Relaxed) {
            true => script.stageable_arg(envelope, fill.0),
            false => script.arg(envelope),
        }
    }

    pub(super) async fn run(&self, commands: &[Command]) -> Vec<Result<Reply, Fault>> {
        let replies = self.link.run(commands).await;
        for fault in replies.iter().filter_map(|reply| reply.as_ref().err()) {
            self.note(fault);
        }
        replies
    }

    pub(super) fn note(&self, fault: &Fault) {
        if fault.was_sent() && !fault.is_wrong_type() {
            self.counters.add(Counter::RedisErrors, 1);
            *self.last_error.lock() = Some(fault.error.clone());
        }
    }

    pub(super) async fn run_one(&self, command: Command) -> Result<Reply, Fault> {
        self.run(&[command]).await.pop().unwrap_or_else(|| Err(Fault::garbled()))
    }

    /// The register is doubted first, so that a fill whose ticket follows the gap reads it again.
    fn gap(&self) {
        self.register.doubt();
        self.tell(Signal::Gap);
        self.waiters.wake_all();
        self.chores.notify_one();
    }
}

impl Subscriber for Space {
    fn channel(&self) -> &Bytes {
        &self.names.channel
    }

    fn message(&self, message: &[u8]) {
        // A notice that cannot be read may have invalidated anything.
        let Some(notice) = Notice::parse(message) else { return self.gap() };
        let from_peer = notice.sender != self.sender;
        match notice.topic {
            Topic::Wake(suffix) => self.waiters.wake(suffix),
            Topic::Key(suffix) => {
                if from_peer {
                    self.tell(Signal::Key(suffix));
                }
                self.waiters.wake(suffix);
            }
            Topic::Tag(counter, tag) if from_peer => {
                self.register.raise_counter(counter);
                self.tell(Signal::Tag(tag));
            }
            Topic::Clear if from_peer => {
                self.register.doubt();
                self.tell(Signal::Cleared);
                self.waiters.wake_all();
                self.chores.notify_one();
            }
            Topic::Tag(..) | Topic::Clear => {}
        }
    }

    fn subscribed(&self, coverage: Coverage) {
        self.gap();
        self.alive(coverage);
        self.shift(|_| Some(Phase::CatchingUp));
        self.chores.notify_one();
    }

    fn alive(&self, coverage: Coverage) {
        self.tell(Signal::LiveUntil(coverage.everywhere()));
    }

    fn lost(&self, cause: &Error) {
        self.tell(Signal::LiveUntil(Time::LONG_AGO));
        self.shift(|_| Some(Phase::Down(cause.clone())));
        self.waiters.wake_all();
    }

    fn restarted(&self) {
        self.tell(Signal::LiveUntil(Time::LONG_AGO));
        self.shift(|_| Some(Phase::Starting));
    }

    fn primaries_changed(&self, lineages: &[ReplicationId]) {
        self.backlog.lock().follow(lineages);
        self.gap();
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        let lost = self.backlog.get_mut().len();
        if lost > 0 && !self.is_closed() {
            tracing::warn!(
                lost,
                "a cache was dropped with invalidations still queued; call `shutdown` first"
            );
        }
    }
}
