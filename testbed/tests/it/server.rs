use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use redis::AsyncTypedCommands;
use testbed::{Server, eventually};
use tokio::time::timeout;

use crate::connect;

#[tokio::test]
async fn restarts_on_its_port_empty_or_from_a_snapshot() {
    let server = Server::start().await;
    server.run::<()>(&["SET", "saved", "1"]).await;
    server.save_snapshot().await;
    server.run::<()>(&["SET", "unsaved", "1"]).await;
    server.kill();
    assert!(connect(server.url()).await.is_err());

    server.restart().await;
    assert!(server.keys("*").await.is_empty());
    server.restart_from_snapshot().await;
    let mut client = connect(server.url()).await.unwrap();
    assert_eq!(client.keys("*").await.unwrap(), ["saved"]);
}

#[tokio::test]
async fn a_frozen_server_runs_its_commands_after_the_thaw() {
    let server = Server::start().await;
    let mut client = connect(server.url()).await.unwrap();
    server.freeze();
    assert!(!server.is_up());
    let late = timeout(Duration::from_millis(50), client.set("late", 1));
    assert!(late.await.is_err());
    server.thaw();
    assert!(server.is_up());
    assert!(client.exists("late").await.unwrap());
}

#[tokio::test]
async fn counts_commands_in_scripts_and_not_its_own() {
    let server = Server::builder().password("p@ss word").start().await;
    let mut client = connect(server.url()).await.unwrap();
    let mark = server.commands().await;
    let mut script = redis::cmd("EVAL");
    script.arg(("redis.call('GET', 'a')", 0));
    script.exec_async(&mut client).await.unwrap();
    assert_eq!(server.clients().await, 1);

    let commands = server.commands_since(&mark).await;
    assert_eq!((commands.total(), commands.of("GET")), (2, 1));
}

#[tokio::test]
async fn listens_on_a_unix_socket_or_with_tls() {
    let unix = Server::builder().unix_socket().password("p").start().await;
    connect(unix.url()).await.unwrap().ping().await.unwrap();

    let tls = Server::builder().mutual_tls().start().await;
    assert!(tls.url().starts_with("rediss://"));
    assert!(tls.certificates().ca.contains("BEGIN CERTIFICATE"));
    TcpStream::connect(tls.addr()).unwrap();
}

#[tokio::test]
async fn a_frozen_server_dies_with_its_handle() {
    let server = Server::start().await;
    let socket = TcpStream::connect(server.addr()).unwrap();
    server.freeze();
    drop(server);
    assert_closed(socket);
}

#[tokio::test]
async fn a_frozen_server_dies_with_its_parent() {
    if std::env::var_os("TESTBED_PARENT").is_some() {
        let server = Server::start().await;
        server.freeze();
        eprintln!("{}\n{}", server.addr(), server.socket_path().display());
        return tokio::time::sleep(testbed::PATIENCE).await;
    }
    let mut parent = Command::new(std::env::current_exe().unwrap())
        .args(["a_frozen_server_dies_with_its_parent", "--nocapture"])
        .env("TESTBED_PARENT", "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(parent.stderr.take().unwrap()).lines();
    let socket = TcpStream::connect(lines.next().unwrap().unwrap()).unwrap();
    let file = lines.next().unwrap().unwrap();
    parent.kill().unwrap();
    parent.wait().unwrap();

    assert_closed(socket);
    let is_gone = || async { !std::fs::exists(&file).unwrap() };
    eventually("its files are deleted", is_gone).await;
}

fn assert_closed(socket: TcpStream) {
    socket.set_read_timeout(Some(testbed::PATIENCE)).unwrap();
    let end = socket.peek(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)));
}
