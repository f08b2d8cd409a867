//! Reads the log directories without locking or changing them, so that their broker may be running.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use zurau_wire::ids::TopicPartition;

use super::disk;
use super::error::{During, StorageError};
use super::lock::{Identity, LockedDir, LogDirs, OpenError, read_identity};
use super::names::Folder;

/// What a start would find in the log directories.
#[derive(Debug, Default)]
pub struct Survey {
    /// `None` if no directory holds a `meta.properties`.
    pub identity: Option<Identity>,
    /// The directory of each log.
    pub logs: BTreeMap<TopicPartition, PathBuf>,
    /// The logs that are on their way to another directory.
    pub moving: Vec<TopicPartition>,
    /// The directories that a start would create.
    pub missing: Vec<PathBuf>,
    /// For each directory that this user could not work in, the first cause.
    pub unusable: Vec<StorageError>,
}

impl Survey {
    /// Fails where the directories contradict each other, as a start would. Blocks.
    pub fn of(paths: &[PathBuf]) -> Result<Self, OpenError> {
        let (mut survey, mut dirs) = (Self::default(), LogDirs(Vec::new()));
        for path in paths {
            if path.try_exists().is_ok_and(|exists| !exists) {
                survey.missing.push(path.clone());
                continue;
            }
            let real = path.canonicalize().ok();
            if real.is_some() && dirs.0.iter().any(|dir| dir.path.canonicalize().ok() == real) {
                return Err(OpenError::Twice(path.clone()));
            }
            match folders(path) {
                Ok(folders) => survey.add(path, folders)?,
                Err(error) => {
                    survey.unusable.push(error);
                    continue;
                }
            }
            let (lock, identity) = (disk::open_to_read(path), read_identity(path)?);
            dirs.0.push(LockedDir { path: path.clone(), lock, identity });
        }
        dirs.check_agreement()?;
        survey.identity = dirs.identity().cloned();
        Ok(survey)
    }

    fn add(&mut self, directory: &Path, folders: Vec<Folder>) -> Result<(), OpenError> {
        for folder in folders {
            match folder {
                Folder::Current(partition) => {
                    let second = directory.to_owned();
                    if let Some(first) = self.logs.insert(partition.clone(), second.clone()) {
                        return Err(OpenError::Duplicate { partition, first, second });
                    }
                }
                Folder::Future(partition) => self.moving.push(partition),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Fails if this user may not write to the directory, or to one of the folders of its logs.
fn folders(directory: &Path) -> Result<Vec<Folder>, StorageError> {
    let check_access = |path: &Path| {
        // A running broker may have removed a folder since it was listed.
        let allowed = access(path, Access::READ_OK | Access::WRITE_OK);
        if allowed == Err(rustix::io::Errno::NOENT) { Ok(()) } else { allowed.during("use", path) }
    };
    check_access(directory)?;
    let mut folders = Vec::new();
    for (name, is_directory) in disk::list(directory)? {
        if let Some(folder) = Folder::parse(&name).filter(|_| is_directory) {
            check_access(&directory.join(name))?;
            folders.push(folder);
        }
    }
    Ok(folders)
}
