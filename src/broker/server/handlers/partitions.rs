//! What only the controller answers: ControlledShutdown, ElectLeaders and the reassignment APIs.

use std::collections::HashSet;

use indexmap::IndexMap;
use itertools::Itertools;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::controlled_shutdown_response::RemainingPartition;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    self, AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
    ControlledShutdownRequest, ControlledShutdownResponse, ElectLeadersRequest,
    ElectLeadersResponse, ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
};
use zurau_wire::ids::{BrokerEpoch, BrokerId, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, StrBytes, Wire, broker_ids, by_topic, text};
use zurau_wire::security::acl::{Operation, Resource};

use crate::controller::{Election, Outcomes, Refusal};
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(ControlledShutdownRequest => controlled_shutdown),
    route!(ElectLeadersRequest => elect_leaders),
    route!(AlterPartitionReassignmentsRequest => alter_partition_reassignments),
    route!(ListPartitionReassignmentsRequest => list_partition_reassignments),
];

/// A partition as a request names it, which need not be a valid name.
type Named = (messages::TopicName, i32);

fn code(refusal: Refusal) -> i16 {
    let code = match refusal {
        Refusal::NotController => ErrorCode::NotController,
        Refusal::UnknownBroker(_) => ErrorCode::BrokerNotAvailable,
        Refusal::StaleBrokerEpoch => ErrorCode::StaleBrokerEpoch,
        Refusal::UnknownPartition => ErrorCode::UnknownTopicOrPartition,
        Refusal::BeingDeleted => ErrorCode::InvalidTopicException,
        Refusal::ElectionNotNeeded => ErrorCode::ElectionNotNeeded,
        Refusal::PreferredLeaderUnfit(_) => ErrorCode::PreferredLeaderNotAvailable,
        Refusal::NoReplicaOnline => ErrorCode::EligibleLeadersNotAvailable,
        Refusal::InvalidReplicas | Refusal::ReplicaNotRunning(_) | Refusal::DropsWholeIsr => {
            ErrorCode::InvalidReplicaAssignment
        }
        Refusal::NotMoving => ErrorCode::NoReassignmentInProgress,
        Refusal::NotStored => ErrorCode::UnknownServerError,
    };
    code.code()
}

/// The `error_code` and `error_message` fields.
fn fields(refusal: Option<Refusal>) -> (i16, Option<StrBytes>) {
    (refusal.map_or(0, code), refusal.map(|refusal| text(refusal.to_string())))
}

fn valid((topic, partition): &Named) -> Option<TopicPartition> {
    Some(TopicName::new(topic).ok()?.partition(*partition))
}

/// Pairs what was asked with the outcomes of its valid part, and nests that under the topics.
fn results<T>(
    asked: impl IntoIterator<Item = Named>,
    outcomes: Outcomes,
    mut result: impl FnMut(i32, Option<Refusal>) -> Option<T>,
) -> IndexMap<messages::TopicName, Vec<T>> {
    let mut outcomes = outcomes.into_iter();
    let mut topics: IndexMap<_, Vec<T>> = IndexMap::new();
    for named in asked {
        let outcome = valid(&named).and_then(|_| outcomes.next());
        if let Some(result) =
            result(named.1, outcome.unwrap_or(Err(Refusal::UnknownPartition)).err())
        {
            topics.entry(named.0).or_default().push(result);
        }
    }
    topics
}

async fn controlled_shutdown(
    broker: &Broker,
    call: &Call,
    request: ControlledShutdownRequest,
) -> ControlledShutdownResponse {
    if let Err(denied) = broker.authorize(call, Operation::ClusterAction, Resource::Cluster) {
        return ControlledShutdownResponse::default().with_error_code(denied.code());
    }

    let (id, epoch) = (BrokerId(request.broker_id.0), BrokerEpoch::known(request.broker_epoch));
    let remaining = |id: TopicPartition| {
        RemainingPartition::default()
            .with_topic_name(id.topic.wire())
            .with_partition_index(id.partition)
    };
    let response = ControlledShutdownResponse::default();
    match broker.controller.controlled_shutdown(id, epoch).await {
        Ok(led) => response.with_remaining_partitions(led.into_iter().map(remaining).collect()),
        Err(refusal) => response.with_error_code(code(refusal)),
    }
}

async fn elect_leaders(
    broker: &Broker,
    call: &Call,
    request: ElectLeadersRequest,
) -> ElectLeadersResponse {
    if let Err(denied) = broker.authorize(call, Operation::Alter, Resource::Cluster) {
        return refuse_elections(request, denied, call.version);
    }
    let election = match request.election_type {
        0 => Election::Preferred,
        1 => Election::Unclean,
        _ => {
            return ElectLeadersResponse::default()
                .with_error_code(ErrorCode::InvalidRequest.code());
        }
    };
    let everywhere = request.topic_partitions.is_none();
    let asked: Vec<Named> = match request.topic_partitions {
        Some(topics) => (topics.iter())
            .flat_map(|it| it.partitions.iter().map(|&number| (it.topic.clone(), number)))
            .unique()
            .collect(),
        None => (broker.metadata.view().topics.iter())
            .flat_map(|(topic, partitions)| partitions.keys().map(|&number| (topic.wire(), number)))
            .collect(),
    };
    let partitions = asked.iter().filter_map(valid).collect_vec();
    let count = partitions.len();
    let outcomes = broker.controller.elect(election, partitions).await;
    let outcomes = outcomes.unwrap_or_else(|refusal| vec![Err(refusal); count]);
    let topics = results(asked, outcomes, |partition, refusal| {
        let (code, message) = fields(refusal);
        let result = PartitionResult::default().with_partition_id(partition);
        let is_reported = !(everywhere && refusal == Some(Refusal::ElectionNotNeeded));
        is_reported.then(|| result.with_error_code(code).with_error_message(message))
    });
    let topics = topics.into_iter().map(|(topic, partitions)| {
        ReplicaElectionResult::default().with_topic(topic).with_partition_result(partitions)
    });
    ElectLeadersResponse::default().with_replica_election_results(topics.collect())
}

/// Repeats only the partitions that the request itself names.
fn refuse_elections(
    request: ElectLeadersRequest,
    error: ErrorCode,
    version: i16,
) -> ElectLeadersResponse {
    let refused = PartitionResult::default().with_error_code(error.code());
    let topics = request.topic_partitions.into_iter().flatten().map(|asked| {
        let partitions = asked.partitions.iter().map(|&id| refused.clone().with_partition_id(id));
        ReplicaElectionResult::default()
            .with_partition_result(partitions.collect())
            .with_topic(asked.topic)
    });
    ElectLeadersResponse::default()
        .with_error_code(if version == 0 { 0 } else { error.code() })
        .with_replica_election_results(topics.collect())
}

async fn alter_partition_reassignments(
    broker: &Broker,
    call: &Call,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    if let Err(denied) = broker.authorize(call, Operation::Alter, Resource::Cluster) {
        return AlterPartitionReassignmentsResponse::default().with_error_code(denied.code());
    }

    let asked = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|it| ((topic.name.clone(), it.partition_index), &it.replicas))
    });
    // Of two entries for one partition, the last counts.
    let asked: IndexMap<Named, _> = asked.collect();
    let moves = (asked.iter())
        .filter_map(|(named, target)| Some((valid(named)?, target.as_deref().map(broker_ids))))
        .collect();
    let outcomes = broker.controller.reassign(moves).await;
    let (code, message) = fields(outcomes.as_ref().err().copied());
    let response = AlterPartitionReassignmentsResponse::default()
        .with_error_code(code)
        .with_error_message(message);
    let Ok(outcomes) = outcomes else { return response };
    let topics = results(asked.into_keys(), outcomes, |partition, refusal| {
        let (code, message) = fields(refusal);
        let result = ReassignablePartitionResponse::default().with_partition_index(partition);
        Some(result.with_error_code(code).with_error_message(message))
    });
    let topics = topics.into_iter().map(|(topic, partitions)| {
        ReassignableTopicResponse::default().with_name(topic).with_partitions(partitions)
    });
    response.with_responses(topics.collect())
}

async fn list_partition_reassignments(
    broker: &Broker,
    call: &Call,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    if let Err(denied) = broker.authorize(call, Operation::Describe, Resource::Cluster) {
        return ListPartitionReassignmentsResponse::default().with_error_code(denied.code());
    }

    let moving = broker.controller.reassignments().await;
    let (code, message) = fields(moving.as_ref().err().copied());
    let asked: Option<HashSet<(&str, i32)>> = request.topics.as_ref().map(|topics| {
        (topics.iter())
            .flat_map(|it| it.partition_indexes.iter().map(|&number| (it.name.as_str(), number)))
            .collect()
    });
    let is_asked = |id: &TopicPartition| {
        asked.as_ref().is_none_or(|asked| asked.contains(&(id.topic.as_str(), id.partition)))
    };
    let entries = moving.iter().flatten().filter(|(id, _)| is_asked(id)).map(|(id, assignment)| {
        let entry = OngoingPartitionReassignment::default()
            .with_partition_index(id.partition)
            .with_replicas(assignment.replicas.wire())
            .with_adding_replicas(assignment.adding.wire())
            .with_removing_replicas(assignment.removing.wire());
        (id, entry)
    });
    let topics = by_topic(entries).map(|(topic, partitions)| {
        OngoingTopicReassignment::default().with_name(topic).with_partitions(partitions)
    });
    ListPartitionReassignmentsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_topics(topics.collect())
}
