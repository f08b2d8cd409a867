//! Prints the batches and records of a `.log` file.

use std::io::{self, Write};
use std::path::Path;
use std::str::FromStr;

use anyhow::Context;
use itertools::Itertools;
use zurau_broker::coordinator::InternalRecord;
use zurau_broker::group::OffsetsRecord;
use zurau_broker::transaction::StateRecord;
use zurau_client::settings::simple_name;
use zurau_storage::inspect::base_offset;
use zurau_wire::record::{Batch, BatchHeader, Magic, Marker, Outcome, Record};

use super::Report;
use super::segment::Segment;
use crate::cli::output::say_error;
use crate::cli::records::console_consumer::exactly;
use crate::cli::records::internal_json::Json;

/// The byte of a batch that holds the flags, and the flag by which a cleaner of Kafka 3.1 or newer
/// says that the first timestamp is when the batch's tombstones may go.
const ATTRIBUTES_POSITION: usize = 22;
const DELETE_HORIZON_FLAG: u8 = 0x40;

/// How much is printed. `Text` and the later levels include the records' contents.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Batches,
    Records,
    Text,
    Offsets,
    Transactions,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub detail: Detail,
    /// For the key and for the value.
    pub decoders: [Decoder; 2],
    pub skips_metadata: bool,
    /// Whether the lines are those of Kafka 3.9. They are for a command that 2.4.1 would refuse, so
    /// that a script written for either gets what it expects.
    pub is_3_9: bool,
}

/// One of Kafka's decoder classes.
#[derive(Clone, Copy)]
pub struct Decoder {
    decode: fn(&[u8]) -> anyhow::Result<String>,
    /// Whether it was named with the package that it has in Kafka 3.9.
    pub is_3_9: bool,
}

impl Default for Decoder {
    fn default() -> Self {
        Self { decode: |bytes| Ok(String::from_utf8_lossy(bytes).into_owned()), is_3_9: false }
    }
}

impl FromStr for Decoder {
    type Err = &'static str;

    fn from_str(class: &str) -> Result<Self, Self::Err> {
        let decode: fn(&[u8]) -> anyhow::Result<String> = match simple_name(class) {
            "StringDecoder" => Self::default().decode,
            "IntegerDecoder" => |bytes| Ok(i32::from_be_bytes(exactly(bytes)?).to_string()),
            "LongDecoder" => |bytes| Ok(i64::from_be_bytes(exactly(bytes)?).to_string()),
            _ => return Err("expected StringDecoder, IntegerDecoder or LongDecoder"),
        };
        Ok(Self { decode, is_3_9: class.starts_with("org.apache.kafka.tools.api.") })
    }
}

pub fn dump(
    report: &mut Report,
    path: &Path,
    layout: Layout,
    max_bytes: Option<u64>,
) -> anyhow::Result<()> {
    let base = base_offset(path)
        .with_context(|| format!("The name of {} is not an offset", path.display()))?;
    let label = if layout.is_3_9 { "Log starting" } else { "Starting" };
    writeln!(report.out, "{label} offset: {base}")?;
    let mut segment = Segment::open(path)?;
    let (mut position, mut previous, mut gaps) = (0, None, Vec::new());
    let mut end = max_bytes.unwrap_or(u64::MAX).min(segment.size);
    while let Some(batch) = segment.batch_at(position)? {
        if position + batch.size as u64 > end {
            // The limit cuts this batch, which is no fault of the file.
            end = position;
            break;
        }
        print_batch(report, path, &batch, position, layout)?;
        if layout.detail > Detail::Batches {
            for_each_record(report, path, &batch, |report, record| {
                let before =
                    previous.replace(record.offset).filter(|before| before.next() != record.offset);
                gaps.extend(before.map(|before| (before, record.offset)));
                print_record(report, path, &batch, record, layout)
            })?;
        }
        position += batch.size as u64;
    }
    if position < end {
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
    layout: Layout,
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
        if layout.is_3_9 {
            match batch.bytes()[ATTRIBUTES_POSITION] & DELETE_HORIZON_FLAG {
                0 => write!(out, " deleteHorizonMs: OptionalLong.empty")?,
                _ => write!(out, " deleteHorizonMs: OptionalLong[{}]", batch.first_timestamp)?,
            }
        }
    } else {
        write!(out, "offset: {}", batch.last_offset)?;
    }
    let codec = batch.compression.name();
    writeln!(
        out,
        " position: {position} {}: {} size: {} magic: {} compresscodec: {} crc: {} isvalid: {}",
        timestamp_label(batch),
        batch.max_timestamp,
        batch.size,
        batch.magic as u8,
        if layout.is_3_9 { codec.to_owned() } else { codec.to_ascii_uppercase() },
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
    layout: Layout,
) -> io::Result<()> {
    let contents = contents(batch, record, layout);
    let text = contents.as_deref().unwrap_or_default();
    if !layout.skips_metadata {
        print_metadata(&mut report.out, batch, record, layout)?;
    } else if text.starts_with(" key:") {
        // Kafka leaves out the bar where there is no key.
        write!(report.out, "|")?;
    }
    writeln!(report.out, "{text}")?;
    contents.map(drop).or_else(|error| {
        report.fault(path, format_args!("offset {} cannot be decoded: {error}", record.offset))
    })
}

fn print_metadata(
    out: &mut impl Write,
    batch: &Batch,
    record: &Record,
    layout: Layout,
) -> io::Result<()> {
    let size = |field: Option<&[u8]>| field.map_or(-1, |bytes| bytes.len() as i64);
    let size_label = if layout.is_3_9 { "Size" } else { "size" };
    write!(
        out,
        "| offset: {} {}: {} key{size_label}: {} value{size_label}: {}",
        record.offset,
        timestamp_label(batch),
        record.timestamp,
        size(record.key),
        size(record.value),
    )?;
    let Some(crc) = record.crc else {
        let keys = record.headers.iter().map(|header| String::from_utf8_lossy(header.key));
        let sequence = batch.sequence_at(record.offset);
        return write!(out, " sequence: {sequence} headerKeys: [{}]", keys.format(","));
    };
    // The messages inside a wrapper are given out only if all their checksums hold.
    let is_valid = crc != batch.crc || batch.verify().is_ok();
    match layout.is_3_9 {
        true => write!(out, " isValid: {is_valid} crc: {crc}}}"),
        false => write!(out, " crc: {crc} isvalid: {is_valid}"),
    }
}

fn contents(batch: &BatchHeader, record: &Record, layout: Layout) -> anyhow::Result<String> {
    if batch.is_control && layout.skips_metadata {
        return Ok(String::new());
    }
    if batch.is_control {
        let Some(Marker { outcome, coordinator_epoch }) = Marker::parse(record)? else {
            return Ok(" controlType: UNKNOWN".to_owned());
        };
        let outcome = if outcome == Outcome::Commit { "COMMIT" } else { "ABORT" };
        return Ok(format!(" endTxnMarker: {outcome} coordinatorEpoch: {coordinator_epoch}"));
    }
    let (key, payload) = match layout.detail {
        Detail::Batches | Detail::Records => return Ok(String::new()),
        Detail::Text => {
            let mut text = String::new();
            let fields = [("key", record.key), ("payload", record.value)];
            for ((name, bytes), decoder) in fields.into_iter().zip(layout.decoders) {
                if let Some(bytes) = bytes {
                    text += &format!(" {name}: {}", (decoder.decode)(bytes)?);
                }
            }
            return Ok(text);
        }
        Detail::Offsets => {
            let decoded = OffsetsRecord::decode(record.key.unwrap_or_default(), record.value)?;
            if layout.is_3_9 {
                Json::of_offsets(&decoded, record, true)?.dump()
            } else {
                decoded.dump()
            }
        }
        Detail::Transactions => {
            let decoded = StateRecord::decode(record.key.unwrap_or_default(), record.value)?;
            let (key, mut payload) = decoded.dump();
            if layout.is_3_9 {
                // Only the list of partitions differs, and a topic's name has none of these signs.
                payload = payload.replace("Set(", "[").replace(')', "]").replace(", ", ",");
            }
            (key, payload)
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
