//! Detects that ZooKeeper holds another cluster, or has been restored from an older backup.
//!
//! The server's own zxid cannot show a rollback, because it rises again with every session and
//! jumps at every election of the ensemble. So each broker rewrites a znode of its own,
//! `/zurau/checkpoints/ID`, whenever it acts on a change, and remembers the zxid of that write. No
//! other process writes the znode: if it is older than remembered, ZooKeeper has lost writes.
//!
//! An operator's recovery (`restore.rs`) raises the count in `/zurau/rollback_accepted`. A broker
//! that remembers a lower count takes the new state up through a start, and one that remembers a
//! higher count has met another rollback.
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
use crate::{
    BrokerId, CopyPosition, Error, Options, Result, ZkVersion, Zookeeper, Zxid, paths,
    retry_until_closed,
};

/// The latest state of ZooKeeper that a broker is known to have acted on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub broker: BrokerId,
    pub cluster_id: String,
    pub zxid: Zxid,
    /// By ZooKeeper's clock.
    pub time_ms: i64,
    /// How many rollbacks and restores the cluster had been through.
    #[serde(default)]
    pub recoveries: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error(
        "ZooKeeper at {connect} holds {}, but broker {broker} belongs to cluster {ours}, so the \
         broker ignores it and changes nothing. Correct zookeeper.connect, or rebuild lost \
         data with `zurau metadata --zookeeper {connect} --restore LOG_DIR...`; to begin a new \
         cluster, start the brokers with empty log.dirs.",
        found.as_ref().map_or("no cluster".to_owned(), |id| format!("cluster {id}"))
    )]
    OtherCluster { connect: String, broker: BrokerId, ours: String, found: Option<String> },
    #[error(
        "ZooKeeper at {connect} has gone back to a state from before zxid {:#x}, which broker \
         {broker} has seen, so the broker ignores it and changes nothing. Rebuild the latest \
         state with `zurau metadata --zookeeper {connect} --restore LOG_DIR...`, or go on from \
         this one with `--accept-rollback`.",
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
    #[serde(default)]
    pub recoveries: i32,
    /// How new the copy of the znodes in its log directories is, if the broker is running.
    pub copy: Option<CopyPosition>,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    /// `None` for a tool, which remembers nothing and so accepts any ZooKeeper.
    latest: watch::Sender<Option<Checkpoint>>,
    /// The version of the checkpoint's znode, if known. Locked while that is written.
    version: Mutex<Option<ZkVersion>>,
    requested: Notify,
    copy: watch::Sender<Option<CopyPosition>>,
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
            let copy = *self.copy.borrow();
            report(&latest, copy, &mismatch, client, options).await;
        }
        Err(Error::Mismatch(mismatch))
    }

    /// Takes note that the broker has stored a copy of the znodes.
    pub fn note_copy(&self, position: CopyPosition) {
        self.copy.send_replace(Some(position));
    }
}

impl Mismatch {
    fn is_accepted(&self) -> bool {
        matches!(self, Self::RolledBack { is_accepted: true, .. })
    }
}

/// Reads the data of `/zurau/rollback_accepted`, which is empty if there is no such znode.
pub(crate) fn decode_recoveries(data: &[u8]) -> i32 {
    parse_json("", data).unwrap_or_default()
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
        async { if_present(client.get_data(paths::ROLLBACK_ACCEPTED).await) },
    )?;
    let found = cluster.and_then(|(data, _)| parse_json::<ClusterId>("", &data).ok());
    let found = found.map(|cluster| cluster.id);
    if found.as_ref() != Some(&ours.cluster_id) {
        let ours = ours.cluster_id.clone();
        return Ok(Some(Mismatch::OtherCluster { connect, broker, ours, found }));
    }
    let recoveries = accepted.map_or(0, |(data, _)| decode_recoveries(&data));
    if recoveries == ours.recoveries && checkpoint.is_some_and(|stat| stat.mzxid >= ours.zxid.0) {
        return Ok(None);
    }
    let is_accepted = recoveries > ours.recoveries;
    Ok(Some(Mismatch::RolledBack { connect, broker, seen: ours.zxid, is_accepted }))
}

/// Writes a [`MismatchReport`]. Errors are ignored, because another cluster's ZooKeeper may well
/// forbid the write.
async fn report(
    ours: &Checkpoint,
    copy: Option<CopyPosition>,
    mismatch: &Mismatch,
    client: &Client,
    options: &Options,
) {
    let (cluster_id, recoveries) = (ours.cluster_id.clone(), ours.recoveries);
    let report = MismatchReport { cluster_id, message: mismatch.to_string(), recoveries, copy };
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
        if compare(&stored, &self.client().await?, &self.options).await?.is_none() {
            // A broker writes a checkpoint before it registers, and this one serves until then.
            return self.adopt(stored).await.map(|()| false);
        }
        // The count is read first, so that no recovery is counted without having been noticed.
        let (recoveries, client) = (self.recoveries().await?, self.client().await?);
        let mismatch = compare(&stored, &client, &self.options).await?;
        let has_lost_data = mismatch.is_some();
        if let Some(mismatch) = mismatch {
            if !mismatch.is_accepted() {
                report(&stored, None, &mismatch, &client, &self.options).await;
                return Err(Error::Mismatch(mismatch));
            }
            // These orphan znodes describe the logs at the time of the backup, not those on disk
            // now.
            let noted = self.orphans(stored.broker).await?.into_iter();
            self.forget_orphans(&Vec::from_iter(noted.map(|id| (stored.broker, id)))).await?;
        }
        self.write_first_checkpoint(stored.broker, stored.cluster_id, recoveries).await?;
        Ok(has_lost_data)
    }

    /// As [`Self::continue_from`], for a broker that remembers nothing.
    pub async fn start_history(&self, broker: BrokerId, cluster_id: String) -> Result<()> {
        self.write_first_checkpoint(broker, cluster_id, self.recoveries().await?).await
    }

    async fn recoveries(&self) -> Result<i32> {
        self.catch_up().await?;
        let znode = self.get(paths::ROLLBACK_ACCEPTED).await?;
        Ok(znode.map_or(0, |(data, _)| decode_recoveries(&data)))
    }

    async fn write_first_checkpoint(
        &self,
        broker: BrokerId,
        cluster_id: String,
        recoveries: i32,
    ) -> Result<()> {
        let stat = self.write_checkpoint(broker, &mut None).await?;
        let (zxid, time_ms) = (Zxid(stat.mzxid), stat.mtime);
        self.adopt(Checkpoint { broker, cluster_id, zxid, time_ms, recoveries }).await
    }

    /// Checks every later connection against `first`, and withdraws the broker's report.
    async fn adopt(&self, first: Checkpoint) -> Result<()> {
        let report = paths::mismatch(first.broker);
        self.shared.history.latest.send_replace(Some(first));
        // Even a write that fails makes ZooKeeper sync its log.
        let reported = self.get(&report).await?;
        self.delete_each(Vec::from_iter(reported.map(|_| report))).await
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
                None => match self.get(&path).await? {
                    Some((_, stat)) => ZkVersion(stat.version),
                    None => self.ensure(&[&path]).await.map(|()| ZkVersion(0))?,
                },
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

    /// As [`Self::request_checkpoint`], unless the latest checkpoint covers this write.
    pub(crate) fn request_checkpoint_through(&self, write: Zxid) {
        if self.shared.history.latest.borrow().as_ref().is_some_and(|it| it.zxid < write) {
            self.request_checkpoint();
        }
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

    /// Completes when an operator has accepted a rollback or made a restore.
    pub async fn rollback_accepted(&self) {
        let history = &self.shared.history;
        let known = history.latest.borrow().as_ref().map_or(0, |it| it.recoveries);
        // A broker that acted on none of the lost writes has not noticed the rollback, and still
        // has a session. Its replicas may have fallen behind all the same.
        let counted = retry_until_closed("watch for an accepted rollback", || async {
            loop {
                let session = self.session().await?;
                let watch = session.watch_znode(paths::ROLLBACK_ACCEPTED).await?;
                if session.recoveries().await? > known {
                    return Ok(());
                }
                watch.fired().await;
            }
        });
        let mut mismatch = history.mismatch.subscribe();
        tokio::select! {
            Some(()) = counted => {}
            // The sender lives as long as `self`, so the wait cannot fail.
            _ = mismatch.wait_for(|it| it.as_ref().is_some_and(Mismatch::is_accepted)) => {}
        }
    }

    /// What brokers have said on refusing this ZooKeeper.
    pub async fn mismatch_reports(&self) -> Result<Vec<(BrokerId, MismatchReport)>> {
        let brokers: Vec<BrokerId> = self.list_as(paths::MISMATCHES).await?;
        self.get_each(&brokers, |&id| paths::mismatch(id), |path, data, _| parse_json(path, data))
            .await
    }
}
