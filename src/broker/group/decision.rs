//! What the group coordinator decided, and why.

use std::fmt;

use serde::Serialize;

use super::{Generation, GroupId, InstanceId, MemberId};

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Decision {
    RebalanceStarted {
        group: GroupId,
        generation: Generation,
        cause: RebalanceCause,
        #[serde(skip_serializing_if = "Option::is_none")]
        client_reason: Option<String>,
    },
    GenerationFormed {
        group: GroupId,
        generation: Generation,
        members: usize,
        leader: MemberId,
    },
    GroupEmptied {
        group: GroupId,
        generation: Generation,
    },
    MemberRemoved {
        group: GroupId,
        member: MemberId,
        cause: RemovalCause,
        #[serde(skip_serializing_if = "Option::is_none")]
        client_reason: Option<String>,
    },
    InstanceReplaced {
        group: GroupId,
        instance: InstanceId,
        member: MemberId,
    },
    OffsetsDropped {
        group: GroupId,
        offsets: usize,
        cause: DropCause,
    },
    GroupDropped {
        group: GroupId,
        cause: DropCause,
    },
    GroupWriteFailed {
        group: GroupId,
        error: String,
    },
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RebalanceCause {
    Joined(MemberId),
    Rejoined(MemberId),
    Removed(MemberId),
    AssignmentNotStored,
    Oversized,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RemovalCause {
    Left,
    SessionExpired,
    DidNotRejoin,
    DidNotSync,
    GroupFull,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DropCause {
    Requested,
    Expired,
    TopicDeleted,
}

impl zurau_wire::decision::Decision for Decision {
    fn is_warning(&self) -> bool {
        matches!(self, Self::GroupWriteFailed { .. })
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RebalanceStarted { group, generation, cause, client_reason } => {
                write!(f, "group {group:?} rebalances after generation {generation}: {cause}")?;
                quote(f, client_reason)
            }
            Self::GenerationFormed { group, generation, members, leader } => write!(
                f,
                "group {group:?} is in generation {generation}: {members} joined, {leader:?} leads"
            ),
            Self::GroupEmptied { group, generation } => {
                write!(f, "group {group:?} is empty in generation {generation}")
            }
            Self::MemberRemoved { group, member, cause, client_reason } => {
                write!(f, "group {group:?} loses member {member:?}: {cause}")?;
                quote(f, client_reason)
            }
            Self::InstanceReplaced { group, instance, member } => {
                write!(f, "static member {instance:?} of group {group:?} came back as {member:?}")
            }
            Self::OffsetsDropped { group, offsets, cause } => {
                write!(f, "dropping {offsets} of the offsets of group {group:?}: {cause}")
            }
            Self::GroupDropped { group, cause } => write!(f, "dropping group {group:?}: {cause}"),
            Self::GroupWriteFailed { group, error } => {
                write!(f, "cannot store a change to group {group:?}: {error}")
            }
        }
    }
}

fn quote(f: &mut fmt::Formatter<'_>, client_reason: &Option<String>) -> fmt::Result {
    client_reason.iter().try_for_each(|reason| write!(f, "; the client says {reason:?}"))
}

impl fmt::Display for RebalanceCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Joined(member) => write!(f, "{member:?} joined"),
            Self::Rejoined(member) => write!(f, "{member:?} joined again"),
            Self::Removed(member) => write!(f, "{member:?} is gone"),
            Self::AssignmentNotStored => f.write_str("its assignment could not be stored"),
            Self::Oversized => f.write_str("it has more members than group.max.size"),
        }
    }
}

impl fmt::Display for RemovalCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Left => "it left",
            Self::SessionExpired => "its session timed out",
            Self::DidNotRejoin => "it did not join again within the rebalance timeout",
            Self::DidNotSync => "it sent no SyncGroup within the rebalance timeout",
            Self::GroupFull => "the group has more members than group.max.size",
        })
    }
}

impl fmt::Display for DropCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Requested => "a client asked for it",
            Self::Expired => "the retention time has passed",
            Self::TopicDeleted => "the topic was deleted",
        })
    }
}
