//! Keeps one coordinator for each partition of an internal topic that this broker leads, and
//! brings each request to the right one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::RwLock;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;
use zurau_wire::decision::record;
use zurau_wire::ids::{LeaderEpoch, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::decision::Decision;
use super::driver::{Job, Setup, Status, drive};
use super::{Coordinator, Now, Reply, partition_for};
use crate::replication::{ClusterView, MetadataCache, RoleChange};

/// How many requests may queue for one coordinator before their connections wait.
const QUEUE: usize = 1024;

pub struct Roster<C: Coordinator> {
    topic: TopicName,
    metadata: Arc<MetadataCache>,
    seats: RwLock<BTreeMap<i32, (Seat<C>, AbortHandle)>>,
}

/// The way to one partition's coordinator, for as long as this broker leads it without a break.
pub struct Seat<C> {
    jobs: mpsc::Sender<Job<C>>,
    status: Arc<Status>,
}

impl<C: Coordinator> Roster<C> {
    /// Must be called before this broker can become a leader.
    pub fn start(topic: TopicName, metadata: Arc<MetadataCache>, setup: Setup<C>) -> Arc<Self> {
        let mut roles = setup.replicas.watch_roles(topic.clone());
        let roster = Arc::new(Self { topic, metadata, seats: RwLock::default() });
        let (follower, setup) = (roster.clone(), Arc::new(setup));
        // One task takes the changes in the order of their epochs, so no load overtakes an unload.
        tokio::spawn(async move {
            while let Some(RoleChange { partition, epoch }) = roles.recv().await {
                let partition = follower.topic.partition(partition);
                match epoch {
                    Some(epoch) => follower.elect(&partition, epoch, &setup),
                    None => follower.resign(partition),
                }
            }
        });
        roster
    }

    /// The coordinator of a group or a transactional id, if it is here and ready.
    pub fn coordinator(&self, name: &str) -> Result<Seat<C>, ErrorCode> {
        let home = home(&self.metadata.view(), &self.topic, name);
        let seat =
            home.and_then(|home| self.seat(home.partition)).ok_or(ErrorCode::NotCoordinator)?;
        if seat.is_loaded() { Ok(seat) } else { Err(ErrorCode::CoordinatorLoadInProgress) }
    }

    pub fn seat(&self, partition: i32) -> Option<Seat<C>> {
        self.seats.read().get(&partition).map(|(seat, _)| seat.clone())
    }

    pub fn seats(&self) -> Vec<Seat<C>> {
        self.seats.read().values().map(|(seat, _)| seat.clone()).collect()
    }

    fn elect(&self, partition: &TopicPartition, epoch: LeaderEpoch, setup: &Arc<Setup<C>>) {
        if let Some(seat) = self.seat(partition.partition) {
            return seat.status.epoch.store(epoch.0, Ordering::Relaxed);
        }
        // Without a log the leadership has ended already, and word of that comes next.
        let Some(log) = setup.replicas.log(partition) else { return };
        let status = Arc::new(Status { epoch: epoch.0.into(), is_loaded: false.into() });
        let (jobs, queue) = mpsc::channel(QUEUE);
        let task = tokio::spawn(drive(setup.clone(), log, status.clone(), queue)).abort_handle();
        self.seats.write().insert(partition.partition, (Seat { jobs, status }, task));
    }

    fn resign(&self, partition: TopicPartition) {
        let resigned = self.seats.write().remove(&partition.partition);
        if let Some((_, task)) = resigned {
            task.abort();
            record(&Decision::CoordinatorResigned { partition });
        }
    }
}

/// The partition of an internal topic that holds `name`, once that topic exists.
pub fn home(view: &ClusterView, topic: &TopicName, name: &str) -> Option<TopicPartition> {
    let partitions = view.partition_count(topic)?.try_into().ok()?;
    Some(topic.partition(partition_for(name, partitions)))
}

impl<C> Clone for Seat<C> {
    fn clone(&self) -> Self {
        Self { jobs: self.jobs.clone(), status: self.status.clone() }
    }
}

impl<C> Seat<C> {
    pub fn is_loaded(&self) -> bool {
        self.status.is_loaded.load(Ordering::Relaxed)
    }

    /// Makes a request that the coordinator may answer later. It waits out a load.
    pub async fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut C, Now, Reply<T>) + Send + 'static,
    ) -> Result<T, ErrorCode> {
        let (sender, answer) = oneshot::channel();
        // The client may have gone by then.
        let reply = Reply::new(|answer| drop(sender.send(answer)));
        let job: Job<C> = Box::new(|coordinator, now| request(coordinator, now, reply));
        self.jobs.send(job).await.map_err(|_| ErrorCode::NotCoordinator)?;
        answer.await.unwrap_or(Err(ErrorCode::NotCoordinator))
    }

    /// Makes a request that the coordinator answers at once.
    pub async fn call<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut C, Now) -> T + Send + 'static,
    ) -> Result<T, ErrorCode> {
        self.ask(|coordinator, now, reply| reply.send(Ok(request(coordinator, now)))).await
    }
}
