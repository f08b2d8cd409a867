//! The transaction coordinators of this broker, as its handlers see them.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use zurau_client::ConnectionOptions;
use zurau_wire::config::{Settings, keys};
use zurau_wire::ids::{BrokerId, CoordinatorEpoch, ProducerEpoch, TopicName};
use zurau_wire::protocol::{ErrorCode, InterBrokerVersion};
use zurau_wire::record::Compression;
use zurau_wire::security::Dialer;
use zurau_zk::Zookeeper;

use super::markers::{MarkerSender, Transport};
use super::producer_ids::ProducerIds;
use super::{Markers, TransactionCoordinator, TransactionSettings, TransactionalId};
use crate::coordinator::{CoordinatorHandle, CoordinatorManager, Job, Producer, Setup};
use crate::replication::{Acks, MetadataCache, ReplicaManager};

pub struct Transactions {
    manager: Arc<CoordinatorManager<TransactionCoordinator>>,
    producer_ids: ProducerIds,
    max_timeout_ms: i32,
}

impl Transactions {
    pub fn start(
        me: BrokerId,
        settings: &Settings,
        replicas: Arc<ReplicaManager>,
        metadata: Arc<MetadataCache>,
        zookeeper: Zookeeper,
        dialer: Dialer,
    ) -> Self {
        let timeout = settings.millis(keys::REQUEST_TIMEOUT_MS);
        let sender = Arc::new(MarkerSender::new(Transport {
            metadata: metadata.clone(),
            listener: settings.inter_broker_listener().to_owned(),
            options: ConnectionOptions::new(format!("broker-{me}-txn-marker-sender"), timeout)
                .secured(dialer)
                .between_brokers(InterBrokerVersion::of(settings)),
        }));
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
            manager: CoordinatorManager::start(TopicName::transaction_state(), metadata, setup),
            producer_ids: ProducerIds::new(me, zookeeper),
            max_timeout_ms: settings.get(keys::TRANSACTION_MAX_TIMEOUT_MS),
        }
    }

    pub fn coordinator(
        &self,
        id: &str,
    ) -> Result<CoordinatorHandle<TransactionCoordinator>, ErrorCode> {
        if id.is_empty() { Err(ErrorCode::InvalidRequest) } else { self.manager.coordinator(id) }
    }

    /// A producer that is only idempotent needs no coordinator: any broker gives it a new id.
    pub async fn init_idempotent(&self) -> Result<Producer, ErrorCode> {
        Ok(Producer { id: self.producer_ids.next().await?, epoch: ProducerEpoch(0) })
    }

    pub async fn init(&self, id: &TransactionalId, timeout_ms: i32) -> Result<Producer, ErrorCode> {
        if !id.is_empty() && !(1..=self.max_timeout_ms).contains(&timeout_ms) {
            tracing::warn!(
                "transactional id {id}: refused a transaction.timeout.ms of {timeout_ms}, because \
                 transaction.max.timeout.ms allows 1 to {}",
                self.max_timeout_ms
            );
            return Err(ErrorCode::InvalidTransactionTimeout);
        }
        let (handle, mut fresh) = (self.coordinator(id)?, None);
        loop {
            let id = id.clone();
            let init =
                handle.ask(move |it, now, reply| it.init(&id, timeout_ms, fresh, now, reply));
            match init.await? {
                Some(producer) => return Ok(producer),
                None => fresh = Some(self.producer_ids.next().await?),
            }
        }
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
