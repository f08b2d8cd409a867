//! The trace: the messages that this broker has sent and received, each with its cause.
//!
//! It is off unless [`turn_on`] has been called, and every hook first asks [`is_on`], which is one
//! relaxed load. While it is on, a [`Budget`] bounds its rate, and only the latest reports are kept.
//!
//! A cause is carried by the task. In a future that is wrapped in [`with_causes`], each report
//! names as its cause whatever that task last gave to [`set_cause`].

use std::cell::Cell;
use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::Either;
use itertools::Itertools;
use kafka_protocol::messages::ApiKey;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::Notify;

use crate::clock::now_us;
use crate::ids::BrokerId;

/// How much a new watcher is told of the past, and how far one may fall behind.
const KEPT_BYTES: usize = 2 << 20;
/// A batch ends with the report that takes it past this size.
const BATCH_BYTES: usize = 128 << 10;
/// How often a watcher hears that nothing has happened, which lets it order other brokers' reports.
const QUIET_BATCH_EVERY: Duration = Duration::from_millis(50);

static IS_ON: AtomicBool = AtomicBool::new(false);
static JOURNAL: LazyLock<Mutex<Journal>> = LazyLock::new(|| Mutex::new(Journal::new(now_us())));
static RECORDED: Notify = Notify::const_new();
/// It starts anywhere, so that a broker that has restarted does not repeat its numbers.
static CORRELATION_ID: LazyLock<AtomicI32> = LazyLock::new(|| fastrand::i32(..).into());

tokio::task_local! {
    static CAUSE: Cell<Option<Cause>>;
}

/// One end of a message. In JSON it is `zookeeper`, `broker:1` or `client:` and a client id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Party {
    Zookeeper,
    Broker(BrokerId),
    Client(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Request,
    Answer,
    /// The sender's end of a request to another broker, which adds only the cause.
    Sent,
    /// A request to ZooKeeper, with its outcome.
    Znode,
    Watch,
    /// A change to a replica's log or high watermark.
    Log,
    /// A decision, or something that was done to the cluster.
    Event,
    /// A count of what was left out.
    Omitted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A report of this broker, by its id.
    Report(u64),
    /// Another broker's answer to this broker's request with that correlation id.
    Answer(i32),
    /// A request that is left out of the trace, and whose appends are therefore left out too.
    Omitted,
}

/// What a broker says of one message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub kind: Kind,
    pub name: String,
    /// The other end. The kind gives the direction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<Party>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Joins the two ends of a message between brokers. See [`next_correlation_id`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correlation_id: Option<i32>,
    pub fields: Map<String, Value>,
}

/// What [`Watcher::next`] writes.
#[derive(Debug, Deserialize)]
pub struct Batch {
    /// No later batch has a report from before this time.
    pub until_us: i64,
    /// How many messages were left out since the last batch.
    pub omitted: u64,
    pub reports: Vec<Stamped>,
}

#[derive(Debug, Deserialize)]
pub struct Stamped {
    /// Rises with each report, also across restarts.
    pub id: u64,
    pub time_us: i64,
    pub report: Report,
}

/// Each has its own limit, so that a flood of one sort does not hide the others.
#[derive(Clone, Copy)]
pub enum Budget {
    /// Decisions, ZooKeeper's messages and the controller's requests.
    Control,
    /// Followers' fetches, and changes to logs.
    Replication,
    /// The first few requests of a connection in each second.
    QuietClient,
    BusyClient,
}

impl Budget {
    fn each_second(self) -> u32 {
        match self {
            Self::Control | Self::Replication => 2000,
            Self::QuietClient => 500,
            Self::BusyClient => 200,
        }
    }
}

pub fn turn_on() {
    IS_ON.store(true, Relaxed);
}

#[inline]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Lets the reports of a future have causes. While tracing is off it is left as it is.
pub fn with_causes<F: Future>(work: F) -> impl Future<Output = F::Output> {
    match is_on() {
        true => Either::Left(Box::pin(CAUSE.scope(Cell::new(None), work))),
        false => Either::Right(work),
    }
}

/// Whether the caller runs inside [`with_causes`].
pub fn has_causes() -> bool {
    CAUSE.try_with(|_| ()).is_ok()
}

#[inline]
pub fn cause() -> Option<Cause> {
    is_on().then(|| CAUSE.try_with(Cell::get).ok()?).flatten()
}

#[inline]
pub fn set_cause(cause: Option<Cause>) {
    if is_on() {
        // Outside `with_causes`, reports have no cause.
        let _ = CAUSE.try_with(|it| it.set(cause));
    }
}

/// A tracing broker numbers its requests across all its connections. Its id and a correlation id
/// then name one request to both ends, and the protocol needs no field for that.
pub fn next_correlation_id() -> i32 {
    CORRELATION_ID.fetch_add(1, Relaxed) & i32::MAX
}

/// Reports why the controller sends a request. Its receiver reports the request itself.
#[inline]
pub fn sending(api_key: i16, correlation_id: i32) {
    use ApiKey::{LeaderAndIsr, StopReplica, UpdateMetadata};
    if cause().is_some()
        && matches!(ApiKey::try_from(api_key), Ok(LeaderAndIsr | StopReplica | UpdateMetadata))
        && admit(Budget::Control)
    {
        let correlation_id = Some(correlation_id);
        Report { correlation_id, ..Report::new(Kind::Sent, "", None, Value::Null) }.record();
    }
}

/// Whether one more message may be reported in this second. If not, it is counted as omitted.
pub fn admit(budget: Budget) -> bool {
    JOURNAL.lock().admit(budget, now_us())
}

impl Report {
    /// The report gets the task's cause. `fields` is a JSON object, whose nulls are left out.
    pub fn new(kind: Kind, name: &str, peer: Option<Party>, fields: Value) -> Self {
        let mut fields = if let Value::Object(fields) = fields { fields } else { Map::new() };
        fields.retain(|_, value| !value.is_null());
        Self { kind, name: name.to_owned(), peer, cause: cause(), correlation_id: None, fields }
    }

    /// Returns the report as a cause for others.
    pub fn record(&self) -> Cause {
        self.record_at(None)
    }

    fn record_at(&self, time_us: Option<i64>) -> Cause {
        let json = serde_json::to_string(self).expect("a report's maps have text for keys");
        let id = {
            // The clock is read under the lock, so that no batch's promise can overtake a report.
            let mut journal = JOURNAL.lock();
            journal.push(time_us.unwrap_or_else(now_us), json.into())
        };
        RECORDED.notify_waiters();
        Cause::Report(id)
    }
}

/// A moment of which a report may still be made. Watchers are not told that it is past until this
/// is dropped.
pub struct Moment(i64);

impl Moment {
    pub fn now() -> Self {
        let (mut journal, time_us) = (JOURNAL.lock(), now_us());
        journal.open_moments.push(time_us);
        Self(time_us)
    }

    pub fn record(&self, report: &Report) -> Cause {
        report.record_at(Some(self.0))
    }
}

impl Drop for Moment {
    fn drop(&mut self) {
        let open = &mut JOURNAL.lock().open_moments;
        if let Some(place) = open.iter().position(|&time_us| time_us == self.0) {
            open.swap_remove(place);
        }
    }
}

/// A reader of the trace, which starts with the reports that are still kept.
#[derive(Default)]
pub struct Watcher {
    /// The id of the next report to read, and the journal's count of omitted ones at the last read.
    position: Option<(u64, u64)>,
}

impl Watcher {
    /// Waits briefly for reports, and gives a [`Batch`] as one line of JSON.
    pub async fn next(&mut self) -> String {
        let recorded = RECORDED.notified();
        if self.position.is_some_and(|(next, _)| next == JOURNAL.lock().next_id) {
            // A batch without reports is wanted too.
            let _ = tokio::time::timeout(QUIET_BATCH_EVERY, recorded).await;
        }
        let (until_us, omitted, reports) = {
            let journal = JOURNAL.lock();
            journal.read(self, now_us())
        };
        let reports = reports.iter().format_with(",", |(id, time_us, json), write| {
            write(&format_args!(r#"{{"id":{id},"time_us":{time_us},"report":{json}}}"#))
        });
        format!(r#"{{"until_us":{until_us},"omitted":{omitted},"reports":[{reports}]}}"#)
    }
}

/// A report's id, its time and its JSON.
type Stored = (u64, i64, Arc<str>);

#[derive(Default)]
struct Journal {
    /// Their ids follow each other without gaps, up to `next_id`.
    recent: VecDeque<Stored>,
    bytes: usize,
    next_id: u64,
    omitted: u64,
    open_moments: Vec<i64>,
    /// The second in which `spent` was counted, by budget.
    second: i64,
    spent: [u32; 4],
}

impl Journal {
    /// Ids start at the time, and so above those of any earlier process.
    fn new(now_us: i64) -> Self {
        Self { next_id: now_us.unsigned_abs(), ..Self::default() }
    }

    fn admit(&mut self, budget: Budget, now_us: i64) -> bool {
        if self.second != now_us / 1_000_000 {
            (self.second, self.spent) = (now_us / 1_000_000, [0; 4]);
        }
        let spent = &mut self.spent[budget as usize];
        let has_room = *spent < budget.each_second();
        *spent += u32::from(has_room);
        self.omitted += u64::from(!has_room);
        has_room
    }

    fn push(&mut self, time_us: i64, json: Arc<str>) -> u64 {
        let id = self.next_id;
        self.next_id += 1;
        self.bytes += json.len();
        self.recent.push_back((id, time_us, json));
        while self.bytes > KEPT_BYTES
            && let Some((_, _, oldest)) = self.recent.pop_front()
        {
            self.bytes -= oldest.len();
        }
        id
    }

    /// The fields of a watcher's next [`Batch`].
    fn read(&self, watcher: &mut Watcher, now_us: i64) -> (i64, u64, Vec<Stored>) {
        let oldest = self.next_id - self.recent.len() as u64;
        let (wanted, omitted_before) = watcher.position.unwrap_or((oldest, self.omitted));
        let first = wanted.max(oldest);
        let (mut unread, mut bytes) = (self.recent.range((first - oldest) as usize..), 0);
        let reports = unread.take_while_ref(|(_, _, json)| {
            let has_room = bytes < BATCH_BYTES;
            bytes += json.len();
            has_room
        });
        let reports = reports.cloned().collect_vec();
        watcher.position = Some((first + reports.len() as u64, self.omitted));
        let to_come = unread.map(|it| it.1).chain(self.open_moments.iter().copied());
        let omitted = self.omitted - omitted_before + (first - wanted);
        (to_come.fold(now_us, i64::min), omitted, reports)
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Zookeeper => write!(f, "zookeeper"),
            Self::Broker(id) => write!(f, "broker:{id}"),
            Self::Client(id) => write!(f, "client:{id}"),
        }
    }
}

impl From<Party> for String {
    fn from(party: Party) -> Self {
        party.to_string()
    }
}

impl TryFrom<String> for Party {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let party = match text.split_once(':') {
            Some(("client", id)) => Some(Self::Client(id.to_owned())),
            Some(("broker", id)) => id.parse().ok().map(Self::Broker),
            _ => (text == "zookeeper").then_some(Self::Zookeeper),
        };
        party.ok_or_else(|| format!("{text:?} is not ZooKeeper, a broker or a client"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_counted_and_leaves_room_for_the_controller() {
        let (mut journal, mut watcher) = (Journal::new(0), Watcher::default());
        journal.read(&mut watcher, 0);

        let admitted = (0..10_000).filter(|_| journal.admit(Budget::BusyClient, 5)).count();

        assert_eq!(admitted, 200);
        assert!(journal.admit(Budget::Control, 5));
        assert!(journal.admit(Budget::BusyClient, 1_000_005));
        assert_eq!(journal.read(&mut watcher, 0).1, 9800);
        assert_eq!(journal.read(&mut watcher, 0).1, 0);
    }

    #[test]
    fn a_slow_watcher_is_told_what_it_missed_and_is_promised_no_more_than_it_got() {
        let (mut journal, mut watcher) = (Journal::new(7), Watcher::default());
        journal.read(&mut watcher, 0);
        for time_us in 0..5000 {
            journal.push(time_us, "x".repeat(1024).into());
        }
        assert_eq!(journal.bytes, KEPT_BYTES);

        let (until_us, omitted, reports) = journal.read(&mut watcher, 9000);

        assert_eq!((omitted, reports.len()), (5000 - 2048, 128));
        assert_eq!(until_us, reports[127].1 + 1);
        while !journal.read(&mut watcher, 9000).2.is_empty() {}
        assert_eq!(journal.read(&mut watcher, 9000).0, 9000);
        journal.open_moments.push(8000);
        assert_eq!(journal.read(&mut watcher, 9000).0, 8000);
    }
}
