//! `rediss://`, with no set-up in the application.

use herdless::{ErrorKind, RedisBuilder};
use testbed::{Server, eventually};

use crate::support::patient;
use crate::topologies::{assert_refused, exercise};

fn trusting(server: &Server) -> RedisBuilder {
    patient().tls_ca(server.certificates().ca.clone())
}

/// `options`, with the client certificate that `issuer` accepts.
fn certified_by(issuer: &Server, options: RedisBuilder) -> RedisBuilder {
    let pem = issuer.certificates().clone();
    options.tls_client_certificate(pem.client_certificate, pem.client_key)
}

async fn assert_unreachable(options: RedisBuilder, server: &Server, cause: &str) {
    assert_refused(options.open(server.url()).unwrap(), ErrorKind::RedisUnavailable, cause).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_private_authority_is_trusted_by_address_and_by_name() {
    let server = Server::builder().tls().password("secret").start().await;
    exercise(|| trusting(&server).open(server.url()).unwrap()).await;
    let by_name = server.url().replace("127.0.0.1", "localhost");
    exercise(|| trusting(&server).key_prefix("named").open(&by_name).unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_authority_or_name_is_refused() {
    let (server, other) = (Server::builder().tls(), Server::builder().tls());
    let (server, other) = tokio::join!(server.start(), other.start());
    assert_unreachable(patient(), &server, "invalid peer certificate").await;
    assert_unreachable(trusting(&other), &server, "invalid peer certificate").await;
    let insecure = patient().open(format!("{}/#insecure", server.url())).unwrap_err();
    assert_eq!(insecure.kind(), ErrorKind::InvalidOption);

    // The client's certificate has the right authority, and another name.
    let install = |name: &str, pem: &str| {
        let path = server.socket_path().with_file_name(name);
        std::fs::write(&path, pem).unwrap();
        path.display().to_string()
    };
    let certificate = install("other.crt", &server.certificates().client_certificate);
    let key = install("other.key", &server.certificates().client_key);
    server.run::<()>(&["CONFIG", "SET", "tls-cert-file", &certificate, "tls-key-file", &key]).await;
    assert_unreachable(trusting(&server), &server, "not valid for name").await;
    assert!(server.keys("*").await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_certificate_is_presented() {
    let (server, other) = (Server::builder().mutual_tls(), Server::builder().tls());
    let (server, other) = tokio::join!(server.start(), other.start());
    assert_unreachable(trusting(&server), &server, "connection").await;
    assert_unreachable(certified_by(&other, trusting(&server)), &server, "connection").await;
    assert!(server.keys("*").await.is_empty());
    exercise(|| certified_by(&server, trusting(&server)).open(server.url()).unwrap()).await;
}

/// A node that shares `first`'s certificates, and a dead server that reserves its bus port.
async fn cluster_node(slots: [&str; 2], first: Option<&Server>) -> (Server, Server) {
    let bus = Server::start().await;
    bus.kill();
    let mut builder = Server::builder()
        .mutual_tls()
        .args(["--cluster-enabled", "yes", "--tls-cluster", "yes"])
        .args(["--cluster-port", &bus.port().to_string()]);
    if let Some(first) = first {
        let files: Vec<(String, String)> = first
            .run(&["CONFIG", "GET", "tls-ca-cert-file", "tls-cert-file", "tls-key-file"])
            .await;
        builder = builder.args(files.into_iter().flat_map(|(it, path)| [format!("--{it}"), path]));
    }
    let node = builder.start().await;
    node.run::<()>(&["CLUSTER", "ADDSLOTSRANGE", slots[0], slots[1]]).await;
    (node, bus)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_nodes_that_a_cluster_names_are_reached_over_tls_too() {
    let (seed, bus) = cluster_node(["0", "8191"], None).await;
    let (other, _bus) = cluster_node(["8192", "16383"], Some(&seed)).await;
    let (port, bus_port) = (seed.port().to_string(), bus.port().to_string());
    other.run::<()>(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus_port]).await;
    for node in [&seed, &other] {
        eventually("the cluster forms", || async {
            node.run::<String>(&["CLUSTER", "INFO"]).await.contains("cluster_state:ok")
        })
        .await;
    }
    exercise(|| certified_by(&seed, trusting(&seed)).cluster([seed.url()]).unwrap()).await;
    assert!(!other.keys("herdless:test:*").await.is_empty());
    let distrustful = patient().cluster([seed.url()]).unwrap();
    assert_refused(distrustful, ErrorKind::RedisUnavailable, "invalid peer certificate").await;
}
