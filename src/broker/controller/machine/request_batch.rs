//! Collects the LeaderAndIsr, UpdateMetadata and StopReplica requests that one event causes, so
//! that all partitions for a broker travel together. Kafka's `ControllerBrokerRequestBatch` does
//! the same.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use zurau_wire::ids::{BrokerId, TopicPartition};

use super::{
    BatchId, Controller, Effect, LeaderAndIsrEntry, Message, Metadata, Partition, PartitionMetadata,
};
use crate::controller::decision::Decision;

#[derive(Default)]
pub struct RequestBatch {
    by_broker: BTreeMap<BrokerId, BrokerRequests>,
    departed: Vec<BrokerId>,
    /// The partitions whose metadata every broker needs anew.
    changed: BTreeSet<TopicPartition>,
    deleted: Vec<PartitionMetadata>,
    decisions: Vec<Decision>,
}

/// The part of a batch that goes to one broker only.
#[derive(Default)]
struct BrokerRequests {
    /// The broker gets a new channel and the state of every partition, not only the changes.
    needs_full_state: bool,
    /// The partitions for LeaderAndIsr, and whether each is new to the broker.
    entries: BTreeMap<TopicPartition, bool>,
    /// Those of `entries` that the broker is to lead even if its log is in doubt.
    chosen: BTreeSet<TopicPartition>,
    stop: BTreeSet<TopicPartition>,
    delete: BTreeSet<TopicPartition>,
}

/// The batch that last asked for each log to be deleted. Only the response to that batch counts: a
/// late response to an earlier one says nothing about a log that was created since.
#[derive(Default)]
pub struct PendingDeletes {
    batch_id: BatchId,
    deletions: BTreeMap<(BrokerId, TopicPartition), BatchId>,
}

impl PendingDeletes {
    /// Returns whether the response belongs to the latest request, and if so stops waiting for it.
    pub fn confirm(&mut self, broker: BrokerId, id: &TopicPartition, batch_id: BatchId) -> bool {
        let log = (broker, id.clone());
        self.deletions.get(&log) == Some(&batch_id) && self.deletions.remove(&log).is_some()
    }

    fn expect(&mut self, broker: BrokerId, partitions: BTreeSet<TopicPartition>) {
        self.deletions.extend(partitions.into_iter().map(|id| ((broker, id), self.batch_id)));
    }
}

impl RequestBatch {
    pub fn record(&mut self, decision: Decision) {
        self.decisions.push(decision);
    }

    pub fn send_full_state(&mut self, broker: BrokerId) {
        self.requests_for(broker).needs_full_state = true;
    }

    pub fn disconnect(&mut self, broker: BrokerId) {
        self.departed.push(broker);
    }

    pub fn add_update_metadata(&mut self, partition: &TopicPartition) {
        self.changed.insert(partition.clone());
    }

    pub fn add_deleted_metadata(&mut self, partitions: &[PartitionMetadata]) {
        self.deleted.extend_from_slice(partitions);
    }

    pub fn add_leader_and_isr(
        &mut self,
        broker: BrokerId,
        partition: &TopicPartition,
        is_new: bool,
    ) {
        let requests = self.requests_for(broker);
        if is_new || !requests.needs_full_state {
            *requests.entries.entry(partition.clone()).or_default() |= is_new;
        }
    }

    pub fn add_chosen(&mut self, broker: BrokerId, partition: &TopicPartition) {
        self.requests_for(broker).chosen.insert(partition.clone());
    }

    pub fn add_stop_replica(&mut self, broker: BrokerId, partition: &TopicPartition) {
        self.requests_for(broker).stop.insert(partition.clone());
    }

    pub fn add_delete_replica(&mut self, broker: BrokerId, partition: &TopicPartition) {
        self.add_stop_replica(broker, partition);
        self.requests_for(broker).delete.insert(partition.clone());
    }

    fn requests_for(&mut self, broker: BrokerId) -> &mut BrokerRequests {
        self.by_broker.entry(broker).or_default()
    }
}

impl Controller {
    /// Turns the batch into effects. Call it once [`Self::next_request`] has returned `None`.
    pub fn effects(&mut self) -> Vec<Effect> {
        assert!(
            self.requests.is_empty() && self.dirty_partitions.is_empty(),
            "ZooKeeper comes first"
        );
        let RequestBatch { mut by_broker, departed, changed, deleted, decisions } =
            take(&mut self.batch);
        self.pending_deletes.batch_id.0 += 1;
        let any_needs_full_state = by_broker.values().any(|requests| requests.needs_full_state);
        let full_metadata = any_needs_full_state.then(|| {
            let being_deleted =
                self.deletions.values().flat_map(|deletion| &deletion.deleted_metadata);
            self.metadata(&self.partitions, being_deleted.chain(&deleted))
        });
        let live_brokers = any_needs_full_state.then(|| self.metadata([], []));
        let has_changes = !(changed.is_empty() && deleted.is_empty() && departed.is_empty());
        // After a controller failover, no broker needs only the changes.
        let changes = LazyCell::new(|| {
            let changed = changed.iter().filter_map(|id| self.partitions.get_key_value(id));
            has_changes.then(|| self.metadata(changed, &deleted))
        });
        let mut pending_deletes = Vec::new();

        let mut effects: Vec<Effect> = departed.into_iter().map(Effect::Disconnect).collect();
        for registration in self.brokers.all() {
            let broker = registration.info.id;
            let mut requests = by_broker.remove(&broker).unwrap_or_default();
            // A follower must know its leader's address before it is told to follow, and a leader
            // should know that it leads before clients are sent to it.
            let (before, after) = if requests.needs_full_state {
                effects.push(Effect::Connect(registration.clone()));
                self.add_full_state(broker, &mut requests);
                (full_metadata.clone(), None)
            } else {
                (live_brokers.clone(), Option::clone(&changes))
            };
            pending_deletes.push((broker, requests.delete.clone()));
            let messages = [
                before.map(Message::UpdateMetadata),
                self.leader_and_isr(broker, requests.entries, &requests.chosen),
                after.map(Message::UpdateMetadata),
                self.stop_replica(requests.stop, false, requests.needs_full_state),
                self.stop_replica(requests.delete, true, requests.needs_full_state),
            ];
            effects.extend(messages.into_iter().flatten().map(|it| Effect::Send(broker, it)));
        }
        drop(changes);
        pending_deletes.extend(by_broker.into_iter().map(|(absent, it)| (absent, it.delete)));
        for (broker, partitions) in pending_deletes {
            self.pending_deletes.expect(broker, partitions);
        }
        effects.extend(decisions.into_iter().map(Effect::Record));
        effects
    }

    fn add_full_state(&self, broker: BrokerId, requests: &mut BrokerRequests) {
        let mut all =
            BTreeMap::from_iter(self.partitions_on(broker).into_iter().map(|id| (id, false)));
        all.append(&mut requests.entries);
        requests.entries = all;
        for (topic, deletion) in &self.deletions {
            requests.delete.extend(deletion.remaining_on(broker).map(|it| topic.partition(it)));
        }
        let orphans = self.orphans.on(broker);
        requests.delete.extend(orphans.filter(|id| !requests.entries.contains_key(id)).cloned());
    }

    fn leader_and_isr(
        &self,
        broker: BrokerId,
        partitions: BTreeMap<TopicPartition, bool>,
        chosen: &BTreeSet<TopicPartition>,
    ) -> Option<Message> {
        let entry = |(partition, is_new)| {
            let known = self.partitions.get(&partition)?;
            let (state, mut assignment) = (known.state.clone()?, known.assignment.clone());
            // A dropped replica that led must hear that it no longer does.
            assignment.replicas.extend(&known.dropped);
            assignment.removing.extend(&known.dropped);
            let is_replica = assignment.replicas.contains(&broker);
            let is_chosen = chosen.contains(&partition);
            is_replica.then_some(LeaderAndIsrEntry {
                topic_id: self.topic_id(&partition.topic),
                partition,
                assignment,
                state,
                is_new,
                is_chosen,
            })
        };
        let entries: Vec<LeaderAndIsrEntry> = partitions.into_iter().filter_map(entry).collect();
        let leaders: BTreeSet<_> = entries.iter().filter_map(|it| it.state.value.leader).collect();
        let leaders = leaders.into_iter().filter_map(|id| Some(self.brokers.get(id)?.info.clone()));
        let leaders = leaders.collect();
        (!entries.is_empty()).then_some(Message::LeaderAndIsr { entries, leaders })
    }

    /// A topic that is being deleted has no leader epoch. Nor is one given to a broker that has been
    /// away, whose log may be of an earlier topic that had reached a later epoch.
    fn stop_replica(
        &self,
        partitions: BTreeSet<TopicPartition>,
        delete: bool,
        has_been_away: bool,
    ) -> Option<Message> {
        let partitions = Vec::from_iter(partitions.into_iter().map(|id| {
            let state = self.partitions.get(&id).and_then(|it| it.state.as_ref());
            (id, state.filter(|_| !has_been_away).map(|it| it.value.leader_epoch))
        }));
        let batch_id = self.pending_deletes.batch_id;
        (!partitions.is_empty()).then_some(Message::StopReplica { partitions, delete, batch_id })
    }

    fn metadata<'a>(
        &self,
        changed: impl IntoIterator<Item = (&'a TopicPartition, &'a Partition)>,
        deleted: impl IntoIterator<Item = &'a PartitionMetadata>,
    ) -> Arc<Metadata> {
        let changed = changed.into_iter().filter_map(|(id, it)| self.metadata_of(id, it));
        Arc::new(Metadata {
            brokers: self.brokers.all().map(|registration| registration.info.clone()).collect(),
            partitions: deleted.into_iter().cloned().chain(changed).collect(),
        })
    }

    pub(super) fn metadata_of(
        &self,
        id: &TopicPartition,
        partition: &Partition,
    ) -> Option<PartitionMetadata> {
        let replicas = &partition.assignment.replicas;
        let offline =
            |&replica: &BrokerId| !self.brokers.health(replica, id, partition).is_online();
        Some(PartitionMetadata {
            partition: id.clone(),
            topic_id: self.topic_id(&id.topic),
            replicas: replicas.clone(),
            offline_replicas: replicas.iter().copied().filter(offline).collect(),
            state: partition.state.clone()?,
            deleted: false,
        })
    }
}
