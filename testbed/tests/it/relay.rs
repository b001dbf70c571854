use std::time::{Duration, Instant};

use redis::{AsyncConnectionConfig, AsyncTypedCommands, Client, PushKind, Value};
use testbed::{Relay, Server, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::connect;

const MOMENT: Duration = Duration::from_millis(50);

async fn rig() -> (Server, Relay) {
    let server = Server::start().await;
    let relay = Relay::start(&server).await;
    (server, relay)
}

#[tokio::test]
async fn delays_and_counts() {
    let (_server, relay) = rig().await;
    let mut client = connect(relay.url()).await.unwrap();
    let big = "\r\n$".repeat(100_000);
    client.set("big", &big).await.unwrap();
    let before = relay.commands().requests().counts();
    assert!(before.bytes > 300_000);

    relay.commands().replies().delay(MOMENT);
    let start = Instant::now();
    let values = client.mget(&["big", "none"]).await.unwrap();
    assert!(start.elapsed() >= MOMENT);
    assert_eq!(values, [Some(big), None]);

    let after = relay.commands().requests().counts();
    assert_eq!(after.round_trips, before.round_trips + 1);
    assert_eq!(after.frames, before.frames + 1);
    assert_eq!((after.connections, after.open), (1, 1));
}

#[tokio::test]
async fn connections_share_the_bandwidth_and_a_large_frame_trickles() {
    let (server, relay) = rig().await;
    server.run::<()>(&["SET", "big", &"x".repeat(300_000)]).await;
    relay.all().bandwidth(1_000_000);
    relay.all().delay(MOMENT);
    let start = Instant::now();
    let read = || async {
        let mut stream = TcpStream::connect(relay.addr()).await.unwrap();
        stream.write_all(b"*2\r\n$3\r\nGET\r\n$3\r\nbig\r\n").await.unwrap();
        stream.read_u8().await.unwrap();
        let first = start.elapsed();
        stream.read_exact(&mut vec![0; 300_000]).await.unwrap();
        (first, start.elapsed())
    };
    for (first, last) in <[_; 2]>::from(tokio::join!(read(), read())) {
        assert!((2 * MOMENT..6 * MOMENT).contains(&first), "{first:?}");
        assert!((12 * MOMENT..24 * MOMENT).contains(&last), "{last:?}");
    }
}

#[tokio::test]
async fn a_held_request_arrives_after_its_client_has_closed() {
    let (server, relay) = rig().await;
    let mut client = connect(relay.url()).await.unwrap();
    relay.commands().requests().hold_from("late");
    client.set("early", 1).await.unwrap();
    tokio::select! {
        _ = client.set("late", 1) => panic!("the request was not held"),
        () = relay.commands().held() => {}
    }
    drop(client);
    tokio::time::sleep(MOMENT).await;
    assert_eq!(server.keys("*").await, ["early"]);

    relay.all().release();
    eventually("it lands", || async { server.keys("*").await.len() == 2 }).await;
    eventually("it closes", || async { relay.all().counts().open == 0 }).await;
}

#[tokio::test]
async fn discards_cuts_refuses_and_recovers() {
    let (server, relay) = rig().await;
    let mut client = connect(relay.url()).await.unwrap();
    relay.all().replies().discard();
    assert!(timeout(MOMENT, client.set("key", 1)).await.is_err());
    eventually("it lands", || async { server.keys("*").await == ["key"] }).await;

    relay.all().disconnect();
    assert!(client.ping().await.is_err());
    let ping = || async { connect(relay.url()).await?.ping().await };
    assert!(ping().await.is_err());
    relay.all().restore();
    ping().await.unwrap();
}

#[tokio::test]
async fn drops_messages_and_nothing_else() {
    let (server, relay) = rig().await;
    let (sender, mut pushes) = tokio::sync::mpsc::unbounded_channel();
    let config = AsyncConnectionConfig::new().set_push_sender(sender);
    let client = Client::open(relay.url() + "?protocol=resp3").unwrap();
    let subscriber = client.get_multiplexed_async_connection_with_config(&config);
    let mut subscriber = subscriber.await.unwrap();

    relay.commands().hold();
    relay.drop_messages();
    subscriber.subscribe("news").await.unwrap();
    server.run::<()>(&["PUBLISH", "news", "lost"]).await;
    subscriber.ping().await.unwrap();
    assert_eq!(relay.dropped_messages(), 1);

    relay.subscription().restore();
    server.run::<()>(&["PUBLISH", "news", "kept"]).await;
    assert_eq!(pushes.recv().await.unwrap().kind, PushKind::Subscribe);
    let message = pushes.recv().await.unwrap();
    assert_eq!(message.data[1], Value::BulkString("kept".into()));
}
