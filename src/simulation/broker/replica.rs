//! One replica, which applies the real leader's rules to its log as `replica::partition` does.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::{Broker, fetcher};
use crate::ids::{BrokerId, LeaderEpoch, Offset, TopicPartition, ZkVersion};
use crate::log::AppendError;
use crate::protocol::ErrorCode;
use crate::replica::Leadership;
use crate::replica::fence::{check_appointment, check_leader_epoch};
use crate::replica::leader::{Aftermath, Extent, Leader, Local, Proposal};
use crate::simulation::Rule;
use crate::simulation::budget::{self, Evidence};
use crate::simulation::disk::{Batch, Log};
use crate::simulation::scheduler::{Millis, Signal, Task, instant, timeout};
use crate::simulation::zookeeper::{Subject, Znodes};

/// `replica.lag.time.max.ms`.
pub const MAX_LAG: Millis = 300;
const COMMIT_TIMEOUT: Millis = 250;

type Outcome<T = ()> = Result<T, ErrorCode>;

pub struct Replica {
    pub id: TopicPartition,
    pub log: Rc<RefCell<Log>>,
    pub epoch: Cell<LeaderEpoch>,
    role: RefCell<Role>,
    last_written: Cell<ZkVersion>,
    /// Tells waiting fetches of an append or a new role.
    pub(super) changed: Signal,
}

enum Role {
    Leader { rules: Leader, tenure: Tenure },
    Follower { fetcher: Option<Task> },
    Idle,
}

/// What lasts for as long as the broker leads without a break, whatever the epoch.
struct Tenure {
    waiting: Vec<(Offset, oneshot::Sender<Outcome>)>,
    _coordinator: Option<Task>,
}

impl Replica {
    pub(super) fn new(id: TopicPartition, log: &Rc<RefCell<Log>>) -> Rc<Self> {
        let (epoch, role) = (Cell::new(LeaderEpoch::NONE), RefCell::new(Role::Idle));
        let last_written = Cell::new(ZkVersion(0));
        Rc::new(Self {
            id,
            log: log.clone(),
            epoch,
            role,
            last_written,
            changed: Signal::default(),
        })
    }

    pub fn leads(&self) -> bool {
        matches!(*self.role.borrow(), Role::Leader { .. })
    }

    pub fn is_idle(&self) -> bool {
        matches!(*self.role.borrow(), Role::Idle)
    }

    pub(super) fn take_role(
        self: &Rc<Self>,
        broker: &Rc<Broker>,
        given: &Leadership,
        live_leader: Option<BrokerId>,
    ) {
        let idle_since = self.is_idle().then_some(self.last_written.get());
        if check_appointment(self.epoch.get(), idle_since, given).is_err() {
            return;
        }
        let (me, id, Leadership { epoch, isr, .. }) = (broker.id, &self.id, given);
        broker
            .world
            .trace(format_args!("{me} has {id} led by {live_leader:?} in {epoch}, {isr:?}"));
        self.epoch.set(given.epoch);
        let role = match (self.role.replace(Role::Idle), live_leader) {
            (before, _) if given.leader == Some(me) => self.lead(broker, given, before),
            (_, Some(leader)) => {
                let follow = fetcher::follow(broker.clone(), self.clone(), leader);
                let fetcher = (!broker.is_stopping.get()).then(|| broker.process.start(follow));
                Role::Follower { fetcher }
            }
            (_, None) => Role::Idle,
        };
        self.role.replace(role);
        self.advance(broker);
        self.changed.notify();
        broker.world.ledgers.touch(id);
    }

    fn lead(self: &Rc<Self>, broker: &Rc<Broker>, given: &Leadership, before: Role) -> Role {
        let log = &mut *self.log.borrow_mut();
        log.epochs.assign(given.epoch, log.end());
        let rules = Leader::new(given, log.end(), Duration::from_millis(MAX_LAG), instant());
        if rules.is_alone() {
            log.sync();
        }
        let tenure = match before {
            Role::Leader { tenure, .. } => tenure,
            _ => Tenure { waiting: Vec::new(), _coordinator: broker.start_coordinator(self) },
        };
        Role::Leader { rules, tenure }
    }

    pub(super) fn stop(&self) {
        if let Role::Leader { rules, .. } = self.role.replace(Role::Idle) {
            self.last_written.set(rules.latest_version());
        }
        self.changed.notify();
    }

    pub(super) fn stop_fetching(&self) {
        if let Role::Follower { fetcher } = &mut *self.role.borrow_mut() {
            fetcher.take();
        }
    }

    fn as_leader<T>(
        &self,
        act: impl FnOnce(&mut Leader, &mut Tenure, &mut Log) -> T,
    ) -> Outcome<T> {
        match &mut *self.role.borrow_mut() {
            Role::Leader { rules, tenure } => Ok(act(rules, tenure, &mut self.log.borrow_mut())),
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    /// Whether a follower that asks under `epoch` may be answered.
    pub(super) fn admit(&self, broker: &Broker, epoch: LeaderEpoch) -> Outcome {
        let epoch = Some(epoch).filter(|_| !broker.world.breaks(Rule::LeaderEpochFence));
        check_leader_epoch(self.epoch.get(), epoch)?;
        self.as_leader(|_, _, _| ())
    }

    /// Appends now, with `acks=all`. The future gives the offset once that is committed.
    pub fn append(
        &self,
        broker: &Broker,
        mut batch: Batch,
    ) -> impl Future<Output = Outcome<Offset>> + use<> {
        let world = &broker.world;
        let appended = self.as_leader(|rules, _, log| {
            if rules.isr().len() < world.min_insync_replicas {
                return Err(ErrorCode::NotEnoughReplicas);
            }
            rules.appending(log.end(), instant());
            let sequenced = !(batch.header.is_control
                || self.id.topic.is_internal()
                || world.breaks(Rule::SequenceCheck));
            let checked = log.producers.check(&batch.header, batch.marker(), sequenced);
            if let Some(original) = checked.map_err(|error| AppendError::from(error).code())? {
                world.note("retry recognised", format_args!("in {}", self.id));
                return Ok(original.last_offset);
            }
            let (offset, header) = (log.end(), &mut batch.header);
            (header.base_offset, header.last_offset) = (offset, offset);
            header.leader_epoch = self.epoch.get();
            batch.birth = world.zookeeper.read().births[&self.id.topic];
            world.trace(format_args!("{} appends to {}: {batch}", broker.id, self.id));
            log.push(Rc::new(batch));
            Ok(offset)
        });
        self.changed.notify();
        let waiting = appended.flatten().map(|offset| (offset, self.committed(broker, offset)));
        async {
            let (offset, committed) = waiting?;
            let outcome = timeout(COMMIT_TIMEOUT, committed).await;
            let outcome = outcome.ok_or(ErrorCode::RequestTimedOut)?;
            outcome.unwrap_or(Err(ErrorCode::NotLeaderOrFollower)).map(|()| offset)
        }
    }

    /// Is answered when the high watermark has passed `offset`, or closed when leadership ends.
    pub(super) fn committed(&self, broker: &Broker, offset: Offset) -> oneshot::Receiver<Outcome> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.as_leader(|_, tenure, _| tenure.waiting.push((offset, sender)));
        self.advance(broker);
        receiver
    }

    fn advance(&self, broker: &Broker) {
        let world = &broker.world;
        let _ = self.as_leader(|rules, tenure, log| {
            let allowed = rules.high_watermark(log.end(), instant()).unwrap_or_default();
            let allowed = if world.breaks(Rule::HighWatermark) { log.end() } else { allowed };
            if allowed > log.high_watermark {
                log.raise_high_watermark(allowed);
                world.ledgers.touch(&self.id);
            }
            let is_enough = rules.isr().len() >= world.min_insync_replicas;
            let outcome = is_enough.then_some(()).ok_or(ErrorCode::NotEnoughReplicasAfterAppend);
            for (_, waiter) in tenure.waiting.extract_if(.., |it| it.0 < log.high_watermark) {
                let _ = waiter.send(outcome);
            }
        });
    }

    pub(super) fn fetched(
        self: &Rc<Self>,
        broker: &Rc<Broker>,
        evidence: Evidence,
        at: Offset,
    ) -> Outcome {
        let id = evidence.follower;
        let proposal = self.as_leader(|rules, _, log| {
            if rules.followers().all(|(follower, _)| follower != id) {
                return Err(ErrorCode::NotLeaderOrFollower);
            } else if at > log.end() {
                return Err(ErrorCode::OffsetOutOfRange);
            }
            let is_lax = broker.world.breaks(Rule::IsrAdmission);
            let high_watermark = if is_lax { Offset(0) } else { log.high_watermark };
            let local = Local { high_watermark, log_end: log.end() };
            let is_live = || broker.view.borrow().brokers.contains_key(&id);
            let extent = Extent { log_start: Offset(0), log_end: at };
            Ok(rules.fetched(id, extent, local, is_live, instant()))
        })??;
        self.propose(broker, proposal, Some(evidence));
        Ok(())
    }

    pub(super) fn forget(&self, broker: &Broker, follower: BrokerId) {
        let _ = self.as_leader(|rules, _, _| rules.forget(follower));
        self.advance(broker);
    }

    pub(super) fn check_lag(self: &Rc<Self>, broker: &Rc<Broker>) {
        if let Ok(proposal) = self.as_leader(|rules, _, log| rules.check_lag(log.end(), instant()))
        {
            self.propose(broker, proposal, None);
        }
    }

    fn propose(
        self: &Rc<Self>,
        broker: &Rc<Broker>,
        proposal: Option<Proposal>,
        evidence: Option<Evidence>,
    ) {
        if let Some(proposal) = proposal {
            broker.open_proposals.set(broker.open_proposals.get() + 1);
            broker.process.spawn(self.clone().store(broker.clone(), proposal, evidence));
        }
        self.advance(broker);
    }

    async fn store(
        self: Rc<Self>,
        broker: Rc<Broker>,
        proposal: Proposal,
        evidence: Option<Evidence>,
    ) {
        let (world, me, id) = (&broker.world, broker.id, &self.id);
        world.note("ISR proposed", format_args!("by {me} for {id}: {proposal:?}"));
        let write = proposal.write(id.clone(), me);
        let attempt = |znodes: &mut Znodes| {
            let was_written = znodes.write_state(&write);
            if let Some(evidence) = evidence.filter(|_| was_written) {
                budget::admitted(world, id, evidence);
            }
            was_written
        };
        let was_written = world.ask_zookeeper(me, attempt).await;
        let outcome = world.ask_zookeeper(me, |znodes| znodes.outcome(&write, was_written)).await;
        broker.open_proposals.set(broker.open_proposals.get() - 1);
        broker.proposal_ended.notify();
        let aftermath = self.as_leader(|rules, _, log| {
            let aftermath = rules.proposal_ended(me, proposal, outcome);
            if rules.is_alone() {
                log.sync();
            }
            aftermath
        });
        if let Ok(Aftermath::Deposed(newest)) = aftermath {
            self.epoch.set(newest);
            world.note("leader deposed by a conflict", format_args!("{me} of {id}"));
            self.stop();
        }
        self.advance(&broker);
        world
            .ask_zookeeper(me, |znodes| {
                let zxid = znodes.touch(Subject::IsrChanges);
                znodes.isr_changes.insert(zxid, id.clone());
            })
            .await;
    }
}
