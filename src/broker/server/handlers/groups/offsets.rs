//! OffsetCommit, TxnOffsetCommit and OffsetFetch.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use itertools::Itertools;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponsePartition, OffsetFetchResponseTopic,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    self, OffsetCommitRequest, OffsetCommitResponse, OffsetFetchRequest, OffsetFetchResponse,
    TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use zurau_wire::clock;
use zurau_wire::ids::{LeaderEpoch, Offset, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, by_topic, code, text};
use zurau_wire::security::acl::{Operation, Resource};

use super::membership::caller;
use super::outcomes::Outcomes;
use super::{named_coordinator, zookeeper_offsets};
use crate::coordinator::{Producer, coordinator_partition};
use crate::group::{Caller, Commit, Committer, GroupId, PartitionErrors};
use crate::server::handlers::transactions::{authorize_transaction, existing, producer};
use crate::server::{Broker, Call};
use crate::transaction::{TransactionalId, Verification};

/// In place of a timestamp or a retention time: the broker chooses.
const DEFAULT: i64 = -1;

type Commits = BTreeMap<TopicPartition, Commit>;

pub async fn offset_commit(
    broker: &Broker,
    call: &Call,
    request: OffsetCommitRequest,
) -> OffsetCommitResponse {
    let (now, retention) = (clock::now_ms(), request.retention_time_ms);
    let group = &request.group_id;
    let allowed = broker.authorize(call, Operation::Read, Resource::Group(group));
    let mut outcomes =
        Outcomes::new(broker, call, allowed, request.topics.iter().map(|it| &it.name));
    let mut commits = Commits::new();
    for topic in &request.topics {
        for one in &topic.partitions {
            let commit = Commit {
                offset: Offset(one.committed_offset),
                leader_epoch: LeaderEpoch::known(one.committed_leader_epoch),
                metadata: one.committed_metadata.as_deref().unwrap_or_default().into(),
                committed_at: if one.commit_timestamp == DEFAULT {
                    now
                } else {
                    one.commit_timestamp
                },
                expires_at: (retention != DEFAULT).then(|| now.saturating_add(retention)),
            };
            let id = outcomes.admit(broker, &topic.name, one.partition_index);
            commits.extend(id.map(|id| (id, commit)));
        }
    }
    let errors = if call.version == 0 && !commits.is_empty() {
        Ok(zookeeper_offsets::commit(broker, group, commits).await)
    } else {
        let generation = request.generation_id_or_member_epoch;
        let caller = caller(&request.member_id, &request.group_instance_id, generation);
        commit(broker, group, caller, commits).await
    };

    outcomes.settle(&errors);
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|one| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(one.partition_index)
                .with_error_code(outcomes.code(&topic.name, one.partition_index))
        });
        let partitions = partitions.collect();
        OffsetCommitResponseTopic::default().with_name(topic.name).with_partitions(partitions)
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

pub async fn txn_offset_commit(
    broker: &Broker,
    call: &Call,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let (now, group) = (clock::now_ms(), &request.group_id);
    let allowed = authorize_transaction(broker, call, &request.transactional_id)
        .and_then(|()| broker.authorize(call, Operation::Read, Resource::Group(group)));
    let mut outcomes =
        Outcomes::new(broker, call, allowed, request.topics.iter().map(|it| &it.name));
    let mut commits = Commits::new();
    for topic in &request.topics {
        for one in &topic.partitions {
            let commit = Commit {
                offset: Offset(one.committed_offset),
                leader_epoch: LeaderEpoch::known(one.committed_leader_epoch),
                metadata: one.committed_metadata.as_deref().unwrap_or_default().into(),
                committed_at: now,
                expires_at: None,
            };
            let id = outcomes.admit(broker, &topic.name, one.partition_index);
            commits.extend(id.map(|id| (id, commit)));
        }
    }
    let producer = producer(request.producer_id, request.producer_epoch);
    let errors =
        commit_in_transaction(broker, group, &request.transactional_id, producer, commits).await;

    outcomes.settle(&errors);
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|one| {
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(one.partition_index)
                .with_error_code(outcomes.code(&topic.name, one.partition_index))
        });
        let partitions = partitions.collect();
        TxnOffsetCommitResponseTopic::default().with_name(topic.name).with_partitions(partitions)
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

async fn commit(
    broker: &Broker,
    group: &str,
    caller: Caller,
    commits: Commits,
) -> Result<PartitionErrors, ErrorCode> {
    // An empty commit would still bring the group into being, also for a caller who was refused.
    if commits.is_empty() {
        return Ok(PartitionErrors::new());
    }
    let (handle, group) = (broker.groups.coordinator(group)?, GroupId::new(group));
    let committer = Committer::Consumer(caller);
    handle
        .ask(move |groups, now, reply| groups.commit(&group, committer, commits, now, reply))
        .await
}

async fn commit_in_transaction(
    broker: &Broker,
    group: &str,
    id: &str,
    producer: Producer,
    commits: Commits,
) -> Result<PartitionErrors, ErrorCode> {
    // No marker could ever end a transaction without a producer.
    let handle = match producer {
        _ if commits.is_empty() => return Ok(PartitionErrors::new()),
        _ if producer.id.0 < 0 => return Err(ErrorCode::InvalidProducerIdMapping),
        _ if producer.epoch.0 < 0 => return Err(ErrorCode::InvalidProducerEpoch),
        _ => named_coordinator(broker, group)?,
    };
    let home =
        coordinator_partition(&broker.metadata.view(), &TopicName::consumer_offsets(), group);
    let log = home.and_then(|home| broker.replicas.log(&home)).ok_or(ErrorCode::NotCoordinator)?;
    let status = log.transaction_status(producer.id, producer.epoch);
    if !status.is_open {
        let (id, partitions) = (TransactionalId::new(id), [log.partition().clone()].into());
        let asked = Verification { id, producer, partitions };
        // The group's coordinator is the right one, so the client need not look for it again.
        let unavailable = ErrorCode::CoordinatorNotAvailable;
        let verdict = broker.transactions.verify(asked, status.coordinator_epoch).await;
        verdict.map_err(|it| {
            if it == unavailable { ErrorCode::CoordinatorLoadInProgress } else { it }
        })?;
    }
    let (group, committer) = (GroupId::new(group), Committer::Transaction(producer));
    let committed = handle.ask(move |groups, now, reply| {
        // The coordinator appends the markers too, so none comes between this check and the write.
        if log.transaction_status(producer.id, producer.epoch).guard == status.guard {
            groups.commit(&group, committer, commits, now, reply);
        } else {
            reply.send(Err(ErrorCode::CoordinatorLoadInProgress));
        }
    });
    committed.await
}

/// The partitions of an OffsetFetch, each once however often it was named.
type Wanted = IndexMap<messages::TopicName, BTreeSet<i32>>;

pub async fn offset_fetch(
    broker: &Broker,
    call: &Call,
    request: OffsetFetchRequest,
) -> OffsetFetchResponse {
    let (group, wanted) = (GroupId::new(&request.group_id), request.topics.map(wanted));
    let response = OffsetFetchResponse::default();
    match fetch(broker, call, group, wanted.clone()).await {
        Ok(topics) => response.with_topics(topics),
        // These versions have no place for an error but in each partition.
        Err(error) if call.version < 2 => {
            response.with_topics(answer_each(wanted.unwrap_or_default(), |_, _| Err(error)))
        }
        Err(error) => response.with_error_code(error.code()),
    }
}

async fn fetch(
    broker: &Broker,
    call: &Call,
    group: GroupId,
    wanted: Option<Wanted>,
) -> Result<Vec<OffsetFetchResponseTopic>, ErrorCode> {
    broker.authorize(call, Operation::Describe, Resource::Group(&group))?;
    let Some(wanted) = wanted else {
        let mut topics = from_coordinator(broker, group, None).await?;
        topics.retain(|it| broker.allows(call, Operation::Describe, Resource::Topic(&it.name)));
        return Ok(topics);
    };
    let (allowed, forbidden): (Wanted, Wanted) = wanted.into_iter().partition(|(topic, _)| {
        broker.authorize(call, Operation::Describe, Resource::Topic(topic)).is_ok()
    });
    let mut topics = match call.version {
        0 => from_zookeeper(broker, &group, allowed).await,
        _ => from_coordinator(broker, group, Some(allowed)).await?,
    };
    topics.extend(answer_each(forbidden, |_, _| Err(ErrorCode::TopicAuthorizationFailed)));
    Ok(topics)
}

fn wanted(topics: Vec<OffsetFetchRequestTopic>) -> Wanted {
    let mut wanted = Wanted::new();
    for topic in topics {
        wanted.entry(topic.name).or_default().extend(topic.partition_indexes);
    }
    wanted
}

async fn from_coordinator(
    broker: &Broker,
    group: GroupId,
    wanted: Option<Wanted>,
) -> Result<Vec<OffsetFetchResponseTopic>, ErrorCode> {
    let handle = broker.groups.coordinator(&group)?;
    handle
        .call(move |groups, _| match wanted {
            Some(wanted) => answer_each(wanted, |topic, index| {
                let topic = TopicName::new(topic).ok();
                Ok(topic.and_then(|topic| groups.offset(&group, &topic.partition(index))))
            }),
            None => {
                let all = groups.all_offsets(&group);
                let all =
                    all.iter().map(|(id, commit)| (id, fetched(id.partition, Ok(Some(commit)))));
                by_topic(all).map(fetched_topic).collect()
            }
        })
        .await
}

async fn from_zookeeper(
    broker: &Broker,
    group: &str,
    wanted: Wanted,
) -> Vec<OffsetFetchResponseTopic> {
    let partitions = wanted.iter().flat_map(|(topic, indexes)| {
        indexes.iter().filter_map(|&index| existing(broker, topic, index))
    });
    let found = zookeeper_offsets::fetch(broker, group, partitions.collect_vec()).await;
    answer_each(wanted, |topic, index| {
        let found = existing(broker, topic, index).and_then(|id| found.get(&id));
        found.ok_or(ErrorCode::UnknownTopicOrPartition)?.as_ref().map(Some).map_err(|error| *error)
    })
}

fn answer_each<'a>(
    wanted: Wanted,
    look_up: impl Fn(&str, i32) -> Result<Option<&'a Commit>, ErrorCode>,
) -> Vec<OffsetFetchResponseTopic> {
    let topics = wanted.into_iter().map(|(topic, indexes)| {
        let partitions = indexes.into_iter().map(|index| fetched(index, look_up(&topic, index)));
        let partitions = partitions.collect();
        fetched_topic((topic, partitions))
    });
    topics.collect()
}

fn fetched_topic(
    (name, partitions): (messages::TopicName, Vec<OffsetFetchResponsePartition>),
) -> OffsetFetchResponseTopic {
    OffsetFetchResponseTopic::default().with_name(name).with_partitions(partitions)
}

fn fetched(index: i32, found: Result<Option<&Commit>, ErrorCode>) -> OffsetFetchResponsePartition {
    let commit = found.unwrap_or_default();
    let epoch = commit.and_then(|commit| commit.leader_epoch);
    OffsetFetchResponsePartition::default()
        .with_partition_index(index)
        .with_error_code(code(&found))
        .with_committed_offset(commit.map_or(Offset::NONE, |commit| commit.offset).0)
        .with_committed_leader_epoch(epoch.unwrap_or(LeaderEpoch::NONE).0)
        .with_metadata(Some(text(commit.map_or("", |commit| &commit.metadata))))
}
