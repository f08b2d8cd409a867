//! `zurau status`: whether a cluster is healthy, and if not, why not.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use futures_util::TryFutureExt;
use futures_util::future::join_all;
use itertools::Itertools;
use serde::Serialize;
use tokio::time::timeout;
use zurau_client::admin::Admin;
use zurau_client::cluster::LiveBroker;
use zurau_wire::config::keys;
use zurau_wire::ids::{BrokerId, ControllerEpoch, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;

use super::diagnosis::Diagnosis;
use super::ensemble::Ensemble;
use super::readings::{Readings, Warning};
use super::{CLEAR_SCREEN, DETAIL_TIMEOUT, Inspection, warnings};
use crate::cli::admin::target::{Target, TargetArgs};
use crate::cli::output::{OutputArgs, say_error};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "It exits with 1 if the cluster is unhealthy. Warnings do not count.

Examples:
  zurau status --bootstrap-server localhost:9092
  zurau status --zookeeper localhost:2181 --watch")]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// Look every second, and print again whenever something has changed
    #[arg(long)]
    watch: bool,
    /// Warn of a group that is further behind than this, and of a transaction that is open longer
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    max_lag: u32,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Status {
    healthy: bool,
    controller: Option<BrokerId>,
    /// Known only if ZooKeeper can be reached.
    controller_epoch: Option<ControllerEpoch>,
    brokers: Vec<BrokerStatus>,
    topics: usize,
    partitions: usize,
    /// What is wrong with the cluster as a whole.
    problems: Vec<String>,
    troubled_partitions: Vec<UnhealthyPartitions>,
    /// Neither these nor the notes make the cluster unhealthy.
    warnings: Vec<Warning>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct BrokerStatus {
    id: BrokerId,
    #[serde(flatten)]
    place: LiveBroker,
    answers: bool,
    /// Why it does not answer.
    #[serde(skip)]
    problem: Option<String>,
    leads: usize,
    replicas: usize,
}

/// Partitions that have the same diagnosis.
#[derive(Serialize)]
struct UnhealthyPartitions {
    #[serde(flatten)]
    trouble: Diagnosis,
    partitions: Vec<TopicPartition>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let run = async |target: &Target| {
            if self.watch {
                return self.follow(target).await;
            }
            let status = Status::of(&self, target).await?;
            self.output.print(&status, |out, status| status.write(out))?;
            ensure!(status.healthy, "The cluster is unhealthy");
            Ok(())
        };
        let Err(error) = self.target.with(run).await else { return Ok(()) };
        let Some(zurau_zk::Error::Unreachable { connect, .. }) = error.downcast_ref() else {
            return Err(error);
        };
        Err(Ensemble::ask(connect).await.lost_quorum().map_or(error, |cause| anyhow!(cause)))
    }

    async fn follow(&self, target: &Target) -> anyhow::Result<()> {
        let separator = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
        let mut shown = String::new();
        loop {
            let status = Status::of(self, target).await.map_err(|error| format!("{error:#}"));
            let seen = status.as_ref().map_or_else(|error| Ok(error.clone()), Status::essence)?;
            match status {
                _ if seen == shown => {}
                Ok(status) => self.output.print_update(&status, |out, status| {
                    writeln!(out, "{separator}{}", jiff::ZonedDateTime::now().strftime("%F %T"))?;
                    status.write(out)
                })?,
                Err(error) => say_error!("{error}"),
            }
            shown = seen;
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
    }
}

impl Status {
    async fn of(args: &Args, target: &Target) -> anyhow::Result<Self> {
        let (inspection, readings) = inspect(&args.target, target).await?;
        let snapshot = &inspection.snapshot;
        let (mut problems, (damage, set_aside), brokers, elected, warnings, cut_off) = tokio::join!(
            inspection.zookeeper_refusals(target),
            inspection.storage_remarks(),
            brokers(&inspection, target),
            inspection.ask_zookeeper(target, async |zookeeper| zookeeper.controller().await),
            warnings::find(&inspection, &readings, args.max_lag.into()),
            lost_zookeeper(&inspection, &readings)
        );
        // A broker names the last controller that it heard from; ZooKeeper knows better.
        let controller = elected.map_or(snapshot.controller, |it| it.map(|it| it.broker));
        let (further, mut notes) = remarks(&inspection, controller, &brokers);
        problems.extend(cut_off.into_iter().chain(further).chain(damage));
        notes.extend(set_aside);
        let mut refusals = readings.missing.iter().filter_map(|(_, error)| error.as_ref()?.code());
        if refusals.contains(&ErrorCode::ClusterAuthorizationFailed) {
            notes.push("There are no warnings without an ACL to Describe the cluster.".to_owned());
        }

        let mut troubles: BTreeMap<Diagnosis, Vec<TopicPartition>> = BTreeMap::new();
        for topic in snapshot.topics.iter().filter(|topic| !topic.marked_for_deletion) {
            for partition in &topic.partitions {
                if let Some(trouble) = inspection.diagnose(topic, partition) {
                    let id = topic.name.partition(partition.partition);
                    troubles.entry(trouble).or_default().push(id);
                }
            }
        }
        Ok(Self {
            healthy: problems.is_empty() && troubles.is_empty(),
            controller,
            controller_epoch: elected.flatten().map(|controller| controller.epoch),
            brokers,
            topics: snapshot.topics.len(),
            partitions: snapshot.topics.iter().map(|topic| topic.partitions.len()).sum(),
            problems,
            troubled_partitions: (troubles.into_iter())
                .map(|(trouble, partitions)| UnhealthyPartitions { trouble, partitions })
                .collect(),
            warnings,
            notes,
        })
    }

    /// What `--watch` compares. A warning's figures change all the time, and are no news.
    fn essence(&self) -> serde_json::Result<String> {
        let mut essence = serde_json::to_value(self)?;
        let warnings = self.warnings.iter().map(|it| (it.kind, &it.about)).sorted().collect_vec();
        essence["warnings"] = serde_json::to_value(warnings)?;
        Ok(essence.to_string())
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        match (self.controller, self.controller_epoch) {
            (Some(id), Some(epoch)) => writeln!(out, "Controller: broker {id}, epoch {epoch}")?,
            (Some(id), None) => {
                writeln!(out, "Controller: broker {id} (--zookeeper shows its epoch)")?
            }
            (None, _) => writeln!(out, "Controller: none")?,
        }
        for BrokerStatus { id, place, leads, replicas, .. } in &self.brokers {
            let rack = place.rack.iter().map(|rack| format!(", rack {rack}")).format("");
            let address = &place.address;
            writeln!(
                out,
                "Broker {id}: {address}{rack}, leads {leads} of its {replicas} replicas"
            )?;
        }
        writeln!(out, "Topics: {}, with {} partitions", self.topics, self.partitions)?;
        for problem in &self.problems {
            writeln!(out, "\n{problem}")?;
        }
        for UnhealthyPartitions { trouble, partitions } in &self.troubled_partitions {
            writeln!(out, "\n{}: {}", trouble.condition, partitions.iter().format(", "))?;
            writeln!(out, "  Cause:   {}\n  Way out: {}", trouble.cause, trouble.way_out)?;
        }
        for warning in &self.warnings {
            writeln!(out, "\n{warning}")?;
        }
        for note in &self.notes {
            writeln!(out, "\nNote: {note}")?;
        }
        let but =
            if self.warnings.is_empty() { "" } else { " The warnings above still need care." };
        if self.healthy { writeln!(out, "\nThe cluster is healthy.{but}") } else { Ok(()) }
    }
}

/// A broker that has lost ZooKeeper leaves a question about topics' settings unanswered. So the
/// metrics are read meanwhile, and if they tell of that, those questions are given up.
async fn inspect(flags: &TargetArgs, target: &Target) -> anyhow::Result<(Inspection, Readings)> {
    enum Interruption {
        Failed(anyhow::Error),
        ZookeeperLost(Admin, Readings),
    }

    let admin = flags.brokers(target).await?;
    let inspecting =
        async { Inspection::of(target, admin.clone(), &target.topic_names().await?).await };
    let reading = async {
        let Some(admin) = &admin else { return Ok(Readings::default()) };
        let taking = timeout(2 * DETAIL_TIMEOUT, Readings::take(admin, flags.command_config()));
        let readings = taking.await.ok().and_then(Result::ok).unwrap_or_default();
        match target {
            Target::Brokers(_) if !readings.without_zookeeper().is_empty() => {
                Err(Interruption::ZookeeperLost(admin.clone(), readings))
            }
            _ => Ok(readings),
        }
    };
    match tokio::try_join!(inspecting.map_err(Interruption::Failed), reading) {
        Ok(both) => Ok(both),
        Err(Interruption::Failed(error)) => Err(error),
        Err(Interruption::ZookeeperLost(admin, readings)) => {
            Ok((Inspection::without_zookeeper(&admin).await?, readings))
        }
    }
}

async fn lost_zookeeper(inspection: &Inspection, readings: &Readings) -> Option<String> {
    let cut_off = Some(readings.without_zookeeper()).filter(|brokers| !brokers.is_empty())?;
    let connect = inspection.settings.get(keys::ZOOKEEPER_CONNECT.name).map_or("", String::as_str);
    Some(Ensemble::ask(connect).await.explain(&cut_off))
}

async fn brokers(inspection: &Inspection, target: &Target) -> Vec<BrokerStatus> {
    let partitions = || inspection.snapshot.topics.iter().flat_map(|topic| &topic.partitions);
    let leads = &partitions().filter_map(|partition| partition.leader).counts();
    let replicas = &partitions().flat_map(|partition| &partition.replicas).counts();
    join_all(inspection.snapshot.brokers.iter().map(|(&id, place)| async move {
        let problem = inspection.check_answers(target, id, &place.address).await.err();
        BrokerStatus {
            id,
            place: place.clone(),
            answers: problem.is_none(),
            problem,
            leads: leads.get(&id).copied().unwrap_or(0),
            replicas: replicas.get(&id).copied().unwrap_or(0),
        }
    }))
    .await
}

/// The cluster's problems, and the notes.
fn remarks(
    inspection: &Inspection,
    controller: Option<BrokerId>,
    brokers: &[BrokerStatus],
) -> (Vec<String>, Vec<String>) {
    let topics = &inspection.snapshot.topics;
    let (mut problems, mut notes) = (Vec::new(), Vec::new());
    if brokers.is_empty() {
        problems.push("No broker is running.".to_owned());
    } else if controller.is_none() {
        problems.push("There is no controller; check that the brokers reach ZooKeeper.".to_owned());
    }
    problems.extend(brokers.iter().filter_map(|broker| broker.problem.clone()));
    problems.extend(inspection.membership.mismatches());

    let cannot_be_created = |topic: &str, setting: &str, feature: &str| {
        let factor: usize = inspection.settings.get(setting)?.parse().ok()?;
        let exists = topics.iter().any(|it| it.name.as_str() == topic);
        (!exists && factor > brokers.len()).then(|| {
            format!(
                "{feature} cannot work, because {topic} needs {factor} brokers; start more, or \
                 lower {setting}."
            )
        })
    };
    let offsets = keys::OFFSETS_TOPIC_REPLICATION_FACTOR.name;
    let transactions = keys::TRANSACTION_STATE_LOG_REPLICATION_FACTOR.name;
    problems.extend(cannot_be_created(TopicName::CONSUMER_OFFSETS, offsets, "Consumer groups"));
    // Many clusters never use transactions.
    notes.extend(cannot_be_created(TopicName::TRANSACTION_STATE, transactions, "Transactions"));

    if !inspection.moves.is_empty() {
        notes.push(format!("Being reassigned: {}.", inspection.moves.keys().format(", ")));
    }
    notes.extend(topics.iter().filter(|topic| topic.marked_for_deletion).map(|topic| {
        format!("{} is deleted once every broker with a replica of it is up.", topic.name)
    }));
    (problems, notes)
}
