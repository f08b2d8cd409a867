//! Prints the files beside a segment, and compares its two indexes with it.

use std::io::Write;
use std::path::Path;

use itertools::Itertools;
use zurau_storage::inspect::{
    AbortedTransaction, OffsetEntry, TimeEntry, read_index, read_snapshot,
};
use zurau_wire::record::sequence_after;

use super::Report;
use super::segment::Segment;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Look at the index alone.
    Sanity,
    /// Compare it with the segment.
    Verify,
    /// Compare it, and print it.
    Print,
}

/// Reports index entries that are out of order. Returns the segment, unless `depth` is `Sanity`.
fn check_order<E>(
    report: &mut Report,
    path: &Path,
    depth: Depth,
    entries: &[E],
    rises: impl Fn(&E, &E) -> bool,
) -> anyhow::Result<Option<Segment>> {
    let faults = report.faults;
    for index in entries.iter().tuple_windows().positions(|(a, b)| !rises(a, b)) {
        report
            .fault(path, format_args!("entry {} does not lie past the one before it", index + 2))?;
    }
    if depth != Depth::Sanity {
        return Segment::open(&path.with_extension("log")).map(Some);
    }
    if report.faults == faults {
        writeln!(report.out, "{} passed sanity check.", path.display())?;
    }
    Ok(None)
}

pub fn dump_offsets(report: &mut Report, path: &Path, depth: Depth) -> anyhow::Result<()> {
    let entries = read_index::<OffsetEntry>(path)?;
    let rises = |a: &OffsetEntry, b: &OffsetEntry| a.offset < b.offset && a.position < b.position;
    let Some(mut segment) = check_order(report, path, depth, &entries, rises)? else {
        return Ok(());
    };
    for OffsetEntry { offset, position } in entries {
        if depth == Depth::Print {
            writeln!(report.out, "offset: {offset} position: {position}")?;
        }
        // An append of several batches is indexed by its first position and its last offset.
        if segment.header_at(position.into())?.is_none_or(|batch| batch.last_offset > offset) {
            report.fault(
                path,
                format_args!("no batch up to offset {offset} starts at position {position}"),
            )?;
        }
    }
    Ok(())
}

pub fn dump_times(report: &mut Report, path: &Path, depth: Depth) -> anyhow::Result<()> {
    let entries = read_index::<TimeEntry>(path)?;
    let rises = |a: &TimeEntry, b: &TimeEntry| a.timestamp < b.timestamp && a.offset <= b.offset;
    let Some(mut segment) = check_order(report, path, depth, &entries, rises)? else {
        return Ok(());
    };
    let mut position = 0;
    for TimeEntry { timestamp, offset } in entries {
        if depth == Depth::Print {
            writeln!(report.out, "timestamp: {timestamp} offset: {offset}")?;
        }
        let holder = loop {
            match segment.header_at(position)? {
                Some(batch) if batch.last_offset < offset => position += batch.size as u64,
                holder => break holder,
            }
        };
        if holder.is_none_or(|batch| batch.max_timestamp != timestamp) {
            report.fault(
                path,
                format_args!("no batch at offset {offset} has the timestamp {timestamp}"),
            )?;
        }
    }
    Ok(())
}

pub fn dump_aborts(report: &mut Report, path: &Path) -> anyhow::Result<()> {
    for AbortedTransaction { producer_id, first_offset, last_offset, last_stable_offset } in
        read_index(path)?
    {
        writeln!(
            report.out,
            "version: {} producerId: {producer_id} firstOffset: {first_offset} lastOffset: \
             {last_offset} lastStableOffset: {last_stable_offset}",
            AbortedTransaction::VERSION
        )?;
    }
    Ok(())
}

pub fn dump_producers(report: &mut Report, path: &Path) -> anyhow::Result<()> {
    for entry in read_snapshot(path)? {
        write!(
            report.out,
            "producerId: {} producerEpoch: {} coordinatorEpoch: {} currentTxnFirstOffset: {:?} ",
            entry.producer_id,
            entry.epoch,
            entry.coordinator_epoch,
            entry.transaction.map(|first| first.0),
        )?;
        if entry.last_offset.0 >= 0 {
            write!(
                report.out,
                "firstSequence: {} lastSequence: {} lastOffset: {} offsetDelta: {} timestamp: {}",
                sequence_after(entry.last_sequence, entry.offset_delta.wrapping_neg()),
                entry.last_sequence,
                entry.last_offset,
                entry.offset_delta,
                entry.timestamp,
            )?;
        }
        writeln!(report.out)?;
    }
    Ok(())
}
