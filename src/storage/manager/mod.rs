//! All logs of a broker, over all of its log directories: finding, creating and deleting them, and
//! setting aside those that ZooKeeper does not know.

mod background;
mod moves;
mod open;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use itertools::Itertools;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use zurau_wire::config::TopicConfig;
use zurau_wire::decision;
use zurau_wire::histogram::Counts;
use zurau_wire::ids::{TopicId, TopicPartition};

use self::moves::Moves;
use crate::context::LogContext;
use crate::decisions::Decision;
use crate::directory::Directory;
use crate::error::{Result, StorageError};
use crate::log::flush_all;
use crate::log::topic_id::store_topic_ids;
use crate::names::{Folder, INCARNATION_FILE, Notice, PARTITION_METADATA_FILE};
use crate::scheduler::in_parallel;
use crate::{Log, disk};

#[cfg(test)]
pub use self::moves::MoveError;
pub use self::moves::ReplicaListing;

pub struct LogManager {
    context: Arc<LogContext>,
    directories: Vec<Arc<Directory>>,
    /// Includes the logs whose directory has gone offline.
    logs: RwLock<HashMap<TopicPartition, Arc<Log>>>,
    /// Held while a log is created or deleted, so that `logs` is not held across the disk.
    membership: Mutex<()>,
    moves: Moves,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl LogManager {
    /// `None` also if the log's directory is offline.
    pub fn get(&self, partition: &TopicPartition) -> Option<Arc<Log>> {
        self.logs.read().get(partition).cloned().filter(|log| log.log_dir().is_online())
    }

    /// The logs in the directories that are online.
    pub fn all(&self) -> Vec<Arc<Log>> {
        let mut logs: Vec<_> = self.logs.read().values().cloned().collect();
        if self.offline_directory().is_some() {
            logs.retain(|log| log.log_dir().is_online());
        }
        logs
    }

    /// Whether the partition is known to lie in a directory that is offline.
    pub fn is_offline(&self, partition: &TopicPartition) -> bool {
        self.logs.read().get(partition).is_some_and(|log| !log.log_dir().is_online())
    }

    pub fn unflushed_bytes(&self) -> u64 {
        self.context.flusher.unflushed_bytes()
    }

    /// The unflushed bytes past which logs are flushed: `zurau.flush.dirty.ratio` of memory.
    pub fn unflushed_limit(&self) -> u64 {
        self.context.flusher.max_bytes
    }

    pub fn flush_durations(&self) -> Counts {
        self.context.flusher.durations.read()
    }

    /// Each of `log.dirs`, and whether it is online.
    pub fn directories(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.directories.iter().map(|it| (it.path.as_path(), it.is_online()))
    }

    /// Creates a missing log in the directory that has the fewest. While a directory is offline,
    /// only a replica that `is_new` is created: any other may have its records there. The log of
    /// a replica that is not new begins in doubt.
    pub fn get_or_create(
        &self,
        partition: &TopicPartition,
        config: Arc<TopicConfig>,
        is_new: bool,
    ) -> Result<Arc<Log>> {
        let _membership = self.membership.lock();
        if self.context.stop.is_signalled() {
            return Err(StorageError::Closed);
        }
        if let Some(log) = self.logs.read().get(partition) {
            if log.is_closed() {
                // Its directory is offline, or was too full to remove it.
                return log.log_dir().check_writable().and(Err(StorageError::Closed));
            }
            return log.log_dir().check_online().map(|()| log.clone());
        }
        if let Some(offline) = self.offline_directory().filter(|_| !is_new) {
            offline.check_online()?;
        }
        let preferred = self.moves.preferred.lock().remove(partition);
        let emptiest_first = self
            .directories
            .iter()
            .sorted_by_key(|log_dir| (log_dir.is_full(), log_dir.log_count()));
        let mut created = Err(StorageError::Closed);
        for log_dir in preferred.iter().chain(emptiest_first) {
            created = log_dir.check_online().and_then(|()| {
                log_dir.offline_on_disk_error(log_dir.forget_checkpointed(partition))?;
                log_dir.offline_on_disk_error(Log::create(
                    log_dir,
                    partition.clone(),
                    config.clone(),
                    !is_new,
                ))
            });
            if let Ok(log) = &created {
                self.logs.write().insert(partition.clone(), log.clone());
                break;
            }
        }
        created
    }

    /// Writes each log's `partition.metadata`. Blocks.
    pub fn store_topic_ids(&self, ids: &[(Arc<Log>, TopicId)]) {
        let by_directory = ids.iter().into_group_map_by(|(log, _)| Arc::as_ptr(&log.log_dir()));
        for ids in by_directory.values() {
            store_topic_ids(&ids[0].0.log_dir(), ids);
        }
    }

    /// Deletes logs, durably, with one sync for each directory. The checkpoints, which list every
    /// log, follow in their own time. There is one result for each partition, and one without a log
    /// is no error. Blocks.
    pub fn delete(&self, partitions: &[TopicPartition]) -> Vec<Result<()>> {
        self.remove(partitions, Folder::delete_name, |log, folder| {
            self.context.remove_folder_later(log.delete_delay(), &log.log_dir(), folder);
        })
    }

    /// Closes logs and renames their folders to `name`. Calls `renamed` with each new path.
    fn remove(
        &self,
        partitions: &[TopicPartition],
        name: fn(&TopicPartition) -> String,
        renamed: impl Fn(&Log, PathBuf),
    ) -> Vec<Result<()>> {
        let _membership = self.membership.lock();
        let remove = |partition| {
            self.moves.cancel(partition);
            let Some(log) = self.logs.read().get(partition).cloned() else { return Ok(None) };
            let (folder, log_dir) = (log.close_and_rename(&name(partition))?, log.log_dir());
            self.logs.write().remove(partition);
            log_dir.remove(&log);
            renamed(&log, folder);
            Ok(Some(log_dir))
        };
        let log_dirs: Vec<Result<_>> = partitions.iter().map(remove).collect();
        let touched = log_dirs.iter().flatten().flatten().unique_by(|log_dir| Arc::as_ptr(log_dir));
        for log_dir in touched {
            let _ = log_dir.offline_on_any_error(disk::sync(&log_dir.path));
        }
        log_dirs
            .into_iter()
            .map(|log_dir| log_dir?.map_or(Ok(()), |log_dir| log_dir.check_online()))
            .collect()
    }

    /// Stops the threads, flushes and closes every log, and last marks each directory as cleanly
    /// shut down. One that fails is reported, and recovered at the next start. Blocks.
    pub fn shutdown(&self) {
        self.stop_threads();
        let _membership = self.membership.lock();
        in_parallel(self.directories.len(), self.directories.iter().collect(), |log_dir| {
            let logs = log_dir.current_logs();
            // A log whose removal failed was closed without a flush, and needs recovery.
            let can_flush_all = !logs.iter().any(|log| log.is_closed());
            logs.iter().for_each(|log| log.stop());
            if flush_all(log_dir, &logs).is_ok() && can_flush_all {
                let _ = log_dir.offline_on_any_error(log_dir.mark_clean());
            }
            logs.iter().for_each(|log| log.close());
        });
    }

    pub(super) fn online_directories(&self) -> impl Iterator<Item = &Path> {
        self.directories.iter().filter(|it| it.is_online()).map(|it| it.path.as_path())
    }

    fn offline_directory(&self) -> Option<&Arc<Directory>> {
        self.directories.iter().find(|directory| !directory.is_online())
    }
}

/// A folder that was set aside, or a [`Notice`].
#[derive(Clone, Debug)]
pub struct Stray {
    /// The folder's name up to the partition's number.
    pub name: String,
    pub partition: i32,
    pub size: u64,
}

impl LogManager {
    /// Takes logs out of service and keeps their files, under a name that no topic can have. There
    /// is one result for each partition, and one without a log is no error. Blocks.
    pub fn set_aside(&self, partitions: &[TopicPartition]) -> Vec<Result<()>> {
        self.remove(partitions, Folder::stray_name, |log, path| {
            // An operator who gives the folder its old name again wants it to join that topic.
            for name in [INCARNATION_FILE, PARTITION_METADATA_FILE] {
                let _ = disk::remove(&path.join(name));
            }
            decision::record(&Decision::LogSetAside { partition: log.partition().clone(), path });
        })
    }

    /// Notified whenever a log may have new damage, for which the caller is to find a sound copy.
    pub fn watch_damage(&self) -> Arc<Notify> {
        self.context.on_damage.get_or_init(Arc::default).clone()
    }

    /// The set-aside and the damaged records of the logs in one of the log directories. Blocks.
    pub fn notices_in(&self, directory: &Path) -> Vec<Stray> {
        let mut notices = Vec::new();
        let directories = self.directories.iter().filter(|it| it.path == directory);
        for log in directories.flat_map(|it| it.current_logs()) {
            let truncated =
                log.truncated().into_iter().map(|(it, size)| (Notice::Truncated(it), size));
            let damaged = log.damage().into_iter().filter(|it| !it.only_epoch).map(|it| {
                let (first, last) = (it.offsets.start, it.offsets.end - 1);
                (Notice::Damaged { first, last }, it.bytes.end - it.bytes.start)
            });
            let TopicPartition { topic, partition } = log.partition();
            notices.extend(truncated.chain(damaged).map(|(notice, size)| Stray {
                name: notice.name(topic),
                partition: *partition,
                size,
            }));
        }
        notices
    }

    /// The logs that were set aside in one of the log directories. Blocks.
    pub fn strays_in(directory: &Path) -> Vec<Stray> {
        let names = disk::list(directory).into_iter().flatten().map(|(name, _)| name);
        let strays = names.filter(|name| Folder::parse(name) == Some(Folder::Stray));
        let describe = |folder: String| {
            let (path, (name, partition)) = (directory.join(&folder), folder.rsplit_once('-')?);
            let files =
                disk::list(&path).ok()?.into_iter().filter(|(name, _)| name.ends_with(".log"));
            let size = files.filter_map(|(name, _)| disk::size(&path.join(name)).ok()).sum();
            Some(Stray { name: name.to_owned(), partition: partition.parse().ok()?, size })
        };
        strays.filter_map(describe).collect()
    }
}
