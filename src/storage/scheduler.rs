//! What the background threads are built from: a delay queue, a stop signal, a parallel map and a
//! rate limit. None of them polls.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::error::{Result, StorageError};

/// A queue whose items can be taken once their delay has passed.
pub struct DelayQueue<T> {
    items: Mutex<Items<T>>,
    changed: Condvar,
}

struct Items<T> {
    by_time: BTreeMap<(Instant, u64), T>,
    added: u64,
    closed: bool,
}

impl<T> Default for DelayQueue<T> {
    fn default() -> Self {
        let items = Items { by_time: BTreeMap::new(), added: 0, closed: false };
        Self { items: Mutex::new(items), changed: Condvar::new() }
    }
}

impl<T> DelayQueue<T> {
    pub fn add(&self, delay: Duration, item: T) {
        let mut items = self.items.lock();
        let key = (Instant::now() + delay, items.added);
        if items.by_time.first_key_value().is_none_or(|(first, _)| key < *first) {
            self.changed.notify_all();
        }
        items.by_time.insert(key, item);
        items.added += 1;
    }

    /// Waits until something is due and takes all that is, earliest first. `None` once closed.
    pub fn take_due(&self) -> Option<Vec<T>> {
        let mut items = self.items.lock();
        while !items.closed {
            let now = Instant::now();
            match items.by_time.first_key_value() {
                None => self.changed.wait(&mut items),
                Some((&(due, _), _)) if due > now => _ = self.changed.wait_until(&mut items, due),
                Some(_) => {
                    let later = items.by_time.split_off(&(now, u64::MAX));
                    let due = std::mem::replace(&mut items.by_time, later);
                    return Some(due.into_values().collect());
                }
            }
        }
        None
    }

    pub fn close(&self) {
        self.items.lock().closed = true;
        self.changed.notify_all();
    }
}

/// Tells the background threads to end, and wakes those that sleep on it.
#[derive(Default)]
pub struct StopSignal {
    signalled: Mutex<bool>,
    changed: Condvar,
}

impl StopSignal {
    pub fn signal(&self) {
        *self.signalled.lock() = true;
        self.changed.notify_all();
    }

    pub fn is_signalled(&self) -> bool {
        *self.signalled.lock()
    }

    pub fn sleep(&self, duration: Duration) {
        self.changed.wait_while_for(&mut self.signalled.lock(), |signalled| !*signalled, duration);
    }
}

/// Works through `jobs` on up to `threads` threads, the caller's among them.
pub fn in_parallel<J: Send, R: Send>(
    threads: usize,
    jobs: Vec<J>,
    work: impl Fn(J) -> R + Sync,
) -> Vec<R> {
    let helpers = threads.min(jobs.len()).saturating_sub(1);
    let (jobs, results) = (Mutex::new(jobs.into_iter()), Mutex::new(Vec::new()));
    let next = || jobs.lock().next();
    let worker = || std::iter::from_fn(next).map(&work).for_each(|done| results.lock().push(done));
    std::thread::scope(|scope| {
        (0..helpers).for_each(|_| drop(scope.spawn(worker)));
        worker();
    });
    results.into_inner()
}

/// The rate is checked once for this many bytes, so that a small batch does not read the clock.
const CHECK_INTERVAL_BYTES: u64 = 32 << 10;

pub struct Throttle<'a> {
    stop: &'a StopSignal,
    bytes_per_second: f64,
    unchecked_bytes: u64,
    last_check: Instant,
}

impl<'a> Throttle<'a> {
    pub fn new(stop: &'a StopSignal, bytes_per_second: f64) -> Self {
        Self { stop, bytes_per_second, unchecked_bytes: 0, last_check: Instant::now() }
    }

    /// Counts `bytes`, and sleeps if the work is ahead of the rate.
    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.unchecked_bytes += bytes;
        if self.unchecked_bytes < CHECK_INTERVAL_BYTES {
            Ok(())
        } else {
            self.wait_for(self.unchecked_bytes)
        }
    }

    /// Sleeps until `bytes` are allowed since the last wait. Fails as closed when the broker stops.
    pub fn wait_for(&mut self, bytes: u64) -> Result<()> {
        let allowed = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.max(1.0));
        if let Some(early) = allowed.checked_sub(self.last_check.elapsed()) {
            self.stop.sleep(early);
        }
        (self.unchecked_bytes, self.last_check) = (0, Instant::now());
        if self.stop.is_signalled() { Err(StorageError::Closed) } else { Ok(()) }
    }
}
