//! Version 0 of OffsetCommit and OffsetFetch, which any broker serves from `/consumers`.

use std::collections::BTreeMap;

use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use crate::group::{Commit, PartitionErrors};
use crate::server::Broker;

/// Only the offsets are kept, though the metadata must still be of a legal size.
pub async fn commit(
    broker: &Broker,
    group: &str,
    commits: BTreeMap<TopicPartition, Commit>,
) -> PartitionErrors {
    let mut errors = PartitionErrors::new();
    for (id, commit) in commits {
        let stored = if broker.groups.settings().allows_metadata(&commit.metadata) {
            broker.zookeeper.set_consumer_offset(group, &id, commit.offset.0).await.map_err(refusal)
        } else {
            Err(ErrorCode::OffsetMetadataTooLarge)
        };
        errors.extend(stored.err().map(|error| (id, error)));
    }
    errors
}

/// Leaves out the partitions that have no offset.
pub async fn fetch(
    broker: &Broker,
    group: &str,
    partitions: Vec<TopicPartition>,
) -> BTreeMap<TopicPartition, Result<Commit, ErrorCode>> {
    let bare = |offset| Commit { offset: Offset(offset), ..Commit::default() };
    let mut found = BTreeMap::new();
    for id in partitions {
        let offset = broker.zookeeper.consumer_offset(group, &id).await.map_err(refusal);
        found.extend(offset.transpose().map(|offset| (id, offset.map(bare))));
    }
    found
}

fn refusal(error: zurau_zk::Error) -> ErrorCode {
    match error {
        zurau_zk::Error::InvalidName(_) => ErrorCode::InvalidGroupId,
        _ => {
            tracing::warn!("cannot reach a group's offset in ZooKeeper: {error}");
            ErrorCode::UnknownServerError
        }
    }
}
