//! Binds the listeners, and accepts connections within the limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::OptionFuture;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use zurau_wire::config::Settings;
use zurau_wire::ids::Endpoint;
use zurau_wire::security::Acceptor;

use super::addresses::bind;
use super::limits::{Admitted, ConnectionLimits, Displacement};
use super::{Broker, connection};

/// Accepting fails for lack of file descriptors, which may take time to mend.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Listener {
    /// With the port that was really bound.
    pub endpoint: Endpoint,
    pub socket: TcpListener,
    pub acceptor: Arc<Acceptor>,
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
                    zurau_storage::close_unused_files();
                    tokio::time::sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            peer.set_ip(peer.ip().to_canonical());
            let settings = broker.settings.current();
            let Admitted { stream, slot, unconfirmed } =
                match limits.admit(stream, peer.ip(), &name, &settings).await {
                    Ok(admitted) => admitted,
                    Err(limit) => {
                        tracing::warn!("refused a connection from {peer}: {limit}");
                        continue;
                    }
                };
            let (unconfirmed, displaced) = unconfirmed.unzip();
            let (broker, acceptor, name) = (broker.clone(), self.acceptor.clone(), name.clone());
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
