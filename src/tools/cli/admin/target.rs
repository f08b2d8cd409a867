//! A cluster as a tool sees it: through its brokers, or through ZooKeeper.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use zurau_client::admin::Admin;
use zurau_client::cluster::{Backoff, LiveBroker, Metadata, PartitionMetadata, Topics};
use zurau_wire::config::{Properties, Settings, Source, TopicConfig};
use zurau_wire::ids::{BrokerId, TopicName};
use zurau_wire::security::zookeeper::tool_options;
use zurau_zk::{ConfigEntity, Options, Zookeeper};

use crate::cli::bootstrap::Bootstrap;
use crate::cli::output::say_error;
use crate::cli::topic_names::check_absence;

/// How long a tool waits for its change to become visible, so that a script's next command sees it.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct TargetArgs {
    /// Brokers to ask first, with commas
    #[arg(long, group = "target", value_name = "HOST:PORT")]
    bootstrap_server: Option<Bootstrap>,
    /// Work on ZooKeeper instead: the brokers' zookeeper.connect
    #[arg(long, group = "target", value_name = "HOST:PORT[/CHROOT]")]
    zookeeper: Option<String>,
    /// Settings for reaching the brokers, such as those of TLS and SASL
    #[arg(long, alias = "admin.config", value_name = "FILE")]
    command_config: Option<PathBuf>,
}

pub enum Target {
    Brokers(Admin),
    Zookeeper(Zookeeper),
}

/// The live brokers, and some of the topics.
pub struct ClusterSnapshot {
    pub controller: Option<BrokerId>,
    pub brokers: BTreeMap<BrokerId, LiveBroker>,
    pub topics: Vec<Topic>,
}

pub struct Topic {
    pub name: TopicName,
    /// The topic's overrides. Through brokers, it also holds their non-default settings.
    pub configs: Properties,
    pub resolved: TopicConfig,
    /// Only ZooKeeper knows.
    pub marked_for_deletion: bool,
    pub partitions: Vec<PartitionMetadata>,
}

impl ClusterSnapshot {
    /// The leader, if it is alive. ZooKeeper still names a dead leader while there is no
    /// controller.
    pub fn live_leader(&self, partition: &PartitionMetadata) -> Option<BrokerId> {
        partition.leader.filter(|leader| self.brokers.contains_key(leader))
    }
}

impl Topic {
    fn new(name: TopicName, configs: Properties, partitions: Vec<PartitionMetadata>) -> Self {
        let resolved = TopicConfig::resolve(Settings::defaults(), &configs);
        Self { name, configs, resolved, marked_for_deletion: false, partitions }
    }

    /// Adds what the topic inherits from the brokers, which ZooKeeper does not know.
    pub fn inherit(&mut self, configs: Properties) {
        self.configs.extend(configs);
        self.resolved = TopicConfig::resolve(Settings::defaults(), &self.configs);
    }
}

impl TargetArgs {
    /// The value of `--zookeeper`.
    pub fn zookeeper(&self) -> Option<&str> {
        self.zookeeper.as_deref()
    }

    pub fn command_config(&self) -> Option<&Path> {
        self.command_config.as_deref()
    }

    /// The brokers, also when the tool was pointed at ZooKeeper.
    pub async fn brokers(&self, target: &Target) -> anyhow::Result<Option<Admin>> {
        match target {
            Target::Brokers(admin) => Ok(Some(admin.clone())),
            Target::Zookeeper(zookeeper) => {
                registered_brokers(zookeeper, self.command_config.as_deref()).await
            }
        }
    }

    pub async fn with<T>(
        &self,
        work: impl AsyncFnOnce(&Target) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        match (&self.bootstrap_server, &self.zookeeper) {
            (Some(bootstrap), _) => {
                let cluster = bootstrap.admin_cluster(self.command_config.as_deref())?;
                work(&Target::Brokers(Admin::new(cluster))).await
            }
            (None, Some(connect)) => {
                with_zookeeper(connect, async |zk| work(&Target::Zookeeper(zk.clone())).await).await
            }
            (None, None) => unreachable!("clap requires one of the two"),
        }
    }
}

/// Ends the session afterwards, or ZooKeeper would keep it until it times out.
pub async fn with_zookeeper<T>(
    connect: &str,
    work: impl AsyncFnOnce(&Zookeeper) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let zookeeper = Zookeeper::connect(tool_options(connect)?).await?;
    let outcome = work(&zookeeper).await;
    zookeeper.close().await;
    outcome
}

/// Creates the chroot if it is missing, for a change that may have to precede the first broker's
/// start, such as adding the brokers' own user. It says so, because the path may be mistyped.
pub async fn ensure_chroot(connect: &str) -> anyhow::Result<()> {
    let options = tool_options(connect)?;
    match Zookeeper::connect(options.clone()).await {
        Err(zurau_zk::Error::NoChroot(path)) => {
            Zookeeper::connect(Options { create_chroot: true, ..options }).await?.close().await;
            say_error!("Created the chroot {path}, which no broker has used yet.");
        }
        connected => connected?.close().await,
    }
    Ok(())
}

/// A client of the brokers that are registered, if any is, at whichever address answers.
pub async fn registered_brokers(
    zookeeper: &Zookeeper,
    command_config: Option<&Path>,
) -> anyhow::Result<Option<Admin>> {
    let endpoints = zookeeper.brokers().await?.into_iter().flat_map(|it| it.info.endpoints);
    let addresses = Bootstrap(endpoints.map(|endpoint| endpoint.address).collect());
    let cluster = addresses.admin_cluster(command_config)?;
    Ok((!addresses.0.is_empty()).then(|| Admin::new(cluster)))
}

impl Target {
    /// Sorted.
    pub async fn topic_names(&self) -> anyhow::Result<Vec<TopicName>> {
        Ok(match self {
            Self::Brokers(admin) => admin.metadata(Topics::All).await?.topics.into_keys().collect(),
            Self::Zookeeper(zookeeper) => zookeeper.topics().await?,
        })
    }

    /// Topics that do not exist are left out.
    pub async fn snapshot(&self, topics: &[TopicName]) -> anyhow::Result<ClusterSnapshot> {
        match self {
            Self::Brokers(admin) => snapshot_from_brokers(admin, topics).await,
            Self::Zookeeper(zookeeper) => snapshot_from_zookeeper(zookeeper, topics).await,
        }
    }

    /// Waits briefly until each topic has this many partitions with a leader, where 0 means
    /// deleted. The change is already stored, so a timeout or error here is not a failure.
    pub async fn await_propagation(&self, topics: &[TopicName], partitions: usize) {
        let wait = async {
            let mut backoff = Backoff::new(PROPAGATION_TIMEOUT);
            while matches!(self.lags(topics, partitions).await, Ok(true)) && backoff.pause().await {
            }
        };
        tokio::time::timeout(PROPAGATION_TIMEOUT, wait).await.ok();
    }

    async fn lags(&self, topics: &[TopicName], expected: usize) -> anyhow::Result<bool> {
        let lags = |partitions: &[PartitionMetadata]| {
            partitions.len() < expected
                || (expected == 0 && !partitions.is_empty())
                || partitions.last().is_some_and(|last| last.leader.is_none())
        };
        match self {
            Self::Brokers(admin) => {
                let brokers = admin.metadata(Topics::Named(&[])).await?.brokers.into_keys();
                let views =
                    join_all(brokers.map(|id| admin.metadata_at(id, Topics::Named(topics))));
                Ok(views.await.iter().flatten().any(|view| {
                    topics.iter().any(|topic| lags(view.partitions(topic).unwrap_or_default()))
                }))
            }
            Self::Zookeeper(zookeeper) => {
                let snapshot = snapshot_from_zookeeper(zookeeper, topics).await?;
                let pending = snapshot.topics.iter().any(|topic| lags(&topic.partitions));
                Ok(pending && snapshot.controller.is_some())
            }
        }
    }
}

/// Each topic's settings that do not have their default.
pub async fn effective_configs(
    admin: &Admin,
    topics: &[TopicName],
) -> anyhow::Result<BTreeMap<TopicName, Properties>> {
    let configs = admin.topic_configs(topics).await?.into_iter().map(|(topic, entries)| {
        let set = entries.into_iter().filter(|entry| entry.source != Source::Default);
        (topic, set.map(|entry| (entry.name, entry.value.unwrap_or_default())).collect())
    });
    Ok(configs.collect())
}

async fn snapshot_from_brokers(
    admin: &Admin,
    names: &[TopicName],
) -> anyhow::Result<ClusterSnapshot> {
    let metadata = admin.metadata(Topics::Named(names)).await?;
    for (topic, partitions) in &metadata.topics {
        if let &Err(code) = partitions {
            check_absence(topic, code)?;
        }
    }
    Ok(snapshot_of(metadata, effective_configs(admin, names).await?))
}

/// Topics that `configs` lacks get the defaults.
pub fn snapshot_of(
    metadata: Metadata,
    mut configs: BTreeMap<TopicName, Properties>,
) -> ClusterSnapshot {
    let topics = metadata.topics.into_iter().filter_map(|(name, partitions)| {
        let configs = configs.remove(&name).unwrap_or_default();
        Some(Topic::new(name, configs, partitions.ok()?))
    });
    let (controller, brokers) = (metadata.controller, metadata.brokers);
    ClusterSnapshot { controller, brokers, topics: topics.collect() }
}

async fn snapshot_from_zookeeper(
    zookeeper: &Zookeeper,
    names: &[TopicName],
) -> anyhow::Result<ClusterSnapshot> {
    let entities = names.iter().cloned().map(ConfigEntity::Topic).collect_vec();
    let (controller, brokers, assignments, mut configs, deletions) = tokio::try_join!(
        zookeeper.controller(),
        zookeeper.brokers(),
        zookeeper.assignments(names),
        zookeeper.configs(&entities),
        zookeeper.deletions(),
    )?;
    let partitions = assignments.iter().flat_map(|(topic, assignment)| {
        assignment.value.keys().map(|&partition| topic.partition(partition))
    });
    let mut states = zookeeper.partition_states(&partitions.collect_vec()).await?;

    let topics = assignments.into_iter().map(|(name, assignment)| {
        let partitions = assignment.value.into_iter().map(|(partition, assigned)| {
            let state = states.remove(&name.partition(partition)).map(|state| state.value);
            PartitionMetadata {
                partition,
                leader: state.as_ref().and_then(|state| state.leader),
                leader_epoch: state.as_ref().map(|state| state.leader_epoch),
                replicas: assigned.replicas,
                isr: state.map(|state| state.isr).unwrap_or_default(),
                offline_replicas: Vec::new(),
            }
        });
        let partitions = partitions.collect();
        let configs = configs.remove(&ConfigEntity::Topic(name.clone())).unwrap_or_default();
        let marked_for_deletion = deletions.binary_search(&name).is_ok();
        Topic { marked_for_deletion, ..Topic::new(name, configs, partitions) }
    });
    let brokers = brokers.into_iter().filter_map(|broker| {
        let address = broker.info.endpoints.into_iter().next()?.address;
        Some((broker.info.id, LiveBroker { address, rack: broker.info.rack }))
    });
    let controller = controller.map(|controller| controller.broker);
    Ok(ClusterSnapshot { controller, brokers: brokers.collect(), topics: topics.collect() })
}
