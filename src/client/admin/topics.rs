//! Creating, growing and deleting topics.

use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::{CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest};
use zurau_wire::config::Properties;
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::protocol::{self, ErrorCode, Wire, text};

use super::Admin;
use crate::cluster::ClusterError;

/// Where a new topic's replicas go.
pub enum Layout {
    /// Wherever the controller sees fit. What is not given is the broker's default.
    Spread { partitions: Option<i32>, replication_factor: Option<i16> },
    /// Each partition's replicas, from partition 0 on.
    Assigned(Vec<Vec<BrokerId>>),
}

impl Admin {
    pub async fn create_topic(
        &self,
        name: &TopicName,
        layout: &Layout,
        config: &Properties,
    ) -> Result<(), ClusterError> {
        let (partitions, replication_factor, assigned) = match layout {
            &Layout::Spread { partitions, replication_factor } => {
                (partitions, replication_factor, &[][..])
            }
            Layout::Assigned(assigned) => (None, None, &assigned[..]),
        };
        let assignments = assigned.iter().zip(0..).map(|(replicas, index)| {
            let entry = CreatableReplicaAssignment::default().with_partition_index(index);
            entry.with_broker_ids(replicas.wire())
        });
        let configs = config.iter().map(|(name, value)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default()
            .with_name(name.wire())
            .with_num_partitions(partitions.unwrap_or(-1))
            .with_replication_factor(replication_factor.unwrap_or(-1))
            .with_assignments(assignments.collect())
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self
            .ask_controller(&request, |response| {
                response.topics.iter().map(|topic| topic.error_code).collect()
            })
            .await?;
        let mut results = response.topics.iter();
        results.try_for_each(|topic| ClusterError::check(topic.error_code, &topic.error_message))
    }

    /// Raises the number of partitions to `count`. `added` gives the replicas of the new ones.
    pub async fn grow_topic(
        &self,
        name: &TopicName,
        count: i32,
        added: Option<&[Vec<BrokerId>]>,
    ) -> Result<(), ClusterError> {
        let assignment = |replicas: &Vec<BrokerId>| {
            CreatePartitionsAssignment::default().with_broker_ids(replicas.wire())
        };
        let topic = CreatePartitionsTopic::default()
            .with_name(name.wire())
            .with_count(count)
            .with_assignments(added.map(|added| added.iter().map(assignment).collect()));
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self
            .ask_controller(&request, |response| {
                response.results.iter().map(|topic| topic.error_code).collect()
            })
            .await?;
        let mut results = response.results.iter();
        results.try_for_each(|topic| ClusterError::check(topic.error_code, &topic.error_message))
    }

    pub async fn delete_topics(&self, names: &[TopicName]) -> Result<(), ClusterError> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(names.iter().map(Wire::wire).collect())
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self
            .ask_controller(&request, |response| {
                response.responses.iter().map(|topic| topic.error_code).collect()
            })
            .await?;
        // This response has no room for a message, so the explanation is ours.
        response.responses.iter().try_for_each(|topic| {
            protocol::outcome(topic.error_code).map_err(|code| {
                let name = topic.name.as_ref().map_or("", |name| name.as_str());
                let why = match code {
                    ErrorCode::TopicDeletionDisabled => "delete.topic.enable is false".into(),
                    ErrorCode::RequestTimedOut => {
                        "it is marked, and goes once every broker with a replica is up".into()
                    }
                    other => other.to_string(),
                };
                let message = Some(format!("Topic '{name}' was not deleted: {why}"));
                ClusterError::Refused { code, message }
            })
        })
    }
}
