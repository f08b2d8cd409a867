//! The task that runs one coordinator: it feeds it requests and time, and carries out its effects.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{sleep, sleep_until};
use zurau_storage::Log;
use zurau_wire::clock;
use zurau_wire::decision;
use zurau_wire::ids::{CoordinatorEpoch, LeaderEpoch, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::{BatchBuilder, Compression, Origin, Rules, check};

use super::load::load;
use super::{Coordinator, Effect, Entry, InternalRecord, Now};
use crate::replication::{Acks, ReplicaManager};

/// How long a write that failed `min.insync.replicas` waits before it reports that. Clients retry
/// at once, so without the pause a group would rebalance thousands of times a second.
const PAUSE_BELOW_MIN_ISR: Duration = Duration::from_millis(500);

/// A request or a result, which the driver applies to its coordinator.
pub type Job<C> = Box<dyn FnOnce(&mut C, Now) + Send>;

/// Runs a coordinator's task, and returns the job that reports its result.
pub type TaskRunner<C> = Box<
    dyn Fn(<C as Coordinator>::Task, CoordinatorEpoch) -> BoxFuture<'static, Job<C>> + Send + Sync,
>;

/// How the coordinators of one topic are run.
pub struct Setup<C: Coordinator> {
    pub replicas: Arc<ReplicaManager>,
    pub settings: C::Settings,
    pub runner: TaskRunner<C>,
    /// Whether what was loaded must reach the whole ISR before anything is answered from it.
    pub resumes_when_committed: bool,
    pub load_buffer: usize,
    pub compression: Compression,
    pub acks: Acks,
    pub write_timeout: Duration,
}

/// What a driver shares with those who send it jobs.
pub(super) struct Status<C> {
    /// The partition's leader epoch. It can rise while this broker stays the leader, and then the
    /// coordinator keeps its state without loading again.
    pub epoch: AtomicI32,
    /// Set once it has loaded. The driver owns it, so that a resignation drops its replies.
    pub coordinator: OnceLock<Weak<Mutex<C>>>,
}

impl<C> Status<C> {
    fn epoch(&self) -> LeaderEpoch {
        LeaderEpoch(self.epoch.load(Ordering::Relaxed))
    }
}

pub(super) async fn drive<C: Coordinator>(
    setup: Arc<Setup<C>>,
    log: Arc<Log>,
    status: Arc<Status<C>>,
    mut jobs: mpsc::Receiver<Job<C>>,
) {
    let stored = load::<C>(log.clone(), status.epoch(), setup.load_buffer).await;
    let Ok(partition) = setup.replicas.get(log.partition()) else { return };
    if setup.resumes_when_committed && !partition.all_committed().await {
        return;
    }
    let coordinator = Arc::new(Mutex::new(C::resume(stored, setup.settings.clone(), now())));
    status.coordinator.get_or_init(|| Arc::downgrade(&coordinator));

    let (mut writes, mut tasks) = (FuturesOrdered::new(), FuturesUnordered::new());
    // The entries that wait until a new leader takes writes. Those whose deadline has passed are
    // still written, as is any entry whose replication times out.
    let (mut held, mut timed_out) = (VecDeque::new(), Vec::<Arc<_>>::new());
    let mut timer = pin!(sleep(Duration::ZERO));
    loop {
        for effect in coordinator.lock().take_effects() {
            match effect {
                Effect::Write(entry) => {
                    held.push_back((Instant::now() + setup.write_timeout, entry))
                }
                Effect::Decide(decided) => decision::record(&decided),
                Effect::Run(task) => {
                    tasks.push((setup.runner)(task, CoordinatorEpoch(status.epoch().0)));
                }
            }
        }
        if setup.acks != Acks::All || !partition.holds_writes() {
            timed_out.drain(..).for_each(|it| drop(setup.write(log.partition(), &it, &status)));
            for (_, entry) in held.drain(..) {
                writes.push_back(setup.write(log.partition(), &entry, &status));
            }
        }
        zurau_wire::trace::set_cause(None);
        // Most events only move the deadline later. A tick that comes early does nothing.
        let due = coordinator.lock().deadline().into();
        if due < timer.deadline() || timer.is_elapsed() {
            timer.as_mut().reset(due);
        }
        let deadline = held.front().map(|it| sleep_until(it.0.into()));
        tokio::select! {
            () = partition.writes_released(), if held.len() + timed_out.len() > 0 => {}
            Some(()) = OptionFuture::from(deadline) => {
                timed_out.extend(held.pop_front().map(|it| it.1));
                coordinator.lock().written(Err(ErrorCode::RequestTimedOut), now());
            }
            job = jobs.recv() => match job {
                Some(job) => job(&mut coordinator.lock(), now()),
                None => return,
            },
            Some(result) = writes.next() => coordinator.lock().written(result, now()),
            Some(report) = tasks.next() => report(&mut coordinator.lock(), now()),
            () = &mut timer => coordinator.lock().tick(now()),
        }
    }
}

pub(super) fn now() -> Now {
    Now { instant: Instant::now(), timestamp: clock::now_ms() }
}

impl<C: Coordinator> Setup<C> {
    fn write(
        &self,
        id: &TopicPartition,
        entry: &Entry<C::Record>,
        status: &Status<C>,
    ) -> impl Future<Output = Result<(), ErrorCode>> + use<C> {
        let acks = if matches!(entry, Entry::Marker(..)) { Acks::All } else { self.acks };
        let batch = self.encode(entry, clock::now_ms());
        let written =
            append(&self.replicas, id, batch, acks, Some(status.epoch()), self.write_timeout);
        async move {
            let result = written.await;
            if is_below_min_isr(result) {
                sleep(PAUSE_BELOW_MIN_ISR).await;
            }
            result
        }
    }

    fn encode(&self, entry: &Entry<C::Record>, timestamp: i64) -> Bytes {
        let batch = BatchBuilder::new(self.compression);
        let mut batch = match *entry {
            Entry::Records(_) => batch,
            Entry::Transactional(producer, _) => {
                batch.producer(producer.id, producer.epoch, 0).transactional()
            }
            Entry::Marker(producer, marker) => {
                return marker.batch(producer.id, producer.epoch, timestamp);
            }
        };
        for record in entry.records() {
            batch.push(timestamp, Some(&record.key()), record.value().as_deref());
        }
        batch.finish()
    }
}

/// Appends a coordinator's batch now, under the topic's rules. The future tells if it committed.
pub fn append(
    replicas: &ReplicaManager,
    id: &TopicPartition,
    batch: Bytes,
    acks: Acks,
    epoch: Option<LeaderEpoch>,
    timeout: Duration,
) -> impl Future<Output = Result<(), ErrorCode>> + Send + use<> {
    let appended = replicas.log(id).ok_or(ErrorCode::UnknownTopicOrPartition).and_then(|log| {
        let rules = Rules::new(&log.config(), Origin::Coordinator);
        let checked = check(batch, &rules, clock::now_ms()).map_err(|invalid| invalid.code())?;
        Ok((replicas.append(id, checked, acks, epoch, timeout), log))
    });
    async {
        let (committed, log) = appended?;
        let result = committed.await.map(drop);
        if is_below_min_isr(result) {
            tracing::warn!(
                "{}: cannot store a coordinator's write, because fewer replicas are in sync than \
                 min.insync.replicas={}",
                log.partition(),
                log.config().min_insync_replicas
            );
        }
        result
    }
}

fn is_below_min_isr(result: Result<(), ErrorCode>) -> bool {
    matches!(result, Err(ErrorCode::NotEnoughReplicas | ErrorCode::NotEnoughReplicasAfterAppend))
}
