use std::time::Duration;

use zurau_wire::ids::{BrokerId, Offset, ProducerEpoch, ProducerId, TopicName};

use super::queue::{Attempt, BatchIdentity, BatchResponse};
use super::*;
use crate::cluster::{ClusterError, Metadata, PartitionMetadata};

const LEADER: BrokerId = BrokerId(1);

/// An accumulator with one topic, and a clock that the test advances.
struct Fixture {
    accumulator: RecordAccumulator,
    topic: TopicName,
    elapsed: Duration,
}

impl Fixture {
    fn new(partitions: i32, settings: &[(&str, &str)]) -> Self {
        let mut properties =
            settings.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let config = ProducerConfig::take_from(&mut properties).unwrap();
        let identity =
            BatchIdentity { producer: ProducerId(7), epoch: ProducerEpoch(0), sequence: 0 };
        let (identity, transactional) =
            (config.idempotent.then_some(identity), config.transactional_id.is_some());
        let (mut accumulator, topic) =
            (RecordAccumulator::new(config, identity), TopicName::new("t").unwrap());
        accumulator.transaction = transactional.then(Default::default);
        accumulator.push(&ProducerRecord::new(&topic, b""), 0, &Instant::now).unwrap();
        let partition = |partition| {
            let (leader_epoch, replicas, isr, offline_replicas) = Default::default();
            let leader = Some(LEADER);
            PartitionMetadata { partition, leader, leader_epoch, replicas, isr, offline_replicas }
        };
        let topics = [(topic.clone(), Ok((0..partitions).map(partition).collect()))].into();
        accumulator.update_metadata(&Metadata {
            cluster_id: None,
            controller: None,
            brokers: [].into(),
            topics,
        });
        accumulator.queues().for_each(|queue| queue.added_to_transaction = true);
        Self { accumulator, topic, elapsed: Duration::ZERO }
    }

    fn idempotent() -> Self {
        Self::new(1, &[("enable.idempotence", "true"), ("batch.size", "0")])
    }

    fn push(&mut self, partition: Option<i32>, size: usize) -> Result<Pushed, ProducerError> {
        let value = vec![0; size];
        self.accumulator.push(
            &ProducerRecord { partition, ..ProducerRecord::new(&self.topic, &value) },
            0,
            &Instant::now,
        )
    }

    fn send(&mut self) -> Delivery {
        match self.push(None, 100) {
            Ok(Pushed::Taken { delivery, .. }) => delivery,
            _ => panic!("the record was not taken"),
        }
    }

    /// Everything that may leave after a further `millis`.
    fn take_after(&mut self, millis: u64) -> Vec<Attempt> {
        self.elapsed += Duration::from_millis(millis);
        let now = Instant::now() + self.elapsed;
        let requests = std::iter::repeat_with(|| self.accumulator.drain_for(LEADER, now));
        requests.take_while(|request| !request.is_empty()).flatten().collect()
    }

    fn answer(&mut self, attempt: &Attempt, result: Result<i64, ErrorCode>) {
        let answer = match result {
            Ok(offset) => BatchResponse::Stored(Some(Offset(offset))),
            Err(code) => {
                BatchResponse::Failed { error: ClusterError::from(code).into(), log_start: None }
            }
        };
        self.accumulator.answer(attempt, answer, Instant::now() + self.elapsed);
    }
}

/// The epoch and sequence of each.
fn identities(attempts: &[Attempt]) -> Vec<(i16, i32)> {
    attempts
        .iter()
        .filter_map(|one| one.identity)
        .map(|identity| (identity.epoch.0, identity.sequence))
        .collect()
}

#[test]
fn a_batch_leaves_when_it_is_full_or_has_lingered() {
    let mut bench = Fixture::new(1, &[("batch.size", "420"), ("linger.ms", "60000")]);
    let deliveries: Vec<_> = (0..4).map(|_| bench.send()).collect();

    let full = bench.take_after(0);
    assert_eq!(full.iter().map(Attempt::record_count).collect::<Vec<_>>(), [3]);
    assert_eq!(bench.take_after(60_000).len(), 1);
    bench.answer(&full[0], Ok(40));
    assert_eq!(deliveries[2].outcome().unwrap().unwrap().offset, Some(Offset(42)));
    assert!(deliveries[3].outcome().is_none());
}

#[test]
fn records_without_keys_stick_to_a_partition_for_one_batch() {
    let mut bench = Fixture::new(3, &[("batch.size", "420")]);
    (0..9).for_each(|_| drop(bench.send()));
    let attempts = bench.take_after(0);
    let batches = attempts.iter().map(|one| (one.partition.partition, one.record_count()));
    assert_eq!(batches.collect::<BTreeSet<_>>(), [(0, 3), (1, 3), (2, 3)].into());
}

#[test]
fn an_explicit_partition_beats_the_callers_partitioner() {
    struct Last;
    impl Partitioner for Last {
        fn partition(&mut self, _: &ProducerRecord, available: &[bool]) -> Option<i32> {
            Some(available.len() as i32 - 1)
        }
    }
    let mut bench = Fixture::new(3, &[]);
    bench.accumulator.config.partitioner = Box::new(Last);
    bench.push(Some(1), 1).unwrap();
    bench.push(None, 1).unwrap();
    assert!(matches!(bench.push(Some(3), 1), Err(ProducerError::NoPartition(_))));
    assert!(bench.take_after(0).iter().map(|one| one.partition.partition).eq([1, 2]));
}

#[test]
fn a_full_buffer_blocks_until_a_batch_is_settled() {
    let mut bench = Fixture::new(1, &[("buffer.memory", "300")]);
    assert!(matches!(bench.push(None, 300), Err(ProducerError::TooLarge { .. })));
    bench.send();
    assert!(matches!(bench.push(None, 100), Ok(Pushed::Blocked(BlockReason::Full))));
    let sent = bench.take_after(0);
    bench.answer(&sent[0], Ok(0));
    bench.send();
}

#[test]
fn after_a_failure_batches_are_repeated_in_order_with_their_sequences() {
    let mut bench = Fixture::idempotent();
    (0..3).for_each(|_| drop(bench.send()));
    let sent = bench.take_after(0);
    bench.answer(&sent[0], Err(ErrorCode::NotEnoughReplicas));
    bench.answer(&sent[1], Err(ErrorCode::OutOfOrderSequenceNumber));
    assert!(bench.take_after(1000).is_empty(), "one is still in flight");
    bench.answer(&sent[2], Err(ErrorCode::OutOfOrderSequenceNumber));

    let probe = bench.take_after(1000);
    assert_eq!(identities(&probe), [(0, 0)]);
    bench.answer(&probe[0], Ok(0));
    assert_eq!(identities(&bench.take_after(0)), [(0, 1), (0, 2)]);
}

#[test]
fn a_refused_batch_does_not_take_the_later_ones_with_it() {
    let mut bench = Fixture::idempotent();
    let (refused, later) = (bench.send(), bench.send());
    let sent = bench.take_after(0);
    bench.answer(&sent[0], Err(ErrorCode::MessageTooLarge));
    bench.answer(&sent[1], Err(ErrorCode::OutOfOrderSequenceNumber));

    let again = bench.take_after(0);
    assert_eq!(identities(&again), [(1, 0)]);
    bench.answer(&again[0], Ok(0));
    assert!(refused.outcome().unwrap().is_err() && later.outcome().unwrap().is_ok());
}

#[test]
fn a_hole_that_we_did_not_make_is_reported() {
    let mut bench = Fixture::idempotent();
    let delivery = bench.send();
    let sent = bench.take_after(0);
    bench.answer(&sent[0], Err(ErrorCode::OutOfOrderSequenceNumber));
    assert!(delivery.outcome().unwrap().is_err());
}

#[test]
fn retries_and_the_delivery_timeout_both_end_the_trying() {
    let mut bench = Fixture::new(1, &[("retries", "1")]);
    let delivery = bench.send();
    for _ in 0..2 {
        assert!(delivery.outcome().is_none());
        let sent = bench.take_after(1000);
        bench.answer(&sent[0], Err(ErrorCode::RequestTimedOut));
    }
    assert!(delivery.outcome().unwrap().is_err());

    let unsent = bench.send();
    bench.accumulator.expire(Instant::now() + Duration::from_secs(120));
    assert!(matches!(unsent.outcome(), Some(Err(ProducerError::Expired(_)))));
}

#[test]
fn a_transaction_survives_a_refusal_by_aborting_but_not_a_doubt() {
    let mut bench = Fixture::new(1, &[("transactional.id", "x"), ("retries", "1")]);
    for result in [Ok(0), Err(ErrorCode::MessageTooLarge)] {
        bench.send();
        let sent = bench.take_after(0);
        bench.answer(&sent[0], result);
    }
    assert!(matches!(bench.push(None, 1), Err(ProducerError::MustAbort(_))));

    bench.accumulator.transaction = Some(Default::default());
    bench.send();
    let sent = bench.take_after(0);
    bench.answer(&sent[0], Err(ErrorCode::OutOfOrderSequenceNumber));
    for _ in 0..2 {
        let sent = bench.take_after(1000);
        assert_eq!(identities(&sent), [(0, 1)]);
        bench.answer(&sent[0], Err(ErrorCode::RequestTimedOut));
    }
    assert!(bench.accumulator.fatal.is_some());
}

#[test]
fn an_abortable_error_ends_the_transaction_and_a_fencing_the_producer() {
    let mut bench = Fixture::new(1, &[("transactional.id", "x")]);
    let abortable = protocol::outcome(120).unwrap_err();
    bench.send();
    let sent = bench.take_after(0);
    bench.answer(&sent[0], Err(abortable));
    assert!(matches!(bench.push(None, 1), Err(ProducerError::MustAbort(_))));

    // The same answer to AddPartitionsToTxn fails the records that were waiting for it.
    bench.accumulator.transaction = Some(Default::default());
    bench.accumulator.queues().for_each(|queue| queue.added_to_transaction = false);
    let waiting = bench.send();
    let told = bench.accumulator.on_coordinator_error(ClusterError::from(abortable).into());
    assert!(matches!(told, ProducerError::MustAbort(_)));
    assert!(waiting.outcome().unwrap().is_err() && bench.accumulator.fatal.is_none());

    bench.accumulator.on_coordinator_error(ClusterError::from(ErrorCode::ProducerFenced).into());
    assert!(matches!(bench.accumulator.fatal, Some(ProducerError::Fenced)));
}
