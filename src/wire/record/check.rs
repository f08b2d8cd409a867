//! The leader's check of what a producer sent.
//!
//! A batch in the topic's own format and codec is walked where it lies, and never copied. Anything
//! else is built anew, and so is a batch whose compression not every consumer could read.

use std::cell::RefCell;

use bytes::Bytes;

use super::checked::Stored;
use super::codec::Framing;
use super::{
    Batch, BatchBuilder, BatchHeader, Batches, Checked, Compression, Corrupt, InvalidBatch, Magic,
    NO_TIMESTAMP, Record, TimestampType, codec, legacy, records,
};
use crate::config::{CompressionType, MessageFormat, TopicConfig};
use crate::ids::Offset;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Client {
        produce_version: i16,
    },
    /// May write control batches, and transactional ones without a sequence.
    Coordinator,
}

/// What a topic demands of its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules {
    pub origin: Origin,
    pub magic: Magic,
    /// `None` keeps the producer's codec.
    pub compression: Option<Compression>,
    pub timestamp_type: TimestampType,
    pub max_timestamp_difference_ms: u64,
    pub needs_keys: bool,
    pub max_message_bytes: usize,
    pub segment_bytes: usize,
}

impl Rules {
    pub fn new(topic: &TopicConfig, origin: Origin) -> Self {
        Self {
            origin,
            magic: match topic.message_format {
                MessageFormat::V0 => Magic::V0,
                MessageFormat::V1 => Magic::V1,
                MessageFormat::V2 => Magic::V2,
            },
            compression: match topic.compression_type {
                CompressionType::Producer => None,
                CompressionType::Uncompressed => Some(Compression::None),
                CompressionType::Gzip => Some(Compression::Gzip),
                CompressionType::Snappy => Some(Compression::Snappy),
                CompressionType::Lz4 => Some(Compression::Lz4),
                CompressionType::Zstd => Some(Compression::Zstd),
            },
            timestamp_type: topic.message_timestamp_type,
            max_timestamp_difference_ms: topic.message_timestamp_difference_max_ms.max(0) as u64,
            needs_keys: topic.cleanup_policy.compact,
            max_message_bytes: topic.max_message_bytes,
            segment_bytes: topic.segment_bytes as usize,
        }
    }

    /// Format 2, the producer's codec and timestamps, and no limits.
    pub fn lenient(origin: Origin) -> Self {
        Self {
            origin,
            magic: Magic::V2,
            compression: None,
            timestamp_type: TimestampType::CreateTime,
            max_timestamp_difference_ms: u64::MAX,
            needs_keys: false,
            max_message_bytes: usize::MAX,
            segment_bytes: usize::MAX,
        }
    }

    fn allow_size(&self, size: usize) -> Result<(), InvalidBatch> {
        let limit = self.max_message_bytes;
        if size <= limit { Ok(()) } else { Err(InvalidBatch::TooLarge { size, limit }) }
    }
}

/// Checks the records that a Produce request holds for one partition.
pub fn check(records: Bytes, rules: &Rules, now_ms: i64) -> Result<Checked, InvalidBatch> {
    require(!records.is_empty(), "it is empty")?;
    let first = Batch::parse(&records)?;
    let stands_alone = first.magic == Magic::V2 || first.compression != Compression::None;
    if stands_alone && first.size < records.len() {
        return Err(InvalidBatch::Unsuited("more bytes follow the first batch"));
    }
    check_header(&first, rules)?;

    let compression = match rules.compression {
        Some(compression) if !first.is_control => compression,
        _ => first.compression,
    };
    if compression == Compression::Zstd && rules.magic < Magic::V2 {
        return Err(InvalidBatch::Zstd);
    }
    let mut walk = Walk { rules, now_ms, count: 0, max_timestamp: NO_TIMESTAMP };
    let suits_topic =
        (first.magic, rules.magic, first.compression) == (Magic::V2, Magic::V2, compression);
    let in_place = if suits_topic { walk.in_place(&first, &records)? } else { None };
    let (header, stored) = match in_place {
        Some(kept) => kept,
        None => walk.rebuild(&first, &records, compression)?,
    };
    let checked = Checked::new(header, stored, first.marker()?);

    let (size, limit) = (checked.header().size, rules.segment_bytes);
    if rules.magic == Magic::V2 || compression != Compression::None {
        rules.allow_size(size)?;
    } else {
        Batches::new(checked.slices()[1])
            .try_for_each(|message| rules.allow_size(message?.size))?;
    }
    if size <= limit { Ok(checked) } else { Err(InvalidBatch::LargerThanSegment { size, limit }) }
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), InvalidBatch> {
    if holds { Ok(()) } else { Err(InvalidBatch::Malformed(otherwise)) }
}

/// Whether compressed bytes can be stored as they are.
fn may_keep(framing: Framing) -> Result<bool, InvalidBatch> {
    match framing {
        Framing::Standard => Ok(true),
        Framing::Unusual => Ok(false),
        Framing::Unreadable(what) => Err(InvalidBatch::Unreadable(what)),
    }
}

fn check_header(batch: &Batch, rules: &Rules) -> Result<(), InvalidBatch> {
    if let Origin::Client { produce_version } = rules.origin {
        if produce_version >= 3 && batch.magic < Magic::V2 {
            return Err(InvalidBatch::Unsuited("from v3 on it needs format 2"));
        }
        if produce_version < 7 && batch.compression == Compression::Zstd {
            return Err(InvalidBatch::ZstdTooEarly);
        }
    }
    rules.allow_size(batch.size)?;
    batch.verify()?;
    if batch.magic == Magic::V2 {
        let span = batch.next_offset() - batch.base_offset;
        require(batch.base_offset == Offset(0), "its base offset is not 0")?;
        require(batch.record_count > 0, "it has no records")?;
        require(
            span == i64::from(batch.record_count),
            "its offsets do not match its record count",
        )?;
    }
    if rules.origin != Origin::Coordinator {
        require(!batch.is_control, "clients may not write control records")?;
        require(!batch.has_producer_id() || batch.base_sequence >= 0, "its sequence is negative")?;
    }
    if (batch.has_producer_id() || batch.is_transactional) && rules.magic < Magic::V2 {
        return Err(InvalidBatch::NeedsFormat2);
    }
    require(batch.has_producer_id() || !batch.is_transactional, "a transaction has no producer")?;
    match batch.timestamp_type {
        TimestampType::CreateTime => Ok(()),
        TimestampType::LogAppendTime => Err(InvalidBatch::TimestampType),
    }
}

/// A scratch buffer that has grown past this is given back after use.
const SCRATCH_KEPT_BYTES: usize = 4 << 20;

thread_local! {
    /// Where a compressed batch is unpacked to be walked.
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// The pass over the records, and what it has learnt so far.
struct Walk<'a> {
    rules: &'a Rules,
    now_ms: i64,
    count: i32,
    max_timestamp: i64,
}

impl Walk<'_> {
    #[inline(always)]
    fn visit(&mut self, record: &Record, magic: Magic) -> Result<(), InvalidBatch> {
        let (index, timestamp, now_ms) = (self.count, record.timestamp, self.now_ms);
        if record.offset.0 != i64::from(index) && magic == Magic::V2 {
            return Err(InvalidBatch::OffsetDelta { index });
        }
        if self.rules.needs_keys && record.key.is_none() {
            return Err(InvalidBatch::MissingKey { index });
        }
        let limit_ms = self.rules.max_timestamp_difference_ms;
        if timestamp.abs_diff(now_ms) > limit_ms
            && timestamp != NO_TIMESTAMP
            && self.rules.timestamp_type == TimestampType::CreateTime
        {
            return Err(InvalidBatch::Timestamp { index, timestamp, now_ms, limit_ms });
        }
        self.max_timestamp = self.max_timestamp.max(timestamp);
        self.count += 1;
        Ok(())
    }

    fn visit_all(&mut self, header: &BatchHeader, plain: &[u8]) -> Result<(), InvalidBatch> {
        records::visit_each(header, plain, |record| self.visit(record, Magic::V2))
    }

    /// `header` with the timestamps that the topic is to store.
    fn stamped(&self, header: BatchHeader) -> BatchHeader {
        let timestamp_type = self.rules.timestamp_type;
        let max_timestamp = match timestamp_type {
            TimestampType::CreateTime => self.max_timestamp,
            TimestampType::LogAppendTime => self.now_ms,
        };
        BatchHeader { timestamp_type, max_timestamp, ..header }
    }

    /// `None` if the batch has to be compressed anew. No record has been visited then.
    fn in_place(
        &mut self,
        batch: &Batch,
        source: &Bytes,
    ) -> Result<Option<(BatchHeader, Stored)>, InvalidBatch> {
        let body = source.slice(BatchHeader::SIZE..);
        let visited = match batch.compression {
            Compression::None => Some(self.visit_all(batch, &body)),
            codec => SCRATCH.with_borrow_mut(|plain| {
                let unpacked = codec::decompress(codec, Magic::V2, &body, plain);
                let kept = unpacked.map_err(Into::into).and_then(may_keep);
                let visited = kept.map(|kept| kept.then(|| self.visit_all(batch, plain)));
                plain.clear();
                plain.shrink_to(SCRATCH_KEPT_BYTES);
                visited
            })?,
        };
        let Some(()) = visited.transpose()? else { return Ok(None) };
        let mut header = self.stamped(*batch.header());
        let head = if header == *batch.header() {
            *source.first_chunk().ok_or(Corrupt::Truncated)?
        } else {
            header.seal(&body)
        };
        Ok(Some((header, Stored::Batch { head, body })))
    }

    fn rebuild(
        &mut self,
        first: &Batch,
        source: &[u8],
        compression: Compression,
    ) -> Result<(BatchHeader, Stored), InvalidBatch> {
        let magic = self.rules.magic;
        let template = match (first.magic, magic) {
            (Magic::V2, Magic::V2) => *first.header(),
            _ => BatchHeader::blank(magic),
        };
        let mut builder = BatchBuilder::like(self.stamped(BatchHeader { compression, ..template }));
        let mut payload_serves = true;
        let mut batches = Batches::new(source);
        for batch in &mut batches {
            let batch = batch?;
            if self.count > 0 {
                let alike = (batch.magic, batch.compression) == (first.magic, first.compression);
                require(alike, "its messages differ in format or codec")?;
                check_header(&batch, self.rules)?;
            }
            let (records, framing) = batch.unpack()?;
            payload_serves &= may_keep(framing)? && records.shift() == 0;
            if batch.magic == Magic::V2 {
                // The iterator below takes over-long varints, and headers are copied as they are.
                records::visit_each(&batch, records.plain(), |_| Ok::<_, Corrupt>(()))?;
            }
            for record in &records {
                let (record, offset) = (record?, Offset(self.count.into()));
                self.visit(&record, batch.magic)?;
                if magic < Magic::V2 && record.headers.iter().next().is_some() {
                    return Err(InvalidBatch::NeedsFormat2);
                }
                payload_serves &= record.offset == offset;
                builder.append(&Record { offset, ..record });
            }
        }
        if !batches.rest().is_empty() {
            return Err(Corrupt::Truncated.into());
        }
        let same_wrapping = (first.magic, magic, first.compression)
            == (Magic::V1, Magic::V1, compression)
            && compression != Compression::None;
        if same_wrapping && payload_serves {
            // The offsets inside are relative and count from 0, so only the wrapper needs writing.
            let mut wrapper = Vec::new();
            legacy::write(&mut wrapper, &builder.header, None, Some(first.payload()?));
            return Ok((builder.header, Stored::Messages(wrapper)));
        }
        Ok(Stored::build(builder))
    }
}
