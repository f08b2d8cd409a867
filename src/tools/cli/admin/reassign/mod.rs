//! `kafka-reassign-partitions.sh`: proposes, starts and follows moves of replicas.
//!
//! A plan is a file that says where replicas should be. With `--zookeeper` it is carried out as by
//! Kafka 2.4.1's tool, and otherwise as by 3.9's. Its throttle is a rate on each broker and two
//! lists of replicas on each topic.

pub(super) mod brokers;
pub(super) mod plan;
pub(super) mod progress;
pub(super) mod throttle;
mod zookeeper;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::json;
use zurau_broker::controller::placement::{Racks, Ring};
use zurau_client::admin::Admin;
use zurau_wire::ids::{BrokerId, BrokerInfo, TopicName};
use zurau_zk::{ReassignmentPlan, ReplicaAssignment, TopicAssignment};

use self::plan::{Plan, to_json};
use self::throttle::{FOLLOWER_REPLICAS, LEADER_REPLICAS};
use super::partition_file;
use super::target::with_zookeeper;
use crate::cli::bootstrap::Bootstrap;
use crate::cli::input::{List, read_json};
use crate::cli::output::OutputArgs;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("action").required(true))]
#[command(group = clap::ArgGroup::new("target").required(true).multiple(true))]
#[command(after_help = r#"Example:
  echo '{"topics": [{"topic": "orders"}]}' > topics.json
  zurau reassign-partitions --bootstrap-server localhost:9092 --generate \
      --topics-to-move-json-file topics.json --broker-list 2,3,4 | tail -1 > plan.json
  zurau reassign-partitions --bootstrap-server localhost:9092 --execute \
      --reassignment-json-file plan.json --throttle 50000000 --wait"#)]
pub struct Args {
    /// Brokers to ask first, with commas. With --zookeeper, only about log directories
    #[arg(long, group = "target", value_name = "HOST:PORT")]
    bootstrap_server: Option<Bootstrap>,
    /// Work on ZooKeeper instead: the brokers' zookeeper.connect
    #[arg(long, group = "target", value_name = "HOST:PORT[/CHROOT]")]
    #[arg(conflicts_with_all = ["list", "cancel", "additional"])]
    zookeeper: Option<String>,
    /// Settings for reaching the brokers, such as those of TLS and SASL
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// Propose a plan, and change nothing
    #[arg(long, group = "action", requires_all = ["topics_to_move_json_file", "broker_list"])]
    generate: bool,
    /// Start a plan
    #[arg(long, group = "action", requires = "reassignment_json_file")]
    execute: bool,
    /// Tell how far a plan is, and remove its throttle if it is complete
    #[arg(long, group = "action", requires = "reassignment_json_file")]
    verify: bool,
    /// Return the plan's moving partitions to their old replicas, and remove its throttle
    #[arg(long, group = "action", requires = "reassignment_json_file")]
    cancel: bool,
    /// Show the partitions that are being moved
    #[arg(long, group = "action")]
    list: bool,
    /// Execute although partitions are being moved, such as to change a running plan's throttle
    #[arg(long, conflicts_with_all = ["generate", "verify", "cancel", "list"])]
    additional: bool,
    /// Leave the throttle in place after --verify, --cancel or --wait
    #[arg(long, conflicts_with_all = ["generate", "list"])]
    preserve_throttles: bool,
    /// The topics to propose a plan for: {"topics": [{"topic": "orders"}]}
    #[arg(long, conflicts_with_all = ["execute", "verify", "cancel", "list"], value_name = "FILE")]
    topics_to_move_json_file: Option<PathBuf>,
    /// The ids of the brokers to spread them over, with commas
    #[arg(long, conflicts_with_all = ["execute", "verify", "cancel", "list"], value_name = "IDS")]
    broker_list: Option<List<BrokerId>>,
    /// Propose a plan as if no broker had a rack
    #[arg(long, conflicts_with_all = ["execute", "verify", "cancel", "list"])]
    disable_rack_aware: bool,
    /// The plan: {"partitions": [{"topic": "orders", "partition": 0, "replicas": [2, 3]}]}
    #[arg(long, conflicts_with_all = ["generate", "list"], value_name = "FILE")]
    reassignment_json_file: Option<PathBuf>,
    #[command(flatten)]
    throttle: Throttle,
    /// How long to wait for moves between log directories to start
    #[arg(long, default_value_t = 10_000, value_name = "MS")]
    timeout: u32,
    /// Show progress until the plan is complete, and then remove its throttle
    #[arg(long, conflicts_with_all = ["generate", "cancel", "list"])]
    wait: bool,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Deserialize)]
struct TopicsFile {
    version: Option<i32>,
    topics: Vec<TopicEntry>,
}

#[derive(Deserialize)]
struct TopicEntry {
    topic: TopicName,
}

#[derive(clap::Args)]
#[group(conflicts_with_all = ["generate", "verify", "cancel", "list"])]
struct Throttle {
    /// The most that a broker sends or receives for the moves; -1 is no limit
    #[arg(long = "throttle", default_value_t = -1, allow_negative_numbers = true)]
    #[arg(value_name = "BYTES/S")]
    between_brokers: i64,
    /// The most that a broker copies between its own log directories; -1 is no limit
    #[arg(long = "replica-alter-log-dirs-throttle", default_value_t = -1)]
    #[arg(allow_negative_numbers = true, value_name = "BYTES/S")]
    between_directories: i64,
}

impl Throttle {
    fn is_set(&self) -> bool {
        self.between_brokers >= 0 || self.between_directories >= 0
    }
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let has_json = !self.execute && !self.cancel;
        ensure!(has_json || !self.output.is_json(), "--execute and --cancel have no JSON output");
        let plan = self.reassignment_json_file.as_deref().map(Plan::read).transpose()?;
        let topics = self.topics_to_move_json_file.as_deref().map(read_topics).transpose()?;
        let settings = self.command_config.as_deref();
        let cluster = self.bootstrap_server.as_ref().map(|it| it.admin_cluster(settings));
        let admin = cluster.transpose()?.map(Admin::new);
        let Some(connect) = &self.zookeeper else {
            let admin = &admin.expect("clap requires one of the two addresses");
            return match (plan, topics) {
                (Some(plan), _) => brokers::run(&self, admin, &plan).await,
                (None, Some(topics)) => brokers::generate(&self, admin, &topics).await,
                (None, None) => brokers::list(&self, admin).await,
            };
        };
        with_zookeeper(connect, async |session| match plan {
            Some(plan) => zookeeper::run(&self, session, admin, &plan).await,
            None => zookeeper::generate(&self, session, &topics.unwrap_or_default()).await,
        })
        .await
    }

    fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout.into())
    }

    /// Prints a plan that spreads these topics over `--broker-list`.
    fn propose(
        &self,
        live: &[BrokerInfo],
        topics: BTreeMap<TopicName, TopicAssignment>,
    ) -> anyhow::Result<()> {
        let ids = self.broker_list.iter().flat_map(|list| &list.0);
        if let Some(id) = ids.clone().duplicates().next() {
            bail!("--broker-list has broker {id} twice");
        }
        let brokers = ids.map(|&id| {
            let found = live.iter().find(|broker| broker.id == id);
            found.cloned().with_context(|| format!("Broker {id} is not running"))
        });
        let brokers: Vec<_> = brokers.try_collect()?;
        let racks = if self.disable_rack_aware { Racks::Ignored } else { Racks::Required };
        let ring = Ring::new(&brokers, racks)?;

        let (mut current, mut proposed) = (ReassignmentPlan::new(), ReassignmentPlan::new());
        for (topic, assignment) in topics {
            let factor = assignment.values().next().map_or(0, |first| first.target().len());
            let partitions = 0..assignment.len().try_into()?;
            let placed = ring.assign(partitions, factor.try_into()?, fastrand::usize(..))?;
            for ((number, now), placed) in assignment.into_iter().zip(placed.into_values()) {
                current.insert(topic.partition(number), now.replicas);
                proposed.insert(topic.partition(number), placed.replicas);
            }
        }
        let (current, proposed) = (to_json(&current), to_json(&proposed));
        self.output.print(&json!({"current": current, "proposed": proposed}), |out, _| {
            writeln!(out, "Current partition replica assignment\n{current}\n")?;
            writeln!(out, "Proposed partition reassignment configuration\n{proposed}")
        })
    }
}

/// The replicas that `pick` takes of each partition.
fn replicas_of(
    topics: &BTreeMap<TopicName, TopicAssignment>,
    pick: fn(&ReplicaAssignment) -> Vec<BrokerId>,
) -> ReassignmentPlan {
    let partitions = topics.iter().flat_map(|(topic, assignment)| {
        assignment.iter().map(move |(&number, it)| (topic.partition(number), pick(it)))
    });
    partitions.collect()
}

fn read_topics(path: &Path) -> anyhow::Result<Vec<TopicName>> {
    let file: TopicsFile = read_json(path)?;
    partition_file::check_version(path, file.version)?;
    let topics = file.topics.into_iter().map(|entry| entry.topic).collect_vec();
    ensure!(!topics.is_empty(), "{} lists no topics", path.display());
    if let Some(topic) = topics.iter().duplicates().next() {
        bail!("{} lists the topic {topic} twice", path.display());
    }
    Ok(topics)
}
