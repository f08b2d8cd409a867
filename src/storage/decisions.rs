//! What the logs decide, each with its cause.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use zurau_wire::ids::{BrokerId, Offset, TopicPartition};

use super::error::Damage;

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Decision {
    LogsLoaded {
        directory: PathBuf,
        logs: usize,
        clean: bool,
        /// How many of the logs may have lost records.
        in_doubt: usize,
        checked_bytes: u64,
        ms: u128,
    },
    LogRecovered {
        partition: TopicPartition,
        from: Offset,
        to: Offset,
        checked_bytes: u64,
    },
    TailCut {
        damage: Damage,
        later_segments: usize,
    },
    DamageFound {
        damage: Damage,
    },
    DamageSetAside {
        damage: Damage,
        copy: PathBuf,
    },
    RecordsDamaged {
        partition: TopicPartition,
        first: Offset,
        last: Offset,
        damage: Damage,
    },
    RecordsRepaired {
        partition: TopicPartition,
        first: Offset,
        last: Offset,
        source: Option<BrokerId>,
    },
    NoSoundCopy {
        partition: TopicPartition,
        first: Offset,
        last: Offset,
    },
    DamageDiscarded {
        partition: TopicPartition,
        first: Offset,
        last: Offset,
        kept: PathBuf,
    },
    RecordsSetAside {
        first: Offset,
        last: Offset,
        path: PathBuf,
    },
    SetAsideRecordsExpired {
        path: PathBuf,
    },
    SyncedRecordsMissing {
        partition: TopicPartition,
        from: Offset,
        to: Offset,
    },
    IndexesRebuilt {
        segment: PathBuf,
    },
    FileIgnored {
        damage: Damage,
    },
    LogSetAside {
        #[serde(flatten)]
        partition: TopicPartition,
        path: PathBuf,
    },
    FolderIgnored {
        path: PathBuf,
    },
    DirectoryOffline {
        directory: PathBuf,
        cause: String,
    },
    DirectoryFull {
        directory: PathBuf,
    },
    DirectoryFreed {
        directory: PathBuf,
    },
    FlushLimits {
        bytes: u64,
        ms: u128,
    },
    /// `partition` is the one that had waited longest.
    Synced {
        partition: TopicPartition,
        others: usize,
        bytes: u64,
        ms: u128,
        cause: SyncCause,
    },
    SegmentRolled {
        partition: TopicPartition,
        base: Offset,
        cause: RollCause,
    },
    LogStartRaised {
        partition: TopicPartition,
        log_start: Offset,
        cause: RetentionCause,
    },
    SegmentsDeleted {
        partition: TopicPartition,
        segments: usize,
        bytes: u64,
        log_start: Offset,
    },
    Compacted {
        partition: TopicPartition,
        end: Offset,
        pass: PassTotals,
        cause: CompactionCause,
    },
    CompactionGivenUp {
        partition: TopicPartition,
        cause: String,
    },
    LogMoved {
        partition: TopicPartition,
        to: PathBuf,
    },
    MoveGivenUp {
        partition: TopicPartition,
        to: PathBuf,
        cause: String,
    },
}

/// Defines a cause, which prints as the end of a sentence that has come to "because".
macro_rules! causes {
    ($name:ident { $($cause:ident => $text:literal,)* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($cause,)* }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$cause => $text,)* })
            }
        }
    };
}

causes!(SyncCause {
    DirtyRatio => "unflushed bytes passed zurau.flush.dirty.ratio",
    DirtyExpire => "a byte had waited zurau.flush.dirty.expire.ms",
    FlushMs => "a byte had waited flush.ms",
    FlushMessages => "flush.messages was reached",
    Requested => "the replica asked for it",
    DirectoryFull => "its directory is too full for a flush",
});

causes!(RollCause {
    Size => "segment.bytes was reached",
    FileSizeLimit => "this process may write no larger file (ulimit -f)",
    Age => "segment.ms had passed",
    IndexSize => "segment.index.bytes was reached",
    OffsetRange => "an index holds offsets in 31 bits",
    CompactionLag => "max.compaction.lag.ms had passed",
    Expired => "all its records are to be deleted",
    Repair => "the last one is to be repaired",
});

causes!(RetentionCause {
    Age => "the records before it were older than retention.ms",
    Size => "the log was larger than retention.bytes",
});

causes!(CompactionCause {
    DirtyRatio => "min.cleanable.dirty.ratio was passed",
    Lag => "a record had waited max.compaction.lag.ms",
    Expiry => "tombstones or markers had outlived delete.retention.ms",
    Unfinished => "the keys did not all fit log.cleaner.dedupe.buffer.size",
});

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct PassTotals {
    pub records_read: u64,
    pub records_kept: u64,
    pub bytes_read: u64,
    pub bytes_kept: u64,
    pub ms: u128,
}

impl zurau_wire::decision::Decision for Decision {
    fn is_warning(&self) -> bool {
        matches!(
            self,
            Self::TailCut { .. }
                | Self::DamageFound { .. }
                | Self::DamageSetAside { .. }
                | Self::RecordsDamaged { .. }
                | Self::NoSoundCopy { .. }
                | Self::DamageDiscarded { .. }
                | Self::RecordsSetAside { .. }
                | Self::SyncedRecordsMissing { .. }
                | Self::IndexesRebuilt { .. }
                | Self::FileIgnored { .. }
                | Self::LogSetAside { .. }
                | Self::DirectoryOffline { .. }
                | Self::DirectoryFull { .. }
                | Self::CompactionGivenUp { .. }
                | Self::MoveGivenUp { .. }
        )
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LogsLoaded { directory, logs, clean, in_doubt, checked_bytes, ms } => {
                write!(
                    f,
                    "loaded {logs} logs from {} in {ms} ms and checked {checked_bytes} bytes, {}",
                    directory.display(),
                    if *clean {
                        "after a clean shutdown"
                    } else {
                        "without a clean-shutdown marker"
                    }
                )?;
                if *in_doubt > 0 {
                    write!(f, "; {in_doubt} of them may have lost records")?;
                }
                Ok(())
            }
            Self::LogRecovered { partition, from, to, checked_bytes } => write!(
                f,
                "recovered {partition}: checked {checked_bytes} bytes from its recovery point \
                 {from} to its end {to}"
            ),
            Self::TailCut { damage, later_segments } => write!(
                f,
                "{damage}; it lies past the recovery point, so the log is cut there and \
                 {later_segments} later segments are dropped"
            ),
            Self::DamageFound { damage } => write!(f, "{damage}; the segment will be checked"),
            Self::RecordsDamaged { partition, first, last, damage } => write!(
                f,
                "{partition}: offsets {first} to {last} are not served until they are repaired, \
                 because {damage}"
            ),
            Self::RecordsRepaired { partition, first, last, source: Some(source) } => write!(
                f,
                "{partition}: repaired offsets {first} to {last} with the copy of broker {source}"
            ),
            Self::RecordsRepaired { partition, first, .. } => {
                write!(
                    f,
                    "{partition}: removed damaged bytes before offset {first}, which held no record"
                )
            }
            Self::NoSoundCopy { partition, first, last } => write!(
                f,
                "{partition}: no replica has a sound copy of offsets {first} to {last}; restore the \
                 segment from a backup, or give them up with zurau.log.discard.damaged={partition}@{first}"
            ),
            Self::DamageDiscarded { partition, first, last, kept } => write!(
                f,
                "{partition}: gave up the damaged offsets {first} to {last}, because \
                 zurau.log.discard.damaged names them; their bytes are kept in {}",
                kept.display()
            ),
            Self::RecordsSetAside { first, last, path } => write!(
                f,
                "set aside offsets {first} to {last} in {}, because they leave the log though they \
                 may have been acknowledged; read them with `zurau dump-log`",
                path.display()
            ),
            Self::SetAsideRecordsExpired { path } => {
                write!(f, "removed {}, because the topic's retention had passed it", path.display())
            }
            Self::DamageSetAside { damage, copy } => write!(
                f,
                "{damage}; the log now ends there, and the rest of the file is kept as {}",
                copy.display()
            ),
            Self::SyncedRecordsMissing { partition, from, to } => {
                write!(f, "{partition} ends at offset {from}, though it was synced up to {to}")
            }
            Self::IndexesRebuilt { segment } => write!(
                f,
                "rebuilt the indexes of {}, because one was missing or damaged",
                segment.display()
            ),
            Self::FileIgnored { damage } => write!(f, "{damage}; going on without it"),
            Self::LogSetAside { partition, path } => write!(
                f,
                "{partition}: set aside as {}, because ZooKeeper neither assigns this log to the \
                 broker nor shows that it was to be deleted",
                path.display()
            ),
            Self::FolderIgnored { path } => {
                write!(f, "leaving {} alone, because it is not a partition", path.display())
            }
            Self::DirectoryOffline { directory, cause } => {
                write!(f, "log directory {} is offline: {cause}", directory.display())
            }
            Self::DirectoryFull { directory } => write!(
                f,
                "log directory {} is full, and takes no writes until space is freed: lower \
                 retention.ms or retention.bytes, delete a topic, or enlarge the disk",
                directory.display()
            ),
            Self::DirectoryFreed { directory } => {
                write!(f, "log directory {} has space again, and takes writes", directory.display())
            }
            Self::FlushLimits { bytes, ms } => write!(
                f,
                "logs are flushed past {bytes} unflushed bytes, or when one has waited {ms} ms"
            ),
            Self::Synced { partition, others, bytes, ms, cause } => {
                write!(f, "synced {bytes} bytes of {partition}")?;
                if *others > 0 {
                    write!(f, " and {others} more logs")?;
                }
                write!(f, " in {ms} ms, because {cause}")
            }
            Self::SegmentRolled { partition, base, cause } => {
                write!(f, "{partition} starts a new segment at offset {base}, because {cause}")
            }
            Self::LogStartRaised { partition, log_start, cause } => {
                write!(f, "{partition} now starts at offset {log_start}, because {cause}")
            }
            Self::SegmentsDeleted { partition, segments, bytes, log_start } => write!(
                f,
                "deleted {segments} segments of {partition} with {bytes} bytes, because they lay \
                 below its log start offset {log_start}"
            ),
            Self::Compacted { partition, end, pass, cause } => write!(
                f,
                "compacted {partition} up to offset {end}: read {} records and kept {}, {} bytes \
                 became {}, in {} ms, because {cause}",
                pass.records_read, pass.records_kept, pass.bytes_read, pass.bytes_kept, pass.ms
            ),
            Self::CompactionGivenUp { partition, cause } => {
                write!(f, "{partition} will not be compacted until it is repaired: {cause}")
            }
            Self::LogMoved { partition, to } => write!(f, "moved {partition} to {}", to.display()),
            Self::MoveGivenUp { partition, to, cause } => {
                write!(f, "{partition} stays where it is and not in {}: {cause}", to.display())
            }
        }
    }
}
