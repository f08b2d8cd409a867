//! Topics are created, grown and deleted.

use super::*;

impl Stage {
    pub(super) fn mark(&mut self, topic: &str) {
        self.znodes.marks.insert(name(topic));
        self.handle(Event::DeletionsListed(self.znodes.marks.iter().cloned().collect()));
    }

    pub(super) fn confirm_deletion(&mut self, broker: i32, partition: &str) {
        let (broker, partitions) = (BrokerId(broker), vec![id(partition)]);
        let round = self.delete_orders[&(broker, id(partition))];
        self.handle(Event::ReplicasDeleted { broker, round, partitions });
    }
}

#[test]
fn a_new_partition_is_led_by_its_first_live_replica_or_waits_for_one() {
    let mut stage = Stage::with_brokers(2).topic("t", &[&[1]]);

    stage.write_topic("t", &[&[1], &[3, 2, 1], &[3]]);
    stage.look_at_topics();

    assert_eq!(stage.state("t-1"), "leader 2, epoch 0, isr [2,1]");
    assert_eq!(
        stage.told(1),
        ["LeaderAndIsr t-1 on [3,2,1] new", "UpdateMetadata [1,2], t-1 offline on [3]"]
    );
    assert_eq!(stage.controller.offline_partitions(), 1);

    stage.start(3);
    assert_eq!(stage.state("t-2"), "leader 3, epoch 0, isr [3]");
}

#[test]
fn a_topic_leaves_the_metadata_first_and_zookeeper_last() {
    let mut stage = Stage::with_brokers(3).topic("t", &[&[1, 2]]);

    stage.mark("t");
    assert_eq!(stage.told(1), ["UpdateMetadata [1,2,3], t-0 deleted", "Stop t-0", "Delete t-0"]);
    assert_eq!(stage.told(3), ["UpdateMetadata [1,2,3], t-0 deleted"]);
    stage.confirm_deletion(1, "t-0");
    assert!(stage.znodes.assignments.contains_key("t"));

    stage.confirm_deletion(2, "t-0");
    assert!(stage.znodes.assignments.is_empty() && stage.znodes.marks.is_empty());
}

#[test]
fn a_deletion_waits_for_a_dead_replica_even_across_a_failover() {
    let mut stage = Stage::with_brokers(2).topic("t", &[&[1, 2]]);
    stage.kill(2);
    stage.mark("t");
    stage.fail_over();
    stage.confirm_deletion(1, "t-0");
    assert!(stage.znodes.assignments.contains_key("t"));

    stage.start(2);
    assert_eq!(stage.told(2), ["UpdateMetadata [1,2], t-0 deleted", "Delete t-0"]);
    stage.confirm_deletion(2, "t-0");
    assert!(stage.znodes.assignments.is_empty());
}

#[test]
fn a_mark_is_removed_if_the_topic_is_unknown_or_deletion_is_disabled() {
    let mut stage = Stage::with_brokers(1).topic("t", &[&[1]]);
    stage.mark("other");
    stage.controller.policy.delete_topic_enable = false;
    stage.mark("t");

    assert!(stage.znodes.marks.is_empty() && stage.told(1).is_empty());
    assert_eq!(
        stage.log(),
        [
            "Skipping the deletion of topic other: there is no such topic",
            "Skipping the deletion of topic t: delete.topic.enable is false"
        ]
    );
}

#[test]
fn a_topic_whose_znode_is_removed_by_hand_stops_but_keeps_its_logs() {
    let mut stage = Stage::with_brokers(1).topic("t", &[&[1]]);
    stage.znodes.assignments.clear();
    stage.look_at_topics();
    assert_eq!(stage.told(1), ["UpdateMetadata [1], t-0 deleted", "Stop t-0"]);
}

#[test]
fn a_missing_state_znode_holds_up_no_other_partition() {
    let mut stage = Stage::with_brokers(2).topic("t", &[&[1, 2], &[1, 2]]);
    stage.znodes.states.remove(&id("t-0"));

    stage.kill(1);

    assert_eq!(stage.state("t-1"), "leader 2, epoch 1, isr [2]");
    assert_eq!(stage.log()[1], "Skipping partition t-0: its state znode is missing or malformed");
    assert_eq!(stage.controller.offline_partitions(), 1);
}

#[test]
fn thirty_thousand_partitions_are_deleted_in_as_few_requests_as_one() {
    let mut stage = Stage::with_brokers(1).topic("t", &vec![&[1][..]; 30_000]);
    let partitions = stage.znodes.states.keys().cloned().collect();
    stage.mark("t");
    let round = stage.delete_orders[&(BrokerId(1), id("t-0"))];
    stage.handle(Event::ReplicasDeleted { broker: BrokerId(1), round, partitions });
    assert!(stage.znodes.states.is_empty());
    assert_eq!((stage.znodes.requests, stage.channels[&BrokerId(1)].len()), (1, 3));
}

#[test]
fn a_partition_that_never_had_a_leader_is_also_announced_as_deleted() {
    let mut stage = Stage::with_brokers(1).topic("t", &[&[2]]);
    stage.mark("t");
    assert_eq!(stage.told(1), ["UpdateMetadata [1], t-0 deleted"]);
}
