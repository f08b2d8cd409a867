//! The actions and observations from which lessons are built.

use std::ops::{ControlFlow, RangeInclusive};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use itertools::Itertools;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use serde_json::{Value, json};
use tokio::time::sleep;
use zurau_client::admin::{ConfigChange, ConfigResource, Layout as Placement};
use zurau_client::cluster::{Cluster, Topics};
use zurau_client::producer::{Acks, Producer, ProducerConfig};
use zurau_client::{Connection, ConnectionOptions};
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{BrokerId, Offset, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Wire, outcome};
use zurau_wire::record::{BatchBuilder, Compression};

use super::LessonRun;
use crate::console::classroom::properties;
use crate::console::observer::{BrokerClient, Event, Layout, PartitionLayout, ReplicaView};
use crate::console::{Lane, WAIT_LIMIT, until, wait_for};
use crate::demo::{Fault, FaultRequest};

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(20);

/// Sends Produce requests straight to one broker, without a producer's retries or metadata.
pub struct RawProducer {
    connection: Connection,
    partition: TopicPartition,
    /// How long the broker may wait for its followers.
    pub timeout: Duration,
    /// The throttle time in the latest response.
    pub throttle_ms: i32,
}

impl RawProducer {
    /// Sends one batch, and gives its first offset or the broker's refusal.
    pub async fn write(
        &mut self,
        acks: Acks,
        values: impl IntoIterator<Item = impl ToString>,
    ) -> Result<Result<Offset, ErrorCode>> {
        let mut batch = BatchBuilder::new(Compression::None);
        for value in values {
            batch.push(now_ms(), None, Some(value.to_string().as_bytes()));
        }
        let records = PartitionProduceData::default().with_index(self.partition.partition);
        let topic = TopicProduceData::default()
            .with_name(self.partition.topic.wire())
            .with_partition_data(vec![records.with_records(Some(batch.finish()))]);
        let request = ProduceRequest::default()
            .with_acks(acks as i16)
            .with_timeout_ms(self.timeout.as_millis().try_into()?)
            .with_topic_data(vec![topic]);
        let response = self.connection.call(&request).await?;
        self.throttle_ms = response.throttle_time_ms;
        let answer = response.responses.first().and_then(|topic| topic.partition_responses.first());
        let answer = answer.context("The broker's answer lacks the partition")?;
        Ok(outcome(answer.error_code).map(|()| Offset(answer.base_offset)))
    }
}

/// The protocol's name for a result, such as `NOT_ENOUGH_REPLICAS`.
pub fn error_name<T>(answer: &Result<T, ErrorCode>) -> String {
    let name = match answer {
        Ok(_) => "Ok".to_owned(),
        // Kafka renamed this code after 2.4.1.
        Err(ErrorCode::NotLeaderOrFollower) => "NotLeaderForPartition".to_owned(),
        Err(code) => format!("{code:?}"),
    };
    let words = name.as_bytes().chunk_by(|_, next| next.is_ascii_lowercase());
    words.map(|word| String::from_utf8_lossy(word).to_uppercase()).join("_")
}

/// Asks again and again, until `probe` finds something. A failure counts as not yet.
pub async fn eventually<T, Probe: Future<Output = Result<Option<T>>>>(
    what: &str,
    mut probe: impl FnMut() -> Probe,
) -> Result<T> {
    let ask = async {
        loop {
            if let Ok(Some(found)) = probe().await {
                return found;
            }
            sleep(ASK_AGAIN_AFTER).await;
        }
    };
    wait_for(what, ask).await
}

pub async fn producer(cluster: Cluster, settings: &[(&str, &str)]) -> Result<Producer> {
    Ok(Producer::connect(cluster, ProducerConfig::take_from(&mut properties(settings))?).await?)
}

impl LessonRun {
    /// Undoes all faults, and returns the controller and two other brokers. The lesson's text
    /// refers to them as `{c}`, `{a}` and `{b}`.
    pub async fn pick_brokers(&mut self) -> Result<[BrokerId; 3]> {
        let brokers = self.room.brokers();
        if brokers.len() < 3 {
            bail!("Lessons need three brokers, and this demo has {}", brokers.len());
        }
        self.room.forget_traffic();
        self.room.reset().await?;
        for &broker in &brokers {
            self.until_serving(broker).await?;
        }
        let c = self.wait_for_layout("a controller", |layout| layout.controller).await?.broker;
        let [a, b] = brokers.into_iter().filter(|&id| id != c).next_array().context("No cast")?;
        self.add_facts(json!({"c": c, "a": a, "b": b}));
        Ok([c, a, b])
    }

    /// Waits until a broker is registered and has heard from the present controller.
    pub async fn until_serving(&self, broker: BrokerId) -> Result<()> {
        eventually(&format!("broker {broker} to serve"), || async {
            let heard =
                self.broker_client(broker)?.admin.metadata_at(broker, Topics::Named(&[])).await?;
            let layout = self.room.observer.layout();
            let agrees = heard.controller == layout.controller.map(|reign| reign.broker);
            Ok((agrees && heard.brokers.keys().eq(layout.brokers.keys())).then_some(()))
        })
        .await
    }

    /// Creates a topic with an unused name, and shows its first partition in the page. The lesson's
    /// text refers to it as `{partition}`.
    pub async fn topic(
        &mut self,
        stem: &str,
        replicas: &[&[BrokerId]],
        settings: &[(&str, &str)],
    ) -> Result<TopicPartition> {
        let layout = self.room.observer.layout();
        let mut names =
            [stem.to_owned()].into_iter().chain((2..).map(|nth| format!("{stem}{nth}")));
        let name = names.find(|name| !layout.topics.contains_key(name.as_str()));
        let topic = TopicName::new(&name.context("No name is free")?)?;
        let placement = Placement::Assigned(replicas.iter().map(|it| it.to_vec()).collect());
        self.room.observer.admin().create_topic(&topic, &placement, &properties(settings)).await?;
        self.until_known(&topic, replicas.len()).await?;
        let first = topic.partition(0);
        self.add_facts(json!({"topic": topic, "partition": first.to_string()}));
        self.focus(&first);
        Ok(first)
    }

    /// Waits until every broker can name the leaders of so many partitions.
    pub async fn until_known(&self, topic: &TopicName, partitions: usize) -> Result<()> {
        let last = topic.partition(i32::try_from(partitions)? - 1);
        let layout = self
            .wait_for_layout("a new partition", |it| it.leader(&last).map(|_| it.clone()))
            .await?;
        let (topics, last) = (std::slice::from_ref(topic), &last);
        let known_at = |&broker: &BrokerId| {
            eventually("every broker to hear of a topic", move || async move {
                let admin = self.broker_client(broker)?.admin;
                Ok(admin.metadata_at(broker, Topics::Named(topics)).await?.leader(last).ok())
            })
        };
        try_join_all(layout.brokers.keys().map(known_at).collect_vec()).await.map(drop)
    }

    pub async fn configure(&self, topic: &TopicName, name: &str, value: &str) -> Result<()> {
        let change = [(name.to_owned(), ConfigChange::Set(value.to_owned()))].into();
        let topic = ConfigResource::Topic(topic.clone());
        Ok(self.room.observer.admin().change_config(&topic, &change).await?)
    }

    /// One of a broker's settings.
    pub async fn setting<T>(&self, broker: BrokerId, name: &str) -> Result<T>
    where
        T: std::str::FromStr<Err: std::error::Error + Send + Sync + 'static>,
    {
        let all = self.room.observer.admin().config(&ConfigResource::Broker(Some(broker))).await?;
        let value = all.into_iter().find(|setting| setting.name == name).and_then(|it| it.value);
        Ok(value.with_context(|| format!("Broker {broker} does not tell its {name}"))?.parse()?)
    }

    /// Injects a fault, and returns the time at which it did.
    pub async fn inject(&self, fault: Fault, broker: BrokerId) -> Result<i64> {
        let now = now_ms();
        self.room.faults.apply(FaultRequest::new(fault, broker)).await?;
        Ok(now)
    }

    pub fn broker_client(&self, broker: BrokerId) -> Result<BrokerClient> {
        self.room.observer.broker_client(broker)
    }

    /// Waits until `probe` finds something in what ZooKeeper holds.
    pub async fn wait_for_layout<T>(
        &self,
        what: &str,
        probe: impl Fn(&Layout) -> Option<T>,
    ) -> Result<T> {
        wait_for(what, until(&self.room.observer.layout, |layout| probe(layout))).await
    }

    /// Waits until a partition's state in ZooKeeper passes a test.
    pub async fn state(
        &self,
        what: &str,
        partition: &TopicPartition,
        test: impl Fn(&PartitionLayout) -> bool,
    ) -> Result<PartitionLayout> {
        self.wait_for_layout(what, |layout| {
            layout.partition(partition).filter(|it| test(it)).cloned()
        })
        .await
    }

    /// Waits for an event of this step that has all of these facts.
    pub async fn event(&self, lane: Lane, facts: Value) -> Result<Event> {
        let wanted = facts.as_object().context("Facts are named")?;
        let fits = |event: &Event| wanted.iter().all(|(name, fact)| event.fact(name) == fact);
        let seen = until(&self.room.observer.timeline, |timeline| {
            let mut ours = timeline.since(self.since).filter(|entry| entry.lane == lane);
            ours.find(|entry| fits(&entry.event)).map(|entry| entry.event.clone())
        });
        wait_for(&format!("the event {facts}"), seen).await
    }

    /// Connects a [`RawProducer`] to a broker, with the topic's name as its client id.
    pub async fn raw_producer(
        &self,
        broker: BrokerId,
        partition: &TopicPartition,
    ) -> Result<RawProducer> {
        let options = ConnectionOptions::new(partition.topic.as_str(), WAIT_LIMIT);
        let connection = Connection::open(&self.broker_client(broker)?.address, &options).await?;
        Ok(RawProducer {
            connection,
            partition: partition.clone(),
            timeout: WAIT_LIMIT / 2,
            throttle_ms: 0,
        })
    }

    /// Has the leader commit these numbers, with `acks=all`. Gives the first one's offset.
    pub async fn commit(
        &self,
        id: &TopicPartition,
        numbers: RangeInclusive<u32>,
    ) -> Result<Offset> {
        let answer = eventually("a leader to take a write", || async {
            let leader = self.room.observer.layout().leader(id).context("No leader")?;
            let answer =
                self.raw_producer(leader, id).await?.write(Acks::All, numbers.clone()).await?;
            Ok((answer != Err(ErrorCode::NotLeaderOrFollower)).then_some(answer))
        });
        answer.await?.with_context(|| format!("{id} refused a write"))
    }

    pub async fn replica(&self, broker: BrokerId, id: &TopicPartition) -> Result<ReplicaView> {
        let look = || async { self.broker_client(broker)?.replica(id).await.map(Some) };
        eventually(&format!("broker {broker} to show {id}"), look).await
    }

    /// The values in one replica's log, including those above the high watermark.
    pub async fn values(&self, broker: BrokerId, id: &TopicPartition) -> Result<Vec<String>> {
        let (broker_client, mut values) = (self.broker_client(broker)?, Vec::new());
        let scan = broker_client.scan(id, broker_client.span(id).await?, |_, record| {
            values.extend(record.value.map(|value| String::from_utf8_lossy(value).into_owned()));
            ControlFlow::Continue(())
        });
        scan.await?;
        Ok(values)
    }
}

/// Numbers in the form in which [`LessonRun::values`] returns them.
pub fn numbers(numbers: impl IntoIterator<Item = u32>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}
