//! Rewrites stored batches: into an older format for old consumers, or with fewer records for the
//! cleaner.

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::{Batch, BatchBuilder, BatchHeader, Batches, Compression, Corrupt, Magic, Record};
use crate::ids::Offset;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CannotConvert {
    #[error("the old message formats have no zstd")]
    Zstd,
    #[error(transparent)]
    Corrupt(#[from] Corrupt),
}

impl CannotConvert {
    pub fn code(&self) -> ResponseError {
        match self {
            Self::Zstd => ResponseError::UnsupportedCompressionType,
            Self::Corrupt(_) => ResponseError::CorruptMessage,
        }
    }
}

/// Converts the batches in `bytes` to `magic` or older, leaving out markers, headers and the
/// converted records before `from_offset`.
///
/// The first batch that yields anything is returned whole, and further ones while they fit `limit`,
/// so that memory is bounded by the limit and one batch. A batch that cannot be converted is an
/// error only when nothing precedes it: the consumer first gets all that it can read.
pub fn down_convert(
    bytes: &[u8],
    magic: Magic,
    from_offset: Offset,
    limit: usize,
) -> Result<Bytes, CannotConvert> {
    let mut out = Vec::new();
    for batch in Batches::new(bytes) {
        let whole = |batch: Batch| Ok(batch.down_convert(magic, from_offset, usize::MAX)?.0);
        match batch.map_err(Into::into).and_then(whole) {
            Ok(converted) if out.is_empty() => out = converted,
            Ok(converted) if out.len() + converted.len() <= limit => out.extend(converted),
            Err(error) if out.is_empty() => return Err(error),
            Ok(_) | Err(_) => break,
        }
    }
    Ok(out.into())
}

/// The most that an old message has besides its key and value.
const MESSAGE_OVERHEAD: usize = 34;

impl Batch<'_> {
    /// Converts this batch to `magic` or older, leaving out markers, headers and the converted
    /// records before `from_offset`.
    ///
    /// Plain old messages stand alone, so an uncompressed batch is converted only until there are
    /// `most` bytes. The offset of the first record that is then left over is returned too.
    pub fn down_convert(
        &self,
        magic: Magic,
        from_offset: Offset,
        most: usize,
    ) -> Result<(Vec<u8>, Option<Offset>), CannotConvert> {
        if self.magic <= magic {
            return Ok((self.bytes().to_vec(), None));
        }
        if self.is_control {
            return Ok((Vec::new(), None));
        }
        if self.compression == Compression::Zstd {
            return Err(CannotConvert::Zstd);
        }
        // The new checksum would hide damage from the consumer.
        self.verify()?;
        let BatchHeader { compression, timestamp_type, max_timestamp, .. } = *self.header();
        let template =
            BatchHeader { compression, timestamp_type, max_timestamp, ..BatchHeader::blank(magic) };
        let (records, mut size, mut stopped_at) = (self.records()?, 0, None);
        let wanted = records.iter().filter(|it| !matches!(it, Ok(it) if it.offset < from_offset));
        let fitting = wanted.take_while(|record| {
            if let (Ok(Record { offset, key, value, .. }), Compression::None) =
                (record, compression)
            {
                stopped_at = (size >= most).then_some(*offset);
                size +=
                    MESSAGE_OVERHEAD + key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len);
            }
            stopped_at.is_none()
        });
        let messages = rebuild(template, fitting)?.map_or_else(Vec::new, BatchBuilder::into_vec);
        Ok((messages, stopped_at))
    }
}

/// A batch like `template` that holds `records`, unless there are none.
fn rebuild<'a>(
    mut template: BatchHeader,
    records: impl Iterator<Item = Result<Record<'a>, Corrupt>>,
) -> Result<Option<BatchBuilder>, Corrupt> {
    let mut builder = None;
    for record in records {
        let record = record?;
        if template.magic < Magic::V2 {
            template.base_offset = record.offset;
        }
        builder.get_or_insert_with(|| BatchBuilder::like(template)).append(&record);
    }
    Ok(builder)
}

/// What is left of a batch after [`Batch::retain`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Retained {
    /// Every record, and there is at least one: the batch's own bytes serve.
    All,
    /// A new batch. In format 2 it has the old one's offset range, leader epoch and producer.
    Some(Bytes),
    Nothing,
}

impl Batch<'_> {
    /// Filters the records. `keep` sees each of them once, in order.
    pub fn retain(&self, mut keep: impl FnMut(&Record) -> bool) -> Result<Retained, Corrupt> {
        let records = self.records()?;
        let kept: Vec<bool> =
            records.iter().map(|record| Ok(keep(&record?))).collect::<Result<_, Corrupt>>()?;
        if !kept.is_empty() && !kept.contains(&false) {
            return Ok(Retained::All);
        }
        let survivors =
            records.iter().zip(kept).filter_map(|(record, kept)| kept.then_some(record));
        let Some(mut builder) = rebuild(*self.header(), survivors)? else {
            return Ok(Retained::Nothing);
        };
        if self.magic == Magic::V2 {
            // The producer's last sequence is derived from it.
            builder.header.last_offset = self.last_offset;
        }
        Ok(Retained::Some(builder.finish()))
    }

    /// This batch of format 2 without its records. It still holds its producer's epoch and
    /// sequence.
    pub fn emptied(&self) -> Bytes {
        debug_assert_eq!(self.magic, Magic::V2);
        let mut header = BatchHeader {
            compression: Compression::None,
            first_timestamp: super::NO_TIMESTAMP,
            record_count: 0,
            ..*self.header()
        };
        Bytes::copy_from_slice(&header.seal(&[]))
    }
}
