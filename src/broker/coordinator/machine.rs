//! The interface between a coordinator, which is a state machine without I/O, and its driver.
//!
//! A coordinator gets requests, the time and the results of its work. It returns [`Effect`]s:
//! batches to append, decisions to log and tasks to run. Write results arrive in log order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zurau_wire::decision::Decision;
use zurau_wire::ids::{ProducerEpoch, ProducerId};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Marker;

use super::Unreadable;

/// The state machine for one partition of an internal topic. Requests are its own methods.
pub trait Coordinator: Sized + Send + 'static {
    type Settings: Clone + Send + Sync;
    type Record: InternalRecord + Send + Sync;
    /// The state that replaying the partition's log builds.
    type Stored: Default + Send;
    type Decision: Decision + Send;
    /// Work for the driver other than appending, such as sending transaction markers.
    type Task: Send;

    fn replay(stored: &mut Self::Stored, entry: &Entry<Self::Record>);

    /// Creates the coordinator from the state of a log that has been replayed to its end.
    fn resume(stored: Self::Stored, settings: Self::Settings, now: Now) -> Self;

    /// Reports the result of the oldest [`Effect::Write`] that has none yet. After an error, such
    /// as a timeout, the batch may still be in the log.
    fn written(&mut self, result: Result<(), ErrorCode>, now: Now);

    /// When [`Self::tick`] is next due.
    fn deadline(&self) -> Instant;

    /// Does what is due, if anything.
    fn tick(&mut self, now: Now);

    /// What the calls so far have asked for, to be carried out in this order.
    fn take_effects(&mut self) -> Vec<Effect<Self>>;
}

pub enum Effect<C: Coordinator> {
    Write(Arc<Entry<C::Record>>),
    Decide(C::Decision),
    Run(C::Task),
}

/// A record of an internal topic. One without a value is a tombstone.
pub trait InternalRecord: Sized {
    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Self, Unreadable>;

    fn key(&self) -> Vec<u8>;

    fn value(&self) -> Option<Vec<u8>>;
}

/// One batch of the log.
#[derive(Debug, PartialEq, Eq)]
pub enum Entry<R> {
    Records(Vec<R>),
    /// Records that count only once a marker commits them.
    Transactional(Producer, Vec<R>),
    Marker(Producer, Marker),
}

impl<R> Entry<R> {
    pub fn records(&self) -> &[R] {
        match self {
            Self::Records(records) | Self::Transactional(_, records) => records,
            Self::Marker(..) => &[],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
}

/// The time by both clocks. Timeouts use `instant`, so that setting the wall clock ends no session.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    /// Milliseconds since 1970.
    pub timestamp: i64,
}

/// Converts milliseconds from a request or a record. A negative value counts as zero.
pub fn millis(field: i32) -> Duration {
    Duration::from_millis(field.try_into().unwrap_or(0))
}

/// Where the response to a request goes. Dropping it, as a coordinator does when it resigns,
/// answers NOT_COORDINATOR.
pub struct Reply<T>(Box<dyn FnOnce(Result<T, ErrorCode>) + Send>);

impl<T> Reply<T> {
    /// `deliver` must not block.
    pub fn new(deliver: impl FnOnce(Result<T, ErrorCode>) + Send + 'static) -> Self {
        Self(Box::new(deliver))
    }

    pub fn send(self, answer: Result<T, ErrorCode>) {
        self.0(answer);
    }
}

/// A coordinator's effects, and for each write in flight the action `S` to take on its result.
pub struct Outbox<C: Coordinator, S> {
    effects: Vec<Effect<C>>,
    in_flight: VecDeque<(Arc<Entry<C::Record>>, S)>,
}

impl<C: Coordinator, S> Default for Outbox<C, S> {
    fn default() -> Self {
        Self { effects: Vec::new(), in_flight: VecDeque::new() }
    }
}

impl<C: Coordinator, S> Outbox<C, S> {
    pub fn write(&mut self, entry: Entry<C::Record>, after_write: S) {
        let entry = Arc::new(entry);
        self.effects.push(Effect::Write(entry.clone()));
        self.in_flight.push_back((entry, after_write));
    }

    pub fn decide(&mut self, decision: C::Decision) {
        self.effects.push(Effect::Decide(decision));
    }

    pub fn run(&mut self, task: C::Task) {
        self.effects.push(Effect::Run(task));
    }

    pub fn take_effects(&mut self) -> Vec<Effect<C>> {
        std::mem::take(&mut self.effects)
    }

    pub fn records_in_flight(&self) -> impl Iterator<Item = &C::Record> {
        self.in_flight.iter().flat_map(|(entry, _)| entry.records())
    }

    pub fn finish_oldest_write(&mut self) -> (Arc<Entry<C::Record>>, S) {
        self.in_flight.pop_front().expect("each write has one result")
    }
}

/// Packs tombstones, in order, into batches far below any usual `max.message.bytes`.
pub fn tombstone_batches<R: InternalRecord>(tombstones: Vec<R>) -> Vec<Vec<R>> {
    const BATCH_BYTES: usize = 16 * 1024;
    const RECORD_OVERHEAD: usize = 16;
    let mut batches: Vec<Vec<R>> = Vec::new();
    let mut room = 0;
    for tombstone in tombstones {
        let size = tombstone.key().len() + RECORD_OVERHEAD;
        match batches.last_mut() {
            Some(batch) if size <= room => batch.push(tombstone),
            _ => {
                batches.push(vec![tombstone]);
                room = BATCH_BYTES;
            }
        }
        room = room.saturating_sub(size);
    }
    batches
}

pub fn is_too_large(error: ErrorCode) -> bool {
    matches!(error, ErrorCode::MessageTooLarge | ErrorCode::RecordListTooLarge)
}

/// Translates the error of a failed append for a client, which knows nothing of the internal
/// partition. The codes for a timeout and for too large a record depend on the request.
pub fn write_error(error: ErrorCode, timed_out: ErrorCode, too_large: ErrorCode) -> ErrorCode {
    use ErrorCode::*;
    match error {
        UnknownTopicOrPartition | NotEnoughReplicas | NotEnoughReplicasAfterAppend => {
            CoordinatorNotAvailable
        }
        NotLeaderOrFollower | FencedLeaderEpoch | KafkaStorageError => NotCoordinator,
        RequestTimedOut => timed_out,
        _ if is_too_large(error) => too_large,
        _ => error,
    }
}
