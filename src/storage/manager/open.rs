//! The second step of a start: finding the logs in the locked directories, and loading them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use zurau_wire::config::{LiveSettings, TopicConfig, keys};
use zurau_wire::decision;
use zurau_wire::ids::{TopicName, TopicPartition};

use super::{LogManager, Moves};
use crate::context::LogContext;
use crate::decisions::Decision;
use crate::directory::{DirFailure, Directory};
use crate::error::{Result, StorageError, if_space};
use crate::lock::{LockedDir, LogDirs, OpenError};
use crate::log::FutureLog;
use crate::log::doubt::{forget_boot, is_same_boot, note_boot, store_doubts};
use crate::names::Folder;
use crate::scheduler::in_parallel;
use crate::{Log, disk};

/// What one log directory holds.
struct ScannedDir {
    directory: Arc<Directory>,
    current: Vec<TopicPartition>,
    future: Vec<(TopicPartition, PathBuf)>,
    /// Why the directory cannot be used.
    failure: Option<StorageError>,
}

impl LogManager {
    /// Loads and recovers every log, and starts the background threads. A directory that fails now
    /// is left offline; `on_failure` hears, on a thread of its own, of those that fail later.
    /// Compaction removes no tombstone or marker from a partition while it `is_under_replicated`.
    pub fn open(
        dirs: LogDirs,
        settings: Arc<LiveSettings>,
        config_of: impl Fn(&TopicName) -> Arc<TopicConfig> + Sync,
        on_failure: impl Fn(DirFailure) + Send + Sync + 'static,
        is_under_replicated: impl Fn(&TopicPartition) -> bool + Send + Sync + 'static,
    ) -> Result<Arc<Self>, OpenError> {
        let manager = Arc::new(Self::load(dirs, settings, config_of, on_failure)?);
        manager.context.is_under_replicated.get_or_init(|| Box::new(is_under_replicated));
        manager.start_threads();
        Ok(manager)
    }

    pub(crate) fn load(
        dirs: LogDirs,
        settings: Arc<LiveSettings>,
        config_of: impl Fn(&TopicName) -> Arc<TopicConfig> + Sync,
        on_failure: impl Fn(DirFailure) + Send + Sync + 'static,
    ) -> Result<Self, OpenError> {
        let context = Arc::new(LogContext::new(settings, Box::new(on_failure)));
        let mut scanned: Vec<ScannedDir> =
            dirs.0.into_iter().map(|dir| ScannedDir::scan(dir, &context)).collect();
        let mut log_dirs = log_dirs(&scanned)?;
        let all_seen = scanned.iter().all(|scanned| scanned.failure.is_none());
        let mut interrupted = Vec::new();
        for scanned in &mut scanned {
            match scanned.recover_future_folders(&mut log_dirs, all_seen) {
                Ok(moving) => interrupted
                    .extend(moving.into_iter().map(|log| (log, scanned.directory.clone()))),
                Err(error) => scanned.failure = Some(error),
            }
        }

        let directories: Vec<_> = scanned.iter().map(|scanned| scanned.directory.clone()).collect();
        let outcomes = in_parallel(scanned.len(), scanned, |scanned| {
            (scanned.directory.clone(), scanned.load(&config_of))
        });
        let mut logs = HashMap::new();
        for (directory, outcome) in outcomes {
            match outcome {
                Ok(loaded) => {
                    logs.extend(loaded.into_iter().map(|log| (log.partition().clone(), log)))
                }
                Err(error) if directory.go_offline(&error) == Some(true) => {
                    return Err(OpenError::Unusable(error));
                }
                Err(_) => {}
            }
        }
        let moves = Moves::default();
        for (partition, to) in interrupted {
            if let Some(log) = logs.get(&partition) {
                let _ = to.offline_on_disk_error(moves.begin(log.clone(), &to));
            }
        }
        let (logs, threads) = (RwLock::new(logs), Mutex::default());
        Ok(Self { context, directories, logs, membership: Mutex::new(()), moves, threads })
    }
}

/// The directory of each partition.
fn log_dirs(scanned: &[ScannedDir]) -> Result<HashMap<TopicPartition, PathBuf>, OpenError> {
    let mut log_dirs = HashMap::new();
    for ScannedDir { directory, current, .. } in scanned {
        for partition in current {
            if let Some(first) = log_dirs.insert(partition.clone(), directory.path.clone()) {
                let (partition, second) = (partition.clone(), directory.path.clone());
                return Err(OpenError::Duplicate { partition, first, second });
            }
        }
    }
    Ok(log_dirs)
}

impl ScannedDir {
    fn scan(locked: LockedDir, context: &Arc<LogContext>) -> Self {
        let (lock, names) = match locked.lock {
            Ok(lock) => (Some(lock), disk::list(&locked.path)),
            Err(error) => (None, Err(error)),
        };
        let directory = Directory::new(locked.path, lock, context.clone());
        let failure = names.as_ref().err().cloned();
        let mut scanned = Self { directory, current: Vec::new(), future: Vec::new(), failure };
        for (name, _) in names.into_iter().flatten().filter(|(_, is_directory)| *is_directory) {
            let path = scanned.directory.path.join(&name);
            match Folder::parse(&name) {
                Some(Folder::Current(partition)) => scanned.current.push(partition),
                Some(Folder::Future(partition)) => scanned.future.push((partition, path)),
                Some(Folder::Deleted) => {
                    context.remove_folder_later(Duration::ZERO, &scanned.directory, path)
                }
                Some(Folder::Stray) => {}
                None => decision::record(&Decision::FolderIgnored { path }),
            }
        }
        scanned
    }

    /// Deals with the `-future` folders of moves that a restart interrupted. A complete one whose
    /// source is gone becomes the log. Any other is deleted, and its partition is returned so that
    /// the move can begin again. One whose source may lie in an offline directory is left alone.
    fn recover_future_folders(
        &mut self,
        log_dirs: &mut HashMap<TopicPartition, PathBuf>,
        all_seen: bool,
    ) -> Result<Vec<TopicPartition>> {
        let (root, mut moving) = (&self.directory.path, Vec::new());
        for (partition, future) in self.future.drain(..) {
            let has_current = log_dirs.contains_key(&partition);
            if !has_current && all_seen && FutureLog::is_complete(&future) {
                disk::rename(&future, &root.join(partition.to_string()))?;
                disk::sync(root)?;
                log_dirs.insert(partition.clone(), root.clone());
                self.current.push(partition);
            } else if has_current || all_seen {
                let to_delete = root.join(Folder::delete_name(&partition));
                if if_space(disk::rename(&future, &to_delete))?.is_some() {
                    self.directory.context.remove_folder_later(
                        Duration::ZERO,
                        &self.directory,
                        to_delete,
                    );
                } else {
                    // A full disk may have no room for another name.
                    disk::remove_directory(&future)?;
                }
                moving.push(partition);
            }
        }
        Ok(moving)
    }

    fn load(
        self,
        config_of: &(impl Fn(&TopicName) -> Arc<TopicConfig> + Sync),
    ) -> Result<Vec<Arc<Log>>> {
        let Self { directory, current, failure, .. } = self;
        failure.map_or(Ok(()), Err)?;
        let (started, clean) = (Instant::now(), directory.open()?);
        let has_lost_page_cache = !clean && !is_same_boot(&directory.path)?;
        let threads =
            directory.context.settings.current().get(keys::NUM_RECOVERY_THREADS_PER_DATA_DIR);
        let loaded = in_parallel(threads as usize, current, |partition| {
            let config = config_of(&partition.topic);
            Log::load(&directory, partition, config, clean, has_lost_page_cache)
        });
        let (logs, checked): (Vec<_>, Vec<_>) = loaded.into_iter().collect::<Result<_>>()?;
        if store_doubts(&directory.path, &logs)? {
            note_boot(&directory.path)?;
        } else {
            forget_boot(&directory.path)?;
        }
        directory.finish_loading()?;
        decision::record(&Decision::LogsLoaded {
            directory: directory.path.clone(),
            logs: logs.len(),
            clean,
            in_doubt: logs.iter().filter(|log| log.is_in_doubt()).count(),
            checked_bytes: checked.iter().sum(),
            ms: started.elapsed().as_millis(),
        });
        Ok(logs)
    }
}
