//! The APIs of the group coordinator, and FindCoordinator.

mod admin;
mod find;
mod membership;
mod offset_fetch;
mod offsets;
mod outcomes;
mod zookeeper_offsets;

use kafka_protocol::messages;
use zurau_wire::protocol::ErrorCode;

use crate::coordinator::CoordinatorHandle;
use crate::group::GroupCoordinator;
use crate::server::Broker;
use crate::server::routes::{Route, route};

pub const ROUTES: &[Route] = &[
    route!(messages::FindCoordinatorRequest => find::find_coordinator),
    route!(messages::JoinGroupRequest => membership::join_group),
    route!(messages::SyncGroupRequest => membership::sync_group),
    route!(messages::HeartbeatRequest => membership::heartbeat),
    route!(messages::LeaveGroupRequest => membership::leave_group),
    route!(messages::OffsetCommitRequest => offsets::offset_commit),
    route!(messages::TxnOffsetCommitRequest => offsets::txn_offset_commit),
    route!(messages::OffsetFetchRequest => offset_fetch::offset_fetch),
    route!(messages::DescribeGroupsRequest => admin::describe_groups),
    route!(messages::ListGroupsRequest => admin::list_groups),
    route!(messages::DeleteGroupsRequest => admin::delete_groups),
    route!(messages::OffsetDeleteRequest => admin::offset_delete),
];

/// Old consumers keep offsets under the empty group id, but nothing newer may use it.
fn named_coordinator(
    broker: &Broker,
    group: &str,
) -> Result<CoordinatorHandle<GroupCoordinator>, ErrorCode> {
    if group.is_empty() { Err(ErrorCode::InvalidGroupId) } else { broker.groups.coordinator(group) }
}
