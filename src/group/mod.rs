//! The group coordinator.

mod record;
mod text;

pub use record::{Commit, GroupRecord, MemberRecord, OffsetsRecord};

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
zurau_zk::number_type! {
    /// Rises with every rebalance of a group.
    Generation(i32)
}

/// The protocol type of consumers, the only members whose subscriptions the coordinator reads.
const CONSUMER: &str = "consumer";
