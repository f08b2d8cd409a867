//! The action that chooses what the page shows beside the lesson's text.

use anyhow::Result;
use serde_json::{Value, json};
use zurau_wire::ids::Offset;

use super::Action;
use crate::console::lessons::fields::{Fields, Parsed};
use crate::console::lessons::names::{Broker, Group, Number, Partition, Topic};
use crate::console::lessons::progress::Beat;
use crate::console::lessons::stage::Stage;
use crate::console::{Picture, RecordPlace};

const MOST_PARTITIONS: i32 = 6;

/// A [`Picture`] in the file's own names.
pub enum Show {
    Replicas {
        topic: Topic,
        partitions: Vec<i32>,
        around: Option<Number>,
    },
    Messages {
        follow: Option<(Partition, Number)>,
    },
    Group {
        group: Group,
        topics: Vec<Topic>,
    },
    /// `at` is the second to look up.
    Segments {
        log: Partition,
        broker: Option<Broker>,
        offset: Option<Number>,
        at: Option<i64>,
    },
    Records(Partition),
    Traffic(Topic),
}

impl Action for Show {
    fn read(fields: &mut Fields) -> Parsed<Self> {
        let kinds = ["replicas", "messages", "group", "segments", "records", "traffic"];
        Ok(match fields.need_node("picture")?.one_of(&kinds.map(|kind| (kind, kind)))? {
            "replicas" => {
                let topic: Topic = fields.need("topic")?;
                let count = fields.names.topics[&topic.0];
                let partitions = match fields.node("partitions") {
                    Some(list) => (list.list(1..=MOST_PARTITIONS as usize)?.iter())
                        .map(|index| index.number(0..=count - 1))
                        .collect::<Parsed<_>>()?,
                    None => (0..count.min(MOST_PARTITIONS)).collect(),
                };
                Self::Replicas { topic, partitions, around: fields.get("around")? }
            }
            "messages" => match fields.get("partition")? {
                Some(log) => Self::Messages { follow: Some((log, fields.need("offset")?)) },
                None => Self::Messages { follow: None },
            },
            "group" => Self::Group { group: fields.need("group")?, topics: fields.need("topics")? },
            "segments" => Self::Segments {
                log: fields.need("partition")?,
                broker: fields.get("broker")?,
                offset: fields.get("offset")?,
                at: fields.number("second", 0..=1_000_000)?,
            },
            "records" => Self::Records(fields.need("partition")?),
            _ => Self::Traffic(fields.need("topic")?),
        })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let picture = match self {
            Self::Replicas { topic, partitions, around } => Picture::Replicas {
                topic: stage.topic(topic)?,
                partitions: partitions.clone(),
                around: stage.number_if_given(around)?.map(Offset),
            },
            Self::Messages { follow: None } => Picture::Messages { follow: None },
            Self::Messages { follow: Some((log, offset)) } => {
                let (log, offset) = (stage.partition(log)?, Offset(stage.number(offset)?));
                let place = RecordPlace { topic: log.topic, partition: log.partition, offset };
                Picture::Messages { follow: Some(place) }
            }
            Self::Group { group, topics } => {
                Picture::Group { group: stage.group(group)?, topics: stage.topics(topics)? }
            }
            Self::Segments { log, broker, offset, at: second } => {
                let log = stage.partition(log)?;
                Picture::Segments {
                    topic: log.topic,
                    partition: log.partition,
                    broker: stage.broker_if_named(broker)?,
                    offset: stage.number_if_given(offset)?.map(Offset),
                    time: second.map(|second| stage.first_stamp_ms + second * 1000),
                }
            }
            Self::Records(log) => {
                let log = stage.partition(log)?;
                Picture::Records { topic: log.topic, partition: log.partition }
            }
            Self::Traffic(topic) => Picture::Traffic { topic: stage.topic(topic)? },
        };
        stage.tell(Beat::Show { picture });
        Ok(json!({}))
    }
}
