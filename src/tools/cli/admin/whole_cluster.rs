//! The cluster for a tool that would give a wrong answer from an old or a partial view of it.

use std::fmt::Display;

use anyhow::ensure;
use itertools::Itertools;
use zurau_client::admin::{Admin, LogDir};
use zurau_client::cluster::{ClusterError, Metadata, PartitionMetadata, Topics};
use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_wire::protocol::ErrorCode;

/// How many partitions a sentence names.
const NAMED: usize = 10;

/// The controller's metadata, which is the newest. Does not retry.
pub async fn at_controller(admin: &Admin, topics: Topics<'_>) -> Result<Metadata, ClusterError> {
    let controller = admin.cluster().controller().await?;
    let metadata = admin.metadata_at(controller, topics).await?;
    if metadata.controller == Some(controller) {
        Ok(metadata)
    } else {
        Err(ClusterError::NoController)
    }
}

pub fn partitions(
    metadata: &Metadata,
) -> impl Iterator<Item = (TopicPartition, &PartitionMetadata)> {
    metadata.topics.iter().flat_map(|(topic, partitions)| {
        partitions.iter().flatten().map(|it| (topic.partition(it.partition), it))
    })
}

pub fn ensure_known(all: &Metadata, broker: BrokerId) -> anyhow::Result<()> {
    ensure!(
        all.brokers.contains_key(&broker)
            || partitions(all).any(|(_, it)| it.replicas.contains(&broker)),
        "Broker {broker} is not running and has no replicas; the brokers are {}",
        all.brokers.keys().format(", ")
    );
    Ok(())
}

/// A list of all topics silently leaves out those that the user may not describe. The log
/// directories give them away.
pub async fn ensure_none_hidden<'a>(
    admin: &Admin,
    all: &Metadata,
    directories: impl IntoIterator<Item = &'a LogDir>,
) -> anyhow::Result<()> {
    let stored = directories.into_iter().flat_map(|it| &it.replicas).map(|(id, _)| &id.topic);
    let unlisted = stored.dedup().filter(|topic| !all.topics.contains_key(*topic));
    let unlisted = unlisted.unique().cloned().collect_vec();
    // The others are just being created or deleted.
    let asked = admin.metadata(Topics::Named(&unlisted)).await?;
    let is_hidden =
        |topic: &_| matches!(asked.partitions(topic), Err(ErrorCode::TopicAuthorizationFailed));
    let hidden = unlisted.iter().filter(|&topic| is_hidden(topic)).collect_vec();
    ensure!(
        hidden.is_empty(),
        "This user may not describe {}; run this as one who may describe every topic",
        first_few(&hidden)
    );
    Ok(())
}

/// Such as `a-0, a-1 and 40 more`.
pub fn first_few(all: &[impl Display]) -> String {
    let named = all.iter().take(NAMED).join(", ");
    match all.len().saturating_sub(NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
