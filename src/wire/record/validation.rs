//! The leader's validation of what a producer sent, as in Kafka's `LogValidator`.
//!
//! A batch in the topic's own format and codec is checked in place, and never copied. Any other is
//! rebuilt, and so is a batch whose compression not every consumer could read.

use std::cell::RefCell;

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError;

use super::codec::{self, Framing};
use super::{
    Batch, BatchBuilder, BatchHeader, Batches, Compression, Corrupt, Magic, Marker, NO_TIMESTAMP,
    Record, TimestampType, legacy, records,
};
use crate::config::{MessageFormat, TopicConfig};
use crate::ids::{LeaderEpoch, Offset};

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
    pub max_timestamp_before_ms: u64,
    pub max_timestamp_after_ms: u64,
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
            compression: topic.compression_type,
            timestamp_type: topic.message_timestamp_type,
            max_timestamp_before_ms: topic.message_timestamp_before_max_ms.max(0) as u64,
            max_timestamp_after_ms: topic.message_timestamp_after_max_ms.max(0) as u64,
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
            max_timestamp_before_ms: u64::MAX,
            max_timestamp_after_ms: u64::MAX,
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
    let mut validator = Validator { rules, now_ms, count: 0, max_timestamp: NO_TIMESTAMP };
    let suits_topic =
        (first.magic, rules.magic, first.compression) == (Magic::V2, Magic::V2, compression);
    let in_place = if suits_topic { validator.in_place(&first, &records)? } else { None };
    let (header, stored) = match in_place {
        Some(kept) => kept,
        None => validator.rebuild(&first, &records, compression)?,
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
struct Validator<'a> {
    rules: &'a Rules,
    now_ms: i64,
    count: i32,
    max_timestamp: i64,
}

impl Validator<'_> {
    #[inline(always)]
    fn visit(&mut self, record: &Record, magic: Magic) -> Result<(), InvalidBatch> {
        let (index, timestamp, now_ms) = (self.count, record.timestamp, self.now_ms);
        if record.offset.0 != i64::from(index) && magic == Magic::V2 {
            return Err(InvalidBatch::OffsetDelta { index });
        }
        if self.rules.needs_keys && record.key.is_none() {
            return Err(InvalidBatch::MissingKey { index });
        }
        let Rules { max_timestamp_before_ms: before, max_timestamp_after_ms: after, .. } =
            *self.rules;
        let limit_ms = if timestamp < now_ms { before } else { after };
        if timestamp.abs_diff(now_ms) > limit_ms
            && timestamp != NO_TIMESTAMP
            && self.rules.timestamp_type == TimestampType::CreateTime
        {
            let limit = match timestamp < now_ms {
                _ if before == after => "difference",
                true => "before",
                false => "after",
            };
            return Err(InvalidBatch::Timestamp { index, timestamp, now_ms, limit, limit_ms });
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
        let mut can_reuse_payload = true;
        let mut batches = Batches::new(source);
        for batch in &mut batches {
            let batch = batch?;
            if self.count > 0 {
                let alike = (batch.magic, batch.compression) == (first.magic, first.compression);
                require(alike, "its messages differ in format or codec")?;
                check_header(&batch, self.rules)?;
            }
            let (records, framing) = batch.unpack()?;
            can_reuse_payload &= may_keep(framing)? && records.shift() == 0;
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
                can_reuse_payload &= record.offset == offset;
                builder.append(&Record { offset, ..record });
            }
        }
        if !batches.rest().is_empty() {
            return Err(Corrupt::Truncated.into());
        }
        let same_wrapping = (first.magic, magic, first.compression)
            == (Magic::V1, Magic::V1, compression)
            && compression != Compression::None;
        if same_wrapping && can_reuse_payload {
            // The offsets inside are relative and count from 0, so only the wrapper needs writing.
            let mut wrapper = Vec::new();
            legacy::write(&mut wrapper, &builder.header, None, Some(first.payload()?));
            return Ok((builder.header, Stored::Messages(wrapper)));
        }
        Ok(Stored::build(builder))
    }
}

/// Records that have passed [`check`], and lack only their offsets and leader epoch. The log calls
/// [`Self::assign`] and writes [`Self::slices`].
#[derive(Clone, Debug)]
pub struct Checked {
    header: BatchHeader,
    marker: Option<Marker>,
    stored: Stored,
    /// If this is set, the log takes the batch only while the guard holds.
    pub guard: Option<TransactionGuard>,
}

/// Where a log stood before a producer's transaction was verified. It holds until that producer
/// gets a marker, which may have ended the transaction, or the log gets a new leader epoch, before
/// which a truncation may have removed such a marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransactionGuard {
    pub leader_epoch: LeaderEpoch,
    pub last_marker: Offset,
}

#[derive(Clone, Debug)]
pub(super) enum Stored {
    /// The header is kept apart, so that it can be patched while the body stays in the request.
    Batch { head: [u8; BatchHeader::SIZE], body: Bytes },
    /// Messages of format 0 or 1 whose offsets can be changed without recompressing: a set of
    /// uncompressed ones, or a compressed wrapper of format 1.
    Messages(Vec<u8>),
    /// A wrapper of format 0 holds absolute offsets, so it is compressed anew when they change.
    Wrapper { plain: Box<BatchBuilder>, bytes: Vec<u8> },
}

impl Stored {
    /// Returns the header of all that was built, too.
    pub(super) fn build(builder: BatchBuilder) -> (BatchHeader, Self) {
        let mut header = builder.header;
        let stored = match (header.magic, header.compression) {
            (Magic::V2, _) => {
                let body = builder.finish().slice(BatchHeader::SIZE..);
                Self::Batch { head: header.seal(&body), body }
            }
            (Magic::V1, _) | (_, Compression::None) => Self::Messages(builder.into_vec()),
            _ => Self::Wrapper { plain: Box::new(builder.clone()), bytes: builder.into_vec() },
        };
        (header, stored)
    }
}

impl Checked {
    pub(super) fn new(header: BatchHeader, stored: Stored, marker: Option<Marker>) -> Self {
        let mut checked = Self { header, marker, stored, guard: None };
        checked.measure();
        checked
    }

    /// Describes the whole append as one batch, even when it is a set of old messages: its first
    /// and last offset, size, count, maximum timestamp and producer.
    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// The time that a Produce answer reports, if the topic stamps records itself.
    pub fn log_append_time(&self) -> Option<i64> {
        let stamped = self.header.timestamp_type == TimestampType::LogAppendTime;
        stamped.then_some(self.header.max_timestamp)
    }

    /// Present if this is a control batch that ends a transaction.
    pub fn marker(&self) -> Option<Marker> {
        self.marker
    }

    /// Sets the first offset and the leader epoch. May be repeated. The size can change, though
    /// only for compressed messages of format 0.
    pub fn assign(&mut self, base_offset: Offset, leader_epoch: LeaderEpoch) {
        let header = &mut self.header;
        header.last_offset = base_offset + (header.last_offset - header.base_offset);
        header.base_offset = base_offset;
        match &mut self.stored {
            Stored::Batch { head, .. } => {
                header.leader_epoch = leader_epoch;
                (&mut head[..]).put_i64(base_offset.0);
                (&mut head[12..]).put_i32(leader_epoch.0);
            }
            Stored::Messages(set) if header.compression == Compression::None => {
                legacy::renumber(set, base_offset);
            }
            Stored::Messages(wrapper) => legacy::renumber(wrapper, header.last_offset),
            Stored::Wrapper { plain, bytes } => {
                plain.renumber(base_offset);
                *bytes = plain.clone().into_vec();
                self.measure();
            }
        }
    }

    /// The bytes to write, one slice after the other. Either may be empty.
    pub fn slices(&self) -> [&[u8]; 2] {
        match &self.stored {
            Stored::Batch { head, body } => [head, body],
            Stored::Messages(bytes) | Stored::Wrapper { bytes, .. } => [&[], bytes],
        }
    }

    fn measure(&mut self) {
        self.header.size = self.slices().iter().map(|slice| slice.len()).sum();
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidBatch {
    #[error("The batch is corrupt: {0}.")]
    Corrupt(#[from] Corrupt),
    #[error("The batch is invalid: {0}.")]
    Malformed(&'static str),
    #[error("Kafka's consumers cannot read {0}.")]
    Unreadable(&'static str),
    #[error("The records do not suit this version of Produce: {0}.")]
    Unsuited(&'static str),
    #[error("The batch has {size} bytes, and max.message.bytes allows {limit}.")]
    TooLarge { size: usize, limit: usize },
    #[error("The records have {size} bytes, and segment.bytes allows {limit}.")]
    LargerThanSegment { size: usize, limit: usize },
    #[error("zstd needs Produce v7 or later.")]
    ZstdTooEarly,
    #[error("zstd needs a message.format.version of 0.11.0 or later.")]
    Zstd,
    #[error("Headers, idempotence and transactions need message.format.version 0.11.0 or later.")]
    NeedsFormat2,
    #[error("Record {index} of the batch does not have the next offset.")]
    OffsetDelta { index: i32 },
    #[error("Compacted topic cannot accept message without key.")]
    MissingKey { index: i32 },
    #[error(
        "Timestamp {timestamp} is out of range: message.timestamp.{limit}.max.ms allows it to \
         differ from {now_ms} by {limit_ms} ms."
    )]
    Timestamp { index: i32, timestamp: i64, now_ms: i64, limit: &'static str, limit_ms: u64 },
    #[error("Producer should not set timestamp type to LogAppendTime.")]
    TimestampType,
}

impl InvalidBatch {
    pub fn code(&self) -> ResponseError {
        use Corrupt::{Checksum, DecompressedSize, Magic, Size};
        match self {
            // Clients retry this code, so it is only for what may have been damaged on the way.
            Self::Corrupt(Checksum { .. } | Magic(_) | Size(_)) => ResponseError::CorruptMessage,
            Self::Corrupt(DecompressedSize) | Self::TooLarge { .. } => {
                ResponseError::MessageTooLarge
            }
            Self::Corrupt(_)
            | Self::Malformed(_)
            | Self::Unreadable(_)
            | Self::Unsuited(_)
            | Self::OffsetDelta { .. }
            | Self::MissingKey { .. } => ResponseError::InvalidRecord,
            Self::LargerThanSegment { .. } => ResponseError::RecordListTooLarge,
            Self::Zstd | Self::ZstdTooEarly => ResponseError::UnsupportedCompressionType,
            Self::NeedsFormat2 => ResponseError::UnsupportedForMessageFormat,
            Self::Timestamp { .. } | Self::TimestampType => ResponseError::InvalidTimestamp,
        }
    }

    /// Whether Kafka gives the log start offset with this refusal.
    pub fn includes_log_start_offset(&self) -> bool {
        use ResponseError::{CorruptMessage, MessageTooLarge, RecordListTooLarge};
        !matches!(self, Self::Unsuited(_) | Self::ZstdTooEarly)
            && !matches!(self.code(), CorruptMessage | MessageTooLarge | RecordListTooLarge)
    }

    /// Every record at fault, for Produce v8's `record_errors`. A client tells its application that
    /// the others were refused only for being in this batch. The arguments are those of [`check`],
    /// which stops at the first fault.
    pub fn record_indices(&self, records: &[u8], rules: &Rules, now_ms: i64) -> Vec<i32> {
        /// No uncompressed record is smaller. Bounds the answer to a batch that compresses well.
        const LEAST_RECORD_BYTES: usize = 7;

        let Some(first) = self.record_index() else { return Vec::new() };
        let mut indices = vec![first];
        if let Ok(batch) = Batch::parse(records)
            && let Ok((unpacked, _)) = batch.unpack()
        {
            let is_at_fault = |&(count, ref record): &(i32, Record)| {
                let mut validator = Validator { rules, now_ms, count, max_timestamp: NO_TIMESTAMP };
                count > first && validator.visit(record, batch.magic).is_err()
            };
            let later = (0..).zip(unpacked.iter().map_while(Result::ok)).filter(is_at_fault);
            indices.extend(later.map(|(index, _)| index).take(records.len() / LEAST_RECORD_BYTES));
        }
        indices
    }

    /// The first record at fault.
    pub(super) fn record_index(&self) -> Option<i32> {
        match *self {
            Self::OffsetDelta { index }
            | Self::MissingKey { index }
            | Self::Timestamp { index, .. } => Some(index),
            Self::TimestampType => Some(0),
            _ => None,
        }
    }
}
