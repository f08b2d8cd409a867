//! How background work waits, and how it spreads over threads. None wakes without a reason.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// Work that falls due at set times.
pub struct Agenda<T> {
    items: Mutex<Items<T>>,
    changed: Condvar,
}

struct Items<T> {
    by_time: BTreeMap<(Instant, u64), T>,
    added: u64,
    closed: bool,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        let items = Items { by_time: BTreeMap::new(), added: 0, closed: false };
        Self { items: Mutex::new(items), changed: Condvar::new() }
    }
}

impl<T> Agenda<T> {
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

/// The signal to end, which cuts every sleep short.
#[derive(Default)]
pub struct Stop {
    given: Mutex<bool>,
    changed: Condvar,
}

impl Stop {
    pub fn give(&self) {
        *self.given.lock() = true;
        self.changed.notify_all();
    }

    pub fn is_given(&self) -> bool {
        *self.given.lock()
    }

    pub fn sleep(&self, duration: Duration) {
        self.changed.wait_while_for(&mut self.given.lock(), |given| !*given, duration);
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
