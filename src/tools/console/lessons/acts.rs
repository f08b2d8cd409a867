//! What lessons do to a cluster, and how they look at it.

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

use super::Class;
use crate::console::classroom::properties;
use crate::console::observer::{Contact, Event, Layout, PartitionLayout, ReplicaView};
use crate::console::{Lane, PATIENCE, patiently, until};
use crate::demo::{Fault, Order};

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(20);

/// Writes to one broker, with no client's retries in between.
pub struct Pen {
    connection: Connection,
    partition: TopicPartition,
    /// How long the broker may wait for its followers.
    pub timeout: Duration,
    /// What the latest answer asked the client to wait.
    pub throttle_ms: i32,
}

impl Pen {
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

/// A broker's answer under the name that the protocol gives it.
pub fn verdict<T>(answer: &Result<T, ErrorCode>) -> String {
    let name = match answer {
        Ok(_) => "Ok".to_owned(),
        // Later releases renamed it.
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
    patiently(what, ask).await
}

pub async fn producer(cluster: Cluster, settings: &[(&str, &str)]) -> Result<Producer> {
    Ok(Producer::connect(cluster, ProducerConfig::take_from(&mut properties(settings))?).await?)
}

impl Class {
    /// Mends the cluster, and gives the controller and two other brokers. The words know them as
    /// `c`, `a` and `b`.
    pub async fn cast(&mut self) -> Result<[BrokerId; 3]> {
        let brokers = self.room.brokers();
        if brokers.len() < 3 {
            bail!("Lessons need three brokers, and this demo has {}", brokers.len());
        }
        self.room.forget_traffic();
        self.room.tidy().await?;
        for &broker in &brokers {
            self.until_serving(broker).await?;
        }
        let c = self.see("a controller", |layout| layout.controller).await?.broker;
        let [a, b] = brokers.into_iter().filter(|&id| id != c).next_array().context("No cast")?;
        self.know(json!({"c": c, "a": a, "b": b}));
        Ok([c, a, b])
    }

    /// Waits until a broker is registered and has heard from the present controller.
    pub async fn until_serving(&self, broker: BrokerId) -> Result<()> {
        eventually(&format!("broker {broker} to serve"), || async {
            let heard = self.contact(broker)?.admin.metadata_at(broker, Topics::Named(&[])).await?;
            let layout = self.room.observer.layout();
            let agrees = heard.controller == layout.controller.map(|reign| reign.broker);
            Ok((agrees && heard.brokers.keys().eq(layout.brokers.keys())).then_some(()))
        })
        .await
    }

    /// Creates a topic under a name that is free, and turns the page to its first partition. The
    /// words know that as `partition`.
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
        self.know(json!({"topic": topic, "partition": first.to_string()}));
        self.focus(&first);
        Ok(first)
    }

    /// Waits until every broker can name the leaders of so many partitions.
    pub async fn until_known(&self, topic: &TopicName, partitions: usize) -> Result<()> {
        let last = topic.partition(i32::try_from(partitions)? - 1);
        let layout = self.see("a new partition", |it| it.leader(&last).map(|_| it.clone())).await?;
        let (topics, last) = (std::slice::from_ref(topic), &last);
        let known_at = |&broker: &BrokerId| {
            eventually("every broker to hear of a topic", move || async move {
                let admin = self.contact(broker)?.admin;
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

    /// A number among a broker's settings.
    pub async fn setting(&self, broker: BrokerId, name: &str) -> Result<u64> {
        let all = self.room.observer.admin().config(&ConfigResource::Broker(Some(broker))).await?;
        let value = all.into_iter().find(|setting| setting.name == name).and_then(|it| it.value);
        Ok(value.with_context(|| format!("Broker {broker} does not tell its {name}"))?.parse()?)
    }

    /// Gives the time at which it was done.
    pub async fn inflict(&self, fault: Fault, broker: BrokerId) -> Result<i64> {
        let now = now_ms();
        self.room.faults.apply(Order { fault, broker }).await?;
        Ok(now)
    }

    pub fn contact(&self, broker: BrokerId) -> Result<Contact> {
        self.room.observer.contact(broker)
    }

    /// Waits until `probe` finds something in what ZooKeeper holds.
    pub async fn see<T>(&self, what: &str, probe: impl Fn(&Layout) -> Option<T>) -> Result<T> {
        patiently(what, until(&self.room.observer.layout, |layout| probe(layout))).await
    }

    /// Waits until a partition's state in ZooKeeper passes a test.
    pub async fn state(
        &self,
        what: &str,
        partition: &TopicPartition,
        test: impl Fn(&PartitionLayout) -> bool,
    ) -> Result<PartitionLayout> {
        self.see(what, |layout| layout.partition(partition).filter(|it| test(it)).cloned()).await
    }

    /// Waits for an event of this step that has all of these facts.
    pub async fn event(&self, lane: Lane, facts: Value) -> Result<Event> {
        let wanted = facts.as_object().context("Facts are named")?;
        let fits = |event: &Event| wanted.iter().all(|(name, fact)| event.fact(name) == fact);
        let seen = until(&self.room.observer.timeline, |timeline| {
            let mut ours = timeline.since(self.since).filter(|entry| entry.lane == lane);
            ours.find(|entry| fits(&entry.event)).map(|entry| entry.event.clone())
        });
        patiently(&format!("the event {facts}"), seen).await
    }

    /// A pen whose client id is the topic's name.
    pub async fn pen(&self, broker: BrokerId, partition: &TopicPartition) -> Result<Pen> {
        let options = ConnectionOptions::new(partition.topic.as_str(), PATIENCE);
        let connection = Connection::open(&self.contact(broker)?.address, &options).await?;
        Ok(Pen { connection, partition: partition.clone(), timeout: PATIENCE / 2, throttle_ms: 0 })
    }

    /// Has the leader commit these numbers, with `acks=all`. Gives the first one's offset.
    pub async fn commit(
        &self,
        id: &TopicPartition,
        numbers: RangeInclusive<u32>,
    ) -> Result<Offset> {
        let answer = eventually("a leader to take a write", || async {
            let leader = self.room.observer.layout().leader(id).context("No leader")?;
            let answer = self.pen(leader, id).await?.write(Acks::All, numbers.clone()).await?;
            Ok((answer != Err(ErrorCode::NotLeaderOrFollower)).then_some(answer))
        });
        answer.await?.with_context(|| format!("{id} refused a write"))
    }

    pub async fn replica(&self, broker: BrokerId, id: &TopicPartition) -> Result<ReplicaView> {
        let look = || async { self.contact(broker)?.replica(id).await.map(Some) };
        eventually(&format!("broker {broker} to show {id}"), look).await
    }

    /// The values in one replica's log, committed or not.
    pub async fn values(&self, broker: BrokerId, id: &TopicPartition) -> Result<Vec<String>> {
        let (contact, mut values) = (self.contact(broker)?, Vec::new());
        let scan = contact.scan(id, contact.span(id).await?, |_, record| {
            values.extend(record.value.map(|value| String::from_utf8_lossy(value).into_owned()));
            ControlFlow::Continue(())
        });
        scan.await?;
        Ok(values)
    }
}

/// Values as [`Class::values`] gives them.
pub fn numbers(numbers: impl IntoIterator<Item = u32>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}
