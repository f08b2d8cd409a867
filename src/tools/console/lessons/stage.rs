//! What the actions of one run share: the cluster, the values of the lesson's names, and what has
//! been written so far.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::time::sleep;
use zurau_client::cluster::Topics;
use zurau_client::producer::Producer;
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{BrokerId, Offset, TopicName, TopicPartition};

use super::names::{Broker, Group, Number, Partition, Topic};
use super::progress::Beat;
use super::run::Audience;
use crate::console::observer::BrokerClient;
use crate::console::{Classroom, Picture, wait_for};
use crate::demo::{Condition, FaultRequest, Injected};

pub const ASK_AGAIN_AFTER: Duration = Duration::from_millis(40);
/// A lesson must not fill the disk, however often its actions repeat.
const MOST_MEGABYTES: usize = 100;
const DAY_MS: i64 = 24 * 3600 * 1000;

pub struct Stage {
    pub room: Arc<Classroom>,
    audience: Audience,
    /// The classroom's count when this stage was set.
    pub changes_by_hand: u64,
    /// The time of second 0 for records that the lesson stamps itself. It is a full hour, so that
    /// the minutes and seconds in a picture are those in the lesson's text.
    pub first_stamp_ms: i64,
    pub state: Mutex<StageState>,
    /// The producer of the lesson's transactions.
    pub transactional: tokio::sync::Mutex<Option<Producer>>,
}

#[derive(Default)]
pub struct StageState {
    names: Map<String, Value>,
    /// While earlier steps are played again, they tell nothing.
    pub is_silent: bool,
    /// Events and messages count from this time on.
    pub step_began_ms: i64,
    /// The time of the step's latest fault, or else of its beginning.
    pub clock_zero_ms: i64,
    /// Whether the lesson has started the traffic, which the teacher may have paused since.
    pub wants_traffic: bool,
    /// What the lesson has done to each broker. A process that has ended otherwise differs from it.
    conditions: BTreeMap<BrokerId, Condition>,
    pub latest_topic: Option<(TopicName, i32)>,
    /// How many records have been sent to each topic.
    pub sent: BTreeMap<TopicName, usize>,
    sent_bytes: usize,
    /// Every record that the lesson was told had been written, without its padding.
    pub acknowledged: BTreeMap<TopicPartition, Vec<(Offset, String)>>,
    /// The segment file that was looked at last, and its bytes then.
    pub segment_seen: (PathBuf, Vec<u8>),
}

/// Asks again and again, until `probe` finds something. A failure counts as not yet.
pub async fn eventually<T, Probe: Future<Output = Result<Option<T>>>>(
    mut probe: impl FnMut() -> Probe,
) -> T {
    loop {
        if let Ok(Some(found)) = probe().await {
            return found;
        }
        sleep(ASK_AGAIN_AFTER).await;
    }
}

impl Stage {
    /// Undoes all faults, names three brokers, and finds unused names for the topics and groups.
    pub async fn set(audience: Audience, own_names: &[String]) -> Result<Self> {
        let room = audience.room.clone();
        room.forget_traffic();
        room.reset().await?;
        let changes_by_hand = *room.changes_by_hand.borrow();
        let now = jiff::ZonedDateTime::now();
        let past_the_hour = i64::from(now.minute()) * 60 + i64::from(now.second());
        let first_stamp_ms = (now.timestamp().as_second() - past_the_hour) * 1000 - DAY_MS;
        let (state, transactional) = Default::default();
        let stage = Self { room, audience, changes_by_hand, first_stamp_ms, state, transactional };
        stage.note_conditions();
        wait_for("the brokers to serve", stage.cast()).await??;

        for name in own_names {
            stage.name(name, json!(stage.unused(name)));
        }
        Ok(stage)
    }

    /// The name, with a number after it if a topic or group has it already.
    fn unused(&self, name: &str) -> String {
        let (layout, groups) = (self.room.observer.layout(), self.room.observer.groups.borrow());
        let is_taken = |it: &str| layout.topics.contains_key(it) || groups.known.contains_key(it);
        let (mut candidate, mut nth) = (name.to_owned(), 1);
        while is_taken(&candidate) || !self.room.given_names.lock().insert(candidate.clone()) {
            nth += 1;
            candidate = format!("{name}{nth}");
        }
        candidate
    }

    pub fn is_disturbed(&self) -> bool {
        *self.room.changes_by_hand.borrow() != self.changes_by_hand
            || *self.room.faults.network.conditions.borrow() != self.state.lock().conditions
    }

    fn note_conditions(&self) {
        let conditions = self.room.faults.network.conditions.borrow().clone();
        self.state.lock().conditions = conditions;
    }

    pub async fn inject(&self, request: FaultRequest) -> Result<Injected> {
        self.state.lock().clock_zero_ms = now_ms();
        let injected = self.room.inject(request).await?;
        self.note_conditions();
        Ok(injected)
    }

    /// Waits until every broker serves. Then `c` is the controller, and `a` and `b` are two others.
    pub async fn cast(&self) -> Result<()> {
        let brokers = self.room.brokers();
        let c = self.until_serving(&brokers).await;
        let others = brokers.into_iter().filter(|&id| id != c).next_array();
        let [a, b] = others.context("Lessons need three brokers")?;
        for (name, broker) in [("a", a), ("b", b), ("c", c)] {
            self.name(name, json!(broker));
        }
        Ok(())
    }

    /// Waits until these brokers are registered and have heard from the controller, and gives that.
    pub async fn until_serving(&self, brokers: &[BrokerId]) -> BrokerId {
        eventually(|| self.agreed_controller(brokers)).await
    }

    async fn agreed_controller(&self, brokers: &[BrokerId]) -> Result<Option<BrokerId>> {
        let layout = self.room.observer.layout();
        let controller = layout.controller.map(|controller| controller.broker);
        for &broker in brokers {
            let heard = self.client(broker)?.admin.metadata_at(broker, Topics::Named(&[])).await?;
            let agrees = heard.controller == controller
                && heard.brokers.keys().eq(layout.brokers.keys())
                && heard.brokers.contains_key(&broker);
            if !agrees {
                return Ok(None);
            }
        }
        Ok(controller)
    }

    pub fn tell(&self, beat: Beat) {
        if !self.state.lock().is_silent {
            self.audience.tell(beat);
        }
    }

    /// The picture of a step that names none.
    pub fn show_latest_topic(&self) {
        let Some((topic, partitions)) = self.state.lock().latest_topic.clone() else { return };
        let partitions = (0..partitions.min(3)).collect();
        self.tell(Beat::Show { picture: Picture::Replicas { topic, partitions, around: None } });
    }

    pub fn start_clock(&self) {
        let (mut state, now) = (self.state.lock(), now_ms());
        (state.step_began_ms, state.clock_zero_ms) = (now, now);
    }

    /// Lets the lesson's traffic go on whenever it is found paused.
    pub async fn keep_traffic_going(&self) -> Infallible {
        loop {
            let is_wanted = self.state.lock().wants_traffic;
            if is_wanted {
                // If no broker answers now, one may do so next time.
                let _ = self.room.resume_traffic().await;
            }
            sleep(ASK_AGAIN_AFTER * 5).await;
        }
    }

    /// Counts bytes that are about to be written against the lesson's limit.
    pub fn spend(&self, bytes: usize) -> Result<()> {
        let mut state = self.state.lock();
        state.sent_bytes += bytes;
        let is_within = state.sent_bytes <= MOST_MEGABYTES * 1_000_000;
        ensure!(is_within, "A lesson may write at most {MOST_MEGABYTES} MB");
        Ok(())
    }

    pub fn name(&self, name: &str, value: Value) {
        self.state.lock().names.insert(name.to_owned(), value);
    }

    /// The values of all names.
    pub fn scope(&self) -> Value {
        self.scope_with(&Value::Null)
    }

    pub fn scope_with(&self, facts: &Value) -> Value {
        let mut scope = self.state.lock().names.clone();
        scope.extend(facts.as_object().cloned().unwrap_or_default());
        Value::Object(scope)
    }

    /// A kept fact has no value if there was nothing to measure, such as an offline leader.
    fn value<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<T> {
        let value = self.state.lock().names.get(name).cloned().unwrap_or_default();
        serde_json::from_value(value).ok().with_context(|| format!("The name {name} has no value"))
    }

    pub fn broker(&self, broker: &Broker) -> Result<BrokerId> {
        self.value(&broker.0)
    }

    pub fn broker_if_named(&self, broker: &Option<Broker>) -> Result<Option<BrokerId>> {
        broker.as_ref().map(|broker| self.broker(broker)).transpose()
    }

    pub fn topic(&self, topic: &Topic) -> Result<TopicName> {
        self.value(&topic.0)
    }

    pub fn topics(&self, topics: &[Topic]) -> Result<Vec<TopicName>> {
        topics.iter().map(|topic| self.topic(topic)).collect()
    }

    pub fn group(&self, group: &Group) -> Result<String> {
        self.value(&group.0)
    }

    pub fn partition(&self, partition: &Partition) -> Result<TopicPartition> {
        match partition {
            Partition::Of(topic, index) => Ok(self.topic(topic)?.partition(*index)),
            Partition::Kept(name) => Ok(self.value::<String>(name)?.parse()?),
        }
    }

    pub fn number(&self, number: &Number) -> Result<i64> {
        match number {
            Number::Given(number) => Ok(*number),
            Number::Kept(name) => self.value(name),
        }
    }

    pub fn number_if_given(&self, number: &Option<Number>) -> Result<Option<i64>> {
        number.as_ref().map(|number| self.number(number)).transpose()
    }

    pub fn client(&self, broker: BrokerId) -> Result<BrokerClient> {
        self.room.observer.broker_client(broker)
    }

    /// The broker that is named, or else the partition's leader in ZooKeeper.
    pub fn holder(&self, broker: &Option<Broker>, id: &TopicPartition) -> Result<BrokerClient> {
        let broker =
            self.broker_if_named(broker)?.or_else(|| self.room.observer.layout().leader(id));
        self.client(broker.with_context(|| format!("{id} has no leader"))?)
    }
}
