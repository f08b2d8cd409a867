//! The page's files and words, out of the binary.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use rust_embed::RustEmbed;
use serde_json::{Value, json};

use crate::console::lessons::Lesson;
use crate::console::{Phrase, words};

#[derive(RustEmbed)]
#[folder = "console/page"]
pub struct Files;

/// By section, then by name. The page asks for `section.name`.
type Phrases = BTreeMap<String, BTreeMap<String, Phrase>>;

pub async fn file(uri: Uri) -> Response {
    let path = uri.path().strip_prefix('/').filter(|path| !path.is_empty());
    match Files::get(path.unwrap_or("index.html")) {
        Some(file) => {
            let content_type = format!("{}; charset=utf-8", file.metadata.mimetype());
            ([(header::CONTENT_TYPE, content_type)], file.data).into_response()
        }
        None => (StatusCode::NOT_FOUND, "There is no such page").into_response(),
    }
}

/// Anybody may ask for these, before any login, so they are read only once.
pub async fn words() -> impl IntoResponse {
    static JSON: LazyLock<String> = LazyLock::new(|| vocabulary().to_string());
    ([(header::CONTENT_TYPE, "application/json")], JSON.as_str())
}

pub fn vocabulary() -> Value {
    let lessons = Lesson::built_in().iter().map(|lesson| lesson.card());
    json!({"phrases": phrases(), "lessons": lessons.collect::<Vec<_>>()})
}

fn phrases() -> Phrases {
    ["page", "class", "events", "messages"].into_iter().flat_map(words::load::<Phrases>).collect()
}

#[cfg(test)]
mod tests {
    use regex::Regex;

    use super::*;

    fn scripts() -> String {
        let names = Files::iter().filter(|name| name.ends_with(".js"));
        let bytes = names.flat_map(|name| Files::get(&name).unwrap().data.into_owned());
        String::from_utf8(bytes.collect()).unwrap()
    }

    #[test]
    fn every_phrase_that_the_page_asks_for_is_there_in_both_languages() {
        let (phrases, scripts) = (phrases(), scripts());
        let asked = Regex::new(r#"\b(?:t|rich)\(\s*"(\w+)\.([\w-]+)""#).unwrap();
        let asked: Vec<_> = asked.captures_iter(&scripts).map(|found| found.extract().1).collect();
        assert!(asked.len() > 100);
        for [section, name] in asked {
            let found = phrases.get(section).and_then(|section| section.get(name));
            assert!(found.is_some(), "{section}.{name} is missing");
        }
    }

    #[test]
    fn every_event_with_a_label_has_its_sentence() {
        let phrases = phrases();
        let mut labelled = Vec::from_iter(phrases["label"].keys().chain(phrases["routine"].keys()));
        labelled.sort();
        assert_eq!(labelled, Vec::from_iter(phrases["event"].keys()));
    }
}
