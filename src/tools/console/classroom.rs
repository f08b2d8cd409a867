//! The demo's cluster, with the faults and the clients that a teacher or a lesson runs against it.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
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

use super::recording::Weight;
use super::recording::sources::FAST;
use super::{ClusterAddress, Lane, Observer, until, wait_for};
use crate::demo::{DemoEvent, Faults, LocalCluster};

pub struct Classroom {
    pub observer: Arc<Observer>,
    pub faults: Faults,
    pub(super) scene: watch::Sender<ClientsView>,
    /// A client that starts from these addresses talks through the relays.
    pub(super) relays: Vec<Address>,
    traffic: Mutex<Option<Traffic>>,
    readers: Mutex<Vec<Reader>>,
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
        let (scene, traffic, readers) = Default::default();
        let room = Self { observer: observer.clone(), faults, scene, relays, traffic, readers };
        let (recording, conditions) = (&observer.recording, &room.faults.network.conditions);
        recording
            .follow("conditions", Weight::Decision, conditions, Duration::ZERO, |it| json!(it));
        let servers = &room.faults.zookeeper_servers;
        recording.follow("zookeepers", Weight::Decision, servers, FAST, |it| json!(it));
        recording.follow("scene", Weight::Traffic, &room.scene, FAST * 4, |it| json!(it));
        let operating = async move {
            let _observing = observing;
            injector
                .run(cluster, |demo_event| {
                    observer.note(lane_of(&demo_event), now_ms(), &demo_event)
                })
                .await
        };
        Ok((Arc::new(room), operating))
    }

    pub(super) fn brokers(&self) -> Vec<BrokerId> {
        self.faults.network.conditions.borrow().keys().copied().collect()
    }

    /// Takes the place of any earlier traffic, and starts a new tally.
    pub(super) async fn start_traffic(&self, topic: &TopicName, acks: &str) -> anyhow::Result<()> {
        self.forget_traffic();
        let traffic = Traffic::start(self, topic, acks).await?;
        *self.traffic.lock() = Some(traffic);
        self.scene.send_modify(|scene| scene.producing = Some(topic.clone()));
        Ok(())
    }

    /// Stops producing. Acknowledged records are still audited.
    pub(super) fn stop_traffic(&self) {
        self.traffic.lock().iter_mut().for_each(|traffic| traffic.writing.abort_all());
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

    /// Starts a consumer, and gives its client id.
    pub(super) fn add_reader(
        &self,
        topics: &[TopicName],
        settings: &[(&str, &str)],
    ) -> anyhow::Result<String> {
        let mut readers = self.readers.lock();
        let mut settings = properties(settings);
        let name = settings.remove("client.id").unwrap_or(format!("C{}", readers.len() + 1));
        readers.push(Reader::start(self, &name, topics, settings)?);
        Ok(name)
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

    /// Undoes every fault, and stops all clients.
    pub(super) async fn reset(&self) -> anyhow::Result<()> {
        self.stop_traffic();
        self.faults.undo_all().await?;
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
    async fn start(room: &Classroom, topic: &TopicName, acks: &str) -> anyhow::Result<Self> {
        let config = ProducerConfig::take_from(&mut properties(&[
            ("acks", acks),
            ("partitioner.class", "RoundRobinPartitioner"),
            ("delivery.timeout.ms", "15000"),
            ("metadata.max.age.ms", "2000"),
        ]))?;
        let options = ConnectionOptions::new("traffic", REQUEST_TIMEOUT);
        let cluster = Cluster::new(room.observer.layout().bootstrap(), options);
        let producer = Producer::connect(cluster, config).await?;

        let (topic, observer, scene) = (topic.clone(), room.observer.clone(), room.scene.clone());
        let auditor = Arc::new(Auditor { topic, observer, scene, audit_state: Mutex::default() });
        let (mut writing, mut auditing) = (JoinSet::new(), JoinSet::new());
        writing.spawn(auditor.clone().write(producer));
        auditing.spawn(auditor.clone().keep_auditing());
        Ok(Self { auditor, writing, _auditing: auditing })
    }
}

impl Auditor {
    async fn write(self: Arc<Self>, producer: Producer) {
        let (mut pace, mut pending) = (interval(BETWEEN_RECORDS), FuturesUnordered::new());
        pace.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut sends = (1..).map(|number| self.send(&producer, number));
        // Writing to a topic that has been deleted would create it again.
        while self.observer.layout().topics.contains_key(&self.topic) {
            tokio::select! {
                _ = pace.tick() => pending.extend(sends.next()),
                Some(()) = pending.next() => {}
            }
        }
        self.scene.send_modify(|scene| scene.producing = None);
    }

    async fn send(&self, producer: &Producer, number: u64) {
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
        self.edit(|AuditState { tally, acked_records }| {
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

#[derive(Clone, Default, Serialize)]
pub struct ReaderView {
    group: Option<String>,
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
    fn start(
        room: &Classroom,
        name: &str,
        topics: &[TopicName],
        settings: Properties,
    ) -> anyhow::Result<Self> {
        let mut settings = properties(&DEFAULTS).into_iter().chain(settings).collect();
        let config = ConsumerConfig::take_from(&mut settings)?;
        let entry = ReaderView { group: config.group_id.clone(), ..ReaderView::default() };
        let subscription = Subscription::Topics(topics.to_vec());
        let consumer = Consumer::subscribe(room.observer.client(name), config, subscription)?;
        room.scene.send_modify(|scene| scene.readers.extend([(name.to_owned(), entry)]));
        let (leave, told_to_leave) = oneshot::channel();
        let reading = read(consumer, name.to_owned(), room.scene.clone(), told_to_leave);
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
    scene: watch::Sender<ClientsView>,
    mut told_to_leave: oneshot::Receiver<()>,
) {
    loop {
        let event = tokio::select! {
            biased;
            _ = &mut told_to_leave => break,
            event = consumer.poll() => event,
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
