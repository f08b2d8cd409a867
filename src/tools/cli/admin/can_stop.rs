//! `zurau can-stop`: whether a broker can stop now without making a partition unavailable.
//!
//! A partition is available while it has a leader and `min.insync.replicas` replicas in sync.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{bail, ensure};
use futures_util::future::join_all;
use itertools::Itertools;
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};
use zurau_client::admin::Admin;
use zurau_client::cluster::{ClusterError, PartitionMetadata, Topics};
use zurau_wire::config::{Settings, TopicConfig};
use zurau_wire::ids::{BrokerId, TopicPartition};

use super::target::effective_configs;
use super::whole_cluster::{self, first_few};
use crate::cli::bootstrap::ClusterArgs;
use crate::cli::output::{OutputArgs, say_error};

const PAUSE: Duration = Duration::from_millis(500);
/// A broker that takes longer to answer is not counted on to take over.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "The exit code is 0 if the broker can stop, and otherwise 1.

Examples:
  zurau can-stop --bootstrap-server localhost:9092 --broker 2
  zurau can-stop --bootstrap-server localhost:9092 --broker 2 --wait 600 --all-in-sync")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// The broker that is to stop
    #[arg(long, value_name = "ID")]
    broker: BrokerId,
    /// Wait up to this long for the answer to become yes
    #[arg(long, default_value_t = 0, value_name = "SECONDS")]
    wait: u32,
    /// Need every other replica of the broker's partitions in sync, as in a rolling restart
    #[arg(long)]
    all_in_sync: bool,
    /// Say yes although partitions have too few replicas to outlast the stop of any of them
    #[arg(long)]
    allow_unprotected: bool,
    #[command(flatten)]
    output: OutputArgs,
}

/// What the stop would do to a partition, from the worst to the mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Effect {
    Offline,
    UnderMinIsr,
    /// It would lack a second replica, but stay available. Only `--all-in-sync` minds that.
    UnderReplicated,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Risk {
    /// Whether it has too few replicas, so that no waiting helps.
    unprotected: bool,
    effect: Effect,
    cause: String,
}

#[derive(Serialize)]
struct AtRisk {
    #[serde(flatten)]
    risk: Risk,
    partitions: Vec<TopicPartition>,
}

#[derive(Serialize)]
struct Verdict {
    broker: BrokerId,
    running: bool,
    can_stop: bool,
    risks: Vec<AtRisk>,
}

/// The stop that is asked about.
struct Stop {
    broker: BrokerId,
    all_in_sync: bool,
    registered: BTreeSet<BrokerId>,
    /// A broker that was killed or hangs stays registered and in the ISR for a while.
    answering: BTreeSet<BrokerId>,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let admin = Admin::new(self.cluster.cluster()?);
        let deadline = Instant::now() + Duration::from_secs(self.wait.into());
        let mut told = String::new();
        let verdict = loop {
            let verdict = self.judge(&admin).await;
            let awaited = match &verdict {
                Ok(verdict) if verdict.can_stop || self.is_hopeless(verdict) => None,
                Ok(verdict) => verdict.risks.first().map(|it| it.risk.cause.clone()),
                // The broker that has just been restarted may be the one that has to answer.
                Err(error) => (error.downcast_ref::<ClusterError>())
                    .filter(|error| error.is_retriable())
                    .map(ToString::to_string),
            };
            let Some(awaited) = awaited.filter(|_| Instant::now() < deadline) else {
                break verdict?;
            };
            if awaited != told {
                say_error!("Waiting: {awaited}");
                told = awaited;
            }
            sleep(PAUSE).await;
        };
        self.output.print(&verdict, |out, verdict| verdict.write(out))?;
        let broker = self.broker;
        if self.is_hopeless(&verdict) {
            bail!(
                "Broker {broker} cannot stop without making partitions unavailable, however long \
                 you wait; give them more replicas, or accept it with --allow-unprotected"
            );
        }
        ensure!(verdict.can_stop, "Broker {broker} cannot stop now");
        Ok(())
    }

    fn is_hopeless(&self, verdict: &Verdict) -> bool {
        !self.allow_unprotected && verdict.risks.iter().any(|it| it.risk.unprotected)
    }

    async fn judge(&self, admin: &Admin) -> anyhow::Result<Verdict> {
        let broker = self.broker;
        let metadata = whole_cluster::at_controller(admin, Topics::All).await?;
        let held =
            whole_cluster::partitions(&metadata).filter(|(_, it)| it.replicas.contains(&broker));
        let held = held.collect_vec();
        let registered: BTreeSet<_> = metadata.brokers.keys().copied().collect();
        if !registered.contains(&broker) {
            whole_cluster::ensure_known(&metadata, broker)?;
            return Ok(Verdict { broker, running: false, can_stop: true, risks: Vec::new() });
        }

        let answers = join_all(registered.iter().map(|&id| async move {
            let view = timeout(ANSWER_TIMEOUT, admin.metadata_at(id, Topics::Named(&[]))).await;
            // A broker that has just started knows no broker yet, not even itself.
            view.ok()?.ok()?.brokers.contains_key(&id).then_some(id)
        }));
        let answering: BTreeSet<_> = answers.await.into_iter().flatten().collect();
        if answering.contains(&broker) {
            let directories = admin.log_dirs(broker).await?;
            whole_cluster::ensure_none_hidden(admin, &metadata, &directories).await?;
        }
        let topics = held.iter().map(|(id, _)| id.topic.clone()).dedup().collect_vec();
        let configs = effective_configs(admin, &topics).await?;
        let minimum = |set| TopicConfig::resolve(Settings::defaults(), set).min_insync_replicas;
        let minimums: BTreeMap<_, _> =
            configs.iter().map(|(name, set)| (name, minimum(set))).collect();

        let stop = Stop { broker, all_in_sync: self.all_in_sync, registered, answering };
        let mut risks: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, partition) in held {
            if let Some(risk) = stop.risk(partition, minimums.get(&id.topic).copied().unwrap_or(1))
            {
                risks.entry(risk).or_default().push(id);
            }
        }
        let can_stop = risks.keys().all(|risk| risk.unprotected && self.allow_unprotected);
        let risks = risks.into_iter().map(|(risk, partitions)| AtRisk { risk, partitions });
        Ok(Verdict { broker, running: true, can_stop, risks: risks.collect() })
    }
}

impl Stop {
    fn risk(&self, partition: &PartitionMetadata, minimum: usize) -> Option<Risk> {
        let others = partition.replicas.iter().filter(|&&id| id != self.broker).collect_vec();
        let absences = others.iter().filter_map(|&&id| self.absence(partition, id)).collect_vec();
        let left = others.len() - absences.len();
        let effect = match left {
            0 => Effect::Offline,
            _ if left < minimum => Effect::UnderMinIsr,
            _ => Effect::UnderReplicated,
        };
        // A replica that is not in sync keeps nothing available.
        let is_missed = partition.isr.contains(&self.broker) && left < minimum;
        if !absences.is_empty() && (is_missed || self.all_in_sync) {
            return Some(Risk { unprotected: false, effect, cause: absences.join("; ") });
        }
        is_missed.then(|| {
            let cause = match partition.replicas.len() {
                1 => "there is only one replica".to_owned(),
                all => format!("there are {all} replicas, and min.insync.replicas is {minimum}"),
            };
            Risk { unprotected: true, effect, cause }
        })
    }

    /// Why another replica cannot be counted on.
    fn absence(&self, partition: &PartitionMetadata, id: BrokerId) -> Option<String> {
        let reason = if !self.registered.contains(&id) {
            "is down"
        } else if !self.answering.contains(&id) {
            "does not answer"
        } else if partition.offline_replicas.contains(&id) {
            "has a failed log directory"
        } else if !partition.isr.contains(&id) || partition.leader.is_none() {
            "is not in sync"
        } else {
            return None;
        };
        Some(format!("broker {id} {reason}"))
    }
}

impl Verdict {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for AtRisk { risk, partitions } in &self.risks {
            let effect = match risk.effect {
                Effect::Offline => "Would be offline",
                Effect::UnderMinIsr => "Would refuse acks=all",
                Effect::UnderReplicated => "Would lack more than one replica",
            };
            let way_out = if risk.unprotected {
                "add replicas with `zurau rebalance --topic NAME --replication-factor N`"
            } else {
                "wait until those replicas are in sync; `zurau status` shows what they need"
            };
            writeln!(out, "{effect}: {}", first_few(partitions))?;
            writeln!(out, "  Cause:   {}\n  Way out: {way_out}", risk.cause)?;
        }
        let broker = self.broker;
        match (self.running, self.can_stop, self.risks.is_empty()) {
            (false, ..) => writeln!(out, "Broker {broker} is not running."),
            (_, true, true) => writeln!(out, "Broker {broker} can stop."),
            (_, true, false) => writeln!(out, "Broker {broker} can stop, at that price."),
            (_, false, _) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The risk of stopping broker 1. Broker 4 is registered, but does not answer.
    fn risk(
        replicas: &[i32],
        isr: &[i32],
        minimum: usize,
        all_in_sync: bool,
    ) -> Option<(Effect, bool)> {
        let ids = |ids: &[i32]| ids.iter().copied().map(BrokerId).collect_vec();
        let partition = PartitionMetadata {
            partition: 0,
            leader: Some(BrokerId(isr[0])),
            leader_epoch: None,
            replicas: ids(replicas),
            isr: ids(isr),
            offline_replicas: Vec::new(),
        };
        let [registered, answering] = [4, 3].map(|last| (1..=last).map(BrokerId).collect());
        let stop = Stop { broker: BrokerId(1), all_in_sync, registered, answering };
        stop.risk(&partition, minimum).map(|it| (it.effect, it.unprotected))
    }

    #[test]
    fn a_stop_needs_the_minimum_of_other_replicas_in_sync() {
        assert_eq!(risk(&[1, 2, 3], &[1, 2, 3], 2, false), None);
        assert_eq!(risk(&[1, 2, 3], &[1, 2], 1, false), None);
        assert_eq!(risk(&[1, 2, 3], &[1, 2], 2, false), Some((Effect::UnderMinIsr, false)));
        assert_eq!(risk(&[1, 2, 3], &[1], 1, false), Some((Effect::Offline, false)));
        assert_eq!(risk(&[1, 4], &[1, 4], 1, false), Some((Effect::Offline, false)));
    }

    #[test]
    fn a_replica_that_is_not_in_sync_is_not_missed() {
        assert_eq!(risk(&[1, 2, 3], &[2], 2, false), None);
        assert_eq!(risk(&[1, 2], &[2], 2, true), None);
    }

    #[test]
    fn a_rolling_restart_waits_for_every_other_replica() {
        assert_eq!(risk(&[1, 2, 3], &[1, 2], 1, true), Some((Effect::UnderReplicated, false)));
    }

    #[test]
    fn too_few_replicas_are_unprotected_once_waiting_has_done_what_it_can() {
        assert_eq!(risk(&[1], &[1], 1, false), Some((Effect::Offline, true)));
        assert_eq!(risk(&[1], &[1], 2, true), Some((Effect::Offline, true)));
        assert_eq!(risk(&[1, 2], &[1, 2], 2, false), Some((Effect::UnderMinIsr, true)));
        assert_eq!(risk(&[1, 2], &[1], 2, false), Some((Effect::Offline, false)));
    }
}
