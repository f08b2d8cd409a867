//! Sends transaction markers to the partitions' leaders, and writes those that are for this broker.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};
use tokio::time::timeout;
use zurau_client::{ClientError, Connection};
use zurau_wire::clock;
use zurau_wire::ids::{BrokerId, CoordinatorEpoch, ProducerId, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Wire, by_topic, outcome};
use zurau_wire::record::{Marker, Outcome};

use super::Markers;
use super::channel::{Batched, Channels, Transport};
use crate::coordinator::{Producer, append};
use crate::group::Groups;
use crate::replication::{Acks, ClusterView, MetadataCache, ReplicaManager};

/// The end of the client id under which a broker sends markers. A Java broker uses the same.
pub(super) const MARKER_SENDER: &str = "-txn-marker-sender";

pub type Results = Vec<(TopicPartition, Result<(), ErrorCode>)>;

/// How long markers wait for a new leader to take writes. One that is still held after this is
/// refused, and its coordinator sends it again.
const MAX_HOLD: Duration = Duration::from_secs(2);

/// Writes markers into the partitions that this broker leads.
pub struct MarkerWriter {
    pub(super) me: BrokerId,
    pub(super) replicas: Arc<ReplicaManager>,
    pub(super) groups: Groups,
    pub(super) timeout: Duration,
}

impl MarkerWriter {
    pub async fn wait_for_new_leaders(&self, partitions: &[TopicPartition]) {
        let released = async {
            for id in partitions {
                if let Ok(partition) = self.replicas.get(id) {
                    partition.writes_released().await;
                }
            }
        };
        _ = timeout(MAX_HOLD, released).await;
    }

    pub async fn write(
        &self,
        id: &TopicPartition,
        producer: Producer,
        marker: Marker,
    ) -> Result<(), ErrorCode> {
        if id.topic.as_str() == TopicName::CONSUMER_OFFSETS {
            // The group coordinator would queue the marker, but only one in the log stops late
            // offsets.
            if self.replicas.get(id).is_ok_and(|it| it.holds_writes()) {
                return Err(ErrorCode::NotLeaderOrFollower);
            }
            return self.groups.end_transaction(id.partition, producer, marker).await;
        }
        let batch = marker.batch(producer.id, producer.epoch, clock::now_ms());
        append(&self.replicas, id, batch, Acks::All, None, self.timeout).await
    }

    async fn write_all(&self, ids: Vec<TopicPartition>, by: Producer, marker: Marker) -> Results {
        self.wait_for_new_leaders(&ids).await;
        let results = join_all(ids.iter().map(|id| self.write(id, by, marker))).await;
        ids.into_iter().zip(results).collect()
    }
}

pub(super) struct MarkerSender {
    metadata: Arc<MetadataCache>,
    channels: Channels<WritableTxnMarker>,
    writer: Arc<MarkerWriter>,
}

impl MarkerSender {
    pub fn new(transport: Transport, writer: Arc<MarkerWriter>) -> Self {
        Self { metadata: transport.metadata.clone(), channels: Channels::new(transport), writer }
    }

    /// Tries each partition once.
    pub async fn send(&self, markers: &Markers, epoch: CoordinatorEpoch) -> Results {
        let (mut results, by_leader) = find_leaders(&self.metadata.view(), &markers.partitions);
        let deliveries = by_leader.into_iter().map(|(leader, partitions)| async move {
            if leader == self.writer.me {
                let marker = Marker { outcome: markers.outcome, coordinator_epoch: epoch };
                return self.writer.write_all(partitions, markers.producer, marker).await;
            }
            let answer = self.channels.send(leader, marker(markers, epoch, &partitions)).await;
            let unreachable = |partition| (partition, Err(ErrorCode::BrokerNotAvailable));
            answer.unwrap_or_else(|| partitions.into_iter().map(unreachable).collect())
        });
        results.extend(join_all(deliveries).await.into_iter().flatten());
        results
    }
}

impl Batched for WritableTxnMarker {
    type Answer = Results;

    async fn exchange(
        connection: &mut Connection,
        batch: Vec<Self>,
    ) -> Result<Vec<Option<Results>>, ClientError> {
        let producers = batch.iter().map(|marker| ProducerId(marker.producer_id.0)).collect_vec();
        let request = WriteTxnMarkersRequest::default().with_markers(batch);
        let mut results = results_by_producer(connection.call(&request).await?);
        Ok(producers.iter().map(|producer| results.remove(producer)).collect())
    }
}

/// Groups the partitions by leader. One without a leader gets its result at once: success if it has
/// been deleted, and otherwise LEADER_NOT_AVAILABLE.
pub fn find_leaders(
    view: &ClusterView,
    partitions: &[TopicPartition],
) -> (Results, BTreeMap<BrokerId, Vec<TopicPartition>>) {
    // Until the first UpdateMetadata the view is empty, which does not mean that topics were
    // deleted.
    let is_informed = view.topics.contains_key(TopicName::TRANSACTION_STATE);
    let (mut results, mut by_leader) = (Results::new(), BTreeMap::<_, Vec<_>>::new());
    for id in partitions.iter().cloned() {
        match view.partition(&id.topic, id.partition).map(|partition| partition.leader) {
            Some(Some(leader)) => by_leader.entry(leader).or_default().push(id),
            None if is_informed => results.push((id, Ok(()))),
            _ => results.push((id, Err(ErrorCode::LeaderNotAvailable))),
        }
    }
    (results, by_leader)
}

fn marker(
    markers: &Markers,
    epoch: CoordinatorEpoch,
    partitions: &[TopicPartition],
) -> WritableTxnMarker {
    let topics = by_topic(partitions.iter().map(|id| (id, id.partition))).map(|(name, indexes)| {
        WritableTxnMarkerTopic::default().with_name(name).with_partition_indexes(indexes)
    });
    WritableTxnMarker::default()
        .with_producer_id(markers.producer.id.wire())
        .with_producer_epoch(markers.producer.epoch.0)
        .with_transaction_result(markers.outcome == Outcome::Commit)
        .with_coordinator_epoch(epoch.0)
        .with_topics(topics.collect())
}

fn results_by_producer(response: WriteTxnMarkersResponse) -> HashMap<ProducerId, Results> {
    let mut results = HashMap::<_, Results>::new();
    for marker in response.markers {
        for topic in marker.topics {
            let Ok(name) = TopicName::new(&topic.name) else { continue };
            let partitions = (topic.partitions.iter())
                .map(|one| (name.partition(one.partition_index), outcome(one.error_code)));
            results.entry(ProducerId(marker.producer_id.0)).or_default().extend(partitions);
        }
    }
    results
}
