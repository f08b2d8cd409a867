//! The records inside a batch, read in place.

use std::borrow::Cow;

use bytes::Bytes;

use super::varint::{INT, LONG};
use super::{BatchHeader, Compression, Corrupt, Magic, TimestampType, legacy, varint};
use crate::ids::Offset;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset: Offset,
    /// Under `LogAppendTime`, this is the timestamp of the batch.
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    /// `None` makes the record a tombstone.
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
    /// Only in formats 0 and 1 has a record a checksum of its own.
    pub crc: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
}

/// A record's headers, in order. Keys may repeat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Headers<'a> {
    pub(super) count: usize,
    pub(super) bytes: &'a [u8],
}

impl<'a> Headers<'a> {
    pub fn iter(&self) -> impl Iterator<Item = Header<'a>> + use<'a> {
        let mut bytes = self.bytes;
        std::iter::from_fn(move || read_header::<LONG>(&mut bytes))
    }
}

#[inline]
fn read_header<'a, const BITS: u32>(bytes: &mut &'a [u8]) -> Option<Header<'a>> {
    let key = varint::read_bytes::<BITS>(bytes)??;
    Some(Header { key, value: varint::read_bytes::<BITS>(bytes)? })
}

/// Reads one record of format 2, whose fields must fill its length exactly. `BITS` is the most
/// that a length, a count or the offset may have.
#[inline(always)]
fn read_record<'a, const BITS: u32>(
    bytes: &mut &'a [u8],
    batch: &BatchHeader,
) -> Option<Record<'a>> {
    let (_attributes, mut fields) = varint::read_bytes::<BITS>(bytes)??.split_first()?;
    let timestamp = batch.first_timestamp.wrapping_add(varint::read::<LONG>(&mut fields)?);
    let offset = Offset(batch.base_offset.0.wrapping_add(varint::read::<BITS>(&mut fields)?));
    let key = varint::read_bytes::<BITS>(&mut fields)?;
    let value = varint::read_bytes::<BITS>(&mut fields)?;
    let headers = if fields == [0] { Headers::default() } else { read_headers::<BITS>(fields)? };
    Some(Record { offset, timestamp, key, value, headers, crc: None })
}

#[inline(always)]
fn read_headers<const BITS: u32>(mut bytes: &[u8]) -> Option<Headers<'_>> {
    let count = usize::try_from(varint::read::<BITS>(&mut bytes)?).ok()?;
    let headers = Headers { count, bytes };
    for _ in 0..count {
        read_header::<BITS>(&mut bytes)?;
    }
    bytes.is_empty().then_some(headers)
}

/// Does what [`Iter`] does for a batch of format 2, in a loop that stays in registers: every
/// produced record passes through here. It takes only the varints that Kafka's consumer takes.
#[inline(always)]
pub(super) fn visit_each<E: From<Corrupt>>(
    batch: &BatchHeader,
    mut plain: &[u8],
    mut visit: impl FnMut(&Record) -> Result<(), E>,
) -> Result<(), E> {
    for _ in 0..batch.record_count {
        if plain.is_empty() {
            return Err(Corrupt::Count.into());
        }
        let Some(record) = read_record::<INT>(&mut plain, batch) else {
            return Err(Corrupt::Record.into());
        };
        visit(&record)?;
    }
    if plain.is_empty() { Ok(()) } else { Err(Corrupt::Count.into()) }
}

/// The uncompressed records of one batch, held in a `B`.
#[derive(Clone, Debug)]
pub struct Records<B> {
    header: BatchHeader,
    plain: B,
    /// Turns the relative offsets inside a compressed message of format 1 into absolute ones.
    shift: i64,
}

impl<B: AsRef<[u8]>> Records<B> {
    pub(super) fn new(header: BatchHeader, plain: B) -> Result<Self, Corrupt> {
        let wrapped = header.magic < Magic::V2 && header.compression != Compression::None;
        let shift = if wrapped { legacy::check_wrapped(&header, plain.as_ref())? } else { 0 };
        Ok(Self { header, plain, shift })
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    pub(super) fn plain(&self) -> &[u8] {
        self.plain.as_ref()
    }

    pub(super) fn shift(&self) -> i64 {
        self.shift
    }

    #[inline]
    pub fn iter(&self) -> Iter<'_> {
        let (header, rest) = (&self.header, self.plain.as_ref());
        Iter { header, rest, shift: self.shift, expected: header.record_count }
    }
}

impl Records<Cow<'_, [u8]>> {
    /// Ends the borrow without a copy. The batch must lie in `source`.
    pub fn share(self, source: &Bytes) -> Records<Bytes> {
        let plain = match self.plain {
            Cow::Borrowed(plain) => source.slice_ref(plain),
            Cow::Owned(plain) => plain.into(),
        };
        Records { header: self.header, plain, shift: self.shift }
    }
}

impl<'a, B: AsRef<[u8]>> IntoIterator for &'a Records<B> {
    type Item = Result<Record<'a>, Corrupt>;
    type IntoIter = Iter<'a>;

    fn into_iter(self) -> Iter<'a> {
        self.iter()
    }
}

/// Yields nothing after an error.
#[derive(Clone, Debug)]
pub struct Iter<'a> {
    header: &'a BatchHeader,
    rest: &'a [u8],
    shift: i64,
    /// How many more records format 2's header promises.
    expected: i32,
}

impl<'a> Iter<'a> {
    #[inline(always)]
    fn read(&mut self) -> Result<Option<Record<'a>>, Corrupt> {
        if self.header.magic < Magic::V2 {
            return legacy::read(&mut self.rest, self.shift);
        }
        match (self.expected, self.rest) {
            (0, []) => Ok(None),
            (..=0, _) | (_, []) => Err(Corrupt::Count),
            _ => {
                self.expected -= 1;
                match read_record::<LONG>(&mut self.rest, self.header) {
                    Some(record) => Ok(Some(record)),
                    None => Err(Corrupt::Record),
                }
            }
        }
    }
}

impl<'a> Iterator for Iter<'a> {
    type Item = Result<Record<'a>, Corrupt>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        match self.read() {
            Ok(None) => None,
            Ok(Some(mut record)) => {
                if self.header.timestamp_type == TimestampType::LogAppendTime {
                    record.timestamp = self.header.max_timestamp;
                }
                Some(Ok(record))
            }
            Err(error) => {
                (self.rest, self.expected) = (&[], 0);
                Some(Err(error))
            }
        }
    }
}
