//! A broker's connection to the controller, for AlterPartition and AllocateProducerIds.

use std::sync::Arc;

use tokio::sync::Mutex;
use zurau_client::{ClientError, Connection, ConnectionOptions};
use zurau_wire::config::{LiveSettings, keys};
use zurau_wire::ids::{Address, BrokerId};
use zurau_wire::protocol::{InterBrokerVersion, Request};
use zurau_wire::security::Dialer;

use crate::replication::{ClusterView, MetadataCache};

#[derive(Debug, thiserror::Error)]
pub enum ControllerUnreachable {
    #[error("this broker knows of no controller")]
    Unknown,
    #[error("the controller changed before it answered")]
    Changed,
    #[error("the controller cannot be reached at {0}")]
    Failed(#[from] ClientError),
}

pub struct ControllerClient {
    me: BrokerId,
    settings: Arc<LiveSettings>,
    dialer: Dialer,
    metadata: Arc<MetadataCache>,
    /// Taken out for each call, so that one which fails or is cancelled closes it.
    connection: Mutex<Option<Connection>>,
}

impl ControllerClient {
    /// `dialer` is that of the inter-broker listener.
    pub fn new(
        me: BrokerId,
        settings: Arc<LiveSettings>,
        dialer: Dialer,
        metadata: Arc<MetadataCache>,
    ) -> Self {
        Self { me, settings, dialer, metadata, connection: Mutex::default() }
    }

    /// Makes one attempt at the controller that the metadata names. `request` is given the version
    /// that both sides have. After any error but `Unknown`, the request may yet take effect.
    pub async fn call<R: Request>(
        &self,
        request: impl FnOnce(i16) -> R,
    ) -> Result<(i16, R::Response), ControllerUnreachable> {
        self.call_at_most(i16::MAX, request).await
    }

    /// As [`Self::call`], at a version no later than `newest`.
    pub async fn call_at_most<R: Request>(
        &self,
        newest: i16,
        request: impl FnOnce(i16) -> R,
    ) -> Result<(i16, R::Response), ControllerUnreachable> {
        let mut kept = self.connection.lock().await;
        let settings = self.settings.current();
        let listener = settings.inter_broker_listener();
        let address_in = |view: &ClusterView| -> Option<Address> {
            view.address(view.controller?, &listener).cloned()
        };
        let address = address_in(&self.metadata.view()).ok_or(ControllerUnreachable::Unknown)?;
        let exchange = async {
            let mut connection = match kept.take().filter(|it| *it.address() == address) {
                Some(connection) => connection,
                None => {
                    let timeout = settings.millis(keys::CONTROLLER_SOCKET_TIMEOUT_MS);
                    let options = ConnectionOptions::new(self.me.to_string(), timeout)
                        .secured(self.dialer.clone())
                        .between_brokers(InterBrokerVersion::of(&settings));
                    Connection::open(&address, &options).await?
                }
            };
            let version = connection.version_of::<R>()?.min(newest);
            let response = connection.call_at(version, &request(version)).await?;
            *kept = Some(connection);
            Ok((version, response))
        };
        // A controller that is frozen would hold the call for the whole timeout.
        let changed = self.metadata.until(|view| address_in(view).as_ref() != Some(&address));
        tokio::select! {
            biased;
            answer = exchange => answer,
            () = changed => Err(ControllerUnreachable::Changed),
        }
    }
}
