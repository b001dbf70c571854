//! One run of the link: which primaries there are, and which of them owns a key.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::dial::Endpoint;
use super::fault::Fault;
use super::layout::Layout;
use super::node::Node;
use super::server::ReplicationId;
use super::settings::Settings;
use super::subscribers::Subscribers;
use crate::clock::Time;
use crate::error::Error;

/// A node that owns no slot is kept this long after a redirection to it: it may be importing one.
const KEEP_AFTER_REDIRECT: Duration = Duration::from_secs(10);
/// How often a command that waits for a new layout asks for it.
const ASK_AGAIN: Duration = Duration::from_millis(25);

pub(super) struct Router {
    settings: Arc<Settings>,
    subscribers: Arc<Subscribers>,
    layout: RwLock<Layout<Arc<Node>>>,
    members: Mutex<HashMap<Endpoint, Member>>,
    /// Why the layout could not be looked up. Any that was found before stays in use.
    lookup_error: Mutex<Option<Error>>,
    layout_outdated: Arc<Notify>,
}

struct Member {
    node: Arc<Node>,
    keep_until: Time,
    _task: AbortOnDropHandle<()>,
}

impl Router {
    pub(super) fn new(settings: Arc<Settings>, subscribers: Arc<Subscribers>) -> Self {
        let (layout, members, lookup_error, layout_outdated) = Default::default();
        Self { settings, subscribers, layout, members, lookup_error, layout_outdated }
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(super) fn layout(&self) -> Layout<Arc<Node>> {
        self.layout.read().clone()
    }

    pub(super) fn owner(&self, key: &[u8]) -> Result<Arc<Node>, Fault> {
        self.layout.read().owner(key).cloned().ok_or_else(Fault::not_connected)
    }

    pub(super) fn all_primaries_answer(&self) -> bool {
        let layout = self.layout();
        let primaries = layout.primaries();
        !primaries.is_empty() && primaries.iter().all(|node| node.session().is_ok())
    }

    pub(super) fn set_layout(&self, endpoints: &Layout<Endpoint>) {
        let (mut members, now, old) = (self.members.lock(), Time::now(), self.layout());
        members.retain(|endpoint, member| {
            now < member.keep_until || endpoints.primaries().contains(endpoint)
        });
        if old.map(|node| node.endpoint().clone()) != *endpoints {
            let new = endpoints.map(|endpoint| self.member(&mut members, endpoint).node.clone());
            let mut missed_notices = false;
            for (from, to) in old.successions(&new).filter(|(from, to)| !Arc::ptr_eq(from, to)) {
                to.inherit_clock(from);
                missed_notices |= !from.subscription().hears_everything();
            }
            // Or keys would become fresh by moving from a primary that was not heard to one that is.
            if missed_notices {
                self.subscribers.request_gap();
            }
            *self.layout.write() = new;
            self.subscribers.request_update();
        }
    }

    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(super) fn lookup_failed(&self, cause: Error) {
        *self.lookup_error.lock() = Some(cause);
        self.subscribers.request_update();
    }

    pub(super) fn request_layout(&self) {
        self.layout_outdated.notify_one();
    }

    #[cfg(feature = "cluster")]
    pub(super) async fn layout_requested(&self) {
        self.layout_outdated.notified().await;
    }

    /// The node that a cluster has sent a command on to.
    pub(super) fn redirect(&self, endpoint: &Endpoint) -> Arc<Node> {
        let mut members = self.members.lock();
        let member = self.member(&mut members, endpoint);
        member.keep_until = Time::now() + KEEP_AFTER_REDIRECT;
        member.node.clone()
    }

    /// A new primary may hold what a confirmed write removed from the old one. So a command for it
    /// waits until the subscribers know of its history, and have queued such writes again.
    pub(super) async fn until_announced(&self, id: ReplicationId) {
        while !self.subscribers.is_announced(id) {
            self.request_layout();
            let _ = timeout(ASK_AGAIN, self.subscribers.until_announced(id)).await;
        }
    }

    /// Tells the subscribers of each change in the layout, a history or a subscription.
    pub(super) async fn keep_subscribers_informed(&self) {
        let grace = (self.settings.command_timeout / 2).min(Duration::from_secs(1));
        loop {
            let (layout, lookup_error) = (self.layout(), self.lookup_error.lock().clone());
            let wait = self.subscribers.update(
                &layout.map(|node| node.subscription()),
                layout.map(|node| node.replication_id()),
                lookup_error.as_ref(),
                grace,
            );
            drop(layout);
            let _ = timeout(wait, self.subscribers.update_requested()).await;
        }
    }

    fn member<'a>(
        &self,
        members: &'a mut HashMap<Endpoint, Member>,
        endpoint: &Endpoint,
    ) -> &'a mut Member {
        members.entry(endpoint.clone()).or_insert_with(|| {
            let node = Arc::new(Node::new(endpoint.clone()));
            let (settings, subscribers) = (self.settings.clone(), self.subscribers.clone());
            let (own, outdated) = (node.clone(), self.layout_outdated.clone());
            let task = tokio::spawn(async move {
                own.keep_connected(&settings, &subscribers, &outdated).await
            });
            Member { node, keep_until: Time::LONG_AGO, _task: AbortOnDropHandle::new(task) }
        })
    }
}
