//! Records that a leader may append, lacking only their offsets and its epoch.

use bytes::{BufMut, Bytes};

use super::{BatchBuilder, BatchHeader, Compression, Magic, Marker, TimestampType, legacy};
use crate::ids::{LeaderEpoch, Offset};

/// What [`super::check`] lets through. The log calls [`Self::assign`] and writes [`Self::slices`].
#[derive(Clone, Debug)]
pub struct Checked {
    header: BatchHeader,
    marker: Option<Marker>,
    stored: Stored,
}

#[derive(Clone, Debug)]
pub(super) enum Stored {
    /// The header is kept apart, so that it can be patched while the body stays in the request.
    Batch { head: [u8; BatchHeader::SIZE], body: Bytes },
    /// Old messages with their offsets in the clear: many plain ones, or a wrapper of format 1.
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
        let mut checked = Self { header, marker, stored };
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
