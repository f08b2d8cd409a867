//! Elections when replicas may have lost records.

use zurau_wire::ids::LeaderEpoch;

use super::*;

impl TestCluster {
    /// Starts a broker whose logs have this last epoch and end.
    fn start_with(&mut self, broker: i32, is_in_doubt: bool, last_epoch: i32, log_end: i64) {
        let (last_epoch, log_end) = (LeaderEpoch::known(last_epoch), Offset(log_end));
        let log = LogReport { is_in_doubt, last_epoch, high_watermark: Offset(0), log_end };
        self.logs.insert(BrokerId(broker), log);
        self.start(broker);
    }

    fn start_empty(&mut self, broker: i32) {
        self.start_with(broker, true, -1, 0);
    }

    fn leader_and_isr(&self) -> (Option<i32>, String) {
        let state = &self.znodes.states[&id("t-0")].0.value;
        (state.leader.map(|it| it.0), list(&state.isr))
    }
}

/// Brokers 1, 2 and 3 have stopped in that order. Broker 4 stays, as the controller would.
fn stopped_in_turn() -> TestCluster {
    let mut cluster = TestCluster::with_brokers(4).topic("t", &[&[1, 2, 3]]);
    (1..=3).for_each(|broker| cluster.kill(broker));
    cluster
}

#[test]
fn a_last_member_in_doubt_makes_the_partition_wait_for_every_replica() {
    let mut cluster = stopped_in_turn();
    cluster.start_empty(3);
    cluster.start_with(1, false, 0, 90);
    assert_eq!(cluster.leader_and_isr(), (None, "[3]".into()));

    cluster.fail_over();
    cluster.start_with(2, false, 1, 80);

    assert_eq!(cluster.leader_and_isr(), (Some(2), "[2]".into()));
}

#[test]
fn a_replica_in_doubt_leads_if_its_log_is_the_most_complete() {
    let mut cluster = stopped_in_turn();
    cluster.start_with(1, true, 0, 50);
    cluster.start_with(2, true, 1, 80);
    cluster.start_with(3, true, 1, 81);
    assert_eq!(cluster.leader_and_isr(), (Some(3), "[3]".into()));
    assert!(!cluster.logs[&BrokerId(3)].is_in_doubt);
}

#[test]
fn a_sound_member_is_not_forgotten_when_one_in_doubt_returns_first() {
    let mut cluster = TestCluster::with_brokers(4).topic("t", &[&[1, 2, 3]]);
    cluster.znodes.brokers.retain(|id, _| id.0 == 4);
    cluster.read_brokers();

    cluster.start_empty(3);
    assert_eq!(cluster.leader_and_isr(), (None, "[1,2,3]".into()));
    cluster.start_with(2, false, 0, 10);

    assert_eq!(cluster.leader_and_isr(), (Some(2), "[2]".into()));
}

#[test]
fn a_member_whose_restart_is_hidden_from_a_new_controller_leaves_the_isr() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2, 3]]);
    cluster.start_empty(3);
    cluster.leader_writes("t-0", &[1, 2, 3]);
    cluster.fail_over();
    assert_eq!(cluster.leader_and_isr(), (Some(1), "[1,2]".into()));
}

#[test]
fn an_operator_ends_the_wait_with_the_most_complete_live_replica() {
    let mut cluster = stopped_in_turn();
    cluster.start_with(3, true, 0, 5);
    cluster.start_with(2, false, 0, 9);
    assert_eq!(cluster.elect(Election::Unclean, "t-0"), Ok(()));
    assert_eq!(cluster.leader_and_isr(), (Some(2), "[2]".into()));
}

#[test]
fn an_unclean_election_by_setting_compares_the_live_replicas() {
    let mut cluster = TestCluster::with_brokers(3).topic("t", &[&[1, 2, 3]]);
    cluster.znodes.unclean.insert(name("t"));
    cluster.start_with(2, false, 0, 5);
    cluster.start_with(3, false, 0, 9);
    cluster.kill(1);
    assert_eq!(cluster.leader_and_isr(), (Some(3), "[3]".into()));
}

#[test]
fn a_java_replica_leaves_the_choice_to_the_operator_and_beats_an_empty_log() {
    let mut cluster = stopped_in_turn();
    cluster.start_empty(1);
    cluster.start(2);
    cluster.start_empty(3);
    assert_eq!(cluster.leader_and_isr(), (None, "[3]".into()));

    assert_eq!(cluster.elect(Election::Unclean, "t-0"), Ok(()));
    assert_eq!(cluster.leader_and_isr(), (Some(2), "[2]".into()));
}
