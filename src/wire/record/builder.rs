//! Writes records into a batch, or into a set of old messages.

use bytes::Bytes;

use super::{
    BatchHeader, Compression, Header, Headers, Magic, NO_TIMESTAMP, Record, TimestampType, codec,
    legacy, varint,
};
use crate::ids::{Offset, ProducerEpoch, ProducerId};

#[derive(Clone, Debug)]
pub struct BatchBuilder {
    pub(super) header: BatchHeader,
    /// The uncompressed records. In format 2, room for the header comes first.
    buffer: Vec<u8>,
}

impl BatchBuilder {
    /// An empty batch of format 2 at offset 0.
    pub fn new(compression: Compression) -> Self {
        Self::like(BatchHeader { compression, ..BatchHeader::blank(Magic::V2) })
    }

    /// An empty batch with the format, codec, base offset and producer of `template`. Under
    /// `LogAppendTime` it has its timestamp too.
    pub(super) fn like(template: BatchHeader) -> Self {
        let mut header = BatchHeader { record_count: 0, first_timestamp: NO_TIMESTAMP, ..template };
        header.last_offset = header.base_offset - 1;
        if header.timestamp_type == TimestampType::CreateTime || header.magic == Magic::V0 {
            header.max_timestamp = NO_TIMESTAMP;
        }
        let room = if header.magic == Magic::V2 { BatchHeader::SIZE } else { 0 };
        Self { header, buffer: vec![0; room] }
    }

    /// Makes the batch idempotent. A coordinator's batch has the sequence -1.
    #[must_use]
    pub fn producer(mut self, id: ProducerId, epoch: ProducerEpoch, base_sequence: i32) -> Self {
        self.header.producer_id = id;
        self.header.producer_epoch = epoch;
        self.header.base_sequence = base_sequence;
        self
    }

    #[must_use]
    pub fn transactional(mut self) -> Self {
        self.header.is_transactional = true;
        self
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.buffer.reserve(bytes);
    }

    pub fn record_count(&self) -> i32 {
        self.header.record_count
    }

    pub fn is_empty(&self) -> bool {
        self.header.record_count == 0
    }

    /// The size so far, header included, before compression.
    pub fn size(&self) -> usize {
        self.buffer.len()
    }

    /// The most that a record can add to [`Self::size`].
    pub fn size_bound(key: Option<&[u8]>, value: Option<&[u8]>, headers: &[Header]) -> usize {
        // Length, attributes, timestamp delta, offset delta and header count at their longest.
        const FIXED_FIELDS: usize = 5 + 1 + 10 + 5 + 5;
        let pair = |key, value| varint::size_of_bytes(key) + varint::size_of_bytes(value);
        let headers = headers.iter().map(|header| pair(Some(header.key), header.value));
        FIXED_FIELDS + pair(key, value) + headers.sum::<usize>()
    }

    /// Adds a record at the next offset.
    pub fn push(&mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>) {
        self.push_with_headers(timestamp, key, value, &[]);
    }

    pub fn push_with_headers(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) {
        let mut encoded = Vec::new();
        for header in headers {
            varint::write_bytes(&mut encoded, Some(header.key));
            varint::write_bytes(&mut encoded, header.value);
        }
        let headers = Headers { count: headers.len(), bytes: &encoded };
        let offset = self.header.next_offset();
        self.append(&Record { offset, timestamp, key, value, headers, crc: None });
    }

    /// Adds a record at its own offset, which must lie past the earlier ones.
    pub(super) fn append(&mut self, record: &Record) {
        let header = &mut self.header;
        if header.record_count == 0 {
            header.first_timestamp = record.timestamp;
        }
        header.record_count += 1;
        header.last_offset = record.offset;
        if header.timestamp_type == TimestampType::CreateTime && header.magic > Magic::V0 {
            header.max_timestamp = header.max_timestamp.max(record.timestamp);
        }
        match header.magic {
            Magic::V2 => self.write_record(record),
            Magic::V0 | Magic::V1 => self.write_message(record),
        }
    }

    fn write_record(&mut self, record: &Record) {
        let timestamp_delta = record.timestamp.wrapping_sub(self.header.first_timestamp);
        let offset_delta = record.offset - self.header.base_offset;
        let length = 1
            + varint::size(timestamp_delta)
            + varint::size(offset_delta)
            + varint::size_of_bytes(record.key)
            + varint::size_of_bytes(record.value)
            + varint::size(record.headers.count as i64)
            + record.headers.bytes.len();
        let out = &mut self.buffer;
        out.reserve(length + 5);
        varint::write(out, length as i64);
        out.push(0);
        varint::write(out, timestamp_delta);
        varint::write(out, offset_delta);
        varint::write_bytes(out, record.key);
        varint::write_bytes(out, record.value);
        varint::write(out, record.headers.count as i64);
        out.extend_from_slice(record.headers.bytes);
    }

    /// The old formats have no place for a record's headers.
    fn write_message(&mut self, record: &Record) {
        let batch = &self.header;
        let mut message = BatchHeader::blank(batch.magic);
        message.last_offset = record.offset;
        message.max_timestamp = match batch.timestamp_type {
            TimestampType::CreateTime => record.timestamp,
            TimestampType::LogAppendTime => batch.max_timestamp,
        };
        if batch.compression == Compression::None {
            message.timestamp_type = batch.timestamp_type;
        } else if batch.magic == Magic::V1 {
            message.last_offset = Offset(record.offset - batch.base_offset);
        }
        legacy::write(&mut self.buffer, &message, record.key, record.value);
    }

    /// Moves old messages, which must have consecutive offsets, to start at `base_offset`.
    pub(super) fn renumber(&mut self, base_offset: Offset) {
        self.header.last_offset = base_offset + (self.header.last_offset - self.header.base_offset);
        self.header.base_offset = base_offset;
        legacy::renumber(&mut self.buffer, base_offset);
    }

    pub fn finish(self) -> Bytes {
        self.into_vec().into()
    }

    pub(super) fn into_vec(self) -> Vec<u8> {
        let Self { mut header, buffer } = self;
        let room = if header.magic == Magic::V2 { BatchHeader::SIZE } else { 0 };
        let mut bytes = if header.compression == Compression::None {
            buffer
        } else {
            let mut compressed = vec![0; room];
            codec::compress(header.compression, header.magic, &buffer[room..], &mut compressed);
            compressed
        };
        if header.magic == Magic::V2 {
            let (head, body) = bytes.split_at_mut(room);
            head.copy_from_slice(&header.seal(body));
        } else if header.compression != Compression::None {
            let compressed = std::mem::take(&mut bytes);
            legacy::write(&mut bytes, &header, None, Some(&compressed));
        }
        bytes
    }
}
