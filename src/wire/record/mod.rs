//! Kafka's record formats, which are the same on the wire and on disk.
//!
//! Format 2 packs records into a batch behind a 61-byte header. In formats 0 and 1 every message
//! stands alone, or wraps a compressed set of others. [`Batch`] shows all of them alike.

mod batch;
mod builder;
mod codec;
mod convert;
mod validation;
// The storage layer's fuzz targets take their batches from here, so it is in every build.
pub mod fuzz;
mod legacy;
mod records;
#[cfg(test)]
mod tests;
mod varint;

pub use self::batch::{
    Batch, BatchHeader, Batches, Compression, Corrupt, Magic, Marker, NO_TIMESTAMP, Outcome,
    sequence_after,
};
pub use builder::BatchBuilder;
pub use codec::{MAX_DECOMPRESSED_BYTES, decompressed_by_thread};
pub use convert::{CannotConvert, Retained, down_convert};
pub use records::{Header, Headers, Record, Records};
pub use validation::{Checked, InvalidBatch, Origin, Rules, TransactionGuard, check};

pub use crate::config::TimestampType;
