//! The shop as separate processes on one database and one Redis, driven over HTTP.
#![cfg(unix)]

use std::process::Stdio;

use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use futures_util::future::join_all;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use testbed::{PATIENCE, Server, eventually};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;

const CACHES: [&str; 4] = ["products", "pages", "stock", "listings"];

struct Shop {
    process: Child,
    url: String,
}

struct Reply {
    status: StatusCode,
    stale: bool,
    text: String,
}

impl Reply {
    fn json(&self) -> Value {
        assert_eq!(self.status, StatusCode::OK, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }
}

impl Shop {
    async fn start(dir: &TempDir, redis: Option<&Server>) -> Self {
        let mut process = Command::new(env!("CARGO_BIN_EXE_shop"))
            .env("SHOP_ADDR", "127.0.0.1:0")
            .env("SHOP_DB", dir.path().join("shop.db"))
            .env("REDIS_TIMEOUT_MS", PATIENCE.as_millis().to_string())
            .env_remove("REDIS_URL")
            .envs(redis.map(|server| ("REDIS_URL", server.url())))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        // Through `eprintln!`, so that only a failing test shows the log.
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
        tokio::spawn(async move {
            while let Ok(Some(line)) = log.next_line().await {
                eprintln!("{line}");
            }
        });
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let line = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
        Self { process, url: line.strip_prefix("listening on ").unwrap().to_owned() }
    }

    async fn send(&self, method: &str, path: &str, body: Body) -> Reply {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            .header("content-type", "application/json");
        let client = Client::builder(TokioExecutor::new()).build_http();
        let response = timeout(PATIENCE, client.request(request.body(body).unwrap())).await;
        let (head, body) = response.unwrap().unwrap().into_parts();
        let body = to_bytes(Body::new(body), usize::MAX).await.unwrap();
        Reply {
            status: head.status,
            stale: head.headers.get("x-stale").is_some_and(|stale| stale == "true"),
            text: String::from_utf8(body.into()).unwrap(),
        }
    }

    async fn get(&self, path: &str) -> Reply {
        self.send("GET", path, Body::empty()).await
    }

    async fn put(&self, id: i64, name: &str, category: &str) -> StatusCode {
        let body = json!({ "name": name, "category": category }).to_string();
        self.send("PUT", &format!("/products/{id}"), body.into()).await.status
    }

    async fn order(&self, id: i64) -> StatusCode {
        self.send("POST", &format!("/products/{id}/orders"), Body::empty()).await.status
    }

    async fn stat(&self, cache: &str, name: &str) -> Value {
        self.get("/stats").await.json()[cache][name].take()
    }

    /// Waits until the JSON at `path` is fresh and has `expected` at `pointer`.
    async fn comes_to_show(&self, path: &str, pointer: &str, expected: Value) {
        eventually(&format!("{path} has {expected} at {pointer:?}"), || async {
            let reply = self.get(path).await;
            reply.status == StatusCode::OK
                && !reply.stale
                && reply.json().pointer(pointer) == Some(&expected)
        })
        .await;
    }

    async fn stop(mut self) {
        eventually("the caches are idle", || async {
            let stats = self.get("/stats").await.json();
            let gauges = ["flights", "leases_held", "running_loads", "queued_writes"];
            CACHES.iter().all(|cache| gauges.iter().all(|gauge| stats[cache][gauge] == 0))
        })
        .await;
        let pid = Pid::from_raw(self.process.id().unwrap().cast_signed()).unwrap();
        kill_process(pid, Signal::TERM).unwrap();
        assert!(timeout(PATIENCE, self.process.wait()).await.unwrap().unwrap().success());
    }
}

struct Pair {
    a: Shop,
    b: Shop,
    redis: Server,
    _dir: TempDir,
}

impl Pair {
    async fn start() -> Self {
        let (dir, redis) = (TempDir::new().unwrap(), Server::start().await);
        let a = Shop::start(&dir, Some(&redis)).await;
        let b = Shop::start(&dir, Some(&redis)).await;
        Self { a, b, redis, _dir: dir }
    }

    fn in_turn(&self, count: usize) -> impl Iterator<Item = &Shop> {
        [&self.a, &self.b].into_iter().cycle().take(count)
    }

    async fn loads(&self, cache: &str) -> u64 {
        let loads = join_all(self.in_turn(2).map(|shop| shop.stat(cache, "loads"))).await;
        loads.iter().map(|loads| loads.as_u64().unwrap()).sum()
    }

    async fn stop(self) {
        tokio::join!(self.a.stop(), self.b.stop());
    }
}

#[tokio::test]
async fn a_herd_on_both_processes_is_one_query() {
    let shops = Pair::start().await;
    for reply in join_all(shops.in_turn(60).map(|shop| shop.get("/products/42"))).await {
        assert_eq!(reply.json(), json!({ "id": 42, "name": "Product 42", "category": "music" }));
    }
    assert_eq!(shops.loads("products").await, 1);

    for reply in join_all(shops.in_turn(60).map(|shop| shop.get("/products/5000"))).await {
        assert_eq!(reply.status, StatusCode::NOT_FOUND);
    }
    assert_eq!(shops.a.get("/products/-1").await.status, StatusCode::NOT_FOUND);
    assert_eq!(shops.loads("products").await, 2);

    for shop in shops.in_turn(2) {
        let page = shop.get("/categories/books/2").await.json();
        let ids: Vec<_> = page.as_array().unwrap().iter().map(|item| item["id"].clone()).collect();
        assert_eq!(ids, (84..=160).step_by(4).collect::<Vec<_>>());
    }
    assert_eq!(shops.loads("products").await, 3);
    shops.stop().await;
}

#[tokio::test]
async fn an_update_shows_at_once_here_and_on_the_notice_there() {
    let shops = Pair::start().await;
    let Pair { a, b, .. } = &shops;
    for shop in [a, b] {
        assert_eq!(shop.get("/categories/books/1").await.json()[0]["name"], "Product 4");
        assert_eq!(shop.get("/categories/toys/1").await.status, StatusCode::NOT_FOUND);
        assert_eq!(shop.get("/products/5000").await.status, StatusCode::NOT_FOUND);
        assert_eq!(shop.get("/products/5000/stock").await.status, StatusCode::NOT_FOUND);
    }

    assert_eq!(a.put(4, "Kite", "toys").await, StatusCode::NO_CONTENT);
    assert_eq!(a.get("/products/4").await.json()["name"], "Kite");
    assert_eq!(a.get("/categories/books/1").await.json()[0]["id"], 8);
    b.comes_to_show("/categories/toys/1", "/0/name", json!("Kite")).await;
    b.comes_to_show("/categories/books/1", "/0/id", json!(8)).await;

    assert_eq!(b.put(5000, "Yo-yo", "toys").await, StatusCode::CREATED);
    assert_eq!(b.get("/products/5000").await.json()["name"], "Yo-yo");
    assert_eq!(b.get("/products/5000/stock").await.json(), 0);
    a.comes_to_show("/categories/toys/1", "/1/name", json!("Yo-yo")).await;
    shops.stop().await;
}

#[tokio::test]
async fn a_listing_follows_its_products_and_their_stock() {
    const BOOKS: &str = "/categories/books/1";
    let shops = Pair::start().await;
    let Pair { a, b, .. } = &shops;
    for shop in [a, b] {
        let first = json!({ "id": 4, "name": "Product 4", "stock": 10 });
        assert_eq!(shop.get(BOOKS).await.json()[0], first);
    }
    // B has the listing from Redis, and has read none of its inputs.
    assert_eq!(shops.loads("listings").await, 1);

    // Product 7 is not a book.
    assert_eq!(a.order(7).await, StatusCode::CREATED);
    assert_eq!(a.get(BOOKS).await.json()[0]["stock"], 10);
    assert_eq!(shops.loads("listings").await, 1);

    assert_eq!(a.order(4).await, StatusCode::CREATED);
    assert_eq!(a.get(BOOKS).await.json()[0]["stock"], 9);
    b.comes_to_show(BOOKS, "/0/stock", json!(9)).await;

    assert_eq!(b.put(8, "Atlas", "books").await, StatusCode::NO_CONTENT);
    assert_eq!(b.get(BOOKS).await.json()[1]["name"], "Atlas");
    a.comes_to_show(BOOKS, "/1/name", json!("Atlas")).await;
    shops.stop().await;
}

#[tokio::test]
async fn ten_in_stock_are_sold_ten_times() {
    let shops = Pair::start().await;
    for shop in shops.in_turn(2) {
        assert_eq!(shop.get("/products/7/stock").await.json(), 10);
    }
    let orders = join_all(shops.in_turn(14).map(|shop| shop.order(7))).await;
    let count = |status| orders.iter().filter(|order| **order == status).count();
    assert_eq!((count(StatusCode::CREATED), count(StatusCode::CONFLICT)), (10, 4));
    for shop in shops.in_turn(2) {
        shop.comes_to_show("/products/7/stock", "", json!(0)).await;
    }
    shops.stop().await;
}

#[tokio::test]
async fn without_redis_products_go_stale_and_stock_stays_true() {
    let shops = Pair::start().await;
    let Pair { a, b, redis, .. } = &shops;
    assert_eq!(b.get("/products/7").await.json()["name"], "Product 7");
    assert_eq!(b.get("/products/7/stock").await.json(), 10);
    assert_eq!(b.get("/categories/tools/1").await.json()[1]["stock"], 10);

    redis.kill();
    for cache in CACHES {
        eventually("the link is down", || async { b.stat(cache, "link").await == "down" }).await;
    }
    assert_eq!(a.put(7, "Hammer", "tools").await, StatusCode::NO_CONTENT);
    assert_eq!(a.order(7).await, StatusCode::CREATED);
    assert_eq!(a.get("/products/7").await.json()["name"], "Hammer");

    let listing = b.get("/categories/tools/1").await;
    assert_eq!((&listing.json()[1]["stock"], listing.stale), (&json!(10), true));
    let (product, stock) = (b.get("/products/7").await, b.get("/products/7/stock").await);
    assert_eq!((&product.json()["name"], product.stale), (&json!("Product 7"), true));
    assert_eq!((stock.json(), stock.stale), (json!(9), false));

    redis.restart().await;
    b.comes_to_show("/products/7", "/name", json!("Hammer")).await;
    let hammer = json!({ "id": 7, "name": "Hammer", "stock": 9 });
    b.comes_to_show("/categories/tools/1", "/1", hammer).await;
    shops.stop().await;
}

#[tokio::test]
async fn it_runs_with_no_redis_and_reports_on_itself() {
    let dir = TempDir::new().unwrap();
    let shop = Shop::start(&dir, None).await;
    assert_eq!(shop.stat("products", "link").await, "in_process");
    eventually("the key that is read shows as hot", || async {
        assert_eq!(shop.get("/products/42").await.json()["id"], 42);
        shop.get("/hot-keys").await.json()[0]["key"] == 42
    })
    .await;
    eventually("the load is exported", || async {
        let metrics = shop.get("/metrics").await.text;
        metrics.lines().any(|line| line == r#"herdless_loads_total{cache="products"} 1"#)
    })
    .await;
    shop.stop().await;
}
