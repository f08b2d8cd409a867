//! Writes the log to standard output without ever making the broker wait for a reader.
//!
//! A file has no reader to wait for, so it gets each line at once, and a crash loses none. A pipe,
//! socket or terminal gets them from a thread of its own, through a bounded queue.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{FileType, fstat};

use super::repeats::{self, Repeats};

/// Enough for the lines of a failover of 20,000 partitions.
const MAX_QUEUE: usize = 4 << 20;
/// How long a stopping broker waits for its last lines to be read.
const LAST_WAIT: Duration = Duration::from_secs(2);

pub struct Output {
    is_file: bool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    repeats: Repeats,
    queue: String,
    /// How many lines have found the queue full since it was last taken.
    dropped: u64,
    is_writing: bool,
}

impl Output {
    pub fn start() -> io::Result<Arc<Self>> {
        let is_file =
            fstat(io::stdout()).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file());
        let output = Arc::new(Self { is_file, state: Mutex::default(), changed: Condvar::new() });
        let (writer, timer) = (output.clone(), output.clone());
        if !is_file {
            std::thread::Builder::new().name("stdout".to_owned()).spawn(move || writer.drain())?;
        }
        std::thread::Builder::new().name("log-repeats".to_owned()).spawn(move || {
            loop {
                std::thread::sleep(repeats::PERIOD);
                timer.end_period(&mut timer.state.lock());
            }
        })?;
        Ok(output)
    }

    /// Takes one whole line. With `is_limited`, it may be left out for being repeated.
    pub fn log(&self, line: &str, is_limited: bool) {
        let mut state = self.state.lock();
        if !is_limited || state.repeats.admit(line) {
            self.put(&mut state, line);
        }
    }

    /// Writes what has been held back, as far as the reader allows.
    pub fn finish(&self) {
        let mut state = self.state.lock();
        self.end_period(&mut state);
        let is_busy = |state: &mut State| state.is_writing || !state.queue.is_empty();
        self.changed.wait_while_until(&mut state, is_busy, Instant::now() + LAST_WAIT);
    }

    fn end_period(&self, state: &mut State) {
        for line in state.repeats.end_period() {
            self.put(state, &line);
        }
    }

    fn put(&self, state: &mut State, line: &str) {
        if self.is_file {
            write(line);
        } else if state.queue.len() < MAX_QUEUE {
            state.queue.push_str(line);
            self.changed.notify_all();
        } else {
            state.dropped += 1;
        }
    }

    fn drain(&self) {
        let mut state = self.state.lock();
        loop {
            self.changed.wait_while(&mut state, |state| state.queue.is_empty());
            let (lines, dropped) =
                (std::mem::take(&mut state.queue), std::mem::take(&mut state.dropped));
            state.is_writing = true;
            MutexGuard::unlocked(&mut state, || {
                if dropped > 0 {
                    tracing::warn!("dropped {dropped} lines, because standard output was not read");
                }
                // A pipe takes a short write whole, so that other writers cannot split a line.
                lines.split_inclusive('\n').for_each(write);
            });
            state.is_writing = false;
            self.changed.notify_all();
        }
    }
}

fn write(line: &str) {
    // A full disk or a reader that has gone is no reason to stop serving.
    let _ = io::stdout().write_all(line.as_bytes());
}
