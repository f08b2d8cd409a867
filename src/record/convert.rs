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
        match batch.map_err(Into::into).and_then(|batch| convert(&batch, magic, from_offset)) {
            Ok(converted) if out.is_empty() => out = converted,
            Ok(converted) if out.len() + converted.len() <= limit => out.extend(converted),
            Err(error) if out.is_empty() => return Err(error),
            Ok(_) | Err(_) => break,
        }
    }
    Ok(out.into())
}

fn convert(batch: &Batch, magic: Magic, from_offset: Offset) -> Result<Vec<u8>, CannotConvert> {
    if batch.magic <= magic {
        return Ok(batch.bytes().to_vec());
    }
    if batch.is_control {
        return Ok(Vec::new());
    }
    if batch.compression == Compression::Zstd {
        return Err(CannotConvert::Zstd);
    }
    // The new checksum would hide damage from the consumer.
    batch.verify()?;
    let BatchHeader { compression, timestamp_type, max_timestamp, .. } = *batch.header();
    let template =
        BatchHeader { compression, timestamp_type, max_timestamp, ..BatchHeader::blank(magic) };
    let records = batch.records()?;
    let wanted = records.iter().filter(|record| !matches!(record, Ok(r) if r.offset < from_offset));
    Ok(rebuild(template, wanted)?.map_or_else(Vec::new, BatchBuilder::into_vec))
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

    /// This batch of format 2 without its records, which still tells where its producer stood.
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
