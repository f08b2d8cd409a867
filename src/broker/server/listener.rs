//! Binds the listeners, and accepts connections within the limits.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::OptionFuture;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{Address, Endpoint};

use super::limits::{Admitted, ConnectionLimits, Displacement};
use super::{Broker, connection};

/// Accepting fails for lack of file descriptors, which may take time to mend.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

pub struct Listener {
    /// With the port that was really bound.
    pub endpoint: Endpoint,
    pub socket: TcpListener,
}

impl Listener {
    pub fn bind_all(settings: &Settings) -> anyhow::Result<Vec<Self>> {
        let bind = |mut endpoint: Endpoint| {
            let socket = bind(&endpoint.address, settings)
                .with_context(|| format!("Cannot listen on {endpoint} (setting: listeners)"))?;
            endpoint.address.port = socket.local_addr()?.port();
            Ok(Self { endpoint, socket })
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
                    zurau_storage::close_unused_files();
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            peer.set_ip(peer.ip().to_canonical());
            let settings = broker.settings.current();
            let Admitted { stream, slot, unconfirmed } =
                match limits.admit(stream, peer.ip(), &name, &settings, &broker.quotas).await {
                    Ok(admitted) => admitted,
                    Err(limit) => {
                        tracing::warn!("refused a connection from {peer}: {limit}");
                        continue;
                    }
                };
            let (unconfirmed, displaced) = unconfirmed.unzip();
            let acceptor = broker.secrets.acceptor(&name);
            let (broker, name) = (broker.clone(), name.clone());
            let connected_at = Instant::now();
            connections.spawn(async move {
                let served = connection::serve(
                    broker,
                    acceptor,
                    stream,
                    peer,
                    name,
                    connected_at,
                    unconfirmed,
                );
                tokio::select! {
                    biased;
                    () = served => {}
                    Some(Some(limit)) = OptionFuture::from(displaced.map(Displacement::wait)) => {
                        tracing::warn!("closed the connection from {peer}: {limit}");
                    }
                }
                drop(slot);
            });
        }
    }
}

/// Prefers IPv4 as Java does, so that `localhost` means the same to both kinds of broker.
pub fn resolve(host: &str, port: u16) -> io::Result<Option<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6))
}

/// Accepted connections inherit the options that are set here.
pub fn bind(address: &Address, settings: &Settings) -> io::Result<TcpListener> {
    let everywhere = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    // To Java, 0.0.0.0 includes IPv6.
    let is_everywhere = address.host.is_empty() || address.host == "0.0.0.0";
    let candidates: Vec<SocketAddr> = if is_everywhere {
        everywhere.map(|ip| SocketAddr::new(ip, address.port)).into()
    } else {
        resolve(&address.host, address.port)?.into_iter().collect()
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
        let name = keys::SOCKET_SEND_BUFFER_BYTES.name;
        report_smaller_buffer(name, size, socket.send_buffer_size()?, "wmem_max");
    }
    if let Ok(size) = settings.get(keys::SOCKET_RECEIVE_BUFFER_BYTES).try_into() {
        socket.set_recv_buffer_size(size)?;
        let name = keys::SOCKET_RECEIVE_BUFFER_BYTES.name;
        report_smaller_buffer(name, size, socket.recv_buffer_size()?, "rmem_max");
    }
    socket.set_nonblocking(true)?;
    socket.bind(&at.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// Linux cuts a buffer's size down to its limit without an error, and reports twice what it grants.
fn report_smaller_buffer(setting: &str, asked: usize, reported: usize, limit: &str) {
    let granted = reported / 2;
    if granted < asked {
        tracing::warn!(
            "The kernel grants {granted} bytes, though {setting} is {asked}: raise net.core.{limit}"
        );
    }
}
