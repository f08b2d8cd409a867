//! A view of one batch in borrowed bytes, the ways in which it can be corrupt, and the control
//! batch that ends a transaction.

use std::borrow::Cow;
use std::ops::Deref;

use bytes::{Buf, BufMut, Bytes};

use super::codec::{self, Framing, MAX_DECOMPRESSED_BYTES};
use super::{BatchBuilder, BatchHeader, Compression, Magic, Record, Records, legacy};
use crate::ids::{CoordinatorEpoch, Offset, ProducerEpoch, ProducerId};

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
