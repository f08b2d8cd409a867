//! Binds the listeners, and accepts connections within the limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::addresses::bind;
use super::limits::{ConnectionLimits, on_spare_descriptor};
use super::{Broker, connection};
use crate::config::Settings;
use crate::ids::Endpoint;
use crate::log;
use crate::security::Acceptor;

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
