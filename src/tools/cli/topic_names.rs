//! The topics that a user names: by a pattern, or by a name that may be misspelt.

use std::str::FromStr;

use anyhow::anyhow;
use itertools::Itertools;
use regex::Regex;
use zurau_client::admin::Admin;
use zurau_client::cluster::{Cluster, ClusterError, Topics};
use zurau_wire::config;
use zurau_wire::ids::TopicName;
use zurau_wire::protocol::ErrorCode;

/// Topic names and regular expressions for whole names, separated by `,` or `|`.
///
/// An entry that is a legal topic name stands for that topic alone. Read as a regular expression,
/// `prod.orders` would also match `prod-orders`.
#[derive(Clone, Debug)]
pub struct TopicPattern {
    pub text: String,
    regex: Regex,
}

impl FromStr for TopicPattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let list = text.trim().trim_matches(['"', '\'']).split([',', '|']).map(str::trim).join("|");
        let entries = split_outside_groups(&list).map(|entry| match TopicName::new(entry) {
            Ok(name) => regex::escape(&name),
            Err(_) => entry.to_owned(),
        });
        let pattern = &entries.format("|").to_string();
        // Checked alone first, or a stray parenthesis could undo the anchors.
        let regex = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
        let regex = regex.map_err(|error| {
            let drawing = error.to_string();
            let reason = drawing.rsplit("error: ").next().unwrap_or_default();
            anyhow!("{text:?} is not a regular expression: {reason}")
        })?;
        Ok(Self { text: text.to_owned(), regex })
    }
}

/// Splits at each `|` that is in no parentheses or brackets.
fn split_outside_groups(pattern: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    pattern.split(move |character| {
        depth += i32::from("([".contains(character)) - i32::from(")]".contains(character));
        character == '|' && depth == 0
    })
}

impl TopicPattern {
    pub fn matches(&self, topic: &str) -> bool {
        self.regex.is_match(topic)
    }

    /// Whether the topic's name is written out in full.
    pub fn names(&self, topic: &str) -> bool {
        self.text.split([',', '|', '"', '\'']).any(|entry| entry.trim() == topic)
    }
}

/// The error for a topic that does not exist, with the name that was perhaps meant.
pub fn no_such_topic<'a>(
    name: &str,
    existing: impl IntoIterator<Item = &'a TopicName>,
) -> anyhow::Error {
    match config::nearest(name, existing.into_iter().map(TopicName::as_str)) {
        Some(nearest) => anyhow!("Topic '{name}' does not exist; did you mean '{nearest}'?"),
        None => anyhow!("Topic '{name}' does not exist"),
    }
}

/// How many partitions the topic has, or else an error that names the nearest match. The outer
/// error is a failure to ask, or a refusal to tell.
pub async fn partition_count(
    cluster: &Cluster,
    topic: &TopicName,
) -> anyhow::Result<anyhow::Result<i32>> {
    let admin = Admin::new(cluster.clone());
    match admin.metadata(Topics::Named(std::slice::from_ref(topic))).await?.partitions(topic) {
        Ok(partitions) => Ok(Ok(partitions.len() as i32)),
        Err(code) => {
            check_absence(topic, code)?;
            Ok(Err(no_such_topic(topic, admin.metadata(Topics::All).await?.topics.keys())))
        }
    }
}

/// Fails unless Metadata's error for a topic means that it does not exist, or not yet.
pub fn check_absence(topic: &TopicName, code: ErrorCode) -> anyhow::Result<()> {
    anyhow::ensure!(
        code.is_retriable(),
        "Cannot describe topic '{topic}'. {}",
        ClusterError::from(code)
    );
    Ok(())
}
