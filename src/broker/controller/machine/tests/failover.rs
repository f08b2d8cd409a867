//! Brokers die, stop and return, and leaders move.

use super::*;

fn three_replicas() -> TestCluster {
    TestCluster::with_brokers(3).topic("t", &[&[1, 2, 3]])
}

#[test]
fn a_dead_leader_is_replaced_in_one_write_and_one_request_of_each_kind() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2, 3], &[2, 3, 1], &[3, 2]]);

    cluster.kill(1);

    assert_eq!(cluster.state("t-0"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!(cluster.state("t-1"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!(cluster.state("t-2"), "leader 3, epoch 0, isr [3,2]");
    assert_eq!(cluster.znodes.requests, 1);
    assert_eq!(
        cluster.told(3),
        [
            "LeaderAndIsr t-0 on [1,2,3], t-1 on [2,3,1]",
            "UpdateMetadata [2,3], t-0 offline on [1], t-1 offline on [1]"
        ]
    );
    assert_eq!(
        cluster.log(),
        [
            "Broker 1 is gone: its registration in ZooKeeper has ended",
            "t-0 is led by broker 2 in epoch 1 with ISR [2,3]: broker 1 is gone",
            "t-1 is still led by broker 2 in epoch 1 with ISR [2,3]: broker 1 is gone",
        ]
    );
}

#[test]
fn the_successor_is_first_in_the_assignment_not_in_the_isr() {
    let mut cluster = three_replicas();
    cluster.leader_announces("t-0", &[1, 3, 2]);
    cluster.kill(1);
    assert_eq!(cluster.state("t-0"), "leader 2, epoch 1, isr [3,2]");
}

#[test]
fn a_replica_that_fell_behind_unannounced_is_not_elected() {
    let mut cluster = three_replicas();
    cluster.leader_writes("t-0", &[1, 3]);
    cluster.kill(1);
    assert_eq!(cluster.state("t-0"), "leader 3, epoch 1, isr [3]");
}

#[test]
fn a_replica_that_caught_up_unannounced_is_elected() {
    let mut cluster = three_replicas();
    cluster.leader_announces("t-0", &[1]);
    cluster.leader_writes("t-0", &[1, 3]);
    cluster.kill(1);
    assert_eq!(cluster.state("t-0"), "leader 3, epoch 1, isr [3]");
}

#[test]
fn a_dead_broker_leaves_an_isr_that_it_joined_unannounced_or_after_its_death() {
    let mut cluster = three_replicas();
    cluster.leader_announces("t-0", &[1, 2]);
    cluster.leader_writes("t-0", &[1, 2, 3]);
    cluster.kill(3);
    assert_eq!(cluster.state("t-0"), "leader 1, epoch 1, isr [1,2]");

    cluster.leader_announces("t-0", &[1, 2, 3]);
    assert_eq!(cluster.state("t-0"), "leader 1, epoch 2, isr [1,2]");
}

#[test]
fn the_last_in_sync_replica_stays_in_the_isr_and_is_waited_for() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 3]]);
    cluster.kill(3);
    cluster.kill(1);
    cluster.start(3);
    assert_eq!(cluster.state("t-0"), "leader -1, epoch 2, isr [1]");
    assert_eq!(cluster.controller.offline_partitions(), 1);

    cluster.start(1);
    assert_eq!(cluster.state("t-0"), "leader 1, epoch 3, isr [1]");
    assert_eq!(cluster.controller.offline_partitions(), 0);
}

#[test]
fn of_replicas_that_died_together_whichever_returns_may_lead() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2]]);
    cluster.znodes.brokers.remove(&BrokerId(2));
    cluster.kill(1);
    cluster.start(2);
    assert_eq!(cluster.state("t-0"), "leader 2, epoch 2, isr [2]");
}

#[test]
fn an_unclean_election_waits_for_its_setting_and_is_a_warning() {
    let mut cluster = three_replicas();
    cluster.leader_announces("t-0", &[1]);
    cluster.kill(1);
    cluster.handle(Event::SettingsChanged);
    assert_eq!(cluster.state("t-0"), "leader -1, epoch 1, isr [1]");

    cluster.znodes.unclean.insert(name("t"));
    cluster.handle(Event::SettingsChanged);

    assert_eq!(cluster.state("t-0"), "leader 2, epoch 2, isr [2]");
    assert!(zurau_wire::decision::Decision::is_warning(cluster.decisions.last().unwrap()));
}

#[test]
fn an_unclean_election_never_passes_over_a_replica_that_is_in_sync() {
    let mut cluster = three_replicas();
    cluster.znodes.unclean.insert(name("t"));
    cluster.leader_announces("t-0", &[1]);
    cluster.leader_writes("t-0", &[1, 3]);
    cluster.kill(1);
    assert_eq!(cluster.state("t-0"), "leader 3, epoch 1, isr [3]");
}

#[test]
fn an_unclean_election_can_be_asked_for_once() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2]]);
    assert_eq!(cluster.elect(Election::Unclean, "t-0"), Err(Refusal::ElectionNotNeeded));
    cluster.kill(2);
    cluster.kill(1);
    assert_eq!(cluster.elect(Election::Unclean, "t-0"), Err(Refusal::NoReplicaOnline));

    cluster.start(2);
    assert_eq!(cluster.state("t-0"), "leader -1, epoch 2, isr [1]");
    assert_eq!(cluster.elect(Election::Unclean, "t-0"), Ok(()));
    assert_eq!(cluster.state("t-0"), "leader 2, epoch 3, isr [2]");
}

#[test]
fn a_known_broker_with_a_new_epoch_has_died_and_started() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2, 3], &[1]]);

    cluster.start(1);

    assert_eq!(cluster.state("t-0"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!(cluster.state("t-1"), "leader 1, epoch 1, isr [1]");
    assert_eq!(
        cluster.told(1),
        ["UpdateMetadata [1,2,3], t-0, t-1", "LeaderAndIsr t-0 on [1,2,3], t-1 on [1]"]
    );
}

#[test]
fn a_new_controller_replaces_leaders_that_died_with_the_old_one() {
    let mut cluster = three_replicas();
    cluster.znodes.brokers.remove(&BrokerId(1));
    cluster.fail_over();
    assert_eq!(cluster.state("t-0"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!(cluster.znodes.states[&id("t-0")].0.value.controller_epoch, ControllerEpoch(2));
}

#[test]
fn a_new_controller_distrusts_a_leader_that_restarted_while_nobody_watched() {
    let mut cluster = three_replicas();
    cluster.znodes.register(1);
    cluster.fail_over();
    assert_eq!(cluster.state("t-0"), "leader 2, epoch 1, isr [2,3]");
}

#[test]
fn a_new_controller_of_a_healthy_cluster_writes_nothing_and_tells_everything() {
    let mut cluster = three_replicas();
    cluster.fail_over();
    assert_eq!(cluster.znodes.requests, 0);
    assert_eq!(cluster.told(2), ["UpdateMetadata [1,2,3], t-0", "LeaderAndIsr t-0 on [1,2,3]"]);
}

#[test]
fn a_stopping_broker_hands_over_what_it_can_and_keeps_the_rest() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2], &[2, 1], &[1, 3], &[1]]);
    cluster.leader_announces("t-2", &[1]);
    cluster.told(1);

    cluster.controller.shut_down(BrokerId(1), None).unwrap();
    cluster.run_until_idle();

    assert_eq!(cluster.state("t-0"), "leader 2, epoch 1, isr [2]");
    assert_eq!(cluster.state("t-1"), "leader 2, epoch 1, isr [2]");
    assert_eq!(cluster.state("t-3"), "leader 1, epoch 0, isr [1]");
    assert_eq!(cluster.controller.still_led_by(BrokerId(1)), [id("t-2")]);
    assert_eq!(
        cluster.told(1),
        ["LeaderAndIsr t-0 on [1,2]", "UpdateMetadata [1,2,3], t-0, t-1", "Stop t-1"]
    );

    cluster.leader_announces("t-2", &[1, 3]);
    assert_eq!(cluster.state("t-2"), "leader 3, epoch 1, isr [3]");
}

#[test]
fn only_a_shutdown_request_of_an_older_broker_epoch_is_refused() {
    let mut cluster = three_replicas();
    let mut ask =
        |broker, epoch| cluster.controller.shut_down(BrokerId(broker), Some(BrokerEpoch(epoch)));
    assert_eq!(ask(2, 1), Err(Refusal::StaleBrokerEpoch));
    assert_eq!(ask(9, 1), Err(Refusal::UnknownBroker(BrokerId(9))));
    assert_eq!(ask(2, 99), Ok(()));
}

#[test]
fn a_failed_log_directory_takes_only_its_own_replicas_offline() {
    let mut cluster = TestCluster::with_brokers(2).topic("t", &[&[1, 2], &[1, 2]]);
    let broker = BrokerId(1);
    let failed =
        || Event::ReplicasFailed { broker, epoch: BrokerEpoch(1), partitions: vec![id("t-1")] };

    cluster.handle(Event::LogDirsFailed(vec![broker]));
    assert_eq!(cluster.told(1), ["LeaderAndIsr t-0 on [1,2], t-1 on [1,2]"]);
    cluster.handle(failed());

    assert_eq!(cluster.state("t-0"), "leader 1, epoch 0, isr [1,2]");
    assert_eq!(cluster.state("t-1"), "leader 2, epoch 1, isr [2]");
    assert_eq!(cluster.told(2)[1], "UpdateMetadata [1,2], t-1 offline on [1]");

    cluster.start(1);
    cluster.handle(failed());
    cluster.leader_announces("t-1", &[2, 1]);
    assert_eq!(
        cluster.elect(Election::Preferred, "t-1"),
        Ok(()),
        "the failure was of an earlier life"
    );
}

#[test]
fn the_preferred_leader_returns_only_once_it_is_in_sync() {
    let mut cluster = three_replicas();
    assert_eq!(cluster.elect(Election::Preferred, "t-0"), Err(Refusal::ElectionNotNeeded));
    assert_eq!(cluster.elect(Election::Preferred, "t-9"), Err(Refusal::UnknownPartition));
    cluster.start(1);
    let unfit = Err(Refusal::PreferredLeaderUnfit(BrokerId(1)));
    assert_eq!(cluster.elect(Election::Preferred, "t-0"), unfit);

    cluster.leader_writes("t-0", &[2, 3, 1]);

    assert_eq!(cluster.elect(Election::Preferred, "t-0"), Ok(()));
    assert_eq!(cluster.state("t-0"), "leader 1, epoch 2, isr [2,3,1]");
}

#[test]
fn rebalancing_leaves_a_small_imbalance_alone() {
    for (partitions, leader) in [(9, "leader 1"), (10, "leader 2")] {
        let mut rows: Vec<&[i32]> = vec![&[1]; partitions];
        rows[0] = &[1, 2];
        let mut cluster = TestCluster::with_brokers(2).topic("t", &rows);
        cluster.start(1);
        cluster.leader_announces("t-0", &[2, 1]);

        cluster.handle(Event::RebalanceDue);

        assert!(cluster.state("t-0").starts_with(leader), "one of {partitions} is led by another");
    }
}

#[test]
fn a_broker_with_too_long_a_backlog_gets_the_full_state() {
    let mut cluster = three_replicas();
    cluster.kill(3);
    cluster.handle(Event::QueueFull(BrokerId(2)));
    assert_eq!(
        cluster.told(2),
        ["UpdateMetadata [1,2], t-0 offline on [3]", "LeaderAndIsr t-0 on [1,2,3]"]
    );
}

#[test]
fn thirty_thousand_partitions_fail_over_in_as_few_requests_as_one() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &vec![&[1, 2, 3][..]; 30_000]);
    cluster.kill(1);
    assert_eq!(cluster.state("t-29999"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!((cluster.znodes.requests, cluster.channels[&BrokerId(2)].len()), (1, 2));
}

/// Whatever happens, and however stale the controller's copy, a clean election picks a member of
/// the ISR that ZooKeeper held, and a partition with a live in-sync replica is led by one.
#[test]
fn random_histories_never_elect_from_outside_the_isr() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut cluster = TestCluster::with_brokers(4).topic("t", &[&[1, 2, 3]]);
        let stored = |cluster: &TestCluster| cluster.znodes.states[&id("t-0")].0.value.clone();
        for _ in 0..60 {
            let live = cluster.znodes.brokers.keys().map(|broker| broker.0).collect_vec();
            let replicas = cluster.znodes.assignments["t"].value[&0].replicas.clone();
            if let Some(leader) = stored(&cluster).leader.filter(|_| random.bool()) {
                let joins = |id: &i32| live.contains(id) && *id != leader.0 && random.bool();
                let followers = replicas.iter().map(|replica| replica.0).filter(joins);
                cluster.leader_writes("t-0", &followers.chain([leader.0]).collect_vec());
            }
            let (before, broker) = (stored(&cluster), random.i32(1..=4));
            match random.u8(..7) {
                0 => cluster.kill(broker),
                1 | 2 => cluster.start(broker),
                3 => cluster.fail_over(),
                4 => cluster.handle(Event::IsrsChanged(vec![id("t-0")])),
                5 => cluster.handle(Event::RebalanceDue),
                _ => {
                    let target = ids(&[broker, broker % 4 + 1]);
                    let _refusal = cluster.controller.reassign(&id("t-0"), Some(target));
                    cluster.run_until_idle();
                }
            }
            let after = stored(&cluster);
            let is_live = |id: &BrokerId| cluster.znodes.brokers.contains_key(id);
            assert!(after.isr.iter().all(|id| before.isr.contains(id)), "seed {seed}");
            assert!(after == before || after.leader_epoch > before.leader_epoch, "seed {seed}");
            match after.leader {
                Some(leader) => {
                    assert!(is_live(&leader) && after.isr.contains(&leader), "seed {seed}")
                }
                None => {
                    assert!(!after.isr.is_empty() && !after.isr.iter().any(is_live), "seed {seed}")
                }
            }
            for (broker, messages) in &mut cluster.channels {
                let deletes = messages.drain(..).any(|it| summary(&it) == "Delete t-0");
                assert!(!(deletes && after.isr.contains(broker)), "seed {seed}");
            }
        }
    }
}
