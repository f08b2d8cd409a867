//! `kafka-log-dirs.sh`: the size of each replica in each log directory.

use futures_util::future::try_join_all;
use itertools::Itertools;
use serde_json::{Value, json};
use zurau_client::admin::{Admin, LogDir};
use zurau_client::cluster::Topics;
use zurau_wire::ids::BrokerId;
use zurau_wire::protocol::ErrorCode;

use crate::cli::bootstrap::ClusterArgs;
use crate::cli::input::List;
use crate::cli::output::OutputArgs;

#[derive(clap::Args)]
#[command(after_help = "Example:
  zurau log-dirs --bootstrap-server localhost:9092 --describe --topic-list orders --output json")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Describe the log directories
    #[arg(long = "describe", required = true)]
    _describe: bool,
    /// Broker ids, with commas; by default, all
    #[arg(long, default_value = "", hide_default_value = true, value_name = "IDS")]
    broker_list: List<BrokerId>,
    /// Topics, with commas; by default, all
    #[arg(long, default_value = "", hide_default_value = true, value_name = "TOPICS")]
    topic_list: List<String>,
    #[command(flatten)]
    output: OutputArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let admin = Admin::new(self.cluster.cluster()?);
        let live = admin.metadata(Topics::Named(&[])).await?.brokers.into_keys().collect_vec();
        let brokers = if self.broker_list.0.is_empty() { &live } else { &self.broker_list.0 };
        let answers = try_join_all(brokers.iter().map(|&id| admin.log_dirs(id))).await?;

        let described = brokers.iter().zip(answers).map(|(broker, directories)| {
            let directories = directories.iter().map(|directory| self.describe(directory));
            json!({"broker": broker, "logDirs": directories.collect_vec()})
        });
        let report = json!({"version": 1, "brokers": described.collect_vec()});
        self.output.print(&report, |out, report| {
            writeln!(out, "Querying brokers for log directories information")?;
            let brokers = brokers.iter().format(",");
            writeln!(out, "Received log directory information from brokers {brokers}\n{report}")
        })
    }

    fn describe(&self, directory: &LogDir) -> Value {
        let is_wanted = |topic: &str| {
            self.topic_list.0.is_empty() || self.topic_list.0.iter().any(|it| it == topic)
        };
        let replicas = directory.replicas.iter().filter(|(id, _)| is_wanted(&id.topic));
        let partitions = replicas.map(|(id, replica)| {
            json!({
                "partition": id.to_string(),
                "size": replica.bytes,
                "offsetLag": replica.offset_lag,
                "isFuture": replica.is_future,
            })
        });
        // Scripts look for the name of Java's exception.
        let error = directory.error.map(|code| match code {
            ErrorCode::KafkaStorageError => {
                "org.apache.kafka.common.errors.KafkaStorageException".to_owned()
            }
            other => other.to_string(),
        });
        json!({"logDir": directory.path, "error": error, "partitions": partitions.collect_vec()})
    }
}
