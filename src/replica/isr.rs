//! Writes leaders' ISR changes to ZooKeeper, and wakes leaders to check on lagging followers.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, mpsc};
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
}

/// Starts the driver. Each partition has at most one piece of work of each kind in the queue.
pub(super) fn start(
    zookeeper: Zookeeper,
    max_lag: Duration,
    writing: Arc<Mutex<()>>,
) -> mpsc::UnboundedSender<Work> {
    let (sender, work) = mpsc::unbounded_channel();
    let (stored, unannounced) = mpsc::unbounded_channel();
    tokio::spawn(announce(zookeeper.clone(), unannounced));
    tokio::spawn(drive(zookeeper, max_lag / CHECKS_PER_LAG, work, stored, writing));
    sender
}

async fn drive(
    zookeeper: Zookeeper,
    interval: Duration,
    mut work: mpsc::UnboundedReceiver<Work>,
    stored: mpsc::UnboundedSender<TopicPartition>,
    writing: Arc<Mutex<()>>,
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
        let mut proposals = Vec::new();
        for item in received.drain(..) {
            match item {
                Work::Store(partition, proposal) => proposals.push((partition, proposal)),
                Work::CheckLag(partition) => lagging.push(partition),
            }
        }
        if !proposals.is_empty() && store(&zookeeper, proposals, &stored, &writing).await.is_none()
        {
            return;
        }
    }
}

/// `None` once the connection to ZooKeeper has been closed for good.
async fn store(
    zookeeper: &Zookeeper,
    proposals: Vec<(Arc<Partition>, Proposal)>,
    stored: &mpsc::UnboundedSender<TopicPartition>,
    writing: &Mutex<()>,
) -> Option<()> {
    let attempt = || async {
        let _writing = writing.lock().await;
        // A replica that has stopped leading, or has been deleted, has no say any more.
        let wanted = proposals.iter().filter(|(one, proposal)| one.leads_in(proposal.epoch));
        let wanted: Vec<_> = wanted.cloned().collect();
        let writes: Vec<_> = wanted.iter().map(|(one, proposal)| one.write_of(proposal)).collect();
        Ok(wanted.into_iter().zip(zookeeper.write_isr_changes(&writes).await?))
    };
    // A proposal holds the high watermark back until its outcome is known, so it is never dropped.
    for ((partition, proposal), outcome) in persevere("store ISR changes", attempt).await? {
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
