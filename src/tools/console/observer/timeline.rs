//! The latest events of every lane, in the order of their arrival.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use zurau_wire::decision::Decision;
use zurau_wire::ids::{BrokerId, TopicName};

use super::{Message, Party};

const KEPT: usize = 1500;
/// How many events of one kind are kept in a lane each second. The rest are only counted, so that a
/// thousand elections do not push their cause off the timeline.
const BURST: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "source", content = "broker", rename_all = "snake_case")]
pub enum Lane {
    Zookeeper,
    /// What a broker decided.
    Broker(BrokerId),
    /// What was done to a broker.
    Launcher(BrokerId),
}

/// A decision in the form in which a broker's journal streams it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub time_ms: i64,
    pub warning: bool,
    pub text: String,
    /// `kind`, and whatever that kind has.
    #[serde(flatten)]
    pub facts: Map<String, Value>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    pub id: u64,
    pub lane: Lane,
    pub event: Event,
    /// How many like it came right after, and were left out.
    pub more: usize,
    #[serde(skip)]
    revision: u64,
}

#[derive(Default)]
pub struct Timeline {
    entries: VecDeque<Entry>,
    revision: u64,
    /// The topics whose events are never left out, because a lesson checks them.
    checked_topics: HashSet<String>,
}

impl Lane {
    pub(super) fn party(self) -> Party {
        match self {
            Self::Zookeeper => Party::Zookeeper,
            Self::Broker(id) | Self::Launcher(id) => Party::Broker(id),
        }
    }
}

impl Event {
    pub(super) fn at(time_ms: i64, what: &impl Decision) -> Self {
        let Ok(Value::Object(facts)) = serde_json::to_value(what) else {
            unreachable!("decisions are JSON objects")
        };
        Self { time_ms, warning: what.is_warning(), text: what.to_string(), facts }
    }

    pub fn fact(&self, name: &str) -> &Value {
        self.facts.get(name).unwrap_or(&Value::Null)
    }
}

/// Whether an event is about a topic, group, transaction or user whose name starts with `prefix`.
pub(super) fn concerns(facts: &Map<String, Value>, prefix: &str) -> bool {
    let fact = |name| facts.get(name).unwrap_or(&Value::Null);
    let names = ["topic", "group", "id", "transactional_id"].map(fact);
    let names = names.into_iter().chain([&fact("partition")["topic"]]).filter_map(Value::as_str);
    let entity = fact("entity").as_str().into_iter().flat_map(|path| path.split('/'));
    names.chain(entity).any(|name| name.starts_with(prefix))
}

impl Timeline {
    /// Rises with every change.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The entries that were added, or whose `more` count rose, after a revision.
    pub fn since(&self, revision: u64) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.revision > revision)
    }

    /// The id of the entry that tells of the same event as a message.
    pub(super) fn entry_of(&self, message: &Message) -> Option<u64> {
        let (time_ms, text) = (message.field("time_ms"), message.field("text"));
        let is_same = |entry: &&Entry| {
            *time_ms == entry.event.time_ms
                && *text == entry.event.text
                && entry.lane.party() == message.from
        };
        self.entries.iter().rfind(is_same).map(|entry| entry.id)
    }

    /// Keeps every later event of this topic, also in a burst.
    pub fn keep_events_of(&mut self, topic: &TopicName) {
        self.checked_topics.insert(topic.to_string());
    }

    pub(super) fn push(&mut self, lane: Lane, event: Event) {
        let topic = event.fact("partition").get("topic").unwrap_or(event.fact("topic"));
        let is_checked = topic.as_str().is_some_and(|it| self.checked_topics.contains(it));
        self.revision += 1;
        let revision = self.revision;
        let mut alike = (self.entries.iter_mut().rev().filter(|entry| entry.lane == lane))
            .take_while(|entry| event.time_ms - entry.event.time_ms < 1000)
            .filter(|entry| entry.event.fact("kind") == event.fact("kind"));
        if !is_checked
            && let Some(latest) = alike.next()
            && alike.nth(BURST - 2).is_some()
        {
            (latest.more, latest.revision) = (latest.more + 1, revision);
            return;
        }
        if self.entries.len() == KEPT {
            self.entries.pop_front();
        }
        self.entries.push_back(Entry { id: revision, lane, event, more: 0, revision });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(kind: &str, time_ms: i64) -> Event {
        let facts = Map::from_iter([("kind".to_owned(), kind.into())]);
        Event { time_ms, warning: false, text: String::new(), facts }
    }

    #[test]
    fn a_flood_does_not_hide_the_events_of_a_lessons_topic() {
        let (mut timeline, topic) = (Timeline::default(), TopicName::new("orders").unwrap());
        timeline.keep_events_of(&topic);
        (0..100).for_each(|_| timeline.push(Lane::Zookeeper, event("leader_moved", 10)));
        let mut own = event("leader_moved", 10);
        own.facts.insert("partition".to_owned(), serde_json::json!(topic.partition(0)));
        timeline.push(Lane::Zookeeper, own.clone());

        assert_eq!(timeline.since(0).last().unwrap().event.facts, own.facts);
    }

    #[test]
    fn a_flood_is_counted_and_does_not_push_out_its_cause() {
        let mut timeline = Timeline::default();
        timeline.push(Lane::Zookeeper, event("cause", 0));
        (0..3000).for_each(|_| timeline.push(Lane::Zookeeper, event("effect", 10)));
        let seen = timeline.revision();
        timeline.push(Lane::Zookeeper, event("effect", 20));
        timeline.push(Lane::Zookeeper, event("effect", 2000));

        assert_eq!(timeline.since(0).count(), 1 + BURST + 1);
        let counted: Vec<_> = timeline.since(seen).map(|entry| entry.more).collect();
        assert_eq!(counted, [3001 - BURST, 0]);
    }
}
