//! What all logs of a broker share: the settings, and the queues of flushes and of file removals.
//! The threads of the `LogManager` work through those queues.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use zurau_wire::config::{LiveSettings, Settings, keys};
use zurau_wire::histogram::Histogram;
use zurau_wire::ids::{Offset, TopicPartition};

use crate::decisions::SyncCause;
use crate::directory::{DirFailure, Directory};
use crate::names::Stage;
use crate::resources::memory;
use crate::scheduler::{DelayQueue, StopSignal};
use crate::{Log, disk, segment};

pub struct LogContext {
    pub settings: Arc<LiveSettings>,
    pub flusher: Flusher,
    pub stop: StopSignal,
    pub online_directories: AtomicUsize,
    pub on_failure: Box<dyn Fn(DirFailure) + Send + Sync>,
    pub is_under_replicated: OnceLock<PartitionTest>,
    pub removals: DelayQueue<Removal>,
    /// Wakes whoever repairs damage, if anybody does.
    pub on_damage: OnceLock<Arc<Notify>>,
}

type PartitionTest = Box<dyn Fn(&TopicPartition) -> bool + Send + Sync>;

/// A `-delete` folder, or the `.deleted` files of one segment in a folder.
pub struct Removal {
    log_dir: Weak<Directory>,
    folder: PathBuf,
    segment: Option<Offset>,
}

impl LogContext {
    pub fn new(
        settings: Arc<LiveSettings>,
        on_failure: Box<dyn Fn(DirFailure) + Send + Sync>,
    ) -> Self {
        Self {
            flusher: Flusher::new(&settings.current()),
            settings,
            stop: StopSignal::default(),
            online_directories: AtomicUsize::new(0),
            on_failure,
            is_under_replicated: OnceLock::new(),
            removals: DelayQueue::default(),
            on_damage: OnceLock::new(),
        }
    }

    pub fn announce_damage(&self) {
        if let Some(repairer) = self.on_damage.get() {
            repairer.notify_one();
        }
    }

    /// Whether compaction must keep tombstones and transaction markers, however old they are. A
    /// replica that is away may hold the records that they cancel. If it never got them, it would
    /// serve a deleted key or an aborted record when it next leads.
    pub fn keeps_tombstones(&self, partition: &TopicPartition) -> bool {
        self.is_under_replicated.get().is_some_and(|test| test(partition))
    }

    pub fn remove_segment_later(
        &self,
        delay: Duration,
        log_dir: &Arc<Directory>,
        folder: &Path,
        base: Offset,
    ) {
        let (log_dir, folder) = (Arc::downgrade(log_dir), folder.to_owned());
        self.removals.add(delay, Removal { log_dir, folder, segment: Some(base) });
    }

    pub fn remove_folder_later(&self, delay: Duration, log_dir: &Arc<Directory>, folder: PathBuf) {
        self.removals
            .add(delay, Removal { log_dir: Arc::downgrade(log_dir), folder, segment: None });
    }

    pub fn run_removals(&self) {
        let due = std::iter::from_fn(|| self.removals.take_due()).flatten();
        for Removal { log_dir, folder, segment } in due.take_while(|_| !self.stop.is_signalled()) {
            if let Some(log_dir) = log_dir.upgrade().filter(|log_dir| log_dir.is_online()) {
                let _ = log_dir.offline_on_disk_error(match segment {
                    Some(base) => segment::remove_files(&folder, base, Stage::Deleted),
                    None => disk::remove_directory(&folder),
                });
            }
        }
    }
}

pub struct Flusher {
    pub tasks: DelayQueue<Task>,
    unflushed_bytes: AtomicU64,
    pub max_bytes: u64,
    pub longest_wait: Duration,
    /// Of every sync of logs, whichever thread makes it.
    pub durations: Histogram,
}

pub enum Task {
    /// Skipped if the log has been flushed since it became dirty at `since`.
    Flush { log: Weak<Log>, since: Instant, cause: SyncCause },
    /// Only wakes the thread, which then checks the total of unflushed bytes and writes any
    /// checkpoint that is due.
    Wake,
}

impl Flusher {
    pub fn new(settings: &Settings) -> Self {
        Self {
            tasks: DelayQueue::default(),
            unflushed_bytes: AtomicU64::new(0),
            durations: Histogram::default(),
            max_bytes: (memory::usable() as f64 * settings.get(keys::ZURAU_FLUSH_DIRTY_RATIO))
                as u64,
            longest_wait: settings.millis(keys::ZURAU_FLUSH_DIRTY_EXPIRE_MS),
        }
    }

    pub fn unflushed_bytes(&self) -> u64 {
        self.unflushed_bytes.load(Relaxed)
    }

    pub fn add_bytes(&self, bytes: u64) {
        let before = self.unflushed_bytes.fetch_add(bytes, Relaxed);
        if (before..before + bytes).contains(&self.max_bytes) {
            self.tasks.add(Duration::ZERO, Task::Wake);
        }
    }

    pub fn remove_bytes(&self, bytes: u64) {
        self.unflushed_bytes.fetch_sub(bytes, Relaxed);
    }

    pub fn schedule(&self, log: Weak<Log>, since: Instant, wait: Duration, cause: SyncCause) {
        self.tasks.add(wait.saturating_sub(since.elapsed()), Task::Flush { log, since, cause });
    }

    pub fn schedule_by_age(&self, log: Weak<Log>, since: Instant, flush_ms: i64) {
        match Duration::from_millis(flush_ms as u64) {
            wait if wait <= self.longest_wait => {
                self.schedule(log, since, wait, SyncCause::FlushMs)
            }
            _ => self.schedule(log, since, self.longest_wait, SyncCause::DirtyExpire),
        }
    }

    pub fn stop(&self) {
        self.tasks.close();
    }
}
