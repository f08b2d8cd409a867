//! A client's access to a cluster: broker addresses, pooled connections, metadata and retries, and
//! the errors of all of these.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use itertools::Itertools;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use kafka_protocol::messages::{FindCoordinatorRequest, MetadataRequest, MetadataResponse};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};
use zurau_wire::config::ConfigError;
use zurau_wire::ids::{Address, BrokerId, LeaderEpoch, TopicName, TopicPartition};
use zurau_wire::protocol::{self, ErrorCode, Request, StrBytes, Wire};

use crate::{ClientError, Connection, ConnectionOptions, Failure};

/// How long [`Cluster::call_any`] waits for one broker before it also asks the next.
const HEAD_START: Duration = Duration::from_millis(300);
const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);

/// A handle to a cluster, cheap to clone. Concurrent calls each use their own connection.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    bootstrap: Vec<Address>,
    options: ConnectionOptions,
    /// The latest address of every broker that has appeared in a response.
    brokers: Mutex<BTreeMap<BrokerId, Address>>,
    idle: Mutex<HashMap<Address, Connection>>,
}

/// The key of a FindCoordinator request: a group id or a transactional id.
#[derive(Clone, Copy)]
pub enum CoordinatorKey<'a> {
    Group(&'a str),
    Transaction(&'a str),
}

impl Cluster {
    /// Connects to nothing yet. The options' timeout also bounds each [`Self::retry`].
    pub fn new(bootstrap: Vec<Address>, options: ConnectionOptions) -> Self {
        let (brokers, idle) = Default::default();
        Self(Arc::new(Shared { bootstrap, options, brokers, idle }))
    }

    pub fn options(&self) -> &ConnectionOptions {
        &self.0.options
    }

    /// Fetches metadata from any broker, without retries.
    pub async fn metadata(&self, topics: Topics<'_>) -> Result<Metadata, ClusterError> {
        let mut metadata = Metadata::from(self.call_any(&topics.request()).await?);
        if let Topics::Named(names) | Topics::CreatedIfMissing(names) = topics
            && metadata.brokers.is_empty()
        {
            // The broker has had no UpdateMetadata yet, so it cannot know which topics exist.
            let untold = |name: &TopicName| (name.clone(), Err(ErrorCode::LeaderNotAvailable));
            metadata.topics = names.iter().map(untold).collect();
        }
        let addresses = metadata.brokers.iter().map(|(&id, broker)| (id, broker.address.clone()));
        self.0.brokers.lock().extend(addresses);
        Ok(metadata)
    }

    /// Finds the controller, without retries.
    pub async fn controller(&self) -> Result<BrokerId, ClusterError> {
        self.metadata(Topics::Named(&[])).await?.controller.ok_or(ClusterError::NoController)
    }

    /// Finds a coordinator, without retries.
    pub async fn coordinator(&self, of: CoordinatorKey<'_>) -> Result<BrokerId, ClusterError> {
        let (key, key_type, topic, setting) = match of {
            CoordinatorKey::Group(id) => {
                (id, 0, TopicName::CONSUMER_OFFSETS, "offsets.topic.replication.factor")
            }
            CoordinatorKey::Transaction(id) => {
                (id, 1, TopicName::TRANSACTION_STATE, "transaction.state.log.replication.factor")
            }
        };
        let request =
            FindCoordinatorRequest::default().with_key(protocol::text(key)).with_key_type(key_type);
        let found = self.call_any(&request).await?;
        if found.error_code == ErrorCode::CoordinatorNotAvailable.code() {
            return Err(ClusterError::NoCoordinator(topic, setting));
        }
        ClusterError::check(found.error_code, &found.error_message)?;
        let id = BrokerId(found.node_id.0);
        self.0.brokers.lock().insert(id, address(&found.host, found.port));
        Ok(id)
    }

    /// Sends one request to one broker, once.
    pub async fn call<R: Request>(
        &self,
        broker: BrokerId,
        request: &R,
    ) -> Result<R::Response, ClusterError> {
        let address = self.address_of(broker).await?;
        let connection = self.borrow(&address).await;
        let connection = connection.map_err(|error| ClusterError::Unreachable(broker, error))?;
        self.call_on(connection, request).await.map_err(|error| ClusterError::Failed(broker, error))
    }

    /// Sends a request that does no harm if several brokers get it, and takes the first answer.
    pub async fn call_any<R: Request>(&self, request: &R) -> Result<R::Response, ClusterError> {
        // An idle connection may have been closed, so its address is listed again further on.
        let mut candidates: Vec<Address> = self.0.idle.lock().keys().cloned().collect();
        let known: Vec<Address> = self.0.brokers.lock().values().cloned().collect();
        candidates.extend(self.0.bootstrap.iter().cloned().chain(known).unique());
        let mut candidates = candidates.into_iter();
        let mut attempts = FuturesUnordered::new();
        let mut failures = Vec::new();
        loop {
            attempts.extend(candidates.next().map(|address| async move {
                self.call_on(self.borrow(&address).await?, request).await
            }));
            match timeout(HEAD_START, attempts.next()).await {
                Ok(Some(Ok(response))) => return Ok(response),
                Ok(Some(Err(failure))) => failures.push(failure),
                Ok(None) => return Err(ClusterError::NoBroker(failures)),
                Err(_still_waiting) => {}
            }
        }
    }

    /// Opens a connection outside the pool, for pipelining or for long requests such as Fetch.
    pub async fn connect(&self, broker: BrokerId) -> Result<Connection, ClusterError> {
        let address = self.address_of(broker).await?;
        let opened = Connection::open(&address, &self.0.options).await;
        opened.map_err(|error| ClusterError::Unreachable(broker, error))
    }

    /// Repeats `attempt` after retriable errors, until the timeout. If no broker has ever answered,
    /// it fails at once, because the address is probably wrong.
    pub async fn retry<T, Attempt: Future<Output = Result<T, ClusterError>>>(
        &self,
        mut attempt: impl FnMut() -> Attempt,
    ) -> Result<T, ClusterError> {
        let mut backoff = self.backoff();
        loop {
            let error = match attempt().await {
                Err(error) if error.is_retriable() => error,
                settled => return settled,
            };
            let never_answered =
                matches!(error, ClusterError::NoBroker(_)) && self.0.brokers.lock().is_empty();
            if never_answered || !backoff.pause().await {
                return Err(error);
            }
        }
    }

    /// The backoff that [`Self::retry`] uses, for a caller with its own retry loop.
    pub fn backoff(&self) -> Backoff {
        Backoff::new(self.0.options.timeout)
    }

    async fn address_of(&self, broker: BrokerId) -> Result<Address, ClusterError> {
        let known = || self.0.brokers.lock().get(&broker).cloned();
        if known().is_none() {
            self.metadata(Topics::Named(&[])).await?;
        }
        known().ok_or(ClusterError::UnknownBroker(broker))
    }

    async fn borrow(&self, address: &Address) -> Result<Connection, ClientError> {
        let mut idle = self.0.idle.lock().remove(address);
        // The broker may have restarted since, or have closed the connection for its idleness.
        idle.take_if(|connection| connection.closed().now_or_never().is_some());
        match idle {
            Some(connection) => Ok(connection),
            None => Connection::open(address, &self.0.options).await,
        }
    }

    /// Returns the connection to the pool only after a response, so that a cancelled call cannot
    /// leave a half-read response there.
    async fn call_on<R: Request>(
        &self,
        mut connection: Connection,
        request: &R,
    ) -> Result<R::Response, ClientError> {
        let response = connection.call(request).await?;
        self.0.idle.lock().insert(connection.address().clone(), connection);
        Ok(response)
    }
}

/// Exponential backoff between attempts, up to a deadline.
pub struct Backoff {
    deadline: Instant,
    delay: Duration,
}

impl Backoff {
    pub fn new(limit: Duration) -> Self {
        Self { deadline: Instant::now() + limit, delay: FIRST_BACKOFF }
    }

    /// Sleeps before the next attempt. Returns false at once if the deadline leaves no time for it.
    pub async fn pause(&mut self) -> bool {
        if Instant::now() + self.delay >= self.deadline {
            return false;
        }
        sleep(self.delay).await;
        self.delay = LONGEST_BACKOFF.min(self.delay * 2);
        true
    }
}

/// One broker's view of the cluster.
#[derive(Clone, Debug)]
pub struct Metadata {
    pub cluster_id: Option<String>,
    pub controller: Option<BrokerId>,
    pub brokers: BTreeMap<BrokerId, LiveBroker>,
    /// A topic's partitions are in order.
    pub topics: BTreeMap<TopicName, Result<Vec<PartitionMetadata>, ErrorCode>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LiveBroker {
    pub address: Address,
    pub rack: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PartitionMetadata {
    pub partition: i32,
    pub leader: Option<BrokerId>,
    pub leader_epoch: Option<LeaderEpoch>,
    pub replicas: Vec<BrokerId>,
    pub isr: Vec<BrokerId>,
    pub offline_replicas: Vec<BrokerId>,
}

/// Which topics to ask about.
#[derive(Clone, Copy)]
pub enum Topics<'a> {
    All,
    Named(&'a [TopicName]),
    /// Those that do not exist are created, if the broker allows that.
    CreatedIfMissing(&'a [TopicName]),
}

impl Topics<'_> {
    pub(crate) fn request(self) -> MetadataRequest {
        let named = |name: &TopicName| MetadataRequestTopic::default().with_name(Some(name.wire()));
        MetadataRequest::default()
            .with_allow_auto_topic_creation(matches!(self, Self::CreatedIfMissing(_)))
            .with_topics(match self {
                Self::All => None,
                Self::Named(names) | Self::CreatedIfMissing(names) => {
                    Some(names.iter().map(named).collect())
                }
            })
    }
}

impl Metadata {
    pub fn partitions(&self, topic: &TopicName) -> Result<&[PartitionMetadata], ErrorCode> {
        let found = self.topics.get(topic).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        found.as_deref().map_err(|&code| code)
    }

    pub fn partition(&self, partition: &TopicPartition) -> Result<&PartitionMetadata, ErrorCode> {
        let partitions = self.partitions(&partition.topic)?;
        let found = partitions.binary_search_by_key(&partition.partition, |one| one.partition);
        found.map(|index| &partitions[index]).map_err(|_| ErrorCode::UnknownTopicOrPartition)
    }

    pub fn leader(&self, partition: &TopicPartition) -> Result<BrokerId, ErrorCode> {
        self.partition(partition)?.leader.ok_or(ErrorCode::LeaderNotAvailable)
    }
}

impl From<MetadataResponse> for Metadata {
    fn from(response: MetadataResponse) -> Self {
        let brokers = response.brokers.iter().map(|broker| {
            let rack = broker.rack.as_deref().map(str::to_owned);
            let address = address(&broker.host, broker.port);
            (BrokerId(broker.node_id.0), LiveBroker { address, rack })
        });
        let topics = response.topics.iter().filter_map(|topic| {
            let partitions = topic.partitions.iter().map(PartitionMetadata::from);
            let partitions = partitions.sorted_by_key(|one| one.partition).collect();
            let name = TopicName::new(topic.name.as_ref()?).ok()?;
            Some((name, protocol::outcome(topic.error_code).map(|()| partitions)))
        });
        Self {
            cluster_id: response.cluster_id.as_deref().map(str::to_owned),
            controller: BrokerId::known(response.controller_id.0),
            brokers: brokers.collect(),
            topics: topics.collect(),
        }
    }
}

impl From<&MetadataResponsePartition> for PartitionMetadata {
    fn from(partition: &MetadataResponsePartition) -> Self {
        Self {
            partition: partition.partition_index,
            leader: BrokerId::known(partition.leader_id.0),
            leader_epoch: LeaderEpoch::known(partition.leader_epoch),
            replicas: protocol::broker_ids(&partition.replica_nodes),
            isr: protocol::broker_ids(&partition.isr_nodes),
            offline_replicas: protocol::broker_ids(&partition.offline_replicas),
        }
    }
}

pub(super) fn address(host: &str, port: i32) -> Address {
    Address { host: host.to_owned(), port: port.try_into().unwrap_or(0) }
}

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("No broker answers ({}); check the address, and that a broker runs there", list(.0))]
    NoBroker(Vec<ClientError>),
    #[error(
        "Cannot reach broker {0} at the address that it advertises ({1}); check that it runs, and \
         its advertised.listeners"
    )]
    Unreachable(BrokerId, ClientError),
    /// The request may or may not have been applied.
    #[error("A request to broker {0} failed ({1})")]
    Failed(BrokerId, ClientError),
    #[error("Broker {0} is not among the cluster's live brokers")]
    UnknownBroker(BrokerId),
    #[error("The cluster has no controller; check that its brokers can reach ZooKeeper")]
    NoController,
    #[error(
        "No coordinator is available; {0} needs a live leader, and cannot be created with fewer \
         brokers than {1}"
    )]
    NoCoordinator(&'static str, &'static str),
    /// An error code from a broker, with the broker's message if it sent one.
    #[error("{}", .message.clone().unwrap_or_else(|| explain(*.code)))]
    Refused { code: ErrorCode, message: Option<String> },
}

fn list(errors: &[ClientError]) -> String {
    errors.iter().unique_by(|error| &error.address).join("; ")
}

/// Advice for an error code, because most responses have no error message.
fn explain(code: ErrorCode) -> String {
    use ErrorCode::*;
    let advice = match code {
        TopicAuthorizationFailed
        | GroupAuthorizationFailed
        | ClusterAuthorizationFailed
        | TransactionalIdAuthorizationFailed => "this user needs an ACL; see `zurau acls --list`",
        InvalidSessionTimeout => {
            "set session.timeout.ms between the broker's group.min.session.timeout.ms and \
             group.max.session.timeout.ms"
        }
        InvalidTransactionTimeout => {
            "keep transaction.timeout.ms within the broker's transaction.max.timeout.ms"
        }
        InconsistentGroupProtocol => "use the partition.assignment.strategy of the other members",
        FencedInstanceId => "give each consumer a group.instance.id of its own",
        GroupMaxSizeReached => "stop a member, or raise the broker's group.max.size",
        NotEnoughReplicas | NotEnoughReplicasAfterAppend => {
            "fewer replicas than min.insync.replicas are in sync, and `zurau status` shows why"
        }
        _ => return format!("The broker answered {code}"),
    };
    format!("The broker answered {code}: {advice}")
}

/// A Java broker names a topic's unknown setting, but gives no hint of the right name.
fn with_hint(message: &str) -> String {
    match message.strip_prefix("Unknown topic config name: ").filter(|name| !name.contains(' ')) {
        Some(name) => ConfigError::UnknownTopicSetting(name.to_owned()).to_string(),
        None => message.to_owned(),
    }
}

impl ClusterError {
    /// The result that a response's `error_code` and `error_message` stand for.
    pub fn check(code: i16, message: &Option<StrBytes>) -> Result<(), Self> {
        let message = message.as_deref().filter(|text| !text.is_empty()).map(with_hint);
        protocol::outcome(code).map_err(|code| Self::Refused { code, message })
    }

    pub fn code(&self) -> Option<ErrorCode> {
        match *self {
            Self::Refused { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Whether the same request may succeed later, perhaps at another broker.
    pub fn is_retriable(&self) -> bool {
        match self {
            Self::Failed(_, error) => {
                matches!(error.failure, Failure::TimedOut(_) | Failure::Frame(_))
            }
            Self::Refused { code, .. } => code.is_retriable(),
            _ => true,
        }
    }
}

impl From<ErrorCode> for ClusterError {
    fn from(code: ErrorCode) -> Self {
        Self::Refused { code, message: None }
    }
}
