//! `kafka.tools.GetOffsetShell`: a topic's offsets at its start, its end or a point in time.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde::Serialize;

use crate::cli::options::{Bootstrap, List, OutputArgs, no_such_topic};
use crate::client::admin::{Admin, Isolation, Position};
use crate::client::cluster::Topics;
use crate::ids::{Offset, TopicName, TopicPartition};
use crate::protocol::ErrorCode;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  zurau get-offsets --bootstrap-server localhost:9092 --topic orders
  zurau get-offsets --bootstrap-server localhost:9092 --topic orders --partitions 0,1 --time -2")]
pub struct Args {
    /// Brokers to ask first, with commas
    #[arg(long, visible_alias = "broker-list", value_name = "HOST:PORT")]
    bootstrap_server: Bootstrap,
    /// Client settings: client.id and request.timeout.ms
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    #[arg(long)]
    topic: TopicName,
    /// Partition numbers, with commas; by default, all
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NUMBERS")]
    partitions: List<i32>,
    /// Milliseconds since 1970, or -1 for the end, or -2 for the start
    #[arg(long, default_value_t = -1, allow_negative_numbers = true, value_name = "MS")]
    time: i64,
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

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let position = match self.time {
            -2 => Position::Earliest,
            -1 => Position::Latest,
            ms @ 0.. => Position::Time(ms),
            other => bail!("--time {other} is not -1, -2 or milliseconds since 1970"),
        };
        let cluster = self.bootstrap_server.admin_cluster(self.command_config.as_deref())?;
        let admin = Admin::new(cluster);
        let metadata = admin.metadata(Topics::Named(std::slice::from_ref(&self.topic))).await?;
        let numbers = match metadata.partitions(&self.topic) {
            Ok(_) if !self.partitions.0.is_empty() => self.partitions.0,
            Ok(all) => all.iter().map(|partition| partition.partition).collect(),
            Err(_) => {
                let existing = admin.metadata(Topics::All).await?.topics;
                return Err(no_such_topic(&self.topic, existing.keys()));
            }
        };
        let positions = numbers.into_iter().map(|n| (self.topic.partition(n), position)).collect();
        let results = admin.list_offsets(&positions, Isolation::ReadUncommitted).await?;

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
            found.iter().try_for_each(|Found { partition: id, offset }| {
                writeln!(out, "{}:{}:{}", id.topic, id.partition, offset.iter().format(""))
            })
        })?;
        ensure!(failures.is_empty(), "Some offsets are missing: {}", failures.join(", "));
        Ok(())
    }
}
