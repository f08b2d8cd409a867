//! The producer's state: its topics, a queue of batches for each partition, and the open
//! transaction.
//!
//! It does no I/O and reads no clock. `Producer::send` fills it, and the senders drain it.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use indexmap::IndexMap;
use tokio::time::Instant;
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, TRANSACTION_ABORTABLE};
use zurau_wire::record::{BatchBuilder, BatchHeader};

use super::config::ProducerConfig;
use super::partitioner::first_available;
use super::queue::{Attempt, BatchIdentity, BatchResponse, Completed, PartitionQueue};
use super::record::{Delivery, ProducerError, ProducerRecord};
use crate::cluster::{ClusterError, Metadata};

/// Why a record could not be taken yet.
pub enum BlockReason {
    UnknownTopic,
    Full,
}

pub enum Pushed {
    Taken { delivery: Delivery, opened_batch: bool },
    Blocked(BlockReason),
}

#[derive(Default)]
pub struct Transaction {
    /// Whether the coordinator knows of the transaction, so that ending it takes an EndTxn request.
    pub started: bool,
    pub failure: Option<ProducerError>,
}

/// Counts of what has been sent, including retries.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProducerMetrics {
    pub requests: u64,
    pub batches: u64,
    pub records: u64,
    pub retried_records: u64,
}

#[derive(Default)]
struct Topic {
    /// Indexed by partition, like `available`. Empty until the topic is known to exist.
    queues: Vec<PartitionQueue>,
    available: Vec<bool>,
    sticky: usize,
    /// The topic's error code in the latest metadata.
    error: Option<ErrorCode>,
}

pub struct RecordAccumulator {
    pub config: ProducerConfig,
    pub first_identity: Option<BatchIdentity>,
    pub transaction: Option<Transaction>,
    /// Set once, after which nothing more is taken or sent.
    pub fatal: Option<ProducerError>,
    /// The latest retriable error, which is reported as the cause if a record times out.
    pub retriable_error: Option<ProducerError>,
    /// Whether metadata must be refreshed, because a topic is new or a leader may have moved.
    pub metadata_stale: bool,
    pub metrics: ProducerMetrics,
    topics: IndexMap<TopicName, Topic>,
    bytes: usize,
}

impl RecordAccumulator {
    pub fn new(config: ProducerConfig, first_identity: Option<BatchIdentity>) -> Self {
        let (transaction, fatal, retriable_error, metadata_stale, metrics, topics, bytes) =
            Default::default();
        Self {
            config,
            first_identity,
            transaction,
            fatal,
            retriable_error,
            metadata_stale,
            metrics,
            topics,
            bytes,
        }
    }

    /// Appends a record to a batch. `now` is called only when a batch ends or begins.
    pub fn push(
        &mut self,
        record: &ProducerRecord,
        timestamp: i64,
        now: &dyn Fn() -> Instant,
    ) -> Result<Pushed, ProducerError> {
        let size = BatchBuilder::size_bound(record.key, record.value, record.headers);
        self.admit(size + BatchHeader::SIZE)?;
        let Some(topic) = self.topics.get_mut(record.topic) else {
            self.topics.insert(record.topic.clone(), Topic::default());
            self.metadata_stale = true;
            return Ok(Pushed::Blocked(BlockReason::UnknownTopic));
        };
        if topic.queues.is_empty() {
            return match topic.error.filter(|code| !code.is_retriable()) {
                Some(code) => Err(ClusterError::from(code).into()),
                None => Ok(Pushed::Blocked(BlockReason::UnknownTopic)),
            };
        }
        if self.bytes + size + BatchHeader::SIZE > self.config.buffer_memory {
            return Ok(Pushed::Blocked(BlockReason::Full));
        }

        let config = &mut self.config;
        let now = LazyCell::new(now);
        let chosen =
            record.partition.or_else(|| config.partitioner.partition(record, &topic.available));
        let partition = chosen.unwrap_or_else(|| {
            if !topic.queues[topic.sticky].has_room(size, config) {
                topic.queues[topic.sticky].end_linger(*now);
                topic.sticky = first_available(&topic.available, topic.sticky + 1);
            }
            topic.sticky as i32
        });
        let queue = usize::try_from(partition).ok().and_then(|index| topic.queues.get_mut(index));
        let queue =
            queue.ok_or_else(|| ProducerError::NoPartition(record.topic.partition(partition)))?;
        let opened_batch = !queue.has_room(size, config);
        if opened_batch {
            queue.open_batch(config, *now);
            self.bytes += BatchHeader::SIZE;
            self.metadata_stale |= queue.leader.is_none();
        }
        let (delivery, grown) = queue.push(record, timestamp);
        self.bytes += grown;
        Ok(Pushed::Taken { delivery, opened_batch })
    }

    fn admit(&self, size: usize) -> Result<(), ProducerError> {
        if let Some(error) = &self.fatal {
            return Err(error.clone());
        }
        if self.config.transactional_id.is_some() {
            self.healthy_transaction()?;
        }
        let ProducerConfig { max_request_size, buffer_memory, .. } = self.config;
        let limits = [("max.request.size", max_request_size), ("buffer.memory", buffer_memory)];
        match limits.into_iter().find(|&(_, limit)| size > limit) {
            Some((setting, limit)) => Err(ProducerError::TooLarge { size, setting, limit }),
            None => Ok(()),
        }
    }

    pub fn healthy_transaction(&self) -> Result<(), ProducerError> {
        match &self.transaction {
            None => Err(ProducerError::Misuse("no transaction is open")),
            Some(Transaction { failure: None, .. }) => Ok(()),
            Some(Transaction { failure: Some(error), .. }) => {
                Err(ProducerError::MustAbort(error.clone().into()))
            }
        }
    }

    pub fn queues(&mut self) -> impl Iterator<Item = &mut PartitionQueue> {
        self.topics.values_mut().flat_map(|topic| &mut topic.queues)
    }

    pub fn queue(&mut self, id: &TopicPartition) -> &mut PartitionQueue {
        &mut self.topics[&id.topic].queues[id.partition as usize]
    }

    pub fn topics(&self) -> Vec<TopicName> {
        self.topics.keys().cloned().collect()
    }

    /// Makes every batch ready to send, without waiting for `linger.ms`.
    pub fn end_linger(&mut self, now: Instant) {
        self.queues().for_each(|queue| queue.end_linger(now));
    }

    /// Applies new metadata, and returns the brokers that lead any of the partitions.
    pub fn update_metadata(&mut self, metadata: &Metadata) -> BTreeSet<BrokerId> {
        let added_to_transaction = self.config.transactional_id.is_none();
        for (name, topic) in &mut self.topics {
            let partitions = metadata.partitions(name);
            topic.error = partitions.err();
            let partitions = partitions.unwrap_or_default();
            if topic.queues.is_empty() && !partitions.is_empty() {
                topic.sticky = fastrand::usize(..partitions.len());
            }
            for index in topic.queues.len()..partitions.len() {
                let id = name.partition(index as i32);
                topic.queues.push(PartitionQueue::new(
                    id,
                    self.first_identity,
                    added_to_transaction,
                ));
            }
            for queue in &mut topic.queues {
                queue.leader = metadata.leader(&queue.id).ok();
                self.metadata_stale |= queue.leader.is_none() && !queue.is_empty();
            }
            topic.available = topic.queues.iter().map(|queue| queue.leader.is_some()).collect();
            self.metadata_stale |=
                topic.queues.is_empty() && topic.error.is_none_or(|e| e.is_retriable());
        }
        self.queues().filter_map(|queue| queue.leader).collect()
    }

    /// When the next batch for `broker` is ready. `None` if that takes an event other than time.
    pub fn ready_at(&mut self, broker: BrokerId) -> Option<Instant> {
        self.queues().filter_map(|queue| Some(queue.ready_at(broker)?.0)).min()
    }

    /// The batches for one request: at most one from each partition, the longest waiting first.
    pub fn drain_for(&mut self, broker: BrokerId, now: Instant) -> Vec<Attempt> {
        let limit = self.config.max_request_size;
        let mut due: Vec<_> = (self.queues())
            .filter_map(|queue| Some((queue.ready_at(broker).filter(|next| next.0 <= now)?, queue)))
            .collect();
        due.sort_by_key(|&((since, _), _)| since);
        let (mut attempts, mut total) = (Vec::new(), 0);
        for ((_, size), queue) in due {
            total += size;
            if total > limit && !attempts.is_empty() {
                break;
            }
            attempts.extend(queue.attempt(broker));
        }
        self.metrics.requests += u64::from(!attempts.is_empty());
        self.metrics.batches += attempts.len() as u64;
        self.metrics.records += attempts.iter().map(Attempt::record_count).sum::<u64>();
        attempts
    }

    pub fn answer(&mut self, attempt: &Attempt, answer: BatchResponse, now: Instant) {
        match &answer {
            BatchResponse::Stored(_) => self.retriable_error = None,
            BatchResponse::Failed { error, .. } if error.is_retriable() => {
                (self.metadata_stale, self.retriable_error) = (true, Some(error.clone()));
            }
            BatchResponse::Failed { .. } => {}
        }
        let TopicPartition { topic, partition } = &attempt.partition;
        let queue = &mut self.topics[topic].queues[*partition as usize];
        match queue.answer(attempt, answer, &self.config, now) {
            Some(completed) => self.on_completed(completed),
            None => self.metrics.retried_records += attempt.record_count(),
        }
    }

    /// Fails the batches that are past `delivery.timeout.ms`, and returns when to check again.
    pub fn expire(&mut self, now: Instant) -> Instant {
        let (mut expired, retriable_error) = (Vec::new(), self.retriable_error.clone());
        for queue in self.queues() {
            expired.extend(std::iter::from_fn(|| queue.expire(now, retriable_error.as_ref())));
        }
        expired.into_iter().for_each(|completed| self.on_completed(completed));
        let earliest = self.queues().filter_map(|queue| queue.next_deadline(now)).min();
        earliest.unwrap_or(now + self.config.delivery_timeout)
    }

    fn on_completed(&mut self, Completed { size, error, in_doubt }: Completed) {
        self.bytes -= size;
        let Some(error) = error else { return };
        let Some(transaction) = &mut self.transaction else { return };
        transaction.failure.get_or_insert(error.clone());
        // Without knowing whether the broker has the batch, no later sequence number is safe.
        if in_doubt || matches!(error, ProducerError::Fenced) {
            self.fail(error);
        }
    }

    /// Handles an error from the transaction coordinator, and returns what to tell the caller. It
    /// is fatal, because the transaction's state is then unknown, unless it says to abort.
    pub fn on_coordinator_error(&mut self, error: ProducerError) -> ProducerError {
        if error.code() != Some(TRANSACTION_ABORTABLE) {
            self.fail(error.clone());
            return error;
        }
        let transaction = self.transaction.get_or_insert_default();
        transaction.started = true;
        transaction.failure.get_or_insert(error.clone());
        let mut unsent = Vec::new();
        for queue in self.queues().filter(|queue| !queue.added_to_transaction) {
            unsent.extend(std::iter::from_fn(|| queue.fail_oldest(&error)));
        }
        unsent.into_iter().for_each(|completed| self.on_completed(completed));
        ProducerError::MustAbort(error.into())
    }

    /// Fails every batch, and all later calls, with a fatal error.
    pub fn fail(&mut self, error: ProducerError) {
        self.queues().for_each(|queue| queue.fail_all(&error));
        self.fatal.get_or_insert(error);
    }
}
