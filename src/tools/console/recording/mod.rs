//! The one recording from which every page is drawn: live, rewound, joining late, or saved.
//!
//! The cluster's state is made of named parts. A part is either a *value*, of which each change is
//! stored as a [`patch`], or a *list*, to which items are added. Each change is one [`Frame`],
//! serialised once and shared by all connections, which hold nothing but a [`Cursor`].
//!
//! Invariants:
//! - Frames are stored in the order of their sequence numbers. The page orders them by time.
//! - The frames of one value never go back in time, and each patches the frame before it.
//! - Frames up to `thinned_through` may have been dropped or rewritten by [`thinning`], so a reader
//!   that has not got past them starts over.

mod patch;
mod reading;
pub mod sources;
mod thinning;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;
use zurau_wire::clock::now_ms;

pub use self::reading::Cursor;

/// The bytes of frames that are kept. A page that joins is sent all of them.
const BUDGET: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weight {
    /// Dropped first when the recording is full.
    Traffic,
    Decision,
}

pub struct Recording {
    log: watch::Sender<Log>,
    sources: Mutex<Vec<Source>>,
}

/// Records some state, if it has changed since the last call.
type Source = Arc<Mutex<dyn FnMut(&Recording) + Send>>;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Part {
    name: &'static str,
    /// `None` is a list. Values of one name are told apart by their keys, or have an empty one.
    key: Option<String>,
}

struct Frame {
    sequence: u64,
    time_ms: i64,
    part: Arc<Part>,
    weight: Weight,
    /// `data:[sequence,time,name,key,payload]` and a line feed, as a server-sent event has it.
    line: Bytes,
    payload_start: usize,
}

/// A part as it is now.
struct Latest {
    sequence: u64,
    time_ms: i64,
    weight: Weight,
    value: Value,
    json: OnceLock<Bytes>,
}

#[derive(Default)]
struct Log {
    /// Tells this console's sequence numbers from those of another start.
    run: u32,
    last_sequence: u64,
    frames: Vec<Frame>,
    bytes: usize,
    budget: usize,
    /// What the last thinning could not free, because the present state alone is that large.
    overdraft: usize,
    thinned_through: u64,
    /// The earliest moment that can be shown.
    begins_ms: i64,
    /// Items that are older belong to the time before the last restart.
    restarted_ms: i64,
    /// The stretches of time whose traffic has been dropped, in order.
    gaps: Vec<(i64, i64)>,
    values: BTreeMap<Arc<Part>, Latest>,
    announced: BTreeMap<&'static str, (u64, Bytes)>,
}

impl Recording {
    pub fn new() -> Arc<Self> {
        Self::with_budget(BUDGET)
    }

    fn with_budget(budget: usize) -> Arc<Self> {
        let log = Log { run: fastrand::u32(1..), budget, begins_ms: now_ms(), ..Log::default() };
        Arc::new(Self { log: watch::Sender::new(log), sources: Mutex::default() })
    }

    /// Records a value. Setting it to what it is costs no frame.
    pub fn set(&self, name: &'static str, weight: Weight, value: &impl Serialize) {
        self.set_at(name, "", weight, now_ms(), json!(value));
    }

    /// Records one of several values of a name, as of some time. `null` removes it.
    pub fn set_at(&self, name: &'static str, key: &str, weight: Weight, time: i64, value: Value) {
        let part = Part { name, key: Some(key.to_owned()) };
        self.log.send_if_modified(|log| log.set(part, weight, time, value));
    }

    /// Adds an item to a list. One with the `id` of an earlier item replaces that from then on.
    pub fn add(&self, name: &'static str, weight: Weight, time_ms: i64, item: &impl Serialize) {
        let (part, payload) = (Arc::new(Part { name, key: None }), to_json(item));
        self.log.send_if_modified(|log| {
            let is_ours = time_ms >= log.restarted_ms;
            if is_ours {
                log.push(part, weight, time_ms, &payload);
                log.keep_to_budget();
            }
            is_ours
        });
    }

    /// Tells the pages of something that is about the present only. It is not recorded.
    pub fn announce(&self, name: &'static str, value: &impl Serialize) {
        let json = Bytes::from(to_json(value));
        self.log.send_if_modified(|log| {
            let is_news = log.announced.get(name).is_none_or(|(_, known)| *known != json);
            if is_news {
                log.last_sequence += 1;
                log.announced.insert(name, (log.last_sequence, json));
            }
            is_news
        });
    }

    /// Keeps a value up with some state, with at least `pause` between two frames.
    pub fn follow<State: Send + Sync + 'static>(
        self: &Arc<Self>,
        name: &'static str,
        weight: Weight,
        state: &watch::Sender<State>,
        pause: Duration,
        describe: impl Fn(&State) -> Value + Send + 'static,
    ) {
        self.on_change(state, pause, move |recording, state| {
            recording.set_at(name, "", weight, now_ms(), describe(state));
        });
    }

    /// Calls `record` now, and after each change of the state for as long as that exists.
    pub fn on_change<State: Send + Sync + 'static>(
        self: &Arc<Self>,
        state: &watch::Sender<State>,
        pause: Duration,
        mut record: impl FnMut(&Self, &State) + Send + 'static,
    ) {
        let (mut unrecorded, mut changes) = (state.subscribe(), state.subscribe());
        unrecorded.mark_changed();
        let source: Source = Arc::new(Mutex::new(move |recording: &Self| {
            let state = unrecorded.borrow_and_update();
            if state.has_changed() {
                record(recording, &state);
            }
        }));
        source.lock()(self);
        self.sources.lock().push(source.clone());
        let recording = self.clone();
        tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                source.lock()(&recording);
                sleep(pause).await;
            }
        });
    }

    /// Records the changes that are still waiting for a pause to end.
    pub fn catch_up(&self) {
        let sources = self.sources.lock().clone();
        sources.iter().for_each(|source| source.lock()(self));
    }

    /// Forgets the past, for a lesson that begins. Every page starts over from the present values.
    pub fn restart(&self) {
        self.log.send_modify(|log| {
            let now = now_ms();
            log.last_sequence += 1;
            (log.thinned_through, log.begins_ms, log.restarted_ms) = (log.last_sequence, now, now);
            (log.frames, log.gaps, log.bytes, log.overdraft) = Default::default();
            for (part, latest) in std::mem::take(&mut log.values) {
                // The new recording must not open with the lesson before it.
                if part.name != "lesson" && !latest.value.is_null() {
                    let part = Part { name: part.name, key: part.key.clone() };
                    log.set(part, latest.weight, now, latest.value);
                }
            }
        });
    }
}

impl Log {
    fn set(&mut self, part: Part, weight: Weight, time_ms: i64, value: Value) -> bool {
        let (part, time_ms, patch) = match self.values.get_key_value(&part) {
            Some((part, latest)) => {
                (part.clone(), time_ms.max(latest.time_ms), patch::between(&latest.value, &value))
            }
            None => (Arc::new(part), time_ms, Some(patch::whole(&value))),
        };
        let Some(patch) = patch else { return false };
        self.push(part.clone(), weight, time_ms, &to_json(&patch));
        let (sequence, json) = (self.last_sequence, OnceLock::new());
        self.values.insert(part, Latest { sequence, time_ms, weight, value, json });
        self.keep_to_budget();
        true
    }

    fn push(&mut self, part: Arc<Part>, weight: Weight, time_ms: i64, payload: &str) {
        self.last_sequence += 1;
        let frame = Frame::new(self.last_sequence, time_ms, part, weight, payload);
        self.bytes += frame.line.len();
        self.frames.push(frame);
    }
}

impl Frame {
    const END: &str = "]\n";

    fn new(sequence: u64, time_ms: i64, part: Arc<Part>, weight: Weight, payload: &str) -> Self {
        let head = format!("data:[{sequence},{time_ms},\"{}\",{},", part.name, to_json(&part.key));
        let line = Bytes::from([&head, payload, Self::END].concat());
        Self { sequence, time_ms, part, weight, line, payload_start: head.len() }
    }

    fn payload(&self) -> Bytes {
        self.line.slice(self.payload_start..self.line.len() - Self::END.len())
    }
}

/// JSON escapes both kinds of line end, so the result is one line of a server-sent event.
fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("no map has a structure for a key")
}
