//! Prints the batches and records of a `.log` file.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use itertools::Itertools;
use zurau_broker::coordinator::InternalRecord;
use zurau_broker::group::OffsetsRecord;
use zurau_broker::transaction::StateRecord;
use zurau_storage::inspect::base_offset;
use zurau_wire::record::{Batch, BatchHeader, Magic, Marker, Outcome, Record};

use super::Report;
use super::segment::Segment;
use crate::cli::output::say_error;

/// How much is printed. `Text` and the later levels include the records' contents.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Batches,
    Records,
    Text,
    Offsets,
    Transactions,
}

pub fn dump(report: &mut Report, path: &Path, detail: Detail) -> anyhow::Result<()> {
    let base = base_offset(path)
        .with_context(|| format!("The name of {} is not an offset", path.display()))?;
    writeln!(report.out, "Starting offset: {base}")?;
    let mut segment = Segment::open(path)?;
    let (mut position, mut previous, mut gaps) = (0, None, Vec::new());
    while let Some(batch) = segment.batch_at(position)? {
        print_batch(report, path, &batch, position)?;
        if detail > Detail::Batches {
            for_each_record(report, path, &batch, |report, record| {
                let before =
                    previous.replace(record.offset).filter(|before| before.next() != record.offset);
                gaps.extend(before.map(|before| (before, record.offset)));
                print_record(report, path, &batch, record, detail)
            })?;
        }
        position += batch.size as u64;
    }
    if position < segment.size {
        let name = path.file_name().unwrap_or_default().display();
        writeln!(
            report.out,
            "Found {} invalid bytes at the end of {name}",
            segment.size - position
        )?;
        report.fault(path, format_args!("no whole batch starts at position {position}"))?;
    }
    // Compaction leaves gaps, so they are no fault.
    if !gaps.is_empty() {
        report.out.flush()?;
        say_error!("Non-consecutive offsets in {}", path.display());
        gaps.iter().for_each(|(before, after)| say_error!("  {before} is followed by {after}"));
    }
    Ok(())
}

/// Visits the records that can be read, and reports the fault if that is not all of them.
pub fn for_each_record(
    report: &mut Report,
    path: &Path,
    batch: &Batch,
    mut visit: impl FnMut(&mut Report, &Record) -> io::Result<()>,
) -> io::Result<()> {
    let read = match batch.records() {
        Ok(records) => {
            records.iter().process_results(|mut all| all.try_for_each(|one| visit(report, &one)))
        }
        Err(error) => Err(error),
    };
    read.unwrap_or_else(|error| {
        report.fault(path, format_args!("in the batch that ends at {}, {error}", batch.last_offset))
    })
}

pub fn print_batch(
    report: &mut Report,
    path: &Path,
    batch: &Batch,
    position: u64,
) -> io::Result<()> {
    let (out, checksum) = (&mut report.out, batch.verify());
    if batch.magic == Magic::V2 {
        write!(
            out,
            "baseOffset: {} lastOffset: {} count: {} baseSequence: {} lastSequence: {} \
             producerId: {} producerEpoch: {} partitionLeaderEpoch: {} isTransactional: {} \
             isControl: {}",
            batch.base_offset,
            batch.last_offset,
            batch.record_count,
            batch.base_sequence,
            batch.last_sequence(),
            batch.producer_id,
            batch.producer_epoch,
            batch.leader_epoch,
            batch.is_transactional,
            batch.is_control,
        )?;
    } else {
        write!(out, "offset: {}", batch.last_offset)?;
    }
    writeln!(
        out,
        " position: {position} {}: {} size: {} magic: {} compresscodec: {} crc: {} isvalid: {}",
        timestamp_label(batch),
        batch.max_timestamp,
        batch.size,
        batch.magic as u8,
        batch.compression.name().to_ascii_uppercase(),
        batch.crc,
        checksum.is_ok(),
    )?;
    checksum.or_else(|error| report.fault(path, format_args!("at position {position}, {error}")))
}

pub fn print_record(
    report: &mut Report,
    path: &Path,
    batch: &Batch,
    record: &Record,
    detail: Detail,
) -> io::Result<()> {
    let (out, size) =
        (&mut report.out, |field: Option<&[u8]>| field.map_or(-1, |bytes| bytes.len() as i64));
    write!(
        out,
        "| offset: {} {}: {} keysize: {} valuesize: {}",
        record.offset,
        timestamp_label(batch),
        record.timestamp,
        size(record.key),
        size(record.value),
    )?;
    match record.crc {
        // The messages inside a wrapper are given out only if all their checksums hold.
        Some(crc) => {
            write!(out, " crc: {crc} isvalid: {}", crc != batch.crc || batch.verify().is_ok())?
        }
        None => {
            let keys = record.headers.iter().map(|header| String::from_utf8_lossy(header.key));
            write!(
                out,
                " sequence: {} headerKeys: [{}]",
                batch.sequence_at(record.offset),
                keys.format(",")
            )?;
        }
    }
    let contents = contents(batch, record, detail);
    writeln!(out, "{}", contents.as_deref().unwrap_or_default())?;
    contents.map(drop).or_else(|error| {
        report.fault(path, format_args!("offset {} cannot be decoded: {error}", record.offset))
    })
}

fn contents(batch: &BatchHeader, record: &Record, detail: Detail) -> anyhow::Result<String> {
    if batch.is_control {
        let Some(Marker { outcome, coordinator_epoch }) = Marker::parse(record)? else {
            return Ok(" controlType: UNKNOWN".to_owned());
        };
        let outcome = if outcome == Outcome::Commit { "COMMIT" } else { "ABORT" };
        return Ok(format!(" endTxnMarker: {outcome} coordinatorEpoch: {coordinator_epoch}"));
    }
    let (key, payload) = match detail {
        Detail::Batches | Detail::Records => return Ok(String::new()),
        Detail::Text => {
            let fields = [("key", record.key), ("payload", record.value)].into_iter();
            let text = |(name, bytes): (_, Option<_>)| {
                Some(format!(" {name}: {}", String::from_utf8_lossy(bytes?)))
            };
            return Ok(fields.filter_map(text).collect());
        }
        Detail::Offsets => {
            OffsetsRecord::decode(record.key.unwrap_or_default(), record.value)?.dump()
        }
        Detail::Transactions => {
            StateRecord::decode(record.key.unwrap_or_default(), record.value)?.dump()
        }
    };
    Ok(format!(" key: {key} payload: {payload}"))
}

fn timestamp_label(batch: &BatchHeader) -> String {
    match batch.magic {
        Magic::V0 => "NoTimestampType".to_owned(),
        Magic::V1 | Magic::V2 => format!("{:?}", batch.timestamp_type),
    }
}
