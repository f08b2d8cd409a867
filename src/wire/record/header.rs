//! The fixed fields at the start of a batch, which are all that the log needs to index it: its
//! format, codec, offsets, timestamps and producer.

use std::str::FromStr;

use bytes::{Buf, BufMut};

use super::{Corrupt, TimestampType};
use crate::ids::{LeaderEpoch, Offset, ProducerEpoch, ProducerId};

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
