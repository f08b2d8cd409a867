//! What the levels above 2.4 add: AlterPartition, topic ids, the leader recovery state, and leader
//! epochs in StopReplica.

use zurau_wire::ids::LeaderEpoch;
use zurau_wire::protocol::ErrorCode::{self, *};

use super::*;

/// Topic `t` on brokers 1 to 3, of which 3 has been away and is out of the ISR.
fn lagging() -> TestCluster {
    let mut cluster =
        TestCluster::at_level(InterBrokerVersion::NEWEST, 4).topic("t", &[&[1, 2, 3]]);
    cluster.kill(3);
    cluster.start(3);
    assert_eq!(cluster.state("t-0"), "leader 1, epoch 1, isr [1,2]");
    cluster.channels.values_mut().for_each(Vec::clear);
    cluster
}

impl TestCluster {
    fn broker_epoch(&self, broker: i32) -> BrokerEpoch {
        self.znodes.brokers[&BrokerId(broker)].epoch
    }

    fn stored(&self) -> &Versioned<PartitionState> {
        &self.znodes.states[&id("t-0")].0
    }

    /// What the leader of `t-0` would ask for now.
    fn proposal(&self, isr: &[i32]) -> IsrProposal {
        let TopicIdentity { incarnation, id } = self.znodes.identities[&name("t")];
        IsrProposal {
            topic: id.map_or(ProposedTopic::Name(name("t")), ProposedTopic::Id),
            partition: 0,
            incarnation: Some(incarnation),
            leader_epoch: self.stored().value.leader_epoch,
            version: self.stored().version,
            isr: isr.iter().map(|&it| (BrokerId(it), Some(self.broker_epoch(it)))).collect(),
            is_recovering: false,
        }
    }

    fn alter_each(&mut self, leader: i32, proposals: Vec<IsrProposal>) -> Vec<IsrOutcome> {
        let epoch = self.broker_epoch(leader);
        self.controller.alter_partitions(BrokerId(leader), epoch, proposals).unwrap();
        self.run_until_idle();
        self.controller.take_isr_outcomes()
    }

    fn alter(&mut self, leader: i32, proposal: IsrProposal) -> IsrOutcome {
        self.alter_each(leader, vec![proposal]).remove(0)
    }

    fn assert_refused(&mut self, leader: i32, proposal: IsrProposal, error: ErrorCode) {
        let before = self.stored().clone();
        assert_eq!(self.alter(leader, proposal), Err(error));
        assert_eq!(*self.stored(), before);
    }

    fn delete_and_create_again(&mut self) {
        self.handle(Event::DeletionsListed(vec![name("t")]));
        for ((broker, id), batch_id) in std::mem::take(&mut self.delete_requests) {
            self.handle(Event::ReplicasDeleted { broker, batch_id, partitions: vec![id] });
        }
        assert!(self.znodes.assignments.is_empty());
        self.write_topic("t", &[&[1, 2]]);
        self.read_topics();
    }

    /// The leader epochs in the requests to delete a log that a broker has been sent.
    fn delete_epochs(&self, broker: i32) -> Vec<Option<i32>> {
        let deletions = self.channels[&BrokerId(broker)].iter().flat_map(|message| match message {
            Message::StopReplica { partitions, delete: true, .. } => &partitions[..],
            _ => &[],
        });
        deletions.map(|(_, epoch)| epoch.map(|it| it.0)).collect()
    }
}

#[test]
fn a_leaders_change_keeps_the_leader_epoch_and_is_announced() {
    let mut cluster = lagging();

    let stored = cluster.alter(1, cluster.proposal(&[1, 2, 3])).unwrap();

    assert_eq!(cluster.state("t-0"), "leader 1, epoch 1, isr [1,2,3]");
    assert_eq!(stored, *cluster.stored());
    assert_eq!(cluster.told(2), ["UpdateMetadata [1,2,3,4], t-0"]);
}

#[test]
fn a_repeated_change_gets_the_same_answer_also_from_the_next_controller() {
    let mut cluster = lagging();
    let proposal = cluster.proposal(&[1, 2, 3]);
    let first = cluster.alter(1, proposal.clone()).unwrap();

    cluster.fail_over();

    assert_eq!(cluster.alter(1, proposal), Ok(first.clone()));
    assert_eq!(*cluster.stored(), first);
}

#[test]
fn a_follower_that_has_restarted_since_its_fetch_is_not_admitted() {
    let mut cluster = lagging();
    let late = cluster.proposal(&[1, 2, 3]);

    cluster.start(3);

    cluster.assert_refused(1, late, INELIGIBLE_REPLICA);
    assert!(cluster.alter(1, cluster.proposal(&[1, 2, 3])).is_ok());
}

#[test]
fn only_a_serving_replica_is_admitted_even_without_broker_epochs() {
    let faults: [fn(&mut TestCluster); 3] = [
        |it| it.kill(3),
        |it| it.controller.shut_down(BrokerId(3), None).unwrap(),
        |it| {
            let (epoch, partitions) = (it.broker_epoch(3), vec![id("t-0")]);
            it.handle(Event::ReplicasFailed { broker: BrokerId(3), epoch, partitions });
        },
    ];
    for fault in faults {
        let mut cluster = lagging();
        let mut proposal = cluster.proposal(&[1, 2, 3]);
        proposal.isr.iter_mut().for_each(|(_, epoch)| *epoch = None);
        fault(&mut cluster);
        cluster.assert_refused(1, proposal, INELIGIBLE_REPLICA);
    }
    let mut cluster = lagging();
    cluster.assert_refused(1, cluster.proposal(&[1, 2, 4]), INELIGIBLE_REPLICA);
}

#[test]
fn a_stale_or_senseless_change_is_refused() {
    let mut cluster = lagging();
    let overtaken = cluster.proposal(&[1]);
    cluster.alter(1, cluster.proposal(&[1, 2, 3])).unwrap();
    let good = cluster.proposal(&[1]);
    let in_epoch = |epoch| IsrProposal { leader_epoch: LeaderEpoch(epoch), ..good.clone() };

    cluster.assert_refused(1, overtaken, InvalidUpdateVersion);
    cluster.assert_refused(1, in_epoch(0), FencedLeaderEpoch);
    cluster.assert_refused(1, in_epoch(2), NotController);
    cluster.assert_refused(
        1,
        IsrProposal { partition: 1, ..good.clone() },
        UnknownTopicOrPartition,
    );
    cluster.assert_refused(1, IsrProposal { is_recovering: true, ..good.clone() }, InvalidRequest);
    cluster.assert_refused(2, cluster.proposal(&[2]), InvalidRequest);
    for isr in [&[][..], &[2, 3], &[1, 1]] {
        cluster.assert_refused(1, cluster.proposal(isr), InvalidRequest);
    }
    let earlier = BrokerEpoch(cluster.broker_epoch(1).0 - 1);
    let refused = cluster.controller.alter_partitions(BrokerId(1), earlier, vec![good]);
    assert_eq!(refused, Err(Refusal::StaleBrokerEpoch));
}

#[test]
fn each_proposal_of_a_request_has_its_own_outcome() {
    let mut cluster = lagging();
    let unknown = IsrProposal { partition: 7, ..cluster.proposal(&[1]) };
    let proposals = vec![unknown, cluster.proposal(&[1]), cluster.proposal(&[1, 3])];

    let outcomes = cluster.alter_each(1, proposals);

    let stored = Ok(cluster.stored().clone());
    assert_eq!(outcomes, [Err(UnknownTopicOrPartition), stored, Err(InvalidUpdateVersion)]);
}

#[test]
fn a_change_follows_a_write_that_the_leader_made_itself_and_has_not_announced() {
    let mut cluster = lagging();
    cluster.leader_writes("t-0", &[1]);

    cluster.alter(1, cluster.proposal(&[1, 3])).unwrap();

    assert_eq!(cluster.state("t-0"), "leader 1, epoch 1, isr [1,3]");
}

#[test]
fn a_late_change_misses_a_later_topic_of_the_same_name() {
    for (level, error) in [("2.7", UnknownTopicOrPartition), ("2.8", UnknownTopicId)] {
        let mut cluster = TestCluster::at_level(level.parse().unwrap(), 2).topic("t", &[&[1, 2]]);
        let late = cluster.proposal(&[1]);

        cluster.delete_and_create_again();

        cluster.assert_refused(1, late, error);
    }
}

#[test]
fn the_admission_of_a_new_replica_completes_a_reassignment() {
    let mut cluster = TestCluster::at_level(InterBrokerVersion::NEWEST, 2).topic("t", &[&[1]]);
    cluster.controller.reassign(&id("t-0"), Some(ids(&[2]))).unwrap();
    cluster.run_until_idle();

    let admitted = cluster.alter(1, cluster.proposal(&[1, 2])).unwrap();

    assert_eq!(admitted.value.leader, Some(BrokerId(1)));
    assert_eq!(cluster.state("t-0"), "leader 2, epoch 2, isr [2]");
    assert_eq!(cluster.delete_epochs(1), [Some(2)]);
}

#[test]
fn a_deletion_and_a_broker_that_was_away_get_no_leader_epoch() {
    let mut cluster = lagging();
    cluster.kill(3);
    cluster.controller.reassign(&id("t-0"), Some(ids(&[1, 2]))).unwrap();
    cluster.run_until_idle();

    cluster.start(3);
    assert_eq!(cluster.delete_epochs(3), [None]);

    cluster.handle(Event::DeletionsListed(vec![name("t")]));
    assert_eq!(cluster.delete_epochs(1), [None]);
}

#[test]
fn a_leader_from_outside_the_isr_is_recovering_until_it_changes_the_isr() {
    for (level, has_recovery) in [("3.1", false), ("3.2", true)] {
        let mut cluster = TestCluster::at_level(level.parse().unwrap(), 3).topic("t", &[&[1, 2]]);
        cluster.kill(2);
        cluster.kill(1);
        cluster.start(2);

        cluster.elect(Election::Unclean, "t-0").unwrap();
        assert_eq!(cluster.stored().value.is_recovering, has_recovery);

        cluster.start(2);
        cluster.start(1);
        assert_eq!(cluster.stored().value.is_recovering, has_recovery);

        let unrecovered = IsrProposal { is_recovering: true, ..cluster.proposal(&[2, 1]) };
        cluster.assert_refused(2, unrecovered, InvalidRequest);
        cluster.alter(2, cluster.proposal(&[2, 1])).unwrap();
        assert!(!cluster.stored().value.is_recovering);
    }
}

#[test]
fn a_replica_in_doubt_that_is_admitted_late_leaves_the_isr_instead_of_leading() {
    let mut cluster = lagging();
    let mut late = cluster.proposal(&[1, 3]);
    late.isr.iter_mut().for_each(|(_, epoch)| *epoch = None);
    let (last_epoch, empty) = (None, Offset(0));
    let lost = LogReport { is_in_doubt: true, last_epoch, high_watermark: empty, log_end: empty };
    cluster.logs.insert(BrokerId(3), lost);
    cluster.start(3);
    cluster.alter(1, late).unwrap();

    cluster.kill(1);
    assert_eq!(cluster.stored().value.leader, None);

    cluster.start(1);
    assert_eq!(cluster.state("t-0"), "leader 1, epoch 4, isr [1]");
}

#[test]
fn brokers_are_told_topic_ids_only_at_a_level_that_has_them() {
    for (level, is_told) in [("2.7", false), ("2.8", true)] {
        let mut cluster = TestCluster::at_level(level.parse().unwrap(), 1).topic("t", &[&[1]]);
        let topic_id = TopicId::random();
        cluster.znodes.identities.get_mut(&name("t")).unwrap().id = Some(topic_id);

        cluster.fail_over();

        let [Message::UpdateMetadata(metadata), Message::LeaderAndIsr { entries, .. }] =
            &cluster.channels[&BrokerId(1)][..]
        else {
            panic!("a new controller sends the full state");
        };
        let told = [metadata.partitions[0].topic_id, entries[0].topic_id];
        assert_eq!(told, [is_told.then_some(topic_id); 2]);
    }
}

#[test]
fn a_broker_whose_log_has_another_topic_id_loses_the_leadership() {
    let mut cluster = lagging();
    let (broker, epoch) = (BrokerId(1), cluster.broker_epoch(1));
    let refusal =
        |sent| Event::TopicIdsRefused { broker, epoch, partitions: vec![(id("t-0"), sent)] };

    cluster.handle(refusal(Some(TopicId::random())));
    assert_eq!(cluster.state("t-0"), "leader 1, epoch 1, isr [1,2]");

    cluster.handle(refusal(cluster.znodes.identities[&name("t")].id));
    assert_eq!(cluster.state("t-0"), "leader 2, epoch 2, isr [2]");
}
