//! The actions that read records, run groups of consumers, and look at their offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use zurau_broker::coordinator::{InternalRecord, partition_for};
use zurau_broker::group::OffsetsRecord;
use zurau_client::admin::{IsolationLevel, OffsetSpec};
use zurau_client::cluster::CoordinatorKey;
use zurau_client::consumer::{self, Consumer, ConsumerConfig, Event, Start, Subscription};
use zurau_wire::config::Properties;
use zurau_wire::ids::{Offset, TopicName, TopicPartition};

use super::{Action, Nature};
use crate::console::classroom::{ClientsView, MOST_READERS, ReaderPlan, reader_config};
use crate::console::lessons::fields::{Fields, Parsed};
use crate::console::lessons::names::{Client, Group, Number, Partition, Topic};
use crate::console::lessons::stage::{ASK_AGAIN_AFTER, Stage};
use crate::console::until;

const CONSUMER_SETTINGS: [&str; 10] = [
    "auto.commit.interval.ms",
    "auto.offset.reset",
    "enable.auto.commit",
    "fetch.max.bytes",
    "fetch.max.wait.ms",
    "fetch.min.bytes",
    "isolation.level",
    "max.partition.fetch.bytes",
    "partition.assignment.strategy",
    "session.timeout.ms",
];
const MOST_VALUES: usize = 1000;

fn read_settings(fields: &mut Fields) -> Parsed<Properties> {
    fields.settings(&CONSUMER_SETTINGS, |settings| reader_config(settings.clone()).map(drop))
}

/// One consumer, which reads a partition and ends. It commits only what it is told to.
pub struct Consume {
    partition: Partition,
    group: Option<Group>,
    settings: Properties,
    /// Without it, the consumer reads up to the end.
    count: Option<usize>,
    seek: Option<Number>,
    commit: Option<Number>,
    client: String,
}

impl Action for Consume {
    const FACTS: &[&str] = &["values", "start", "read"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        let action = Self {
            partition: Partition::own(fields)?,
            group: fields.get("group")?,
            settings: read_settings(fields)?,
            count: fields.number("count", 1..=MOST_VALUES)?,
            seek: fields.get("seek")?,
            commit: fields.get("commit")?,
            client: fields.get("client")?.map_or("consumer".to_owned(), |Client(id)| id),
        };
        match action.commit.is_some() && action.group.is_none() {
            true => Err(fields.missing("group")),
            false => Ok(action),
        }
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let id = stage.partition(&self.partition)?;
        let config = ConsumerConfig {
            group_id: self.group.as_ref().map(|group| stage.group(group)).transpose()?,
            auto_commit_interval: None,
            ..reader_config(self.settings.clone())?
        };
        let end = ends(stage, [id.clone()].into(), config.isolation).await?[&id];
        let seek = stage.number_if_given(&self.seek)?.map(|it| Start::Offset(Offset(it)));
        let cluster = stage.room.observer.client(&self.client);
        let mut consumer = if self.group.is_some() {
            Consumer::subscribe(cluster, config, Subscription::Topics(vec![id.topic.clone()]))?
        } else {
            let mut consumer = Consumer::assign(cluster, config, vec![id.clone()]);
            seek.map(|start| consumer.seek(&id, start)).transpose()?;
            consumer
        };

        let (mut records, most) = (Vec::new(), self.count.unwrap_or(MOST_VALUES));
        // A consumer that has nothing to read gives no event, so its position is what tells.
        let is_at_end = |it: &Consumer| it.positions().get(&id).is_some_and(|&next| next >= end);
        while records.len() < most && (self.count.is_some() || !is_at_end(&consumer)) {
            match timeout(ASK_AGAIN_AFTER, consumer.poll()).await.ok().transpose()? {
                Some(Event::Assigned(assigned)) if assigned.contains(&id) => {
                    seek.map(|start| consumer.seek(&id, start)).transpose()?;
                }
                Some(Event::Records(fetched)) if fetched.partition == id => {
                    for record in fetched.records().take(most - records.len()) {
                        let record = record?;
                        let value = String::from_utf8_lossy(record.value.unwrap_or_default());
                        records.push((record.offset, value.trim_end().to_owned()));
                    }
                }
                _ => {}
            }
        }
        let (offsets, values): (Vec<_>, Vec<_>) = records.into_iter().unzip();
        let start = offsets.first().copied().or_else(|| consumer.positions().remove(&id));
        if let Some(offset) = stage.number_if_given(&self.commit)? {
            consumer.commit([(id, Offset(offset))].into()).await?;
        }
        consumer.close().await?;
        Ok(json!({"read": values.len(), "values": values, "start": start}))
    }
}

/// Up to where consumers may read these partitions.
async fn ends(
    stage: &Stage,
    partitions: BTreeSet<TopicPartition>,
    isolation: IsolationLevel,
) -> Result<BTreeMap<TopicPartition, Offset>> {
    let wanted = partitions.into_iter().map(|id| (id, OffsetSpec::Latest)).collect();
    let answers = stage.room.observer.admin().list_offsets(&wanted, isolation).await?;
    let end = |id: TopicPartition| {
        let end = answers.get(&id).and_then(|answer| answer.ok().flatten());
        Ok((id.clone(), end.with_context(|| format!("{id} has no leader"))?))
    };
    wanted.into_keys().map(end).collect()
}

const SHARE_FACTS: &[&str] = &["shares", "assignment", "moved", "idle"];

/// Each consumer's partitions, by its client id.
type Shares = BTreeMap<String, Vec<TopicPartition>>;

/// The partitions of the topics that a group's consumers subscribe to.
fn subscribed(stage: &Stage, scene: &ClientsView, group: &str) -> BTreeSet<TopicPartition> {
    let members = scene.readers.values().filter(|reader| reader.group.as_deref() == Some(group));
    let topics: BTreeSet<_> = members.flat_map(|reader| &reader.topics).collect();
    let layout = stage.room.observer.layout();
    layout.partitions().map(|(id, _)| id).filter(|id| topics.contains(&id.topic)).collect()
}

/// Waits until no consumer of the group is rebalancing, and every partition has exactly one.
async fn settled(stage: &Stage, group: &str) -> Shares {
    let settled = until(&stage.room.scene, |scene| {
        let members = scene.readers.iter().filter(|(_, it)| it.group.as_deref() == Some(group));
        let shares = members.map(|(name, it)| Some((name.clone(), it.partitions.clone()?)));
        let shares: Shares = shares.collect::<Option<_>>()?;
        shares.values().flatten().sorted().eq(&subscribed(stage, scene, group)).then_some(shares)
    });
    settled.await
}

fn share_facts(before: &Shares, after: &Shares) -> Value {
    let has_moved = |name: &String, id: &TopicPartition| {
        before.iter().any(|(owner, share)| owner != name && share.contains(id))
    };
    let moved = after.iter().map(|(name, ids)| ids.iter().filter(|id| has_moved(name, id)).count());
    let mut lines = after.iter().map(|(name, share)| match share.is_empty() {
        true => format!("{name}: –"),
        false => format!("{name}: {}", share.iter().map(|id| format!("`{id}`")).join(" ")),
    });
    json!({
        "shares": after.values().map(Vec::len).collect_vec(),
        "assignment": lines.join("; "),
        "moved": moved.sum::<usize>(),
        "idle": after.values().filter(|share| share.is_empty()).count(),
    })
}

/// Consumers that stay, and read for as long as the lesson lasts.
pub struct Add {
    group: Group,
    topics: Vec<Topic>,
    count: usize,
    settings: Properties,
    work: Duration,
}

impl Action for Add {
    const FACTS: &[&str] = SHARE_FACTS;

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self {
            group: fields.need("group")?,
            topics: fields.need("topics")?,
            count: fields.number("count", 1..=MOST_READERS)?.unwrap_or(1),
            settings: read_settings(fields)?,
            work: fields.duration("work_ms", 2000)?.unwrap_or_default(),
        })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let (group, topics) = (stage.group(&self.group)?, stage.topics(&self.topics)?);
        let mut settings = self.settings.clone();
        settings.insert("group.id".to_owned(), group.clone());
        let (plan, before) =
            (ReaderPlan { topics, settings, work: self.work }, settled(stage, &group).await);
        for _ in 0..self.count {
            stage.room.add_reader(&plan)?;
        }
        Ok(share_facts(&before, &settled(stage, &group).await))
    }
}

/// The consumers that came last leave.
pub struct Remove {
    count: usize,
}

impl Action for Remove {
    const FACTS: &[&str] = SHARE_FACTS;

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self { count: fields.number("count", 1..=MOST_READERS)?.unwrap_or(MOST_READERS) })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let latest = stage.room.scene.borrow().readers.values().last().map(|it| it.group.clone());
        let group = latest.flatten().unwrap_or_default();
        let before = settled(stage, &group).await;
        stage.room.remove_readers(self.count).await;
        Ok(share_facts(&before, &settled(stage, &group).await))
    }
}

/// How far a group has come.
pub struct Progress {
    group: Group,
    /// How long to watch, for the rate.
    measuring: Option<Duration>,
}

impl Action for Progress {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["lag", "committed", "read", "rate"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        Ok(Self { group: fields.need("group")?, measuring: fields.duration("for_ms", 30_000)? })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let (group, mut rate) = (stage.group(&self.group)?, None);
        if let Some(time) = self.measuring {
            let (began, before) = (Instant::now(), records_read(stage, &group));
            sleep(time).await;
            let records = records_read(stage, &group).saturating_sub(before);
            rate = Some((records as f64 / began.elapsed().as_secs_f64()).round() as u64);
        }
        let admin = stage.room.observer.admin();
        let committed = consumer::Group::new(admin.cluster(), &group).committed().await?;
        let mut partitions = subscribed(stage, &stage.room.scene.borrow(), &group);
        partitions.extend(committed.keys().cloned());
        let ends = ends(stage, partitions, IsolationLevel::ReadUncommitted).await?;
        let lags =
            ends.iter().map(|(id, &end)| end - committed.get(id).copied().unwrap_or(Offset(0)));
        Ok(json!({
            "lag": lags.sum::<i64>(),
            "committed": committed.values().collect_vec(),
            "read": records_read(stage, &group),
            "rate": rate,
        }))
    }
}

fn records_read(stage: &Stage, group: &str) -> u64 {
    let scene = stage.room.scene.borrow();
    let members = scene.readers.values().filter(|reader| reader.group.as_deref() == Some(group));
    members.map(|reader| reader.records).sum()
}

/// A group's records in `__consumer_offsets`.
pub struct OffsetsTopic(Group);

impl Action for OffsetsTopic {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["partition", "leader", "coordinator", "commits", "key"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        fields.need("group").map(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let (name, admin) = (stage.group(&self.0)?, stage.room.observer.admin());
        let coordinator = admin.cluster().coordinator(CoordinatorKey::Group(&name)).await?;
        let (topic, layout) = (TopicName::consumer_offsets(), stage.room.observer.layout());
        let count = layout.topics.get(&topic).map(BTreeMap::len).filter(|&count| count > 0);
        let count = count.with_context(|| format!("ZooKeeper has no {topic}"))?;
        let id = topic.partition(partition_for(&name, count.try_into()?));
        let (leader, mut commits, mut key) = (stage.holder(&None, &id)?, Vec::new(), None);
        let scan = leader.scan(&id, leader.span(&id).await?, |batch, record| {
            let stored = record.key.filter(|_| !batch.is_control);
            if let Some(Ok(OffsetsRecord::Offset { group, partition, value: Some(commit) })) =
                stored.map(|stored| OffsetsRecord::decode(stored, record.value))
                && *group == *name
            {
                commits.push(commit.offset);
                key = Some(format!("[{group},{},{}]", partition.topic, partition.partition));
            }
            ControlFlow::Continue(())
        });
        scan.await?;
        Ok(json!({
            "partition": id.to_string(),
            "leader": leader.id,
            "coordinator": coordinator,
            "commits": commits,
            "key": key,
        }))
    }
}
