//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use bytes::Bytes;
use itertools::Itertools;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use uuid::Uuid;
use zurau_wire::protocol::{ErrorCode, StrBytes, code, text};
use zurau_wire::security::acl::{Operation, Resource};

use super::named_coordinator;
use crate::coordinator::CoordinatorHandle;
use crate::group::{
    Caller, ChosenProtocol, Generation, GroupCoordinator, GroupId, Identity, InstanceId, Join,
    JoinResult, Joined, MemberId, MemberMetadata, Protocol,
};
use crate::server::{Broker, Call};

/// The coordinator, for a caller that may be a member of the group.
fn members_coordinator(
    broker: &Broker,
    call: &Call,
    group: &str,
) -> Result<CoordinatorHandle<GroupCoordinator>, ErrorCode> {
    broker.authorize(call, Operation::Read, Resource::Group(group))?;
    named_coordinator(broker, group)
}

pub async fn join_group(
    broker: &Broker,
    call: &Call,
    request: JoinGroupRequest,
) -> JoinGroupResponse {
    let join_result = async {
        let (group, join) = (GroupId::new(&request.group_id), join(call, &request));
        let coordinator = members_coordinator(broker, call, &group)?;
        coordinator.ask(move |groups, now, reply| groups.join(&group, join, now, reply)).await
    };
    let (error, member_id) = match join_result.await {
        Ok(JoinResult::Joined(joined)) => return joined_response(joined, call.version),
        Ok(JoinResult::MemberIdRequired(id)) => (ErrorCode::MemberIdRequired, text(&*id)),
        Err(error @ (ErrorCode::GroupMaxSizeReached | ErrorCode::GroupAuthorizationFailed)) => {
            (error, StrBytes::default())
        }
        Err(error) => (error, request.member_id),
    };
    JoinGroupResponse::default()
        .with_error_code(error.code())
        .with_generation_id(Generation::NONE.0)
        .with_protocol_name((call.version < 7).then(StrBytes::default))
        .with_member_id(member_id)
}

fn join(call: &Call, request: &JoinGroupRequest) -> Join {
    let protocols = request.protocols.iter().map(|protocol| Protocol {
        name: protocol.name.to_string(),
        metadata: Bytes::copy_from_slice(&protocol.metadata),
    });
    let profile = MemberMetadata {
        client_id: call.client_id.to_string(),
        client_host: format!("/{}", call.peer.ip()),
        session_timeout_ms: request.session_timeout_ms,
        rebalance_timeout_ms: match call.version {
            0 => request.session_timeout_ms,
            _ => request.rebalance_timeout_ms,
        },
        protocols: protocols.collect(),
    };
    Join {
        identity: identity(&request.member_id, &request.group_instance_id),
        protocol_type: request.protocol_type.to_string(),
        profile,
        needs_member_id: call.version >= 4 && request.group_instance_id.is_none(),
        can_skip_assignment: call.version >= 9,
        reason: reason(&request.reason),
        nonce: Uuid::new_v4(),
    }
}

fn joined_response(joined: Joined, version: i16) -> JoinGroupResponse {
    let members = joined.members.into_iter().map(|member| {
        JoinGroupResponseMember::default()
            .with_member_id(text(&*member.id))
            .with_group_instance_id(member.instance.as_deref().filter(|_| version >= 5).map(text))
            .with_metadata(member.subscription)
    });
    JoinGroupResponse::default()
        .with_generation_id(joined.generation.0)
        .with_protocol_type(Some(text(joined.protocol.protocol_type)))
        .with_protocol_name(Some(text(joined.protocol.name)))
        .with_skip_assignment(joined.skips_assignment)
        .with_leader(text(&*joined.leader))
        .with_member_id(text(&*joined.member))
        .with_members(members.collect())
}

pub async fn sync_group(
    broker: &Broker,
    call: &Call,
    request: SyncGroupRequest,
) -> SyncGroupResponse {
    let group = GroupId::new(&request.group_id);
    let caller = caller(&request.member_id, &request.group_instance_id, request.generation_id);
    let assignments = (request.assignments.iter())
        .map(|one| (MemberId::new(&one.member_id), Bytes::copy_from_slice(&one.assignment)))
        .collect();
    let protocol = request.protocol_type.as_deref().zip(request.protocol_name.as_deref());
    let protocol = protocol.map(|(protocol_type, name)| ChosenProtocol {
        protocol_type: protocol_type.to_owned(),
        name: name.to_owned(),
    });
    let assignment = match members_coordinator(broker, call, &group) {
        _ if call.version >= 5 && protocol.is_none() => Err(ErrorCode::InconsistentGroupProtocol),
        Ok(handle) => {
            handle
                .ask(move |it, now, reply| {
                    it.sync(&group, &caller, protocol.as_ref(), assignments, now, reply)
                })
                .await
        }
        // Clients do not expect a load here, and the generation was lost with the last coordinator.
        Err(ErrorCode::CoordinatorLoadInProgress) => Err(ErrorCode::RebalanceInProgress),
        Err(error) => Err(error),
    };
    match assignment {
        // The coordinator has checked that these are the group's protocol type and name.
        Ok(assignment) => SyncGroupResponse::default()
            .with_protocol_type(request.protocol_type)
            .with_protocol_name(request.protocol_name)
            .with_assignment(assignment),
        Err(error) => SyncGroupResponse::default().with_error_code(error.code()),
    }
}

pub async fn heartbeat(
    broker: &Broker,
    call: &Call,
    request: HeartbeatRequest,
) -> HeartbeatResponse {
    let group = GroupId::new(&request.group_id);
    let caller = caller(&request.member_id, &request.group_instance_id, request.generation_id);
    let result = match members_coordinator(broker, call, &group) {
        Ok(handle) => {
            handle.call_briefly(move |it, now| it.heartbeat(&group, &caller, now)).await.flatten()
        }
        // Every stored member gets a new session when the load ends.
        Err(ErrorCode::CoordinatorLoadInProgress) => Ok(()),
        Err(error) => Err(error),
    };
    HeartbeatResponse::default().with_error_code(code(&result))
}

pub async fn leave_group(
    broker: &Broker,
    call: &Call,
    request: LeaveGroupRequest,
) -> LeaveGroupResponse {
    let group = GroupId::new(&request.group_id);
    let members = match call.version {
        ..3 => vec![MemberIdentity::default().with_member_id(request.member_id)],
        _ => request.members,
    };
    let leaving = (members.iter())
        .map(|one| (identity(&one.member_id, &one.group_instance_id), reason(&one.reason)))
        .collect_vec();
    let results = async {
        let handle = members_coordinator(broker, call, &group)?;
        handle
            .call(move |groups, now| {
                let leave = |(member, reason)| groups.leave(&group, &member, reason, now);
                leaving.into_iter().map(leave).collect_vec()
            })
            .await
    };
    let response = LeaveGroupResponse::default();
    match results.await {
        Err(error) => response.with_error_code(error.code()),
        Ok(results) if call.version < 3 => response.with_error_code(code(&results[0])),
        Ok(results) => {
            let members = members.into_iter().zip(results).map(|(member, result)| {
                MemberResponse::default()
                    .with_member_id(member.member_id)
                    .with_group_instance_id(member.group_instance_id)
                    .with_error_code(code(&result))
            });
            response.with_members(members.collect())
        }
    }
}

/// A reason goes to the log, so it is cut to the length that Java's clients keep to.
fn reason(given: &Option<StrBytes>) -> Option<String> {
    given.as_deref().filter(|reason| !reason.is_empty()).map(|reason| format!("{reason:.255}"))
}

fn identity(member: &str, instance: &Option<StrBytes>) -> Identity {
    Identity { member: MemberId::new(member), instance: instance.as_deref().map(InstanceId::new) }
}

pub(super) fn caller(member: &str, instance: &Option<StrBytes>, generation: i32) -> Caller {
    Caller { identity: identity(member, instance), generation: Generation(generation) }
}
