//! The two recoveries from a loss of ZooKeeper's data: going on from the older state that it holds,
//! and rebuilding it from a copy.
//!
//! Both write what `advance.rs` decides, and end with one multi that counts the recovery in
//! `/zurau/rollback_accepted`. Brokers keep away until then, so either can be run again if it is
//! interrupted.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use zookeeper_client::Error as ClientError;

use crate::advance::{Advance, Cancelled};
use crate::copy::{ANNOUNCED, SEQUENCES, WATCHED, is_copied, is_of_partition};
use crate::protection::AccessEntry;
use crate::write::{Operation, to_json};
use crate::{
    BrokerId, Error, LeaderEpoch, MismatchReport, Result, TopicPartition, ZkVersion, ZnodeCopy,
    Zookeeper, paths,
};

/// Requests to the controller that an old state may hold.
const REQUESTS: [&str; 2] = [paths::REASSIGNMENTS, paths::PREFERRED_ELECTIONS];
/// How many steps of a counter are held in memory at once.
const STEPS_AT_ONCE: usize = 10_000;

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error(transparent)]
    Zookeeper(#[from] Error),
    #[error("This ZooKeeper holds no cluster; check the address and the chroot, or use --restore")]
    NoCluster,
    #[error(
        "No broker has found this ZooKeeper rolled back, so nothing was changed; start a broker \
         first"
    )]
    NotRolledBack,
    #[error("The copy has no cluster id, so nothing was changed; give another")]
    NoClusterInCopy,
    #[error(
        "This ZooKeeper holds {found}, but the copy is of cluster {ours}, so nothing was changed; \
         check the address and the chroot"
    )]
    OtherCluster { ours: String, found: String },
    #[error(
        "This ZooKeeper holds changes that are newer than the copy, so nothing was changed; give a \
         newer copy, or use --accept-rollback, or restore to an empty ZooKeeper"
    )]
    NewerZookeeper,
    #[error(
        "Broker {0} holds a newer copy, so nothing was changed; give its log directory too, or to \
         do without its changes, stop it and delete the znode /zurau/mismatches/{0}"
    )]
    NewerCopy(BrokerId),
    #[error(
        "Broker {0} is registered in this ZooKeeper, so nothing was changed; stop it, or if it has \
         left, wait until its session has expired"
    )]
    InUse(BrokerId),
}

impl Zookeeper {
    /// Lets the brokers go on from this state though they have seen a later one.
    pub async fn accept_rollback(&self) -> Result<Cancelled, RecoveryError> {
        let state = self.read_copy().await?;
        let reports = self.reports_of(&state.cluster_id().ok_or(RecoveryError::NoCluster)?).await?;
        if reports.is_empty() {
            return Err(RecoveryError::NotRolledBack);
        }
        let recoveries = next_recovery(&state, &reports);
        let Advance { mut writes, sequence_margin, cancelled } =
            state.advance(recoveries, &HashMap::new())?;

        // A replica that was to be deleted then may have become the only copy since.
        let orphans = self.all_orphans().await?.into_iter();
        self.forget_orphans(&Vec::from_iter(orphans.map(|it| (it.broker, it.partition)))).await?;
        self.unmark_for_deletion(&cancelled.deletions).await?;
        self.delete_each(REQUESTS.map(str::to_owned).into()).await?;
        self.advance_sequences(&state, |_| sequence_margin).await?;

        let is_new = |path: &str| !state.znodes.contains_key(path);
        let new = writes.keys().filter(|path| is_new(path));
        let folders = new.flat_map(|path| paths::with_ancestors(paths::parent(path)));
        let folders: BTreeSet<&str> = folders.filter(|it| !it.is_empty() && is_new(it)).collect();
        self.create_missing(folders.into_iter().map(str::to_owned).collect()).await?;
        let write = |(path, data): (String, Vec<u8>)| match is_new(&path) {
            true => Operation::create(path, data),
            false => Operation::set(path, data, None),
        };
        let count = (paths::ROLLBACK_ACCEPTED.to_owned(), to_json(&recoveries));
        let last = writes.remove_entry(paths::CONTROLLER_EPOCH).into_iter().chain([count]);
        let last = Vec::from_iter(last.map(write));
        let writes = Vec::from_iter(writes.into_iter().map(|it| vec![write(it)]));
        for result in self.transact_each(&writes).await? {
            result.map_err(Error::from)?;
        }
        self.transact(&last).await?.map_err(Error::from)?;
        // The new epoch has fenced the controller, but Kafka's resigns only when this znode goes.
        self.delete_each(vec![paths::CONTROLLER.to_owned()]).await?;
        self.forget_mismatches().await?;
        Ok(cancelled)
    }

    /// Replaces the cluster's znodes, if it has any, with those of a copy. `log_epochs` has the
    /// latest leader epochs that are known from logs.
    pub async fn restore(
        &self,
        copy: &ZnodeCopy,
        log_epochs: &HashMap<TopicPartition, LeaderEpoch>,
    ) -> Result<Cancelled, RecoveryError> {
        let cluster_id = copy.cluster_id().ok_or(RecoveryError::NoClusterInCopy)?;
        let (state, reports) = (self.read_copy().await?, self.reports_of(&cluster_id).await?);
        let interrupted = self.get_json::<String>(paths::RESTORING).await?;
        let (interrupted, marker_version) = interrupted.map(|it| (it.value, it.version)).unzip();
        check_target(copy, &cluster_id, &state, interrupted, &reports)?;
        if let Some(&broker) = self.list_as(paths::BROKERS).await?.first() {
            return Err(RecoveryError::InUse(broker));
        }
        let recoveries = next_recovery(copy, &reports);
        let Advance { writes, sequence_margin, cancelled } =
            copy.advance(recoveries, log_epochs)?;
        let (folders, trees): (Vec<_>, Vec<_>) =
            copy.rebuilt(writes).into_iter().partition(|(path, _)| is_above_trees(path));
        self.check_access(copy).await?;

        // Without a cluster id no broker uses the znodes. The marker says whose they are meanwhile,
        // and its version lets only the last of several restores that run at once finish.
        self.ensure(&[paths::parent(paths::RESTORING)]).await?;
        let mut begin =
            vec![Operation::replace(paths::RESTORING, to_json(&cluster_id), marker_version)];
        begin.extend(state.cluster_id().map(|_| Operation::delete(paths::CLUSTER_ID, None)));
        self.transact(&begin).await?.map_err(Error::from)?;
        self.clear().await?;
        // The root of an ensemble is not the cluster's own, but a chroot is.
        if !self.options.chroot().is_empty() {
            self.set_access("/", copy.access("/")).await?;
        }
        self.create_as_copied(copy, folders).await?;
        self.create_as_copied(copy, trees).await?;
        self.advance_sequences(copy, |copied| copied + sequence_margin).await?;

        let create = |path, data| Operation::create(path, data).with_access(copy.access(path));
        let finish = [
            Operation::delete(
                paths::RESTORING,
                Some(marker_version.map_or(ZkVersion(0), ZkVersion::next)),
            ),
            create(paths::CLUSTER_ID, copy.data(paths::CLUSTER_ID).to_vec()),
            Operation::set(paths::INCARNATIONS, to_json(&copy.origin().time_ms), None),
            create(paths::ROLLBACK_ACCEPTED, to_json(&recoveries)),
        ];
        if let Err(conflict) = self.transact(&finish).await?
            && !(conflict.after_retry && self.cluster_id().await? == Some(cluster_id))
        {
            return Err(Error::from(conflict).into());
        }
        self.forget_mismatches().await?;
        Ok(cancelled)
    }

    async fn reports_of(&self, cluster_id: &str) -> Result<Vec<(BrokerId, MismatchReport)>> {
        let mut reports = self.mismatch_reports().await?;
        reports.retain(|(_, report)| report.cluster_id == cluster_id);
        Ok(reports)
    }

    async fn forget_mismatches(&self) -> Result<()> {
        let brokers: Vec<BrokerId> = self.list_as(paths::MISMATCHES).await?;
        self.delete_each(brokers.into_iter().map(paths::mismatch).collect()).await
    }

    /// Fails, leaving nothing behind, unless this session may fill folders with the copy's lists.
    async fn check_access(&self, copy: &ZnodeCopy) -> Result<()> {
        let folders = copy.znodes.iter().filter(|(path, it)| it.next_child > 0 && *path != "/");
        let (folder, child) = ("/zurau-probe", "/zurau-probe/child");
        for access in BTreeSet::from_iter(folders.map(|(path, _)| copy.access(path))) {
            let create = |path| Operation::create(path, Vec::new()).with_access(access);
            let delete = |path| Operation::delete(path, None);
            self.transact(&[create(folder), create(child), delete(child), delete(folder)])
                .await??;
        }
        Ok(())
    }

    /// Deletes what ZooKeeper holds of the cluster, but for the brokers' reports and the marker.
    async fn clear(&self) -> Result<()> {
        let own = self.list(paths::ZURAU).await?.unwrap_or_default();
        let mut roots = BTreeSet::from_iter(own.iter().map(|it| format!("{}/{it}", paths::ZURAU)));
        roots.retain(|path| path != paths::MISMATCHES && path != paths::RESTORING);
        let transient = [paths::CONTROLLER, paths::ISR_CHANGES, paths::LOG_DIR_EVENTS];
        let kafkas = [&ANNOUNCED[..], &WATCHED, &SEQUENCES, &REQUESTS, &transient].concat();
        roots.extend(kafkas.into_iter().map(str::to_owned));
        let levels = self.walk(Vec::from_iter(roots)).await?;
        self.delete_each(levels.into_iter().rev().flatten().collect()).await
    }

    /// Creates znodes, parents first. One that exists, such as a folder, gets the copy's list.
    async fn create_as_copied(
        &self,
        copy: &ZnodeCopy,
        znodes: Vec<(String, Vec<u8>)>,
    ) -> Result<()> {
        let creations = znodes.into_iter().map(|(path, data)| {
            let access = copy.access(&path);
            vec![Operation::create(path, data).with_access(access)]
        });
        for result in self.transact_each(&Vec::from_iter(creations)).await? {
            match result {
                Err(it)
                    if it.cause == ClientError::NodeExists
                        && (it.after_retry || is_above_trees(&it.path)) =>
                {
                    self.set_access(&it.path, copy.access(&it.path)).await?;
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// Raises the counters that ZooKeeper itself keeps, each by `steps` of its value in the copy.
    /// A Java broker ignores a notification whose number it has seen before.
    async fn advance_sequences(
        &self,
        copy: &ZnodeCopy,
        steps: impl Fn(usize) -> usize,
    ) -> Result<()> {
        for path in SEQUENCES.into_iter().chain([paths::BROKER_SEQUENCE]) {
            let Some(znode) = copy.znodes.get(path) else { continue };
            let is_version = path == paths::BROKER_SEQUENCE;
            let child = format!("{path}/skipped");
            let step = || match is_version {
                true => vec![Operation::set(path, Vec::new(), None)],
                false => {
                    vec![Operation::create(&child, Vec::new()), Operation::delete(&child, None)]
                }
            };
            let copied = if is_version { znode.version } else { znode.next_child };
            let total = steps(copied.try_into().unwrap_or_default());
            for done in (0..total).step_by(STEPS_AT_ONCE) {
                let transactions =
                    std::iter::repeat_with(step).take(STEPS_AT_ONCE.min(total - done));
                let results = self.transact_each(&Vec::from_iter(transactions)).await?;
                results.into_iter().try_for_each(|result| result)?;
            }
        }
        Ok(())
    }
}

/// The number of this recovery: above any that the state or a broker knows of.
fn next_recovery(state: &ZnodeCopy, reports: &[(BrokerId, MismatchReport)]) -> i32 {
    let reported = reports.iter().map(|(_, report)| report.recoveries);
    reported.fold(state.position().recoveries, i32::max).saturating_add(1)
}

/// Refuses a restore that would destroy anything that the copy lacks. `state` is what ZooKeeper
/// holds, and `interrupted` is the cluster of a restore that did not finish.
fn check_target(
    copy: &ZnodeCopy,
    ours: &str,
    state: &ZnodeCopy,
    interrupted: Option<String>,
    reports: &[(BrokerId, MismatchReport)],
) -> Result<(), RecoveryError> {
    let other = |found| Err(RecoveryError::OtherCluster { ours: ours.to_owned(), found });
    let has_data = state.znodes.iter().any(|(path, it)| is_copied(path) && !it.data.is_empty());
    match state.cluster_id().or(interrupted) {
        Some(id) if id != ours => return other(format!("cluster {id}")),
        None if has_data => return other("data without a cluster id".to_owned()),
        _ => {}
    }
    // After a rollback ZooKeeper uses zxids again, so only their time shows later writes.
    let is_newer = state.position() > copy.position() || state.modified_ms() > copy.modified_ms();
    if state.cluster_id().is_some() && is_newer {
        return Err(RecoveryError::NewerZookeeper);
    }
    match reports.iter().max_by_key(|(_, report)| report.copy) {
        Some((broker, report)) if report.copy > Some(copy.position()) => {
            Err(RecoveryError::NewerCopy(*broker))
        }
        _ => Ok(()),
    }
}

/// Whether a znode is one of the folders, such as `/brokers`, that a restore does not delete.
fn is_above_trees(path: &str) -> bool {
    !is_copied(path) && !SEQUENCES.contains(&path)
}

impl ZnodeCopy {
    /// A znode without a list of its own gets that of a folder which the brokers made.
    fn access(&self, path: &str) -> &[AccessEntry] {
        let lists = [path, paths::TOPICS].into_iter().filter_map(|it| self.znodes.get(it));
        lists.map(|znode| &znode.access[..]).find(|list| !list.is_empty()).unwrap_or_default()
    }

    /// The znodes that a restore creates before its last multi, given the advanced ones.
    fn rebuilt(&self, advanced: BTreeMap<String, Vec<u8>>) -> BTreeMap<String, Vec<u8>> {
        let is_kept = |path: &str| {
            !["/", paths::CLUSTER_ID, paths::ROLLBACK_ACCEPTED].contains(&path)
                && ![paths::DELETIONS, paths::INCARNATIONS].contains(&paths::parent(path))
                && !is_of_partition(path)
        };
        let kept = self.znodes.iter().filter(|(path, _)| is_kept(path));
        let mut znodes =
            BTreeMap::from_iter(kept.map(|(path, it)| (path.clone(), it.data.clone())));
        znodes.extend(advanced);
        znodes.extend(self.topics().iter().map(|topic| self.incarnation_record(topic)));
        let leaves = znodes.keys().map(String::as_str).chain([paths::INCARNATIONS]);
        let folders = leaves.flat_map(paths::with_ancestors).filter(|it| !znodes.contains_key(*it));
        let folders = Vec::from_iter(folders.map(|path| (path.to_owned(), Vec::new())));
        znodes.extend(folders);
        znodes
    }
}
