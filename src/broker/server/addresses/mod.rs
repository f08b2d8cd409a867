//! Turns the addresses in the settings into bound sockets and into the endpoints to advertise,
//! and checks that those lead where they should.

mod peer_check;
pub mod self_check;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{Address, Endpoint};
use zurau_wire::security::{Dialer, Peers};

pub use self::peer_check::PeerCheck;
use super::listener::Listener;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// The endpoints to register, with what the settings leave open filled in.
pub fn advertised(settings: &Settings, bound: &[Listener]) -> Vec<Endpoint> {
    let mut endpoints = settings.advertised_listeners();
    for Endpoint { listener, address, .. } in &mut endpoints {
        if address.host.is_empty() {
            address.host = canonical_host_name();
        }
        let same = bound.iter().find(|bound| bound.endpoint.listener == *listener);
        if let (0, Some(same)) = (address.port, same) {
            address.port = same.endpoint.address.port;
        }
    }
    endpoints
}

/// Prefers IPv4 as Java does, so that `localhost` means the same to both kinds of broker.
fn resolve(host: &str, port: u16) -> io::Result<Option<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6))
}

/// As Java finds it: the name that this machine's address resolves back to, provided that it leads
/// to that address again, and otherwise the address.
fn canonical_host_name() -> String {
    let own = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let Ok(Some(address)) = resolve(&own, 0) else { return own };
    let leads_back = |name: &String| {
        (name.as_str(), 0).to_socket_addrs().is_ok_and(|mut all| all.any(|it| it == address))
    };
    let name = dns_lookup::lookup_addr(&address.ip()).ok().filter(leads_back);
    name.unwrap_or_else(|| address.ip().to_string())
}

/// The names of the listeners on which brokers connect to each other, each with the way to do so.
fn peer_listeners(settings: &Settings, peers: &Peers) -> Vec<(String, Dialer)> {
    let control_plane = settings.control_plane_listener();
    let control_plane = control_plane.map(|name| (name, peers.as_controller.clone()));
    let inter_broker = (settings.inter_broker_listener(), peers.as_broker.clone());
    [inter_broker].into_iter().chain(control_plane).collect()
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
