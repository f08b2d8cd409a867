//! All logs of a broker, over all of its log directories.

mod background;
mod flusher;
mod moves;
mod open;
mod strays;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use itertools::Itertools;
use parking_lot::{Mutex, RwLock};
use zurau_wire::config::TopicConfig;
use zurau_wire::ids::TopicPartition;

pub(super) use self::background::Services;
#[cfg(test)]
pub use self::moves::MoveError;
use self::moves::Moves;
pub use self::moves::ReplicaListing;
use super::agenda::in_parallel;
use super::directory::Directory;
use super::error::{Result, StorageError};
use super::names::Folder;
use super::partition::flush_all;
use super::{Log, disk};

pub struct LogManager {
    services: Arc<Services>,
    directories: Vec<Arc<Directory>>,
    /// With those whose directory has gone offline.
    logs: RwLock<HashMap<TopicPartition, Arc<Log>>>,
    /// Held while a log is created or deleted, so that `logs` is not held across the disk.
    membership: Mutex<()>,
    moves: Moves,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl LogManager {
    /// `None` also if the log's directory is offline.
    pub fn get(&self, partition: &TopicPartition) -> Option<Arc<Log>> {
        self.logs.read().get(partition).cloned().filter(|log| log.home().is_online())
    }

    /// The logs in the directories that are online.
    pub fn all(&self) -> Vec<Arc<Log>> {
        let mut logs: Vec<_> = self.logs.read().values().cloned().collect();
        if self.offline_directory().is_some() {
            logs.retain(|log| log.home().is_online());
        }
        logs
    }

    /// Whether the partition is known to lie in a directory that is offline.
    pub fn is_offline(&self, partition: &TopicPartition) -> bool {
        self.logs.read().get(partition).is_some_and(|log| !log.home().is_online())
    }

    pub fn unflushed_bytes(&self) -> u64 {
        self.services.flusher.unflushed_bytes()
    }

    /// The unflushed bytes past which logs are flushed: `zurau.flush.dirty.ratio` of memory.
    pub fn unflushed_limit(&self) -> u64 {
        self.services.flusher.most_bytes
    }

    /// Creates a missing log in the directory that has the fewest. While a directory is offline,
    /// only a replica that `is_new` is created: any other may have its records there.
    pub fn get_or_create(
        &self,
        partition: &TopicPartition,
        config: Arc<TopicConfig>,
        is_new: bool,
    ) -> Result<Arc<Log>> {
        let _membership = self.membership.lock();
        if self.services.stop.is_given() {
            return Err(StorageError::Closed);
        }
        if let Some(log) = self.logs.read().get(partition) {
            return log.home().check_online().map(|()| log.clone());
        }
        if let Some(offline) = self.offline_directory().filter(|_| !is_new) {
            offline.check_online()?;
        }
        let preferred = self.moves.preferred.lock().remove(partition);
        let emptiest_first =
            self.directories.iter().sorted_by_key(|home| (home.is_full(), home.log_count()));
        let mut created = Err(StorageError::Closed);
        for home in preferred.iter().chain(emptiest_first) {
            created = home
                .check_online()
                .and_then(|()| home.watch(Log::create(home, partition.clone(), config.clone())));
            if let Ok(log) = &created {
                self.logs.write().insert(partition.clone(), log.clone());
                break;
            }
        }
        created
    }

    /// Deletes logs, durably, with one checkpoint for each directory. There is one result for each
    /// partition, and one without a log is no error. Blocks.
    pub fn delete(&self, partitions: &[TopicPartition]) -> Vec<Result<()>> {
        self.remove(partitions, Folder::doomed_name, |log, folder| {
            self.services.remove_folder_later(log.delete_delay(), &log.home(), folder);
        })
    }

    /// Takes logs out of service by giving their folders another name, and hands each folder on.
    fn remove(
        &self,
        partitions: &[TopicPartition],
        name: fn(&TopicPartition) -> String,
        renamed: impl Fn(&Log, PathBuf),
    ) -> Vec<Result<()>> {
        let _membership = self.membership.lock();
        let remove = |partition| {
            self.moves.call_off(partition);
            let Some(log) = self.logs.read().get(partition).cloned() else { return Ok(None) };
            let (folder, home) = (log.close_and_rename(&name(partition))?, log.home());
            self.logs.write().remove(partition);
            home.remove(&log);
            renamed(&log, folder);
            Ok(Some(home))
        };
        let homes: Vec<Result<_>> = partitions.iter().map(remove).collect();
        let touched = homes.iter().flatten().flatten().unique_by(|home| Arc::as_ptr(home));
        for home in touched {
            // A new log of the same name must not inherit the old one's checkpoints.
            let _ = home.fence(disk::sync(&home.path).and_then(|()| home.checkpoint()));
        }
        homes.into_iter().map(|home| home?.map_or(Ok(()), |home| home.check_online())).collect()
    }

    /// Stops the threads, flushes and closes every log, and last marks each directory as cleanly
    /// shut down. One that fails is reported, and recovered at the next start. Blocks.
    pub fn shutdown(&self) {
        self.stop_threads();
        let _membership = self.membership.lock();
        in_parallel(self.directories.len(), self.directories.iter().collect(), |home| {
            let logs = home.residents();
            logs.iter().for_each(|log| log.stop());
            let _ = flush_all(home, &logs).and_then(|_| home.fence(home.mark_clean()));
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
