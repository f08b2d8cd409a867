//! A broker's log directories: what they hold, and moving a replica between them.

use itertools::Itertools;
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, DescribeLogDirsRequest};
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, by_topic, outcome, text};

use super::{Admin, PerPartition};
use crate::cluster::ClusterError;
use crate::flatten;

pub struct LogDir {
    pub path: String,
    /// Why the directory is offline.
    pub error: Option<ErrorCode>,
    pub replicas: Vec<(TopicPartition, StoredReplica)>,
    /// The folders of logs that the broker has set aside, each with its size in bytes.
    pub strays: Vec<(String, i64)>,
}

#[derive(Clone, Copy)]
pub struct StoredReplica {
    pub bytes: i64,
    pub offset_lag: i64,
    /// A copy that is being filled, to take the place of the one in another directory.
    pub is_future: bool,
}

impl Admin {
    /// Asks once. Directories and replicas are sorted.
    pub async fn log_dirs(&self, broker: BrokerId) -> Result<Vec<LogDir>, ClusterError> {
        let request = DescribeLogDirsRequest::default().with_topics(None);
        let response = self.cluster.call(broker, &request).await?;
        let directories = response.results.iter().map(|directory| {
            let topics = directory.topics.iter().map(|it| (it.name.as_str(), &it.partitions));
            let replicas = flatten(topics, |entry| {
                let (bytes, offset_lag) = (entry.partition_size, entry.offset_lag);
                let replica = StoredReplica { bytes, offset_lag, is_future: entry.is_future_key };
                (entry.partition_index, replica)
            });
            let strays = directory.topics.iter().filter(|it| TopicName::new(&it.name).is_err());
            let strays = strays.flat_map(|topic| {
                let folder = |index| format!("{}-{index}", topic.name.as_str());
                topic
                    .partitions
                    .iter()
                    .map(move |it| (folder(it.partition_index), it.partition_size))
            });
            LogDir {
                strays: strays.sorted().collect(),
                path: directory.log_dir.to_string(),
                error: outcome(directory.error_code).err(),
                replicas: replicas.sorted_by(|a, b| a.0.cmp(&b.0)).collect(),
            }
        });
        Ok(directories.sorted_by(|a, b| a.path.cmp(&b.path)).collect())
    }

    /// Asks once. A replica that the broker does not have yet fails as `ReplicaNotAvailable`, and
    /// will be made in the directory named.
    pub async fn move_to_log_dirs(
        &self,
        broker: BrokerId,
        moves: impl IntoIterator<Item = (&TopicPartition, &String)>,
    ) -> Result<PerPartition<()>, ClusterError> {
        let by_path = moves.into_iter().map(|(id, path)| (path, (id, id.partition)));
        let directories = by_path.into_group_map().into_iter().map(|(path, partitions)| {
            let topics = by_topic(partitions).map(|(name, list)| {
                AlterReplicaLogDirTopic::default().with_name(name).with_partitions(list)
            });
            AlterReplicaLogDir::default().with_path(text(path)).with_topics(topics.collect())
        });
        let request = AlterReplicaLogDirsRequest::default().with_dirs(directories.collect());
        let response = self.cluster.call(broker, &request).await?;
        let topics = response.results.iter().map(|it| (it.topic_name.as_str(), &it.partitions));
        Ok(flatten(topics, |entry| (entry.partition_index, outcome(entry.error_code))).collect())
    }
}
