//! The values of a lesson file, each with its line, and the reading of a table key by key.

use std::ops::RangeInclusive;
use std::time::Duration;

use itertools::Itertools;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use zurau_wire::config::{Properties, nearest};

use super::names::Names;

const LESSON_KEYS: [&str; 4] = ["summary", "ensemble", "recap", "discussion"];
const STEP_KEYS: [&str; 7] = ["about", "question", "choices", "answer", "why", "differs", "show"];

#[derive(Debug)]
pub struct Mistake {
    pub line: usize,
    pub message: String,
}

pub type Parsed<T> = Result<T, Mistake>;

pub struct Node {
    pub line: usize,
    pub item: Item,
}

pub enum Item {
    Text(String),
    Number(i64),
    Fraction(String),
    Flag(bool),
    List(Vec<Node>),
    /// In the file's order.
    Table(Vec<(String, Node)>),
}

/// Something that a file writes as one value.
pub trait FromNode: Sized {
    fn from_node(node: &Node, names: &Names) -> Parsed<Self>;
}

/// A table that is being read. A key that nobody has asked for by [`Self::finish`] is a mistake.
pub struct Fields<'a> {
    pub line: usize,
    entries: &'a [(String, Node)],
    asked: Vec<&'static str>,
    pub names: &'a mut Names,
}

/// Names the candidate that `word` is likely a slip for, or else all of them.
pub fn advice<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known = known.into_iter().collect_vec();
    match nearest(word, known.iter().copied()) {
        Some(near) => format!("did you mean {near}?"),
        None if known.is_empty() => "there is none so far".to_owned(),
        None => format!("expected one of {}", known.join(", ")),
    }
}

impl Node {
    pub fn parse(bytes: &[u8]) -> Parsed<Self> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let text = str::from_utf8(bytes).map_err(|error| Mistake {
            line: 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count(),
            message: "This is not UTF-8; save the file in that encoding".to_owned(),
        })?;
        let text = text.replace("\r\n", "\n");
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect_vec();
        let line_of = |at: usize| 1 + line_ends.partition_point(|&end| end < at);
        let table = DeTable::parse(&text).map_err(|error| Mistake {
            line: line_of(error.span().map_or(0, |span| span.start)),
            message: format!("This is not TOML: {}", error.message()),
        })?;
        Ok(Self { line: 1, item: Self::of_table(table.get_ref(), &line_of)? })
    }

    fn of_table(table: &DeTable, line_of: &dyn Fn(usize) -> usize) -> Parsed<Item> {
        let in_order = table.iter().sorted_by_key(|(key, _)| key.span().start);
        let entries = in_order.map(|(key, value)| {
            let node = Self::of_value(value, line_of)?;
            Ok((node.printable(key.get_ref())?, node))
        });
        entries.try_collect().map(Item::Table)
    }

    fn of_value(value: &Spanned<DeValue>, line_of: &dyn Fn(usize) -> usize) -> Parsed<Self> {
        let here = Self { line: line_of(value.span().start), item: Item::Flag(false) };
        let item = match value.get_ref() {
            DeValue::String(text) => Item::Text(here.printable(text)?),
            DeValue::Integer(number) => Item::Number(
                i64::from_str_radix(number.as_str(), number.radix())
                    .map_err(|_| here.mistake("This number is too large"))?,
            ),
            DeValue::Float(number) => Item::Fraction(number.as_str().to_owned()),
            DeValue::Boolean(flag) => Item::Flag(*flag),
            DeValue::Datetime(_) => return Err(here.mistake("Put this date or time in quotes")),
            DeValue::Array(items) => {
                Item::List(items.iter().map(|item| Self::of_value(item, line_of)).try_collect()?)
            }
            DeValue::Table(table) => Self::of_table(table, line_of)?,
        };
        Ok(Self { item, ..here })
    }

    /// A file's text is printed, and a control character in it could command the terminal.
    fn printable(&self, text: &str) -> Parsed<String> {
        match text.chars().any(|c| c.is_control() && !matches!(c, '\n' | '\t')) {
            true => Err(self.mistake("This text holds a control character")),
            false => Ok(text.to_owned()),
        }
    }

    pub fn mistake(&self, message: impl ToString) -> Mistake {
        Mistake { line: self.line, message: message.to_string() }
    }

    pub fn text(&self) -> Parsed<&str> {
        match &self.item {
            Item::Text(text) => Ok(text),
            _ => Err(self.mistake("Expected text in quotes")),
        }
    }

    /// A text, number or flag, as a setting or a record would spell it.
    pub fn scalar(&self) -> Parsed<String> {
        match &self.item {
            Item::Text(text) | Item::Fraction(text) => Ok(text.clone()),
            Item::Number(number) => Ok(number.to_string()),
            Item::Flag(flag) => Ok(flag.to_string()),
            Item::List(_) | Item::Table(_) => Err(self.mistake("Expected text or a number")),
        }
    }

    pub fn number<T>(&self, range: RangeInclusive<T>) -> Parsed<T>
    where
        T: TryFrom<i64> + PartialOrd + std::fmt::Display,
    {
        let number = match self.item {
            Item::Number(number) => T::try_from(number).ok().filter(|it| range.contains(it)),
            _ => None,
        };
        let (least, most) = (range.start(), range.end());
        number
            .ok_or_else(|| self.mistake(format!("Expected a whole number from {least} to {most}")))
    }

    pub fn list(&self, lengths: RangeInclusive<usize>) -> Parsed<&[Node]> {
        let (least, most) = (lengths.start(), lengths.end());
        match &self.item {
            Item::List(items) if lengths.contains(&items.len()) => Ok(items),
            _ => Err(self.mistake(format!("Expected a list of {least} to {most} items"))),
        }
    }

    pub fn table(&self) -> Parsed<&[(String, Node)]> {
        match &self.item {
            Item::Table(entries) => Ok(entries),
            _ => Err(self.mistake("Expected a table, as in { name = value }")),
        }
    }

    /// The value of a key, if this is a table that has it.
    pub fn entry(&self, key: &str) -> Option<&Node> {
        self.table().ok()?.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    pub fn one_of<T: Copy>(&self, options: &[(&str, T)]) -> Parsed<T> {
        let word = self.scalar()?;
        let found = options.iter().find(|(name, _)| *name == word).map(|&(_, option)| option);
        found.ok_or_else(|| {
            let advice = advice(&word, options.iter().map(|(name, _)| *name));
            self.mistake(format!("Unknown value {word:?}: {advice}"))
        })
    }

    /// TOML reads `min.insync.replicas = 2` as nested tables. This joins the names again.
    fn flatten<'a>(&'a self, prefix: &str, into: &mut Vec<(String, &'a Node)>) -> Parsed<()> {
        for (key, node) in self.table()? {
            match node.item {
                Item::Table(_) => node.flatten(&format!("{prefix}{key}."), into)?,
                _ => into.push((format!("{prefix}{key}"), node)),
            }
        }
        Ok(())
    }
}

impl<'a> Fields<'a> {
    pub fn of(node: &'a Node, names: &'a mut Names) -> Parsed<Self> {
        Ok(Self { line: node.line, entries: node.table()?, asked: Vec::new(), names })
    }

    pub fn mistake(&self, message: impl ToString) -> Mistake {
        Mistake { line: self.line, message: message.to_string() }
    }

    pub fn node(&mut self, key: &'static str) -> Option<&'a Node> {
        self.asked.push(key);
        self.entries.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    pub fn need_node(&mut self, key: &'static str) -> Parsed<&'a Node> {
        self.node(key).ok_or_else(|| self.missing(key))
    }

    /// A key that is missing has most often been misspelt, and then that is the line to show.
    pub fn missing(&self, key: &str) -> Mistake {
        let unasked = self.entries.iter().filter(|(name, _)| !self.asked.contains(&name.as_str()));
        let slip = nearest(key, unasked.map(|(name, _)| name.as_str()));
        match self.entries.iter().find(|(name, _)| Some(name.as_str()) == slip) {
            Some((name, node)) => {
                node.mistake(format!("Unknown key {name:?}: did you mean {key}?"))
            }
            None => self.mistake(format!("The key {key} is missing here")),
        }
    }

    pub fn get<T: FromNode>(&mut self, key: &'static str) -> Parsed<Option<T>> {
        self.node(key).map(|node| T::from_node(node, self.names)).transpose()
    }

    pub fn need<T: FromNode>(&mut self, key: &'static str) -> Parsed<T> {
        T::from_node(self.need_node(key)?, self.names)
    }

    pub fn number<T>(&mut self, key: &'static str, range: RangeInclusive<T>) -> Parsed<Option<T>>
    where
        T: TryFrom<i64> + PartialOrd + std::fmt::Display,
    {
        self.node(key).map(|node| node.number(range)).transpose()
    }

    /// A time in milliseconds, which is at least 1.
    pub fn duration(&mut self, key: &'static str, most_ms: u64) -> Parsed<Option<Duration>> {
        Ok(self.number(key, 1..=most_ms)?.map(Duration::from_millis))
    }

    pub fn one_of<T: Copy>(
        &mut self,
        key: &'static str,
        options: &[(&str, T)],
    ) -> Parsed<Option<T>> {
        self.node(key).map(|node| node.one_of(options)).transpose()
    }

    /// Reads the key `settings`. Only those in `allowed` pass, and `check` judges their values.
    pub fn settings(
        &mut self,
        allowed: &[&str],
        check: impl Fn(&Properties) -> anyhow::Result<()>,
    ) -> Parsed<Properties> {
        let Some(table) = self.node("settings") else { return Ok(Properties::new()) };
        let (mut entries, mut settings) = (Vec::new(), Properties::new());
        table.flatten("", &mut entries)?;
        for (name, node) in &entries {
            if !allowed.contains(&name.as_str()) {
                let advice = advice(name, allowed.iter().copied());
                return Err(node.mistake(format!("A lesson cannot set {name:?} here: {advice}")));
            }
            settings.insert(name.clone(), node.scalar()?);
        }
        let Err(refusal) = check(&settings).map_err(|error| format!("{error:#}")) else {
            return Ok(settings);
        };
        let blamed = entries.iter().find(|(name, _)| refusal.contains(name.as_str()));
        Err(blamed.map_or(table, |(_, node)| *node).mistake(refusal))
    }

    pub fn finish(self) -> Parsed<()> {
        match self.entries.iter().find(|(name, _)| !self.asked.contains(&name.as_str())) {
            None => Ok(()),
            // In TOML a key belongs to the nearest heading above it, however it is indented.
            Some((name, node)) if LESSON_KEYS.contains(&name.as_str()) => {
                Err(node.mistake(format!("The key {name} belongs above the first step")))
            }
            Some((name, node)) if STEP_KEYS.contains(&name.as_str()) => {
                Err(node.mistake(format!("The key {name} belongs right below [[step]]")))
            }
            Some((name, node)) => {
                let advice = advice(name, self.asked.iter().copied().unique());
                Err(node.mistake(format!("Unknown key {name:?}: {advice}")))
            }
        }
    }
}

impl FromNode for bool {
    fn from_node(node: &Node, _: &Names) -> Parsed<Self> {
        match node.item {
            Item::Flag(flag) => Ok(flag),
            _ => Err(node.mistake("Expected true or false")),
        }
    }
}

impl<T: FromNode> FromNode for Vec<T> {
    fn from_node(node: &Node, names: &Names) -> Parsed<Self> {
        node.list(1..=12)?.iter().map(|item| T::from_node(item, names)).collect()
    }
}
