//! The pictures of the live view, and the polling that puts their data into the recording.
//!
//! Brokers are asked once for each thing that is shown, however many pages show it.

mod details;
mod replicas;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{broadcast, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use zurau_wire::ids::{BrokerId, Offset, TopicName, TopicPartition};

use super::Observer;
use super::observer::pause_between_polls;
use super::recording::Weight;

/// How long a lesson waits for a fresh look. A broker that has just been frozen gives none.
const LONGEST_SETTLING: Duration = Duration::from_secs(1);

/// What a step of a lesson shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Picture {
    /// The ends of the replicas' logs, or the offsets around one.
    Replicas { topic: TopicName, partitions: Vec<i32>, around: Option<Offset> },
    /// The sequence of messages, or the way of one record.
    Messages { follow: Option<RecordPlace> },
    /// A group's members, with their commits and lag in these topics.
    Group { group: String, topics: Vec<TopicName> },
    /// A replica's files, by default the leader's, and the lookup of an offset or a time.
    Segments {
        topic: TopicName,
        partition: i32,
        broker: Option<BrokerId>,
        offset: Option<Offset>,
        time: Option<i64>,
    },
    /// The last records, with their keys.
    Records { topic: TopicName, partition: i32 },
    /// Records written and committed each second, and the backlog.
    Traffic { topic: TopicName },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordPlace {
    pub topic: TopicName,
    pub partition: i32,
    pub offset: Offset,
}

/// Polls for as long as somebody holds it.
pub type Polling = Arc<JoinSet<()>>;
/// A partition, and the offset around which it is read.
type Window = (TopicPartition, Option<Offset>);
/// Each poller holds a copy until it has taken a fresh look.
type LookRequest = mpsc::Sender<()>;

pub struct Pictures {
    logs: Mutex<BTreeMap<Window, Weak<JoinSet<()>>>>,
    /// The partition that pages show unless their reader picks another.
    chosen: Mutex<Option<Polling>>,
    shown: Mutex<Shown>,
    look_requests: broadcast::Sender<LookRequest>,
}

/// The polling for a lesson's picture.
#[derive(Default)]
struct Shown {
    picture: Option<Picture>,
    logs: Vec<Polling>,
    details: JoinSet<()>,
}

impl Default for Pictures {
    fn default() -> Self {
        let (logs, chosen, shown) = Default::default();
        Self { logs, chosen, shown, look_requests: broadcast::Sender::new(4) }
    }
}

impl Picture {
    /// The logs that it draws, or beside which a reader can look at the replicas.
    fn windows(&self) -> Vec<Window> {
        let one = |topic: &TopicName, partition| (topic.partition(partition), None);
        match self {
            Self::Replicas { topic, partitions, around } => {
                partitions.iter().map(|&index| (topic.partition(index), *around)).collect()
            }
            Self::Messages { follow } => {
                follow.iter().map(|record| one(&record.topic, record.partition)).collect()
            }
            Self::Group { topics, .. } => topics.iter().take(1).map(|it| one(it, 0)).collect(),
            Self::Segments { topic, partition, .. } | Self::Records { topic, partition } => {
                vec![one(topic, *partition)]
            }
            Self::Traffic { topic } => vec![one(topic, 0)],
        }
    }
}

impl Observer {
    /// Records the data of a lesson's picture, in place of the last one's.
    pub fn show(self: &Arc<Self>, picture: Option<&Picture>) {
        let mut shown = self.pictures.shown.lock();
        let Some(picture) = picture else { return *shown = Shown::default() };
        if shown.picture.replace(picture.clone()).as_ref() == Some(picture) {
            return;
        }
        // A picture without logs keeps the last ones, so that a truncation meanwhile is seen.
        let windows = picture.windows();
        if let Some((first, _)) = windows.first() {
            self.choose(first);
            shown.logs =
                windows.into_iter().map(|(id, around)| self.watch_log(id, around)).collect();
        }
        shown.details = JoinSet::new();
        shown.details.spawn(details::record(self.clone(), picture.clone(), self.pace()));
    }

    /// Makes a partition the one that pages show by default, and records it from now on.
    pub fn choose(self: &Arc<Self>, partition: &TopicPartition) {
        let mut chosen = self.pictures.chosen.lock();
        *chosen = Some(self.watch_log(partition.clone(), None));
        self.recording.set("chosen", Weight::Decision, partition);
    }

    /// Records a partition's replicas for as long as the result is held.
    pub fn watch_log(self: &Arc<Self>, id: TopicPartition, around: Option<Offset>) -> Polling {
        let mut logs = self.pictures.logs.lock();
        logs.retain(|_, polling| polling.strong_count() > 0);
        let known = logs.entry((id.clone(), around)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let polling = Arc::new(replicas::record(self, id, around));
            *known = Arc::downgrade(&polling);
            polling
        })
    }

    /// Records a fresh look at everything that is shown, so that the picture of this moment is not
    /// one poll behind what a lesson has just measured.
    pub async fn settle(&self) {
        let (request, mut all_done) = mpsc::channel(1);
        drop(self.pictures.look_requests.send(request));
        let _ = timeout(LONGEST_SETTLING, all_done.recv()).await;
        self.recording.catch_up();
    }

    fn pace(&self) -> Pace {
        let all_requests = self.pictures.look_requests.clone();
        let requests = Some(all_requests.subscribe());
        Pace { all_requests, requests, serving: None, began: Instant::now() }
    }
}

/// The pauses of one poller, which [`Observer::settle`] cuts short.
struct Pace {
    all_requests: broadcast::Sender<LookRequest>,
    /// `None` while the poller's broker does not answer, so that no lesson waits for it.
    requests: Option<broadcast::Receiver<LookRequest>>,
    serving: Option<LookRequest>,
    began: Instant,
}

impl Pace {
    async fn pause(&mut self, beat: Duration, was_answered: bool) {
        self.serving = None;
        if was_answered {
            let requests = self.requests.get_or_insert_with(|| self.all_requests.subscribe());
            tokio::select! {
                () = pause_between_polls(beat, self.began) => {}
                Ok(request) = requests.recv() => self.serving = Some(request),
            }
        } else {
            self.requests = None;
            // The time of a timeout must not lengthen the pause.
            pause_between_polls(beat, Instant::now()).await;
        }
        self.began = Instant::now();
    }
}
