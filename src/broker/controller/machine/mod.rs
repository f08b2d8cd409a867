//! The controller's decisions, without any I/O. One [`Controller`] lives for one controller epoch.
//!
//! Every event is handled in the same three steps:
//!
//! 1. [`Controller::handle`] notes what happened and which partitions need another look.
//! 2. [`Controller::next_request`] looks at them, and asks ZooKeeper to store what must change.
//!    Each answer goes to [`Controller::answered`], until nothing is left to ask.
//! 3. [`Controller::effects`] tells the brokers. So they hear only of what ZooKeeper holds.
//!
//! To follow a failover, read `brokers.rs` (who is alive), `rules.rs` (who leads), `review.rs`
//! (storing that) and `outbox.rs` (announcing it).

mod brokers;
mod elections;
mod interface;
mod orphans;
mod outbox;
mod reassignment;
mod review;
mod rules;
#[cfg(test)]
mod tests;
mod topics;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use zurau_wire::ids::{BrokerId, ControllerEpoch, TopicName, TopicPartition, ZkVersion};
use zurau_zk::{PartitionState, ReassignmentPlan, ReplicaAssignment, Versioned};

use self::brokers::Brokers;
pub use self::interface::*;
use self::orphans::Orphans;
use self::outbox::{Awaited, Outbox};
use self::review::Pending;
use self::topics::Deletion;
use super::decision::{Cause, Decision};

pub struct Controller {
    epoch: ControllerEpoch,
    policy: Policy,
    brokers: Brokers,
    /// The version of each assignment znode. A topic is here or in `deletions`, never in both.
    topics: BTreeMap<TopicName, ZkVersion>,
    partitions: BTreeMap<TopicPartition, Partition>,
    /// The partitions without a leader.
    offline: BTreeSet<TopicPartition>,
    deletions: BTreeMap<TopicName, Deletion>,
    orphans: Orphans,
    /// What `/admin/reassign_partitions` holds.
    plan: Option<Versioned<ReassignmentPlan>>,
    plan_may_have_progressed: bool,
    to_review: BTreeSet<TopicPartition>,
    requests: VecDeque<Request>,
    outbox: Outbox,
    awaited: Awaited,
}

#[derive(Default)]
struct Partition {
    assignment: ReplicaAssignment,
    /// As last read or written. Its leader may have changed the ISR since, so nothing is decided
    /// from it but under its version. `None` until a replica has been there to lead.
    state: Option<Versioned<PartitionState>>,
    /// Former replicas, whose logs are deleted once they have left the ISR.
    dropped: Vec<BrokerId>,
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
    fn holders(&self) -> impl Iterator<Item = BrokerId> {
        self.assignment.replicas.iter().chain(&self.dropped).copied()
    }

    fn is_on(&self, broker: BrokerId) -> bool {
        self.holders().any(|holder| holder == broker)
    }
}

impl Controller {
    /// Takes over. Whatever the last controller left undone shows in the snapshot and is done now.
    pub fn take_over(epoch: ControllerEpoch, policy: Policy, snapshot: Snapshot) -> Self {
        let mut controller = Self {
            epoch,
            policy,
            brokers: Brokers::default(),
            topics: BTreeMap::new(),
            partitions: BTreeMap::new(),
            offline: BTreeSet::new(),
            deletions: BTreeMap::new(),
            orphans: Orphans::default(),
            plan: None,
            plan_may_have_progressed: false,
            to_review: BTreeSet::new(),
            requests: VecDeque::new(),
            outbox: Outbox::default(),
            awaited: Awaited::default(),
        };
        controller.brokers_listed(snapshot.brokers);
        for (topic, assignment) in snapshot.assignments {
            controller.adopt_assignment(&topic, assignment);
        }
        for (id, (state, written)) in snapshot.states {
            let Some(partition) = controller.partitions.get_mut(&id) else { continue };
            let PartitionState { leader, isr, .. } = &state.value;
            let replicas = &partition.assignment.replicas;
            // A broker can die and come back while there is no controller to see it.
            let restarted = |&id: &BrokerId| controller.brokers.registered_after(id, written);
            partition.pending.restarted = isr.iter().copied().filter(restarted).collect();
            partition.pending.wishes.new_epoch = match leader.filter(restarted) {
                Some(leader) if replicas.len() > 1 => Some(Cause::Restarted(leader)),
                _ => partition.assignment.is_moving().then_some(Cause::Reassignment),
            };
            partition.state = Some(state);
        }
        // Deletions come first, so that none waits for the orphan of a broker that is away.
        controller.deletions_listed(snapshot.deletions);
        for orphan in snapshot.orphans {
            controller.adopt_orphan(orphan);
        }
        controller
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::BrokersListed(brokers) => self.brokers_listed(brokers),
            Event::TopicsListed { all, changed } => self.topics_listed(&all, changed),
            Event::DeletionsListed(topics) => self.deletions_listed(topics),
            Event::PlanRead(plan) => self.plan_read(plan),
            Event::IsrsChanged(partitions) => self.isrs_changed(partitions),
            Event::LogDirsFailed(brokers) => self.log_dirs_failed(&brokers),
            Event::SettingsChanged => self.to_review.extend(self.offline.iter().cloned()),
            Event::RebalanceDue => self.rebalance(),
            Event::ReplicasFailed { broker, epoch, partitions } => {
                self.replicas_failed(broker, epoch, partitions);
            }
            Event::ReplicasDeleted { broker, round, mut partitions } => {
                partitions.retain(|id| self.awaited.confirm(broker, id, round));
                self.replicas_deleted(broker, &partitions);
            }
            Event::Backlogged(broker) => self.outbox.start_afresh(broker),
        }
    }

    /// The next thing to ask of ZooKeeper. Its answer must come before any other call.
    pub fn next_request(&mut self) -> Option<Request> {
        if self.requests.is_empty() {
            self.review();
        }
        // Orphans are noted before their assignment or their topic is gone.
        let request = self.orphans.take_request().or_else(|| self.requests.pop_front());
        request.or_else(|| self.trim_plan())
    }

    pub fn answered(&mut self, answer: Answer) {
        match answer {
            Answer::States(states) => self.states_read(states),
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

    /// Notes something about a partition, to be acted on at its next review.
    fn revisit(&mut self, id: TopicPartition, note: impl FnOnce(&mut Pending)) {
        if let Some(partition) = self.partitions.get_mut(&id) {
            note(&mut partition.pending);
            self.to_review.insert(id);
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
        self.outbox.record(Decision::Skipped { what, cause: cause.to_string() });
    }
}
