//! Changes a follower's log as its leader's dictates.
//!
//! Each change names the leader epoch under which the leader was asked, and is dropped if the
//! replica's role has changed since.

use tokio::task::block_in_place;

use super::{Partition, Role, State};
use crate::clock;
use crate::ids::{BrokerId, LeaderEpoch, Offset};
use crate::log::{AppendError, StorageError};
use crate::replica::decision::Event;
use crate::replica::interest::Change;

impl State {
    fn leader_followed_in(&self, epoch: LeaderEpoch) -> Option<BrokerId> {
        match self.role {
            Role::Follower { leader } if self.epoch == epoch => Some(leader),
            _ => None,
        }
    }
}

impl Partition {
    /// Appends what the leader sent, and takes over its high watermark and log start.
    pub(in crate::replica) fn copy(
        &self,
        epoch: LeaderEpoch,
        records: &[u8],
        high_watermark: Offset,
        log_start: Offset,
    ) -> Result<(), AppendError> {
        if let Some(start) = self.log.start_needed_for(records) {
            // This syncs, so it must not happen under the lock that readers take.
            let restart = |_| self.log.truncate_fully_and_start_at(start).map(|()| None);
            block_in_place(|| self.rewrite(epoch, restart))?;
        }
        let mut state = self.state.lock();
        if state.leader_followed_in(epoch).is_none() {
            return Ok(());
        }
        if !records.is_empty() {
            self.log.append_as_follower(records, clock::now_ms())?;
            state.subscribers.wake(Change::Appended);
        }
        let offsets = self.log.offsets();
        // A new leader's watermark can be behind ours for a moment; what was committed stays so.
        let high_watermark = high_watermark.min(offsets.log_end).max(offsets.high_watermark);
        if high_watermark > offsets.high_watermark {
            self.log.set_high_watermark(high_watermark);
            state.subscribers.wake(Change::Committed);
        }
        if log_start > offsets.log_start {
            self.log.raise_log_start(log_start);
        }
        Ok(())
    }

    /// Discards the records from `offset` on. Blocks.
    pub(in crate::replica) fn truncate(
        &self,
        epoch: LeaderEpoch,
        offset: Offset,
    ) -> Result<(), StorageError> {
        self.rewrite(epoch, |leader| {
            let before = self.log.offsets();
            self.log.truncate_to(offset)?;
            let (from, to) = (before.log_end, self.log.offsets().log_end);
            let high_watermark = before.high_watermark;
            Ok((to < from).then_some(Event::Truncated { from, to, high_watermark, leader }))
        })
    }

    /// Discards the whole log, because the leader's begins after its end. Blocks.
    pub(in crate::replica) fn restart_at(
        &self,
        epoch: LeaderEpoch,
        to: Offset,
    ) -> Result<(), StorageError> {
        self.rewrite(epoch, |leader| {
            let from = self.log.offsets().log_end;
            self.log.truncate_fully_and_start_at(to)?;
            Ok(Some(Event::RestartedAtLeaderStart { from, to, leader }))
        })
    }

    fn rewrite(
        &self,
        epoch: LeaderEpoch,
        change: impl FnOnce(BrokerId) -> Result<Option<Event>, StorageError>,
    ) -> Result<(), StorageError> {
        let _transition = self.transition.lock();
        let Some(leader) = self.state.lock().leader_followed_in(epoch) else { return Ok(()) };
        if let Some(event) = change(leader)? {
            self.state.lock().subscribers.wake_all();
            event.record(self.id());
        }
        Ok(())
    }
}
