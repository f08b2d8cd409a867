//! A zurau broker's metrics, fetched over Kafka's protocol.
//!
//! So the tools need no HTTP listener, no second login and no ZooKeeper to find one. The request is
//! a DescribeCluster with a tagged field, which a Java broker skips. A zurau broker answers with
//! its Prometheus page under the same tag.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use kafka_protocol::messages::DescribeClusterRequest;
use zurau_wire::ids::BrokerId;

use super::Admin;
use crate::cluster::ClusterError;
use crate::{ClientError, Failure};

/// Far above Kafka's own tags, which count from 0.
pub const METRICS_TAG: i32 = 24_101;

/// One broker's metrics at one moment, by their names without `zurau_`.
#[derive(Debug, Default)]
pub struct Metrics(HashMap<String, Vec<Sample>>);

#[derive(Debug)]
pub struct Sample {
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Admin {
    /// Asks once. `None` from a Java broker.
    pub async fn metrics(&self, broker: BrokerId) -> Result<Option<Metrics>, ClusterError> {
        let request =
            DescribeClusterRequest::default().with_unknown_tagged_field(METRICS_TAG, Bytes::new());
        let response = match self.cluster.call(broker, &request).await {
            Err(ClusterError::Failed(_, ClientError { failure: Failure::Unsupported(_), .. })) => {
                return Ok(None);
            }
            response => response?,
        };
        ClusterError::check(response.error_code, &response.error_message)?;
        let page = response.unknown_tagged_fields.get(&METRICS_TAG);
        Ok(page.map(|page| Metrics::parse(&String::from_utf8_lossy(page))))
    }
}

impl Metrics {
    /// Reads a page as a zurau broker writes it.
    fn parse(page: &str) -> Self {
        let mut metrics = Self::default();
        for (name, sample) in page.lines().filter(|it| !it.starts_with('#')).filter_map(sample) {
            let name = name.strip_prefix("zurau_").unwrap_or(name);
            metrics.0.entry(name.to_owned()).or_default().push(sample);
        }
        metrics
    }

    pub fn samples(&self, name: &str) -> &[Sample] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    /// The sum over all labels, if the broker has such a metric.
    pub fn total(&self, name: &str) -> Option<f64> {
        Some(self.0.get(name)?.iter().map(|sample| sample.value).sum())
    }

    /// The value of a metric that has the same labels as `other`.
    pub fn beside(&self, name: &str, other: &Sample) -> Option<f64> {
        Some(self.samples(name).iter().find(|it| it.labels == other.labels)?.value)
    }
}

impl Sample {
    /// Empty if there is no such label, as in Prometheus.
    pub fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }
}

/// Reads `name{label="text",...} value`.
fn sample(line: &str) -> Option<(&str, Sample)> {
    let (series, value) = line.rsplit_once(' ')?;
    let (name, mut rest) = series.split_once('{').unwrap_or((series, ""));
    let mut labels = BTreeMap::new();
    while let Some((label, quoted)) = rest.split_once("=\"") {
        let (mut text, mut characters) = (String::new(), quoted.chars());
        loop {
            match characters.next()? {
                '"' => break,
                '\\' => text.push(characters.next()?),
                // The labels go to a terminal, whatever broker has sent them.
                control if control.is_control() => text.push(char::REPLACEMENT_CHARACTER),
                character => text.push(character),
            }
        }
        labels.insert(label.trim_start_matches(',').to_owned(), text);
        rest = characters.as_str();
    }
    Some((name, Sample { labels, value: value.parse().ok()? }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_that_looks_like_the_format_stays_text() {
        let page =
            "# TYPE zurau_a gauge\nzurau_a{id=\"x\\\",y=\\\"} 1 \\\\\",user=\"\"} 2.5\nb 3\n";
        let metrics = Metrics::parse(page);
        let [sample] = metrics.samples("a") else { panic!("{metrics:?}") };
        assert_eq!((sample.label("id"), sample.labels.len()), ("x\",y=\"} 1 \\", 2));
        assert_eq!((sample.value, metrics.total("b"), metrics.total("c")), (2.5, Some(3.0), None));
    }
}
