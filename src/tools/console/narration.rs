//! What the demo and the console say in a terminal, in the language of its reader.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Map, Value};

use super::words::{self, Language, PLACEHOLDER, Phrase};

type Phrases = BTreeMap<String, Phrase>;

static PHRASES: LazyLock<Phrases> = LazyLock::new(|| words::load("demo"));
static EVENTS: LazyLock<BTreeMap<String, Phrases>> = LazyLock::new(|| words::load("events"));

impl Language {
    /// The phrase of that name in `words/demo.toml`.
    pub fn phrase(self, name: &str, facts: Value) -> String {
        PHRASES[name].fill(&facts).text(self).to_owned()
    }

    pub fn error(self, message: &str) -> String {
        Phrase::of_error(message).text(self).to_owned()
    }

    /// A fault, or a change in ZooKeeper. In English that is the event's own text.
    pub fn event(self, text: &str, facts: &Map<String, Value>) -> String {
        let fact = |name: &str| facts.get(name).unwrap_or(&Value::Null);
        let name = fact("fault").as_str().or(fact("kind").as_str());
        let phrase = name.filter(|_| self != Self::En).and_then(|name| EVENTS["event"].get(name));
        let Some(phrase) = phrase else { return text.to_owned() };
        let facts = PLACEHOLDER.captures_iter(phrase.text(self)).map(|placeholder| {
            let fact = fact(&placeholder[1]);
            let spelt = match fact["topic"].as_str() {
                Some(topic) => format!("{topic}-{}", fact["partition"]).into(),
                None => fact.clone(),
            };
            (placeholder[1].to_owned(), spelt)
        });
        phrase.fill(&facts.collect::<Map<_, _>>().into()).text(self).replace('`', "")
    }
}
