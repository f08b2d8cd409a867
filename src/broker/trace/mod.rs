//! What this broker puts into the [trace](zurau_wire::trace), under `zurau.trace.enable`.
//!
//! Whoever may use the HTTP listener can read the trace. So it holds only the fields that are
//! listed here, and the broker's decisions as its log has them: never a record's key or value, or a
//! password.
//!
//! - `requests.rs` reports what a connection receives and answers, with the fields of `fields.rs`.
//! - `znodes.rs` reports writes to ZooKeeper and watch events.
//! - `log.rs` reports appends and the high watermark.

mod fields;
pub mod log;
pub mod requests;
pub mod znodes;

use serde_json::{Value, json};
use zurau_wire::config::{Settings, keys};
use zurau_wire::trace;

/// The most partitions that one message lists. A class of a hundred has some hundreds.
const MOST_PARTITIONS: usize = 512;
/// The most names or brokers that one message lists.
const MOST_LISTED: usize = 16;
/// The length of the longest topic name, at which all names are cut.
const LONGEST_NAME: usize = 249;

/// Turns tracing on if the settings ask for it.
pub fn configure(settings: &Settings) {
    if !settings.get(keys::ZURAU_TRACE_ENABLE) {
        return;
    }
    if settings.http_listener().is_none() {
        return tracing::warn!("Ignoring zurau.trace.enable, which needs zurau.http.listener");
    }
    requests::configure(settings);
    zurau_zk::trace::install(&znodes::Tracer);
    trace::turn_on();
}

fn clip(name: &str) -> &str {
    &name[..name.floor_char_boundary(LONGEST_NAME)]
}

/// A topic, a partition, and a function that gives a JSON object with what a message says of them.
/// The function is called only if the partition is listed.
type Entry<'a, Facts> = (&'a str, i32, Facts);

/// Adds `partitions` to a message's fields. They are sorted, so that a repeated message is seen to
/// be one, and so that those of internal topics are the first to be left out.
fn with_partitions(mut fields: Value, mut entries: Vec<Entry<impl FnOnce() -> Value>>) -> Value {
    entries.sort_by_key(|&(topic, partition, _)| (topic.starts_with("__"), topic, partition));
    if entries.len() > MOST_PARTITIONS {
        fields["more_partitions"] = json!(entries.len() - MOST_PARTITIONS);
    }
    let listed = entries.into_iter().take(MOST_PARTITIONS).map(|(topic, partition, facts)| {
        let mut entry = json!({"topic": clip(topic), "partition": partition});
        if let (Value::Object(entry), Value::Object(facts)) = (&mut entry, facts()) {
            entry.extend(facts.into_iter().filter(|(_, fact)| !fact.is_null()));
        }
        entry
    });
    fields["partitions"] = listed.collect();
    fields
}
