//! Translates error messages, whichever layer or broker they come from.
//!
//! As with gettext, the English text is the key: `words/errors.toml` pairs each message with its
//! translation. A message is matched after its values have been filled in, so those that arrive
//! from a broker are translated too. What is not known stays in English.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{LazyLock, OnceLock};

use regex::{Captures, Regex};

use super::words::{self, Language, PLACEHOLDER, Phrase};

/// These bound the work for a message that quotes what a stranger has sent.
const LONGEST_MESSAGE: usize = 4096;
const MOST_PARTS: usize = 24;

/// What joins a message to its cause, or to the next of a list, in both languages.
const JOINS: [(&str, &str); 2] = [(": ", "："), ("; ", "；")];

static TEMPLATES: LazyLock<Vec<Template>> = LazyLock::new(|| {
    let sections: BTreeMap<String, Vec<Phrase>> = words::load("errors");
    let mut templates: Vec<_> = sections.into_values().flatten().map(Template::new).collect();
    // Of two that match, the one with more words of its own says more about the message.
    templates.sort_by_key(|it| Reverse(it.pieces.concat().len()));
    templates
});

struct Template {
    phrase: Phrase,
    /// The English text around the placeholders.
    pieces: Vec<String>,
    pattern: OnceLock<Regex>,
}

/// A placeholder with such a name holds another message, which is translated in turn.
fn is_cause(name: &str) -> bool {
    name.starts_with("cause")
}

impl Template {
    fn new(phrase: Phrase) -> Self {
        let pieces = PLACEHOLDER.split(phrase.text(Language::En)).map(str::to_owned).collect();
        Self { phrase, pieces, pattern: OnceLock::new() }
    }

    /// Matches the start of a message. The capture `rest` is empty, or starts with a join.
    fn read<'a>(&self, message: &'a str) -> Option<Captures<'a>> {
        let may_match = message.starts_with(&self.pieces[0])
            && self.pieces.iter().all(|piece| message.contains(piece));
        may_match.then(|| self.pattern.get_or_init(|| self.compile()).captures(message))?
    }

    fn compile(&self) -> Regex {
        let mut pattern = format!("(?s)^{}", regex::escape(&self.pieces[0]));
        let placeholders = PLACEHOLDER.captures_iter(self.phrase.text(Language::En));
        for (placeholder, piece) in placeholders.zip(&self.pieces[1..]) {
            // A plain value never spans a join, or it would swallow the message's context or cause.
            let name = &placeholder[1];
            let value = if is_cause(name) { ".*" } else { "(?:[^:]|:[^ ])*?" };
            pattern += &format!("(?<{name}>{value}){}", regex::escape(piece));
        }
        Regex::new(&(pattern + "(?<rest>$|[:;] .*)")).expect("no placeholder occurs twice")
    }
}

pub fn in_chinese(message: &str) -> String {
    let mut parts_left = if message.len() <= LONGEST_MESSAGE { MOST_PARTS } else { 0 };
    translate(message, &mut parts_left)
}

fn translate(message: &str, parts_left: &mut usize) -> String {
    if *parts_left == 0 {
        return message.to_owned();
    }
    *parts_left -= 1;
    let (first, rest) = match TEMPLATES.iter().find_map(|it| Some((it, it.read(message)?))) {
        Some((template, values)) => {
            let fill = |placeholder: &Captures| match &placeholder[1] {
                name if is_cause(name) => translate(&values[name], parts_left),
                name => values[name].to_owned(),
            };
            let first = PLACEHOLDER.replace_all(template.phrase.text(Language::Zh), fill);
            (first.into_owned(), &message[message.len() - values["rest"].len()..])
        }
        None => {
            let join = JOINS.iter().filter_map(|(join, _)| message.find(join)).min();
            let (first, rest) = message.split_at(join.unwrap_or(message.len()));
            (first.to_owned(), rest)
        }
    };
    let Some((en, zh)) = JOINS.into_iter().find(|(en, _)| rest.starts_with(en)) else {
        return first;
    };
    let rest = translate(&rest[en.len()..], parts_left);
    // A message of which nothing is known keeps its own punctuation.
    let is_unknown = message == format!("{first}{en}{rest}");
    first + if is_unknown { en } else { zh } + &rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_translated_with_its_causes_and_keeps_its_values() {
        assert_eq!(
            in_chinese("Cannot use /tmp/a: Permission denied (os error 13)"),
            "无法使用 /tmp/a：权限不足（系统错误 13）"
        );
        assert_eq!(
            in_chinese("orders-0: There is no znode /{path}: not: known; at all"),
            "orders-0：没有 znode /{path}：not: known; at all"
        );
        let list = "No broker answers (a:1: no answer within 5 ms; b:2: the connection was \
                    closed); check the address, and that a broker runs there";
        assert!(in_chinese(list).contains("（a:1：5 毫秒内没有应答；b:2：连接已关闭）"));
    }

    #[test]
    fn what_is_unknown_or_too_long_stays_as_it_is() {
        for message in ["", "Never: heard; of it", &"There is no such topic: ".repeat(1000)] {
            assert_eq!(in_chinese(message), message);
        }
    }

    #[test]
    fn no_template_is_hidden_by_another() {
        for Template { phrase, .. } in TEMPLATES.iter() {
            let [en, zh] = [Language::En, Language::Zh]
                .map(|language| PLACEHOLDER.replace_all(phrase.text(language), "7"));
            assert_eq!(in_chinese(&en), zh);
        }
    }
}
