//! What a broker says about the cluster's brokers and topics, and how to ask for it.

use std::collections::BTreeMap;

use itertools::Itertools;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};
use serde::Serialize;
use zurau_wire::ids::{Address, BrokerId, LeaderEpoch, TopicName, TopicPartition};
use zurau_wire::protocol::{self, ErrorCode, Wire};

/// One broker's view of the cluster.
#[derive(Clone, Debug)]
pub struct Metadata {
    pub cluster_id: Option<String>,
    pub controller: Option<BrokerId>,
    pub brokers: BTreeMap<BrokerId, LiveBroker>,
    /// A topic's partitions are in order.
    pub topics: BTreeMap<TopicName, Result<Vec<PartitionMetadata>, ErrorCode>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LiveBroker {
    pub address: Address,
    pub rack: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PartitionMetadata {
    pub partition: i32,
    pub leader: Option<BrokerId>,
    pub leader_epoch: Option<LeaderEpoch>,
    pub replicas: Vec<BrokerId>,
    pub isr: Vec<BrokerId>,
    pub offline_replicas: Vec<BrokerId>,
}

/// Which topics to ask about.
#[derive(Clone, Copy)]
pub enum Topics<'a> {
    All,
    Named(&'a [TopicName]),
    /// Those that do not exist are created, if the broker allows that.
    CreatedIfMissing(&'a [TopicName]),
}

impl Topics<'_> {
    pub(crate) fn request(self) -> MetadataRequest {
        let named = |name: &TopicName| MetadataRequestTopic::default().with_name(Some(name.wire()));
        MetadataRequest::default()
            .with_allow_auto_topic_creation(matches!(self, Self::CreatedIfMissing(_)))
            .with_topics(match self {
                Self::All => None,
                Self::Named(names) | Self::CreatedIfMissing(names) => {
                    Some(names.iter().map(named).collect())
                }
            })
    }
}

impl Metadata {
    pub fn partitions(&self, topic: &TopicName) -> Result<&[PartitionMetadata], ErrorCode> {
        let found = self.topics.get(topic).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        found.as_deref().map_err(|&code| code)
    }

    pub fn partition(&self, partition: &TopicPartition) -> Result<&PartitionMetadata, ErrorCode> {
        let partitions = self.partitions(&partition.topic)?;
        let found = partitions.binary_search_by_key(&partition.partition, |one| one.partition);
        found.map(|index| &partitions[index]).map_err(|_| ErrorCode::UnknownTopicOrPartition)
    }

    pub fn leader(&self, partition: &TopicPartition) -> Result<BrokerId, ErrorCode> {
        self.partition(partition)?.leader.ok_or(ErrorCode::LeaderNotAvailable)
    }
}

impl From<MetadataResponse> for Metadata {
    fn from(response: MetadataResponse) -> Self {
        let brokers = response.brokers.iter().map(|broker| {
            let rack = broker.rack.as_deref().map(str::to_owned);
            let address = address(&broker.host, broker.port);
            (BrokerId(broker.node_id.0), LiveBroker { address, rack })
        });
        let topics = response.topics.iter().filter_map(|topic| {
            let partitions = topic.partitions.iter().map(PartitionMetadata::from);
            let partitions = partitions.sorted_by_key(|one| one.partition).collect();
            let name = TopicName::new(topic.name.as_ref()?).ok()?;
            Some((name, protocol::outcome(topic.error_code).map(|()| partitions)))
        });
        Self {
            cluster_id: response.cluster_id.as_deref().map(str::to_owned),
            controller: BrokerId::known(response.controller_id.0),
            brokers: brokers.collect(),
            topics: topics.collect(),
        }
    }
}

impl From<&MetadataResponsePartition> for PartitionMetadata {
    fn from(partition: &MetadataResponsePartition) -> Self {
        Self {
            partition: partition.partition_index,
            leader: BrokerId::known(partition.leader_id.0),
            leader_epoch: LeaderEpoch::known(partition.leader_epoch),
            replicas: protocol::broker_ids(&partition.replica_nodes),
            isr: protocol::broker_ids(&partition.isr_nodes),
            offline_replicas: protocol::broker_ids(&partition.offline_replicas),
        }
    }
}

pub(super) fn address(host: &str, port: i32) -> Address {
    Address { host: host.to_owned(), port: port.try_into().unwrap_or(0) }
}
