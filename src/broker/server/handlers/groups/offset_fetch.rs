//! OffsetFetch, for one group or, from version 8 on, for several.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use itertools::Itertools;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{self, OffsetFetchRequest, OffsetFetchResponse};
use zurau_wire::ids::{LeaderEpoch, Offset, TopicName};
use zurau_wire::protocol::{ErrorCode, by_topic, code, text};
use zurau_wire::security::acl::{Operation, Resource};

use super::zookeeper_offsets;
use crate::group::{Commit, GroupId};
use crate::server::handlers::transactions::existing;
use crate::server::{Broker, Call};

/// The partitions asked for, each once however often it was named.
type Wanted = IndexMap<messages::TopicName, BTreeSet<i32>>;

pub async fn offset_fetch(
    broker: &Broker,
    call: &Call,
    request: OffsetFetchRequest,
) -> OffsetFetchResponse {
    let (response, require_stable) = (OffsetFetchResponse::default(), request.require_stable);
    if call.version >= 8 {
        return response
            .with_groups(fetch_each(broker, call, request.groups, require_stable).await);
    }
    let wanted = request.topics.map(|topics| {
        let mut wanted = Wanted::new();
        for topic in topics {
            wanted.entry(topic.name).or_default().extend(topic.partition_indexes);
        }
        wanted
    });
    let topics = match fetch(broker, call, &request.group_id, wanted.clone(), require_stable).await
    {
        Ok(topics) => topics,
        // These versions have no place for an error but in each partition.
        Err(error) if call.version < 2 => {
            answer_each(wanted.unwrap_or_default(), |_, _| Err(error))
        }
        Err(error) => return response.with_error_code(error.code()),
    };
    response.with_topics(topics.into_iter().map(before_version_8).collect())
}

/// A group that is named many times is answered at most twice, for its named partitions and for
/// all, so that a small request cannot ask for a huge response.
async fn fetch_each(
    broker: &Broker,
    call: &Call,
    groups: Vec<OffsetFetchRequestGroup>,
    require_stable: bool,
) -> Vec<OffsetFetchResponseGroup> {
    let mut questions = IndexMap::<_, Wanted>::new();
    for group in groups {
        let wanted = questions.entry((group.group_id, group.topics.is_some())).or_default();
        for topic in group.topics.into_iter().flatten() {
            wanted.entry(topic.name).or_default().extend(topic.partition_indexes);
        }
    }
    let mut answers = Vec::new();
    for ((id, names_partitions), wanted) in questions {
        let wanted = names_partitions.then_some(wanted);
        let topics = fetch(broker, call, &id, wanted, require_stable).await;
        let answer = OffsetFetchResponseGroup::default().with_error_code(code(&topics));
        answers.push(answer.with_group_id(id).with_topics(topics.unwrap_or_default()));
    }
    answers
}

/// Without `wanted`, every partition that has an offset.
async fn fetch(
    broker: &Broker,
    call: &Call,
    group: &str,
    wanted: Option<Wanted>,
    require_stable: bool,
) -> Result<Vec<OffsetFetchResponseTopics>, ErrorCode> {
    broker.authorize(call, Operation::Describe, Resource::Group(group))?;
    let Some(wanted) = wanted else {
        let mut topics = from_coordinator(broker, group, None, require_stable).await?;
        topics.retain(|it| broker.allows(call, Operation::Describe, Resource::Topic(&it.name)));
        return Ok(topics);
    };
    let (allowed, forbidden): (Wanted, Wanted) = wanted.into_iter().partition(|(topic, _)| {
        broker.authorize(call, Operation::Describe, Resource::Topic(topic)).is_ok()
    });
    let mut topics = match call.version {
        0 => from_zookeeper(broker, group, allowed).await,
        _ => from_coordinator(broker, group, Some(allowed), require_stable).await?,
    };
    topics.extend(answer_each(forbidden, |_, _| Err(ErrorCode::TopicAuthorizationFailed)));
    Ok(topics)
}

async fn from_coordinator(
    broker: &Broker,
    group: &str,
    wanted: Option<Wanted>,
    require_stable: bool,
) -> Result<Vec<OffsetFetchResponseTopics>, ErrorCode> {
    let (handle, group) = (broker.groups.coordinator(group)?, GroupId::new(group));
    let topics = handle.call(move |groups, _| {
        let unstable = if require_stable { groups.unstable(&group) } else { BTreeSet::new() };
        let refusal = Err(ErrorCode::UnstableOffsetCommit);
        let Some(wanted) = wanted else {
            let committed = groups.all_offsets(&group).into_iter();
            let mut all: BTreeMap<_, _> = committed.map(|(id, it)| (id, Ok(Some(it)))).collect();
            // A partition whose first offset is pending must not look as if it had none.
            all.extend(unstable.into_iter().map(|id| (id, refusal)));
            let all = all.iter().map(|(id, found)| (id, fetched(id.partition, *found)));
            return by_topic(all).map(fetched_topic).collect();
        };
        answer_each(wanted, |topic, index| {
            let Ok(topic) = TopicName::new(topic) else { return Ok(None) };
            let id = topic.partition(index);
            if unstable.contains(&id) { refusal } else { Ok(groups.offset(&group, &id)) }
        })
    });
    topics.await
}

async fn from_zookeeper(
    broker: &Broker,
    group: &str,
    wanted: Wanted,
) -> Vec<OffsetFetchResponseTopics> {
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
) -> Vec<OffsetFetchResponseTopics> {
    let topics = wanted.into_iter().map(|(topic, indexes)| {
        let partitions = indexes.into_iter().map(|index| fetched(index, look_up(&topic, index)));
        let partitions = partitions.collect();
        fetched_topic((topic, partitions))
    });
    topics.collect()
}

fn fetched_topic(
    (name, partitions): (messages::TopicName, Vec<OffsetFetchResponsePartitions>),
) -> OffsetFetchResponseTopics {
    OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions)
}

fn fetched(index: i32, found: Result<Option<&Commit>, ErrorCode>) -> OffsetFetchResponsePartitions {
    let commit = found.unwrap_or_default();
    let epoch = commit.and_then(|commit| commit.leader_epoch);
    OffsetFetchResponsePartitions::default()
        .with_partition_index(index)
        .with_error_code(code(&found))
        .with_committed_offset(commit.map_or(Offset::NONE, |commit| commit.offset).0)
        .with_committed_leader_epoch(epoch.unwrap_or(LeaderEpoch::NONE).0)
        .with_metadata(Some(text(commit.map_or("", |commit| &commit.metadata))))
}

/// The same fields, in the types that the codec has for the older layout.
fn before_version_8(topic: OffsetFetchResponseTopics) -> OffsetFetchResponseTopic {
    let partitions = topic.partitions.into_iter().map(|one| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(one.partition_index)
            .with_error_code(one.error_code)
            .with_committed_offset(one.committed_offset)
            .with_committed_leader_epoch(one.committed_leader_epoch)
            .with_metadata(one.metadata)
    });
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}
