//! Kafka's record formats, which are the same on the wire and on disk.
//!
//! Format 2 packs records into a batch behind a 61-byte header. In formats 0 and 1 every message
//! stands alone, or wraps a compressed set of others. [`Batch`] shows all of them alike.

mod batch;
mod builder;
mod check;
mod checked;
mod codec;
mod convert;
mod corrupt;
mod format;
// The storage layer's fuzz targets take their batches from here, so it is in every build.
pub mod fuzz;
mod header;
mod legacy;
mod lz4;
mod marker;
mod records;
mod refusal;
#[cfg(test)]
mod tests;
mod varint;

pub use batch::{Batch, Batches};
pub use builder::BatchBuilder;
pub use check::{Origin, Rules, check};
pub use checked::Checked;
pub use codec::{MAX_DECOMPRESSED_BYTES, decompressed_by_thread};
pub use convert::{CannotConvert, Retained, down_convert};
pub use corrupt::Corrupt;
pub use format::{Compression, Magic, NO_TIMESTAMP};
pub use header::{BatchHeader, sequence_after};
pub use marker::{Marker, Outcome};
pub use records::{Header, Headers, Record, Records};
pub use refusal::InvalidBatch;

pub use crate::config::TimestampType;
