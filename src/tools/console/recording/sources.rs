//! What is recorded of every cluster: its layout, its brokers' figures, its groups and its events.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};
use zurau_wire::clock::now_ms;

use super::Weight;
use crate::console::Observer;
use crate::console::observer::{ClusterStats, Groups};

/// The least time between two frames of one part. Changes meanwhile are recorded together.
pub const FAST: Duration = Duration::from_millis(30);
const SLOW: Duration = Duration::from_millis(400);

pub fn record(observer: &Observer) {
    let (recording, mut seen) = (&observer.recording, 0);
    recording.follow("layout", Weight::Decision, &observer.layout, FAST, |layout| json!(layout));
    recording.follow("vitals", Weight::Traffic, &observer.stats, SLOW, vitals);
    recording.follow("groups", Weight::Traffic, &observer.groups, SLOW, group_summary);
    recording.on_change(&observer.timeline, FAST, move |recording, timeline| {
        for entry in timeline.since(seen) {
            // An entry that is not new has had its count of repeats raised.
            let (weight, time_ms) = match entry.id > seen {
                true => (Weight::Decision, entry.event.time_ms),
                false => (Weight::Traffic, now_ms()),
            };
            recording.add("events", weight, time_ms, entry);
        }
        seen = timeline.revision();
    });
}

fn vitals(stats: &ClusterStats) -> Value {
    let extents = stats.extents.iter();
    let records = extents.map(|(id, extent)| (&id.topic, extent.high_watermark - extent.log_start));
    let rates = stats.topic_traffic.iter().map(|(topic, series)| (topic, series.latest(30)));
    json!({
        "now_ms": now_ms(),
        "brokers": stats.brokers,
        "traffic": stats.traffic,
        "records": records.into_grouping_map().sum(),
        "topic_traffic": rates.collect::<BTreeMap<_, _>>(),
    })
}

fn group_summary(groups: &Groups) -> Value {
    let lines = groups.known.iter().map(|(name, group)| {
        json!({
            "name": name,
            "state": group.description.state,
            "members": group.description.members.len(),
            "partitions": group.partitions.len(),
            "lag": group.lag,
            "growing": group.history.keeps_growing(),
            "history": group.history.latest(60),
            "heard_ms": group.heard_ms,
        })
    });
    json!({"trouble": groups.trouble, "list": lines.collect::<Vec<_>>()})
}
