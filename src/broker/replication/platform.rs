//! What replication needs of the world around it: time, the disk, ZooKeeper and the other brokers.
//!
//! Nothing behind these traits decides anything about replication. Each method does what the method
//! of the same name does on `Log`, `LogManager` or `Zookeeper`.
#![allow(async_fn_in_trait, reason = "tasks are spawned only where the platform's type is known")]

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;
use zurau_storage::{
    AppendError, Appended, Offsets, Read, ReadError, StorageError, Truncation, UpTo,
};
use zurau_wire::config::TopicConfig;
use zurau_wire::ids::{
    Address, BrokerId, ControllerEpoch, LeaderEpoch, Offset, TopicId, TopicIncarnation, TopicName,
    TopicPartition,
};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::{ConfigEntity, EntityConfig, PartitionState, StateOutcome, StoredTopic, Versioned};

use super::decision::Decision;
use super::rules::alter_partition::ControllerAnswer;
use super::rules::fetch::{EpochEnd, Fetch};
use super::rules::fetcher::{Answers, EpochQuery, FetchResponse};
use super::rules::leader::IsrChange;

type Stored<T = ()> = Result<T, StorageError>;
type Answered<T = ()> = zurau_zk::Result<T>;
pub type Slice<P> = <<P as Platform>::Log as ReplicaLog>::Slice;
pub type Records<P> = <<P as Platform>::Log as ReplicaLog>::Records;

pub trait Platform: Sized + 'static {
    type Log: ReplicaLog;
    type Connection: LeaderConnection<Records<Self>>;

    // Time and threads.

    fn now(&self) -> Instant;
    async fn sleep_until(&self, deadline: Instant);
    /// Runs work that may wait for the disk, without holding up other tasks.
    fn block_in_place<T>(&self, work: impl FnOnce() -> T) -> T;
    fn record(&self, decision: &Decision);

    // The disk.

    fn log(&self, id: &TopicPartition) -> Option<Arc<Self::Log>>;
    fn logs(&self) -> Vec<Arc<Self::Log>>;
    fn is_offline(&self, id: &TopicPartition) -> bool;
    /// A log that is created though the replica is not new begins in doubt.
    fn get_or_create_log(
        &self,
        id: &TopicPartition,
        config: Arc<TopicConfig>,
        is_new: bool,
    ) -> Stored<Arc<Self::Log>>;
    fn delete_logs(&self, ids: &[TopicPartition]) -> Vec<Stored>;
    fn set_logs_aside(&self, ids: &[TopicPartition]) -> Vec<Stored>;
    fn store_topic_ids(&self, ids: &[(Arc<Self::Log>, TopicId)]);
    /// Reads records that are not known to be in memory.
    async fn read_from_disk(
        &self,
        log: &Arc<Self::Log>,
        range: ReadRange,
    ) -> Result<Read<Slice<Self>>, ReadError>;
    /// Tells when all that the log holds now is durable. Those who wait together share one sync.
    fn sync_in_background(&self, log: &Arc<Self::Log>) -> oneshot::Receiver<Stored>;

    // ZooKeeper.

    async fn catch_up(&self) -> Answered;
    async fn checkpoint(&self) -> Answered;
    fn request_checkpoint(&self);
    async fn stored_topics(
        &self,
        names: &[TopicName],
    ) -> Answered<BTreeMap<TopicName, StoredTopic>>;
    async fn configs_if_readable(
        &self,
        entities: &[ConfigEntity],
    ) -> Answered<BTreeMap<ConfigEntity, Option<EntityConfig>>>;
    async fn partition_states(
        &self,
        ids: &[TopicPartition],
    ) -> Answered<HashMap<TopicPartition, Versioned<PartitionState>>>;
    async fn controller_epoch(&self) -> Answered<Option<ControllerEpoch>>;
    async fn deletions_among(&self, names: &[TopicName]) -> Answered<Vec<TopicName>>;
    async fn orphans(&self) -> Answered<Vec<TopicPartition>>;
    async fn forget_orphans(&self, ids: &[TopicPartition]) -> Answered;
    async fn write_isr_changes(&self, changes: &[IsrChangeRequest]) -> Answered<Vec<StateOutcome>>;
    async fn announce_isr_changes(&self, ids: &[TopicPartition]) -> Answered;

    // Other brokers.

    /// Sends one AlterPartition to the controller, and gives one answer for each change. The error
    /// says why the controller gave none.
    async fn alter_partitions(
        &self,
        changes: &[IsrChangeRequest],
    ) -> Result<Vec<ControllerAnswer>, String>;
    async fn connect(
        &self,
        fetcher: &FetcherId,
    ) -> Result<Self::Connection, <Self::Connection as LeaderConnection<Records<Self>>>::Error>;
}

pub struct IsrChangeRequest {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub incarnation: TopicIncarnation,
    pub change: IsrChange,
}

/// Names one of the tasks that fetch from a leader.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FetcherId {
    pub leader: BrokerId,
    pub address: Address,
    /// Below `num.replica.fetchers`.
    pub index: u64,
}

#[derive(Clone, Copy)]
pub struct ReadRange {
    pub offset: Offset,
    pub max_bytes: usize,
    pub up_to: UpTo,
    /// The first batch is returned whatever its size.
    pub at_least_one: bool,
}

pub trait ReplicaLog: 'static {
    /// What a producer appends.
    type Batch;
    /// What a read finds.
    type Slice;
    /// What a follower receives.
    type Records;

    fn slice_bytes(slice: &Self::Slice) -> usize;
    fn record_bytes(records: &Self::Records) -> usize;

    fn partition(&self) -> &TopicPartition;
    fn offsets(&self) -> Offsets;
    fn config(&self) -> Arc<TopicConfig>;
    fn set_config(&self, config: Arc<TopicConfig>);
    fn topic_id(&self) -> Option<TopicId>;
    fn topic_incarnation(&self) -> Option<TopicIncarnation>;
    fn set_topic_incarnation(&self, incarnation: TopicIncarnation) -> Stored;
    fn is_writable(&self) -> bool;
    fn is_in_doubt(&self) -> bool;
    fn end_doubt(&self);
    fn set_high_watermark(&self, offset: Offset);
    fn raise_log_start(&self, offset: Offset);
    fn begin_epoch(&self, epoch: LeaderEpoch);
    fn latest_epoch(&self) -> Option<LeaderEpoch>;
    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch>;
    fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd>;
    fn append_as_leader(
        &self,
        epoch: LeaderEpoch,
        batches: &mut [Self::Batch],
    ) -> Vec<Result<Appended, AppendError>>;
    fn start_needed_for(&self, records: &Self::Records) -> Option<Offset>;
    fn append_as_follower(&self, records: &Self::Records) -> Result<(), AppendError>;
    /// Fails as [`ReadError::WouldBlock`] unless the records are known to be in memory.
    fn read_from_memory(&self, range: ReadRange) -> Result<Read<Self::Slice>, ReadError>;
    fn truncate_all(truncations: &[(&Self, Truncation)]) -> Vec<Stored>;
    fn truncate_fully_and_start_at(&self, offset: Offset) -> Stored;
    fn request_flush(&self);
    fn needs_sync(&self) -> bool;
    fn sync(&self) -> Stored;
}

/// A follower's connection to its leader. After an error it is not used again.
pub trait LeaderConnection<R> {
    type Error: Display;

    async fn epoch_ends(
        &mut self,
        queries: &[EpochQuery],
    ) -> Result<Answers<Option<EpochEnd>>, Self::Error>;
    /// Each log's start and end.
    async fn log_ranges(
        &mut self,
        partitions: &[(TopicPartition, LeaderEpoch)],
    ) -> Result<Answers<(Offset, Offset)>, Self::Error>;
    /// When `interruption` completes, the leader is asked to answer without waiting any longer.
    async fn fetch(
        &mut self,
        fetch: Fetch,
        interruption: impl Future<Output = ()>,
    ) -> Result<Result<FetchResponse<R>, ErrorCode>, Self::Error>;
}
