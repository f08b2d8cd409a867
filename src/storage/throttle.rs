//! Holds background copying to a rate, and ends it at shutdown.

use std::time::{Duration, Instant};

use super::agenda::Stop;
use super::error::{Result, StorageError};

/// Bytes are reckoned up in lots, so that a small batch costs no look at the clock.
const LOT_BYTES: u64 = 32 << 10;

pub struct Throttle<'a> {
    stop: &'a Stop,
    bytes_per_second: f64,
    lot: u64,
    lot_started: Instant,
}

impl<'a> Throttle<'a> {
    pub fn new(stop: &'a Stop, bytes_per_second: f64) -> Self {
        Self { stop, bytes_per_second, lot: 0, lot_started: Instant::now() }
    }

    /// Counts `bytes`, and waits for them once they make up a lot.
    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.lot += bytes;
        if self.lot < LOT_BYTES { Ok(()) } else { self.wait_for(self.lot) }
    }

    /// Sleeps until `bytes` are allowed since the last wait. Fails as closed when the broker stops.
    pub fn wait_for(&mut self, bytes: u64) -> Result<()> {
        let allowed = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.max(1.0));
        if let Some(early) = allowed.checked_sub(self.lot_started.elapsed()) {
            self.stop.sleep(early);
        }
        (self.lot, self.lot_started) = (0, Instant::now());
        if self.stop.is_given() { Err(StorageError::Closed) } else { Ok(()) }
    }
}
