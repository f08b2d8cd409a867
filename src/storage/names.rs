//! Kafka's names for the files of a log and for the directories of logs.

use std::fmt;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use uuid::Uuid;
use zurau_wire::ids::{Offset, TopicPartition};

pub const EPOCHS_FILE: &str = "leader-epoch-checkpoint";
pub const INCARNATION_FILE: &str = "zurau-topic-incarnation";
pub const PARTITION_METADATA_FILE: &str = "partition.metadata";
/// Holds a folder for each [`Truncated`].
pub const TRUNCATED_FOLDER: &str = "zurau-truncated";
/// A segment that a repair is writing.
pub const REPAIR_FILE: &str = "zurau-repair.tmp";
/// No topic has a `~` in its name.
pub const STRAY_TAG: &str = "~stray.";

/// The longest name that Linux's file systems take.
const LONGEST_NAME: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileKind {
    Log,
    OffsetIndex,
    TimeIndex,
    TransactionIndex,
    Snapshot,
    /// Empty. Says that the segment before this offset ends exactly here and is not yet synced,
    /// which lets recovery tell a lost tail from a gap left by compaction.
    Unsynced,
}

impl FileKind {
    pub const INDEXES: [Self; 3] = [Self::OffsetIndex, Self::TimeIndex, Self::TransactionIndex];
    const EXTENSIONS: [(Self, &str); 6] = [
        (Self::Log, "log"),
        (Self::OffsetIndex, "index"),
        (Self::TimeIndex, "timeindex"),
        (Self::TransactionIndex, "txnindex"),
        (Self::Snapshot, "snapshot"),
        (Self::Unsynced, "unsynced"),
    ];

    pub fn path(self, directory: &Path, offset: Offset) -> PathBuf {
        FileName { offset, kind: self, stage: Stage::Live }.path(directory)
    }
}

/// Where a file is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The cleaner is writing it.
    Cleaned,
    /// It is complete, and about to replace the segments that it overlaps.
    Swap,
    Live,
    Deleted,
}

impl Stage {
    const SUFFIXES: [(Self, &str); 4] = [
        (Self::Cleaned, ".cleaned"),
        (Self::Swap, ".swap"),
        (Self::Live, ""),
        (Self::Deleted, ".deleted"),
    ];
}

/// A name such as `00000000000000000042.index.swap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileName {
    pub offset: Offset,
    pub kind: FileKind,
    pub stage: Stage,
}

impl FileName {
    pub fn parse(name: &str) -> Option<Self> {
        let (digits, rest) = name.split_once('.')?;
        let offset = Offset::known(digits.parse().ok().filter(|_| digits.len() == 20)?)?;
        let (extension, suffix) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
        let (kind, _) = FileKind::EXTENSIONS.into_iter().find(|known| known.1 == extension)?;
        let (stage, _) = Stage::SUFFIXES.into_iter().find(|known| known.1 == suffix)?;
        Some(Self { offset, kind, stage })
    }

    pub fn path(self, directory: &Path) -> PathBuf {
        let (_, extension) = FileKind::EXTENSIONS[self.kind as usize];
        let (_, suffix) = Stage::SUFFIXES[self.stage as usize];
        directory.join(format!("{:020}.{extension}{suffix}", self.offset.0))
    }

    #[must_use]
    pub fn at(self, stage: Stage) -> Self {
        Self { stage, ..self }
    }
}

/// What a directory inside a log directory is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Folder {
    /// `orders-0`
    Current(TopicPartition),
    /// `orders-0.<uuid>-future`: the copy of a log that is moving here.
    Future(TopicPartition),
    /// `orders-0.<uuid>-delete`
    Deleted,
    /// `orders~stray.<uuid>-0`: a log that was set aside. Kafka 2.4.1 does not start beside a
    /// folder whose name does not end in a partition's number, so this cannot be Kafka 3's
    /// `-stray`.
    Stray,
}

impl Folder {
    pub fn parse(name: &str) -> Option<Self> {
        let tagged =
            |tag| name.strip_suffix(tag)?.rsplit_once('.')?.0.parse::<TopicPartition>().ok();
        (tagged("-delete").map(|_| Self::Deleted))
            .or_else(|| tagged("-future").map(Self::Future))
            .or_else(|| name.contains(STRAY_TAG).then_some(Self::Stray))
            .or_else(|| name.parse().ok().map(Self::Current))
    }

    pub fn future_name(partition: &TopicPartition) -> String {
        format!("{partition}.{}-future", Uuid::new_v4().simple())
    }

    pub fn delete_name(partition: &TopicPartition) -> String {
        let suffix = format!("-{}.{}-delete", partition.partition, Uuid::new_v4().simple());
        with_suffix(&partition.topic, &suffix)
    }

    pub fn stray_name(partition: &TopicPartition) -> String {
        let suffix = format!("{STRAY_TAG}{}-{}", Uuid::new_v4().simple(), partition.partition);
        with_suffix(&partition.topic, &suffix)
    }
}

/// Records that were cut off a log and set aside. It prints as the name of their folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Truncated {
    pub first: Offset,
    pub last: Offset,
    pub time_ms: i64,
}

impl Truncated {
    pub fn parse(name: &str) -> Option<Self> {
        let (first, last, time_ms) = name.split(['-', '.']).collect_tuple()?;
        let (first, last, time_ms) =
            (first.parse().ok()?, last.parse().ok()?, time_ms.parse().ok()?);
        Some(Self { first, last, time_ms }).filter(|it| it.to_string() == name)
    }

    /// Where the files are, given the log's folder.
    pub fn path(self, folder: &Path) -> PathBuf {
        folder.join(TRUNCATED_FOLDER).join(self.to_string())
    }
}

impl fmt::Display for Truncated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}.{}", self.first, self.last, self.time_ms)
    }
}

/// What an operator must be told about a log. DescribeLogDirs has no field for it, so like a stray
/// it is listed under a name that no topic can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    Truncated(Truncated),
    Damaged { first: Offset, last: Offset },
}

impl Notice {
    pub fn name(self, topic: &str) -> String {
        match self {
            Self::Truncated(truncated) => format!("{topic}~truncated.{truncated}"),
            Self::Damaged { first, last } => format!("{topic}~damaged.{first}-{last}"),
        }
    }

    /// Reads a name that is followed by `-` and the partition's number.
    pub fn parse(listed: &str) -> Option<(TopicPartition, Self)> {
        let (topic, rest) = listed.split_once('~')?;
        let (notice, partition) = rest.rsplit_once('-')?;
        let notice = match notice.split_once('.')? {
            ("truncated", name) => Self::Truncated(Truncated::parse(name)?),
            ("damaged", offsets) => {
                let (first, last) = offsets.split_once('-')?;
                Self::Damaged { first: first.parse().ok()?, last: last.parse().ok()? }
            }
            _ => return None,
        };
        Some((format!("{topic}-{partition}").parse().ok()?, notice))
    }
}

/// Shortens a long topic, so that the file system takes the name.
fn with_suffix(topic: &str, suffix: &str) -> String {
    format!("{}{suffix}", &topic[..topic.len().min(LONGEST_NAME - suffix.len())])
}

#[cfg(test)]
mod tests {
    use zurau_wire::ids::TopicName;

    use super::*;

    #[test]
    fn every_file_name_parses_back() {
        for (kind, _) in FileKind::EXTENSIONS {
            for (stage, _) in Stage::SUFFIXES {
                let name = FileName { offset: Offset(42), kind, stage };
                assert_eq!(FileName::parse(name.path(Path::new("")).to_str().unwrap()), Some(name));
            }
        }
        for stray in ["42.log", "00000000000000000042.log.bak", EPOCHS_FILE] {
            assert_eq!(FileName::parse(stray), None);
        }
    }

    #[test]
    fn folders_are_told_apart_by_name() {
        let partition = TopicName::new("a.b-delete").unwrap().partition(3);
        assert_eq!(Folder::parse("a.b-delete-3"), Some(Folder::Current(partition.clone())));
        assert_eq!(
            Folder::parse(&Folder::future_name(&partition)),
            Some(Folder::Future(partition))
        );
        let longest = Folder::delete_name(&TopicName::new(&"x".repeat(249)).unwrap().partition(7));
        assert_eq!((longest.len(), Folder::parse(&longest)), (255, Some(Folder::Deleted)));
        for stray in ["lost+found", "backup-2026-01", "to-delete", ".snapshot"] {
            assert_eq!(Folder::parse(stray), None, "{stray}");
        }
    }
}
