//! The entries of the three index files, in Kafka's bytes.

use bytes::{Buf, BufMut};
use zurau_wire::ids::{Offset, ProducerId};

use super::names::FileKind;

/// A fixed-size entry. Within a file, entries rise by [`Entry::offset`].
pub trait Entry: Copy {
    const KIND: FileKind;
    const SIZE: usize;

    /// Reads [`Entry::SIZE`] bytes from the index of the segment that starts at `base`.
    fn decode(bytes: &[u8], base: Offset) -> Self;
    fn encode(&self, base: Offset, out: &mut Vec<u8>);
    fn offset(&self) -> Offset;
}

/// The batch that ends with `offset` starts at `position`, or soon after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffsetEntry {
    pub offset: Offset,
    pub position: u32,
}

impl Entry for OffsetEntry {
    const KIND: FileKind = FileKind::OffsetIndex;
    const SIZE: usize = 8;

    fn decode(mut bytes: &[u8], base: Offset) -> Self {
        Self { offset: base + i64::from(bytes.get_u32()), position: bytes.get_u32() }
    }

    fn encode(&self, base: Offset, out: &mut Vec<u8>) {
        out.put_u32((self.offset - base) as u32);
        out.put_u32(self.position);
    }

    fn offset(&self) -> Offset {
        self.offset
    }
}

/// No record of the segment up to `offset` is later than `timestamp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeEntry {
    pub timestamp: i64,
    pub offset: Offset,
}

impl Entry for TimeEntry {
    const KIND: FileKind = FileKind::TimeIndex;
    const SIZE: usize = 12;

    fn decode(mut bytes: &[u8], base: Offset) -> Self {
        Self { timestamp: bytes.get_i64(), offset: base + i64::from(bytes.get_u32()) }
    }

    fn encode(&self, base: Offset, out: &mut Vec<u8>) {
        out.put_i64(self.timestamp);
        out.put_u32((self.offset - base) as u32);
    }

    fn offset(&self) -> Offset {
        self.offset
    }
}

/// Kept in the index of the segment that holds the transaction's marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer_id: ProducerId,
    pub first_offset: Offset,
    /// The offset of the marker.
    pub last_offset: Offset,
    /// Every transaction that began before this offset had ended by then.
    pub last_stable_offset: Offset,
}

impl AbortedTransaction {
    pub const VERSION: i16 = 0;
}

impl Entry for AbortedTransaction {
    const KIND: FileKind = FileKind::TransactionIndex;
    const SIZE: usize = 34;

    fn decode(mut bytes: &[u8], _: Offset) -> Self {
        bytes.advance(size_of_val(&Self::VERSION));
        Self {
            producer_id: ProducerId(bytes.get_i64()),
            first_offset: Offset(bytes.get_i64()),
            last_offset: Offset(bytes.get_i64()),
            last_stable_offset: Offset(bytes.get_i64()),
        }
    }

    fn encode(&self, _: Offset, out: &mut Vec<u8>) {
        out.put_i16(Self::VERSION);
        out.put_i64(self.producer_id.0);
        out.put_i64(self.first_offset.0);
        out.put_i64(self.last_offset.0);
        out.put_i64(self.last_stable_offset.0);
    }

    fn offset(&self) -> Offset {
        self.last_offset
    }
}

/// Reads one entry, unless it is all zeros: a Java broker pads its open indexes with those, and
/// so can a crash.
pub(super) fn written<E: Entry>(bytes: &[u8], base: Offset) -> Option<E> {
    bytes.iter().any(|&byte| byte != 0).then(|| E::decode(bytes, base))
}
