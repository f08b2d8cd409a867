//! The journal of decisions: what this broker decided and why, for the log and for watchers.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::broadcast;

use crate::clock;
use crate::trace::{self, Budget, Kind, Report};

/// How many decisions a new watcher is told about, and how far one may fall behind.
const KEPT: usize = 1024;

/// A typed event that prints as one plain line with its cause.
///
/// Implementors are enums with `#[serde(tag = "kind", rename_all = "snake_case")]`.
pub trait Decision: Display + Serialize {
    /// Whether an operator should look: data was dropped, or service was lost.
    fn is_warning(&self) -> bool {
        false
    }
}

#[derive(Serialize)]
struct Entry<'a, D> {
    time_ms: i64,
    warning: bool,
    text: &'a str,
    #[serde(flatten)]
    decision: &'a D,
}

struct Journal {
    recent: VecDeque<Arc<str>>,
    watchers: broadcast::Sender<Arc<str>>,
}

static JOURNAL: LazyLock<Mutex<Journal>> = LazyLock::new(|| {
    Mutex::new(Journal { recent: VecDeque::new(), watchers: broadcast::Sender::new(KEPT) })
});

/// Logs a decision and passes it, as one JSON object, to every watcher.
pub fn record(decision: &impl Decision) {
    let text = decision.to_string();
    let warning = decision.is_warning();
    if warning {
        tracing::warn!("{text}");
    } else {
        tracing::info!("{text}");
    }
    let entry = Entry { time_ms: clock::now_ms(), warning, text: &text, decision };
    let json: Arc<str> = serde_json::to_string(&entry).expect("decisions are JSON objects").into();
    if trace::is_on() {
        add_to_trace(&json);
    }
    let mut journal = JOURNAL.lock();
    if journal.recent.len() == KEPT {
        journal.recent.pop_front();
    }
    journal.recent.push_back(json.clone());
    // Sending fails only when nobody watches.
    let _ = journal.watchers.send(json);
}

#[cold]
fn add_to_trace(json: &str) {
    if trace::admit(Budget::Control) {
        let fields: serde_json::Value = serde_json::from_str(json).expect("it was just written");
        let name = fields["kind"].as_str().unwrap_or_default().to_owned();
        Report::new(Kind::Event, &name, None, fields).record();
    }
}

/// The latest decisions, oldest first, and a subscription to those that follow them.
pub fn watch() -> (Vec<Arc<str>>, broadcast::Receiver<Arc<str>>) {
    let journal = JOURNAL.lock();
    (journal.recent.iter().cloned().collect(), journal.watchers.subscribe())
}
