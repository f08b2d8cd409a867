//! The two ends of logs: finding offsets, and deleting the records before one.

use std::collections::BTreeMap;

use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{DeleteRecordsRequest, ListOffsetsRequest};
use zurau_wire::ids::{BrokerId, Offset, TopicPartition};
use zurau_wire::protocol::{Wire, by_topic, outcome};

use super::{Admin, PerPartition};
use crate::cluster::ClusterError;
use crate::flatten;

/// Asked by this replica, any replica answers, and "latest" is its log end.
const DEBUGGING_REPLICA: BrokerId = BrokerId(-2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Earliest,
    Latest,
    /// The first record with this timestamp or a later one.
    Time(i64),
}

/// Whether "latest" is the high watermark or the last stable offset. The numbers are the wire's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    ReadUncommitted = 0,
    ReadCommitted = 1,
}

impl Admin {
    /// `None` where no record is as late as the time asked for.
    pub async fn list_offsets(
        &self,
        positions: &BTreeMap<TopicPartition, Position>,
        isolation: Isolation,
    ) -> Result<PerPartition<Option<Offset>>, ClusterError> {
        let ask = |leader, some| self.list_offsets_at(leader, some, isolation, BrokerId::NONE);
        self.ask_leaders(positions, ask).await
    }

    /// Where one broker's own copies end, whether it leads them or not. Asks once.
    pub async fn log_ends(
        &self,
        broker: BrokerId,
        partitions: impl IntoIterator<Item = TopicPartition>,
    ) -> Result<PerPartition<Option<Offset>>, ClusterError> {
        let positions = partitions.into_iter().map(|id| (id, Position::Latest)).collect();
        self.list_offsets_at(broker, positions, Isolation::ReadUncommitted, DEBUGGING_REPLICA).await
    }

    /// Asks one broker, once. A client is the asker [`BrokerId::NONE`].
    pub async fn list_offsets_at(
        &self,
        broker: BrokerId,
        positions: BTreeMap<TopicPartition, Position>,
        isolation: Isolation,
        asker: BrokerId,
    ) -> Result<PerPartition<Option<Offset>>, ClusterError> {
        let partitions = positions.iter().map(|(id, &position)| {
            let timestamp = match position {
                Position::Earliest => -2,
                Position::Latest => -1,
                Position::Time(ms) => ms.max(0),
            };
            let entry = ListOffsetsPartition::default().with_partition_index(id.partition);
            (id, entry.with_timestamp(timestamp))
        });
        let topics = by_topic(partitions)
            .map(|(name, list)| ListOffsetsTopic::default().with_name(name).with_partitions(list));
        let request = ListOffsetsRequest::default()
            .with_replica_id(asker.wire())
            .with_isolation_level(isolation as i8)
            .with_topics(topics.collect());
        let response = self.cluster.call(broker, &request).await?;
        let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions));
        let offsets = flatten(topics, |entry| {
            (entry.partition_index, outcome(entry.error_code).map(|()| Offset::known(entry.offset)))
        });
        Ok(offsets.collect())
    }

    /// Deletes what lies before each offset, [`Offset::NONE`] standing for the high watermark.
    /// Gives the low watermarks.
    pub async fn delete_records(
        &self,
        before: &BTreeMap<TopicPartition, Offset>,
    ) -> Result<PerPartition<Offset>, ClusterError> {
        self.ask_leaders(before, |leader, some| self.delete_records_at(leader, some)).await
    }

    async fn delete_records_at(
        &self,
        leader: BrokerId,
        before: BTreeMap<TopicPartition, Offset>,
    ) -> Result<PerPartition<Offset>, ClusterError> {
        let partitions = before.iter().map(|(id, offset)| {
            let entry = DeleteRecordsPartition::default().with_partition_index(id.partition);
            (id, entry.with_offset(offset.0))
        });
        let topics = by_topic(partitions).map(|(name, list)| {
            DeleteRecordsTopic::default().with_name(name).with_partitions(list)
        });
        let request = DeleteRecordsRequest::default()
            .with_topics(topics.collect())
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.cluster.call(leader, &request).await?;
        let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions));
        let low_watermarks = flatten(topics, |entry| {
            (entry.partition_index, outcome(entry.error_code).map(|()| Offset(entry.low_watermark)))
        });
        Ok(low_watermarks.collect())
    }
}
