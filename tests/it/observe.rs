//! Stats, hot keys, events, spans and metrics.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use herdless::{Cache, Event, Events, LinkState, ManualClock};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use testbed::{Server, eventually};
use tracing::Instrument;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::{Instance, Origin, assert_idle, local, ms, shared, spawn_get, value};

/// With tokio's timer paused, this lets the cache take its once-a-second look.
async fn next_second() {
    tokio::time::sleep(ms(1_001)).await;
}

/// The kinds of the events so far.
fn kinds(events: &mut Events<u64>) -> BTreeSet<String> {
    let name = |event: Event<u64>| format!("{event:?}").split(' ').next().unwrap().to_owned();
    std::iter::from_fn(|| events.recv().now_or_never().flatten()).map(name).collect()
}

async fn read_all(cache: &Instance, keys: impl IntoIterator<Item = u64>) {
    for key in keys {
        cache.get(&key).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn breakdown_penetration_and_avalanche_are_each_named() {
    let (origin, clock) = (Origin::default(), ManualClock::new());
    let cache = origin.attach(local().clock(clock.clone()).jitter(0.0).refresh_ahead(false));
    let mut events = cache.events();
    cache.set_with_ttl(0, 1, ms(3_000)).await.unwrap();
    read_all(&cache, 1..=1_000).await;
    next_second().await;
    assert_eq!(kinds(&mut events), BTreeSet::new());

    let before = cache.stats();
    clock.advance(ms(2_000));
    read_all(&cache, [0; 5_000]).await;
    next_second().await;
    let warning = events.recv().now_or_never().flatten();
    assert!(
        matches!(warning, Some(Event::HotKeyExpiring { key: 0, expires_in, .. }) if expires_in == ms(1_000))
    );
    clock.advance(ms(1_000));
    origin.hold_next(1);
    let callers: Vec<_> = (0..200).map(|_| spawn_get(&cache, 0)).collect();
    eventually("all have joined", || async { cache.stats().merged_callers == 199 }).await;
    origin.release();
    futures_util::future::join_all(callers).await;
    next_second().await;
    let stampede = events.recv().now_or_never().flatten();
    assert!(matches!(stampede, Some(Event::StampedeAbsorbed { key: 0, callers: 200 })));
    assert_eq!(kinds(&mut events), BTreeSet::new());
    let stats = cache.stats() - before;
    assert_eq!((stats.loads, stats.expired_fills, stats.absent_loads), (1, 1, 0));

    let before = cache.stats();
    (10_000..12_000).for_each(|key| origin.write(key, None));
    read_all(&cache, 10_000..12_000).await;
    next_second().await;
    assert_eq!(kinds(&mut events), ["AbsentSurge".to_owned()].into());
    let stats = cache.stats() - before;
    assert_eq!((stats.merged_callers, stats.expired_fills, stats.absent_loads), (0, 0, 2_000));

    let before = cache.stats();
    clock.advance(ms(57_000));
    read_all(&cache, 1..=1_000).await;
    next_second().await;
    assert_eq!(kinds(&mut events), ["ExpiryWave".to_owned()].into());
    let stats = cache.stats() - before;
    assert_eq!((stats.merged_callers, stats.expired_fills, stats.absent_loads), (0, 1_000, 0));
    assert_idle([&*cache]).await;
}

/// Ranks from 0, drawn with a probability inverse to the rank.
fn zipf(keys: usize, seed: u64) -> impl Iterator<Item = u64> {
    let running_sum = |sum: &mut f64, rank| {
        *sum += 1.0 / rank as f64;
        Some(*sum)
    };
    let sums: Vec<f64> = (1..=keys).scan(0.0, running_sum).collect();
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(move || {
        let drawn = random.f64() * sums[keys - 1];
        sums.partition_point(|sum| *sum < drawn) as u64
    })
}

#[tokio::test(start_paused = true)]
async fn calm_traffic_over_three_lifetimes_raises_no_warning() {
    let (origin, clock) = (Origin::default(), ManualClock::new());
    let cache = origin.attach(local().clock(clock.clone()));
    let mut events = cache.events();
    (0..5_000).filter(|key| key % 50 == 49).for_each(|key| origin.write(key, None));
    let mut traffic = zipf(5_000, 1);
    for _ in 0..180 {
        read_all(&cache, traffic.by_ref().take(1_000)).await;
        clock.advance(ms(1_000));
        next_second().await;
    }
    let stats = cache.stats();
    assert!(
        stats.refreshes > 1_000 && stats.expired_fills > 1_000 && stats.absent_loads > 100,
        "{stats:?}"
    );
    assert_eq!(kinds(&mut events), BTreeSet::new());
    assert_idle([&*cache]).await;
}

#[tokio::test]
async fn nine_of_the_ten_hottest_of_a_million_keys_are_found() {
    let cache = local().clock(ManualClock::new()).build().unwrap();
    cache.set_many((0..5_000).map(|key| (key, key))).await.unwrap();
    for key in zipf(1_000_000, 2).take(500_000) {
        cache.get_cached(&key).await.unwrap();
    }
    let hot: Vec<_> = cache.hot_keys(10).into_iter().map(|hot| hot.key).collect();
    assert_eq!(hot.len(), 10);
    assert!(hot.iter().filter(|key| **key < 10).count() >= 9, "{hot:?}");
    assert_idle([&cache]).await;
}

#[tokio::test(start_paused = true)]
async fn a_hot_key_has_its_rate_its_load_time_and_its_time_to_expiry() {
    let clock = ManualClock::new();
    let cache = local().clock(clock.clone()).jitter(0.0).build().unwrap();
    for (key, reads) in [(1, 300), (2, 100)] {
        for _ in 0..reads {
            let clock = clock.clone();
            let load = async move {
                clock.advance(ms(if key == 1 { 2_000 } else { 0 }));
                if key == 1 { Ok(Some(1)) } else { Err(io::Error::other("down")) }
            };
            assert_eq!(cache.get_with(&key, || load).await.is_ok(), key == 1);
        }
    }
    let hot = cache.hot_keys(5);
    let hot: Vec<_> = hot
        .iter()
        .map(|hot| (hot.key, hot.reads_per_second, hot.load_time, hot.expires_in))
        .collect();
    assert_eq!(hot, [(1, 150.0, Some(ms(2_000)), Some(ms(60_000))), (2, 50.0, None, None)]);
    assert_idle([&cache]).await;
}

#[tokio::test(start_paused = true)]
async fn hot_keys_are_kept_warm_until_they_cool() {
    let (origin, clock) = (Origin::default(), ManualClock::new());
    let cache = origin.attach(
        local().clock(clock.clone()).ttl(ms(2_000)).refresh_ahead(false).keep_hot_keys_warm(1),
    );
    let pass = async |seconds| {
        for _ in 0..seconds {
            clock.advance(ms(1_000));
            next_second().await;
        }
    };
    read_all(&cache, [1; 1_000].into_iter().chain([2; 100])).await;
    pass(3).await;
    assert_eq!(value(cache.get_cached(&1).await), Some(1));
    assert_eq!(value(cache.get_cached(&2).await), None);

    pass(12).await;
    let loads = origin.loads();
    pass(6).await;
    assert_eq!(origin.loads(), loads);
    assert_idle([&*cache]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn stats_count_each_tier_and_events_follow_the_link() {
    let (server, origin) = (Server::start().await, Origin::default());
    let (a, b) =
        (origin.serve(shared(&server.url())).await, origin.serve(shared(&server.url())).await);
    origin.write(2, None);
    read_all(&a, [1, 1, 1, 2, 2]).await;
    read_all(&b, [1]).await;
    let stats = a.stats();
    assert_eq!((stats.reads, stats.l1_hits, stats.negative_hits, stats.l1_misses), (5, 2, 1, 2));
    assert_eq!(
        (stats.l2_misses, stats.leases_won, stats.loads, stats.load_latency.count()),
        (2, 2, 2, 2)
    );
    assert_eq!((b.stats().l2_hits, b.stats().loads), (1, 0));

    let mut events = a.events();
    server.kill();
    while !matches!(
        events.recv().await.unwrap(),
        Event::LinkChanged { state: LinkState::Down, cause: Some(_) }
    ) {}
    read_all(&a, [1, 3]).await;
    let outage = serde_json::to_value(a.stats() - stats).unwrap();
    assert_eq!((&outage["stale_redis_down"], &outage["l2_misses"]), (&1.into(), &0.into()));
    assert_eq!((&outage["link"], &outage["load_latency"]["count"]), (&"down".into(), &1.into()));
    assert!(outage["last_link_error"].is_string());
    assert_idle([&*a, &*b]).await;
}

#[tokio::test(start_paused = true)]
async fn a_subscriber_that_never_reads_loses_the_oldest_events_and_holds_up_nothing() {
    let cache = Origin::default().attach(local());
    let mut events = cache.events();
    for key in 0..1_000 {
        futures_util::future::join_all((0..10).map(|_| cache.get(&key))).await;
    }
    let kept: Vec<_> =
        std::iter::from_fn(|| tokio::task::unconstrained(events.recv()).now_or_never().flatten())
            .collect();
    assert_eq!(kept.len(), 256);
    assert!(matches!(kept[255], Event::StampedeAbsorbed { key: 999, callers: 10 }));
    assert_idle([&*cache]).await;
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn fills_are_traced_warnings_are_rationed_and_keys_stay_at_debug_level() {
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_span_events(FmtSpan::NEW);
    // With only one subscriber alive, `tracing` lets another test's thread switch a call site off.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _guard =
        tracing::subscriber::set_default(subscriber.with_writer(move || writer.clone()).finish());
    let server = Server::start().await;
    let cache = Cache::<String, u64>::builder("people")
        .redis(crate::support::patient().open(server.url()).unwrap())
        .load_timeout(Duration::MAX)
        .build_with_loader(|_| async {
            tracing::info!("in the loader");
            Ok::<_, io::Error>(Some(1))
        })
        .unwrap();
    cache.ready().await.unwrap();
    for key in ["ada\nlovelace", "ada\nbyron"] {
        let herd = futures_util::future::join_all((0..20).map(|_| cache.get(key)));
        herd.instrument(tracing::info_span!("request")).await;
    }
    tracing::info_span!("request").in_scope(|| cache.keep_warm("warm".to_owned())).unwrap();
    eventually("the warm key is loaded", || async { cache.stats().load_latency.count() == 3 })
        .await;

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    let lines = |text: &'static str| log.lines().filter(move |line| line.contains(text));
    assert_eq!(
        lines("in the loader").filter(|line| line.contains("request:herdless.fill")).count(),
        2,
        "{log}"
    );
    assert_eq!(
        lines("in the loader").filter(|line| line.contains(" herdless.refresh")).count(),
        1,
        "{log}"
    );
    assert_eq!(lines("a stampede").count(), 1, "{log}");
    assert_eq!(lines("ada%0Alovelace").count(), 1, "{log}");
    assert!(lines("ada").all(|line| line.contains("DEBUG")), "{log}");
    assert_idle([&*cache]).await;
}

#[tokio::test(start_paused = true)]
async fn every_metric_in_the_dashboard_and_the_alerts_is_exported() {
    let recorder = DebuggingRecorder::new();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let cache = Origin::default().attach(local());
    read_all(&cache, [1, 1, 1, 2]).await;
    next_second().await;
    next_second().await;

    let exported = recorder.snapshotter().snapshot().into_vec();
    let find = |name: &str| {
        exported.iter().find(|(key, ..)| key.key().name() == name).map(|(.., value)| value)
    };
    assert_eq!(find("herdless_l1_hits_total"), Some(&DebugValue::Counter(2)));
    assert_eq!(find("herdless_l1_entries"), Some(&DebugValue::Gauge(2.0.into())));
    assert!(
        matches!(find("herdless_load_duration_seconds"), Some(DebugValue::Histogram(loads)) if loads.len() == 2)
    );
    for (key, ..) in &exported {
        let labels: Vec<_> = key.key().labels().map(|label| (label.key(), label.value())).collect();
        assert_eq!(labels, [("cache", "test")]);
    }

    let dashboard = include_str!("../../ops/grafana-dashboard.json");
    serde_json::from_str::<serde_json::Value>(dashboard).unwrap();
    for file in [dashboard, include_str!("../../ops/prometheus-alerts.yml")] {
        let words = file.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named: BTreeSet<_> = words.filter(|word| word.starts_with("herdless_")).collect();
        assert!(named.len() >= 10);
        for name in named {
            // Prometheus derives these series from a histogram.
            let histogram =
                ["_sum", "_count", "_bucket"].iter().find_map(|series| name.strip_suffix(series));
            let derived = matches!(histogram.and_then(find), Some(DebugValue::Histogram(_)));
            assert!(derived || find(name).is_some(), "{name} is not exported");
        }
    }
    assert_idle([&*cache]).await;
}
