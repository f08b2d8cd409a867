//! Handles new topics, added partitions and topic deletion (Kafka's `TopicDeletionManager`).

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use zurau_wire::ids::{BrokerId, LeaderEpoch, TopicId, TopicName, TopicPartition, ZkVersion};
use zurau_zk::{PartitionState, TopicAssignment, Versioned};

use super::{
    Assignments, Controller, Partition, PartitionMetadata, Request, TopicIdentities, TopicIdentity,
};
use crate::controller::decision::Decision;

/// A topic that is being deleted. Its znodes stay until every replica is known to be deleted, or a
/// broker that was down would bring old records into a new topic of the same name.
pub struct Deletion {
    /// The UpdateMetadata entries that remove the topic from a broker's metadata cache.
    pub deleted_metadata: Vec<PartitionMetadata>,
    /// The replicas, as broker and partition number, whose deletion is not confirmed yet.
    remaining: BTreeSet<(BrokerId, i32)>,
}

impl Deletion {
    pub fn remaining_on(&self, broker: BrokerId) -> impl Iterator<Item = i32> {
        self.remaining.range((broker, 0)..=(broker, i32::MAX)).map(|&(_, partition)| partition)
    }
}

/// The identities of the topics that are in service.
#[derive(Default)]
pub struct Identities {
    by_name: TopicIdentities,
    names: BTreeMap<TopicId, TopicName>,
}

impl Identities {
    pub fn get(&self, topic: &TopicName) -> Option<&TopicIdentity> {
        self.by_name.get(topic)
    }

    pub fn name(&self, id: TopicId) -> Option<&TopicName> {
        self.names.get(&id)
    }

    fn insert(&mut self, topic: &TopicName, identity: TopicIdentity) {
        self.remove(topic);
        self.by_name.insert(topic.clone(), identity);
        self.names.extend(identity.id.map(|id| (id, topic.clone())));
    }

    fn remove(&mut self, topic: &TopicName) {
        let id = self.by_name.remove(topic).and_then(|identity| identity.id);
        if let Some(id) = id.filter(|&id| self.name(id) == Some(topic)) {
            self.names.remove(&id);
        }
    }
}

impl Controller {
    /// The id under which brokers are told of a topic.
    pub(super) fn topic_id(&self, topic: &TopicName) -> Option<TopicId> {
        self.identities.get(topic)?.id.filter(|_| self.policy.level.has_topic_ids())
    }

    pub(super) fn identify(&mut self, topic: &TopicName, identities: &TopicIdentities) {
        let before = self.topic_id(topic);
        self.identities.insert(topic, identities[topic]);
        if self.topic_id(topic) == before {
            return;
        }
        // Brokers take a new id without a new leader epoch, and may now accept what they refused.
        let partitions = self.partitions_of(topic);
        let replicas =
            partitions.flat_map(|(id, it)| it.brokers_with_log().map(move |on| (on, id)));
        for (broker, id) in replicas.map(|(on, id)| (on, id.clone())).collect_vec() {
            self.forget_failure(broker, &id);
            self.batch.add_leader_and_isr(broker, &id, false);
            self.batch.add_update_metadata(&id);
            self.dirty_partitions.insert(id);
        }
    }

    pub(super) fn topics_listed(&mut self, all: &[TopicName]) {
        let known = self.topics.keys().chain(self.deletions.keys());
        let vanished = known.filter(|topic| all.binary_search(topic).is_err()).cloned();
        for topic in vanished.collect_vec() {
            self.skip(format!("topic {topic}"), "its znode was removed by hand; its logs are kept");
            self.deletions.remove(&topic);
            self.take_out_of_service(&topic);
        }
    }

    pub(super) fn topics_read(&mut self, changed: Assignments, identities: &TopicIdentities) {
        for (topic, assignment) in changed {
            if !self.deletions.contains_key(&topic) {
                self.identify(&topic, identities);
                self.apply_assignment(&topic, assignment);
            }
        }
    }

    /// Applies the assignment in a topic's znode, whoever wrote it.
    pub(super) fn apply_assignment(
        &mut self,
        topic: &TopicName,
        stored: Versioned<TopicAssignment>,
    ) {
        self.topics.insert(topic.clone(), stored.version);
        for (number, assignment) in stored.value {
            let id = topic.partition(number);
            match self.partitions.get(&id) {
                None => {
                    self.partitions
                        .insert(id.clone(), Partition { assignment, ..Default::default() });
                    self.dirty_partitions.insert(id);
                }
                Some(known) if known.assignment != assignment => self.reassigned(id, assignment),
                Some(_) => {}
            }
        }
    }

    pub(super) fn deletions_listed(&mut self, marked: Vec<TopicName>) {
        let mut refused = Vec::new();
        for topic in marked {
            let cause = match self.topics.contains_key(&topic) {
                _ if self.deletions.contains_key(&topic) => continue,
                true if self.policy.delete_topic_enable => {
                    self.start_deletion(topic);
                    continue;
                }
                true => "delete.topic.enable is false",
                false => "there is no such topic",
            };
            self.skip(format!("the deletion of topic {topic}"), cause);
            refused.push(topic);
        }
        if !refused.is_empty() {
            self.requests.push_back(Request::UnmarkForDeletion(refused));
        }
    }

    fn start_deletion(&mut self, topic: TopicName) {
        let deletion = self.take_out_of_service(&topic);
        for &(broker, partition) in &deletion.remaining {
            self.batch.add_delete_replica(broker, &topic.partition(partition));
        }
        let brokers_with_log = deletion.remaining.iter().map(|&(broker, _)| broker).dedup();
        let absent =
            brokers_with_log.filter(|&broker| self.brokers.get(broker).is_none()).collect();
        self.batch.record(Decision::DeletionStarted { topic: topic.clone(), absent });
        self.deletions.insert(topic.clone(), deletion);
        self.finish_deletions([topic]);
    }

    /// Takes a topic out of service: out of the metadata, and with every replica stopped.
    fn take_out_of_service(&mut self, topic: &TopicName) -> Deletion {
        self.topics.remove(topic);
        self.plan_may_have_progressed = true;
        let mut deletion = Deletion { deleted_metadata: Vec::new(), remaining: BTreeSet::new() };
        let blank = PartitionState {
            controller_epoch: self.epoch,
            leader: None,
            leader_epoch: LeaderEpoch(0),
            isr: Vec::new(),
            is_recovering: false,
        };
        for id in self.partitions_of(topic).map(|(id, _)| id.clone()).collect_vec() {
            // A partition without a state is announced as deleted too, because a broker may still
            // list it from an earlier topic of this name.
            let blank = Versioned { value: blank.clone(), version: ZkVersion(0) };
            self.partitions.entry(id.clone()).or_default().state.get_or_insert(blank);
            let metadata = self.metadata_of(&id, &self.partitions[&id]);
            deletion
                .deleted_metadata
                .extend(metadata.map(|it| PartitionMetadata { deleted: true, ..it }));
            self.offline.remove(&id);
            for broker in self.partitions.remove(&id).iter().flat_map(Partition::brokers_with_log) {
                self.forget_failure(broker, &id);
                self.batch.add_stop_replica(broker, &id);
                deletion.remaining.insert((broker, id.partition));
            }
        }
        self.identities.remove(topic);
        self.batch.add_deleted_metadata(&deletion.deleted_metadata);
        deletion
    }

    pub(super) fn replicas_deleted(&mut self, broker: BrokerId, partitions: &[TopicPartition]) {
        let mut topics = BTreeSet::new();
        for id in partitions {
            if let Some(deletion) = self.deletions.get_mut(&id.topic) {
                deletion.remaining.remove(&(broker, id.partition));
                topics.insert(id.topic.clone());
            }
            self.orphans.remove(broker, id);
        }
        self.finish_deletions(topics);
    }

    pub(super) fn finish_deletions(&mut self, topics: impl IntoIterator<Item = TopicName>) {
        let done = |topic: &TopicName| {
            self.deletions[topic].remaining.is_empty() && !self.orphans.block_deletion_of(topic)
        };
        let finished = topics.into_iter().filter(done).collect_vec();
        for topic in &finished {
            self.deletions.remove(topic);
            self.batch.record(Decision::TopicDeleted { topic: topic.clone() });
        }
        if !finished.is_empty() {
            self.requests.push_back(Request::RemoveTopics(finished));
        }
    }
}
