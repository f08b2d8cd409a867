//! The log of one partition: its state and its locks. Each operation has a file of its own.

mod append;
mod compaction;
mod contents;
mod flush;
mod incarnation;
mod load;
mod read;
mod relocate;
mod repair;
mod retention;
mod search;
mod tail;
mod tidy;
mod truncate;

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use zurau_wire::config::{MessageFormat, TopicConfig};
use zurau_wire::decision;
use zurau_wire::ids::{LeaderEpoch, Offset, ProducerId, TopicPartition};

pub use self::append::Appended;
use self::append::Rolling;
use self::compaction::Compaction;
pub(super) use self::compaction::{Cleanable, PassResult, Survey};
use self::contents::Contents;
use self::flush::Backlog;
pub(super) use self::flush::flush_all;
pub use self::read::{FileSlice, Read, UpTo};
pub(super) use self::relocate::Relocation;
use self::tail::Tail;
use super::decisions::Decision;
use super::directory::{Directory, Marks};
use super::disk;
use super::error::{Damage, Result, StorageError};
use super::manager::Services;
use super::segment::Segment;

/// One snapshot of a log's offsets. None is above the one that follows it.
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
    services: Arc<Services>,
    this: Weak<Log>,
    /// Held by whoever syncs, cuts, renames or removes files, for as long as that takes. So no
    /// sync is ever in flight across a truncation. Appends and warm reads never take it.
    maintenance: Mutex<()>,
    /// Held by an append, and by the maintenance that must not meet one.
    writer: Mutex<()>,
    /// Never held across a sync or a read from disk.
    state: Mutex<State>,
}

struct State {
    home: Arc<Directory>,
    config: Arc<TopicConfig>,
    contents: Contents,
    /// What readers see as the end. `contents` runs ahead of it during an append.
    log_end: Offset,
    log_start: Offset,
    high_watermark: Offset,
    /// Below it the batches, their indexes, the epochs and a snapshot are all synced.
    recovery_point: Offset,
    compaction: Compaction,
    backlog: Backlog,
    rolling: Rolling,
    tail: Tail,
    reported_damage: Option<Damage>,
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
        self.high_watermark = offset.clamp(self.log_start, self.log_end);
        self.contents.producers.committed_up_to(self.high_watermark);
        self.home.note_change();
    }

    fn check_open(&self) -> Result<()> {
        self.home.check_online()?;
        if self.closed { Err(StorageError::Closed) } else { Ok(()) }
    }
}

impl Log {
    /// Makes an empty log. Nothing is synced until the first flush.
    pub(super) fn create(
        home: &Arc<Directory>,
        partition: TopicPartition,
        config: Arc<TopicConfig>,
    ) -> Result<Arc<Self>> {
        let path = home.path.join(partition.to_string());
        disk::create_directory(&path)?;
        let mut contents = Contents::new(path.clone());
        // A start on a full disk could not complete a folder that has no segment.
        contents.start_segment(Offset(0)).inspect_err(|_| _ = disk::remove_directory(&path))?;
        Ok(Self::new(home, partition, config, contents, Marks::default(), None))
    }

    fn new(
        home: &Arc<Directory>,
        partition: TopicPartition,
        config: Arc<TopicConfig>,
        contents: Contents,
        marks: Marks,
        first_timestamp: Option<i64>,
    ) -> Arc<Self> {
        let mut state = State {
            home: home.clone(),
            config,
            log_end: contents.end,
            log_start: marks.log_start,
            high_watermark: marks.log_start,
            recovery_point: marks.recovery_point,
            compaction: Compaction::new(marks.first_dirty, contents.end),
            backlog: Backlog::new(marks.recovery_point, contents.names_unsynced),
            rolling: Rolling::new(first_timestamp),
            tail: Tail::new(contents.end, contents.active().size),
            contents,
            reported_damage: None,
            closed: false,
        };
        state.set_high_watermark(marks.high_watermark);
        let log = Arc::new_cyclic(|this| Self {
            partition,
            services: home.services.clone(),
            this: this.clone(),
            maintenance: Mutex::new(()),
            writer: Mutex::new(()),
            state: Mutex::new(state),
        });
        home.add(&log);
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
        let home = self.home();
        home.watch(home.checkpoint())
    }

    pub(super) fn marks(&self) -> Marks {
        let state = self.state.lock();
        let State { recovery_point, high_watermark, log_start, .. } = *state;
        Marks {
            recovery_point,
            high_watermark,
            log_start,
            first_dirty: state.compaction.first_dirty,
        }
    }

    pub(super) fn home(&self) -> Arc<Directory> {
        self.state.lock().home.clone()
    }

    pub(super) fn services(&self) -> &Services {
        &self.services
    }

    /// How long files that are no longer part of the log stay on disk.
    pub(super) fn delete_delay(&self) -> Duration {
        if self.home().is_full() {
            return Duration::ZERO;
        }
        Duration::from_millis(self.config().file_delete_delay_ms as u64)
    }

    pub(super) fn lies_in(&self, directory: &Arc<Directory>) -> bool {
        Arc::ptr_eq(&self.state.lock().home, directory)
    }

    /// Refuses all further use, and lets go of the files without syncing them. Blocks.
    pub(super) fn close(&self) {
        let _maintenance = self.maintenance.lock();
        let mut state = self.state.lock();
        state.closed = true;
        state.contents.segments.iter().for_each(Segment::retire);
        let unflushed = state.backlog.bytes;
        self.forget_unflushed(&mut state, unflushed);
    }

    /// Closes the log and gives its folder another name. Returns the new path. Blocks.
    pub(super) fn close_and_rename(&self, name: &str) -> Result<PathBuf> {
        self.close();
        let (home, path) = (self.home(), self.state.lock().contents.path.clone());
        home.check_online()?;
        let renamed = home.path.join(name);
        home.fence(disk::rename(&path, &renamed))?;
        Ok(renamed)
    }

    fn open_state(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        state.check_open()?;
        Ok(state)
    }

    /// The state, for a change that needs space.
    fn writable_state(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.open_state()?;
        state.home.check_writable()?;
        Ok(state)
    }

    /// Acts on what a read has met: reports damage, once, and takes a failed disk offline.
    pub(super) fn watch<T>(&self, result: Result<T>) -> Result<T> {
        let Err(error) = &result else { return result };
        let mut state = self.state.lock();
        if let StorageError::Damaged(damage) = error
            && state.reported_damage.replace(damage.clone()).as_ref() != Some(damage)
        {
            decision::record(&Decision::DamageFound { damage: damage.clone() });
        }
        state.home.watch(result)
    }
}
