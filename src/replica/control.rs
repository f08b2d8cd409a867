//! Carries out the controller's orders: lead, follow, stop, delete.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use zurau_zk::{ConfigEntity, StoredTopic};

use super::decision::Event;
use super::fetcher::Fetchers;
use super::{Leadership, Partition, Replicas};
use crate::ids::{Address, BrokerId, LeaderEpoch, TopicIncarnation, TopicName, TopicPartition};
use crate::protocol::ErrorCode;

/// What ZooKeeper holds of the topics that may be new to this broker.
type NewTopics = BTreeMap<TopicName, StoredTopic>;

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
        let topics = self.read_new_topics(appointments).await?;
        self.zookeeper.request_checkpoint();
        Ok(block_in_place(|| {
            let mut fetchers = self.fetchers.lock();
            let outcomes =
                appointments.iter().map(|one| self.take_up(one, &topics, leaders, &mut fetchers));
            let outcomes = outcomes.collect();
            fetchers.dispatch();
            outcomes
        }))
    }

    /// Reads the topics of the replicas that are not simply changing roles. The name may have been
    /// used before: a log of an earlier topic is set aside, and the settings are read anew, because
    /// a topic's creation sends no change notification.
    async fn read_new_topics(&self, appointments: &[Appointment]) -> zurau_zk::Result<NewTopics> {
        let is_known = |Appointment { partition: id, leadership, is_new }: &&Appointment| {
            let replica = self.partition(&id.topic, id.partition);
            !is_new && replica.is_ok_and(|it| it.continues_into(leadership.epoch))
        };
        let new = appointments.iter().filter(|one| !is_known(one)).map(|one| &one.partition);
        let new = new.collect_vec();
        if new.is_empty() {
            return Ok(NewTopics::new());
        }
        self.zookeeper.checkpoint().await?;
        let names = new.iter().map(|id| id.topic.clone()).sorted().dedup().collect_vec();
        let stored = self.zookeeper.stored_topics(&names).await?;
        let is_earlier = |id: &&&TopicPartition| {
            let topic = stored.get(&id.topic);
            topic
                .zip(self.incarnation_of(id))
                .is_some_and(|(it, ours)| it.incarnation.differs_from(ours))
        };
        block_in_place(|| {
            let earlier = new.iter().filter(is_earlier).map(|&id| id.clone()).collect_vec();
            self.remove_logs(&[], &earlier)
        });
        let without_log = new.iter().filter(|id| self.logs.get(id).is_none());
        self.read_settings(without_log.map(|id| &id.topic).collect()).await?;
        Ok(stored)
    }

    async fn read_settings(&self, topics: BTreeSet<&TopicName>) -> zurau_zk::Result<()> {
        let entities: Vec<_> = topics.iter().map(|&t| ConfigEntity::Topic(t.clone())).collect();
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
        topics: &NewTopics,
        leaders: &HashMap<BrokerId, Address>,
        fetchers: &mut Fetchers,
    ) -> Result<(), ErrorCode> {
        if id.partition < 0 || !leadership.replicas.contains(&self.context.me) {
            return Err(ErrorCode::UnknownTopicOrPartition);
        }
        let partition = self.open(id, *is_new, topics)?;
        let leader = leadership.leader.and_then(|id| Some((id, leaders.get(&id)?)));
        let follows = partition.take_role(leadership, leader.map(|(id, _)| id))?;
        fetchers.remove(id);
        if let Some((leader, address)) = leader.filter(|_| follows) {
            fetchers.add(partition, leadership.epoch, leader, address);
        }
        Ok(())
    }

    fn open(
        &self,
        id: &TopicPartition,
        is_new: bool,
        topics: &NewTopics,
    ) -> Result<Arc<Partition>, ErrorCode> {
        if let Ok(partition) = self.partition(&id.topic, id.partition) {
            return if self.logs.is_offline(id) {
                Err(ErrorCode::KafkaStorageError)
            } else {
                Ok(partition)
            };
        }
        let incarnation =
            topics.get(&id.topic).ok_or(ErrorCode::UnknownTopicOrPartition)?.incarnation;
        let log = self.logs.get_or_create(id, self.topic_configs.get(&id.topic), is_new);
        let log = log.and_then(|log| log.set_topic_incarnation(incarnation).map(|()| log));
        let log = log.map_err(|error| {
            tracing::warn!("{id}: this replica is offline: {error}");
            ErrorCode::KafkaStorageError
        })?;
        // A change of settings may have passed the log by while it was being created.
        log.set_config(self.topic_configs.get(&id.topic));
        let partition = Partition::new(log, incarnation, self.context.clone());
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

    /// Which topic a log belongs to, if it says so. Blocks.
    pub(super) fn incarnation_of(&self, id: &TopicPartition) -> Option<TopicIncarnation> {
        let replica = self.partition(&id.topic, id.partition).ok();
        replica.map(|it| it.incarnation).or_else(|| self.logs.get(id)?.topic_incarnation())
    }

    /// Deletes some logs and sets others aside. Returns those for which that failed. Blocks.
    pub(super) fn remove_logs(
        &self,
        deleted: &[TopicPartition],
        strays: &[TopicPartition],
    ) -> BTreeSet<TopicPartition> {
        let mut fetchers = self.fetchers.lock();
        for id in deleted.iter().chain(strays) {
            self.halt(id, &mut fetchers);
            self.forget(id);
        }
        fetchers.dispatch();
        let outcomes = self.logs.delete(deleted).into_iter().chain(self.logs.set_aside(strays));
        let outcomes = deleted.iter().chain(strays).zip(outcomes);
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
