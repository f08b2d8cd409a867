//! A connection to the coordinator of one group or transactional id, which follows it when it
//! moves.

use std::time::Duration;

use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::{self, ErrorCode, Request};

use super::Connection;
use super::cluster::{Backoff, Cluster, ClusterError, CoordinatorKey};

pub(super) struct Coordinator {
    cluster: Cluster,
    id: String,
    kind: fn(&str) -> CoordinatorKey<'_>,
    /// How long one call keeps trying.
    retry_timeout: Duration,
    /// How much longer than usual the coordinator may take to answer.
    extra_timeout: Duration,
    connected: Option<(BrokerId, Connection)>,
}

impl Coordinator {
    pub fn of_group(cluster: Cluster, id: &str, retry_timeout: Duration) -> Self {
        let (id, extra_timeout) = (id.to_owned(), Duration::ZERO);
        Self {
            cluster,
            id,
            kind: |id| CoordinatorKey::Group(id),
            retry_timeout,
            extra_timeout,
            connected: None,
        }
    }

    pub fn of_transaction(cluster: Cluster, id: &str, retry_timeout: Duration) -> Self {
        Self {
            kind: |id| CoordinatorKey::Transaction(id),
            ..Self::of_group(cluster, id, retry_timeout)
        }
    }

    pub fn id<Field: From<protocol::StrBytes>>(&self) -> Field {
        protocol::text(&self.id).into()
    }

    /// The broker that answered the last call.
    pub fn broker(&self) -> Option<(BrokerId, &Connection)> {
        self.connected.as_ref().map(|(broker, connection)| (*broker, connection))
    }

    pub fn set_extra_timeout(&mut self, extra_timeout: Duration) {
        self.extra_timeout = extra_timeout;
    }

    /// Sends a request, and retries while the code that `error_code` extracts from the response is
    /// retriable. Any other error code is returned. Cancel-safe.
    pub async fn call<R: Request>(
        &mut self,
        request: &R,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, ClusterError> {
        self.call_by_version(|_| request, error_code).await
    }

    /// [`Self::call`] with a request that depends on the version that the coordinator serves.
    pub async fn call_by_version<'a, R: Request + 'a>(
        &mut self,
        request: impl Fn(i16) -> &'a R + Copy,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, ClusterError> {
        let mut backoff = Backoff::new(self.retry_timeout);
        loop {
            let error = match self.call_once(request).await {
                Ok(response) => match protocol::outcome(error_code(&response)) {
                    Ok(()) => return Ok(response),
                    Err(code) => code.into(),
                },
                Err(error) => error,
            };
            use ErrorCode::{ConcurrentTransactions, CoordinatorLoadInProgress};
            let busy =
                matches!(error.code(), Some(ConcurrentTransactions | CoordinatorLoadInProgress));
            if !busy && error.is_retriable() {
                self.connected = None;
            }
            if !(busy || error.is_retriable()) || !backoff.pause().await {
                return Err(error);
            }
        }
    }

    async fn call_once<'a, R: Request + 'a>(
        &mut self,
        request: impl Fn(i16) -> &'a R,
    ) -> Result<R::Response, ClusterError> {
        let (broker, mut connection) = match self.connected.take() {
            Some(connected) => connected,
            None => {
                let broker = self.cluster.coordinator((self.kind)(&self.id)).await?;
                (broker, self.cluster.connect(broker).await?)
            }
        };
        connection.set_timeout(self.cluster.options().timeout + self.extra_timeout);
        let failed = |error| ClusterError::Failed(broker, error);
        let version = connection.version_of::<R>().map_err(failed)?;
        let response = connection.call_at(version, request(version)).await.map_err(failed)?;
        self.connected = Some((broker, connection));
        Ok(response)
    }
}

/// The first of a response's many error codes that is an error, or else 0.
pub(super) fn first_error(codes: impl IntoIterator<Item = i16>) -> i16 {
    codes.into_iter().find(|&code| code != 0).unwrap_or(0)
}
