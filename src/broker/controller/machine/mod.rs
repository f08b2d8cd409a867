//! The controller's state machine, without any I/O. One [`Controller`] lives for one controller
//! epoch. Leaders are chosen in `leader_election.rs`.
//!
//! **States.** A partition is new (it has no state znode yet), online (it has a live leader) or
//! offline, and may also be under reassignment. A topic is in service or being deleted. A broker is
//! absent, live or shutting down.
//!
//! **Events** are the variants of [`Event`], and the requests [`Controller::elect`],
//! [`Controller::reassign`], [`Controller::shut_down`] and [`Controller::alter_partitions`]. Each
//! is handled in three steps:
//!
//! 1. [`Controller::handle`] records what happened, and marks the affected partitions as dirty
//!    (`brokers.rs`, `topics.rs`, `reassignment.rs`).
//! 2. [`Controller::next_request`] reconciles the dirty partitions, and returns the ZooKeeper reads
//!    and writes that this takes (`partition_state.rs`). Each result goes to
//!    [`Controller::answered`], until no request is left.
//! 3. [`Controller::effects`] returns the requests for the brokers (`request_batch.rs`).
//!
//! **Invariants.**
//!
//! - Brokers hear of a change only after ZooKeeper has stored it.
//! - Every write of a partition's state is conditional on the znode version that the decision was
//!   based on. It raises the leader epoch, unless the leader asked for it (`isr_changes.rs`).
//! - The leader is a member of the ISR, and the ISR never becomes empty. The controller adds a
//!   replica to an existing ISR only at the leader's request, in an unclean election, or when a
//!   leader has lost records (`log_reports.rs`).
//! - A reassignment never deletes the log of a replica that is still in the ISR.

mod brokers;
mod interface;
mod isr_changes;
mod leader_election;
mod log_reports;
mod orphans;
mod partition_state;
mod reassignment;
mod request_batch;
#[cfg(test)]
mod tests;
mod topics;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use zurau_wire::ids::{BrokerId, ControllerEpoch, TopicName, TopicPartition, ZkVersion};
use zurau_zk::{PartitionState, ReassignmentPlan, ReplicaAssignment, Versioned};

use self::brokers::Brokers;
pub use self::interface::*;
use self::isr_changes::IsrChanges;
use self::log_reports::LogReports;
use self::orphans::Orphans;
use self::partition_state::Pending;
use self::request_batch::{PendingDeletes, RequestBatch};
use self::topics::{Deletion, Identities};
use super::decision::{Cause, Decision};

pub struct Controller {
    epoch: ControllerEpoch,
    policy: Policy,
    brokers: Brokers,
    /// The version of each assignment znode. A topic is here or in `deletions`, never in both.
    topics: BTreeMap<TopicName, ZkVersion>,
    identities: Identities,
    partitions: BTreeMap<TopicPartition, Partition>,
    /// The partitions without a leader.
    offline: BTreeSet<TopicPartition>,
    deletions: BTreeMap<TopicName, Deletion>,
    orphans: Orphans,
    /// What `/admin/reassign_partitions` holds.
    plan: Option<Versioned<ReassignmentPlan>>,
    plan_may_have_progressed: bool,
    /// The partitions whose leader, ISR or assignment may have to change.
    dirty_partitions: BTreeSet<TopicPartition>,
    isr_changes: IsrChanges,
    requests: VecDeque<Request>,
    batch: RequestBatch,
    pending_deletes: PendingDeletes,
}

#[derive(Default)]
struct Partition {
    assignment: ReplicaAssignment,
    /// The state znode as last read or written. The leader may have changed the ISR since, so every
    /// write is conditional on this version. `None` until the partition has had its first leader.
    state: Option<Versioned<PartitionState>>,
    /// Former replicas, whose logs are deleted once they have left the ISR.
    dropped: Vec<BrokerId>,
    /// They were dropped in the belief that all the other replicas are in sync.
    dropped_as_redundant: bool,
    reports: LogReports,
    pending: Pending,
}

impl Partition {
    fn leader(&self) -> Option<BrokerId> {
        self.state.as_ref()?.value.leader
    }

    fn isr(&self) -> &[BrokerId] {
        self.state.as_ref().map_or(&[], |state| &state.value.isr)
    }

    /// Every broker that has, or should have, a log of this partition.
    fn brokers_with_log(&self) -> impl Iterator<Item = BrokerId> {
        self.assignment.replicas.iter().chain(&self.dropped).copied()
    }

    fn is_on(&self, broker: BrokerId) -> bool {
        self.brokers_with_log().any(|it| it == broker)
    }
}

impl Controller {
    /// Starts a controller from what ZooKeeper holds. Work that the previous controller left
    /// unfinished shows in the snapshot, and is resumed.
    pub fn from_snapshot(epoch: ControllerEpoch, policy: Policy, snapshot: Snapshot) -> Self {
        let mut controller = Self {
            epoch,
            policy,
            brokers: Brokers::default(),
            topics: BTreeMap::new(),
            identities: Identities::default(),
            partitions: BTreeMap::new(),
            offline: BTreeSet::new(),
            deletions: BTreeMap::new(),
            orphans: Orphans::default(),
            plan: None,
            plan_may_have_progressed: false,
            dirty_partitions: BTreeSet::new(),
            isr_changes: IsrChanges::default(),
            requests: VecDeque::new(),
            batch: RequestBatch::default(),
            pending_deletes: PendingDeletes::default(),
        };
        controller.brokers_listed(snapshot.brokers);
        for (topic, assignment) in snapshot.assignments {
            controller.identify(&topic, &snapshot.identities);
            controller.apply_assignment(&topic, assignment);
        }
        for (id, (state, written)) in snapshot.states {
            let Some(partition) = controller.partitions.get_mut(&id) else { continue };
            let PartitionState { leader, isr, .. } = &state.value;
            let replicas = &partition.assignment.replicas;
            // A broker can die and come back while there is no controller to see it.
            let restarted = |&id: &BrokerId| controller.brokers.registered_after(id, written);
            partition.pending.restarted = isr.iter().copied().filter(restarted).collect();
            partition.pending.options.new_epoch = match leader.filter(restarted) {
                Some(leader) if replicas.len() > 1 => Some(Cause::Restarted(leader)),
                _ => partition.assignment.is_moving().then_some(Cause::Reassignment),
            };
            partition.state = Some(state);
        }
        // Deletions come first, so that none waits for the orphan of a broker that is away.
        controller.deletions_listed(snapshot.deletions);
        for orphan in snapshot.orphans {
            controller.resume_orphan(orphan);
        }
        controller
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::BrokersListed(brokers) => self.brokers_listed(brokers),
            Event::TopicsListed(all) => self.topics_listed(&all),
            Event::TopicsRead { changed, identities } => self.topics_read(changed, &identities),
            Event::DeletionsListed(topics) => self.deletions_listed(topics),
            Event::PlanRead(plan) => self.plan_read(plan),
            Event::IsrsChanged(partitions) => self.isrs_changed(partitions),
            Event::LogDirsFailed(brokers) => self.log_dirs_failed(&brokers),
            Event::SettingsChanged => self.dirty_partitions.extend(self.offline.iter().cloned()),
            Event::RebalanceDue => self.rebalance(),
            Event::ReplicasFailed { broker, epoch, partitions } => {
                self.replicas_failed(broker, epoch, partitions);
            }
            Event::TopicIdsRefused { broker, epoch, partitions } => {
                self.topic_ids_refused(broker, epoch, partitions);
            }
            Event::LogsReported { broker, epoch, reports } => {
                self.logs_reported(broker, epoch, reports)
            }
            Event::ReplicasDeleted { broker, batch_id, mut partitions } => {
                partitions.retain(|id| self.pending_deletes.confirm(broker, id, batch_id));
                self.replicas_deleted(broker, &partitions);
            }
            Event::QueueFull(broker) => self.batch.send_full_state(broker),
        }
    }

    /// The next ZooKeeper request. Pass its result to [`Self::answered`] before any other call.
    pub fn next_request(&mut self) -> Option<Request> {
        if self.requests.is_empty() {
            self.reconcile();
        }
        // An orphan's znode must be stored before the write that drops its replica or its topic.
        let request = self.orphans.take_request().or_else(|| self.requests.pop_front());
        request.or_else(|| self.judge_isr_proposals()).or_else(|| self.trim_plan())
    }

    pub fn answered(&mut self, answer: Answer) {
        match answer {
            Answer::States(states) => self.states_read(states),
            Answer::Outcomes(outcomes) if self.isr_changes.is_writing() => {
                self.isr_proposals_written(outcomes);
            }
            Answer::Outcomes(outcomes) => self.states_written(outcomes),
            Answer::Assignments(assignments) => self.assignments_written(assignments),
            Answer::UncleanSettings(settings) => self.unclean_settings_read(settings),
            Answer::Done => {}
        }
    }

    pub fn offline_partitions(&self) -> usize {
        self.offline.len()
    }

    fn partition(&self, id: &TopicPartition) -> Result<&Partition, Refusal> {
        let deleting = self.deletions.contains_key(&id.topic);
        let missing = if deleting { Refusal::BeingDeleted } else { Refusal::UnknownPartition };
        self.partitions.get(id).ok_or(missing)
    }

    /// Updates a partition's pending work, and has the partition reconciled.
    fn mark_dirty(&mut self, id: TopicPartition, note: impl FnOnce(&mut Pending)) {
        if let Some(partition) = self.partitions.get_mut(&id) {
            note(&mut partition.pending);
            self.dirty_partitions.insert(id);
        }
    }

    fn partitions_on(&self, broker: BrokerId) -> Vec<TopicPartition> {
        let held = self.partitions.iter().filter(|(_, partition)| partition.is_on(broker));
        held.map(|(id, _)| id.clone()).collect()
    }

    fn partitions_of(
        &self,
        topic: &TopicName,
    ) -> impl Iterator<Item = (&TopicPartition, &Partition)> {
        self.partitions.range(topic.partition(0)..=topic.partition(i32::MAX))
    }

    fn skip(&mut self, what: String, cause: impl ToString) {
        self.batch.record(Decision::Skipped { what, cause: cause.to_string() });
    }
}
