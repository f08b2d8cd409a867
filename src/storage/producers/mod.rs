//! What a partition knows of its idempotent and transactional producers. All of it follows from
//! the batches, so a follower or a restarted broker comes to the same state as the leader.

pub mod snapshot;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use zurau_wire::ids::{CoordinatorEpoch, LeaderEpoch, Offset, ProducerEpoch, ProducerId};
use zurau_wire::record::{BatchHeader, Checked, Marker, Outcome, TransactionGuard, sequence_after};

use super::index::AbortedTransaction;

/// A producer has at most this many requests in flight, and may retry any of them.
const REMEMBERED_BATCHES: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProducerError {
    #[error("the producer's epoch {found} is older than {current}")]
    Fenced { found: ProducerEpoch, current: ProducerEpoch },
    #[error("sequence {found} is not the first, and nothing is known of this producer")]
    Unknown { found: i32 },
    #[error("the producer's sequence is {found} where {expected} must follow")]
    OutOfSequence { found: i32, expected: i32 },
    #[error("the producer has a transaction open, and this batch is not part of it")]
    InTransaction,
    #[error("the coordinator's epoch {found} is older than {current}")]
    StaleCoordinator { found: CoordinatorEpoch, current: CoordinatorEpoch },
    #[error("a marker or a new leader epoch came after its transaction was verified")]
    VerificationOutdated,
}

/// What a leader knows of one producer's transaction before it asks the coordinator.
#[derive(Clone, Copy, Debug)]
pub struct TransactionStatus {
    /// Whether the log has a write of it and no marker yet. Then there is no need to ask, because
    /// the marker that ends that write ends a further one too.
    pub is_open: bool,
    /// The epoch of the coordinator that wrote the producer's last marker.
    pub coordinator_epoch: CoordinatorEpoch,
    pub guard: TransactionGuard,
}

/// What DescribeProducers tells of one producer.
#[derive(Clone, Copy, Debug)]
pub struct ActiveProducer {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    pub coordinator_epoch: CoordinatorEpoch,
    /// `None` if it has written only markers in this epoch.
    pub last_sequence: Option<i32>,
    pub last_timestamp: i64,
    /// The first offset of its open transaction.
    pub transaction: Option<Offset>,
}

/// A batch that is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    pub first_offset: Offset,
    pub last_offset: Offset,
    pub last_sequence: i32,
    pub timestamp: i64,
}

impl Written {
    fn has_sequences_of(&self, batch: &BatchHeader) -> bool {
        self.last_sequence == batch.last_sequence()
            && self.last_offset - self.first_offset == batch.last_offset - batch.base_offset
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Producer {
    epoch: ProducerEpoch,
    coordinator_epoch: CoordinatorEpoch,
    last_timestamp: i64,
    /// When its last batch arrived, which can be long after that batch's timestamp. No snapshot
    /// holds it.
    arrived_ms: i64,
    /// The latest batches of this epoch, oldest first.
    batches: VecDeque<Written>,
    /// The first offset of its open transaction.
    transaction: Option<Offset>,
    /// Only guards look at this, and none outlives a leader epoch, so no snapshot holds it.
    last_marker: Offset,
}

impl Producer {
    const UNKNOWN: Self = Self {
        epoch: ProducerEpoch::NONE,
        coordinator_epoch: CoordinatorEpoch::NONE,
        last_timestamp: 0,
        arrived_ms: 0,
        batches: VecDeque::new(),
        transaction: None,
        last_marker: Offset::NONE,
    };

    fn check_sequence(&self, batch: &BatchHeader) -> Result<(), ProducerError> {
        let found = batch.base_sequence;
        let expected = match self.batches.back() {
            _ if self.epoch != ProducerEpoch::NONE && batch.producer_epoch != self.epoch => 0,
            Some(last) if last.last_sequence >= 0 => sequence_after(last.last_sequence, 1),
            _ if found == 0 => 0,
            _ => return Err(ProducerError::Unknown { found }),
        };
        if found == expected {
            Ok(())
        } else {
            Err(ProducerError::OutOfSequence { found, expected })
        }
    }

    fn remember(&mut self, batch: Written) {
        if self.batches.len() == REMEMBERED_BATCHES {
            self.batches.pop_front();
        }
        self.batches.push_back(batch);
    }
}

/// Identifies a producer's last batch. Compaction keeps it, so that the producer's epoch and
/// sequence can be rebuilt from the log.
#[derive(Clone, Copy, Debug)]
pub enum LastBatch {
    Data { last_offset: Offset },
    Marker { epoch: ProducerEpoch },
}

impl LastBatch {
    pub fn is(self, batch: &BatchHeader) -> bool {
        match self {
            Self::Data { last_offset } => batch.last_offset == last_offset,
            Self::Marker { epoch } => batch.is_control && batch.producer_epoch == epoch,
        }
    }
}

#[derive(Default)]
pub struct Producers {
    by_id: HashMap<ProducerId, Producer>,
    /// The first offset of each open transaction, with the time at which this broker learnt of it.
    open: BTreeMap<Offset, i64>,
    /// The offsets in `open`, and the first offsets of the transactions in `unreplicated`.
    unstable: BTreeSet<Offset>,
    /// First offset and marker of each transaction whose marker the high watermark has not passed.
    unreplicated: VecDeque<(Offset, Offset)>,
}

impl Producers {
    /// Checks whether a leader may append this batch, and returns the original if it is a retry.
    /// `sequenced` is false for a coordinator's batches, which have no sequence numbers.
    pub fn check(
        &self,
        batch: &BatchHeader,
        marker: Option<Marker>,
        sequenced: bool,
    ) -> Result<Option<Written>, ProducerError> {
        if !batch.has_producer_id() {
            return Ok(None);
        }
        let unknown = Producer::UNKNOWN;
        let producer = self.by_id.get(&batch.producer_id).unwrap_or(&unknown);
        if batch.producer_epoch < producer.epoch {
            let (found, current) = (batch.producer_epoch, producer.epoch);
            return Err(ProducerError::Fenced { found, current });
        }
        if sequenced {
            let original = producer.batches.iter().find(|written| written.has_sequences_of(batch));
            if original.is_some() && batch.producer_epoch == producer.epoch {
                return Ok(original.copied());
            }
            producer.check_sequence(batch)?;
        }
        let current = producer.coordinator_epoch;
        match marker.map(|marker| marker.coordinator_epoch) {
            Some(found) if found < current => {
                Err(ProducerError::StaleCoordinator { found, current })
            }
            None if producer.transaction.is_some() && !batch.is_transactional => {
                Err(ProducerError::InTransaction)
            }
            _ => Ok(None),
        }
    }

    /// Whether the producer has stored this sequence or a later one, in the same epoch.
    pub fn has_passed(&self, id: ProducerId, epoch: ProducerEpoch, sequence: i32) -> bool {
        let producer = self.by_id.get(&id).filter(|it| it.epoch == epoch);
        // Sequences wrap around to 0, so the nearer way round decides.
        let lead = |last: &Written| last.last_sequence.wrapping_sub(sequence) & i32::MAX;
        producer.and_then(|it| it.batches.back()).is_some_and(|last| lead(last) < i32::MAX / 2)
    }

    pub fn active(&self) -> impl Iterator<Item = ActiveProducer> {
        self.by_id.iter().map(|(&id, producer)| ActiveProducer {
            id,
            epoch: producer.epoch,
            coordinator_epoch: producer.coordinator_epoch,
            last_sequence: producer.batches.back().map(|batch| batch.last_sequence),
            last_timestamp: producer.last_timestamp,
            transaction: producer.transaction,
        })
    }

    /// `leader_epoch` is the latest that the log knows.
    pub fn transaction_status(
        &self,
        id: ProducerId,
        epoch: ProducerEpoch,
        leader_epoch: Option<LeaderEpoch>,
    ) -> TransactionStatus {
        let unknown = Producer::UNKNOWN;
        let producer = self.by_id.get(&id).unwrap_or(&unknown);
        let leader_epoch = leader_epoch.unwrap_or(LeaderEpoch::NONE);
        TransactionStatus {
            is_open: producer.transaction.is_some() && producer.epoch == epoch,
            coordinator_epoch: producer.coordinator_epoch,
            guard: TransactionGuard { leader_epoch, last_marker: producer.last_marker },
        }
    }

    /// Refuses a batch whose guard no longer holds.
    pub fn check_guard(
        &self,
        batch: &Checked,
        leader_epoch: Option<LeaderEpoch>,
    ) -> Result<(), ProducerError> {
        let Some(guard) = batch.guard else { return Ok(()) };
        let BatchHeader { producer_id, producer_epoch, .. } = *batch.header();
        let holds =
            self.transaction_status(producer_id, producer_epoch, leader_epoch).guard == guard;
        if holds { Ok(()) } else { Err(ProducerError::VerificationOutdated) }
    }

    /// Takes in a batch of the log. An abort marker yields its entry for the transaction index.
    pub fn apply(
        &mut self,
        batch: &BatchHeader,
        marker: Option<Marker>,
        now_ms: i64,
    ) -> Option<AbortedTransaction> {
        if !batch.has_producer_id() || (batch.is_control && marker.is_none()) {
            return None;
        }
        let producer = self.by_id.entry(batch.producer_id).or_insert(Producer::UNKNOWN);
        if producer.epoch != batch.producer_epoch {
            producer.epoch = batch.producer_epoch;
            producer.batches.clear();
        }
        let timestamp = if batch.max_timestamp < 0 { now_ms } else { batch.max_timestamp };
        (producer.last_timestamp, producer.arrived_ms) = (timestamp, now_ms);
        let (first_offset, last_offset) = (batch.base_offset, batch.last_offset);

        let Some(marker) = marker else {
            let last_sequence = batch.last_sequence();
            producer.remember(Written { first_offset, last_offset, last_sequence, timestamp });
            if batch.is_transactional && producer.transaction.is_none() {
                producer.transaction = Some(first_offset);
                self.open.insert(first_offset, now_ms);
                self.unstable.insert(first_offset);
            }
            return None;
        };
        producer.coordinator_epoch = marker.coordinator_epoch;
        producer.last_marker = last_offset;
        let first_offset = producer.transaction.take().unwrap_or(first_offset);
        if self.open.remove(&first_offset).is_some() {
            self.unreplicated.push_back((first_offset, last_offset));
        }
        (marker.outcome == Outcome::Abort).then(|| AbortedTransaction {
            producer_id: batch.producer_id,
            first_offset,
            last_offset,
            last_stable_offset: self.oldest_transaction().map_or(last_offset.next(), |it| it.0),
        })
    }

    /// The first offset whose transaction is undecided, or decided by an uncommitted marker.
    pub fn first_unstable(&self) -> Option<Offset> {
        self.unstable.first().copied()
    }

    /// Its first offset, and since when this broker has known of it.
    pub fn oldest_transaction(&self) -> Option<(Offset, i64)> {
        self.open.first_key_value().map(|(&first_offset, &since_ms)| (first_offset, since_ms))
    }

    /// Each producer that has a transaction open, with its first offset.
    pub fn open_transactions(&self) -> impl Iterator<Item = (ProducerId, Offset)> {
        self.by_id.iter().filter_map(|(&id, producer)| Some((id, producer.transaction?)))
    }

    pub fn committed_up_to(&mut self, high_watermark: Offset) {
        while let Some((first, _)) =
            self.unreplicated.pop_front_if(|ended| ended.1 < high_watermark)
        {
            self.unstable.remove(&first);
        }
    }

    /// Forgets the producers that have no open transaction and wrote nothing after `horizon_ms`.
    pub fn expire(&mut self, horizon_ms: i64) {
        self.by_id.retain(|_, kept| {
            kept.transaction.is_some() || kept.last_timestamp.max(kept.arrived_ms) > horizon_ms
        });
        self.by_id.shrink_to_fit();
    }

    pub fn has_marker_from(&self, offset: Offset) -> bool {
        self.by_id.values().any(|producer| producer.last_marker >= offset)
    }

    pub fn last_batches(&self) -> HashMap<ProducerId, LastBatch> {
        let last_batch = |producer: &Producer| match producer.batches.back() {
            Some(batch) => LastBatch::Data { last_offset: batch.last_offset },
            None => LastBatch::Marker { epoch: producer.epoch },
        };
        self.by_id.iter().map(|(&id, producer)| (id, last_batch(producer))).collect()
    }
}
