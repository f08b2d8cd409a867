//! Tells brokers from clients among the connections in the reserve, by their requests.

use kafka_protocol::messages::ApiKey;
use zurau_wire::security::acl::{Operation, Resource};

use super::{Connection, Hangup};

impl Connection {
    pub(super) fn identify_by_api(&mut self, key: i16) -> Result<(), Hangup> {
        use ApiKey::*;
        match ApiKey::try_from(key) {
            Ok(
                LeaderAndIsr | UpdateMetadata | StopReplica | ControlledShutdown | WriteTxnMarkers,
            ) => self.identify(true),
            // Followers and consumers both send these. A Fetch tells which it is in its body.
            Ok(ApiVersions | SaslHandshake | OffsetForLeaderEpoch | ListOffsets | Fetch) => Ok(()),
            _ => self.identify(false),
        }
    }

    /// Keeps the connection if it speaks as a broker and is allowed to, and otherwise closes it.
    pub(super) fn identify(&mut self, speaks_as_broker: bool) -> Result<(), Hangup> {
        let Some(unconfirmed) = self.unconfirmed.take() else { return Ok(()) };
        let is_allowed =
            self.broker.allows(&self.call, Operation::ClusterAction, Resource::Cluster);
        if speaks_as_broker && is_allowed {
            Ok(unconfirmed.confirm()?)
        } else {
            Err(unconfirmed.limit.into())
        }
    }
}
