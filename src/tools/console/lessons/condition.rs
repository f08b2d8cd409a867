//! What a lesson claims of a fact, as in `isr = { lacks = "b" }`.

use itertools::Itertools;
use serde_json::{Value, json};

use super::fields::{FromNode, Item, Node, Parsed, advice};
use super::names::{Kind, Names};
use super::vocabulary::all_answers;
use crate::console::words::plain;
use crate::console::{Language, Phrase};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Test {
    Is,
    Not,
    Above,
    Below,
    AtLeast,
    AtMost,
    Has,
    Lacks,
    Count,
    AnyOrder,
}

const TESTS: [(&str, Test); 10] = [
    ("is", Test::Is),
    ("not", Test::Not),
    ("above", Test::Above),
    ("below", Test::Below),
    ("at_least", Test::AtLeast),
    ("at_most", Test::AtMost),
    ("has", Test::Has),
    ("lacks", Test::Lacks),
    ("count", Test::Count),
    ("any_order", Test::AnyOrder),
];

/// What a fact is compared with.
enum Term {
    Given(Value),
    Name(String),
    Text(Phrase),
    List(Vec<Term>),
}

pub struct Condition {
    pub fact: String,
    /// The test's name in the file, and the test.
    test: (&'static str, Test),
    term: Term,
}

impl Condition {
    /// Reads a table of conditions on these facts. They may be compared with each other too.
    pub fn read_all(table: Option<&Node>, facts: &[&str], names: &Names) -> Parsed<Vec<Self>> {
        let Some(table) = table else { return Ok(Vec::new()) };
        let (names, mut conditions) = (names.with_facts(facts), Vec::new());
        for (fact, node) in table.table()? {
            check_fact(node, fact, facts)?;
            match &node.item {
                Item::Table(tests) if tests.is_empty() => {
                    return Err(node.mistake("This condition tests nothing"));
                }
                Item::Table(tests) => {
                    for (test, node) in tests {
                        conditions.push(Self::read(fact, test, node, &names)?);
                    }
                }
                _ => conditions.push(Self::read(fact, "is", node, &names)?),
            }
        }
        match conditions.is_empty() {
            true => Err(table.mistake("This condition tests nothing")),
            false => Ok(conditions),
        }
    }

    fn read(fact: &str, name: &str, node: &Node, names: &Names) -> Parsed<Self> {
        let kind = Kind::of_fact(fact);
        let fitting = TESTS.iter().filter(|(_, test)| test.applies_to(kind));
        let Some(&test) = fitting.clone().find(|(known, _)| *known == name) else {
            let advice = advice(name, fitting.map(|(known, _)| *known));
            return Err(node.mistake(format!("{fact} cannot be tested with {name:?}: {advice}")));
        };
        let term = match test.1 {
            Test::Count => Term::read(node, Kind::Number, names)?,
            Test::Has | Test::Lacks => Term::read_item(node, kind, names)?,
            _ => Term::read(node, kind, names)?,
        };
        if matches!(&term, Term::Name(other) if other == fact) {
            return Err(node.mistake(format!(
                "This compares {fact} with itself; keep the earlier value under another name"
            )));
        }
        if fact == "answer" {
            let (answer, known) = (node.text()?, all_answers());
            if !known.iter().any(|it| it == answer) {
                let advice = advice(answer, known.iter().map(String::as_str));
                return Err(node.mistake(format!("No broker answers {answer:?}: {advice}")));
            }
        }
        Ok(Self { fact: fact.to_owned(), test, term })
    }

    /// The claim of an action that says nothing about its answer.
    pub fn answer_is_ok() -> Self {
        Self { fact: "answer".to_owned(), test: TESTS[0], term: Term::Given(json!("OK")) }
    }

    /// `scope` holds the lesson's names and the action's facts.
    pub fn holds(&self, scope: &Value) -> bool {
        let (fact, term) = (&scope[&self.fact], self.term.value(scope));
        let items = |list: &Value| Some(list.as_array()?.iter().map(plain).sorted().collect_vec());
        let numbers = fact.as_f64().zip(term.as_f64());
        match self.test.1 {
            Test::Is => as_text(fact) == as_text(&term),
            Test::Not => as_text(fact) != as_text(&term),
            Test::Above => numbers.is_some_and(|(fact, bound)| fact > bound),
            Test::Below => numbers.is_some_and(|(fact, bound)| fact < bound),
            Test::AtLeast => numbers.is_some_and(|(fact, bound)| fact >= bound),
            Test::AtMost => numbers.is_some_and(|(fact, bound)| fact <= bound),
            Test::Has => items(fact).is_some_and(|items| items.contains(&plain(&term))),
            Test::Lacks => items(fact).is_some_and(|items| !items.contains(&plain(&term))),
            Test::Count => items(fact).is_some_and(|items| json!(items.len()) == term),
            Test::AnyOrder => items(fact).is_some_and(|found| Some(found) == items(&term)),
        }
    }

    /// As a file would write it, with values in the place of names.
    pub fn spelt(&self, scope: &Value) -> String {
        let (fact, term) = (&self.fact, plain(&self.term.value(scope)));
        match self.test {
            (_, Test::Is) => format!("{fact} = {term}"),
            (test, _) => format!("{fact} = {{ {test} = {term} }}"),
        }
    }
}

/// A record's value is text, and a file may write it as a number.
fn as_text(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(as_text).collect(),
        Value::Null => Value::Null,
        other => plain(other).into(),
    }
}

pub fn check_fact(node: &Node, fact: &str, facts: &[&str]) -> Parsed<()> {
    if facts.contains(&fact) {
        return Ok(());
    }
    let advice = advice(fact, facts.iter().copied());
    Err(node.mistake(format!("This action measures no {fact:?}: {advice}")))
}

impl Test {
    fn applies_to(self, kind: Kind) -> bool {
        match self {
            Self::Is | Self::Not => true,
            Self::Above | Self::Below | Self::AtLeast | Self::AtMost => kind == Kind::Number,
            Self::Has | Self::Lacks | Self::Count | Self::AnyOrder => {
                matches!(kind, Kind::Brokers | Kind::List)
            }
        }
    }
}

impl Term {
    fn read(node: &Node, kind: Kind, names: &Names) -> Parsed<Self> {
        Ok(match (kind, &node.item) {
            (Kind::Text, _) => Self::Text(Phrase::verbatim(&names.text(node)?)),
            (Kind::Flag, _) => Self::Given(bool::from_node(node, names)?.into()),
            (_, Item::Text(name)) if name == "none" => Self::Given(Value::Null),
            (Kind::Number, Item::Number(number)) => Self::Given((*number).into()),
            (Kind::Brokers | Kind::List, Item::List(items)) => Self::List(
                items.iter().map(|item| Self::read_item(item, kind, names)).try_collect()?,
            ),
            _ => Self::Name(names.find(node, kind)?),
        })
    }

    fn read_item(node: &Node, of: Kind, names: &Names) -> Parsed<Self> {
        match of {
            Kind::Brokers => Self::read(node, Kind::Broker, names),
            _ => Ok(Self::Given(node.scalar()?.into())),
        }
    }

    fn value(&self, scope: &Value) -> Value {
        match self {
            Self::Given(value) => value.clone(),
            Self::Name(name) => scope[name].clone(),
            Self::Text(text) => text.fill(scope).text(Language::En).into(),
            Self::List(items) => items.iter().map(|item| item.value(scope)).collect(),
        }
    }
}
