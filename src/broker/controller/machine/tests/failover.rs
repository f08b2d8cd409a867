//! Brokers die, stop and return, and leaders move.

use super::*;

fn three_replicas() -> Stage {
    Stage::with_brokers(3).topic("t", &[&[1, 2, 3]])
}

#[test]
fn a_dead_leader_is_replaced_in_one_write_and_one_request_of_each_kind() {
    let mut stage = Stage::with_brokers(3).topic("t", &[&[1, 2, 3], &[2, 3, 1], &[3, 2]]);

    stage.kill(1);

    assert_eq!(stage.state("t-0"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!(stage.state("t-1"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!(stage.state("t-2"), "leader 3, epoch 0, isr [3,2]");
    assert_eq!(stage.znodes.requests, 1);
    assert_eq!(
        stage.told(3),
        [
            "LeaderAndIsr t-0 on [1,2,3], t-1 on [2,3,1]",
            "UpdateMetadata [2,3], t-0 offline on [1], t-1 offline on [1]"
        ]
    );
    assert_eq!(
        stage.log(),
        [
            "Broker 1 is gone: its registration in ZooKeeper has ended",
            "t-0 is led by broker 2 in epoch 1 with ISR [2,3]: broker 1 is gone",
            "t-1 is still led by broker 2 in epoch 1 with ISR [2,3]: broker 1 is gone",
        ]
    );
}

#[test]
fn the_successor_is_first_in_the_assignment_not_in_the_isr() {
    let mut stage = three_replicas();
    stage.leader_announces("t-0", &[1, 3, 2]);
    stage.kill(1);
    assert_eq!(stage.state("t-0"), "leader 2, epoch 1, isr [3,2]");
}

#[test]
fn a_replica_that_fell_behind_unannounced_is_not_elected() {
    let mut stage = three_replicas();
    stage.leader_writes("t-0", &[1, 3]);
    stage.kill(1);
    assert_eq!(stage.state("t-0"), "leader 3, epoch 1, isr [3]");
}

#[test]
fn a_replica_that_caught_up_unannounced_is_elected() {
    let mut stage = three_replicas();
    stage.leader_announces("t-0", &[1]);
    stage.leader_writes("t-0", &[1, 3]);
    stage.kill(1);
    assert_eq!(stage.state("t-0"), "leader 3, epoch 1, isr [3]");
}

#[test]
fn a_dead_broker_leaves_an_isr_that_it_joined_unannounced_or_after_its_death() {
    let mut stage = three_replicas();
    stage.leader_announces("t-0", &[1, 2]);
    stage.leader_writes("t-0", &[1, 2, 3]);
    stage.kill(3);
    assert_eq!(stage.state("t-0"), "leader 1, epoch 1, isr [1,2]");

    stage.leader_announces("t-0", &[1, 2, 3]);
    assert_eq!(stage.state("t-0"), "leader 1, epoch 2, isr [1,2]");
}

#[test]
fn the_last_in_sync_replica_stays_in_the_isr_and_is_waited_for() {
    let mut stage = Stage::with_brokers(3).topic("t", &[&[1, 3]]);
    stage.kill(3);
    stage.kill(1);
    stage.start(3);
    assert_eq!(stage.state("t-0"), "leader -1, epoch 2, isr [1]");
    assert_eq!(stage.controller.offline_partitions(), 1);

    stage.start(1);
    assert_eq!(stage.state("t-0"), "leader 1, epoch 3, isr [1]");
    assert_eq!(stage.controller.offline_partitions(), 0);
}

#[test]
fn of_replicas_that_died_together_whichever_returns_may_lead() {
    let mut stage = Stage::with_brokers(3).topic("t", &[&[1, 2]]);
    stage.znodes.brokers.remove(&BrokerId(2));
    stage.kill(1);
    stage.start(2);
    assert_eq!(stage.state("t-0"), "leader 2, epoch 2, isr [2]");
}

#[test]
fn an_unclean_election_waits_for_its_setting_and_is_a_warning() {
    let mut stage = three_replicas();
    stage.leader_announces("t-0", &[1]);
    stage.kill(1);
    stage.handle(Event::SettingsChanged);
    assert_eq!(stage.state("t-0"), "leader -1, epoch 1, isr [1]");

    stage.znodes.unclean.insert(name("t"));
    stage.handle(Event::SettingsChanged);

    assert_eq!(stage.state("t-0"), "leader 2, epoch 2, isr [2]");
    assert!(zurau_wire::decision::Decision::is_warning(stage.decisions.last().unwrap()));
}

#[test]
fn an_unclean_election_never_passes_over_a_replica_that_is_in_sync() {
    let mut stage = three_replicas();
    stage.znodes.unclean.insert(name("t"));
    stage.leader_announces("t-0", &[1]);
    stage.leader_writes("t-0", &[1, 3]);
    stage.kill(1);
    assert_eq!(stage.state("t-0"), "leader 3, epoch 1, isr [3]");
}

#[test]
fn an_unclean_election_can_be_asked_for_once() {
    let mut stage = Stage::with_brokers(3).topic("t", &[&[1, 2]]);
    assert_eq!(stage.elect(Election::Unclean, "t-0"), Err(Refusal::ElectionNotNeeded));
    stage.kill(2);
    stage.kill(1);
    assert_eq!(stage.elect(Election::Unclean, "t-0"), Err(Refusal::NoReplicaOnline));

    stage.start(2);
    assert_eq!(stage.state("t-0"), "leader -1, epoch 2, isr [1]");
    assert_eq!(stage.elect(Election::Unclean, "t-0"), Ok(()));
    assert_eq!(stage.state("t-0"), "leader 2, epoch 3, isr [2]");
}

#[test]
fn a_known_broker_with_a_new_epoch_has_died_and_started() {
    let mut stage = Stage::with_brokers(3).topic("t", &[&[1, 2, 3], &[1]]);

    stage.start(1);

    assert_eq!(stage.state("t-0"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!(stage.state("t-1"), "leader 1, epoch 1, isr [1]");
    assert_eq!(
        stage.told(1),
        ["UpdateMetadata [1,2,3], t-0, t-1", "LeaderAndIsr t-0 on [1,2,3], t-1 on [1]"]
    );
}

#[test]
fn a_new_controller_replaces_leaders_that_died_with_the_old_one() {
    let mut stage = three_replicas();
    stage.znodes.brokers.remove(&BrokerId(1));
    stage.fail_over();
    assert_eq!(stage.state("t-0"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!(stage.znodes.states[&id("t-0")].0.value.controller_epoch, ControllerEpoch(2));
}

#[test]
fn a_new_controller_distrusts_a_leader_that_restarted_while_nobody_watched() {
    let mut stage = three_replicas();
    stage.znodes.register(1);
    stage.fail_over();
    assert_eq!(stage.state("t-0"), "leader 2, epoch 1, isr [2,3]");
}

#[test]
fn a_new_controller_of_a_healthy_cluster_writes_nothing_and_tells_everything() {
    let mut stage = three_replicas();
    stage.fail_over();
    assert_eq!(stage.znodes.requests, 0);
    assert_eq!(stage.told(2), ["UpdateMetadata [1,2,3], t-0", "LeaderAndIsr t-0 on [1,2,3]"]);
}

#[test]
fn a_stopping_broker_hands_over_what_it_can_and_keeps_the_rest() {
    let mut stage = Stage::with_brokers(3).topic("t", &[&[1, 2], &[2, 1], &[1, 3], &[1]]);
    stage.leader_announces("t-2", &[1]);
    stage.told(1);

    stage.controller.shut_down(BrokerId(1), None).unwrap();
    stage.settle();

    assert_eq!(stage.state("t-0"), "leader 2, epoch 1, isr [2]");
    assert_eq!(stage.state("t-1"), "leader 2, epoch 1, isr [2]");
    assert_eq!(stage.state("t-3"), "leader 1, epoch 0, isr [1]");
    assert_eq!(stage.controller.still_led_by(BrokerId(1)), [id("t-2")]);
    assert_eq!(
        stage.told(1),
        ["LeaderAndIsr t-0 on [1,2]", "UpdateMetadata [1,2,3], t-0, t-1", "Stop t-1"]
    );

    stage.leader_announces("t-2", &[1, 3]);
    assert_eq!(stage.state("t-2"), "leader 3, epoch 1, isr [3]");
}

#[test]
fn only_a_shutdown_request_of_an_older_broker_epoch_is_refused() {
    let mut stage = three_replicas();
    let mut ask =
        |broker, epoch| stage.controller.shut_down(BrokerId(broker), Some(BrokerEpoch(epoch)));
    assert_eq!(ask(2, 1), Err(Refusal::StaleBrokerEpoch));
    assert_eq!(ask(9, 1), Err(Refusal::UnknownBroker(BrokerId(9))));
    assert_eq!(ask(2, 99), Ok(()));
}

#[test]
fn a_failed_log_directory_takes_only_its_own_replicas_offline() {
    let mut stage = Stage::with_brokers(2).topic("t", &[&[1, 2], &[1, 2]]);
    let broker = BrokerId(1);
    let failed =
        || Event::ReplicasFailed { broker, epoch: BrokerEpoch(1), partitions: vec![id("t-1")] };

    stage.handle(Event::LogDirsFailed(vec![broker]));
    assert_eq!(stage.told(1), ["LeaderAndIsr t-0 on [1,2], t-1 on [1,2]"]);
    stage.handle(failed());

    assert_eq!(stage.state("t-0"), "leader 1, epoch 0, isr [1,2]");
    assert_eq!(stage.state("t-1"), "leader 2, epoch 1, isr [2]");
    assert_eq!(stage.told(2)[1], "UpdateMetadata [1,2], t-1 offline on [1]");

    stage.start(1);
    stage.handle(failed());
    stage.leader_announces("t-1", &[2, 1]);
    assert_eq!(
        stage.elect(Election::Preferred, "t-1"),
        Ok(()),
        "the failure was of an earlier life"
    );
}

#[test]
fn the_preferred_leader_returns_only_once_it_is_in_sync() {
    let mut stage = three_replicas();
    assert_eq!(stage.elect(Election::Preferred, "t-0"), Err(Refusal::ElectionNotNeeded));
    assert_eq!(stage.elect(Election::Preferred, "t-9"), Err(Refusal::UnknownPartition));
    stage.start(1);
    let unfit = Err(Refusal::PreferredLeaderUnfit(BrokerId(1)));
    assert_eq!(stage.elect(Election::Preferred, "t-0"), unfit);

    stage.leader_writes("t-0", &[2, 3, 1]);

    assert_eq!(stage.elect(Election::Preferred, "t-0"), Ok(()));
    assert_eq!(stage.state("t-0"), "leader 1, epoch 2, isr [2,3,1]");
}

#[test]
fn rebalancing_leaves_a_small_imbalance_alone() {
    for (partitions, leader) in [(9, "leader 1"), (10, "leader 2")] {
        let mut rows: Vec<&[i32]> = vec![&[1]; partitions];
        rows[0] = &[1, 2];
        let mut stage = Stage::with_brokers(2).topic("t", &rows);
        stage.start(1);
        stage.leader_announces("t-0", &[2, 1]);

        stage.handle(Event::RebalanceDue);

        assert!(stage.state("t-0").starts_with(leader), "one of {partitions} is led by another");
    }
}

#[test]
fn a_broker_with_too_long_a_backlog_is_told_everything_afresh() {
    let mut stage = three_replicas();
    stage.kill(3);
    stage.handle(Event::Backlogged(BrokerId(2)));
    assert_eq!(
        stage.told(2),
        ["UpdateMetadata [1,2], t-0 offline on [3]", "LeaderAndIsr t-0 on [1,2,3]"]
    );
}

#[test]
fn thirty_thousand_partitions_fail_over_in_as_few_requests_as_one() {
    let mut stage = Stage::with_brokers(3).topic("t", &vec![&[1, 2, 3][..]; 30_000]);
    stage.kill(1);
    assert_eq!(stage.state("t-29999"), "leader 2, epoch 1, isr [2,3]");
    assert_eq!((stage.znodes.requests, stage.channels[&BrokerId(2)].len()), (1, 2));
}

/// Whatever happens, and however stale the controller's copy, a clean election picks a member of
/// the ISR that ZooKeeper held, and a partition with a live in-sync replica is led by one.
#[test]
fn random_histories_never_elect_from_outside_the_isr() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut stage = Stage::with_brokers(4).topic("t", &[&[1, 2, 3]]);
        let stored = |stage: &Stage| stage.znodes.states[&id("t-0")].0.value.clone();
        for _ in 0..60 {
            let live = stage.znodes.brokers.keys().map(|broker| broker.0).collect_vec();
            let replicas = stage.znodes.assignments["t"].value[&0].replicas.clone();
            if let Some(leader) = stored(&stage).leader.filter(|_| random.bool()) {
                let joins = |id: &i32| live.contains(id) && *id != leader.0 && random.bool();
                let followers = replicas.iter().map(|replica| replica.0).filter(joins);
                stage.leader_writes("t-0", &followers.chain([leader.0]).collect_vec());
            }
            let (before, broker) = (stored(&stage), random.i32(1..=4));
            match random.u8(..7) {
                0 => stage.kill(broker),
                1 | 2 => stage.start(broker),
                3 => stage.fail_over(),
                4 => stage.handle(Event::IsrsChanged(vec![id("t-0")])),
                5 => stage.handle(Event::RebalanceDue),
                _ => {
                    let target = ids(&[broker, broker % 4 + 1]);
                    let _refusal = stage.controller.reassign(&id("t-0"), Some(target));
                    stage.settle();
                }
            }
            let after = stored(&stage);
            let is_live = |id: &BrokerId| stage.znodes.brokers.contains_key(id);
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
            for (broker, messages) in &mut stage.channels {
                let deletes = messages.drain(..).any(|it| summary(&it) == "Delete t-0");
                assert!(!(deletes && after.isr.contains(broker)), "seed {seed}");
            }
        }
    }
}
