//! What each request means for one transactional id, in each of its states.
//!
//! ```text
//!   Empty --add--> Ongoing --end--> PrepareCommit --markers--> CompleteCommit --add--> Ongoing
//!                     +--end, or fence--> PrepareAbort --markers--> CompleteAbort --add--^
//! ```
//!
//! A rule returns the record to store, and the state changes only once that is committed. Even a
//! retried request stores one. Otherwise a coordinator that has been replaced, and does not know
//! yet, could mistake the producer's next transaction for a retry, and answer it with success.

use std::collections::BTreeSet;
use std::time::Instant;

use zurau_wire::ids::{ProducerEpoch, ProducerId, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Outcome;

use super::{State, TransactionRecord};
use crate::coordinator::Producer;

/// Epoch `i16::MAX` is never given to a producer, so that a higher one is left to fence it with.
const LAST_USABLE_EPOCH: ProducerEpoch = ProducerEpoch(i16::MAX - 1);

/// Refuses a request that may have been delayed on a connection which its sender has given up.
/// The handler closes that connection instead of answering, so a sender that still uses it retries.
pub const SUPERSEDED: ErrorCode = ErrorCode::NetworkException;

pub struct Transaction {
    pub stored: TransactionRecord,
    /// Whether the next record is in flight. There is never more than one.
    pub has_pending_write: bool,
    /// The producer is fenced, though the abort of its transaction is not stored yet. However often
    /// that write is retried, the epoch rises by only one.
    pub is_fenced: bool,
    /// When the newest connection was made on which the producer has been served.
    pub connected_at: Option<Instant>,
    /// What the producer was before it had its own epoch bumped, until it uses the new one. The log
    /// has no field for this, so only the coordinator that answered can recognise a retry.
    pub bumped_from: Option<Producer>,
}

#[derive(Clone, Copy)]
pub struct InitRequest {
    pub timeout_ms: i32,
    /// What a running producer is now, if it wants a new epoch to recover from an error (KIP-360).
    pub current: Option<Producer>,
    /// An unused producer id, once the coordinator has asked for one.
    pub fresh: Option<ProducerId>,
}

/// What InitProducerId leads to.
pub enum Init {
    Store(TransactionRecord),
    /// The previous producer's transaction is open, and has to be aborted first.
    Fence,
    NeedsProducerId,
}

impl Transaction {
    pub fn new(stored: TransactionRecord) -> Self {
        Self {
            stored,
            has_pending_write: false,
            is_fenced: false,
            connected_at: None,
            bumped_from: None,
        }
    }

    /// A transactional id that no producer has used yet.
    pub fn unused(producer_id: ProducerId, now: i64) -> Self {
        let producer = Producer { id: producer_id, epoch: ProducerEpoch::NONE };
        Self::new(TransactionRecord::empty(producer, 0, now))
    }

    pub fn init(&self, asked: InitRequest, now: i64) -> Result<Init, ErrorCode> {
        let InitRequest { timeout_ms, current, fresh } = asked;
        self.check_not_busy()?;
        let holder @ Producer { id, epoch } = self.stored.producer();
        // If the transactional id has expired, its last producer may start again like any other.
        if current.is_some_and(|it| it != holder) && epoch != ProducerEpoch::NONE {
            // Kafka would first abort the holder's open transaction, at a zombie's request.
            if current != self.bumped_from {
                return Err(ErrorCode::InvalidProducerEpoch);
            }
            return Ok(Init::Store(TransactionRecord::empty(holder, timeout_ms, now)));
        }
        let producer = match (self.stored.state, fresh) {
            (State::Ongoing, _) => return Ok(Init::Fence),
            _ if epoch < LAST_USABLE_EPOCH => Producer { id, epoch: epoch.next() },
            (_, Some(id)) => Producer { id, epoch: ProducerEpoch(0) },
            (_, None) => return Ok(Init::NeedsProducerId),
        };
        Ok(Init::Store(TransactionRecord::empty(producer, timeout_ms, now)))
    }

    pub fn add(
        &self,
        producer: Producer,
        mut partitions: BTreeSet<TopicPartition>,
        now: i64,
    ) -> Result<TransactionRecord, ErrorCode> {
        self.check_producer(producer, producer.epoch == self.stored.producer_epoch)?;
        self.check_not_busy()?;
        let started_at = match self.stored.state {
            State::Ongoing => self.stored.started_at,
            _ => now,
        };
        partitions.extend(self.stored.partitions.iter().cloned());
        let state = State::Ongoing;
        Ok(TransactionRecord { state, partitions, started_at, updated_at: now, ..self.stored })
    }

    pub fn end(
        &self,
        producer: Producer,
        outcome: Outcome,
        now: i64,
    ) -> Result<TransactionRecord, ErrorCode> {
        let is_current = match self.stored.state {
            State::Ongoing => producer.epoch == self.stored.producer_epoch,
            _ => producer.epoch >= self.stored.producer_epoch,
        };
        self.check_producer(producer, is_current)?;
        self.check_not_busy()?;
        match (self.stored.state, outcome) {
            (State::Ongoing, _) => Ok(self.prepare(outcome, now)),
            (State::CompleteCommit, Outcome::Commit) | (State::CompleteAbort, Outcome::Abort) => {
                Ok(self.stored.clone())
            }
            _ => Err(ErrorCode::InvalidTxnState),
        }
    }

    /// Admits a request that leads to the state `next`. All of a producer's transactions share one
    /// epoch, so only its connection tells that a request was meant for an earlier one.
    pub fn admit(&mut self, next: State, connected_at: Instant) -> Result<(), ErrorCode> {
        if next != self.stored.state && Some(connected_at) < self.connected_at {
            return Err(SUPERSEDED);
        }
        self.connected_at = self.connected_at.max(Some(connected_at));
        Ok(())
    }

    /// Succeeds if a marker for these partitions is yet to be sent. A write in flight does not
    /// matter: no marker leaves before it is committed.
    pub fn verify(
        &self,
        producer: Producer,
        partitions: &BTreeSet<TopicPartition>,
    ) -> Result<(), ErrorCode> {
        self.check_producer(producer, producer.epoch == self.stored.producer_epoch)?;
        let is_open = self.stored.state == State::Ongoing;
        let is_included = is_open && partitions.is_subset(&self.stored.partitions);
        if is_included { Ok(()) } else { Err(ErrorCode::InvalidTxnState) }
    }

    /// Returns a PrepareAbort with the next epoch, so that its markers fence the producer too.
    pub fn fence(&mut self, now: i64) -> TransactionRecord {
        self.is_fenced = true;
        let producer_epoch = self.stored.producer_epoch.next();
        TransactionRecord { producer_epoch, ..self.prepare(Outcome::Abort, now) }
    }

    pub fn complete(&self, outcome: Outcome, now: i64) -> TransactionRecord {
        let state = match outcome {
            Outcome::Commit => State::CompleteCommit,
            Outcome::Abort => State::CompleteAbort,
        };
        TransactionRecord { state, partitions: BTreeSet::new(), updated_at: now, ..self.stored }
    }

    pub fn is_overdue(&self, now: i64) -> bool {
        let TransactionRecord { state, started_at, timeout_ms, .. } = self.stored;
        let has_timed_out = started_at.saturating_add(timeout_ms.into()) < now;
        state == State::Ongoing && !self.has_pending_write && (has_timed_out || self.is_fenced)
    }

    pub fn is_unused_since(&self, time: i64) -> bool {
        let is_closed = self.stored.state != State::Ongoing && self.check_not_busy().is_ok();
        is_closed && self.stored.updated_at <= time
    }

    fn prepare(&self, outcome: Outcome, now: i64) -> TransactionRecord {
        let state = match outcome {
            Outcome::Commit => State::PrepareCommit,
            Outcome::Abort => State::PrepareAbort,
        };
        TransactionRecord { state, updated_at: now, ..self.stored.clone() }
    }

    fn check_producer(&self, producer: Producer, is_current: bool) -> Result<(), ErrorCode> {
        if producer.id != self.stored.producer_id {
            Err(ErrorCode::InvalidProducerIdMapping)
        } else if !is_current || self.is_fenced {
            Err(ErrorCode::InvalidProducerEpoch)
        } else {
            Ok(())
        }
    }

    fn check_not_busy(&self) -> Result<(), ErrorCode> {
        let is_busy = self.has_pending_write || self.stored.prepared().is_some();
        if is_busy { Err(ErrorCode::ConcurrentTransactions) } else { Ok(()) }
    }
}

impl TransactionRecord {
    fn empty(producer: Producer, timeout_ms: i32, now: i64) -> Self {
        Self {
            producer_id: producer.id,
            producer_epoch: producer.epoch,
            timeout_ms,
            state: State::Empty,
            partitions: BTreeSet::new(),
            updated_at: now,
            started_at: -1,
        }
    }

    pub(super) fn producer(&self) -> Producer {
        Producer { id: self.producer_id, epoch: self.producer_epoch }
    }

    /// The outcome that is decided, while the partitions are still being told.
    pub(super) fn prepared(&self) -> Option<Outcome> {
        match self.state {
            State::PrepareCommit => Some(Outcome::Commit),
            State::PrepareAbort => Some(Outcome::Abort),
            _ => None,
        }
    }
}
