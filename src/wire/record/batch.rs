//! A view of one batch in borrowed bytes, and the walk from one batch to the next.

use std::borrow::Cow;
use std::ops::Deref;

use super::codec::Framing;
use super::{BatchHeader, Compression, Corrupt, Magic, Records, codec, legacy};
use crate::ids::Offset;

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
