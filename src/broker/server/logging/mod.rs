//! The broker's log lines, and the loggers whose levels can be changed while it runs.

mod repeats;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::fs::{FileType, fstat};
use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::{self, MakeWriter};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, reload};

use self::repeats::Repeats;

pub const ROOT: &str = "root";

/// Each logger but the root, with the `tracing` target that it stands for.
const LOGGERS: [(&str, &str); 10] = [
    ("zurau.authorizer", "zurau_wire::security::acl"),
    ("zurau.controller", "zurau_broker::controller"),
    ("zurau.decisions", "zurau_wire::decision"),
    ("zurau.group", "zurau_broker::group"),
    ("zurau.log", "zurau_storage"),
    ("zurau.replica", "zurau_broker::replication"),
    ("zurau.requests", "zurau_broker::server::connection"),
    ("zurau.server", "zurau_broker::server"),
    ("zurau.transaction", "zurau_broker::transaction"),
    ("zurau.zookeeper", "zurau_zk"),
];

pub struct Loggers {
    /// The levels that have been set. Other loggers follow the root's.
    chosen: Mutex<BTreeMap<String, LevelFilter>>,
    filter: reload::Handle<Targets, Registry>,
}

impl Loggers {
    /// Starts logging to standard output. Once for each process.
    pub fn install() -> io::Result<(Self, FlushGuard)> {
        let (layer, filter) = reload::Layer::new(targets(&BTreeMap::new()));
        let output = Output::start()?;
        let lines = fmt::layer().with_target(false).with_writer(Writers(output.clone()));
        tracing_subscriber::registry().with(layer).with(lines).init();
        Ok((Self { chosen: Mutex::default(), filter }, FlushGuard(output)))
    }

    /// Every logger, with the level in force.
    pub fn levels(&self) -> BTreeMap<&'static str, LevelFilter> {
        let chosen = self.chosen.lock();
        let names = LOGGERS.iter().map(|(name, _)| *name).chain([ROOT]);
        names.map(|name| (name, level_of(name, &chosen))).collect()
    }

    /// Sets the level of one of [`Self::levels`], or with `None` lets it follow the root's.
    pub fn set(&self, name: &str, level: Option<LevelFilter>) {
        let mut chosen = self.chosen.lock();
        match level {
            Some(level) => chosen.insert(name.to_owned(), level),
            None => chosen.remove(name),
        };
        self.filter.reload(targets(&chosen)).expect("the subscriber lives as long as the process");
    }
}

/// Writes the last lines when it is dropped.
pub struct FlushGuard(Arc<Output>);

impl Drop for FlushGuard {
    fn drop(&mut self) {
        self.0.finish();
    }
}

struct Writers(Arc<Output>);

/// `tracing-subscriber` gives it one whole line in one write.
struct LineWriter<'a> {
    output: &'a Output,
    is_limited: bool,
}

impl<'a> MakeWriter<'a> for Writers {
    type Writer = LineWriter<'a>;

    fn make_writer(&'a self) -> LineWriter<'a> {
        LineWriter { output: &self.0, is_limited: true }
    }

    /// An operator who turns DEBUG or TRACE on wants each of their lines.
    fn make_writer_for(&'a self, event: &Metadata) -> LineWriter<'a> {
        LineWriter { output: &self.0, is_limited: *event.level() <= Level::INFO }
    }
}

impl io::Write for LineWriter<'_> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.output.log(&String::from_utf8_lossy(line), self.is_limited);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn level_of(name: &str, chosen: &BTreeMap<String, LevelFilter>) -> LevelFilter {
    chosen.get(name).or(chosen.get(ROOT)).copied().unwrap_or(LevelFilter::INFO)
}

/// Libraries stay silent: what they report reaches the log through our own errors.
fn targets(chosen: &BTreeMap<String, LevelFilter>) -> Targets {
    let loggers = LOGGERS.iter().map(|(name, target)| (*target, level_of(name, chosen)));
    Targets::new().with_target("zurau", level_of(ROOT, chosen)).with_targets(loggers)
}

/// Enough for the lines of a failover of 20,000 partitions.
const MAX_QUEUE: usize = 4 << 20;
/// How long a stopping broker waits for its last lines to be read.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// Writes the log to standard output without ever making the broker wait for a reader.
///
/// A file has no reader to wait for, so it gets each line at once, and a crash loses none. A pipe,
/// socket or terminal gets them from a thread of its own, through a bounded queue.
struct Output {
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
    fn start() -> io::Result<Arc<Self>> {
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
    fn log(&self, line: &str, is_limited: bool) {
        let mut state = self.state.lock();
        if !is_limited || state.repeats.admit(line) {
            self.put(&mut state, line);
        }
    }

    /// Writes what has been held back, as far as the reader allows.
    fn finish(&self) {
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
