//! What is recorded of every cluster: its layout, its brokers' figures, its groups, its events and
//! its messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};
use tokio::sync::broadcast::{self, error::RecvError};
use zurau_wire::clock::now_ms;

use super::{Recording, Weight};
use crate::console::Observer;
use crate::console::observer::{ClusterStats, Groups, Item};

/// The least time between two frames of one part. Changes meanwhile are recorded together.
pub const FAST: Duration = Duration::from_millis(30);
const SLOW: Duration = Duration::from_millis(400);

pub fn record(observer: &Observer) {
    let (recording, mut seen) = (&observer.recording, 0);
    // The recorded layout waits for the messages that explain it, and a live page need not.
    recording.set("layout", Weight::Decision, &observer.layout());
    recording.on_change(&observer.layout, FAST, |recording, it| recording.announce("layout", it));
    tokio::spawn(record_messages(recording.clone(), observer.subscribe()));
    recording.follow("tracing", Weight::Decision, &observer.tracing, FAST, |ids| json!(ids));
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

async fn record_messages(recording: Arc<Recording>, mut items: broadcast::Receiver<Item>) {
    loop {
        match items.recv().await {
            Ok(Item::Message(message)) => {
                let weight = if message.routine { Weight::Traffic } else { Weight::Decision };
                recording.add("messages", weight, message.time_ms, &message);
            }
            Ok(Item::Layout { time_ms, layout }) => {
                recording.set_at("layout", "", Weight::Decision, time_ms, json!(layout));
            }
            Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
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
