//! A view of one batch in borrowed bytes: its header, which is all that the log needs to index it,
//! the ways in which it can be corrupt, and the control batch that ends a transaction.

use std::borrow::Cow;
use std::ops::Deref;
use std::str::FromStr;

use bytes::{Buf, BufMut, Bytes};

use super::codec::{self, Framing, MAX_DECOMPRESSED_BYTES};
use super::{BatchBuilder, Record, Records, TimestampType, legacy};
use crate::ids::{CoordinatorEpoch, LeaderEpoch, Offset, ProducerEpoch, ProducerId};

/// Records that are borrowed from their batch, unless it is compressed.
type Unpacked<'a> = Records<Cow<'a, [u8]>>;

/// A whole batch of any format. It derefs to its header.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    header: BatchHeader,
    bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Views the batch at the start of `bytes`. Its checksum is left to [`Self::verify`].
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Corrupt> {
        let header = BatchHeader::parse(bytes)?;
        Ok(Self { header, bytes: bytes.get(..header.size).ok_or(Corrupt::Truncated)? })
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Compares the stored checksum with the bytes.
    pub fn verify(&self) -> Result<(), Corrupt> {
        let (stored, computed) = (self.crc, self.checksum_of(self.bytes));
        if stored == computed { Ok(()) } else { Err(Corrupt::Checksum { stored, computed }) }
    }

    /// The records, decompressed if need be: `for record in &batch.records()? { let r = record?; }`
    pub fn records(&self) -> Result<Unpacked<'a>, Corrupt> {
        Ok(self.unpack()?.0)
    }

    /// The records, and how they were compressed.
    pub(super) fn unpack(&self) -> Result<(Unpacked<'a>, Framing), Corrupt> {
        let payload = self.payload()?;
        if self.compression == Compression::None {
            return Ok((Records::new(self.header, Cow::Borrowed(payload))?, Framing::Standard));
        }
        let mut plain = Vec::new();
        let framing = codec::decompress(self.compression, self.magic, payload, &mut plain)?;
        Ok((Records::new(self.header, Cow::Owned(plain))?, framing))
    }

    /// The records as they are stored, compressed or not.
    pub(super) fn payload(&self) -> Result<&'a [u8], Corrupt> {
        match (self.magic, self.compression) {
            (Magic::V2, _) => Ok(&self.bytes[BatchHeader::SIZE..]),
            (_, Compression::None) => Ok(self.bytes),
            (_, Compression::Zstd) => Err(Corrupt::Codec(Compression::Zstd as u8)),
            _ => legacy::record(self)?.value.ok_or(Corrupt::Wrapper),
        }
    }

    /// The base offset. Unlike the header's field, it is exact for a compressed old message too,
    /// which has to be decompressed for it.
    pub fn first_offset(&self) -> Result<Offset, Corrupt> {
        if self.magic == Magic::V2 || self.compression == Compression::None {
            return Ok(self.base_offset);
        }
        Ok(self.records()?.iter().next().ok_or(Corrupt::Wrapper)??.offset)
    }
}

impl Deref for Batch<'_> {
    type Target = BatchHeader;

    fn deref(&self) -> &BatchHeader {
        &self.header
    }
}

/// The whole batches in a range of bytes. A partial batch at the end, with which a Fetch answer
/// may end, is no error: it stays in [`Self::rest`]. Nothing follows an error.
#[derive(Clone, Debug)]
pub struct Batches<'a> {
    rest: &'a [u8],
    failed: bool,
}

impl<'a> Batches<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, failed: false }
    }

    /// The bytes after the last batch that was returned.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for Batches<'a> {
    type Item = Result<Batch<'a>, Corrupt>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        match Batch::parse(self.rest) {
            Ok(batch) => {
                self.rest = &self.rest[batch.size..];
                Some(Ok(batch))
            }
            Err(Corrupt::Truncated) => None,
            Err(error) => (!std::mem::replace(&mut self.failed, true)).then_some(Err(error)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Corrupt {
    #[error("the bytes end in the middle of a batch")]
    Truncated,
    #[error("the batch claims a size of {0} bytes, which is less than its header")]
    Size(i32),
    #[error("the batch has the unknown magic byte {0}")]
    Magic(u8),
    #[error("the batch names the unknown compression codec {0}")]
    Codec(u8),
    #[error("the batch's offsets are out of range")]
    Offsets,
    #[error("the stored checksum is {stored}, but the bytes give {computed}")]
    Checksum { stored: u32, computed: u32 },
    #[error("the records are not valid {} data: {reason}", codec.name())]
    Decompression { codec: Compression, reason: String },
    #[error("the records decompress to more than {MAX_DECOMPRESSED_BYTES} bytes")]
    DecompressedSize,
    #[error("a record has an over-long varint, or fields that do not fit its length")]
    Record,
    #[error("the batch does not hold the number of records that it claims")]
    Count,
    #[error("a compressed message must wrap plain messages of its own format")]
    Wrapper,
    #[error("the control record is too short")]
    Marker,
}

/// The numbers are the control record's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Abort = 0,
    Commit = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub outcome: Outcome,
    pub coordinator_epoch: CoordinatorEpoch,
}

const VERSION: i16 = 0;

impl Marker {
    /// The control batch that ends this producer's transaction.
    pub fn batch(self, producer: ProducerId, epoch: ProducerEpoch, now_ms: i64) -> Bytes {
        let (mut key, mut value) = (Vec::new(), Vec::new());
        key.put_i16(VERSION);
        key.put_i16(self.outcome as i16);
        value.put_i16(VERSION);
        value.put_i32(self.coordinator_epoch.0);
        let mut batch =
            BatchBuilder::new(Compression::None).producer(producer, epoch, -1).transactional();
        batch.header.is_control = true;
        batch.push(now_ms, Some(&key), Some(&value));
        batch.finish()
    }

    /// Reads a record of a control batch. `None` is a type of control record that we do not know.
    pub fn parse(record: &Record) -> Result<Option<Self>, Corrupt> {
        let outcome = match after_version(record.key).try_get_i16().map_err(|_| Corrupt::Marker)? {
            0 => Outcome::Abort,
            1 => Outcome::Commit,
            _ => return Ok(None),
        };
        let epoch = after_version(record.value).try_get_i32().map_err(|_| Corrupt::Marker)?;
        Ok(Some(Self { outcome, coordinator_epoch: CoordinatorEpoch(epoch) }))
    }
}

/// Later versions may only add fields, so the version itself is of no interest.
fn after_version(field: Option<&[u8]>) -> &[u8] {
    field.and_then(|bytes| bytes.get(2..)).unwrap_or_default()
}

impl Batch<'_> {
    /// The marker in a control batch. `None` for data, and for a batch that the cleaner emptied.
    pub fn marker(&self) -> Result<Option<Marker>, Corrupt> {
        if !self.is_control {
            return Ok(None);
        }
        self.records()?.iter().next().map_or(Ok(None), |record| Marker::parse(&record?))
    }
}

/// The timestamp of a record that has none, as all in format 0.
pub const NO_TIMESTAMP: i64 = -1;

/// The version of the record format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Magic {
    V0 = 0,
    /// Adds timestamps (Kafka 0.10).
    V1 = 1,
    /// Adds batches, headers, idempotence and transactions (Kafka 0.11).
    V2 = 2,
}

impl Magic {
    pub(super) fn from_byte(byte: u8) -> Option<Self> {
        [Self::V0, Self::V1, Self::V2].get(usize::from(byte)).copied()
    }

    /// The newest format that the sender of this version of Fetch can read.
    pub fn for_fetch(version: i16) -> Self {
        match version {
            ..=1 => Self::V0,
            2..=3 => Self::V1,
            _ => Self::V2,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Compression {
    /// In the order of their numbers.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Gzip => "gzip",
            Self::Snappy => "snappy",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        }
    }
}

impl FromStr for Compression {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|codec| codec.name() == name);
        known.ok_or("expected none, gzip, snappy, lz4 or zstd")
    }
}

/// The size of the offset and length fields, which a batch's length does not include.
pub(super) const LOG_OVERHEAD: usize = 12;
const MAGIC_POSITION: usize = 16;
/// The position from which the checksum is computed. The offset and the leader epoch lie before it,
/// so a leader can set them without computing it again.
const CHECKED_FROM: usize = 21;

const CODEC_BITS: u8 = 0x07;
const LOG_APPEND_TIME_BIT: u8 = 0x08;
const TRANSACTIONAL_BIT: u8 = 0x10;
const CONTROL_BIT: u8 = 0x20;

/// A batch's header. A field that formats 0 and 1 lack is -1 or false there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    /// An old message stores only its last offset, which then stands here too. For the first
    /// offset inside a compressed one, see [`super::Batch::first_offset`].
    pub base_offset: Offset,
    pub last_offset: Offset,
    /// The size of the whole batch, header included.
    pub size: usize,
    pub leader_epoch: LeaderEpoch,
    pub magic: Magic,
    pub crc: u32,
    pub compression: Compression,
    /// Under `LogAppendTime` the maximum timestamp stands for every record.
    pub timestamp_type: TimestampType,
    pub is_transactional: bool,
    pub is_control: bool,
    pub first_timestamp: i64,
    pub max_timestamp: i64,
    pub producer_id: ProducerId,
    pub producer_epoch: ProducerEpoch,
    pub base_sequence: i32,
    /// Less than the offsets suggest once compacted. An old message counts as one.
    pub record_count: i32,
}

impl BatchHeader {
    /// The size of format 2's header, and enough bytes to parse any other.
    pub const SIZE: usize = 61;

    /// The header of an empty, plain batch at offset 0.
    pub(super) fn blank(magic: Magic) -> Self {
        Self {
            base_offset: Offset(0),
            last_offset: Offset::NONE,
            size: 0,
            leader_epoch: LeaderEpoch::NONE,
            magic,
            crc: 0,
            compression: Compression::None,
            timestamp_type: TimestampType::CreateTime,
            is_transactional: false,
            is_control: false,
            first_timestamp: NO_TIMESTAMP,
            max_timestamp: NO_TIMESTAMP,
            producer_id: ProducerId::NONE,
            producer_epoch: ProducerEpoch::NONE,
            base_sequence: -1,
            record_count: 0,
        }
    }

    /// A whole batch without records or timestamps, which stands for offsets whose records are
    /// lost.
    pub fn placeholder(first: Offset, last: Offset, epoch: LeaderEpoch) -> [u8; Self::SIZE] {
        let blank = Self::blank(Magic::V2);
        Self { base_offset: first, last_offset: last, leader_epoch: epoch, ..blank }.seal(&[])
    }

    pub fn is_placeholder(&self) -> bool {
        self.record_count == 0 && self.max_timestamp == NO_TIMESTAMP && !self.has_producer_id()
    }

    /// Parses the header at the start of `bytes`. The rest of the batch need not be there.
    #[inline]
    pub fn parse(mut bytes: &[u8]) -> Result<Self, Corrupt> {
        let magic = *bytes.get(MAGIC_POSITION).ok_or(Corrupt::Truncated)?;
        let magic = Magic::from_byte(magic).ok_or(Corrupt::Magic(magic))?;
        let (header_size, least_size) = match magic {
            Magic::V0 => (18, 26),
            Magic::V1 => (26, 34),
            Magic::V2 => (Self::SIZE, Self::SIZE),
        };
        let available = bytes.len();
        let mut header = Self::blank(magic);
        header.base_offset = Offset(bytes.get_i64());
        let length = bytes.get_i32();
        header.size = usize::try_from(length).unwrap_or(0) + LOG_OVERHEAD;
        if header.size < least_size {
            return Err(Corrupt::Size(length));
        }
        if available < header_size {
            return Err(Corrupt::Truncated);
        }
        match magic {
            Magic::V2 => header.read_batch_fields(bytes)?,
            Magic::V0 | Magic::V1 => header.read_message_fields(bytes)?,
        }
        Ok(header)
    }

    fn read_batch_fields(&mut self, mut bytes: &[u8]) -> Result<(), Corrupt> {
        self.leader_epoch = LeaderEpoch(bytes.get_i32());
        bytes.advance(1);
        self.crc = bytes.get_u32();
        self.read_attributes(bytes.get_u16() as u8)?;
        let last_offset = self.base_offset.0.checked_add(bytes.get_i32().into());
        self.last_offset = Offset(last_offset.ok_or(Corrupt::Offsets)?);
        self.first_timestamp = bytes.get_i64();
        self.max_timestamp = bytes.get_i64();
        self.producer_id = ProducerId(bytes.get_i64());
        self.producer_epoch = ProducerEpoch(bytes.get_i16());
        self.base_sequence = bytes.get_i32();
        self.record_count = bytes.get_i32();
        Ok(())
    }

    fn read_message_fields(&mut self, mut bytes: &[u8]) -> Result<(), Corrupt> {
        self.crc = bytes.get_u32();
        bytes.advance(1);
        self.read_attributes(bytes.get_u8())?;
        if self.magic == Magic::V1 {
            self.max_timestamp = bytes.get_i64();
            self.first_timestamp = self.max_timestamp;
        }
        self.last_offset = self.base_offset;
        self.record_count = 1;
        Ok(())
    }

    fn read_attributes(&mut self, bits: u8) -> Result<(), Corrupt> {
        let codec = bits & CODEC_BITS;
        self.compression =
            *Compression::ALL.get(usize::from(codec)).ok_or(Corrupt::Codec(codec))?;
        if self.magic >= Magic::V1 && bits & LOG_APPEND_TIME_BIT != 0 {
            self.timestamp_type = TimestampType::LogAppendTime;
        }
        self.is_transactional = self.magic == Magic::V2 && bits & TRANSACTIONAL_BIT != 0;
        self.is_control = self.magic == Magic::V2 && bits & CONTROL_BIT != 0;
        Ok(())
    }

    pub(super) fn attributes(&self) -> u8 {
        let bit = |set: bool, bit: u8| if set { bit } else { 0 };
        let append_time = self.timestamp_type == TimestampType::LogAppendTime;
        self.compression as u8
            | bit(append_time && self.magic >= Magic::V1, LOG_APPEND_TIME_BIT)
            | bit(self.is_transactional, TRANSACTIONAL_BIT)
            | bit(self.is_control, CONTROL_BIT)
    }

    /// The header in format 2.
    pub(super) fn encode(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        let mut out = &mut bytes[..];
        out.put_i64(self.base_offset.0);
        out.put_i32((self.size - LOG_OVERHEAD) as i32);
        out.put_i32(self.leader_epoch.0);
        out.put_u8(Magic::V2 as u8);
        out.put_u32(self.crc);
        out.put_u16(self.attributes().into());
        out.put_i32((self.last_offset - self.base_offset) as i32);
        out.put_i64(self.first_timestamp);
        out.put_i64(self.max_timestamp);
        out.put_i64(self.producer_id.0);
        out.put_i16(self.producer_epoch.0);
        out.put_i32(self.base_sequence);
        out.put_i32(self.record_count);
        bytes
    }

    /// Sets the size and the checksum for `body`, and gives the header in format 2.
    pub(super) fn seal(&mut self, body: &[u8]) -> [u8; Self::SIZE] {
        self.size = Self::SIZE + body.len();
        self.crc = crc32c::crc32c_append(crc32c::crc32c(&self.encode()[CHECKED_FROM..]), body);
        self.encode()
    }

    /// The checksum that the whole batch `bytes`, which has this header, should carry.
    pub(super) fn checksum_of(&self, bytes: &[u8]) -> u32 {
        match self.magic {
            Magic::V2 => crc32c::crc32c(&bytes[CHECKED_FROM..]),
            Magic::V0 | Magic::V1 => crc32fast::hash(&bytes[MAGIC_POSITION..]),
        }
    }

    /// Whether `bytes`, which begin with this header, are a write that was cut short. If only the
    /// length is wrong, their checksum fits.
    pub fn is_unfinished(&self, bytes: &[u8]) -> bool {
        bytes.len() < self.size && self.checksum_of(bytes) != self.crc
    }

    pub fn next_offset(&self) -> Offset {
        self.last_offset.next()
    }

    pub fn has_producer_id(&self) -> bool {
        self.producer_id.0 >= 0
    }

    /// The sequence number of the record at `offset`, or -1 if the batch has none.
    pub fn sequence_at(&self, offset: Offset) -> i32 {
        match self.base_sequence {
            ..0 => -1,
            base => sequence_after(base, (offset - self.base_offset) as i32),
        }
    }

    pub fn last_sequence(&self) -> i32 {
        self.sequence_at(self.last_offset)
    }
}

/// Sequence numbers wrap from `i32::MAX` to 0.
pub fn sequence_after(sequence: i32, records: i32) -> i32 {
    sequence.wrapping_add(records) & i32::MAX
}
