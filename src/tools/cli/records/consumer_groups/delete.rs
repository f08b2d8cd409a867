//! `--delete` and `--delete-offsets`.

use std::collections::BTreeSet;

use anyhow::{anyhow, bail};
use itertools::Itertools;
use zurau_client::cluster::{Cluster, ClusterError};
use zurau_client::consumer::Group;
use zurau_wire::protocol::ErrorCode;

use super::{Selection, fail_with, select};
use crate::cli::output::say;

pub async fn groups(cluster: &Cluster, ids: &BTreeSet<String>) -> anyhow::Result<()> {
    let (mut deleted, mut problems) = (Vec::new(), Vec::new());
    for id in ids {
        match Group::new(cluster, id).delete().await {
            Ok(()) => deleted.push(id),
            Err(error) => {
                problems.push(format!("Group '{id}' could not be deleted: {}", reason(error)))
            }
        }
    }
    let names = deleted.iter().join("', '");
    if problems.is_empty() {
        say!("Deletion of requested consumer groups ('{names}') was successful.");
    } else if !deleted.is_empty() {
        say!("These consumer groups were deleted successfully: '{names}'");
    }
    fail_with(&problems)
}

pub async fn offsets(
    cluster: &Cluster,
    ids: &BTreeSet<String>,
    topics: &[Selection],
) -> anyhow::Result<()> {
    let Ok(id) = ids.iter().exactly_one() else { bail!("--delete-offsets takes one --group") };
    let partitions = select(cluster, topics).await?;
    let results = Group::new(cluster, id).delete_offsets(&partitions).await;
    let results = results.map_err(|error| {
        anyhow!("The offsets of group '{id}' could not be deleted: {}", reason(error))
    })?;
    let failures = results.values().filter(|result| result.is_err()).count();
    if failures == 0 {
        let topics = topics.iter().map(|selection| &selection.text).join(", ");
        say!("Request succeed for deleting offsets with topic {topics} group {id}");
    }
    say!("\n{:30} {:15} {:15}", "TOPIC", "PARTITION", "STATUS");
    for (partition, result) in results {
        let status = result.map_or_else(
            |code| format!("Error: {}", reason(code.into())),
            |()| "Successful".into(),
        );
        say!("{:30} {:<15} {status:15}", partition.topic, partition.partition);
    }
    anyhow::ensure!(failures == 0, "The offsets of {failures} partitions were not deleted");
    Ok(())
}

fn reason(error: ClusterError) -> String {
    match error.code() {
        Some(ErrorCode::NonEmptyGroup) => "the group is not empty; stop its members first".into(),
        Some(ErrorCode::GroupIdNotFound) => "the group does not exist".into(),
        Some(ErrorCode::GroupSubscribedToTopic) => "a member is subscribed to the topic".into(),
        _ => error.to_string(),
    }
}
