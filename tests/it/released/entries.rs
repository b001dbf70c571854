//! Values, absences, leases and the register, in both directions.

use std::fmt::Debug;
use std::io;

use herdless::{Builder, Cache, Redis, Source};
use testbed::eventually;

use super::envelope::Envelope;
use super::{CHANNEL, ENTRY, Inherited, REGISTER, pinned, redis_time, samples};
use crate::one_load::rig::{FOREVER, fresh, promptly, stale};
use crate::support::{Origin, assert_idle, ms, spawn_get, value};

async fn no_load<V>() -> io::Result<Option<V>> {
    Err(io::Error::other("the entry was not read"))
}

/// Checks that 0.1.0 would use the entry that we have just stored, and find in it what is in `like`.
async fn assert_written_like(redis: &Inherited, like: &[u8]) {
    let ours = Envelope::parse(&redis.stored().await);
    assert_eq!((ours.lease_token, ours.has_waiters), (0, false));
    assert_eq!(ours.generation, -redis.score("generation").await);
    let body = ours.body.unwrap();
    assert_eq!(body.content, Envelope::parse(like).body.unwrap().content);
    assert!(
        (redis.score("#sold out").await..=-redis.score("counter").await)
            .contains(&body.tag_counter)
    );
    let ([loaded_at, _, fresh_until, _], now) = (body.times, redis_time(&redis.server).await);
    assert!((now - loaded_at).abs() < 20_000_000 && now < fresh_until, "{:?}", body.times);
    assert!(redis.server.run::<i64>(&["PTTL", ENTRY]).await > 0);
    assert_eq!(redis.server.keys("herdless:test:*").await, [ENTRY], "nothing stays staged");
}

/// We read `entry` as `row` and leave it as it is, and each way of storing `row` writes its like.
async fn is_shared<V>(entry: &[u8], options: fn(Redis) -> Builder<u64, V>, row: Option<V>)
where
    V: Clone + PartialEq + Debug + Send + Sync + 'static,
{
    let redis = Inherited::start().await;
    redis.store(ENTRY, entry).await;
    let before = redis.stored().await;
    let cache = options(redis.link()).build().unwrap();
    cache.ready().await.unwrap();
    let read = cache.get_strict_with(&1, no_load).await.unwrap();
    assert_eq!(read.as_deref(), row.as_ref());
    assert!(read.is_none_or(|read| read.source() == Source::L2 && !read.is_stale()));
    assert_eq!(redis.stored().await, before);

    let load = || std::future::ready(io::Result::Ok(row.clone()));
    cache.reload_with(&1, load).await.unwrap();
    assert_written_like(&redis, entry).await;
    cache.invalidate(&1).await.unwrap();
    cache.get_with(&1, load).await.unwrap();
    assert_written_like(&redis, entry).await;
    if let Some(row) = row {
        cache.invalidate(&1).await.unwrap();
        cache.set(1, row).await.unwrap();
        assert_written_like(&redis, entry).await;
    }
    assert_idle([&cache]).await;
}

#[tokio::test]
async fn a_struct_is_shared_under_each_codec() {
    is_shared(pinned::MESSAGE_PACK, samples::message_pack, samples::product()).await;
    is_shared(pinned::JSON, samples::json, samples::product()).await;
    is_shared(pinned::BINCODE, samples::bincode, samples::product()).await;
}

#[tokio::test]
async fn raw_bytes_and_a_codec_of_ones_own_are_shared() {
    is_shared(pinned::RAW, samples::raw, Some(b"\0as is\xff".to_vec())).await;
    is_shared(pinned::EMPTY, samples::raw, Some(Vec::new())).await;
    is_shared(pinned::OWN_CODEC, samples::own_codec, Some(1234)).await;
}

#[tokio::test]
async fn an_absence_a_set_value_and_tags_are_shared() {
    is_shared(pinned::ABSENT, samples::plain, None).await;
    is_shared(pinned::SET, samples::plain, Some(2)).await;
    is_shared(pinned::TAGGED, samples::tagged, Some(1)).await;
}

#[tokio::test]
async fn compressed_and_large_values_are_shared() {
    is_shared(pinned::COMPRESSED, samples::compressed, samples::repetitive()).await;
    let large = [pinned::LARGE_HEAD, &samples::large().unwrap()].concat();
    is_shared(&large, samples::raw, samples::large()).await;
}

#[tokio::test]
async fn an_entry_keeps_its_age_and_its_deadlines() {
    let (redis, origin) = (Inherited::start().await, Origin::default());
    for (key, seconds) in [(1, 20), (2, 100), (3, 400)] {
        redis.store_aged(&format!("herdless:test:{key}"), pinned::LOADED, seconds).await;
    }
    origin.set_failing(true);
    let cache = origin.serve(samples::plain(redis.link())).await;
    let young = cache.get(&1).await.unwrap().unwrap();
    assert!(!young.is_stale() && (19..40).contains(&young.age().as_secs()), "{young:?}");
    assert_eq!(stale(cache.get(&2).await), 1);
    assert!(cache.get(&3).await.is_err());
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn the_register_says_which_tagged_entries_are_valid() {
    let (redis, origin) = (Inherited::start().await, Origin::default());
    redis.store("herdless:test:1", pinned::TAGGED).await;
    redis.store("herdless:test:2", pinned::TAGGED_THEN_INVALIDATED).await;
    redis.store("herdless:test:3", pinned::INVALIDATED_THEN_TAGGED).await;
    (1..=3).for_each(|key| origin.write(key, 2));
    let cache = origin.serve(samples::tagged(redis.link())).await;
    let versions = async || {
        let found = cache.get_many(1..=3).await.unwrap();
        [1, 2, 3].map(|key| *found[&key])
    };
    assert_eq!(versions().await, [1, 2, 1]);

    // An entry's tags are those in its envelope, whatever this instance would have given it.
    cache.invalidate_tag("sold out").await.unwrap();
    assert_eq!(versions().await, [1, 2, 2]);
    cache.invalidate_tag("two wörds").await.unwrap();
    assert_eq!(versions().await, [2, 2, 2]);
    assert_idle([&*cache]).await;
}

/// Checks the members that 0.1.0 reads, and returns the generation.
async fn readable_generation(redis: &Inherited) -> i64 {
    let (generation, counter) = (-redis.score("generation").await, -redis.score("counter").await);
    assert!((1..1 << 52).contains(&generation));
    assert!((1..=counter).contains(&-redis.score("floor").await));
    assert!((redis_time(&redis.server).await - counter).abs() < 20_000_000);
    assert!(redis.server.run::<i64>(&["TTL", REGISTER]).await > 3_600);
    // It takes every member with a positive score for a tag's record.
    let records: Vec<String> = redis.server.run(&["ZRANGEBYSCORE", REGISTER, "0", "+inf"]).await;
    for record in records {
        assert!(record.starts_with('#') && redis.score(&record).await <= counter, "{record}");
    }
    generation
}

#[tokio::test]
async fn the_register_stays_readable_through_a_tag_invalidation_and_a_clear() {
    let redis = Inherited::start().await;
    let (generation, record) = (readable_generation(&redis).await, redis.score("#sold out").await);
    let cache: Cache<u64, u64> = samples::tagged(redis.link()).build().unwrap();
    cache.ready().await.unwrap();
    cache.invalidate_tag("shop:4").await.unwrap();
    assert_eq!(readable_generation(&redis).await, generation);
    assert_eq!(redis.score("#sold out").await, record);
    assert!(redis.score("#shop:4").await > record);

    cache.clear().await.unwrap();
    eventually("the register is made anew", || async {
        redis.server.run::<bool>(&["EXISTS", REGISTER]).await
    })
    .await;
    assert_ne!(readable_generation(&redis).await, generation);
    assert_idle([&cache]).await;
}

#[tokio::test]
async fn a_lease_is_waited_for() {
    let (redis, origin) = (Inherited::start().await, Origin::default());
    redis.store(ENTRY, pinned::AWAITED_LEASE).await;
    let awaited = redis.stored().await;
    redis.store(ENTRY, pinned::LEASE).await;
    let cache = origin.serve(samples::plain(redis.link())).await;
    let waiter = spawn_get(&cache, 1);
    eventually("the waiters' flag is set", || async { redis.stored().await == awaited }).await;

    redis.store(ENTRY, pinned::LOADED).await;
    redis.server.run::<()>(&["PUBLISH", CHANNEL, pinned::WAKE_NOTICE]).await;
    assert_eq!((fresh(promptly(waiter).await.unwrap()), origin.loads()), (1, 0));
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn a_lapsed_lease_is_taken_and_a_leased_value_is_read() {
    let (redis, origin) = (Inherited::start().await, Origin::default());
    redis.store_aged("herdless:test:1", pinned::LEASE, 61).await;
    redis.store("herdless:test:2", pinned::LEASED_VALUE).await;
    (1..=2).for_each(|key| origin.write(key, 2));
    let cache = origin.serve(samples::plain(redis.link())).await;
    assert_eq!([fresh(cache.get(&1).await), fresh(cache.get(&2).await)], [2, 1]);
    assert_written_content(&redis, pinned::SET).await;
    assert_idle([&*cache]).await;
}

async fn assert_written_content(redis: &Inherited, like: &[u8]) {
    let [ours, theirs] = [&redis.stored().await, like].map(|it| Envelope::parse(it).body.unwrap());
    assert_eq!(ours.content, theirs.content);
}

#[tokio::test]
async fn our_lease_on_an_expired_value_leaves_it_readable() {
    let (redis, origin) = (Inherited::start().await, Origin::default());
    redis.store_aged(ENTRY, pinned::LOADED, 100).await;
    let options = samples::plain(redis.link()).lease(ms(30_000)).soft_timeout(FOREVER);
    let cache = origin.serve(options).await;
    origin.write(1, 2);
    origin.hold_next(1);
    let holder = spawn_get(&cache, 1);
    origin.until_loads(1).await;

    let (leased, old) = (Envelope::parse(&redis.stored().await), Envelope::parse(pinned::LOADED));
    assert_eq!((leased.fill_id, leased.generation), (old.fill_id, old.generation));
    assert_ne!(leased.lease_token, 0);
    assert!(leased.lease_lapses_at > redis_time(&redis.server).await);
    assert_written_content(&redis, pinned::LOADED).await;

    origin.release();
    assert_eq!(value(holder.await.unwrap()), Some(2));
    assert_written_like(&redis, pinned::SET).await;
    assert_idle([&*cache]).await;
}
