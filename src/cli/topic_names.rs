//! The topics that a user names: by a pattern, or by a name that may be misspelt.

use std::str::FromStr;

use anyhow::anyhow;
use regex::Regex;

use crate::client::admin::Admin;
use crate::client::cluster::{Cluster, ClusterError, Topics};
use crate::config;
use crate::ids::TopicName;
use crate::protocol::ErrorCode;

/// A regular expression for whole topic names, in which a comma also means "or".
#[derive(Clone, Debug)]
pub struct TopicPattern {
    pub text: String,
    regex: Regex,
}

impl FromStr for TopicPattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let pattern = text.replace(',', "|").replace(' ', "");
        let pattern = pattern.trim_matches(['"', '\'']);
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

impl TopicPattern {
    pub fn matches(&self, topic: &str) -> bool {
        self.regex.is_match(topic)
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
