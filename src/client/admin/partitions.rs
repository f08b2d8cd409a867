//! What the controller does with partitions that exist: elections and moves.

use std::collections::BTreeMap;

use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{ElectLeadersRequest, ListPartitionReassignmentsRequest};
use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_wire::protocol::{broker_ids, by_topic, outcome};

use super::Admin;
use crate::cluster::ClusterError;
use crate::flatten;

/// The numbers are the wire's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Election {
    /// Makes the first replica the leader, if it is in sync.
    Preferred = 0,
    /// Gives a partition without a leader any live replica, even one that lacks records.
    Unclean = 1,
}

impl Admin {
    /// `None` is every partition that needs it.
    pub async fn elect_leaders(
        &self,
        election: Election,
        partitions: Option<&[TopicPartition]>,
    ) -> Result<BTreeMap<TopicPartition, Result<(), ClusterError>>, ClusterError> {
        let topics = partitions.map(|partitions| {
            by_topic(partitions.iter().map(|id| (id, id.partition)))
                .map(|(name, list)| {
                    TopicPartitions::default().with_topic(name).with_partitions(list)
                })
                .collect()
        });
        let request = ElectLeadersRequest::default()
            .with_election_type(election as i8)
            .with_topic_partitions(topics)
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self
            .ask_controller(&request, |response| {
                let topics = response.replica_election_results.iter();
                let partitions = topics.flat_map(|topic| &topic.partition_result);
                partitions.map(|entry| entry.error_code).chain([response.error_code]).collect()
            })
            .await?;
        outcome(response.error_code)?;
        let topics = response.replica_election_results.iter();
        let topics = topics.map(|topic| (topic.topic.as_str(), &topic.partition_result));
        let results = flatten(topics, |entry| {
            (entry.partition_id, ClusterError::check(entry.error_code, &entry.error_message))
        });
        Ok(results.collect())
    }

    /// The partitions that are being moved, each with the replicas that it is gaining.
    pub async fn reassignments(
        &self,
    ) -> Result<BTreeMap<TopicPartition, Vec<BrokerId>>, ClusterError> {
        let request = ListPartitionReassignmentsRequest::default()
            .with_topics(None)
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.ask_controller(&request, |response| vec![response.error_code]).await?;
        ClusterError::check(response.error_code, &response.error_message)?;
        let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions));
        let moves =
            flatten(topics, |entry| (entry.partition_index, broker_ids(&entry.adding_replicas)));
        Ok(moves.collect())
    }
}
