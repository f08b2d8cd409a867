//! The file that says where replicas should be, and its check against the cluster.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use zurau_client::admin::Admin;
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_zk::{ReassignmentPlan, Zookeeper};

use crate::cli::admin::partition_file;
use crate::cli::topic_names::no_such_topic;

const ANY_DIRECTORY: &str = "any";

/// The log directory that each of one broker's replicas should be in.
pub type Directories = BTreeMap<TopicPartition, String>;

#[derive(Default)]
pub struct Plan {
    pub replicas: ReassignmentPlan,
    pub log_dirs: BTreeMap<BrokerId, Directories>,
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

    /// The replicas that the plan's topics have now. Fails if it names a missing partition.
    pub async fn current(&self, zookeeper: &Zookeeper) -> anyhow::Result<ReassignmentPlan> {
        let current = current_replicas(zookeeper, &self.topics()).await?;
        match self.replicas.keys().find(|partition| !current.contains_key(partition)) {
            None => Ok(current),
            Some(partition) if current.contains_key(&partition.topic.partition(0)) => {
                bail!("The plan names {partition}, which does not exist")
            }
            Some(partition) => Err(no_such_topic(&partition.topic, &zookeeper.topics().await?)),
        }
    }

    /// Refuses a plan that names a broker or a directory that is not there.
    pub async fn check(&self, zookeeper: &Zookeeper, admin: &Admin) -> anyhow::Result<()> {
        let live = zookeeper.brokers().await?.into_iter().map(|it| it.info.id).collect_vec();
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

/// The replicas that every partition of these topics has now.
pub async fn current_replicas(
    zookeeper: &Zookeeper,
    topics: &[TopicName],
) -> anyhow::Result<ReassignmentPlan> {
    let assignments = zookeeper.assignments(topics).await?.into_iter();
    let partitions = assignments.flat_map(|(topic, assignment)| {
        assignment.value.into_iter().map(move |(number, it)| (topic.partition(number), it.replicas))
    });
    Ok(partitions.collect())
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
