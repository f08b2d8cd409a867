//! Writes leaders' ISR changes to ZooKeeper, and wakes leaders to check on lagging followers.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use zurau_zk::{StateOutcome, Zookeeper, persevere};

use super::Partition;
use super::leader::Proposal;
use crate::ids::TopicPartition;

/// How many times within `replica.lag.time.max.ms` the followers that are behind are checked.
const CHECKS_PER_LAG: u32 = 8;

pub(super) enum Work {
    Store(Arc<Partition>, Proposal),
    /// The partition has followers that are behind. It asks again if it still has at the check.
    CheckLag(Arc<Partition>),
    /// Is dropped once every earlier proposal has ended.
    Barrier(oneshot::Sender<()>),
}

/// Starts the driver. Each partition has at most one piece of work of each kind in the queue.
pub(super) fn start(zookeeper: Zookeeper, max_lag: Duration) -> mpsc::UnboundedSender<Work> {
    let (sender, work) = mpsc::unbounded_channel();
    let (stored, unannounced) = mpsc::unbounded_channel();
    tokio::spawn(announce(zookeeper.clone(), unannounced));
    tokio::spawn(drive(zookeeper, max_lag / CHECKS_PER_LAG, work, stored));
    sender
}

/// Waits until the proposals made so far have ended.
pub(super) async fn drain(work: &mpsc::UnboundedSender<Work>) {
    let (barrier, passed) = oneshot::channel();
    drop(work.send(Work::Barrier(barrier)));
    let _ = passed.await;
}

async fn drive(
    zookeeper: Zookeeper,
    interval: Duration,
    mut work: mpsc::UnboundedReceiver<Work>,
    stored: mpsc::UnboundedSender<TopicPartition>,
) {
    let (mut received, mut lagging) = (Vec::new(), Vec::<Arc<Partition>>::new());
    let mut next_check = Instant::now();
    loop {
        tokio::select! {
            count = work.recv_many(&mut received, usize::MAX) => if count == 0 { return },
            () = sleep_until(next_check), if !lagging.is_empty() => {
                lagging.drain(..).for_each(|partition| partition.check_lag());
            }
        }
        if lagging.is_empty() {
            next_check = Instant::now() + interval;
        }
        let (mut proposals, mut barriers) = (Vec::new(), Vec::new());
        for item in received.drain(..) {
            match item {
                Work::Store(partition, proposal) => proposals.push((partition, proposal)),
                Work::CheckLag(partition) => lagging.push(partition),
                Work::Barrier(barrier) => barriers.push(barrier),
            }
        }
        if !proposals.is_empty() && store(&zookeeper, proposals, &stored).await.is_none() {
            return;
        }
    }
}

/// `None` once the connection to ZooKeeper has been closed for good.
async fn store(
    zookeeper: &Zookeeper,
    proposals: Vec<(Arc<Partition>, Proposal)>,
    stored: &mpsc::UnboundedSender<TopicPartition>,
) -> Option<()> {
    let writes: Vec<_> = proposals.iter().map(|(one, proposal)| one.write_of(proposal)).collect();
    // A proposal holds the high watermark back until its outcome is known, so it is never dropped.
    let outcomes =
        persevere("store ISR changes", || zookeeper.write_partition_states(&writes)).await?;
    for ((partition, proposal), outcome) in proposals.into_iter().zip(outcomes) {
        // A conflict may be with a write of our own, whose answer was lost.
        if !matches!(outcome, StateOutcome::Gone) {
            stored.send(partition.id().clone()).ok()?;
        }
        partition.proposal_ended(proposal, outcome);
    }
    Some(())
}

/// Tells the controller, apart from the writes, which must go on even if this cannot be done.
async fn announce(zookeeper: Zookeeper, mut stored: mpsc::UnboundedReceiver<TopicPartition>) {
    let mut changed = Vec::new();
    while stored.recv_many(&mut changed, usize::MAX).await > 0 {
        persevere("announce ISR changes", || zookeeper.announce_isr_changes(&changed)).await;
        changed.clear();
    }
}
