//! `kafka-topics.sh`.
//!
//! A command that Kafka 2.4.1 takes prints what that release prints, so it confirms a change only
//! through `--zookeeper`. One that needs a later release prints what 3.9 prints.

use std::io::{self, Write};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use itertools::Itertools;
use serde::Serialize;
use zurau_broker::controller::placement::Racks;
use zurau_broker::controller::topics::{Layout, TopicEditor, TopicError};
use zurau_client::admin::{self, Reassignment, Reassignments};
use zurau_client::cluster::{PartitionMetadata, Topics};
use zurau_wire::config::{Properties, TopicConfig, properties};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::{ConfigEntity, Zookeeper};

use super::target::{ClusterSnapshot, Target, TargetArgs, Topic};
use crate::cli::output::{OutputArgs, say};
use crate::cli::topic_names::{TopicPattern, no_such_topic};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("action").required(true))]
#[command(group = clap::ArgGroup::new("which").multiple(true))]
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
    #[arg(long, group = "which")]
    topic: Option<String>,
    /// The id of the topic to describe, in a cluster whose topics have ids. It overrides --topic
    #[arg(long, group = "which", value_name = "ID", allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["list", "create", "alter", "delete", "zookeeper"])]
    topic_id: Option<TopicId>,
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
    /// It is no error if the topic does not exist
    #[arg(long, requires = "which", conflicts_with_all = ["list", "create"])]
    if_exists: bool,
    /// With --create, it is no error if the topic exists
    #[arg(long, conflicts_with_all = ["list", "describe", "delete", "alter"])]
    if_not_exists: bool,
    /// Ignored, since brokers in ZooKeeper mode describe all partitions in one response
    #[arg(long, conflicts_with = "zookeeper", value_name = "COUNT")]
    partition_size_limit_per_response: Option<i32>,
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

#[derive(Clone)]
struct TopicId {
    text: String,
    bytes: [u8; 16],
}

impl FromStr for TopicId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).ok().and_then(|it| it.try_into().ok());
        Ok(Self { text: text.into(), bytes: bytes.context("expected 22 characters of base64")? })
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
                self.describe(target, &topics).await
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

    /// An id of zeros stands for none.
    fn topic_id(&self) -> Option<&TopicId> {
        self.topic_id.as_ref().filter(|id| id.bytes != [0; 16])
    }

    async fn matching(&self, target: &Target) -> anyhow::Result<Vec<TopicName>> {
        if let (Some(id), Target::Brokers(brokers)) = (self.topic_id(), target) {
            let mut ids = brokers.topic_ids(Topics::All).await?.into_iter();
            let found = ids.find(|(_, it)| *it.0.as_bytes() == id.bytes).map(|(topic, _)| topic);
            let found = found.filter(|topic| !(self.exclude_internal && topic.is_internal()));
            ensure!(
                found.is_some() || self.if_exists,
                "No topic has the id {}, and below inter.broker.protocol.version 2.8 none has any; \
                 use --topic",
                id.text
            );
            return Ok(found.into_iter().collect());
        }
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

    async fn describe(&self, target: &Target, topics: &[TopicName]) -> anyhow::Result<()> {
        let needs_later_release = self.if_exists
            || self.topic_id.is_some()
            || self.partition_size_limit_per_response.is_some();
        let moves = match target {
            Target::Brokers(brokers) if needs_later_release => {
                match brokers.reassignments().await {
                    // The right to describe a topic is enough for the rest.
                    Err(error) if error.code() == Some(ErrorCode::ClusterAuthorizationFailed) => {
                        Some(Reassignments::new())
                    }
                    moves => Some(moves?),
                }
            }
            _ => None,
        };
        let ids = match target {
            Target::Brokers(brokers) if needs_later_release => {
                brokers.topic_ids(Topics::Named(topics)).await?
            }
            _ => Default::default(),
        };
        let snapshot = target.snapshot(topics).await?;
        let described = snapshot.topics.iter().filter_map(|topic| {
            let all = topic.partitions.iter().map(|metadata| Partition {
                metadata,
                reassignment: moves
                    .as_ref()
                    .and_then(|it| it.get(&topic.name.partition(metadata.partition))),
            });
            let partitions = all.clone().filter(|it| self.filter.shows(&snapshot, topic, it));
            let partitions = partitions.collect_vec();
            let has_overrides = self.filter.topics_with_overrides && !topic.configs.is_empty();
            (has_overrides || !partitions.is_empty()).then(|| Description {
                topic: &topic.name,
                topic_id: ids.get(&topic.name).map(ToString::to_string),
                partition_count: topic.partitions.len(),
                replication_factor: all.clone().next().map_or(0, |it| it.replication_factor()),
                configs: &topic.configs,
                marked_for_deletion: topic.marked_for_deletion,
                partitions,
            })
        });
        let (with_heading, with_elr) = (!self.filter.picks_partitions(), moves.is_some());
        self.output.print(&described.collect_vec(), |out, topics| {
            topics.iter().try_for_each(|topic| topic.write(out, with_heading, with_elr))
        })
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
                let created = brokers.create_topic(&topic, &layout, config).await;
                let code = created.as_ref().err().and_then(|error| error.code());
                if self.if_not_exists && code == Some(ErrorCode::TopicAlreadyExists) {
                    return Ok(());
                }
                created?;
                if self.if_not_exists {
                    say!("Created topic {topic}.");
                }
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
            TopicConfig::validate_at(Default::default(), added)?;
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
#[group(conflicts_with_all = ["create", "alter", "delete", "list"])]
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
    #[arg(long, conflicts_with_all = ["under_replicated_partitions", "unavailable_partitions"])]
    #[arg(conflicts_with_all = ["under_min_isr_partitions", "at_min_isr_partitions"])]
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
    #[serde(skip_serializing_if = "Option::is_none")]
    topic_id: Option<String>,
    partition_count: usize,
    replication_factor: usize,
    configs: &'a Properties,
    marked_for_deletion: bool,
    partitions: Vec<Partition<'a>>,
}

#[derive(Serialize)]
struct Partition<'a> {
    #[serde(flatten)]
    metadata: &'a PartitionMetadata,
    #[serde(skip_serializing_if = "Option::is_none")]
    reassignment: Option<&'a Reassignment>,
}

impl Partition<'_> {
    fn replication_factor(&self) -> usize {
        self.reassignment.map_or(self.metadata.replicas.len(), |it| it.origin().len())
    }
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
    fn picks_partitions(&self) -> bool {
        self.under_replicated_partitions
            || self.unavailable_partitions
            || self.under_min_isr_partitions
            || self.at_min_isr_partitions
    }

    /// A partition is shown if any of the flags picks it.
    fn shows(&self, snapshot: &ClusterSnapshot, topic: &Topic, partition: &Partition) -> bool {
        if !self.picks_partitions() {
            return !self.topics_with_overrides;
        }
        let metadata = partition.metadata;
        let (in_sync, least) = (metadata.isr.len(), topic.resolved.min_insync_replicas);
        (self.under_replicated_partitions && in_sync < partition.replication_factor())
            || (self.unavailable_partitions && snapshot.live_leader(metadata).is_none())
            || (self.under_min_isr_partitions && (metadata.leader.is_none() || in_sync < least))
            || (self.at_min_isr_partitions && in_sync == least)
    }
}

impl Description<'_> {
    /// Only KRaft has eligible leader replicas (ELR), but 3.9 prints their columns anyway.
    fn write(&self, out: &mut dyn Write, with_heading: bool, with_elr: bool) -> io::Result<()> {
        let Self { topic, partition_count, replication_factor, .. } = self;
        let mark = if self.marked_for_deletion { "\tMarkedForDeletion: true" } else { "" };
        let elr = if with_elr { "\tElr: N/A\tLastKnownElr: N/A" } else { "" };
        if with_heading {
            let id =
                self.topic_id.as_ref().map(|id| format!("\tTopicId: {id}")).unwrap_or_default();
            let configs = self.configs.iter().map(|(name, value)| format!("{name}={value}"));
            writeln!(
                out,
                "Topic: {topic}{id}\tPartitionCount: {partition_count}\tReplicationFactor: \
                 {replication_factor}\tConfigs: {}{mark}",
                configs.format(",")
            )?;
        }
        self.partitions.iter().try_for_each(|Partition { metadata, reassignment }| {
            write!(
                out,
                "\tTopic: {topic}\tPartition: {}\tLeader: {}\tReplicas: {}\tIsr: {}",
                metadata.partition,
                metadata.leader.map_or("none".to_owned(), |id| id.to_string()),
                metadata.replicas.iter().format(","),
                metadata.isr.iter().format(","),
            )?;
            if let Some(Reassignment { adding, removing, .. }) = reassignment {
                let (adding, removing) = (adding.iter().format(","), removing.iter().format(","));
                write!(out, "\tAdding Replicas: {adding}\tRemoving Replicas: {removing}")?;
            }
            writeln!(out, "{elr}{mark}")
        })
    }
}
