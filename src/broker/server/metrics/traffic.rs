//! The load of each client and user, and the traffic of each topic.
//!
//! A connection takes a lock once to get its [`Counters`], and from then on only adds to them. They
//! are emptied into a [`Ranking`] at each scrape, and whenever too many have piled up.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use zurau_wire::ids::TopicName;

use super::page::{OTHER, Page, label, seconds};
use super::ranking::{Ranking, add};
use crate::replication::MetadataCache;

/// How many get series of their own.
const MOST_CLIENTS: usize = 100;
const MOST_USERS: usize = 100;
pub const MOST_TOPICS: usize = 1000;
/// A client that has done nothing for this long is no longer shown.
const FORGET_AFTER: Duration = Duration::from_secs(3600);
/// Counters are emptied between scrapes once there are this many, and twice as many as were left.
const LEAST_PILE: usize = 4096;
/// In a client's rank, a request counts as much as this many bytes.
const REQUEST_WEIGHT: u64 = 1024;

/// The places in a client's counters. Times are in microseconds.
#[derive(Clone, Copy)]
pub enum Load {
    Requests,
    ReceivedBytes,
    SentBytes,
    Handling,
    Throttled,
}
pub const LOADS: usize = 5;

/// The places in a topic's counters.
#[derive(Clone, Copy)]
pub enum Flow {
    ProducedBytes,
    ProducedRecords,
    FetchedBytes,
    ReplicatedBytes,
}
pub const FLOWS: usize = 4;

/// Has a cache line to itself, so that busy neighbours do not slow each other.
#[repr(align(64))]
pub struct Counters<const N: usize>([AtomicU64; N]);

impl<const N: usize> Counters<N> {
    fn new() -> Arc<Self> {
        Arc::new(Self([const { AtomicU64::new(0) }; N]))
    }

    pub fn add(&self, place: usize, count: u64) {
        if count > 0 {
            self.0[place].fetch_add(count, Relaxed);
        }
    }

    /// Returns what has been counted, if anything, and whether a connection may count more.
    fn empty(self: &mut Arc<Self>) -> (Option<[u64; N]>, bool) {
        // This is asked first, or a connection's last counts could come between the two.
        let is_held = Arc::get_mut(self).is_none();
        let take = |it: &AtomicU64| if it.load(Relaxed) == 0 { 0 } else { it.swap(0, Relaxed) };
        (Some(self.0.each_ref().map(take)).filter(|counts| *counts != [0; N]), is_held)
    }
}

/// A user and a client id.
type Client = [Arc<str>; 2];

pub struct Clients {
    /// Each connection has its own, so that those of one client do not contend.
    counters: Vec<(Client, Arc<Counters<LOADS>>)>,
    largest_pile: usize,
    clients: Ranking<Client, LOADS>,
    users: Ranking<Arc<str>, LOADS>,
}

impl Clients {
    pub fn new(now: Instant) -> Self {
        let weigh = |&[requests, received, sent, ..]: &[u64; LOADS]| {
            requests * REQUEST_WEIGHT + received + sent
        };
        Self {
            counters: Vec::new(),
            largest_pile: LEAST_PILE,
            clients: Ranking::new(MOST_CLIENTS, weigh, now),
            users: Ranking::new(MOST_USERS, weigh, now),
        }
    }

    pub fn counters(&mut self, user: &str, client_id: &str) -> Arc<Counters<LOADS>> {
        if self.counters.len() >= self.largest_pile {
            self.collect();
        }
        self.counters.push_mut(([label(user), label(client_id)], Counters::new())).1.clone()
    }

    fn collect(&mut self) {
        let (mut clients, mut users, now) = (HashMap::new(), HashMap::new(), Instant::now());
        self.counters.retain_mut(|(client, counters)| {
            let (counts, is_held) = counters.empty();
            if let Some(counts) = counts {
                add(clients.entry(client.clone()).or_insert([0; LOADS]), &counts);
                add(users.entry(client[0].clone()).or_insert([0; LOADS]), &counts);
            }
            is_held
        });
        self.largest_pile = LEAST_PILE.max(2 * self.counters.len());
        self.clients.update(clients, now);
        self.users.update(users, now);
        self.clients.retain(|_, idle| idle < FORGET_AFTER);
        self.users.retain(|_, idle| idle < FORGET_AFTER);
    }

    /// Returns what writes the series, which can then be done without the lock.
    pub fn report(&mut self) -> impl FnOnce(&mut Page) + use<> {
        self.collect();
        let (clients, users) = (self.clients.rows(), self.users.rows());
        move |page| {
            let clients = clients.iter().map(|(client, counts)| {
                (client.as_ref().map_or([OTHER; 2], |[user, id]| [&**user, &**id]), counts)
            });
            write_loads(page, "client", ["user", "client_id"], clients);
            let users = users.iter().map(|(user, it)| ([user.as_deref().unwrap_or(OTHER)], it));
            write_loads(page, "user", ["user"], users);
        }
    }
}

fn write_loads<'a, const N: usize>(
    page: &mut Page,
    whose: &str,
    keys: [&str; N],
    rows: impl Iterator<Item = ([&'a str; N], &'a [u64; LOADS])> + Clone,
) {
    for (load, name, help) in [
        (Load::Requests, "requests", "Requests"),
        (Load::ReceivedBytes, "received_bytes", "Bytes of requests"),
        (Load::SentBytes, "sent_bytes", "Bytes of responses"),
        (Load::Handling, "handling_seconds", "Time for which requests kept a thread busy"),
        (Load::Throttled, "throttled_seconds", "Pauses that quotas demanded"),
    ] {
        let value = |count| if name.ends_with("seconds") { seconds(count) } else { count as f64 };
        let rows = rows.clone().map(|(labels, counts)| (labels, value(counts[load as usize])));
        page.counters(&format!("{whose}_{name}"), &format!("{help}, by {whose}"), keys, rows);
    }
}

pub struct Topics {
    counters: HashMap<TopicName, Arc<Counters<FLOWS>>>,
    largest_pile: usize,
    ranking: Ranking<TopicName, FLOWS>,
}

impl Topics {
    pub fn new(now: Instant) -> Self {
        let weigh =
            |&[produced, _, fetched, replicated]: &[u64; FLOWS]| produced + fetched + replicated;
        let ranking = Ranking::new(MOST_TOPICS, weigh, now);
        Self { counters: HashMap::new(), largest_pile: LEAST_PILE, ranking }
    }

    pub fn counters(&mut self, topic: &TopicName) -> Arc<Counters<FLOWS>> {
        if self.counters.len() >= self.largest_pile {
            self.collect();
        }
        self.counters.entry(topic.clone()).or_insert_with(Counters::new).clone()
    }

    fn collect(&mut self) {
        let mut counted = HashMap::new();
        self.counters.retain(|topic, counters| {
            let (counts, is_held) = counters.empty();
            counted.extend(counts.map(|counts| (topic.clone(), counts)));
            is_held
        });
        self.largest_pile = LEAST_PILE.max(2 * self.counters.len());
        self.ranking.update(counted, Instant::now());
    }

    /// Returns what writes the series, which can then be done without the lock.
    pub fn report(&mut self, metadata: &MetadataCache) -> impl FnOnce(&mut Page) + use<> {
        self.collect();
        let view = metadata.view();
        self.ranking.retain(|topic, _| view.topics.contains_key(topic));
        let topics = self.ranking.rows();
        move |page| {
            for (flow, name, help) in [
                (Flow::ProducedBytes, "topic_produced_bytes", "Bytes that producers appended"),
                (Flow::ProducedRecords, "topic_produced_records", "Records that they appended"),
                (Flow::FetchedBytes, "topic_fetched_bytes", "Bytes sent to consumers"),
                (Flow::ReplicatedBytes, "topic_replicated_bytes", "Bytes sent to followers"),
            ] {
                let rows = topics.iter().map(|(topic, counts)| {
                    ([topic.as_deref().unwrap_or(OTHER)], counts[flow as usize])
                });
                page.counters(name, help, ["topic"], rows);
            }
        }
    }
}
