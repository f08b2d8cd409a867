//! Loopback ports, held for a server that is yet to start or may be restarted.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;
use zurau_wire::ids::Address;

use super::LaunchError;

/// A socket that is bound but does not listen: the kernel gives its port to nobody else, yet a
/// server that sets `SO_REUSEADDR` can listen there.
pub struct Reservation {
    pub address: Address,
    _socket: TcpSocket,
}

impl Reservation {
    /// Port 0 is any free one.
    pub fn new(port: u16) -> Result<Self, LaunchError> {
        let reserve = || {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))?;
            let bound = socket.local_addr()?;
            let address = Address { host: bound.ip().to_string(), port: bound.port() };
            Ok(Self { address, _socket: socket })
        };
        reserve().map_err(|cause| LaunchError::Port(port, cause))
    }
}
