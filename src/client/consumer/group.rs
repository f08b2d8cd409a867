//! A consumer group as its coordinator keeps it: its offsets, its members, and their removal.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use futures_util::future::try_join_all;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest, OffsetCommitRequest,
    OffsetDeleteRequest, OffsetFetchRequest, OffsetFetchResponse,
};
use serde::Serialize;
use zurau_wire::ids::{Address, BrokerId, Generation, Offset, TopicPartition};
use zurau_wire::protocol::{self, ErrorCode, StrBytes, by_topic};

use super::consumer_protocol::{self, PROTOCOL_TYPE};
use crate::admin::PerPartition;
use crate::cluster::{Cluster, ClusterError, Topics};
use crate::coordinator::{Coordinator, first_error};
use crate::flatten;

/// The first version of OffsetFetch with `require_stable`.
const REQUIRE_STABLE_VERSION: i16 = 7;

/// For each partition, the offset of the next record to read.
pub type Offsets = BTreeMap<TopicPartition, Offset>;

/// A member's identity in one generation of its group, as sent with heartbeats and commits.
#[derive(Clone, Debug)]
pub(super) struct ConsumerGroupMetadata {
    pub generation: Generation,
    pub member_id: StrBytes,
    pub instance_id: Option<StrBytes>,
}

impl ConsumerGroupMetadata {
    /// The identity of a client outside the group, which may commit only while the group is empty.
    pub fn non_member() -> Self {
        Self { generation: Generation::NONE, member_id: StrBytes::default(), instance_id: None }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct GroupDescription {
    /// `Dead` for a group that does not exist.
    pub state: String,
    pub assignor: String,
    pub coordinator: BrokerId,
    pub coordinator_address: Address,
    pub members: Vec<MemberDescription>,
}

#[derive(Clone, Debug, Serialize)]
pub struct MemberDescription {
    pub member_id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    pub assignment: BTreeSet<TopicPartition>,
}

#[derive(Clone, Debug, Serialize)]
pub struct GroupListing {
    pub group: String,
    #[serde(rename = "type")]
    pub group_type: &'static str,
    pub state: String,
}

/// The ids of all consumer groups, and of those that only commit offsets.
pub async fn list_groups(cluster: &Cluster) -> Result<BTreeSet<String>, ClusterError> {
    Ok(listed_groups(cluster).await?.map(|group| group.group_id.to_string()).collect())
}

/// The groups of [`list_groups`] with their types and states, in the order of their ids.
pub async fn list_group_states(cluster: &Cluster) -> Result<Vec<GroupListing>, ClusterError> {
    let mut listings = BTreeMap::new();
    for listed in listed_groups(cluster).await? {
        let group = listed.group_id.to_string();
        // Brokers list states from Kafka 2.6 on, and types from 3.8 on.
        let state = match listed.group_state.as_str() {
            "" => Group::new(cluster, &group).describe().await?.state,
            state => state.to_owned(),
        };
        let is_consumer = listed.group_type.eq_ignore_ascii_case("consumer");
        let group_type = if is_consumer { "Consumer" } else { "Classic" };
        listings.insert(group.clone(), GroupListing { group, group_type, state });
    }
    Ok(listings.into_values().collect())
}

async fn listed_groups(
    cluster: &Cluster,
) -> Result<impl Iterator<Item = ListedGroup>, ClusterError> {
    let list_at = async |broker| {
        let response = cluster.call(broker, &ListGroupsRequest::default()).await?;
        protocol::outcome(response.error_code)?;
        Ok::<_, ClusterError>(response.groups)
    };
    let list_all = || async {
        let brokers = cluster.metadata(Topics::Named(&[])).await?.brokers;
        try_join_all(brokers.into_keys().map(&list_at)).await
    };
    let groups = cluster.retry(list_all).await?.into_iter().flatten();
    Ok(groups.filter(|group| ["", PROTOCOL_TYPE].contains(&group.protocol_type.as_str())))
}

pub struct Group(Coordinator);

impl Group {
    pub fn new(cluster: &Cluster, id: &str) -> Self {
        Self(Coordinator::of_group(cluster.clone(), id, cluster.options().timeout))
    }

    pub async fn describe(&mut self) -> Result<GroupDescription, ClusterError> {
        let request = DescribeGroupsRequest::default().with_groups(vec![self.0.id()]);
        let response = self.0.call(&request, |response| {
            first_error(response.groups.iter().map(|group| group.error_code))
        });
        let group = response.await?.groups.pop().ok_or(ErrorCode::GroupIdNotFound)?;
        let members = group.members.iter().map(|member| {
            let assignment = consumer_protocol::read_assignment(&member.member_assignment).ok();
            let assignment = assignment.filter(|_| group.protocol_type.as_str() == PROTOCOL_TYPE);
            MemberDescription {
                member_id: member.member_id.to_string(),
                instance_id: member.group_instance_id.as_deref().map(str::to_owned),
                client_id: member.client_id.to_string(),
                host: member.client_host.to_string(),
                assignment: assignment.into_iter().flatten().collect(),
            }
        });
        let (coordinator, line) = self.0.broker().expect("it has just answered");
        Ok(GroupDescription {
            state: group.group_state.to_string(),
            assignor: group.protocol_data.to_string(),
            coordinator,
            coordinator_address: line.address().clone(),
            members: members.collect(),
        })
    }

    /// Every offset that the group has committed.
    pub async fn committed(&mut self) -> Result<Offsets, ClusterError> {
        let request = OffsetFetchRequest::default().with_group_id(self.0.id()).with_topics(None);
        let response = self.0.call(&request, |response| {
            let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
            first_error([response.error_code].into_iter().chain(partitions.map(|p| p.error_code)))
        });
        let response = response.await?;
        let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions));
        let offsets = flatten(topics, |entry| (entry.partition_index, entry.committed_offset));
        Ok(offsets.filter_map(|(id, offset)| Some((id, Offset::known(offset)?))).collect())
    }

    /// The offsets of these partitions, and apart from them the partitions for which an open
    /// transaction has committed an offset. Brokers before Kafka 2.5 do not tell of those.
    pub(super) async fn stable(
        &mut self,
        partitions: &[&TopicPartition],
    ) -> Result<(Offsets, HashSet<TopicPartition>), ClusterError> {
        let topics =
            by_topic(partitions.iter().map(|&id| (id, id.partition))).map(|(name, list)| {
                OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(list)
            });
        let old = OffsetFetchRequest::default()
            .with_group_id(self.0.id())
            .with_topics(Some(topics.collect()));
        let new = old.clone().with_require_stable(true);
        let request = |version| if version >= REQUIRE_STABLE_VERSION { &new } else { &old };
        let unstable_code = ErrorCode::UnstableOffsetCommit.code();
        let response = self.0.call_by_version(request, |response: &OffsetFetchResponse| {
            let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
            let codes = partitions.map(|it| it.error_code).filter(|&code| code != unstable_code);
            first_error([response.error_code].into_iter().chain(codes))
        });
        let response = response.await?;
        let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions));
        let entries =
            flatten(topics, |it| (it.partition_index, (it.error_code, it.committed_offset)));
        let (mut offsets, mut unstable) = (Offsets::new(), HashSet::new());
        for (id, (code, offset)) in entries {
            if code == unstable_code {
                unstable.insert(id);
            } else if let Some(offset) = Offset::known(offset) {
                offsets.insert(id, offset);
            }
        }
        Ok((offsets, unstable))
    }

    /// Sets the offsets of a group that has no members.
    pub async fn commit(&mut self, offsets: &Offsets) -> Result<(), ClusterError> {
        self.commit_from(ConsumerGroupMetadata::non_member(), offsets).await
    }

    pub(super) async fn commit_from(
        &mut self,
        group_metadata: ConsumerGroupMetadata,
        offsets: &Offsets,
    ) -> Result<(), ClusterError> {
        if offsets.is_empty() {
            return Ok(());
        }
        let partitions = offsets.iter().map(|(id, offset)| {
            let entry = OffsetCommitRequestPartition::default().with_partition_index(id.partition);
            (id, entry.with_committed_offset(offset.0))
        });
        let topics = by_topic(partitions).map(|(name, list)| {
            OffsetCommitRequestTopic::default().with_name(name).with_partitions(list)
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(self.0.id())
            .with_generation_id_or_member_epoch(group_metadata.generation.0)
            .with_member_id(group_metadata.member_id)
            .with_group_instance_id(group_metadata.instance_id)
            .with_topics(topics.collect());
        let response = self.0.call(&request, |response| {
            let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
            first_error(partitions.map(|entry| entry.error_code))
        });
        response.await.map(drop)
    }

    pub async fn delete(&mut self) -> Result<(), ClusterError> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![self.0.id()]);
        let response = self.0.call(&request, |response| {
            first_error(response.results.iter().map(|result| result.error_code))
        });
        response.await.map(drop)
    }

    pub async fn delete_offsets(
        &mut self,
        partitions: &BTreeSet<TopicPartition>,
    ) -> Result<PerPartition<()>, ClusterError> {
        let entry = |id: &TopicPartition| {
            OffsetDeleteRequestPartition::default().with_partition_index(id.partition)
        };
        let topics = by_topic(partitions.iter().map(|id| (id, entry(id)))).map(|(name, list)| {
            OffsetDeleteRequestTopic::default().with_name(name).with_partitions(list)
        });
        let request =
            OffsetDeleteRequest::default().with_group_id(self.0.id()).with_topics(topics.collect());
        let response = self.0.call(&request, |response| response.error_code).await?;
        let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions));
        let results =
            flatten(topics, |entry| (entry.partition_index, protocol::outcome(entry.error_code)));
        Ok(results.collect())
    }
}
