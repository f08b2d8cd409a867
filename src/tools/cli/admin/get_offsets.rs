//! `kafka.tools.GetOffsetShell`: a topic's offsets at its start, its end or a point in time.

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde::Serialize;
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec};
use zurau_wire::ids::{Offset, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use crate::cli::bootstrap::ClusterArgs;
use crate::cli::input::List;
use crate::cli::output::OutputArgs;
use crate::cli::topic_names::partition_count;

#[derive(clap::Args)]
#[command(mut_arg("bootstrap_server", |flag| flag.visible_alias("broker-list")))]
#[command(after_help = "Examples:
  zurau get-offsets --bootstrap-server localhost:9092 --topic orders
  zurau get-offsets --bootstrap-server localhost:9092 --topic orders --partitions 0,1 --time -2")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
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
            -2 => OffsetSpec::Earliest,
            -1 => OffsetSpec::Latest,
            ms @ 0.. => OffsetSpec::Time(ms),
            other => bail!("--time {other} is not -1, -2 or milliseconds since 1970"),
        };
        let admin = Admin::new(self.cluster.cluster()?);
        let all = 0..partition_count(admin.cluster(), &self.topic).await??;
        let numbers = if self.partitions.0.is_empty() { all.collect() } else { self.partitions.0 };
        let positions = numbers.into_iter().map(|n| (self.topic.partition(n), position)).collect();
        let results = admin.list_offsets(&positions, IsolationLevel::ReadUncommitted).await?;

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
