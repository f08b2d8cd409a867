//! The controller's requests to a broker: LeaderAndIsr, StopReplica and UpdateMetadata.

use kafka_protocol::messages::leader_and_isr_request::LeaderAndIsrPartitionState;
use kafka_protocol::messages::leader_and_isr_response::LeaderAndIsrPartitionError;
use kafka_protocol::messages::stop_replica_response::StopReplicaPartitionError;
use kafka_protocol::messages::update_metadata_request::{
    UpdateMetadataBroker, UpdateMetadataPartitionState,
};
use kafka_protocol::messages::{
    LeaderAndIsrRequest, LeaderAndIsrResponse, StopReplicaRequest, StopReplicaResponse,
    UpdateMetadataRequest, UpdateMetadataResponse,
};
use zurau_wire::ids::{
    Address, BrokerEpoch, BrokerId, BrokerInfo, ControllerEpoch, Endpoint, LeaderEpoch,
    SecurityProtocol, TopicName, TopicPartition, ZkVersion,
};
use zurau_wire::protocol::{ErrorCode, Wire, broker_ids, code};
use zurau_wire::security::acl::{Operation, Resource};

use crate::controller::tagged_fields;
use crate::replication::{
    LeaderAndIsr, LeaderAndIsrOutcome, LeaderAndIsrPartition, MetadataUpdate, PartitionMetadata,
    RequestOrigin,
};
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(LeaderAndIsrRequest => leader_and_isr),
    route!(StopReplicaRequest => stop_replica),
    route!(UpdateMetadataRequest => update_metadata),
];

/// The leader that UpdateMetadata gives for a partition of a topic that is being deleted.
const BEING_DELETED: i32 = -2;

fn origin(call: &Call, controller_epoch: i32, broker_epoch: i64) -> RequestOrigin {
    let broker_epoch = BrokerEpoch::known(broker_epoch);
    RequestOrigin {
        controller_epoch: ControllerEpoch(controller_epoch),
        broker_epoch,
        connected_at: call.connected_at,
    }
}

fn partition_id(topic: &str, index: i32) -> Result<TopicPartition, ErrorCode> {
    let topic = TopicName::new(topic).map_err(|_| ErrorCode::InvalidTopicException)?;
    if index < 0 { Err(ErrorCode::InvalidRequest) } else { Ok(topic.partition(index)) }
}

fn address(host: &str, port: i32) -> Option<Address> {
    Some(Address { host: host.to_owned(), port: port.try_into().ok()? })
}

async fn leader_and_isr(
    broker: &Broker,
    call: &Call,
    request: LeaderAndIsrRequest,
) -> LeaderAndIsrResponse {
    let errors = apply_leader_and_isr(broker, call, request).await;
    (LeaderAndIsrResponse::default().with_error_code(code(&errors)))
        .with_partition_errors(errors.unwrap_or_default())
}

async fn apply_leader_and_isr(
    broker: &Broker,
    call: &Call,
    request: LeaderAndIsrRequest,
) -> Result<Vec<LeaderAndIsrPartitionError>, ErrorCode> {
    broker.authorize(call, Operation::ClusterAction, Resource::Cluster)?;

    let ungrouped = request.ungrouped_partition_states.iter().map(|it| (&it.topic_name, it));
    let grouped = (request.topic_states.iter())
        .flat_map(|topic| topic.partition_states.iter().map(|it| (&topic.topic_name, it)));
    let partitions = ungrouped.chain(grouped).map(|(topic, state)| partition_state(topic, state));
    let partitions = partitions.collect::<Result<Vec<_>, _>>()?;
    let leaders = (request.live_leaders.iter())
        .filter_map(|it| Some((BrokerId(it.broker_id.0), address(&it.host_name, it.port)?)))
        .collect();

    let origin = origin(call, request.controller_epoch, request.broker_epoch);
    let own_epoch = broker.controller.broker_epoch();
    let outcomes = broker.replicas.leader_and_isr(origin, own_epoch, &partitions, &leaders).await?;
    let errors = partitions.iter().zip(outcomes).map(
        |(LeaderAndIsrPartition { partition, .. }, LeaderAndIsrOutcome { outcome, report })| {
            LeaderAndIsrPartitionError::default()
                .with_topic_name(partition.topic.wire())
                .with_partition_index(partition.partition)
                .with_error_code(code(&outcome))
                .with_unknown_tagged_fields(tagged_fields::with_report(report))
        },
    );
    Ok(errors.collect())
}

fn partition_state(
    topic: &str,
    state: &LeaderAndIsrPartitionState,
) -> Result<LeaderAndIsrPartition, ErrorCode> {
    let leader_and_isr = LeaderAndIsr {
        leader: BrokerId::known(state.leader.0),
        epoch: LeaderEpoch(state.leader_epoch),
        controller_epoch: ControllerEpoch(state.controller_epoch),
        replicas: broker_ids(&state.replicas),
        adding: broker_ids(&state.adding_replicas),
        removing: broker_ids(&state.removing_replicas),
        isr: broker_ids(&state.isr),
        version: ZkVersion(state.partition_epoch),
        is_chosen: tagged_fields::is_chosen(&state.unknown_tagged_fields),
    };
    let partition = partition_id(topic, state.partition_index)?;
    Ok(LeaderAndIsrPartition { partition, state: leader_and_isr, is_new: state.is_new })
}

async fn stop_replica(
    broker: &Broker,
    call: &Call,
    request: StopReplicaRequest,
) -> StopReplicaResponse {
    let errors = stop(broker, call, request).await;
    (StopReplicaResponse::default().with_error_code(code(&errors)))
        .with_partition_errors(errors.unwrap_or_default())
}

async fn stop(
    broker: &Broker,
    call: &Call,
    request: StopReplicaRequest,
) -> Result<Vec<StopReplicaPartitionError>, ErrorCode> {
    broker.authorize(call, Operation::ClusterAction, Resource::Cluster)?;

    let ungrouped =
        request.ungrouped_partitions.iter().map(|it| (&it.topic_name, it.partition_index));
    let grouped = (request.topics.iter())
        .flat_map(|topic| topic.partition_indexes.iter().map(|&index| (&topic.name, index)));
    let ids = ungrouped.chain(grouped).map(|(topic, index)| partition_id(topic, index));
    let ids = ids.collect::<Result<Vec<_>, _>>()?;

    let origin = origin(call, request.controller_epoch, request.broker_epoch);
    let (own_epoch, delete) = (broker.controller.broker_epoch(), request.delete_partitions);
    let outcomes = broker.replicas.stop_replica(origin, own_epoch, &ids, delete).await?;
    let errors = ids.iter().zip(outcomes).map(|(id, outcome)| {
        StopReplicaPartitionError::default()
            .with_topic_name(id.topic.wire())
            .with_partition_index(id.partition)
            .with_error_code(code(&outcome))
    });
    Ok(errors.collect())
}

async fn update_metadata(
    broker: &Broker,
    call: &Call,
    request: UpdateMetadataRequest,
) -> UpdateMetadataResponse {
    UpdateMetadataResponse::default().with_error_code(code(&update(broker, call, request).await))
}

async fn update(
    broker: &Broker,
    call: &Call,
    request: UpdateMetadataRequest,
) -> Result<(), ErrorCode> {
    broker.authorize(call, Operation::ClusterAction, Resource::Cluster)?;

    let ungrouped = request.ungrouped_partition_states.iter().map(|it| (&it.topic_name, it));
    let grouped = (request.topic_states.iter())
        .flat_map(|topic| topic.partition_states.iter().map(|it| (&topic.topic_name, it)));
    let partitions = ungrouped.chain(grouped).map(|(topic, state)| {
        Ok((partition_id(topic, state.partition_index)?, partition_metadata(state)))
    });
    let update = MetadataUpdate {
        controller: BrokerId::known(request.controller_id.0),
        brokers: request.live_brokers.iter().map(broker_info).collect(),
        partitions: partitions.collect::<Result<_, _>>()?,
    };
    let origin = origin(call, request.controller_epoch, request.broker_epoch);
    let announced = update.partitions.iter();
    let announced = announced.map(|(id, it)| (id, it.as_ref().map(|it| &it.replicas[..])));
    broker.zookeeper.note_announced(announced);
    broker.replicas.update_metadata(origin, broker.controller.broker_epoch(), update).await
}

fn partition_metadata(state: &UpdateMetadataPartitionState) -> Option<PartitionMetadata> {
    (state.leader.0 != BEING_DELETED).then(|| PartitionMetadata {
        leader: BrokerId::known(state.leader.0),
        leader_epoch: LeaderEpoch(state.leader_epoch),
        replicas: broker_ids(&state.replicas),
        isr: broker_ids(&state.isr),
        offline_replicas: broker_ids(&state.offline_replicas),
    })
}

/// Before v3 a listener is named after its protocol, and v0 has a single one in plain text.
fn broker_info(broker: &UpdateMetadataBroker) -> BrokerInfo {
    let only = (&broker.v0_host, broker.v0_port, "", SecurityProtocol::Plaintext as i16);
    let listed = (broker.endpoints.iter())
        .map(|it| (&it.host, it.port, it.listener.as_str(), it.security_protocol));
    let endpoints = listed.chain(broker.endpoints.is_empty().then_some(only));
    let endpoints = endpoints.filter_map(|(host, port, listener, protocol)| {
        let protocol = *SecurityProtocol::ALL.get(usize::try_from(protocol).ok()?)?;
        let listener = if listener.is_empty() { protocol.name() } else { listener };
        Some(Endpoint { listener: listener.to_owned(), protocol, address: address(host, port)? })
    });
    BrokerInfo {
        id: BrokerId(broker.id.0),
        endpoints: endpoints.collect(),
        rack: broker.rack.as_ref().map(|rack| rack.to_string()),
    }
}
