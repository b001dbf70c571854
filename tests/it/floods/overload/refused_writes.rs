//! A Redis that answers, but takes no writes.

use herdless::{LinkState, Source};
use testbed::{Server, eventually};

use crate::one_load::rig::{fresh, until};
use crate::support::{Origin, assert_idle, shared};

#[tokio::test]
async fn the_link_is_impaired_while_redis_is_full_or_short_of_replicas() {
    for (setting, cause) in [("maxmemory", "OOM"), ("min-replicas-to-write", "NOREPLICAS")] {
        let (server, origin) = (Server::start().await, Origin::default());
        let a = origin.serve(shared(&server.url())).await;
        let b = origin.serve(shared(&server.url())).await;
        a.set(7, 5).await.unwrap();
        server.run::<()>(&["CONFIG", "SET", setting, "1"]).await;
        assert_eq!(fresh(b.get(&8).await), 1);
        until(&b, "the link is impaired", |stats| stats.link == LinkState::Impaired).await;
        assert!(b.stats().last_link_error.unwrap().contains(cause));

        // It stays so with no more calls, and what Redis has is still fresh.
        let errors = b.stats().redis_errors;
        eventually("Redis is tried again", || async {
            assert_eq!(b.stats().link, LinkState::Impaired);
            b.stats().redis_errors >= errors + 2
        })
        .await;
        assert_eq!(fresh(b.get(&7).await), 5);

        server.run::<()>(&["CONFIG", "SET", setting, "0"]).await;
        until(&b, "the link is up", |stats| stats.link == LinkState::Up).await;
        assert_eq!(server.keys("herdless:test:*").await, ["herdless:test:7"]);
        assert_eq!(fresh(b.get(&9).await), 1);
        assert_eq!(a.get(&9).await.unwrap().unwrap().source(), Source::L2);
        assert_idle([&*a, &*b]).await;
    }
}
