//! `kafka-leader-election.sh`, and its forerunner `kafka-preferred-replica-election.sh`.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use itertools::Itertools;
use serde::de::IgnoredAny;
use zurau_client::admin::{Admin, Election};
use zurau_client::cluster::ClusterError;
use zurau_wire::ids::{TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::Zookeeper;

use super::partition_file;
use super::target::{Target, TargetArgs};
use crate::cli::bootstrap::ClusterArgs;
use crate::cli::output::say;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("partitions").required(true))]
#[command(after_help = "Examples:
  zurau leader-election --bootstrap-server localhost:9092 --election-type preferred \\
      --all-topic-partitions
  zurau leader-election --bootstrap-server localhost:9092 --election-type unclean \\
      --topic orders --partition 0")]
pub struct LeaderElection {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[arg(long, ignore_case = true, value_name = "TYPE")]
    election_type: ElectionType,
    /// Every partition that needs it
    #[arg(long, group = "partitions")]
    all_topic_partitions: bool,
    /// The partitions in {"partitions": [{"topic": "orders", "partition": 0}]}
    #[arg(long, group = "partitions", value_name = "FILE")]
    path_to_json_file: Option<PathBuf>,
    /// The topic of one partition
    #[arg(long, group = "partitions", requires = "partition")]
    topic: Option<TopicName>,
    /// Its number
    #[arg(long, conflicts_with_all = ["all_topic_partitions", "path_to_json_file"])]
    partition: Option<i32>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ElectionType {
    /// The first replica leads again, if it is in sync
    Preferred,
    /// A partition without a leader takes any live replica, and loses the records that it lacks
    Unclean,
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  zurau preferred-replica-election --bootstrap-server localhost:9092")]
pub struct PreferredReplicaElection {
    #[command(flatten)]
    target: TargetArgs,
    /// The partitions in {"partitions": [{"topic": "orders", "partition": 0}]}; by default, all
    #[arg(long, value_name = "FILE")]
    path_to_json_file: Option<PathBuf>,
}

impl LeaderElection {
    pub async fn run(self) -> anyhow::Result<()> {
        let partitions = match self.topic.zip(self.partition) {
            Some((topic, partition)) => Some(vec![topic.partition(partition)]),
            None => read_partitions(self.path_to_json_file.as_deref())?,
        };
        let (election, name) = match self.election_type {
            ElectionType::Preferred => (Election::Preferred, "leader election (PREFERRED)"),
            ElectionType::Unclean => (Election::Unclean, "leader election (UNCLEAN)"),
        };
        let admin = Admin::new(self.cluster.cluster()?);
        elect(&admin, election, partitions.as_deref(), Wording { name, leader: "Valid" }).await
    }
}

impl PreferredReplicaElection {
    pub async fn run(self) -> anyhow::Result<()> {
        say!(
            "This tool is deprecated. Please use kafka-leader-election tool. Tracking issue: \
             KAFKA-8405"
        );
        let partitions = read_partitions(self.path_to_json_file.as_deref())?;
        let run = async |target: &Target| match target {
            Target::Brokers(admin) => {
                let wording = Wording { name: "preferred leader election", leader: "Preferred" };
                elect(admin, Election::Preferred, partitions.as_deref(), wording).await
            }
            Target::Zookeeper(zookeeper) => request_election(zookeeper, partitions).await,
        };
        self.target.with(run).await
    }
}

fn read_partitions(file: Option<&Path>) -> anyhow::Result<Option<Vec<TopicPartition>>> {
    let entries = file.map(partition_file::read::<IgnoredAny>).transpose()?;
    Ok(entries.map(|entries| entries.into_keys().collect()))
}

/// The two tools say the same in different words.
struct Wording {
    name: &'static str,
    leader: &'static str,
}

async fn elect(
    admin: &Admin,
    election: Election,
    partitions: Option<&[TopicPartition]>,
    Wording { name, leader }: Wording,
) -> anyhow::Result<()> {
    let (mut elected, mut unchanged, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    for (partition, result) in admin.elect_leaders(election, partitions).await? {
        match result {
            Ok(()) => elected.push(partition),
            Err(ClusterError::Refused { code: ErrorCode::ElectionNotNeeded, .. }) => {
                unchanged.push(partition);
            }
            Err(ClusterError::Refused { code, message }) => failed.push((partition, code, message)),
            Err(other) => return Err(other.into()),
        }
    }
    if !elected.is_empty() {
        say!("Successfully completed {name} for partitions {}", elected.iter().format(", "));
    }
    if !unchanged.is_empty() {
        say!("{leader} replica already elected for partitions {}", unchanged.iter().format(", "));
    }
    for (partition, code, message) in &failed {
        let message = message.as_ref().map(|text| format!(": {text}")).unwrap_or_default();
        say!("Error completing {name} for partition: {partition}: {code}{message}");
    }
    let count = failed.len();
    ensure!(count == 0, "{count} replica(s) could not be elected; `zurau explain` shows why");
    Ok(())
}

async fn request_election(
    zookeeper: &Zookeeper,
    wanted: Option<Vec<TopicPartition>>,
) -> anyhow::Result<()> {
    say!("Warning: --zookeeper is deprecated and will be removed in a future version of Kafka.");
    say!("Use --bootstrap-server instead to specify a broker to connect to.");
    let assignments = zookeeper.assignments(&zookeeper.topics().await?).await?;
    let partitions = wanted.unwrap_or_else(|| {
        let topics = assignments.iter();
        topics.flat_map(|(topic, it)| it.value.keys().map(|&n| topic.partition(n))).collect()
    });
    for id in &partitions {
        let exists =
            assignments.get(&id.topic).is_some_and(|it| it.value.contains_key(&id.partition));
        ensure!(exists, "Partition {id} does not exist, so no election was started");
    }
    ensure!(
        zookeeper.request_preferred_elections(&partitions).await?,
        "Another preferred replica election is in progress; try again when it has ended"
    );
    say!("Created preferred replica election path with {}", partitions.iter().format(","));
    say!(
        "Successfully started preferred replica election for partitions Set({})",
        partitions.iter().format(", ")
    );
    Ok(())
}
