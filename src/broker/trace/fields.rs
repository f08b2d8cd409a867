//! The main fields of each request and answer. Any other API is traced by its name alone.

use std::any::Any;
use std::os::unix::fs::FileExt;

use itertools::Itertools;
use kafka_protocol::messages::*;
use serde_json::{Value, json};
use zurau_storage::FileSlice;
use zurau_wire::ids::Offset;
use zurau_wire::protocol::{broker_ids, error_name};
use zurau_wire::record::BatchHeader;

use super::{MOST_LISTED, clip, with_partitions};
use crate::replication::FetchedPartition;

/// How many batch headers are read to find the last offset of a fetch's answer.
const MOST_HEADERS: usize = 256;

/// Returns the value of the arm that names the message's type, if there is one.
macro_rules! by_type {
    ($message:ident, $it:ident { $($type:ty => $fields:expr,)* }) => {
        $(if let Some($it) = $message.downcast_ref::<$type>() {
            return $fields;
        })*
    };
}

/// Makes a `super::Entry` of each partition in a list of topics.
macro_rules! entries {
    ($topics:expr, $name:ident, $partitions:ident, $index:ident, |$it:ident| $facts:tt) => {{
        let mut entries = Vec::new();
        for topic in &$topics {
            for $it in &topic.$partitions {
                entries.push((topic.$name.as_str(), $it.$index, move || json!($facts)));
            }
        }
        entries
    }};
}

/// The fields that LeaderAndIsr and UpdateMetadata share.
macro_rules! states {
    ($request:ident, $fields:tt) => {
        with_partitions(
            json!($fields),
            entries!($request.topic_states, topic_name, partition_states, partition_index, |it| {
                "leader": it.leader.0, "leader_epoch": it.leader_epoch, "isr": broker_ids(&it.isr)
            }),
        )
    };
}

/// The fields that the answers to LeaderAndIsr and StopReplica share.
macro_rules! outcomes {
    ($response:ident) => {{
        let entries = $response.partition_errors.iter().map(|it| {
            (it.topic_name.as_str(), it.partition_index, move || first_error([it.error_code]))
        });
        with_partitions(first_error([$response.error_code]), entries.collect())
    }};
}

pub fn of_request(request: &dyn Any) -> Value {
    by_type!(request, it {
        ProduceRequest => of_produce(it),
        FetchRequest => with_partitions(
            json!({}),
            entries!(it.topics, topic, partitions, partition, |it| {"offset": it.fetch_offset}),
        ),
        MetadataRequest => json!({"topics": it.topics.as_ref().map(|topics| {
            names(topics.iter().filter_map(|it| Some(it.name.as_ref()?.as_str())))
        })}),
        LeaderAndIsrRequest => states!(it, {"controller_epoch": it.controller_epoch}),
        UpdateMetadataRequest => states!(it, {
            "controller_epoch": it.controller_epoch,
            "brokers": it.live_brokers.iter().take(MOST_LISTED).map(|it| it.id.0).collect_vec()
        }),
        StopReplicaRequest => {
            let partitions = it.topics.iter().flat_map(|topic| {
                topic.partition_indexes.iter().map(|&index| (topic.name.as_str(), index))
            });
            // Later versions say of each partition whether it is deleted.
            let states = it.topic_states.iter().flat_map(|topic| {
                topic.partition_states.iter().map(|it| (topic.topic_name.as_str(), it))
            });
            let deletes = it.delete_partitions || states.clone().any(|(_, it)| it.delete_partition);
            let partitions = partitions.chain(states.map(|(topic, it)| (topic, it.partition_index)));
            let entries = partitions.map(|(topic, index)| (topic, index, || json!({})));
            with_partitions(json!({"delete": deletes}), entries.collect())
        },
        OffsetForLeaderEpochRequest => with_partitions(
            json!({}),
            entries!(it.topics, topic, partitions, partition, |it| {
                "leader_epoch": it.leader_epoch
            }),
        ),
        ListOffsetsRequest => with_partitions(
            json!({}),
            entries!(it.topics, name, partitions, partition_index, |it| {"time": it.timestamp}),
        ),
        JoinGroupRequest => json!({
            "group": clip(&it.group_id),
            "assignors": names(it.protocols.iter().map(|it| it.name.as_str())),
        }),
        SyncGroupRequest => json!({
            "group": clip(&it.group_id),
            "generation": it.generation_id,
            "assignments": it.assignments.len(),
        }),
        HeartbeatRequest => json!({"group": clip(&it.group_id), "generation": it.generation_id}),
        LeaveGroupRequest => json!({"group": clip(&it.group_id)}),
        OffsetCommitRequest => with_partitions(
            json!({"group": clip(&it.group_id)}),
            entries!(it.topics, name, partitions, partition_index, |it| {
                "offset": it.committed_offset
            }),
        ),
        EndTxnRequest => json!({"producer_id": it.producer_id.0, "commit": it.committed}),
        CreateTopicsRequest => json!({"topics": names(it.topics.iter().map(|it| it.name.as_str()))}),
        DeleteRecordsRequest => with_partitions(
            json!({}),
            entries!(it.topics, name, partitions, partition_index, |it| {"offset": it.offset}),
        ),
    });
    json!({})
}

fn of_produce(request: &ProduceRequest) -> Value {
    let mut entries = Vec::new();
    for topic in &request.topic_data {
        for data in &topic.partition_data {
            let bytes = data.records.as_deref().unwrap_or_default();
            let header = BatchHeader::parse(bytes).ok();
            let sequence = header.filter(BatchHeader::has_producer_id).map(|it| it.base_sequence);
            let records = header.map(|it| it.record_count);
            let facts =
                move || json!({"records": records, "bytes": bytes.len(), "sequence": sequence});
            entries.push((topic.name.as_str(), data.index, facts));
        }
    }
    with_partitions(json!({"acks": request.acks}), entries)
}

pub fn of_response(response: &dyn Any) -> Value {
    by_type!(response, it {
        ProduceResponse => with_partitions(
            json!({"throttle_ms": positive(it.throttle_time_ms)}),
            entries!(it.responses, name, partition_responses, index, |it| {
                "offset": Offset::known(it.base_offset), "error": error_name(it.error_code)
            }),
        ),
        MetadataResponse => of_metadata(it),
        LeaderAndIsrResponse => outcomes!(it),
        UpdateMetadataResponse => first_error([it.error_code]),
        StopReplicaResponse => outcomes!(it),
        ControlledShutdownResponse => first_error([it.error_code]),
        OffsetForLeaderEpochResponse => with_partitions(
            json!({}),
            entries!(it.topics, topic, partitions, partition, |it| {
                "leader_epoch": it.leader_epoch,
                "end_offset": it.end_offset,
                "error": error_name(it.error_code)
            }),
        ),
        ListOffsetsResponse => with_partitions(
            json!({}),
            entries!(it.topics, name, partitions, partition_index, |it| {
                "offset": Offset::known(it.offset), "error": error_name(it.error_code)
            }),
        ),
        FindCoordinatorResponse => {
            let first = it.coordinators.first().map(|it| (it.node_id, it.error_code));
            let (id, code) = first.unwrap_or((it.node_id, it.error_code));
            json!({"coordinator": (code == 0).then_some(id.0), "error": error_name(code)})
        },
        JoinGroupResponse => json!({
            "generation": positive(it.generation_id),
            "members": (!it.members.is_empty()).then_some(it.members.len()),
            "error": error_name(it.error_code),
        }),
        SyncGroupResponse => first_error([it.error_code]),
        HeartbeatResponse => first_error([it.error_code]),
        LeaveGroupResponse => first_error([it.error_code]),
        OffsetCommitResponse => with_partitions(
            json!({}),
            entries!(it.topics, name, partitions, partition_index, |it| {
                "error": error_name(it.error_code)
            }),
        ),
        InitProducerIdResponse => json!({
            "producer_id": (it.error_code == 0).then_some(it.producer_id.0),
            "error": error_name(it.error_code),
        }),
        EndTxnResponse => first_error([it.error_code]),
        CreateTopicsResponse => first_error(it.topics.iter().map(|it| it.error_code)),
    });
    json!({})
}

fn of_metadata(response: &MetadataResponse) -> Value {
    let mut entries = Vec::new();
    for topic in &response.topics {
        let name = topic.name.as_ref().map_or("", |name| name.as_str());
        for it in &topic.partitions {
            let facts = move || {
                json!({
                    "leader": it.leader_id.0,
                    "leader_epoch": it.leader_epoch,
                    "error": error_name(it.error_code),
                })
            };
            entries.push((name, it.partition_index, facts));
        }
    }
    let mut fields = first_error(response.topics.iter().map(|it| it.error_code));
    fields["controller"] = response.controller_id.0.into();
    with_partitions(fields, entries)
}

/// Lists only the partitions that have records or an error.
pub fn of_fetched(error: i16, answers: &[FetchedPartition]) -> Value {
    let entries = answers.iter().filter_map(|answer| {
        let outcome = match &answer.outcome {
            Ok(reading) => Ok((reading, reading.read.slice.as_ref()?)),
            Err(code) => Err(code.code()),
        };
        let facts = move || match outcome {
            Ok((reading, slice)) => json!({
                "offset": answer.from,
                "last_offset": last_offset(slice),
                "high_watermark": reading.read.offsets.high_watermark,
                "bytes": reading.bytes,
            }),
            Err(code) => first_error([code]),
        };
        Some((answer.partition.topic.as_str(), answer.partition.partition, facts))
    });
    with_partitions(first_error([error]), entries.collect())
}

/// The last offset of the last whole batch. The slice is in the page cache, so this does not wait.
fn last_offset(slice: &FileSlice) -> Option<Offset> {
    let (mut done, mut last, mut bytes) = (0, None, [0; BatchHeader::SIZE]);
    for _ in 0..MOST_HEADERS {
        let bytes = &mut bytes[..BatchHeader::SIZE.min(slice.len - done)];
        slice.file.read_exact_at(bytes, slice.position + done as u64).ok()?;
        let whole = BatchHeader::parse(bytes).ok().filter(|it| done + it.size <= slice.len);
        let Some(header) = whole else { return last };
        (done, last) = (done + header.size, Some(header.last_offset));
    }
    None
}

fn names<'a>(all: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    all.take(MOST_LISTED).map(clip).sorted().collect()
}

fn first_error(codes: impl IntoIterator<Item = i16>) -> Value {
    json!({"error": error_name(codes.into_iter().find(|&code| code != 0).unwrap_or(0))})
}

fn positive(number: i32) -> Option<i32> {
    (number > 0).then_some(number)
}
