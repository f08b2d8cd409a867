//! What the controller has told this broker about the whole cluster.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::{mpsc, watch};
use zurau_wire::ids::{
    Address, BrokerId, BrokerInfo, LeaderEpoch, TopicId, TopicName, TopicPartition,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionMetadata {
    /// `None` under a controller whose level has no topic ids.
    pub topic_id: Option<TopicId>,
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub replicas: Vec<BrokerId>,
    pub isr: Vec<BrokerId>,
    pub offline_replicas: Vec<BrokerId>,
}

#[derive(Debug, Default)]
pub struct ClusterView {
    pub controller: Option<BrokerId>,
    /// The live brokers.
    pub brokers: BTreeMap<BrokerId, BrokerInfo>,
    /// No topic here is without partitions.
    pub topics: BTreeMap<TopicName, BTreeMap<i32, PartitionMetadata>>,
    /// The id that the latest update of each topic gave it, and the same from the other side.
    topic_ids: HashMap<TopicName, TopicId>,
    topic_names: HashMap<TopicId, TopicName>,
}

impl ClusterView {
    pub fn topic_id(&self, topic: &str) -> Option<TopicId> {
        self.topic_ids.get(topic).copied()
    }

    pub fn topic_name(&self, id: TopicId) -> Option<&TopicName> {
        self.topic_names.get(&id)
    }

    fn set_topic_id(&mut self, topic: &TopicName, id: Option<TopicId>) {
        if self.topic_id(topic) == id {
            return;
        }
        if let Some(earlier) = self.topic_ids.remove(topic) {
            self.topic_names.remove(&earlier);
        }
        if let Some(id) = id {
            self.topic_ids.insert(topic.clone(), id);
            self.topic_names.insert(id, topic.clone());
        }
    }

    pub fn partition(&self, topic: &str, partition: i32) -> Option<&PartitionMetadata> {
        self.topics.get(topic)?.get(&partition)
    }

    /// Also true of a partition that this broker has not heard of yet.
    pub fn is_under_replicated(&self, id: &TopicPartition) -> bool {
        self.partition(&id.topic, id.partition).is_none_or(|it| it.isr.len() < it.replicas.len())
    }

    pub fn partition_count(&self, topic: &str) -> Option<usize> {
        self.topics.get(topic).map(BTreeMap::len)
    }

    /// Where a live broker is reached through this listener.
    pub fn address(&self, broker: BrokerId, listener: &str) -> Option<&Address> {
        self.brokers.get(&broker)?.address(listener)
    }

    /// A partition's leader, if it is alive and has this listener.
    pub fn leader(
        &self,
        partition: &TopicPartition,
        listener: &str,
    ) -> Option<(BrokerId, &Address)> {
        let leader = self.partition(&partition.topic, partition.partition)?.leader?;
        Some((leader, self.address(leader, listener)?))
    }

    /// The partitions here of which an update says nothing.
    pub fn unnamed_by(&self, update: &MetadataUpdate) -> Vec<TopicPartition> {
        let mut named = update.partitions.iter().map(|(id, _)| id).sorted().peekable();
        let known = (self.topics.iter())
            .flat_map(|(topic, partitions)| partitions.keys().map(|&index| topic.partition(index)));
        // Both are sorted, so one pass compares them.
        let is_unnamed = |id: &TopicPartition| {
            while named.next_if(|&it| it < id).is_some() {}
            named.peek() != Some(&id)
        };
        known.filter(is_unnamed).collect()
    }

    /// Takes in an update, and returns the partitions that it deletes.
    pub fn apply(&mut self, update: MetadataUpdate) -> Vec<TopicPartition> {
        let mut deleted = Vec::new();
        self.controller = update.controller;
        self.brokers = update.brokers.into_iter().map(|broker| (broker.id, broker)).collect();
        for (id, metadata) in update.partitions {
            let topic = self.topics.entry(id.topic.clone()).or_default();
            if let Some(metadata) = metadata {
                let topic_id = metadata.topic_id;
                topic.insert(id.partition, metadata);
                self.set_topic_id(&id.topic, topic_id);
                continue;
            }
            topic.remove(&id.partition);
            if topic.is_empty() {
                self.topics.remove(&id.topic);
                self.set_topic_id(&id.topic, None);
            }
            deleted.push(id);
        }
        deleted
    }
}

/// The content of one UpdateMetadata request.
pub struct MetadataUpdate {
    pub controller: Option<BrokerId>,
    pub brokers: Vec<BrokerInfo>,
    /// A partition without metadata is being deleted.
    pub partitions: Vec<(TopicPartition, Option<PartitionMetadata>)>,
}

impl MetadataUpdate {
    /// The partitions that are gone, or have the broker neither as a replica nor in their ISR.
    pub fn unassigned(&self, broker: BrokerId) -> impl Iterator<Item = &TopicPartition> {
        let is_elsewhere = move |it: &PartitionMetadata| {
            !it.replicas.contains(&broker) && !it.isr.contains(&broker)
        };
        let partitions = self.partitions.iter();
        partitions.filter(move |(_, it)| it.as_ref().is_none_or(is_elsewhere)).map(|(id, _)| id)
    }
}

#[derive(Default)]
pub struct MetadataCache {
    view: RwLock<ClusterView>,
    changes: watch::Sender<()>,
    deletion_watchers: Mutex<Vec<mpsc::UnboundedSender<Vec<TopicPartition>>>>,
}

impl MetadataCache {
    /// The current view. Updates wait while it is held.
    pub fn view(&self) -> RwLockReadGuard<'_, ClusterView> {
        self.view.read()
    }

    /// Changes after every update.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Waits until the view meets a condition.
    pub async fn until(&self, mut condition: impl FnMut(&ClusterView) -> bool) {
        // The sender lives as long as `self`, so the wait cannot fail.
        let _ = self.watch().wait_for(|()| condition(&self.view())).await;
    }

    /// Yields the partitions of deleted topics.
    pub fn watch_deletions(&self) -> mpsc::UnboundedReceiver<Vec<TopicPartition>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.deletion_watchers.lock().push(sender);
        receiver
    }

    pub fn update(&self, update: MetadataUpdate) {
        let deleted = self.view.write().apply(update);
        if !deleted.is_empty() {
            self.deletion_watchers.lock().retain(|watcher| watcher.send(deleted.clone()).is_ok());
        }
        self.changes.send_replace(());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_has_the_id_of_its_latest_update_until_its_last_partition_is_deleted() {
        let (mut view, orders) = (ClusterView::default(), TopicName::new("orders").unwrap());
        let (first, second) = (TopicId::random(), TopicId::random());
        let mut update = |partition, topic_id: Option<Option<TopicId>>| {
            let metadata = topic_id.map(|topic_id| PartitionMetadata {
                topic_id,
                leader: None,
                leader_epoch: LeaderEpoch(0),
                replicas: Vec::new(),
                isr: Vec::new(),
                offline_replicas: Vec::new(),
            });
            let partitions = vec![(orders.partition(partition), metadata)];
            view.apply(MetadataUpdate { controller: None, brokers: Vec::new(), partitions });
            let named = [first, second].into_iter().filter(|&id| view.topic_name(id).is_some());
            assert_eq!(Vec::from_iter(named), Vec::from_iter(view.topic_id("orders")));
            view.topic_id("orders")
        };
        assert_eq!(update(0, Some(Some(first))), Some(first));
        assert_eq!(update(0, Some(None)), None, "a controller at an earlier level");
        assert_eq!(update(1, Some(Some(second))), Some(second));
        assert_eq!(update(0, None), Some(second));
        assert_eq!(update(1, None), None);
    }
}
