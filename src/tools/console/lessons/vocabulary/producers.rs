//! The actions that write records: single requests, a real producer, a flood and steady traffic.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use serde_json::{Value, json};
use zurau_client::cluster::Cluster;
use zurau_client::producer::{
    Acks, Partitioner, Producer, ProducerConfig, ProducerError, ProducerRecord, RecordMetadata,
};
use zurau_client::{Connection, ConnectionOptions};
use zurau_wire::clock::now_ms;
use zurau_wire::config::Properties;
use zurau_wire::ids::{Address, Offset, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, Wire, outcome};
use zurau_wire::record::{BatchBuilder, Compression, Outcome};

use super::{Action, NO_ANSWER, Nature, answer_name, failure_name};
use crate::console::classroom::ClientsView;
use crate::console::lessons::fields::{Fields, Node, Parsed};
use crate::console::lessons::names::{Broker, Client, Partition, Topic};
use crate::console::lessons::stage::{Stage, eventually};
use crate::console::{WAIT_LIMIT, until};
use crate::demo::Loss;

const MOST_RECORDS: usize = 1000;
const LARGEST_RECORD: usize = 10_000;
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// How much longer than the request's own timeout a broker may take to answer.
const GRACE: Duration = Duration::from_secs(5);
const ACKS: [(&str, Acks); 3] = [("0", Acks::None), ("1", Acks::Leader), ("all", Acks::All)];

const PRODUCER_SETTINGS: [&str; 10] = [
    "acks",
    "batch.size",
    "compression.type",
    "delivery.timeout.ms",
    "enable.idempotence",
    "linger.ms",
    "max.in.flight.requests.per.connection",
    "partitioner.class",
    "retries",
    "retry.backoff.ms",
];

fn read_client(fields: &mut Fields) -> Parsed<String> {
    Ok(fields.get("client")?.map_or("producer".to_owned(), |Client(id)| id))
}

/// The records of one action. Without `values`, they are numbered on from the topic's last.
struct Records {
    values: Vec<String>,
    count: usize,
    /// Each value is filled up with spaces to this many bytes.
    size: usize,
    /// None, or one for each record.
    keys: Vec<String>,
}

struct Record {
    /// How many records the lesson has sent to the topic before.
    number: usize,
    key: Option<String>,
    value: String,
}

impl Records {
    fn read(fields: &mut Fields) -> Parsed<Self> {
        let scalars = |node: Option<&Node>| -> Parsed<Vec<String>> {
            let items = node.map(|node| node.list(1..=MOST_RECORDS)).transpose()?;
            items.unwrap_or_default().iter().map(Node::scalar).collect()
        };
        let values = scalars(fields.node("values"))?;
        let count = match (values.len(), fields.number("count", 1..=MOST_RECORDS)?) {
            (0, None) => return Err(fields.missing("values")),
            (0, Some(count)) | (count, None) => count,
            _ => return Err(fields.mistake("Give either values or count, not both")),
        };
        let size = fields.number("size", 1..=LARGEST_RECORD)?.unwrap_or(0);
        let keys = fields.node("keys");
        keys.map(|keys| keys.list(count..=count)).transpose()?;
        Ok(Self { values, count, size, keys: scalars(keys)? })
    }

    fn make(&self, stage: &Stage, topic: &TopicName) -> Result<Vec<Record>> {
        let first = stage.state.lock().sent.get(topic).copied().unwrap_or(0);
        let record = |nth: usize| {
            let value = self.values.get(nth).cloned().unwrap_or_else(|| (first + nth).to_string());
            let padding = " ".repeat(self.size.saturating_sub(value.len()));
            Record {
                number: first + nth,
                key: self.keys.get(nth).cloned(),
                value: value + &padding,
            }
        };
        let records = (0..self.count).map(record).collect_vec();
        let bytes = |it: &Record| it.value.len() + it.key.as_ref().map_or(0, String::len) + 100;
        stage.spend(records.iter().map(bytes).sum())?;
        Ok(records)
    }
}

impl Record {
    /// Counts it as sent, and remembers where a broker said that it was written.
    fn note(&self, stage: &Stage, id: &TopicPartition, offset: Option<Offset>) {
        let mut state = stage.state.lock();
        state.sent.insert(id.topic.clone(), self.number + 1);
        let acknowledged = offset.map(|offset| (offset, self.value.trim_end().to_owned()));
        state.acknowledged.entry(id.clone()).or_default().extend(acknowledged);
    }
}

/// Sends Produce requests straight to one broker, without a producer's retries or metadata.
struct RawProducer {
    connection: Connection,
    partition: TopicPartition,
    /// How long the broker may wait for its followers.
    timeout: Duration,
    /// The throttle time in the latest response.
    throttle_ms: i32,
}

impl RawProducer {
    async fn open(
        address: &Address,
        client: &str,
        partition: &TopicPartition,
        timeout: Duration,
    ) -> Result<Self> {
        let options = ConnectionOptions::new(client, timeout + GRACE);
        let connection = Connection::open(address, &options).await?;
        Ok(Self { connection, partition: partition.clone(), timeout, throttle_ms: 0 })
    }

    /// Gives the batch's first offset, if that is told, or the broker's refusal.
    async fn write(
        &mut self,
        acks: Acks,
        batch: BatchBuilder,
    ) -> Result<Result<Option<Offset>, ErrorCode>> {
        let records = PartitionProduceData::default().with_index(self.partition.partition);
        let topic = TopicProduceData::default()
            .with_name(self.partition.topic.wire())
            .with_partition_data(vec![records.with_records(Some(batch.finish()))]);
        let request = ProduceRequest::default()
            .with_acks(acks as i16)
            .with_timeout_ms(self.timeout.as_millis().try_into()?)
            .with_topic_data(vec![topic]);
        if acks == Acks::None {
            let sent = self.connection.send(&request).await?;
            self.connection.expect_no_answer(sent);
            return Ok(Ok(None));
        }
        let response = self.connection.call(&request).await?;
        self.throttle_ms = response.throttle_time_ms;
        let answer = response.responses.first().and_then(|topic| topic.partition_responses.first());
        let answer = answer.context("The broker's answer lacks the partition")?;
        Ok(outcome(answer.error_code).map(|()| Some(Offset(answer.base_offset))))
    }
}

pub struct Write {
    partition: Partition,
    records: Records,
    broker: Option<Broker>,
    acks: Acks,
    timeout: Duration,
    one_by_one: bool,
    seconds_apart: Option<i64>,
    client: String,
}

impl Action for Write {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["answer", "offset", "broker"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self {
            partition: Partition::own(fields)?,
            records: Records::read(fields)?,
            broker: fields.get("broker")?,
            acks: fields.one_of("acks", &ACKS)?.unwrap_or(Acks::All),
            timeout: fields.duration("timeout_ms", 50_000)?.unwrap_or(WRITE_TIMEOUT),
            one_by_one: fields.get("one_by_one")?.unwrap_or(false),
            seconds_apart: fields.number("seconds_apart", 1..=60)?,
            client: read_client(fields)?,
        })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let id = stage.partition(&self.partition)?;
        let to = stage.holder(&self.broker, &id)?;
        let facts =
            |answer: &str, offset| json!({"answer": answer, "offset": offset, "broker": to.id});
        // Without a named broker, an error has the write repeated at whoever leads by then.
        let mut producer =
            match RawProducer::open(&to.address, &self.client, &id, self.timeout).await {
                Err(_) if self.broker.is_some() => return Ok(facts(NO_ANSWER, None)),
                opened => opened?,
            };
        let (records, mut first) = (self.records.make(stage, &id.topic)?, None);
        let per_batch = if self.one_by_one { 1 } else { records.len() };
        for (nth, records) in records.chunks(per_batch).enumerate() {
            let answer = producer.write(self.acks, self.batch(stage, records)).await;
            let base = match answer {
                Ok(Ok(base)) => base,
                Ok(Err(ErrorCode::NotLeaderOrFollower | ErrorCode::UnknownTopicOrPartition))
                    if self.broker.is_none() && nth == 0 =>
                {
                    bail!("Broker {} does not lead {id}", to.id)
                }
                Ok(refusal) => return Ok(facts(&answer_name(&refusal), first)),
                Err(_) => return Ok(facts(NO_ANSWER, first)),
            };
            for (place, record) in (0..).zip(records) {
                record.note(stage, &id, base.map(|base| base + place));
            }
            first = first.or(base);
        }
        Ok(facts("OK", first))
    }
}

impl Write {
    fn batch(&self, stage: &Stage, records: &[Record]) -> BatchBuilder {
        let mut batch = BatchBuilder::new(Compression::None);
        for Record { number, key, value } in records {
            let stamp = |apart| stage.first_stamp_ms + *number as i64 * apart * 1000;
            let timestamp = self.seconds_apart.map_or_else(now_ms, stamp);
            batch.push(timestamp, key.as_deref().map(str::as_bytes), Some(value.as_bytes()));
        }
        batch
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    /// Each record waits for the answer to the one before.
    OneByOne,
    /// All are handed over, and then the producer is told to send what it has.
    Flush,
    /// All are handed over, and the producer decides when the first batch goes.
    Linger,
}

/// A custom partitioner, which gives a key the partition of the longest prefix that it has.
#[derive(Clone)]
struct ByPrefix(Vec<(String, i32)>);

impl Partitioner for ByPrefix {
    fn partition(&mut self, record: &ProducerRecord, _: &[bool]) -> Option<i32> {
        let key = record.key.unwrap_or_default();
        let fitting = self.0.iter().filter(|(prefix, _)| key.starts_with(prefix.as_bytes()));
        fitting.max_by_key(|(prefix, _)| prefix.len()).map(|&(_, partition)| partition)
    }
}

pub struct Produce {
    topic: Topic,
    partition: Option<i32>,
    records: Records,
    settings: Properties,
    via: Option<Broker>,
    route: Option<ByPrefix>,
    sending: Sending,
    /// What the network loses, and of which record, counted from 0.
    loss: Option<(Loss, usize)>,
    is_transactional: bool,
    client: String,
}

impl Action for Produce {
    const FACTS: &[&str] =
        &["answer", "partitions", "offsets", "used", "batches", "retried", "first_ms"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        let named = fields.node("partition").map(|_| Partition::own(fields)).transpose()?;
        let (topic, partition) = match named {
            Some(Partition::Of(topic, index)) => (topic, Some(index)),
            _ => (fields.need("topic")?, None),
        };
        let records = Records::read(fields)?;
        let settings = fields.settings(&PRODUCER_SETTINGS, |settings| {
            let config = ProducerConfig::take_from(&mut settings.clone())?;
            ensure!(config.batch_size <= 1_000_000, "batch.size may be at most 1000000 here");
            Ok(())
        })?;
        let last = fields.names.topics[&topic.0] - 1;
        let rule = |(prefix, node): &(String, Node)| Ok((prefix.clone(), node.number(0..=last)?));
        let route = fields.node("route").map(|it| it.table()?.iter().map(rule).collect());
        let ways = [
            ("one-by-one", Sending::OneByOne),
            ("flush", Sending::Flush),
            ("linger", Sending::Linger),
        ];
        let sending = fields.one_of("send", &ways)?.unwrap_or(Sending::OneByOne);
        let loss = match fields
            .one_of("lose", &[("request", Loss::Request), ("answer", Loss::Answer)])?
        {
            Some(_) if partition.is_none() || sending != Sending::OneByOne => {
                return Err(fields.mistake("lose needs a partition, and records sent one by one"));
            }
            // What a producer sends before its first record is not a Produce request.
            Some(loss) => {
                Some((loss, fields.need_node("lose_nth")?.number(2..=records.count)? - 1))
            }
            None => None,
        };
        Ok(Self {
            topic,
            partition,
            records,
            settings,
            via: fields.get("via")?,
            route: route.transpose()?.map(ByPrefix),
            sending,
            loss,
            is_transactional: fields.get("transaction")?.unwrap_or(false),
            client: read_client(fields)?,
        })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let topic = stage.topic(&self.topic)?;
        if !self.is_transactional {
            return self.send_all(stage, &self.connect(stage, &topic).await?, &topic).await;
        }
        let mut kept = stage.transactional.lock().await;
        let mut producer = match kept.take() {
            Some(producer) => producer,
            None => self.connect(stage, &topic).await?,
        };
        producer.begin_transaction()?;
        self.send_all(stage, kept.insert(producer), &topic).await
    }
}

impl Produce {
    async fn connect(&self, stage: &Stage, topic: &TopicName) -> Result<Producer> {
        let mut settings = self.settings.clone();
        if self.is_transactional {
            settings.insert("transactional.id".to_owned(), topic.to_string());
        }
        let mut config = ProducerConfig::take_from(&mut settings)?;
        if let Some(route) = &self.route {
            config.partitioner = Box::new(route.clone());
        }
        let bootstrap = match stage.broker_if_named(&self.via)? {
            _ if self.loss.is_some() => stage.room.relays.clone(),
            Some(broker) => vec![stage.client(broker)?.address],
            None => stage.room.observer.layout().bootstrap(),
        };
        let cluster = Cluster::new(bootstrap, ConnectionOptions::new(&self.client, WAIT_LIMIT / 2));
        Ok(Producer::connect(cluster, config).await?)
    }

    async fn send_all(
        &self,
        stage: &Stage,
        producer: &Producer,
        topic: &TopicName,
    ) -> Result<Value> {
        let (records, before) = (self.records.make(stage, topic)?, producer.metrics());
        let log = topic.partition(self.partition.unwrap_or(0));
        let log_end = match self.loss {
            Some(_) => stage.holder(&None, &log)?.span(&log).await?.end,
            None => Offset(0),
        };
        let (began, mut deliveries) = (tokio::time::Instant::now(), Vec::new());
        for (nth, Record { key, value, .. }) in records.iter().enumerate() {
            let mut lost = None;
            if let Some((loss, _)) = self.loss.filter(|&(_, victim)| victim == nth) {
                // Under acks=0 only the log can tell that the records before have passed the relay.
                eventually(|| has_reached(stage, &log, log_end + nth as i64)).await;
                lost = Some(stage.room.faults.network.lose_next(loss, &self.client));
            }
            let record = ProducerRecord::new(topic, value.as_bytes());
            let (key, partition) = (key.as_deref().map(str::as_bytes), self.partition);
            let delivery = producer.send(ProducerRecord { key, partition, ..record }).await?;
            if self.sending == Sending::OneByOne {
                let _ = delivery.wait().await;
            }
            if let Some(lost) = lost {
                lost.await?;
            }
            deliveries.push(delivery);
        }
        if self.sending == Sending::Linger {
            let _ = deliveries[0].wait().await;
        }
        producer.flush().await;

        let (mut answer, mut stored) = ("OK".to_owned(), Vec::<RecordMetadata>::new());
        for (record, delivery) in records.iter().zip(&deliveries) {
            match delivery.wait().await {
                Ok(place) => {
                    record.note(stage, &topic.partition(place.partition), place.offset);
                    stored.push(place);
                }
                Err(failure) => answer = failure_name(code_of(&failure)),
            }
        }
        let after = producer.metrics();
        Ok(json!({
            "answer": answer,
            "partitions": stored.iter().map(|it| it.partition).collect_vec(),
            "offsets": stored.iter().map(|it| it.offset).collect_vec(),
            "used": stored.iter().map(|it| it.partition).unique().count(),
            "batches": after.batches - before.batches,
            "retried": after.retried_records - before.retried_records,
            "first_ms": stored.first().map(|it| (it.acknowledged - began).as_millis() as u64),
        }))
    }
}

async fn has_reached(stage: &Stage, log: &TopicPartition, end: Offset) -> Result<Option<()>> {
    Ok((stage.holder(&None, log)?.span(log).await?.end >= end).then_some(()))
}

fn code_of(failure: &ProducerError) -> Option<ErrorCode> {
    match failure {
        ProducerError::Cluster(error) => error.code(),
        ProducerError::Expired(last) => code_of(last),
        ProducerError::TooLarge { .. } => Some(ErrorCode::MessageTooLarge),
        _ => None,
    }
}

pub struct EndTransaction(Outcome);

impl Action for EndTransaction {
    fn read(fields: &mut Fields) -> Parsed<Self> {
        let outcomes = [("commit", Outcome::Commit), ("abort", Outcome::Abort)];
        fields.need_node("outcome")?.one_of(&outcomes).map(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let mut kept = stage.transactional.lock().await;
        kept.as_mut().context("No transaction has begun")?.end_transaction(self.0).await?;
        Ok(json!({}))
    }
}

/// A record has one kilobyte, so that records each second are kilobytes each second.
const FLOOD_RECORD: [u8; 1000] = [b'x'; 1000];
const FLOOD_BATCH: u64 = 10;

/// Writes as fast as the broker lets it, over one connection.
pub struct Flood {
    partition: Partition,
    count: u64,
    /// How long to go on, and to measure, once the broker has begun to throttle.
    measuring: Option<Duration>,
    client: String,
}

impl Action for Flood {
    const FACTS: &[&str] = &["written", "burst", "rate", "throttle_ms"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self {
            partition: Partition::own(fields)?,
            count: fields.need_node("count")?.number(FLOOD_BATCH..=50_000)?,
            measuring: fields.duration("for_ms", 30_000)?,
            client: read_client(fields)?,
        })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let id = stage.partition(&self.partition)?;
        let address = stage.holder(&None, &id)?.address;
        let mut producer = RawProducer::open(&address, &self.client, &id, WRITE_TIMEOUT).await?;
        let (mut since, mut written, mut burst) = (Instant::now(), 0, None);
        while written < self.count {
            // After a stall the producer is within its quota for a moment, so that is no end.
            let is_throttled = producer.throttle_ms > 0;
            if is_throttled && self.measuring.is_some_and(|time| since.elapsed() >= time) {
                break;
            }
            stage.spend(FLOOD_RECORD.len() * FLOOD_BATCH as usize)?;
            let mut batch = BatchBuilder::new(Compression::None);
            (0..FLOOD_BATCH).for_each(|_| batch.push(now_ms(), None, Some(&FLOOD_RECORD)));
            producer.write(Acks::Leader, batch).await??;
            written += FLOOD_BATCH;
            if burst.is_none() && producer.throttle_ms > 0 {
                (since, burst) = (Instant::now(), Some(written));
            }
        }
        let rate = (written - burst.unwrap_or(0)) as f64 / since.elapsed().as_secs_f64();
        let (rate, throttle_ms) = (rate.round() as u64, producer.throttle_ms);
        Ok(json!({"written": written, "burst": burst, "rate": rate, "throttle_ms": throttle_ms}))
    }
}

/// Gives a client id these quotas and no others.
pub struct Quota {
    client: Client,
    rates: Properties,
}

impl Action for Quota {
    fn read(fields: &mut Fields) -> Parsed<Self> {
        let (client, mut rates) = (fields.need("client")?, Properties::new());
        for name in ["producer_byte_rate", "consumer_byte_rate"] {
            let rate = fields.number(name, 1000..=1_000_000_000_u64)?;
            rates.extend(rate.map(|rate| (name.to_owned(), rate.to_string())));
        }
        Ok(Self { client, rates })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        stage.room.set_quotas(&self.client.0, &self.rates).await.map(|()| json!({}))
    }
}

pub struct StartTraffic {
    topic: Topic,
    acks: &'static str,
}

impl Action for StartTraffic {
    fn read(fields: &mut Fields) -> Parsed<Self> {
        let acks = fields.one_of("acks", &[("1", "1"), ("all", "all")])?.unwrap_or("all");
        Ok(Self { topic: fields.need("topic")?, acks })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        stage.room.start_traffic(&stage.topic(&self.topic)?, self.acks).await?;
        stage.state.lock().wants_traffic = true;
        Ok(json!({}))
    }
}

pub struct StopTraffic;

impl Action for StopTraffic {
    fn read(_: &mut Fields) -> Parsed<Self> {
        Ok(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        stage.state.lock().wants_traffic = false;
        stage.room.stop_traffic();
        Ok(json!({}))
    }
}

/// Waits for so many more acknowledgements, and then looks for every acknowledged record.
pub struct Traffic {
    more: u64,
}

impl Action for Traffic {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["acknowledged", "failed", "lost"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self { more: fields.number("more", 0..=200)?.unwrap_or(0) })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let goal = acknowledged(&stage.room.scene.borrow()) + self.more;
        until(&stage.room.scene, |scene| (acknowledged(scene) >= goal).then_some(())).await;
        Ok(json!(stage.room.audit().await?))
    }
}

fn acknowledged(scene: &ClientsView) -> u64 {
    scene.tally.map_or(0, |tally| tally.acknowledged)
}
