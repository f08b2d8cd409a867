//! Moving a partition to other brokers.
//!
//! The topic's znode first lists the old and the new replicas together. Once the new ones are in
//! the ISR it lists only them; then the old ones leave the ISR, and then their logs are deleted.
//! Each step follows from the znodes alone, so a new controller carries on where the last stopped.

use itertools::Itertools;
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_zk::{
    Orphan, ReassignmentPlan, ReplicaAssignment, TopicAssignment, Versioned, are_replicas,
};

use super::rules::Health;
use super::{Assignments, Controller, Partition, Refusal, Request};
use crate::controller::decision::{Cause, Decision};

fn without(brokers: &[BrokerId], others: &[BrokerId]) -> Vec<BrokerId> {
    brokers.iter().copied().filter(|id| !others.contains(id)).collect()
}

/// A move always starts from the original replicas, even if it replaces one that is under way.
fn towards(current: &ReplicaAssignment, target: &[BrokerId]) -> ReplicaAssignment {
    let origin = current.origin();
    let removing = without(&origin, target);
    let replicas = [target, &removing].concat();
    ReplicaAssignment { replicas, adding: without(target, &origin), removing }
}

impl Partition {
    /// An assignment that takes dropped replicas back as ones being removed, if the ISR cannot do
    /// without them. Only an assigned replica may lead, and these may hold the only copy: after an
    /// edit of the znode by hand, or if the new replicas fail just as a move ends.
    pub(super) fn assignment_with_last_copy(
        &self,
        health: impl Fn(BrokerId) -> Health,
    ) -> Option<ReplicaAssignment> {
        let needed =
            self.dropped.iter().copied().filter(|id| self.isr().contains(id)).collect_vec();
        if needed.is_empty() || self.isr().iter().any(|&id| health(id) == Health::Serving) {
            return None;
        }
        let mut assignment = self.assignment.clone();
        assignment.adding = without(&assignment.target(), self.isr());
        assignment.replicas.extend(&needed);
        assignment.removing.extend(&needed);
        Some(assignment)
    }

    /// The assignment that should be stored next, if a move is to start or to end.
    pub(super) fn next_assignment(
        &self,
        health: impl Fn(BrokerId) -> Health,
    ) -> Option<ReplicaAssignment> {
        let asked = self.pending.target.as_ref().map(|target| towards(&self.assignment, target));
        let next = asked.as_ref().unwrap_or(&self.assignment);
        if asked.is_none() && !next.is_moving() {
            return None;
        }
        let target = next.target();
        let in_sync = |id: &BrokerId| self.isr().contains(id) && health(*id) == Health::Serving;
        let next = if target.iter().all(in_sync) { target.into() } else { next.clone() };
        (next != self.assignment).then_some(next)
    }
}

impl Controller {
    /// Starts a move to `target`, or without one cancels the move that is under way. Returns the
    /// replicas aimed at, which [`Self::is_heading_for`] then confirms.
    pub fn reassign(
        &mut self,
        id: &TopicPartition,
        target: Option<Vec<BrokerId>>,
    ) -> Result<Vec<BrokerId>, Refusal> {
        let current = &self.partitions.get(id).ok_or(Refusal::UnknownPartition)?.assignment;
        let origin = current.origin();
        let target = target.or_else(|| current.is_moving().then(|| origin.clone()));
        let target = target.ok_or(Refusal::NotMoving)?;
        let unavailable = |id: &&BrokerId| !origin.contains(id) && !self.brokers.is_staying(**id);
        if let Some(&absent) = target.iter().find(unavailable) {
            return Err(Refusal::ReplicaNotRunning(absent));
        }
        self.aim(id, target.clone()).map(|()| target)
    }

    pub fn is_heading_for(&self, id: &TopicPartition, target: &[BrokerId]) -> bool {
        self.partitions.get(id).is_some_and(|partition| partition.assignment.target() == target)
    }

    pub fn reassignments(&self) -> Vec<(TopicPartition, ReplicaAssignment)> {
        let moving = self.partitions.iter().filter(|(_, it)| it.assignment.is_moving());
        moving.map(|(id, partition)| (id.clone(), partition.assignment.clone())).collect()
    }

    fn aim(&mut self, id: &TopicPartition, target: Vec<BrokerId>) -> Result<(), Refusal> {
        let partition = self.partition(id)?;
        let (kept, isr) = (towards(&partition.assignment, &target).replicas, partition.isr());
        if target.is_empty() || !are_replicas(&kept) {
            return Err(Refusal::InvalidReplicas);
        }
        if !isr.is_empty() && !isr.iter().any(|member| kept.contains(member)) {
            return Err(Refusal::DropsWholeIsr);
        }
        self.revisit(id.clone(), |pending| pending.target = Some(target));
        Ok(())
    }

    pub(super) fn plan_read(&mut self, plan: Option<Versioned<ReassignmentPlan>>) {
        for (id, target) in plan.iter().flat_map(|plan| &plan.value) {
            if let Err(refusal) = self.aim(id, target.clone()) {
                self.skip(format!("the reassignment of {id}"), refusal);
            }
        }
        self.plan = plan;
        self.plan_may_have_progressed = true;
    }

    /// Takes out of the plan what is done, was refused, or has been overridden through the API.
    pub(super) fn trim_plan(&mut self) -> Option<Request> {
        if !std::mem::take(&mut self.plan_may_have_progressed) {
            return None;
        }
        let Versioned { value: mut remaining, version } = self.plan.take()?;
        let planned = remaining.len();
        remaining.retain(|id, target| {
            self.is_heading_for(id, target) && self.partitions[id].assignment.is_moving()
        });
        if remaining.is_empty() {
            return Some(Request::TrimPlan(Versioned { value: remaining, version }));
        } else if remaining.len() == planned {
            self.plan = Some(Versioned { value: remaining, version });
            return None;
        }
        self.plan = Some(Versioned { value: remaining.clone(), version: version.next() });
        Some(Request::TrimPlan(Versioned { value: remaining, version }))
    }

    /// The whole assignment of each topic that these partitions are in, with them replaced.
    pub(super) fn assignments_with(
        &mut self,
        moves: Vec<(TopicPartition, ReplicaAssignment)>,
    ) -> Assignments {
        let mut assignments = Assignments::new();
        for (id, assignment) in moves {
            for broker in without(&self.partitions[&id].assignment.replicas, &assignment.replicas) {
                self.orphans.note(broker, &id);
            }
            let topic = assignments.entry(id.topic.clone()).or_insert_with(|| {
                let rows = self.partitions_of(&id.topic);
                let value = rows.map(|(id, it)| (id.partition, it.assignment.clone())).collect();
                Versioned { value, version: self.topics[&id.topic] }
            });
            topic.value.insert(id.partition, assignment);
            // If a tool grew the topic meanwhile the write is refused, and the review repeats it.
            self.to_review.insert(id);
        }
        assignments
    }

    pub(super) fn assignments_written(
        &mut self,
        stored: Vec<(TopicName, Option<Versioned<TopicAssignment>>)>,
    ) {
        for (topic, assignment) in stored {
            if let Some(assignment) = assignment {
                self.adopt_assignment(&topic, assignment);
                continue;
            }
            self.skip(format!("the reassignment of topic {topic}"), Refusal::NotStored);
            for id in self.partitions_of(&topic).map(|(id, _)| id.clone()).collect_vec() {
                self.to_review.remove(&id);
                self.end_review(&id);
            }
        }
    }

    /// A partition's replicas have changed in ZooKeeper.
    pub(super) fn reassigned(&mut self, id: TopicPartition, assignment: ReplicaAssignment) {
        let Some(partition) = self.partitions.get_mut(&id) else { return };
        self.outbox.record(if assignment.is_moving() {
            let (from, to) = (assignment.origin(), assignment.target());
            Decision::ReassignmentStarted { partition: id.clone(), from, to }
        } else {
            let replicas = assignment.replicas.clone();
            Decision::ReassignmentEnded { partition: id.clone(), replicas }
        });
        for &kept in partition.dropped.iter().filter(|it| assignment.replicas.contains(it)) {
            self.orphans.retract(kept, &id);
        }
        // After an edit by hand nothing has been noted yet.
        for broker in without(&partition.assignment.replicas, &assignment.replicas) {
            self.orphans.note(broker, &id);
        }
        let holders = partition.holders().collect_vec();
        partition.dropped = without(&holders, &assignment.replicas);
        partition.pending.added.extend(without(&assignment.replicas, &holders));
        partition.pending.wishes.new_epoch = Some(Cause::Reassignment);
        partition.pending.target.take_if(|target| *target == assignment.target());
        // The log on a broker that is away may be of an earlier topic, so its note stays.
        for broker in assignment.replicas.iter().filter(|&&it| self.brokers.get(it).is_some()) {
            self.orphans.remove(*broker, &id);
        }
        partition.assignment = assignment;
        self.plan_may_have_progressed = true;
        self.to_review.insert(id);
    }

    /// Takes in a note that an earlier controller left.
    pub(super) fn adopt_orphan(&mut self, Orphan { broker, partition, is_stopped }: Orphan) {
        let id = &partition;
        // A broker that is away acts on its notes when it returns.
        let is_registered = self.brokers.get(broker).is_some();
        match self.partitions.get_mut(id) {
            Some(partition) if is_stopped && !partition.is_on(broker) => {
                self.orphans.add(broker, id, !is_registered);
            }
            Some(partition) if !partition.is_on(broker) => {
                // Until its leader has heard, the dropped replica could be let into the ISR. It
                // fetches whether or not its broker is registered.
                partition.pending.wishes.new_epoch.get_or_insert(Cause::Reassignment);
                partition.dropped.push(broker);
            }
            Some(partition) if is_registered && partition.assignment.replicas.contains(&broker) => {
                self.orphans.retract(broker, id);
            }
            None if is_registered => self.orphans.add(broker, id, false),
            _ => {}
        }
    }

    /// Deletes the logs of former replicas, but never while the ISR still counts on one.
    pub(super) fn delete_dropped_replicas(&mut self, id: &TopicPartition) {
        let Some(partition) = self.partitions.get_mut(id) else { return };
        let unneeded = without(&partition.dropped, partition.isr());
        partition.dropped.retain(|broker| !unneeded.contains(broker));
        for broker in unneeded {
            let health = self.brokers.health(broker, id, &self.partitions[id]);
            self.orphans.add(broker, id, !health.is_online());
            self.forget_failure(broker, id);
            self.outbox.delete(broker, id);
        }
    }
}
