//! A record to be sent, the result of sending it, and the producer's errors.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::SetOnce;
use tokio::time::Instant;
use zurau_wire::ids::{Offset, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Header;

use crate::cluster::ClusterError;

/// A record to be sent.
#[derive(Clone, Copy)]
pub struct ProducerRecord<'a> {
    pub topic: &'a TopicName,
    /// `None` leaves the choice to the partitioner.
    pub partition: Option<i32>,
    /// `None` means the current time.
    pub timestamp: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [Header<'a>],
}

impl<'a> ProducerRecord<'a> {
    pub fn new(topic: &'a TopicName, value: &'a [u8]) -> Self {
        Self {
            topic,
            partition: None,
            timestamp: None,
            key: None,
            value: Some(value),
            headers: &[],
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum ProducerError {
    #[error(transparent)]
    Cluster(Arc<ClusterError>),
    #[error("Topic '{0}' does not exist, and the cluster did not create it")]
    NoTopic(TopicName),
    #[error("Partition {0} does not exist")]
    NoPartition(TopicPartition),
    #[error("The record needs {size} bytes, and {setting} allows {limit}")]
    TooLarge { size: usize, setting: &'static str, limit: usize },
    #[error("buffer.memory stayed full for max.block.ms ({} ms)", .0.as_millis())]
    BufferFull(Duration),
    #[error("Not delivered within delivery.timeout.ms. {0}")]
    Expired(Box<ProducerError>),
    #[error("Partition {0} had no leader that could be reached")]
    NoLeader(TopicPartition),
    #[error("A newer producer has this transactional.id, or the transaction timed out")]
    Fenced,
    #[error("The transaction must be aborted, because a part of it failed. {0}")]
    MustAbort(Box<ProducerError>),
    #[error("The producer was used wrongly: {0}")]
    Misuse(&'static str),
    #[error("The producer was dropped before the record was delivered")]
    Dropped,
}

impl From<ClusterError> for ProducerError {
    fn from(error: ClusterError) -> Self {
        match error.code() {
            Some(ErrorCode::InvalidProducerEpoch | ErrorCode::ProducerFenced) => Self::Fenced,
            _ => Self::Cluster(Arc::new(error)),
        }
    }
}

impl ProducerError {
    pub(super) fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Cluster(error) => error.code(),
            _ => None,
        }
    }

    pub(super) fn is_retriable(&self) -> bool {
        matches!(self, Self::Cluster(error) if error.is_retriable())
    }
}

/// Where and when a record was stored.
#[derive(Clone, Copy, Debug)]
pub struct RecordMetadata {
    pub partition: i32,
    /// Unknown under `acks=0`.
    pub offset: Option<Offset>,
    pub acknowledged: Instant,
}

/// The result shared by all records of a batch. Its offset is that of the first record.
pub(super) type BatchResult = Arc<SetOnce<Result<RecordMetadata, ProducerError>>>;

/// A handle to one record's result. The record is sent even if the handle is dropped.
pub struct Delivery {
    pub(super) batch_result: BatchResult,
    pub(super) index: i32,
}

impl Delivery {
    /// `None` while the record is on its way.
    pub fn outcome(&self) -> Option<Result<RecordMetadata, ProducerError>> {
        self.batch_result.get().map(|batch_result| self.of_record(batch_result))
    }

    pub async fn wait(&self) -> Result<RecordMetadata, ProducerError> {
        self.of_record(self.batch_result.wait().await)
    }

    fn of_record(
        &self,
        batch_result: &Result<RecordMetadata, ProducerError>,
    ) -> Result<RecordMetadata, ProducerError> {
        let first = batch_result.clone()?;
        Ok(RecordMetadata {
            offset: first.offset.map(|base| base + i64::from(self.index)),
            ..first
        })
    }
}
