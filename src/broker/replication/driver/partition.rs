//! One replica on this broker: its state machine, its log, and those who wait on it.

use std::collections::VecDeque;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, mpsc, oneshot};
use zurau_storage::{
    AppendError, Appended, Offsets, Read, ReadError, StorageError, Truncation, UpTo,
};
use zurau_wire::ids::{
    BrokerEpoch, BrokerId, LeaderEpoch, Offset, TopicId, TopicIncarnation, TopicName,
    TopicPartition,
};
use zurau_wire::protocol::{ErrorCode, InterBrokerVersion};
use zurau_wire::trace;
use zurau_zk::StateOutcome;

use super::subscription::{Change, Subscribers, Subscription, Wakeups};
use crate::quota::ReplicationThrottle;
use crate::replication::decision::{Decision, Event};
use crate::replication::metadata::MetadataCache;
use crate::replication::platform::{Platform, ReadRange, Records, ReplicaLog, Slice};
use crate::replication::rules::doubt::LogReport;
use crate::replication::rules::fetch::{EpochEnd, FetchPosition, Reader};
use crate::replication::rules::fetcher::{FetchedRecords, FollowerLog};
use crate::replication::rules::leader::{FollowerOffsets, IsrChange, LeaderAndIsr};
use crate::replication::rules::replica::{Acks, Effect, LogState, Replica, ReplicaStatus};

const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// What every partition and fetcher of a broker shares.
pub(super) struct Context<P: Platform> {
    pub platform: P,
    pub me: BrokerId,
    pub metadata: Arc<MetadataCache>,
    pub level: InterBrokerVersion,
    pub max_lag: Duration,
    /// Whether consumers are sent to followers, which must then learn the watermark at once.
    pub reads_from_followers: bool,
    pub isr_work: mpsc::UnboundedSender<IsrWork<P>>,
    /// Held while ISR changes are being stored.
    pub isr_writing: tokio::sync::Mutex<()>,
    pub leader_throttle: ReplicationThrottle,
    pub follower_throttle: ReplicationThrottle,
    pub counters: Counters,
    pub role_watchers: Mutex<Vec<(TopicName, mpsc::UnboundedSender<RoleChange>)>>,
}

/// What a partition asks of the ISR writer. It has at most one of each kind in the queue.
pub(super) enum IsrWork<P: Platform> {
    Store(Arc<Partition<P>>, IsrChange),
    CheckLag(Arc<Partition<P>>),
}

#[derive(Default)]
pub struct Counters {
    pub isr_shrinks: AtomicU64,
    pub isr_expansions: AtomicU64,
}

/// This broker leads the partition in `epoch`, or with `None` no longer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoleChange {
    pub partition: i32,
    pub epoch: Option<LeaderEpoch>,
}

impl<P: Platform> Context<P> {
    pub fn record(&self, partition: &TopicPartition, event: Event) {
        match event {
            Event::IsrShrunk { .. } => {
                _ = self.counters.isr_shrinks.fetch_add(1, Ordering::Relaxed)
            }
            Event::IsrExpanded { .. } => {
                _ = self.counters.isr_expansions.fetch_add(1, Ordering::Relaxed)
            }
            _ => {}
        }
        self.platform.record(&Decision { partition, event });
    }

    /// Repeats work that nobody will ask for again. `None` once ZooKeeper has been closed for good.
    pub async fn retry<T, F>(&self, purpose: &str, attempt: impl Fn() -> F) -> Option<T>
    where
        F: Future<Output = zurau_zk::Result<T>>,
    {
        loop {
            match attempt().await {
                Ok(outcome) => return Some(outcome),
                Err(zurau_zk::Error::Closed) => return None,
                Err(error) => tracing::warn!("cannot {purpose} yet: {error}"),
            }
            self.platform.sleep_until(self.platform.now() + RETRY_PAUSE).await;
        }
    }

    fn announce_role(&self, id: &TopicPartition, epoch: Option<LeaderEpoch>) {
        let change = RoleChange { partition: id.partition, epoch };
        let mut watchers = self.role_watchers.lock();
        watchers.retain(|(topic, watcher)| *topic != id.topic || watcher.send(change).is_ok());
    }
}

pub struct Partition<P: Platform> {
    log: Arc<P::Log>,
    /// Which of the topics that have had this name the replica belongs to.
    pub(super) incarnation: TopicIncarnation,
    context: Arc<Context<P>>,
    /// Never held across a sync, a read from disk or a call to ZooKeeper.
    state: Mutex<State>,
    /// Keeps the role from changing during a truncation, which syncs. Taken before `state`.
    transition: Mutex<()>,
    low_watermark_moved: Notify,
    /// The last [`Effect::HoldWrites`], which every produce reads without taking `state`.
    holds_writes: AtomicBool,
    writes_released: Notify,
}

struct State {
    replica: Replica,
    /// As the controller last gave it. One at a level without ids gives none, and knows none.
    topic_id: Option<TopicId>,
    produces: WaitingProduces,
    subscribers: Subscribers,
}

/// A partition's state under its lock. The readers that a change wakes run once it is unlocked.
struct Locked<'a> {
    state: MutexGuard<'a, State>,
    /// Declared after `state`, so that it is dropped after it.
    wakeups: Wakeups,
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.wakeups = self.state.subscribers.take_wakeups();
    }
}

/// What is left of a fetch for one partition.
#[derive(Clone, Copy)]
pub(super) struct ReadLimit {
    pub bytes: usize,
    /// Nothing has been found so far, so the first batch is returned whatever its size.
    pub at_least_one: bool,
    /// The request has just arrived. Later reads for it say nothing new about the follower.
    pub on_arrival: bool,
    /// The registration under which a follower sent it.
    pub broker_epoch: Option<BrokerEpoch>,
}

pub struct PartitionRead<S> {
    pub read: Read<S>,
    pub bytes: usize,
    pub preferred_replica: Option<BrokerId>,
    /// Set if the reader holds records that this log does not. It then gets no more.
    pub diverging_epoch: Option<EpochEnd>,
    /// Whether the bytes count against the leader's replication throttle.
    pub throttled: bool,
    /// Whether the reader needs no further look until the partition wakes it.
    pub is_caught_up: bool,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum FollowerError {
    #[error("the leader answers {0}")]
    Refused(#[from] ErrorCode),
    #[error(transparent)]
    Append(#[from] AppendError),
    #[error(transparent)]
    Storage(#[from] StorageError),
}

impl<P: Platform> Partition<P> {
    pub(super) fn new(
        log: Arc<P::Log>,
        incarnation: TopicIncarnation,
        context: Arc<Context<P>>,
    ) -> Arc<Self> {
        let replica = Replica::new(context.me, context.max_lag);
        let (produces, subscribers, transition, low_watermark_moved) = Default::default();
        let (holds_writes, writes_released) = Default::default();
        let state = Mutex::new(State { replica, topic_id: None, produces, subscribers });
        Arc::new(Self {
            log,
            incarnation,
            context,
            state,
            transition,
            low_watermark_moved,
            holds_writes,
            writes_released,
        })
    }

    pub fn id(&self) -> &TopicPartition {
        self.log.partition()
    }

    pub fn log(&self) -> &Arc<P::Log> {
        &self.log
    }

    pub fn topic_id(&self) -> Option<TopicId> {
        self.state.lock().topic_id
    }

    /// Returns whether that is a change.
    pub(super) fn set_topic_id(&self, id: Option<TopicId>) -> bool {
        std::mem::replace(&mut self.state.lock().topic_id, id) != id
    }

    pub fn status(&self) -> ReplicaStatus {
        self.inspect(Replica::status)
    }

    /// Asks the state machine something. Its role does not change meanwhile.
    pub fn inspect<T>(&self, ask: impl FnOnce(&Replica) -> T) -> T {
        ask(&self.state.lock().replica)
    }

    /// Every change that may wake a reader is made through this.
    fn lock(&self) -> Locked<'_> {
        Locked { state: self.state.lock(), wakeups: Wakeups::default() }
    }

    fn log_state(&self) -> LogState {
        let min_insync_replicas = self.log.config().min_insync_replicas;
        LogState { offsets: self.log.offsets(), min_insync_replicas }
    }

    /// Gives the state machine one event, and carries out its effects.
    fn handle<T>(self: &Arc<Self>, event: impl FnOnce(&mut State, LogState, Instant) -> T) -> T {
        let mut locked = self.lock();
        let outcome = event(&mut locked.state, self.log_state(), self.context.platform.now());
        let decisions = self.apply_effects(&mut locked);
        drop(locked);
        decisions.into_iter().for_each(|event| self.context.record(self.id(), event));
        outcome
    }

    /// Returns the decisions, which are written to the broker's log once the lock is released.
    fn apply_effects(self: &Arc<Self>, locked: &mut Locked) -> Vec<Event> {
        let State { replica, produces, subscribers, .. } = &mut *locked.state;
        let mut decisions = Vec::new();
        // The ISR writer ends only when the broker has left ZooKeeper for good.
        let queue = |work| _ = self.context.isr_work.send(work);
        let traces_watermark = trace::is_on() && replica.leader().is_ok();
        for effect in replica.effects() {
            match effect {
                Effect::BeginEpoch(epoch) => {
                    self.log.begin_epoch(epoch);
                    self.context.announce_role(self.id(), Some(epoch));
                }
                Effect::HoldWrites(holds) => {
                    self.holds_writes.store(holds, Ordering::SeqCst);
                    self.writes_released.notify_waiters();
                }
                Effect::EndDoubt => self.log.end_doubt(),
                Effect::EndLeadership => {
                    produces.0.clear();
                    self.context.announce_role(self.id(), None);
                }
                Effect::RaiseHighWatermark(offset) => {
                    let before = self.log.offsets();
                    if traces_watermark {
                        let from = before.high_watermark;
                        crate::trace::log::watermark_raised(self.id(), from, offset);
                    }
                    self.log.set_high_watermark(offset);
                    let bytes = || self.bytes_committed_since(before).unwrap_or(usize::MAX);
                    subscribers.count(Change::Committed, bytes);
                }
                Effect::RaiseLogStart(offset) => self.log.raise_log_start(offset),
                Effect::CompleteProduces { high_watermark, outcome } => {
                    produces.complete(high_watermark, outcome);
                }
                Effect::Flush => self.log.request_flush(),
                Effect::ChangeIsr(change) => queue(IsrWork::Store(self.clone(), change)),
                Effect::ScheduleLagCheck => queue(IsrWork::CheckLag(self.clone())),
                Effect::WakeFollowers => subscribers.wake(Change::Appended),
                Effect::WakeReaders => subscribers.wake_all(),
                Effect::LowWatermarkMayHaveMoved => self.low_watermark_moved.notify_waiters(),
                Effect::Record(event) => decisions.push(event),
            }
        }
        decisions
    }

    /// The most bytes that any consumer can read now and could not read at the offsets `before`.
    /// `None` if the consumers must look for themselves.
    fn bytes_committed_since(&self, before: Offsets) -> Option<usize> {
        let now = self.log.offsets();
        let bytes = |up_to: UpTo| {
            let read = |offset, max_bytes| {
                let range = ReadRange { offset, max_bytes, up_to, at_least_one: false };
                self.log.read_from_memory(range).ok()
            };
            let from = up_to.of(&before);
            if from == up_to.of(&now) {
                return Some(0);
            }
            // Only the active segment is read from memory. A consumer that has records of an
            // earlier one can get no more in this fetch, and is answered at once.
            read(from - 1, 1)?;
            Some(read(from, usize::MAX)?.slice.as_ref().map_or(0, P::Log::slice_bytes))
        };
        Some(bytes(UpTo::HighWatermark)?.max(bytes(UpTo::LastStable)?))
    }

    /// Leaves its decisions for the caller to record. May wait for a truncation.
    pub(super) fn take_role(
        self: &Arc<Self>,
        given: &LeaderAndIsr,
        live_leader: Option<BrokerId>,
    ) -> (Result<(), ErrorCode>, Vec<Event>) {
        let (_transition, mut locked) = (self.transition.lock(), self.lock());
        let (log, now) = (self.log_state(), self.context.platform.now());
        let replica = &mut locked.state.replica;
        let outcome = replica.take_role(given, live_leader, self.log.is_in_doubt(), log, now);
        (outcome, self.apply_effects(&mut locked))
    }

    /// What the controller needs to know of this log, in answer to the role `given`.
    pub(super) fn report(&self, given: &LeaderAndIsr) -> Option<LogReport> {
        self.inspect(|replica| {
            let is_in_doubt = self.log.is_in_doubt();
            let is_wanted =
                replica.epoch() == given.epoch && (is_in_doubt || given.leader.is_none());
            is_wanted.then(|| {
                let Offsets { high_watermark, log_end, .. } = self.log.offsets();
                // An epoch in which this replica led but appended nothing proves nothing.
                let last_epoch = self.log.epoch_at(log_end - 1).or(self.log.latest_epoch());
                LogReport { is_in_doubt, last_epoch, high_watermark, log_end }
            })
        })
    }

    pub(super) fn caught_up(self: &Arc<Self>, epoch: LeaderEpoch) {
        self.handle(|state, _, _| state.replica.caught_up(epoch));
    }

    /// May wait for a truncation.
    pub(super) fn stop(self: &Arc<Self>) {
        let _transition = self.transition.lock();
        self.handle(|state, _, _| state.replica.stop());
    }

    pub(super) fn follower_disconnected(self: &Arc<Self>, id: BrokerId) {
        self.handle(|state, log, now| state.replica.follower_disconnected(id, log, now));
    }

    pub(super) fn check_lag(self: &Arc<Self>) {
        self.handle(|state, log, now| state.replica.check_lag(log, now));
    }

    pub(super) fn isr_change_ended(self: &Arc<Self>, change: IsrChange, outcome: StateOutcome) {
        self.handle(|state, log, now| state.replica.isr_change_ended(change, outcome, log, now));
    }

    pub(super) fn isr_change_refused(self: &Arc<Self>, change: &IsrChange) {
        self.handle(|state, log, now| state.replica.isr_change_refused(change, log, now));
    }

    /// Whether this is a new leader that takes no write with `acks=all` yet.
    pub fn holds_writes(&self) -> bool {
        self.holds_writes.load(Ordering::SeqCst)
    }

    /// Waits until it takes them, or no longer leads.
    pub async fn writes_released(&self) {
        loop {
            let released = self.writes_released.notified();
            if !self.holds_writes() {
                return;
            }
            released.await;
        }
    }

    /// Appends batches in one write, if this broker leads (since `epoch`, if that is given).
    pub fn append(
        self: &Arc<Self>,
        batches: &mut [<P::Log as ReplicaLog>::Batch],
        acks: Acks,
        epoch: Option<LeaderEpoch>,
    ) -> Vec<Result<PendingAppend, ErrorCode>> {
        self.handle(|State { replica, produces, .. }, log, now| {
            let permit = match replica.begin_append(acks, epoch, log, now) {
                Ok(permit) => permit,
                Err(code) => return batches.iter().map(|_| Err(code)).collect(),
            };
            let outcomes = self.log.append_as_leader(permit.epoch, batches);
            if trace::is_on() {
                let batches = Vec::from_iter(outcomes.iter().map(|it| it.as_ref().ok().copied()));
                crate::trace::log::appended(self.id(), permit.epoch, log.offsets.log_end, &batches);
            }
            let sync = || self.context.platform.sync_in_background(&self.log);
            let needs_sync = self.log.needs_sync();
            let mut pending = |appended: Appended| PendingAppend {
                synced: needs_sync.then(sync),
                replicated: permit.waits_for_followers.then(|| produces.add(appended.last_offset)),
                appended,
            };
            let outcomes =
                outcomes.into_iter().map(|it| it.map(&mut pending).map_err(|it| it.code()));
            let outcomes = outcomes.collect();
            replica.appended(LogState { offsets: self.log.offsets(), ..log }, now);
            outcomes
        })
    }

    /// Waits until the high watermark has reached the log's present end. False if this broker
    /// stops leading first.
    pub async fn all_committed(self: &Arc<Self>) -> bool {
        let committed = self.handle(|State { replica, produces, .. }, log, now| {
            replica.advance_high_watermark(log, now);
            replica.leader().ok().map(|_| produces.add(log.offsets.log_end - 1))
        });
        match committed {
            Some(committed) => committed.await.is_ok(),
            None => false,
        }
    }

    /// Reads for one fetch, and subscribes to the next change that the reader can see.
    pub(super) async fn read(
        self: &Arc<Self>,
        reader: &Reader,
        mut position: FetchPosition,
        limit: ReadLimit,
        subscription: &Arc<Subscription>,
    ) -> Result<PartitionRead<Slice<P>>, ErrorCode> {
        let (context, up_to) = (&self.context, reader.sees());
        let (mut throttled, mut is_withheld, mut is_joining_isr) = (false, false, false);
        let diverging_epoch;
        let (range, epoch, preferred_replica, mut outcome) = {
            let mut locked = self.lock();
            if position.topic_id.zip(locked.state.topic_id).is_some_and(|(meant, it)| it != meant) {
                return Err(ErrorCode::InconsistentTopicId);
            }
            locked.state.replica.check_reader(reader, position.epoch)?;
            diverging_epoch = position.divergence(
                || self.log.offsets().log_start,
                |it| self.log.end_offset_for_epoch(it),
            )?;
            if diverging_epoch.is_some() {
                (position.offset, is_withheld) = (self.log.offsets().log_end, true);
            } else if let Reader::Follower(id) = *reader {
                let is_in_sync = self.note_follower(&mut locked, id, position, limit)?;
                let throttled_replicas = &self.log.config().leader_throttled_replicas;
                throttled = throttled_replicas.contains(self.id().partition, context.me);
                let is_over_limit =
                    || !context.leader_throttle.debt(context.platform.now()).is_zero();
                is_withheld = throttled && !is_in_sync && is_over_limit();
                let offsets = locked.state.replica.leader()?.offsets_of(id);
                is_joining_isr = !is_in_sync || offsets.is_none();
            }
            let state = &mut *locked.state;
            let preferred_replica = self.preferred_replica(&state.replica, reader, position.offset);
            is_withheld |= preferred_replica.is_some();
            if up_to == UpTo::LogEnd {
                state.subscribers.add(Change::Appended, subscription);
            }
            if up_to != UpTo::LogEnd || context.reads_from_followers {
                state.subscribers.add(Change::Committed, subscription);
            }
            let max_bytes = if is_withheld { 0 } else { position.max_bytes.min(limit.bytes) };
            let at_least_one = limit.at_least_one && !is_withheld;
            let range = ReadRange { offset: position.offset, max_bytes, up_to, at_least_one };
            (range, state.replica.epoch(), preferred_replica, self.log.read_from_memory(range))
        };
        if let Err(ReadError::WouldBlock) = outcome {
            outcome = context.platform.read_from_disk(&self.log, range).await;
            // Under another role the log may have been truncated and written again meanwhile.
            let is_allowed = self.inspect(|replica| replica.check_reader(reader, Some(epoch)));
            is_allowed.map_err(|_| ErrorCode::NotLeaderOrFollower)?;
        }
        let read = outcome.map_err(|error| error.code())?;
        // A follower is not woken for the watermark, so it stays due until it has been told.
        let is_at_end = position.offset.min(read.offsets.high_watermark) >= up_to.of(&read.offsets);
        let is_redirected = preferred_replica.is_some() || diverging_epoch.is_some();
        Ok(PartitionRead {
            bytes: read.slice.as_ref().map_or(0, P::Log::slice_bytes),
            is_caught_up: is_at_end && !is_joining_isr && !is_redirected,
            read,
            preferred_replica,
            diverging_epoch,
            throttled,
        })
    }

    /// Tells the state machine where a follower's log stands. Returns whether it is in the ISR.
    fn note_follower(
        self: &Arc<Self>,
        locked: &mut Locked,
        id: BrokerId,
        position: FetchPosition,
        limit: ReadLimit,
    ) -> Result<bool, ErrorCode> {
        if locked.state.replica.leader()?.followers().all(|(follower, _)| follower != id) {
            return Err(ErrorCode::NotLeaderOrFollower);
        }
        if limit.on_arrival {
            let holds = FollowerOffsets { log_start: position.log_start, log_end: position.offset };
            let is_live = || self.context.metadata.view().brokers.contains_key(&id);
            let now = self.context.platform.now();
            locked.state.replica.follower_fetched(
                id,
                limit.broker_epoch,
                holds,
                is_live,
                self.log_state(),
                now,
            );
            // A fetch leads to no decision of its own.
            self.apply_effects(locked);
        }
        Ok(locked.state.replica.leader()?.isr().contains(&id))
    }

    /// The follower that a consumer should read from instead, because it is in the consumer's rack.
    fn preferred_replica(
        &self,
        replica: &Replica,
        reader: &Reader,
        offset: Offset,
    ) -> Option<BrokerId> {
        let Reader::Consumer { rack: Some(rack), .. } = reader else { return None };
        if !self.context.reads_from_followers || rack.is_empty() {
            return None;
        }
        let view = self.context.metadata.view();
        let in_rack = |id| view.brokers.get(&id).is_some_and(|it| it.rack.as_ref() == Some(rack));
        replica.leader().ok().filter(|_| !in_rack(self.context.me))?.best_follower(offset, in_rack)
    }

    /// The answer to OffsetForLeaderEpoch: the newest epoch at or below `asked`, and where it ends.
    pub fn end_of_epoch(
        &self,
        asked: LeaderEpoch,
        current: Option<LeaderEpoch>,
    ) -> Result<Option<EpochEnd>, ErrorCode> {
        self.inspect(|replica| {
            replica.check_epoch(current)?;
            replica.leader().map(|_| self.log.end_offset_for_epoch(asked))
        })
    }

    /// Raises the log start offset, by default to the high watermark, and returns where to.
    pub fn delete_records(self: &Arc<Self>, before: Option<Offset>) -> Result<Offset, ErrorCode> {
        self.handle(|state, log, _| {
            state.replica.leader()?;
            if !self.log.config().cleanup_policy.delete {
                return Err(ErrorCode::PolicyViolation);
            }
            state.replica.delete_records(before, log.offsets)
        })
    }

    /// Waits until no live replica holds records before `offset`, and returns the low watermark.
    pub async fn low_watermark_reaches(&self, offset: Offset) -> Result<Offset, ErrorCode> {
        let mut brokers = self.context.metadata.watch();
        loop {
            let moved = pin!(self.low_watermark_moved.notified());
            let low_watermark = self.inspect(|replica| {
                let (own, view) = (self.log.offsets().log_start, self.context.metadata.view());
                replica
                    .leader()
                    .map(|it| it.low_watermark(own, |id| view.brokers.contains_key(&id)))
            });
            match low_watermark? {
                Some(low_watermark) if low_watermark >= offset => return Ok(low_watermark),
                _ => tokio::select! {
                    biased;
                    () = moved => {}
                    _ = brokers.changed() => {}
                },
            }
        }
    }

    /// Truncates the logs of followers, each as its fetcher has decided under a leader epoch. One
    /// whose role has changed since is left alone. They must be sorted, because each is locked.
    /// Blocks.
    pub(super) fn truncate_all(
        truncations: &[(Arc<Self>, LeaderEpoch, Truncation)],
    ) -> Vec<Result<(), StorageError>> {
        let _transitions = Vec::from_iter(truncations.iter().map(|it| it.0.transition.lock()));
        let (mut wanted, mut before) = (Vec::new(), Vec::new());
        for (index, (partition, epoch, truncation)) in truncations.iter().enumerate() {
            if let Some(leader) = partition.inspect(|it| it.leader_followed_in(*epoch)) {
                wanted.push((&*partition.log, *truncation));
                before.push((index, leader, partition.log.offsets()));
            }
        }
        let mut results = vec![Ok(()); truncations.len()];
        for ((index, leader, offsets), result) in
            before.into_iter().zip(P::Log::truncate_all(&wanted))
        {
            let (partition, _, truncation) = &truncations[index];
            let Offsets { log_end: from, high_watermark, .. } = offsets;
            let to = partition.log.offsets().log_end;
            let event = match truncation {
                Truncation::To(_) => {
                    (to < from).then_some(Event::Truncated { from, to, high_watermark, leader })
                }
                Truncation::StartOver(_) => {
                    Some(Event::RestartedAtLeaderStart { from, to, leader })
                }
            };
            if let (Ok(()), Some(event)) = (&result, event) {
                partition.lock().state.subscribers.wake_all();
                partition.context.record(partition.id(), event);
            }
            results[index] = result;
        }
        results
    }

    /// Appends what was fetched under `epoch`, unless the replica's role has changed since.
    pub(super) fn append_as_follower(
        self: &Arc<Self>,
        epoch: LeaderEpoch,
        fetched: &FetchedRecords<Records<P>>,
    ) -> Result<(), FollowerError> {
        let (log, context) = (&self.log, &self.context);
        let bytes = P::Log::record_bytes(&fetched.records);
        // Only an empty log is restarted here, so no record is removed.
        if let Some(start) = log.start_needed_for(&fetched.records) {
            context.platform.block_in_place(|| {
                let _transition = self.transition.lock();
                let leader = self.inspect(|it| it.leader_followed_in(epoch));
                leader.map_or(Ok(()), |_| log.truncate_fully_and_start_at(start))
            })?;
        }
        {
            let mut locked = self.lock();
            let state = &mut *locked.state;
            if state.replica.leader_followed_in(epoch).is_none() {
                return Ok(());
            }
            if bytes > 0 {
                let traced_from = trace::is_on().then(|| log.offsets().log_end);
                log.append_as_follower(&fetched.records)?;
                if let Some(from) = traced_from {
                    crate::trace::log::copied(self.id(), from, log.offsets().log_end);
                }
                state.subscribers.wake(Change::Appended);
            }
            state.replica.adopt_leader_offsets(
                fetched.high_watermark,
                fetched.log_start,
                log.offsets(),
            );
            self.apply_effects(&mut locked);
        }
        if self.is_throttled_as_follower() {
            context.follower_throttle.spend(bytes, context.platform.now());
        }
        // The next fetch tells the leader that we hold these records.
        if log.needs_sync() {
            context.platform.block_in_place(|| log.sync())?;
        }
        Ok(())
    }

    fn is_throttled_as_follower(&self) -> bool {
        self.log.config().follower_throttled_replicas.contains(self.id().partition, self.context.me)
    }
}

impl<P: Platform> FollowerLog for Arc<Partition<P>> {
    fn topic_id(&self) -> Option<TopicId> {
        Partition::topic_id(self)
    }

    fn offsets(&self) -> Offsets {
        self.log.offsets()
    }

    fn is_in_doubt(&self) -> bool {
        self.log.is_in_doubt()
    }

    fn is_writable(&self) -> bool {
        self.log.is_writable()
    }

    fn latest_epoch(&self) -> Option<LeaderEpoch> {
        self.log.latest_epoch()
    }

    fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> Option<EpochEnd> {
        self.log.end_offset_for_epoch(epoch)
    }

    fn throttle_time(&self, now: Instant) -> Duration {
        let is_throttled = self.is_throttled_as_follower();
        if is_throttled { self.context.follower_throttle.debt(now) } else { Duration::ZERO }
    }
}

/// A batch that is in the leader's log. Completes when its producer may be answered.
pub struct PendingAppend {
    pub appended: Appended,
    synced: Option<oneshot::Receiver<Result<(), StorageError>>>,
    replicated: Option<oneshot::Receiver<Result<(), ErrorCode>>>,
}

impl PendingAppend {
    /// Whether there is nothing to wait for.
    pub fn is_done(&self) -> bool {
        self.synced.is_none() && self.replicated.is_none()
    }
}

impl Future for PendingAppend {
    type Output = Result<(), ErrorCode>;

    fn poll(mut self: Pin<&mut Self>, context: &mut std::task::Context) -> Poll<Self::Output> {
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

/// The batches that wait for the high watermark, by last offset. Dropping one fails it.
#[derive(Default)]
struct WaitingProduces(VecDeque<(Offset, oneshot::Sender<Result<(), ErrorCode>>)>);

impl WaitingProduces {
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

    fn complete(&mut self, high_watermark: Offset, outcome: Result<(), ErrorCode>) {
        let committed = self.0.partition_point(|(offset, _)| *offset < high_watermark);
        for (_, waiter) in self.0.drain(..committed) {
            // The producer may have given up.
            let _ = waiter.send(outcome);
        }
    }
}
