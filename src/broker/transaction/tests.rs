//! Stories of transactional ids, told to their coordinator.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use zurau_wire::ids::{ProducerEpoch, ProducerId, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode::{self, *};
use zurau_wire::record::Outcome::{self, Abort, Commit};

use super::machine::MAX_WAIT;
use super::*;
use crate::coordinator::harness::{Answer, Harness};
use crate::coordinator::{Entry, Producer};

const SECOND: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
const EXPIRATION: Duration = Duration::from_secs(100);

type Story = Harness<TransactionCoordinator>;

fn story() -> Story {
    Harness::new(TransactionSettings {
        timeout_check_interval: SECOND,
        id_expiration_ms: EXPIRATION.as_millis() as i64,
        expiration_check_interval: EXPIRATION,
    })
}

const NEW_PRODUCER: InitRequest =
    InitRequest { timeout_ms: TIMEOUT.as_millis() as i32, current: None, fresh: None };

fn id() -> TransactionalId {
    TransactionalId::new("billing")
}

fn partition(index: i32) -> TopicPartition {
    TopicName::new("orders").unwrap().partition(index)
}

fn producer(epoch: i16) -> Producer {
    Producer { id: ProducerId(7), epoch: ProducerEpoch(epoch) }
}

impl Story {
    fn init_as(&mut self, id: &TransactionalId, fresh: Option<i64>) -> Answer<Option<Producer>> {
        let asked = InitRequest { fresh: fresh.map(ProducerId), ..NEW_PRODUCER };
        self.ask(|coordinator, now, reply| coordinator.init(id, asked, now, reply))
    }

    fn bump(&mut self, current: Producer) -> Result<Option<Producer>, ErrorCode> {
        let asked =
            InitRequest { current: Some(current), fresh: Some(ProducerId(8)), ..NEW_PRODUCER };
        self.ask(|coordinator, now, reply| coordinator.init(&id(), asked, now, reply)).get()
    }

    fn init(&mut self) -> Answer<Option<Producer>> {
        self.init_as(&id(), Some(7))
    }

    fn add(&mut self, producer: Producer, indexes: &[i32]) -> Answer<()> {
        let partitions = indexes.iter().copied().map(partition).collect();
        self.ask(|it, now, reply| {
            it.add_partitions(&id(), producer, partitions, now.instant, now, reply)
        })
    }

    fn end(&mut self, producer: Producer, outcome: Outcome) -> Answer<()> {
        self.ask(|coordinator, now, reply| {
            coordinator.end(&id(), producer, outcome, now.instant, now, reply)
        })
    }

    /// The first producer has a transaction open in two partitions.
    fn ongoing() -> Self {
        let mut story = story();
        story.init().get().unwrap();
        story.add(producer(0), &[0, 1]).get().unwrap();
        story
    }

    /// Answers the markers that were sent, in the order of their partitions.
    fn answer_markers(&mut self, results: &[Result<(), ErrorCode>]) -> Markers {
        let markers = self.tasks.pop_front().expect("no markers were sent");
        let results = markers.partitions.iter().cloned().zip_eq(results.iter().copied()).collect();
        self.call(|coordinator, now| coordinator.markers_answered(&markers.id, results, now));
        markers
    }

    fn history(&self) -> Vec<(State, i16)> {
        let values = self.records().filter_map(|record| record.value.as_ref());
        values.map(|value| (value.state, value.producer_epoch.0)).collect()
    }

    fn latest(&self) -> (State, i16) {
        *self.history().last().unwrap()
    }
}

#[test]
fn a_commit_is_stored_then_answered_then_marked_then_completed() {
    let mut story = Story::ongoing();
    story.stalled = true;
    let answer = story.end(producer(0), Commit);
    assert_eq!((answer.poll(), story.tasks.len()), (None, 0));

    story.unstall();
    assert_eq!(answer.get(), Ok(()));
    let markers = story.answer_markers(&[Ok(()), Ok(())]);
    assert_eq!((markers.producer, markers.outcome), (producer(0), Commit));
    let states = story.history().into_iter().map(|(state, _)| state).collect_vec();
    assert_eq!(states, [State::Empty, State::Ongoing, State::PrepareCommit, State::CompleteCommit]);
}

#[test]
fn end_txn_is_answered_in_each_state_as_kafka_does() {
    let answers = |story: &mut Story| [Commit, Abort].map(|end| story.end(producer(0), end).get());
    let mut story = story();
    assert_eq!(answers(&mut story), [Err(InvalidProducerIdMapping); 2]);
    story.init();
    assert_eq!(answers(&mut story), [Err(InvalidTxnState); 2]);

    let refused = Err(InvalidTxnState);
    for (outcome, afterwards) in [(Commit, [Ok(()), refused]), (Abort, [refused, Ok(())])] {
        story.add(producer(0), &[0]).get().unwrap();
        story.end(producer(0), outcome).get().unwrap();
        assert_eq!(answers(&mut story), [Err(ConcurrentTransactions); 2]);
        let next = story.add(producer(0), &[0]);
        story.wait(MAX_WAIT);
        assert_eq!(next.get(), Err(ConcurrentTransactions));
        assert_eq!(story.init().get(), Err(ConcurrentTransactions));

        story.answer_markers(&[Ok(())]);
        story.fail_over();
        assert_eq!(answers(&mut story), afterwards);
    }
}

#[test]
fn the_next_transaction_waits_for_the_last_one_to_complete() {
    let mut story = Story::ongoing();
    story.end(producer(0), Commit).get().unwrap();
    let (given_up, repeated) = (story.add(producer(0), &[2]), story.add(producer(0), &[3]));
    assert_eq!((given_up.get(), repeated.poll()), (Err(ConcurrentTransactions), None));
    assert_eq!(story.add(producer(1), &[4]).get(), Err(InvalidProducerEpoch));

    story.answer_markers(&[Ok(()), Ok(())]);

    assert_eq!(repeated.get(), Ok(()));
    let tail = [(State::PrepareCommit, 0), (State::CompleteCommit, 0), (State::Ongoing, 0)];
    assert_eq!(story.history()[2..], tail);
    let open = story.call(|it, _| it.describe(&id())).unwrap();
    assert_eq!(open.partitions, [partition(3)].into());
}

#[test]
fn a_request_from_an_older_connection_begins_nothing_by_waiting() {
    let mut story = Story::ongoing();
    let (old, partitions) = (story.now.instant, [partition(0)].into());
    story.wait(SECOND);
    story.end(producer(0), Commit).get().unwrap();
    let begin = story
        .ask(|it, now, reply| it.add_partitions(&id(), producer(0), partitions, old, now, reply));

    story.answer_markers(&[Ok(()), Ok(())]);

    assert_eq!((begin.get(), story.latest()), (Err(SUPERSEDED), (State::CompleteCommit, 0)));
}

#[test]
fn a_wrong_producer_or_epoch_changes_nothing() {
    let mut story = Story::ongoing();
    let stranger = Producer { id: ProducerId(8), ..producer(0) };
    for (producer, error) in [
        (stranger, InvalidProducerIdMapping),
        (producer(-1), InvalidProducerEpoch),
        (producer(1), InvalidProducerEpoch),
    ] {
        assert_eq!(story.add(producer, &[2]).get(), Err(error));
        assert_eq!(story.end(producer, Commit).get(), Err(error));
    }
    assert_eq!(story.history(), [(State::Empty, 0), (State::Ongoing, 0)]);
}

#[test]
fn a_replaced_coordinator_does_not_take_the_next_transaction_for_a_repetition() {
    let mut adding = Story::ongoing();
    let mut completion = Story::ongoing();
    completion.end(producer(0), Commit).get().unwrap();
    completion.answer_markers(&[Ok(()), Ok(())]);
    (adding.stalled, completion.stalled) = (true, true);

    let answers = [adding.add(producer(0), &[1]), completion.end(producer(0), Commit)];
    adding.finish_write(Err(NotLeaderOrFollower));
    completion.finish_write(Err(NotLeaderOrFollower));

    assert_eq!(answers.map(|answer| answer.get()), [Err(NotCoordinator); 2]);
}

#[test]
fn a_second_producer_aborts_the_first_ones_transaction_and_fences_it() {
    let mut story = Story::ongoing();
    assert_eq!(story.init().get(), Err(ConcurrentTransactions));
    assert_eq!(story.end(producer(0), Commit).get(), Err(InvalidProducerEpoch));

    let markers = story.answer_markers(&[Ok(()), Ok(())]);
    assert_eq!((markers.producer, markers.outcome), (producer(1), Abort));
    assert_eq!(story.init().get(), Ok(Some(producer(2))));
}

#[test]
fn a_bump_may_be_repeated_until_its_epoch_is_used_or_another_producer_starts() {
    let mut story = story();
    story.init();
    assert_eq!([story.bump(producer(0)), story.bump(producer(0))], [Ok(Some(producer(1))); 2]);
    story.init();
    assert_eq!([story.bump(producer(0)), story.bump(producer(1))], [Err(InvalidProducerEpoch); 2]);

    assert_eq!(story.bump(producer(2)), Ok(Some(producer(3))));
    story.add(producer(3), &[0]).get().unwrap();
    assert_eq!(story.bump(producer(2)), Err(InvalidProducerEpoch));
    assert_eq!(story.latest(), (State::Ongoing, 3));
}

#[test]
fn a_bump_of_the_last_epoch_or_of_an_expired_id_gives_a_new_producer_id() {
    let (last, renewed) = (producer(i16::MAX - 1), Producer { id: ProducerId(8), ..producer(0) });
    assert_eq!(story().bump(producer(5)), Ok(Some(renewed)));

    let mut story = story();
    story.init();
    let mut worn = story.records().last().unwrap().clone();
    worn.value.as_mut().unwrap().producer_epoch = last.epoch;
    story.log.push(Arc::new(Entry::Records(vec![worn])));
    story.fail_over();
    assert_eq!([story.bump(last), story.bump(last)], [Ok(Some(renewed)); 2]);
}

#[test]
fn retrying_init_producer_id_burns_no_epochs() {
    let mut story = Story::ongoing();
    story.stalled = true;
    for _ in 0..100 {
        let answer = story.init();
        assert_eq!(story.init().get(), Err(ConcurrentTransactions));
        story.finish_write(Err(NotEnoughReplicas));
        assert_eq!(answer.get(), Err(CoordinatorNotAvailable));
        assert_eq!(story.end(producer(0), Commit).get(), Err(InvalidProducerEpoch));
    }
    story.unstall();
    story.wait(SECOND);
    assert_eq!(story.latest(), (State::PrepareAbort, 1));
}

#[test]
fn a_producer_id_is_asked_for_only_by_a_new_id_or_after_the_last_epoch() {
    let mut story = story();
    assert_eq!(story.init_as(&id(), None).get(), Ok(None));
    story.init();
    assert_eq!(story.init_as(&id(), None).get(), Ok(Some(producer(1))));

    let mut worn = story.records().last().unwrap().clone();
    worn.value.as_mut().unwrap().producer_epoch = ProducerEpoch(i16::MAX - 1);
    story.log.push(Arc::new(Entry::Records(vec![worn])));
    story.fail_over();
    assert_eq!(story.init_as(&id(), None).get(), Ok(None));
    let renewed = Producer { id: ProducerId(8), ..producer(0) };
    assert_eq!(story.init_as(&id(), Some(8)).get(), Ok(Some(renewed)));
}

#[test]
fn a_transaction_times_out_from_its_start_however_busy_it_is() {
    let mut story = Story::ongoing();
    story.wait(TIMEOUT);
    assert_eq!(story.add(producer(0), &[2]).get(), Ok(()));
    story.wait(SECOND);
    assert_eq!(story.latest(), (State::PrepareAbort, 1));
    assert_eq!(story.end(producer(0), Commit).get(), Err(InvalidProducerEpoch));
    assert!(story.decided("transaction.timeout.ms"));
}

#[test]
fn a_failed_marker_is_retried_until_it_is_written() {
    let mut story = Story::ongoing();
    story.end(producer(0), Commit);
    story.answer_markers(&[Ok(()), Err(KafkaStorageError)]);
    for error in [NotLeaderOrFollower, NetworkException, UnknownServerError].repeat(20) {
        story.wait(SECOND);
        assert_eq!(story.answer_markers(&[Err(error)]).partitions, [partition(1)]);
        assert_eq!(story.latest(), (State::PrepareCommit, 0));
    }
    assert!(story.decided("still trying to end the transaction of \"billing\" in orders-1"));
    story.wait(SECOND);
    story.answer_markers(&[Ok(())]);
    assert_eq!(story.latest(), (State::CompleteCommit, 0));
}

#[test]
fn a_completion_is_retried_but_happens_once() {
    let mut story = Story::ongoing();
    story.end(producer(0), Commit);
    story.stalled = true;
    story.answer_markers(&[Ok(()), Ok(())]);
    story.wait(TIMEOUT * 2);
    story.finish_write(Err(RequestTimedOut));
    story.unstall();
    story.wait(SECOND);

    story.add(producer(0), &[0]).get().unwrap();
    story.wait(SECOND);
    assert!(story.tasks.is_empty());
    let tail = [(State::PrepareCommit, 0), (State::CompleteCommit, 0), (State::Ongoing, 0)];
    assert_eq!(story.history()[2..], tail);
}

#[test]
fn a_new_coordinator_finishes_a_commit_once_it_is_sure_to_last() {
    let mut story = Story::ongoing();
    story.end(producer(0), Commit);
    story.stalled = true;
    story.fail_over();
    story.finish_write(Err(NotEnoughReplicas));
    story.wait(SECOND);
    assert!(story.tasks.is_empty());

    story.unstall();
    assert_eq!(story.answer_markers(&[Ok(()), Ok(())]).outcome, Commit);
    assert_eq!(story.latest(), (State::CompleteCommit, 0));
}

#[test]
fn an_unused_id_expires_but_one_with_an_unfinished_transaction_does_not() {
    let mut story = Story::ongoing();
    story.end(producer(0), Commit);
    story.wait(EXPIRATION * 2);
    story.answer_markers(&[Ok(()), Ok(())]);
    assert_eq!(story.end(producer(0), Commit).get(), Ok(()));

    story.wait(EXPIRATION);
    assert_eq!(story.end(producer(0), Commit).get(), Err(InvalidProducerIdMapping));
    story.fail_over();
    assert_eq!(story.end(producer(0), Commit).get(), Err(InvalidProducerIdMapping));
}

#[test]
fn one_oversized_batch_does_not_stop_the_expiry_of_ids() {
    let mut story = story();
    let ids = (0..2000).map(|n| TransactionalId::new(&format!("id-{n:04}"))).collect_vec();
    ids.iter().for_each(|id| _ = story.init_as(id, Some(7)));
    story.stalled = true;
    story.wait(EXPIRATION);

    // The first of four batches is refused, and then the first of its ids on its own.
    for result in [Err(MessageTooLarge), Ok(()), Ok(()), Ok(()), Err(MessageTooLarge)] {
        story.finish_write(result);
    }
    story.unstall();
    let tombstones = story.records().filter(|record| record.value.is_none());
    assert_eq!(tombstones.map(|record| record.id.clone()).sorted().collect_vec(), ids[1..]);
    assert!(story.decided("cannot store the expiry of transactional id \"id-0000\""));
}

impl Story {
    fn verify(&mut self, producer: Producer, indexes: &[i32]) -> Answer<()> {
        let partitions = indexes.iter().copied().map(partition).collect();
        self.ask(|it, _, reply| it.verify(&Verification { id: id(), producer, partitions }, reply))
    }
}

#[test]
fn only_the_partitions_of_an_open_transaction_are_verified() {
    assert_eq!(story().verify(producer(0), &[0]).get(), Err(InvalidProducerIdMapping));
    let mut story = Story::ongoing();
    assert_eq!(story.verify(producer(0), &[0, 1]).get(), Ok(()));
    assert_eq!(story.verify(producer(0), &[1, 2]).get(), Err(InvalidTxnState));
    assert_eq!(story.verify(producer(1), &[0]).get(), Err(InvalidProducerEpoch));
    story.end(producer(0), Abort).get().unwrap();
    assert_eq!(story.verify(producer(0), &[0]).get(), Err(InvalidTxnState));
    story.answer_markers(&[Ok(()), Ok(())]);
    assert_eq!(story.verify(producer(0), &[0]).get(), Err(InvalidTxnState));
    let states = story.history().into_iter().map(|(state, _)| state).collect_vec();
    assert_eq!(states, [State::Empty, State::Ongoing, State::PrepareAbort, State::CompleteAbort]);
}

#[test]
fn a_replaced_coordinator_refuses_no_write_for_good() {
    let mut story = Story::ongoing();
    story.stalled = true;
    let answer = story.verify(producer(1), &[0]);
    assert_eq!(answer.poll(), None);
    story.finish_write(Err(NotLeaderOrFollower));
    assert_eq!(answer.get(), Err(NotCoordinator));
}

#[test]
fn an_older_connection_neither_begins_nor_ends_a_transaction() {
    for fails_over in [false, true] {
        let mut story = Story::ongoing();
        let old = story.now.instant;
        story.wait(SECOND);
        story.end(producer(0), Commit).get().unwrap();
        story.answer_markers(&[Ok(()), Ok(())]);
        let partitions = [partition(0)].into();
        let begin = story.ask(|it, now, reply| {
            it.add_partitions(&id(), producer(0), partitions, old, now, reply)
        });
        assert_eq!(begin.get(), Err(SUPERSEDED));

        story.add(producer(0), &[0]).get().unwrap();
        if fails_over {
            story.fail_over();
        }
        let end = story.ask(|it, now, reply| it.end(&id(), producer(0), Commit, old, now, reply));
        assert_eq!((end.get(), story.latest()), (Err(SUPERSEDED), (State::Ongoing, 0)));
        assert_eq!(story.end(producer(0), Abort).get(), Ok(()));
    }
}
