//! A producer with the behaviour and the settings of Java's.
//!
//! `send` only appends to a batch in the [`accumulator`]. One `Sender` task for each leader sends
//! the batches, several requests at a time. Other tasks refresh the metadata, expire old batches,
//! and add partitions to the open transaction.

mod accumulator;
mod config;
mod partitioner;
mod queue;
mod record;
#[cfg(test)]
mod tests;
mod transaction;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use zurau_wire::clock::now_ms;
use zurau_wire::ids::{BrokerId, Offset};
use zurau_wire::protocol::{self, ErrorCode, by_topic};

use self::accumulator::{BlockReason, Pushed, RecordAccumulator};
use self::queue::{Attempt, BatchResponse};
use crate::cluster::{Cluster, ClusterError, Topics};
use crate::{ClientError, Connection, Sent};

pub use self::accumulator::ProducerMetrics;
pub use self::config::{Acks, ProducerConfig};
pub use self::partitioner::Partitioner;
pub use self::record::{Delivery, ProducerError, ProducerRecord, RecordMetadata};

/// Dropping it fails whatever is not delivered yet, so [`Self::flush`] first.
pub struct Producer {
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
}

struct Shared {
    cluster: Cluster,
    accumulator: Mutex<RecordAccumulator>,
    /// Wakes every task. It is notified once for each batch, not for each record.
    changed: Notify,
    transaction_manager: Option<transaction::TransactionManager>,
}

impl Shared {
    fn change<T>(&self, edit: impl FnOnce(&mut RecordAccumulator) -> T) -> T {
        let result = edit(&mut self.accumulator.lock());
        self.changed.notify_waiters();
        result
    }

    /// Calls `probe` now and after each change of the accumulator, until it returns a value.
    async fn until<T>(&self, mut probe: impl FnMut(&mut RecordAccumulator) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = probe(&mut self.accumulator.lock()) {
                return found;
            }
            changed.await;
        }
    }
}

impl Producer {
    pub async fn connect(
        cluster: Cluster,
        mut config: ProducerConfig,
    ) -> Result<Self, ProducerError> {
        // A wrong address fails here at once, rather than after max.block.ms.
        cluster.retry(|| cluster.metadata(Topics::Named(&[]))).await?;
        let (identity, transaction_manager) = match transaction::init_producer_id(&cluster, &config)
            .await
        {
            Err(error)
                if config.idempotence_is_optional
                    && error.code() == Some(ErrorCode::ClusterAuthorizationFailed) =>
            {
                tracing::warn!(
                    "This user lacks IdempotentWrite on the cluster, so a record that has to be \
                     sent again may be stored twice"
                );
                // Without sequence numbers, one request at a time is what keeps retries in order.
                config.max_in_flight = 1;
                (None, None)
            }
            identity => identity?,
        };
        let accumulator = Mutex::new(RecordAccumulator::new(config, identity));
        Ok(Self::start(Shared {
            cluster,
            accumulator,
            changed: Notify::new(),
            transaction_manager,
        }))
    }

    /// This is not `async`, so that the tasks are compiled here and not in the caller's crate,
    /// which may be optimised less.
    fn start(shared: Shared) -> Self {
        let shared = Arc::new(shared);
        let mut tasks = JoinSet::new();
        tasks.spawn(refresh_metadata(shared.clone()));
        tasks.spawn(expire_batches(shared.clone()));
        tasks.spawn(transaction::add_partitions_loop(shared.clone()));
        Self { shared, _tasks: tasks }
    }

    /// Queues a record. It waits, up to `max.block.ms`, only for a new topic's partitions or for
    /// room in the buffer.
    pub async fn send(&self, record: ProducerRecord<'_>) -> Result<Delivery, ProducerError> {
        let timestamp = record.timestamp.unwrap_or_else(now_ms);
        let pushed = self.shared.accumulator.lock().push(&record, timestamp, &Instant::now)?;
        match pushed {
            Pushed::Taken { delivery, opened_batch } => {
                if opened_batch {
                    self.shared.changed.notify_waiters();
                    // A caller that never has to wait must still let the other tasks run.
                    tokio::task::coop::consume_budget().await;
                }
                Ok(delivery)
            }
            Pushed::Blocked(reason) => self.send_when_possible(record, timestamp, reason).await,
        }
    }

    async fn send_when_possible(
        &self,
        record: ProducerRecord<'_>,
        timestamp: i64,
        mut reason: BlockReason,
    ) -> Result<Delivery, ProducerError> {
        let max_block = self.shared.change(|accumulator| {
            if matches!(reason, BlockReason::Full) {
                accumulator.end_linger(Instant::now());
            }
            accumulator.config.max_block
        });
        let taken = self.shared.until(|accumulator| {
            match accumulator.push(&record, timestamp, &Instant::now) {
                Ok(Pushed::Taken { delivery, .. }) => Some(Ok(delivery)),
                Ok(Pushed::Blocked(latest)) => {
                    reason = latest;
                    None
                }
                Err(error) => Some(Err(error)),
            }
        });
        let taken = timeout(max_block, taken).await;
        self.shared.change(|accumulator| match (taken, reason) {
            (Ok(outcome), _) => outcome,
            (Err(_), BlockReason::Full) => Err(ProducerError::BufferFull(max_block)),
            (Err(_), BlockReason::UnknownTopic) => Err(accumulator
                .retriable_error
                .clone()
                .unwrap_or(ProducerError::NoTopic(record.topic.clone()))),
        })
    }

    /// Sends what is queued without lingering, and waits until each record is delivered or failed.
    pub async fn flush(&self) {
        let batch_results: Vec<_> = self.shared.change(|accumulator| {
            accumulator.end_linger(Instant::now());
            accumulator.queues().flat_map(|queue| queue.batch_results().cloned()).collect()
        });
        for batch_result in batch_results {
            batch_result.wait().await;
        }
    }

    /// Waits until a batch is retried because its partition has too few in-sync replicas. Unlike a
    /// change of leader, that may need an operator.
    pub async fn not_enough_replicas(&self) -> ProducerError {
        let is_short = |error: &ProducerError| error.code() == Some(ErrorCode::NotEnoughReplicas);
        self.shared.until(|accumulator| accumulator.retriable_error.clone().filter(is_short)).await
    }

    pub fn metrics(&self) -> ProducerMetrics {
        self.shared.accumulator.lock().metrics
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.shared.accumulator.lock().fail(ProducerError::Dropped);
    }
}

/// Fetches metadata when it is stale or old, and starts a `Sender` for each new leader.
async fn refresh_metadata(shared: Arc<Shared>) {
    let (max_age, backoff) = shared.change(|accumulator| {
        (accumulator.config.metadata_max_age, accumulator.config.retry_backoff)
    });
    let (mut started, mut senders) = (BTreeSet::new(), JoinSet::new());
    loop {
        let _ =
            timeout(max_age, shared.until(|accumulator| accumulator.metadata_stale.then_some(())))
                .await;
        let topics = shared.change(|accumulator| {
            accumulator.metadata_stale = false;
            accumulator.topics()
        });
        let metadata = shared.cluster.metadata(Topics::CreatedIfMissing(&topics)).await;
        let leaders = shared.change(|accumulator| match metadata {
            Ok(metadata) => accumulator.update_metadata(&metadata),
            Err(error) => {
                (accumulator.metadata_stale, accumulator.retriable_error) =
                    (true, Some(error.into()));
                BTreeSet::new()
            }
        });
        for leader in leaders.into_iter().filter(|&leader| started.insert(leader)) {
            senders.spawn(Sender::new(shared.clone(), leader).run());
        }
        sleep(backoff).await;
    }
}

async fn expire_batches(shared: Arc<Shared>) {
    loop {
        sleep_until(shared.change(|accumulator| accumulator.expire(Instant::now()))).await;
    }
}

/// The task that sends batches to one broker, several requests at a time.
struct Sender {
    shared: Arc<Shared>,
    broker: BrokerId,
    /// The fields that all Produce requests share.
    template: ProduceRequest,
    max_in_flight: usize,
    /// The requests in flight, oldest first. `Sent` is `None` while a request is being written.
    in_flight: VecDeque<(Option<Sent<ProduceRequest>>, Vec<Attempt>)>,
}

impl Sender {
    fn new(shared: Arc<Shared>, broker: BrokerId) -> Self {
        let accumulator = shared.accumulator.lock();
        let config = &accumulator.config;
        let template = ProduceRequest::default()
            .with_acks(config.acks as i16)
            .with_timeout_ms(shared.cluster.options().timeout.as_millis() as i32)
            .with_transactional_id(
                config.transactional_id.as_ref().map(|id| protocol::text(id).into()),
            );
        let max_in_flight = config.max_in_flight;
        drop(accumulator);
        Self { shared, broker, template, max_in_flight, in_flight: VecDeque::new() }
    }

    async fn run(mut self) {
        let broker = self.broker;
        loop {
            self.shared.until(|accumulator| accumulator.ready_at(broker)).await;
            let error = ProducerError::from(match self.shared.cluster.connect(broker).await {
                Ok(connection) => ClusterError::Failed(broker, self.serve(connection).await),
                Err(error) => error,
            });
            let backoff = self.shared.change(|accumulator| {
                let lost = BatchResponse::Failed { error: error.clone(), log_start: None };
                for attempt in self.in_flight.drain(..).flat_map(|(_, attempts)| attempts) {
                    accumulator.answer(&attempt, lost.clone(), Instant::now());
                }
                (accumulator.metadata_stale, accumulator.retriable_error) = (true, Some(error));
                accumulator.config.retry_backoff
            });
            sleep(backoff).await;
        }
    }

    /// Uses the connection until it fails.
    async fn serve(&mut self, mut connection: Connection) -> ClientError {
        connection.set_buffer_sizes(self.shared.accumulator.lock().config.send_buffer, None);
        loop {
            if let Err(error) = self.step(&mut connection).await {
                return error;
            }
        }
    }

    async fn step(&mut self, connection: &mut Connection) -> Result<(), ClientError> {
        let shared = self.shared.clone();
        let changed = shared.changed.notified();
        let window = if connection.login_is_due() { 1 } else { self.max_in_flight };
        let has_room = self.in_flight.len() < window;
        let due = has_room.then(|| shared.accumulator.lock().ready_at(self.broker)).flatten();
        let now = Instant::now();
        if due.is_some_and(|due| due <= now) {
            let attempts = shared.accumulator.lock().drain_for(self.broker, now);
            return self.send(connection, attempts).await;
        }
        let answer = async {
            match self.in_flight.front() {
                Some((Some(sent), _)) => connection.receive(sent).await,
                _ => Err(connection.closed().await),
            }
        };
        tokio::select! {
            biased;
            response = answer => self.complete_request(Some(&response?)),
            () = changed, if has_room => {}
            () = sleep_until(due.unwrap_or(now)), if due.is_some() => {}
        }
        Ok(())
    }

    async fn send(
        &mut self,
        connection: &mut Connection,
        attempts: Vec<Attempt>,
    ) -> Result<(), ClientError> {
        let transactional = self.template.transactional_id.is_some();
        let partitions = attempts.iter().map(|attempt| {
            let data = PartitionProduceData::default().with_index(attempt.partition.partition);
            (&attempt.partition, data.with_records(Some(attempt.encode(transactional))))
        });
        let topics = by_topic(partitions).map(|(name, data)| {
            TopicProduceData::default().with_name(name).with_partition_data(data)
        });
        let request = self.template.clone().with_topic_data(topics.collect());
        let (awaited, _) = self.in_flight.push_back_mut((None, attempts));
        let sent = connection.send(&request).await?;
        if request.acks == Acks::None as i16 {
            connection.expect_no_answer(sent);
            self.complete_request(None);
        } else {
            *awaited = Some(sent);
        }
        Ok(())
    }

    /// Completes the oldest request in flight. Under `acks=0` there is no response.
    fn complete_request(&mut self, response: Option<&ProduceResponse>) {
        let topics = response.iter().flat_map(|response| &response.responses);
        let entries: HashMap<_, _> = topics
            .flat_map(|topic| {
                let name = topic.name.as_str();
                topic.partition_responses.iter().map(move |entry| ((name, entry.index), entry))
            })
            .collect();
        let Some((_, attempts)) = self.in_flight.pop_front() else { return };
        let now = Instant::now();
        self.shared.change(|accumulator| {
            for attempt in &attempts {
                let entry =
                    entries.get(&(attempt.partition.topic.as_str(), attempt.partition.partition));
                let answer = if response.is_some() {
                    read(entry.copied())
                } else {
                    BatchResponse::Stored(None)
                };
                accumulator.answer(attempt, answer, now);
            }
        });
    }
}

fn read(entry: Option<&PartitionProduceResponse>) -> BatchResponse {
    let Some(entry) = entry else {
        let error = ClusterError::from(ErrorCode::UnknownServerError).into();
        return BatchResponse::Failed { error, log_start: None };
    };
    match ClusterError::check(entry.error_code, &entry.error_message) {
        Ok(()) => BatchResponse::Stored(Offset::known(entry.base_offset)),
        Err(error) => BatchResponse::Failed {
            error: error.into(),
            log_start: Offset::known(entry.log_start_offset),
        },
    }
}
