//! The tools that answer "why?", from everything that the cluster will tell.

mod connections;
pub mod explain;
mod lost_state;
pub mod status;
mod trouble;

use std::collections::BTreeMap;
use std::time::Duration;

use zurau_client::admin::{Admin, ConfigResource};
use zurau_client::cluster::Topics;
use zurau_wire::config::{Properties, keys};
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_wire::security::zookeeper::tool_options;
use zurau_zk::Zookeeper;

use self::connections::Membership;
use super::target::{Survey, Target, effective_configs};

/// These tools are run when something is broken, so they wait only this long for any one detail.
const DETAIL_TIMEOUT: Duration = Duration::from_secs(3);

/// The cluster from both sides: the one that the user named, and the other if it can be reached.
struct Inspection {
    survey: Survey,
    admin: Option<Admin>,
    /// The replicas that each moving partition is gaining.
    moves: BTreeMap<TopicPartition, Vec<BrokerId>>,
    /// The settings of the controller, if it answers.
    settings: Properties,
    membership: Membership,
}

/// What can be had in good time.
async fn detail<T, E>(asking: impl Future<Output = Result<T, E>>) -> Option<T> {
    tokio::time::timeout(DETAIL_TIMEOUT, asking).await.ok()?.ok()
}

impl Inspection {
    async fn of(
        target: &Target,
        admin: Option<Admin>,
        topics: &[TopicName],
    ) -> anyhow::Result<Self> {
        let survey = target.survey(topics).await?;
        let (moves, settings, membership) = Default::default();
        let mut inspection = Self { survey, admin: None, moves, settings, membership };
        let Some(admin) = admin else { return Ok(inspection) };

        let inherited = async {
            let Target::Zookeeper(_) = target else { return None };
            detail(effective_configs(&admin, topics)).await
        };
        // ZooKeeper does not record which replicas are on a failed disk, but the brokers know.
        let metadata = async {
            let Target::Zookeeper(_) = target else { return None };
            detail(async {
                admin.metadata_at(admin.cluster().controller().await?, Topics::Named(topics)).await
            })
            .await
        };
        let (moves, settings, inherited, metadata) = tokio::join!(
            detail(admin.reassignments()),
            detail(broker_settings(&admin)),
            inherited,
            metadata
        );
        let mut inherited = inherited.unwrap_or_default();
        for topic in &mut inspection.survey.topics {
            let configs = inherited.remove(&topic.name);
            topic.inherit(configs.unwrap_or_default());
            for partition in &mut topic.partitions {
                let id = topic.name.partition(partition.partition);
                if let Some(told) = metadata.as_ref().and_then(|it| it.partition(&id).ok()) {
                    partition.offline_replicas.clone_from(&told.offline_replicas);
                }
            }
        }
        inspection.moves = moves.unwrap_or_default();
        inspection.settings = settings.unwrap_or_default();
        inspection.admin = Some(admin);
        let membership = inspection.ask_zookeeper(target, Membership::read).await;
        inspection.membership = membership.unwrap_or_default();
        Ok(inspection)
    }

    /// Reads something that only ZooKeeper has. Given brokers, it tries their `zookeeper.connect`,
    /// which from here may lead nowhere, or to another cluster.
    async fn ask_zookeeper<T>(
        &self,
        target: &Target,
        read: impl AsyncFnOnce(&Zookeeper) -> zurau_zk::Result<T>,
    ) -> Option<T> {
        let admin = match target {
            Target::Zookeeper(zookeeper) => return detail(read(zookeeper)).await,
            Target::Brokers(admin) => admin,
        };
        let cluster_id = detail(admin.metadata(Topics::Named(&[]))).await?.cluster_id;
        let connect = self.settings.get(keys::ZOOKEEPER_CONNECT.name)?;
        let zookeeper = detail(Zookeeper::connect(tool_options(connect).ok()?)).await?;
        let is_ours = detail(zookeeper.cluster_id()).await == Some(cluster_id);
        let found = if is_ours { detail(read(&zookeeper)).await } else { None };
        zookeeper.close().await;
        found
    }
}

async fn broker_settings(admin: &Admin) -> anyhow::Result<Properties> {
    let controller = admin.cluster().controller().await?;
    let entries = admin.config(&ConfigResource::Broker(Some(controller))).await?;
    Ok(entries.into_iter().filter_map(|entry| Some((entry.name, entry.value?))).collect())
}
