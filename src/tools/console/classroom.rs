//! The demo's cluster, with the faults and the clients that a teacher or a lesson runs against it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{MissedTickBehavior, interval, sleep};
use zurau_client::ConnectionOptions;
use zurau_client::cluster::Cluster;
use zurau_client::consumer::{Consumer, ConsumerConfig, Event, Subscription};
use zurau_client::producer::{Producer, ProducerConfig, ProducerRecord, RecordMetadata};
use zurau_wire::clock::now_ms;
use zurau_wire::config::Properties;
use zurau_wire::ids::{Address, BrokerId, LeaderEpoch, Offset, TopicName, TopicPartition};
use zurau_zk::{ConfigEntity, EntityConfig, QuotaName};

use super::lessons::Lesson;
use super::recording::Weight;
use super::recording::sources::FAST;
use super::{ClusterAddress, Lane, Observer, until, wait_for};
use crate::demo::{DemoEvent, FaultRequest, Faults, Injected, LocalCluster};

pub const MOST_READERS: usize = 9;

pub struct Classroom {
    pub observer: Arc<Observer>,
    pub faults: Faults,
    pub(super) scene: watch::Sender<ClientsView>,
    /// A client that starts from these addresses talks through the relays.
    pub(super) relays: Vec<Address>,
    traffic: Mutex<Option<Traffic>>,
    readers: Mutex<Vec<Reader>>,
    /// Counts the faults, and the changes of clients, that did not come from a lesson.
    pub(super) changes_by_hand: watch::Sender<u64>,
    is_lesson_injecting: AtomicBool,
    /// The client ids that a lesson has given quotas.
    limited_clients: Mutex<BTreeSet<String>>,
    /// The names that lessons have taken for topics and groups. A new group is listed only later.
    pub(super) given_names: Mutex<BTreeSet<String>>,
    /// The teacher's own lessons.
    pub(super) own_lessons: Mutex<Vec<Arc<Lesson>>>,
}

/// What the classroom's own clients are doing.
#[derive(Default, Serialize)]
pub struct ClientsView {
    /// The topic that traffic goes to.
    producing: Option<TopicName>,
    pub tally: Option<Tally>,
    /// By client id.
    pub readers: BTreeMap<String, ReaderView>,
}

impl Classroom {
    /// Returns once the observer has read the cluster. The returned future injects the faults, and
    /// must be polled for as long as the classroom is used.
    pub async fn open(
        cluster: &mut LocalCluster,
    ) -> anyhow::Result<(Arc<Self>, impl Future<Output = Infallible>)> {
        let route = ClusterAddress {
            zookeeper: cluster.zookeeper_connect().to_owned(),
            ..ClusterAddress::default()
        };
        let (observer, observing) = Observer::start(route).await?;
        let seen = until(&observer.layout, |layout| layout.complete.then_some(()));
        wait_for("a first look at ZooKeeper", seen).await?;
        let (faults, injector) = Faults::new(cluster);
        let relays = cluster.brokers.iter().filter_map(|broker| broker.relay().cloned()).collect();
        let room = Arc::new(Self {
            observer,
            faults,
            scene: watch::Sender::default(),
            relays,
            traffic: Mutex::default(),
            readers: Mutex::default(),
            changes_by_hand: watch::Sender::default(),
            is_lesson_injecting: AtomicBool::new(false),
            limited_clients: Mutex::default(),
            given_names: Mutex::default(),
            own_lessons: Mutex::default(),
        });
        let (recording, conditions) = (&room.observer.recording, &room.faults.network.conditions);
        recording
            .follow("conditions", Weight::Decision, conditions, Duration::ZERO, |it| json!(it));
        let servers = &room.faults.zookeeper_servers;
        recording.follow("zookeepers", Weight::Decision, servers, FAST, |it| json!(it));
        recording.follow("scene", Weight::Traffic, &room.scene, FAST * 4, |it| json!(it));
        let reporting = room.clone();
        let operating = async move {
            let _observing = observing;
            injector.run(cluster, |demo_event| reporting.report(&demo_event)).await
        };
        Ok((room, operating))
    }

    fn report(&self, demo_event: &DemoEvent) {
        let time_ms = match demo_event {
            DemoEvent::Fault(injected) => injected.time_ms,
            _ => now_ms(),
        };
        self.observer.note(lane_of(demo_event), time_ms, demo_event);
        let is_fault = matches!(demo_event, DemoEvent::Fault(_));
        if is_fault && !self.is_lesson_injecting.load(Ordering::SeqCst) {
            self.note_change_by_hand();
        }
    }

    pub(super) fn note_change_by_hand(&self) {
        self.changes_by_hand.send_modify(|count| *count += 1);
    }

    /// Injects a fault of a lesson.
    pub(super) async fn inject(&self, request: FaultRequest) -> anyhow::Result<Injected> {
        self.is_lesson_injecting.store(true, Ordering::SeqCst);
        let injected = self.faults.apply(request).await;
        self.is_lesson_injecting.store(false, Ordering::SeqCst);
        Ok(injected?)
    }

    /// Adds a teacher's own lessons to those in the page.
    pub fn offer(&self, lessons: &[Arc<Lesson>]) {
        let cards: Vec<_> = lessons.iter().map(|lesson| lesson.card()).collect();
        self.observer.recording.announce("own_lessons", &cards);
        *self.own_lessons.lock() = lessons.to_vec();
    }

    pub(super) fn brokers(&self) -> Vec<BrokerId> {
        self.faults.network.conditions.borrow().keys().copied().collect()
    }

    /// Takes the place of any earlier traffic, and starts a new tally.
    pub(super) async fn start_traffic(&self, topic: &TopicName, acks: &str) -> anyhow::Result<()> {
        self.forget_traffic();
        self.observer.prefer_topic(topic);
        *self.traffic.lock() = Some(Traffic::new(self, topic, acks));
        self.resume_traffic().await
    }

    /// Whether the latest traffic, running or not, is of this kind.
    pub(super) fn has_traffic(&self, topic: &TopicName, acks: &str) -> bool {
        self.traffic.lock().as_ref().is_some_and(|it| it.auditor.topic == *topic && it.acks == acks)
    }

    /// Lets traffic that has been stopped go on, with the same tally.
    pub(super) async fn resume_traffic(&self) -> anyhow::Result<()> {
        let stopped = |traffic: &Traffic| traffic.writing.is_empty().then(|| traffic.acks.clone());
        let Some(acks) = self.traffic.lock().as_ref().and_then(stopped) else { return Ok(()) };
        let producer = Traffic::connect(self, &acks).await?;
        if let Some(traffic) = self.traffic.lock().as_mut().filter(|it| it.writing.is_empty()) {
            traffic.writing.spawn(traffic.auditor.clone().write(producer));
            self.scene.send_modify(|scene| scene.producing = Some(traffic.auditor.topic.clone()));
        }
        Ok(())
    }

    /// Stops producing. Acknowledged records are still audited.
    pub(super) fn stop_traffic(&self) {
        self.traffic.lock().iter_mut().for_each(|traffic| traffic.writing = JoinSet::new());
        self.scene.send_modify(|scene| scene.producing = None);
    }

    pub(super) fn forget_traffic(&self) {
        *self.traffic.lock() = None;
        self.scene.send_modify(|scene| (scene.producing, scene.tally) = (None, None));
    }

    /// Checks every acknowledged record again, now.
    pub(super) async fn audit(&self) -> anyhow::Result<Tally> {
        let auditor = self.traffic.lock().as_ref().map(|traffic| traffic.auditor.clone());
        auditor.context("There has been no traffic")?.audit_all().await
    }

    /// Starts a consumer. Its client id is `C` and the next number.
    pub(super) fn add_reader(&self, plan: &ReaderPlan) -> anyhow::Result<()> {
        let mut readers = self.readers.lock();
        ensure!(readers.len() < MOST_READERS, "The demo runs at most {MOST_READERS} consumers");
        let name = format!("C{}", readers.len() + 1);
        readers.push(Reader::start(self, &name, plan)?);
        Ok(())
    }

    /// The latest `count` consumers commit and leave.
    pub(super) async fn remove_readers(&self, count: usize) {
        let leaving = {
            let mut readers = self.readers.lock();
            let staying = readers.len().saturating_sub(count);
            readers.split_off(staying)
        };
        join_all(leaving.into_iter().map(Reader::close)).await;
    }

    /// Gives a client id these quotas and no others, as `kafka-configs` does.
    pub(super) async fn set_quotas(&self, client: &str, rates: &Properties) -> anyhow::Result<()> {
        self.limited_clients.lock().insert(client.to_owned());
        let entity = ConfigEntity::Client(QuotaName::Named(client.to_owned()));
        let edit = |config: &mut EntityConfig| {
            config.clear();
            config.extend(rates.clone());
            Ok::<_, Infallible>(())
        };
        self.observer.zookeeper()?.edit_config(&entity, edit).await??;
        if rates.is_empty() {
            self.limited_clients.lock().remove(client);
        }
        Ok(())
    }

    /// Undoes every fault and every lesson's quota, and stops all clients.
    pub(super) async fn reset(&self) -> anyhow::Result<()> {
        // A lesson may have been left in the middle of a fault.
        self.is_lesson_injecting.store(false, Ordering::SeqCst);
        self.stop_traffic();
        self.faults.undo_all().await?;
        let limited = self.limited_clients.lock().clone();
        for client in limited {
            self.set_quotas(&client, &Properties::new()).await?;
        }
        self.remove_readers(usize::MAX).await;
        Ok(())
    }
}

fn lane_of(demo_event: &DemoEvent) -> Lane {
    demo_event.broker().map_or(Lane::Zookeeper, Lane::Launcher)
}

pub fn properties(pairs: &[(&str, &str)]) -> Properties {
    pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

const BETWEEN_RECORDS: Duration = Duration::from_millis(150);
const BETWEEN_AUDITS: Duration = Duration::from_secs(1);
/// Longer than it takes to drop a stalled follower, which a write may have to wait for.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(6);
/// How many acknowledged records of each partition are audited. Older ones keep their last result.
const REMEMBERED: usize = 10_000;

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub struct Tally {
    pub acknowledged: u64,
    /// Refused, or given up on.
    pub failed: u64,
    /// Acknowledged, but missing from the leader's log at the acknowledged offset.
    pub lost: u64,
}

/// The demo's producer: it writes numbered records slowly, and checks that no acknowledged one is
/// lost.
///
/// Dropping it ends both the writing and the checking.
struct Traffic {
    auditor: Arc<Auditor>,
    acks: String,
    /// Empty while the traffic is stopped.
    writing: JoinSet<()>,
    _auditing: JoinSet<()>,
}

struct Auditor {
    topic: TopicName,
    observer: Arc<Observer>,
    scene: watch::Sender<ClientsView>,
    audit_state: Mutex<AuditState>,
}

#[derive(Default)]
struct AuditState {
    tally: Tally,
    /// The number of the latest record that was sent.
    sent: u64,
    acked_records: BTreeMap<i32, VecDeque<AckedRecord>>,
}

struct AckedRecord {
    offset: Offset,
    number: u64,
    /// The leader epoch of the last check. A log only grows within an epoch, so one check is
    /// enough.
    checked_in: Option<LeaderEpoch>,
    lost: bool,
}

impl Traffic {
    /// Audits at once, and writes once it is given a producer.
    fn new(room: &Classroom, topic: &TopicName, acks: &str) -> Self {
        let (topic, observer, scene) = (topic.clone(), room.observer.clone(), room.scene.clone());
        let auditor = Arc::new(Auditor { topic, observer, scene, audit_state: Mutex::default() });
        let mut auditing = JoinSet::new();
        auditing.spawn(auditor.clone().keep_auditing());
        Self { auditor, acks: acks.to_owned(), writing: JoinSet::new(), _auditing: auditing }
    }

    async fn connect(room: &Classroom, acks: &str) -> anyhow::Result<Producer> {
        let config = ProducerConfig::take_from(&mut properties(&[
            ("acks", acks),
            ("partitioner.class", "RoundRobinPartitioner"),
            ("delivery.timeout.ms", "15000"),
            ("metadata.max.age.ms", "2000"),
        ]))?;
        let options = ConnectionOptions::new("traffic", REQUEST_TIMEOUT);
        let cluster = Cluster::new(room.observer.layout().bootstrap(), options);
        Ok(Producer::connect(cluster, config).await?)
    }
}

impl Auditor {
    async fn write(self: Arc<Self>, producer: Producer) {
        let (mut pace, mut pending) = (interval(BETWEEN_RECORDS), FuturesUnordered::new());
        pace.set_missed_tick_behavior(MissedTickBehavior::Skip);
        // Writing to a topic that has been deleted would create it again.
        while self.observer.layout().topics.contains_key(&self.topic) {
            tokio::select! {
                _ = pace.tick() => pending.push(self.send(&producer)),
                Some(()) = pending.next() => {}
            }
        }
        self.scene.send_modify(|scene| scene.producing = None);
    }

    async fn send(&self, producer: &Producer) {
        let number = {
            let mut audit_state = self.audit_state.lock();
            audit_state.sent += 1;
            audit_state.sent
        };
        let value = format!("order {number}");
        let send = async {
            producer.send(ProducerRecord::new(&self.topic, value.as_bytes())).await?.wait().await
        };
        let delivered = send.await.ok();
        self.edit(|audit_state| audit_state.enter(number, delivered));
    }

    async fn keep_auditing(self: Arc<Self>) {
        loop {
            for index in self.partitions() {
                // A partition without a leader that answers is tried again next time.
                let _ = self.audit(index).await;
            }
            sleep(BETWEEN_AUDITS).await;
        }
    }

    async fn audit_all(&self) -> anyhow::Result<Tally> {
        self.edit(|audit_state| {
            audit_state.acked_records.values_mut().flatten().for_each(|it| it.checked_in = None)
        });
        for index in self.partitions() {
            self.audit(index).await?;
        }
        Ok(self.audit_state.lock().tally)
    }

    fn partitions(&self) -> Vec<i32> {
        self.audit_state.lock().acked_records.keys().copied().collect()
    }

    /// Looks in the leader's log for the records that have not been checked in its leader epoch.
    async fn audit(&self, index: i32) -> anyhow::Result<()> {
        let (partition, layout) = (self.topic.partition(index), self.observer.layout());
        let state = layout.partition(&partition).context("The topic has been deleted")?;
        let leader =
            self.observer.broker_client(state.leader.context("A partition has no leader")?)?;
        let due: BTreeMap<u64, Offset> = {
            let audit_state = self.audit_state.lock();
            let unchecked =
                audit_state.acked_records[&index].iter().filter(|it| it.checked_in != state.epoch);
            unchecked.map(|acked| (acked.number, acked.offset)).collect()
        };
        let Some(&first) = due.values().min() else { return Ok(()) };

        let held = leader.span(&partition).await?;
        let mut found = BTreeMap::new();
        let span = first.max(held.start)..held.end;
        let scan = leader.scan(&partition, span, |_, record| {
            found.extend(record.value.and_then(number_in).map(|number| (record.offset, number)));
            ControlFlow::Continue(())
        });
        scan.await?;
        self.edit(|AuditState { tally, acked_records, .. }| {
            let acked_records = acked_records.entry(index).or_default().iter_mut();
            for acked in acked_records.filter(|acked| due.contains_key(&acked.number)) {
                let kept = found.get(&acked.offset) == Some(&acked.number);
                let lost = !kept && acked.offset >= held.start;
                tally.lost = tally.lost + u64::from(lost) - u64::from(acked.lost);
                (acked.lost, acked.checked_in) = (lost, state.epoch);
            }
        });
        Ok(())
    }

    fn edit(&self, edit: impl FnOnce(&mut AuditState)) {
        let mut audit_state = self.audit_state.lock();
        edit(&mut audit_state);
        self.scene.send_if_modified(|scene| scene.tally.replace(audit_state.tally) != scene.tally);
    }
}

impl AuditState {
    fn enter(&mut self, number: u64, delivered: Option<RecordMetadata>) {
        let Some(RecordMetadata { partition, offset: Some(offset), .. }) = delivered else {
            self.tally.failed += 1;
            return;
        };
        self.tally.acknowledged += 1;
        let acked_records = self.acked_records.entry(partition).or_default();
        if acked_records.len() == REMEMBERED {
            acked_records.pop_front();
        }
        acked_records.push_back(AckedRecord { offset, number, checked_in: None, lost: false });
    }
}

fn number_in(value: &[u8]) -> Option<u64> {
    str::from_utf8(value).ok()?.strip_prefix("order ")?.parse().ok()
}

const AFTER_AN_ERROR: Duration = Duration::from_millis(500);
/// Short times, so that a rebalance and a commit show at once.
const DEFAULTS: [(&str, &str); 6] = [
    ("group.id", "readers"),
    ("auto.offset.reset", "earliest"),
    ("auto.commit.interval.ms", "400"),
    ("heartbeat.interval.ms", "200"),
    ("metadata.max.age.ms", "2000"),
    ("allow.auto.create.topics", "false"),
];

/// A demo consumer's settings: these, on top of the demo's own.
pub fn reader_config(settings: Properties) -> anyhow::Result<ConsumerConfig> {
    let mut settings = properties(&DEFAULTS).into_iter().chain(settings).collect();
    Ok(ConsumerConfig::take_from(&mut settings)?)
}

#[derive(Default)]
pub struct ReaderPlan {
    pub topics: Vec<TopicName>,
    pub settings: Properties,
    /// How long the consumer takes over each record.
    pub work: Duration,
}

#[derive(Clone, Default, Serialize)]
pub struct ReaderView {
    pub group: Option<String>,
    pub topics: Vec<TopicName>,
    /// `None` while the group rebalances.
    pub partitions: Option<Vec<TopicPartition>>,
    pub records: u64,
}

/// A demo consumer, which reports its assignment and how many records it has read.
struct Reader {
    leave: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Reader {
    fn start(room: &Classroom, name: &str, plan: &ReaderPlan) -> anyhow::Result<Self> {
        let config = reader_config(plan.settings.clone())?;
        let (group, topics) = (config.group_id.clone(), plan.topics.clone());
        let entry = ReaderView { group, topics, ..ReaderView::default() };
        let subscription = Subscription::Topics(plan.topics.clone());
        let consumer = Consumer::subscribe(room.observer.client(name), config, subscription)?;
        room.scene.send_modify(|scene| scene.readers.extend([(name.to_owned(), entry)]));
        let (leave, told_to_leave) = oneshot::channel();
        let reading = read(consumer, name.to_owned(), plan.work, room.scene.clone(), told_to_leave);
        Ok(Self { leave, task: tokio::spawn(reading) })
    }

    async fn close(self) {
        drop(self.leave);
        let _ = self.task.await;
    }
}

async fn read(
    mut consumer: Consumer,
    name: String,
    work: Duration,
    scene: watch::Sender<ClientsView>,
    mut told_to_leave: oneshot::Receiver<()>,
) {
    loop {
        let next = async {
            let event = consumer.poll().await;
            if let Ok(Event::Records(fetched)) = &event
                && !work.is_zero()
            {
                sleep(work * fetched.records().count() as u32).await;
            }
            event
        };
        let event = tokio::select! {
            biased;
            _ = &mut told_to_leave => break,
            event = next => event,
        };
        let Ok(event) = event else {
            sleep(AFTER_AN_ERROR).await;
            continue;
        };
        scene.send_modify(|scene| {
            let reader = scene.readers.entry(name.clone()).or_default();
            match event {
                Event::Records(fetched) => reader.records += fetched.records().count() as u64,
                Event::Assigned(_) => reader.partitions = Some(consumer.assignment()),
                Event::Revoked(_) | Event::Lost(_) => reader.partitions = None,
                Event::Delayed(_) => {}
            }
        });
    }
    scene.send_modify(|scene| drop(scene.readers.remove(&name)));
    // If the last commit fails, the next member reads a few records again.
    let _ = consumer.close().await;
}
