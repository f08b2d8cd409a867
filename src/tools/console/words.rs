//! The wording of the page and of the lessons, in both languages, from the files in `words/`.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::{Captures, Regex};
use rust_embed::RustEmbed;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(RustEmbed)]
#[folder = "console/words"]
struct Files;

static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{([a-z_]+)\}").expect("the pattern is valid"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Language {
    /// English
    En,
    /// Simplified Chinese
    Zh,
}

/// One thing said in both languages. A file writes it as `["English", "中文"]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "[String; 2]")]
pub struct Phrase {
    en: String,
    zh: String,
}

impl TryFrom<[String; 2]> for Phrase {
    type Error = String;

    fn try_from([en, zh]: [String; 2]) -> Result<Self, String> {
        let names = |text| PLACEHOLDER.find_iter(text).map(|it| it.as_str()).sorted().dedup();
        let is_prose = |text: &str| {
            text.split('`').step_by(2).any(|words| {
                let is_word =
                    |word: &&str| word.len() > 2 && word.bytes().all(|b| b.is_ascii_lowercase());
                words.split(' ').filter(is_word).count() >= 2
            })
        };
        if en.is_empty() || zh.is_empty() || (zh.is_ascii() && is_prose(&en)) {
            return Err(format!("{en:?} is not translated"));
        }
        if !names(&en).eq(names(&zh)) {
            return Err(format!("{en:?} and its translation have different placeholders"));
        }
        Ok(Self { en, zh })
    }
}

impl Phrase {
    pub fn text(&self, language: Language) -> &str {
        match language {
            Language::En => &self.en,
            Language::Zh => &self.zh,
        }
    }

    /// Replaces each `{name}` with its value in `facts`. Panics if one is missing.
    pub fn fill(&self, facts: &Value) -> Self {
        let fill = |text: &str| {
            let fact = |found: &Captures| match facts.get(&found[1]) {
                Some(fact) => plain(fact),
                None => panic!("no fact is given for {} in {text:?}", &found[0]),
            };
            PLACEHOLDER.replace_all(text, fact).into_owned()
        };
        Self { en: fill(&self.en), zh: fill(&self.zh) }
    }
}

fn plain(fact: &Value) -> String {
    match fact {
        Value::Null => "–".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", items.iter().map(plain).join(", ")),
        other => other.to_string(),
    }
}

/// Reads an embedded file. It panics on a malformed one, which the unit tests rule out.
pub fn load<T: DeserializeOwned>(name: &str) -> T {
    let file = Files::get(&format!("{name}.toml")).expect("the file is embedded");
    toml::from_slice(&file.data).unwrap_or_else(|error| panic!("words/{name}.toml: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_partial_translation_is_refused() {
        let read = |json| serde_json::from_str::<Phrase>(json).map_err(|error| error.to_string());
        assert!(read(r#"["It has {n} records", "它有 {n} 条记录"]"#).is_ok());
        assert!(read(r#"["ISR {isr}", "ISR {isr}"]"#).is_ok());
        assert!(read(r#"["It has records"]"#).unwrap_err().contains("length"));
        assert!(read(r#"["It has records", ""]"#).unwrap_err().contains("not translated"));
        assert!(read(r#"["It has records", "It has records"]"#).is_err());
        assert!(
            read(r#"["It has {n} records", "它有记录"]"#).unwrap_err().contains("placeholders")
        );
    }
}
