//! A plan through ZooKeeper, with the output of Kafka 2.4.1. Only one runs at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;

use anyhow::{Context, ensure};
use itertools::Itertools;
use serde_json::json;
use zurau_client::admin::Admin;
use zurau_wire::config::{self, keys};
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_zk::{ConfigEntity, ReassignmentPlan, ReplicaAssignment, TopicAssignment, Zookeeper};

use super::plan::{Plan, insist_on_log_dirs, request_log_dirs, to_json};
use super::progress::{Progress, Step, count, ensure_none_failed, follow};
use super::{Args, FOLLOWER_REPLICAS, LEADER_REPLICAS, Throttle, replicas_of};
use crate::cli::admin::target::registered_brokers;
use crate::cli::output::say;
use crate::cli::topic_names::no_such_topic;

pub async fn generate(
    args: &Args,
    zookeeper: &Zookeeper,
    topics: &[TopicName],
) -> anyhow::Result<()> {
    let live = zookeeper.brokers().await?.into_iter().map(|it| it.info).collect_vec();
    args.propose(&live, assignments(zookeeper, topics).await?)
}

pub async fn run(
    args: &Args,
    zookeeper: &Zookeeper,
    admin: Option<Admin>,
    plan: &Plan,
) -> anyhow::Result<()> {
    let assignments = assignments(zookeeper, &plan.topics()).await?;
    let current = replicas_of(&assignments, |it| it.replicas.clone());
    plan.check_partitions(&current)?;
    let admin = &match admin {
        Some(admin) => admin,
        None => (registered_brokers(zookeeper, args.command_config.as_deref()).await?)
            .context("No broker is registered in ZooKeeper")?,
    };
    if args.execute {
        start(args, zookeeper, admin, plan, &current).await?;
    }
    if args.wait {
        let origins = replicas_of(&assignments, ReplicaAssignment::origin);
        follow(admin, plan, &origins, async || steps(zookeeper, admin, plan).await).await?;
    }
    if args.verify || args.wait {
        verify(args, zookeeper, admin, plan).await?;
    }
    Ok(())
}

/// Fails if a topic is missing.
async fn assignments(
    zookeeper: &Zookeeper,
    topics: &[TopicName],
) -> anyhow::Result<BTreeMap<TopicName, TopicAssignment>> {
    let stored = zookeeper.assignments(topics).await?;
    if let Some(missing) = topics.iter().find(|topic| !stored.contains_key(*topic)) {
        return Err(no_such_topic(missing, &zookeeper.topics().await?));
    }
    Ok(stored.into_iter().map(|(topic, it)| (topic, it.value)).collect())
}

async fn start(
    args: &Args,
    zookeeper: &Zookeeper,
    admin: &Admin,
    plan: &Plan,
    current: &ReassignmentPlan,
) -> anyhow::Result<()> {
    let live = zookeeper.brokers().await?.into_iter().map(|it| it.info.id).collect_vec();
    plan.check_places(&live, admin).await?;
    if let Some(running) = zookeeper.reassignment_plan().await? {
        say!("There is an existing assignment running.");
        let is_this_plan =
            running.value.iter().all(|(id, replicas)| plan.replicas.get(id) == Some(replicas));
        ensure!(
            is_this_plan && (args.throttle.is_set() || args.wait),
            "Nothing was started; wait until --verify says that the running plan is complete"
        );
        return args.throttle.set_rates(zookeeper, plan, current).await;
    }

    say!("Current partition replica assignment\n\n{}\n", to_json(current));
    say!("Save this to use as the --reassignment-json-file option during rollback");
    if args.throttle.is_set() && !args.wait {
        say!(
            "Warning: You must run Verify periodically, until the reassignment completes, to \
             ensure the throttle is removed. You can also alter the throttle by rerunning the \
             Execute command passing a new value."
        );
    }
    args.throttle.mark_replicas(zookeeper, plan, current).await?;
    args.throttle.set_rates(zookeeper, plan, current).await?;
    // Directories are requested first, so that a broker creates a new replica in the right one.
    let mut log_dirs = plan.log_dirs.clone();
    request_log_dirs(admin, &mut log_dirs).await?;
    ensure!(
        zookeeper.request_reassignment(&plan.replicas).await?,
        "Another plan was started at the same moment; run this one when that is complete"
    );
    insist_on_log_dirs(admin, log_dirs, args.timeout()).await?;
    say!("Successfully started reassignment of partitions.");
    Ok(())
}

async fn verify(
    args: &Args,
    zookeeper: &Zookeeper,
    admin: &Admin,
    plan: &Plan,
) -> anyhow::Result<()> {
    let steps = steps(zookeeper, admin, plan).await?;
    let complete = count(&steps, Progress::Completed) == steps.len();
    let removed = complete && !args.preserve_throttles && remove_throttle(zookeeper, plan).await?;
    args.output.print(&json!({"steps": steps, "throttle_removed": removed}), |out, _| {
        writeln!(out, "Status of partition reassignment: ")?;
        steps.iter().try_for_each(|step| writeln!(out, "{}", step.line))?;
        if removed { writeln!(out, "Throttle was removed.") } else { Ok(()) }
    })?;
    ensure_none_failed(&steps)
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
        step(id, None, progress)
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
            step(id, Some(broker), progress)
        }));
    }
    Ok(steps)
}

fn step(id: &TopicPartition, broker: Option<BrokerId>, progress: Progress) -> Step {
    let outcome = match progress {
        Progress::Completed => "completed successfully",
        Progress::UnderWay => "is still in progress",
        Progress::Failed => "failed",
    };
    let line = match broker {
        None => format!("Reassignment of partition {id} {outcome}"),
        Some(broker) => format!("Reassignment of replica {id}-{broker} {outcome}"),
    };
    Step { partition: id.clone(), broker, progress, line }
}

impl Throttle {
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
