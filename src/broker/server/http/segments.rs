//! A replica's files: its segments, and the way through their index to one offset.

use std::path::PathBuf;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use zurau_storage::inspect::{self, Lookup, OffsetEntry};
use zurau_storage::resources::threads;
use zurau_wire::ids::Offset;

use crate::server::Broker;

/// Of the index entries around the one that was found, and of the batches scanned.
const ROWS_SHOWN: usize = 100;

#[derive(Deserialize)]
pub struct SegmentsQuery {
    offset: Option<Offset>,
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
        let files = read(directory, sought.offset);
        files.map(Json).map_err(|error| (StatusCode::CONFLICT, format!("{error:#}\n")))
    })
}

fn read(directory: PathBuf, sought: Option<Offset>) -> anyhow::Result<Value> {
    // Retention may delete a segment between the listing and the look at it.
    let segments = inspect::segments(&directory)?.into_iter().filter_map(|base| {
        let file = directory.join(format!("{:020}.log", base.0)).metadata().ok()?;
        Some(json!({"base": base, "bytes": file.len()}))
    });
    let lookups = sought.map(|offset| inspect::look_up(&directory, offset)).transpose()?;
    let lookup = lookups.and_then(|mut steps| steps.pop());
    let lookup = lookup.as_ref().map(lookup_json).transpose()?;
    Ok(json!({"directory": directory, "segments": segments.collect_vec(), "lookup": lookup}))
}

fn lookup_json(lookup: &Lookup) -> anyhow::Result<Value> {
    let pair = |entry: &OffsetEntry| (entry.offset, entry.position);
    let index = match lookup.index_entries {
        0 => Vec::new(),
        _ => inspect::read_index::<OffsetEntry>(&lookup.segment.with_extension("index"))?,
    };
    let found = index.iter().position(|&entry| Some(entry) == lookup.entry).unwrap_or(0);
    let around = index.iter().skip(found.saturating_sub(ROWS_SHOWN / 2)).take(ROWS_SHOWN);
    let scanned = lookup.scanned.iter().tail(ROWS_SHOWN).map(|(position, batch)| {
        let (first, last, bytes) = (batch.base_offset, batch.last_offset, batch.size);
        json!({"position": position, "first": first, "last": last, "bytes": bytes})
    });
    Ok(json!({
        "base": lookup.base_offset,
        "index_entries": lookup.index_entries,
        "index": around.map(pair).collect_vec(),
        "entry": lookup.entry.as_ref().map(pair),
        "scanned": scanned.collect_vec(),
        "found": lookup.found,
    }))
}
