//! What 0.1.0 publishes, and what it may hear.

use futures_util::StreamExt;
use herdless::Source;
use testbed::eventually;

use super::{CHANNEL, ENTRY, Inherited, REGISTER, pinned, samples};
use crate::one_load::rig::{fresh, promptly};
use crate::support::{Instance, Origin, assert_idle, ms, value};

/// An instance with version 1 of keys 1 and 2 in L1, while the origin has version 2.
async fn holder(redis: &Inherited, first: &[u8]) -> Instance {
    redis.store(ENTRY, first).await;
    redis.store("herdless:test:2", pinned::TAGGED).await;
    let origin = Origin::default();
    (1..=2).for_each(|key| origin.write(key, 2));
    let cache = origin.serve(samples::tagged(redis.link())).await;
    assert_eq!([fresh(cache.get(&1).await), fresh(cache.get(&2).await)], [1, 1]);
    cache
}

/// Runs `command` and publishes `notice` in one step, as a write does.
async fn write(redis: &Inherited, command: &[&str], notice: &str) {
    let script = "redis.call(unpack(ARGV, 3)) redis.call('PUBLISH', ARGV[1], ARGV[2])";
    redis.server.run::<()>(&[&["EVAL", script, "0", CHANNEL, notice], command].concat()).await;
}

async fn until_replaced(cache: &Instance, key: u64) {
    eventually("the notice arrives", || async { value(cache.get(&key).await) == Some(2) }).await;
    assert_idle([&**cache]).await;
}

#[tokio::test]
async fn a_key_notice_drops_that_key_and_a_wake_notice_drops_nothing() {
    let redis = Inherited::start().await;
    let cache = holder(&redis, pinned::LOADED).await;
    // Key 2 is now only in L1, so a notice that was taken for a gap would lose it.
    write(&redis, &["DEL", "herdless:test:2"], pinned::WAKE_NOTICE).await;
    write(&redis, &["DEL", ENTRY], pinned::KEY_NOTICE).await;
    until_replaced(&cache, 1).await;
    let other = cache.get(&2).await.unwrap().unwrap();
    assert_eq!((*other, other.source()), (1, Source::L1));
}

#[tokio::test]
async fn a_tag_notice_drops_the_keys_with_that_tag() {
    let redis = Inherited::start().await;
    let cache = holder(&redis, pinned::INVALIDATED_THEN_TAGGED).await;
    let pinned_counter = pinned::TAG_NOTICE.split(' ').nth(2).unwrap();
    let counter = super::redis_time(&redis.server).await;
    let (record, minus) = (counter.to_string(), (-counter).to_string());
    let notice = pinned::TAG_NOTICE.replace(pinned_counter, &record);
    write(&redis, &["ZADD", REGISTER, &minus, "counter", &record, "#sold out"], &notice).await;
    until_replaced(&cache, 1).await;
    assert_eq!(fresh(cache.get(&2).await), 1);
}

#[tokio::test]
async fn a_clear_notice_drops_every_key() {
    let redis = Inherited::start().await;
    let cache = holder(&redis, pinned::LOADED).await;
    write(&redis, &["DEL", REGISTER], pinned::CLEAR_NOTICE).await;
    until_replaced(&cache, 1).await;
    assert_eq!(value(cache.get(&2).await), Some(2));
}

/// 0.1.0 takes any other message for a gap, and then checks all of its L1 against Redis.
#[tokio::test]
async fn a_start_a_reload_heartbeats_and_a_shutdown_publish_only_the_reloads_key() {
    let redis = Inherited::start().await;
    let client = redis::Client::open(redis.server.url()).unwrap();
    let mut channel = client.get_async_pubsub().await.unwrap();
    channel.subscribe(CHANNEL).await.unwrap();
    let cache = holder(&redis, pinned::LOADED).await;
    cache.reload(&1).await.unwrap();
    // Long enough for two heartbeats.
    tokio::time::sleep(ms(1_100)).await;
    cache.shutdown().await;
    redis.server.run::<()>(&["PUBLISH", CHANNEL, "end"]).await;

    let heard = channel.on_message().map(|message| message.get_payload::<String>().unwrap());
    let heard = heard.take_while(|notice| std::future::ready(notice != "end"));
    let heard: Vec<_> = promptly(heard.collect()).await;
    let [notice] = &heard[..] else { panic!("{heard:?}") };
    assert!(matches!(notice.split(' ').collect::<Vec<_>>()[..], ["key", _, "1"]), "{notice}");
}
