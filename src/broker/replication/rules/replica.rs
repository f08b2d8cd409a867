//! One replica of a partition: its role, and what it does in that role.
//!
//! **States.** A replica is the [`Role::Leader`], a [`Role::Follower`], or [`Role::Idle`]. It
//! starts idle, and only the controller gives it a role.
//!
//! **Events.** Each method that takes `&mut self` is one: the controller gives a role or stops the
//! replica, a producer appends, a follower fetches, time passes, an ISR change ends, or records
//! arrive from the leader. The driver passes the log's offsets and the time with the event, and
//! then carries out [`Replica::effects`] in order.
//!
//! **Invariants.**
//! - The leader epoch never falls.
//! - The high watermark falls only by a truncation. On a leader it rises only to an offset that
//!   every replica holds which the controller could elect.
//! - A produce with `acks=all` succeeds only if the ISR has `min.insync.replicas` members, both
//!   when it is appended and when the high watermark passes it.
//! - A new leader appends nothing with `acks=all` until every replica that the controller could
//!   elect has fetched from it. [`super::doubt`] says why.
//! - A replica that may have lost records leads only if [`may_lead`] allows it.
//! - Waiting produces fail as soon as the replica stops leading, and so before it can truncate.

use std::time::{Duration, Instant};

use serde::Serialize;
use zurau_storage::Offsets;
use zurau_wire::ids::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, ZkVersion};
use zurau_wire::protocol::ErrorCode;
use zurau_zk::StateOutcome;

use super::doubt::may_lead;
use super::fetch::Reader;
use super::leader::{FollowerOffsets, IsrChange, IsrChangeOutcome, Leader, LeaderAndIsr};
use crate::replication::decision::Event;

pub struct Replica {
    me: BrokerId,
    /// `replica.lag.time.max.ms`.
    max_lag: Duration,
    /// The newest leader epoch that this replica has heard of.
    epoch: LeaderEpoch,
    role: Role,
    /// The epoch since which a leader has led without a break.
    leader_since: LeaderEpoch,
    /// Whether it is a new leader, from which some in-sync follower has yet to fetch.
    awaits_first_fetches: bool,
    /// The state znode's version as this replica left it when it last led.
    last_written: ZkVersion,
    is_lag_check_scheduled: bool,
    effects: Vec<Effect>,
}

enum Role {
    Leader(Leader),
    Follower {
        leader: BrokerId,
    },
    /// It has had no role yet, was stopped or fenced, or has no live leader to follow.
    Idle,
}

/// The replica's log, at the time of an event.
#[derive(Clone, Copy)]
pub struct LogState {
    pub offsets: Offsets,
    pub min_insync_replicas: usize,
}

/// Who must hold a batch before its producer is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    Leader,
    /// Every replica in an ISR of at least `min.insync.replicas`.
    All,
}

/// Leave to append.
pub struct AppendPermit {
    /// The leader epoch that the batches are stamped with.
    pub epoch: LeaderEpoch,
    /// Whether the producer's answer waits for [`Effect::CompleteProduces`].
    pub waits_for_followers: bool,
}

#[derive(Debug)]
pub enum Effect {
    /// The replica leads in this epoch from the log's end on.
    BeginEpoch(LeaderEpoch),
    /// Whether writes with `acks=all` should wait from now on, because they would be refused.
    HoldWrites(bool),
    /// The log counts as complete from now on.
    EndDoubt,
    /// The replica no longer leads, so the produces that wait fail.
    EndLeadership,
    RaiseHighWatermark(Offset),
    RaiseLogStart(Offset),
    /// The produces that wait for an offset below `high_watermark` get this outcome.
    CompleteProduces {
        high_watermark: Offset,
        outcome: Result<(), ErrorCode>,
    },
    /// The log should be flushed soon.
    Flush,
    /// The driver has the new ISR stored, and then calls [`Replica::isr_change_ended`] or
    /// [`Replica::isr_change_refused`].
    ChangeIsr(IsrChange),
    /// The driver calls [`Replica::check_lag`] in a fraction of `replica.lag.time.max.ms`.
    ScheduleLagCheck,
    /// The followers' waiting fetches read again.
    WakeFollowers,
    /// Every waiting fetch reads again.
    WakeReaders,
    /// Whoever waits for deleted records to be gone from every replica looks again.
    LowWatermarkMayHaveMoved,
    Record(Event),
}

/// What a replica believes about itself, for metrics and for operators.
#[derive(Debug, Serialize)]
#[serde(tag = "role", rename_all = "snake_case")]
pub enum ReplicaStatus {
    Leader { leader_epoch: LeaderEpoch, isr: Vec<BrokerId>, followers: Vec<FollowerStatus> },
    Follower { leader_epoch: LeaderEpoch, leader: BrokerId },
    Idle { leader_epoch: LeaderEpoch },
}

#[derive(Debug, Serialize)]
pub struct FollowerStatus {
    id: BrokerId,
    #[serde(flatten)]
    pub offsets: Option<FollowerOffsets>,
}

impl Replica {
    pub fn new(me: BrokerId, max_lag: Duration) -> Self {
        Self {
            me,
            max_lag,
            epoch: LeaderEpoch::NONE,
            role: Role::Idle,
            leader_since: LeaderEpoch::NONE,
            awaits_first_fetches: false,
            last_written: ZkVersion(0),
            is_lag_check_scheduled: false,
            effects: Vec::new(),
        }
    }

    pub fn effects(&mut self) -> impl Iterator<Item = Effect> {
        self.effects.drain(..)
    }

    // What the controller asks for.

    /// Takes the role of a LeaderAndIsr request. `live_leader` is the leader if the request gives
    /// its address.
    pub fn take_role(
        &mut self,
        given: &LeaderAndIsr,
        live_leader: Option<BrokerId>,
        is_in_doubt: bool,
        log: LogState,
        now: Instant,
    ) -> Result<(), ErrorCode> {
        let epoch = given.epoch;
        // An idle replica may be given the same epoch again, for example after a controlled
        // shutdown was called off, but not with an ISR from before its own last change.
        let is_resumed =
            epoch == self.epoch && self.is_idle() && given.version >= self.last_written;
        if epoch <= self.epoch && !is_resumed {
            return Err(ErrorCode::StaleControllerEpoch);
        }
        self.epoch = epoch;
        let event = if given.leader == Some(self.me) {
            if is_in_doubt && !may_lead(given) {
                self.step_down(Role::Idle);
                self.effects.push(Effect::Record(Event::LeadershipRefused { epoch }));
                // This error makes a Java controller, too, elect another replica.
                return Err(ErrorCode::KafkaStorageError);
            }
            self.effects.extend(is_in_doubt.then_some(Effect::EndDoubt));
            // A leader that stays one keeps its log, so what it appended can still be committed.
            if self.leader().is_err() {
                self.leader_since = epoch;
                // Before the first leader, no follower has anything to truncate.
                self.await_first_fetches(epoch > LeaderEpoch(0));
            }
            let log_end = log.offsets.log_end;
            self.role = Role::Leader(Leader::new(given, log_end, self.max_lag, now));
            self.effects.push(Effect::BeginEpoch(epoch));
            self.flush_if_alone();
            self.advance_high_watermark(log, now);
            self.effects.extend([Effect::WakeReaders, Effect::LowWatermarkMayHaveMoved]);
            Event::Leading { epoch, log_end, isr: given.isr.clone() }
        } else if let Some(leader) = live_leader {
            self.step_down(Role::Follower { leader });
            Event::Following { epoch, leader }
        } else {
            self.step_down(Role::Idle);
            Event::Leaderless { epoch }
        };
        self.effects.push(Effect::Record(event));
        Ok(())
    }

    pub fn stop(&mut self) {
        self.step_down(Role::Idle);
    }

    fn step_down(&mut self, role: Role) {
        if let Role::Leader(leader) = std::mem::replace(&mut self.role, role) {
            self.last_written = leader.latest_version();
            self.effects.push(Effect::EndLeadership);
        }
        self.await_first_fetches(false);
        self.effects.extend([Effect::WakeReaders, Effect::LowWatermarkMayHaveMoved]);
    }

    fn await_first_fetches(&mut self, awaits: bool) {
        if std::mem::replace(&mut self.awaits_first_fetches, awaits) != awaits {
            self.effects.push(Effect::HoldWrites(awaits));
        }
    }

    // What a leader does.

    /// Batches are about to be appended, on condition that this replica has led without a break
    /// since `epoch`, if that is given. A coordinator asks for that, because its state is as old as
    /// that epoch; it may not have heard yet of a later one. [`Self::appended`] must follow.
    pub fn begin_append(
        &mut self,
        acks: Acks,
        epoch: Option<LeaderEpoch>,
        log: LogState,
        now: Instant,
    ) -> Result<AppendPermit, ErrorCode> {
        let is_unbroken = epoch.is_none_or(|it| (self.leader_since..=self.epoch).contains(&it));
        let (Role::Leader(leader), true) = (&mut self.role, is_unbroken) else {
            return Err(ErrorCode::NotLeaderOrFollower);
        };
        if acks == Acks::All && !has_min_isr(leader, log) {
            return Err(ErrorCode::NotEnoughReplicas);
        }
        if acks == Acks::All && self.awaits_first_fetches {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        leader.appending(log.offsets.log_end, now);
        // A sole replica commits each batch as it is appended.
        let waits_for_followers = acks == Acks::All && leader.followers().next().is_some();
        Ok(AppendPermit { epoch: self.epoch, waits_for_followers })
    }

    pub fn appended(&mut self, log: LogState, now: Instant) {
        self.effects.push(Effect::WakeFollowers);
        self.advance_high_watermark(log, now);
    }

    /// A follower's fetch has arrived, and says how much of the log the follower holds.
    pub fn follower_fetched(
        &mut self,
        id: BrokerId,
        broker_epoch: Option<BrokerEpoch>,
        holds: FollowerOffsets,
        is_live: impl FnOnce() -> bool,
        log: LogState,
        now: Instant,
    ) {
        let (Role::Leader(leader), offsets) = (&mut self.role, log.offsets) else { return };
        if !(offsets.log_start..=offsets.log_end).contains(&holds.log_end) {
            return;
        }
        if leader.offsets_of(id).is_none_or(|earlier| earlier.log_start != holds.log_start) {
            self.effects.push(Effect::LowWatermarkMayHaveMoved);
        }
        if let Some(change) = leader.fetched(id, holds, offsets, is_live, now) {
            let joining = broker_epoch.map(|epoch| (id, epoch));
            self.effects.push(Effect::ChangeIsr(IsrChange { joining, ..change }));
        }
        self.advance_high_watermark(log, now);
    }

    pub fn follower_disconnected(&mut self, id: BrokerId, log: LogState, now: Instant) {
        let Role::Leader(leader) = &mut self.role else { return };
        leader.forget(id);
        self.advance_high_watermark(log, now);
        // If the follower has another connection, that one must report its position again.
        self.effects.push(Effect::WakeFollowers);
    }

    pub fn check_lag(&mut self, log: LogState, now: Instant) {
        self.is_lag_check_scheduled = false;
        let Role::Leader(leader) = &mut self.role else { return };
        self.effects.extend(leader.check_lag(log.offsets.log_end, now).map(Effect::ChangeIsr));
        self.advance_high_watermark(log, now);
    }

    pub fn isr_change_ended(
        &mut self,
        change: IsrChange,
        outcome: StateOutcome,
        log: LogState,
        now: Instant,
    ) {
        let Role::Leader(leader) = &mut self.role else { return };
        let (epoch, before) = (change.epoch, leader.isr().to_vec());
        let isr = match leader.isr_change_ended(change, outcome) {
            IsrChangeOutcome::Obsolete => return,
            IsrChangeOutcome::Stored => leader.isr().to_vec(),
            IsrChangeOutcome::Fenced(newest) => {
                self.epoch = newest;
                self.step_down(Role::Idle);
                return self.effects.push(Effect::Record(Event::Deposed { epoch }));
            }
        };
        self.flush_if_alone();
        self.advance_high_watermark(log, now);
        // A follower that was dropped is admitted again only by a fetch that is looked at.
        self.effects.push(Effect::WakeFollowers);
        let without = |ids: &[BrokerId], others: &[BrokerId]| -> Vec<BrokerId> {
            ids.iter().copied().filter(|id| !others.contains(id)).collect()
        };
        let (left, joined) = (without(&before, &isr), without(&isr, &before));
        if !left.is_empty() {
            let (isr, max_lag_ms) = (isr.clone(), self.max_lag.as_millis() as u64);
            self.effects.push(Effect::Record(Event::IsrShrunk { left, isr, max_lag_ms }));
        }
        if !joined.is_empty() {
            self.effects.push(Effect::Record(Event::IsrExpanded { joined, isr }));
        }
    }

    pub fn isr_change_refused(&mut self, change: &IsrChange, log: LogState, now: Instant) {
        let Role::Leader(leader) = &mut self.role else { return };
        leader.isr_change_refused(change, now);
        self.advance_high_watermark(log, now);
    }

    /// Raises a leader's high watermark as far as its followers allow, and completes the produces
    /// that are below it.
    pub fn advance_high_watermark(&mut self, log: LogState, now: Instant) {
        let Role::Leader(leader) = &self.role else { return };
        let Offsets { high_watermark: current, log_end, .. } = log.offsets;
        let held_by_all = leader.high_watermark(log_end, now);
        let high_watermark = held_by_all.unwrap_or(current).max(current);
        if high_watermark > current {
            self.effects.push(Effect::RaiseHighWatermark(high_watermark));
        }
        let outcome =
            has_min_isr(leader, log).then_some(()).ok_or(ErrorCode::NotEnoughReplicasAfterAppend);
        self.effects.push(Effect::CompleteProduces { high_watermark, outcome });
        if !self.is_lag_check_scheduled && leader.waits_for_followers(log_end, now) {
            self.is_lag_check_scheduled = true;
            self.effects.push(Effect::ScheduleLagCheck);
        }
        if held_by_all.is_some() {
            self.await_first_fetches(false);
        }
    }

    /// With no other replica in sync, the page cache holds the only copy of what is committed.
    fn flush_if_alone(&mut self) {
        if self.leader().is_ok_and(|it| it.isr().len() == 1 && it.followers().next().is_some()) {
            self.effects.push(Effect::Flush);
        }
    }

    /// Raises the log start offset for a DeleteRecords request, by default to the high watermark.
    pub fn delete_records(
        &mut self,
        before: Option<Offset>,
        offsets: Offsets,
    ) -> Result<Offset, ErrorCode> {
        self.leader()?;
        let before = before.unwrap_or(offsets.high_watermark);
        if !(Offset(0)..=offsets.high_watermark).contains(&before) {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        self.effects.extend([Effect::RaiseLogStart(before), Effect::WakeReaders]);
        Ok(before)
    }

    // What a follower does. Its fetcher decides when to truncate and what to fetch.

    /// The leader, if the replica still follows in the epoch under which its fetcher asked.
    pub fn leader_followed_in(&self, epoch: LeaderEpoch) -> Option<BrokerId> {
        match self.role {
            Role::Follower { leader } if self.epoch == epoch => Some(leader),
            _ => None,
        }
    }

    /// The leader's records have been appended. The follower takes over its two offsets.
    pub fn adopt_leader_offsets(
        &mut self,
        high_watermark: Offset,
        log_start: Offset,
        offsets: Offsets,
    ) {
        // A new leader's watermark can be behind ours for a moment; what was committed stays so.
        let high_watermark = high_watermark.min(offsets.log_end);
        if high_watermark > offsets.high_watermark {
            self.effects.push(Effect::RaiseHighWatermark(high_watermark));
        }
        if log_start > offsets.log_start {
            self.effects.push(Effect::RaiseLogStart(log_start));
        }
    }

    /// A follower in doubt has copied all that its leader held when it began to follow in `epoch`.
    pub fn caught_up(&mut self, epoch: LeaderEpoch) {
        if let Some(leader) = self.leader_followed_in(epoch) {
            self.effects.extend([Effect::EndDoubt, Effect::Record(Event::DoubtEnded { leader })]);
        }
    }

    // What anyone may ask.

    pub fn epoch(&self) -> LeaderEpoch {
        self.epoch
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.role, Role::Idle)
    }

    pub fn leader(&self) -> Result<&Leader, ErrorCode> {
        match &self.role {
            Role::Leader(leader) => Ok(leader),
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    /// Refuses a request that was made under another leader epoch than ours.
    pub fn check_epoch(&self, theirs: Option<LeaderEpoch>) -> Result<(), ErrorCode> {
        match theirs {
            Some(theirs) if theirs < self.epoch => Err(ErrorCode::FencedLeaderEpoch),
            Some(theirs) if theirs > self.epoch => Err(ErrorCode::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    /// Refuses a StopReplica that was sent before the replica was given its present role. An idle
    /// replica has no role to lose, and may know its epoch from ZooKeeper, ahead of any request.
    pub fn check_stop(&self, sent_in: Option<LeaderEpoch>) -> Result<(), ErrorCode> {
        let is_outdated = !self.is_idle() && sent_in.is_some_and(|epoch| epoch < self.epoch);
        if is_outdated { Err(ErrorCode::FencedLeaderEpoch) } else { Ok(()) }
    }

    /// Whether this replica may answer that reader at all.
    pub fn check_reader(
        &self,
        reader: &Reader,
        epoch: Option<LeaderEpoch>,
    ) -> Result<(), ErrorCode> {
        self.check_epoch(epoch)?;
        match (&self.role, reader) {
            (Role::Leader(_), _) | (_, Reader::Inspector) => Ok(()),
            (Role::Follower { .. }, Reader::Consumer { rack: Some(_), .. }) => Ok(()),
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    pub fn status(&self) -> ReplicaStatus {
        let leader_epoch = self.epoch;
        match &self.role {
            Role::Leader(leader) => {
                let followers =
                    leader.followers().map(|(id, offsets)| FollowerStatus { id, offsets });
                let (isr, followers) = (leader.isr().to_vec(), followers.collect());
                ReplicaStatus::Leader { leader_epoch, isr, followers }
            }
            Role::Follower { leader } => ReplicaStatus::Follower { leader_epoch, leader: *leader },
            Role::Idle => ReplicaStatus::Idle { leader_epoch },
        }
    }
}

fn has_min_isr(leader: &Leader, log: LogState) -> bool {
    leader.isr().len() >= log.min_insync_replicas
}

#[cfg(test)]
mod tests {
    use zurau_wire::ids::ControllerEpoch;

    use super::*;

    fn empty_log() -> LogState {
        LogState { offsets: Offsets::default(), min_insync_replicas: 1 }
    }

    /// Asks broker 1 to lead, and returns whether it does.
    fn take(replica: &mut Replica, epoch: i32, version: i32) -> bool {
        let given = LeaderAndIsr {
            leader: Some(BrokerId(1)),
            epoch: LeaderEpoch(epoch),
            controller_epoch: ControllerEpoch(1),
            replicas: vec![BrokerId(1)],
            adding: Vec::new(),
            removing: Vec::new(),
            isr: vec![BrokerId(1)],
            version: ZkVersion(version),
            is_chosen: false,
        };
        replica.take_role(&given, given.leader, false, empty_log(), Instant::now()).is_ok()
    }

    #[test]
    fn a_coordinator_of_an_earlier_epoch_may_append_only_while_the_leadership_is_unbroken() {
        let appends_as_of_epoch_5 = |replica: &mut Replica| {
            replica
                .begin_append(Acks::All, Some(LeaderEpoch(5)), empty_log(), Instant::now())
                .is_ok()
        };
        let mut replica = Replica::new(BrokerId(1), Duration::ZERO);
        assert!(take(&mut replica, 5, 0) && take(&mut replica, 6, 1));
        assert!(appends_as_of_epoch_5(&mut replica));

        replica.stop();
        assert!(take(&mut replica, 8, 3));
        assert!(!appends_as_of_epoch_5(&mut replica));
    }

    #[test]
    fn only_a_stop_from_before_the_present_role_is_refused() {
        let mut replica = Replica::new(BrokerId(1), Duration::ZERO);
        assert!(take(&mut replica, 5, 0));
        let stops =
            [None, Some(4), Some(5), Some(6)].map(|it| replica.check_stop(it.map(LeaderEpoch)));
        assert_eq!(stops, [Ok(()), Err(ErrorCode::FencedLeaderEpoch), Ok(()), Ok(())]);
        replica.stop();
        assert_eq!(replica.check_stop(Some(LeaderEpoch(4))), Ok(()));
    }

    #[test]
    fn the_same_epoch_is_taken_again_only_when_idle_and_with_a_current_isr() {
        let is_taken = |epoch, version, is_stopped: bool| {
            let mut replica = Replica::new(BrokerId(1), Duration::ZERO);
            assert!(take(&mut replica, 5, 8));
            is_stopped.then(|| replica.stop());
            take(&mut replica, epoch, version)
        };
        assert!(is_taken(6, 0, false) && is_taken(5, 8, true));
        assert!(!is_taken(5, 7, true) && !is_taken(5, 8, false) && !is_taken(4, 9, true));
    }
}
