//! The demo's producer: it writes numbered records slowly, and checks that no acknowledged one is
//! lost.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep};
use zurau_client::ConnectionOptions;
use zurau_client::cluster::Cluster;
use zurau_client::producer::{Producer, ProducerConfig, ProducerRecord, RecordMetadata};
use zurau_wire::ids::{LeaderEpoch, Offset, TopicName};

use super::{Classroom, ClientsView, properties};
use crate::console::Observer;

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

/// Dropping it ends both the writing and the checking.
pub struct Traffic {
    auditor: Arc<Auditor>,
    writing: JoinSet<()>,
    _auditing: JoinSet<()>,
}

pub struct Auditor {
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
    pub async fn start(room: &Classroom, topic: &TopicName, acks: &str) -> anyhow::Result<Self> {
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

    pub fn stop_writing(&mut self) {
        self.writing.abort_all();
    }

    pub fn auditor(&self) -> Arc<Auditor> {
        self.auditor.clone()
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

    pub async fn audit_all(&self) -> anyhow::Result<Tally> {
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
