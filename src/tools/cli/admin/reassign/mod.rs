//! `kafka-reassign-partitions.sh`: proposes, starts and follows moves of replicas.

mod plan;
mod progress;
mod throttle;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::json;
use zurau_broker::controller::placement::{Racks, Ring};
use zurau_client::admin::Admin;
use zurau_client::cluster::Backoff;
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::{ReassignmentPlan, Zookeeper};

use self::plan::{Plan, current_replicas, to_json};
use self::progress::Progress;
use self::throttle::Throttle;
use super::partition_file;
use super::target::{registered_brokers, with_zookeeper};
use crate::cli::bootstrap::Bootstrap;
use crate::cli::input::{List, read_json};
use crate::cli::output::{OutputArgs, say};
use crate::cli::topic_names::no_such_topic;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("action").required(true))]
#[command(after_help = r#"Example:
  echo '{"topics": [{"topic": "orders"}]}' > topics.json
  zurau reassign-partitions --zookeeper localhost:2181 --generate \
      --topics-to-move-json-file topics.json --broker-list 2,3,4 | tail -1 > plan.json
  zurau reassign-partitions --zookeeper localhost:2181 --execute \
      --reassignment-json-file plan.json --throttle 50000000 --wait"#)]
pub struct Args {
    /// The brokers' zookeeper.connect
    #[arg(long, value_name = "HOST:PORT[/CHROOT]")]
    zookeeper: String,
    /// Brokers to ask about log directories; by default, those in ZooKeeper
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<Bootstrap>,
    /// Settings for reaching the brokers, such as those of TLS and SASL
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// Propose a plan, and change nothing
    #[arg(long, group = "action", requires_all = ["topics_to_move_json_file", "broker_list"])]
    generate: bool,
    /// Start a plan, or change the throttle of the one that is running
    #[arg(long, group = "action", requires = "reassignment_json_file")]
    execute: bool,
    /// Tell how far a plan is, and remove its throttle if it is complete
    #[arg(long, group = "action", requires = "reassignment_json_file")]
    verify: bool,
    /// The topics to propose a plan for: {"topics": [{"topic": "orders"}]}
    #[arg(long, conflicts_with_all = ["execute", "verify"], value_name = "FILE")]
    topics_to_move_json_file: Option<PathBuf>,
    /// The ids of the brokers to spread them over, with commas
    #[arg(long, conflicts_with_all = ["execute", "verify"], value_name = "IDS")]
    broker_list: Option<List<BrokerId>>,
    /// Propose a plan as if no broker had a rack
    #[arg(long, conflicts_with_all = ["execute", "verify"])]
    disable_rack_aware: bool,
    /// The plan: {"partitions": [{"topic": "orders", "partition": 0, "replicas": [2, 3]}]}
    #[arg(long, conflicts_with = "generate", value_name = "FILE")]
    reassignment_json_file: Option<PathBuf>,
    #[command(flatten)]
    throttle: Throttle,
    /// How long to wait for moves between log directories to start
    #[arg(long, default_value_t = 10_000, value_name = "MS")]
    timeout: u32,
    /// Show progress until the plan is complete, and then remove its throttle
    #[arg(long, conflicts_with = "generate")]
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

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!(!(self.execute && self.output.is_json()), "--execute has no JSON output");
        let plan = self.reassignment_json_file.as_deref().map(Plan::read).transpose()?;
        with_zookeeper(&self.zookeeper, async |zookeeper| {
            if let Some(topics_file) = &self.topics_to_move_json_file {
                return self.propose(zookeeper, topics_file).await;
            }
            let plan = plan.context("Name the plan with --reassignment-json-file")?;
            let current = plan.current(zookeeper).await?;
            let settings = self.command_config.as_deref();
            let admin = match &self.bootstrap_server {
                Some(brokers) => Admin::new(brokers.admin_cluster(settings)?),
                None => (registered_brokers(zookeeper, settings).await?)
                    .context("No broker is registered in ZooKeeper")?,
            };
            if self.execute {
                self.start(zookeeper, &admin, &plan, &current).await?;
            }
            if self.wait {
                progress::follow(zookeeper, &admin, &plan).await?;
            }
            if self.verify || self.wait {
                self.report(zookeeper, &admin, &plan).await?;
            }
            Ok(())
        })
        .await
    }

    async fn propose(&self, zookeeper: &Zookeeper, topics_file: &Path) -> anyhow::Result<()> {
        let file: TopicsFile = read_json(topics_file)?;
        partition_file::check_version(topics_file, file.version)?;
        let topics = file.topics.into_iter().map(|entry| entry.topic).collect_vec();
        ensure!(!topics.is_empty(), "{} lists no topics", topics_file.display());
        if let Some(topic) = topics.iter().duplicates().next() {
            bail!("{} lists the topic {topic} twice", topics_file.display());
        }
        let ids = self.broker_list.iter().flat_map(|list| &list.0);
        if let Some(id) = ids.clone().duplicates().next() {
            bail!("--broker-list has broker {id} twice");
        }
        let live = zookeeper.brokers().await?;
        let brokers = ids.map(|&id| {
            let found = live.iter().find(|broker| broker.info.id == id);
            found.map(|it| it.info.clone()).with_context(|| format!("Broker {id} is not running"))
        });
        let brokers: Vec<_> = brokers.try_collect()?;
        let racks = if self.disable_rack_aware { Racks::Ignored } else { Racks::Required };
        let ring = Ring::new(&brokers, racks)?;

        let assignments = zookeeper.assignments(&topics).await?;
        let mut proposed = ReassignmentPlan::new();
        for topic in &topics {
            let Some(assignment) = assignments.get(topic).map(|it| &it.value) else {
                return Err(no_such_topic(topic, &zookeeper.topics().await?));
            };
            let factor = assignment.values().next().map_or(0, |first| first.target().len());
            let partitions = 0..assignment.len().try_into()?;
            let placed = ring.assign(partitions, factor.try_into()?, fastrand::usize(..))?;
            let placed = placed.into_values().map(|partition| partition.replicas);
            proposed.extend(assignment.keys().map(|&number| topic.partition(number)).zip(placed));
        }
        let (current, proposed) =
            (to_json(&current_replicas(zookeeper, &topics).await?), to_json(&proposed));
        self.output.print(&json!({"current": current, "proposed": proposed}), |out, _| {
            writeln!(out, "Current partition replica assignment\n{current}\n")?;
            writeln!(out, "Proposed partition reassignment configuration\n{proposed}")
        })
    }

    async fn start(
        &self,
        zookeeper: &Zookeeper,
        admin: &Admin,
        plan: &Plan,
        current: &ReassignmentPlan,
    ) -> anyhow::Result<()> {
        plan.check(zookeeper, admin).await?;
        if let Some(running) = zookeeper.reassignment_plan().await? {
            say!("There is an existing assignment running.");
            let is_this_plan =
                running.value.iter().all(|(id, replicas)| plan.replicas.get(id) == Some(replicas));
            ensure!(
                is_this_plan && (self.throttle.is_set() || self.wait),
                "Nothing was started; wait until --verify says that the running plan is complete"
            );
            return self.throttle.set_rates(zookeeper, plan, current).await;
        }

        say!("Current partition replica assignment\n\n{}\n", to_json(current));
        say!("Save this to use as the --reassignment-json-file option during rollback");
        if self.throttle.is_set() && !self.wait {
            say!(
                "Warning: You must run Verify periodically, until the reassignment completes, to \
                 ensure the throttle is removed. You can also alter the throttle by rerunning the \
                 Execute command passing a new value."
            );
        }
        self.throttle.mark_replicas(zookeeper, plan, current).await?;
        self.throttle.set_rates(zookeeper, plan, current).await?;
        // Directories are requested first, so that a broker creates a new replica in the right one.
        let mut log_dirs = plan.log_dirs.clone();
        request_log_dirs(admin, &mut log_dirs).await?;
        ensure!(
            zookeeper.request_reassignment(&plan.replicas).await?,
            "Another plan was started at the same moment; run this one when that is complete"
        );
        let mut backoff = Backoff::new(Duration::from_millis(self.timeout.into()));
        while !log_dirs.is_empty() {
            let brokers = log_dirs.keys().join(", ");
            ensure!(
                backoff.pause().await,
                "The plan has started, but within --timeout broker {brokers} had no replica to move"
            );
            request_log_dirs(admin, &mut log_dirs).await?;
        }
        say!("Successfully started reassignment of partitions.");
        Ok(())
    }

    async fn report(
        &self,
        zookeeper: &Zookeeper,
        admin: &Admin,
        plan: &Plan,
    ) -> anyhow::Result<()> {
        let steps = progress::steps(zookeeper, admin, plan).await?;
        let complete = steps.iter().all(|step| step.progress == Progress::Completed);
        let removed = complete && throttle::remove(zookeeper, plan).await?;
        self.output.print(&json!({"steps": steps, "throttle_removed": removed}), |out, _| {
            writeln!(out, "Status of partition reassignment: ")?;
            steps.iter().try_for_each(|step| writeln!(out, "{step}"))?;
            if removed { writeln!(out, "Throttle was removed.") } else { Ok(()) }
        })?;
        let failed = steps.iter().filter(|step| step.progress == Progress::Failed).count();
        ensure!(
            failed == 0,
            "{failed} of the plan's steps are neither complete nor under way; --execute starts them"
        );
        Ok(())
    }
}

/// Asks each broker for its moves, and keeps those whose replica the broker does not have yet.
async fn request_log_dirs(
    admin: &Admin,
    waiting: &mut BTreeMap<BrokerId, plan::Directories>,
) -> anyhow::Result<()> {
    for (&broker, moves) in waiting.iter_mut() {
        for (partition, result) in admin.move_to_log_dirs(broker, moves.iter()).await? {
            match result {
                Ok(()) => drop(moves.remove(&partition)),
                Err(ErrorCode::ReplicaNotAvailable) => {}
                Err(code) => bail!("Broker {broker} cannot move {partition}: {code}"),
            }
        }
    }
    waiting.retain(|_, moves| !moves.is_empty());
    Ok(())
}
