//! How far a plan is: its steps, and the bar that shows the bytes copied.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use anyhow::ensure;
use futures_util::future::join_all;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tokio::time::{sleep, timeout};
use zurau_client::admin::{Admin, LogDir};
use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_zk::ReassignmentPlan;

use super::plan::Plan;

pub const REFRESH: Duration = Duration::from_millis(250);
/// A broker that is slower than this to give its sizes is left out of one drawing of the bar.
const SIZES_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    Completed,
    UnderWay,
    /// Not as planned, and not moving there.
    Failed,
}

/// A partition's move between brokers or, with `broker`, a replica's move between directories.
#[derive(Serialize)]
pub struct Step {
    #[serde(flatten)]
    pub partition: TopicPartition,
    pub broker: Option<BrokerId>,
    pub progress: Progress,
    /// What `--verify` prints for it.
    #[serde(skip)]
    pub line: String,
}

pub fn count(steps: &[Step], progress: Progress) -> usize {
    steps.iter().filter(|step| step.progress == progress).count()
}

pub fn ensure_none_failed(steps: &[Step]) -> anyhow::Result<()> {
    let failed = count(steps, Progress::Failed);
    ensure!(
        failed == 0,
        "{failed} of the plan's steps are neither complete nor under way; --execute starts them"
    );
    Ok(())
}

/// Returns when no step is in progress. Meanwhile a terminal shows a bar on standard error.
/// `origins` are the replicas that the plan's partitions had before they began to move.
pub async fn follow(
    admin: &Admin,
    plan: &Plan,
    origins: &ReassignmentPlan,
    steps: impl AsyncFn() -> anyhow::Result<Vec<Step>>,
) -> anyhow::Result<()> {
    let template = "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left";
    let bar = ProgressBar::new(0).with_style(ProgressStyle::with_template(template)?);
    while count(&steps().await?, Progress::UnderWay) > 0 {
        if !bar.is_hidden() {
            let stored = stored(admin, &plan.brokers_with(origins)).await;
            let (copied, total) = bytes_copied(plan, origins, &stored);
            bar.set_length(total);
            bar.set_position(copied);
        }
        sleep(REFRESH).await;
    }
    bar.finish_and_clear();
    Ok(())
}

/// What each broker's log directories hold.
pub type Stored = BTreeMap<BrokerId, Vec<LogDir>>;

/// Leaves out the brokers that do not answer soon.
pub async fn stored(admin: &Admin, brokers: &BTreeSet<BrokerId>) -> Stored {
    let answers = join_all(brokers.iter().map(|&broker| async move {
        Some((broker, timeout(SIZES_TIMEOUT, admin.log_dirs(broker)).await.ok()?.ok()?))
    }));
    answers.await.into_iter().flatten().collect()
}

/// Each partition's size, which is that of its largest replica.
pub fn sizes(stored: &Stored) -> HashMap<&TopicPartition, u64> {
    let mut sizes = HashMap::new();
    for (id, replica) in stored.values().flatten().flat_map(|directory| &directory.replicas) {
        let largest = sizes.entry(id).or_default();
        *largest = replica.bytes.max(0).unsigned_abs().max(*largest);
    }
    sizes
}

/// The bytes copied so far, and the expected total. Each new replica is expected to reach the size
/// of the partition's largest.
pub fn bytes_copied(plan: &Plan, origins: &ReassignmentPlan, stored: &Stored) -> (u64, u64) {
    let sizes = sizes(stored);
    let mut arrived = HashMap::new();
    for (broker, directory) in
        stored.iter().flat_map(|(id, all)| all.iter().map(move |it| (id, it)))
    {
        for (id, replica) in &directory.replicas {
            let wanted = plan.log_dirs.get(broker).and_then(|paths| paths.get(id));
            if wanted.is_none_or(|path| *path == directory.path) {
                arrived.insert((id, broker), replica.bytes.max(0).unsigned_abs());
            }
        }
    }
    let is_new = |id: &TopicPartition, broker: &BrokerId| {
        origins.get(id).is_some_and(|origin| !origin.contains(broker))
            || plan.log_dirs.get(broker).is_some_and(|paths| paths.contains_key(id))
    };
    let copies = plan.replicas.iter().flat_map(|(id, all)| all.iter().map(move |it| (id, it)));
    copies.filter(|(id, broker)| is_new(id, broker)).fold((0, 0), |(copied, total), copy| {
        (copied + arrived.get(&copy).unwrap_or(&0), total + sizes.get(copy.0).unwrap_or(&0))
    })
}

#[cfg(test)]
mod tests {
    use zurau_client::admin::StoredReplica;
    use zurau_wire::ids::TopicName;

    use super::*;

    #[test]
    fn the_bar_counts_only_the_copies_that_the_plan_makes() {
        let id = TopicName::new("t").unwrap().partition(0);
        let [one, two, three] = [1, 2, 3].map(BrokerId);
        let holding = |path: &str, bytes| LogDir {
            strays: Vec::new(),
            space: None,
            path: path.into(),
            error: None,
            replicas: vec![(id.clone(), StoredReplica { bytes, offset_lag: 0, is_future: false })],
        };
        let plan = Plan {
            replicas: [(id.clone(), vec![one, two, three])].into(),
            log_dirs: [(two, [(id.clone(), "/b".into())].into())].into(),
        };
        let stored = [
            (one, vec![holding("/a", 100)]),
            (two, vec![holding("/a", 100), holding("/b", 7)]),
            (three, vec![holding("/a", 30)]),
        ];
        let origins = [(id.clone(), vec![one, two])].into();
        assert_eq!(bytes_copied(&plan, &origins, &stored.into()), (37, 200));
    }
}
