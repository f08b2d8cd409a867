//! Settles which cluster this broker belongs to, and under which id.

use anyhow::bail;
use zurau_storage::{Identity, LogDirs};
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::BrokerId;
use zurau_zk::Zookeeper;

/// Reconciles the settings, `meta.properties` and ZooKeeper. On a mismatch nothing is changed.
pub async fn establish(
    settings: &Settings,
    dirs: &LogDirs,
    zookeeper: &Zookeeper,
) -> anyhow::Result<(BrokerId, String)> {
    let configured = BrokerId::known(settings.get(keys::BROKER_ID));
    let stored = dirs.identity();
    let found = zookeeper.cluster_id().await?;
    if let Some(stored) = stored {
        check(stored, configured, found.clone(), settings)?;
    }
    let checkpoint = stored.and_then(|it| dirs.zookeeper_checkpoint(it.cluster_id.as_ref()?));
    let checkpoint = checkpoint.filter(|it| stored.is_some_and(|ours| ours.broker_id == it.broker));
    if let Some(checkpoint) = checkpoint.clone()
        && zookeeper.continue_from(checkpoint).await?
    {
        dirs.put_in_doubt()?;
    }
    zookeeper.create_layout().await?;
    let cluster_id = match found {
        Some(found) => found,
        None => zookeeper.create_cluster_id().await?,
    };
    let id = match configured.or(stored.map(|stored| stored.broker_id)) {
        Some(id) => id,
        None if settings.get(keys::BROKER_ID_GENERATION_ENABLE) => {
            zookeeper.generate_broker_id(settings.get(keys::RESERVED_BROKER_MAX_ID)).await?
        }
        None => bail!("Set broker.id, or set broker.id.generation.enable to true."),
    };
    if checkpoint.is_none() {
        zookeeper.start_history(id, cluster_id.clone()).await?;
    }
    Ok((id, cluster_id))
}

pub fn check(
    stored: &Identity,
    configured: Option<BrokerId>,
    cluster_id: Option<String>,
    settings: &Settings,
) -> anyhow::Result<()> {
    let (file, owner) = (stored.file.display(), stored.broker_id);
    if let Some(id) = configured.filter(|id| *id != owner) {
        bail!(
            "broker.id is {id}, but {file} belongs to broker {owner}: \
             set broker.id to {owner}, or give this broker other log.dirs."
        );
    }
    if let Some(ours) = stored.cluster_id.as_ref().filter(|_| stored.cluster_id != cluster_id) {
        let theirs = cluster_id.map_or("no cluster".to_owned(), |id| format!("cluster {id}"));
        bail!(
            "{file} belongs to cluster {ours}, but ZooKeeper at {} holds {theirs}: \
             correct zookeeper.connect, restore ZooKeeper's data (`zurau metadata --restore`), or \
             start with empty log.dirs.",
            settings.get(keys::ZOOKEEPER_CONNECT)
        );
    }
    Ok(())
}
