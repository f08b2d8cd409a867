//! Partitions move to other brokers.

use zurau_wire::ids::LeaderEpoch;

use super::*;

impl TestCluster {
    fn reassign(&mut self, partition: &str, target: Option<&[i32]>) -> Result<(), Refusal> {
        self.controller.reassign(&id(partition), target.map(ids))?;
        self.run_until_idle();
        Ok(())
    }

    fn submit_plan(&mut self, moves: &[(&str, &[i32])]) {
        let value = moves.iter().map(|(partition, target)| (id(partition), ids(target))).collect();
        self.znodes.plan = Some(Versioned { value, version: ZkVersion(0) });
        self.handle(Event::PlanRead(self.znodes.plan.clone()));
    }

    fn planned(&self) -> Vec<String> {
        self.znodes
            .plan
            .iter()
            .flat_map(|plan| plan.value.keys())
            .map(|id| id.to_string())
            .collect()
    }

    /// The topic's znode, as `[1,2,3] +[2] -[3]`.
    fn replicas(&self, partition: &str) -> String {
        let TopicPartition { topic, partition } = id(partition);
        let ReplicaAssignment { replicas, adding, removing } =
            &self.znodes.assignments[&topic].value[&partition];
        format!("{} +{} -{}", list(replicas), list(adding), list(removing))
    }
}

/// `t-0` is on its way from [3,1] to [1,2].
fn moving() -> TestCluster {
    let mut cluster = TestCluster::with_brokers(4).topic("t", &[&[3, 1]]);
    cluster.submit_plan(&[("t-0", &[1, 2])]);
    cluster
}

#[test]
fn the_old_replica_is_deleted_only_after_the_new_one_has_caught_up() {
    let mut cluster = moving();
    assert_eq!(cluster.replicas("t-0"), "[1,2,3] +[2] -[3]");
    assert_eq!(cluster.state("t-0"), "leader 3, epoch 1, isr [3,1]");
    assert_eq!(cluster.told(2)[0], "LeaderAndIsr t-0 on [1,2,3] new");
    assert_eq!(cluster.told(3), ["LeaderAndIsr t-0 on [1,2,3]", "UpdateMetadata [1,2,3,4], t-0"]);

    cluster.leader_announces("t-0", &[3, 1, 2]);

    assert_eq!(cluster.replicas("t-0"), "[1,2] +[] -[]");
    assert_eq!(cluster.state("t-0"), "leader 1, epoch 2, isr [1,2]");
    assert_eq!(cluster.told(2)[0], "LeaderAndIsr t-0 on [1,2]");
    assert_eq!(cluster.told(3), ["UpdateMetadata [1,2,3,4], t-0", "Stop t-0", "Delete t-0"]);
    assert!(cluster.znodes.plan.is_none());
}

#[test]
fn a_new_controller_finishes_the_move_and_deletes_the_old_replica_when_it_returns() {
    let mut cluster = moving();
    cluster.znodes.brokers.remove(&BrokerId(3));
    cluster.fail_over();
    assert_eq!(cluster.planned(), ["t-0"]);

    cluster.leader_announces("t-0", &[1, 2]);
    assert_eq!(cluster.replicas("t-0"), "[1,2] +[] -[]");
    cluster.start(3);
    assert_eq!(cluster.told(3), ["UpdateMetadata [1,2,3,4], t-0", "Delete t-0"]);

    cluster.confirm_deletion(3, "t-0");
    cluster.start(3);
    assert_eq!(cluster.told(3), ["UpdateMetadata [1,2,3,4], t-0"]);
}

#[test]
fn a_broker_in_the_isr_that_never_was_a_replica_neither_leads_nor_is_told_to_delete() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2]]);
    cluster.leader_writes("t-0", &[3]);

    cluster.fail_over();

    assert_eq!(cluster.znodes.states[&id("t-0")].0.value.leader, None);
    assert!(cluster.told(3).iter().all(|message| message.starts_with("UpdateMetadata")));
}

#[test]
fn a_new_controller_finishes_a_move_whose_last_assignment_was_just_written() {
    let mut cluster = moving();
    cluster.leader_writes("t-0", &[3, 1, 2]);
    cluster.znodes.orphans.insert((BrokerId(3), id("t-0")));
    cluster.write_topic("t", &[&[1, 2]]);

    cluster.fail_over();

    assert_eq!(cluster.state("t-0"), "leader 1, epoch 2, isr [1,2]");
    assert_eq!(cluster.told(3).last().unwrap(), "Delete t-0");
    assert!(cluster.znodes.plan.is_none());
}

#[test]
fn an_old_replica_is_noted_in_zookeeper_until_it_is_deleted() {
    let mut cluster = moving();
    cluster.leader_announces("t-0", &[3, 1, 2]);
    assert_eq!(cluster.znodes.orphans, [(BrokerId(3), id("t-0"))].into());

    cluster.fail_over();
    assert_eq!(cluster.told(3).last().unwrap(), "Delete t-0");
    cluster.kill(3);
    assert_eq!(cluster.znodes.orphans, [(BrokerId(3), id("t-0"))].into());

    cluster.start(3);
    cluster.confirm_deletion(3, "t-0");
    assert!(cluster.znodes.orphans.is_empty());
}

#[test]
fn an_old_replica_in_a_failed_log_directory_is_noted_too() {
    let mut cluster = moving();
    let (broker, partitions) = (BrokerId(3), vec![id("t-0")]);
    let epoch = cluster.znodes.brokers[&broker].epoch;
    cluster.handle(Event::ReplicasFailed { broker, epoch, partitions });

    cluster.leader_announces("t-0", &[1, 2]);

    assert_eq!(cluster.znodes.orphans, [(broker, id("t-0"))].into());
}

#[test]
fn a_topic_is_not_removed_until_its_old_replica_is_deleted_or_noted() {
    let endings: [fn(&mut TestCluster); 2] = [|it| it.confirm_deletion(3, "t-0"), |it| it.kill(3)];
    for end in endings {
        let mut cluster = moving();
        cluster.leader_announces("t-0", &[3, 1, 2]);
        cluster.mark("t");
        cluster.confirm_deletion(1, "t-0");
        cluster.confirm_deletion(2, "t-0");
        assert!(cluster.znodes.assignments.contains_key("t"));

        end(&mut cluster);

        assert!(cluster.znodes.assignments.is_empty());
    }
}

#[test]
fn a_replica_that_is_valid_again_is_not_deleted_late() {
    let mut cluster = moving();
    cluster.kill(3);
    cluster.leader_announces("t-0", &[1, 2]);
    cluster.submit_plan(&[("t-0", &[1, 3])]);

    cluster.start(3);

    assert_eq!(cluster.told(3), ["UpdateMetadata [1,2,3,4], t-0", "LeaderAndIsr t-0 on [1,3,2]"]);
    assert!(cluster.znodes.orphans.is_empty());
}

#[test]
fn a_cancelled_move_drops_the_new_replica_and_leaves_the_plan() {
    let mut cluster = moving();

    assert_eq!(cluster.reassign("t-0", None), Ok(()));

    assert_eq!(cluster.replicas("t-0"), "[1,3] +[] -[]");
    assert_eq!(cluster.told(2).last().unwrap(), "Delete t-0");
    assert!(cluster.znodes.plan.is_none());
    assert_eq!(cluster.reassign("t-0", None), Err(Refusal::NotMoving));
}

#[test]
fn a_second_move_starts_from_the_original_replicas() {
    let mut cluster = moving();
    cluster.reassign("t-0", Some(&[1, 4])).unwrap();
    assert_eq!(cluster.replicas("t-0"), "[1,4,3] +[4] -[3]");
    assert_eq!(cluster.told(2).last().unwrap(), "Delete t-0");
}

#[test]
fn a_move_does_not_end_on_an_isr_that_the_leader_has_shrunk_meanwhile() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2, 3]]);
    cluster.leader_writes("t-0", &[1, 3]);
    cluster.reassign("t-0", Some(&[1, 2])).unwrap();
    assert_eq!(cluster.replicas("t-0"), "[1,2,3] +[2] -[3]");
    assert!(cluster.state("t-0").ends_with("isr [1,3]"));
    assert!(!cluster.told(3).contains(&"Delete t-0".to_owned()));

    cluster.leader_announces("t-0", &[1, 3, 2]);

    assert!(cluster.state("t-0").ends_with("isr [1,2]"));
    assert_eq!(cluster.told(3).last().unwrap(), "Delete t-0");
}

#[test]
fn the_only_copy_in_sync_survives_a_cancellation() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1]]);
    cluster.reassign("t-0", Some(&[2, 3])).unwrap();
    cluster.leader_announces("t-0", &[1, 2]);
    cluster.kill(1);
    assert_eq!(cluster.reassign("t-0", None), Err(Refusal::DropsWholeIsr));
}

#[test]
fn replicas_replaced_by_hand_serve_until_the_new_ones_have_caught_up() {
    let mut cluster = TestCluster::with_brokers(2).topic("t", &[&[1]]);
    cluster.write_topic("t", &[&[2]]);
    cluster.read_topics();
    assert_eq!(cluster.told(1), ["LeaderAndIsr t-0 on [2,1]", "UpdateMetadata [1,2], t-0"]);

    cluster.leader_announces("t-0", &[1, 2]);

    assert_eq!(cluster.state("t-0"), "leader 2, epoch 2, isr [2]");
    assert_eq!(cluster.told(1).last().unwrap(), "Delete t-0");
}

#[test]
fn a_move_keeps_partitions_that_a_tool_has_just_added() {
    let mut cluster = TestCluster::with_brokers(2).topic("t", &[&[1]]);
    cluster.write_topic("t", &[&[1], &[2]]);
    cluster.reassign("t-0", Some(&[2])).unwrap();
    assert_eq!(
        [cluster.replicas("t-0"), cluster.replicas("t-1")],
        ["[2,1] +[2] -[1]", "[2] +[] -[]"]
    );
}

#[test]
fn bad_entries_of_a_plan_are_reported_and_the_rest_carried_out() {
    let mut cluster = TestCluster::with_brokers(2).topic("t", &[&[1], &[1], &[1, 2]]);

    cluster.submit_plan(&[("t-0", &[2, 2]), ("t-1", &[2]), ("t-2", &[2, 1]), ("u-0", &[1])]);

    assert_eq!(cluster.planned(), ["t-1"]);
    assert_eq!(cluster.replicas("t-2"), "[2,1] +[] -[]");
    assert_eq!(
        cluster.log()[..2],
        [
            "Skipping the reassignment of t-0: The replicas must be 1 to 1000 distinct broker ids.",
            "Skipping the reassignment of u-0: The partition does not exist."
        ]
    );
    assert_eq!(cluster.reassign("t-0", Some(&[7])), Err(Refusal::ReplicaNotRunning(BrokerId(7))));
}

#[test]
fn a_new_controller_takes_back_the_note_of_a_replica_that_was_never_dropped() {
    let mut cluster = moving();
    cluster.znodes.orphans.insert((BrokerId(3), id("t-0")));

    cluster.fail_over();

    assert!(cluster.znodes.orphans.is_empty());
    assert!(!cluster.told(3).contains(&"Delete t-0".to_owned()));
}

#[test]
fn a_new_controller_tells_the_leader_of_a_dropped_replica_that_was_out_of_sync() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2, 3]]);
    cluster.leader_announces("t-0", &[1, 2]);
    cluster.znodes.orphans.insert((BrokerId(3), id("t-0")));
    cluster.write_topic("t", &[&[1, 2]]);

    cluster.fail_over();

    // A leader ignores an assignment that comes under the epoch that it has.
    assert_eq!(cluster.state("t-0"), "leader 1, epoch 1, isr [1,2]");
    assert_eq!(cluster.told(3).last().unwrap(), "Delete t-0");
}

#[test]
fn a_dropped_replica_that_enters_the_isr_during_a_failover_is_kept_if_it_must_lead() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2, 3]]);
    cluster.leader_announces("t-0", &[1]);
    cluster.znodes.orphans.insert((BrokerId(3), id("t-0")));
    cluster.write_topic("t", &[&[1, 2]]);
    cluster.znodes.brokers.remove(&BrokerId(1));
    let snapshot = cluster.znodes.snapshot();
    cluster.leader_writes("t-0", &[1, 3]);

    cluster.take_over_from(snapshot);

    assert_eq!(cluster.state("t-0"), "leader 3, epoch 1, isr [3]");
    assert!(!cluster.told(3).contains(&"Delete t-0".to_owned()));
}

#[test]
fn an_inherited_deletion_does_not_wait_for_the_orphan_of_a_broker_that_is_away() {
    let mut cluster = TestCluster::with_brokers(1).topic("t", &[&[1]]);
    cluster.znodes.orphans.insert((BrokerId(2), id("t-0")));
    cluster.znodes.marks.insert(id("t-0").topic);

    cluster.fail_over();
    cluster.confirm_deletion(1, "t-0");

    assert!(cluster.znodes.assignments.is_empty());
    assert_eq!(cluster.znodes.orphans.len(), 1);
}

#[test]
fn the_answer_to_an_earlier_deletion_does_not_count_for_a_later_one() {
    let mut cluster = moving();
    cluster.leader_announces("t-0", &[3, 1, 2]);
    let (broker, partitions) = (BrokerId(3), vec![id("t-0")]);
    let batch_id = cluster.delete_requests[&(broker, id("t-0"))];
    cluster.reassign("t-0", Some(&[1, 2, 3])).unwrap();
    cluster.mark("t");
    cluster.confirm_deletion(1, "t-0");
    cluster.confirm_deletion(2, "t-0");

    cluster.handle(Event::ReplicasDeleted { broker, batch_id, partitions });
    assert!(cluster.znodes.assignments.contains_key("t"));

    cluster.confirm_deletion(3, "t-0");
    assert!(cluster.znodes.assignments.is_empty());
}

#[test]
fn a_late_report_on_a_log_that_the_broker_no_longer_has_holds_up_no_move() {
    let mut cluster = TestCluster::with_brokers(2).topic("t", &[&[1]]).topic("u", &[&[1]]);
    cluster.reassign("u-0", Some(&[2])).unwrap();
    cluster.leader_announces("u-0", &[1, 2]);
    cluster.reassign("t-0", Some(&[1, 2])).unwrap();
    cluster.leader_writes("t-0", &[1, 2]);
    cluster.controller =
        Controller::from_snapshot(ControllerEpoch(2), POLICY, cluster.znodes.snapshot());
    let (high_watermark, log_end) = Default::default();
    let doubt = LogReport { is_in_doubt: true, last_epoch: None, high_watermark, log_end };

    // These are the only answers: broker 1 gets no later request for `u-0`, which has left it.
    for (broker, reports) in [(1, vec![(id("u-0"), LeaderEpoch(0), Some(doubt))]), (2, vec![])] {
        let broker = BrokerId(broker);
        let epoch = cluster.znodes.brokers[&broker].epoch;
        cluster.controller.handle(Event::LogsReported { broker, epoch, reports });
        while let Some(request) = cluster.controller.next_request() {
            cluster.controller.answered(cluster.znodes.perform(request));
        }
    }

    assert_eq!(cluster.replicas("t-0"), "[1,2] +[] -[]");
}
