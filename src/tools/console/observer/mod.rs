//! Follows a cluster from outside, and keeps the last known state of anything unreachable.
//!
//! ZooKeeper is followed through watches ([`znodes`]). Brokers and groups are polled once a second
//! ([`probe`], [`groups`]), and zurau brokers also stream their decisions. Those that trace their
//! messages stream these too ([`trace`]), which are then put in order ([`sequencer`]) and thinned
//! out ([`folding`]).

mod folding;
mod groups;
mod layout;
mod messages;
mod probe;
mod replica;
mod sequencer;
mod series;
mod timeline;
mod trace;
mod znodes;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use zurau_client::ConnectionOptions;
use zurau_client::admin::Admin;
use zurau_client::cluster::Cluster;
use zurau_wire::clock::now_ms;
use zurau_wire::decision::Decision;
use zurau_wire::ids::{Address, BrokerId, TopicName};
use zurau_wire::security::Dialer;
pub use zurau_wire::trace::{Kind as MessageKind, Party};
use zurau_zk::Zookeeper;

pub use self::groups::Groups;
pub use self::layout::Layout;
pub use self::messages::{Message, Messages};
pub use self::probe::{BrokerClient, ClusterStats};
pub use self::replica::{Payload, RecordView};
pub use self::sequencer::Item;
use self::sequencer::Sequencer;
pub use self::timeline::{Event, Lane, Timeline};
use super::pictures::Pictures;
use super::recording::{Recording, sources};
use crate::broker_http::HttpClient;

const CLIENT_ID: &str = "zurau-console";
/// The timeout of periodic requests. A broker that takes longer is shown as unresponsive.
const POLL_TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout of requests that a user started.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How far a subscriber may fall behind.
const UNREAD_ITEMS: usize = 8192;

/// How the cluster is reached.
#[derive(Default)]
pub struct ClusterAddress {
    pub zookeeper: String,
    /// A broker is called at its first listener with this dialer's protocol.
    pub dialer: Dialer,
    /// The file that the dialer was made from, for the commands that the page offers.
    pub command_config: Option<PathBuf>,
}

pub struct Observer {
    pub route: ClusterAddress,
    pub layout: watch::Sender<Arc<Layout>>,
    pub stats: watch::Sender<ClusterStats>,
    pub groups: watch::Sender<Groups>,
    pub timeline: watch::Sender<Timeline>,
    pub messages: watch::Sender<Messages>,
    /// The brokers that trace their messages, or did so when they last ran.
    pub tracing: watch::Sender<BTreeSet<BrokerId>>,
    sequencer: Mutex<Sequencer>,
    items: broadcast::Sender<Item>,
    /// The start of the names whose events are left out.
    left_out: OnceLock<&'static str>,
    pub recording: Arc<Recording>,
    pub pictures: Pictures,
    session: Mutex<Option<Zookeeper>>,
    http_client: HttpClient,
    /// Every broker that has been seen registered, where it was last seen.
    broker_clients: Mutex<BTreeMap<BrokerId, BrokerClient>>,
}

impl Observer {
    /// Observes until the tasks are dropped. Only a malformed address or login is an error: a
    /// ZooKeeper that is down is waited for.
    pub async fn start(route: ClusterAddress) -> anyhow::Result<(Arc<Self>, JoinSet<()>)> {
        let options = znodes::options(&route.zookeeper)?;
        let first_attempt = Zookeeper::connect(options.clone()).await;
        if let Err(error @ zurau_zk::Error::InvalidConnectString { .. }) = first_attempt {
            return Err(error.into());
        }
        let observer = Arc::new(Self {
            http_client: HttpClient::new(route.command_config.as_deref())?,
            route,
            layout: watch::Sender::default(),
            stats: watch::Sender::default(),
            groups: watch::Sender::default(),
            timeline: watch::Sender::default(),
            messages: watch::Sender::default(),
            tracing: watch::Sender::default(),
            sequencer: Mutex::default(),
            items: broadcast::Sender::new(UNREAD_ITEMS),
            left_out: OnceLock::new(),
            recording: Recording::new(),
            pictures: Pictures::default(),
            session: Mutex::default(),
            broker_clients: Mutex::default(),
        });
        sources::record(&observer);
        let mut tasks = JoinSet::new();
        tasks.spawn(znodes::follow(observer.clone(), options, first_attempt));
        tasks.spawn(probe::follow_brokers(observer.clone()));
        tasks.spawn(probe::measure_traffic(observer.clone()));
        tasks.spawn(groups::follow(observer.clone()));
        tasks.spawn(trace::publish(observer.clone()));
        Ok((observer, tasks))
    }

    pub fn layout(&self) -> Arc<Layout> {
        self.layout.borrow().clone()
    }

    /// The messages and layouts from now on, in their final order.
    pub fn subscribe(&self) -> broadcast::Receiver<Item> {
        self.items.subscribe()
    }

    pub fn zookeeper(&self) -> anyhow::Result<Zookeeper> {
        self.session.lock().clone().context("ZooKeeper is out of reach")
    }

    pub fn broker_client(&self, broker: BrokerId) -> anyhow::Result<BrokerClient> {
        let broker_client = self.broker_clients.lock().get(&broker).cloned();
        let protocol = self.route.dialer.protocol().name();
        broker_client
            .with_context(|| format!("Broker {broker} has not been seen listening for {protocol}"))
    }

    /// A new client of the brokers that are registered.
    pub fn client(&self, client_id: &str) -> Cluster {
        self.dial(self.layout().bootstrap(), client_id, REQUEST_TIMEOUT)
    }

    fn polling_client(&self, bootstrap: Vec<Address>) -> Cluster {
        self.dial(bootstrap, CLIENT_ID, POLL_TIMEOUT)
    }

    fn dial(&self, bootstrap: Vec<Address>, client_id: &str, timeout: Duration) -> Cluster {
        let options = ConnectionOptions::new(client_id, timeout);
        Cluster::new(bootstrap, options.secured(self.route.dialer.clone()))
    }

    pub fn admin(&self) -> Admin {
        Admin::new(self.client(CLIENT_ID))
    }

    /// Puts one of our own observations on the timeline, and among the messages.
    pub fn note(&self, lane: Lane, time_ms: i64, what: &impl Decision) {
        let event = Event::at(time_ms, what);
        self.sequencer.lock().observed(lane, &event, Instant::now());
        self.add_to_timeline(lane, event);
    }

    fn add_to_timeline(&self, lane: Lane, event: Event) {
        if !self.is_left_out(&event.facts) {
            self.timeline.send_modify(|timeline| timeline.push(lane, event));
        }
    }

    /// Gives this topic's messages a limit of their own, so that other traffic cannot hide them.
    pub fn prefer_topic(&self, topic: &TopicName) {
        self.sequencer.lock().folder.prefer(topic);
    }

    /// Drops the events of the topics, groups, transactions and users whose names start like this.
    pub fn leave_out(&self, prefix: &'static str) {
        self.left_out.get_or_init(|| prefix);
    }

    fn is_left_out(&self, facts: &Map<String, Value>) -> bool {
        self.left_out.get().is_some_and(|prefix| timeline::concerns(facts, prefix))
    }
}

/// Sleeps between two polls. The pause grows with the time that the poll took, to limit the load on
/// a large cluster. It ends on a multiple of `beat`, so that all brokers are polled at the same
/// moment and no follower seems to be ahead of its leader.
pub async fn pause_between_polls(beat: Duration, round_began: Instant) {
    sleep((round_began.elapsed() * 3).min(4 * POLL_INTERVAL)).await;
    let beat_ms = beat.as_millis() as u64;
    sleep(Duration::from_millis(beat_ms - now_ms() as u64 % beat_ms)).await;
}
