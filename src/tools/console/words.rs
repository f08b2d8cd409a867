//! The wording of the page and of the lessons, in both languages, from the files in `words/`.

use std::env;
use std::sync::LazyLock;

use itertools::Itertools;
use regex::{Captures, Regex};
use rust_embed::RustEmbed;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::errors;

#[derive(RustEmbed)]
#[folder = "console/words"]
struct Files;

pub(super) static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{([a-z_]+)\}").expect("the pattern is valid"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Language {
    /// English
    En,
    /// Simplified Chinese
    Zh,
}

impl Language {
    /// The language of this process's locale.
    pub fn of_locale() -> Self {
        Self::of_variables(|name| env::var(name).ok())
    }

    /// Follows gettext's order: `LANGUAGE` lists preferences, unless the locale is `C`.
    fn of_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_MESSAGES", "LANG"].into_iter().find_map(variable);
        match locale.filter(|locale| !matches!(&**locale, "C" | "POSIX")) {
            Some(locale) => {
                let preferred = variable("LANGUAGE").unwrap_or_default();
                Self::first_of(preferred.split(':').chain([&*locale]))
            }
            None => Self::En,
        }
    }

    /// The first of these tags, such as `zh_CN.UTF-8` or `en-GB;q=0.8`, that names one of the two.
    pub fn first_of<'a>(tags: impl IntoIterator<Item = &'a str>) -> Self {
        let named = |tag: &str| {
            let code = tag.trim().split(|c: char| !c.is_ascii_alphabetic()).next()?;
            <Self as clap::ValueEnum>::from_str(code, true).ok()
        };
        tags.into_iter().find_map(named).unwrap_or(Self::En)
    }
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
    /// An error's message, with its causes, and the translation of as much of it as is known.
    pub fn of_error(message: &str) -> Self {
        Self { en: message.to_owned(), zh: errors::in_chinese(message) }
    }

    /// The same text for readers of either language.
    pub fn verbatim(text: &str) -> Self {
        Self { en: text.to_owned(), zh: text.to_owned() }
    }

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

pub(super) fn plain(fact: &Value) -> String {
    match fact {
        Value::Null => "–".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", items.iter().map(plain).join(", ")),
        other => other.to_string(),
    }
}

/// Reads an embedded file. It panics on a malformed one, which the unit tests rule out.
pub fn load<T: DeserializeOwned>(name: &str) -> T {
    toml::from_slice(&source(name)).unwrap_or_else(|error| panic!("words/{name}.toml: {error}"))
}

pub fn source(name: &str) -> Vec<u8> {
    Files::get(&format!("{name}.toml")).expect("the file is embedded").data.into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_language_follows_the_locale_as_it_does_for_gettext() {
        let language = |variables: &str| {
            let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
            Language::of_variables(|name| Some(pairs().find(|it| it.0 == name)?.1.to_owned()))
        };
        for chinese in [
            "LANG=zh_CN.UTF-8",
            "LANG=en_US.UTF-8 LC_MESSAGES=zh_SG",
            "LC_ALL= LANG=zh",
            "LANG=en_US.UTF-8 LANGUAGE=fr:zh_CN:en",
        ] {
            assert_eq!(language(chinese), Language::Zh, "{chinese}");
        }
        for english in [
            "",
            "LANG=de_DE.UTF-8",
            "LANG=zha",
            "LC_ALL=C LANG=zh_CN.UTF-8 LANGUAGE=zh_CN",
            "LANG=zh_CN.UTF-8 LANGUAGE=en",
        ] {
            assert_eq!(language(english), Language::En, "{english}");
        }
    }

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
