//! `zurau rebalance`: evens a cluster out, fills or drains brokers, or changes a topic's factor.
//!
//! [`survey`] reads the cluster and refuses what is unsafe, [`planner`] decides, and [`plan`] shows
//! the result. [`execute`] carries it out in batches. Before each, it notes in the [`journal`] what
//! a later run needs to go on, or to put the [`throttles`] back as they were.

mod execute;
mod journal;
mod plan;
mod planner;
mod progress;
mod survey;
mod throttles;

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use anyhow::bail;
use clap::value_parser;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use zurau_client::admin::Admin;
use zurau_wire::ids::{BrokerId, TopicName};

use self::execute::Execution;
use self::journal::Journal;
use crate::cli::bootstrap::ClusterArgs;
use crate::cli::output::OutputArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  zurau rebalance --bootstrap-server localhost:9092
  zurau rebalance --bootstrap-server localhost:9092 --execute
  zurau rebalance --bootstrap-server localhost:9092 --drain 4,5 --execute
  zurau rebalance --bootstrap-server localhost:9092 --topic orders --replication-factor 3")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    goal: Goal,
    /// Carry the plan out, or go on after an interruption. Without this, nothing is changed
    #[arg(long, conflicts_with = "output")]
    execute: bool,
    /// Stop the rebalance that is under way, and put the throttles back as they were
    #[arg(long, conflicts_with_all = ["Goal", "execute", "throttle", "stall_timeout", "output"])]
    cancel: bool,
    /// The most that a broker sends or receives for the moves [default: 50000000, or a lower rate
    /// that the brokers have]
    #[arg(long, value_name = "BYTES/S")]
    #[arg(value_parser = value_parser!(u64).range(1..=i64::MAX as u64))]
    throttle: Option<u64>,
    /// Stop waiting when the moves have come no nearer to their end for this long
    #[arg(long, default_value_t = 600, value_name = "SECONDS")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    stall_timeout: u32,
    #[command(flatten)]
    output: OutputArgs,
}

/// What is asked for, besides an even cluster.
#[derive(Clone, clap::Args, Serialize, Deserialize)]
struct Goal {
    /// Move every replica off these brokers, which may be down
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    drain: Vec<BrokerId>,
    /// The topic whose replication factor is to change. No other topic is touched
    #[arg(long, requires = "replication_factor")]
    topic: Option<TopicName>,
    /// How many replicas each of its partitions is to have
    #[arg(long, requires = "topic", value_name = "N", value_parser = value_parser!(u16).range(1..))]
    replication_factor: Option<u16>,
    /// Drain the last broker of a rack, although partitions then lie in fewer racks
    #[arg(long, requires = "drain")]
    allow_fewer_racks: bool,
    /// Plan as if no broker had a rack
    #[arg(long)]
    disable_rack_aware: bool,
}

impl Goal {
    /// Whether the topic's partitions may be changed.
    fn covers(&self, topic: &TopicName) -> bool {
        self.topic.as_ref().is_none_or(|only| only == topic)
    }
}

/// The command that asks for this goal. Goals that print alike are the same.
impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("zurau rebalance")?;
        if !self.drain.is_empty() {
            write!(f, " --drain {}", BTreeSet::from_iter(&self.drain).iter().format(","))?;
        }
        if let (Some(topic), Some(factor)) = (&self.topic, self.replication_factor) {
            write!(f, " --topic {topic} --replication-factor {factor}")?;
        }
        let flags = [
            (self.allow_fewer_racks, " --allow-fewer-racks"),
            (self.disable_rack_aware, " --disable-rack-aware"),
        ];
        flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, flag)| f.write_str(flag))
    }
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let admin = &Admin::new(self.cluster.cluster()?);
        let journal = Journal::read(admin).await?;
        if self.cancel {
            return execute::cancel(admin, journal).await;
        }
        // A plain rebalance after an interrupted drain would fill the broker again.
        if let Some(run) = &journal.run
            && (!self.execute || run.goal.to_string() != self.goal.to_string())
        {
            bail!(
                "A rebalance is under way; go on with `{} --execute`, or stop it with `zurau \
                 rebalance --cancel`",
                run.goal
            );
        }
        if journal.run.is_none() {
            survey::check_ids(admin, &self.goal.drain).await?;
        }
        let throttle = match self.throttle.or(journal.run.as_ref().map(|run| run.throttle)) {
            Some(throttle) => throttle,
            None => throttles::default_rate(admin, &journal).await?,
        };
        if !self.execute {
            let plan = survey::plan(admin, &self.goal, throttle).await?;
            return self.output.print(&plan, |out, plan| {
                plan.write(out)?;
                let advice = "Nothing was changed; add --execute to carry the plan out.";
                if plan.is_empty() { Ok(()) } else { writeln!(out, "{advice}") }
            });
        }
        let stall_timeout = Duration::from_secs(self.stall_timeout.into());
        let execution = Execution::new(admin, journal, self.goal, throttle, stall_timeout);
        tokio::select! {
            outcome = execution.run() => outcome,
            _ = tokio::signal::ctrl_c() => bail!("Interrupted. {}", execute::WAYS_ON),
        }
    }
}
