//! Why a call to a cluster failed, in words that say what to do next.

use itertools::Itertools;
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::{self, ErrorCode, StrBytes};

use crate::{ClientError, Failure};

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("No broker answers ({}); check the address, and that a broker runs there", list(.0))]
    NoBroker(Vec<ClientError>),
    #[error(
        "Cannot reach broker {0} at the address that it advertises ({1}); check that it runs, and \
         its advertised.listeners"
    )]
    Unreachable(BrokerId, ClientError),
    /// The request may or may not have been applied.
    #[error("A request to broker {0} failed ({1})")]
    Failed(BrokerId, ClientError),
    #[error("Broker {0} is not among the cluster's live brokers")]
    UnknownBroker(BrokerId),
    #[error("The cluster has no controller; check that its brokers can reach ZooKeeper")]
    NoController,
    #[error(
        "No coordinator is available; {0} needs a live leader, and cannot be created with fewer \
         brokers than {1}"
    )]
    NoCoordinator(&'static str, &'static str),
    /// A broker's answer, with its own explanation if it gave one.
    #[error("{}", .message.clone().unwrap_or_else(|| explain(*.code)))]
    Refused { code: ErrorCode, message: Option<String> },
}

fn list(errors: &[ClientError]) -> String {
    errors.iter().unique_by(|error| &error.address).join("; ")
}

/// Most responses have no room for a message, so the way out of a refusal is told here.
fn explain(code: ErrorCode) -> String {
    use ErrorCode::*;
    let way_out = match code {
        TopicAuthorizationFailed
        | GroupAuthorizationFailed
        | ClusterAuthorizationFailed
        | TransactionalIdAuthorizationFailed => "this user needs an ACL; see `zurau acls --list`",
        InvalidSessionTimeout => {
            "set session.timeout.ms between the broker's group.min.session.timeout.ms and \
             group.max.session.timeout.ms"
        }
        InvalidTransactionTimeout => {
            "keep transaction.timeout.ms within the broker's transaction.max.timeout.ms"
        }
        InconsistentGroupProtocol => "use the partition.assignment.strategy of the other members",
        FencedInstanceId => "give each consumer a group.instance.id of its own",
        GroupMaxSizeReached => "stop a member, or raise the broker's group.max.size",
        NotEnoughReplicas | NotEnoughReplicasAfterAppend => {
            "fewer replicas than min.insync.replicas are in sync, and `zurau status` shows why"
        }
        _ => return format!("The broker answered {code}"),
    };
    format!("The broker answered {code}: {way_out}")
}

impl ClusterError {
    /// The result that a response's `error_code` and `error_message` stand for.
    pub fn check(code: i16, message: &Option<StrBytes>) -> Result<(), Self> {
        let message = message.as_deref().filter(|text| !text.is_empty()).map(str::to_owned);
        protocol::outcome(code).map_err(|code| Self::Refused { code, message })
    }

    pub fn code(&self) -> Option<ErrorCode> {
        match *self {
            Self::Refused { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Whether the same request may succeed later, perhaps at another broker.
    pub fn is_retriable(&self) -> bool {
        match self {
            Self::Failed(_, error) => {
                matches!(error.failure, Failure::TimedOut(_) | Failure::Frame(_))
            }
            Self::Refused { code, .. } => code.is_retriable(),
            _ => true,
        }
    }
}

impl From<ErrorCode> for ClusterError {
    fn from(code: ErrorCode) -> Self {
        Self::Refused { code, message: None }
    }
}
