//! Builds LeaderAndIsr, UpdateMetadata and StopReplica requests from the state machine's messages.

use kafka_protocol::messages::leader_and_isr_request::{
    LeaderAndIsrLiveLeader, LeaderAndIsrPartitionState, LeaderAndIsrTopicState,
};
use kafka_protocol::messages::stop_replica_request::{
    StopReplicaPartitionState, StopReplicaTopicState, StopReplicaTopicV1,
};
use kafka_protocol::messages::update_metadata_request::{
    UpdateMetadataBroker, UpdateMetadataEndpoint, UpdateMetadataPartitionState,
    UpdateMetadataTopicState,
};
use kafka_protocol::messages::{LeaderAndIsrRequest, StopReplicaRequest, UpdateMetadataRequest};
use zurau_wire::config::Settings;
use zurau_wire::ids::{
    BrokerEpoch, BrokerId, BrokerInfo, ControllerEpoch, Endpoint, LeaderEpoch, TopicId,
};
use zurau_wire::protocol::{InterBrokerVersion, Request, Wire, by_topic, since, text};

use super::machine::{LeaderAndIsrEntry, Metadata, PartitionMetadata, StoppedReplica};
use super::tagged_fields;

/// The leader that UpdateMetadata names for a partition that is being deleted.
const LEADER_DURING_DELETE: BrokerId = BrokerId(-2);
/// The leader epoch with which StopReplica applies whatever epoch the broker knows.
const ANY_LEADER_EPOCH: LeaderEpoch = LeaderEpoch(-2);

/// The version at which one broker sends `R` to another.
pub fn inter_broker_version<R: Request>(settings: &Settings) -> i16 {
    InterBrokerVersion::of(settings).version_of::<R>()
}

/// The first fields of every control request, by which a broker recognises a stale one.
#[derive(Clone, Copy, Debug)]
pub struct ControlHeader {
    pub controller: BrokerId,
    pub controller_epoch: ControllerEpoch,
    pub broker_epoch: BrokerEpoch,
}

impl ControlHeader {
    /// `listener` is the one through which followers reach the `leaders`.
    pub fn leader_and_isr(
        self,
        version: i16,
        entries: &[LeaderAndIsrEntry],
        leaders: &[BrokerInfo],
        listener: &str,
    ) -> LeaderAndIsrRequest {
        let topics = by_topic(entries.iter().map(|entry| (&entry.partition, entry)));
        let topics = topics.map(|(topic, entries)| {
            let states = entries.iter().map(|entry| leader_and_isr_state(version, entry));
            LeaderAndIsrTopicState::default()
                .with_topic_name(topic)
                .with_topic_id(TopicId::or_nil(entries[0].topic_id))
                .with_partition_states(states.collect())
        });
        let leaders = leaders.iter().filter_map(|leader| {
            let address = leader.address(listener)?;
            let live = LeaderAndIsrLiveLeader::default().with_broker_id(leader.id.wire());
            Some(live.with_host_name(text(&address.host)).with_port(address.port.into()))
        });
        LeaderAndIsrRequest::default()
            .with_controller_id(self.controller.wire())
            .with_controller_epoch(self.controller_epoch.0)
            .with_broker_epoch(self.broker_epoch.0)
            .with_topic_states(topics.collect())
            .with_live_leaders(leaders.collect())
    }

    pub fn update_metadata(self, metadata: &Metadata) -> UpdateMetadataRequest {
        let topics = by_topic(metadata.partitions.iter().map(|it| (&it.partition, it)));
        let topics = topics.map(|(topic, partitions)| {
            UpdateMetadataTopicState::default()
                .with_topic_name(topic)
                .with_topic_id(TopicId::or_nil(partitions.last().and_then(|it| it.topic_id)))
                .with_partition_states(partitions.into_iter().map(metadata_state).collect())
        });
        let brokers = metadata.brokers.iter().map(|broker| {
            UpdateMetadataBroker::default()
                .with_id(broker.id.wire())
                .with_endpoints(broker.endpoints.iter().map(endpoint).collect())
                .with_rack(broker.rack.as_ref().map(text))
        });
        UpdateMetadataRequest::default()
            .with_controller_id(self.controller.wire())
            .with_controller_epoch(self.controller_epoch.0)
            .with_broker_epoch(self.broker_epoch.0)
            .with_topic_states(topics.collect())
            .with_live_brokers(brokers.collect())
    }

    pub fn stop_replica(
        self,
        version: i16,
        partitions: &[StoppedReplica],
        delete: bool,
    ) -> StopReplicaRequest {
        let request = StopReplicaRequest::default()
            .with_controller_id(self.controller.wire())
            .with_controller_epoch(self.controller_epoch.0)
            .with_broker_epoch(self.broker_epoch.0);
        if version < since::STOP_REPLICA_LEADER_EPOCHS {
            let topics = by_topic(partitions.iter().map(|(id, _)| (id, id.partition)));
            let topics = topics.map(|(topic, partitions)| {
                StopReplicaTopicV1::default().with_name(topic).with_partition_indexes(partitions)
            });
            return request.with_delete_partitions(delete).with_topics(topics.collect());
        }
        let states = partitions.iter().map(|(id, leader_epoch)| {
            let state = StopReplicaPartitionState::default()
                .with_partition_index(id.partition)
                .with_leader_epoch(leader_epoch.unwrap_or(ANY_LEADER_EPOCH).0)
                .with_delete_partition(delete);
            (id, state)
        });
        let topics = by_topic(states).map(|(topic, states)| {
            StopReplicaTopicState::default().with_topic_name(topic).with_partition_states(states)
        });
        request.with_topic_states(topics.collect())
    }
}

fn leader_and_isr_state(version: i16, entry: &LeaderAndIsrEntry) -> LeaderAndIsrPartitionState {
    let LeaderAndIsrEntry { partition, assignment, state, is_new, is_chosen, .. } = entry;
    let is_recovering =
        state.value.is_recovering && version >= since::LEADER_AND_ISR_RECOVERY_STATE;
    LeaderAndIsrPartitionState::default()
        .with_partition_index(partition.partition)
        .with_controller_epoch(state.value.controller_epoch.0)
        .with_leader(state.value.leader.unwrap_or(BrokerId::NONE).wire())
        .with_leader_epoch(state.value.leader_epoch.0)
        .with_isr(state.value.isr.wire())
        .with_partition_epoch(state.version.0)
        .with_replicas(assignment.replicas.wire())
        .with_adding_replicas(assignment.adding.wire())
        .with_removing_replicas(assignment.removing.wire())
        .with_is_new(*is_new)
        .with_leader_recovery_state(is_recovering.into())
        .with_unknown_tagged_fields(tagged_fields::with_chosen(*is_chosen))
}

fn metadata_state(metadata: &PartitionMetadata) -> UpdateMetadataPartitionState {
    let state = &metadata.state.value;
    let common = UpdateMetadataPartitionState::default()
        .with_partition_index(metadata.partition.partition)
        .with_controller_epoch(state.controller_epoch.0)
        .with_isr(state.isr.wire())
        .with_replicas(metadata.replicas.wire())
        .with_offline_replicas(metadata.offline_replicas.wire());
    if metadata.deleted {
        return common.with_leader(LEADER_DURING_DELETE.wire());
    }
    common
        .with_leader(state.leader.unwrap_or(BrokerId::NONE).wire())
        .with_leader_epoch(state.leader_epoch.0)
        .with_zk_version(metadata.state.version.0)
}

fn endpoint(Endpoint { listener, protocol, address }: &Endpoint) -> UpdateMetadataEndpoint {
    UpdateMetadataEndpoint::default()
        .with_port(address.port.into())
        .with_host(text(&address.host))
        .with_listener(text(listener))
        .with_security_protocol(*protocol as i16)
}

#[cfg(test)]
mod tests;
