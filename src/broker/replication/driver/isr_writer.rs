//! The task that stores leaders' ISR changes, and has leaders check on followers that are behind.

use std::sync::Arc;

use tokio::sync::mpsc;
use zurau_wire::ids::TopicPartition;
use zurau_zk::StateOutcome;

use super::partition::{Context, IsrWork, Partition};
use crate::replication::platform::{IsrChangeRequest, Platform};
use crate::replication::rules::leader::IsrChange;

/// How many times within `replica.lag.time.max.ms` the followers that are behind are checked.
const CHECKS_PER_LAG: u32 = 8;

pub struct IsrWriter<P: Platform> {
    pub(super) context: Arc<Context<P>>,
    pub(super) work: mpsc::UnboundedReceiver<IsrWork<P>>,
}

impl<P: Platform> IsrWriter<P> {
    /// Runs until the connection to ZooKeeper is closed.
    pub async fn run(mut self) {
        let (context, (stored, mut unannounced)) =
            (self.context.clone(), mpsc::unbounded_channel());
        // The controller is told apart from the writes, which go on even if it cannot be told.
        let announce = async {
            let mut changed = Vec::new();
            while unannounced.recv_many(&mut changed, usize::MAX).await > 0 {
                let announce = || context.platform.announce_isr_changes(&changed);
                context.retry("announce ISR changes", announce).await;
                changed.clear();
            }
        };
        futures_util::future::join(self.take_work(stored), announce).await;
    }

    async fn take_work(&mut self, stored: mpsc::UnboundedSender<TopicPartition>) -> Option<()> {
        let platform = &self.context.platform;
        let (mut received, mut lagging) = (Vec::new(), Vec::<Arc<Partition<P>>>::new());
        let mut next_check = platform.now();
        loop {
            tokio::select! {
                biased;
                () = platform.sleep_until(next_check), if !lagging.is_empty() => {
                    lagging.drain(..).for_each(|partition| partition.check_lag());
                }
                // The context holds a sender, so the queue never closes.
                _ = self.work.recv_many(&mut received, usize::MAX) => {}
            }
            if lagging.is_empty() {
                next_check = platform.now() + self.context.max_lag / CHECKS_PER_LAG;
            }
            let mut changes = Vec::new();
            for work in received.drain(..) {
                match work {
                    IsrWork::Store(partition, change) => changes.push((partition, change)),
                    IsrWork::CheckLag(partition) => lagging.push(partition),
                }
            }
            if changes.is_empty() {
                continue;
            }
            // A change holds the high watermark back until its outcome is known, so it is retried.
            let store = || store(&self.context, &changes);
            for ((partition, change), outcome) in
                self.context.retry("store ISR changes", store).await?
            {
                // A conflict may be with a write of our own, whose answer was lost.
                if outcome != StateOutcome::Gone {
                    stored.send(partition.id().clone()).ok()?;
                }
                partition.isr_change_ended(change.clone(), outcome);
            }
        }
    }
}

type Change<P> = (Arc<Partition<P>>, IsrChange);

async fn store<'a, P: Platform>(
    context: &Context<P>,
    changes: &'a [Change<P>],
) -> zurau_zk::Result<Vec<(&'a Change<P>, StateOutcome)>> {
    let _writing = context.isr_writing.lock().await;
    // A replica that has stopped leading, or has been deleted, has no say any more.
    let wanted = Vec::from_iter(changes.iter().filter(|(partition, change)| {
        partition.inspect(|replica| replica.leader().is_ok() && replica.epoch() == change.epoch)
    }));
    let requests = Vec::from_iter(wanted.iter().map(|(partition, change)| IsrChangeRequest {
        partition: partition.id().clone(),
        incarnation: partition.incarnation,
        change: change.clone(),
    }));
    let outcomes = context.platform.change_isrs(&requests).await?;
    Ok(wanted.into_iter().zip(outcomes).collect())
}
