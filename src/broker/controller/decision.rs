//! What a broker decides as a member of the cluster and as its controller, each with its cause.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;
use zurau_wire::ids::{
    BrokerEpoch, BrokerId, ControllerEpoch, LeaderEpoch, TopicName, TopicPartition,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Decision {
    Registered {
        broker: BrokerId,
        epoch: BrokerEpoch,
    },
    BecameController {
        broker: BrokerId,
        epoch: ControllerEpoch,
    },
    Resigned {
        broker: BrokerId,
        epoch: ControllerEpoch,
        cause: String,
    },
    /// A write was refused because another controller has been elected.
    Fenced {
        broker: BrokerId,
        epoch: ControllerEpoch,
    },
    BrokerJoined {
        broker: BrokerId,
        epoch: BrokerEpoch,
    },
    BrokerRestarted {
        broker: BrokerId,
        epoch: BrokerEpoch,
    },
    BrokerStopping {
        broker: BrokerId,
    },
    BrokerLeft {
        broker: BrokerId,
    },
    ReplicasFailed {
        broker: BrokerId,
        replicas: usize,
    },
    LeaderElected(Transition),
    /// The leader was not in `lost_isr`, so committed records may be gone.
    UncleanElection {
        partition: TopicPartition,
        leader: BrokerId,
        lost_isr: Vec<BrokerId>,
    },
    /// The same leader under a new epoch, perhaps with a smaller ISR.
    LeaderKept(Transition),
    PartitionOffline(Transition),
    ReassignmentStarted {
        partition: TopicPartition,
        from: Vec<BrokerId>,
        to: Vec<BrokerId>,
    },
    ReassignmentEnded {
        partition: TopicPartition,
        replicas: Vec<BrokerId>,
    },
    DeletionStarted {
        topic: TopicName,
        absent: Vec<BrokerId>,
    },
    TopicDeleted {
        topic: TopicName,
    },
    Skipped {
        what: String,
        cause: String,
    },
}

/// A partition's state after the controller changed it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Transition {
    pub partition: TopicPartition,
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub isr: Vec<BrokerId>,
    pub cause: Cause,
}

/// Why the controller changed a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", content = "broker", rename_all = "snake_case")]
pub enum Cause {
    Created,
    Gone(BrokerId),
    LogFailed(BrokerId),
    Restarted(BrokerId),
    InDoubt(BrokerId),
    Stopping(BrokerId),
    Unassigned(BrokerId),
    Returned(BrokerId),
    Preferred(BrokerId),
    Reassignment,
    MostComplete,
    Unclean,
}

impl zurau_wire::decision::Decision for Decision {
    fn is_warning(&self) -> bool {
        matches!(
            self,
            Self::Fenced { .. }
                | Self::ReplicasFailed { .. }
                | Self::UncleanElection { .. }
                | Self::PartitionOffline(_)
                | Self::Skipped { .. }
        )
    }
}

fn list(brokers: &[BrokerId]) -> String {
    format!("[{}]", brokers.iter().format(","))
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registered { broker, epoch } => {
                write!(f, "Registered in ZooKeeper as broker {broker} with broker epoch {epoch}")
            }
            Self::BecameController { broker, epoch } => {
                write!(f, "Broker {broker} is the controller of epoch {epoch}: it won /controller")
            }
            Self::Resigned { broker, epoch, cause } => {
                write!(f, "Broker {broker} resigns as the controller of epoch {epoch}: {cause}")
            }
            Self::Fenced { broker, epoch } => write!(
                f,
                "Broker {broker} resigns as the controller of epoch {epoch}: its write failed the \
                 epoch check, so another controller has been elected"
            ),
            Self::BrokerJoined { broker, epoch } => {
                write!(f, "Broker {broker} is live: it registered with broker epoch {epoch}")
            }
            Self::BrokerRestarted { broker, epoch } => {
                write!(f, "Broker {broker} was away: it registered anew with broker epoch {epoch}")
            }
            Self::BrokerStopping { broker } => {
                write!(f, "Broker {broker} hands over its partitions: it asked to shut down")
            }
            Self::BrokerLeft { broker } => {
                write!(f, "Broker {broker} is gone: its registration in ZooKeeper has ended")
            }
            Self::ReplicasFailed { broker, replicas } => {
                write!(f, "{replicas} replicas on broker {broker} are offline: their log failed")
            }
            Self::LeaderElected(to) => write!(f, "{} is led by {to}", to.partition),
            Self::LeaderKept(to) => write!(f, "{} is still led by {to}", to.partition),
            Self::PartitionOffline(to) => write!(f, "{} is offline, led by {to}", to.partition),
            Self::UncleanElection { partition, leader, lost_isr } => write!(
                f,
                "{partition} is led by broker {leader} after an unclean election: none of the ISR \
                 {} is available, and committed records that broker {leader} lacks are lost",
                list(lost_isr)
            ),
            Self::ReassignmentStarted { partition, from, to } => {
                write!(f, "{partition} starts to move from {} to {}", list(from), list(to))
            }
            Self::ReassignmentEnded { partition, replicas } => {
                write!(f, "{partition} is reassigned: its replicas are {}", list(replicas))
            }
            Self::DeletionStarted { topic, absent } if absent.is_empty() => {
                write!(f, "Topic {topic} is being deleted: it was marked for deletion")
            }
            Self::DeletionStarted { topic, absent } => write!(
                f,
                "Topic {topic} is being deleted, which cannot end until brokers {} are back",
                list(absent)
            ),
            Self::TopicDeleted { topic } => {
                write!(f, "Topic {topic} is deleted: every replica has been removed")
            }
            Self::Skipped { what, cause } => write!(f, "Skipping {what}: {cause}"),
        }
    }
}

impl fmt::Display for Transition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.leader {
            Some(leader) => write!(f, "broker {leader}")?,
            None => write!(f, "nobody")?,
        }
        write!(f, " in epoch {} with ISR {}: {}", self.leader_epoch, list(&self.isr), self.cause)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Created => write!(f, "the partition is new"),
            Self::Gone(broker) => write!(f, "broker {broker} is gone"),
            Self::LogFailed(broker) => write!(f, "its log on broker {broker} failed"),
            Self::Restarted(broker) => write!(f, "broker {broker} was away"),
            Self::InDoubt(broker) => write!(f, "broker {broker} may have lost records"),
            Self::Stopping(broker) => write!(f, "broker {broker} is shutting down"),
            Self::Unassigned(broker) => write!(f, "broker {broker} is no longer a replica"),
            Self::Returned(broker) => write!(f, "in-sync broker {broker} is back"),
            Self::Preferred(broker) => write!(f, "broker {broker} is the preferred leader"),
            Self::Reassignment => write!(f, "it is being reassigned"),
            Self::MostComplete => {
                write!(f, "all replicas have reported, and its log is the most complete")
            }
            Self::Unclean => write!(f, "no in-sync replica is available"),
        }
    }
}
