//! The transaction coordinators of this broker, as its handlers see them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::timeout;
use zurau_client::ConnectionOptions;
use zurau_wire::config::{LiveSettings, keys};
use zurau_wire::ids::{BrokerId, CoordinatorEpoch, ProducerEpoch, ProducerId, TopicName};
use zurau_wire::protocol::{ErrorCode, InterBrokerVersion, TRANSACTION_ABORTABLE};
use zurau_wire::record::Compression;
use zurau_wire::security::Dialer;
use zurau_zk::Zookeeper;

use super::channel::{Channels, Transport};
use super::markers::{MARKER_SENDER, MarkerSender, MarkerWriter};
use super::producer_ids::ProducerIds;
use super::{
    InitRequest, Markers, State, TransactionCoordinator, TransactionRecord, TransactionSettings,
    TransactionalId, Verification,
};
use crate::controller::ControllerClient;
use crate::coordinator::{
    CoordinatorHandle, CoordinatorManager, Job, Producer, Setup, coordinator_partition,
};
use crate::group::Groups;
use crate::replication::{Acks, MetadataCache, ReplicaManager};

/// How long a write, and so its connection, waits to be verified before its producer must retry.
const VERIFICATION_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a coordinator may take over a refusal. The leader's next verifications wait behind it.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Transactions {
    me: BrokerId,
    metadata: Arc<MetadataCache>,
    pub markers: Arc<MarkerWriter>,
    verifiers: Channels<Verification>,
    /// When each broker made the newest connection on which it has sent markers to this one.
    marker_connections: Mutex<HashMap<BrokerId, Instant>>,
    manager: Arc<CoordinatorManager<TransactionCoordinator>>,
    producer_ids: ProducerIds,
    max_timeout_ms: i32,
}

impl Transactions {
    pub fn start(
        me: BrokerId,
        live: &Arc<LiveSettings>,
        replicas: Arc<ReplicaManager>,
        metadata: Arc<MetadataCache>,
        groups: Groups,
        zookeeper: Zookeeper,
        dialer: Dialer,
    ) -> Self {
        let settings = &*live.current();
        let controller = (settings.level().allocates_producer_ids())
            .then(|| ControllerClient::new(me, live.clone(), dialer.clone(), metadata.clone()));
        let timeout = settings.millis(keys::REQUEST_TIMEOUT_MS);
        let transport = |role| Transport {
            metadata: metadata.clone(),
            listener: settings.inter_broker_listener().to_owned(),
            options: ConnectionOptions::new(format!("broker-{me}{role}"), timeout)
                .secured(dialer.clone())
                .between_brokers(InterBrokerVersion::of(settings)),
        };
        let writer = Arc::new(MarkerWriter { me, replicas: replicas.clone(), groups, timeout });
        let sender = Arc::new(MarkerSender::new(transport(MARKER_SENDER), writer.clone()));
        let setup = Setup {
            replicas,
            settings: TransactionSettings::new(settings),
            runner: Box::new(move |markers, epoch| send_markers(sender.clone(), markers, epoch)),
            resumes_when_committed: true,
            load_buffer: settings.get(keys::TRANSACTION_STATE_LOG_LOAD_BUFFER_SIZE) as usize,
            compression: Compression::None,
            acks: Acks::All,
            write_timeout: timeout,
        };
        Self {
            markers: writer,
            verifiers: Channels::new(transport("-txn-verifier")),
            marker_connections: Mutex::default(),
            manager: CoordinatorManager::start(
                TopicName::transaction_state(),
                metadata.clone(),
                setup,
            ),
            producer_ids: ProducerIds::new(me, zookeeper, controller),
            max_timeout_ms: settings.get(keys::TRANSACTION_MAX_TIMEOUT_MS),
            me,
            metadata,
        }
    }

    pub fn coordinator(
        &self,
        id: &str,
    ) -> Result<CoordinatorHandle<TransactionCoordinator>, ErrorCode> {
        if id.is_empty() { Err(ErrorCode::InvalidRequest) } else { self.manager.coordinator(id) }
    }

    /// Asks the coordinator, wherever it is. `marked_under` is the highest coordinator epoch among
    /// the producer's last markers in the partitions. COORDINATOR_NOT_AVAILABLE means that there is
    /// no verdict.
    pub async fn verify(
        &self,
        asked: Verification,
        marked_under: CoordinatorEpoch,
    ) -> Result<(), ErrorCode> {
        use ErrorCode::*;
        let (id, first) = (asked.id.clone(), asked.partitions.first().cloned());
        let answer = match self.find_coordinator(&id, marked_under) {
            None => None,
            Some(broker) if broker == self.me => Some(self.verify_here(asked).await),
            Some(broker) => timeout(VERIFICATION_TIMEOUT, self.verifiers.send(broker, asked))
                .await
                .ok()
                .flatten(),
        };
        let Err(error) = answer.unwrap_or(Err(CoordinatorNotAvailable)) else { return Ok(()) };
        let (code, reason) = match error {
            InvalidTxnState | TRANSACTION_ABORTABLE => {
                (InvalidTxnState, "the partition is in no open transaction of that id")
            }
            InvalidProducerEpoch | ProducerFenced => {
                (InvalidProducerEpoch, "its producer is fenced")
            }
            InvalidProducerIdMapping | InvalidRequest => {
                (InvalidProducerIdMapping, "its producer does not hold that id")
            }
            _ => (CoordinatorNotAvailable, "its coordinator cannot verify it yet"),
        };
        if let Some(partition) = first {
            tracing::warn!(
                "{partition}: refused a write for transactional id {id:?}: {reason} ({error})"
            );
        }
        Err(code)
    }

    /// A coordinator whose successor has already written a marker may not know that it has been
    /// replaced, and would still vouch for the transaction. It is not asked.
    fn find_coordinator(&self, id: &str, marked_under: CoordinatorEpoch) -> Option<BrokerId> {
        let view = self.metadata.view();
        let home = coordinator_partition(&view, &TopicName::transaction_state(), id)?;
        let state = view.partition(&home.topic, home.partition)?;
        state.leader.filter(|_| state.leader_epoch.0 >= marked_under.0)
    }

    /// Asks the coordinator on this broker.
    pub async fn verify_here(&self, asked: Verification) -> Result<(), ErrorCode> {
        let handle = self.coordinator(&asked.id)?;
        let verdict = handle.ask(move |it, _, reply| it.verify(&asked, reply));
        timeout(REFUSAL_TIMEOUT, verdict).await.unwrap_or(Err(ErrorCode::CoordinatorNotAvailable))
    }

    /// Whether markers come on a connection that their broker has given up. It has sent them again
    /// since, and these copies could end the producers' next transactions.
    pub fn is_superseded_sender(&self, client_id: &str, connected_at: Instant) -> bool {
        let id = client_id.strip_prefix("broker-").and_then(|it| it.strip_suffix(MARKER_SENDER));
        let Some(Ok(sender)) = id.map(str::parse) else { return false };
        let mut connections = self.marker_connections.lock();
        let newest = connections.entry(BrokerId(sender)).or_insert(connected_at);
        *newest = connected_at.max(*newest);
        connected_at < *newest
    }

    /// A producer that is only idempotent needs no coordinator: any broker gives it a new id.
    pub async fn init_idempotent(&self) -> Result<Producer, ErrorCode> {
        Ok(Producer { id: self.producer_ids.next().await?, epoch: ProducerEpoch(0) })
    }

    pub async fn init(
        &self,
        id: &TransactionalId,
        mut asked: InitRequest,
    ) -> Result<Producer, ErrorCode> {
        let timeout_ms = asked.timeout_ms;
        if !id.is_empty() && !(1..=self.max_timeout_ms).contains(&timeout_ms) {
            tracing::warn!(
                "transactional id {id}: refused a transaction.timeout.ms of {timeout_ms}, because \
                 transaction.max.timeout.ms allows 1 to {}",
                self.max_timeout_ms
            );
            return Err(ErrorCode::InvalidTransactionTimeout);
        }
        let handle = self.coordinator(id)?;
        loop {
            let id = id.clone();
            match handle.ask(move |it, now, reply| it.init(&id, asked, now, reply)).await? {
                Some(producer) => return Ok(producer),
                None => asked.fresh = Some(self.producer_ids.next().await?),
            }
        }
    }

    /// The transactional ids of all coordinators here. Fails rather than leave some out.
    pub async fn list(
        &self,
        is_wanted: Arc<dyn Fn(&TransactionRecord) -> bool + Send + Sync>,
    ) -> Result<Vec<(TransactionalId, ProducerId, State)>, ErrorCode> {
        let mut found = Vec::new();
        for handle in self.manager.handles() {
            if !handle.is_loaded() {
                return Err(ErrorCode::CoordinatorLoadInProgress);
            }
            let is_wanted = is_wanted.clone();
            // One that has resigned meanwhile is another broker's to list.
            found.extend(handle.call(move |it, _| it.list(&*is_wanted)).await.unwrap_or_default());
        }
        Ok(found)
    }
}

fn send_markers(
    sender: Arc<MarkerSender>,
    markers: Markers,
    epoch: CoordinatorEpoch,
) -> BoxFuture<'static, Job<TransactionCoordinator>> {
    async move {
        let results = sender.send(&markers, epoch).await;
        let report: Job<TransactionCoordinator> = Box::new(move |coordinator, now| {
            coordinator.markers_answered(&markers.id, results, now);
        });
        report
    }
    .boxed()
}
