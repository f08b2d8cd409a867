//! `kafka-consumer-groups.sh`: its flags, and the choice of groups and partitions.

mod delete;
mod describe;
mod plan_file;
mod reset;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, ensure};
use clap::ArgGroup;
use zurau_client::cluster::{Cluster, Topics};
use zurau_client::consumer::list_groups;
use zurau_wire::ids::{TopicName, TopicPartition};

use super::clients::ClientSettings;
use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::OutputArgs;
use crate::cli::topic_names::partition_count;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("action").required(true), group = ArgGroup::new("groups"))]
#[command(after_help = "Examples:
  zurau consumer-groups --bootstrap-server localhost:9092 --list
  zurau consumer-groups --bootstrap-server localhost:9092 --describe --group billing
  zurau consumer-groups --bootstrap-server localhost:9092 --reset-offsets --group billing \\
      --topic orders --to-earliest --execute
  zurau consumer-groups --bootstrap-server localhost:9092 --delete --group billing")]
pub struct Args {
    /// Brokers to ask first, with commas
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Bootstrap,
    /// Client settings: client.id, request.timeout.ms, and those of TLS and SASL
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// How long to keep trying each request [default: request.timeout.ms]
    #[arg(long, value_name = "MS")]
    timeout: Option<u32>,

    /// List the groups
    #[arg(long, group = "action")]
    list: bool,
    /// Show each group's offsets and lag, its members or its state
    #[arg(long, group = "action", requires = "groups")]
    describe: bool,
    /// Delete groups that have no members
    #[arg(long, group = "action", requires = "groups", conflicts_with = "topic")]
    delete: bool,
    /// Move the offsets of groups that have no members
    #[arg(long, group = "action", requires = "groups", requires = "target")]
    reset_offsets: bool,
    /// Forget a group's offsets for topics that it no longer reads
    #[arg(long, group = "action", requires = "group", requires = "topic")]
    delete_offsets: bool,

    /// May be repeated
    #[arg(long, group = "groups")]
    group: Vec<String>,
    /// Every consumer group
    #[arg(long, group = "groups")]
    all_groups: bool,
    /// A topic, or some of its partitions as in orders:0,2; may be repeated
    #[arg(long)]
    topic: Vec<Selection>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten, next_help_heading = "With --describe")]
    view: describe::View,
    #[command(flatten, next_help_heading = "With --reset-offsets")]
    reset: reset::Reset,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!(
            self.list || self.describe || !self.output.is_json(),
            "--output json goes with --list and --describe"
        );
        let mut settings = ClientSettings::gather(self.command_config.as_deref(), &[])?;
        settings.flag("request.timeout.ms", self.timeout);
        let cluster = self.bootstrap_server.cluster("zurau-admin", &settings.0)?;
        let groups = if self.list || self.all_groups {
            list_groups(&cluster).await?
        } else {
            // A wrong address fails here, rather than being waited for.
            cluster.metadata(Topics::Named(&[])).await?;
            self.group.iter().cloned().collect()
        };

        if self.list {
            self.output.print(&groups, |out, groups| {
                groups.iter().try_for_each(|id| writeln!(out, "{id}"))
            })
        } else if self.describe {
            self.view.run(&cluster, &groups, &self.output).await
        } else if self.delete {
            delete::groups(&cluster, &groups).await
        } else if self.delete_offsets {
            delete::offsets(&cluster, &groups, &self.topic).await
        } else {
            self.reset.run(&cluster, &groups, &self.topic, self.group.len() == 1).await
        }
    }
}

/// The value of `--topic`.
#[derive(Clone)]
struct Selection {
    text: String,
    topic: TopicName,
    /// Empty for all.
    partitions: Vec<i32>,
}

impl FromStr for Selection {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (topic, list) =
            text.split_once(':').map_or((text, None), |(topic, list)| (topic, Some(list)));
        let numbers =
            list.into_iter().flat_map(|list| list.split(',')).map(|number| number.trim().parse());
        let partitions =
            numbers.collect::<Result<_, _>>().context("expected TOPIC or TOPIC:0,1,2")?;
        Ok(Self { text: text.to_owned(), topic: topic.parse()?, partitions })
    }
}

/// The partitions meant, all of which must exist.
async fn select(
    cluster: &Cluster,
    selections: &[Selection],
) -> anyhow::Result<BTreeSet<TopicPartition>> {
    let mut selected = BTreeSet::new();
    for Selection { topic, partitions, .. } in selections {
        let all = 0..partition_count(cluster, topic).await??;
        for index in partitions {
            ensure!(all.contains(index), "Topic '{topic}' has no partition {index}");
        }
        let indexes = all.filter(|index| partitions.is_empty() || partitions.contains(index));
        selected.extend(indexes.map(|index| topic.partition(index)));
    }
    Ok(selected)
}

/// Fails the command with the groups' problems, after the other groups have been handled.
fn fail_with(problems: &[String]) -> anyhow::Result<()> {
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}
