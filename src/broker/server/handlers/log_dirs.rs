//! Which log directory holds what: DescribeLogDirs and AlterReplicaLogDirs.

use std::collections::HashSet;
use std::path::Path;

use indexmap::IndexMap;
use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, DescribeLogDirsRequest,
    DescribeLogDirsResponse,
};
use tokio::task::block_in_place;
use zurau_storage::{LogManager, ReplicaListing};
use zurau_wire::ids::TopicName;
use zurau_wire::protocol::{ErrorCode, by_topic, code, text};
use zurau_wire::security::acl::{Operation, Resource};

use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] =
    &[route!(DescribeLogDirsRequest => describe), route!(AlterReplicaLogDirsRequest => alter)];

const UNKNOWN_BYTES: i64 = -1;

async fn describe(
    broker: &Broker,
    call: &Call,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    // Before version 3 the code is not sent, and the empty list stands for it.
    if let Err(denied) = broker.authorize(call, Operation::Describe, Resource::Cluster) {
        return DescribeLogDirsResponse::default().with_error_code(denied.code());
    }
    let asked: Option<HashSet<(&str, i32)>> = request.topics.as_ref().map(|topics| {
        topics
            .iter()
            .flat_map(|it| it.partitions.iter().map(|&index| (it.topic.as_str(), index)))
            .collect()
    });
    let is_asked = |ReplicaListing { partition: id, .. }: &&ReplicaListing| {
        asked.as_ref().is_none_or(|asked| asked.contains(&(id.topic.as_str(), id.partition)))
    };
    let results = broker.logs.describe_directories().into_iter().map(|directory| {
        let replicas = directory.replicas.map_err(|error| error.code());
        let partitions = replicas.iter().flatten().filter(is_asked).map(|replica| {
            let partition = DescribeLogDirsPartition::default()
                .with_partition_index(replica.partition.partition)
                .with_partition_size(replica.size as i64)
                .with_offset_lag(replica.offset_lag)
                .with_is_future_key(replica.is_future);
            (&replica.partition, partition)
        });
        let topics = by_topic(partitions).map(|(name, all)| {
            DescribeLogDirsTopic::default().with_name(name).with_partitions(all)
        });
        // Logs that were set aside show under their folders' names, as on a Java broker.
        // So do the notices of set-aside and of damaged records.
        let is_listed = asked.is_none() && replicas.is_ok();
        let list = || {
            [LogManager::strays_in(&directory.path), broker.logs.notices_in(&directory.path)]
                .concat()
        };
        let strays = is_listed.then(|| block_in_place(list));
        let strays = strays.into_iter().flatten().map(|stray| {
            let partition = DescribeLogDirsPartition::default()
                .with_partition_index(stray.partition)
                .with_partition_size(stray.size as i64);
            let name = text(&stray.name).into();
            DescribeLogDirsTopic::default().with_name(name).with_partitions(vec![partition])
        });
        let space = (call.version >= 4 && replicas.is_ok()).then(|| space(&directory.path));
        let (total_bytes, usable_bytes) = space.flatten().unwrap_or((UNKNOWN_BYTES, UNKNOWN_BYTES));
        DescribeLogDirsResult::default()
            .with_total_bytes(total_bytes)
            .with_usable_bytes(usable_bytes)
            .with_error_code(code(&replicas))
            .with_log_dir(text(directory.path.to_string_lossy()))
            .with_topics(topics.chain(strays).collect())
    });
    DescribeLogDirsResponse::default().with_results(results.collect())
}

/// The size of a directory's file system, and how much of it a user other than root can still fill.
fn space(directory: &Path) -> Option<(i64, i64)> {
    let space = block_in_place(|| rustix::fs::statvfs(directory)).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(space.f_frsize).try_into().unwrap_or(i64::MAX);
    Some((bytes(space.f_blocks), bytes(space.f_bavail)))
}

async fn alter(
    broker: &Broker,
    call: &Call,
    request: AlterReplicaLogDirsRequest,
) -> AlterReplicaLogDirsResponse {
    let allowed = broker.authorize(call, Operation::Alter, Resource::Cluster);
    let mut topics: IndexMap<_, Vec<_>> = IndexMap::new();
    for directory in request.dirs {
        for topic in directory.topics {
            let results = topic.partitions.iter().map(|&index| {
                let to = Path::new(&*directory.path);
                let moved = allowed.and_then(|()| start_move(broker, &topic.name, index, to));
                AlterReplicaLogDirPartitionResult::default()
                    .with_partition_index(index)
                    .with_error_code(code(&moved))
            });
            topics.entry(topic.name.clone()).or_default().extend(results);
        }
    }
    let results = topics.into_iter().map(|(name, partitions)| {
        AlterReplicaLogDirTopicResult::default().with_topic_name(name).with_partitions(partitions)
    });
    AlterReplicaLogDirsResponse::default().with_results(results.collect())
}

fn start_move(broker: &Broker, topic: &str, index: i32, to: &Path) -> Result<(), ErrorCode> {
    let topic = TopicName::new(topic).map_err(|_| ErrorCode::ReplicaNotAvailable)?;
    block_in_place(|| broker.logs.move_log(&topic.partition(index), to)).map_err(|it| it.code())
}
