//! Drives the two real coordinators, as `coordinator::driver` does, and carries their markers.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, join_all};
use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use zurau_broker::coordinator::{Coordinator, Effect, Entry, InternalRecord, Now, Producer, Reply};
use zurau_broker::group::{GroupCoordinator, GroupSettings};
use zurau_broker::replication::RoleChange;
use zurau_broker::transaction::markers::find_leaders;
use zurau_broker::transaction::{Markers, TransactionCoordinator, TransactionSettings};
use zurau_wire::ids::{CoordinatorEpoch, LeaderEpoch, Offset, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Marker;

use super::Broker;
use crate::disk::{Batch, Content};
use crate::network::Straggling;
use crate::scheduler::{instant, now, sleep};

const HOUR: Duration = Duration::from_secs(3600);

type Job<C> = Box<dyn FnOnce(&mut C, Now)>;

/// What differs between the two coordinators.
trait SimulatedCoordinator: Coordinator {
    const RESUMES_WHEN_COMMITTED: bool;

    fn settings() -> Self::Settings;

    fn slot(broker: &Broker) -> &CoordinatorSlot<Self>;

    fn run(
        broker: Rc<Broker>,
        task: Self::Task,
        epoch: CoordinatorEpoch,
    ) -> LocalBoxFuture<'static, Job<Self>>;
}

/// The way to a coordinator that has loaded, closed once it has resigned.
pub struct CoordinatorSlot<C> {
    jobs: RefCell<Option<mpsc::UnboundedSender<Job<C>>>>,
    /// The log's end when it was loaded.
    pub loaded: Cell<Offset>,
}

impl<C> Default for CoordinatorSlot<C> {
    fn default() -> Self {
        Self { jobs: RefCell::default(), loaded: Cell::default() }
    }
}

impl<C> CoordinatorSlot<C> {
    pub async fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut C, Now, Reply<T>) + 'static,
    ) -> Result<T, ErrorCode> {
        let (sender, answer) = oneshot::channel();
        let reply = Reply::new(|answer| drop(sender.send(answer)));
        let job: Job<C> = Box::new(|coordinator, now| request(coordinator, now, reply));
        drop(self.jobs.borrow().as_ref().ok_or(ErrorCode::NotCoordinator)?.send(job));
        answer.await.unwrap_or(Err(ErrorCode::NotCoordinator))
    }
}

impl Broker {
    pub(super) fn start_coordinators(self: &Rc<Self>) {
        let topics = &self.world.topics;
        self.process.spawn(follow_roles::<GroupCoordinator>(self.clone(), topics.offsets.clone()));
        self.process.spawn(follow_roles::<TransactionCoordinator>(
            self.clone(),
            topics.transactions.clone(),
        ));
    }

    async fn mark(
        &self,
        id: &TopicPartition,
        by: Producer,
        marker: Marker,
    ) -> Result<(), ErrorCode> {
        if *id == self.world.topics.offsets {
            return self
                .groups
                .ask(move |it, _, reply| it.end_transaction(by, marker, reply))
                .await;
        }
        let batch = encode::<zurau_broker::group::OffsetsRecord>(&Entry::Marker(by, marker));
        self.produce(id, batch, None).await.map(drop)
    }
}

fn clock() -> Now {
    Now { instant: instant(), timestamp: now() as i64 }
}

/// Runs a coordinator for each leader epoch in which the broker leads the partition.
fn follow_roles<C: SimulatedCoordinator>(
    broker: Rc<Broker>,
    id: TopicPartition,
) -> impl Future<Output = ()> {
    let mut roles = broker.replicas.watch_roles(id.topic.clone());
    async move {
        let mut _running = None;
        while let Some(RoleChange { epoch, .. }) = roles.recv().await {
            _running =
                epoch.map(|it| broker.process.start(drive::<C>(broker.clone(), id.clone(), it)));
        }
    }
}

async fn drive<C: SimulatedCoordinator>(
    broker: Rc<Broker>,
    id: TopicPartition,
    epoch: LeaderEpoch,
) {
    let Ok(partition) = broker.replicas.get(&id) else { return };
    let (mut stored, batches) =
        (C::Stored::default(), partition.log().contents.borrow().batches.clone());
    batches.iter().flatten().for_each(|batch| C::replay(&mut stored, &decode(batch)));
    partition.writes_released().await;
    if C::RESUMES_WHEN_COMMITTED && !partition.all_committed().await {
        return;
    }
    broker.world.note("coordinator loaded", format_args!("{id} on {}", broker.id));
    let mut coordinator = C::resume(stored, C::settings(), clock());
    let (sender, mut jobs) = mpsc::unbounded_channel();
    C::slot(&broker).jobs.replace(Some(sender));
    C::slot(&broker).loaded.set(Offset(batches.len() as i64));

    let (mut writes, mut tasks) = (FuturesOrdered::new(), FuturesUnordered::new());
    loop {
        for effect in coordinator.take_effects() {
            match effect {
                Effect::Write(entry) => {
                    writes.push_back(broker.produce(&id, encode(&entry), Some(epoch)))
                }
                Effect::Decide(it) => broker.world.trace(format_args!("{}: {it}", broker.id)),
                Effect::Run(task) => {
                    tasks.push(C::run(broker.clone(), task, CoordinatorEpoch(epoch.0)))
                }
            }
        }
        let until_due = coordinator.deadline().saturating_duration_since(instant());
        tokio::select! {
            biased;
            Some(job) = jobs.recv() => job(&mut coordinator, clock()),
            Some(result) = writes.next() => coordinator.written(result.map(drop), clock()),
            Some(report) = tasks.next() => report(&mut coordinator, clock()),
            () = sleep(until_due.as_millis() as u64) => coordinator.tick(clock()),
        }
    }
}

fn encode<R: InternalRecord>(entry: &Entry<R>) -> Batch {
    let records =
        || Content::Records(entry.records().iter().map(|it| (it.key(), it.value())).collect());
    match *entry {
        Entry::Records(_) => Batch::new(records()),
        Entry::Transactional(producer, _) => Batch::new(records()).by(producer, 0).transactional(),
        Entry::Marker(producer, marker) => {
            Batch::new(Content::Marker(marker)).by(producer, -1).transactional()
        }
    }
}

fn decode<R: InternalRecord>(batch: &Batch) -> Entry<R> {
    let records = match &batch.content {
        Content::Records(records) => records.iter(),
        Content::Marker(marker) => return Entry::Marker(batch.producer(), *marker),
        Content::Value(_) => unreachable!("no client writes to an internal topic"),
    };
    let decode = |(key, value): &(Vec<u8>, Option<Vec<u8>>)| R::decode(key, value.as_deref());
    let records = records.map(decode).collect::<Result<_, _>>().expect("a coordinator wrote them");
    if batch.header.is_transactional {
        Entry::Transactional(batch.producer(), records)
    } else {
        Entry::Records(records)
    }
}

impl SimulatedCoordinator for GroupCoordinator {
    const RESUMES_WHEN_COMMITTED: bool = false;

    fn settings() -> GroupSettings {
        GroupSettings {
            session_timeouts_ms: 1..=60_000,
            initial_rebalance_delay: Duration::from_millis(30),
            max_size: 100,
            max_metadata_length: 0,
            retention_ms: HOUR.as_millis() as i64,
            retention_check_interval: Duration::from_secs(1),
        }
    }

    fn slot(broker: &Broker) -> &CoordinatorSlot<Self> {
        &broker.groups
    }

    fn run(
        _: Rc<Broker>,
        never: Self::Task,
        _: CoordinatorEpoch,
    ) -> LocalBoxFuture<'static, Job<Self>> {
        match never {}
    }
}

impl SimulatedCoordinator for TransactionCoordinator {
    const RESUMES_WHEN_COMMITTED: bool = true;

    fn settings() -> TransactionSettings {
        TransactionSettings {
            timeout_check_interval: Duration::from_millis(200),
            id_expiration_ms: HOUR.as_millis() as i64,
            expiration_check_interval: HOUR,
        }
    }

    fn slot(broker: &Broker) -> &CoordinatorSlot<Self> {
        &broker.transactions
    }

    fn run(
        broker: Rc<Broker>,
        markers: Markers,
        coordinator_epoch: CoordinatorEpoch,
    ) -> LocalBoxFuture<'static, Job<Self>> {
        let Markers { id, producer, outcome, partitions } = markers;
        let marker = Marker { outcome, coordinator_epoch };
        let (mut results, by_leader) = find_leaders(&broker.metadata.view(), &partitions);
        let send = async move {
            let routes = by_leader.iter().flat_map(|(to, ids)| ids.iter().map(move |id| (*to, id)));
            let deliveries = routes.map(async |(to, partition)| {
                let (id, from) = (partition.clone(), broker.node());
                let mark = async move |to: Rc<Broker>| to.mark(&id, producer, marker).await;
                (partition.clone(), broker.world.call(from, to, Straggling::Excluded, mark).await)
            });
            results.extend(join_all(deliveries).await);
            Box::new(move |it: &mut Self, now| it.markers_answered(&id, results, now)) as Job<Self>
        };
        send.boxed_local()
    }
}
