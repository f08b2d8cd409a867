//! What a partition's leader decides: the high watermark, and who is in sync.
//!
//! These are rules without I/O. The caller reports appends and fetches with their time, writes
//! each [`Proposal`] to ZooKeeper, and reports how that ended.

use std::time::{Duration, Instant};

use serde::Serialize;
use zurau_zk::{PartitionState, StateOutcome, StateWrite};

use crate::ids::{BrokerId, ControllerEpoch, LeaderEpoch, Offset, TopicPartition, ZkVersion};

/// A partition's leader and ISR, as the controller announced them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leadership {
    pub leader: Option<BrokerId>,
    pub epoch: LeaderEpoch,
    pub controller_epoch: ControllerEpoch,
    pub replicas: Vec<BrokerId>,
    pub isr: Vec<BrokerId>,
    pub version: ZkVersion,
}

/// A new ISR, to be written to the state znode if that still has `version`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    pub epoch: LeaderEpoch,
    pub controller_epoch: ControllerEpoch,
    pub isr: Vec<BrokerId>,
    pub version: ZkVersion,
}

impl Proposal {
    pub fn write(&self, partition: TopicPartition, leader: BrokerId) -> StateWrite {
        let state = PartitionState {
            controller_epoch: self.controller_epoch,
            leader: Some(leader),
            leader_epoch: self.epoch,
            isr: self.isr.clone(),
        };
        StateWrite { partition, state, expected: Some(self.version) }
    }
}

/// What the end of a [`Proposal`] means for the leader.
#[derive(Debug, PartialEq, Eq)]
pub enum Aftermath {
    /// It was made in an earlier epoch.
    Obsolete,
    /// [`Leader::isr`] is again what ZooKeeper holds.
    Stored,
    /// The controller has moved on, and this broker must stop leading. It must also refuse any
    /// order from before this epoch: a late one would have it lead again with an outdated ISR.
    Deposed(LeaderEpoch),
}

/// What a follower's fetch says about its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Extent {
    pub log_start: Offset,
    pub log_end: Offset,
}

/// The leader's own log, at the time of an event.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub high_watermark: Offset,
    pub log_end: Offset,
}

#[derive(Clone, Debug)]
struct Follower {
    id: BrokerId,
    /// Unknown until it has fetched in this epoch.
    extent: Option<Extent>,
    /// The last time at which it is known to have held the leader's whole log.
    caught_up_at: Option<Instant>,
    /// When it last fetched, and where the leader's log ended then.
    last_fetch: Option<(Instant, Offset)>,
}

impl Follower {
    fn new(id: BrokerId, caught_up_at: Option<Instant>) -> Self {
        Self { id, extent: None, caught_up_at, last_fetch: None }
    }

    fn log_end(&self) -> Option<Offset> {
        self.extent.map(|extent| extent.log_end)
    }

    fn caught_up_within(&self, lag: Duration, now: Instant) -> bool {
        self.caught_up_at.is_some_and(|at| now.saturating_duration_since(at) <= lag)
    }
}

/// One leader epoch of one partition, seen from its leader.
#[derive(Clone, Debug)]
pub struct Leader {
    epoch: LeaderEpoch,
    controller_epoch: ControllerEpoch,
    /// Where the log ended when this epoch began. Earlier leaders may have committed up to here.
    epoch_start: Offset,
    /// The ISR that ZooKeeper is known to hold, at `version`.
    isr: Vec<BrokerId>,
    version: ZkVersion,
    /// The ISR being written. Until the outcome is known the controller may elect from either.
    proposed: Option<Vec<BrokerId>>,
    followers: Vec<Follower>,
    max_lag: Duration,
}

impl Leader {
    pub fn new(leadership: &Leadership, log_end: Offset, max_lag: Duration, now: Instant) -> Self {
        let followers = (leadership.replicas.iter())
            .filter(|&&id| Some(id) != leadership.leader)
            .map(|&id| Follower::new(id, leadership.isr.contains(&id).then_some(now)));
        Self {
            epoch: leadership.epoch,
            controller_epoch: leadership.controller_epoch,
            epoch_start: log_end,
            isr: leadership.isr.clone(),
            version: leadership.version,
            proposed: None,
            followers: followers.collect(),
            max_lag,
        }
    }

    pub fn epoch_start(&self) -> Offset {
        self.epoch_start
    }

    pub fn isr(&self) -> &[BrokerId] {
        &self.isr
    }

    /// The state znode's version once the write in flight, if any, has landed.
    pub fn latest_version(&self) -> ZkVersion {
        if self.proposed.is_some() { self.version.next() } else { self.version }
    }

    /// With no other replica in sync, the page cache holds the only copy of what is committed.
    pub fn is_alone(&self) -> bool {
        self.isr.len() == 1 && !self.followers.is_empty()
    }

    pub fn replica_count(&self) -> usize {
        1 + self.followers.len()
    }

    /// Each follower, with its log as of its last fetch.
    pub fn followers(&self) -> impl Iterator<Item = (BrokerId, Option<Extent>)> {
        self.followers.iter().map(|follower| (follower.id, follower.extent))
    }

    pub fn extent_of(&self, id: BrokerId) -> Option<Extent> {
        self.followers.iter().find(|follower| follower.id == id)?.extent
    }

    /// The log is about to grow past `log_end`. Whoever holds all of it was caught up until now,
    /// however long ago it said so: an idle partition needs no fetches to keep its ISR.
    pub fn appending(&mut self, log_end: Offset, now: Instant) {
        for follower in &mut self.followers {
            if follower.log_end() == Some(log_end) && follower.caught_up_at.is_some() {
                follower.caught_up_at = Some(now);
            }
        }
    }

    /// A follower has fetched. It joins the ISR only on the evidence of this very fetch.
    pub fn fetched(
        &mut self,
        id: BrokerId,
        extent: Extent,
        local: Local,
        is_live: impl FnOnce() -> bool,
        now: Instant,
    ) -> Option<Proposal> {
        let in_sync = self.isr.contains(&id);
        let follower = self.followers.iter_mut().find(|follower| follower.id == id)?;
        follower.extent = Some(extent);
        if !in_sync && !is_live() {
            return None;
        }
        // Under steady traffic a follower never holds the whole log, only what the log held when
        // it last asked.
        let previous = follower.last_fetch.replace((now, local.log_end));
        let caught_up_at = [Some((now, local.log_end)), previous]
            .into_iter()
            .flatten()
            .find_map(|(at, end)| (extent.log_end >= end).then_some(at));
        follower.caught_up_at = follower.caught_up_at.max(caught_up_at);

        let holds_all_committed = extent.log_end >= local.high_watermark.max(self.epoch_start);
        if in_sync || !holds_all_committed || self.proposed.is_some() {
            return None;
        }
        follower.caught_up_at = Some(now);
        Some(self.propose([&self.isr[..], &[id]].concat()))
    }

    /// A follower's connection has closed. It may come back with less than it had.
    pub fn forget(&mut self, id: BrokerId) {
        let in_sync = self.may_be_elected(id);
        if let Some(follower) = self.followers.iter_mut().find(|follower| follower.id == id) {
            *follower = Follower::new(id, follower.caught_up_at.filter(|_| in_sync));
        }
    }

    /// Drops the followers that are behind and have not caught up for `replica.lag.time.max.ms`.
    pub fn check_lag(&mut self, log_end: Offset, now: Instant) -> Option<Proposal> {
        let lags = |id: BrokerId| {
            self.followers.iter().any(|follower| {
                follower.id == id
                    && follower.log_end() != Some(log_end)
                    && !follower.caught_up_within(self.max_lag, now)
            })
        };
        let kept: Vec<BrokerId> = self.isr.iter().copied().filter(|&id| !lags(id)).collect();
        (kept.len() < self.isr.len() && self.proposed.is_none()).then(|| self.propose(kept))
    }

    /// Whether time alone can change the ISR or the high watermark.
    pub fn waits_for_followers(&self, log_end: Offset, now: Instant) -> bool {
        self.counted(now).any(|follower| follower.log_end() != Some(log_end))
    }

    pub fn proposal_ended(&mut self, me: BrokerId, ours: Proposal, end: StateOutcome) -> Aftermath {
        match end {
            _ if ours.epoch != self.epoch => return Aftermath::Obsolete,
            StateOutcome::Written(version) => self.stored(ours.isr, version),
            StateOutcome::Conflict(found)
                if found.value.leader == Some(me) && found.value.leader_epoch == self.epoch =>
            {
                self.stored(found.value.isr, found.version);
            }
            StateOutcome::Conflict(found) => {
                return Aftermath::Deposed(found.value.leader_epoch.max(self.epoch));
            }
            StateOutcome::Gone => return Aftermath::Deposed(self.epoch),
        }
        Aftermath::Stored
    }

    /// ZooKeeper holds this ISR under our epoch: the proposed one, or one that we had missed.
    fn stored(&mut self, isr: Vec<BrokerId>, version: ZkVersion) {
        for follower in &mut self.followers {
            if self.isr.contains(&follower.id) && !isr.contains(&follower.id) {
                *follower = Follower::new(follower.id, None);
            }
        }
        (self.isr, self.version, self.proposed) = (isr, version, None);
    }

    /// The least log end among those that must hold a record before it is committed, unless one
    /// of them is yet to be heard from.
    pub fn high_watermark(&self, log_end: Offset, now: Instant) -> Option<Offset> {
        self.counted(now).try_fold(log_end, |least, follower| Some(least.min(follower.log_end()?)))
    }

    /// A follower that caught up recently counts too, or it could chase the watermark for ever.
    fn counted(&self, now: Instant) -> impl Iterator<Item = &Follower> {
        self.followers.iter().filter(move |follower| {
            self.may_be_elected(follower.id) || follower.caught_up_within(self.max_lag, now)
        })
    }

    fn may_be_elected(&self, id: BrokerId) -> bool {
        self.isr.contains(&id) || self.proposed.as_ref().is_some_and(|isr| isr.contains(&id))
    }

    fn propose(&mut self, isr: Vec<BrokerId>) -> Proposal {
        self.proposed = Some(isr.clone());
        let Self { epoch, controller_epoch, version, .. } = *self;
        Proposal { epoch, controller_epoch, isr, version }
    }
}

#[cfg(test)]
mod tests;
