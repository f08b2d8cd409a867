//! What can go wrong in a log, and the wire code of each.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use serde::Serialize;
use zurau_wire::ids::Offset;
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Corrupt;

use super::Offsets;
use super::producers::ProducerError;

pub type Result<T, E = StorageError> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StorageError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Disk { action: &'static str, path: PathBuf, cause: Arc<io::Error> },
    #[error(transparent)]
    Damaged(#[from] Damage),
    /// Damage that is known. It is lost if no other replica has a sound copy.
    #[error("the records at offsets {} to {} are damaged", offsets.start, offsets.end - 1)]
    Unrepaired { offsets: Range<Offset>, is_lost: bool },
    #[error("the log directory {} is offline", .0.display())]
    Offline(PathBuf),
    #[error("the log directory {} is full", .0.display())]
    Full(PathBuf),
    /// The log was deleted or shut down. Inside this module, also a segment that was replaced.
    #[error("the log is closed")]
    Closed,
}

/// Bytes on disk that are not what was written there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{} is damaged at position {position}: {reason}", file.display())]
pub struct Damage {
    pub file: PathBuf,
    pub position: u64,
    pub reason: String,
}

impl Damage {
    pub(super) fn at(file: &Path, position: u64, reason: impl ToString) -> Self {
        Self { file: file.to_owned(), position, reason: reason.to_string() }
    }
}

impl StorageError {
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Disk { .. } | Self::Offline(_) | Self::Full(_) => ErrorCode::KafkaStorageError,
            Self::Unrepaired { is_lost: true, .. } => ErrorCode::CorruptMessage,
            // Clients retry after this code, and by then the damage may be repaired.
            Self::Damaged(_) | Self::Unrepaired { .. } => ErrorCode::KafkaStorageError,
            Self::Closed => ErrorCode::NotLeaderOrFollower,
        }
    }

    pub(super) fn is(&self, errno: Errno) -> bool {
        matches!(self, Self::Disk { cause, .. } if Errno::from_io_error(cause) == Some(errno))
    }

    /// Whether a write failed because the disk, or this user's quota on it, is used up.
    pub(super) fn is_out_of_space(&self) -> bool {
        self.is(Errno::NOSPC) || self.is(Errno::DQUOT)
    }

    /// Whether the fault lies with the disk, rather than with the bytes or with this process.
    pub(super) fn is_disk_failure(&self) -> bool {
        matches!(self, Self::Disk { .. }) && !self.is(Errno::MFILE) && !self.is(Errno::NFILE)
    }
}

/// Names the action and the file in an I/O error.
pub(super) trait During<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| StorageError::Disk {
            action,
            path: path.to_owned(),
            cause: Arc::new(cause.into()),
        })
    }
}

/// Turns "no such file" into `None`.
pub(super) fn if_present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is(Errno::NOENT) => Ok(None),
        other => other.map(Some),
    }
}

/// Turns "no space left" into `None`, for a write that can wait.
pub(super) fn if_space<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_out_of_space() => Ok(None),
        other => other.map(Some),
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum AppendError {
    #[error(transparent)]
    Producer(#[from] ProducerError),
    #[error("the leader sent a corrupt batch: {0}")]
    Corrupt(#[from] Corrupt),
    #[error("the leader sent offset {found} where {expected} or more must follow")]
    OutOfOrder { expected: Offset, found: Offset },
    #[error(transparent)]
    Storage(#[from] StorageError),
}

impl AppendError {
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::Producer(ProducerError::Fenced { .. }) => ErrorCode::InvalidProducerEpoch,
            Self::Producer(ProducerError::Unknown { .. }) => ErrorCode::UnknownProducerId,
            Self::Producer(ProducerError::OutOfSequence { .. }) => {
                ErrorCode::OutOfOrderSequenceNumber
            }
            Self::Producer(ProducerError::InTransaction) => ErrorCode::InvalidTxnState,
            Self::Producer(ProducerError::StaleCoordinator { .. }) => {
                ErrorCode::TransactionCoordinatorFenced
            }
            // The producer repeats the write, which is then verified anew.
            Self::Producer(ProducerError::VerificationOutdated) => ErrorCode::NotEnoughReplicas,
            Self::Corrupt(_) | Self::OutOfOrder { .. } => ErrorCode::CorruptMessage,
            Self::Storage(error) => error.code(),
        }
    }
}

/// Why another replica's batches cannot replace damaged ones.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RepairError {
    #[error("its copy is damaged too: {0}")]
    Corrupt(#[from] Corrupt),
    #[error("its batch at offset {0} does not fit between ours")]
    Misplaced(Offset),
    #[error("its batch at offset {0} is of another leader epoch")]
    OtherEpoch(Offset),
    #[error("it lacks some of the offsets")]
    Incomplete,
    #[error(transparent)]
    Storage(#[from] StorageError),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the log holds only the offsets from {} up to {}", .0.log_start, .0.log_end)]
    OutOfRange(Offsets),
    /// The read may have to wait for the disk: repeat it on a thread that may block.
    #[error("the records are not known to be in memory")]
    WouldBlock,
    #[error(transparent)]
    Storage(#[from] StorageError),
}

impl ReadError {
    pub fn code(&self) -> ErrorCode {
        match self {
            Self::OutOfRange(_) => ErrorCode::OffsetOutOfRange,
            Self::WouldBlock => ErrorCode::RequestTimedOut,
            Self::Storage(error) => error.code(),
        }
    }
}
