//! The actions that create and change the lesson's own topics, or look at their partitions.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::timeout;
use zurau_client::ConnectionOptions;
use zurau_client::admin::{Admin, ConfigChange, ConfigResource, Layout as Placement};
use zurau_client::cluster::{Cluster, Topics};
use zurau_wire::config::{Properties, TopicConfig};
use zurau_wire::ids::{BrokerId, Offset, TopicName, TopicPartition};

use super::{Action, Nature, answer_name, failure_name};
use crate::console::lessons::fields::{Fields, FromNode, Parsed};
use crate::console::lessons::names::{Broker, Kind, Number, Partition, Topic};
use crate::console::lessons::stage::{Stage, eventually};

const MOST_PARTITIONS: i32 = 12;
const CREATE_TIMEOUT: Duration = Duration::from_secs(30);
/// How many offsets, from the log's end, a look at a replica reads.
const OFFSETS_READ: i64 = 100;

/// Left out are those that reserve disk space, and those that name brokers.
const TOPIC_SETTINGS: [&str; 19] = [
    "cleanup.policy",
    "compression.type",
    "delete.retention.ms",
    "file.delete.delay.ms",
    "flush.messages",
    "flush.ms",
    "index.interval.bytes",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "message.timestamp.difference.max.ms",
    "message.timestamp.type",
    "min.cleanable.dirty.ratio",
    "min.compaction.lag.ms",
    "min.insync.replicas",
    "retention.bytes",
    "retention.ms",
    "segment.bytes",
    "segment.ms",
    "unclean.leader.election.enable",
];

fn read_settings(fields: &mut Fields) -> Parsed<Properties> {
    fields.settings(&TOPIC_SETTINGS, |settings| Ok(TopicConfig::validate(settings)?))
}

/// The brokers of each of some new partitions.
struct Replicas(Vec<Vec<Broker>>);

impl Replicas {
    /// Reads them, and counts the partitions as the topic's.
    fn read(fields: &mut Fields, topic: &Topic) -> Parsed<Self> {
        let node = fields.need_node("replicas")?;
        let lists = Vec::<Vec<Broker>>::from_node(node, fields.names)?;
        let is_even = lists.iter().map(Vec::len).all_equal();
        if !is_even || !lists.iter().all(|list| list.iter().map(|it| &it.0).all_unique()) {
            return Err(node.mistake("Give each partition the same number of different brokers"));
        }
        let count = fields.names.topics.entry(topic.0.clone()).or_default();
        *count += lists.len() as i32;
        match *count <= MOST_PARTITIONS {
            true => Ok(Self(lists)),
            false => Err(node.mistake(format!("A topic has at most {MOST_PARTITIONS} partitions"))),
        }
    }

    fn brokers(&self, stage: &Stage) -> Result<Vec<Vec<BrokerId>>> {
        self.0.iter().map(|list| list.iter().map(|it| stage.broker(it)).collect()).collect()
    }
}

/// Waits until ZooKeeper and every registered broker can name the leaders of so many partitions.
async fn until_known(stage: &Stage, topic: &TopicName, partitions: i32) {
    let all = (0..partitions).map(|index| topic.partition(index)).collect_vec();
    eventually(|| are_known(stage, topic, &all)).await
}

async fn are_known(stage: &Stage, topic: &TopicName, all: &[TopicPartition]) -> Result<Option<()>> {
    let layout = stage.room.observer.layout();
    for &broker in layout.brokers.keys() {
        let named = Topics::Named(std::slice::from_ref(topic));
        let heard = stage.client(broker)?.admin.metadata_at(broker, named).await?;
        if all.iter().any(|id| heard.leader(id).is_err() || layout.leader(id).is_none()) {
            return Ok(None);
        }
    }
    Ok(Some(()))
}

pub struct Create {
    topic: Topic,
    replicas: Replicas,
    settings: Properties,
    timeout: Duration,
    waits: bool,
}

impl Action for Create {
    const FACTS: &[&str] = &["answer"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        let name = fields.need_node("name")?;
        let topic = Topic(fields.names.find(name, Kind::Topic)?);
        // An earlier attempt may have been one that the lesson expects to fail.
        fields.names.topics.remove(&topic.0);
        Ok(Self {
            replicas: Replicas::read(fields, &topic)?,
            topic,
            settings: read_settings(fields)?,
            timeout: fields.duration("timeout_ms", 50_000)?.unwrap_or(CREATE_TIMEOUT),
            waits: fields.get("wait")?.unwrap_or(true),
        })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let (topic, observer) = (stage.topic(&self.topic)?, &stage.room.observer);
        observer.prefer_topic(&topic);
        observer.timeline.send_modify(|timeline| timeline.keep_events_of(&topic));
        let options = ConnectionOptions::new("admin", self.timeout);
        let admin = Admin::new(Cluster::new(observer.layout().bootstrap(), options));
        let placement = Placement::Assigned(self.replicas.brokers(stage)?);
        match timeout(self.timeout, admin.create_topic(&topic, &placement, &self.settings)).await {
            Ok(Ok(())) => {}
            Ok(Err(refusal)) => return Ok(json!({"answer": failure_name(refusal.code())})),
            Err(_) => return Ok(json!({"answer": failure_name(None)})),
        }
        let partitions = self.replicas.0.len() as i32;
        if self.waits {
            until_known(stage, &topic, partitions).await;
        }
        stage.state.lock().latest_topic = Some((topic, partitions));
        Ok(json!({"answer": "OK"}))
    }
}

pub struct Grow {
    topic: Topic,
    added: Replicas,
    total: i32,
}

impl Action for Grow {
    fn read(fields: &mut Fields) -> Parsed<Self> {
        let topic: Topic = fields.need("topic")?;
        let added = Replicas::read(fields, &topic)?;
        Ok(Self { total: fields.names.topics[&topic.0], topic, added })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let (topic, added) = (stage.topic(&self.topic)?, self.added.brokers(stage)?);
        stage.room.observer.admin().grow_topic(&topic, self.total, Some(&added)).await?;
        until_known(stage, &topic, self.total).await;
        Ok(json!({}))
    }
}

pub struct Configure {
    topic: Topic,
    settings: Properties,
}

impl Action for Configure {
    fn read(fields: &mut Fields) -> Parsed<Self> {
        let topic = fields.need("topic")?;
        fields.need_node("settings")?;
        Ok(Self { topic, settings: read_settings(fields)? })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let set = |(name, value): (String, String)| (name, ConfigChange::Set(value));
        let changes = self.settings.clone().into_iter().map(set).collect();
        let topic = ConfigResource::Topic(stage.topic(&self.topic)?);
        stage.room.observer.admin().change_config(&topic, &changes).await?;
        Ok(json!({}))
    }
}

pub struct DeleteRecords {
    partition: Partition,
    before: Number,
}

impl Action for DeleteRecords {
    const FACTS: &[&str] = &["answer", "log_start"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self { partition: Partition::own(fields)?, before: fields.need("before")? })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let before = (stage.partition(&self.partition)?, Offset(stage.number(&self.before)?));
        let answers = stage.room.observer.admin().delete_records(&[before].into()).await?;
        let answer = answers.into_values().next();
        let answer = answer.context("The broker's answer lacks the partition")?;
        Ok(json!({"answer": answer_name(&answer), "log_start": answer.ok()}))
    }
}

/// A partition as ZooKeeper has it.
pub struct State(Partition);

impl Action for State {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["leader", "leader_epoch", "isr", "replicas"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        fields.need("partition").map(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let (id, layout) = (stage.partition(&self.0)?, stage.room.observer.layout());
        let state = layout.partition(&id).with_context(|| format!("ZooKeeper has no {id}"))?;
        Ok(json!({
            "leader": state.leader,
            "leader_epoch": state.epoch,
            "isr": state.isr,
            "replicas": state.replicas,
        }))
    }
}

/// A partition as one broker describes it to clients.
pub struct Metadata {
    broker: Broker,
    partition: Partition,
}

impl Action for Metadata {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["answer", "leader", "isr", "controller"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self { broker: fields.need("broker")?, partition: fields.need("partition")? })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let (broker, id) = (stage.broker(&self.broker)?, stage.partition(&self.partition)?);
        let named = Topics::Named(std::slice::from_ref(&id.topic));
        let heard = stage.client(broker)?.admin.metadata_at(broker, named).await?;
        let leader = heard.leader(&id);
        Ok(json!({
            "answer": answer_name(&leader),
            "leader": leader.ok(),
            "isr": heard.partition(&id).ok().map(|partition| &partition.isr),
            "controller": heard.controller,
        }))
    }
}

/// One broker's log of a partition, including what lies above the high watermark.
pub struct Replica {
    partition: Partition,
    broker: Option<Broker>,
}

impl Action for Replica {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &[
        "broker",
        "log_start",
        "last_stable",
        "high_watermark",
        "log_end",
        "values",
        "offsets",
        "epochs",
        "missing",
    ];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self { partition: fields.need("partition")?, broker: fields.get("broker")? })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let id = stage.partition(&self.partition)?;
        let holder = stage.holder(&self.broker, &id)?;
        // The watermark is read before the log's end, so that it is never ahead of it.
        let marks = holder.read(&id, holder.span(&id).await?.end, 0).await?;
        let span = holder.span(&id).await?;
        let (from, mut held, mut epochs) =
            (span.start.max(span.end - OFFSETS_READ), vec![], vec![]);
        let scan = holder.scan(&id, from..span.end, |batch, record| {
            if !batch.is_control {
                let value = String::from_utf8_lossy(record.value.unwrap_or_default());
                held.push((record.offset, value.trim_end().to_owned()));
                epochs.push(batch.leader_epoch);
            }
            ControlFlow::Continue(())
        });
        scan.await?;
        let state = stage.state.lock();
        let acknowledged = state.acknowledged.get(&id).into_iter().flatten();
        let missing = acknowledged.filter(|record| record.0 >= from && !held.contains(record));
        Ok(json!({
            "broker": holder.id,
            "log_start": span.start,
            "last_stable": marks.last_stable,
            "high_watermark": marks.high_watermark,
            "log_end": span.end,
            "values": held.iter().map(|(_, value)| value).collect_vec(),
            "offsets": held.iter().map(|(offset, _)| offset).collect_vec(),
            "epochs": epochs,
            "missing": missing.map(|(_, value)| value).collect_vec(),
        }))
    }
}
