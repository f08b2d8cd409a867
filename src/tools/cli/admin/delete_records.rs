//! `kafka-delete-records.sh`: moves the start of logs forward.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use zurau_client::admin::Admin;
use zurau_wire::ids::{Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::partition_file;
use crate::cli::bootstrap::ClusterArgs;
use crate::cli::output::say;

#[derive(clap::Args)]
#[command(after_help = r#"Example:
  echo '{"partitions": [{"topic": "orders", "partition": 0, "offset": 42}]}' > offset.json
  zurau delete-records --bootstrap-server localhost:9092 --offset-json-file offset.json"#)]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// For each partition, the first offset to keep; -1 deletes up to the high watermark
    #[arg(long, value_name = "FILE")]
    offset_json_file: PathBuf,
}

#[derive(Deserialize)]
struct Entry {
    offset: Offset,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let entries = partition_file::read::<Entry>(&self.offset_json_file)?;
        let before: BTreeMap<TopicPartition, Offset> =
            entries.into_iter().map(|(partition, entry)| (partition, entry.offset)).collect();
        if let Some((partition, offset)) = before.iter().find(|(_, offset)| offset.0 < -1) {
            bail!("The offset {offset} for {partition} is neither an offset nor -1");
        }
        let admin = Admin::new(self.cluster.cluster()?);

        say!("Executing records delete operation");
        let results = admin.delete_records(&before).await?;
        say!("Records delete operation completed:");
        let mut failures = Vec::new();
        for (partition, result) in results {
            match result {
                Ok(offset) => say!("partition: {partition}\tlow_watermark: {offset}"),
                Err(code) => {
                    say!("partition: {partition}\terror: {code}");
                    failures.push(format!("{partition} ({})", cause(code)));
                }
            }
        }
        ensure!(failures.is_empty(), "The deletion failed for {}", failures.iter().format(", "));
        Ok(())
    }
}

fn cause(code: ErrorCode) -> String {
    match code {
        ErrorCode::OffsetOutOfRange => "the offset is past the high watermark".into(),
        ErrorCode::PolicyViolation => "its cleanup.policy does not include delete".into(),
        ErrorCode::UnknownTopicOrPartition => "there is no such partition".into(),
        ErrorCode::LeaderNotAvailable => "it has no leader".into(),
        ErrorCode::RequestTimedOut => "a follower has not deleted them yet".into(),
        other => other.to_string(),
    }
}
