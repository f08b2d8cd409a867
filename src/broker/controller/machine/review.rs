//! Bringing partitions in line with the rules: decide, write under the znode's version, and
//! decide again on whatever ZooKeeper answers, until nothing is left to change.

use std::collections::{BTreeSet, HashMap};
use std::mem::take;

use zurau_wire::ids::{BrokerId, ControllerEpoch, LeaderEpoch, TopicName, TopicPartition};
use zurau_zk::{PartitionState, StateOutcome, StateWrite, Versioned};

use super::rules::{self, Change, Verdict, Wishes};
use super::{Controller, Partition, Request};
use crate::controller::decision::{Cause, Decision, Transition};

/// What the event being handled means for a partition. Empty again when its review ends.
#[derive(Default)]
pub struct Pending {
    pub wishes: Wishes,
    pub restarted: Vec<BrokerId>,
    /// Replicas that have just been assigned.
    pub added: Vec<BrokerId>,
    /// The replicas that somebody asked for.
    pub target: Option<Vec<BrokerId>>,
    /// Even "nothing to do" must rest on the znode, in case an ISR change is still unannounced.
    pub distrust_cache: bool,
    /// Of the write in flight.
    cause: Option<Cause>,
}

impl Partition {
    fn propose(
        &mut self,
        id: TopicPartition,
        epoch: ControllerEpoch,
        change: Change,
    ) -> StateWrite {
        self.pending.cause = Some(change.cause);
        let current = self.state.as_ref();
        let state = PartitionState {
            controller_epoch: epoch,
            leader: change.leader,
            // A broker ignores a change that does not raise the leader epoch.
            leader_epoch: current.map_or(LeaderEpoch(0), |it| it.value.leader_epoch.next()),
            isr: change.isr,
        };
        StateWrite { partition: id, state, expected: current.map(|it| it.version) }
    }
}

impl Controller {
    /// Looks at every partition that needs it, and batches what they need of ZooKeeper.
    pub(super) fn review(&mut self) {
        let (mut writes, mut reads, mut moves) = (Vec::new(), Vec::new(), Vec::new());
        let mut unclean_topics = BTreeSet::new();
        for id in take(&mut self.to_review) {
            let Some(partition) = self.partitions.get_mut(&id) else { continue };
            let health = |replica| self.brokers.health(replica, &id, partition);
            if let Some(assignment) = partition.assignment_with_last_copy(health) {
                moves.push((id, assignment));
                continue;
            }
            let state = partition.state.as_ref().map(|state| &state.value);
            let replicas = &partition.assignment.replicas;
            match rules::decide(replicas, state, partition.pending.wishes, health) {
                Verdict::Change(change) => writes.push(partition.propose(id, self.epoch, change)),
                Verdict::NeedsUncleanSetting => {
                    unclean_topics.insert(id.topic.clone());
                    self.to_review.insert(id);
                }
                Verdict::Keep if partition.pending.distrust_cache => {
                    partition.pending.distrust_cache = false;
                    reads.push(id.clone());
                    self.to_review.insert(id);
                }
                Verdict::Keep => match partition.next_assignment(health) {
                    Some(assignment) => moves.push((id, assignment)),
                    None => self.end_review(&id),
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

    pub(super) fn end_review(&mut self, id: &TopicPartition) {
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
                    self.to_review.insert(id);
                }
                // The leader changed the ISR first. The decision is made again from what it wrote.
                StateOutcome::Conflict(found) => self.adopt_state(id, found),
                StateOutcome::Gone => {
                    self.skip(format!("partition {id}"), "its state znode is missing or malformed");
                    self.end_review(&id);
                }
            }
        }
    }

    fn state_written(&mut self, id: &TopicPartition, state: Versioned<PartitionState>) {
        let Some(partition) = self.partitions.get_mut(id) else { return };
        let Pending { wishes, target, added, cause, .. } = take(&mut partition.pending);
        let cause = cause.expect("a write was proposed");
        partition.pending.wishes.unclean = wishes.unclean;
        partition.pending.target = target;

        self.outbox.record(describe(id, partition, &state.value, cause));
        self.outbox.publish(id);
        for replica in partition.holders() {
            // A stopping broker must hear that it no longer leads, but should not follow again.
            let leads_or_led = [partition.leader(), state.value.leader].contains(&Some(replica));
            if leads_or_led || self.brokers.is_staying(replica) {
                self.outbox.instruct(
                    replica,
                    id,
                    cause == Cause::Created || added.contains(&replica),
                );
            }
        }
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
            self.adopt_state(id, state);
        }
    }

    /// Takes in a state that somebody else wrote. It is reviewed like any other, so a dead broker
    /// that a leader let into the ISR is put out again.
    fn adopt_state(&mut self, id: TopicPartition, found: Versioned<PartitionState>) {
        let Some(partition) = self.partitions.get_mut(&id) else { return };
        let known = partition.state.as_ref();
        if known != Some(&found) {
            self.outbox.publish(&id);
        }
        if known.map(|state| state.value.leader_epoch) != Some(found.value.leader_epoch) {
            partition.holders().for_each(|replica| self.outbox.instruct(replica, &id, false));
        }
        partition.state = Some(found);
        partition.pending.distrust_cache = false;
        self.to_review.insert(id);
    }

    pub(super) fn unclean_settings_read(&mut self, settings: Vec<(TopicName, bool)>) {
        let settings: HashMap<TopicName, bool> = settings.into_iter().collect();
        for id in &self.to_review {
            let (Some(&enabled), Some(partition)) =
                (settings.get(&id.topic), self.partitions.get_mut(id))
            else {
                continue;
            };
            partition.pending.wishes.unclean.get_or_insert(enabled);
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
