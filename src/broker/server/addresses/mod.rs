//! Turns the addresses in the settings into bound sockets and into the endpoints to advertise,
//! and checks that those lead where they should.

mod peer_check;
pub mod self_check;

use std::net::ToSocketAddrs;

use zurau_wire::config::Settings;
use zurau_wire::ids::Endpoint;
use zurau_wire::security::{Dialer, Peers};

pub use self::peer_check::PeerCheck;
use super::listener::{Listener, resolve};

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
