//! The choices that a batch records about itself: its format and its codec.

use std::str::FromStr;

/// The timestamp of a record that has none, as all in format 0.
pub const NO_TIMESTAMP: i64 = -1;

/// The version of the record format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Magic {
    V0 = 0,
    /// Adds timestamps (Kafka 0.10).
    V1 = 1,
    /// Adds batches, headers, idempotence and transactions (Kafka 0.11).
    V2 = 2,
}

impl Magic {
    pub(super) fn from_byte(byte: u8) -> Option<Self> {
        [Self::V0, Self::V1, Self::V2].get(usize::from(byte)).copied()
    }

    /// The newest format that the sender of this version of Fetch can read.
    pub fn for_fetch(version: i16) -> Self {
        match version {
            ..=1 => Self::V0,
            2..=3 => Self::V1,
            _ => Self::V2,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Compression {
    /// In the order of their numbers.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Gzip => "gzip",
            Self::Snappy => "snappy",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        }
    }
}

impl FromStr for Compression {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|codec| codec.name() == name);
        known.ok_or("expected none, gzip, snappy, lz4 or zstd")
    }
}
