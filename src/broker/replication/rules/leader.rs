//! One leader epoch of a partition, as its leader sees it: who is in sync, and what is committed.
//!
//! **State.** The ISR that ZooKeeper is known to hold, at most one change to it that is being
//! stored, and for each follower how far it has come and when it last held the whole log.
//!
//! **Events.** The log grows, a follower fetches or disconnects, time passes, an ISR change ends.
//!
//! **Invariants.**
//! - A follower joins the ISR only when a fetch shows that it holds everything below the high
//!   watermark, and everything that earlier leaders may have committed.
//! - While a change is being stored, the controller may elect from the old ISR or from the new one.
//!   So the high watermark waits for the members of both, until the change is known to be stored
//!   or can no longer be.

use std::time::{Duration, Instant};

use serde::Serialize;
use zurau_storage::Offsets;
use zurau_wire::ids::{
    BrokerEpoch, BrokerId, ControllerEpoch, LeaderEpoch, Offset, TopicPartition, ZkVersion,
};
use zurau_zk::{PartitionState, StateOutcome, StateWrite};

/// For how long a leader admits nobody after the controller has refused a change. A follower that
/// is shutting down may go on fetching, and each of its fetches would propose it again.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(250);

/// A partition's leader and ISR, as the controller announced them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaderAndIsr {
    pub leader: Option<BrokerId>,
    pub epoch: LeaderEpoch,
    pub controller_epoch: ControllerEpoch,
    pub replicas: Vec<BrokerId>,
    /// Those of the replicas that a reassignment is adding, and those that it is removing.
    pub adding: Vec<BrokerId>,
    pub removing: Vec<BrokerId>,
    pub isr: Vec<BrokerId>,
    pub version: ZkVersion,
    /// The controller has chosen this leader knowing that it may have lost records.
    pub is_chosen: bool,
}

/// A new ISR. It is stored only if the partition still has this leader, `epoch` and `version`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IsrChange {
    pub leader: BrokerId,
    pub epoch: LeaderEpoch,
    pub controller_epoch: ControllerEpoch,
    pub isr: Vec<BrokerId>,
    pub version: ZkVersion,
    /// The follower that joins, with the registration under which it fetched, if it told that.
    pub joining: Option<(BrokerId, BrokerEpoch)>,
}

impl IsrChange {
    /// The members, each with the registration that the controller is to check, if any.
    pub fn members(&self) -> impl Iterator<Item = (BrokerId, Option<BrokerEpoch>)> {
        let epoch_of = |id| self.joining.filter(|&(joining, _)| joining == id).map(|(_, it)| it);
        self.isr.iter().map(move |&id| (id, epoch_of(id)))
    }

    /// The change as a write to the state znode.
    pub fn as_write(&self, partition: &TopicPartition) -> StateWrite {
        let state = PartitionState {
            controller_epoch: self.controller_epoch,
            leader: Some(self.leader),
            leader_epoch: self.epoch,
            isr: self.isr.clone(),
            is_recovering: false,
        };
        StateWrite { partition: partition.clone(), state, expected: Some(self.version) }
    }
}

/// What the end of a [`IsrChange`] means for the leader.
#[derive(Debug, PartialEq, Eq)]
pub enum IsrChangeOutcome {
    /// It was made in an earlier epoch.
    Obsolete,
    /// [`Leader::isr`] is again what ZooKeeper holds.
    Stored,
    /// The controller has moved on, and this broker must stop leading. It must also refuse any
    /// request from before this epoch: a late one would have it lead again with an outdated ISR.
    Fenced(LeaderEpoch),
}

/// What a follower's fetch says about its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct FollowerOffsets {
    pub log_start: Offset,
    pub log_end: Offset,
}

#[derive(Clone, Debug)]
struct Follower {
    id: BrokerId,
    /// Unknown until it has fetched in this epoch.
    offsets: Option<FollowerOffsets>,
    /// The last time at which it is known to have held the leader's whole log.
    caught_up_at: Option<Instant>,
    /// When it last fetched, and where the leader's log ended then.
    last_fetch: Option<(Instant, Offset)>,
}

impl Follower {
    fn new(id: BrokerId, caught_up_at: Option<Instant>) -> Self {
        Self { id, offsets: None, caught_up_at, last_fetch: None }
    }

    fn log_end(&self) -> Option<Offset> {
        self.offsets.map(|offsets| offsets.log_end)
    }

    fn caught_up_within(&self, lag: Duration, now: Instant) -> bool {
        self.caught_up_at.is_some_and(|at| now.saturating_duration_since(at) <= lag)
    }
}

/// One leader epoch of one partition, seen from its leader.
#[derive(Clone, Debug)]
pub struct Leader {
    me: BrokerId,
    epoch: LeaderEpoch,
    controller_epoch: ControllerEpoch,
    /// Where the log ended when this epoch began. Earlier leaders may have committed up to here.
    epoch_start: Offset,
    /// The ISR that ZooKeeper is known to hold, at `version`.
    isr: Vec<BrokerId>,
    version: ZkVersion,
    /// The ISR being written. Until the outcome is known the controller may elect from either.
    proposed: Option<Vec<BrokerId>>,
    /// When the controller last refused a change.
    refused_at: Option<Instant>,
    followers: Vec<Follower>,
    /// No rule treats these followers differently, but they need not be in sync to be healthy.
    adding: Vec<BrokerId>,
    removing: Vec<BrokerId>,
    max_lag: Duration,
}

impl Leader {
    pub fn new(given: &LeaderAndIsr, log_end: Offset, max_lag: Duration, now: Instant) -> Self {
        let followers = (given.replicas.iter())
            .filter(|&&id| Some(id) != given.leader)
            .map(|&id| Follower::new(id, given.isr.contains(&id).then_some(now)));
        Self {
            me: given.leader.expect("only a leader is given this state"),
            epoch: given.epoch,
            controller_epoch: given.controller_epoch,
            epoch_start: log_end,
            isr: given.isr.clone(),
            version: given.version,
            proposed: None,
            refused_at: None,
            followers: followers.collect(),
            adding: given.adding.clone(),
            removing: given.removing.clone(),
            max_lag,
        }
    }

    pub fn epoch_start(&self) -> Offset {
        self.epoch_start
    }

    pub fn isr(&self) -> &[BrokerId] {
        &self.isr
    }

    /// Whether fewer replicas are in sync than the partition has. During a reassignment that is
    /// the smaller of the numbers before and after it.
    pub fn is_under_replicated(&self) -> bool {
        self.isr.len() + self.adding.len().max(self.removing.len()) <= self.followers.len()
    }

    pub fn is_adding(&self, id: BrokerId) -> bool {
        self.adding.contains(&id)
    }

    pub fn is_moving(&self, id: BrokerId) -> bool {
        self.is_adding(id) || self.removing.contains(&id)
    }

    /// The state znode's version once the write in flight, if any, has landed.
    pub fn latest_version(&self) -> ZkVersion {
        if self.proposed.is_some() { self.version.next() } else { self.version }
    }

    /// Each follower, with its log as of its last fetch.
    pub fn followers(&self) -> impl Iterator<Item = (BrokerId, Option<FollowerOffsets>)> {
        self.followers.iter().map(|follower| (follower.id, follower.offsets))
    }

    pub fn offsets_of(&self, id: BrokerId) -> Option<FollowerOffsets> {
        self.followers.iter().find(|follower| follower.id == id)?.offsets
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
        offsets: FollowerOffsets,
        local: Offsets,
        is_live: impl FnOnce() -> bool,
        now: Instant,
    ) -> Option<IsrChange> {
        let in_sync = self.isr.contains(&id);
        let follower = self.followers.iter_mut().find(|follower| follower.id == id)?;
        follower.offsets = Some(offsets);
        if !in_sync && !is_live() {
            return None;
        }
        // Under steady traffic a follower never holds the whole log, only what the log held when
        // it last asked.
        let previous = follower.last_fetch.replace((now, local.log_end));
        let caught_up_at = [Some((now, local.log_end)), previous]
            .into_iter()
            .flatten()
            .find_map(|(at, end)| (offsets.log_end >= end).then_some(at));
        follower.caught_up_at = follower.caught_up_at.max(caught_up_at);

        let holds_all_committed = offsets.log_end >= local.high_watermark.max(self.epoch_start);
        // Below the leader's log start no epochs are left by which to compare the two logs, so
        // whatever the follower still holds there may never have been committed.
        let holds_nothing_else = offsets.log_start.max(Offset(0)) >= local.log_start;
        if in_sync || !holds_all_committed || !holds_nothing_else || self.proposed.is_some() {
            return None;
        }
        if self.refused_at.is_some_and(|at| now < at + PAUSE_AFTER_REFUSAL) {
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
    pub fn check_lag(&mut self, log_end: Offset, now: Instant) -> Option<IsrChange> {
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

    pub fn isr_change_ended(&mut self, ours: IsrChange, end: StateOutcome) -> IsrChangeOutcome {
        match end {
            _ if ours.epoch != self.epoch => return IsrChangeOutcome::Obsolete,
            StateOutcome::Written(version) => self.stored(ours.isr, version),
            StateOutcome::Conflict(found)
                if found.value.leader == Some(self.me)
                    && found.value.leader_epoch == self.epoch =>
            {
                self.stored(found.value.isr, found.version);
            }
            StateOutcome::Conflict(found) => {
                return IsrChangeOutcome::Fenced(found.value.leader_epoch.max(self.epoch));
            }
            StateOutcome::Gone => return IsrChangeOutcome::Fenced(self.epoch),
        }
        IsrChangeOutcome::Stored
    }

    /// The controller has refused the change, and no copy of it can still be stored. A follower
    /// that it would have admitted is dead or stopping, and must not hold the watermark back.
    pub fn isr_change_refused(&mut self, ours: &IsrChange, now: Instant) {
        if ours.epoch != self.epoch {
            return;
        }
        self.stored(self.isr.clone(), self.version);
        self.refused_at = Some(now);
    }

    /// ZooKeeper holds this ISR under our epoch: the proposed one, the old one, or one that we had
    /// missed. A follower that has left it, or was not admitted after all, no longer counts.
    fn stored(&mut self, isr: Vec<BrokerId>, version: ZkVersion) {
        let proposed = self.proposed.take().unwrap_or_default();
        for follower in &mut self.followers {
            let id = follower.id;
            if (self.isr.contains(&id) || proposed.contains(&id)) && !isr.contains(&id) {
                *follower = Follower::new(id, None);
            }
        }
        (self.isr, self.version) = (isr, version);
    }

    /// The least log end among those that must hold a record before it is committed, unless one
    /// of them is yet to be heard from.
    pub fn high_watermark(&self, log_end: Offset, now: Instant) -> Option<Offset> {
        self.counted(now).try_fold(log_end, |least, follower| Some(least.min(follower.log_end()?)))
    }

    /// The least log start offset among the live replicas, unless one is yet to be heard from.
    pub fn low_watermark(&self, own: Offset, is_live: impl Fn(BrokerId) -> bool) -> Option<Offset> {
        let mut live = self.followers().filter(|&(id, _)| is_live(id));
        live.try_fold(own, |least, (_, offsets)| Some(least.min(offsets?.log_start)))
    }

    /// The furthest of the candidates that is in sync and holds the offset.
    pub fn best_follower(
        &self,
        offset: Offset,
        is_candidate: impl Fn(BrokerId) -> bool,
    ) -> Option<BrokerId> {
        let holders = (self.followers())
            .filter(|&(id, _)| is_candidate(id) && self.isr.contains(&id))
            .filter_map(|(id, offsets)| Some((id, offsets?)))
            .filter(|(_, it)| (it.log_start..=it.log_end).contains(&offset));
        holders.max_by_key(|(_, it)| it.log_end).map(|(id, _)| id)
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

    fn propose(&mut self, isr: Vec<BrokerId>) -> IsrChange {
        self.proposed = Some(isr.clone());
        let Self { epoch, controller_epoch, version, .. } = *self;
        IsrChange { leader: self.me, epoch, controller_epoch, isr, version, joining: None }
    }
}

#[cfg(test)]
mod tests;
