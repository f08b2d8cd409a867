//! A broker's disk: logs in memory, with the real leader epochs and producer state, in two
//! directories of which one can fail, and what a crash leaves of them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use zurau_broker::coordinator::Producer;
use zurau_broker::replication::platform::{ReadRange, ReplicaLog};
use zurau_storage::epochs::Epochs;
use zurau_storage::producers::Producers;
use zurau_storage::{AppendError, Appended, Offsets, Read, ReadError, StorageError, Truncation};
use zurau_wire::config::TopicConfig;
use zurau_wire::ids::{
    BrokerId, LeaderEpoch, Offset, ProducerEpoch, ProducerId, TopicId, TopicIncarnation,
    TopicPartition,
};
use zurau_wire::record::{BatchHeader, Compression, Magic, Marker, TimestampType};
use zurau_zk::Zxid;

use super::Sabotage;
use super::scheduler::{chance, pick, random};

/// Takes one offset, so that an offset is also an index.
#[derive(Clone, Debug)]
pub struct Batch {
    pub header: BatchHeader,
    pub content: Content,
    /// Of the topic to which a leader appended it.
    pub birth: Zxid,
    /// A bit for each broker that has ever stored it.
    pub copies: Cell<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// A client's record. That of a transaction holds the transaction's number.
    Value(u64),
    Marker(Marker),
    /// A coordinator's keys and values.
    Records(Vec<(Vec<u8>, Option<Vec<u8>>)>),
}

impl Batch {
    pub fn new(content: Content) -> Self {
        let header = BatchHeader {
            base_offset: Offset(0),
            last_offset: Offset(0),
            size: BatchHeader::SIZE,
            leader_epoch: LeaderEpoch::NONE,
            magic: Magic::V2,
            crc: 0,
            compression: Compression::None,
            timestamp_type: TimestampType::CreateTime,
            is_transactional: false,
            is_control: matches!(content, Content::Marker(_)),
            first_timestamp: 0,
            max_timestamp: 0,
            producer_id: ProducerId::NONE,
            producer_epoch: ProducerEpoch::NONE,
            base_sequence: -1,
            record_count: 1,
        };
        Self { header, content, birth: Zxid::NONE, copies: Cell::default() }
    }

    pub fn by(mut self, producer: Producer, sequence: i32) -> Self {
        let header = &mut self.header;
        (header.producer_id, header.producer_epoch) = (producer.id, producer.epoch);
        header.base_sequence = sequence;
        self
    }

    pub fn transactional(mut self) -> Self {
        self.header.is_transactional = true;
        self
    }

    pub fn producer(&self) -> Producer {
        Producer { id: self.header.producer_id, epoch: self.header.producer_epoch }
    }

    pub fn marker(&self) -> Option<Marker> {
        if let Content::Marker(marker) = self.content { Some(marker) } else { None }
    }
}

/// What a crash does to the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The page cache outlives the process.
    Nothing,
    Unsynced,
    Everything,
}

pub type Batches = Vec<Rc<Batch>>;
type Stored<T = ()> = Result<T, StorageError>;

/// What a broker's logs share.
pub struct DiskState {
    pub broker: BrokerId,
    pub sabotage: Option<Sabotage>,
    /// The partitions that the checks have to look at again.
    pub touched: Rc<RefCell<BTreeSet<TopicPartition>>>,
    /// Which of the two log directories has failed. A restart mends it.
    pub failed_directory: Cell<Option<bool>>,
}

/// A broker's two log directories.
pub struct Disk {
    pub state: Rc<DiskState>,
    logs: RefCell<BTreeMap<TopicPartition, Arc<Log>>>,
}

impl Disk {
    pub fn new(state: DiskState) -> Self {
        Self { state: Rc::new(state), logs: RefCell::default() }
    }

    /// Also if it is offline.
    pub fn get(&self, id: &TopicPartition) -> Option<Arc<Log>> {
        self.logs.borrow().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Log>> {
        self.logs.borrow().values().cloned().collect()
    }

    /// While a directory has failed, only a replica that is new is created, as by `LogManager`.
    pub fn get_or_create(
        &self,
        id: &TopicPartition,
        config: Arc<TopicConfig>,
        is_new: bool,
        birth: Zxid,
    ) -> Stored<Arc<Log>> {
        if let Some(log) = self.get(id) {
            return log.check_open().map(|()| log);
        }
        let directory = match self.state.failed_directory.get() {
            Some(_) if !is_new => return Err(StorageError::Offline("a directory".into())),
            Some(failed) => !failed,
            None => chance(50),
        };
        let (id, disk, config) = (id.clone(), self.state.clone(), config.into());
        let (topic_id, incarnation, is_removed, wants_flush, contents) = Default::default();
        let log = Log {
            id: id.clone(),
            disk,
            birth,
            directory,
            config,
            topic_id,
            incarnation,
            is_in_doubt: Cell::new(!is_new),
            is_removed,
            wants_flush,
            contents,
        };
        #[expect(
            clippy::arc_with_non_send_sync,
            reason = "the product's code holds logs in an Arc"
        )]
        Ok(self.logs.borrow_mut().entry(id).or_insert(Arc::new(log)).clone())
    }

    /// Returns whether there was such a log.
    pub fn remove(&self, id: &TopicPartition) -> Stored<bool> {
        let Some(log) = self.get(id) else { return Ok(false) };
        log.change(|_| log.is_removed.set(true))?;
        Ok(self.logs.borrow_mut().remove(id).is_some())
    }

    /// A log that `is_spared` loses nothing, though nobody can tell that after a power cut.
    pub fn crash(&self, loss: Loss, is_spared: impl Fn(&TopicPartition) -> bool) {
        self.state.failed_directory.set(None);
        for log in self.all() {
            let loses = loss != Loss::Nothing && !is_spared(&log.id);
            log.contents.borrow_mut().crash(loses);
            log.is_in_doubt.update(|earlier| earlier || loss != Loss::Nothing);
            if loses && loss == Loss::Everything {
                self.logs.borrow_mut().remove(&log.id);
            }
        }
    }
}

pub struct Log {
    id: TopicPartition,
    disk: Rc<DiskState>,
    /// Of the topic that had its name when it was created.
    pub birth: Zxid,
    directory: bool,
    config: RefCell<Arc<TopicConfig>>,
    pub topic_id: Cell<Option<TopicId>>,
    incarnation: Cell<Option<TopicIncarnation>>,
    pub is_in_doubt: Cell<bool>,
    is_removed: Cell<bool>,
    pub wants_flush: Cell<bool>,
    pub contents: RefCell<Contents>,
}

#[derive(Default)]
pub struct Contents {
    /// By offset, and `None` below the log start. Replicas share the very batch that the leader
    /// appended, so equal means identical.
    pub batches: Vec<Option<Rc<Batch>>>,
    log_start: Offset,
    pub high_watermark: Offset,
    epochs: Epochs,
    pub producers: Producers,
    synced: Offset,
    checkpointed_high_watermark: Offset,
}

impl Contents {
    pub fn end(&self) -> Offset {
        Offset(self.batches.len() as i64)
    }

    pub fn committed(&self) -> &[Option<Rc<Batch>>] {
        &self.batches[..self.high_watermark.0 as usize]
    }

    fn push(&mut self, batch: Rc<Batch>, broker: BrokerId) {
        batch.copies.set(batch.copies.get() | 1 << broker.0);
        self.epochs.note(&batch.header);
        self.producers.apply(&batch.header, batch.marker(), 0);
        self.batches.push(Some(batch));
    }

    fn set_high_watermark(&mut self, offset: Offset) {
        self.high_watermark = offset.clamp(self.log_start, self.end());
        self.producers.committed_up_to(self.high_watermark);
    }

    fn truncate(&mut self, offset: Offset) {
        let end = offset.min(self.end());
        self.epochs.drop_from(end);
        if end == self.end() {
            return;
        }
        self.batches.truncate(end.0 as usize);
        let Self { log_start, high_watermark, synced, checkpointed_high_watermark, .. } = self;
        for mark in [log_start, high_watermark, synced, checkpointed_high_watermark] {
            *mark = end.min(*mark);
        }
        self.replay();
    }

    fn crash(&mut self, loses_page_cache: bool) {
        if loses_page_cache {
            let kept = self.synced.max(self.log_start);
            self.truncate(Offset(random(kept.0 as u64..=self.end().0 as u64) as i64));
        } else if chance(50) {
            // The file of epochs lags, and no batch tells of an epoch that has none.
            self.epochs.drop_from(self.end());
        }
        self.high_watermark = self.checkpointed_high_watermark.max(self.log_start);
        self.replay();
    }

    fn replay(&mut self) {
        self.producers = Producers::default();
        for batch in self.batches.iter().flatten() {
            self.producers.apply(&batch.header, batch.marker(), 0);
        }
        self.producers.committed_up_to(self.high_watermark);
    }
}

impl Log {
    pub fn is_online(&self) -> bool {
        self.disk.failed_directory.get() != Some(self.directory)
    }

    fn check_open(&self) -> Stored {
        if !self.is_online() {
            return Err(StorageError::Offline("its directory".into()));
        }
        if self.is_removed.get() { Err(StorageError::Closed) } else { Ok(()) }
    }

    fn is_sabotaged(&self, sabotage: Sabotage) -> bool {
        self.disk.sabotage == Some(sabotage)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> Stored<T> {
        self.check_open()?;
        self.disk.touched.borrow_mut().insert(self.id.clone());
        Ok(change(&mut self.contents.borrow_mut()))
    }

    pub fn read(&self, range: ReadRange) -> Result<Read<Batches>, ReadError> {
        self.check_open()?;
        let (offsets, contents) = (self.offsets(), self.contents.borrow());
        if !(offsets.log_start..=offsets.log_end).contains(&range.offset) {
            return Err(ReadError::OutOfRange(offsets));
        }
        let visible = contents.batches[..range.up_to.of(&offsets).0 as usize].iter();
        let most = pick(&[1, 8, 64]).min(range.max_bytes).max(range.at_least_one.into());
        let batches: Batches =
            visible.skip(range.offset.0 as usize).take(most).flatten().cloned().collect();
        let slice = Some(batches).filter(|batches| !batches.is_empty());
        Ok(Read { offsets, slice, aborted: Vec::new(), ends_segment: false, leaves_more: false })
    }

    fn append(&self, epoch: LeaderEpoch, batch: &Batch) -> Result<Appended, AppendError> {
        self.check_open()?;
        let (mut batch, contents) = (batch.clone(), &mut *self.contents.borrow_mut());
        let is_sequenced = !(batch.header.is_control
            || self.id.topic.is_internal()
            || self.is_sabotaged(Sabotage::SequenceCheck));
        let original = contents.producers.check(&batch.header, batch.marker(), is_sequenced)?;
        let offset = original.map_or(contents.end(), |it| it.last_offset);
        if original.is_none() {
            let header = &mut batch.header;
            (header.base_offset, header.last_offset, header.leader_epoch) = (offset, offset, epoch);
            contents.push(Rc::new(batch), self.disk.broker);
        }
        Ok(Appended { first_offset: offset, last_offset: offset, log_append_time: None })
    }
}

impl ReplicaLog for Log {
    type Batch = Batch;
    type Slice = Batches;
    type Records = Batches;

    fn slice_bytes(slice: &Batches) -> usize {
        slice.len()
    }

    fn record_bytes(records: &Batches) -> usize {
        records.len()
    }

    fn partition(&self) -> &TopicPartition {
        &self.id
    }

    fn offsets(&self) -> Offsets {
        let it = self.contents.borrow();
        let Contents { log_start, high_watermark, .. } = *it;
        let last_stable = it.producers.first_unstable().unwrap_or(high_watermark);
        let last_stable = last_stable.clamp(log_start, high_watermark);
        Offsets { log_start, last_stable, high_watermark, log_end: it.end() }
    }

    fn config(&self) -> Arc<TopicConfig> {
        self.config.borrow().clone()
    }

    fn set_config(&self, config: Arc<TopicConfig>) {
        self.config.replace(config);
    }

    fn topic_id(&self) -> Option<TopicId> {
        self.topic_id.get()
    }

    fn topic_incarnation(&self) -> Option<TopicIncarnation> {
        self.incarnation.get()
    }

    fn set_topic_incarnation(&self, incarnation: TopicIncarnation) -> Stored {
        self.change(|_| self.incarnation.set(Some(incarnation)))
    }

    fn is_writable(&self) -> bool {
        self.check_open().is_ok()
    }

    fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.get() && !self.is_sabotaged(Sabotage::Doubt)
    }

    fn end_doubt(&self) {
        self.disk.touched.borrow_mut().insert(self.id.clone());
        self.is_in_doubt.set(false);
    }

    fn set_high_watermark(&self, offset: Offset) {
        self.disk.touched.borrow_mut().insert(self.id.clone());
        self.contents.borrow_mut().set_high_watermark(offset);
    }

    fn raise_log_start(&self, offset: Offset) {
        let it = &mut *self.contents.borrow_mut();
        it.log_start = offset.min(it.high_watermark).max(it.log_start);
        it.batches[..it.log_start.0 as usize].fill(None);
        it.epochs.drop_before(it.log_start);
    }

    fn begin_epoch(&self, epoch: LeaderEpoch) {
        let it = &mut *self.contents.borrow_mut();
        it.epochs.assign(epoch, it.end());
    }

    fn latest_epoch(&self) -> Option<LeaderEpoch> {
        let latest = self.contents.borrow().epochs.latest();
        latest.filter(|_| !self.is_sabotaged(Sabotage::TruncationByEpoch))
    }

    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.contents.borrow().epochs.at(offset)
    }

    fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        let it = self.contents.borrow();
        it.epochs.end_of(epoch, it.end())
    }

    fn append_as_leader(
        &self,
        epoch: LeaderEpoch,
        batches: &mut [Batch],
    ) -> Vec<Result<Appended, AppendError>> {
        let outcomes = batches.iter().map(|batch| self.append(epoch, batch)).collect();
        if self.is_sabotaged(Sabotage::HighWatermark) {
            self.set_high_watermark(self.offsets().log_end);
        }
        outcomes
    }

    /// A batch has one offset, so no log starts inside one.
    fn start_needed_for(&self, _: &Batches) -> Option<Offset> {
        None
    }

    fn append_as_follower(&self, records: &Batches) -> Result<(), AppendError> {
        let (expected, found) = (self.offsets().log_end, records[0].header.base_offset);
        if found != expected {
            return Err(AppendError::OutOfOrder { expected, found });
        }
        self.check_open()?;
        let contents = &mut *self.contents.borrow_mut();
        records.iter().for_each(|batch| contents.push(batch.clone(), self.disk.broker));
        Ok(())
    }

    fn read_from_memory(&self, range: ReadRange) -> Result<Read<Batches>, ReadError> {
        if chance(3) { Err(ReadError::WouldBlock) } else { self.read(range) }
    }

    fn truncate_all(truncations: &[(&Self, Truncation)]) -> Vec<Stored> {
        let truncate = |&(log, truncation): &(&Self, _)| match truncation {
            Truncation::To(offset) => log.change(|it| it.truncate(offset)),
            Truncation::StartOver(offset) => log.truncate_fully_and_start_at(offset),
        };
        truncations.iter().map(truncate).collect()
    }

    fn truncate_fully_and_start_at(&self, offset: Offset) -> Stored {
        self.change(|it| {
            let (batches, log_start, high_watermark) =
                (vec![None; offset.0 as usize], offset, offset);
            *it = Contents { batches, log_start, high_watermark, ..Contents::default() };
        })
    }

    fn request_flush(&self) {
        self.wants_flush.set(true);
    }

    /// `flush.messages` is not set.
    fn needs_sync(&self) -> bool {
        false
    }

    fn sync(&self) -> Stored {
        self.check_open()?;
        let it = &mut *self.contents.borrow_mut();
        (it.synced, it.checkpointed_high_watermark) = (it.end(), it.high_watermark);
        self.wants_flush.set(false);
        Ok(())
    }
}

impl std::fmt::Display for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let BatchHeader { base_offset, leader_epoch, producer_id, producer_epoch, .. } =
            self.header;
        write!(
            f,
            "offset {base_offset} in epoch {leader_epoch} by {producer_id}/{producer_epoch}, "
        )?;
        match &self.content {
            Content::Records(records) => write!(f, "{} records", records.len()),
            content => write!(f, "{content:?}"),
        }
    }
}
