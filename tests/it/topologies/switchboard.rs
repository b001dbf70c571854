//! One address that can be pointed at another server, as a DNS name or a load balancer can.

use std::net::SocketAddr;

use testbed::Server;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct Switchboard {
    pub(crate) url: String,
    target: watch::Sender<SocketAddr>,
    _task: AbortOnDropHandle<()>,
}

impl Switchboard {
    pub(crate) async fn to(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let (target, current) = watch::channel(server.addr());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let addr = *current.borrow();
                connections.spawn(async move {
                    let mut server = TcpStream::connect(addr).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        });
        Self { url, target, _task: AbortOnDropHandle::new(task) }
    }

    /// Open connections stay where they are.
    pub(crate) fn switch(&self, server: &Server) {
        self.target.send_replace(server.addr());
    }
}
