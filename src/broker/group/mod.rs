//! The group coordinator: who is in each group, and where each group resumes.
//!
//! `membership` is the rebalance protocol of one group, and `offsets` the commits of all. `machine`
//! joins them into the coordinator of one partition of `__consumer_offsets`, and `service` runs one
//! for each partition that this broker leads.

mod decision;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod machine;
mod members;
mod membership;
mod offsets;
mod record;
mod requests;
mod service;
mod settings;
#[cfg(test)]
mod tests;
mod text;

pub use machine::GroupCoordinator;
pub use record::{Commit, GroupRecord, MemberRecord, OffsetsRecord};
pub use requests::{
    Caller, ChosenProtocol, Committer, Description, GroupCommits, Identity, Join, JoinResult,
    Joined, Listing, MemberMetadata, PartitionErrors, Protocol,
};
pub use service::Groups;
pub use settings::GroupSettings;
pub use zurau_wire::ids::Generation;

use crate::coordinator::name_type;

name_type! {
    /// A `group.id`.
    GroupId
}
name_type! {
    /// Given out by the coordinator, and good until the member leaves or its session ends.
    MemberId
}
name_type! {
    /// A `group.instance.id`: names a static member across its restarts.
    InstanceId
}

/// The protocol type of consumers, the only members whose subscriptions the coordinator reads.
const CONSUMER: &str = "consumer";
