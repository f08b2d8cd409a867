//! Merges the brokers' reports and the observer's own into one order: by cause first, and by the
//! clock second.
//!
//! Each broker says up to which time it has reported everything. A report is released when all
//! brokers have passed its time, so on one machine the clock alone gives the true order. Where
//! clocks differ, or the observer sees a session end later than a broker does, a cause that is still
//! waiting is released ahead of its turn. A broker that is frozen holds the others up only briefly.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::time::Instant;
use zurau_wire::ids::BrokerId;
use zurau_wire::trace::{Batch, Cause, Report, Stamped};

use super::folding::Folder;
use super::{Event, Lane, Layout, Message, MessageKind, Party};

/// Everything waits this long, which lets the observer's own watch fire too.
const LEAST_WAIT: Duration = Duration::from_millis(80);
const LONGEST_WAIT: Duration = Duration::from_millis(1500);
/// Between this many and twice as many released messages can still be named as causes.
const REMEMBERED: usize = 10_000;
/// A change to a znode explains a watch event only within this time.
const WATCH_DELAY_US: i64 = 3_000_000;
/// A layout with more partitions is dear to record, so it gives way to one that follows at once.
const LARGE_LAYOUT: usize = 1000;

#[derive(Clone)]
pub enum Item {
    Message(Arc<Message>),
    /// ZooKeeper's state from this time on.
    Layout {
        time_ms: i64,
        layout: Arc<Layout>,
    },
}

/// A name by which one message refers to another.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Report(BrokerId, u64),
    /// The sender's end of a request, by its sender and correlation id.
    Sent(BrokerId, i32),
    /// The answer to that request.
    Answer(BrokerId, i32),
    /// The latest change to a znode, or to its children.
    Znode(String),
}

/// The time in microseconds, and then the order of arrival.
type Turn = (i64, u64);

struct Waiting {
    arrived: Instant,
    content: Content,
}

enum Content {
    Message { message: Box<Message>, names: Vec<Key>, cause: Option<Key> },
    Layout(Arc<Layout>),
}

#[derive(Clone)]
enum Released {
    Kept {
        id: u64,
        time_us: i64,
    },
    /// A repeated request, which is shown after all if its answer brings news.
    Folded(Box<Message>),
}

/// A broker whose reports are awaited.
struct Source {
    /// `None` until its stream has begun.
    until_us: Option<i64>,
    heard: Instant,
}

#[derive(Default)]
pub struct Sequencer {
    pub folder: Folder,
    waiting: BTreeMap<Turn, Waiting>,
    turns: HashMap<Key, Turn>,
    arrivals: u64,
    sources: HashMap<BrokerId, Source>,
    /// Set while the observer reads what has changed in ZooKeeper.
    reading_since: Option<Instant>,
    last_layout_us: i64,
    /// The newer and the older generation.
    released: [HashMap<Key, Released>; 2],
    last_id: u64,
    /// When the count of omitted messages was last given.
    counted_us: i64,
    items: Vec<Item>,
}

impl Sequencer {
    /// Waits for a broker that has just registered, whose first reports come late.
    pub fn expect(&mut self, broker: BrokerId, now: Instant) {
        let is_streaming = |it: &Source| it.until_us.is_some() && now - it.heard < LONGEST_WAIT;
        if !self.sources.get(&broker).is_some_and(is_streaming) {
            self.sources.insert(broker, Source { until_us: None, heard: now });
        }
    }

    /// The broker's stream has ended. One that has yet to begin is still awaited.
    pub fn disconnected(&mut self, broker: BrokerId) {
        self.sources.retain(|&id, source| id != broker || source.until_us.is_none());
    }

    pub fn forget(&mut self, broker: BrokerId) {
        self.sources.remove(&broker);
    }

    pub fn reported(&mut self, broker: BrokerId, batch: Batch, now: Instant) {
        self.sources.insert(broker, Source { until_us: Some(batch.until_us), heard: now });
        self.folder.omitted += batch.omitted;
        for stamped in batch.reports {
            self.wait(stamped.time_us, content_of(broker, stamped), now);
        }
    }

    /// Takes in a fault, or the end of a session.
    pub fn observed(&mut self, lane: Lane, event: &Event, now: Instant) {
        let from = lane.party();
        let name = event.fact("kind").as_str().unwrap_or_default().to_owned();
        let names = match name.as_str() {
            "registration_gone" => znode_keys(&format!("/brokers/ids/{}", event.fact("broker"))),
            "controller_vacant" => znode_keys("/controller"),
            _ => Vec::new(),
        };
        let Ok(Value::Object(fields)) = serde_json::to_value(event) else { return };
        let time_us = event.time_ms * 1000;
        let message = Message::new(time_us, MessageKind::Event, name, (from, None), fields).into();
        self.wait(time_us, Content::Message { message, names, cause: None }, now);
    }

    pub fn reading_zookeeper(&mut self, now: Instant) {
        self.reading_since = Some(now);
    }

    /// Takes in the layouts that the read has found, with their times in milliseconds.
    pub fn zookeeper_read(
        &mut self,
        stages: impl IntoIterator<Item = (i64, Arc<Layout>)>,
        now: Instant,
    ) {
        self.reading_since = None;
        for (time_ms, layout) in stages {
            // ZooKeeper's time is rounded down, and a layout must come after the write that made it.
            self.last_layout_us = self.last_layout_us.max(time_ms * 1000 + 999);
            self.wait(self.last_layout_us, Content::Layout(layout), now);
        }
    }

    fn wait(&mut self, time_us: i64, content: Content, arrived: Instant) {
        self.arrivals += 1;
        let turn = (time_us, self.arrivals);
        if let Content::Message { message, names, .. } = &content {
            // A write has the time of its sending. If that is later than a watch event's, the
            // event is of an earlier change.
            let is_write = message.kind == MessageKind::Znode;
            let names = names.iter().filter(|name| !(is_write && matches!(name, Key::Znode(_))));
            self.turns.extend(names.map(|name| (name.clone(), turn)));
        }
        self.waiting.insert(turn, Waiting { arrived, content });
    }

    /// All that is now known to be in order, or has waited too long.
    pub fn release(&mut self, now: Instant) -> Vec<Item> {
        let is_recent = |since: Instant| now - since < LONGEST_WAIT;
        let sources = self.sources.values().filter(|source| is_recent(source.heard));
        let reading = self.reading_since.filter(|&since| is_recent(since)).map(|_| i64::MIN);
        let until_us =
            sources.map(|source| source.until_us.unwrap_or(i64::MIN)).chain(reading).min();
        let overdue = self.waiting.iter().rfind(|(_, it)| !is_recent(it.arrived)).map(|it| *it.0);
        while let Some((&turn, first)) = self.waiting.first_key_value() {
            let is_in_order =
                now - first.arrived >= LEAST_WAIT && until_us.is_none_or(|until| turn.0 < until);
            if !is_in_order && Some(turn) > overdue {
                break;
            }
            self.take(turn, turn.0);
        }
        std::mem::take(&mut self.items)
    }

    /// Releases what waits for `turn`, as of a time no later than `latest_us`, after its cause.
    fn take(&mut self, turn: Turn, latest_us: i64) {
        let time_us = turn.0.min(latest_us);
        let (mut message, names, cause) = match self.waiting.remove(&turn).map(|it| it.content) {
            Some(Content::Message { message, names, cause }) => (*message, names, cause),
            Some(Content::Layout(layout)) => return self.show(time_us / 1000, layout),
            None => return,
        };
        for name in &names {
            if self.turns.get(name) == Some(&turn) {
                self.turns.remove(name);
            }
        }
        (message.time_us, message.time_ms) = (time_us, time_us / 1000);
        if let Some(cause) = &cause {
            self.take_early(cause, time_us);
        }
        let known = cause.as_ref().and_then(|key| self.find(key, time_us));
        let outcome = self.layout_after(&message);
        let released = match message.kind {
            MessageKind::Sent => known,
            _ => self.fold_or_keep(message, cause.zip(known)),
        };
        names.into_iter().for_each(|name| self.remember(name, released.clone()));
        if let Some(turn) = outcome {
            self.take_observations(turn, time_us);
        }
    }

    /// The waiting layout that first shows what a write has stored. ZooKeeper's time for it is only
    /// exact to a millisecond, in which the writer may have acted already.
    fn layout_after(&self, write: &Message) -> Option<Turn> {
        if write.kind != MessageKind::Znode || *write.field("error") != "NONE" {
            return None;
        }
        let shows_write = |layout: &Layout| match write.partitions().first() {
            Some(state) => {
                let topic = state["topic"].as_str().and_then(|name| layout.topics.get(name));
                let index = state["partition"].as_i64().and_then(|it| i32::try_from(it).ok());
                topic.zip(index).and_then(|(topic, index)| topic.get(&index)).is_some_and(|it| {
                    state["leader_epoch"] == json!(it.epoch) && state["isr"] == json!(it.isr)
                })
            }
            None => {
                layout.controller.is_some_and(|it| *write.field("controller_epoch") == it.epoch.0)
            }
        };
        let is_it = |it: &Waiting| matches!(&it.content, Content::Layout(it) if shows_write(it));
        self.waiting.iter().find(|(_, waiting)| is_it(waiting)).map(|(&turn, _)| turn)
    }

    fn show(&mut self, time_ms: i64, layout: Arc<Layout>) {
        let is_large = layout.topics.values().map(BTreeMap::len).sum::<usize>() > LARGE_LAYOUT;
        self.items.pop_if(|last| is_large && matches!(last, Item::Layout { .. }));
        self.items.push(Item::Layout { time_ms, layout });
    }

    /// Releases a cause that is still waiting.
    fn take_early(&mut self, cause: &Key, time_us: i64) {
        match (cause, self.turns.get(cause).copied()) {
            (_, None) => {}
            (Key::Znode(_), Some(turn)) if turn.0 - time_us > WATCH_DELAY_US => {}
            (Key::Znode(_), Some(turn)) => self.take_observations(turn, time_us),
            (_, Some(turn)) => self.take(turn, time_us),
        }
    }

    /// Releases all that the observer saw in ZooKeeper, up to the first layout from `turn` on.
    fn take_observations(&mut self, turn: Turn, time_us: i64) {
        let mut early = Vec::new();
        for (&other, waiting) in &self.waiting {
            match &waiting.content {
                Content::Message { message, .. } if message.kind == MessageKind::Watch => {}
                Content::Message { message, .. } if message.from != Party::Zookeeper => {}
                Content::Message { .. } => early.push(other),
                Content::Layout(_) => {
                    early.push(other);
                    if other >= turn {
                        break;
                    }
                }
            }
        }
        early.into_iter().for_each(|turn| self.take(turn, time_us));
    }

    fn find(&self, key: &Key, effect_us: i64) -> Option<Released> {
        let found = self.released.iter().find_map(|generation| generation.get(key))?;
        match (key, found) {
            (Key::Znode(_), Released::Kept { time_us, .. })
                if effect_us - time_us > WATCH_DELAY_US =>
            {
                None
            }
            _ => Some(found.clone()),
        }
    }

    fn remember(&mut self, name: Key, released: Option<Released>) {
        if self.released[0].len() == REMEMBERED {
            self.released[1] = std::mem::take(&mut self.released[0]);
        }
        self.released[0].extend(released.map(|released| (name, released)));
    }

    fn fold_or_keep(
        &mut self,
        mut message: Message,
        cause: Option<(Key, Released)>,
    ) -> Option<Released> {
        let is_answer = message.kind == MessageKind::Answer;
        let link = |message: &mut Message, released: Option<&Released>| {
            if let Some(&Released::Kept { id, .. }) = released {
                (message.cause, message.request) = (Some(id), is_answer.then_some(id));
            }
        };
        link(&mut message, cause.as_ref().map(|it| &it.1));
        if self.folder.folds(&message) {
            // A fetch may wait for long, so its request is not shown next to its answer.
            let may_unfold = !is_answer && message.name != "Fetch";
            return may_unfold.then(|| Released::Folded(message.into()));
        }
        if let Some((key, Released::Folded(request))) = cause
            && message.kind != MessageKind::Log
        {
            self.folder.unfold(&request);
            let request = self.keep(*request);
            link(&mut message, request.as_ref());
            self.remember(key, request);
        }
        self.keep(message)
    }

    fn keep(&mut self, message: Message) -> Option<Released> {
        let time_us = message.time_us;
        if self.folder.omitted > 0 && (time_us - self.counted_us).abs() >= 1_000_000 {
            self.counted_us = time_us;
            let count = std::mem::take(&mut self.folder.omitted);
            let fields = Map::from_iter([("count".to_owned(), count.into())]);
            let ends = (Party::Zookeeper, None);
            let count = Message::new(time_us, MessageKind::Omitted, String::new(), ends, fields);
            self.number(Message { routine: true, ..count });
        }
        let message = self.folder.admit(message)?;
        Some(Released::Kept { id: self.number(message), time_us })
    }

    fn number(&mut self, message: Message) -> u64 {
        self.last_id += 1;
        self.items.push(Item::Message(Arc::new(Message { id: self.last_id, ..message })));
        self.last_id
    }
}

/// A broker's report as a message, with the names that it goes by and the name of its cause.
fn content_of(me: BrokerId, Stamped { id, time_us, report }: Stamped) -> Content {
    let Report { kind, name, peer, cause, correlation_id, fields } = report;
    let mut names = vec![Key::Report(me, id)];
    let mut cause = match cause {
        Some(Cause::Report(id)) => Some(Key::Report(me, id)),
        Some(Cause::Answer(correlation_id)) => Some(Key::Answer(me, correlation_id)),
        Some(Cause::Omitted) | None => None,
    };
    let text = |name: &str| fields.get(name).and_then(Value::as_str).unwrap_or_default();
    match (kind, &peer, correlation_id) {
        (MessageKind::Sent, _, Some(number)) => names = vec![Key::Sent(me, number)],
        (MessageKind::Request, &Some(Party::Broker(sender)), Some(number)) => {
            cause = Some(Key::Sent(sender, number));
        }
        (MessageKind::Answer, &Some(Party::Broker(sender)), Some(number)) => {
            names.push(Key::Answer(sender, number));
        }
        (MessageKind::Znode, ..) if text("error") == "NONE" => {
            names.extend(znode_keys(text("path")))
        }
        (MessageKind::Watch, ..) => cause = Some(Key::Znode(text("path").to_owned())),
        _ => {}
    }
    let ends = match (kind, peer) {
        (MessageKind::Request | MessageKind::Watch, Some(peer)) => (peer, Some(Party::Broker(me))),
        (_, peer) => (Party::Broker(me), peer),
    };
    Content::Message {
        message: Message::new(time_us, kind, name, ends, fields).into(),
        names,
        cause,
    }
}

/// A change to a znode fires the watches on it and on its parent.
fn znode_keys(path: &str) -> Vec<Key> {
    let parent = path.rsplit_once('/').map(|(parent, _)| parent).filter(|it| !it.is_empty());
    parent.into_iter().chain([path]).map(|path| Key::Znode(path.to_owned())).collect()
}

#[cfg(test)]
mod tests;
