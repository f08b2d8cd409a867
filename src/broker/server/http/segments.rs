//! A replica's files: its segments, and the way through their indexes to an offset or a time.

use std::path::{Path as FilePath, PathBuf};
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use zurau_storage::Log;
use zurau_storage::inspect::{self, Lookup, OffsetEntry, TimeEntry};
use zurau_storage::resources::threads;
use zurau_wire::ids::Offset;

use crate::server::Broker;

/// Of the index entries around the one that was found, and of the batches scanned.
const ROWS_SHOWN: usize = 100;

#[derive(Deserialize)]
pub struct SegmentsQuery {
    offset: Option<Offset>,
    /// Milliseconds since 1970. It takes the place of `offset`.
    time: Option<i64>,
}

pub async fn describe(
    State(broker): State<Arc<Broker>>,
    Path((topic, index)): Path<(String, i32)>,
    Query(sought): Query<SegmentsQuery>,
) -> Result<Json<Value>, (StatusCode, String)> {
    let missing = || (StatusCode::NOT_FOUND, "this broker has no such replica\n".to_owned());
    let partition = broker.replicas.partition(&topic, index).map_err(|_| missing())?;
    let (name, log_dirs) =
        (partition.log().partition().to_string(), broker.settings.current().log_dirs());
    let _permit = threads::DISK_SEARCHES.acquire().await;
    block_in_place(|| {
        let mut candidates = log_dirs.iter().map(|log_dir| log_dir.join(&name));
        let directory = candidates.find(|it| it.is_dir()).ok_or_else(missing)?;
        let files = read(partition.log(), directory, &sought);
        files.map(Json).map_err(|error| (StatusCode::CONFLICT, format!("{error:#}\n")))
    })
}

fn read(log: &Log, directory: PathBuf, sought: &SegmentsQuery) -> anyhow::Result<Value> {
    // Retention may delete a segment between the listing and the look at it.
    let segments = inspect::segments(&directory)?.into_iter().filter_map(|base| {
        let file = directory.join(format!("{:020}.log", base.0)).metadata().ok()?;
        Some(json!({"base": base, "bytes": file.len()}))
    });
    let lookup = match (sought.time, sought.offset) {
        (Some(time), _) => time_lookup_json(log, &directory, time)?,
        (None, Some(offset)) => {
            inspect::look_up(&directory, offset)?.last().map(lookup_json).transpose()?
        }
        (None, None) => None,
    };
    Ok(json!({
        "directory": directory,
        "segments": segments.collect_vec(),
        "unflushed_bytes": log.unflushed_bytes(),
        "lookup": lookup,
    }))
}

/// `None` if no record is that late.
fn time_lookup_json(log: &Log, directory: &FilePath, time: i64) -> anyhow::Result<Option<Value>> {
    let Some(found) = log.offset_for_timestamp(time)? else { return Ok(None) };
    let Some(steps) = inspect::look_up_time(directory, time, found.offset)? else {
        return Ok(None);
    };
    let pair = |entry: &TimeEntry| (entry.timestamp, entry.offset);
    let mut lookup = lookup_json(&steps.lookup)?;
    lookup["time"] = json!({
        "entries": steps.index.len(),
        "index": around(&steps.index, steps.entry).map(pair).collect_vec(),
        "entry": steps.entry.as_ref().map(pair),
        "offset": found.offset,
    });
    Ok(Some(lookup))
}

fn around<E: Copy + PartialEq>(index: &[E], found: Option<E>) -> impl Iterator<Item = &E> {
    let found = index.iter().position(|&entry| Some(entry) == found).unwrap_or(0);
    index.iter().skip(found.saturating_sub(ROWS_SHOWN / 2)).take(ROWS_SHOWN)
}

fn lookup_json(lookup: &Lookup) -> anyhow::Result<Value> {
    let pair = |entry: &OffsetEntry| (entry.offset, entry.position);
    let index = match lookup.index_entries {
        0 => Vec::new(),
        _ => inspect::read_index::<OffsetEntry>(&lookup.segment.with_extension("index"))?,
    };
    let scanned = lookup.scanned.iter().tail(ROWS_SHOWN).map(|(position, batch)| {
        json!({
            "position": position,
            "first": batch.base_offset,
            "last": batch.last_offset,
            "bytes": batch.size,
            "max_timestamp": batch.max_timestamp,
        })
    });
    Ok(json!({
        "base": lookup.base_offset,
        "index_entries": lookup.index_entries,
        "index": around(&index, lookup.entry).map(pair).collect_vec(),
        "entry": lookup.entry.as_ref().map(pair),
        "scanned": scanned.collect_vec(),
        "found": lookup.found,
    }))
}
