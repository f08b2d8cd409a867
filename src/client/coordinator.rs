//! A line to the coordinator of one group or transactional id, wherever that moves.

use std::time::Duration;

use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::{self, ErrorCode, Request};

use super::Connection;
use super::cluster::{Cluster, ClusterError, Coordinated, Patience};

pub(super) struct Coordinator {
    cluster: Cluster,
    id: String,
    kind: fn(&str) -> Coordinated<'_>,
    /// How long one call keeps trying.
    patience: Duration,
    /// How much longer than usual the coordinator may take to answer.
    hold: Duration,
    line: Option<(BrokerId, Connection)>,
}

impl Coordinator {
    pub fn of_group(cluster: Cluster, id: &str, patience: Duration) -> Self {
        let (id, hold) = (id.to_owned(), Duration::ZERO);
        Self { cluster, id, kind: |id| Coordinated::Group(id), patience, hold, line: None }
    }

    pub fn of_transaction(cluster: Cluster, id: &str, patience: Duration) -> Self {
        Self { kind: |id| Coordinated::Transaction(id), ..Self::of_group(cluster, id, patience) }
    }

    pub fn id<Field: From<protocol::StrBytes>>(&self) -> Field {
        protocol::text(&self.id).into()
    }

    /// The broker that answered the last call.
    pub fn broker(&self) -> Option<(BrokerId, &Connection)> {
        self.line.as_ref().map(|(broker, connection)| (*broker, connection))
    }

    pub fn allow_hold(&mut self, hold: Duration) {
        self.hold = hold;
    }

    /// Repeats the request while the code that `error_code` finds in the answer may pass. Any other
    /// code is the error. Cancel-safe.
    pub async fn call<R: Request>(
        &mut self,
        request: &R,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, ClusterError> {
        let mut patience = Patience::new(self.patience);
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
                self.line = None;
            }
            if !(busy || error.is_retriable()) || !patience.pause().await {
                return Err(error);
            }
        }
    }

    async fn call_once<R: Request>(&mut self, request: &R) -> Result<R::Response, ClusterError> {
        let (broker, mut connection) = match self.line.take() {
            Some(line) => line,
            None => {
                let broker = self.cluster.coordinator((self.kind)(&self.id)).await?;
                (broker, self.cluster.connect(broker).await?)
            }
        };
        connection.set_timeout(self.cluster.options().timeout + self.hold);
        let response = connection.call(request).await;
        let response = response.map_err(|error| ClusterError::Failed(broker, error))?;
        self.line = Some((broker, connection));
        Ok(response)
    }
}

/// The first of a response's many error codes that is an error, or else 0.
pub(super) fn first_error(codes: impl IntoIterator<Item = i16>) -> i16 {
    codes.into_iter().find(|&code| code != 0).unwrap_or(0)
}
