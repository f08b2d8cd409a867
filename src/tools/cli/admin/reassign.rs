//! `kafka-reassign-partitions.sh`: proposes, starts and follows moves of replicas.
//!
//! A plan is a file that says where replicas should be. Its progress is read in steps from
//! ZooKeeper and the brokers. Its throttle is a rate on each broker and two lists of replicas on
//! each topic.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::future::join_all;
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use zurau_broker::controller::placement::{Racks, Ring};
use zurau_client::admin::{Admin, LogDir};
use zurau_client::cluster::Backoff;
use zurau_wire::config::{self, keys};
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::{ConfigEntity, ReassignmentPlan, Zookeeper};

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
                follow(zookeeper, &admin, &plan).await?;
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
        let steps = steps(zookeeper, admin, plan).await?;
        let complete = steps.iter().all(|step| step.progress == Progress::Completed);
        let removed = complete && remove_throttle(zookeeper, plan).await?;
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
    waiting: &mut BTreeMap<BrokerId, Directories>,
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

const ANY_DIRECTORY: &str = "any";

/// The log directory that each of one broker's replicas should be in.
type Directories = BTreeMap<TopicPartition, String>;

#[derive(Default)]
struct Plan {
    replicas: ReassignmentPlan,
    log_dirs: BTreeMap<BrokerId, Directories>,
}

#[derive(Deserialize)]
struct Entry {
    replicas: Vec<BrokerId>,
    log_dirs: Option<Vec<String>>,
}

impl Plan {
    fn read(path: &Path) -> anyhow::Result<Self> {
        let mut plan = Self::default();
        for (partition, Entry { replicas, log_dirs }) in partition_file::read(path)? {
            ensure!(!replicas.is_empty(), "The plan gives {partition} no replicas");
            if let Some(id) = replicas.iter().duplicates().next() {
                bail!("The plan puts {partition} on broker {id} twice");
            }
            ensure!(
                log_dirs.as_ref().is_none_or(|paths| paths.len() == replicas.len()),
                "The plan needs one entry in log_dirs for each replica of {partition}"
            );
            for (&broker, path) in replicas.iter().zip(log_dirs.unwrap_or_default()) {
                if path != ANY_DIRECTORY {
                    plan.log_dirs.entry(broker).or_default().insert(partition.clone(), path);
                }
            }
            plan.replicas.insert(partition, replicas);
        }
        Ok(plan)
    }

    fn topics(&self) -> Vec<TopicName> {
        self.replicas.keys().map(|partition| partition.topic.clone()).dedup().collect()
    }

    /// The replicas that the plan's topics have now. Fails if it names a missing partition.
    async fn current(&self, zookeeper: &Zookeeper) -> anyhow::Result<ReassignmentPlan> {
        let current = current_replicas(zookeeper, &self.topics()).await?;
        match self.replicas.keys().find(|partition| !current.contains_key(partition)) {
            None => Ok(current),
            Some(partition) if current.contains_key(&partition.topic.partition(0)) => {
                bail!("The plan names {partition}, which does not exist")
            }
            Some(partition) => Err(no_such_topic(&partition.topic, &zookeeper.topics().await?)),
        }
    }

    /// Refuses a plan that names a broker or a directory that is not there.
    async fn check(&self, zookeeper: &Zookeeper, admin: &Admin) -> anyhow::Result<()> {
        let live = zookeeper.brokers().await?.into_iter().map(|it| it.info.id).collect_vec();
        for (partition, replicas) in &self.replicas {
            if let Some(id) = replicas.iter().find(|id| !live.contains(id)) {
                bail!("The plan puts {partition} on broker {id}, which is not running");
            }
        }
        for (&broker, wanted) in &self.log_dirs {
            let directories = admin.log_dirs(broker).await?;
            let online = directories.iter().filter(|it| it.error.is_none()).map(|it| &it.path);
            let online = online.collect_vec();
            if let Some((partition, path)) = wanted.iter().find(|(_, path)| !online.contains(path))
            {
                bail!(
                    "The plan puts {partition} in {path}, but the log directories of broker \
                     {broker} are {}",
                    online.iter().format(", ")
                );
            }
        }
        Ok(())
    }
}

/// The replicas that every partition of these topics has now.
async fn current_replicas(
    zookeeper: &Zookeeper,
    topics: &[TopicName],
) -> anyhow::Result<ReassignmentPlan> {
    let assignments = zookeeper.assignments(topics).await?.into_iter();
    let partitions = assignments.flat_map(|(topic, assignment)| {
        assignment.value.into_iter().map(move |(number, it)| (topic.partition(number), it.replicas))
    });
    Ok(partitions.collect())
}

/// In the form that [`Plan::read`] takes.
fn to_json(replicas: &ReassignmentPlan) -> Value {
    let partitions = replicas.iter().map(|(id, replicas)| {
        json!({
            "topic": id.topic,
            "partition": id.partition,
            "replicas": replicas,
            "log_dirs": vec![ANY_DIRECTORY; replicas.len()],
        })
    });
    json!({"version": 1, "partitions": partitions.collect_vec()})
}

const REFRESH: Duration = Duration::from_millis(250);
/// A broker that is slower than this to give its sizes is left out of one drawing of the bar.
const SIZES_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Progress {
    Completed,
    UnderWay,
    /// Not as planned, and not moving there.
    Failed,
}

/// A partition's move between brokers or, with `broker`, a replica's move between directories.
#[derive(Serialize)]
struct Step {
    #[serde(flatten)]
    partition: TopicPartition,
    broker: Option<BrokerId>,
    progress: Progress,
}

async fn steps(zookeeper: &Zookeeper, admin: &Admin, plan: &Plan) -> anyhow::Result<Vec<Step>> {
    // The plan is read first, because the controller stores a new assignment before it removes the
    // partition from the plan.
    let running = zookeeper.reassignment_plan().await?.map(|it| it.value).unwrap_or_default();
    let assignments = zookeeper.assignments(&plan.topics()).await?;
    let moves = plan.replicas.iter().map(|(id, wanted)| {
        let assigned = assignments.get(&id.topic).and_then(|it| it.value.get(&id.partition));
        let progress = match assigned {
            Some(assigned) if running.contains_key(id) || assigned.is_moving() => {
                Progress::UnderWay
            }
            Some(assigned) if assigned.replicas == *wanted => Progress::Completed,
            _ => Progress::Failed,
        };
        Step { partition: id.clone(), broker: None, progress }
    });
    let mut steps: Vec<Step> = moves.collect();

    for (&broker, wanted) in &plan.log_dirs {
        let directories = admin.log_dirs(broker).await?;
        let copies = directories.iter().flat_map(|directory| {
            let replicas = directory.replicas.iter();
            replicas.map(move |(id, replica)| ((id, &directory.path), replica.is_future))
        });
        let is_future: HashMap<_, _> = copies.collect();
        steps.extend(wanted.iter().map(|(id, path)| {
            let progress = match is_future.get(&(id, path)) {
                Some(false) => Progress::Completed,
                Some(true) => Progress::UnderWay,
                None if running.contains_key(id) => Progress::UnderWay,
                None => Progress::Failed,
            };
            Step { partition: id.clone(), broker: Some(broker), progress }
        }));
    }
    Ok(steps)
}

/// Returns when no step is in progress. Meanwhile a terminal shows a bar on standard error.
async fn follow(zookeeper: &Zookeeper, admin: &Admin, plan: &Plan) -> anyhow::Result<()> {
    let template = "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left";
    let bar = ProgressBar::new(0).with_style(ProgressStyle::with_template(template)?);
    let origins = origins(zookeeper, plan).await?;
    let in_progress = |step: &Step| step.progress == Progress::UnderWay;
    while steps(zookeeper, admin, plan).await?.iter().any(in_progress) {
        if !bar.is_hidden() {
            let brokers: BTreeSet<_> =
                origins.values().chain(plan.replicas.values()).flatten().collect();
            let answers = join_all(brokers.into_iter().map(|&broker| async move {
                Some((broker, timeout(SIZES_TIMEOUT, admin.log_dirs(broker)).await.ok()?.ok()?))
            }));
            let stored = answers.await.into_iter().flatten().collect();
            let (copied, total) = bytes_copied(plan, &origins, &stored);
            bar.set_length(total);
            bar.set_position(copied);
        }
        sleep(REFRESH).await;
    }
    bar.finish_and_clear();
    Ok(())
}

/// The replicas that the plan's partitions had before they began to move.
async fn origins(zookeeper: &Zookeeper, plan: &Plan) -> anyhow::Result<ReassignmentPlan> {
    let assignments = zookeeper.assignments(&plan.topics()).await?;
    let origins = plan.replicas.keys().filter_map(|id| {
        Some((id.clone(), assignments.get(&id.topic)?.value.get(&id.partition)?.origin()))
    });
    Ok(origins.collect())
}

/// The bytes copied so far, and the expected total. Each new replica is expected to reach the size
/// of the partition's largest.
fn bytes_copied(
    plan: &Plan,
    origins: &ReassignmentPlan,
    stored: &BTreeMap<BrokerId, Vec<LogDir>>,
) -> (u64, u64) {
    let mut largest: HashMap<&TopicPartition, i64> = HashMap::new();
    let mut arrived = HashMap::new();
    for (broker, directory) in
        stored.iter().flat_map(|(id, all)| all.iter().map(move |it| (id, it)))
    {
        for (id, replica) in &directory.replicas {
            let largest = largest.entry(id).or_default();
            *largest = replica.bytes.max(*largest);
            let wanted = plan.log_dirs.get(broker).and_then(|paths| paths.get(id));
            if wanted.is_none_or(|path| *path == directory.path) {
                arrived.insert((id, broker), replica.bytes);
            }
        }
    }
    let is_new = |id: &TopicPartition, broker: &BrokerId| {
        origins.get(id).is_some_and(|origin| !origin.contains(broker))
            || plan.log_dirs.get(broker).is_some_and(|paths| paths.contains_key(id))
    };
    let copies = plan.replicas.iter().flat_map(|(id, all)| all.iter().map(move |it| (id, it)));
    let bytes = |size: Option<&i64>| size.map_or(0, |&size| size.max(0).unsigned_abs());
    copies.filter(|(id, broker)| is_new(id, broker)).fold((0, 0), |(copied, total), copy| {
        (copied + bytes(arrived.get(&copy)), total + bytes(largest.get(copy.0)))
    })
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.broker {
            None => write!(f, "Reassignment of partition {} ", self.partition)?,
            Some(broker) => write!(f, "Reassignment of replica {}-{broker} ", self.partition)?,
        }
        f.write_str(match self.progress {
            Progress::Completed => "completed successfully",
            Progress::UnderWay => "is still in progress",
            Progress::Failed => "failed",
        })
    }
}

const LEADER_REPLICAS: &str = "leader.replication.throttled.replicas";
const FOLLOWER_REPLICAS: &str = "follower.replication.throttled.replicas";

#[derive(clap::Args)]
#[group(conflicts_with_all = ["generate", "verify"])]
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

    /// Throttles the old replicas of a moving partition as leaders, and the new ones as followers.
    async fn mark_replicas(
        &self,
        zookeeper: &Zookeeper,
        plan: &Plan,
        current: &ReassignmentPlan,
    ) -> anyhow::Result<()> {
        if self.between_brokers < 0 {
            return Ok(());
        }
        for (topic, partitions) in plan.replicas.iter().into_group_map_by(|(id, _)| &id.topic) {
            let (mut leaders, mut followers) = (Vec::new(), Vec::new());
            for (id, wanted) in partitions {
                let entry = |broker| format!("{}:{broker}", id.partition);
                let new =
                    wanted.iter().filter(|broker| !current[id].contains(broker)).collect_vec();
                if !new.is_empty() {
                    leaders.extend(current[id].iter().map(entry));
                    followers.extend(new.into_iter().map(entry));
                }
            }
            let lists = [(LEADER_REPLICAS, leaders), (FOLLOWER_REPLICAS, followers)];
            let lists = lists.map(|(name, entries)| (name, entries.join(",")));
            add_settings(zookeeper, ConfigEntity::Topic(topic.clone()), &lists).await?;
        }
        Ok(())
    }

    /// Sets the rates on every broker that has, or will have, a replica of the plan's topics.
    async fn set_rates(
        &self,
        zookeeper: &Zookeeper,
        plan: &Plan,
        current: &ReassignmentPlan,
    ) -> anyhow::Result<()> {
        if !self.is_set() {
            return Ok(());
        }
        let rates = [
            (keys::LEADER_REPLICATION_THROTTLED_RATE, self.between_brokers),
            (keys::FOLLOWER_REPLICATION_THROTTLED_RATE, self.between_brokers),
            (keys::REPLICA_ALTER_LOG_DIRS_IO_MAX_BYTES_PER_SECOND, self.between_directories),
        ];
        let rates = rates.into_iter().filter(|&(_, rate)| rate >= 0);
        let rates = rates.map(|(key, rate)| (key.name, rate.to_string())).collect_vec();
        let brokers: BTreeSet<_> =
            current.values().chain(plan.replicas.values()).flatten().collect();
        for &broker in brokers {
            add_settings(zookeeper, ConfigEntity::Broker(Some(broker)), &rates).await?;
        }
        if self.between_brokers >= 0 {
            say!("The inter-broker throttle limit was set to {} B/s", self.between_brokers);
        }
        if self.between_directories >= 0 {
            say!(
                "The replica-alter-dir throttle limit was set to {} B/s",
                self.between_directories
            );
        }
        Ok(())
    }
}

/// Takes the throttle off the plan's topics and off every broker, running or not. False if there
/// was none.
async fn remove_throttle(zookeeper: &Zookeeper, plan: &Plan) -> anyhow::Result<bool> {
    let is_throttle = |name: &str| {
        config::is_throttle(name) || [LEADER_REPLICAS, FOLLOWER_REPLICAS].contains(&name)
    };
    let mut entities = zookeeper.config_entities().await?;
    entities.retain(|entity| matches!(entity, ConfigEntity::Broker(Some(_))));
    entities.extend(plan.topics().into_iter().map(ConfigEntity::Topic));
    let mut throttled = zookeeper.configs(&entities).await?;
    throttled.retain(|_, config| config.keys().any(|name| is_throttle(name)));
    for entity in throttled.keys() {
        let Ok(()) = (zookeeper.edit_config(entity, |config| {
            config.retain(|name, _| !is_throttle(name));
            Ok::<(), Infallible>(())
        }))
        .await?;
    }
    Ok(!throttled.is_empty())
}

async fn add_settings(
    zookeeper: &Zookeeper,
    entity: ConfigEntity,
    settings: &[(&str, String)],
) -> anyhow::Result<()> {
    let edit = zookeeper.edit_config(&entity, |config| {
        config.extend(settings.iter().map(|(name, value)| (name.to_string(), value.clone())));
        Ok::<(), Infallible>(())
    });
    Ok(edit.await??)
}

#[cfg(test)]
mod tests {
    use zurau_client::admin::StoredReplica;
    use zurau_wire::ids::TopicName;

    use super::*;

    #[test]
    fn the_bar_counts_only_the_copies_that_the_plan_makes() {
        let id = TopicName::new("t").unwrap().partition(0);
        let [one, two, three] = [1, 2, 3].map(BrokerId);
        let holding = |path: &str, bytes| LogDir {
            strays: Vec::new(),
            path: path.into(),
            error: None,
            replicas: vec![(id.clone(), StoredReplica { bytes, offset_lag: 0, is_future: false })],
        };
        let plan = Plan {
            replicas: [(id.clone(), vec![one, two, three])].into(),
            log_dirs: [(two, [(id.clone(), "/b".into())].into())].into(),
        };
        let stored = [
            (one, vec![holding("/a", 100)]),
            (two, vec![holding("/a", 100), holding("/b", 7)]),
            (three, vec![holding("/a", 30)]),
        ];
        let origins = [(id.clone(), vec![one, two])].into();
        assert_eq!(bytes_copied(&plan, &origins, &stored.into()), (37, 200));
    }
}
