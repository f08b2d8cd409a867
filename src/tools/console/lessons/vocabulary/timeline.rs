//! The actions that wait for a decision or a message of the current step.

use anyhow::Result;
use itertools::Itertools;
use kafka_protocol::messages::ApiKey;
use serde_json::{Map, Value, json};
use zurau_wire::ids::{BrokerId, TopicPartition};

use super::{Action, Nature};
use crate::console::lessons::condition::Condition;
use crate::console::lessons::fields::{Fields, FromNode, Item, Node, Parsed};
use crate::console::lessons::names::{Broker, Names, Partition};
use crate::console::lessons::stage::Stage;
use crate::console::observer::{Message, Party, Timeline};
use crate::console::{Lane, until};

/// The kinds of event that a lesson can wait for, each with its facts.
pub const EVENTS: &[(&str, &[&str])] = &[
    ("registration_gone", &["broker"]),
    ("registration_made", &["broker"]),
    ("controller_vacant", &[]),
    ("controller_chosen", &["broker", "epoch"]),
    ("leader_set", &["leader", "isr"]),
    ("leader_moved", &["former", "leader", "epoch", "isr"]),
    ("leader_lost", &["isr"]),
    ("isr_changed", &["isr", "before"]),
    ("zookeeper_elected", &["server"]),
    ("zookeeper_quorum_lost", &["running", "of"]),
    ("became_controller", &["broker", "epoch"]),
    ("resigned", &["broker", "epoch"]),
    ("fenced", &["broker", "epoch"]),
    ("leader_elected", &["leader", "leader_epoch", "isr"]),
    ("unclean_election", &["leader", "lost_isr"]),
    ("partition_offline", &["leader_epoch", "isr"]),
    ("leading", &["epoch", "log_end", "isr"]),
    ("following", &["epoch", "leader"]),
    ("leadership_refused", &["epoch"]),
    ("deposed", &["epoch"]),
    ("isr_shrunk", &["left", "isr"]),
    ("isr_expanded", &["joined", "isr"]),
    ("truncated", &["from", "to", "high_watermark", "leader"]),
    ("synced", &["bytes", "cause"]),
    ("segment_rolled", &["base", "cause"]),
    ("log_start_raised", &["log_start", "cause"]),
    ("segments_deleted", &["segments", "bytes", "log_start"]),
    ("compacted", &["end"]),
    ("generation_formed", &["generation", "members"]),
];

/// Which events are meant.
struct EventFilter {
    kinds: Vec<&'static str>,
    facts: Vec<&'static str>,
    at: Option<Broker>,
    partition: Option<Partition>,
    conditions: Vec<Condition>,
}

impl EventFilter {
    fn read(fields: &mut Fields) -> Parsed<Self> {
        let node = fields.need_node("kind")?;
        let nodes = match node.item {
            Item::List(_) => node.list(1..=EVENTS.len())?,
            _ => std::slice::from_ref(node),
        };
        let options = EVENTS.iter().map(|&event| (event.0, event)).collect_vec();
        let events: Vec<_> = nodes.iter().map(|node| node.one_of(&options)).try_collect()?;
        let facts = events.iter().flat_map(|(_, facts)| facts.iter().copied());
        let facts = facts.chain(["at"]).unique().collect_vec();
        Ok(Self {
            kinds: events.iter().map(|&(kind, _)| kind).collect(),
            at: fields.get("at")?,
            partition: fields.get("partition")?,
            conditions: Condition::read_all(fields.node("where"), &facts, fields.names)?,
            facts,
        })
    }

    /// A function that gives the facts of this step's events that fit, oldest first.
    fn finder<'a>(&'a self, stage: &'a Stage) -> Result<impl Fn(&Timeline) -> Vec<Value> + 'a> {
        let (at, since_ms) = (stage.broker_if_named(&self.at)?, stage.state.lock().step_began_ms);
        let partition = self.partition.as_ref().map(|it| stage.partition(it)).transpose()?;
        Ok(move |timeline: &Timeline| {
            let fitting = timeline.since(0).filter_map(|entry| {
                let (event, fields) = (&entry.event, &entry.event.facts);
                let decider = if let Lane::Broker(id) = entry.lane { Some(id) } else { None };
                let fits = event.time_ms >= since_ms
                    && self.kinds.iter().any(|kind| event.fact("kind") == kind)
                    && at.is_none_or(|at| decider == Some(at))
                    && partition.as_ref().is_none_or(|id| concerns(fields, id));
                let more = json!({"at": decider, "time_ms": event.time_ms});
                fits.then(|| pick(&self.facts, [fields], more))
            });
            fitting.filter(|facts| all_hold(&self.conditions, stage, facts)).collect()
        })
    }
}

/// An event has a partition either as one object, or as a topic beside a number.
fn concerns(fields: &Map<String, Value>, id: &TopicPartition) -> bool {
    let place = fields.get("partition").and_then(Value::as_object).unwrap_or(fields);
    place.get("topic") == Some(&json!(id.topic))
        && place.get("partition") == Some(&json!(id.partition))
}

/// Adds to `facts` each of the named ones that it lacks, from the first source that has it.
fn pick<'a>(
    names: &[&str],
    sources: impl IntoIterator<Item = &'a Map<String, Value>> + Clone,
    mut facts: Value,
) -> Value {
    for &name in names {
        if facts.get(name).is_none() {
            let found = sources.clone().into_iter().find_map(|source| source.get(name));
            facts[name] = found.cloned().unwrap_or_default();
        }
    }
    facts
}

fn all_hold(conditions: &[Condition], stage: &Stage, facts: &Value) -> bool {
    let scope = stage.scope_with(facts);
    conditions.iter().all(|condition| condition.holds(&scope))
}

pub struct AwaitEvent(EventFilter);

impl Action for AwaitEvent {
    const NATURE: Nature = Nature::Awaited;

    fn read(fields: &mut Fields) -> Parsed<Self> {
        EventFilter::read(fields).map(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let find = self.0.finder(stage)?;
        Ok(until(&stage.room.observer.timeline, |all| find(all).into_iter().next()).await)
    }

    fn fact_names(&self) -> Vec<&'static str> {
        self.0.facts.clone()
    }
}

pub struct CountEvents(EventFilter);

impl Action for CountEvents {
    const NATURE: Nature = Nature::Repeatable;
    const FACTS: &[&str] = &["count"];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        EventFilter::read(fields).map(Self)
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let count = self.0.finder(stage)?(&stage.room.observer.timeline.borrow()).len();
        Ok(json!({"count": count}))
    }
}

const MESSAGE_KINDS: [&str; 5] = ["request", "answer", "znode", "watch", "log"];

fn message_names(kind: &str) -> Vec<String> {
    let names: &[&str] = match kind {
        "znode" => &["create", "set", "delete", "read"],
        "watch" => &["created", "deleted", "changed", "children", "session"],
        "log" => &["append", "copy", "duplicate", "watermark"],
        _ => {
            let apis = (0..100_i16).filter_map(|key| ApiKey::try_from(key).ok());
            return apis.map(|api| format!("{api:?}")).collect();
        }
    };
    names.iter().map(|&name| name.to_owned()).collect()
}

/// One end of a message.
enum End {
    Zookeeper,
    Client,
    Broker(Broker),
}

impl FromNode for End {
    fn from_node(node: &Node, names: &Names) -> Parsed<Self> {
        Ok(match node.text()? {
            "zookeeper" => Self::Zookeeper,
            "client" => Self::Client,
            _ => Self::Broker(Broker::from_node(node, names)?),
        })
    }
}

pub struct AwaitMessage {
    kind: &'static str,
    name: String,
    from: Option<End>,
    to: Option<End>,
    partition: Option<Partition>,
    conditions: Vec<Condition>,
}

impl Action for AwaitMessage {
    const NATURE: Nature = Nature::Awaited;
    const FACTS: &[&str] = &[
        "sender",
        "receiver",
        "error",
        "path",
        "acks",
        "records",
        "offset",
        "last_offset",
        "end_offset",
        "high_watermark",
        "leader",
        "leader_epoch",
        "isr",
        "controller",
        "controller_epoch",
        "generation",
    ];

    fn read(fields: &mut Fields) -> Parsed<Self> {
        let kind = fields.need_node("kind")?.one_of(&MESSAGE_KINDS.map(|kind| (kind, kind)))?;
        let names = message_names(kind);
        let names = names.iter().map(|name| (name.as_str(), name)).collect_vec();
        Ok(Self {
            kind,
            name: fields.need_node("name")?.one_of(&names)?.clone(),
            from: fields.get("from")?,
            to: fields.get("to")?,
            partition: fields.get("partition")?,
            conditions: Condition::read_all(fields.node("where"), Self::FACTS, fields.names)?,
        })
    }

    async fn run(&self, stage: &Stage) -> Result<Value> {
        let since_ms = stage.state.lock().step_began_ms;
        let partition = self.partition.as_ref().map(|it| stage.partition(it)).transpose()?;
        let mut seen = 0;
        let found = until(&stage.room.observer.messages, |all| {
            let mut new = all.since(std::mem::replace(&mut seen, all.latest_id()));
            new.find_map(|message| {
                self.facts_if_fitting(stage, message, since_ms, partition.as_ref())
            })
        });
        Ok(found.await)
    }
}

impl AwaitMessage {
    fn facts_if_fitting(
        &self,
        stage: &Stage,
        message: &Message,
        since_ms: i64,
        partition: Option<&TopicPartition>,
    ) -> Option<Value> {
        let is_end = |end: &Option<End>, party: Option<&Party>| match (end, party) {
            (None, _)
            | (Some(End::Zookeeper), Some(Party::Zookeeper))
            | (Some(End::Client), Some(Party::Client(_))) => true,
            (Some(End::Broker(name)), Some(Party::Broker(id))) => {
                stage.broker(name).ok() == Some(*id)
            }
            _ => false,
        };
        let time_ms = message.time_ms;
        let fits = time_ms >= since_ms
            && !message.student
            && message.name == self.name
            && json!(message.kind) == self.kind
            && is_end(&self.from, Some(&message.from))
            && is_end(&self.to, message.to.as_ref());
        if !fits {
            return None;
        }
        let listed = message.fields.get("partitions").and_then(Value::as_array);
        let mut entries = listed.into_iter().flatten().filter_map(Value::as_object);
        let entry = match partition {
            Some(id) => Some(entries.find(|entry| concerns(entry, id))?),
            None => entries.next(),
        };
        let (sender, receiver) =
            (broker_in(&message.from), message.to.as_ref().and_then(broker_in));
        let ends = json!({"sender": sender, "receiver": receiver, "time_ms": time_ms});
        let facts = pick(Self::FACTS, entry.into_iter().chain([&message.fields]), ends);
        all_hold(&self.conditions, stage, &facts).then_some(facts)
    }
}

fn broker_in(party: &Party) -> Option<BrokerId> {
    if let Party::Broker(id) = party { Some(*id) } else { None }
}
