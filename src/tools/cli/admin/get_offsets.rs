//! `kafka-get-offsets.sh`: offsets at the start of partitions, their end or a point in time.

use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use serde::Serialize;
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec};
use zurau_client::cluster::Topics;
use zurau_wire::ids::{Offset, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use crate::cli::bootstrap::ClusterArgs;
use crate::cli::input::List;
use crate::cli::output::OutputArgs;
use crate::cli::topic_names::{TopicPattern, partition_count};

#[derive(clap::Args)]
#[command(mut_arg("bootstrap_server", |flag| flag.visible_alias("broker-list")))]
#[command(after_help = "Examples:
  zurau get-offsets --bootstrap-server localhost:9092 --topic orders
  zurau get-offsets --bootstrap-server localhost:9092 --topic-partitions 'orders:0-3,audit.*' \\
      --time earliest")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// A name, several with commas, or a regular expression; by default, all
    #[arg(long)]
    topic: Option<TopicPattern>,
    /// Partition numbers, with commas; by default, all
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NUMBERS")]
    partitions: List<i32>,
    /// Entries of TOPIC, TOPIC:N or TOPIC:FROM-BEFORE, with commas. TOPIC may be a regular
    /// expression; it and either end of a range may be left out
    #[arg(long, conflicts_with_all = ["topic", "partitions"], value_name = "ENTRIES")]
    topic_partitions: Option<List<Rule>>,
    /// Leave out __consumer_offsets and __transaction_state
    #[arg(long)]
    exclude_internal_topics: bool,
    /// Milliseconds since 1970, or latest (-1), earliest (-2), max-timestamp (-3), earliest-local
    /// (-4) or latest-tiered (-5)
    #[arg(long, default_value = "-1", allow_negative_numbers = true)]
    time: String,
    /// Ignored, as in Kafka
    #[arg(long = "offsets", value_name = "COUNT")]
    _offsets: Option<i32>,
    /// Ignored, as in Kafka
    #[arg(long = "max-wait-ms", value_name = "MS")]
    _max_wait_ms: Option<i32>,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Found {
    #[serde(flatten)]
    partition: TopicPartition,
    offset: Option<Offset>,
}

/// An entry of `--topic-partitions`.
#[derive(Clone)]
struct Rule {
    topics: TopicPattern,
    partitions: Range<i32>,
}

impl FromStr for Rule {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (topics, numbers) = text.split_once(':').unwrap_or((text, ""));
        let number = |word: &str, default| match word.trim() {
            "" => Some(default),
            word => word.parse().ok().filter(|&number: &i32| number >= 0),
        };
        let partitions = match numbers.split_once('-') {
            Some((from, before)) => number(from, 0).zip(number(before, i32::MAX)),
            None if numbers.is_empty() => Some((0, i32::MAX)),
            None => number(numbers, 0).map(|only| (only, only.saturating_add(1))),
        };
        let (from, before) = partitions.with_context(|| {
            format!("{numbers:?} is neither a partition nor a range such as 0-3")
        })?;
        let topics = if topics.is_empty() { ".*" } else { topics }.parse()?;
        Ok(Self { topics, partitions: from..before })
    }
}

impl Args {
    fn position(&self) -> anyhow::Result<OffsetSpec> {
        Ok(match (self.time.as_str(), self.time.parse()) {
            (_, Ok(ms @ 0..)) => OffsetSpec::Time(ms),
            ("latest", _) | (_, Ok(-1)) => OffsetSpec::Latest,
            ("earliest", _) | (_, Ok(-2)) => OffsetSpec::Earliest,
            ("max-timestamp", _) | (_, Ok(-3)) => OffsetSpec::MaxTimestamp,
            ("earliest-local", _) | (_, Ok(-4)) => OffsetSpec::EarliestLocal,
            ("latest-tiered", _) | (_, Ok(-5)) => OffsetSpec::LatestTiered,
            (other, _) => bail!(
                "--time {other} is not latest, earliest, max-timestamp, earliest-local, \
                 latest-tiered, -1 to -5, or milliseconds since 1970"
            ),
        })
    }

    /// The topic, if the command names exactly one.
    fn single_topic(&self) -> Option<TopicName> {
        self.topic.as_ref().filter(|_| !self.exclude_internal_topics)?.text.parse().ok()
    }

    /// Of a single topic, a partition that is missing is kept, so that it is reported.
    async fn partitions(&self, admin: &Admin) -> anyhow::Result<Vec<TopicPartition>> {
        let listed = &self.partitions.0;
        if let Some(topic) = self.single_topic() {
            let all = 0..partition_count(admin.cluster(), &topic).await??;
            let numbers = if listed.is_empty() { all.collect() } else { listed.clone() };
            return Ok(numbers.into_iter().map(|number| topic.partition(number)).collect());
        }
        let mut matching = Vec::new();
        for (topic, partitions) in admin.metadata(Topics::All).await?.topics {
            let is_left_out = (self.exclude_internal_topics && topic.is_internal())
                || self.topic.as_ref().is_some_and(|pattern| !pattern.matches(&topic));
            let rules = self.topic_partitions.as_ref().map(|List(rules)| {
                rules.iter().filter(|rule| rule.topics.matches(&topic)).collect_vec()
            });
            if is_left_out || rules.as_ref().is_some_and(Vec::is_empty) {
                continue;
            }
            let is_wanted = |number: &i32| match &rules {
                Some(rules) => rules.iter().any(|rule| rule.partitions.contains(number)),
                None => listed.is_empty() || listed.contains(number),
            };
            let partitions = partitions.with_context(|| format!("Cannot describe {topic}"))?;
            let numbers = partitions.iter().map(|it| it.partition).filter(is_wanted);
            matching.extend(numbers.map(|number| topic.partition(number)));
        }
        ensure!(
            !matching.is_empty(),
            "No partition matches; `zurau topics --list` shows the topics"
        );
        Ok(matching)
    }

    pub async fn run(self) -> anyhow::Result<()> {
        let position = self.position()?;
        let admin = Admin::new(self.cluster.cluster()?);
        let positions = self.partitions(&admin).await?.into_iter().map(|id| (id, position));
        let results =
            admin.list_offsets(&positions.collect(), IsolationLevel::ReadUncommitted).await?;

        let (found, failures): (Vec<_>, Vec<_>) = (results.into_iter())
            .map(|(partition, result)| match result {
                Ok(offset) => Ok(Found { partition, offset }),
                Err(ErrorCode::UnknownTopicOrPartition) => {
                    Err(format!("{partition} does not exist"))
                }
                Err(ErrorCode::LeaderNotAvailable) => Err(format!("{partition} has no leader")),
                Err(code) => Err(format!("{partition} gave {code}")),
            })
            .partition_result();
        self.output.print(&found, |out, found| {
            let mut lines = found.iter().collect_vec();
            // A command that Kafka 2.4.1 does not take prints what 3.9 prints.
            if self.single_topic().is_none() || !matches!(self.time.parse(), Ok(-2_i64..)) {
                lines.retain(|line| line.offset.is_some());
                lines.sort_by_cached_key(|line| line.partition.to_string());
            }
            lines.into_iter().try_for_each(|Found { partition: id, offset }| {
                writeln!(out, "{}:{}:{}", id.topic, id.partition, offset.iter().format(""))
            })
        })?;
        ensure!(failures.is_empty(), "Some offsets are missing: {}", failures.join(", "));
        Ok(())
    }
}
