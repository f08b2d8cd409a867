//! What the transaction coordinator decided, and why.

use std::fmt;

use serde::Serialize;
use zurau_wire::ids::{ProducerEpoch, ProducerId, TopicPartition};

use super::TransactionalId;

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Decision {
    ProducerIdsTaken { first: ProducerId, last: ProducerId, source: &'static str },
    NoProducerIds { error: String },
    ProducerStarted { id: TransactionalId, producer_id: ProducerId, epoch: ProducerEpoch },
    ProducerFenced { id: TransactionalId, epoch: ProducerEpoch, cause: FenceCause },
    TransactionResumed { id: TransactionalId, commit: bool },
    MarkerDelayed { id: TransactionalId, partition: TopicPartition, error: String },
    TransactionalIdsExpired { count: usize },
    TransactionalIdKept { id: TransactionalId, error: String },
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FenceCause {
    Replaced,
    TimedOut,
}

impl zurau_wire::decision::Decision for Decision {
    fn is_warning(&self) -> bool {
        matches!(
            self,
            Self::NoProducerIds { .. }
                | Self::MarkerDelayed { .. }
                | Self::TransactionalIdKept { .. }
        )
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ProducerIdsTaken { first, last, source } => {
                write!(f, "took the producer ids {first} to {last} from {source}")
            }
            Self::NoProducerIds { error } => write!(f, "cannot take more producer ids: {error}"),
            Self::ProducerStarted { id, producer_id, epoch } => {
                write!(f, "transactional id {id:?} goes to producer {producer_id} at epoch {epoch}")
            }
            Self::ProducerFenced { id, epoch, cause } => {
                let cause = match cause {
                    FenceCause::Replaced => "another producer has started with that id",
                    FenceCause::TimedOut => "it has outlasted its transaction.timeout.ms",
                };
                write!(f, "aborting the transaction of {id:?} and fencing epoch {epoch}: {cause}")
            }
            Self::TransactionResumed { id, commit } => {
                let end = if *commit { "commit" } else { "abort" };
                write!(f, "finishing the {end} of {id:?}, which the last coordinator began")
            }
            Self::MarkerDelayed { id, partition, error } => {
                write!(f, "still trying to end the transaction of {id:?} in {partition}: {error}")
            }
            Self::TransactionalIdsExpired { count } => write!(
                f,
                "forgetting {count} of the transactional ids: unused for \
                 transactional.id.expiration.ms"
            ),
            Self::TransactionalIdKept { id, error } => {
                write!(f, "cannot store the expiry of transactional id {id:?}: {error}")
            }
        }
    }
}
