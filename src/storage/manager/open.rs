//! The second step of a start: finding the logs in the locked directories, and loading them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use zurau_wire::config::{LiveSettings, TopicConfig, keys};
use zurau_wire::decision;
use zurau_wire::ids::{TopicName, TopicPartition};

use super::{LogManager, Moves, Services};
use crate::agenda::in_parallel;
use crate::decisions::Decision;
use crate::directory::{DirFailure, Directory};
use crate::error::{Result, StorageError};
use crate::lock::{LockedDir, LogDirs, OpenError};
use crate::names::Folder;
use crate::partition::Relocation;
use crate::{Log, disk};

/// What one log directory holds.
struct Found {
    directory: Arc<Directory>,
    current: Vec<TopicPartition>,
    future: Vec<(TopicPartition, PathBuf)>,
    /// Why the directory cannot be used.
    failure: Option<StorageError>,
}

impl LogManager {
    /// Loads and recovers every log, and starts the background threads. A directory that fails now
    /// is left offline; `on_failure` hears, on a thread of its own, of those that fail later.
    pub fn open(
        dirs: LogDirs,
        settings: Arc<LiveSettings>,
        config_of: impl Fn(&TopicName) -> Arc<TopicConfig> + Sync,
        on_failure: impl Fn(DirFailure) + Send + Sync + 'static,
    ) -> Result<Arc<Self>, OpenError> {
        let manager = Arc::new(Self::load(dirs, settings, config_of, on_failure)?);
        manager.start_threads();
        Ok(manager)
    }

    pub(crate) fn load(
        dirs: LogDirs,
        settings: Arc<LiveSettings>,
        config_of: impl Fn(&TopicName) -> Arc<TopicConfig> + Sync,
        on_failure: impl Fn(DirFailure) + Send + Sync + 'static,
    ) -> Result<Self, OpenError> {
        let services = Arc::new(Services::new(settings, Box::new(on_failure)));
        let mut found: Vec<Found> =
            dirs.0.into_iter().map(|dir| Found::survey(dir, &services)).collect();
        let mut homes = homes(&found)?;
        let all_seen = found.iter().all(|found| found.failure.is_none());
        let mut interrupted = Vec::new();
        for found in &mut found {
            match found.settle_futures(&mut homes, all_seen) {
                Ok(moving) => {
                    interrupted.extend(moving.into_iter().map(|log| (log, found.directory.clone())))
                }
                Err(error) => found.failure = Some(error),
            }
        }

        let directories: Vec<_> = found.iter().map(|found| found.directory.clone()).collect();
        let outcomes = in_parallel(found.len(), found, |found| {
            (found.directory.clone(), found.load(&config_of))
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
                let _ = to.watch(moves.begin(log.clone(), &to));
            }
        }
        let (logs, threads) = (RwLock::new(logs), Mutex::default());
        Ok(Self { services, directories, logs, membership: Mutex::new(()), moves, threads })
    }
}

/// The directory of each partition.
fn homes(found: &[Found]) -> Result<HashMap<TopicPartition, PathBuf>, OpenError> {
    let mut homes = HashMap::new();
    for Found { directory, current, .. } in found {
        for partition in current {
            if let Some(first) = homes.insert(partition.clone(), directory.path.clone()) {
                let (partition, second) = (partition.clone(), directory.path.clone());
                return Err(OpenError::Duplicate { partition, first, second });
            }
        }
    }
    Ok(homes)
}

impl Found {
    fn survey(locked: LockedDir, services: &Arc<Services>) -> Self {
        let (lock, names) = match locked.lock {
            Ok(lock) => (Some(lock), disk::list(&locked.path)),
            Err(error) => (None, Err(error)),
        };
        let directory = Directory::new(locked.path, lock, services.clone());
        let failure = names.as_ref().err().cloned();
        let mut found = Self { directory, current: Vec::new(), future: Vec::new(), failure };
        for (name, _) in names.into_iter().flatten().filter(|(_, is_directory)| *is_directory) {
            let path = found.directory.path.join(&name);
            match Folder::parse(&name) {
                Some(Folder::Current(partition)) => found.current.push(partition),
                Some(Folder::Future(partition)) => found.future.push((partition, path)),
                Some(Folder::Doomed) => {
                    services.remove_folder_later(Duration::ZERO, &found.directory, path)
                }
                Some(Folder::Stray) => {}
                None => decision::record(&Decision::FolderIgnored { path }),
            }
        }
        found
    }

    /// Lets a future folder take over where only its last rename was missing, and gives the
    /// partitions whose move here has to begin anew. A future folder whose log may lie in an
    /// offline directory is left alone.
    fn settle_futures(
        &mut self,
        homes: &mut HashMap<TopicPartition, PathBuf>,
        all_seen: bool,
    ) -> Result<Vec<TopicPartition>> {
        let (root, mut moving) = (&self.directory.path, Vec::new());
        for (partition, future) in self.future.drain(..) {
            let has_current = homes.contains_key(&partition);
            if !has_current && all_seen && Relocation::is_complete(&future) {
                disk::rename(&future, &root.join(partition.to_string()))?;
                disk::sync(root)?;
                homes.insert(partition.clone(), root.clone());
                self.current.push(partition);
            } else if has_current || all_seen {
                let doomed = root.join(Folder::doomed_name(&partition));
                disk::rename(&future, &doomed)?;
                self.directory.services.remove_folder_later(
                    Duration::ZERO,
                    &self.directory,
                    doomed,
                );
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
        let threads =
            directory.services.settings.current().get(keys::NUM_RECOVERY_THREADS_PER_DATA_DIR);
        let loaded = in_parallel(threads as usize, current, |partition| {
            let config = config_of(&partition.topic);
            Log::load(&directory, partition, config, clean)
        });
        let (logs, checked): (Vec<_>, Vec<_>) = loaded.into_iter().collect::<Result<_>>()?;
        directory.finish_loading()?;
        decision::record(&Decision::LogsLoaded {
            directory: directory.path.clone(),
            logs: logs.len(),
            clean,
            checked_bytes: checked.iter().sum(),
            ms: started.elapsed().as_millis(),
        });
        Ok(logs)
    }
}
