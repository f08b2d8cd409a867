//! The broker's metrics, in Prometheus's format.
//!
//! - Most are read off the broker's state at each scrape, and cost nothing else: `scrape.rs`,
//!   `replicas.rs` and `process.rs`, which write to a `page.rs`.
//! - Requests are counted by each connection's [`Meter`], into `requests.rs` by API and into
//!   `traffic.rs` by client and topic. `ranking.rs` chooses which names get a series of their own.
//! - `lag.rs` watches the groups, and `logins.rs` keeps the failed logins.
//!
//! Clients choose names, so every metric that has one in a label has a bound on its series.

mod error_codes;
mod lag;
mod logins;
mod meter;
mod page;
mod process;
mod ranking;
mod replicas;
mod requests;
mod scrape;
mod traffic;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use kafka_protocol::messages::ProduceRequest;
use parking_lot::Mutex;
use tokio::sync::Notify;
use zurau_wire::clock;
use zurau_wire::config::{Settings, keys};
use zurau_wire::histogram::Histogram;
use zurau_wire::protocol::Api;
use zurau_wire::security::{Dialer, HandshakeError};

pub use self::error_codes::ErrorCodes;
use self::lag::GroupLags;
use self::logins::FailedLogins;
pub use self::meter::{Handled, Meter};
use self::requests::Requests;
pub use self::scrape::{Scope, scrape};
use self::traffic::{Clients, Topics};
use super::Broker;
use super::close::CloseReason;
use super::limits::ConnectionLimits;
use crate::replication::MetadataCache;

pub struct Metrics {
    /// `zurau.metrics.enable`. Without it only what is read at a scrape is reported.
    is_counting: bool,
    requests: Requests,
    clients: Mutex<Clients>,
    topics: Mutex<Topics>,
    logins: Mutex<FailedLogins>,
    lags: Mutex<Arc<GroupLags>>,
    zookeeper_latency: Histogram,
    scraped: Notify,
    /// Scrapes take turns, so that any number of them keeps only one thread busy.
    scraping: tokio::sync::Mutex<()>,
    connections: Arc<ConnectionLimits>,
    metadata: Arc<MetadataCache>,
    started_ms: i64,
}

impl Metrics {
    pub fn new(
        settings: &Settings,
        connections: Arc<ConnectionLimits>,
        metadata: Arc<MetadataCache>,
    ) -> Arc<Self> {
        let now = Instant::now();
        Arc::new(Self {
            is_counting: settings.get(keys::ZURAU_METRICS_ENABLE),
            requests: Requests::new(),
            clients: Mutex::new(Clients::new(now)),
            topics: Mutex::new(Topics::new(now)),
            logins: Mutex::default(),
            lags: Mutex::default(),
            zookeeper_latency: Histogram::default(),
            scraped: Notify::new(),
            scraping: tokio::sync::Mutex::default(),
            connections,
            metadata,
            started_ms: clock::now_ms(),
        })
    }

    /// Counts every error in a response, at whatever depth.
    pub fn note_errors<R: ErrorCodes>(&self, response: &R::Response) {
        R::each_code(response, |code| self.note_error::<R>(code));
    }

    pub fn note_error<R: ErrorCodes>(&self, code: i16) {
        if code != 0 && self.is_counting {
            self.requests.count_error(Api::of::<R>(), code);
        }
    }

    /// Counts the failures of which a client learns by the end of its connection.
    pub fn note_close(&self, listener: &str, peer: IpAddr, reason: &CloseReason) {
        match reason {
            CloseReason::Handshake(error) => self.note_failed_handshake(listener, peer, error),
            CloseReason::Rejected(_) | CloseReason::UnknownMechanism => {
                self.note_failed_login(listener, "", peer);
            }
            CloseReason::Unacknowledged(code) => self.note_error::<ProduceRequest>(code.code()),
            _ => {}
        }
    }

    pub fn note_failed_handshake(&self, listener: &str, peer: IpAddr, error: &HandshakeError) {
        match error {
            HandshakeError::Login { user, .. } => self.note_failed_login(listener, user, peer),
            _ => self.logins.lock().count_tls_failure(),
        }
    }

    pub fn note_failed_login(&self, listener: &str, user: &str, peer: IpAddr) {
        self.logins.lock().count(listener, user, peer, clock::now_ms());
    }
}

/// Does the measuring that a scrape must not wait for.
pub async fn run(broker: Arc<Broker>, dialer: Dialer) {
    if broker.metrics.is_counting {
        tokio::join!(lag::monitor(&broker, dialer), time_zookeeper(&broker));
    }
}

/// A broker's own requests are too rare for a graph. So after each scrape it times a `sync`, which
/// goes through the ensemble's leader as a write does.
async fn time_zookeeper(broker: &Broker) {
    loop {
        broker.metrics.scraped.notified().await;
        let started = Instant::now();
        if broker.zookeeper.is_connected() && broker.zookeeper.catch_up().await.is_ok() {
            broker.metrics.zookeeper_latency.observe(started.elapsed(), 1);
        }
    }
}
