//! What a request handler is given: the broker's parts, the caller, and the checks of its rights.
//!
//! Without an authorizer a caller may do everything. A handler authorizes before it looks anything
//! up, so that a refusal does not reveal what exists.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OnceCell;
use zurau_storage::LogManager;
use zurau_wire::config::{LiveSettings, TopicConfigs};
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::{Api, ErrorCode, Request};
use zurau_wire::security::acl::{Authorizer, Operation, Operations, Requester, Resource};
use zurau_wire::security::sasl::Credentials;
use zurau_zk::Zookeeper;

use super::budget::Budget;
use super::logging::Loggers;
use super::metrics::Metrics;
use super::secrets::Secrets;
use crate::controller;
use crate::group::Groups;
use crate::quota::{self, Quotas};
use crate::replication::{MetadataCache, ReplicaManager};
use crate::trace::requests;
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
    pub credentials: Arc<Credentials>,
    pub secrets: Arc<Secrets>,
    pub authorizer: Option<Arc<Authorizer>>,
    pub loggers: Loggers,
    pub metrics: Arc<Metrics>,
    pub(super) budget: Budget,
    /// Set once Metadata need no longer wait for the controller to name the topics.
    pub(super) has_awaited_topics: OnceCell<()>,
}

/// The header and origin of one request, like Kafka's `RequestContext`.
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

    #[inline]
    pub fn trace<R: Request + 'static>(&self, correlation_id: i32, request: &R) {
        if zurau_wire::trace::is_on() {
            let Self { client_id, listener, .. } = self;
            requests::received(client_id, listener, Api::of::<R>(), correlation_id, request);
        }
    }
}

impl Broker {
    /// Fails with the error code for that type of resource, and logs the denial.
    pub fn authorize(
        &self,
        call: &Call,
        operation: Operation,
        resource: Resource,
    ) -> Result<(), ErrorCode> {
        match &self.authorizer {
            Some(authorizer) if !self.allows(call, operation, resource) => {
                authorizer.report_denial(call.requester(), operation, resource);
                Err(resource.refusal())
            }
            _ => Ok(()),
        }
    }

    /// Like [`Self::authorize`], but logs no denial. It suits filtering a list of resources.
    pub fn allows(&self, call: &Call, operation: Operation, resource: Resource) -> bool {
        self.granted(call, resource).contains(operation)
    }

    pub fn may_write_some_topic(&self, call: &Call) -> bool {
        self.authorizer.as_ref().is_none_or(|it| it.may_write_some_topic(call.requester()))
    }

    /// The `authorized_operations` field of a response.
    pub fn authorized_operations(&self, call: &Call, resource: Resource) -> i32 {
        self.granted(call, resource).field_for(resource)
    }

    fn granted(&self, call: &Call, resource: Resource) -> Operations {
        let authorizer = self.authorizer.as_ref();
        authorizer.map_or(Operations::ALL, |it| it.granted(call.requester(), resource))
    }
}

impl Call {
    fn requester(&self) -> Requester<'_> {
        Requester { user: &self.user, host: self.peer.ip() }
    }
}
