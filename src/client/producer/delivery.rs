//! What becomes of a record that was handed to the producer.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::SetOnce;
use tokio::time::Instant;
use zurau_wire::ids::{Offset, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use crate::cluster::ClusterError;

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
    #[error("The transaction must be aborted, because a record of it failed. {0}")]
    MustAbort(Box<ProducerError>),
    #[error("The producer was used wrongly: {0}")]
    Misuse(&'static str),
    #[error("The producer was dropped before the record was delivered")]
    Dropped,
}

impl From<ClusterError> for ProducerError {
    fn from(error: ClusterError) -> Self {
        match error.code() {
            Some(ErrorCode::InvalidProducerEpoch) => Self::Fenced,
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
pub struct Delivered {
    pub partition: i32,
    /// Unknown under `acks=0`.
    pub offset: Option<Offset>,
    pub acknowledged: Instant,
}

/// The fate of a batch, told as that of its first record. All of its records share it.
pub(super) type Fate = Arc<SetOnce<Result<Delivered, ProducerError>>>;

/// A claim on one record's fate. The record is sent whether or not this is kept.
pub struct Delivery {
    pub(super) fate: Fate,
    pub(super) index: i32,
}

impl Delivery {
    /// `None` while the record is on its way.
    pub fn outcome(&self) -> Option<Result<Delivered, ProducerError>> {
        self.fate.get().map(|fate| self.of_record(fate))
    }

    pub async fn wait(&self) -> Result<Delivered, ProducerError> {
        self.of_record(self.fate.wait().await)
    }

    fn of_record(
        &self,
        fate: &Result<Delivered, ProducerError>,
    ) -> Result<Delivered, ProducerError> {
        let first = fate.clone()?;
        Ok(Delivered { offset: first.offset.map(|base| base + i64::from(self.index)), ..first })
    }
}
