//! A client's way into a cluster: who its brokers are, and connections to them.

mod error;
mod metadata;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use itertools::Itertools;
use kafka_protocol::messages::FindCoordinatorRequest;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use zurau_wire::ids::{Address, BrokerId, TopicName};
use zurau_wire::protocol::{self, ErrorCode, Request};

pub use self::error::ClusterError;
use self::metadata::address;
pub use self::metadata::{LiveBroker, Metadata, PartitionMetadata, Topics};
use super::{ClientError, Connection, ConnectionOptions};

/// How long a question that any broker can answer is left with one before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(300);
const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);

/// Cheap to clone. Calls may overlap: each has a connection to itself while it lasts.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    bootstrap: Vec<Address>,
    options: ConnectionOptions,
    /// Every broker that was ever heard of, at its latest address.
    brokers: Mutex<BTreeMap<BrokerId, Address>>,
    idle: Mutex<HashMap<Address, Connection>>,
}

/// What a coordinator is wanted for: a group, or a transactional id.
#[derive(Clone, Copy)]
pub enum Coordinated<'a> {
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

    /// Asks any broker, once.
    pub async fn metadata(&self, topics: Topics<'_>) -> Result<Metadata, ClusterError> {
        let mut metadata = Metadata::from(self.call_any(&topics.request()).await?);
        if let Topics::Named(names) | Topics::CreatedIfMissing(names) = topics
            && metadata.brokers.is_empty()
        {
            // No controller has spoken to the broker yet, so it cannot know what exists.
            let untold = |name: &TopicName| (name.clone(), Err(ErrorCode::LeaderNotAvailable));
            metadata.topics = names.iter().map(untold).collect();
        }
        let addresses = metadata.brokers.iter().map(|(&id, broker)| (id, broker.address.clone()));
        self.0.brokers.lock().extend(addresses);
        Ok(metadata)
    }

    /// Asks any broker, once.
    pub async fn controller(&self) -> Result<BrokerId, ClusterError> {
        self.metadata(Topics::Named(&[])).await?.controller.ok_or(ClusterError::NoController)
    }

    /// Asks any broker, once.
    pub async fn coordinator(&self, of: Coordinated<'_>) -> Result<BrokerId, ClusterError> {
        let (key, key_type, topic, setting) = match of {
            Coordinated::Group(id) => {
                (id, 0, TopicName::CONSUMER_OFFSETS, "offsets.topic.replication.factor")
            }
            Coordinated::Transaction(id) => {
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
        // An idle connection may have been closed meanwhile, so its address gets a second turn.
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

    /// A new connection for the caller to keep, for pipelining or for requests that a broker holds.
    pub async fn connect(&self, broker: BrokerId) -> Result<Connection, ClusterError> {
        let address = self.address_of(broker).await?;
        let opened = Connection::open(&address, &self.0.options).await;
        opened.map_err(|error| ClusterError::Unreachable(broker, error))
    }

    /// Repeats `attempt` while it fails retriably and the timeout has not passed. A cluster that
    /// has never answered is not waited for: the address is more likely wrong than early.
    pub async fn retry<T, Attempt: Future<Output = Result<T, ClusterError>>>(
        &self,
        mut attempt: impl FnMut() -> Attempt,
    ) -> Result<T, ClusterError> {
        let mut patience = self.patience();
        loop {
            let error = match attempt().await {
                Err(error) if error.is_retriable() => error,
                settled => return settled,
            };
            let never_answered =
                matches!(error, ClusterError::NoBroker(_)) && self.0.brokers.lock().is_empty();
            if never_answered || !patience.pause().await {
                return Err(error);
            }
        }
    }

    /// The pauses of [`Self::retry`], for a caller with a loop of its own.
    pub fn patience(&self) -> Patience {
        Patience::new(self.0.options.timeout)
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

    /// The connection is kept only if it answered, so a cancelled call leaves nothing half read.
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

/// Growing pauses between attempts, up to a deadline.
pub struct Patience {
    deadline: Instant,
    backoff: Duration,
}

impl Patience {
    pub fn new(limit: Duration) -> Self {
        Self { deadline: Instant::now() + limit, backoff: FIRST_BACKOFF }
    }

    /// False, at once, if there is no time for another attempt.
    pub async fn pause(&mut self) -> bool {
        if Instant::now() + self.backoff >= self.deadline {
            return false;
        }
        sleep(self.backoff).await;
        self.backoff = LONGEST_BACKOFF.min(self.backoff * 2);
        true
    }
}
