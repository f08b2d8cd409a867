//! Records the data of the pictures that only lessons show: a group, segments, records, traffic.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::timeout;
use zurau_broker::coordinator::InternalRecord;
use zurau_broker::group::OffsetsRecord;
use zurau_client::admin::{Admin, IsolationLevel, OffsetSpec};
use zurau_client::consumer::Group;
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{BrokerId, Offset, TopicName, TopicPartition};
use zurau_wire::record::Record;

use super::{Pace, Picture};
use crate::console::observer::{BrokerClient, RecordView};
use crate::console::recording::Weight;
use crate::console::{Observer, Phrase};

const BETWEEN_LOOKS: Duration = Duration::from_millis(400);
const LONGEST_LOOK: Duration = Duration::from_secs(2);
const OFFSETS_SHOWN: i64 = 12;
const SHOWN_BYTES: usize = 60;
/// About a minute of traffic.
const SAMPLES_KEPT: usize = 150;
const GROUPS_CHARTED: usize = 3;

/// Looks at one picture again and again, with what it must remember from earlier looks.
struct Looker<'a> {
    observer: &'a Observer,
    admin: Admin,
    /// The records in the window. Those that have since left the log are marked `removed`.
    rows: BTreeMap<Offset, Value>,
    samples: VecDeque<Value>,
}

/// Keeps the part `details` up. It names its picture, so that a page never takes one picture's data
/// for another's. If a look fails, the last data stays, with the reason beside it.
pub async fn record(observer: Arc<Observer>, picture: Picture, mut pace: Pace) {
    let (rows, samples) = Default::default();
    let mut looker = Looker { observer: &observer, admin: observer.admin(), rows, samples };
    let mut data = Value::Null;
    loop {
        let look = timeout(LONGEST_LOOK, looker.look(&picture)).await;
        let trouble = match look.context("The broker does not answer").flatten() {
            Ok(None) => return,
            Ok(Some(fresh)) => {
                data = fresh;
                None
            }
            Err(error) => {
                // The brokers that this client started from may all have moved.
                looker.admin = observer.admin();
                Some(Phrase::of_error(&format!("{error:#}")))
            }
        };
        let details = json!({"picture": picture, "data": data, "trouble": trouble});
        observer.recording.set("details", Weight::Traffic, &details);
        pace.pause(BETWEEN_LOOKS, trouble.is_none()).await;
    }
}

impl Looker<'_> {
    /// `None` for a picture whose data is recorded elsewhere.
    async fn look(&mut self, picture: &Picture) -> Result<Option<Value>> {
        Ok(Some(match picture {
            Picture::Replicas { .. } | Picture::Messages { .. } => return Ok(None),
            Picture::Group { group, topics } => self.group(group, topics).await?,
            Picture::Segments { topic, partition, broker, offset, time } => {
                self.segments(&topic.partition(*partition), *broker, *offset, *time).await?
            }
            Picture::Records { topic, partition } => {
                self.records(&topic.partition(*partition)).await?
            }
            Picture::Traffic { topic } => self.traffic(topic).await?,
        }))
    }

    async fn group(&self, name: &str, topics: &[TopicName]) -> Result<Value> {
        let mut group = Group::new(self.admin.cluster(), name);
        let (description, committed) = (group.describe().await?, group.committed().await?);
        let starts = self.offsets(topics, OffsetSpec::Earliest).await?;
        let ends = self.offsets(topics, OffsetSpec::Latest).await?;
        let partitions = ends.iter().map(|(id, end)| {
            json!({
                "topic": id.topic,
                "partition": id.partition,
                "log_start": starts.get(id),
                "high_watermark": end,
                "committed": committed.get(id),
            })
        });
        Ok(json!({"group": description, "partitions": partitions.collect_vec()}))
    }

    async fn segments(
        &self,
        id: &TopicPartition,
        broker: Option<BrokerId>,
        offset: Option<Offset>,
        time: Option<i64>,
    ) -> Result<Value> {
        let broker = self.replica(id, broker)?;
        let by_time = time.map(|time| format!("time={time}"));
        let query = by_time.or(offset.map(|offset| format!("offset={offset}"))).unwrap_or_default();
        let path = format!("/partitions/{}/{}/segments?{query}", id.topic, id.partition);
        let files: Value = serde_json::from_slice(&broker.page(&path).await?)?;
        let span = broker.span(id).await?;
        Ok(json!({
            "broker": broker.id,
            "log_start": span.start,
            "log_end": span.end,
            "segments": files["segments"],
            "unflushed_bytes": files["unflushed_bytes"],
            "lookup": files["lookup"],
        }))
    }

    async fn records(&mut self, id: &TopicPartition) -> Result<Value> {
        let leader = self.replica(id, None)?;
        let span = leader.span(id).await?;
        let (first, mut found) = (Offset(0).max(span.end - OFFSETS_SHOWN), BTreeMap::new());
        let is_offsets = id.topic.as_str() == TopicName::CONSUMER_OFFSETS;
        let scan = leader.scan(id, first.max(span.start)..span.end, |batch, record| {
            let decoded = (is_offsets && !batch.is_control).then(|| decode(record)).flatten();
            let view = RecordView::new(batch, record, SHOWN_BYTES);
            found.insert(record.offset, json!({"record": view, "decoded": decoded}));
            ControlFlow::Continue(())
        });
        scan.await?;
        self.rows.retain(|offset, _| (first..span.end).contains(offset));
        self.rows.values_mut().for_each(|row| row["removed"] = json!(true));
        self.rows.extend(found);
        let rows = self.rows.values().collect_vec();
        Ok(json!({"first": first, "log_start": span.start, "log_end": span.end, "rows": rows}))
    }

    /// A sample is a time, the records written until then, and those that each group has committed.
    async fn traffic(&mut self, topic: &TopicName) -> Result<Value> {
        let readers = {
            let groups = self.observer.groups.borrow();
            let readers = groups.known.iter().filter(|(_, group)| {
                group.partitions.iter().any(|progress| progress.partition.topic == *topic)
            });
            readers.map(|(name, _)| name.clone()).take(GROUPS_CHARTED).collect_vec()
        };
        let mut read = BTreeMap::new();
        for name in readers {
            let committed = Group::new(self.admin.cluster(), &name).committed().await?;
            let ours = committed.iter().filter(|(id, _)| id.topic == *topic);
            read.insert(name, ours.map(|(_, offset)| offset.0).sum::<i64>());
        }
        let ends = self.offsets(std::slice::from_ref(topic), OffsetSpec::Latest).await?;
        let written: i64 = ends.values().map(|end| end.0).sum();
        self.samples.push_back(json!([now_ms(), written, read]));
        self.samples.drain(..self.samples.len().saturating_sub(SAMPLES_KEPT));
        Ok(json!({"samples": self.samples}))
    }

    /// Of every partition of these topics. One that cannot be asked fails them all, since a sum
    /// without it would be wrong.
    async fn offsets(
        &self,
        topics: &[TopicName],
        position: OffsetSpec,
    ) -> Result<BTreeMap<TopicPartition, Offset>> {
        let layout = self.observer.layout();
        let ours = layout.partitions().filter(|(id, _)| topics.contains(&id.topic));
        let positions = ours.map(|(id, _)| (id, position)).collect();
        let answers = self.admin.list_offsets(&positions, IsolationLevel::ReadUncommitted).await?;
        let offsets = answers.into_iter().map(|(id, offset)| {
            let offset = offset.with_context(|| id.to_string())?;
            Ok((id, offset.unwrap_or_default()))
        });
        offsets.collect()
    }

    fn replica(&self, id: &TopicPartition, broker: Option<BrokerId>) -> Result<BrokerClient> {
        let broker = broker.or_else(|| self.observer.layout().leader(id));
        self.observer.broker_client(broker.context("A partition has no leader")?)
    }
}

/// A record of `__consumer_offsets`. A value that is `null` removes its key.
fn decode(record: &Record) -> Option<Value> {
    Some(match OffsetsRecord::decode(record.key?, record.value).ok()? {
        OffsetsRecord::Offset { group, partition, value } => {
            let value = value.map(|commit| json!({"offset": commit.offset}));
            json!({"group": group, "partition": partition, "value": value})
        }
        OffsetsRecord::Group { group, value } => {
            let value = value.map(|it| {
                let members = it.members.iter().map(|member| &member.client_id).collect_vec();
                json!({"generation": it.generation, "members": members})
            });
            json!({"group": group, "value": value})
        }
    })
}
