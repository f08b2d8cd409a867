//! The controller's requests to a broker: LeaderAndIsr, StopReplica and UpdateMetadata.

use indexmap::IndexMap;
use kafka_protocol::messages::leader_and_isr_request::LeaderAndIsrPartitionState;
use kafka_protocol::messages::leader_and_isr_response::{
    LeaderAndIsrPartitionError, LeaderAndIsrTopicError,
};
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
    SecurityProtocol, TopicId, TopicName, TopicPartition, ZkVersion,
};
use zurau_wire::protocol::{ErrorCode, Wire, broker_ids, code, since};
use zurau_wire::security::acl::{Operation, Resource};

use crate::controller::tagged_fields;
use crate::replication::{
    LeaderAndIsr, LeaderAndIsrOutcome, LeaderAndIsrPartition, MetadataUpdate, PartitionMetadata,
    RequestOrigin, StopReplicaPartition,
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

/// A KRaft controller sends these requests while it takes a cluster over from ZooKeeper. A broker
/// that obeyed would go on to trust znodes that no longer decide anything.
fn authorize(broker: &Broker, call: &Call, is_from_kraft: bool) -> Result<(), ErrorCode> {
    broker.authorize(call, Operation::ClusterAction, Resource::Cluster)?;
    if is_from_kraft {
        tracing::warn!("ignored a request from a KRaft controller: zurau cannot migrate to KRaft");
        return Err(ErrorCode::InvalidRequest);
    }
    Ok(())
}

fn origin(call: &Call, controller_epoch: i32, broker_epoch: i64) -> RequestOrigin {
    let broker_epoch = BrokerEpoch::known(broker_epoch);
    RequestOrigin {
        controller_epoch: ControllerEpoch(controller_epoch),
        broker_epoch,
        connected_at: call.connected_at,
    }
}

/// Checks the names in a request. A topic's partitions follow each other, and so share its name.
#[derive(Default)]
struct PartitionIds(Option<TopicName>);

impl PartitionIds {
    fn of(&mut self, topic: &str, index: i32) -> Result<TopicPartition, ErrorCode> {
        let topic = match &self.0 {
            Some(last) if last.as_str() == topic => last,
            _ => self.0.insert(TopicName::new(topic).or(Err(ErrorCode::InvalidTopicException))?),
        };
        if index < 0 { Err(ErrorCode::InvalidRequest) } else { Ok(topic.partition(index)) }
    }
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
    let response = LeaderAndIsrResponse::default().with_error_code(code(&errors));
    let errors = errors.unwrap_or_default().into_iter();
    if call.version < since::LEADER_AND_ISR_TOPIC_IDS {
        return response.with_partition_errors(errors.map(|(_, error)| error).collect());
    }
    let mut topics = IndexMap::<_, Vec<_>>::new();
    errors.for_each(|(id, error)| topics.entry(id).or_default().push(error));
    let topics = topics.into_iter().map(|(id, errors)| {
        (LeaderAndIsrTopicError::default().with_topic_id(TopicId::or_nil(id)))
            .with_partition_errors(errors)
    });
    response.with_topics(topics.collect())
}

async fn apply_leader_and_isr(
    broker: &Broker,
    call: &Call,
    request: LeaderAndIsrRequest,
) -> Result<Vec<(Option<TopicId>, LeaderAndIsrPartitionError)>, ErrorCode> {
    authorize(broker, call, request.is_k_raft_controller)?;

    let ungrouped = request.ungrouped_partition_states.iter().map(|it| (&it.topic_name, None, it));
    let grouped = request.topic_states.iter().flat_map(|topic| {
        let id = TopicId::known(topic.topic_id);
        topic.partition_states.iter().map(move |it| (&topic.topic_name, id, it))
    });
    let mut ids = PartitionIds::default();
    let partitions = ungrouped.chain(grouped).map(|(topic, topic_id, state)| {
        Ok(partition_state(ids.of(topic, state.partition_index)?, topic_id, state))
    });
    let partitions = partitions.collect::<Result<Vec<_>, ErrorCode>>()?;
    let leaders = (request.live_leaders.iter())
        .filter_map(|it| Some((BrokerId(it.broker_id.0), address(&it.host_name, it.port)?)))
        .collect();

    let origin = origin(call, request.controller_epoch, request.broker_epoch);
    let own_epoch = broker.controller.broker_epoch();
    let outcomes = broker.replicas.leader_and_isr(origin, own_epoch, &partitions, &leaders).await?;
    let errors = partitions.iter().zip(outcomes).map(|(given, outcome)| {
        let LeaderAndIsrOutcome { outcome, report } = outcome;
        let error = LeaderAndIsrPartitionError::default()
            .with_topic_name(given.partition.topic.wire())
            .with_partition_index(given.partition.partition)
            .with_error_code(code(&outcome))
            .with_unknown_tagged_fields(tagged_fields::with_report(report));
        (given.topic_id, error)
    });
    Ok(errors.collect())
}

/// The leader recovery state is not read. It marks a leader from an unclean election, which has
/// nothing to recover, and which says so with its next ISR change.
fn partition_state(
    partition: TopicPartition,
    topic_id: Option<TopicId>,
    state: &LeaderAndIsrPartitionState,
) -> LeaderAndIsrPartition {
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
    LeaderAndIsrPartition { partition, topic_id, state: leader_and_isr, is_new: state.is_new }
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
    authorize(broker, call, request.is_k_raft_controller)?;

    let ungrouped =
        request.ungrouped_partitions.iter().map(|it| (&it.topic_name, it.partition_index));
    let grouped = (request.topics.iter())
        .flat_map(|topic| topic.partition_indexes.iter().map(|&index| (&topic.name, index)));
    let without_epochs = (ungrouped.chain(grouped))
        .map(|(topic, index)| (topic, index, None, request.delete_partitions));
    // The partitions of a topic that is being deleted have the epoch -2.
    let with_epochs = request.topic_states.iter().flat_map(|topic| {
        topic.partition_states.iter().map(|it| {
            let epoch = LeaderEpoch::known(it.leader_epoch);
            (&topic.topic_name, it.partition_index, epoch, it.delete_partition)
        })
    });
    let mut ids = PartitionIds::default();
    let partitions =
        without_epochs.chain(with_epochs).map(|(topic, index, leader_epoch, delete)| {
            Ok(StopReplicaPartition { partition: ids.of(topic, index)?, leader_epoch, delete })
        });
    let partitions = partitions.collect::<Result<Vec<_>, ErrorCode>>()?;

    let origin = origin(call, request.controller_epoch, request.broker_epoch);
    let own_epoch = broker.controller.broker_epoch();
    let outcomes = broker.replicas.stop_replica(origin, own_epoch, &partitions).await?;
    let errors = partitions.iter().map(|it| &it.partition).zip(outcomes).map(|(id, outcome)| {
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
    authorize(broker, call, request.is_k_raft_controller)?;

    let ungrouped = request.ungrouped_partition_states.iter().map(|it| (&it.topic_name, None, it));
    let grouped = request.topic_states.iter().flat_map(|topic| {
        let id = TopicId::known(topic.topic_id);
        topic.partition_states.iter().map(move |it| (&topic.topic_name, id, it))
    });
    let mut ids = PartitionIds::default();
    let partitions = ungrouped.chain(grouped).map(|(topic, topic_id, state)| {
        Ok((ids.of(topic, state.partition_index)?, partition_metadata(topic_id, state)))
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

fn partition_metadata(
    topic_id: Option<TopicId>,
    state: &UpdateMetadataPartitionState,
) -> Option<PartitionMetadata> {
    (state.leader.0 != BEING_DELETED).then(|| PartitionMetadata {
        topic_id,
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
