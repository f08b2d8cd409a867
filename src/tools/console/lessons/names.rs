//! The names in a lesson file: of brokers, topics, groups and whatever an action has measured.
//!
//! A lesson has no branches, so the names that exist at each line are known when it is read.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::fields::{Fields, FromNode, Item, Node, Parsed, advice};
use crate::console::Phrase;

const LONGEST_NAME: usize = 30;
const MOST_NAMES: usize = 200;
const LONGEST_TEXT: usize = 2000;

/// This is wider than a placeholder, so that a misspelt one is noticed and not printed.
static IN_BRACES: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{([A-Za-z0-9_-]+)\}").expect("the pattern is valid"));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Broker,
    Brokers,
    Number,
    Text,
    /// Of numbers or of records' values.
    List,
    Flag,
    Partition,
    Topic,
    Group,
}

#[derive(Clone)]
pub struct Names {
    pub kinds: BTreeMap<String, Kind>,
    /// The topics that have been created so far, each with its number of partitions.
    pub topics: BTreeMap<String, i32>,
    pub has_ensemble: bool,
}

pub struct Broker(pub String);
pub struct Topic(pub String);
pub struct Group(pub String);

pub enum Partition {
    Of(Topic, i32),
    Kept(String),
}

pub enum Number {
    Given(i64),
    Kept(String),
}

/// A client id. It has no hyphen, so it is never that of a broker or of the console.
pub struct Client(pub String);

impl Kind {
    /// A fact's name has one meaning in the whole vocabulary.
    pub fn of_fact(fact: &str) -> Self {
        match fact {
            "at" | "broker" | "controller" | "coordinator" | "former" | "leader" | "receiver"
            | "sender" => Self::Broker,
            "before" | "isr" | "joined" | "left" | "lost_isr" | "replicas" => Self::Brokers,
            "answer" | "assignment" | "cause" | "error" | "file" | "key" | "path" => Self::Text,
            "bases" | "commits" | "committed" | "epochs" | "missing" | "offsets" | "partitions"
            | "positions" | "servers" | "shares" | "values" => Self::List,
            "appended" | "identical" => Self::Flag,
            "partition" => Self::Partition,
            _ => Self::Number,
        }
    }
}

impl Names {
    pub fn new() -> Self {
        let kinds = ["a", "b", "c"].map(|name| (name.to_owned(), Kind::Broker)).into();
        Self { kinds, topics: BTreeMap::new(), has_ensemble: false }
    }

    /// These names, and the facts of one action.
    pub fn with_facts(&self, facts: &[&str]) -> Self {
        let mut all = self.clone();
        all.kinds.extend(facts.iter().map(|&fact| (fact.to_owned(), Kind::of_fact(fact))));
        all
    }

    /// A name may be given again, but only to the same kind of thing.
    pub fn declare(&mut self, node: &Node, name: &str, kind: Kind) -> Parsed<()> {
        let is_plain = name.len() <= LONGEST_NAME
            && name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(|c| c.is_ascii_lowercase() || c == '_');
        if !is_plain {
            return Err(node.mistake(format!(
                "{name:?} is no name: use up to {LONGEST_NAME} small letters and underscores"
            )));
        }
        if name == "none" || *self.kinds.entry(name.to_owned()).or_insert(kind) != kind {
            return Err(node.mistake(format!("The name {name} is taken by another kind of thing")));
        }
        if self.kinds.len() > MOST_NAMES {
            return Err(node.mistake(format!("A lesson has at most {MOST_NAMES} names")));
        }
        Ok(())
    }

    /// The name that `node` holds, which must be that of such a thing.
    pub fn find(&self, node: &Node, kind: Kind) -> Parsed<String> {
        let name = node.scalar()?;
        if self.kinds.get(&name) == Some(&kind) {
            return Ok(name);
        }
        let alike = self.kinds.iter().filter(|(_, it)| **it == kind).map(|(it, _)| it.as_str());
        let advice = advice(&name, alike);
        Err(node.mistake(match kind {
            Kind::Broker => format!("No broker is named {name:?}: {advice}"),
            Kind::Topic => format!("This lesson creates no topic {name:?}: {advice}"),
            Kind::Group => format!("This lesson has no group {name:?}: {advice}"),
            _ => format!("Nothing that fits here has been kept as {name:?}: {advice}"),
        }))
    }

    /// Text whose placeholders are all known.
    pub fn text(&self, node: &Node) -> Parsed<String> {
        let text = node.text()?;
        if text.trim().is_empty() || text.chars().count() > LONGEST_TEXT {
            return Err(node.mistake(format!("Expected a text of 1 to {LONGEST_TEXT} characters")));
        }
        for found in IN_BRACES.captures_iter(text) {
            let (placeholder, [name]) = found.extract();
            if !self.kinds.contains_key(name) {
                let advice = advice(name, self.kinds.keys().map(String::as_str));
                return Err(node.mistake(format!("{placeholder} is not known here: {advice}")));
            }
        }
        Ok(text.to_owned())
    }
}

impl FromNode for Phrase {
    fn from_node(node: &Node, names: &Names) -> Parsed<Self> {
        match &node.item {
            Item::Text(_) => Ok(Self::verbatim(&names.text(node)?)),
            Item::List(pair) if pair.len() == 2 => {
                let pair = [names.text(&pair[0])?, names.text(&pair[1])?];
                Self::try_from(pair).map_err(|why| node.mistake(why))
            }
            _ => Err(node.mistake("Expected a text, or a pair of an English and a Chinese one")),
        }
    }
}

impl FromNode for Broker {
    fn from_node(node: &Node, names: &Names) -> Parsed<Self> {
        names.find(node, Kind::Broker).map(Self)
    }
}

impl FromNode for Group {
    fn from_node(node: &Node, names: &Names) -> Parsed<Self> {
        names.find(node, Kind::Group).map(Self)
    }
}

impl FromNode for Topic {
    fn from_node(node: &Node, names: &Names) -> Parsed<Self> {
        let name = names.find(node, Kind::Topic)?;
        match names.topics.contains_key(&name) {
            true => Ok(Self(name)),
            false => Err(node.mistake(format!("The topic {name} is created only later"))),
        }
    }
}

impl Partition {
    /// Reads the key `partition` for an action that changes it. A kept name will not do, because it
    /// may stand for a partition of an internal topic.
    pub fn own(fields: &mut Fields) -> Parsed<Self> {
        match fields.need("partition")? {
            Self::Kept(_) => Err(fields.mistake("A lesson may change only its own topics")),
            own => Ok(own),
        }
    }
}

impl FromNode for Partition {
    fn from_node(node: &Node, names: &Names) -> Parsed<Self> {
        let text = node.scalar()?;
        if names.kinds.get(&text) == Some(&Kind::Partition) {
            return Ok(Self::Kept(text));
        }
        let parts = text.rsplit_once('-').and_then(|(topic, n)| Some((topic, n.parse().ok()?)));
        let Some((topic, index)) = parts else {
            return Err(node.mistake("Expected a partition, as in \"orders-0\""));
        };
        let topic = Node { line: node.line, item: Item::Text(topic.to_owned()) };
        let topic = Topic::from_node(&topic, names)?;
        match index < names.topics[&topic.0] {
            true => Ok(Self::Of(topic, index)),
            false => Err(node.mistake(format!("The topic {} has no partition {index}", topic.0))),
        }
    }
}

impl FromNode for Number {
    fn from_node(node: &Node, names: &Names) -> Parsed<Self> {
        match node.item {
            Item::Text(_) => names.find(node, Kind::Number).map(Self::Kept),
            _ => node.number(0..=i64::from(i32::MAX)).map(Self::Given),
        }
    }
}

impl FromNode for Client {
    fn from_node(node: &Node, _: &Names) -> Parsed<Self> {
        let id = node.text()?;
        let is_plain = id.len() <= LONGEST_NAME
            && id.starts_with(|c: char| c.is_ascii_alphabetic())
            && id.chars().all(|c| c.is_ascii_alphanumeric());
        match is_plain {
            true => Ok(Self(id.to_owned())),
            false => Err(node.mistake("A client's name is a letter, then letters and digits")),
        }
    }
}
