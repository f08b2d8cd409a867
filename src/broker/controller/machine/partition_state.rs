//! Reconciles dirty partitions: runs the leader election for each, and stores the result in its
//! state znode. This is the job of Kafka's `PartitionStateMachine` and `ReplicaStateMachine`.
//!
//! A write is conditional on the znode's version. If the leader changed the ISR first, the write
//! fails and the election runs again on the new state, until nothing is left to change.

use std::collections::{BTreeSet, HashMap};
use std::mem::take;

use zurau_wire::ids::{BrokerId, ControllerEpoch, LeaderEpoch, TopicName, TopicPartition};
use zurau_wire::protocol::InterBrokerVersion;
use zurau_zk::{PartitionState, StateOutcome, StateWrite, Versioned};

use super::leader_election::{Change, ElectionOptions, ElectionResult, choose_leader_and_isr};
use super::{Controller, Partition, Request};
use crate::controller::decision::{Cause, Decision, Transition};

/// The work that the current event has left for one partition. It is reset once the partition is
/// reconciled.
#[derive(Default)]
pub struct Pending {
    pub options: ElectionOptions,
    /// The replicas whose brokers have restarted.
    pub restarted: Vec<BrokerId>,
    /// Replicas that have just been assigned.
    pub added: Vec<BrokerId>,
    /// The target replicas of a requested reassignment.
    pub target: Option<Vec<BrokerId>>,
    /// Read the state znode before concluding that nothing must change, because the leader may have
    /// written an ISR that it has not announced yet.
    pub reread_state: bool,
    /// The cause of the state write that is in flight.
    cause: Option<Cause>,
}

impl Partition {
    fn propose(
        &mut self,
        id: TopicPartition,
        epoch: ControllerEpoch,
        level: InterBrokerVersion,
        change: Change,
    ) -> StateWrite {
        self.pending.cause = Some(change.cause);
        let current = self.state.as_ref();
        let is_recovering = current.is_some_and(|Versioned { value: before, .. }| {
            let is_from_outside = change.leader.is_some_and(|it| !before.isr.contains(&it));
            let begins = is_from_outside && level.has_leader_recovery();
            (begins || before.is_recovering) && change.isr.len() == 1
        });
        let state = PartitionState {
            controller_epoch: epoch,
            leader: change.leader,
            // A broker ignores a change that does not raise the leader epoch.
            leader_epoch: current.map_or(LeaderEpoch(0), |it| it.value.leader_epoch.next()),
            isr: change.isr,
            is_recovering,
        };
        StateWrite { partition: id, state, expected: current.map(|it| it.version) }
    }
}

impl Controller {
    /// Takes every dirty partition one step further, and batches their ZooKeeper requests.
    pub(super) fn reconcile(&mut self) {
        let (mut writes, mut reads, mut moves) = (Vec::new(), Vec::new(), Vec::new());
        let mut unclean_topics = BTreeSet::new();
        for id in take(&mut self.dirty_partitions) {
            let Some(partition) = self.partitions.get_mut(&id) else { continue };
            let health = |replica| self.brokers.health(replica, &id, partition);
            if let Some(assignment) = partition.assignment_with_last_copy(health) {
                moves.push((id, assignment));
                continue;
            }
            let (replicas, reports) = (&partition.assignment.replicas, &partition.reports);
            let state =
                partition.state.as_ref().map(|it| reports.undo_refused(&it.value, replicas));
            let options = partition.pending.options;
            match choose_leader_and_isr(replicas, state.as_deref(), reports, options, health) {
                ElectionResult::Change(change) => {
                    writes.push(partition.propose(id, self.epoch, self.policy.level, change))
                }
                ElectionResult::NeedsUncleanSetting => {
                    unclean_topics.insert(id.topic.clone());
                    self.dirty_partitions.insert(id);
                }
                ElectionResult::Keep if partition.pending.reread_state => {
                    partition.pending.reread_state = false;
                    reads.push(id.clone());
                    self.dirty_partitions.insert(id);
                }
                ElectionResult::Keep => match partition.next_assignment(&self.brokers, health) {
                    Some(assignment) => moves.push((id, assignment)),
                    None => self.finish_reconciling(&id),
                },
            }
        }
        if !writes.is_empty() {
            self.requests.push_back(Request::WriteStates(writes));
        }
        if !reads.is_empty() {
            self.requests.push_back(Request::ReadStates(reads));
        }
        if !unclean_topics.is_empty() {
            self.requests.push_back(Request::ReadUncleanSettings(Vec::from_iter(unclean_topics)));
        }
        if !moves.is_empty() {
            let assignments = self.assignments_with(moves);
            self.requests.push_back(Request::WriteAssignments(assignments));
        }
    }

    pub(super) fn finish_reconciling(&mut self, id: &TopicPartition) {
        let Some(partition) = self.partitions.get_mut(id) else { return };
        partition.pending = Pending::default();
        if partition.leader().is_some_and(|leader| self.brokers.get(leader).is_some()) {
            self.offline.remove(id);
        } else {
            self.offline.insert(id.clone());
        }
        self.delete_dropped_replicas(id);
    }

    pub(super) fn states_written(&mut self, outcomes: Vec<(StateWrite, StateOutcome)>) {
        for (StateWrite { partition: id, state, .. }, outcome) in outcomes {
            match outcome {
                StateOutcome::Written(version) => {
                    self.state_written(&id, Versioned { value: state, version });
                    self.dirty_partitions.insert(id);
                }
                // The leader changed the ISR first. The decision is made again from what it wrote.
                StateOutcome::Conflict(found) => self.apply_state(id, found),
                StateOutcome::Gone => {
                    self.skip(format!("partition {id}"), "its state znode is missing or malformed");
                    self.finish_reconciling(&id);
                }
            }
        }
    }

    fn state_written(&mut self, id: &TopicPartition, state: Versioned<PartitionState>) {
        let Some(partition) = self.partitions.get_mut(id) else { return };
        let Pending { options, target, added, cause, .. } = take(&mut partition.pending);
        let cause = cause.expect("a write was proposed");
        partition.pending.options.unclean = options.unclean;
        partition.pending.target = target;

        self.batch.record(describe(id, partition, &state.value, cause));
        self.batch.add_update_metadata(id);
        for replica in partition.brokers_with_log() {
            // A stopping broker must hear that it no longer leads, but should not follow again.
            let leads_or_led = [partition.leader(), state.value.leader].contains(&Some(replica));
            if leads_or_led || self.brokers.is_live_and_not_stopping(replica) {
                self.batch.add_leader_and_isr(
                    replica,
                    id,
                    cause == Cause::Created || added.contains(&replica),
                );
            }
        }
        if let (Some(leader), Cause::Unclean | Cause::MostComplete) = (state.value.leader, cause) {
            self.batch.add_chosen(leader, id);
        }
        let before = partition.state.as_ref().map(|it| &it.value);
        partition.reports.state_written(before, &state.value);
        partition.state = Some(state);
    }

    pub(super) fn isrs_changed(&mut self, mut partitions: Vec<TopicPartition>) {
        partitions.retain(|id| self.partitions.contains_key(id));
        partitions.sort_unstable();
        partitions.dedup();
        self.requests.push_back(Request::ReadStates(partitions));
    }

    pub(super) fn states_read(
        &mut self,
        states: HashMap<TopicPartition, Versioned<PartitionState>>,
    ) {
        for (id, state) in states {
            self.apply_state(id, state);
        }
    }

    /// Caches a state read from ZooKeeper and marks the partition as dirty. If the leader has added
    /// a dead broker to the ISR, for example, the controller then removes it again.
    pub(super) fn apply_state(&mut self, id: TopicPartition, found: Versioned<PartitionState>) {
        let Some(partition) = self.partitions.get_mut(&id) else { return };
        let known = partition.state.as_ref();
        if known != Some(&found) {
            self.batch.add_update_metadata(&id);
        }
        if known.map(|state| state.value.leader_epoch) != Some(found.value.leader_epoch) {
            partition.reports = Default::default();
            partition
                .brokers_with_log()
                .for_each(|replica| self.batch.add_leader_and_isr(replica, &id, false));
        }
        partition.state = Some(found);
        partition.pending.reread_state = false;
        self.dirty_partitions.insert(id);
    }

    pub(super) fn unclean_settings_read(&mut self, settings: Vec<(TopicName, bool)>) {
        let settings: HashMap<TopicName, bool> = settings.into_iter().collect();
        for id in &self.dirty_partitions {
            let (Some(&enabled), Some(partition)) =
                (settings.get(&id.topic), self.partitions.get_mut(id))
            else {
                continue;
            };
            partition.pending.options.unclean.get_or_insert(enabled);
        }
    }
}

fn describe(id: &TopicPartition, old: &Partition, new: &PartitionState, cause: Cause) -> Decision {
    let (partition, leader) = (id.clone(), new.leader);
    if let (Some(leader), Cause::Unclean) = (leader, cause) {
        return Decision::UncleanElection { partition, leader, lost_isr: old.isr().to_vec() };
    }
    let transition = Transition {
        partition,
        leader,
        leader_epoch: new.leader_epoch,
        isr: new.isr.clone(),
        cause,
    };
    match leader {
        None => Decision::PartitionOffline(transition),
        _ if leader == old.leader() => Decision::LeaderKept(transition),
        _ => Decision::LeaderElected(transition),
    }
}
