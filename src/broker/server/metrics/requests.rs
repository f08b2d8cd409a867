//! The requests of each API: how many, how long they took and where, and their errors.

use std::num::NonZero;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread::available_parallelism;
use std::time::Duration;

use itertools::Itertools;
use zurau_wire::histogram::{Counts, Histogram, micros};
use zurau_wire::protocol::{Api, ErrorCode, TRANSACTION_ABORTABLE};

use super::page::{Page, seconds};

const MOST_SHARDS: usize = 32;
/// Kafka's error codes run from -1 up. Any that lies beyond these counts as -1.
const CODES: usize = 128;

/// Where a request spends its time.
#[derive(Clone, Copy)]
pub enum Phase {
    /// Read, but behind earlier requests of its connection or held back by a quota.
    Queued,
    /// Keeping a thread busy.
    Handling,
    /// Waiting for replicas, records, a group's members, the disk or ZooKeeper.
    Waiting,
    Sending,
}

const PHASES: [&str; 4] = ["queued", "handling", "waiting", "sending"];

#[derive(Default)]
pub struct ApiCounters {
    pub requests: AtomicU64,
    pub durations: Histogram,
    phases: [AtomicU64; PHASES.len()],
}

impl ApiCounters {
    pub fn spend(&self, phase: Phase, time: Duration, requests: u64) {
        self.phases[phase as usize].fetch_add(micros(time) * requests, Relaxed);
    }
}

/// What some of the threads have counted. Threads that share no shard share no cache line.
#[repr(align(128))]
pub struct Shard {
    apis: Box<[ApiCounters]>,
    pub produced_bytes: AtomicU64,
    pub fetched_bytes: AtomicU64,
    pub throttled_micros: AtomicU64,
}

impl Shard {
    pub fn api(&self, api: &Api) -> &ApiCounters {
        &self.apis[api.key as usize]
    }
}

pub struct Requests {
    shards: Box<[Shard]>,
    /// By API key, and then by code.
    errors: Box<[[AtomicU64; CODES]]>,
}

impl Requests {
    pub fn new() -> Self {
        let keys = 0..=Api::all().last().map_or(0, |api| api.key);
        let shard = |_| Shard {
            apis: keys.clone().map(|_| ApiCounters::default()).collect(),
            produced_bytes: AtomicU64::new(0),
            fetched_bytes: AtomicU64::new(0),
            throttled_micros: AtomicU64::new(0),
        };
        let cores = available_parallelism().map_or(1, NonZero::get);
        Self {
            shards: (0..cores.min(MOST_SHARDS)).map(shard).collect(),
            errors: keys.clone().map(|_| [const { AtomicU64::new(0) }; CODES]).collect(),
        }
    }

    /// The calling thread's.
    pub fn shard(&self) -> &Shard {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed));
        &self.shards[NUMBER.with(|number| number % self.shards.len())]
    }

    pub fn count_error(&self, api: &Api, code: i16) {
        let counters = &self.errors[api.key as usize];
        let place = usize::try_from(code).ok().filter(|&code| code < CODES);
        // No error has the code 0, so its place is free for -1.
        counters[place.unwrap_or(0)].fetch_add(1, Relaxed);
    }

    fn sum(&self, counter: impl Fn(&Shard) -> &AtomicU64) -> u64 {
        self.shards.iter().map(|shard| counter(shard).load(Relaxed)).fold(0, u64::wrapping_add)
    }

    pub fn write(&self, page: &mut Page) {
        let produced = self.sum(|it| &it.produced_bytes);
        page.counter("produced_bytes", "Bytes of Produce requests", produced);
        page.counter("fetched_bytes", "Bytes sent to consumers", self.sum(|it| &it.fetched_bytes));
        let throttled = seconds(self.sum(|it| &it.throttled_micros));
        page.counter("throttled_seconds", "Pauses that quotas demanded of clients", throttled);

        let counted = Api::all().iter().map(|api| (api, self.sum(|it| &it.api(api).requests)));
        let used = counted.filter(|&(_, requests)| requests > 0).collect_vec();
        let requests = used.iter().map(|(api, requests)| ([api.name()], requests));
        page.counters("requests", "Requests that were served", ["api"], requests);

        let durations = used.iter().map(|(api, _)| {
            let shards = self.shards.iter().map(|shard| shard.api(api).durations.read());
            ([api.name()], shards.sum::<Counts>())
        });
        let help = "Time from the start of work on a request to its answer, waiting included";
        page.histograms("request_duration_seconds", help, ["api"], durations);

        let phases = used.iter().cartesian_product(0..PHASES.len()).map(|((api, _), phase)| {
            ([api.name(), PHASES[phase]], seconds(self.sum(|it| &it.api(api).phases[phase])))
        });
        let help = "Time that requests spent queued, being handled, waiting and being sent";
        page.counters("request_phase_seconds", help, ["api", "phase"], phases);

        let errors = Api::all().iter().cartesian_product(0..CODES).filter_map(|(api, place)| {
            let count = self.errors[api.key as usize][place].load(Relaxed);
            (count > 0).then(|| ([api.name().to_owned(), error_name(place)], count))
        });
        let help = "Errors in responses, one for each partition or other item that has one";
        page.counters("request_errors", help, ["api", "error"], errors);
    }
}

/// Kafka's name for the error, such as `NOT_ENOUGH_REPLICAS`.
fn error_name(code: usize) -> String {
    let error = ErrorCode::try_from_code(code as i16).unwrap_or(ErrorCode::UnknownServerError);
    let words = match error {
        TRANSACTION_ABORTABLE => "TransactionAbortable".to_owned(),
        ErrorCode::Unknown(code) => return code.to_string(),
        _ => format!("{error:?}"),
    };
    let mut name = String::new();
    for letter in words.chars() {
        name.extend((letter.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_uppercase());
    }
    name
}
