//! The broker's log lines, and the loggers whose levels can be changed while it runs.

mod output;
mod repeats;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, fmt, reload};

use self::output::Output;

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
