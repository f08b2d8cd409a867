//! Bounds the threads that clients' requests can occupy.
//!
//! Tokio starts a thread for each piece of blocking work that finds none idle. Work that a client
//! can ask for therefore holds a permit while it blocks. Each kind of work has permits of its own,
//! so that a queue for one holds up no other.

use std::num::NonZero;
use std::sync::LazyLock;
use std::thread::available_parallelism;

use tokio::sync::Semaphore;

/// Finding the records for a fetch on the disk.
pub static DISK_READS: Semaphore = Semaphore::const_new(32);
/// Searching a log by time, and listing its files.
pub static DISK_SEARCHES: Semaphore = Semaphore::const_new(8);
/// Syncs for which a request waits.
pub static DISK_SYNCS: Semaphore = Semaphore::const_new(64);
/// Converting records to an old format.
pub static CONVERSIONS: LazyLock<Semaphore> = LazyLock::new(two_for_each_core);
/// Checking the batches of a large Produce.
pub static LARGE_PRODUCES: LazyLock<Semaphore> = LazyLock::new(two_for_each_core);

/// Checking more than this at once could hold up the other connections of the thread.
pub const LARGE_PRODUCE_BYTES: usize = 2 << 20;

fn two_for_each_core() -> Semaphore {
    Semaphore::new(2 * available_parallelism().map_or(1, NonZero::get))
}
