//! Topics are created, grown and deleted.

use super::*;

impl TestCluster {
    pub(super) fn mark(&mut self, topic: &str) {
        self.znodes.marks.insert(name(topic));
        self.handle(Event::DeletionsListed(self.znodes.marks.iter().cloned().collect()));
    }

    pub(super) fn confirm_deletion(&mut self, broker: i32, partition: &str) {
        let (broker, partitions) = (BrokerId(broker), vec![id(partition)]);
        let batch_id = self.delete_requests[&(broker, id(partition))];
        self.handle(Event::ReplicasDeleted { broker, batch_id, partitions });
    }
}

#[test]
fn a_new_partition_is_led_by_its_first_live_replica_or_waits_for_one() {
    let mut cluster = TestCluster::with_brokers(2).topic("t", &[&[1]]);

    cluster.write_topic("t", &[&[1], &[3, 2, 1], &[3]]);
    cluster.read_topics();

    assert_eq!(cluster.state("t-1"), "leader 2, epoch 0, isr [2,1]");
    assert_eq!(
        cluster.told(1),
        ["LeaderAndIsr t-1 on [3,2,1] new", "UpdateMetadata [1,2], t-1 offline on [3]"]
    );
    assert_eq!(cluster.controller.offline_partitions(), 1);

    cluster.start(3);
    assert_eq!(cluster.state("t-2"), "leader 3, epoch 0, isr [3]");
}

#[test]
fn a_topic_leaves_the_metadata_first_and_zookeeper_last() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2]]);

    cluster.mark("t");
    assert_eq!(cluster.told(1), ["UpdateMetadata [1,2,3], t-0 deleted", "Stop t-0", "Delete t-0"]);
    assert_eq!(cluster.told(3), ["UpdateMetadata [1,2,3], t-0 deleted"]);
    cluster.confirm_deletion(1, "t-0");
    assert!(cluster.znodes.assignments.contains_key("t"));

    cluster.confirm_deletion(2, "t-0");
    assert!(cluster.znodes.assignments.is_empty() && cluster.znodes.marks.is_empty());
}

#[test]
fn a_deletion_waits_for_a_dead_replica_even_across_a_failover() {
    let mut cluster = TestCluster::with_brokers(2).topic("t", &[&[1, 2]]);
    cluster.kill(2);
    cluster.mark("t");
    cluster.fail_over();
    cluster.confirm_deletion(1, "t-0");
    assert!(cluster.znodes.assignments.contains_key("t"));

    cluster.start(2);
    assert_eq!(cluster.told(2), ["UpdateMetadata [1,2], t-0 deleted", "Delete t-0"]);
    cluster.confirm_deletion(2, "t-0");
    assert!(cluster.znodes.assignments.is_empty());
}

#[test]
fn a_mark_is_removed_if_the_topic_is_unknown_or_deletion_is_disabled() {
    let mut cluster = TestCluster::with_brokers(1).topic("t", &[&[1]]);
    cluster.mark("other");
    cluster.controller.policy.delete_topic_enable = false;
    cluster.mark("t");

    assert!(cluster.znodes.marks.is_empty() && cluster.told(1).is_empty());
    assert_eq!(
        cluster.log(),
        [
            "Skipping the deletion of topic other: there is no such topic",
            "Skipping the deletion of topic t: delete.topic.enable is false"
        ]
    );
}

#[test]
fn a_topic_whose_znode_is_removed_by_hand_stops_but_keeps_its_logs() {
    let mut cluster = TestCluster::with_brokers(1).topic("t", &[&[1]]);
    cluster.znodes.assignments.clear();
    cluster.read_topics();
    assert_eq!(cluster.told(1), ["UpdateMetadata [1], t-0 deleted", "Stop t-0"]);
}

#[test]
fn a_missing_state_znode_holds_up_no_other_partition() {
    let mut cluster = TestCluster::with_brokers(2).topic("t", &[&[1, 2], &[1, 2]]);
    cluster.znodes.states.remove(&id("t-0"));

    cluster.kill(1);

    assert_eq!(cluster.state("t-1"), "leader 2, epoch 1, isr [2]");
    assert_eq!(cluster.log()[1], "Skipping partition t-0: its state znode is missing or malformed");
    assert_eq!(cluster.controller.offline_partitions(), 1);
}

#[test]
fn thirty_thousand_partitions_are_deleted_in_as_few_requests_as_one() {
    let mut cluster = TestCluster::with_brokers(1).topic("t", &vec![&[1][..]; 30_000]);
    let partitions = cluster.znodes.states.keys().cloned().collect();
    cluster.mark("t");
    let batch_id = cluster.delete_requests[&(BrokerId(1), id("t-0"))];
    cluster.handle(Event::ReplicasDeleted { broker: BrokerId(1), batch_id, partitions });
    assert!(cluster.znodes.states.is_empty());
    assert_eq!((cluster.znodes.requests, cluster.channels[&BrokerId(1)].len()), (1, 3));
}

#[test]
fn a_partition_that_never_had_a_leader_is_also_announced_as_deleted() {
    let mut cluster = TestCluster::with_brokers(1).topic("t", &[&[2]]);
    cluster.mark("t");
    assert_eq!(cluster.told(1), ["UpdateMetadata [1], t-0 deleted"]);
}
