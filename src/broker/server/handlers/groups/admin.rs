//! DescribeGroups, ListGroups, DeleteGroups and OffsetDelete.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};
use itertools::Itertools;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{
    self, DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    ListGroupsRequest, ListGroupsResponse, OffsetDeleteRequest, OffsetDeleteResponse,
};
use zurau_wire::protocol::{ErrorCode, StrBytes, code, text};
use zurau_wire::security::acl::{Operation, Resource};

use super::named_coordinator;
use super::outcomes::Outcomes;
use crate::group::{Description, GroupId};
use crate::server::{Broker, Call};

/// How many deletions of one request wait for their replication together.
const DELETIONS_AT_ONCE: usize = 64;
/// The type of every group. The other type, `consumer` (KIP-848), needs KRaft.
const CLASSIC: &str = "classic";

pub async fn describe_groups(
    broker: &Broker,
    call: &Call,
    request: DescribeGroupsRequest,
) -> DescribeGroupsResponse {
    let mut groups = Vec::new();
    for id in request.groups.into_iter().unique() {
        let description = describe(broker, call, GroupId::new(&id)).await;
        let mut group = DescribedGroup::default().with_error_code(code(&description));
        if request.include_authorized_operations && description.is_ok() {
            group.authorized_operations = broker.authorized_operations(call, Resource::Group(&id));
        }
        groups.push(described(
            group.with_group_id(id),
            description.unwrap_or_default(),
            call.version,
        ));
    }
    DescribeGroupsResponse::default().with_groups(groups)
}

async fn describe(broker: &Broker, call: &Call, group: GroupId) -> Result<Description, ErrorCode> {
    broker.authorize(call, Operation::Describe, Resource::Group(&group))?;
    broker.groups.coordinator(&group)?.call(move |groups, _| groups.describe(&group)).await
}

fn described(group: DescribedGroup, description: Description, version: i16) -> DescribedGroup {
    let members = description.members.into_iter().map(|member| {
        DescribedGroupMember::default()
            .with_member_id(text(&*member.id))
            .with_group_instance_id(member.instance.as_deref().filter(|_| version >= 4).map(text))
            .with_client_id(text(member.client_id))
            .with_client_host(text(member.client_host))
            .with_member_metadata(member.subscription)
            .with_member_assignment(member.assignment)
    });
    group
        .with_group_state(text(description.state))
        .with_protocol_type(text(description.protocol_type))
        .with_protocol_data(text(description.protocol))
        .with_members(members.collect())
}

pub async fn list_groups(
    broker: &Broker,
    call: &Call,
    request: ListGroupsRequest,
) -> ListGroupsResponse {
    let (mut groups, completeness) = broker.groups.list().await;
    let (has_state, has_type) = (filter(&request.states_filter), filter(&request.types_filter));
    groups.retain(|group| has_state(group.state) && has_type(CLASSIC));
    let may_describe = |resource| broker.allows(call, Operation::Describe, resource);
    let sees_all = may_describe(Resource::Cluster);
    let groups = groups.iter().filter(|group| sees_all || may_describe(Resource::Group(&group.id)));
    let groups = groups.map(|group| {
        ListedGroup::default()
            .with_group_id(text(&*group.id).into())
            .with_protocol_type(text(&group.protocol_type))
            .with_group_state(text(group.state))
            .with_group_type(text(CLASSIC))
    });
    ListGroupsResponse::default().with_error_code(code(&completeness)).with_groups(groups.collect())
}

/// Passes the names that are `wanted`, in any case. An empty filter passes all.
fn filter(wanted: &[StrBytes]) -> impl Fn(&str) -> bool {
    let wanted: HashSet<_> = wanted.iter().map(|name| name.to_lowercase()).collect();
    move |name| wanted.is_empty() || wanted.contains(&name.to_lowercase())
}

pub async fn delete_groups(
    broker: &Broker,
    call: &Call,
    request: DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    let deletions = request.groups_names.into_iter().unique().map(|id| delete(broker, call, id));
    let results = stream::iter(deletions).buffered(DELETIONS_AT_ONCE).collect().await;
    DeleteGroupsResponse::default().with_results(results)
}

async fn delete(broker: &Broker, call: &Call, id: messages::GroupId) -> DeletableGroupResult {
    let group = GroupId::new(&id);
    let result = async {
        broker.authorize(call, Operation::Delete, Resource::Group(&group))?;
        let handle = broker.groups.coordinator(&group)?;
        handle.ask(move |groups, _, reply| groups.delete_group(&group, reply)).await
    };
    DeletableGroupResult::default().with_error_code(code(&result.await)).with_group_id(id)
}

pub async fn offset_delete(
    broker: &Broker,
    call: &Call,
    request: OffsetDeleteRequest,
) -> OffsetDeleteResponse {
    let group = GroupId::new(&request.group_id);
    let allowed = broker.authorize(call, Operation::Delete, Resource::Group(&group));
    let mut outcomes =
        Outcomes::new(broker, call, allowed, request.topics.iter().map(|it| &it.name));
    let named = (request.topics.iter())
        .flat_map(|topic| topic.partitions.iter().map(|one| (&topic.name, one.partition_index)));
    let to_delete =
        named.filter_map(|(topic, index)| outcomes.admit(broker, topic, index)).collect();
    let errors = async {
        allowed?;
        let handle = named_coordinator(broker, &group)?;
        handle.ask(move |groups, _, reply| groups.delete_offsets(&group, to_delete, reply)).await
    };
    match errors.await {
        Err(error) => return OffsetDeleteResponse::default().with_error_code(error.code()),
        errors => outcomes.settle(&errors),
    }
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|one| {
            OffsetDeleteResponsePartition::default()
                .with_partition_index(one.partition_index)
                .with_error_code(outcomes.code(&topic.name, one.partition_index))
        });
        let partitions = partitions.collect();
        OffsetDeleteResponseTopic::default().with_name(topic.name).with_partitions(partitions)
    });
    OffsetDeleteResponse::default().with_topics(topics.collect())
}
