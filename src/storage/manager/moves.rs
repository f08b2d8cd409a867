//! AlterReplicaLogDirs and DescribeLogDirs: where each log lies, and moving it elsewhere.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use zurau_wire::config::keys;
use zurau_wire::decision;
use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::LogManager;
use crate::Log;
use crate::decisions::Decision;
use crate::directory::Directory;
use crate::error::{Result, StorageError};
use crate::log::FutureLog;
use crate::scheduler::DelayQueue;
use crate::scheduler::Throttle;

/// Moves take turns, each copying this much.
const TURN_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, thiserror::Error)]
pub enum MoveError {
    #[error("{} is not one of this broker's log.dirs", .0.display())]
    UnknownDirectory(PathBuf),
    /// If the replica comes later, it is created in the directory that was asked for.
    #[error("this broker has no replica of {0}")]
    NoReplica(TopicPartition),
    #[error("the name of {0} leaves no room for the suffix that it needs while it moves")]
    NameTooLong(TopicPartition),
    #[error(transparent)]
    Storage(#[from] StorageError),
}

impl MoveError {
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::UnknownDirectory(_) => ErrorCode::LogDirNotFound,
            Self::NoReplica(_) => ErrorCode::ReplicaNotAvailable,
            Self::NameTooLong(_) => ErrorCode::InvalidTopicException,
            Self::Storage(error) => error.code(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct DirListing {
    pub path: PathBuf,
    /// An error if the directory is offline.
    pub replicas: Result<Vec<ReplicaListing>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaListing {
    pub partition: TopicPartition,
    pub size: u64,
    /// How far a future replica is behind the current one. 0 for a current one.
    pub offset_lag: i64,
    pub is_future: bool,
}

#[derive(Default)]
pub struct Moves {
    /// The moves in progress. Removing an entry cancels its move.
    wanted: Mutex<HashMap<TopicPartition, Arc<Move>>>,
    turns: DelayQueue<(Arc<Move>, FutureLog)>,
    /// Where replicas that do not exist yet are to be created.
    pub preferred: Mutex<HashMap<TopicPartition, Arc<Directory>>>,
}

struct Move {
    log: Arc<Log>,
    to: Arc<Directory>,
    /// The bytes that have been copied, and the offset that they reach.
    progress: Mutex<(u64, Offset)>,
}

impl Moves {
    pub fn stop(&self) {
        self.turns.close();
    }

    pub fn cancel(&self, partition: &TopicPartition) {
        self.wanted.lock().remove(partition);
    }

    pub fn begin(&self, log: Arc<Log>, to: &Arc<Directory>) -> Result<()> {
        let mut wanted = self.wanted.lock();
        let partition = log.partition().clone();
        if log.is_in(to) {
            wanted.remove(&partition);
        } else if !wanted.get(&partition).is_some_and(|running| Arc::ptr_eq(&running.to, to)) {
            to.check_writable()?;
            log.log_dir().check_writable()?;
            let future_log = FutureLog::begin(log.clone(), to.clone())?;
            let progress = Mutex::new((0, future_log.copied_end));
            let begun = Arc::new(Move { log, to: to.clone(), progress });
            wanted.insert(partition, begun.clone());
            self.turns.add(Duration::ZERO, (begun, future_log));
        }
        Ok(())
    }

    fn is_wanted(&self, running: &Arc<Move>) -> bool {
        let wanted = self.wanted.lock();
        wanted.get(running.log.partition()).is_some_and(|wanted| Arc::ptr_eq(wanted, running))
    }

    fn end(&self, running: &Arc<Move>) {
        self.wanted.lock().retain(|_, wanted| !Arc::ptr_eq(wanted, running));
    }
}

impl LogManager {
    /// Starts to move a log in the background, in place of any move under way. Naming the directory
    /// that the log is in cancels a move.
    pub fn move_log(&self, partition: &TopicPartition, directory: &Path) -> Result<(), MoveError> {
        let to = self.directories.iter().find(|known| known.path == directory);
        let to = to.ok_or_else(|| MoveError::UnknownDirectory(directory.to_owned()))?;
        to.check_online()?;
        let Some(log) = self.logs.read().get(partition).cloned() else {
            self.moves.preferred.lock().insert(partition.clone(), to.clone());
            return Err(MoveError::NoReplica(partition.clone()));
        };
        log.log_dir().check_online()?;
        match self.moves.begin(log, to) {
            Err(error) if error.is(rustix::io::Errno::NAMETOOLONG) => {
                Err(MoveError::NameTooLong(partition.clone()))
            }
            begun => Ok(to.offline_on_disk_error(begun)?),
        }
    }

    /// Every log directory with its replicas, in the order of `log.dirs`.
    pub fn describe_directories(&self) -> Vec<DirListing> {
        let describe = |directory: &Arc<Directory>| DirListing {
            path: directory.path.clone(),
            replicas: directory.check_online().map(|()| self.replicas_in(directory)),
        };
        self.directories.iter().map(describe).collect()
    }

    fn replicas_in(&self, directory: &Arc<Directory>) -> Vec<ReplicaListing> {
        let listing = |log: &Log, size, offset_lag, is_future| ReplicaListing {
            partition: log.partition().clone(),
            size,
            offset_lag,
            is_future,
        };
        let current = directory.current_logs().into_iter();
        let mut replicas: Vec<_> = current.map(|log| listing(&log, log.size(), 0, false)).collect();
        for Move { log, to, progress } in self.moves.wanted.lock().values().map(Arc::as_ref) {
            if Arc::ptr_eq(to, directory) && !log.is_in(to) {
                let (size, end) = *progress.lock();
                replicas.push(listing(log, size, (log.offsets().log_end - end).max(0), true));
            }
        }
        replicas.sort_by(|a, b| a.partition.cmp(&b.partition));
        replicas
    }

    /// Waits for moves, and gives each one turn. False once the broker stops.
    pub(crate) fn advance_moves(&self) -> bool {
        for (running, mut future_log) in self.moves.turns.take_due().unwrap_or_default() {
            let (partition, to) = (running.log.partition().clone(), running.to.path.clone());
            match self.take_turn(&running, &mut future_log) {
                Ok(false) => self.moves.turns.add(Duration::ZERO, (running, future_log)),
                Ok(true) => {
                    self.moves.end(&running);
                    decision::record(&Decision::LogMoved { partition, to });
                }
                // The future folder stays, so that the next start begins the move again.
                Err(_) if self.context.stop.is_signalled() => break,
                Err(error) => {
                    let _ = running.to.offline_on_disk_error(future_log.abandon());
                    if self.moves.is_wanted(&running) {
                        self.moves.end(&running);
                        let cause = error.to_string();
                        decision::record(&Decision::MoveGivenUp { partition, to, cause });
                    }
                }
            }
        }
        !self.context.stop.is_signalled()
    }

    /// Says whether the move is done.
    fn take_turn(&self, running: &Arc<Move>, future_log: &mut FutureLog) -> Result<bool> {
        if !self.moves.is_wanted(running) {
            return Err(StorageError::Closed);
        }
        running.to.check_online()?;
        let settings = self.context.settings.current();
        let rate = settings.get(keys::REPLICA_ALTER_LOG_DIRS_IO_MAX_BYTES_PER_SECOND).max(1) as u64;
        // A turn takes a second at most, so that a change of the rate or of the plan is soon seen.
        let budget = TURN_BYTES.min(rate);
        let mut throttle = Throttle::new(&self.context.stop, rate as f64);
        let copied = future_log.advance(budget)?;
        *running.progress.lock() = (future_log.copied_bytes(), future_log.copied_end);
        throttle.wait_for(copied)?;
        if copied == budget {
            return Ok(false);
        }
        let (old_log_dir, to_delete) = future_log.finish()?;
        self.context.remove_folder_later(running.log.delete_delay(), &old_log_dir, to_delete);
        Ok(true)
    }
}
