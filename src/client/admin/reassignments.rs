//! Starting, cancelling and listing reassignments at the controller (KIP-455).

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, ListPartitionReassignmentsRequest,
};
use serde::Serialize;
use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_wire::protocol::{Wire, broker_ids, by_topic};

use super::Admin;
use crate::cluster::ClusterError;
use crate::flatten;

pub type Reassignments = BTreeMap<TopicPartition, Reassignment>;

/// A partition that is being moved.
#[derive(Serialize)]
pub struct Reassignment {
    /// The old and the new.
    pub replicas: Vec<BrokerId>,
    pub adding: Vec<BrokerId>,
    pub removing: Vec<BrokerId>,
}

impl Reassignment {
    /// The replicas from before the reassignment.
    pub fn origin(&self) -> Vec<BrokerId> {
        self.replicas.iter().copied().filter(|id| !self.adding.contains(id)).collect()
    }
}

impl Admin {
    pub async fn reassignments(&self) -> Result<Reassignments, ClusterError> {
        let request = ListPartitionReassignmentsRequest::default()
            .with_topics(None)
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.ask_controller(&request, |response| vec![response.error_code]).await?;
        ClusterError::check(response.error_code, &response.error_message)?;
        let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions));
        let moves = flatten(topics, |entry| {
            let reassignment = Reassignment {
                replicas: broker_ids(&entry.replicas),
                adding: broker_ids(&entry.adding_replicas),
                removing: broker_ids(&entry.removing_replicas),
            };
            (entry.partition_index, reassignment)
        });
        Ok(moves.collect())
    }

    /// Moves each partition to its replicas, or with `None` cancels its move. Returns the
    /// partitions that were refused.
    pub async fn reassign(
        &self,
        targets: impl IntoIterator<Item = (&TopicPartition, Option<&[BrokerId]>)>,
    ) -> Result<BTreeMap<TopicPartition, ClusterError>, ClusterError> {
        let partitions = targets.into_iter().map(|(id, replicas)| {
            let entry = ReassignablePartition::default().with_partition_index(id.partition);
            (id, entry.with_replicas(replicas.map(Wire::wire)))
        });
        let topics = by_topic(partitions)
            .map(|(name, list)| ReassignableTopic::default().with_name(name).with_partitions(list));
        let request = AlterPartitionReassignmentsRequest::default()
            .with_topics(topics.collect())
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.ask_controller(&request, |response| vec![response.error_code]).await?;
        ClusterError::check(response.error_code, &response.error_message)?;
        let topics = response.responses.iter().map(|it| (it.name.as_str(), &it.partitions));
        let results = flatten(topics, |entry| {
            (entry.partition_index, ClusterError::check(entry.error_code, &entry.error_message))
        });
        Ok(results.filter_map(|(id, result)| Some((id, result.err()?))).collect())
    }
}
