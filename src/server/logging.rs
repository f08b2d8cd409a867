//! The broker's log lines, and the loggers whose levels can be changed while it runs.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, fmt, reload};

pub const ROOT: &str = "root";

/// Each logger but the root, with the `tracing` target that it stands for.
const LOGGERS: [(&str, &str); 10] = [
    ("zurau.authorizer", "zurau::security::acl"),
    ("zurau.controller", "zurau::controller"),
    ("zurau.decisions", "zurau::decision"),
    ("zurau.group", "zurau::group"),
    ("zurau.log", "zurau::log"),
    ("zurau.replica", "zurau::replica"),
    ("zurau.requests", "zurau::server::connection"),
    ("zurau.server", "zurau::server"),
    ("zurau.transaction", "zurau::transaction"),
    ("zurau.zookeeper", "zurau_zk"),
];

pub struct Loggers {
    /// The levels that have been set. Other loggers follow the root's.
    chosen: Mutex<BTreeMap<String, LevelFilter>>,
    filter: reload::Handle<Targets, Registry>,
}

impl Loggers {
    /// Starts logging to standard output. Once for each process.
    pub fn install() -> Self {
        let (layer, filter) = reload::Layer::new(targets(&BTreeMap::new()));
        tracing_subscriber::registry().with(layer).with(fmt::layer().with_target(false)).init();
        Self { chosen: Mutex::default(), filter }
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

fn level_of(name: &str, chosen: &BTreeMap<String, LevelFilter>) -> LevelFilter {
    chosen.get(name).or(chosen.get(ROOT)).copied().unwrap_or(LevelFilter::INFO)
}

/// Libraries stay silent: what they report reaches the log through our own errors.
fn targets(chosen: &BTreeMap<String, LevelFilter>) -> Targets {
    let loggers = LOGGERS.iter().map(|(name, target)| (*target, level_of(name, chosen)));
    Targets::new().with_target("zurau", level_of(ROOT, chosen)).with_targets(loggers)
}
