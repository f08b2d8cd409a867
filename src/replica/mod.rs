//! This broker's replicas: leadership, the ISR, the high watermark, and fetching.
//!
//! [`leader`], [`fence`] and `fetcher::truncation` hold the rules. [`partition`] applies them to
//! one log under one lock, [`control`] follows the controller's orders, [`isr`] writes to
//! ZooKeeper, [`fetch`] serves readers and [`fetcher`] copies from leaders.

mod control;
mod decision;
pub mod fence;
mod fetch;
pub mod fetcher;
mod interest;
mod isr;
pub mod leader;
mod metadata;
mod partition;
pub mod strays;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use control::{Appointment, RoleChange};
pub use fetch::{Answer, Fetch, Fetched, SessionRequest};
pub use leader::Leadership;
pub use metadata::{ClusterView, MetadataCache, MetadataUpdate, PartitionMetadata};
use parking_lot::{Mutex, RwLock};
pub use partition::{Acks, Commit, Partition, Position, Reader, Standing};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::mpsc;
use zurau_zk::Zookeeper;

use crate::config::{LiveSettings, TopicConfigs, keys};
use crate::ids::{BrokerId, LeaderEpoch, TopicName, TopicPartition};
use crate::log::{Log, LogManager};
use crate::protocol::ErrorCode;
use crate::quota::ReplicationThrottle;
use crate::record::Checked;
use crate::security::Dialer;

/// What every partition and fetcher of a broker shares.
struct Context {
    me: BrokerId,
    settings: Arc<LiveSettings>,
    metadata: Arc<MetadataCache>,
    dialer: Dialer,
    max_lag: Duration,
    /// Whether consumers are sent to followers, which must then learn the watermark at once.
    reads_from_followers: bool,
    isr_work: mpsc::UnboundedSender<isr::Work>,
    /// Held while ISR changes are being written to ZooKeeper.
    isr_writing: Arc<tokio::sync::Mutex<()>>,
    leader_throttle: ReplicationThrottle,
    follower_throttle: ReplicationThrottle,
    counters: Counters,
    roles: control::RoleWatchers,
}

#[derive(Default)]
pub struct Counters {
    pub isr_shrinks: Counter,
    pub isr_expansions: Counter,
}

pub struct Replicas {
    context: Arc<Context>,
    logs: Arc<LogManager>,
    topic_configs: Arc<TopicConfigs>,
    zookeeper: Zookeeper,
    /// Those that the controller has named since this broker started.
    partitions: RwLock<HashMap<TopicName, HashMap<i32, Arc<Partition>>>>,
    /// Held throughout each change of roles, so that those happen one at a time.
    fetchers: Mutex<fetcher::Fetchers>,
    sessions: fetch::Sessions,
    /// Held while an order of the controller is carried out, so that they take turns.
    pub orders: tokio::sync::Mutex<fence::OrderFence>,
}

impl Replicas {
    pub fn start(
        me: BrokerId,
        settings: Arc<LiveSettings>,
        topic_configs: Arc<TopicConfigs>,
        metadata: Arc<MetadataCache>,
        logs: Arc<LogManager>,
        zookeeper: Zookeeper,
        dialer: Dialer,
    ) -> Arc<Self> {
        let current = settings.current();
        let throttle = |rate| ReplicationThrottle::new(settings.clone(), rate);
        let max_lag = current.millis(keys::REPLICA_LAG_TIME_MAX_MS);
        let isr_writing = Arc::<tokio::sync::Mutex<()>>::default();
        let context = Arc::new(Context {
            me,
            metadata,
            dialer,
            max_lag,
            reads_from_followers: current.fetch_from_same_rack(),
            isr_work: isr::start(zookeeper.clone(), max_lag, isr_writing.clone()),
            isr_writing,
            leader_throttle: throttle(keys::LEADER_REPLICATION_THROTTLED_RATE),
            follower_throttle: throttle(keys::FOLLOWER_REPLICATION_THROTTLED_RATE),
            counters: Counters::default(),
            roles: control::RoleWatchers::default(),
            settings,
        });
        let slots = current.get(keys::MAX_INCREMENTAL_FETCH_SESSION_CACHE_SLOTS);
        Arc::new(Self {
            fetchers: Mutex::new(fetcher::Fetchers::new(context.clone())),
            sessions: fetch::Sessions::new(slots as usize),
            partitions: RwLock::default(),
            orders: Default::default(),
            context,
            logs,
            topic_configs,
            zookeeper,
        })
    }

    /// A replica on this broker, or the error that tells a client where it stands.
    pub fn partition(&self, topic: &str, index: i32) -> Result<Arc<Partition>, ErrorCode> {
        if let Some(partition) = self.partitions.read().get(topic).and_then(|all| all.get(&index)) {
            return Ok(partition.clone());
        }
        if self.context.metadata.view().partition(topic, index).is_none() {
            return Err(ErrorCode::UnknownTopicOrPartition);
        }
        let id = TopicName::new(topic).map(|topic| topic.partition(index));
        Err(match id {
            Ok(id) if self.logs.is_offline(&id) => ErrorCode::KafkaStorageError,
            _ => ErrorCode::NotLeaderOrFollower,
        })
    }

    pub fn all(&self) -> Vec<Arc<Partition>> {
        self.partitions.read().values().flat_map(HashMap::values).cloned().collect()
    }

    pub fn log(&self, id: &TopicPartition) -> Option<Arc<Log>> {
        self.logs.get(id)
    }

    pub fn counters(&self) -> &Counters {
        &self.context.counters
    }

    /// Appends one batch now, if this broker leads (in `epoch`, when that is given). The future
    /// tells whether it was committed in time; the append stands even if that is never awaited.
    pub fn append(
        &self,
        id: &TopicPartition,
        batch: Checked,
        acks: Acks,
        epoch: Option<LeaderEpoch>,
        timeout: Duration,
    ) -> impl Future<Output = Result<(), ErrorCode>> + Send + use<> {
        let commit = self.partition(&id.topic, id.partition).and_then(|partition| {
            let mut commits = partition.append(&mut [batch], acks, epoch);
            commits.pop().expect("one outcome for each batch")
        });
        let deadline = tokio::time::Instant::now() + timeout;
        async move {
            let committed = tokio::time::timeout_at(deadline, commit?).await;
            committed.unwrap_or(Err(ErrorCode::RequestTimedOut))
        }
    }

    /// Waits until the high watermark has reached the log's present end. False if this broker
    /// stops leading first.
    pub async fn all_committed(&self, id: &TopicPartition) -> bool {
        match self.partition(&id.topic, id.partition) {
            Ok(partition) => partition.all_committed().await,
            Err(_) => false,
        }
    }

    /// Gives logs their topic's current settings: those of one topic, or of all.
    pub fn reconfigure(&self, topic: Option<&TopicName>) {
        for log in self.logs.all() {
            let name = &log.partition().topic;
            if topic.is_none_or(|topic| topic == name) {
                log.set_config(self.topic_configs.get(name));
            }
        }
    }
}
