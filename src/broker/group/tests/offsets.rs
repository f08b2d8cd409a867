//! Committing offsets, alone and in transactions, and losing them again.

use std::collections::BTreeSet;

use zurau_wire::ids::{CoordinatorEpoch, ProducerEpoch, ProducerId};
use zurau_wire::record::{Marker, Outcome};

use super::*;
use crate::coordinator::Producer;

const PRODUCER: Producer = Producer { id: ProducerId(7), epoch: ProducerEpoch(0) };

/// A consumer that chooses its partitions itself.
fn loner() -> Client {
    Client::named("loner")
}

impl Story {
    fn commit_in_transaction(&mut self, topic: &str, offset: i64) {
        let committer = Committer::Transaction(PRODUCER, Caller::non_member());
        self.commit_as(committer, &[(topic, offset, "")]);
    }

    fn is_stable(&mut self, topic: &str) -> bool {
        self.call(|groups, _| !groups.unstable(&group()).contains(&partition(topic)))
    }

    fn end_transaction(&mut self, outcome: Outcome) {
        let marker = Marker { outcome, coordinator_epoch: CoordinatorEpoch(0) };
        self.ask(|groups, _, reply| groups.end_transaction(PRODUCER, marker, reply));
    }

    fn delete_group(&mut self) -> Answer<()> {
        self.ask(|groups, _, reply| groups.delete_group(&group(), reply))
    }

    fn delete_offsets(&mut self, topics: &[&str]) -> Result<PartitionErrors, ErrorCode> {
        let partitions = topics.iter().copied().map(partition).collect();
        self.ask(|groups, _, reply| groups.delete_offsets(&group(), partitions, reply)).get()
    }

    /// The offset, which the next coordinator must find too.
    #[track_caller]
    fn lasting_offset(&mut self, topic: &str) -> Option<i64> {
        let offset = self.offset(topic);
        self.fail_over();
        assert_eq!(self.offset(topic), offset);
        offset
    }
}

#[test]
fn a_commit_shows_only_once_it_is_stored() {
    let mut story = story();
    story.stalled = true;
    let commit = |story: &mut Story, offset| {
        story.commit_as(Committer::Consumer(loner().caller()), &[("orders", offset, "")])
    };
    let (first, second) = (commit(&mut story, 5), commit(&mut story, 6));
    assert_eq!((first.poll(), story.offset("orders")), (None, None));

    story.finish_write(Ok(()));
    story.finish_write(Err(MessageTooLarge));
    assert_eq!(first.get().unwrap(), PartitionErrors::new());
    assert_eq!(second.get().unwrap()[&partition("orders")], InvalidCommitOffsetSize);
    assert_eq!(story.lasting_offset("orders"), Some(5));
}

#[test]
fn oversized_metadata_is_refused_and_the_rest_is_stored() {
    let mut story = story();
    let commits = [("orders", 1, "八个字符也是可以"), ("refunds", 2, "123456789")];
    let errors = story.commit_as(Committer::Consumer(loner().caller()), &commits).get().unwrap();
    assert_eq!(errors, [(partition("refunds"), OffsetMetadataTooLarge)].into());
    assert_eq!((story.offset("orders"), story.offset("refunds")), (Some(1), None));
}

#[test]
fn only_members_commit_while_there_are_members() {
    let mut story = story();
    let forgotten = Client { generation: Generation(4), ..loner() };
    assert_eq!(story.commit(&forgotten, "orders", 1), Err(IllegalGeneration));

    let [ann] = story.stable([Client::named("ann")]);
    assert_eq!(story.commit(&loner(), "orders", 1), Err(UnknownMemberId));
    story.leave(&ann).unwrap();
    assert_eq!(story.commit(&loner(), "orders", 1), Ok(()));
}

#[test]
fn a_transactions_offsets_count_only_if_it_commits() {
    let mut story = story();
    story.commit_in_transaction("orders", 5);
    story.end_transaction(Outcome::Abort);
    story.commit_in_transaction("refunds", 6);
    assert_eq!(story.lasting_offset("refunds"), None);

    story.end_transaction(Outcome::Commit);
    assert_eq!((story.offset("orders"), story.lasting_offset("refunds")), (None, Some(6)));
}

#[test]
fn an_abort_right_behind_its_offsets_still_discards_them() {
    let mut story = story();
    story.stalled = true;
    story.commit_in_transaction("orders", 5);
    story.end_transaction(Outcome::Abort);
    story.unstall();
    story.end_transaction(Outcome::Commit);
    assert_eq!(story.lasting_offset("orders"), None);
}

#[test]
fn a_transaction_does_not_undo_a_later_commit() {
    let mut story = story();
    story.commit_in_transaction("orders", 5);
    story.commit(&loner(), "orders", 9).unwrap();
    story.end_transaction(Outcome::Commit);
    assert_eq!(story.lasting_offset("orders"), Some(9));
}

#[test]
fn retention_runs_from_when_the_last_member_left() {
    let mut story = story();
    let [ann] = story.stable([Client::named("ann")]);
    story.commit(&ann, "orders", 5).unwrap();
    story.live(RETENTION * 2, &[&ann]);
    story.leave(&ann).unwrap();
    story.fail_over();
    story.wait(RETENTION - SECOND);
    assert_eq!(story.offset("orders"), Some(5));

    story.wait(SECOND);
    assert_eq!((story.lasting_offset("orders"), story.state()), (None, ("Dead", 0)));
}

#[test]
fn offsets_reset_in_an_empty_group_get_a_whole_retention_time() {
    let mut story = story();
    let [ann] = story.stable([Client::named("ann")]);
    story.commit(&ann, "orders", 5).unwrap();
    story.leave(&ann).unwrap();
    story.wait(RETENTION - SECOND);
    story.commit(&loner(), "orders", 0).unwrap();
    story.wait(RETENTION - SECOND);
    assert_eq!(story.offset("orders"), Some(0));
}

#[test]
fn a_stable_group_loses_only_the_offsets_of_topics_it_has_left() {
    let mut story = story();
    let [ann] = story.stable([Client::named("ann")]);
    story.commit(&ann, "orders", 5).unwrap();
    story.commit(&ann, "refunds", 6).unwrap();
    story.live(RETENTION, &[&ann]);
    assert_eq!((story.offset("orders"), story.offset("refunds")), (Some(5), None));
}

#[test]
fn offsets_do_not_expire_in_the_middle_of_a_rebalance() {
    let mut story = story();
    let [ann] = story.stable([Client::named("ann")]);
    story.commit(&ann, "refunds", 6).unwrap();
    story.join(&Client::named("bob").offering(&["range"], "refunds"));
    story.live(RETENTION + SESSION, &[&ann]);
    assert_eq!((story.state().0, story.offset("refunds")), ("PreparingRebalance", Some(6)));
}

#[test]
fn expiry_spares_an_offset_that_is_about_to_be_replaced() {
    let mut story = story();
    story.commit(&loner(), "orders", 1).unwrap();
    story.commit(&loner(), "refunds", 1).unwrap();
    story.wait(RETENTION - SECOND);
    story.commit_in_transaction("refunds", 2);
    story.stalled = true;
    story.commit_as(Committer::Consumer(loner().caller()), &[("orders", 2, "")]);
    story.wait(SECOND);

    story.unstall();
    story.end_transaction(Outcome::Commit);
    assert_eq!((story.offset("orders"), story.lasting_offset("refunds")), (Some(2), Some(2)));
}

#[test]
fn only_an_empty_group_can_be_deleted() {
    let mut story = story();
    assert_eq!(story.delete_group().get(), Err(GroupIdNotFound));
    let [ann] = story.stable([Client::named("ann")]);
    story.commit(&ann, "orders", 5).unwrap();
    assert_eq!(story.delete_group().get(), Err(NonEmptyGroup));

    story.leave(&ann).unwrap();
    assert_eq!(story.delete_group().get(), Ok(()));
    assert_eq!(story.state(), ("Dead", 0));
    assert_eq!((story.lasting_offset("orders"), story.state()), (None, ("Dead", 0)));
}

#[test]
fn a_large_deletion_takes_several_batches_and_fails_if_any_does() {
    let mut story = story();
    for topic in 0..1000 {
        story.commit(&loner(), &format!("topic-{topic}"), 1).unwrap();
    }
    story.stalled = true;
    let answer = story.delete_group();
    story.finish_write(Err(RequestTimedOut));
    story.unstall();
    assert_eq!(answer.get(), Err(CoordinatorNotAvailable));
    assert_eq!((story.offset("topic-0"), story.offset("topic-999")), (Some(1), None));

    assert_eq!(story.delete_group().get(), Ok(()));
    assert_eq!(story.state(), ("Dead", 0));
}

#[test]
fn a_member_that_joins_during_a_deletion_keeps_its_group() {
    let mut story = story();
    story.commit(&loner(), "orders", 5).unwrap();
    story.stalled = true;
    story.delete_group();
    let answer = story.join(&Client::named("ann"));
    story.unstall();
    story.wait(INITIAL_DELAY);
    assert!(answer.get().is_ok());
    assert_eq!(story.offset("orders"), None);
}

#[test]
fn the_offsets_of_a_subscribed_topic_cannot_be_deleted() {
    let mut story = story();
    assert_eq!(story.delete_offsets(&["orders"]), Err(GroupIdNotFound));
    let [ann] = story.stable([Client::named("ann")]);
    story.commit(&ann, "orders", 5).unwrap();
    story.commit(&ann, "refunds", 6).unwrap();

    let errors = story.delete_offsets(&["orders", "refunds", "unheard-of"]).unwrap();
    assert_eq!(errors, [(partition("orders"), GroupSubscribedToTopic)].into());
    assert_eq!((story.offset("orders"), story.lasting_offset("refunds")), (Some(5), None));
}

#[test]
fn a_deleted_topic_takes_its_offsets_along_even_pending_ones() {
    let mut story = story();
    story.commit(&loner(), "orders", 5).unwrap();
    story.commit(&loner(), "refunds", 6).unwrap();
    story.commit_in_transaction("orders", 7);
    story.call(|groups, _| groups.drop_deleted(&BTreeSet::from([partition("orders")])));
    story.end_transaction(Outcome::Commit);
    assert_eq!((story.lasting_offset("orders"), story.offset("refunds")), (None, Some(6)));
}

#[test]
fn an_offset_is_unstable_from_its_write_until_its_marker_is_stored() {
    let mut story = story();
    story.stalled = true;
    story.commit_in_transaction("orders", 5);
    assert!(!story.is_stable("orders") && story.is_stable("refunds"));
    story.finish_write(Ok(()));
    story.unstall();
    story.fail_over();
    story.stalled = true;
    story.end_transaction(Outcome::Commit);
    assert!(!story.is_stable("orders"));

    story.finish_write(Ok(()));
    assert_eq!((story.is_stable("orders"), story.offset("orders")), (true, Some(5)));
}

#[test]
fn a_producer_commits_for_a_member_in_a_rebalance_but_does_not_keep_it_alive() {
    let mut story = story();
    let [ann] = story.gather([Client::named("ann")]);
    let commit = |story: &mut Story| {
        story.commit_as(Committer::Transaction(PRODUCER, ann.caller()), &[("orders", 5, "")]).get()
    };
    story.wait(SESSION - SECOND);
    assert_eq!(commit(&mut story), Ok(PartitionErrors::new()));
    story.wait(SECOND);
    assert_eq!(commit(&mut story), Err(UnknownMemberId));
}
