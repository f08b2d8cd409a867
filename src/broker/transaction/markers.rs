//! Sends transaction markers to the partitions' leaders, over one connection to each broker.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures_util::future::join_all;
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use zurau_client::{ClientError, Connection, ConnectionOptions};
use zurau_wire::ids::{Address, BrokerId, CoordinatorEpoch, ProducerId, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Wire, by_topic, outcome};
use zurau_wire::record::Outcome;

use super::Markers;
use crate::replication::{ClusterView, MetadataCache};

/// The most transactions in one request.
const MAX_MARKERS: usize = 500;

pub type Results = Vec<(TopicPartition, Result<(), ErrorCode>)>;

pub struct MarkerSender {
    transport: Arc<Transport>,
    /// A transaction has at most one entry in a broker's queue, which bounds the queues.
    queues: Mutex<HashMap<BrokerId, mpsc::UnboundedSender<QueuedMarker>>>,
}

/// How other brokers are found and reached.
pub struct Transport {
    pub metadata: Arc<MetadataCache>,
    pub listener: String,
    pub options: ConnectionOptions,
}

/// One transaction's markers for one broker. Dropping it fails them.
struct QueuedMarker {
    marker: WritableTxnMarker,
    results: oneshot::Sender<Results>,
}

impl MarkerSender {
    pub fn new(transport: Transport) -> Self {
        Self { transport: Arc::new(transport), queues: Mutex::default() }
    }

    /// Tries each partition once.
    pub async fn send(&self, markers: &Markers, epoch: CoordinatorEpoch) -> Results {
        let (mut results, by_leader) =
            find_leaders(&self.transport.metadata.view(), &markers.partitions);
        let deliveries = by_leader.into_iter().map(|(leader, partitions)| async move {
            let answer = self.enqueue(leader, marker(markers, epoch, &partitions)).await;
            let unreachable = |partition| (partition, Err(ErrorCode::BrokerNotAvailable));
            answer.unwrap_or_else(|_| partitions.into_iter().map(unreachable).collect())
        });
        results.extend(join_all(deliveries).await.into_iter().flatten());
        results
    }

    fn enqueue(&self, broker: BrokerId, marker: WritableTxnMarker) -> oneshot::Receiver<Results> {
        let (results, receiver) = oneshot::channel();
        let mut queues = self.queues.lock();
        let queue = queues.entry(broker).or_insert_with(|| {
            let (queue, batch) = mpsc::unbounded_channel();
            tokio::spawn(self.transport.clone().serve(broker, batch));
            queue
        });
        // If the queue is closed, the marker is dropped, and the receiver gets an error.
        let _ = queue.send(QueuedMarker { marker, results });
        receiver
    }
}

impl Transport {
    /// Whatever has queued up during one request goes into the next.
    async fn serve(
        self: Arc<Self>,
        broker: BrokerId,
        mut queue: mpsc::UnboundedReceiver<QueuedMarker>,
    ) {
        let (mut connection, mut batch) = (None, Vec::new());
        while queue.recv_many(&mut batch, MAX_MARKERS).await > 0 {
            // A coordinator that has resigned has dropped its receivers. Its markers are not sent.
            batch.retain(|queued| !queued.results.is_closed());
            let markers = batch.iter().map(|queued| queued.marker.clone()).collect();
            let request = WriteTxnMarkersRequest::default().with_markers(markers);
            let response = self.deliver(broker, &mut connection, &request).await;
            let mut answers = response.map(results_by_producer).unwrap_or_default();
            for QueuedMarker { marker, results } in batch.drain(..) {
                if let Some(answer) = answers.remove(&ProducerId(marker.producer_id.0)) {
                    let _ = results.send(answer);
                }
            }
        }
    }

    async fn deliver(
        &self,
        broker: BrokerId,
        idle: &mut Option<Connection>,
        request: &WriteTxnMarkersRequest,
    ) -> Option<WriteTxnMarkersResponse> {
        let address = self.metadata.view().address(broker, &self.listener)?.clone();
        let open = idle.take().filter(|connection| *connection.address() == address);
        let is_gone =
            self.metadata.until(|now| now.address(broker, &self.listener) != Some(&address));
        let (connection, response) = tokio::select! {
            answer = self.call(&address, open, request) => answer.ok()?,
            // A frozen broker would cost a whole timeout, though its partitions have new leaders.
            () = is_gone => return None,
        };
        *idle = Some(connection);
        Some(response)
    }

    async fn call(
        &self,
        address: &Address,
        open: Option<Connection>,
        request: &WriteTxnMarkersRequest,
    ) -> Result<(Connection, WriteTxnMarkersResponse), ClientError> {
        let mut connection = match open {
            Some(connection) => connection,
            None => Connection::open(address, &self.options).await?,
        };
        let response = connection.call(request).await?;
        Ok((connection, response))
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
