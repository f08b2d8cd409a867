//! One partition's batches, from their first record until their fate is known.
//!
//! Batches leave in order, several at a time. After a failure they leave one at a time, starting
//! again from the oldest, until one gets through.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;
use zurau_wire::ids::{BrokerId, Offset, ProducerEpoch, ProducerId, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::{BatchBuilder, sequence_after};

use super::delivery::Fate;
use super::{Delivered, Delivery, Outgoing, ProducerConfig, ProducerError};

/// What lets a broker recognise a repeated batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub producer: ProducerId,
    pub epoch: ProducerEpoch,
    pub sequence: i32,
}

/// One sending of one batch.
pub struct Attempt {
    pub partition: TopicPartition,
    records: Arc<BatchBuilder>,
    pub stamp: Option<Stamp>,
    serial: u64,
}

impl Attempt {
    pub fn record_count(&self) -> u64 {
        self.records.record_count() as u64
    }

    /// Compresses and checksums, and so is called outside the producer's lock.
    pub fn encode(&self, transactional: bool) -> Bytes {
        let mut batch = BatchBuilder::clone(&self.records);
        if let Some(Stamp { producer, epoch, sequence }) = self.stamp {
            batch = batch.producer(producer, epoch, sequence);
        }
        if transactional { batch.transactional().finish() } else { batch.finish() }
    }
}

/// How an attempt ended.
#[derive(Clone)]
pub enum Answer {
    Stored(Option<Offset>),
    Failed { error: ProducerError, log_start: Option<Offset> },
}

/// A batch whose fate has just been settled.
pub struct Settled {
    pub size: usize,
    pub error: Option<ProducerError>,
    /// It failed, and yet a broker may have it.
    pub in_doubt: bool,
}

struct Pending {
    serial: u64,
    records: Arc<BatchBuilder>,
    fate: Fate,
    /// When it stops waiting for more records.
    due: Instant,
    deadline: Instant,
    stamp: Option<Stamp>,
    /// Once sent, it takes no more records.
    sent: bool,
    in_flight: bool,
    failures: i32,
    last_error: Option<ProducerError>,
}

pub struct Queue {
    pub id: TopicPartition,
    pub leader: Option<BrokerId>,
    /// False while the open transaction's coordinator does not know of this partition.
    pub enlisted: bool,
    batches: VecDeque<Pending>,
    serials: u64,
    /// How many batches are in flight. They all went to `sent_to`.
    in_flight: usize,
    sent_to: BrokerId,
    /// After a failure: when the oldest batch may be tried again.
    retry_at: Option<Instant>,
    /// For the next batch to be stamped. `None` without idempotence.
    next_stamp: Option<Stamp>,
    /// The sequence after the last acknowledged batch, and that batch's offset.
    acknowledged: (i32, Option<Offset>),
    /// The latest stamped batch that was given up, which may have left a hole in the sequence.
    hole: Option<u64>,
}

impl Queue {
    pub fn new(id: TopicPartition, first_stamp: Option<Stamp>, enlisted: bool) -> Self {
        Self {
            id,
            leader: None,
            enlisted,
            batches: VecDeque::new(),
            serials: 0,
            in_flight: 0,
            sent_to: BrokerId::NONE,
            retry_at: None,
            next_stamp: first_stamp,
            acknowledged: (0, None),
            hole: None,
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

    /// Starts a new batch, which ends the wait of the one before.
    pub fn open_batch(&mut self, config: &ProducerConfig, now: Instant) {
        let mut records = BatchBuilder::new(config.compression);
        self.hurry(now);
        if let Some(last) = self.batches.back() {
            records.reserve(last.records.size().min(config.batch_size));
        }
        self.serials += 1;
        self.batches.push_back(Pending {
            serial: self.serials,
            records: Arc::new(records),
            fate: Fate::default(),
            due: now + config.linger,
            deadline: now + config.delivery_timeout,
            stamp: None,
            sent: false,
            in_flight: false,
            failures: 0,
            last_error: None,
        });
    }

    /// Adds to the newest batch. Returns by how many bytes that grew, too.
    pub fn push(&mut self, record: &Outgoing, timestamp: i64) -> (Delivery, usize) {
        let batch = self.batches.back_mut().expect("a batch was opened");
        let records = Arc::make_mut(&mut batch.records);
        let (index, before) = (records.record_count(), records.size());
        records.push_with_headers(timestamp, record.key, record.value, record.headers);
        (Delivery { fate: batch.fate.clone(), index }, records.size() - before)
    }

    /// Ends the newest batch's wait for more records.
    pub fn hurry(&mut self, now: Instant) {
        if let Some(last) = self.batches.back_mut() {
            last.due = last.due.min(now);
        }
    }

    pub fn fates(&self) -> impl Iterator<Item = &Fate> {
        self.batches.iter().map(|batch| &batch.fate)
    }

    /// When the next batch may go to `broker`, and its size. `None` if time alone will not do.
    pub fn next_for(&self, broker: BrokerId) -> Option<(Instant, usize)> {
        let blocked = self.in_flight > 0 && (self.retry_at.is_some() || self.sent_to != broker);
        if self.leader != Some(broker) || !self.enlisted || blocked {
            return None;
        }
        let next = self.batches.iter().find(|batch| !batch.in_flight)?;
        Some((self.retry_at.map_or(next.due, |at| at.max(next.due)), next.records.size()))
    }

    /// Takes the batch that [`Self::next_for`] spoke of.
    pub fn attempt(&mut self, broker: BrokerId) -> Option<Attempt> {
        let batch = self.batches.iter_mut().find(|batch| !batch.in_flight)?;
        if let (None, Some(next)) = (batch.stamp, &mut self.next_stamp) {
            batch.stamp = Some(*next);
            next.sequence = sequence_after(next.sequence, batch.records.record_count());
        }
        (batch.sent, batch.in_flight) = (true, true);
        (self.in_flight, self.sent_to) = (self.in_flight + 1, broker);
        let (partition, records) = (self.id.clone(), batch.records.clone());
        Some(Attempt { partition, records, stamp: batch.stamp, serial: batch.serial })
    }

    /// Takes the answer to an attempt. `None` means that the batch will be sent again.
    pub fn answer(
        &mut self,
        attempt: &Attempt,
        answer: Answer,
        config: &ProducerConfig,
        now: Instant,
    ) -> Option<Settled> {
        let index = self.batches.iter().position(|batch| batch.serial == attempt.serial)?;
        self.batches[index].in_flight = false;
        self.in_flight -= 1;
        let (error, log_start) = match answer {
            Answer::Stored(offset) => return self.stored(index, offset, now),
            Answer::Failed { error, log_start } => (error, log_start),
        };
        let forgotten = error.code() == Some(ErrorCode::UnknownProducerId);
        let out_of_order = forgotten || error.code() == Some(ErrorCode::OutOfOrderSequenceNumber);
        // Behind a batch that failed, being out of order is no fault of this one.
        let excused = out_of_order
            && (index > 0
                || self.batches[index].stamp != attempt.stamp
                || self.restart_sequence(forgotten, log_start, config));
        // Message formats 0 and 1 have no room for a stamp, so the batches go again without one.
        let needs_no_stamp = error.code() == Some(ErrorCode::UnsupportedForMessageFormat)
            && config.idempotence_is_optional
            && attempt.stamp.is_some();
        if needs_no_stamp {
            self.next_stamp = None;
            self.batches.iter_mut().for_each(|batch| batch.stamp = None);
        }
        let excused = excused || needs_no_stamp;
        let batch = &mut self.batches[index];
        if !excused {
            if !error.is_retriable() {
                return self.give_up(index, error);
            }
            batch.failures += 1;
            batch.last_error = Some(error.clone());
            if batch.failures > config.retries {
                return self.give_up(index, error);
            }
        }
        if now >= batch.deadline {
            return self.give_up(index, ProducerError::Expired(error.into()));
        }
        let pause = if excused { Default::default() } else { config.retry_backoff };
        self.retry_at = self.retry_at.max(Some(now + pause));
        None
    }

    fn stored(&mut self, index: usize, offset: Option<Offset>, now: Instant) -> Option<Settled> {
        let batch = self.batches.remove(index)?;
        if let Some(stamp) = batch.stamp.filter(|_| offset > self.acknowledged.1) {
            let next_sequence = sequence_after(stamp.sequence, batch.records.record_count());
            self.acknowledged = (next_sequence, offset);
        }
        self.hole = self.hole.filter(|&hole| hole > batch.serial);
        if self.batches.iter().take_while(|batch| batch.sent).all(|batch| batch.failures == 0) {
            self.retry_at = None;
        }
        let delivered = Delivered { partition: self.id.partition, offset, acknowledged: now };
        let _ = batch.fate.set(Ok(delivered));
        Some(Settled { size: batch.records.size(), error: None, in_doubt: false })
    }

    /// The broker refused the oldest batch's sequence, so it has neither that batch nor a later
    /// one. If there is a harmless reason, all of them are stamped afresh. If not, the broker has
    /// lost records that it acknowledged, which the caller must hear of.
    fn restart_sequence(
        &mut self,
        forgotten: bool,
        log_start: Option<Offset>,
        config: &ProducerConfig,
    ) -> bool {
        let transactional = config.transactional_id.is_some();
        let aged_out = forgotten && (!transactional || log_start > self.acknowledged.1);
        let Some(next) = self.next_stamp.as_mut().filter(|_| aged_out || self.hole.is_some())
        else {
            return false;
        };
        if transactional {
            // Only the coordinator may raise the epoch.
            next.sequence = if forgotten { 0 } else { self.acknowledged.0 };
        } else {
            // A new epoch also fences any copy of the old batches that is still on its way.
            (next.epoch, next.sequence) = (next.epoch.next(), 0);
        }
        self.acknowledged = (next.sequence, None);
        self.hole = None;
        self.batches.iter_mut().for_each(|batch| batch.stamp = None);
        true
    }

    fn give_up(&mut self, index: usize, error: ProducerError) -> Option<Settled> {
        let batch = self.batches.remove(index)?;
        if batch.stamp.is_some() {
            self.hole = self.hole.max(Some(batch.serial));
        }
        let _ = batch.fate.set(Err(error.clone()));
        let in_doubt = batch.failures > 0 || batch.in_flight;
        Some(Settled { size: batch.records.size(), error: Some(error), in_doubt })
    }

    /// Gives up the oldest batch that is past its deadline. One in flight waits for its answer.
    pub fn expire(&mut self, now: Instant, trouble: Option<&ProducerError>) -> Option<Settled> {
        let mut overdue = self.batches.iter().take_while(|batch| batch.deadline <= now);
        let index = overdue.position(|batch| !batch.in_flight)?;
        let cause = self.batches[index].last_error.as_ref().or(trouble).cloned();
        let cause = cause.unwrap_or_else(|| ProducerError::NoLeader(self.id.clone()));
        self.give_up(index, ProducerError::Expired(cause.into()))
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.batches.iter().map(|batch| batch.deadline).find(|&deadline| deadline > now)
    }

    /// Gives up every batch. Answers that are still to come are ignored.
    pub fn abandon(&mut self, error: &ProducerError) {
        while self.give_up(0, error.clone()).is_some() {}
        self.in_flight = 0;
    }
}
