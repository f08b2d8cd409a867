//! One of `log.dirs`: its checkpoint files, its clean-shutdown marker, and its state.
//!
//! - *Online* is the normal state.
//! - *Full* is entered only at the start, if the disk has no space. Logs are read, and retention
//!   and topic deletion remove files, but whatever needs space fails with `Full`. The directory
//!   becomes online once space is freed.
//! - *Offline* follows a disk error, and lasts until the next start. Running out of space counts as
//!   a disk error, unless the directory is already known to be full.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use itertools::Itertools;
use parking_lot::Mutex;
use zurau_wire::decision;
use zurau_wire::ids::{Offset, TopicPartition};

use super::context::LogContext;
use super::decisions::{Decision, SyncCause};
use super::error::{Result, StorageError, if_space};
use super::log::doubt::{forget_boot, store_doubts};
use super::{Log, checkpoint, disk};

pub const CLEAN_SHUTDOWN_FILE: &str = ".kafka_cleanshutdown";

/// In the order of [`CheckpointOffsets::as_array`].
const CHECKPOINT_FILES: [&str; 4] = [
    "recovery-point-offset-checkpoint",
    "replication-offset-checkpoint",
    "log-start-offset-checkpoint",
    "cleaner-offset-checkpoint",
];

/// The offsets of a log that are stored in its directory's checkpoint files.
#[derive(Clone, Copy, Debug, Default)]
pub struct CheckpointOffsets {
    pub recovery_point: Offset,
    pub high_watermark: Offset,
    pub log_start: Offset,
    /// The cleaner has been over everything below this.
    pub first_dirty: Offset,
}

impl CheckpointOffsets {
    /// What each checkpoint file says of the log. The last two leave out a 0, as Kafka's do.
    fn as_array(self) -> [Option<Offset>; 4] {
        let positive = |offset: Offset| (offset.0 > 0).then_some(offset);
        let Self { recovery_point, high_watermark, log_start, first_dirty } = self;
        [Some(recovery_point), Some(high_watermark), positive(log_start), positive(first_dirty)]
    }
}

/// A log directory has gone offline while the broker ran.
#[derive(Clone, Debug)]
pub struct DirFailure {
    pub cause: StorageError,
    /// No directory is left, so the broker can serve nothing.
    pub was_last: bool,
}

pub struct Directory {
    pub path: PathBuf,
    pub context: Arc<LogContext>,
    _lock: Option<File>,
    logs: Mutex<BTreeMap<TopicPartition, Weak<Log>>>,
    /// What the checkpoint files hold. Locked while they are written.
    checkpoints: Mutex<[BTreeMap<TopicPartition, Offset>; 4]>,
    offsets_changed: AtomicBool,
    /// The last file that [`Self::write_shared`] wrote.
    shared_file: Mutex<PathBuf>,
    offline: AtomicBool,
    full: AtomicBool,
}

impl Directory {
    pub fn new(path: PathBuf, lock: Option<File>, context: Arc<LogContext>) -> Arc<Self> {
        context.online_directories.fetch_add(1, SeqCst);
        Arc::new(Self {
            path,
            context,
            _lock: lock,
            logs: Mutex::default(),
            checkpoints: Mutex::default(),
            offsets_changed: AtomicBool::new(false),
            shared_file: Mutex::default(),
            offline: AtomicBool::new(false),
            full: AtomicBool::new(false),
        })
    }

    /// Reads the checkpoints, and says whether the last shutdown was clean. The marker goes first,
    /// so that a crash while the logs load is a crash like any other.
    pub fn open(&self) -> Result<bool> {
        let marker = self.path.join(CLEAN_SHUTDOWN_FILE);
        let clean = marker.exists();
        if clean {
            disk::remove(&marker)?;
            disk::sync(&self.path)?;
        }
        for (name, offsets) in CHECKPOINT_FILES.iter().zip(self.checkpoints.lock().iter_mut()) {
            *offsets = checkpoint::read_offsets(&self.path.join(name))?;
        }
        Ok(clean)
    }

    /// The last step of a start. Checkpoint entries of logs that are gone or were cut must not
    /// outlive the first append, so a directory that cannot rewrite them is full.
    pub fn finish_loading(&self) -> Result<()> {
        self.note_change();
        if if_space(self.checkpoint())?.is_none() || disk::is_full(&self.path)? {
            self.full.store(true, SeqCst);
            decision::record(&Decision::DirectoryFull { directory: self.path.clone() });
            // These logs cannot be flushed, but the batches that a crash left unsynced can be
            // synced.
            self.logs().iter().try_for_each(|log| log.sync_for(SyncCause::DirectoryFull))?;
        }
        Ok(())
    }

    /// Lets a full directory take writes again, if space has been freed. Blocks.
    pub fn resume_if_freed(&self) -> Result<()> {
        if self.is_full() && !disk::is_full(&self.path)? {
            self.checkpoint()?;
            self.full.store(false, SeqCst);
            decision::record(&Decision::DirectoryFreed { directory: self.path.clone() });
            self.logs().iter().for_each(|log| log.request_flush());
        }
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.full.load(SeqCst)
    }

    /// Precedes everything that needs space.
    pub fn check_writable(&self) -> Result<()> {
        self.check_online()?;
        if self.is_full() { Err(StorageError::Full(self.path.clone())) } else { Ok(()) }
    }

    /// The last step of a shutdown, once every log is closed and synced.
    pub fn mark_clean(&self) -> Result<()> {
        self.checkpoint()?;
        if !store_doubts(&self.path, &self.logs())? {
            return Ok(());
        }
        disk::create(&self.path.join(CLEAN_SHUTDOWN_FILE))?;
        disk::sync(&self.path)
    }

    pub fn add(&self, log: &Arc<Log>) {
        self.logs.lock().insert(log.partition().clone(), Arc::downgrade(log));
        self.note_change();
    }

    pub fn remove(&self, log: &Log) {
        let mut logs = self.logs.lock();
        if logs.get(log.partition()).is_some_and(|known| std::ptr::eq(known.as_ptr(), log)) {
            logs.remove(log.partition());
        }
        self.note_change();
    }

    /// The logs that lie here.
    pub fn current_logs(self: &Arc<Self>) -> Vec<Arc<Log>> {
        self.logs().into_iter().filter(|log| log.is_in(self)).collect()
    }

    /// Also includes a log that is in the last step of a move into or out of this directory.
    fn logs(&self) -> Vec<Arc<Log>> {
        self.logs.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// Writes a file that is the same for all logs of a topic. A link to the last such file takes
    /// no inode and no block, and leaves nothing more to sync. Blocks.
    pub fn write_shared(&self, path: PathBuf, bytes: &[u8]) -> Result<()> {
        let mut last = self.shared_file.lock();
        // The file may have other names, whose content must stay.
        disk::remove(&path)?;
        if disk::read(&last).is_ok_and(|held| held == bytes) && disk::link(&last, &path).is_ok() {
            return Ok(());
        }
        disk::write(&path, bytes).map(|()| *last = path)
    }

    pub fn log_count(&self) -> usize {
        self.logs.lock().len()
    }

    /// What a restart would read of this partition. Blocks.
    pub fn checkpointed(&self, partition: &TopicPartition) -> CheckpointOffsets {
        let checkpoints = self.checkpoints.lock();
        let [recovery_point, high_watermark, log_start, first_dirty] =
            checkpoints.each_ref().map(|file| file.get(partition).copied().unwrap_or_default());
        CheckpointOffsets { recovery_point, high_watermark, log_start, first_dirty }
    }

    /// Precedes the creation of a log, which must not inherit the checkpoints of a deleted one of
    /// its name. Blocks.
    pub fn forget_checkpointed(&self, partition: &TopicPartition) -> Result<()> {
        let offsets = self.checkpointed(partition).as_array();
        let is_blank = offsets.into_iter().flatten().all(|offset| offset == Offset(0));
        if is_blank { Ok(()) } else { self.checkpoint() }
    }

    /// Records that some log's [`CheckpointOffsets`] have changed. Until then, `checkpoint` does
    /// nothing.
    pub fn note_change(&self) {
        // Reading before writing keeps the threads that move high watermarks from contending for
        // this cache line.
        if !self.offsets_changed.load(SeqCst) {
            self.offsets_changed.store(true, SeqCst);
        }
    }

    /// Writes the checkpoint files that have changed. The caller must not hold a log's `state`
    /// lock. Blocks.
    pub fn checkpoint(&self) -> Result<()> {
        let mut checkpoints = self.checkpoints.lock();
        self.check_online()?;
        if !self.offsets_changed.swap(false, SeqCst) {
            return Ok(());
        }
        self.write_checkpoints(&mut checkpoints).map_err(|error| {
            self.note_change();
            self.unless_known_full(error)
        })
    }

    /// Turns "no space left" into `Full` if the directory is known to be full, so that the error
    /// does not take it offline.
    fn unless_known_full(&self, error: StorageError) -> StorageError {
        let is_expected = self.is_full() && error.is_out_of_space();
        if is_expected { StorageError::Full(self.path.clone()) } else { error }
    }

    fn write_checkpoints(&self, files: &mut [BTreeMap<TopicPartition, Offset>; 4]) -> Result<()> {
        let logs = self.logs();
        let checkpoint_offsets = logs
            .iter()
            .map(|log| (log.partition(), log.checkpoint_offsets().as_array()))
            .collect_vec();
        let mut replaced = Vec::new();
        for (file, name) in CHECKPOINT_FILES.iter().enumerate() {
            let offsets = checkpoint_offsets.iter().filter_map(|&(log, checkpoint_offsets)| {
                Some((log.clone(), checkpoint_offsets[file]?))
            });
            let offsets: BTreeMap<_, _> = offsets.collect();
            if offsets != files[file] {
                let lines = offsets.iter().map(|(TopicPartition { topic, partition }, offset)| {
                    fmt::from_fn(move |f| write!(f, "{topic} {partition} {offset}"))
                });
                disk::replace(&self.path.join(name), checkpoint::format(lines).as_bytes())?;
                replaced.push((file, offsets));
            }
        }
        if !replaced.is_empty() {
            disk::sync(&self.path)?;
        }
        replaced.into_iter().for_each(|(file, offsets)| files[file] = offsets);
        Ok(())
    }

    pub fn is_online(&self) -> bool {
        !self.offline.load(SeqCst)
    }

    pub fn check_online(&self) -> Result<()> {
        if self.is_online() { Ok(()) } else { Err(StorageError::Offline(self.path.clone())) }
    }

    /// Passes `result` on, and takes the directory offline if it shows that the disk has failed.
    /// This is for steps whose failure leaves the files consistent with memory.
    pub fn offline_on_disk_error<T>(self: &Arc<Self>, result: Result<T>) -> Result<T> {
        let result = result.map_err(|error| self.unless_known_full(error));
        if result.as_ref().is_err_and(StorageError::is_disk_failure) {
            self.offline_on_any_error(result)
        } else {
            result
        }
    }

    /// Passes `result` on, and takes the directory offline after any I/O error or damage. This is
    /// for steps whose failure can leave the files different from memory, which only the recovery
    /// at a restart puts right.
    pub fn offline_on_any_error<T>(self: &Arc<Self>, result: Result<T>) -> Result<T> {
        if let Err(cause @ (StorageError::Disk { .. } | StorageError::Damaged(_))) = &result
            && let Some(was_last) = self.go_offline(cause)
        {
            // The report takes locks that the caller may hold, so it runs on a thread of its own.
            let (directory, cause) = (self.clone(), cause.clone());
            std::thread::spawn(move || directory.report_failure(cause, was_last));
        }
        result
    }

    /// Says whether it was the last directory online. `None` if it was offline already.
    pub fn go_offline(&self, cause: &StorageError) -> Option<bool> {
        if self.offline.swap(true, SeqCst) {
            return None;
        }
        let (directory, cause) = (self.path.clone(), cause.to_string());
        decision::record(&Decision::DirectoryOffline { directory, cause });
        Some(self.context.online_directories.fetch_sub(1, SeqCst) == 1)
    }

    fn report_failure(self: Arc<Self>, cause: StorageError, was_last: bool) {
        // The kernel may drop the pages that it failed to write.
        let _ = forget_boot(&self.path);
        (self.context.on_failure)(DirFailure { cause, was_last });
        self.current_logs().iter().for_each(|log| log.close());
    }
}
