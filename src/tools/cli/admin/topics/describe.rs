//! What `topics --list` and `topics --describe` print.

use std::io::{self, Write};

use itertools::Itertools;
use serde::Serialize;
use zurau_client::cluster::PartitionMetadata;
use zurau_wire::config::Properties;
use zurau_wire::ids::TopicName;

use crate::cli::admin::target::{ClusterSnapshot, Target, Topic};
use crate::cli::output::OutputArgs;

#[derive(clap::Args)]
#[group(multiple = false, conflicts_with_all = ["create", "alter", "delete", "list"])]
pub struct Filter {
    /// Describe only partitions with a replica that is out of sync
    #[arg(long)]
    under_replicated_partitions: bool,
    /// Describe only partitions without a live leader
    #[arg(long)]
    unavailable_partitions: bool,
    /// Describe only partitions with fewer in-sync replicas than min.insync.replicas
    #[arg(long, conflicts_with = "zookeeper")]
    under_min_isr_partitions: bool,
    /// Describe only partitions with exactly min.insync.replicas in sync
    #[arg(long, conflicts_with = "zookeeper")]
    at_min_isr_partitions: bool,
    /// Describe only topics with settings of their own, and not their partitions
    #[arg(long)]
    topics_with_overrides: bool,
}

#[derive(Serialize)]
struct Listed<'a> {
    topic: &'a TopicName,
    marked_for_deletion: bool,
}

#[derive(Serialize)]
struct Description<'a> {
    topic: &'a TopicName,
    partition_count: usize,
    replication_factor: usize,
    configs: &'a Properties,
    marked_for_deletion: bool,
    partitions: Vec<&'a PartitionMetadata>,
}

pub async fn list(
    target: &Target,
    topics: &[TopicName],
    output: &OutputArgs,
) -> anyhow::Result<()> {
    let marked = match target {
        Target::Zookeeper(zookeeper) => zookeeper.deletions().await?,
        Target::Brokers(_) => Vec::new(),
    };
    let listed = (topics.iter())
        .map(|topic| Listed { topic, marked_for_deletion: marked.binary_search(topic).is_ok() });
    output.print(&listed.collect_vec(), |out, listed| {
        listed.iter().try_for_each(|entry| {
            let mark = if entry.marked_for_deletion { " - marked for deletion" } else { "" };
            writeln!(out, "{}{mark}", entry.topic)
        })
    })
}

impl Filter {
    pub fn describe(&self, snapshot: &ClusterSnapshot, output: &OutputArgs) -> anyhow::Result<()> {
        let described = snapshot.topics.iter().filter_map(|topic| {
            let shown = topic.partitions.iter().filter(|it| self.shows(snapshot, topic, it));
            let partitions = shown.collect_vec();
            let has_overrides = self.topics_with_overrides && !topic.configs.is_empty();
            (has_overrides || !partitions.is_empty()).then(|| Description {
                topic: &topic.name,
                partition_count: topic.partitions.len(),
                replication_factor: topic.partitions.first().map_or(0, |it| it.replicas.len()),
                configs: &topic.configs,
                marked_for_deletion: topic.marked_for_deletion,
                partitions,
            })
        });
        output.print(&described.collect_vec(), |out, topics| {
            topics.iter().try_for_each(|topic| topic.write(out, !self.picks_partitions()))
        })
    }

    fn picks_partitions(&self) -> bool {
        self.under_replicated_partitions
            || self.unavailable_partitions
            || self.under_min_isr_partitions
            || self.at_min_isr_partitions
    }

    fn shows(
        &self,
        snapshot: &ClusterSnapshot,
        topic: &Topic,
        partition: &PartitionMetadata,
    ) -> bool {
        let in_sync = partition.isr.len();
        if self.under_replicated_partitions {
            in_sync < partition.replicas.len()
        } else if self.unavailable_partitions {
            snapshot.live_leader(partition).is_none()
        } else if self.under_min_isr_partitions {
            partition.leader.is_none() || in_sync < topic.resolved.min_insync_replicas
        } else if self.at_min_isr_partitions {
            in_sync == topic.resolved.min_insync_replicas
        } else {
            !self.topics_with_overrides
        }
    }
}

impl Description<'_> {
    fn write(&self, out: &mut dyn Write, with_heading: bool) -> io::Result<()> {
        let Self { topic, partition_count, replication_factor, .. } = self;
        let mark = if self.marked_for_deletion { "\tMarkedForDeletion: true" } else { "" };
        if with_heading {
            let configs = self.configs.iter().map(|(name, value)| format!("{name}={value}"));
            writeln!(
                out,
                "Topic: {topic}\tPartitionCount: {partition_count}\tReplicationFactor: \
                 {replication_factor}\tConfigs: {}{mark}",
                configs.format(",")
            )?;
        }
        self.partitions.iter().try_for_each(|partition| {
            writeln!(
                out,
                "\tTopic: {topic}\tPartition: {}\tLeader: {}\tReplicas: {}\tIsr: {}{mark}",
                partition.partition,
                partition.leader.map_or("none".to_owned(), |id| id.to_string()),
                partition.replicas.iter().format(","),
                partition.isr.iter().format(","),
            )
        })
    }
}
