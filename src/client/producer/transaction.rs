//! The producer's dealings with the transaction coordinator.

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

use super::buffer::Transaction;
use super::queue::Stamp;
use super::{Producer, ProducerConfig, ProducerError, Shared};
use crate::cluster::{Cluster, ClusterError};
use crate::consumer::Offsets;
use crate::coordinator::{Coordinator, first_error};

/// A transactional producer's identity, and its line to the coordinator.
pub struct Session {
    coordinator: Mutex<Coordinator>,
    stamp: Stamp,
}

/// Obtains a producer id, if the settings call for one. With a transactional id, this fences its
/// earlier holders and aborts what they left open.
pub async fn identify(
    cluster: &Cluster,
    config: &ProducerConfig,
) -> Result<(Option<Stamp>, Option<Session>), ClusterError> {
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
    let stamp = Stamp { producer, epoch, sequence: 0 };
    Ok((Some(stamp), coordinator.map(|line| Session { coordinator: Mutex::new(line), stamp })))
}

/// Tells the coordinator of each partition that the open transaction is about to write to.
pub async fn keep_enlisting(shared: Arc<Shared>) {
    let Some(session) = &shared.session else { return };
    loop {
        let waiting = shared.until(|buffer| {
            let waiting = buffer.queues().filter(|queue| !queue.enlisted && !queue.is_empty());
            let waiting: Vec<_> = waiting.map(|queue| queue.id.clone()).collect();
            let transaction = buffer.transaction.as_mut().filter(|_| !waiting.is_empty())?;
            transaction.started = true;
            Some(waiting)
        });
        let waiting = waiting.await;
        // Held until the queues are marked, so that the transaction cannot end in between.
        let mut coordinator = session.coordinator.lock().await;
        let outcome = enlist(&mut coordinator, session.stamp, &waiting).await;
        shared.change(|buffer| match outcome {
            Ok(()) => waiting.iter().for_each(|id| buffer.queue(id).enlisted = true),
            Err(error) => buffer.fail(error.into()),
        });
    }
}

async fn enlist(
    coordinator: &mut Coordinator,
    stamp: Stamp,
    partitions: &[TopicPartition],
) -> Result<(), ClusterError> {
    let topics = by_topic(partitions.iter().map(|id| (id, id.partition))).map(|(name, list)| {
        AddPartitionsToTxnTopic::default().with_name(name).with_partitions(list)
    });
    let request = AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(coordinator.id())
        .with_v3_and_below_producer_id(stamp.producer.wire())
        .with_v3_and_below_producer_epoch(stamp.epoch.0)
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
        self.session()?;
        let mut buffer = self.shared.buffer.lock();
        if buffer.transaction.is_some() {
            return Err(ProducerError::Misuse("a transaction is open already"));
        }
        buffer.transaction = Some(Transaction::default());
        buffer.queues().for_each(|queue| queue.enlisted = false);
        Ok(())
    }

    /// Makes a group's offsets part of the open transaction.
    pub async fn send_offsets(
        &mut self,
        group: &str,
        offsets: &Offsets,
    ) -> Result<(), ProducerError> {
        let Session { coordinator, stamp } = self.session()?;
        let patience = self
            .shared
            .change(|buffer| buffer.healthy_transaction().map(|()| buffer.config.max_block))?;
        let mut coordinator = coordinator.lock().await;
        let mut group = Coordinator::of_group(self.shared.cluster.clone(), group, patience);
        let add = AddOffsetsToTxnRequest::default()
            .with_transactional_id(coordinator.id())
            .with_producer_id(stamp.producer.wire())
            .with_producer_epoch(stamp.epoch.0)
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
        if let Some(transaction) = &mut self.shared.buffer.lock().transaction {
            transaction.started = true;
            transaction.failure = transaction.failure.take().or(committed.clone().err());
        }
        committed
    }

    /// Waits for the transaction's records, and then commits or aborts it. After
    /// [`ProducerError::MustAbort`] it is still open. Any other error ends the producer's life.
    pub async fn end_transaction(&mut self, outcome: Outcome) -> Result<(), ProducerError> {
        self.flush().await;
        let Session { coordinator, stamp } = self.session()?;
        let mut coordinator = coordinator.lock().await;
        match self.shared.buffer.lock().healthy_transaction() {
            Err(ProducerError::MustAbort(_)) if outcome == Outcome::Abort => {}
            health => health?,
        }
        let ended = self.shared.buffer.lock().transaction.take();
        if !ended.is_some_and(|transaction| transaction.started) {
            return Ok(());
        }
        let request = EndTxnRequest::default()
            .with_transactional_id(coordinator.id())
            .with_producer_id(stamp.producer.wire())
            .with_producer_epoch(stamp.epoch.0)
            .with_committed(outcome == Outcome::Commit);
        self.or_fail(coordinator.call(&request, |response| response.error_code).await)
    }

    fn session(&self) -> Result<&Session, ProducerError> {
        if let Some(error) = &self.shared.buffer.lock().fatal {
            return Err(error.clone());
        }
        self.shared.session.as_ref().ok_or(ProducerError::Misuse("it has no transactional.id"))
    }

    /// After a failed call to the coordinator, the transaction's state is anyone's guess.
    fn or_fail<T>(&self, result: Result<T, ClusterError>) -> Result<(), ProducerError> {
        let result = result.map(drop).map_err(ProducerError::from);
        result.inspect_err(|error| self.shared.change(|buffer| buffer.fail(error.clone())))
    }
}
