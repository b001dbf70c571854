//! Tag records: which are kept, and what dropping one costs.

use std::time::Duration;

use herdless::Builder;
use testbed::{Server, eventually};

use crate::support::{Origin, assert_idle, ms, shared, value};

const METADATA: &str = "herdless:test#register";

/// Each key has its own number as its tag.
fn tagged(server: &Server) -> Builder<u64, u64> {
    shared(&server.url()).tags(|key, _| vec![key.to_string()])
}

#[tokio::test]
async fn an_instance_with_short_lifetimes_costs_no_longer_lived_entry() {
    let (server, origin) = (Server::start().await, Origin::default());
    let brief = || tagged(&server).ttl(ms(50)).stale_if_error(ms(0));
    let writer = origin.serve(brief().ttl_with(|_, _| Duration::from_secs(3_600))).await;
    writer.set_many([(1, 5), (2, 5)]).await.unwrap();
    writer.invalidate_tag("2").await.unwrap();
    writer.shutdown().await;

    // An instance renews the metadata's expiry as it prunes, and its second time is a second later.
    let mark = server.commands().await;
    let newcomer = origin.serve(brief()).await;
    let pruned = || async { server.commands_since(&mark).await.of("pexpire") >= 2 };
    eventually("the newcomer has pruned twice", pruned).await;
    assert_eq!([value(newcomer.get(&1).await), value(newcomer.get(&2).await)], [Some(5), Some(1)]);
    assert!(server.run::<i64>(&["PTTL", METADATA]).await > 0);
    assert_idle([&*writer, &*newcomer]).await;
}
