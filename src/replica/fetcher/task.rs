//! One fetcher: the loop that copies its partitions from one leader.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use indexmap::IndexSet;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{ApiVersionsRequest, FetchResponse};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio::time::sleep_until;

use super::align::{self, Follower};
use super::session::Session;
use super::{Order, Source};
use crate::client::{ClientError, Connection, ConnectionOptions};
use crate::config::{Settings, keys};
use crate::ids::{LeaderEpoch, Offset, TopicName, TopicPartition};
use crate::log::{AppendError, StorageError};
use crate::protocol::{ErrorCode, Level, Wire, outcome};
use crate::replica::{Context, Partition, Position};

/// Most refusals mean that the leader has not yet had its own orders, which takes a moment.
const FIRST_BACKOFF: Duration = Duration::from_millis(2);
/// A failure is logged when it has come this many times in a row.
const PERSISTENT: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Find where the log parts from the leader's.
    Truncate,
    /// The log ends outside the range that the leader holds.
    Reposition,
    Fetch,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Setback {
    #[error("the leader answers {0}")]
    Refused(#[from] ErrorCode),
    #[error(transparent)]
    Append(#[from] AppendError),
    #[error(transparent)]
    Storage(#[from] StorageError),
}

struct Followed {
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    step: Step,
    failures: u32,
    /// Whether it reached the leader's high watermark with the last answer.
    in_sync: bool,
}

pub(super) struct Fetcher {
    context: Arc<Context>,
    settings: Arc<Settings>,
    source: Source,
    orders: mpsc::UnboundedReceiver<Vec<Order>>,
    followed: HashMap<TopicPartition, Followed>,
    /// Those whose next step is to be taken. The others are in the session, or are paused.
    ready: IndexSet<TopicPartition>,
    paused: BinaryHeap<Reverse<(Instant, TopicPartition)>>,
    session: Session,
}

impl Fetcher {
    pub fn new(
        context: Arc<Context>,
        source: Source,
        orders: mpsc::UnboundedReceiver<Vec<Order>>,
    ) -> Self {
        let (followed, ready, paused, session) = Default::default();
        let settings = context.settings.current();
        Self { context, settings, source, orders, followed, ready, paused, session }
    }

    pub async fn run(mut self) {
        let options = ConnectionOptions::new(
            format!("broker-{}-fetcher-{}", self.context.me, self.source.lane),
            self.settings.millis(keys::REPLICA_SOCKET_TIMEOUT_MS),
        )
        .secured(self.context.dialer.clone())
        .between_brokers(Level::of(&self.settings));
        let mut failures = 0;
        loop {
            let error = match Connection::open(&self.source.address, &options).await {
                Ok(mut leader) => loop {
                    match self.round(&mut leader).await {
                        Ok(()) => failures = 0,
                        Err(error) => break error,
                    }
                },
                Err(error) => error,
            };
            if failures == 0 {
                tracing::info!("cannot fetch from broker {} at {error}", self.source.leader);
            }
            failures += 1;
            self.session.reset();
            self.ready = self.followed.keys().cloned().collect();
            let _ = tokio::time::timeout(self.backoff(failures), self.take_orders()).await;
        }
    }

    async fn round(&mut self, leader: &mut Connection) -> Result<(), ClientError> {
        while let Ok(orders) = self.orders.try_recv() {
            self.obey(orders);
        }
        self.take_steps(leader).await?;
        if self.session.is_empty() {
            self.until_there_is_work().await;
            return Ok(());
        }
        let request = (self.session.request())
            .with_replica_id(self.context.me.wire())
            .with_max_wait_ms(self.settings.get(keys::REPLICA_FETCH_WAIT_MAX_MS))
            .with_min_bytes(self.settings.get(keys::REPLICA_FETCH_MIN_BYTES))
            .with_max_bytes(self.settings.get(keys::REPLICA_FETCH_RESPONSE_MAX_BYTES));
        let fetch = leader.send(&request).await?;
        let response = tokio::select! {
            biased;
            response = leader.receive(&fetch) => response?,
            () = self.until_there_is_work() => {
                // New partitions should not wait out the poll. A zurau leader ends it as soon as
                // any request follows; a Java leader answers both in its own time.
                let nudge = leader.send(&ApiVersionsRequest::default()).await?;
                let response = leader.receive(&fetch).await?;
                leader.receive(&nudge).await?;
                response
            }
        };
        self.receive(response);
        Ok(())
    }

    /// Brings every partition that is ready into the session, or pauses it.
    async fn take_steps(&mut self, leader: &mut Connection) -> Result<(), ClientError> {
        let (me, now) = (self.context.me, Instant::now());
        while self.paused.peek().is_some_and(|Reverse((until, _))| *until <= now) {
            self.ready.extend(self.paused.pop().map(|Reverse((_, id))| id));
        }
        while !self.ready.is_empty() {
            let (mut truncating, mut repositioning) = (Vec::<Follower>::new(), Vec::new());
            for id in std::mem::take(&mut self.ready) {
                let Some(it) = self.followed.get(&id) else { continue };
                match it.step {
                    Step::Truncate => truncating.push((it.partition.clone(), it.epoch)),
                    Step::Reposition => repositioning.push((it.partition.clone(), it.epoch)),
                    Step::Fetch => self.include(&id, now),
                }
            }
            if !truncating.is_empty() {
                let steps = align::truncate(leader, me, &truncating).await?;
                truncating
                    .iter()
                    .zip(steps)
                    .for_each(|((it, _), step)| self.proceed(it.id(), step));
            }
            if !repositioning.is_empty() {
                let steps = align::reposition(leader, me, &repositioning).await?;
                repositioning
                    .iter()
                    .zip(steps)
                    .for_each(|((it, _), step)| self.proceed(it.id(), step));
            }
        }
        Ok(())
    }

    /// Puts a partition into the session at its log end, unless the throttle holds it back.
    fn include(&mut self, id: &TopicPartition, now: Instant) {
        let followed = &self.followed[id];
        if !followed.in_sync && self.is_throttled(&followed.partition) {
            let debt = self.context.follower_throttle.debt(now);
            if !debt.is_zero() {
                // Not for the whole debt, because the throttle may be lifted meanwhile.
                return self.pause(id, debt.min(self.backoff(u32::MAX)));
            }
        }
        let offsets = followed.partition.log().offsets();
        let position = Position {
            epoch: Some(followed.epoch),
            offset: offsets.log_end,
            log_start: offsets.log_start,
            max_bytes: self.settings.get(keys::REPLICA_FETCH_MAX_BYTES) as usize,
        };
        self.session.set(id, Some(position));
    }

    fn receive(&mut self, response: FetchResponse) {
        if response.error_code != 0 {
            return self.session.reset();
        }
        self.session.answered(response.session_id);
        for topic in response.responses {
            let Ok(name) = TopicName::new(&topic.topic) else { continue };
            for data in topic.partitions {
                let id = name.partition(data.partition_index);
                // One that was dropped or appointed anew during the poll has left the session.
                let Some(followed) = self.followed.get(&id).filter(|it| it.step == Step::Fetch)
                else {
                    continue;
                };
                let step = self.copy(followed, &data);
                let log_end = followed.partition.log().offsets().log_end;
                if let Some(followed) = self.followed.get_mut(&id).filter(|_| step.is_ok()) {
                    followed.in_sync = log_end >= Offset(data.high_watermark);
                    followed.failures = 0;
                }
                self.proceed(&id, step);
            }
        }
    }

    fn copy(&self, followed: &Followed, data: &PartitionData) -> Result<Step, Setback> {
        match outcome(data.error_code) {
            Err(ErrorCode::OffsetOutOfRange) => return Ok(Step::Reposition),
            other => other?,
        }
        let (partition, records) = (&followed.partition, data.records.as_deref().unwrap_or(&[]));
        let (high_watermark, log_start) = (data.high_watermark, data.log_start_offset);
        partition.copy(followed.epoch, records, Offset(high_watermark), Offset(log_start))?;
        if self.is_throttled(partition) {
            self.context.follower_throttle.spend(records.len(), Instant::now());
        }
        // The next fetch tells the leader that we hold these records.
        if partition.log().needs_sync() {
            block_in_place(|| partition.log().sync())?;
        }
        Ok(Step::Fetch)
    }

    fn proceed(&mut self, id: &TopicPartition, step: Result<Step, Setback>) {
        let Some(followed) = self.followed.get_mut(id) else { return };
        match step {
            Ok(step) => {
                followed.step = step;
                self.ready.insert(id.clone());
            }
            Err(setback) => {
                followed.failures = followed.failures.saturating_add(1);
                let failures = followed.failures;
                if failures == PERSISTENT {
                    let leader = self.source.leader;
                    tracing::warn!("{id}: cannot copy from broker {leader}: {setback}");
                }
                self.pause(id, self.backoff(failures));
            }
        }
    }

    fn pause(&mut self, id: &TopicPartition, time: Duration) {
        self.session.set(id, None);
        self.paused.push(Reverse((Instant::now() + time, id.clone())));
    }

    /// Waits for new orders, or for the end of a pause. Cancel-safe.
    async fn until_there_is_work(&mut self) {
        let resumption = self.paused.peek().map(|Reverse((until, _))| sleep_until((*until).into()));
        tokio::select! {
            () = self.take_orders() => {}
            Some(()) = OptionFuture::from(resumption) => {}
        }
    }

    async fn take_orders(&mut self) {
        match self.orders.recv().await {
            Some(orders) => self.obey(orders),
            // The task is being aborted.
            None => std::future::pending().await,
        }
    }

    fn obey(&mut self, orders: Vec<Order>) {
        for order in orders {
            match order {
                Order::Follow(partition, epoch) => {
                    let id = partition.id().clone();
                    let step = Step::Truncate;
                    let followed = Followed { partition, epoch, step, failures: 0, in_sync: false };
                    self.followed.insert(id.clone(), followed);
                    self.ready.insert(id);
                }
                Order::Drop(id) => {
                    self.followed.remove(&id);
                    self.session.set(&id, None);
                }
            }
        }
    }

    fn is_throttled(&self, partition: &Partition) -> bool {
        let throttled = &partition.log().config().follower_throttled_replicas;
        throttled.contains(partition.id().partition, self.context.me)
    }

    /// Doubles with each failure, up to `replica.fetch.backoff.ms`.
    fn backoff(&self, failures: u32) -> Duration {
        let longest = self.settings.millis(keys::REPLICA_FETCH_BACKOFF_MS).max(FIRST_BACKOFF);
        FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(longest)
    }
}
