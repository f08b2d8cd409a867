//! The log of one partition: its state and its locks.
//!
//! - `write.rs` appends, rolls and flushes.
//! - `truncation.rs` removes a follower's last records.
//! - `read.rs` finds batches by offset or by time.
//! - `recovery.rs` opens a log at the start, and repairs it after a crash.
//! - `cleanup.rs` applies retention, and is the log's side of compaction.
//! - `doubt.rs` tells whether a log may have lost records.
//! - `check.rs` finds damage, and `repair.rs` replaces it by another replica's batches.
//! - `set_aside.rs` keeps the committed records that a truncation removes.
//! - `future.rs` moves a log to another directory.
//! - `summary.rs` tells the metrics about it.
//!
//! A log is open until it is deleted or set aside, its directory fails, or the broker stops. After
//! that its reads and writes fail. Everything below the recovery point is durable, and the
//! checkpointed recovery point is never above the one in memory once a truncation has begun to
//! change files.

mod check;
mod cleanup;
pub(super) mod doubt;
mod future;
mod read;
mod recovery;
mod repair;
mod set_aside;
mod summary;
pub mod topic_id;
mod truncation;
mod write;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use zurau_wire::config::{MessageFormat, TopicConfig};
use zurau_wire::ids::{
    LeaderEpoch, Offset, ProducerEpoch, ProducerId, TopicIncarnation, TopicPartition,
};
use zurau_wire::record::{BatchHeader, Marker};

use self::cleanup::Compaction;
use self::read::Tail;
use self::write::{SegmentAge, Unflushed};
use crate::context::LogContext;
use crate::directory::{CheckpointOffsets, Directory};
use crate::disk;
use crate::epochs::Epochs;
use crate::error::{Result, StorageError, if_space};
use crate::names::{FileKind, INCARNATION_FILE, Stage};
use crate::producers::{ActiveProducer, Producers, TransactionStatus};
use crate::segment::{self, Segment};

pub(super) use self::cleanup::{Cleanable, CompactionDue, PassResult};
pub(super) use self::future::FutureLog;
pub use self::read::{FileSlice, Read, UpTo};
pub use self::repair::Repair;
pub use self::truncation::Truncation;
pub use self::write::Appended;
pub(super) use self::write::flush_all;

/// A log's offsets at one moment: `log_start <= last_stable <= high_watermark <= log_end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offsets {
    pub log_start: Offset,
    pub last_stable: Offset,
    pub high_watermark: Offset,
    pub log_end: Offset,
}

/// The locks are taken in the order of their fields.
pub struct Log {
    partition: TopicPartition,
    context: Arc<LogContext>,
    this: Weak<Log>,
    /// Held while files are synced, truncated, renamed or removed, so a sync never overlaps a
    /// truncation. Appends, and reads that are answered from memory, never take it.
    maintenance: Mutex<()>,
    /// Held by an append, and by a truncation, roll or move that must not overlap with one.
    writer: Mutex<()>,
    /// Never held across a sync or a read from disk.
    state: Mutex<State>,
}

struct State {
    log_dir: Arc<Directory>,
    config: Arc<TopicConfig>,
    contents: Contents,
    /// What readers see as the end. `contents` runs ahead of it during an append.
    log_end: Offset,
    log_start: Offset,
    high_watermark: Offset,
    /// Below it the batches, their indexes, the epochs and a snapshot are all synced.
    recovery_point: Offset,
    compaction: Compaction,
    unflushed: Unflushed,
    segment_age: SegmentAge,
    tail: Tail,
    /// What the folder's file says, if that is known without reading it.
    incarnation: Option<Option<TopicIncarnation>>,
    is_in_doubt: bool,
    closed: bool,
}

impl State {
    fn offsets(&self) -> Offsets {
        let Self { log_start, high_watermark, log_end, .. } = *self;
        let unstable = self.contents.producers.first_unstable().unwrap_or(high_watermark);
        let last_stable = unstable.clamp(log_start, high_watermark);
        Offsets { log_start, last_stable, high_watermark, log_end }
    }

    fn set_high_watermark(&mut self, offset: Offset) {
        let before = self.high_watermark;
        self.high_watermark = offset.clamp(self.log_start, self.log_end);
        if self.high_watermark < before
            && self.contents.producers.has_marker_from(self.high_watermark)
        {
            self.compaction.wait_for(before);
        }
        self.contents.producers.committed_up_to(self.high_watermark);
        self.log_dir.note_change();
    }

    fn check_open(&self) -> Result<()> {
        self.log_dir.check_online()?;
        if self.closed { Err(StorageError::Closed) } else { Ok(()) }
    }
}

impl Log {
    /// Makes an empty log. Nothing is synced until the first flush.
    pub(super) fn create(
        log_dir: &Arc<Directory>,
        partition: TopicPartition,
        config: Arc<TopicConfig>,
        is_in_doubt: bool,
    ) -> Result<Arc<Self>> {
        let path = log_dir.path.join(partition.to_string());
        disk::create_directory(&path)?;
        let mut contents = Contents::new(path.clone());
        // The doubt comes first, because a folder without a segment is in doubt by itself.
        let doubt = is_in_doubt.then(|| disk::create(&path.join(doubt::DOUBT_FILE))).transpose();
        // A start on a full disk could not complete a folder that has no segment.
        let started = doubt.and_then(|_| contents.start_segment(Offset(0)));
        started.inspect_err(|_| _ = disk::remove_directory(&path))?;
        let offsets = CheckpointOffsets::default();
        let log = Self::new(log_dir, partition, config, contents, offsets, None, is_in_doubt);
        log.state.lock().incarnation = Some(None);
        Ok(log)
    }

    fn new(
        log_dir: &Arc<Directory>,
        partition: TopicPartition,
        config: Arc<TopicConfig>,
        contents: Contents,
        checkpoint_offsets: CheckpointOffsets,
        first_timestamp: Option<i64>,
        is_in_doubt: bool,
    ) -> Arc<Self> {
        let mut state = State {
            log_dir: log_dir.clone(),
            config,
            log_end: contents.end,
            log_start: checkpoint_offsets.log_start,
            high_watermark: checkpoint_offsets.log_start,
            recovery_point: checkpoint_offsets.recovery_point,
            compaction: Compaction::new(checkpoint_offsets.first_dirty, contents.end),
            unflushed: Unflushed::new(checkpoint_offsets.recovery_point, contents.names_unsynced),
            segment_age: SegmentAge::new(first_timestamp),
            tail: Tail::new(contents.end, contents.active().size),
            contents,
            incarnation: None,
            is_in_doubt,
            closed: false,
        };
        state.set_high_watermark(checkpoint_offsets.high_watermark);
        let log = Arc::new_cyclic(|this| Self {
            partition,
            context: log_dir.context.clone(),
            this: this.clone(),
            maintenance: Mutex::new(()),
            writer: Mutex::new(()),
            state: Mutex::new(state),
        });
        log_dir.add(&log);
        log
    }

    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    pub fn offsets(&self) -> Offsets {
        self.state.lock().offsets()
    }

    /// Moves the high watermark, up or down, within the log's range.
    pub fn set_high_watermark(&self, offset: Offset) {
        self.state.lock().set_high_watermark(offset);
    }

    pub fn config(&self) -> Arc<TopicConfig> {
        self.state.lock().config.clone()
    }

    pub fn set_config(&self, config: Arc<TopicConfig>) {
        let mut state = self.state.lock();
        let sooner = config.flush_ms < state.config.flush_ms;
        state.config = config;
        if sooner {
            self.schedule_flush(&state);
        }
    }

    /// The bytes in the `.log` files.
    pub fn size(&self) -> u64 {
        self.state.lock().contents.size()
    }

    /// Each producer that has a transaction open, with its first offset, oldest first.
    pub fn open_transactions(&self) -> Vec<(ProducerId, Offset)> {
        let mut open: Vec<_> = self.state.lock().contents.producers.open_transactions().collect();
        open.sort_by_key(|&(_, first_offset)| first_offset);
        open
    }

    /// In the order of their ids.
    pub fn active_producers(&self) -> Vec<ActiveProducer> {
        let mut active: Vec<_> = self.state.lock().contents.producers.active().collect();
        active.sort_by_key(|producer| producer.id);
        active
    }

    pub fn producer_has_passed(&self, id: ProducerId, epoch: ProducerEpoch, sequence: i32) -> bool {
        self.state.lock().contents.producers.has_passed(id, epoch, sequence)
    }

    pub fn transaction_status(&self, id: ProducerId, epoch: ProducerEpoch) -> TransactionStatus {
        let contents = &self.state.lock().contents;
        contents.producers.transaction_status(id, epoch, contents.epochs.latest())
    }

    /// Notes that this replica leads from the log's end on. No file is touched.
    pub fn begin_epoch(&self, epoch: LeaderEpoch) {
        let mut state = self.state.lock();
        let (log_end, format) = (state.log_end, state.config.message_format);
        // Older formats store no epoch, so followers could not learn it.
        if format == MessageFormat::V2 {
            state.contents.epochs.assign(epoch, log_end);
        }
    }

    pub fn latest_epoch(&self) -> Option<LeaderEpoch> {
        self.state.lock().contents.epochs.latest()
    }

    /// The epoch under which `offset` was written, or will be.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.state.lock().contents.epochs.at(offset)
    }

    /// The answer to OffsetForLeaderEpoch: the latest epoch up to `epoch`, and where it ends.
    pub fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        let state = self.state.lock();
        state.contents.epochs.end_of(epoch, state.log_end)
    }

    /// Makes the log start offset durable, with the other checkpoints of its directory. Blocks.
    pub fn checkpoint(&self) -> Result<()> {
        let log_dir = self.log_dir();
        log_dir.offline_on_disk_error(log_dir.checkpoint())
    }

    pub(super) fn checkpoint_offsets(&self) -> CheckpointOffsets {
        let state = self.state.lock();
        let State { recovery_point, high_watermark, log_start, .. } = *state;
        CheckpointOffsets {
            recovery_point,
            high_watermark,
            log_start,
            first_dirty: state.compaction.first_dirty,
        }
    }

    pub(super) fn log_dir(&self) -> Arc<Directory> {
        self.state.lock().log_dir.clone()
    }

    pub(super) fn context(&self) -> &LogContext {
        &self.context
    }

    /// How long files that are no longer part of the log stay on disk.
    pub(super) fn delete_delay(&self) -> Duration {
        if self.log_dir().is_full() {
            return Duration::ZERO;
        }
        Duration::from_millis(self.config().file_delete_delay_ms as u64)
    }

    pub(super) fn is_in(&self, directory: &Arc<Directory>) -> bool {
        Arc::ptr_eq(&self.state.lock().log_dir, directory)
    }

    /// Refuses all further use, and lets go of the files without syncing them. Blocks.
    pub(super) fn close(&self) {
        let _maintenance = self.maintenance.lock();
        let mut state = self.state.lock();
        state.closed = true;
        state.contents.segments.iter().for_each(Segment::retire);
        let unflushed = state.unflushed.bytes;
        self.forget_unflushed(&mut state, unflushed);
    }

    /// Closes the log, renames its folder and returns the new path. Blocks.
    ///
    /// A full directory may have no room for the new name. It then stays online, and the call can
    /// be repeated. The log stays closed, so that a new topic of the same name never gets its
    /// records.
    pub(super) fn close_and_rename(&self, name: &str) -> Result<PathBuf> {
        self.close();
        let (log_dir, path) = (self.log_dir(), self.state.lock().contents.path.clone());
        log_dir.check_online()?;
        let renamed = log_dir.path.join(name);
        log_dir.offline_on_disk_error(disk::rename(&path, &renamed))?;
        Ok(renamed)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    fn open_state(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        state.check_open()?;
        Ok(state)
    }

    /// Locks the state for a change that needs disk space. Fails if the directory is full.
    fn writable_state(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.open_state()?;
        state.log_dir.check_writable()?;
        Ok(state)
    }

    /// False if the log is closed, or its directory is full or offline.
    pub fn is_writable(&self) -> bool {
        self.writable_state().is_ok()
    }

    /// Passes `result` on. Damaged bytes have their segment checked, and a disk error takes the
    /// directory offline.
    pub(super) fn report_error<T>(&self, result: Result<T>) -> Result<T> {
        let Err(error) = &result else { return result };
        let state = self.state.lock();
        if let StorageError::Damaged(damage) = error {
            self.suspect(&state, damage);
        }
        state.log_dir.offline_on_disk_error(result)
    }
}

impl Log {
    /// Which topic the log belongs to, among all that have had its name. The file that says so lies
    /// in the log's folder, so it goes with the log when a Java broker deletes that. A log without
    /// the file is taken for the topic that has its name when it is next used. Blocks.
    pub fn topic_incarnation(&self) -> Option<TopicIncarnation> {
        let state = self.state.lock();
        if let Some(known) = state.incarnation {
            return known;
        }
        let file = state.contents.path.join(INCARNATION_FILE);
        drop(state);
        let found = serde_json::from_slice(&disk::read(&file).ok()?).ok()?;
        *self.state.lock().incarnation.get_or_insert(Some(found))
    }

    /// The file is not synced, so that creating many partitions stays fast. Blocks.
    pub fn set_topic_incarnation(&self, incarnation: TopicIncarnation) -> Result<()> {
        if self.topic_incarnation() == Some(incarnation) {
            return Ok(());
        }
        let _maintenance = self.maintenance.lock();
        let file = self.open_state()?.contents.path.join(INCARNATION_FILE);
        let text = serde_json::to_vec(&incarnation).expect("it holds only numbers");
        let written = if_space(self.log_dir().write_shared(file, &text));
        self.state.lock().incarnation =
            matches!(written, Ok(Some(()))).then_some(Some(incarnation));
        self.report_error(written.map(drop))
    }
}

pub struct Contents {
    pub path: PathBuf,
    /// Sorted by base offset, and never empty once loaded. Only the last one, the active segment,
    /// grows.
    pub segments: VecDeque<Segment>,
    /// The base of each segment that lists aborted transactions, and perhaps of others.
    pub bases_with_aborts: BTreeSet<Offset>,
    pub end: Offset,
    pub epochs: Epochs,
    pub producers: Producers,
    /// The offsets of the `.snapshot` files.
    pub snapshots: BTreeSet<Offset>,
    /// The offsets of the `.unsynced` files.
    pub unsynced_rolls: BTreeSet<Offset>,
    /// A file has come or gone since the directory was last synced.
    pub names_unsynced: bool,
}

impl Contents {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            segments: VecDeque::with_capacity(1),
            bases_with_aborts: BTreeSet::new(),
            end: Offset(0),
            epochs: Epochs::default(),
            producers: Producers::default(),
            snapshots: BTreeSet::new(),
            unsynced_rolls: BTreeSet::new(),
            names_unsynced: true,
        }
    }

    pub fn active(&self) -> &Segment {
        self.segments.back().expect("a log has a segment")
    }

    pub fn active_mut(&mut self) -> &mut Segment {
        self.segments.back_mut().expect("a log has a segment")
    }

    /// Puts `segment` in place of the segments with these numbers.
    pub fn replace(&mut self, numbers: Range<usize>, segment: Segment) {
        for old in self.segments.drain(numbers.start + 1..numbers.end) {
            self.bases_with_aborts.remove(&old.base);
        }
        self.note_aborts_of(&segment);
        self.segments[numbers.start] = segment;
    }

    pub fn push(&mut self, segment: Segment) {
        self.note_aborts_of(&segment);
        self.segments.push_back(segment);
    }

    /// Goes by the size, because after a crash an index can end in zeros that hide its entries.
    fn note_aborts_of(&mut self, segment: &Segment) {
        self.bases_with_aborts.extend((segment.aborts.size() > 0).then_some(segment.base));
    }

    pub fn size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }

    /// The number of the last segment whose base is at or below `offset`, or else 0.
    pub fn floor(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.base <= offset).saturating_sub(1)
    }

    /// The first segment whose base is above `offset`.
    pub fn after(&self, offset: Offset) -> Option<&Segment> {
        self.segments.get(self.segments.partition_point(|segment| segment.base <= offset))
    }

    /// The offset at which the segment with this number ends.
    pub fn end_of(&self, number: usize) -> Offset {
        self.segments.get(number + 1).map_or(self.end, |next| next.base)
    }

    /// Updates the epochs, the producer state and the indexes for the next batch of the active
    /// segment. Both appends and recovery call this. It writes nothing.
    pub fn note(
        &mut self,
        batch: &BatchHeader,
        marker: Option<Marker>,
        interval: u64,
        now_ms: i64,
    ) {
        self.epochs.note(batch);
        let aborted = self.producers.apply(batch, marker, now_ms);
        let active = self.active_mut();
        active.note(batch, interval);
        if let Some(aborted) = aborted {
            active.aborts.push(aborted);
            let base = active.base;
            self.bases_with_aborts.insert(base);
        }
        self.end = batch.next_offset();
    }

    /// Finishes the active segment, and writes the snapshot from which the next one, at `base`,
    /// can be replayed. Recovery and retention must do this on a full disk too. The index entries
    /// then wait in memory for the next flush, and a replay starts from an earlier snapshot.
    pub fn seal(&mut self, base: Offset) -> Result<()> {
        if_space(self.active_mut().seal())?;
        if !self.snapshots.contains(&base) {
            let path = FileKind::Snapshot.path(&self.path, base);
            match if_space(disk::write(&path, &self.producers.snapshot()))? {
                Some(()) => _ = self.snapshots.insert(base),
                None => disk::remove(&path)?,
            }
        }
        Ok(())
    }

    pub fn roll(&mut self, base: Offset) -> Result<()> {
        self.seal(base)?;
        if base == self.end && !self.unsynced_rolls.contains(&base) {
            match if_space(disk::create(&FileKind::Unsynced.path(&self.path, base)))? {
                Some(_) => _ = self.unsynced_rolls.insert(base),
                // Without the file that says otherwise, recovery takes the segment for synced.
                None => disk::sync(self.active().file.path())?,
            }
        }
        self.start_segment(base)
    }

    pub fn start_segment(&mut self, base: Offset) -> Result<()> {
        self.push(Segment::create(&self.path, base, Stage::Live)?);
        (self.end, self.names_unsynced) = (base, true);
        Ok(())
    }

    /// Removes the `.snapshot` and `.unsynced` files whose offset is above `end`.
    pub fn remove_offset_files_above(&mut self, end: Offset) -> Result<()> {
        let offset_files = [
            (FileKind::Snapshot, &mut self.snapshots),
            (FileKind::Unsynced, &mut self.unsynced_rolls),
        ];
        for (kind, offsets) in offset_files {
            for offset in offsets.split_off(&end.next()) {
                disk::remove(&kind.path(&self.path, offset))?;
            }
        }
        Ok(())
    }

    /// Removes the segments that start at `offset` or later. The newest goes first, so that a
    /// crash leaves no hole.
    pub fn remove_segments_from(&mut self, offset: Offset) -> Result<()> {
        while let Some(last) = self.segments.pop_back_if(|last| last.base >= offset) {
            last.retire();
            segment::remove_files(&self.path, last.base, Stage::Live)?;
        }
        Ok(())
    }
}
