//! Appends as the leader, and the wait for the high watermark to pass them.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_blocking};

use super::{Partition, Role};
use crate::clock;
use crate::ids::{LeaderEpoch, Offset};
use crate::log::{Appended, StorageError};
use crate::protocol::ErrorCode;
use crate::record::Checked;
use crate::replica::interest::Change;
use crate::resources::threads;

/// Who must hold a batch before its producer is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    Leader,
    /// Every replica in an ISR of at least `min.insync.replicas`.
    All,
}

/// A batch that is in the leader's log. Completes when its producer may be answered.
pub struct Commit {
    pub appended: Appended,
    synced: Option<JoinHandle<Result<(), StorageError>>>,
    replicated: Option<oneshot::Receiver<Result<(), ErrorCode>>>,
}

impl Commit {
    /// Whether there is nothing to wait for.
    pub fn is_done(&self) -> bool {
        self.synced.is_none() && self.replicated.is_none()
    }
}

impl Future for Commit {
    type Output = Result<(), ErrorCode>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(sync) = &mut self.synced {
            // The sync is cancelled only when the broker is stopping.
            let synced = ready!(sync.poll_unpin(context)).unwrap_or(Err(StorageError::Closed));
            self.synced = None;
            synced.map_err(|error| error.code())?;
        }
        let Some(replicated) = &mut self.replicated else { return Poll::Ready(Ok(())) };
        let outcome = ready!(replicated.poll_unpin(context));
        Poll::Ready(outcome.unwrap_or(Err(ErrorCode::NotLeaderOrFollower)))
    }
}

/// The batches that wait for the high watermark, by last offset. Dropping it fails them.
#[derive(Default)]
pub(super) struct Waiting(VecDeque<(Offset, oneshot::Sender<Result<(), ErrorCode>>)>);

impl Waiting {
    fn add(&mut self, last_offset: Offset) -> oneshot::Receiver<Result<(), ErrorCode>> {
        // While the watermark is stuck, nothing else removes those that have timed out.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, waiter)| !waiter.is_closed());
            self.0.reserve(self.0.len());
        }
        let (sender, receiver) = oneshot::channel();
        // Only a retried batch, which keeps its first offsets, goes anywhere but the back.
        let place = self.0.partition_point(|(offset, _)| *offset <= last_offset);
        self.0.insert(place, (last_offset, sender));
        receiver
    }

    /// Fixes the outcome of every batch below the watermark.
    pub fn settle(&mut self, high_watermark: Offset, outcome: impl Fn() -> Result<(), ErrorCode>) {
        let committed = self.0.partition_point(|(offset, _)| *offset < high_watermark);
        for (_, waiter) in self.0.drain(..committed) {
            // The producer may have given up.
            let _ = waiter.send(outcome());
        }
    }
}

impl Partition {
    /// Appends batches in one write, if this broker leads (in `epoch`, when that is given).
    pub fn append(
        self: &Arc<Self>,
        batches: &mut [Checked],
        acks: Acks,
        epoch: Option<LeaderEpoch>,
    ) -> Vec<Result<Commit, ErrorCode>> {
        let count = batches.len();
        let refuse = |code| (0..count).map(|_| Err(code)).collect();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let (Role::Leader { rules, waiting }, true) =
            (&mut state.role, epoch.is_none_or(|epoch| epoch == state.epoch))
        else {
            return refuse(ErrorCode::NotLeaderOrFollower);
        };
        if acks == Acks::All && rules.isr().len() < self.log.config().min_insync_replicas {
            return refuse(ErrorCode::NotEnoughReplicas);
        }

        let now = Instant::now();
        rules.appending(self.log.offsets().log_end, now);
        let outcomes = self.log.append_as_leader(state.epoch, clock::now_ms(), batches);
        let must_sync = self.log.needs_sync();
        // A sole replica commits below, under this same lock.
        let must_wait = acks == Acks::All && rules.replica_count() > 1;
        let mut commit = |appended: Appended| Commit {
            synced: must_sync.then(|| self.sync_in_background()),
            replicated: must_wait.then(|| waiting.add(appended.last_offset)),
            appended,
        };
        let commits = (outcomes.into_iter())
            .map(|outcome| outcome.map(&mut commit).map_err(|error| error.code()))
            .collect();
        state.subscribers.wake(Change::Appended);
        self.advance(state, now);
        commits
    }

    pub(in crate::replica) async fn all_committed(self: &Arc<Self>) -> bool {
        let committed = {
            let mut state = self.state.lock();
            let Role::Leader { waiting, .. } = &mut state.role else { return false };
            let committed = waiting.add(self.log.offsets().log_end - 1);
            self.advance(&mut state, Instant::now());
            committed
        };
        committed.await.is_ok()
    }

    fn sync_in_background(self: &Arc<Self>) -> JoinHandle<Result<(), StorageError>> {
        let partition = self.clone();
        tokio::spawn(async move {
            let (_turn, log) = (partition.syncing.lock().await, partition.log.clone());
            let _permit = threads::DISK_SYNCS.acquire().await;
            spawn_blocking(move || log.sync()).await.unwrap_or(Err(StorageError::Closed))
        })
    }
}
