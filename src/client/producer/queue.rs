//! One partition's batches, from their first record until they are acknowledged or fail.
//!
//! A batch is open (it takes records), then in flight, and then stored, failed, or waiting for a
//! retry. The events are a new record, a Produce response, a lost connection and a deadline.
//!
//! - Batches are sent in order, several at a time, and all those in flight go to one broker.
//! - After a failure they are sent one at a time, from the oldest, until one is stored.
//! - A retry keeps its sequence number, unless the broker is known not to have the batch.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;
use zurau_wire::ids::{BrokerId, Offset, ProducerEpoch, ProducerId, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::{BatchBuilder, sequence_after};

use super::config::ProducerConfig;
use super::record::{BatchResult, Delivery, ProducerError, ProducerRecord, RecordMetadata};

/// The producer id, epoch and base sequence of a batch, by which a broker detects duplicates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchIdentity {
    pub producer: ProducerId,
    pub epoch: ProducerEpoch,
    pub sequence: i32,
}

/// One attempt to send a batch.
pub struct Attempt {
    pub partition: TopicPartition,
    records: Arc<BatchBuilder>,
    pub identity: Option<BatchIdentity>,
    serial: u64,
}

impl Attempt {
    pub fn record_count(&self) -> u64 {
        self.records.record_count() as u64
    }

    /// Compresses and checksums, and so is called outside the producer's lock.
    pub fn encode(&self, transactional: bool) -> Bytes {
        let mut batch = BatchBuilder::clone(&self.records);
        if let Some(BatchIdentity { producer, epoch, sequence }) = self.identity {
            batch = batch.producer(producer, epoch, sequence);
        }
        if transactional { batch.transactional().finish() } else { batch.finish() }
    }
}

/// How an attempt ended.
#[derive(Clone)]
pub enum BatchResponse {
    Stored(Option<Offset>),
    Failed { error: ProducerError, log_start: Option<Offset> },
}

/// A batch that has just been stored, or has failed for good.
pub struct Completed {
    pub size: usize,
    pub error: Option<ProducerError>,
    /// Whether a broker may have stored the batch although it failed, as after a lost response.
    pub in_doubt: bool,
}

struct ProducerBatch {
    serial: u64,
    records: Arc<BatchBuilder>,
    batch_result: BatchResult,
    /// When `linger.ms` ends.
    due: Instant,
    deadline: Instant,
    identity: Option<BatchIdentity>,
    /// Once sent, it takes no more records.
    sent: bool,
    in_flight: bool,
    failures: i32,
    last_error: Option<ProducerError>,
}

pub struct PartitionQueue {
    pub id: TopicPartition,
    pub leader: Option<BrokerId>,
    /// False until AddPartitionsToTxn has succeeded for this partition in the open transaction.
    pub added_to_transaction: bool,
    batches: VecDeque<ProducerBatch>,
    serials: u64,
    /// How many batches are in flight. They all went to `sent_to`.
    in_flight: usize,
    sent_to: BrokerId,
    /// After a failure: when the oldest batch may be tried again.
    retry_at: Option<Instant>,
    /// The identity for the next new batch. `None` without idempotence.
    next_identity: Option<BatchIdentity>,
    /// The sequence after the last acknowledged batch, and that batch's offset.
    acknowledged: (i32, Option<Offset>),
    /// The serial of the latest batch that failed for good after taking sequence numbers. The
    /// broker may see a gap in the sequence there.
    sequence_gap: Option<u64>,
}

impl PartitionQueue {
    pub fn new(
        id: TopicPartition,
        first_identity: Option<BatchIdentity>,
        added_to_transaction: bool,
    ) -> Self {
        Self {
            id,
            leader: None,
            added_to_transaction,
            batches: VecDeque::new(),
            serials: 0,
            in_flight: 0,
            sent_to: BrokerId::NONE,
            retry_at: None,
            next_identity: first_identity,
            acknowledged: (0, None),
            sequence_gap: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Whether the newest batch can take a record of this size.
    pub fn has_room(&self, size: usize, config: &ProducerConfig) -> bool {
        let limit = config.batch_size.min(config.max_request_size);
        self.batches.back().is_some_and(|last| !last.sent && last.records.size() + size <= limit)
    }

    /// Starts a new batch, and makes the previous one ready to send.
    pub fn open_batch(&mut self, config: &ProducerConfig, now: Instant) {
        let mut records = BatchBuilder::new(config.compression);
        self.end_linger(now);
        if let Some(last) = self.batches.back() {
            records.reserve(last.records.size().min(config.batch_size));
        }
        self.serials += 1;
        self.batches.push_back(ProducerBatch {
            serial: self.serials,
            records: Arc::new(records),
            batch_result: BatchResult::default(),
            due: now + config.linger,
            deadline: now + config.delivery_timeout,
            identity: None,
            sent: false,
            in_flight: false,
            failures: 0,
            last_error: None,
        });
    }

    /// Appends to the newest batch. Also returns by how many bytes the batch grew.
    pub fn push(&mut self, record: &ProducerRecord, timestamp: i64) -> (Delivery, usize) {
        let batch = self.batches.back_mut().expect("a batch was opened");
        let records = Arc::make_mut(&mut batch.records);
        let (index, before) = (records.record_count(), records.size());
        records.push_with_headers(timestamp, record.key, record.value, record.headers);
        (Delivery { batch_result: batch.batch_result.clone(), index }, records.size() - before)
    }

    /// Makes the newest batch ready to send, without waiting for `linger.ms`.
    pub fn end_linger(&mut self, now: Instant) {
        if let Some(last) = self.batches.back_mut() {
            last.due = last.due.min(now);
        }
    }

    pub fn batch_results(&self) -> impl Iterator<Item = &BatchResult> {
        self.batches.iter().map(|batch| &batch.batch_result)
    }

    /// When the next batch may go to `broker`, and its size. `None` if the queue is empty or
    /// blocked.
    pub fn ready_at(&self, broker: BrokerId) -> Option<(Instant, usize)> {
        let blocked = self.in_flight > 0 && (self.retry_at.is_some() || self.sent_to != broker);
        if self.leader != Some(broker) || !self.added_to_transaction || blocked {
            return None;
        }
        let next = self.batches.iter().find(|batch| !batch.in_flight)?;
        Some((self.retry_at.map_or(next.due, |at| at.max(next.due)), next.records.size()))
    }

    /// Marks the batch that [`Self::ready_at`] described as in flight, and returns it.
    pub fn attempt(&mut self, broker: BrokerId) -> Option<Attempt> {
        let batch = self.batches.iter_mut().find(|batch| !batch.in_flight)?;
        if let (None, Some(next)) = (batch.identity, &mut self.next_identity) {
            batch.identity = Some(*next);
            next.sequence = sequence_after(next.sequence, batch.records.record_count());
        }
        (batch.sent, batch.in_flight) = (true, true);
        (self.in_flight, self.sent_to) = (self.in_flight + 1, broker);
        let (partition, records) = (self.id.clone(), batch.records.clone());
        Some(Attempt { partition, records, identity: batch.identity, serial: batch.serial })
    }

    /// Handles the response to an attempt. `None` means that the batch will be sent again.
    pub fn answer(
        &mut self,
        attempt: &Attempt,
        answer: BatchResponse,
        config: &ProducerConfig,
        now: Instant,
    ) -> Option<Completed> {
        let index = self.batches.iter().position(|batch| batch.serial == attempt.serial)?;
        self.batches[index].in_flight = false;
        self.in_flight -= 1;
        let (error, log_start) = match answer {
            BatchResponse::Stored(offset) => return self.stored(index, offset, now),
            BatchResponse::Failed { error, log_start } => (error, log_start),
        };
        let unknown_producer = error.code() == Some(ErrorCode::UnknownProducerId);
        let out_of_order =
            unknown_producer || error.code() == Some(ErrorCode::OutOfOrderSequenceNumber);
        // A sequence error that an earlier batch caused does not count against `retries`.
        let is_free_retry = out_of_order
            && (index > 0
                || self.batches[index].identity != attempt.identity
                || self.restart_sequence(unknown_producer, log_start, config));
        // Message formats 0 and 1 have no producer id, so the batches are resent without one.
        let drops_idempotence = error.code() == Some(ErrorCode::UnsupportedForMessageFormat)
            && config.idempotence_is_optional
            && attempt.identity.is_some();
        if drops_idempotence {
            self.next_identity = None;
            self.batches.iter_mut().for_each(|batch| batch.identity = None);
        }
        let is_free_retry = is_free_retry || drops_idempotence;
        let batch = &mut self.batches[index];
        if !is_free_retry {
            if !error.is_retriable() {
                return self.fail_batch(index, error);
            }
            batch.failures += 1;
            batch.last_error = Some(error.clone());
            if batch.failures > config.retries {
                return self.fail_batch(index, error);
            }
        }
        if now >= batch.deadline {
            return self.fail_batch(index, ProducerError::Expired(error.into()));
        }
        let pause = if is_free_retry { Default::default() } else { config.retry_backoff };
        self.retry_at = self.retry_at.max(Some(now + pause));
        None
    }

    fn stored(&mut self, index: usize, offset: Option<Offset>, now: Instant) -> Option<Completed> {
        let batch = self.batches.remove(index)?;
        if let Some(identity) = batch.identity.filter(|_| offset > self.acknowledged.1) {
            let next_sequence = sequence_after(identity.sequence, batch.records.record_count());
            self.acknowledged = (next_sequence, offset);
        }
        self.sequence_gap = self.sequence_gap.filter(|&sequence_gap| sequence_gap > batch.serial);
        if self.batches.iter().take_while(|batch| batch.sent).all(|batch| batch.failures == 0) {
            self.retry_at = None;
        }
        let delivered = RecordMetadata { partition: self.id.partition, offset, acknowledged: now };
        let _ = batch.batch_result.set(Ok(delivered));
        Some(Completed { size: batch.records.size(), error: None, in_doubt: false })
    }

    /// Handles a sequence error on the oldest batch, which means that the broker has neither it nor
    /// a later one. If the cause is a gap of our own or expired producer state, all batches get new
    /// sequence numbers. Otherwise this returns false: the broker has lost acknowledged records,
    /// and the caller must be told.
    fn restart_sequence(
        &mut self,
        unknown_producer: bool,
        log_start: Option<Offset>,
        config: &ProducerConfig,
    ) -> bool {
        let transactional = config.transactional_id.is_some();
        let aged_out = unknown_producer && (!transactional || log_start > self.acknowledged.1);
        let Some(next) =
            self.next_identity.as_mut().filter(|_| aged_out || self.sequence_gap.is_some())
        else {
            return false;
        };
        if transactional {
            // A transactional producer keeps its epoch, because only the coordinator may bump it.
            next.sequence = if unknown_producer { 0 } else { self.acknowledged.0 };
        } else {
            // A new epoch also fences any copy of the old batches that is still on its way.
            (next.epoch, next.sequence) = (next.epoch.next(), 0);
        }
        self.acknowledged = (next.sequence, None);
        self.sequence_gap = None;
        self.batches.iter_mut().for_each(|batch| batch.identity = None);
        true
    }

    fn fail_batch(&mut self, index: usize, error: ProducerError) -> Option<Completed> {
        let batch = self.batches.remove(index)?;
        if batch.identity.is_some() {
            self.sequence_gap = self.sequence_gap.max(Some(batch.serial));
        }
        let _ = batch.batch_result.set(Err(error.clone()));
        let in_doubt = batch.failures > 0 || batch.in_flight;
        Some(Completed { size: batch.records.size(), error: Some(error), in_doubt })
    }

    /// Fails the oldest batch that is past its deadline. A batch in flight waits for its response.
    pub fn expire(
        &mut self,
        now: Instant,
        retriable_error: Option<&ProducerError>,
    ) -> Option<Completed> {
        let mut overdue = self.batches.iter().take_while(|batch| batch.deadline <= now);
        let index = overdue.position(|batch| !batch.in_flight)?;
        let cause = self.batches[index].last_error.as_ref().or(retriable_error).cloned();
        let cause = cause.unwrap_or_else(|| ProducerError::NoLeader(self.id.clone()));
        self.fail_batch(index, ProducerError::Expired(cause.into()))
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.batches.iter().map(|batch| batch.deadline).find(|&deadline| deadline > now)
    }

    pub fn fail_oldest(&mut self, error: &ProducerError) -> Option<Completed> {
        self.fail_batch(0, error.clone())
    }

    /// Fails every batch. Responses that arrive later are ignored.
    pub fn fail_all(&mut self, error: &ProducerError) {
        while self.fail_oldest(error).is_some() {}
        self.in_flight = 0;
    }
}
