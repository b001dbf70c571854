//! An instance in a process of its own, with a wall clock of its own.
//!
//! The child is this test binary, running the one test below. It answers a line with a line.

use std::process::Stdio;
use std::time::{SystemTime, UNIX_EPOCH};

use testbed::Server;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::rig::promptly;
use super::wall_clock;
use crate::support::{Answer, Origin, assert_idle, ms, shared, spawn_get};

const ENTRY: &str = "one_load::peer::a_value_set_in_one_process_is_read_in_another";
const SETTINGS: &str = "HERDLESS_TEST_PEER";
/// Sets the child's answers apart from what the test harness prints.
const MARK: &str = "peer: ";

/// Killed on drop.
pub(crate) struct Peer {
    child: Child,
    orders: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    /// Its wall clock is `skew` seconds ahead from the start.
    pub(crate) async fn start(server: &Server, lease_ms: u64, skew: i64) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", ENTRY, "--nocapture"])
            .env(SETTINGS, format!("{} {lease_ms} {skew}", server.url()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let orders = child.stdin.take().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut peer = Self { child, orders, answers };
        peer.assert_skew(skew).await;
        peer
    }

    /// See [`serve`] for the orders.
    pub(crate) async fn ask(&mut self, order: &str) -> String {
        self.orders.write_all(format!("{order}\n").as_bytes()).await.unwrap();
        loop {
            let line = promptly(self.answers.next_line()).await.unwrap().expect("the peer died");
            if let Some((_, answer)) = line.split_once(MARK) {
                return answer.to_owned();
            }
        }
    }

    pub(crate) async fn number(&mut self, order: &str) -> i64 {
        self.ask(order).await.parse().unwrap()
    }

    pub(crate) async fn step_clock_to(&mut self, skew: i64) {
        self.ask(&format!("skew {skew}")).await;
        self.assert_skew(skew).await;
    }

    async fn assert_skew(&mut self, skew: i64) {
        let measured = self.number("wall").await - wall_seconds();
        assert!((measured - skew).abs() < 60, "the peer's clock is {measured} s ahead");
    }

    pub(crate) async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }
}

fn wall_seconds() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs().cast_signed()
}

fn describe(answer: Answer) -> String {
    match answer.unwrap() {
        Some(cached) if cached.is_stale() => format!("{} stale", *cached),
        Some(cached) => format!("{} {:?}", *cached, cached.source()),
        None => "none".to_owned(),
    }
}

/// Every order is about key 7. It ends when the parent closes its input, or dies.
async fn serve(settings: &str) {
    let [url, lease, skew] = settings.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    wall_clock::set_skew(skew.parse().unwrap());
    let origin = Origin::default();
    let options = shared(url).lease(ms(lease.parse().unwrap())).load_timeout(ms(60_000));
    let cache = origin.serve(options.jitter(0.0).refresh_ahead(false)).await;
    let mut callers = Vec::new();
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Some(order) = orders.next_line().await.unwrap() {
        let words: Vec<_> = order.split(' ').collect();
        let number = |index: usize| words[index].parse::<u64>().unwrap();
        let mut answer = String::new();
        match words[0] {
            "hold" => origin.hold_next(usize::MAX),
            "release" => origin.release(),
            "write" => origin.write(7, number(1)),
            "skew" => wall_clock::set_skew(words[1].parse().unwrap()),
            "idle" => assert_idle([&*cache]).await,
            "spawn" => callers.extend((0..number(1)).map(|_| spawn_get(&cache, 7))),
            "sum" => {
                let mut sum = 0;
                for caller in callers.drain(..) {
                    sum += *caller.await.unwrap().unwrap().unwrap();
                }
                answer = sum.to_string();
            }
            "get" => answer = describe(cache.get(&7).await),
            "peek" => answer = describe(cache.get_cached(&7).await),
            "age" => answer = cache.get(&7).await.unwrap().unwrap().age().as_secs().to_string(),
            "set" => {
                let delivery = cache.set_with_ttl(7, number(1), ms(number(2))).await;
                answer = format!("{:?}", delivery.unwrap());
            }
            "loads" => answer = origin.loads().to_string(),
            "waits" => answer = cache.stats().lease_waits.to_string(),
            "wall" => answer = wall_seconds().to_string(),
            unknown => panic!("no such order: {unknown}"),
        }
        println!("{MARK}{answer}");
    }
}

#[tokio::test]
async fn a_value_set_in_one_process_is_read_in_another() {
    if let Ok(settings) = std::env::var(SETTINGS) {
        return serve(&settings).await;
    }
    let server = Server::start().await;
    let cache = Origin::default().serve(shared(&server.url())).await;
    let mut peer = Peer::start(&server, 3_000, 0).await;
    assert_eq!(peer.ask("set 5 60000").await, "Confirmed");
    assert_eq!(describe(cache.get(&7).await), "5 L2");
    assert_idle([&*cache]).await;
}
