//! What the link promises its subscribers, against real servers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use testbed::{Cluster, Relay, Server, eventually, within};

use super::dial::{Dialer, Endpoint};
use super::{Command, Coverage, Link, ReplicationId, Settings, Subscriber, Topology};
use crate::clock::Time;
use crate::error::Error;

const KEY: Bytes = Bytes::from_static(b"p:key");

#[derive(Clone, Debug, PartialEq)]
enum Call {
    Message(Vec<u8>, Option<ReplicationId>),
    Subscribed,
    Lost,
    PrimariesChanged(Vec<ReplicationId>),
}

struct Recorder {
    link: Arc<Link>,
    channel: Bytes,
    calls: Mutex<Vec<Call>>,
    coverage: Mutex<Option<Coverage>>,
}

impl Subscriber for Recorder {
    fn channel(&self) -> &Bytes {
        &self.channel
    }

    fn message(&self, message: &[u8]) {
        self.calls.lock().push(Call::Message(message.to_vec(), self.link.replication_id(&KEY)));
    }

    fn subscribed(&self, coverage: Coverage) {
        self.calls.lock().push(Call::Subscribed);
        self.alive(coverage);
    }

    fn alive(&self, coverage: Coverage) {
        *self.coverage.lock() = Some(coverage);
    }

    fn lost(&self, _: &Error) {
        self.calls.lock().push(Call::Lost);
        *self.coverage.lock() = None;
    }

    fn restarted(&self) {}

    fn primaries_changed(&self, current: &[ReplicationId]) {
        assert!(self.link.replication_id(&KEY).is_none_or(|id| current.contains(&id)));
        self.calls.lock().push(Call::PrimariesChanged(current.to_vec()));
    }
}

impl Recorder {
    fn on(link: &Arc<Link>, channel: &str) -> Arc<Self> {
        let (calls, coverage) = Default::default();
        let recorder = Arc::new(Self {
            link: link.clone(),
            channel: channel.to_owned().into(),
            calls,
            coverage,
        });
        link.attach(&(recorder.clone() as Arc<dyn Subscriber>));
        link.start(&tokio::runtime::Handle::current());
        recorder
    }

    fn count(&self, wanted: impl Fn(&Call) -> bool) -> usize {
        self.calls.lock().iter().filter(|call| wanted(call)).count()
    }

    fn heard(&self, text: &str) -> usize {
        self.count(|call| matches!(call, Call::Message(message, _) if message == text.as_bytes()))
    }

    fn covers(&self, until: impl Fn(&Coverage) -> Time) -> bool {
        self.coverage.lock().as_ref().is_some_and(|coverage| until(coverage) > Time::now())
    }

    async fn until_covered(&self) {
        eventually("every primary is heard", || async { self.covers(Coverage::everywhere) }).await;
    }
}

fn link(topology: fn(Endpoint) -> Topology, port: u16) -> Arc<Link> {
    let topology = topology(Endpoint::Tcp("127.0.0.1".into(), port));
    let settings = Settings {
        mode: topology.mode(),
        dialer: Dialer { credentials: None, tls: None },
        database: 0,
        key_prefix: "p".into(),
        command_timeout: Duration::from_secs(5),
        next_step_due: Mutex::default(),
    };
    Arc::new(Link::new(topology, settings))
}

fn cluster_link(cluster: &Cluster) -> Arc<Link> {
    link(|seed| Topology::Cluster(vec![seed]), cluster.nodes()[0].port())
}

#[tokio::test]
async fn a_command_that_checks_history_fails_after_a_rollback_unless_info_is_forbidden() {
    for (rule, notices) in [("+info", true), ("-info", false)] {
        let server = Server::start().await;
        server.run::<()>(&["ACL", "SETUSER", "default", rule]).await;
        let recorder = Recorder::on(&link(Topology::Standalone, server.port()), "p:c");
        recorder.until_covered().await;
        let commands =
            [Command::native("GET", &KEY), Command::native("INCR", &KEY).checking_replication_id()];
        let run = || recorder.link.run(&commands);
        let first = run().await.remove(1).ok().unwrap();
        assert_eq!(first.number(), 1);

        server.run::<()>(&["DEBUG", "CHANGE-REPL-ID"]).await;
        let answered_as_before = |reply: &Result<super::Reply, _>| {
            reply.as_ref().is_ok_and(|it| it.replication_id == first.replication_id)
        };
        assert_eq!(
            run().await.iter().filter(|it| answered_as_before(it)).count(),
            if notices { 0 } else { 2 }
        );
        let id = testbed::eventually_some("it answers again", || async {
            Some(run().await.pop()?.ok()?.replication_id)
        })
        .await;
        assert_eq!(recorder.count(|call| *call == Call::PrimariesChanged(vec![id])), 1);
    }
}

#[tokio::test]
async fn no_message_of_an_old_history_is_delivered_under_a_new_one() {
    let server = Server::start().await;
    let relay = Relay::start(&server).await;
    let recorder = Recorder::on(&link(Topology::Standalone, relay.addr().port()), "p:c");
    recorder.until_covered().await;
    let old = recorder.link.replication_id(&KEY);
    relay.subscription().replies().hold();
    server.run::<()>(&["PUBLISH", "p:c", "old"]).await;
    server.run::<()>(&["DEBUG", "CHANGE-REPL-ID"]).await;
    eventually("it is noticed", || async { recorder.link.replication_id(&KEY) != old }).await;
    relay.subscription().replies().release();
    recorder.until_covered().await;

    server.run::<()>(&["PUBLISH", "p:c", "new"]).await;
    let new = Call::Message(b"new".into(), recorder.link.replication_id(&KEY));
    eventually("the new one is heard", || async { recorder.count(|call| *call == new) == 1 }).await;
    assert_eq!(recorder.heard("old"), 0);
}

#[tokio::test]
async fn a_cluster_starts_with_one_gap_and_delivers_each_message_once() {
    let cluster = Cluster::start().await;
    let link = cluster_link(&cluster);
    let first = Recorder::on(&link, "p:first");
    first.until_covered().await;
    let late = Recorder::on(&link, "p:late");
    late.until_covered().await;
    for (number, node) in cluster.nodes().iter().enumerate() {
        for message in ["same", "same", &format!("last {number}")] {
            node.run::<()>(&["PUBLISH", "p:first", message]).await;
        }
    }
    let published = Time::now();
    eventually("each connection has beaten since", || async {
        first.coverage.lock().as_ref().unwrap().everywhere()
            > published + crate::freshness::MAX_UNHEARD
    })
    .await;
    assert_eq!(["same", "last 0", "last 2"].map(|text| first.heard(text)), [6, 1, 1]);
    assert_eq!([&first, &late].map(|it| it.count(|call| *call == Call::Subscribed)), [1, 1]);
}

#[tokio::test]
async fn coverage_follows_each_primary_and_is_lost_only_with_the_last() {
    let cluster = Cluster::start().await;
    let owner = cluster.owner(KEY).await;
    let mut others = cluster.nodes().iter().filter(|node| node.port() != owner.port());
    let (dead, frozen) = (others.next().unwrap(), others.next().unwrap());
    frozen.freeze();
    let recorder = Recorder::on(&link(|seed| Topology::Cluster(vec![seed]), owner.port()), "p:c");
    let covers_key = || async { recorder.covers(|coverage| coverage.of(&KEY)) };
    within(Duration::from_secs(3), "a frozen shard does not hold up the start", covers_key).await;
    assert!(!recorder.covers(Coverage::everywhere));
    frozen.thaw();
    recorder.until_covered().await;
    assert_eq!(recorder.count(|call| *call == Call::Subscribed), 2);

    dead.kill();
    let at_once = Duration::from_secs(1);
    within(at_once, "the loss is told", || async { !recorder.covers(Coverage::everywhere) }).await;
    assert!(covers_key().await);
    owner.kill();
    within(at_once, "the key is not covered", || async { !covers_key().await }).await;
    assert_eq!(recorder.count(|call| *call == Call::Lost), 0);
    frozen.kill();
    eventually("all is lost", || async { recorder.count(|call| *call == Call::Lost) > 0 }).await;
}

#[tokio::test]
async fn a_refused_channel_does_not_fail_the_others() {
    let server = Server::start().await;
    server.run::<()>(&["ACL", "SETUSER", "default", "resetchannels", "&p:*"]).await;
    let link = link(Topology::Standalone, server.port());
    let [one, refused, two] = ["p:one", "other", "p:two"].map(|it| Recorder::on(&link, it));
    tokio::join!(one.until_covered(), two.until_covered());
    assert!(refused.count(|call| *call == Call::Lost) > 0 && !refused.covers(Coverage::everywhere));
    server.run::<()>(&["ACL", "SETUSER", "default", "&other"]).await;
    refused.until_covered().await;
    assert_eq!(one.count(|call| matches!(call, Call::Subscribed | Call::Lost)), 1);
}

#[tokio::test]
async fn a_slot_that_leaves_an_unheard_primary_is_covered_only_after_a_gap() {
    let cluster = Cluster::start().await;
    let recorder = Recorder::on(&cluster_link(&cluster), "p:c");
    recorder.until_covered().await;
    let covers_key = || async { recorder.covers(|coverage| coverage.of(&KEY)) };
    let from = cluster.owner(KEY).await;
    from.run::<()>(&["ACL", "SETUSER", "default", "resetchannels"]).await;
    eventually("the key is not covered", || async { !covers_key().await }).await;

    let to = cluster.nodes().iter().find(|node| node.port() != from.port()).unwrap();
    cluster.migrate([cluster.slot(KEY).await], to).await;
    eventually("the key is covered again", covers_key).await;
    assert_eq!(recorder.count(|call| *call == Call::Subscribed), 2);
}
