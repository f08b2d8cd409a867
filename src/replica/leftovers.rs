//! What a broker still holds because the order to drop it never reached it.
//!
//! A controller gives each order once, and only to registered brokers. Whatever is dropped here
//! is first confirmed in ZooKeeper.

use std::sync::Arc;

use itertools::Itertools;
use tokio::task::spawn_blocking;
use zurau_zk::Error;

use super::decision::Event;
use super::{MetadataUpdate, Replicas};
use crate::ids::TopicPartition;

impl Replicas {
    /// The partitions that this broker was appointed to and that an update assigns to others. A
    /// log that was merely found on disk is not among them, nor one that the ISR still counts on:
    /// either may be the only copy.
    pub fn strays(&self, update: &MetadataUpdate) -> Vec<TopicPartition> {
        let partitions = self.partitions.read();
        let is_held = |id: &&TopicPartition| {
            partitions.get(&id.topic).is_some_and(|topic| topic.contains_key(&id.partition))
        };
        update.assigned_elsewhere(self.context.me).filter(is_held).cloned().collect()
    }

    /// Deletes the logs that were moved off this broker while it was away. That must come before
    /// it registers, or a new topic of the same name could elect one.
    pub async fn delete_orphans(self: &Arc<Self>) -> Result<(), Error> {
        let me = self.context.me;
        let noted = self.zookeeper.orphans(me).await?;
        if noted.is_empty() {
            return Ok(());
        }
        // Under Kafka's controller, which knows no notes, one may have become a replica again.
        let states = self.zookeeper.partition_states(&noted).await?;
        let in_sync =
            |id: &TopicPartition| states.get(id).is_some_and(|state| state.value.isr.contains(&me));
        let is_held = |id: &TopicPartition| self.logs.get(id).is_some() || self.logs.is_offline(id);
        let doomed = noted.iter().filter(|id| is_held(id) && !in_sync(id)).cloned().collect_vec();

        let (replicas, ids) = (self.clone(), doomed.clone());
        let failed = spawn_blocking(move || replicas.delete_logs(&ids));
        // Blocking work is cancelled only when the broker is stopping.
        let failed = failed.await.map_err(|_| Error::Closed)?;
        for id in doomed.iter().filter(|id| !failed.contains(id)) {
            Event::ReplicaDeleted.record(id);
        }
        let settled = noted.iter().filter(|id| !failed.contains(id)).map(|id| (me, id.clone()));
        self.zookeeper.forget_orphans(&settled.collect_vec()).await
    }

    /// The partitions in the metadata that an update does not name, and that no longer exist.
    pub async fn vanished(&self, update: &MetadataUpdate) -> Result<Vec<TopicPartition>, Error> {
        let mut unnamed = self.context.metadata.view().unnamed_by(update);
        if unnamed.is_empty() {
            return Ok(unnamed);
        }
        self.zookeeper.catch_up().await?;
        let topics = unnamed.iter().map(|id| id.topic.clone()).dedup().collect_vec();
        let assignments = self.zookeeper.assignments(&topics).await?;
        let existing = self.zookeeper.topics().await?;
        unnamed.retain(|id| match assignments.get(&id.topic) {
            Some(assignment) => !assignment.value.contains_key(&id.partition),
            // An assignment is missing also if it is malformed.
            None => existing.binary_search(&id.topic).is_err(),
        });
        Ok(unnamed)
    }
}
