//! Brings followers' logs to a point from which they can fetch, by asking the leader about its own.

use std::collections::HashMap;
use std::sync::Arc;

use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{self, ListOffsetsRequest, OffsetForLeaderEpochRequest};
use tokio::task::block_in_place;

use super::task::{Setback, Step};
use super::truncation::{Cut, EpochEnd, cut};
use crate::client::{ClientError, Connection};
use crate::ids::{BrokerId, LeaderEpoch, Offset, TopicName, TopicPartition};
use crate::protocol::{ErrorCode, Wire, by_topic, outcome};
use crate::replica::Partition;
use crate::replica::partition::{EARLIEST, LATEST};

/// A replica, and the leader epoch in which it follows.
pub(super) type Follower = (Arc<Partition>, LeaderEpoch);
type Answers<T> = HashMap<TopicPartition, Result<T, ErrorCode>>;

/// Cuts each log where it parts from the leader's, and gives each one's next step.
pub(super) async fn truncate(
    leader: &mut Connection,
    me: BrokerId,
    followers: &[Follower],
) -> Result<Vec<Result<Step, Setback>>, ClientError> {
    let questions = followers.iter().filter_map(|(partition, epoch)| {
        let question = OffsetForLeaderPartition::default()
            .with_partition(partition.id().partition)
            .with_current_leader_epoch(epoch.0)
            .with_leader_epoch(partition.log().latest_epoch()?.0);
        Some((partition.id(), question))
    });
    let topics: Vec<_> = by_topic(questions)
        .map(|(topic, all)| OffsetForLeaderTopic::default().with_topic(topic).with_partitions(all))
        .collect();
    let mut ends = Answers::<Option<EpochEnd>>::new();
    if !topics.is_empty() {
        let request =
            OffsetForLeaderEpochRequest::default().with_replica_id(me.wire()).with_topics(topics);
        for topic in leader.call(&request).await?.topics {
            let answers = topic.partitions.iter().map(|it| {
                let end = LeaderEpoch::known(it.leader_epoch).zip(Offset::known(it.end_offset));
                (it.partition, outcome(it.error_code).map(|()| end))
            });
            file(&mut ends, &topic.topic, answers);
        }
    }
    Ok(for_each(followers, |partition, epoch| {
        let log = partition.log();
        let leaders = log.latest_epoch().map(|_| answer(&ends, partition)).transpose()?.flatten();
        let ours = |epoch| log.end_offset_for_epoch(epoch);
        let (offset, next) = match cut(leaders, ours, log.offsets().high_watermark) {
            Cut::Final(offset) => (offset, Step::Fetch),
            Cut::AskAgain(offset) => (offset, Step::Truncate),
        };
        partition.truncate(epoch, offset)?;
        Ok(next)
    }))
}

/// Moves each log's end into the range that the leader holds.
pub(super) async fn reposition(
    leader: &mut Connection,
    me: BrokerId,
    followers: &[Follower],
) -> Result<Vec<Result<Step, Setback>>, ClientError> {
    let starts = list_offsets(leader, me, followers, EARLIEST).await?;
    let ends = list_offsets(leader, me, followers, LATEST).await?;
    Ok(for_each(followers, |partition, epoch| {
        let (start, end) = (answer(&starts, partition)?, answer(&ends, partition)?);
        let ours = partition.log().offsets().log_end;
        if end < ours {
            partition.truncate(epoch, end)?;
        } else if ours < start {
            partition.restart_at(epoch, start)?;
        }
        Ok(Step::Fetch)
    }))
}

async fn list_offsets(
    leader: &mut Connection,
    me: BrokerId,
    followers: &[Follower],
    timestamp: i64,
) -> Result<Answers<Offset>, ClientError> {
    let questions = followers.iter().map(|(partition, epoch)| {
        let question = ListOffsetsPartition::default()
            .with_partition_index(partition.id().partition)
            .with_current_leader_epoch(epoch.0)
            .with_timestamp(timestamp);
        (partition.id(), question)
    });
    let topics = by_topic(questions)
        .map(|(topic, all)| ListOffsetsTopic::default().with_name(topic).with_partitions(all));
    let request =
        ListOffsetsRequest::default().with_replica_id(me.wire()).with_topics(topics.collect());
    let mut offsets = Answers::new();
    for topic in leader.call(&request).await?.topics {
        let answers = topic.partitions.iter().map(|it| {
            let offset = Offset::known(it.offset).ok_or(ErrorCode::OffsetNotAvailable);
            (it.partition_index, outcome(it.error_code).and(offset))
        });
        file(&mut offsets, &topic.name, answers);
    }
    Ok(offsets)
}

fn file<T>(
    all: &mut Answers<T>,
    topic: &messages::TopicName,
    answers: impl Iterator<Item = (i32, Result<T, ErrorCode>)>,
) {
    if let Ok(topic) = TopicName::new(topic) {
        all.extend(answers.map(|(index, answer)| (topic.partition(index), answer)));
    }
}

fn answer<T: Copy>(answers: &Answers<T>, partition: &Partition) -> Result<T, ErrorCode> {
    answers.get(partition.id()).copied().unwrap_or(Err(ErrorCode::UnknownTopicOrPartition))
}

/// Truncations sync, so they run where blocking is allowed.
fn for_each(
    followers: &[Follower],
    change: impl Fn(&Partition, LeaderEpoch) -> Result<Step, Setback>,
) -> Vec<Result<Step, Setback>> {
    block_in_place(|| {
        followers.iter().map(|(partition, epoch)| change(partition, *epoch)).collect()
    })
}
