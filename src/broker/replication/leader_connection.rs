//! A real broker's connection to a leader that it follows.

use std::collections::HashMap;

use bytes::Bytes;
use indexmap::IndexMap;
use kafka_protocol::messages::fetch_request::{
    FetchPartition, FetchTopic, ForgottenTopic, ReplicaState,
};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    ApiVersionsRequest, FetchRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest,
};
use uuid::Uuid;
use zurau_client::{ClientError, Connection, flatten};
use zurau_wire::ids::{BrokerId, LeaderEpoch, Offset, TopicId, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Wire, by_topic, outcome, since};
use zurau_zk::Zookeeper;

use super::list_offsets::{EARLIEST, LATEST};
use super::platform::LeaderConnection;
use super::rules::fetch::{EpochEnd, Fetch, FetchPosition};
use super::rules::fetcher::{Answers, EpochQuery, FetchResponse, FetchedRecords};

/// Turns a follower's requests into Kafka's.
pub struct BrokerConnection {
    me: BrokerId,
    connection: Connection,
    /// Knows this broker's registration.
    zookeeper: Zookeeper,
    session_topics: SessionTopics,
}

impl BrokerConnection {
    pub(super) fn new(me: BrokerId, connection: Connection, zookeeper: Zookeeper) -> Self {
        Self { me, connection, zookeeper, session_topics: SessionTopics::default() }
    }

    async fn list_offsets(
        &mut self,
        partitions: &[(TopicPartition, LeaderEpoch)],
        timestamp: i64,
    ) -> Result<Answers<Offset>, ClientError> {
        let queries = partitions.iter().map(|(id, epoch)| {
            let query = ListOffsetsPartition::default()
                .with_partition_index(id.partition)
                .with_current_leader_epoch(epoch.0)
                .with_timestamp(timestamp);
            (id, query)
        });
        let topics = by_topic(queries)
            .map(|(topic, all)| ListOffsetsTopic::default().with_name(topic).with_partitions(all));
        let request = ListOffsetsRequest::default().with_replica_id(self.me.wire());
        let response = self.connection.call(&request.with_topics(topics.collect())).await?;
        let topics = response.topics.iter().map(|it| (it.name.as_str(), &it.partitions));
        let offsets = flatten(topics, |it| {
            let offset = Offset::known(it.offset).ok_or(ErrorCode::OffsetNotAvailable);
            (it.partition_index, outcome(it.error_code).and(offset))
        });
        Ok(offsets.collect())
    }
}

impl LeaderConnection<Bytes> for BrokerConnection {
    type Error = ClientError;

    async fn epoch_ends(
        &mut self,
        queries: &[EpochQuery],
    ) -> Result<Answers<Option<EpochEnd>>, ClientError> {
        let queries = queries.iter().filter_map(|it| {
            let query = OffsetForLeaderPartition::default()
                .with_partition(it.partition.partition)
                .with_current_leader_epoch(it.current_epoch.0)
                .with_leader_epoch(it.last_epoch?.0);
            Some((&it.partition, query))
        });
        let topics: Vec<_> = by_topic(queries)
            .map(|(topic, all)| {
                OffsetForLeaderTopic::default().with_topic(topic).with_partitions(all)
            })
            .collect();
        if topics.is_empty() {
            return Ok(Answers::new());
        }
        let request = OffsetForLeaderEpochRequest::default().with_replica_id(self.me.wire());
        let response = self.connection.call(&request.with_topics(topics)).await?;
        let topics = response.topics.iter().map(|it| (it.topic.as_str(), &it.partitions));
        let ends = flatten(topics, |it| {
            let end = LeaderEpoch::known(it.leader_epoch).zip(Offset::known(it.end_offset));
            (it.partition, outcome(it.error_code).map(|()| end))
        });
        Ok(ends.collect())
    }

    async fn log_ranges(
        &mut self,
        partitions: &[(TopicPartition, LeaderEpoch)],
    ) -> Result<Answers<(Offset, Offset)>, ClientError> {
        let starts = self.list_offsets(partitions, EARLIEST).await?;
        let ends = self.list_offsets(partitions, LATEST).await?;
        let ranges = starts.into_iter().filter_map(|(id, start)| {
            let end = *ends.get(&id)?;
            Some((id, start.and_then(|start| Ok((start, end?)))))
        });
        Ok(ranges.collect())
    }

    async fn fetch(
        &mut self,
        fetch: Fetch,
        interruption: impl Future<Output = ()>,
    ) -> Result<Result<FetchResponse<Bytes>, ErrorCode>, ClientError> {
        let mut version = self.connection.version_of::<FetchRequest>()?;
        if !fetch.uses_topic_ids {
            version = version.min(since::FETCH_TOPIC_IDS - 1);
        }
        let is_by_id = version >= since::FETCH_TOPIC_IDS;
        let mut request = if is_by_id {
            self.session_topics.topics_by_id(&fetch)
        } else {
            topics_by_name(&fetch)
        };
        if version >= since::FETCH_REPLICA_STATE {
            request.replica_state = ReplicaState::default()
                .with_replica_id(self.me.wire())
                .with_replica_epoch(self.zookeeper.broker_epoch().0);
        } else {
            request.replica_id = self.me.wire();
        }
        let request = request
            .with_max_wait_ms(fetch.max_wait.as_millis() as i32)
            .with_min_bytes(fetch.min_bytes as i32)
            .with_max_bytes(fetch.max_bytes as i32)
            .with_session_id(fetch.session.id)
            .with_session_epoch(fetch.session.epoch);

        let leader = &mut self.connection;
        let sent = leader.send_at(version, &request).await?;
        let response = tokio::select! {
            biased;
            response = leader.receive(&sent) => response?,
            () = interruption => {
                // A zurau leader ends the wait as soon as any request follows the fetch. A Java
                // leader answers both in its own time.
                let follow_up = leader.send(&ApiVersionsRequest::default()).await?;
                let response = leader.receive(&sent).await?;
                leader.receive(&follow_up).await?;
                response
            }
        };
        let names = &self.session_topics.names;
        let topics = response.responses.iter().filter_map(|it| {
            let name = if is_by_id { names.get(&it.topic_id)?.as_str() } else { it.topic.as_str() };
            Some((name, &it.partitions))
        });
        let partitions = flatten(topics, |it| (it.partition_index, fetched(it)));
        let (session_id, partitions) = (response.session_id, partitions.collect());
        Ok(outcome(response.error_code).map(|()| FetchResponse { session_id, partitions }))
    }
}

fn fetch_partition(id: &TopicPartition, position: &FetchPosition) -> FetchPartition {
    FetchPartition::default()
        .with_partition(id.partition)
        .with_current_leader_epoch(position.epoch.unwrap_or(LeaderEpoch::NONE).0)
        .with_fetch_offset(position.offset.0)
        .with_last_fetched_epoch(position.last_fetched_epoch.unwrap_or(LeaderEpoch::NONE).0)
        .with_log_start_offset(position.log_start.0)
        .with_partition_max_bytes(position.max_bytes as i32)
}

fn fetched(data: &PartitionData) -> Result<FetchedRecords<Bytes>, ErrorCode> {
    let diverging = &data.diverging_epoch;
    outcome(data.error_code).map(|()| FetchedRecords {
        records: data.records.clone().unwrap_or_default(),
        high_watermark: Offset(data.high_watermark),
        log_start: Offset(data.log_start_offset),
        diverging_epoch: LeaderEpoch::known(diverging.epoch)
            .zip(Offset::known(diverging.end_offset)),
    })
}

fn topics_by_name(fetch: &Fetch) -> FetchRequest {
    let moved = fetch.partitions.iter().map(|(id, position)| (id, fetch_partition(id, position)));
    let topics = by_topic(moved)
        .map(|(topic, all)| FetchTopic::default().with_topic(topic).with_partitions(all));
    let forgotten = by_topic(fetch.forgotten.iter().map(|id| (id, id.partition)))
        .map(|(topic, all)| ForgottenTopic::default().with_topic(topic).with_partitions(all));
    FetchRequest::default()
        .with_topics(topics.collect())
        .with_forgotten_topics_data(forgotten.collect())
}

/// The topic ids in a fetch session that uses them. The leader answers by id, and must be told to
/// forget a partition by the id under which it was added.
#[derive(Default)]
struct SessionTopics {
    ids: HashMap<TopicPartition, Uuid>,
    names: HashMap<Uuid, TopicName>,
}

impl SessionTopics {
    fn topics_by_id(&mut self, fetch: &Fetch) -> FetchRequest {
        if !fetch.session.is_incremental() {
            *self = Self::default();
        }
        let mut moved = IndexMap::<_, Vec<_>>::new();
        for (id, position) in &fetch.partitions {
            let topic_id = TopicId::or_nil(position.topic_id);
            if self.ids.get(id) != Some(&topic_id) {
                self.ids.insert(id.clone(), topic_id);
                self.names.insert(topic_id, id.topic.clone());
            }
            moved.entry(topic_id).or_default().push(fetch_partition(id, position));
        }
        let mut forgotten = IndexMap::<_, Vec<_>>::new();
        for id in &fetch.forgotten {
            if let Some(topic_id) = self.ids.remove(id) {
                forgotten.entry(topic_id).or_default().push(id.partition);
            }
        }
        let topics = (moved.into_iter())
            .map(|(id, all)| FetchTopic::default().with_topic_id(id).with_partitions(all));
        let forgotten = (forgotten.into_iter())
            .map(|(id, all)| ForgottenTopic::default().with_topic_id(id).with_partitions(all));
        FetchRequest::default()
            .with_topics(topics.collect())
            .with_forgotten_topics_data(forgotten.collect())
    }
}
