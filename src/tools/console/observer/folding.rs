//! Decides which messages are worth keeping: it folds repeats, and limits the rate of the rest.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value};
use zurau_wire::ids::TopicName;

use super::{Message, MessageKind, Party};

/// The most partitions that a message keeps.
const MOST_PARTITIONS: usize = 24;
const MOST_PREFERRED_TOPICS: usize = 64;
/// Past this many kinds of message, all are forgotten, and the next of each is kept again.
const MOST_REMEMBERED: usize = 4096;
/// How many messages of a partition's traffic come before it counts as steady.
const BEFORE_STEADY: u32 = 40;
/// A Produce after so long a pause begins new traffic.
const PAUSE_MS: i64 = 1200;

/// Each has its own limit, so that a flood of one sort does not hide the others.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Share {
    /// Decisions, ZooKeeper's messages and the controller's requests.
    Control,
    /// The traffic of the preferred topics, or of all topics if none is preferred.
    Preferred,
    OtherTopics,
    /// Clients' messages that name no partition.
    NoTopic,
    /// All that the clients of a class send and receive.
    Students,
}

impl Share {
    fn each_second(self) -> u32 {
        match self {
            Self::Control => 1000,
            Self::Preferred => 400,
            Self::OtherTopics | Self::NoTopic => 100,
            Self::Students => 50,
        }
    }
}

#[derive(Default)]
pub struct Folder {
    latest: HashMap<Key, Latest>,
    preferred: VecDeque<TopicName>,
    traffic: HashMap<(String, i64), Traffic>,
    /// The second in which `spent` was counted, by share.
    second: i64,
    spent: [u32; 5],
    /// How many messages were past a limit, here or at their broker, since this was last taken.
    pub omitted: u64,
}

/// Whether the messages are a student's, their two ends, their kind and their name.
type Key = (bool, Party, Option<Party>, MessageKind, String);

/// The last message of its kind between two parties.
#[derive(Default)]
struct Latest {
    fields: Option<Map<String, Value>>,
    folded: u64,
}

/// One partition's traffic, since it began or the partition got a new leader.
#[derive(Default)]
struct Traffic {
    messages: u32,
    last_produce_ms: i64,
    /// A failover ends with the first acknowledged write, however much comes before or after it.
    awaits_first_write: bool,
}

impl Folder {
    pub fn prefer(&mut self, topic: &TopicName) {
        self.preferred.retain(|it| it != topic);
        self.preferred.push_front(topic.clone());
        self.preferred.truncate(MOST_PREFERRED_TOPICS);
    }

    /// Whether a message tells nothing new, in which case it is counted.
    pub fn folds(&mut self, message: &Message) -> bool {
        let is_poll = ["Fetch", "Heartbeat", "Metadata", "Offset", "Find", "List", "Describe"]
            .iter()
            .any(|start| message.name.starts_with(start));
        if !is_poll || !matches!(message.kind, MessageKind::Request | MessageKind::Answer) {
            return false;
        }
        if self.latest.len() == MOST_REMEMBERED {
            self.latest.clear();
        }
        let latest = self.latest.entry(key(message)).or_default();
        let is_repeat = latest.fields.as_ref() == Some(&message.fields);
        let partitions = message.partitions();
        let is_folded = match message.name.as_str() {
            "Fetch" if partitions.iter().any(|it| it.get("bytes").is_some()) => false,
            "Fetch" if partitions.is_empty() => {
                message.field("error").as_str().is_none_or(|it| it == "NONE") || is_repeat
            }
            "Fetch" => is_repeat,
            // A request that was kept is not left without its answer.
            _ => is_repeat && message.request.is_none(),
        };
        if is_folded {
            latest.folded += 1;
        } else {
            latest.fields = Some(message.fields.clone());
        }
        is_folded
    }

    /// Takes back the count of a folded request whose answer has brought news.
    pub fn unfold(&mut self, message: &Message) {
        if let Some(latest) = self.latest.get_mut(&key(message)) {
            latest.folded = latest.folded.saturating_sub(1);
        }
    }

    /// Prepares a message for keeping, unless its share of this second is spent.
    pub fn admit(&mut self, mut message: Message) -> Option<Message> {
        let share = self.share_of(&message);
        if self.second < message.time_ms / 1000 || self.second > message.time_ms / 1000 + 1 {
            (self.second, self.spent) = (message.time_ms / 1000, [0; 5]);
        }
        if self.spent[share as usize] == share.each_second() {
            self.omitted += 1;
            return None;
        }
        self.spent[share as usize] += 1;

        match (share, message.name.as_str()) {
            // What a client is told while its leader is dead is worth seeing, though not new.
            (Share::Control, "fault") => self.latest.retain(|(.., name), _| name != "Metadata"),
            (Share::Control, "leading") if *message.field("epoch") != 0 => {
                let traffic = self.traffic_of(message.field("topic"), message.field("partition"));
                *traffic = Traffic { awaits_first_write: true, ..Traffic::default() };
            }
            // A student who reads the lesson's partition must not make its traffic seem steady.
            (Share::Students, _) => message.steady = true,
            (Share::Control, _) | (_, "Metadata") => {}
            _ => message.steady = self.is_steady(&message),
        }
        message.routine = message.steady || share == Share::OtherTopics;
        if let Some(latest) = self.latest.get_mut(&key(&message)) {
            message.folded = std::mem::take(&mut latest.folded);
        }
        self.shorten(&mut message.fields);
        Some(message)
    }

    fn traffic_of(&mut self, topic: &Value, partition: &Value) -> &mut Traffic {
        if self.traffic.len() == MOST_REMEMBERED {
            self.traffic.clear();
        }
        let topic = topic.as_str().unwrap_or_default().to_owned();
        self.traffic.entry((topic, partition.as_i64().unwrap_or_default())).or_default()
    }

    /// Counts a message into the traffic of its partitions. A refusal is never steady.
    fn is_steady(&mut self, message: &Message) -> bool {
        let mut is_steady = !message.partitions().is_empty();
        for facts in message.partitions() {
            let traffic = self.traffic_of(&facts["topic"], &facts["partition"]);
            let is_produce = |kind| message.name == "Produce" && message.kind == kind;
            if is_produce(MessageKind::Request) {
                let before_ms = std::mem::replace(&mut traffic.last_produce_ms, message.time_ms);
                if message.time_ms - before_ms >= PAUSE_MS {
                    traffic.messages = 0;
                }
            }
            traffic.messages = traffic.messages.saturating_add(1);
            let is_refused = facts["error"].as_str().is_some_and(|error| error != "NONE");
            is_steady &= traffic.messages > BEFORE_STEADY && !is_refused;
            if is_produce(MessageKind::Answer)
                && !is_refused
                && std::mem::take(&mut traffic.awaits_first_write)
            {
                (is_steady, traffic.messages) = (false, BEFORE_STEADY);
            }
        }
        is_steady
    }

    fn share_of(&self, message: &Message) -> Share {
        let is_client = |party: &Party| matches!(party, Party::Client(_));
        let is_traffic = message.kind == MessageKind::Log
            || message.name == "Fetch"
            || message.to.iter().chain([&message.from]).any(is_client);
        let topics = message.field("topics").as_array().filter(|topics| !topics.is_empty());
        match message.partitions() {
            _ if message.student => Share::Students,
            _ if !is_traffic => Share::Control,
            [] if topics.is_some_and(|all| !all.iter().any(|it| self.prefers(it))) => {
                Share::OtherTopics
            }
            [] => Share::NoTopic,
            partitions if partitions.iter().any(|it| self.prefers(&it["topic"])) => {
                Share::Preferred
            }
            _ => Share::OtherTopics,
        }
    }

    fn prefers(&self, topic: &Value) -> bool {
        let topic = topic.as_str().unwrap_or_default();
        match self.preferred.is_empty() {
            true => !topic.starts_with("__"),
            false => self.preferred.iter().any(|it| it.as_str() == topic),
        }
    }

    /// Cuts a long list of partitions, and keeps those of the topics that were preferred last.
    fn shorten(&self, fields: &mut Map<String, Value>) {
        let Some(Value::Array(partitions)) = fields.get_mut("partitions") else { return };
        if partitions.len() > MOST_PARTITIONS {
            partitions.sort_by_cached_key(|it| {
                self.preferred.iter().take_while(|topic| it["topic"] != topic.as_str()).count()
            });
            let cut = partitions.drain(MOST_PARTITIONS..).count() as u64;
            let more = fields.entry("more_partitions").or_insert(0.into());
            *more = (more.as_u64().unwrap_or(0) + cut).into();
        }
    }
}

fn key(message: &Message) -> Key {
    (message.student, message.from.clone(), message.to.clone(), message.kind, message.name.clone())
}
