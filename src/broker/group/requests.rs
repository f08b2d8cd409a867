//! What clients ask of the group coordinator and what it answers, free of API versions.

use std::collections::BTreeMap;

use bytes::Bytes;
use uuid::Uuid;
use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::{Generation, GroupId, InstanceId, MemberId, MemberRecord};
use crate::coordinator::Producer;

/// Who a client says it is. The member id is empty when it has none.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub member: MemberId,
    pub instance: Option<InstanceId>,
}

/// A member, and the generation that it believes to be in.
#[derive(Clone, Debug)]
pub struct Caller {
    pub identity: Identity,
    pub generation: Generation,
}

impl Caller {
    /// A client that claims no place in the group.
    pub fn non_member() -> Self {
        Self { identity: Identity::default(), generation: Generation::NONE }
    }
}

pub enum Committer {
    /// With a negative generation, a consumer that chooses its partitions itself.
    Consumer(Caller),
    /// A producer, and the consumer whose offsets it commits (KIP-447).
    Transaction(Producer, Caller),
}

#[derive(Clone, Debug)]
pub struct Join {
    pub identity: Identity,
    pub protocol_type: String,
    pub profile: MemberMetadata,
    /// Whether a new member gets MEMBER_ID_REQUIRED first, so that its retries add no more members.
    pub needs_member_id: bool,
    /// Whether the client can be told that it leads, but is not to assign (KIP-814).
    pub can_skip_assignment: bool,
    /// Why the client joins, in its own words, for the log.
    pub reason: Option<String>,
    /// What makes the member id unique, should one be given out.
    pub nonce: Uuid,
}

/// What a member says about itself when it joins.
#[derive(Clone, Debug)]
pub struct MemberMetadata {
    pub client_id: String,
    pub client_host: String,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    /// In order of preference.
    pub protocols: Vec<Protocol>,
}

/// A way of dividing the work, such as an assignor, with what its leader needs to know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub name: String,
    pub metadata: Bytes,
}

/// What the members of a generation have agreed on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChosenProtocol {
    pub protocol_type: String,
    pub name: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum JoinResult {
    Joined(Joined),
    MemberIdRequired(MemberId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Joined {
    pub member: MemberId,
    pub generation: Generation,
    pub protocol: ChosenProtocol,
    pub leader: MemberId,
    /// Set for a static leader that has restarted in a stable group, whose assignment stands.
    pub skips_assignment: bool,
    /// Empty for all but the leader.
    pub members: Vec<MemberRecord>,
}

#[derive(Debug, Default)]
pub struct Description {
    pub state: &'static str,
    pub protocol_type: String,
    /// Empty unless the group is stable, as are the members' subscriptions and assignments.
    pub protocol: String,
    pub members: Vec<MemberRecord>,
}

#[derive(Debug)]
pub struct Listing {
    pub id: GroupId,
    pub state: &'static str,
    pub protocol_type: String,
}

/// Where a group stands in the partitions that it reads, for measuring its lag.
pub struct GroupCommits {
    pub id: GroupId,
    pub members: usize,
    pub offsets: Vec<(TopicPartition, Offset)>,
}

/// The partitions of a request that failed. The others succeeded.
pub type PartitionErrors = BTreeMap<TopicPartition, ErrorCode>;
