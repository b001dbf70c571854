//! Every part of a URL is honoured or refused by name, and no password is shown.

use herdless::{Cache, Delivery, Error, ErrorKind, Redis, RedisBuilder};
use testbed::Server;

use crate::support::patient;

/// What each constructor makes of the URL. None of them connects.
fn opened(url: &str) -> [Result<Redis, Error>; 3] {
    [Redis::open(url), Redis::cluster([url]), Redis::sentinel("cache", [url])]
}

async fn write(options: RedisBuilder, url: &str, key: u64) {
    let cache = Cache::builder("test").redis(options.open(url).unwrap()).build().unwrap();
    cache.ready().await.unwrap();
    assert_eq!(cache.set(key, 1_u64).await.unwrap(), Delivery::Confirmed, "{url}");
}

/// The entries in a database.
async fn entries(server: &Server, database: &str) -> usize {
    let script = "redis.call('SELECT', ARGV[1]) return #redis.call('KEYS', 'herdless:test:*')";
    server.run(&["EVAL", script, "0", database]).await
}

#[tokio::test]
async fn the_database_and_the_login_are_honoured_wherever_they_are_given() {
    let server = Server::builder().password("p@ss").start().await;
    let at = server.addr();
    let urls = [
        format!("redis://{at}?db=3&password=p%40ss"),
        format!("REDIS://:p@ss@{at}/3/"),
        format!("valkey://default:p%40ss@{at}/3?db=3&protocol=resp3&ssl=false"),
        format!("redis://{at}/?username=default&pass=p%40ss&database=3"),
    ];
    for (key, url) in (0..).zip(&urls) {
        write(patient(), url, key).await;
    }
    write(patient(), &format!("redis://:p%40ss@{at}?db=4"), 0).await;
    for (database, count) in [("0", 0), ("3", 4), ("4", 1)] {
        assert_eq!(entries(&server, database).await, count);
    }
}

#[tokio::test]
async fn a_unix_socket_takes_the_same_parameters() {
    let server = Server::builder().unix_socket().password("p@ss").start().await;
    let path = server.socket_path().display();
    write(patient(), &format!("redis+unix://{path}?db=2&user=default&pass=p@ss"), 0).await;
    write(patient(), &format!("unix://{path}?db=2&password=p%40ss"), 1).await;
    write(patient(), &format!("unix://:p%40ss@localhost{path}?db=2"), 2).await;
    assert_eq!(entries(&server, "2").await, 3);
}

#[tokio::test]
async fn ssl_true_turns_tls_on() {
    let server = Server::builder().tls().start().await;
    let options = patient().tls_ca(server.certificates().ca.clone());
    write(options, &format!("redis://{}?ssl=True", server.addr()), 0).await;
}

#[test]
fn an_address_is_read_as_it_is_written() {
    for (url, address) in [
        ("redis://[::1]:7000/", "::1:7000"),
        (" Redis://localhost \n", "localhost:6379"),
        ("redis://:@127.0.0.1?#", "127.0.0.1:6379"),
    ] {
        let shown = format!("{:?}", Redis::open(url).unwrap());
        assert!(shown.contains(address), "{shown}");
    }
}

#[test]
fn what_is_not_honoured_is_refused_by_name() {
    for (url, name) in [
        ("redis://localhost?timeout=5", "`timeout`"),
        ("redis://localhost?password=x&ssl_cert_reqs=none", "`ssl_cert_reqs`"),
        ("redis://:x@localhost?colour", "`colour`"),
        ("redis://localhost/2?db=3", "`db`"),
        ("redis://localhost?db=3&db=4", "`db`"),
        ("redis://localhost?db=", "`db`"),
        ("redis://localhost/2/3", "path"),
        ("redis://:x@localhost?password=y", "`password`"),
        ("redis://ada@localhost?user=bob", "`user`"),
        ("rediss://localhost?ssl=false", "`ssl`"),
        ("redis://localhost?tls=maybe", "`tls`"),
        ("redis://localhost?protocol=2", "`protocol`"),
        ("rediss://localhost#insecure", "`#insecure`"),
        ("redis://localhost#other", "fragment"),
        ("redis://one,two", "host"),
        ("redis://0.0.0.0", "host"),
        ("redis+sentinel://localhost", "scheme"),
        ("unix:///socket?ssl=true", "`ssl`"),
        ("unix:///socket?timeout=5", "`timeout`"),
        ("unix:///socket#insecure", "`#insecure`"),
        ("unix://run/socket", "a host"),
        ("unix://localhost:1/socket", "a port"),
    ] {
        for error in opened(url).map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::InvalidOption);
            let told = error.to_string();
            assert!(told.split("; a URL").next().unwrap().contains(name), "{url}: {told}");
        }
    }
    assert!(Redis::cluster(["redis://localhost?db=1", "redis://localhost?db=2"]).is_err());
    assert!(Redis::sentinel("a", ["redis://localhost?ssl=true", "redis://localhost"]).is_err());
}

#[test]
fn no_part_of_a_password_is_shown() {
    let marks = ["", "#", "/", "?", "@", ":", "&", "=", "%", "\n", "?db=", "?password="];
    for (one, other) in marks.iter().flat_map(|one| marks.map(|other| (one, other))) {
        let password = format!("4242{one}qq{other}zz");
        for url in [
            format!("redis://default:{password}@localhost"),
            format!("valkey://:{password}@localhost:6379/1"),
            format!("redis://localhost?password={password}"),
            format!("redis://localhost?password:{password}"),
            format!("redis://localhost,password={password}").replace('@', ""),
            format!("unix:///socket?pass={password}"),
            format!("unix://localhost:{password}@localhost/socket"),
        ] {
            let shown = format!("{:?}", Redis::open(&url));
            assert!(!["4242", "qq", "zz"].iter().any(|it| shown.contains(it)), "{url}: {shown}");
        }
    }
    for error in opened("redis://default:42#tail@host").map(Result::unwrap_err) {
        let shown = format!("{error:?}");
        assert!(!shown.contains("42") && !shown.contains("tail"), "{shown}");
    }
}
