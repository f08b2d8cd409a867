//! Keeps one coordinator for each partition of an internal topic that this broker leads, and
//! brings each request to the right one.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::RwLock;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;
use zurau_wire::decision::record;
use zurau_wire::ids::{LeaderEpoch, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::trace;

use super::decision::Decision;
use super::driver::{Job, Setup, Status, drive, now};
use super::{Coordinator, Now, Reply, partition_for};
use crate::replication::{ClusterView, MetadataCache, RoleChange};

/// How many requests may queue for one coordinator before their connections wait.
const MAX_QUEUED_JOBS: usize = 1024;

pub struct CoordinatorManager<C: Coordinator> {
    topic: TopicName,
    metadata: Arc<MetadataCache>,
    handles: RwLock<BTreeMap<i32, (CoordinatorHandle<C>, AbortHandle)>>,
}

/// Sends requests to one partition's coordinator. It is valid until that coordinator resigns.
pub struct CoordinatorHandle<C> {
    jobs: mpsc::Sender<Job<C>>,
    status: Arc<Status<C>>,
}

impl<C: Coordinator> CoordinatorManager<C> {
    /// Must be called before this broker can become a leader.
    pub fn start(topic: TopicName, metadata: Arc<MetadataCache>, setup: Setup<C>) -> Arc<Self> {
        let mut roles = setup.replicas.watch_roles(topic.clone());
        let manager = Arc::new(Self { topic, metadata, handles: RwLock::default() });
        let (listener, setup) = (manager.clone(), Arc::new(setup));
        // One task handles the role changes in epoch order, so a load never overtakes a
        // resignation.
        tokio::spawn(async move {
            while let Some(RoleChange { partition, epoch }) = roles.recv().await {
                let partition = listener.topic.partition(partition);
                match epoch {
                    Some(epoch) => listener.elect(&partition, epoch, &setup),
                    None => listener.resign(partition),
                }
            }
        });
        manager
    }

    /// The coordinator of a group or a transactional id, if it is here and ready.
    pub fn coordinator(&self, name: &str) -> Result<CoordinatorHandle<C>, ErrorCode> {
        let id = coordinator_partition(&self.metadata.view(), &self.topic, name);
        let handle =
            id.and_then(|id| self.handle(id.partition)).ok_or(ErrorCode::NotCoordinator)?;
        if handle.is_loaded() { Ok(handle) } else { Err(ErrorCode::CoordinatorLoadInProgress) }
    }

    pub fn handle(&self, partition: i32) -> Option<CoordinatorHandle<C>> {
        self.handles.read().get(&partition).map(|(handle, _)| handle.clone())
    }

    pub fn handles(&self) -> Vec<CoordinatorHandle<C>> {
        self.handles.read().values().map(|(handle, _)| handle.clone()).collect()
    }

    fn elect(&self, partition: &TopicPartition, epoch: LeaderEpoch, setup: &Arc<Setup<C>>) {
        if let Some(handle) = self.handle(partition.partition) {
            return handle.status.epoch.store(epoch.0, Ordering::Relaxed);
        }
        // Without a log this broker has already lost the partition, and the next change says so.
        let Some(log) = setup.replicas.log(partition) else { return };
        let status = Arc::new(Status { epoch: epoch.0.into(), coordinator: OnceLock::new() });
        let (jobs, queue) = mpsc::channel(MAX_QUEUED_JOBS);
        let driving = trace::with_causes(drive(setup.clone(), log, status.clone(), queue));
        let task = tokio::spawn(driving).abort_handle();
        self.handles
            .write()
            .insert(partition.partition, (CoordinatorHandle { jobs, status }, task));
    }

    fn resign(&self, partition: TopicPartition) {
        let resigned = self.handles.write().remove(&partition.partition);
        if let Some((_, task)) = resigned {
            task.abort();
            record(&Decision::CoordinatorResigned { partition });
        }
    }
}

/// The partition of an internal topic that holds `name`, once that topic exists.
pub fn coordinator_partition(
    view: &ClusterView,
    topic: &TopicName,
    name: &str,
) -> Option<TopicPartition> {
    let partitions = view.partition_count(topic)?.try_into().ok()?;
    Some(topic.partition(partition_for(name, partitions)))
}

impl<C> Clone for CoordinatorHandle<C> {
    fn clone(&self) -> Self {
        Self { jobs: self.jobs.clone(), status: self.status.clone() }
    }
}

impl<C: Coordinator> CoordinatorHandle<C> {
    pub fn is_loaded(&self) -> bool {
        self.status.coordinator.get().is_some()
    }

    /// Makes a request that the coordinator may answer later. It is queued until a load has ended.
    pub async fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut C, Now, Reply<T>) + Send + 'static,
    ) -> Result<T, ErrorCode> {
        let (sender, answer) = oneshot::channel();
        // The client may have gone by then.
        let reply = Reply::new(|answer| drop(sender.send(answer)));
        let cause = trace::cause();
        let job: Job<C> = Box::new(move |coordinator, now| {
            trace::set_cause(cause);
            request(coordinator, now, reply);
        });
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

    /// As [`Self::call`], for a request that takes little time and has no effect to carry out. It
    /// runs in the caller's task unless the coordinator is busy, which saves waking the driver.
    pub async fn call_briefly<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut C, Now) -> T + Send + 'static,
    ) -> Result<T, ErrorCode> {
        if let Some(shared) = self.status.coordinator.get().and_then(Weak::upgrade)
            && let Some(mut coordinator) = shared.try_lock()
        {
            let due = coordinator.deadline();
            let answer = request(&mut coordinator, now());
            if coordinator.deadline() < due {
                // Any job makes the driver set its timer again, so a full queue does as well.
                _ = self.jobs.try_send(Box::new(|_, _| {}));
            }
            return Ok(answer);
        }
        Box::pin(self.call(request)).await
    }
}
