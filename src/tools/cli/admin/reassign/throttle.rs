//! The settings that slow a reassignment down: rates on brokers, and lists of replicas on topics.

use std::collections::BTreeSet;
use std::convert::Infallible;

use itertools::Itertools;
use zurau_wire::config::{self, keys};
use zurau_zk::{ConfigEntity, ReassignmentPlan, Zookeeper};

use super::plan::Plan;
use crate::cli::output::say;

const LEADER_REPLICAS: &str = "leader.replication.throttled.replicas";
const FOLLOWER_REPLICAS: &str = "follower.replication.throttled.replicas";

#[derive(clap::Args)]
#[group(conflicts_with_all = ["generate", "verify"])]
pub struct Throttle {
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
    pub fn is_set(&self) -> bool {
        self.between_brokers >= 0 || self.between_directories >= 0
    }

    /// Throttles the old replicas of a moving partition as leaders, and the new ones as followers.
    pub async fn mark_replicas(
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
            set(zookeeper, ConfigEntity::Topic(topic.clone()), &lists).await?;
        }
        Ok(())
    }

    /// Sets the rates on every broker that has, or will have, a replica of the plan's topics.
    pub async fn set_rates(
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
            set(zookeeper, ConfigEntity::Broker(Some(broker)), &rates).await?;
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
pub async fn remove(zookeeper: &Zookeeper, plan: &Plan) -> anyhow::Result<bool> {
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

async fn set(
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
