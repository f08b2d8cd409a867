//! Partitions on disk, in Kafka's files, names and bytes.
//!
//! A [`Log`] is one partition: a run of segments, with the leader epochs and the state of the
//! producers that follow from its batches. The [`LogManager`] owns all logs, and the threads that
//! sync, trim and compact them. Nothing here is `async`; a method that can wait for the disk says
//! that it blocks.

mod agenda;
mod checkpoint;
mod cleaner;
mod decisions;
mod directory;
mod disk;
mod entries;
pub mod epochs;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handle;
mod index;
pub mod inspect;
mod lock;
mod manager;
mod names;
mod partition;
pub mod producers;
pub mod resources;
mod scanner;
mod segment;
#[cfg(test)]
mod tests;
mod throttle;
mod zookeeper_checkpoint;

pub use directory::DirFailure;
pub use error::{AppendError, ReadError, StorageError};
pub use handle::close_unused_files;
pub use lock::{Identity, LogDirs};
pub use manager::{LogManager, ReplicaListing};
pub use partition::{Appended, FileSlice, Log, Offsets, Read, UpTo};

#[cfg(any(test, fuzzing))]
zurau_wire::fuzz_targets! {
    crate: indexes, index_seeds;
    crate: snapshots, snapshot_seeds;
    crate: checkpoints, checkpoint_seeds;
    crate: segments, segment_seeds;
}
