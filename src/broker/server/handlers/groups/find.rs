//! FindCoordinator, which also creates the internal topics on their first use.

use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use zurau_wire::ids::{Address, BrokerId, TopicName};
use zurau_wire::protocol::{ErrorCode, Wire, text};
use zurau_wire::security::acl::{Operation, Resource};

use crate::coordinator::coordinator_partition;
use crate::server::handlers::topics::auto_create;
use crate::server::{Broker, Call};

pub async fn find_coordinator(
    broker: &Broker,
    call: &Call,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let response = FindCoordinatorResponse::default();
    match find(broker, call, &request).await {
        Ok((id, Address { host, port })) => (response.with_error_message(None))
            .with_node_id(id.wire())
            .with_host(text(host))
            .with_port(port.into()),
        Err((error, message)) => (response.with_error_code(error.code()))
            .with_error_message(Some(text(message)))
            .with_node_id(BrokerId::NONE.wire())
            .with_port(-1),
    }
}

async fn find(
    broker: &Broker,
    call: &Call,
    request: &FindCoordinatorRequest,
) -> Result<(BrokerId, Address), (ErrorCode, String)> {
    let unavailable = |message| (ErrorCode::CoordinatorNotAvailable, message);
    let (resource, topic, replication) = match request.key_type {
        0 => (
            Resource::Group(&request.key),
            TopicName::consumer_offsets(),
            "offsets.topic.replication.factor",
        ),
        1 => (
            Resource::TransactionalId(&request.key),
            TopicName::transaction_state(),
            "transaction.state.log.replication.factor",
        ),
        other => {
            return Err((ErrorCode::InvalidRequest, format!("Unknown coordinator type {other}")));
        }
    };
    let denied = |code| (code, format!("Not authorized to describe {resource}"));
    broker.authorize(call, Operation::Describe, resource).map_err(denied)?;
    let Some(partition) = coordinator_partition(&broker.metadata.view(), &topic, &request.key)
    else {
        return Err(unavailable(match auto_create(broker, &topic).await {
            ErrorCode::InvalidReplicationFactor => {
                format!("{topic} cannot be created with fewer live brokers than {replication}")
            }
            _ => format!("{topic} is being created"),
        }));
    };
    let view = broker.metadata.view();
    let leader = view.leader(&partition, &call.listener).map(|(id, address)| (id, address.clone()));
    leader.ok_or_else(|| unavailable(format!("{partition} has no leader")))
}
