//! Partitions on disk, in Kafka's file names and formats.
//!
//! A [`Log`] (`log/`) is one partition: a sequence of segments, with the leader epochs and the
//! producer state that follow from its batches. The [`LogManager`] (`manager/`) owns all logs, and
//! the threads that flush them, apply retention and compact them (`cleaner/`).
//!
//! A *directory* is one entry of `log.dirs`, and a *folder* is one log's place in it, such as
//! `orders-0`. Nothing here is `async`. A method that can wait for the disk says that it blocks.

mod checkpoint;
mod cleaner;
mod context;
mod damage;
mod decisions;
mod directory;
mod disk;
pub mod epochs;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handle;
mod index;
pub mod inspect;
mod lock;
mod log;
mod manager;
mod names;
mod partition_metadata;
pub mod producers;
pub mod resources;
mod scanner;
mod scheduler;
mod segment;
mod survey;
#[cfg(test)]
mod tests;
mod zookeeper_checkpoint;
pub mod zookeeper_copy;

pub use damage::DamagedRange;
pub use directory::DirFailure;
pub use error::{AppendError, ReadError, RepairError, StorageError};
pub use handle::close_unused_files;
pub use lock::{Identity, LogDirs};
pub use log::{Appended, FileSlice, Log, Offsets, Read, Repair, Truncation, UpTo};
pub use manager::{LogManager, ReplicaListing};
pub use names::{Notice, PARTITION_METADATA_FILE};
pub use partition_metadata::read_topic_id;
pub use survey::Survey;

#[cfg(any(test, fuzzing))]
zurau_wire::fuzz_targets! {
    crate: indexes, index_seeds;
    crate: snapshots, snapshot_seeds;
    crate: checkpoints, checkpoint_seeds;
    crate: segments, segment_seeds;
}
