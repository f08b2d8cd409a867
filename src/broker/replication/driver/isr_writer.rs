//! The task that has leaders' ISR changes stored, and has leaders check on followers that are
//! behind. It writes the changes to ZooKeeper, or from level 2.7 on sends them to the controller.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tokio::sync::mpsc;
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::ErrorCode;
use zurau_zk::{StateOutcome, StateWrite};

use super::manager::topics_of;
use super::partition::{Context, IsrWork, Partition};
use crate::replication::platform::{IsrChangeRequest, Platform};
use crate::replication::rules::alter_partition::{NextStep, after_answer, outcome_in};
use crate::replication::rules::leader::IsrChange;

/// How many times within `replica.lag.time.max.ms` the followers that are behind are checked.
const CHECKS_PER_LAG: u32 = 8;
/// The pause before a change that has not ended is sent to the controller again.
const RESEND_PAUSE: Duration = Duration::from_millis(100);
/// A change of controller costs a few attempts, so only this many in a row are logged.
const ATTEMPTS_TO_REPORT: u32 = 20;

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
        let (mut next_check, mut next_attempt) = (platform.now(), platform.now());
        let mut with_controller = Vec::new();
        loop {
            tokio::select! {
                biased;
                () = platform.sleep_until(next_check), if !lagging.is_empty() => {
                    lagging.drain(..).for_each(|partition| partition.check_lag());
                }
                () = platform.sleep_until(next_attempt), if !with_controller.is_empty() => {}
                // The context holds a sender, so the queue never closes.
                _ = self.work.recv_many(&mut received, usize::MAX) => {}
            }
            if lagging.is_empty() {
                next_check = platform.now() + self.context.max_lag / CHECKS_PER_LAG;
            }
            let mut changes = Vec::new();
            for work in received.drain(..) {
                match work {
                    IsrWork::Store(partition, change) => {
                        changes.push(Change { partition, change, attempts: 0 })
                    }
                    IsrWork::CheckLag(partition) => lagging.push(partition),
                }
            }
            let is_due = !changes.is_empty() || next_attempt <= platform.now();
            if self.context.level.has_alter_partition() && is_due {
                with_controller.append(&mut changes);
                changes = send_to_controller(&self.context, &mut with_controller, &stored).await;
                next_attempt = platform.now() + RESEND_PAUSE;
            }
            if changes.is_empty() {
                continue;
            }
            // A change holds the high watermark back until its outcome is known, so it is retried.
            let write = || write_to_zookeeper(&self.context, &changes);
            for (change, outcome) in self.context.retry("store ISR changes", write).await? {
                // A conflict may be with a write of our own, whose answer was lost.
                if outcome != StateOutcome::Gone {
                    stored.send(change.partition.id().clone()).ok()?;
                }
                change.end(outcome);
            }
        }
    }
}

/// An ISR change that has not ended.
struct Change<P: Platform> {
    partition: Arc<Partition<P>>,
    change: IsrChange,
    /// How many times it has been sent to the controller.
    attempts: u32,
}

impl<P: Platform> Change<P> {
    /// A replica that has stopped leading, or has been deleted, has no say any more.
    fn is_wanted(&self) -> bool {
        self.partition.inspect(|it| it.leader().is_ok() && it.epoch() == self.change.epoch)
    }

    fn request(&self) -> IsrChangeRequest {
        IsrChangeRequest {
            partition: self.partition.id().clone(),
            topic_id: self.partition.topic_id(),
            incarnation: self.partition.incarnation,
            change: self.change.clone(),
        }
    }

    fn write(&self) -> StateWrite {
        self.change.as_write(self.partition.id())
    }

    /// A change under the same version that leaves the ISR as it is.
    fn withdrawal(self) -> Option<Self> {
        let isr = self.partition.inspect(|it| Some(it.leader().ok()?.isr().to_vec()))?;
        Some(Self { change: IsrChange { isr, joining: None, ..self.change }, ..self })
    }

    fn end(&self, outcome: StateOutcome) {
        self.partition.isr_change_ended(self.change.clone(), outcome);
    }

    /// The leader acts on a write that is not its own, and must notice if ZooKeeper ever loses it.
    fn end_as_read(&self, platform: &P, outcome: StateOutcome) {
        platform.request_checkpoint();
        self.end(outcome);
    }
}

async fn write_to_zookeeper<'a, P: Platform>(
    context: &Context<P>,
    changes: &'a [Change<P>],
) -> zurau_zk::Result<Vec<(&'a Change<P>, StateOutcome)>> {
    let _writing = context.isr_writing.lock().await;
    let wanted = changes.iter().filter(|it| it.is_wanted()).collect_vec();
    let requests = wanted.iter().map(|it| it.request()).collect_vec();
    let outcomes = context.platform.write_isr_changes(&requests).await?;
    Ok(wanted.into_iter().zip(outcomes).collect())
}

/// Sends the changes once, and leaves in `changes` those that are to be sent again. Returns the
/// withdrawals that are to be written to ZooKeeper.
async fn send_to_controller<P: Platform>(
    context: &Context<P>,
    changes: &mut Vec<Change<P>>,
    to_announce: &mpsc::UnboundedSender<TopicPartition>,
) -> Vec<Change<P>> {
    let answers = {
        let _writing = context.isr_writing.lock().await;
        changes.retain(Change::is_wanted);
        if changes.is_empty() {
            return Vec::new();
        }
        context.platform.alter_partitions(&changes.iter().map(Change::request).collect_vec()).await
    };
    let (mut withdrawals, mut complaint) = (Vec::new(), None);
    for (index, mut it) in std::mem::take(changes).into_iter().enumerate() {
        let answer =
            answers.as_ref().map_or(Err(ErrorCode::NetworkException), |all| all[index].clone());
        it.attempts += 1;
        if let (Err(error), ATTEMPTS_TO_REPORT) = (&answer, it.attempts) {
            complaint = Some((it.partition.id().clone(), *error));
        }
        match after_answer(&it.write(), answer, it.attempts == 1) {
            NextStep::End(outcome) => it.end_as_read(&context.platform, outcome),
            NextStep::Refused => it.partition.isr_change_refused(&it.change),
            NextStep::Withdraw => withdrawals.extend(it.withdrawal()),
            NextStep::ReadState => changes.push(it),
        }
    }
    if let Some((id, error)) = complaint {
        let cause = answers.err().unwrap_or_else(|| format!("the controller answers {error}"));
        tracing::warn!("{id}: cannot change the ISR yet: {cause}");
    }
    // If ZooKeeper does not answer, the next attempt may.
    for id in end_by_state(context, changes).await.unwrap_or_default() {
        // A Java controller that lost the answer to its own write refuses every later change until
        // it is told to read the znode. The announcer lives as long as this task.
        let _ = to_announce.send(id);
    }
    withdrawals
}

/// Ends and removes the changes whose state znode has moved on, and returns the partitions of those
/// for which there still is one.
async fn end_by_state<P: Platform>(
    context: &Context<P>,
    changes: &mut Vec<Change<P>>,
) -> zurau_zk::Result<Vec<TopicPartition>> {
    let mut moved = Vec::new();
    if changes.is_empty() {
        return Ok(moved);
    }
    let platform = &context.platform;
    let ids = changes.iter().map(|it| it.partition.id().clone()).collect_vec();
    // A server that lags could show a state from before this leader was chosen.
    platform.catch_up().await?;
    let mut states = platform.partition_states(&ids).await?;
    // Read after the states, so that no state of a later topic passes for one of ours.
    let topics = platform.stored_topics(&topics_of(&ids)).await?;
    changes.retain(|it| {
        let (id, incarnation) = (it.partition.id(), it.partition.incarnation);
        let topic =
            topics.get(&id.topic).filter(|topic| !topic.incarnation.differs_from(incarnation));
        let found = topic.and_then(|_| states.remove(id));
        let Some(outcome) = outcome_in(&it.write(), found) else { return true };
        moved.extend((outcome != StateOutcome::Gone).then(|| id.clone()));
        it.end_as_read(platform, outcome);
        false
    });
    Ok(moved)
}
