//! The ways in which bytes can fail to be a batch.

use super::Compression;
use super::codec::MAX_DECOMPRESSED_BYTES;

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
