//! Reports appends and the rise of a leader's high watermark.
//!
//! Each is reported under the partition's lock, and so before any fetch or answer that it allows.

use serde_json::{Value, json};
use zurau_storage::Appended;
use zurau_wire::ids::{LeaderEpoch, Offset, TopicPartition};
use zurau_wire::trace::{self, Budget, Cause, Kind, Report};

use super::{requests, with_partitions};

/// A leader was given these batches, when its log ended at `log_end`. `None` was refused.
#[cold]
pub fn appended(
    id: &TopicPartition,
    epoch: LeaderEpoch,
    mut log_end: Offset,
    batches: &[Option<Appended>],
) {
    for batch in batches {
        requests::attribute_next_batch();
        let Some(Appended { first_offset, last_offset, .. }) = *batch else { continue };
        // A producer's retry is answered with the offsets of the original.
        let name = if last_offset < log_end { "duplicate" } else { "append" };
        log_end = log_end.max(last_offset + 1);
        let facts =
            json!({"offset": first_offset, "last_offset": last_offset, "leader_epoch": epoch});
        report(name, id, facts);
    }
}

/// A follower has appended what it fetched.
#[cold]
pub fn copied(id: &TopicPartition, from: Offset, log_end: Offset) {
    if from < log_end {
        report("copy", id, json!({"offset": from, "last_offset": log_end - 1}));
    }
}

#[cold]
pub fn watermark_raised(id: &TopicPartition, before: Offset, high_watermark: Offset) {
    report("watermark", id, json!({"high_watermark": high_watermark, "before": before}));
}

fn report(name: &str, id: &TopicPartition, facts: Value) {
    if trace::cause() != Some(Cause::Omitted) && trace::admit(Budget::Replication) {
        let fields = with_partitions(json!({}), vec![(&id.topic, id.partition, || facts)]);
        Report::new(Kind::Log, name, None, fields).record();
    }
}
