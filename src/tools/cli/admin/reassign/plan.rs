//! The plan's file, its checks, and the requests for its moves between log directories.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use zurau_client::admin::Admin;
use zurau_client::cluster::Backoff;
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::ReassignmentPlan;

use crate::cli::admin::partition_file;

const ANY_DIRECTORY: &str = "any";

/// For each broker, the log directory that each of its replicas should be in.
pub type LogDirs = BTreeMap<BrokerId, BTreeMap<TopicPartition, String>>;

#[derive(Default)]
pub struct Plan {
    pub replicas: ReassignmentPlan,
    pub log_dirs: LogDirs,
}

#[derive(Deserialize)]
struct Entry {
    replicas: Vec<BrokerId>,
    log_dirs: Option<Vec<String>>,
}

impl Plan {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut plan = Self::default();
        for (partition, Entry { replicas, log_dirs }) in partition_file::read(path)? {
            ensure!(!replicas.is_empty(), "The plan gives {partition} no replicas");
            if let Some(id) = replicas.iter().duplicates().next() {
                bail!("The plan puts {partition} on broker {id} twice");
            }
            ensure!(
                log_dirs.as_ref().is_none_or(|paths| paths.len() == replicas.len()),
                "The plan needs one entry in log_dirs for each replica of {partition}"
            );
            for (&broker, path) in replicas.iter().zip(log_dirs.unwrap_or_default()) {
                if path != ANY_DIRECTORY {
                    plan.log_dirs.entry(broker).or_default().insert(partition.clone(), path);
                }
            }
            plan.replicas.insert(partition, replicas);
        }
        Ok(plan)
    }

    pub fn topics(&self) -> Vec<TopicName> {
        self.replicas.keys().map(|partition| partition.topic.clone()).dedup().collect()
    }

    /// The brokers that the plan's partitions go to, and those that they come from.
    pub fn brokers_with(&self, origins: &ReassignmentPlan) -> BTreeSet<BrokerId> {
        origins.values().chain(self.replicas.values()).flatten().copied().collect()
    }

    /// The part of the plan that concerns these topics.
    pub fn only<T>(&self, topics: &BTreeMap<TopicName, T>) -> Self {
        let (mut replicas, mut log_dirs) = (self.replicas.clone(), self.log_dirs.clone());
        replicas.retain(|id, _| topics.contains_key(&id.topic));
        log_dirs.retain(|_, paths| {
            paths.retain(|id, _| topics.contains_key(&id.topic));
            !paths.is_empty()
        });
        Self { replicas, log_dirs }
    }

    pub fn check_partitions(&self, existing: &ReassignmentPlan) -> anyhow::Result<()> {
        match self.replicas.keys().find(|partition| !existing.contains_key(partition)) {
            Some(partition) => bail!("The plan names {partition}, which does not exist"),
            None => Ok(()),
        }
    }

    /// Refuses a plan that names a broker or a directory that is not there.
    pub async fn check_places(&self, live: &[BrokerId], admin: &Admin) -> anyhow::Result<()> {
        for (partition, replicas) in &self.replicas {
            if let Some(id) = replicas.iter().find(|id| !live.contains(id)) {
                bail!("The plan puts {partition} on broker {id}, which is not running");
            }
        }
        for (&broker, wanted) in &self.log_dirs {
            let directories = admin.log_dirs(broker).await?;
            let online = directories.iter().filter(|it| it.error.is_none()).map(|it| &it.path);
            let online = online.collect_vec();
            if let Some((partition, path)) = wanted.iter().find(|(_, path)| !online.contains(path))
            {
                bail!(
                    "The plan puts {partition} in {path}, but the log directories of broker \
                     {broker} are {}",
                    online.iter().format(", ")
                );
            }
        }
        Ok(())
    }
}

/// In the form that [`Plan::read`] takes.
pub fn to_json(replicas: &ReassignmentPlan) -> Value {
    let partitions = replicas.iter().map(|(id, replicas)| {
        json!({
            "topic": id.topic,
            "partition": id.partition,
            "replicas": replicas,
            "log_dirs": vec![ANY_DIRECTORY; replicas.len()],
        })
    });
    json!({"version": 1, "partitions": partitions.collect_vec()})
}

/// Asks each broker for its moves, and keeps those whose replica the broker does not have yet.
pub async fn request_log_dirs(admin: &Admin, waiting: &mut LogDirs) -> anyhow::Result<()> {
    for (&broker, moves) in waiting.iter_mut() {
        for (partition, result) in admin.move_to_log_dirs(broker, moves.iter()).await? {
            match result {
                Ok(()) => drop(moves.remove(&partition)),
                Err(ErrorCode::ReplicaNotAvailable) => {}
                Err(code) => bail!("Broker {broker} cannot move {partition}: {code}"),
            }
        }
    }
    waiting.retain(|_, moves| !moves.is_empty());
    Ok(())
}

/// Repeats [`request_log_dirs`] until every broker has its replica, and so has begun its move.
pub async fn insist_on_log_dirs(
    admin: &Admin,
    mut waiting: LogDirs,
    limit: Duration,
) -> anyhow::Result<()> {
    let mut backoff = Backoff::new(limit);
    request_log_dirs(admin, &mut waiting).await?;
    while !waiting.is_empty() {
        let brokers = waiting.keys().join(", ");
        ensure!(
            backoff.pause().await,
            "The plan has started, but within --timeout broker {brokers} had no replica to move"
        );
        request_log_dirs(admin, &mut waiting).await?;
    }
    Ok(())
}
