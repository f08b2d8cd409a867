//! Detects that ZooKeeper holds another cluster, or has been restored from an older backup.
//!
//! The server's own zxid cannot show a rollback, because it rises again with every session and
//! jumps at every election of the ensemble. So each broker rewrites a znode of its own,
//! `/zurau/checkpoints/ID`, whenever it acts on a change, and remembers the zxid of that write. No
//! other process writes the znode: if it is older than remembered, ZooKeeper has lost writes.
//!
//! Every connection is checked before any request uses it. One that fails the check is treated like
//! no connection at all, so the broker keeps its logs, ACLs and credentials as they are.

use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify, watch};
use zookeeper_client::{Client, CreateMode, Stat};

use crate::cluster::ClusterId;
use crate::protection::access_list;
use crate::read::{if_present, parse_json};
use crate::write::{Operation, to_json};
use crate::{BrokerId, Error, Options, Result, ZkVersion, Zookeeper, Zxid, paths};

/// The latest state of ZooKeeper that a broker is known to have acted on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub broker: BrokerId,
    pub cluster_id: String,
    pub zxid: Zxid,
    /// By ZooKeeper's clock.
    pub time_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error(
        "ZooKeeper at {connect} holds {}, but broker {broker} belongs to cluster {ours}, so the \
         broker ignores it and changes nothing. Correct zookeeper.connect, or restore \
         ZooKeeper's data; to begin a new cluster, start the brokers with empty log.dirs.",
        found.as_ref().map_or("no cluster".to_owned(), |id| format!("cluster {id}"))
    )]
    OtherCluster { connect: String, broker: BrokerId, ours: String, found: Option<String> },
    #[error(
        "ZooKeeper at {connect} has gone back to a state from before zxid {:#x}, which broker \
         {broker} has seen, so the broker ignores it and changes nothing. Restore ZooKeeper's \
         latest data; or go on from this state with `zurau metadata --zookeeper {connect} \
         --accept-rollback`, and start the brokers again.",
        seen.0
    )]
    RolledBack { connect: String, broker: BrokerId, seen: Zxid, is_accepted: bool },
}

/// What a broker leaves in a ZooKeeper that it refuses to use, for `zurau status` to show.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MismatchReport {
    /// The id of the cluster that the broker belongs to.
    pub cluster_id: String,
    pub message: String,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    /// `None` for a tool, which remembers nothing and so accepts any ZooKeeper.
    latest: watch::Sender<Option<Checkpoint>>,
    /// The version of the checkpoint's znode, if known. Locked while that is written.
    version: Mutex<Option<ZkVersion>>,
    requested: Notify,
    mismatch: watch::Sender<Option<Mismatch>>,
}

impl History {
    /// Fails as [`Error::Mismatch`], and reports that, if the server lacks the latest checkpoint.
    pub async fn check(&self, client: &Client, options: &Options) -> Result<()> {
        let Some(latest) = self.latest.borrow().clone() else { return Ok(()) };
        let found = compare(&latest, client, options).await?;
        let earlier = self.mismatch.send_replace(found.clone());
        let Some(mismatch) = found else {
            if earlier.is_some() {
                if_present(client.delete(&paths::mismatch(latest.broker), None).await)?;
            }
            return Ok(());
        };
        if !mismatch.is_accepted() {
            if earlier.as_ref() != Some(&mismatch) {
                tracing::error!("{mismatch}");
            }
            report(&latest, &mismatch, client, options).await;
        }
        Err(Error::Mismatch(mismatch))
    }
}

impl Mismatch {
    fn is_accepted(&self) -> bool {
        matches!(self, Self::RolledBack { is_accepted: true, .. })
    }
}

async fn compare(
    ours: &Checkpoint,
    client: &Client,
    options: &Options,
) -> Result<Option<Mismatch>> {
    let (connect, broker) = (options.connect.clone(), ours.broker);
    // The server may lag behind the one that took the checkpoint. Requests are served in order.
    let path = paths::checkpoint(broker);
    let (_, cluster, checkpoint, accepted) = tokio::try_join!(
        client.sync("/"),
        async { if_present(client.get_data(paths::CLUSTER_ID).await) },
        async { client.check_stat(&path).await },
        async { client.check_stat(paths::ROLLBACK_ACCEPTED).await },
    )?;
    let found = cluster.and_then(|(data, _)| parse_json::<ClusterId>("", &data).ok());
    let found = found.map(|cluster| cluster.id);
    if found.as_ref() != Some(&ours.cluster_id) {
        let ours = ours.cluster_id.clone();
        return Ok(Some(Mismatch::OtherCluster { connect, broker, ours, found }));
    }
    if checkpoint.is_some_and(|stat| stat.mzxid >= ours.zxid.0) {
        return Ok(None);
    }
    // A backup may contain the acceptance of an earlier rollback, which says nothing of this one.
    let is_accepted = accepted.is_some_and(|stat| stat.mtime > ours.time_ms);
    Ok(Some(Mismatch::RolledBack { connect, broker, seen: ours.zxid, is_accepted }))
}

/// Writes a [`MismatchReport`]. Errors are ignored, because another cluster's ZooKeeper may well
/// forbid the write.
async fn report(ours: &Checkpoint, mismatch: &Mismatch, client: &Client, options: &Options) {
    let report =
        MismatchReport { cluster_id: ours.cluster_id.clone(), message: mismatch.to_string() };
    let path = paths::mismatch(ours.broker);
    let mode = CreateMode::Persistent.with_acls(access_list(options.login.as_ref(), &path));
    if client.mkdir(paths::MISMATCHES, &mode).await.is_ok() {
        let _ = client.create(&path, &to_json(&report), &mode).await;
    }
}

impl Zookeeper {
    /// Makes sure that ZooKeeper holds what the broker saw before it stopped, unless an operator
    /// has accepted the loss. From then on every connection is checked in the same way.
    ///
    /// Returns whether a rollback or a restore was accepted since then. If so, ZooKeeper's ISRs may
    /// be older than the logs, and do not show which replicas hold every committed record.
    pub async fn continue_from(&self, stored: Checkpoint) -> Result<bool> {
        let client = self.client().await?;
        let mismatch = compare(&stored, &client, &self.options).await?;
        let has_lost_data = mismatch.is_some();
        if let Some(mismatch) = mismatch {
            if !mismatch.is_accepted() {
                report(&stored, &mismatch, &client, &self.options).await;
                return Err(Error::Mismatch(mismatch));
            }
            // These orphan znodes describe the logs at the time of the backup, not those on disk
            // now.
            let noted = self.orphans(stored.broker).await?.into_iter();
            self.forget_orphans(&Vec::from_iter(noted.map(|id| (stored.broker, id)))).await?;
        }
        self.start_history(stored.broker, stored.cluster_id).await?;
        Ok(has_lost_data)
    }

    /// As [`Self::continue_from`], for a broker that remembers nothing.
    pub async fn start_history(&self, broker: BrokerId, cluster_id: String) -> Result<()> {
        let stat = self.write_checkpoint(broker, &mut None).await?;
        let first = Checkpoint { broker, cluster_id, zxid: Zxid(stat.mzxid), time_ms: stat.mtime };
        self.shared.history.latest.send_replace(Some(first));
        self.delete_each(vec![paths::mismatch(broker)]).await
    }

    /// Makes sure that the broker will notice if ZooKeeper ever loses a write made so far. Like
    /// [`Self::catch_up`], it makes later reads see those writes.
    pub async fn checkpoint(&self) -> Result<()> {
        let history = &self.shared.history;
        let Some(latest) = history.latest.borrow().clone() else { return Ok(()) };
        let mut version = history.version.lock().await;
        let stat = self.unfenced().write_checkpoint(latest.broker, &mut version).await?;
        let (zxid, time_ms) = (Zxid(stat.mzxid), stat.mtime);
        history.latest.send_replace(Some(Checkpoint { zxid, time_ms, ..latest }));
        Ok(())
    }

    /// The write is conditional, because one that the library has queued may reach a server that
    /// has not been checked yet, and must not hide that server's rollback.
    async fn write_checkpoint(
        &self,
        broker: BrokerId,
        version: &mut Option<ZkVersion>,
    ) -> Result<Stat> {
        let path = paths::checkpoint(broker);
        loop {
            let expected = match version.take() {
                Some(known) => known,
                None => {
                    self.ensure(&[&path]).await?;
                    ZkVersion(self.get(&path).await?.map_or(0, |(_, stat)| stat.version))
                }
            };
            let set = Operation::set(&path, Vec::new(), Some(expected));
            if let Ok(Some(stat)) = self.transact(&[set]).await? {
                *version = Some(ZkVersion(stat.version));
                return Ok(stat);
            }
        }
    }

    /// Asks for a checkpoint without waiting for it. See [`Self::checkpoint_requested`].
    pub fn request_checkpoint(&self) {
        self.shared.history.requested.notify_one();
    }

    pub async fn checkpoint_requested(&self) {
        self.shared.history.requested.notified().await;
    }

    /// Yields each checkpoint, for the broker to store on disk.
    pub fn checkpoints(&self) -> watch::Receiver<Option<Checkpoint>> {
        self.shared.history.latest.subscribe()
    }

    /// Why ZooKeeper is not being used, if it answers but holds the wrong data.
    pub fn mismatch(&self) -> Option<Mismatch> {
        self.shared.history.mismatch.borrow().clone()
    }

    /// Completes when ZooKeeper has gone back in time and an operator has accepted that.
    pub async fn rollback_accepted(&self) {
        let mut mismatch = self.shared.history.mismatch.subscribe();
        // The sender lives as long as `self`, so the wait cannot fail.
        let _ = mismatch.wait_for(|it| it.as_ref().is_some_and(Mismatch::is_accepted)).await;
    }

    /// What brokers have said on refusing this ZooKeeper.
    pub async fn mismatch_reports(&self) -> Result<Vec<(BrokerId, MismatchReport)>> {
        let brokers: Vec<BrokerId> = self.list_as(paths::MISMATCHES).await?;
        self.get_each(&brokers, |&id| paths::mismatch(id), |path, data, _| parse_json(path, data))
            .await
    }

    /// Lets the brokers start on this state though they have seen a later one.
    pub async fn accept_rollback(&self) -> Result<()> {
        // A replica that was to be deleted then may have become the only copy since.
        let orphans = self.all_orphans().await?.into_iter();
        self.forget_orphans(&Vec::from_iter(orphans.map(|it| (it.broker, it.partition)))).await?;
        self.ensure(&[paths::ROLLBACK_ACCEPTED]).await?;
        self.transact(&[Operation::set(paths::ROLLBACK_ACCEPTED, Vec::new(), None)]).await??;
        let brokers: Vec<BrokerId> = self.list_as(paths::MISMATCHES).await?;
        self.delete_each(brokers.into_iter().map(paths::mismatch).collect()).await
    }
}
