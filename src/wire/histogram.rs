//! A histogram of durations that is updated without a lock.

use std::iter::Sum;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The buckets' upper bounds in microseconds, up to 13 seconds. One more bucket has no bound.
pub const BOUNDS: [u64; 10] =
    [50, 200, 800, 3_200, 12_800, 51_200, 204_800, 819_200, 3_276_800, 13_107_200];

#[derive(Debug, Default)]
pub struct Histogram {
    buckets: [AtomicU64; BOUNDS.len() + 1],
    micros: AtomicU64,
}

/// What a histogram held when it was read.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub buckets: [u64; BOUNDS.len() + 1],
    /// The sum of all durations.
    pub micros: u64,
}

/// Rounds to the nearest. In nanoseconds, the waits of 10,000 consumers would overflow in weeks.
pub fn micros(time: Duration) -> u64 {
    time.as_secs() * 1_000_000 + u64::from((time.subsec_nanos() + 500) / 1000)
}

impl Histogram {
    /// Counts `count` things that each took `time`.
    pub fn observe(&self, time: Duration, count: u64) {
        let micros = micros(time);
        self.buckets[BOUNDS.partition_point(|&bound| bound < micros)].fetch_add(count, Relaxed);
        self.micros.fetch_add(micros * count, Relaxed);
    }

    pub fn read(&self) -> Counts {
        let buckets = self.buckets.each_ref().map(|bucket| bucket.load(Relaxed));
        Counts { buckets, micros: self.micros.load(Relaxed) }
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            buckets: std::array::from_fn(|index| sum.buckets[index] + part.buckets[index]),
            micros: sum.micros.wrapping_add(part.micros),
        })
    }
}
