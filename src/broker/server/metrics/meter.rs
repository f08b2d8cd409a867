//! Counts and times the requests of one connection.
//!
//! A small Produce takes about a microsecond, so those that arrive together are summed up in plain
//! fields. The clock is read, and shared counters are touched, once for all of them.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ProduceRequest;
use zurau_wire::histogram::micros;
use zurau_wire::ids::TopicName;
use zurau_wire::protocol::Api;

use super::Metrics;
use super::requests::Phase;
use super::traffic::{Counters, FLOWS, Flow, LOADS, Load};
use crate::server::Call;

pub struct Meter {
    metrics: Arc<Metrics>,
    /// When the requests that are being served, or are next, had been read.
    read_at: Instant,
    has_queue: bool,
    peer: Peer,
    /// What has not yet been added to the client's counters.
    load: [u64; LOADS],
    topics: HashMap<TopicName, Arc<Counters<FLOWS>>>,
    /// The number and the bytes of the produces that have been taken, but not yet appended.
    taken: (u64, u64),
    answered: Option<AnsweredProduces>,
    /// The API of the answers that are to be sent, their number, and since when they are ready.
    unsent: Option<(&'static Api, u64, Instant)>,
}

enum Peer {
    /// It has made no request under its present user and client id.
    Unknown,
    Client(Arc<Counters<LOADS>>),
    /// Replication and the controller's requests would always be the busiest, and are no client's.
    Broker,
}

/// Produces that were appended together, and are answered together.
struct AnsweredProduces {
    arrived: Instant,
    appended: Instant,
    answered: Instant,
    count: u64,
}

/// A request other than Produce, whose answer is ready.
pub struct Handled {
    pub api: &'static Api,
    pub size: usize,
    pub started: Instant,
    /// For how long it kept a thread busy.
    pub busy: Duration,
    pub throttle: Duration,
}

impl Meter {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            metrics,
            read_at: Instant::now(),
            has_queue: false,
            peer: Peer::Unknown,
            load: [0; LOADS],
            topics: HashMap::new(),
            taken: (0, 0),
            answered: None,
            unsent: None,
        }
    }

    fn is_off(&self) -> bool {
        !self.metrics.is_counting
    }

    /// Whether whole requests have been read and not yet begun. It is told before and after taking
    /// some.
    pub fn note_queue(&mut self, has_queue: bool) {
        if has_queue && !self.has_queue && !self.is_off() {
            self.read_at = Instant::now();
        }
        self.has_queue = has_queue;
    }

    /// The user or the client id changes.
    pub fn forget_client(&mut self) {
        self.publish_load();
        if let Peer::Client(_) = self.peer {
            self.peer = Peer::Unknown;
        }
    }

    /// The peer has made a request that only a broker may make.
    pub fn mark_as_broker(&mut self) {
        self.peer = Peer::Broker;
    }

    fn count_request(&mut self, call: &Call, size: usize, throttle: Duration) {
        if let Peer::Unknown = self.peer {
            let counters = self.metrics.clients.lock().counters(&call.user, &call.client_id);
            self.peer = Peer::Client(counters);
        }
        self.load[Load::Requests as usize] += 1;
        self.load[Load::ReceivedBytes as usize] += size as u64;
        if !throttle.is_zero() {
            self.load[Load::Throttled as usize] += micros(throttle);
            self.metrics.requests.shard().throttled_micros.fetch_add(micros(throttle), Relaxed);
        }
    }

    fn publish_load(&mut self) {
        let load = take(&mut self.load);
        if let Peer::Client(counters) = &self.peer {
            load.into_iter().enumerate().for_each(|(place, count)| counters.add(place, count));
        }
    }

    fn topic(&mut self, topic: &TopicName, count: impl FnOnce(&Counters<FLOWS>)) {
        if let Some(counters) = self.topics.get(topic) {
            return count(counters);
        }
        // A follower's connection can outlast any number of topics.
        if self.topics.len() == self.topics.capacity() && !self.topics.is_empty() {
            let view = self.metrics.metadata.view();
            self.topics.retain(|topic, _| view.topics.contains_key(topic));
            self.topics.reserve(self.topics.len());
        }
        let counters = self.metrics.topics.lock().counters(topic);
        count(&counters);
        self.topics.insert(topic.clone(), counters);
    }

    pub fn produce_taken(&mut self, call: &Call, size: usize, throttle: Duration) {
        if !self.is_off() {
            self.count_request(call, size, throttle);
            self.taken = (self.taken.0 + 1, self.taken.1 + size as u64);
        }
    }

    pub fn appended(&mut self, topic: &TopicName, bytes: usize, records: i64) {
        if bytes > 0 && !self.is_off() {
            self.topic(topic, |counters| {
                counters.add(Flow::ProducedBytes as usize, bytes as u64);
                counters.add(Flow::ProducedRecords as usize, records as u64);
            });
        }
    }

    /// All produces that were taken have been appended, after they `waited` for a new leader or a
    /// coordinator. Returns the time, for [`Self::produce_answered`].
    pub fn produces_appended(&mut self, arrived: Instant, waited: Duration) -> Instant {
        if self.is_off() {
            return arrived;
        }
        let ((count, bytes), now) = (take(&mut self.taken), Instant::now());
        let (shard, busy) = (self.metrics.requests.shard(), (now - arrived).saturating_sub(waited));
        let api = shard.api(Api::of::<ProduceRequest>());
        shard.produced_bytes.fetch_add(bytes, Relaxed);
        api.requests.fetch_add(count, Relaxed);
        api.spend(Phase::Queued, arrived - self.read_at, count);
        // They shared the thread, so its time counts once.
        api.spend(Phase::Handling, busy, 1);
        if !waited.is_zero() {
            api.spend(Phase::Waiting, waited, count);
        }
        self.load[Load::Handling as usize] += micros(busy);
        self.publish_load();
        now
    }

    pub fn produce_answered(&mut self, arrived: Instant, appended: Instant) {
        let is_off = self.is_off();
        match &mut self.answered {
            _ if is_off => {}
            Some(run) if run.arrived == arrived => run.count += 1,
            _ => {
                self.publish_answered();
                let answered = Instant::now();
                self.answered = Some(AnsweredProduces { arrived, appended, answered, count: 1 });
            }
        }
    }

    fn publish_answered(&mut self) {
        let Some(run) = self.answered.take() else { return };
        let api = Api::of::<ProduceRequest>();
        let counters = self.metrics.requests.shard().api(api);
        counters.durations.observe(run.answered - run.arrived, run.count);
        counters.spend(Phase::Waiting, run.answered - run.appended, run.count);
        self.unsent.get_or_insert((api, 0, run.answered)).1 += run.count;
    }

    /// Records of one partition are about to be sent to a consumer, or else to another broker.
    pub fn fetched(&mut self, topic: &TopicName, bytes: usize, is_consumer: bool) {
        if bytes == 0 || self.is_off() {
            return;
        }
        let flow = if is_consumer { Flow::FetchedBytes } else { Flow::ReplicatedBytes };
        self.topic(topic, |counters| counters.add(flow as usize, bytes as u64));
        if is_consumer {
            self.metrics.requests.shard().fetched_bytes.fetch_add(bytes as u64, Relaxed);
        }
    }

    pub fn handled(&mut self, call: &Call, request: Handled) {
        if self.is_off() {
            return;
        }
        let (Handled { api, size, started, busy, throttle }, now) = (request, Instant::now());
        self.count_request(call, size, throttle);
        self.load[Load::Handling as usize] += micros(busy);
        let counters = self.metrics.requests.shard().api(api);
        counters.requests.fetch_add(1, Relaxed);
        counters.durations.observe(now - started, 1);
        counters.spend(Phase::Queued, started - self.read_at, 1);
        counters.spend(Phase::Handling, busy, 1);
        counters.spend(Phase::Waiting, (now - started).saturating_sub(busy), 1);
        self.unsent = Some((api, 1, now));
    }

    /// Precedes the sending, so that whoever has an answer finds its request in the metrics.
    pub fn sending(&mut self, bytes: usize) {
        if !self.is_off() {
            self.publish_answered();
            self.load[Load::SentBytes as usize] += bytes as u64;
            self.publish_load();
        }
    }

    pub fn sent(&mut self) {
        if let Some((api, count, since)) = self.unsent.take() {
            self.metrics.requests.shard().api(api).spend(Phase::Sending, since.elapsed(), count);
        }
    }
}
