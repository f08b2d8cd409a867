//! Why a leader refuses what a producer sent, and the error code for each reason.

use kafka_protocol::ResponseError;

use super::Corrupt;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidBatch {
    #[error("The batch is corrupt: {0}.")]
    Corrupt(#[from] Corrupt),
    #[error("The batch is invalid: {0}.")]
    Malformed(&'static str),
    #[error("Kafka's consumers cannot read {0}.")]
    Unreadable(&'static str),
    #[error("The records do not suit this version of Produce: {0}.")]
    Unsuited(&'static str),
    #[error("The batch has {size} bytes, and max.message.bytes allows {limit}.")]
    TooLarge { size: usize, limit: usize },
    #[error("The records have {size} bytes, and segment.bytes allows {limit}.")]
    LargerThanSegment { size: usize, limit: usize },
    #[error("zstd needs Produce v7 or later.")]
    ZstdTooEarly,
    #[error("zstd needs a message.format.version of 0.11.0 or later.")]
    Zstd,
    #[error("Headers, idempotence and transactions need message.format.version 0.11.0 or later.")]
    NeedsFormat2,
    #[error("Record {index} of the batch does not have the next offset.")]
    OffsetDelta { index: i32 },
    #[error("Compacted topic cannot accept message without key.")]
    MissingKey { index: i32 },
    #[error(
        "Timestamp {timestamp} is out of range: message.timestamp.difference.max.ms allows it to \
         differ from {now_ms} by {limit_ms} ms."
    )]
    Timestamp { index: i32, timestamp: i64, now_ms: i64, limit_ms: u64 },
    #[error("Producer should not set timestamp type to LogAppendTime.")]
    TimestampType,
}

impl InvalidBatch {
    pub fn code(&self) -> ResponseError {
        use Corrupt::{Checksum, DecompressedSize, Magic, Size};
        match self {
            // Clients retry this code, so it is only for what may have been damaged on the way.
            Self::Corrupt(Checksum { .. } | Magic(_) | Size(_)) => ResponseError::CorruptMessage,
            Self::Corrupt(DecompressedSize) | Self::TooLarge { .. } => {
                ResponseError::MessageTooLarge
            }
            Self::Corrupt(_)
            | Self::Malformed(_)
            | Self::Unreadable(_)
            | Self::Unsuited(_)
            | Self::OffsetDelta { .. }
            | Self::MissingKey { .. } => ResponseError::InvalidRecord,
            Self::LargerThanSegment { .. } => ResponseError::RecordListTooLarge,
            Self::Zstd | Self::ZstdTooEarly => ResponseError::UnsupportedCompressionType,
            Self::NeedsFormat2 => ResponseError::UnsupportedForMessageFormat,
            Self::Timestamp { .. } | Self::TimestampType => ResponseError::InvalidTimestamp,
        }
    }

    /// Whether Kafka gives the log start offset with this refusal.
    pub fn tells_log_start(&self) -> bool {
        use ResponseError::{CorruptMessage, MessageTooLarge, RecordListTooLarge};
        !matches!(self, Self::Unsuited(_) | Self::ZstdTooEarly)
            && !matches!(self.code(), CorruptMessage | MessageTooLarge | RecordListTooLarge)
    }

    /// The first record at fault, for Produce v8's `record_errors`.
    pub fn record_index(&self) -> Option<i32> {
        match *self {
            Self::OffsetDelta { index }
            | Self::MissingKey { index }
            | Self::Timestamp { index, .. } => Some(index),
            Self::TimestampType => Some(0),
            _ => None,
        }
    }
}
