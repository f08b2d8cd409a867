//! Logs that may no longer belong on this broker: which are deleted, set aside or kept.
//!
//! A log is deleted only on evidence that it was meant to be: a StopReplica request that ZooKeeper
//! agrees with, or the controller's note under `/zurau/orphans`. That ZooKeeper does not mention a
//! log is no evidence, because ZooKeeper may be the one that lost data. Such a log is a stray. It
//! is renamed, so that no later topic of its name can take it for its own.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use tokio::task::spawn_blocking;
use zurau_zk::{Error, StoredTopic};

use super::decision::Event;
use super::{MetadataUpdate, Replicas};
use crate::ids::{BrokerId, TopicIncarnation, TopicPartition};
use crate::protocol::ErrorCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    Keep,
    Delete,
    SetAside,
}

/// What a broker knows about one of its logs.
pub struct Evidence<'a> {
    /// The topic that the log was made for, unless Kafka made it and it has not been used since.
    pub incarnation: Option<TopicIncarnation>,
    /// The topic that has the log's name now.
    pub topic: Option<&'a StoredTopic>,
    pub is_marked_for_deletion: bool,
    pub is_noted_as_orphan: bool,
    pub is_in_isr: bool,
}

impl Evidence<'_> {
    /// `is_requested` says whether the controller has asked for the deletion. A request that comes
    /// late must not delete a replica that has become valid again.
    pub fn disposal(&self, broker: BrokerId, partition: i32, is_requested: bool) -> Disposal {
        let unknown = if self.is_noted_as_orphan { Disposal::Delete } else { Disposal::SetAside };
        let is_another = |it: &StoredTopic| {
            self.incarnation.is_some_and(|ours| ours.differs_from(it.incarnation))
        };
        let Some(topic) = self.topic.filter(|it| !is_another(it)) else { return unknown };
        if self.is_marked_for_deletion && is_requested {
            return Disposal::Delete;
        }
        // A malformed assignment says nothing.
        let Some(assignment) = &topic.assignment else { return Disposal::Keep };
        let replicas = assignment.value.get(&partition).cloned().unwrap_or_default();
        if is_requested {
            // Kafka's controller asks while the replica is still listed among those being removed.
            let is_wanted = replicas.target().contains(&broker);
            return if is_wanted { Disposal::Keep } else { Disposal::Delete };
        }
        // A note for an assigned replica is about an earlier topic, if the log may be of one.
        let may_be_earlier = self.is_noted_as_orphan && self.incarnation.is_none();
        let is_assigned = replicas.replicas.contains(&broker) && !may_be_earlier;
        if is_assigned || self.is_in_isr { Disposal::Keep } else { unknown }
    }
}

impl Replicas {
    /// Carries out a StopReplica request that asks for deletion.
    pub async fn delete(
        self: &Arc<Self>,
        ids: &[TopicPartition],
    ) -> Result<Vec<Result<(), ErrorCode>>, Error> {
        let outcomes = self.dispose_of(ids, true).await?;
        // Once this is confirmed the name may be used again. Kafka's controller does nothing to
        // fence an ISR write that is still on its way.
        drop(self.context.isr_writing.lock().await);
        let outcome = |(id, outcome)| match outcome {
            Ok(Disposal::Keep) => {
                Event::DeletionRefused.record(id);
                Err(ErrorCode::StaleControllerEpoch)
            }
            other => other.map(drop),
        };
        Ok(ids.iter().zip(outcomes).map(outcome).collect())
    }

    /// The replicas on this broker that an update assigns to others, or takes out of the metadata.
    pub fn unassigned_by(&self, update: &MetadataUpdate) -> Vec<TopicPartition> {
        let is_held = |id: &&TopicPartition| self.logs.get(id).is_some();
        update.unassigned(self.context.me).filter(is_held).cloned().collect()
    }

    /// Compares every log with ZooKeeper, for what the controller decided while this broker was
    /// away. That must come before it registers, or a new topic could elect the log of an old one.
    pub async fn remove_strays(self: &Arc<Self>) -> Result<(), Error> {
        let (_turn, me) = (self.orders.lock().await, self.context.me);
        let noted = self.zookeeper.orphans(me).await?;
        let held = self.logs.all().into_iter().map(|log| log.partition().clone());
        let offline = noted.iter().filter(|id| self.logs.is_offline(id)).cloned();
        let ids = held.chain(offline).collect_vec();
        let outcomes = ids.iter().zip(self.dispose_of(&ids, false).await?);
        let failed: BTreeSet<_> =
            outcomes.filter(|(_, it)| it.is_err()).map(|(id, _)| id).collect();
        let settled = noted.iter().filter(|id| !failed.contains(id)).map(|id| (me, id.clone()));
        self.zookeeper.forget_own_orphans(&settled.collect_vec()).await
    }

    /// Deletes, sets aside or keeps each log, as ZooKeeper's present state justifies.
    pub async fn dispose_of(
        self: &Arc<Self>,
        ids: &[TopicPartition],
        is_requested: bool,
    ) -> Result<Vec<Result<Disposal, ErrorCode>>, Error> {
        let (zookeeper, me) = (&self.zookeeper, self.context.me);
        zookeeper.checkpoint().await?;
        let names = ids.iter().map(|id| id.topic.clone()).sorted().dedup().collect_vec();
        let (marked, topics, noted) = tokio::try_join!(
            zookeeper.deletions(),
            zookeeper.stored_topics(&names),
            zookeeper.orphans(me)
        )?;
        let noted = BTreeSet::from_iter(noted);
        let is_assigned = |id: &TopicPartition| {
            let assignment = topics.get(&id.topic).and_then(|it| it.assignment.as_ref());
            let replicas = assignment.and_then(|it| it.value.get(&id.partition));
            replicas.is_some_and(|it| it.replicas.contains(&me)) && !noted.contains(id)
        };
        let doubtful = ids.iter().filter(|id| !is_requested && !is_assigned(id));
        let states = zookeeper.partition_states(&doubtful.cloned().collect_vec()).await?;

        let (replicas, ids) = (self.clone(), ids.to_vec());
        let removed = spawn_blocking(move || {
            let decide = |id: &TopicPartition| {
                let topic = topics.get(&id.topic);
                let evidence = Evidence {
                    incarnation: replicas.incarnation_of(id),
                    topic,
                    is_marked_for_deletion: marked.binary_search(&id.topic).is_ok(),
                    is_noted_as_orphan: noted.contains(id),
                    is_in_isr: states.get(id).is_some_and(|it| it.value.isr.contains(&me)),
                };
                let disposal = evidence.disposal(me, id.partition, is_requested);
                if let (Disposal::Keep, Some(topic), Some(log)) =
                    (disposal, topic, replicas.log(id))
                    && evidence.incarnation != Some(topic.incarnation)
                {
                    // A failure takes the log directory offline, which is reported by itself.
                    let _ = log.set_topic_incarnation(topic.incarnation);
                }
                disposal
            };
            replicas.carry_out(&ids, ids.iter().map(decide).collect())
        });
        // Blocking work is cancelled only when the broker is stopping.
        removed.await.map_err(|_| Error::Closed)
    }

    fn carry_out(
        &self,
        ids: &[TopicPartition],
        disposals: Vec<Disposal>,
    ) -> Vec<Result<Disposal, ErrorCode>> {
        let with = |wanted| {
            let matching = ids.iter().zip(&disposals).filter(move |(_, it)| **it == wanted);
            matching.map(|(id, _)| id.clone()).collect_vec()
        };
        let deleted = with(Disposal::Delete);
        let held = deleted.iter().filter(|id| self.logs.get(id).is_some()).collect_vec();
        let failed = self.remove_logs(&deleted, &with(Disposal::SetAside));
        for id in held.into_iter().filter(|id| !failed.contains(id)) {
            Event::ReplicaDeleted.record(id);
        }
        let outcome = |(id, &disposal)| {
            if failed.contains(id) { Err(ErrorCode::KafkaStorageError) } else { Ok(disposal) }
        };
        ids.iter().zip(&disposals).map(outcome).collect()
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
