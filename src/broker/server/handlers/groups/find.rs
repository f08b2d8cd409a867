//! FindCoordinator, which also creates the internal topics on their first use.

use itertools::Itertools;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use zurau_wire::ids::{Address, BrokerId, TopicName};
use zurau_wire::protocol::{ErrorCode, StrBytes, Wire, text};
use zurau_wire::security::acl::{Operation, Resource};

use crate::coordinator::coordinator_partition;
use crate::server::handlers::topics::auto_create;
use crate::server::{Broker, Call};

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const SHARE: i8 = 2;

pub async fn find_coordinator(
    broker: &Broker,
    call: &Call,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let mut lookup = Lookup { broker, call, key_type: request.key_type, creation: None };
    if call.version < 4 {
        let found = lookup.answer(request.key).await;
        return FindCoordinatorResponse::default()
            .with_error_code(found.error_code)
            .with_error_message(found.error_message.filter(|message| !message.is_empty()))
            .with_node_id(found.node_id)
            .with_host(found.host)
            .with_port(found.port);
    }
    let mut coordinators = Vec::new();
    for key in request.coordinator_keys.into_iter().unique() {
        coordinators.push(lookup.answer(key).await);
    }
    FindCoordinatorResponse::default().with_coordinators(coordinators)
}

/// What the keys of one request share.
struct Lookup<'a> {
    broker: &'a Broker,
    call: &'a Call,
    key_type: i8,
    /// The result of creating the internal topic, which is tried once for all keys.
    creation: Option<ErrorCode>,
}

impl Lookup<'_> {
    async fn answer(&mut self, key: StrBytes) -> Coordinator {
        let found = self.find(&key).await;
        let answer = Coordinator::default().with_key(key);
        match found {
            Ok((id, Address { host, port })) => {
                answer.with_node_id(id.wire()).with_host(text(host)).with_port(port.into())
            }
            Err((error, message)) => (answer.with_error_code(error.code()))
                .with_error_message(Some(text(message)))
                .with_node_id(BrokerId::NONE.wire())
                .with_port(-1),
        }
    }

    async fn find(&mut self, key: &str) -> Result<(BrokerId, Address), (ErrorCode, String)> {
        let Self { broker, call, .. } = *self;
        let unavailable = |message| (ErrorCode::CoordinatorNotAvailable, message);
        let (resource, topic, replication) = match self.key_type {
            GROUP => (
                Resource::Group(key),
                TopicName::consumer_offsets(),
                "offsets.topic.replication.factor",
            ),
            TRANSACTION => (
                Resource::TransactionalId(key),
                TopicName::transaction_state(),
                "transaction.state.log.replication.factor",
            ),
            SHARE if call.version >= 6 => {
                let allowed = broker.authorize(call, Operation::ClusterAction, Resource::Cluster);
                let code = allowed.err().unwrap_or(ErrorCode::CoordinatorNotAvailable);
                return Err((code, "Share groups need KRaft".to_owned()));
            }
            other => {
                return Err((
                    ErrorCode::InvalidRequest,
                    format!("Unknown coordinator type {other}"),
                ));
            }
        };
        let denied = |code| (code, format!("Not authorized to describe {resource}"));
        broker.authorize(call, Operation::Describe, resource).map_err(denied)?;
        let Some(partition) = coordinator_partition(&broker.metadata.view(), &topic, key) else {
            if self.creation.is_none() {
                self.creation = Some(auto_create(broker, &topic).await);
            }
            return Err(unavailable(match self.creation {
                Some(ErrorCode::InvalidReplicationFactor) => {
                    format!("{topic} cannot be created with fewer live brokers than {replication}")
                }
                _ => format!("{topic} is being created"),
            }));
        };
        let view = broker.metadata.view();
        let leader =
            view.leader(&partition, &call.listener).map(|(id, address)| (id, address.clone()));
        leader.ok_or_else(|| unavailable(format!("{partition} has no leader")))
    }
}
