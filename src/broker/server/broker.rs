//! What a request handler is given: the broker's parts, and who is asking.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use zurau_storage::LogManager;
use zurau_wire::config::{LiveSettings, TopicConfigs};
use zurau_wire::ids::BrokerId;
use zurau_wire::security::acl::Authorizer;
use zurau_wire::security::sasl::Credentials;
use zurau_zk::Zookeeper;

use super::budget::Budget;
use super::http::Metrics;
use super::logging::Loggers;
use crate::controller;
use crate::group::Groups;
use crate::quota::{self, Quotas};
use crate::replication::{MetadataCache, ReplicaManager};
use crate::transaction::Transactions;

pub struct Broker {
    pub id: BrokerId,
    pub cluster_id: String,
    pub settings: Arc<LiveSettings>,
    pub topic_configs: Arc<TopicConfigs>,
    pub zookeeper: Zookeeper,
    pub metadata: Arc<MetadataCache>,
    pub logs: Arc<LogManager>,
    pub replicas: Arc<ReplicaManager>,
    pub controller: controller::Handle,
    pub groups: Groups,
    pub transactions: Transactions,
    pub quotas: Arc<Quotas>,
    pub credentials: Credentials,
    pub authorizer: Option<Arc<Authorizer>>,
    pub loggers: Loggers,
    /// Kept only if there is an HTTP listener to read them from.
    pub metrics: Option<Metrics>,
    pub(super) budget: Arc<Budget>,
}

/// The circumstances of one request.
pub struct Call {
    pub version: i16,
    pub client_id: String,
    pub peer: SocketAddr,
    pub connected_at: Instant,
    /// The name of the listener that accepted the connection.
    pub listener: String,
    pub user: String,
}

impl Call {
    pub fn client(&self) -> quota::Client<'_> {
        quota::Client { user: &self.user, id: &self.client_id }
    }
}
