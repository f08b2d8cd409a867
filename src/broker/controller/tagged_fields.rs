//! What zurau adds to each partition of LeaderAndIsr and of its response, for replicas that may
//! have lost records, and to each topic of AlterPartition. A Java broker skips tagged fields that it
//! does not know.

use std::collections::BTreeMap;

use bytes::Bytes;
use zurau_wire::ids::TopicIncarnation;

use crate::replication::LogReport;

type TaggedFields = BTreeMap<i32, Bytes>;

/// Far above Kafka's own tags, which count from 0.
const TAG: i32 = 24_100;

pub fn with_chosen(is_chosen: bool) -> TaggedFields {
    is_chosen.then(|| (TAG, Bytes::from_static(b"chosen"))).into_iter().collect()
}

pub fn is_chosen(request: &TaggedFields) -> bool {
    request.contains_key(&TAG)
}

pub fn with_report(report: Option<LogReport>) -> TaggedFields {
    let json = report.map(|it| serde_json::to_vec(&it).expect("it holds only numbers"));
    json.map(|json| (TAG, json.into())).into_iter().collect()
}

pub fn report(response: &TaggedFields) -> Option<LogReport> {
    serde_json::from_slice(response.get(&TAG)?).ok()
}

/// Keeps a late ISR change from a later topic of the same name where the request has no topic id.
pub fn with_incarnation(incarnation: TopicIncarnation) -> TaggedFields {
    let json = serde_json::to_vec(&incarnation).expect("it holds only numbers");
    TaggedFields::from([(TAG, json.into())])
}

pub fn incarnation(topic: &TaggedFields) -> Option<TopicIncarnation> {
    serde_json::from_slice(topic.get(&TAG)?).ok()
}
