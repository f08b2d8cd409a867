//! One replica on this broker: its log, its role, and those who wait on it.

mod append;
mod follow;
mod in_sync;
mod lookup;
mod read;
mod trim;

use std::sync::Arc;
use std::time::Instant;

pub use append::{Acks, Commit};
pub use lookup::Standing;
pub(super) use lookup::{EARLIEST, LATEST};
use parking_lot::Mutex;
pub(super) use read::{Allowance, Reading};
pub use read::{Position, Reader};
use tokio::sync::Notify;

use super::Context;
use super::decision::Event;
use super::fence::{check_appointment, check_leader_epoch};
use super::interest::Subscribers;
use super::leader::{Leader, Leadership};
use crate::ids::{BrokerId, LeaderEpoch, TopicIncarnation, TopicPartition, ZkVersion};
use crate::log::Log;
use crate::protocol::ErrorCode;

pub struct Partition {
    log: Arc<Log>,
    /// Which of the topics that have had this name the replica belongs to.
    pub(super) incarnation: TopicIncarnation,
    context: Arc<Context>,
    /// Never held across a sync, a cold read or a call to ZooKeeper.
    state: Mutex<State>,
    /// Keeps the role from changing during a truncation, which syncs. Taken before `state`.
    transition: Mutex<()>,
    /// Tells those who deleted records that a follower's log start has moved, or our role has.
    trimmed: Notify,
    /// However many produces wait for a sync, they keep only one thread waiting for the disk.
    syncing: tokio::sync::Mutex<()>,
}

struct State {
    /// The newest leader epoch that this replica has heard of.
    epoch: LeaderEpoch,
    role: Role,
    /// The state znode's version as this replica left it when it last led.
    last_written: ZkVersion,
    subscribers: Subscribers,
    /// Whether the ISR driver will call [`Partition::check_lag`].
    lag_check_due: bool,
}

enum Role {
    Leader {
        rules: Leader,
        waiting: append::Waiting,
    },
    Follower {
        leader: BrokerId,
    },
    /// Not yet appointed, stopped, deposed, or without a leader to follow.
    Idle,
}

impl State {
    fn check_epoch(&self, theirs: Option<LeaderEpoch>) -> Result<(), ErrorCode> {
        check_leader_epoch(self.epoch, theirs)
    }

    fn leader(&self) -> Result<&Leader, ErrorCode> {
        match &self.role {
            Role::Leader { rules, .. } => Ok(rules),
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    fn leader_mut(&mut self) -> Result<&mut Leader, ErrorCode> {
        match &mut self.role {
            Role::Leader { rules, .. } => Ok(rules),
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }
}

impl Partition {
    pub(super) fn new(
        log: Arc<Log>,
        incarnation: TopicIncarnation,
        context: Arc<Context>,
    ) -> Arc<Self> {
        let state = State {
            epoch: LeaderEpoch::NONE,
            role: Role::Idle,
            last_written: ZkVersion(0),
            subscribers: Subscribers::default(),
            lag_check_due: false,
        };
        let (transition, trimmed, syncing) = Default::default();
        Arc::new(Self {
            log,
            incarnation,
            context,
            state: Mutex::new(state),
            transition,
            trimmed,
            syncing,
        })
    }

    pub fn id(&self) -> &TopicPartition {
        self.log.partition()
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    /// Whether a role in `epoch` simply follows on the present one, and so is of the same topic.
    pub(super) fn continues_into(&self, epoch: LeaderEpoch) -> bool {
        let state = self.state.lock();
        !matches!(state.role, Role::Idle) && epoch >= state.epoch
    }

    /// Takes the role that the controller gave, wholly or not at all. Returns whether that is to
    /// follow `live_leader`. May wait for a truncation.
    pub(super) fn take_role(
        self: &Arc<Self>,
        leadership: &Leadership,
        live_leader: Option<BrokerId>,
    ) -> Result<bool, ErrorCode> {
        let _transition = self.transition.lock();
        let mut state = self.state.lock();
        let epoch = leadership.epoch;
        let idle_since = matches!(state.role, Role::Idle).then_some(state.last_written);
        check_appointment(state.epoch, idle_since, leadership)?;
        let event = if leadership.leader == Some(self.context.me) {
            self.lead(&mut state, leadership)
        } else if let Some(leader) = live_leader {
            self.step_down(&mut state, Role::Follower { leader });
            Event::Following { epoch, leader }
        } else {
            self.step_down(&mut state, Role::Idle);
            Event::Leaderless { epoch }
        };
        state.epoch = epoch;
        drop(state);
        let follows = matches!(event, Event::Following { .. });
        event.record(self.id());
        Ok(follows)
    }

    pub(super) fn stop(&self) {
        let _transition = self.transition.lock();
        self.step_down(&mut self.state.lock(), Role::Idle);
    }

    fn lead(self: &Arc<Self>, state: &mut State, given: &Leadership) -> Event {
        self.log.begin_epoch(given.epoch);
        let (log_end, now) = (self.log.offsets().log_end, Instant::now());
        let rules = Leader::new(given, log_end, self.context.max_lag, now);
        // A leader that stays one keeps its log, so what it appended can still be committed.
        let waiting = match std::mem::replace(&mut state.role, Role::Idle) {
            Role::Leader { waiting, .. } => waiting,
            _ => append::Waiting::default(),
        };
        self.flush_if_alone(&rules);
        state.role = Role::Leader { rules, waiting };
        self.context.roles.tell(self.id(), Some(given.epoch));
        self.advance(state, now);
        self.role_changed(state);
        Event::Leading { epoch: given.epoch, log_end, isr: given.isr.clone() }
    }

    /// Dropping a leader's role fails the produces that wait on it, before anything is truncated.
    fn step_down(&self, state: &mut State, role: Role) {
        if let Role::Leader { rules, .. } = std::mem::replace(&mut state.role, role) {
            state.last_written = rules.latest_version();
            self.context.roles.tell(self.id(), None);
        }
        self.role_changed(state);
    }

    fn role_changed(&self, state: &mut State) {
        state.subscribers.wake_all();
        self.trimmed.notify_waiters();
    }
}
