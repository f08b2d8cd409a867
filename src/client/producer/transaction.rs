//! The producer's requests to the transaction coordinator.

use std::sync::Arc;

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, EndTxnRequest,
    InitProducerIdRequest, TxnOffsetCommitRequest,
};
use tokio::sync::Mutex;
use zurau_wire::ids::{ProducerEpoch, ProducerId, TopicPartition};
use zurau_wire::protocol::{self, ErrorCode, Wire, by_topic};
use zurau_wire::record::Outcome;

use super::accumulator::Transaction;
use super::queue::BatchIdentity;
use super::{Producer, ProducerConfig, ProducerError, Shared};
use crate::cluster::{Cluster, ClusterError};
use crate::consumer::Offsets;
use crate::coordinator::{Coordinator, first_error};

/// A transactional producer's id and epoch, and its connection to the coordinator.
pub struct TransactionManager {
    coordinator: Mutex<Coordinator>,
    identity: BatchIdentity,
}

/// Obtains a producer id, if the settings call for one. With a transactional id, this fences its
/// earlier holders and aborts what they left open.
pub async fn init_producer_id(
    cluster: &Cluster,
    config: &ProducerConfig,
) -> Result<(Option<BatchIdentity>, Option<TransactionManager>), ClusterError> {
    let request = InitProducerIdRequest::default()
        .with_transactional_id(None)
        .with_transaction_timeout_ms(config.transaction_timeout_ms);
    let (response, coordinator) = match &config.transactional_id {
        None if !config.idempotent => return Ok((None, None)),
        None => {
            let attempt = || async {
                let response = cluster.call_any(&request).await?;
                protocol::outcome(response.error_code)?;
                Ok(response)
            };
            (cluster.retry(attempt).await?, None)
        }
        Some(id) => {
            let mut coordinator =
                Coordinator::of_transaction(cluster.clone(), id, config.max_block);
            let request = request.with_transactional_id(Some(coordinator.id()));
            (coordinator.call(&request, |response| response.error_code).await?, Some(coordinator))
        }
    };
    let (producer, epoch) =
        (ProducerId(response.producer_id.0), ProducerEpoch(response.producer_epoch));
    let identity = BatchIdentity { producer, epoch, sequence: 0 };
    Ok((
        Some(identity),
        coordinator
            .map(|connected| TransactionManager { coordinator: Mutex::new(connected), identity }),
    ))
}

/// Tells the coordinator of each partition that the open transaction is about to write to.
pub async fn add_partitions_loop(shared: Arc<Shared>) {
    let Some(transaction_manager) = &shared.transaction_manager else { return };
    loop {
        let waiting = shared.until(|accumulator| {
            let waiting = accumulator
                .queues()
                .filter(|queue| !queue.added_to_transaction && !queue.is_empty());
            let waiting: Vec<_> = waiting.map(|queue| queue.id.clone()).collect();
            let transaction = accumulator.transaction.as_mut().filter(|_| !waiting.is_empty())?;
            transaction.started = true;
            Some(waiting)
        });
        let waiting = waiting.await;
        // The lock is held until the queues are marked, so the transaction cannot end in between.
        let mut coordinator = transaction_manager.coordinator.lock().await;
        let outcome =
            add_partitions(&mut coordinator, transaction_manager.identity, &waiting).await;
        shared.change(|accumulator| match outcome {
            Ok(()) => {
                waiting.iter().for_each(|id| accumulator.queue(id).added_to_transaction = true)
            }
            Err(error) => drop(accumulator.on_coordinator_error(error.into())),
        });
    }
}

async fn add_partitions(
    coordinator: &mut Coordinator,
    identity: BatchIdentity,
    partitions: &[TopicPartition],
) -> Result<(), ClusterError> {
    let topics = by_topic(partitions.iter().map(|id| (id, id.partition))).map(|(name, list)| {
        AddPartitionsToTxnTopic::default().with_name(name).with_partitions(list)
    });
    let request = AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(coordinator.id())
        .with_v3_and_below_producer_id(identity.producer.wire())
        .with_v3_and_below_producer_epoch(identity.epoch.0)
        .with_v3_and_below_topics(topics.collect());
    let cause = |response: &AddPartitionsToTxnResponse| {
        let topics = response.results_by_topic_v3_and_below.iter();
        let results = topics.flat_map(|topic| &topic.results_by_partition);
        let codes = results.map(|result| result.partition_error_code);
        first_error(codes.filter(|&code| code != ErrorCode::OperationNotAttempted.code()))
    };
    coordinator.call(&request, cause).await.map(drop)
}

impl Producer {
    pub fn begin_transaction(&mut self) -> Result<(), ProducerError> {
        self.transaction_manager()?;
        let mut accumulator = self.shared.accumulator.lock();
        if accumulator.transaction.is_some() {
            return Err(ProducerError::Misuse("a transaction is open already"));
        }
        accumulator.transaction = Some(Transaction::default());
        accumulator.queues().for_each(|queue| queue.added_to_transaction = false);
        Ok(())
    }

    /// Makes a group's offsets part of the open transaction.
    pub async fn send_offsets(
        &mut self,
        group: &str,
        offsets: &Offsets,
    ) -> Result<(), ProducerError> {
        let TransactionManager { coordinator, identity } = self.transaction_manager()?;
        let retry_timeout = self.shared.change(|accumulator| {
            accumulator.healthy_transaction().map(|()| accumulator.config.max_block)
        })?;
        let mut coordinator = coordinator.lock().await;
        let mut group = Coordinator::of_group(self.shared.cluster.clone(), group, retry_timeout);
        let add = AddOffsetsToTxnRequest::default()
            .with_transactional_id(coordinator.id())
            .with_producer_id(identity.producer.wire())
            .with_producer_epoch(identity.epoch.0)
            .with_group_id(group.id());
        let added = coordinator.call(&add, |response| response.error_code).await;
        self.or_fail(added)?;

        let partitions = offsets.iter().map(|(id, offset)| {
            let entry =
                TxnOffsetCommitRequestPartition::default().with_partition_index(id.partition);
            (id, entry.with_committed_offset(offset.0))
        });
        let topics = by_topic(partitions).map(|(name, list)| {
            TxnOffsetCommitRequestTopic::default().with_name(name).with_partitions(list)
        });
        let commit = TxnOffsetCommitRequest::default()
            .with_transactional_id(add.transactional_id)
            .with_producer_id(add.producer_id)
            .with_producer_epoch(add.producer_epoch)
            .with_group_id(add.group_id)
            .with_topics(topics.collect());
        let committed = group.call(&commit, |response| {
            let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
            first_error(partitions.map(|entry| entry.error_code))
        });
        let committed = committed.await.map(drop).map_err(ProducerError::from);
        if let Some(transaction) = &mut self.shared.accumulator.lock().transaction {
            transaction.started = true;
            transaction.failure = transaction.failure.take().or(committed.clone().err());
        }
        committed
    }

    /// Flushes, and then commits or aborts the transaction. After [`ProducerError::MustAbort`] the
    /// transaction is still open. Any other error is fatal to the producer.
    pub async fn end_transaction(&mut self, outcome: Outcome) -> Result<(), ProducerError> {
        self.flush().await;
        let TransactionManager { coordinator, identity } = self.transaction_manager()?;
        let mut coordinator = coordinator.lock().await;
        match self.shared.accumulator.lock().healthy_transaction() {
            Err(ProducerError::MustAbort(_)) if outcome == Outcome::Abort => {}
            health => health?,
        }
        let ended = self.shared.accumulator.lock().transaction.take();
        if !ended.is_some_and(|transaction| transaction.started) {
            return Ok(());
        }
        let request = EndTxnRequest::default()
            .with_transactional_id(coordinator.id())
            .with_producer_id(identity.producer.wire())
            .with_producer_epoch(identity.epoch.0)
            .with_committed(outcome == Outcome::Commit);
        self.or_fail(coordinator.call(&request, |response| response.error_code).await)
    }

    fn transaction_manager(&self) -> Result<&TransactionManager, ProducerError> {
        if let Some(error) = &self.shared.accumulator.lock().fatal {
            return Err(error.clone());
        }
        self.shared
            .transaction_manager
            .as_ref()
            .ok_or(ProducerError::Misuse("it has no transactional.id"))
    }

    fn or_fail<T>(&self, result: Result<T, ClusterError>) -> Result<(), ProducerError> {
        result.map(drop).map_err(|error| {
            self.shared.change(|accumulator| accumulator.on_coordinator_error(error.into()))
        })
    }
}
