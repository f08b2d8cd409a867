//! `kafka-topics.sh`. As in Kafka, changes are confirmed in words only through `--zookeeper`.

use std::io::{self, Write};
use std::str::FromStr;

use anyhow::bail;
use itertools::Itertools;
use serde::Serialize;
use zurau_broker::controller::placement::Racks;
use zurau_broker::controller::topics::{Layout, TopicEditor, TopicError};
use zurau_client::admin;
use zurau_client::cluster::PartitionMetadata;
use zurau_wire::config::{Properties, TopicConfig, properties};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_zk::{ConfigEntity, Zookeeper};

use super::target::{ClusterSnapshot, Target, TargetArgs, Topic};
use crate::cli::output::{OutputArgs, say};
use crate::cli::topic_names::{TopicPattern, no_such_topic};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("action").required(true))]
#[command(after_help = "Examples:
  zurau topics --bootstrap-server localhost:9092 --create --topic orders --partitions 3 \\
      --replication-factor 3 --config min.insync.replicas=2
  zurau topics --bootstrap-server localhost:9092 --describe --topic 'orders.*'
  zurau topics --zookeeper localhost:2181 --list --output json")]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// Create a topic
    #[arg(long, group = "action", requires = "topic")]
    create: bool,
    /// List the topics' names
    #[arg(long, group = "action")]
    list: bool,
    /// Show each partition's leader, replicas and in-sync replicas
    #[arg(long, group = "action")]
    describe: bool,
    /// Add partitions, or with --zookeeper change settings
    #[arg(long, group = "action", requires = "topic")]
    alter: bool,
    /// Delete topics
    #[arg(long, group = "action", requires = "topic")]
    delete: bool,
    /// A name; except for --create, also several with commas, or a regular expression
    #[arg(long)]
    topic: Option<String>,
    /// How many partitions the topic has in all
    #[arg(long, conflicts_with_all = ["list", "describe", "delete"], value_name = "COUNT")]
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// How many brokers keep each partition
    #[arg(long, conflicts_with_all = ["list", "describe", "delete", "alter", "replica_assignment"])]
    #[arg(value_parser = clap::value_parser!(i16).range(1..), value_name = "COUNT")]
    replication_factor: Option<i16>,
    /// Each partition's brokers, from partition 0 on: 1:2,2:3 is two partitions of two replicas
    #[arg(long, conflicts_with_all = ["list", "describe", "delete"], value_name = "IDS")]
    replica_assignment: Option<Assignment>,
    /// With --zookeeper, place replicas as if no broker had a rack
    #[arg(long)]
    disable_rack_aware: bool,
    /// A setting of the topic's own; may be repeated
    #[arg(long, conflicts_with_all = ["list", "describe", "delete"], value_name = "NAME=VALUE")]
    #[arg(value_parser = properties::pair)]
    config: Vec<(String, String)>,
    /// With --alter and --zookeeper, a setting to return to its default; may be repeated
    #[arg(long, value_name = "NAME")]
    #[arg(conflicts_with_all = ["list", "describe", "delete", "create", "bootstrap_server"])]
    delete_config: Vec<String>,
    /// With --zookeeper, it is no error if the topic does not exist
    #[arg(long, requires = "topic", conflicts_with_all = ["list", "create", "bootstrap_server"])]
    if_exists: bool,
    /// With --create and --zookeeper, it is no error if the topic exists
    #[arg(long, conflicts_with_all = ["list", "describe", "delete", "alter", "bootstrap_server"])]
    if_not_exists: bool,
    /// Leave out __consumer_offsets and __transaction_state
    #[arg(long, conflicts_with = "create")]
    exclude_internal: bool,
    #[command(flatten)]
    filter: Filter,
    /// Ignored, since nothing here asks for confirmation
    #[arg(long = "force")]
    _force: bool,
    #[command(flatten)]
    output: OutputArgs,
}

/// Each partition's replicas.
#[derive(Clone)]
struct Assignment(Vec<Vec<BrokerId>>);

impl FromStr for Assignment {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let replicas = |list: &str| list.split(':').map(|id| id.trim().parse()).collect();
        text.split(',').map(replicas).try_collect().map(Self)
    }
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        self.check_combination()?;
        let config = Properties::from_iter(self.config.iter().cloned());
        TopicConfig::validate(&config)?;
        let run = async |target: &Target| {
            if self.create {
                return self.create(target, &config).await;
            }
            let topics = self.matching(target).await?;
            if self.list {
                list(target, &topics, &self.output).await
            } else if self.describe {
                self.filter.describe(&target.snapshot(&topics).await?, &self.output)
            } else if self.alter {
                self.alter(target, &topics, &config).await
            } else {
                delete(target, &topics).await
            }
        };
        self.target.with(run).await
    }

    /// The rules that involve three flags, which clap cannot express.
    fn check_combination(&self) -> anyhow::Result<()> {
        let changes_settings = self.changes_settings();
        let (has_count, is_assigned) =
            (self.partitions.is_some(), self.replica_assignment.is_some());
        if self.create && has_count && is_assigned {
            bail!("--replica-assignment already says how many partitions; leave out --partitions");
        } else if self.alter && changes_settings && self.target.zookeeper().is_none() {
            bail!("A topic's settings are changed with --zookeeper, here or with `zurau configs`");
        } else if self.alter && !has_count && (is_assigned || !changes_settings) {
            bail!("--alter needs --partitions, the number that the topic will have in all");
        }
        Ok(())
    }

    async fn matching(&self, target: &Target) -> anyhow::Result<Vec<TopicName>> {
        let pattern = self.topic.as_deref().map(TopicPattern::from_str).transpose()?;
        let all = target.topic_names().await?;
        let topics = (all.iter())
            .filter(|topic| !(self.exclude_internal && topic.is_internal()))
            .filter(|topic| pattern.as_ref().is_none_or(|pattern| pattern.matches(topic)))
            .cloned()
            .collect_vec();
        match pattern {
            Some(pattern) if topics.is_empty() && !self.list && !self.if_exists => {
                Err(no_such_topic(&pattern.text, &all))
            }
            _ => Ok(topics),
        }
    }

    async fn create(&self, target: &Target, config: &Properties) -> anyhow::Result<()> {
        let topic = TopicName::new(self.topic.as_deref().unwrap_or_default())?;
        if topic.contains(['.', '_']) {
            say!(
                "WARNING: Due to limitations in metric names, topics with a period ('.') or \
                 underscore ('_') could collide. To avoid issues it is best to use either, but not \
                 both."
            );
        }
        let (partitions, replication_factor) = (self.partitions, self.replication_factor);
        let assigned = self.replica_assignment.clone().map(|assignment| assignment.0);
        match target {
            Target::Brokers(brokers) => {
                let spread = admin::Layout::Spread { partitions, replication_factor };
                let layout = assigned.map_or(spread, admin::Layout::Assigned);
                brokers.create_topic(&topic, &layout, config).await?;
            }
            Target::Zookeeper(zookeeper) => {
                let layout = match (assigned, partitions.zip(replication_factor)) {
                    (Some(assigned), _) => Layout::Given((0..).zip(assigned).collect()),
                    (None, Some((partitions, factor))) => {
                        Layout::Spread { partitions, replication_factor: factor.into() }
                    }
                    (None, None) => bail!(
                        "--zookeeper does not know the brokers' defaults; give --partitions and \
                         --replication-factor"
                    ),
                };
                match self.editor(zookeeper).await?.create(&topic, layout, config).await {
                    Err(TopicError::Exists(_)) if self.if_not_exists => return Ok(()),
                    created => created?,
                };
                say!("Created topic {topic}.");
            }
        }
        target.await_propagation(&[topic], 1).await;
        Ok(())
    }

    async fn alter(
        &self,
        target: &Target,
        topics: &[TopicName],
        config: &Properties,
    ) -> anyhow::Result<()> {
        if self.partitions.is_some() {
            refuse_internal(topics, "its number of partitions cannot be changed")?;
        }
        // A retention or cleanup policy meant for ordinary topics would delete groups' offsets.
        let pattern = TopicPattern::from_str(self.topic.as_deref().unwrap_or_default())?;
        refuse_internal(
            &topics.iter().filter(|topic| !pattern.names(topic)).cloned().collect_vec(),
            "a pattern cannot change its settings (name it, or add --exclude-internal)",
        )?;
        let topics_before = target.snapshot(topics).await?.topics;
        if let (Target::Zookeeper(zookeeper), Some(total)) = (target, self.partitions)
            && self.changes_settings()
        {
            // Validate first, so that a refused partition count does not leave the settings
            // changed.
            let mut editor = self.editor(zookeeper).await?.validate_only(true);
            for topic in &topics_before {
                editor.grow(&topic.name, total, self.added_to(topic)).await?;
            }
        }
        for topic in topics_before {
            if let Target::Zookeeper(zookeeper) = target {
                self.change_settings(zookeeper, &topic.name, config).await?;
            }
            let Some(total) = self.partitions else { continue };
            let added = self.added_to(&topic);
            match target {
                Target::Brokers(brokers) => brokers.grow_topic(&topic.name, total, added).await?,
                Target::Zookeeper(zookeeper) => {
                    say!(
                        "WARNING: If partitions are increased for a topic that has a key, the \
                         partition logic or ordering of the messages will be affected"
                    );
                    self.editor(zookeeper).await?.grow(&topic.name, total, added).await?;
                    say!("Adding partitions succeeded!");
                }
            }
        }
        if let Some(total) = self.partitions {
            target.await_propagation(topics, total.try_into()?).await;
        }
        Ok(())
    }

    /// The part of `--replica-assignment` for the partitions that a topic does not have yet.
    fn added_to(&self, topic: &Topic) -> Option<&[Vec<BrokerId>]> {
        let Assignment(all) = self.replica_assignment.as_ref()?;
        Some(all.get(topic.partitions.len()..).unwrap_or_default())
    }

    fn changes_settings(&self) -> bool {
        !self.config.is_empty() || !self.delete_config.is_empty()
    }

    async fn change_settings(
        &self,
        zookeeper: &Zookeeper,
        topic: &TopicName,
        added: &Properties,
    ) -> anyhow::Result<()> {
        if !self.changes_settings() {
            return Ok(());
        }
        say!(
            "WARNING: Altering topic configuration from this script has been deprecated and may be \
             removed in future releases.\n         Going forward, please use kafka-configs.sh for \
             this functionality"
        );
        let entity = ConfigEntity::Topic(topic.clone());
        let edit = zookeeper.edit_config(&entity, |config| {
            config.extend(added.clone());
            for name in &self.delete_config {
                if config.remove(name.trim()).is_none() {
                    TopicConfig::validate_name(name.trim())?;
                }
            }
            TopicConfig::validate(config)
        });
        edit.await??;
        say!("Updated config for topic {topic}.");
        Ok(())
    }

    async fn editor<'a>(&self, zookeeper: &'a Zookeeper) -> zurau_zk::Result<TopicEditor<'a>> {
        let racks = if self.disable_rack_aware { Racks::Ignored } else { Racks::Required };
        TopicEditor::new(zookeeper, racks).await
    }
}

async fn delete(target: &Target, topics: &[TopicName]) -> anyhow::Result<()> {
    refuse_internal(topics, "it cannot be marked for deletion")?;
    match target {
        Target::Brokers(brokers) => brokers.delete_topics(topics).await?,
        Target::Zookeeper(zookeeper) => {
            for topic in topics {
                if zookeeper.mark_for_deletion(topic).await? {
                    say!("Topic {topic} is marked for deletion.");
                    say!(
                        "Note: This will have no impact if delete.topic.enable is not set to true."
                    );
                } else {
                    say!("Topic {topic} is already marked for deletion.");
                }
            }
        }
    }
    target.await_propagation(topics, 0).await;
    Ok(())
}

fn refuse_internal(topics: &[TopicName], consequence: &str) -> anyhow::Result<()> {
    match topics.iter().find(|topic| topic.is_internal()) {
        Some(topic) => bail!("{topic} is internal, so {consequence}; nothing was changed"),
        None => Ok(()),
    }
}

#[derive(clap::Args)]
#[group(multiple = false, conflicts_with_all = ["create", "alter", "delete", "list"])]
struct Filter {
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

async fn list(target: &Target, topics: &[TopicName], output: &OutputArgs) -> anyhow::Result<()> {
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
    fn describe(&self, snapshot: &ClusterSnapshot, output: &OutputArgs) -> anyhow::Result<()> {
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
