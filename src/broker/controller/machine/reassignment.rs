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

use super::brokers::Brokers;
use super::leader_election::Health;
use super::{Assignments, Controller, Partition, Refusal, Request};
use crate::controller::decision::{Cause, Decision};

fn without(brokers: &[BrokerId], others: &[BrokerId]) -> Vec<BrokerId> {
    brokers.iter().copied().filter(|id| !others.contains(id)).collect()
}

/// The assignment during a reassignment to `target`: `[3,1]` to `[1,2]` gives replicas `[1,2,3]`,
/// adding `[2]`, removing `[3]`. It starts from the original replicas even if it replaces a
/// reassignment in progress.
fn reassigning_to(current: &ReplicaAssignment, target: &[BrokerId]) -> ReplicaAssignment {
    let origin = current.origin();
    let removing = without(&origin, target);
    let replicas = [target, &removing].concat();
    ReplicaAssignment { replicas, adding: without(target, &origin), removing }
}

impl Partition {
    fn serves_in_sync(&self, id: BrokerId, health: impl Fn(BrokerId) -> Health) -> bool {
        self.isr().contains(&id) && health(id) == Health::Serving
    }

    /// Returns an assignment with the dropped ISR members put back as "removing", if no assigned
    /// ISR member is healthy. They may hold the only copy, and only an assigned replica may lead.
    /// This happens after the znode is edited by hand. They are also put back if any new replica
    /// fails or leaves the ISR just as a reassignment ends.
    pub(super) fn assignment_with_last_copy(
        &self,
        health: impl Fn(BrokerId) -> Health,
    ) -> Option<ReplicaAssignment> {
        let needed =
            self.dropped.iter().copied().filter(|id| self.isr().contains(id)).collect_vec();
        if needed.is_empty() {
            return None;
        }
        let in_sync = |&id: &BrokerId| self.serves_in_sync(id, &health);
        let is_safe = if self.dropped_as_redundant && !self.assignment.is_moving() {
            self.assignment.replicas.iter().all(in_sync)
        } else {
            self.isr().iter().any(in_sync)
        };
        if is_safe {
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
        brokers: &Brokers,
        health: impl Fn(BrokerId) -> Health,
    ) -> Option<ReplicaAssignment> {
        let asked =
            self.pending.target.as_ref().map(|target| reassigning_to(&self.assignment, target));
        let next = asked.as_ref().unwrap_or(&self.assignment);
        if asked.is_none() && !next.is_moving() {
            return None;
        }
        let target = next.target();
        // The old replicas are deleted next, so the new ones must have had the chance to report a
        // loss.
        let in_sync = |&id: &BrokerId| self.serves_in_sync(id, &health) && brokers.has_answered(id);
        let next = if target.iter().all(in_sync) { target.into() } else { next.clone() };
        (next != self.assignment).then_some(next)
    }
}

impl Controller {
    /// Starts a reassignment, or cancels the one in progress if `target` is `None`. Returns the
    /// target replicas; [`Self::has_target`] later tells whether they were stored.
    pub fn reassign(
        &mut self,
        id: &TopicPartition,
        target: Option<Vec<BrokerId>>,
    ) -> Result<Vec<BrokerId>, Refusal> {
        let current = &self.partitions.get(id).ok_or(Refusal::UnknownPartition)?.assignment;
        let origin = current.origin();
        let target = target.or_else(|| current.is_moving().then(|| origin.clone()));
        let target = target.ok_or(Refusal::NotMoving)?;
        let unavailable =
            |id: &&BrokerId| !origin.contains(id) && !self.brokers.is_live_and_not_stopping(**id);
        if let Some(&absent) = target.iter().find(unavailable) {
            return Err(Refusal::ReplicaNotRunning(absent));
        }
        self.set_target(id, target.clone()).map(|()| target)
    }

    pub fn has_target(&self, id: &TopicPartition, target: &[BrokerId]) -> bool {
        self.partitions.get(id).is_some_and(|partition| partition.assignment.target() == target)
    }

    pub fn reassignments(&self) -> Vec<(TopicPartition, ReplicaAssignment)> {
        let moving = self.partitions.iter().filter(|(_, it)| it.assignment.is_moving());
        moving.map(|(id, partition)| (id.clone(), partition.assignment.clone())).collect()
    }

    fn set_target(&mut self, id: &TopicPartition, target: Vec<BrokerId>) -> Result<(), Refusal> {
        let partition = self.partition(id)?;
        let (kept, isr) =
            (reassigning_to(&partition.assignment, &target).replicas, partition.isr());
        if target.is_empty() || !are_replicas(&kept) {
            return Err(Refusal::InvalidReplicas);
        }
        if !isr.is_empty() && !isr.iter().any(|member| kept.contains(member)) {
            return Err(Refusal::DropsWholeIsr);
        }
        self.mark_dirty(id.clone(), |pending| pending.target = Some(target));
        Ok(())
    }

    pub(super) fn plan_read(&mut self, plan: Option<Versioned<ReassignmentPlan>>) {
        for (id, target) in plan.iter().flat_map(|plan| &plan.value) {
            if let Err(refusal) = self.set_target(id, target.clone()) {
                self.skip(format!("the reassignment of {id}"), refusal);
            }
        }
        self.plan = plan;
        self.plan_may_have_progressed = true;
    }

    /// Removes from `/admin/reassign_partitions` the entries that are complete, were refused, or
    /// have been overridden through the API.
    pub(super) fn trim_plan(&mut self) -> Option<Request> {
        if !std::mem::take(&mut self.plan_may_have_progressed) {
            return None;
        }
        let Versioned { value: mut remaining, version } = self.plan.take()?;
        let planned = remaining.len();
        remaining.retain(|id, target| {
            self.has_target(id, target) && self.partitions[id].assignment.is_moving()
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

    /// Builds the topic znodes that store these partitions' new assignments.
    pub(super) fn assignments_with(
        &mut self,
        moves: Vec<(TopicPartition, ReplicaAssignment)>,
    ) -> Assignments {
        let mut assignments = Assignments::new();
        for (id, assignment) in moves {
            for broker in without(&self.partitions[&id].assignment.replicas, &assignment.replicas) {
                self.orphans.record_dropped(broker, &id);
            }
            let topic = assignments.entry(id.topic.clone()).or_insert_with(|| {
                let rows = self.partitions_of(&id.topic);
                let value = rows.map(|(id, it)| (id.partition, it.assignment.clone())).collect();
                Versioned { value, version: self.topics[&id.topic] }
            });
            topic.value.insert(id.partition, assignment);
            // If a tool added partitions meanwhile, the write fails and the next pass repeats it.
            self.dirty_partitions.insert(id);
        }
        assignments
    }

    pub(super) fn assignments_written(
        &mut self,
        stored: Vec<(TopicName, Option<Versioned<TopicAssignment>>)>,
    ) {
        for (topic, assignment) in stored {
            if let Some(assignment) = assignment {
                self.apply_assignment(&topic, assignment);
                continue;
            }
            self.skip(format!("the reassignment of topic {topic}"), Refusal::NotStored);
            for id in self.partitions_of(&topic).map(|(id, _)| id.clone()).collect_vec() {
                self.dirty_partitions.remove(&id);
                self.finish_reconciling(&id);
            }
        }
    }

    /// Handles a change of a partition's assignment in ZooKeeper, whoever wrote it.
    pub(super) fn reassigned(&mut self, id: TopicPartition, assignment: ReplicaAssignment) {
        let Some(partition) = self.partitions.get_mut(&id) else { return };
        self.batch.record(if assignment.is_moving() {
            let (from, to) = (assignment.origin(), assignment.target());
            Decision::ReassignmentStarted { partition: id.clone(), from, to }
        } else {
            let replicas = assignment.replicas.clone();
            Decision::ReassignmentEnded { partition: id.clone(), replicas }
        });
        for &kept in partition.dropped.iter().filter(|it| assignment.replicas.contains(it)) {
            self.orphans.retract(kept, &id);
        }
        // If the znode was edited by hand, the dropped replicas have no orphan znodes yet.
        for broker in without(&partition.assignment.replicas, &assignment.replicas) {
            self.orphans.record_dropped(broker, &id);
        }
        let brokers_with_log = partition.brokers_with_log().collect_vec();
        partition.dropped = without(&brokers_with_log, &assignment.replicas);
        partition.dropped_as_redundant = without(&assignment.replicas, partition.isr()).is_empty();
        partition.pending.added.extend(without(&assignment.replicas, &brokers_with_log));
        partition.pending.options.new_epoch = Some(Cause::Reassignment);
        partition.pending.target.take_if(|target| *target == assignment.target());
        // The log on an absent broker may belong to an earlier topic, so its orphan znode stays.
        for broker in assignment.replicas.iter().filter(|&&it| self.brokers.get(it).is_some()) {
            self.orphans.remove(*broker, &id);
        }
        partition.assignment = assignment;
        self.plan_may_have_progressed = true;
        self.dirty_partitions.insert(id);
    }

    /// Resumes the deletion of an orphan that an earlier controller recorded.
    pub(super) fn resume_orphan(&mut self, Orphan { broker, partition, is_stopped }: Orphan) {
        let id = &partition;
        // An absent broker deletes its own orphans when it returns.
        let is_registered = self.brokers.get(broker).is_some();
        match self.partitions.get_mut(id) {
            Some(partition) if is_stopped && !partition.is_on(broker) => {
                self.orphans.add(broker, id, !is_registered);
            }
            Some(partition) if !partition.is_on(broker) => {
                // Until the leader gets the new assignment, it could add the dropped replica to the
                // ISR, because a follower fetches even while its broker is unregistered.
                partition.pending.options.new_epoch.get_or_insert(Cause::Reassignment);
                partition.dropped.push(broker);
                partition.dropped_as_redundant = true;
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
            self.batch.add_delete_replica(broker, id);
        }
    }
}
