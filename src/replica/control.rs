//! Carries out the controller's orders: lead, follow, stop, delete.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use zurau_zk::ConfigEntity;

use super::decision::Event;
use super::fence::is_wanted;
use super::fetcher::Fetchers;
use super::{Leadership, Partition, Replicas, isr};
use crate::ids::{Address, BrokerId, LeaderEpoch, TopicName, TopicPartition};
use crate::protocol::ErrorCode;

/// One partition of a LeaderAndIsr request.
pub struct Appointment {
    pub partition: TopicPartition,
    pub leadership: Leadership,
    /// Whether the replica cannot be lying in a log directory that is offline.
    pub is_new: bool,
}

/// This broker leads the partition in `epoch`, or with `None` no longer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoleChange {
    pub partition: i32,
    pub epoch: Option<LeaderEpoch>,
}

#[derive(Default)]
pub(super) struct RoleWatchers(Mutex<Vec<(TopicName, mpsc::UnboundedSender<RoleChange>)>>);

impl RoleWatchers {
    pub fn tell(&self, id: &TopicPartition, epoch: Option<LeaderEpoch>) {
        let change = RoleChange { partition: id.partition, epoch };
        self.0.lock().retain(|(topic, watcher)| *topic != id.topic || watcher.send(change).is_ok());
    }
}

impl Replicas {
    /// Yields every leader epoch in which this broker leads a partition of the topic, and every
    /// end of its leadership, in order, and before any truncation that follows.
    pub fn watch_roles(&self, topic: TopicName) -> mpsc::UnboundedReceiver<RoleChange> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.context.roles.0.lock().push((topic, sender));
        receiver
    }

    /// Takes up the roles of a LeaderAndIsr request, and gives each one's outcome.
    pub async fn appoint(
        &self,
        appointments: &[Appointment],
        leaders: &HashMap<BrokerId, Address>,
    ) -> Result<Vec<Result<(), ErrorCode>>, zurau_zk::Error> {
        self.read_new_topics_settings(appointments).await?;
        Ok(block_in_place(|| {
            let mut fetchers = self.fetchers.lock();
            let outcomes = appointments.iter().map(|one| self.take_up(one, leaders, &mut fetchers));
            let outcomes = outcomes.collect();
            fetchers.dispatch();
            outcomes
        }))
    }

    /// A topic's creation sends no change notification, and the name may have been used before.
    async fn read_new_topics_settings(&self, appointments: &[Appointment]) -> zurau_zk::Result<()> {
        let new = appointments.iter().filter(|one| self.logs.get(&one.partition).is_none());
        let topics: BTreeSet<&TopicName> = new.map(|one| &one.partition.topic).collect();
        if topics.is_empty() {
            return Ok(());
        }
        let entities: Vec<_> = topics.iter().map(|&t| ConfigEntity::Topic(t.clone())).collect();
        self.zookeeper.catch_up().await?;
        let mut settings = self.zookeeper.configs_if_readable(&entities).await?;
        for (topic, entity) in topics.into_iter().zip(&entities) {
            match settings.remove(entity) {
                Some(None) => self.topic_configs.set_unreadable(topic),
                found => {
                    self.topic_configs.set_overrides(topic, found.flatten().unwrap_or_default())
                }
            };
        }
        Ok(())
    }

    fn take_up(
        &self,
        Appointment { partition: id, leadership, is_new }: &Appointment,
        leaders: &HashMap<BrokerId, Address>,
        fetchers: &mut Fetchers,
    ) -> Result<(), ErrorCode> {
        if id.partition < 0 || !leadership.replicas.contains(&self.context.me) {
            return Err(ErrorCode::UnknownTopicOrPartition);
        }
        let partition = self.open(id, *is_new)?;
        let leader = leadership.leader.and_then(|id| Some((id, leaders.get(&id)?)));
        let follows = partition.take_role(leadership, leader.map(|(id, _)| id))?;
        fetchers.remove(id);
        if let Some((leader, address)) = leader.filter(|_| follows) {
            fetchers.add(partition, leadership.epoch, leader, address);
        }
        Ok(())
    }

    fn open(&self, id: &TopicPartition, is_new: bool) -> Result<Arc<Partition>, ErrorCode> {
        if let Ok(partition) = self.partition(&id.topic, id.partition) {
            return if self.logs.is_offline(id) {
                Err(ErrorCode::KafkaStorageError)
            } else {
                Ok(partition)
            };
        }
        let config = self.topic_configs.get(&id.topic);
        let log = self.logs.get_or_create(id, config, is_new).map_err(|error| {
            tracing::warn!("{id}: this replica is offline: {error}");
            ErrorCode::KafkaStorageError
        })?;
        // A change of settings may have passed the log by while it was being created.
        log.set_config(self.topic_configs.get(&id.topic));
        let partition = Partition::new(log, self.context.clone());
        let mut partitions = self.partitions.write();
        partitions.entry(id.topic.clone()).or_default().insert(id.partition, partition.clone());
        Ok(partition)
    }

    /// Stops leading or following, and keeps the data.
    pub fn stop(&self, ids: &[TopicPartition]) {
        block_in_place(|| {
            let mut fetchers = self.fetchers.lock();
            for id in ids {
                if self.halt(id, &mut fetchers) {
                    Event::ReplicaStopped.record(id);
                }
            }
            fetchers.dispatch();
        });
    }

    /// Deletes those of the replicas that ZooKeeper no longer wants here. A request that comes
    /// late must not delete a replica that has become valid again.
    pub async fn delete(
        &self,
        ids: &[TopicPartition],
    ) -> Result<Vec<Result<(), ErrorCode>>, zurau_zk::Error> {
        let wanted = self.still_assigned(ids).await?;
        let doomed: Vec<_> = ids.iter().filter(|id| !wanted.contains(id)).cloned().collect();
        let failed = block_in_place(|| self.delete_logs(&doomed));
        // Once this is confirmed the name may be used again, and a late ISR write would fit the
        // new topic's znode as well as it did the old one's.
        isr::drain(&self.context.isr_work).await;
        let outcome = |id: &TopicPartition| {
            if wanted.contains(id) {
                Event::DeletionRefused.record(id);
                Err(ErrorCode::StaleControllerEpoch)
            } else if failed.contains(id) {
                Err(ErrorCode::KafkaStorageError)
            } else {
                Event::ReplicaDeleted.record(id);
                Ok(())
            }
        };
        Ok(ids.iter().map(outcome).collect())
    }

    async fn still_assigned<'a>(
        &self,
        ids: &'a [TopicPartition],
    ) -> zurau_zk::Result<BTreeSet<&'a TopicPartition>> {
        let mut topics: BTreeSet<TopicName> = ids.iter().map(|id| id.topic.clone()).collect();
        self.zookeeper.catch_up().await?;
        for marked in self.zookeeper.deletions().await? {
            topics.remove(&marked);
        }
        let assignments = self.zookeeper.assignments(&Vec::from_iter(topics)).await?;
        Ok(ids.iter().filter(|id| is_wanted(&assignments, id, self.context.me)).collect())
    }

    /// Returns those that could not be deleted.
    pub(super) fn delete_logs(&self, ids: &[TopicPartition]) -> BTreeSet<TopicPartition> {
        let mut fetchers = self.fetchers.lock();
        for id in ids {
            self.halt(id, &mut fetchers);
            self.forget(id);
        }
        fetchers.dispatch();
        let outcomes = ids.iter().zip(self.logs.delete(ids));
        outcomes.filter(|(_, outcome)| outcome.is_err()).map(|(id, _)| id.clone()).collect()
    }

    /// Gives up the replicas in log directories that have failed.
    pub fn drop_offline(&self) {
        let mut fetchers = self.fetchers.lock();
        for partition in self.all().iter().filter(|one| self.logs.is_offline(one.id())) {
            self.halt(partition.id(), &mut fetchers);
            self.forget(partition.id());
        }
        fetchers.dispatch();
    }

    /// Ends the fetchers for good, so that a broker that is stopping cannot rejoin an ISR.
    pub fn stop_following(&self) {
        block_in_place(|| self.fetchers.lock().close());
    }

    /// Stops every replica, failing the produces that still wait.
    pub fn shutdown(&self) {
        self.stop_following();
        block_in_place(|| self.all().iter().for_each(|partition| partition.stop()));
    }

    fn halt(&self, id: &TopicPartition, fetchers: &mut Fetchers) -> bool {
        fetchers.remove(id);
        self.partition(&id.topic, id.partition).map(|partition| partition.stop()).is_ok()
    }

    fn forget(&self, id: &TopicPartition) {
        let mut partitions = self.partitions.write();
        if let Some(topic) = partitions.get_mut(&id.topic) {
            topic.remove(&id.partition);
            if topic.is_empty() {
                partitions.remove(&id.topic);
            }
        }
    }
}
