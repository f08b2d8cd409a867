use zurau_wire::record::{BatchBuilder, Compression};

use super::*;

const NOW: i64 = 1_000_000;

/// A partition's producers, and its end.
#[derive(Default)]
struct Partition(Producers, Offset);

/// A batch of two records from producer 7.
fn batch(epoch: i16, sequence: i32) -> BatchHeader {
    let mut builder = BatchBuilder::new(Compression::None).producer(
        ProducerId(7),
        ProducerEpoch(epoch),
        sequence,
    );
    (0..2).for_each(|_| builder.push(NOW, None, None));
    BatchHeader::parse(&builder.finish()).unwrap()
}

fn transactional(producer: i64, sequence: i32) -> BatchHeader {
    BatchHeader { producer_id: ProducerId(producer), is_transactional: true, ..batch(0, sequence) }
}

impl Partition {
    fn place(&mut self, batch: BatchHeader) -> BatchHeader {
        let base_offset = self.1;
        self.1 = base_offset + (batch.next_offset() - batch.base_offset);
        BatchHeader { base_offset, last_offset: self.1 - 1, ..batch }
    }

    /// Gives the batch's first offset.
    fn send(&mut self, batch: BatchHeader) -> Result<i64, ProducerError> {
        if let Some(original) = self.0.check(&batch, None, true)? {
            return Ok(original.first_offset.0);
        }
        let batch = self.place(batch);
        self.0.apply(&batch, None, NOW);
        Ok(batch.base_offset.0)
    }

    fn end(
        &mut self,
        (producer, epoch): (i64, i16),
        outcome: Outcome,
        coordinator: i32,
    ) -> Result<Option<AbortedTransaction>, ProducerError> {
        let marker = Marker { outcome, coordinator_epoch: CoordinatorEpoch(coordinator) };
        let bytes = marker.batch(ProducerId(producer), ProducerEpoch(epoch), NOW);
        let batch = BatchHeader::parse(&bytes).unwrap();
        self.0.check(&batch, Some(marker), false)?;
        let batch = self.place(batch);
        Ok(self.0.apply(&batch, Some(marker), NOW))
    }

    fn restart(&mut self) {
        self.0 = Producers::restore(snapshot::decode(&self.0.snapshot()).unwrap());
    }
}

#[test]
fn each_of_the_last_five_batches_can_be_retried_also_after_a_restart() {
    let mut partition = Partition::default();
    for sequence in (0..12).step_by(2) {
        assert_eq!(partition.send(batch(0, sequence)), Ok(sequence.into()));
    }
    partition.restart();
    for sequence in (2..12).step_by(2) {
        assert_eq!(partition.send(batch(0, sequence)), Ok(sequence.into()));
    }
    let forgotten = partition.send(batch(0, 0));
    assert_eq!(forgotten, Err(ProducerError::OutOfSequence { found: 0, expected: 12 }));
    assert_eq!(partition.1, Offset(12));
}

#[test]
fn a_new_epoch_starts_at_sequence_zero_and_fences_the_old() {
    let mut partition = Partition::default();
    assert_eq!(partition.send(batch(0, 2)), Err(ProducerError::Unknown { found: 2 }));
    partition.send(batch(0, 0)).unwrap();
    assert!(matches!(partition.send(batch(1, 2)), Err(ProducerError::OutOfSequence { .. })));
    assert_eq!(partition.send(batch(1, 0)), Ok(2));
    assert!(matches!(partition.send(batch(0, 0)), Err(ProducerError::Fenced { .. })));
}

#[test]
fn sequences_wrap_around() {
    let mut partition = Partition::default();
    let last = partition.place(batch(0, i32::MAX - 1));
    partition.0.apply(&last, None, NOW);
    assert_eq!(partition.send(batch(0, 0)), Ok(2));
}

#[test]
fn a_marker_fences_old_producers_and_old_coordinators() {
    let mut partition = Partition::default();
    partition.send(transactional(7, 0)).unwrap();
    assert_eq!(partition.send(batch(0, 2)), Err(ProducerError::InTransaction));
    partition.end((7, 1), Outcome::Abort, 5).unwrap();
    partition.restart();
    assert!(matches!(partition.send(transactional(7, 2)), Err(ProducerError::Fenced { .. })));
    assert_eq!(partition.send(batch(1, 2)), Err(ProducerError::Unknown { found: 2 }));
    let stale = partition.end((7, 1), Outcome::Commit, 4);
    assert!(matches!(stale, Err(ProducerError::StaleCoordinator { .. })));
}

#[test]
fn a_transaction_is_unstable_until_its_marker_is_committed() {
    let mut partition = Partition::default();
    partition.send(transactional(1, 0)).unwrap();
    partition.send(transactional(2, 0)).unwrap();
    partition.restart();
    let abort = partition.end((1, 0), Outcome::Abort, 0).unwrap().unwrap();
    assert_eq!(
        [abort.first_offset, abort.last_offset, abort.last_stable_offset],
        [0, 4, 2].map(Offset)
    );
    partition.0.committed_up_to(Offset(4));
    assert_eq!(partition.0.first_unstable(), Some(Offset(0)));
    partition.0.committed_up_to(Offset(5));
    assert_eq!(partition.0.first_unstable(), Some(Offset(2)));
}

#[test]
fn only_idle_producers_expire_and_a_missing_timestamp_is_not_idleness() {
    let mut partition = Partition::default();
    partition.send(BatchHeader { max_timestamp: -1, ..batch(0, 0) }).unwrap();
    partition.send(transactional(8, 0)).unwrap();
    partition.0.expire(NOW - 1);
    assert_eq!(partition.send(batch(0, 2)), Ok(4));
    partition.0.expire(NOW);
    assert_eq!(partition.send(batch(0, 4)), Err(ProducerError::Unknown { found: 4 }));
    assert_eq!(partition.send(transactional(8, 2)), Ok(6));
}

#[test]
fn a_producer_that_writes_old_timestamps_is_not_idle() {
    let mut partition = Partition::default();
    partition.send(BatchHeader { max_timestamp: 1, ..batch(0, 0) }).unwrap();
    partition.0.expire(NOW - 1);
    assert_eq!(partition.send(batch(0, 2)), Ok(2));
}
