//! Turns the addresses in the settings into bound sockets and into the endpoints to advertise.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

use super::listener::Listener;
use crate::config::{Settings, keys};
use crate::ids::{Address, Endpoint};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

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
