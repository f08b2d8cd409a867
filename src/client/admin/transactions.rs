//! The admin client's calls about producers and transactions.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::describe_producers_response::ProducerState;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeTransactionsRequest, ListTransactionsRequest,
    WriteTxnMarkersRequest, list_transactions_response,
};
use zurau_wire::ids::{BrokerId, CoordinatorEpoch, ProducerEpoch, ProducerId, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Wire, by_topic, outcome, text};

use super::{Admin, PerPartition};
use crate::cluster::{ClusterError, CoordinatorKey, Topics};
use crate::flatten;

/// Marks an answer to ListTransactions from which ACLs may have removed a producer that was asked
/// for. Without it, a hidden transaction would look like one that hangs. Kafka has no such field.
pub const HIDDEN_TRANSACTIONS_TAG: i32 = 24_120;

#[derive(Default)]
pub struct TransactionList {
    /// Each transactional id comes with its coordinator.
    pub listed: Vec<(BrokerId, list_transactions_response::TransactionState)>,
    /// Whether a broker has set [`HIDDEN_TRANSACTIONS_TAG`].
    pub may_hide_some: bool,
}

impl Admin {
    /// The producers of each partition, as its leader knows them, or the replica on `broker`.
    pub async fn producers(
        &self,
        partitions: impl IntoIterator<Item = TopicPartition>,
        broker: Option<BrokerId>,
    ) -> Result<PerPartition<Vec<ProducerState>>, ClusterError> {
        let ask = |broker, wanted: BTreeMap<TopicPartition, ()>| async move {
            let topics = by_topic(wanted.keys().map(|id| (id, id.partition))).map(|(name, all)| {
                TopicRequest::default().with_name(name).with_partition_indexes(all)
            });
            let request = DescribeProducersRequest::default().with_topics(topics.collect());
            let response = self.cluster.call(broker, &request).await?;
            let topics = response.topics.iter().map(|it| (it.name.as_str(), &it.partitions));
            let answers = flatten(topics, |it| {
                (it.partition_index, outcome(it.error_code).map(|()| it.active_producers.clone()))
            });
            Ok(answers.collect())
        };
        let wanted = partitions.into_iter().map(|id| (id, ())).collect();
        match broker {
            Some(broker) => ask(broker, wanted).await,
            None => self.ask_leaders(&wanted, ask).await,
        }
    }

    /// Asks every live broker.
    pub async fn list_transactions(
        &self,
        filters: &ListTransactionsRequest,
    ) -> Result<TransactionList, ClusterError> {
        let attempt = || async {
            let brokers = self.cluster.metadata(Topics::Named(&[])).await?.brokers;
            let lists = brokers.into_keys().map(|broker| async move {
                let response = self.cluster.call(broker, filters).await?;
                outcome(response.error_code)?;
                Ok::<_, ClusterError>((broker, response))
            });
            let mut all = TransactionList::default();
            for (broker, response) in try_join_all(lists).await? {
                all.may_hide_some |=
                    response.unknown_tagged_fields.contains_key(&HIDDEN_TRANSACTIONS_TAG);
                all.listed.extend(response.transaction_states.into_iter().map(|it| (broker, it)));
            }
            Ok(all)
        };
        self.cluster.retry(attempt).await
    }

    /// Gives the coordinator too. `None` if it does not know the id.
    pub async fn describe_transaction(
        &self,
        id: &str,
    ) -> Result<Option<(BrokerId, TransactionState)>, ClusterError> {
        let request =
            DescribeTransactionsRequest::default().with_transactional_ids(vec![text(id).into()]);
        let attempt = || async {
            let coordinator = self.cluster.coordinator(CoordinatorKey::Transaction(id)).await?;
            let mut states = self.cluster.call(coordinator, &request).await?.transaction_states;
            let state = states.pop().ok_or(ErrorCode::UnknownServerError)?;
            match outcome(state.error_code) {
                Ok(()) => Ok(Some((coordinator, state))),
                Err(ErrorCode::TransactionalIdNotFound) => Ok(None),
                Err(code) => Err(code.into()),
            }
        };
        self.cluster.retry(attempt).await
    }

    /// Writes an abort marker into one partition, without the coordinator's knowledge. It is sent
    /// only once, because a second one could end the producer's next transaction.
    pub async fn abort_transaction(
        &self,
        partition: &TopicPartition,
        (producer, epoch): (ProducerId, ProducerEpoch),
        coordinator_epoch: CoordinatorEpoch,
    ) -> Result<(), ClusterError> {
        let topic = WritableTxnMarkerTopic::default()
            .with_name(partition.topic.wire())
            .with_partition_indexes(vec![partition.partition]);
        let marker = WritableTxnMarker::default()
            .with_producer_id(producer.wire())
            .with_producer_epoch(epoch.0)
            .with_coordinator_epoch(coordinator_epoch.0)
            .with_topics(vec![topic]);
        let metadata = self.metadata(Topics::Named(std::slice::from_ref(&partition.topic))).await?;
        let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
        let response = self.cluster.call(metadata.leader(partition)?, &request).await?;
        let topics = response.markers.iter().flat_map(|marker| &marker.topics);
        let answer = topics.flat_map(|topic| &topic.partitions).next();
        Ok(outcome(answer.ok_or(ErrorCode::UnknownServerError)?.error_code)?)
    }
}
