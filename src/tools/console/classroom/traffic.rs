//! Numbered records at a pace that the eye can follow, and a check that none of them is lost.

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
use zurau_client::producer::{Delivered, Outgoing, Producer, ProducerConfig};
use zurau_wire::ids::{LeaderEpoch, Offset, TopicName};

use super::{Classroom, Scene, properties};
use crate::console::Observer;

const BETWEEN_RECORDS: Duration = Duration::from_millis(150);
const BETWEEN_AUDITS: Duration = Duration::from_secs(1);
/// Longer than it takes to drop a stalled follower, which a write may have to wait for.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(6);
/// Of each partition. An older record keeps the verdict that it had.
const REMEMBERED: usize = 10_000;

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub struct Tally {
    pub acknowledged: u64,
    /// Refused, or given up on.
    pub failed: u64,
    /// Acknowledged, and not in the leader's log at the offset that was promised.
    pub lost: u64,
}

/// Dropping it ends both the writing and the checking.
pub struct Traffic {
    ledger: Arc<Ledger>,
    writing: JoinSet<()>,
    _auditing: JoinSet<()>,
}

pub struct Ledger {
    topic: TopicName,
    observer: Arc<Observer>,
    scene: watch::Sender<Scene>,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    tally: Tally,
    promises: BTreeMap<i32, VecDeque<Promise>>,
}

struct Promise {
    offset: Offset,
    number: u64,
    /// The leader epoch in which it was last looked for. Within one, a log only grows.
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
        let ledger = Arc::new(Ledger { topic, observer, scene, book: Mutex::default() });
        let (mut writing, mut auditing) = (JoinSet::new(), JoinSet::new());
        writing.spawn(ledger.clone().write(producer));
        auditing.spawn(ledger.clone().keep_auditing());
        Ok(Self { ledger, writing, _auditing: auditing })
    }

    pub fn stop_writing(&mut self) {
        self.writing.abort_all();
    }

    pub fn ledger(&self) -> Arc<Ledger> {
        self.ledger.clone()
    }
}

impl Ledger {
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
            producer.send(Outgoing::new(&self.topic, value.as_bytes())).await?.wait().await
        };
        let delivered = send.await.ok();
        self.edit(|book| book.enter(number, delivered));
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
        self.edit(|book| book.promises.values_mut().flatten().for_each(|it| it.checked_in = None));
        for index in self.partitions() {
            self.audit(index).await?;
        }
        Ok(self.book.lock().tally)
    }

    fn partitions(&self) -> Vec<i32> {
        self.book.lock().promises.keys().copied().collect()
    }

    /// Looks in the leader's log for the records that have not been looked for in its epoch.
    async fn audit(&self, index: i32) -> anyhow::Result<()> {
        let (partition, layout) = (self.topic.partition(index), self.observer.layout());
        let state = layout.partition(&partition).context("The topic has been deleted")?;
        let leader = self.observer.contact(state.leader.context("A partition has no leader")?)?;
        let due: BTreeMap<u64, Offset> = {
            let book = self.book.lock();
            let unchecked = book.promises[&index].iter().filter(|it| it.checked_in != state.epoch);
            unchecked.map(|promise| (promise.number, promise.offset)).collect()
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
        self.edit(|Book { tally, promises }| {
            let promises = promises.entry(index).or_default().iter_mut();
            for promise in promises.filter(|promise| due.contains_key(&promise.number)) {
                let kept = found.get(&promise.offset) == Some(&promise.number);
                let lost = !kept && promise.offset >= held.start;
                tally.lost = tally.lost + u64::from(lost) - u64::from(promise.lost);
                (promise.lost, promise.checked_in) = (lost, state.epoch);
            }
        });
        Ok(())
    }

    fn edit(&self, edit: impl FnOnce(&mut Book)) {
        let mut book = self.book.lock();
        edit(&mut book);
        self.scene.send_if_modified(|scene| scene.tally.replace(book.tally) != scene.tally);
    }
}

impl Book {
    fn enter(&mut self, number: u64, delivered: Option<Delivered>) {
        let Some(Delivered { partition, offset: Some(offset), .. }) = delivered else {
            self.tally.failed += 1;
            return;
        };
        self.tally.acknowledged += 1;
        let promises = self.promises.entry(partition).or_default();
        if promises.len() == REMEMBERED {
            promises.pop_front();
        }
        promises.push_back(Promise { offset, number, checked_in: None, lost: false });
    }
}

fn number_in(value: &[u8]) -> Option<u64> {
    str::from_utf8(value).ok()?.strip_prefix("order ")?.parse().ok()
}
