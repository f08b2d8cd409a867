//! Tells a gap in a producer's sequence that this broker caused from one that means lost records.
//!
//! A producer has several batches in flight. If one is refused for a passing reason, such as too
//! few in-sync replicas, and that reason ends before the next is appended, the next one is out of
//! sequence. Kafka then answers OUT_OF_ORDER_SEQUENCE_NUMBER, or UNKNOWN_PRODUCER_ID. On either,
//! librdkafka takes a new epoch and sends every unacknowledged batch again, in all partitions,
//! which doubles those that were stored. So that batch gets the error of the one before it instead.
//!
//! The batch before it may also have gone to an earlier leader, of which this broker knows nothing.
//! So in a partition that has had one, any gap first gets a passing error. The producer then waits
//! for its other answers, and sends all its batches again in order.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use zurau_wire::ids::{LeaderEpoch, ProducerEpoch, ProducerId};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::{BatchHeader, sequence_after};

use crate::replication::Partition;

const MAX_REMEMBERED: usize = 4096;

/// A batch's place among those of its producer.
#[derive(Clone, Copy)]
pub struct Sequences {
    producer: ProducerId,
    epoch: ProducerEpoch,
    first: i32,
    last: i32,
    /// The leader epoch in which the log found a gap before it.
    gap_found_in: LeaderEpoch,
}

impl Sequences {
    pub fn of(batch: &BatchHeader) -> Option<Self> {
        let (producer, epoch, first) =
            (batch.producer_id, batch.producer_epoch, batch.base_sequence);
        batch.has_producer_id().then(|| Self {
            producer,
            epoch,
            first,
            last: batch.last_sequence(),
            gap_found_in: LeaderEpoch::NONE,
        })
    }

    /// The log has refused the batch as out of sequence. One that comes too late leaves no gap.
    pub fn refused_by(&mut self, partition: &Partition) {
        if !partition.log().producer_has_passed(self.producer, self.epoch, self.first) {
            self.gap_found_in = partition.inspect(|replica| replica.epoch());
        }
    }
}

pub fn is_gap(error: ErrorCode) -> bool {
    matches!(error, ErrorCode::OutOfOrderSequenceNumber | ErrorCode::UnknownProducerId)
}

/// The latest passing errors of one connection. A batch is named by a hash, which takes the same
/// room however long the topic's name is.
#[derive(Default)]
pub struct Refusals {
    /// Each error, with the batch that is to follow the refused one.
    causes: VecDeque<(u64, ErrorCode)>,
    /// The batches that got a passing error in place of a gap's, each with the leader epoch.
    excused: VecDeque<(u64, LeaderEpoch)>,
}

fn remember<T>(latest: &mut VecDeque<T>, item: T) {
    if latest.len() == MAX_REMEMBERED {
        latest.pop_front();
    }
    latest.push_back(item);
}

impl Refusals {
    /// Takes each failed batch in the order of arrival, and gives the error to answer with.
    pub fn answer(
        &mut self,
        partition: (&str, i32),
        batch: Sequences,
        mut error: ErrorCode,
    ) -> ErrorCode {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let name = |first: i32| hasher.hash_one((partition, batch.producer, batch.epoch.0, first));
        if is_gap(error) {
            let (this, epoch) = (name(batch.first), batch.gap_found_in);
            let cause = self.causes.iter().rfind(|(follower, _)| *follower == this).map(|it| it.1);
            // A gap is excused only once, so one that stays is reported at the retry.
            self.causes.retain(|(follower, _)| *follower != this);
            let is_first = epoch > LeaderEpoch(0) && !self.excused.contains(&(this, epoch));
            if let Some(passing) = cause.or(is_first.then_some(ErrorCode::NotEnoughReplicas)) {
                remember(&mut self.excused, (this, epoch));
                error = passing;
            }
        }
        if error.is_retriable() {
            remember(&mut self.causes, (name(sequence_after(batch.last, 1)), error));
        }
        error
    }
}
