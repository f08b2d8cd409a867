//! The platform of a real broker: tokio, the log directories, ZooKeeper and TCP.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::task::coop::consume_budget;
use tokio::task::spawn_blocking;
use zurau_client::{ClientError, Connection, ConnectionOptions};
use zurau_storage::resources::threads;
use zurau_storage::{
    AppendError, Appended, FileSlice, Log, LogManager, Offsets, Read, ReadError, StorageError,
    Truncation,
};
use zurau_wire::clock;
use zurau_wire::config::{LiveSettings, TopicConfig, TopicConfigs, keys};
use zurau_wire::ids::{
    BrokerId, ControllerEpoch, LeaderEpoch, Offset, TopicId, TopicIncarnation, TopicName,
    TopicPartition,
};
use zurau_wire::protocol::InterBrokerVersion;
use zurau_wire::record::Checked;
use zurau_wire::security::Dialer;
use zurau_wire::trace::{set_cause, with_causes};
use zurau_zk::{
    ConfigEntity, EntityConfig, PartitionState, StateOutcome, StoredTopic, Versioned, Zookeeper,
};

use super::decision::Decision;
use super::leader_connection::BrokerConnection;
use super::platform::{FetcherId, IsrChangeRequest, Platform, ReadRange, ReplicaLog};
use super::rules::alter_partition::ControllerAnswer;
use super::rules::fetch::EpochEnd;
use super::{ReplicaManager, alter_partition};
use crate::controller::ControllerClient;
use crate::replication::MetadataCache;

type Stored<T = ()> = Result<T, StorageError>;
type Answered<T = ()> = zurau_zk::Result<T>;

pub struct System {
    pub me: BrokerId,
    pub settings: Arc<LiveSettings>,
    pub logs: Arc<LogManager>,
    pub zookeeper: Zookeeper,
    pub dialer: Dialer,
    pub controller: ControllerClient,
}

impl System {
    /// Starts replication, with the tasks that it needs.
    pub fn start(
        self,
        configs: Arc<TopicConfigs>,
        metadata: Arc<MetadataCache>,
    ) -> Arc<ReplicaManager> {
        let (me, settings) = (self.me, self.settings.clone());
        let (manager, isr_writer, mut fetchers) =
            ReplicaManager::new(self, me, settings, configs, metadata);
        tokio::spawn(with_causes(isr_writer.run()));
        tokio::spawn(async move {
            while let Some(fetcher) = fetchers.recv().await {
                tokio::spawn(with_causes(fetcher.run()));
            }
        });
        manager
    }
}

impl Platform for System {
    type Log = Log;
    type Connection = BrokerConnection;

    fn now(&self) -> Instant {
        Instant::now()
    }

    async fn sleep_until(&self, deadline: Instant) {
        tokio::time::sleep_until(deadline.into()).await;
    }

    fn block_in_place<T>(&self, work: impl FnOnce() -> T) -> T {
        tokio::task::block_in_place(work)
    }

    fn record(&self, decision: &Decision) {
        zurau_wire::decision::record(decision);
    }

    fn log(&self, id: &TopicPartition) -> Option<Arc<Log>> {
        self.logs.get(id)
    }

    fn logs(&self) -> Vec<Arc<Log>> {
        self.logs.all()
    }

    fn is_offline(&self, id: &TopicPartition) -> bool {
        self.logs.is_offline(id)
    }

    fn get_or_create_log(
        &self,
        id: &TopicPartition,
        config: Arc<TopicConfig>,
        is_new: bool,
    ) -> Stored<Arc<Log>> {
        self.logs.get_or_create(id, config, is_new)
    }

    fn delete_logs(&self, ids: &[TopicPartition]) -> Vec<Stored> {
        self.logs.delete(ids)
    }

    fn set_logs_aside(&self, ids: &[TopicPartition]) -> Vec<Stored> {
        self.logs.set_aside(ids)
    }

    fn store_topic_ids(&self, ids: &[(Arc<Log>, TopicId)]) {
        self.logs.store_topic_ids(ids);
    }

    async fn read_from_disk(&self, log: &Arc<Log>, range: ReadRange) -> Result<Read, ReadError> {
        let ReadRange { offset, max_bytes, up_to, at_least_one } = range;
        if let Some(read) = log.read_from_page_cache(offset, max_bytes, up_to, at_least_one) {
            // A fetch of thousands of partitions lets the thread's other connections have a turn.
            consume_budget().await;
            return Ok(read);
        }
        let (log, _permit) = (log.clone(), threads::DISK_READS.acquire().await);
        let read = spawn_blocking(move || log.read(offset, max_bytes, up_to, at_least_one, true));
        // Blocking work is cancelled only when the broker is stopping.
        read.await.unwrap_or(Err(StorageError::Closed.into()))
    }

    fn sync_in_background(&self, log: &Arc<Log>) -> oneshot::Receiver<Stored> {
        let (synced, is_first) = log.wait_for_sync();
        if is_first {
            tokio::spawn(sync_while_awaited(log.clone()));
        }
        synced
    }

    async fn catch_up(&self) -> Answered {
        self.zookeeper.catch_up().await
    }

    async fn checkpoint(&self) -> Answered {
        self.zookeeper.checkpoint().await
    }

    fn request_checkpoint(&self) {
        self.zookeeper.request_checkpoint();
    }

    async fn stored_topics(
        &self,
        names: &[TopicName],
    ) -> Answered<BTreeMap<TopicName, StoredTopic>> {
        self.zookeeper.stored_topics(names).await
    }

    async fn configs_if_readable(
        &self,
        entities: &[ConfigEntity],
    ) -> Answered<BTreeMap<ConfigEntity, Option<EntityConfig>>> {
        self.zookeeper.configs_if_readable(entities).await
    }

    async fn partition_states(
        &self,
        ids: &[TopicPartition],
    ) -> Answered<HashMap<TopicPartition, Versioned<PartitionState>>> {
        self.zookeeper.partition_states(ids).await
    }

    async fn controller_epoch(&self) -> Answered<Option<ControllerEpoch>> {
        Ok(self.zookeeper.controller_epoch().await?.map(|it| it.value))
    }

    async fn deletions_among(&self, names: &[TopicName]) -> Answered<Vec<TopicName>> {
        self.zookeeper.deletions_among(names).await
    }

    async fn orphans(&self) -> Answered<Vec<TopicPartition>> {
        self.zookeeper.orphans(self.me).await
    }

    async fn forget_orphans(&self, ids: &[TopicPartition]) -> Answered {
        let notes = Vec::from_iter(ids.iter().map(|id| (self.me, id.clone())));
        self.zookeeper.forget_own_orphans(&notes).await
    }

    async fn write_isr_changes(&self, changes: &[IsrChangeRequest]) -> Answered<Vec<StateOutcome>> {
        // The task's last write is not the cause of this one.
        set_cause(None);
        let write = |it: &IsrChangeRequest| (it.change.as_write(&it.partition), it.incarnation);
        self.zookeeper.write_isr_changes(&Vec::from_iter(changes.iter().map(write))).await
    }

    async fn announce_isr_changes(&self, ids: &[TopicPartition]) -> Answered {
        self.zookeeper.announce_isr_changes(ids).await
    }

    async fn alter_partitions(
        &self,
        changes: &[IsrChangeRequest],
    ) -> Result<Vec<ControllerAnswer>, String> {
        set_cause(None);
        let sender = (self.me, self.zookeeper.broker_epoch());
        alter_partition::send(&self.controller, sender, changes).await
    }

    async fn connect(&self, fetcher: &FetcherId) -> Result<BrokerConnection, ClientError> {
        let (me, settings) = (self.me, self.settings.current());
        let client_id = format!("broker-{me}-fetcher-{}", fetcher.index);
        let options =
            ConnectionOptions::new(client_id, settings.millis(keys::REPLICA_SOCKET_TIMEOUT_MS))
                .secured(self.dialer.clone())
                .between_brokers(InterBrokerVersion::of(&settings));
        let connection = Connection::open(&fetcher.address, &options).await?;
        Ok(BrokerConnection::new(me, connection, self.zookeeper.clone()))
    }
}

/// Syncs a log again and again on one thread, which it gives up if another log may need it.
async fn sync_while_awaited(log: Arc<Log>) {
    loop {
        let (log, _permit) = (log.clone(), threads::DISK_SYNCS.acquire().await);
        let is_awaited = spawn_blocking(move || {
            while log.sync_for_waiters() {
                if threads::DISK_SYNCS.available_permits() == 0 {
                    return true;
                }
            }
            false
        });
        // Blocking work is cancelled only when the broker is stopping.
        if !is_awaited.await.unwrap_or(false) {
            return;
        }
    }
}

/// Implements methods of [`ReplicaLog`] by calling the log's own methods of the same names.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
            Log::$name(self, $($argument),*)
        })*
    };
}

impl ReplicaLog for Log {
    type Batch = Checked;
    type Slice = FileSlice;
    type Records = Bytes;

    forward! {
        fn partition() -> &TopicPartition;
        fn offsets() -> Offsets;
        fn config() -> Arc<TopicConfig>;
        fn set_config(config: Arc<TopicConfig>);
        fn topic_id() -> Option<TopicId>;
        fn topic_incarnation() -> Option<TopicIncarnation>;
        fn set_topic_incarnation(incarnation: TopicIncarnation) -> Stored;
        fn is_writable() -> bool;
        fn is_in_doubt() -> bool;
        fn end_doubt();
        fn set_high_watermark(offset: Offset);
        fn raise_log_start(offset: Offset);
        fn begin_epoch(epoch: LeaderEpoch);
        fn latest_epoch() -> Option<LeaderEpoch>;
        fn epoch_at(offset: Offset) -> Option<LeaderEpoch>;
        fn end_offset_for_epoch(epoch: LeaderEpoch) -> Option<EpochEnd>;
        fn start_needed_for(records: &Bytes) -> Option<Offset>;
        fn truncate_fully_and_start_at(offset: Offset) -> Stored;
        fn request_flush();
        fn needs_sync() -> bool;
        fn sync() -> Stored;
    }

    fn truncate_all(truncations: &[(&Self, Truncation)]) -> Vec<Stored> {
        Log::truncate_all(truncations)
    }

    fn slice_bytes(slice: &FileSlice) -> usize {
        slice.len
    }

    fn record_bytes(records: &Bytes) -> usize {
        records.len()
    }

    fn append_as_leader(
        &self,
        epoch: LeaderEpoch,
        batches: &mut [Checked],
    ) -> Vec<Result<Appended, AppendError>> {
        Log::append_as_leader(self, epoch, clock::now_ms(), batches)
    }

    fn append_as_follower(&self, records: &Bytes) -> Result<(), AppendError> {
        Log::append_as_follower(self, records, clock::now_ms())
    }

    fn read_from_memory(&self, range: ReadRange) -> Result<Read, ReadError> {
        self.read(range.offset, range.max_bytes, range.up_to, range.at_least_one, false)
    }
}
