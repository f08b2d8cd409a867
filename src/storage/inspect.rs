//! Reads a log's files for tools. Nothing is changed or locked, so a broker may be running.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use zurau_wire::ids::Offset;
use zurau_wire::record::BatchHeader;

use super::disk;
use super::error::{Damage, Result, if_present};
use super::index::written;
pub use super::index::{AbortedTransaction, Entry, OffsetEntry, TimeEntry};
use super::names::{FileKind, FileName, Stage};
pub use super::producers::snapshot::read_snapshot;
use super::scanner::Scanner;

/// The offset in the name of a segment's file.
pub fn base_offset(path: &Path) -> Option<Offset> {
    Offset::known(path.file_name()?.to_str()?.split('.').next()?.parse().ok()?)
}

/// The entries of an `.index`, `.timeindex` or `.txnindex` file, without any padding.
pub fn read_index<E: Entry>(path: &Path) -> Result<Vec<E>> {
    let bytes = disk::read(path)?;
    let base = base_offset(path)
        .ok_or_else(|| Damage::at(path, 0, "its name does not start with an offset"))?;
    let whole = bytes.len() - bytes.len() % E::SIZE;
    if whole < bytes.len() {
        return Err(Damage::at(path, whole as u64, "it ends inside an entry").into());
    }
    Ok(bytes.chunks_exact(E::SIZE).map_while(|entry| written(entry, base)).collect())
}

/// The base offsets of the segments in a partition's directory, rising.
pub fn segments(directory: &Path) -> Result<Vec<Offset>> {
    let names = disk::list(directory)?.into_iter().filter_map(|(name, _)| FileName::parse(&name));
    let logs = names.filter(|name| (name.kind, name.stage) == (FileKind::Log, Stage::Live));
    Ok(itertools::sorted(logs.map(|name| name.offset)).collect())
}

/// The steps by which a broker looks for an offset in one segment.
#[derive(Debug)]
pub struct Lookup {
    pub segment: PathBuf,
    pub base_offset: Offset,
    pub index_entries: usize,
    /// The last index entry at or below the offset. Without one, the scan starts at position 0.
    pub entry: Option<OffsetEntry>,
    /// Each batch whose header was read, with its position.
    pub scanned: Vec<(u64, BatchHeader)>,
    /// Whether the last of them is the first batch that ends at the offset or later.
    pub found: bool,
}

/// Looks for `offset` in a partition's directory, starting at the last segment whose base is not
/// above it. Later segments follow if compaction has removed the offset. Empty if the offset lies
/// before the first segment.
pub fn look_up(directory: &Path, offset: Offset) -> Result<Vec<Lookup>> {
    let bases = segments(directory)?;
    let first = bases.partition_point(|&base| base <= offset).checked_sub(1);
    let mut steps: Vec<Lookup> = Vec::new();
    for &base in &bases[first.unwrap_or(bases.len())..] {
        if steps.last().is_none_or(|step| !step.found) {
            steps.push(look_in(directory, base, offset, offset)?);
        }
    }
    Ok(steps)
}

/// The steps by which a broker gets from a time to a record, in the record's segment.
#[derive(Debug)]
pub struct TimeLookup {
    pub index: Vec<TimeEntry>,
    /// The last entry before the time. Its offset is then looked up in the offset index.
    pub entry: Option<TimeEntry>,
    pub lookup: Lookup,
}

/// Retraces the search for `timestamp`, whose answer was `found`. `None` if that has been deleted.
pub fn look_up_time(directory: &Path, timestamp: i64, found: Offset) -> Result<Option<TimeLookup>> {
    let base = segments(directory)?.into_iter().rfind(|&base| base <= found);
    let Some(base) = base else { return Ok(None) };
    let index = read_index::<TimeEntry>(&FileKind::TimeIndex.path(directory, base));
    let index = if_present(index)?.unwrap_or_default();
    let entry = index.iter().rfind(|entry| entry.timestamp < timestamp).copied();
    let lookup = look_in(directory, base, entry.map_or(base, |entry| entry.offset), found)?;
    Ok(Some(TimeLookup { index, entry, lookup }))
}

/// Scans from the index entry for `start` to the batch with `offset`.
fn look_in(directory: &Path, base_offset: Offset, start: Offset, offset: Offset) -> Result<Lookup> {
    let index = read_index::<OffsetEntry>(&FileKind::OffsetIndex.path(directory, base_offset));
    let index = if_present(index)?.unwrap_or_default();
    let entry = index.iter().rfind(|entry| entry.offset <= start).copied();

    let segment = FileKind::Log.path(directory, base_offset);
    let range = entry.map_or(0, |entry| entry.position.into())..disk::size(&segment)?;
    let file = Arc::new(disk::open_to_read(&segment)?);
    let mut scanned = Vec::new();
    let found = Scanner::new(file, &segment, base_offset, range).find(|batch, position| {
        scanned.push((position, *batch));
        batch.last_offset >= offset
    })?;
    let (index_entries, found) = (index.len(), found.is_some());
    Ok(Lookup { segment, base_offset, index_entries, entry, scanned, found })
}
