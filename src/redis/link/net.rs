//! One run of the link: which primaries there are, and which of them owns a key.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::RwLock;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use super::dial::Endpoint;
use super::fault::Fault;
use super::node::Node;
use super::subscribers::Subscribers;
use super::{Settings, Topology, subscription};
use crate::clock::Time;
use crate::error::Error;

/// A node that owns no slot is kept this long after a redirection to it: it may be importing one.
const KEEP_AFTER_REDIRECT: Duration = Duration::from_secs(10);

/// How often a command that waits for a new layout asks for it.
const ASK_AGAIN: Duration = Duration::from_millis(25);

/// Ranges of slots and their primaries, in order.
pub(super) type Layout = Vec<(RangeInclusive<u16>, Endpoint)>;

pub(super) struct Net {
    pub(super) settings: Arc<Settings>,
    pub(super) subscribers: Arc<Subscribers>,
    routes: RwLock<Routes>,
    /// The routes or a node's state changed.
    pub(super) changed: watch::Sender<()>,
    /// Asks for the layout to be looked up now.
    pub(super) outdated: Notify,
}

#[derive(Default)]
struct Routes {
    owners: Vec<(RangeInclusive<u16>, Arc<Node>)>,
    members: HashMap<Endpoint, Member>,
    /// Why no layout has been found.
    trouble: Option<Error>,
}

struct Member {
    node: Arc<Node>,
    keep_until: Time,
    _task: AbortOnDropHandle<()>,
}

impl Net {
    pub(super) fn new(settings: Arc<Settings>, subscribers: Arc<Subscribers>) -> Arc<Self> {
        let (routes, changed, outdated) = Default::default();
        Arc::new(Self { settings, subscribers, routes, changed, outdated })
    }

    pub(super) async fn supervise(self: Arc<Self>) {
        let follow_layout = async {
            match &self.settings.topology {
                Topology::Standalone(endpoint) => self.install_sole(endpoint.clone()),
                #[cfg(feature = "sentinel")]
                Topology::Sentinel(sentinels) => sentinels.follow(&self).await,
                #[cfg(feature = "cluster")]
                Topology::Cluster(seeds) => super::cluster::follow(&self, seeds).await,
            }
        };
        tokio::join!(follow_layout, subscription::keep_subscribed(&self));
    }

    pub(super) fn install_sole(self: &Arc<Self>, primary: Endpoint) {
        self.install(vec![(0..=u16::MAX, primary)]);
    }

    pub(super) fn install(self: &Arc<Self>, layout: Layout) {
        let mut routes = self.routes.write();
        let same = routes
            .owners
            .iter()
            .map(|(slots, node)| (slots, &node.endpoint))
            .eq(layout.iter().map(|(slots, endpoint)| (slots, endpoint)));
        let now = Time::now();
        routes.members.retain(|endpoint, member| {
            let owns_slots = layout.iter().any(|(_, owner)| owner == endpoint);
            let kept = now < member.keep_until;
            if kept && !owns_slots {
                member.node.introduced.store(false, Ordering::Release);
            }
            kept || owns_slots
        });
        if same {
            return;
        }
        routes.owners = layout
            .into_iter()
            .map(|(slots, endpoint)| (slots, self.member(&mut routes, endpoint).node.clone()))
            .collect();
        drop(routes);
        self.review_lineages();
        self.primaries().iter().for_each(|node| node.introduced.store(true, Ordering::Release));
        self.changed.send_replace(());
    }

    /// A new primary may hold what a confirmed write removed from the old one. So a command that
    /// is sent there waits until the listeners know of it, and have queued such writes again.
    pub(super) async fn until_introduced(&self, node: &Node) {
        let mut changed = self.changed.subscribe();
        while !node.introduced.load(Ordering::Acquire) {
            self.outdated.notify_one();
            let _ = tokio::time::timeout(ASK_AGAIN, changed.changed()).await;
        }
    }

    /// The layout cannot be looked up. Any that was found before stays in use.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(super) fn report(&self, trouble: Error) {
        self.routes.write().trouble = Some(trouble);
        self.changed.send_replace(());
    }

    fn member<'a>(self: &Arc<Self>, routes: &'a mut Routes, endpoint: Endpoint) -> &'a mut Member {
        routes.members.entry(endpoint).or_insert_with_key(|endpoint| {
            let node = Node::new(endpoint.clone());
            let task = tokio::spawn(
                node.clone().keep_connected(self.settings.clone(), Arc::downgrade(self)),
            );
            Member { node, keep_until: Time::LONG_AGO, _task: AbortOnDropHandle::new(task) }
        })
    }

    /// The node that a cluster has sent a command on to.
    pub(super) fn redirect(self: &Arc<Self>, endpoint: Endpoint) -> Arc<Node> {
        let mut routes = self.routes.write();
        let member = self.member(&mut routes, endpoint);
        member.keep_until = Time::now() + KEEP_AFTER_REDIRECT;
        member.node.clone()
    }

    pub(super) fn owner(&self, key: &[u8]) -> Result<Arc<Node>, Fault> {
        let slot = self.slot(key);
        let routes = self.routes.read();
        let candidate =
            routes.owners.get(routes.owners.partition_point(|(slots, _)| *slots.end() < slot));
        let owner = candidate.filter(|(slots, _)| slots.contains(&slot));
        owner.map(|(_, node)| node.clone()).ok_or_else(Fault::not_connected)
    }

    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    fn slot(&self, key: &[u8]) -> u16 {
        match self.settings.topology {
            #[cfg(feature = "cluster")]
            Topology::Cluster(_) => super::cluster::slot(key),
            _ => 0,
        }
    }

    pub(super) fn primaries(&self) -> Vec<Arc<Node>> {
        let mut primaries: Vec<_> =
            self.routes.read().owners.iter().map(|(_, node)| node.clone()).collect();
        primaries.sort_by(|a, b| a.endpoint.cmp(&b.endpoint));
        primaries.dedup_by(|a, b| Arc::ptr_eq(a, b));
        primaries
    }

    pub(super) fn all_primaries_answer(&self) -> bool {
        let primaries = self.primaries();
        !primaries.is_empty() && primaries.iter().all(|node| node.session().is_ok())
    }

    pub(super) fn trouble(&self) -> Option<Error> {
        self.routes.read().trouble.clone()
    }

    pub(super) fn review_lineages(&self) {
        self.subscribers.review_lineages(|| {
            self.primaries().iter().filter_map(|node| node.lineage.load()).collect()
        });
    }

    pub(super) fn node_changed(&self) {
        self.outdated.notify_one();
        self.changed.send_replace(());
    }
}
