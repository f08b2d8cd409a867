//! Tells a gap in a producer's sequence that this broker caused from one that means lost records.
//!
//! A producer has several batches in flight. If one is refused for a passing reason, such as too
//! few in-sync replicas, and that reason ends before the next is appended, the next one is out of
//! sequence. Kafka then answers OUT_OF_ORDER_SEQUENCE_NUMBER, or UNKNOWN_PRODUCER_ID. On either,
//! librdkafka takes a new epoch and sends every unacknowledged batch again, in all partitions,
//! which doubles those that were stored. So that batch gets the error of the one before it instead.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use zurau_wire::ids::{ProducerEpoch, ProducerId};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::{BatchHeader, sequence_after};

const MAX_REMEMBERED: usize = 4096;

/// A batch's place among those of its producer.
#[derive(Clone, Copy)]
pub struct Sequences {
    producer: ProducerId,
    epoch: ProducerEpoch,
    first: i32,
    last: i32,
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
        })
    }
}

/// The latest passing errors of one connection, each with a hash that names the batch to follow the
/// refused one. A hash takes the same room however long the topic's name is.
#[derive(Default)]
pub struct Refusals(VecDeque<(u64, ErrorCode)>);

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
        if matches!(error, ErrorCode::OutOfOrderSequenceNumber | ErrorCode::UnknownProducerId) {
            let this = name(batch.first);
            let cause = self.0.iter().rfind(|(follower, _)| *follower == this);
            error = cause.map_or(error, |(_, cause)| *cause);
            // A refusal explains a gap only once, so one that stays is reported at the retry.
            self.0.retain(|(follower, _)| *follower != this);
        }
        if error.is_retriable() {
            if self.0.len() == MAX_REMEMBERED {
                self.0.pop_front();
            }
            self.0.push_back((name(sequence_after(batch.last, 1)), error));
        }
        error
    }
}
