//! Binds the listeners, and accepts connections within the limits.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::limits::{ConnectionLimits, on_spare_descriptor};
use super::{Broker, connection};
use crate::config::{Settings, keys};
use crate::ids::{Address, Endpoint};
use crate::log;
use crate::security::Acceptor;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
/// Accepting fails for lack of file descriptors, which may take time to mend.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Listener {
    /// With the port that was really bound.
    pub endpoint: Endpoint,
    socket: TcpListener,
    acceptor: Arc<Acceptor>,
}

impl Listener {
    pub fn bind_all(settings: &Settings) -> anyhow::Result<Vec<Self>> {
        let bind = |mut endpoint: Endpoint| {
            let socket = bind(&endpoint.address, settings)
                .with_context(|| format!("Cannot listen on {endpoint} (setting: listeners)"))?;
            endpoint.address.port = socket.local_addr()?.port();
            let acceptor = Acceptor::new(settings, &endpoint)
                .with_context(|| format!("Cannot secure the listener {}", endpoint.listener))?;
            Ok(Self { endpoint, socket, acceptor: Arc::new(acceptor) })
        };
        settings.listeners().into_iter().map(bind).collect()
    }

    /// Serves until the future is dropped, which closes every connection.
    pub async fn serve(self, broker: Arc<Broker>, limits: Arc<ConnectionLimits>) {
        let (mut connections, name) = (JoinSet::new(), self.endpoint.listener);
        loop {
            let accepted = tokio::select! {
                accepted = self.socket.accept() => accepted,
                Some(_) = connections.join_next() => continue,
            };
            let (stream, mut peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept a connection on {name}: {error}");
                    log::close_unused_files();
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            peer.set_ip(peer.ip().to_canonical());
            let admitted = limits.admit(peer.ip(), &name, &broker.settings.current());
            let admitted = admitted.and_then(|seat| {
                Ok((seat, on_spare_descriptor(stream).ok_or("the limit on open files")?))
            });
            match admitted {
                Ok((seat, stream)) => {
                    let (broker, acceptor) = (broker.clone(), self.acceptor.clone());
                    let served = connection::serve(
                        broker,
                        acceptor,
                        stream,
                        peer,
                        name.clone(),
                        Instant::now(),
                    );
                    connections.spawn(async move {
                        served.await;
                        drop(seat);
                    });
                }
                Err(setting) => {
                    tracing::warn!("refused a connection from {peer}: {setting} is reached")
                }
            }
        }
    }
}

/// The endpoints to register, with what the settings leave open filled in.
pub fn advertised(settings: &Settings, bound: &[Listener]) -> Vec<Endpoint> {
    let mut endpoints = settings.advertised_listeners();
    for Endpoint { listener, address, .. } in &mut endpoints {
        if address.host.is_empty() {
            address.host = host_name();
        }
        let same = bound.iter().find(|bound| bound.endpoint.listener == *listener);
        if let (0, Some(same)) = (address.port, same) {
            address.port = same.endpoint.address.port;
        }
    }
    endpoints
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Accepted connections inherit the options that are set here.
pub fn bind(address: &Address, settings: &Settings) -> io::Result<TcpListener> {
    let everywhere = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let candidates: Vec<SocketAddr> = if address.host.is_empty() {
        everywhere.map(|ip| SocketAddr::new(ip, address.port)).into()
    } else {
        // As Java does, so that `localhost` means the same to both kinds of broker.
        let resolved = (address.host.as_str(), address.port).to_socket_addrs()?;
        resolved.min_by_key(SocketAddr::is_ipv6).into_iter().collect()
    };
    // A kernel without IPv6 cannot even create such a socket.
    let create = |at: &SocketAddr| Socket::new(Domain::for_address(*at), Type::STREAM, None);
    let (socket, at) = (candidates.iter().find_map(|at| Some((create(at).ok()?, *at))))
        .ok_or(io::ErrorKind::AddrNotAvailable)?;
    if at.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_keepalive(true)?;
    if let Ok(size) = settings.get(keys::SOCKET_SEND_BUFFER_BYTES).try_into() {
        socket.set_send_buffer_size(size)?;
    }
    if let Ok(size) = settings.get(keys::SOCKET_RECEIVE_BUFFER_BYTES).try_into() {
        socket.set_recv_buffer_size(size)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&at.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
