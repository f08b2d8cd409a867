//! The decisions that report a coordinator's loading and resignation.

use std::fmt;

use serde::Serialize;
use zurau_wire::ids::{LeaderEpoch, Offset, TopicPartition};

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Decision {
    CoordinatorLoaded {
        partition: TopicPartition,
        epoch: LeaderEpoch,
        records: u64,
        unreadable: u64,
        milliseconds: u128,
    },
    CoordinatorResigned {
        partition: TopicPartition,
    },
    RecordUnreadable {
        partition: TopicPartition,
        offset: Offset,
        /// The group or transactional id, if the key still tells it.
        owner: Option<String>,
        reason: String,
    },
    LoadFailed {
        partition: TopicPartition,
        offset: Offset,
        reason: String,
    },
}

impl zurau_wire::decision::Decision for Decision {
    fn is_warning(&self) -> bool {
        match self {
            Self::CoordinatorLoaded { unreadable, .. } => *unreadable > 0,
            Self::CoordinatorResigned { .. } => false,
            Self::RecordUnreadable { .. } | Self::LoadFailed { .. } => true,
        }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CoordinatorLoaded { partition, epoch, records, unreadable, milliseconds } => {
                write!(f, "coordinating {partition} as its leader in epoch {epoch}: ")?;
                write!(f, "loaded {records} records in {milliseconds} ms")?;
                if *unreadable > 0 { write!(f, ", and skipped {unreadable}") } else { Ok(()) }
            }
            Self::CoordinatorResigned { partition } => {
                write!(f, "no longer coordinating {partition}: this broker does not lead it")
            }
            Self::RecordUnreadable { partition, offset, owner, reason } => {
                write!(f, "skipping the record at offset {offset} of {partition}")?;
                owner.iter().try_for_each(|owner| write!(f, ", which belongs to {owner:?}"))?;
                write!(f, ": {reason}")
            }
            Self::LoadFailed { partition, offset, reason } => {
                write!(
                    f,
                    "cannot coordinate {partition} until offset {offset} can be read: {reason}"
                )
            }
        }
    }
}
