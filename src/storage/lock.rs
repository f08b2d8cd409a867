//! The first step of a start: locking the log directories, and reading their `meta.properties`.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use zurau_wire::config::{ConfigError, properties};
use zurau_wire::decision;
use zurau_wire::ids::{BrokerId, TopicPartition};

use super::decisions::Decision;
use super::disk;
use super::error::{During, StorageError, if_present};

const LOCK_FILE: &str = ".lock";
const IDENTITY_FILE: &str = "meta.properties";

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("no log directory is usable: {0}")]
    Unusable(StorageError),
    #[error("log.dirs names no directory")]
    NoDirectory,
    #[error("log.dirs names {} twice", .0.display())]
    Twice(PathBuf),
    #[error("another broker is using {}: stop it, or give this one other log.dirs", .0.display())]
    InUse(PathBuf),
    #[error(transparent)]
    Unreadable(#[from] ConfigError),
    #[error("{} must hold version=0 and a broker.id", .0.display())]
    NoIdentity(PathBuf),
    #[error(
        "{} and {} belong to different brokers or clusters: take one out of log.dirs",
        .0.display(), .1.display()
    )]
    DifferentIdentities(PathBuf, PathBuf),
    #[error(
        "{partition} lies in both {} and {}: remove the copy that is not wanted",
        first.display(), second.display()
    )]
    Duplicate { partition: TopicPartition, first: PathBuf, second: PathBuf },
}

/// The content of `meta.properties`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub broker_id: BrokerId,
    /// Kafka before 2.4 did not store it.
    pub cluster_id: Option<String>,
    /// The file that says so.
    pub file: PathBuf,
}

pub(super) struct LockedDir {
    pub path: PathBuf,
    /// Held for as long as the file is open. An error if the directory is offline from the start.
    pub lock: Result<File, StorageError>,
    pub identity: Option<Identity>,
}

/// The log directories, locked against other brokers and otherwise untouched.
pub struct LogDirs(pub(super) Vec<LockedDir>);

impl LogDirs {
    /// Creates the directories that are missing. One that fails is left out, unless all do.
    pub fn lock(paths: &[PathBuf]) -> Result<Self, OpenError> {
        let mut dirs = Self(Vec::new());
        for path in paths {
            let path = std::path::absolute(path).unwrap_or_else(|_| path.clone());
            let path: PathBuf = path.components().collect();
            let real = path.canonicalize().ok();
            if real.is_some() && dirs.0.iter().any(|dir| dir.path.canonicalize().ok() == real) {
                return Err(OpenError::Twice(path));
            }
            let lock = take_lock(&path);
            if lock.as_ref().is_err_and(|error| error.is(Errno::AGAIN)) {
                return Err(OpenError::InUse(path));
            }
            let identity = if lock.is_ok() { read_identity(&path)? } else { None };
            dirs.0.push(LockedDir { path, lock, identity });
        }
        dirs.check_agreement()?;
        dirs.check_one_works()?;
        Ok(dirs)
    }

    /// Whose data this is. `None` if the directories are new.
    pub fn identity(&self) -> Option<&Identity> {
        self.identities().max_by_key(|identity| identity.cluster_id.is_some())
    }

    /// Writes `meta.properties` wherever it does not yet say this.
    pub fn write_identity(
        &mut self,
        broker_id: BrokerId,
        cluster_id: &str,
    ) -> Result<(), OpenError> {
        let text = format!("version=0\nbroker.id={broker_id}\ncluster.id={cluster_id}\n");
        for dir in self.0.iter_mut().filter(|dir| dir.lock.is_ok()) {
            let file = dir.path.join(IDENTITY_FILE);
            let identity = Identity { broker_id, cluster_id: Some(cluster_id.to_owned()), file };
            if dir.identity.as_ref() != Some(&identity) {
                let written = disk::replace(&identity.file, text.as_bytes());
                match written.and_then(|()| disk::sync(&dir.path)) {
                    Ok(()) => dir.identity = Some(identity),
                    Err(error) => dir.lock = Err(error),
                }
            }
        }
        self.check_one_works()
    }

    fn identities(&self) -> impl Iterator<Item = &Identity> {
        self.0.iter().filter_map(|dir| dir.identity.as_ref())
    }

    pub(super) fn check_agreement(&self) -> Result<(), OpenError> {
        let Some(known) = self.identity() else { return Ok(()) };
        let differs = |other: &&Identity| {
            other.broker_id != known.broker_id
                || (other.cluster_id.is_some() && other.cluster_id != known.cluster_id)
        };
        match self.identities().find(differs) {
            Some(other) => {
                Err(OpenError::DifferentIdentities(other.file.clone(), known.file.clone()))
            }
            None => Ok(()),
        }
    }

    fn check_one_works(&self) -> Result<(), OpenError> {
        if self.0.iter().any(|dir| dir.lock.is_ok()) {
            return Ok(());
        }
        let mut failures = self.0.iter().filter_map(|dir| Some((dir, dir.lock.as_ref().err()?)));
        let (_, last) = failures.next_back().ok_or(OpenError::NoDirectory)?;
        for (dir, error) in failures {
            let (directory, cause) = (dir.path.clone(), error.to_string());
            decision::record(&Decision::DirectoryOffline { directory, cause });
        }
        Err(OpenError::Unusable(last.clone()))
    }
}

/// Takes the POSIX record lock that Java's `FileChannel.tryLock` takes.
fn take_lock(directory: &Path) -> Result<File, StorageError> {
    disk::create_log_directory(directory)?;
    if_present(disk::open_to_read(&directory.join(IDENTITY_FILE)))?;
    let path = directory.join(LOCK_FILE);
    let file = disk::create(&path)?;
    rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)
        .during("lock", &path)?;
    Ok(file)
}

pub(super) fn read_identity(directory: &Path) -> Result<Option<Identity>, OpenError> {
    let file = directory.join(IDENTITY_FILE);
    if !file.exists() {
        return Ok(None);
    }
    let mut values = properties::read(&file)?;
    let broker_id = values.get("broker.id").and_then(|id| id.parse().ok());
    match (values.get("version").map(String::as_str), broker_id) {
        (Some("0"), Some(broker_id)) => {
            Ok(Some(Identity { broker_id, cluster_id: values.remove("cluster.id"), file }))
        }
        _ => Err(OpenError::NoIdentity(file)),
    }
}
