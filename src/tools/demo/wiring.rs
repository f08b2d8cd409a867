//! One broker's relays, and the settings that send its traffic through them.

use std::sync::Arc;

use itertools::Itertools;
use zurau_wire::ids::{Address, BrokerId};

use super::LaunchError;
use super::cluster::ZOOKEEPER_PORT;
use super::port::Reservation;
use super::relay::{Network, Relay, Route};

/// Clients and the console reach the broker directly. Its peers have a listener of their own,
/// which is advertised at a relay.
pub struct Wiring {
    /// One for each server of the ensemble.
    to_zookeeper: Vec<Relay>,
    chroot: String,
    from_peers: Relay,
    peer_port: Reservation,
    http_port: Reservation,
}

impl Wiring {
    pub fn lay(id: BrokerId, zookeeper: &str, network: &Arc<Network>) -> Result<Self, LaunchError> {
        let (servers, chroot) = zookeeper.split_at(zookeeper.find('/').unwrap_or(zookeeper.len()));
        let to_zookeeper = servers.split(',').map(str::trim).map(|server| {
            let without_port = |_| Address { host: server.to_owned(), port: ZOOKEEPER_PORT };
            Relay::open(
                network,
                Route::ToZookeeper(id),
                server.parse().unwrap_or_else(without_port),
            )
        });
        let peer_port = Reservation::new(0)?;
        Ok(Self {
            to_zookeeper: to_zookeeper.try_collect()?,
            chroot: chroot.to_owned(),
            from_peers: Relay::open(network, Route::ToBroker(id), peer_port.address.clone())?,
            peer_port,
            http_port: Reservation::new(0)?,
        })
    }

    pub fn relay(&self) -> &Address {
        &self.from_peers.address
    }

    pub fn settings(&self, for_clients: &Address) -> String {
        format!(
            "listeners=PLAINTEXT://{for_clients},PEERS://{peer_port}\n\
             advertised.listeners=PLAINTEXT://{for_clients},PEERS://{relay}\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,PEERS:PLAINTEXT\n\
             inter.broker.listener.name=PEERS\n\
             zurau.http.listener={http_port}\n\
             zookeeper.connect={servers}{chroot}",
            peer_port = self.peer_port.address,
            relay = self.relay(),
            http_port = self.http_port.address,
            servers = self.to_zookeeper.iter().map(|relay| &relay.address).join(","),
            chroot = self.chroot,
        )
    }
}
