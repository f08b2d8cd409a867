//! Accepts the HTTP listener's connections: within a bound, or they would take the logs'
//! descriptors, and with TLS if the listener has it.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::timeout;
use zurau_storage::resources::open_files::{self, Holder};
use zurau_wire::security::{ANONYMOUS, Stream};

use super::login::{Guard, NAME};
use crate::server::close::HANDSHAKE_TIMEOUT;
use crate::server::limits::on_low_descriptor;

/// The type of the record with which every TLS client begins.
const TLS_HANDSHAKE: u8 = 22;

/// Connections past the limit wait in the kernel's backlog.
pub struct BoundedListener {
    socket: TcpListener,
    slots: Arc<Semaphore>,
    guard: Arc<Guard>,
    handshakes: JoinSet<Option<(Stream, Peer)>>,
}

/// The other end of a connection. axum keeps it for as long as the connection.
#[derive(Clone, Debug)]
pub struct Peer {
    pub address: IpAddr,
    pub has_tls: bool,
    /// The user that its certificate shows.
    pub user: Option<String>,
    _slot: Option<Arc<OwnedSemaphorePermit>>,
}

impl BoundedListener {
    pub fn new(socket: TcpListener, guard: Arc<Guard>) -> Self {
        let slots = Arc::new(Semaphore::new(open_files::most_http_connections()));
        Self { socket, slots, guard, handshakes: JoinSet::new() }
    }
}

async fn next_connection(socket: &mut TcpListener, slots: Arc<Semaphore>) -> (TcpStream, Peer) {
    let _slot = slots.acquire_owned().await.ok().map(Arc::new);
    loop {
        let (stream, from) = Listener::accept(socket).await;
        if let Some(stream) = on_low_descriptor(stream).filter(|it| Holder::Client.may_keep(it)) {
            let address = from.ip().to_canonical();
            return (stream, Peer { address, has_tls: false, user: None, _slot });
        }
    }
}

/// A peer that speaks plain HTTP is let in too, for health checks and to be told of its mistake.
async fn handshake(guard: Arc<Guard>, socket: TcpStream, peer: Peer) -> Option<(Stream, Peer)> {
    let mut first = [0];
    socket.peek(&mut first).await.ok()?;
    if first != [TLS_HANDSHAKE] {
        return Some((Stream::Left(socket), peer));
    }
    match guard.broker.secrets.acceptor(NAME).accept(socket).await {
        Ok((stream, user)) => {
            let user = Some(user).filter(|user| user != ANONYMOUS);
            Some((stream, Peer { has_tls: true, user, ..peer }))
        }
        Err(error) => {
            tracing::warn!("closed the HTTP connection from {}: {error}", peer.address);
            guard.broker.metrics.note_failed_handshake(NAME, peer.address, &error);
            None
        }
    }
}

impl Listener for BoundedListener {
    type Io = Stream;
    type Addr = Peer;

    async fn accept(&mut self) -> (Stream, Peer) {
        loop {
            let (socket, peer) = tokio::select! {
                accepted = next_connection(&mut self.socket, self.slots.clone()) => accepted,
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
            };
            if !self.guard.has_tls {
                return (Stream::Left(socket), peer);
            }
            let handshake = timeout(HANDSHAKE_TIMEOUT, handshake(self.guard.clone(), socket, peer));
            self.handshakes.spawn(async { handshake.await.ok().flatten() });
        }
    }

    fn local_addr(&self) -> io::Result<Peer> {
        Ok(Peer { address: Ipv4Addr::UNSPECIFIED.into(), has_tls: false, user: None, _slot: None })
    }
}

impl Connected<IncomingStream<'_, BoundedListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, BoundedListener>) -> Self {
        stream.remote_addr().clone()
    }
}
