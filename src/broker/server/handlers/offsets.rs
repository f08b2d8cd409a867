//! Where a log begins and ends: ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use std::time::Duration;

use futures_util::future::OptionFuture;
use itertools::Itertools;
use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    self, DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse,
    OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};
use zurau_storage::resources::threads;
use zurau_wire::ids::{BrokerId, LeaderEpoch, Offset};
use zurau_wire::protocol::{ErrorCode, code};
use zurau_wire::security::acl::{Operation, Resource};

use crate::replication::list_offsets::{EARLIEST, LATEST, MAX_TIMESTAMP};
use crate::replication::{Partition, Reader};
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(ListOffsetsRequest => list_offsets),
    route!(OffsetForLeaderEpochRequest => offset_for_leader_epoch),
    route!(DeleteRecordsRequest => delete_records),
];

/// The times by which ListOffsets asks where the local and the tiered part of a log meet.
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;

/// Who is asking, by the fields that Fetch and ListOffsets share.
pub fn reader_of(replica_id: messages::BrokerId, isolation: i8, rack: Option<String>) -> Reader {
    match replica_id.0 {
        id @ 0.. => Reader::Follower(BrokerId(id)),
        -2 => Reader::Inspector,
        _ => Reader::Consumer { read_committed: isolation == 1, rack },
    }
}

async fn list_offsets(
    broker: &Broker,
    call: &Call,
    request: ListOffsetsRequest,
) -> ListOffsetsResponse {
    let reader = reader_of(request.replica_id, request.isolation_level, None);
    // The earliest and the latest offset, asked for by negative timestamps, need no search.
    let mut wanted = request.topics.iter().flat_map(|topic| &topic.partitions);
    let searches = call.version == 0 || wanted.any(|it| !matches!(it.timestamp, EARLIEST | LATEST));
    let _permit = OptionFuture::from(searches.then(|| threads::DISK_SEARCHES.acquire())).await;
    // A broker measures the lag of groups this way, and may have no other right than a follower's.
    let is_broker = reader == Reader::Inspector
        && broker.allows(call, Operation::ClusterAction, Resource::Cluster);
    let topics = request.topics.into_iter().map(|topic| {
        let allowed = if is_broker {
            Ok(())
        } else {
            broker.authorize(call, Operation::Describe, Resource::Topic(&topic.name))
        };
        let mentions = topic.partitions.iter().counts_by(|asked| asked.partition_index);
        let partitions = topic.partitions.iter().unique_by(|it| it.partition_index).map(|asked| {
            let index = asked.partition_index;
            let answer = allowed.and_then(|()| {
                if mentions[&index] > 1 && call.version > 0 {
                    return Err(ErrorCode::InvalidRequest);
                }
                let partition = broker.replicas.partition(&topic.name, index)?;
                list_offset(&partition, &reader, asked, call.version)
            });
            let error_code = code(&answer);
            answer.unwrap_or_default().with_partition_index(index).with_error_code(error_code)
        });
        let partitions = partitions.collect();
        ListOffsetsTopicResponse::default().with_name(topic.name).with_partitions(partitions)
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

fn list_offset(
    partition: &Partition,
    reader: &Reader,
    asked: &ListOffsetsPartition,
    version: i16,
) -> Result<ListOffsetsPartitionResponse, ErrorCode> {
    let answer = ListOffsetsPartitionResponse::default();
    if version == 0 {
        let most = asked.max_num_offsets.max(0) as usize;
        let offsets = partition.offsets_before(asked.timestamp, most, reader)?;
        return Ok(answer.with_old_style_offsets(offsets.iter().map(|offset| offset.0).collect()));
    }
    let epoch = LeaderEpoch::known(asked.current_leader_epoch);
    let timestamp = match (asked.timestamp, version) {
        (EARLIEST.., _) | (MAX_TIMESTAMP, 7..) => asked.timestamp,
        // Nothing is tiered: the whole log is local.
        (EARLIEST_LOCAL, 8..) => EARLIEST,
        (LATEST_TIERED, 9..) => {
            return partition.inspect(|it| it.check_reader(reader, epoch)).map(|()| answer);
        }
        // In the versions that Kafka 2.4.1 has, it is a time before every record.
        (_, ..=5) => i64::MIN,
        _ => return Err(ErrorCode::UnsupportedVersion),
    };
    match partition.offset_at(timestamp, reader, epoch) {
        Ok(Some(found)) => Ok(answer
            .with_offset(found.offset.0)
            .with_timestamp(found.timestamp)
            .with_leader_epoch(
                found.epoch.filter(|_| version >= 4).unwrap_or(LeaderEpoch::NONE).0,
            )),
        Ok(None) => Ok(answer),
        Err(ErrorCode::OffsetNotAvailable) if version < 5 => Err(ErrorCode::LeaderNotAvailable),
        Err(code) => Err(code),
    }
}

async fn offset_for_leader_epoch(
    broker: &Broker,
    call: &Call,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let is_broker = broker.allows(call, Operation::ClusterAction, Resource::Cluster);
    let topics = request.topics.into_iter().map(|topic| {
        let allowed = if is_broker {
            Ok(())
        } else {
            broker.authorize(call, Operation::Describe, Resource::Topic(&topic.topic))
        };
        let partitions = topic.partitions.iter().map(|asked| {
            let current = LeaderEpoch::known(asked.current_leader_epoch);
            let end = allowed
                .and_then(|()| broker.replicas.partition(&topic.topic, asked.partition))
                .and_then(|it| it.end_of_epoch(LeaderEpoch(asked.leader_epoch), current));
            let (epoch, offset) = end.ok().flatten().unwrap_or((LeaderEpoch::NONE, Offset::NONE));
            EpochEndOffset::default()
                .with_partition(asked.partition)
                .with_error_code(code(&end))
                .with_leader_epoch(epoch.0)
                .with_end_offset(offset.0)
        });
        let partitions = partitions.collect();
        OffsetForLeaderTopicResult::default().with_topic(topic.topic).with_partitions(partitions)
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

async fn delete_records(
    broker: &Broker,
    call: &Call,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let deadline = Instant::now() + Duration::from_millis(request.timeout_ms.max(0) as u64);
    let mut trimmed = Vec::new();
    for topic in &request.topics {
        let allowed = broker.authorize(call, Operation::Delete, Resource::Topic(&topic.name));
        trimmed.extend(topic.partitions.iter().map(|asked| {
            allowed?;
            let partition = broker.replicas.partition(&topic.name, asked.partition_index)?;
            if partition.id().topic.is_internal() {
                return Err(ErrorCode::InvalidTopicException);
            }
            let before = Some(Offset(asked.offset)).filter(|offset| *offset != Offset::NONE);
            Ok((partition.delete_records(before)?, partition))
        }));
    }

    let (mut trimmed, mut topics) = (trimmed.into_iter(), Vec::new());
    for topic in request.topics {
        let mut partitions = Vec::new();
        for (asked, trimmed) in topic.partitions.iter().zip(&mut trimmed) {
            let low_watermark = async {
                let (offset, partition) = trimmed?;
                // Records that were reported deleted must not come back after a crash.
                let permit = threads::DISK_SYNCS.acquire().await;
                block_in_place(|| partition.log().checkpoint()).map_err(|error| error.code())?;
                drop(permit);
                let reached = timeout_at(deadline, partition.low_watermark_reaches(offset)).await;
                reached.unwrap_or(Err(ErrorCode::RequestTimedOut))
            };
            let low_watermark = low_watermark.await;
            partitions.push(
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(asked.partition_index)
                    .with_error_code(code(&low_watermark))
                    .with_low_watermark(low_watermark.unwrap_or(Offset::NONE).0),
            );
        }
        topics.push(
            DeleteRecordsTopicResult::default().with_name(topic.name).with_partitions(partitions),
        );
    }
    DeleteRecordsResponse::default().with_topics(topics)
}
