//! A producer with the behaviour and the settings of Java's.
//!
//! `send` only appends to a batch in the [`buffer`]. A task for each leader ([`link`]) carries the
//! batches away, and others keep the metadata fresh, expire what is overdue, and enlist partitions
//! in the open transaction.

mod buffer;
mod config;
mod delivery;
mod link;
mod partitioner;
mod queue;
#[cfg(test)]
mod tests;
mod transaction;

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use zurau_wire::clock::now_ms;
use zurau_wire::ids::TopicName;
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::Header;

pub use self::buffer::ProducerMetrics;
use self::buffer::{Buffer, Obstacle, Pushed};
pub use self::config::{Acks, ProducerConfig};
pub use self::delivery::{Delivered, Delivery, ProducerError};
use self::link::Link;
pub use self::partitioner::Partitioner;
use super::cluster::{Cluster, Topics};

/// A record to be sent.
#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    pub topic: &'a TopicName,
    /// `None` leaves the choice to the partitioner.
    pub partition: Option<i32>,
    /// `None` is now.
    pub timestamp: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [Header<'a>],
}

impl<'a> Outgoing<'a> {
    pub fn new(topic: &'a TopicName, value: &'a [u8]) -> Self {
        Self {
            topic,
            partition: None,
            timestamp: None,
            key: None,
            value: Some(value),
            headers: &[],
        }
    }
}

/// Dropping it fails whatever is not delivered yet, so [`Self::flush`] first.
pub struct Producer {
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
}

struct Shared {
    cluster: Cluster,
    buffer: Mutex<Buffer>,
    /// Wakes every task. It is rung for a batch, never for a record.
    changed: Notify,
    session: Option<transaction::Session>,
}

impl Shared {
    fn change<T>(&self, edit: impl FnOnce(&mut Buffer) -> T) -> T {
        let result = edit(&mut self.buffer.lock());
        self.changed.notify_waiters();
        result
    }

    /// Looks at the buffer after each change, until `probe` finds something.
    async fn until<T>(&self, mut probe: impl FnMut(&mut Buffer) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = probe(&mut self.buffer.lock()) {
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
        let (stamp, session) = match transaction::identify(&cluster, &config).await {
            Err(error)
                if config.idempotence_is_optional
                    && error.code() == Some(ErrorCode::ClusterAuthorizationFailed) =>
            {
                tracing::warn!(
                    "This user lacks IdempotentWrite on the cluster, so a record that has to be \
                     sent again may be stored twice"
                );
                // Without sequence numbers, only this keeps a retried batch in its place.
                config.max_in_flight = 1;
                (None, None)
            }
            identity => identity?,
        };
        let buffer = Mutex::new(Buffer::new(config, stamp));
        let shared = Arc::new(Shared { cluster, buffer, changed: Notify::new(), session });
        let mut tasks = JoinSet::new();
        tasks.spawn(follow_leaders(shared.clone()));
        tasks.spawn(expire_batches(shared.clone()));
        tasks.spawn(transaction::keep_enlisting(shared.clone()));
        Ok(Self { shared, _tasks: tasks })
    }

    /// Queues a record. It waits, up to `max.block.ms`, only for a new topic's partitions or for
    /// room in the buffer.
    pub async fn send(&self, record: Outgoing<'_>) -> Result<Delivery, ProducerError> {
        let timestamp = record.timestamp.unwrap_or_else(now_ms);
        let pushed = self.shared.buffer.lock().push(&record, timestamp, Instant::now)?;
        match pushed {
            Pushed::Taken { delivery, opened_batch } => {
                if opened_batch {
                    self.shared.changed.notify_waiters();
                    // A caller that never has to wait must still let the other tasks run.
                    tokio::task::coop::consume_budget().await;
                }
                Ok(delivery)
            }
            Pushed::Blocked(obstacle) => self.send_when_possible(record, timestamp, obstacle).await,
        }
    }

    async fn send_when_possible(
        &self,
        record: Outgoing<'_>,
        timestamp: i64,
        mut obstacle: Obstacle,
    ) -> Result<Delivery, ProducerError> {
        let max_block = self.shared.change(|buffer| {
            if matches!(obstacle, Obstacle::Full) {
                buffer.hurry(Instant::now());
            }
            buffer.config.max_block
        });
        let taken =
            self.shared.until(|buffer| match buffer.push(&record, timestamp, Instant::now) {
                Ok(Pushed::Taken { delivery, .. }) => Some(Ok(delivery)),
                Ok(Pushed::Blocked(latest)) => {
                    obstacle = latest;
                    None
                }
                Err(error) => Some(Err(error)),
            });
        let taken = timeout(max_block, taken).await;
        self.shared.change(|buffer| match (taken, obstacle) {
            (Ok(outcome), _) => outcome,
            (Err(_), Obstacle::Full) => Err(ProducerError::BufferFull(max_block)),
            (Err(_), Obstacle::UnknownTopic) => {
                Err(buffer.trouble.clone().unwrap_or(ProducerError::NoTopic(record.topic.clone())))
            }
        })
    }

    /// Sends what is queued without lingering, and waits until each record is delivered or failed.
    pub async fn flush(&self) {
        let fates: Vec<_> = self.shared.change(|buffer| {
            buffer.hurry(Instant::now());
            buffer.queues().flat_map(|queue| queue.fates().cloned()).collect()
        });
        for fate in fates {
            fate.wait().await;
        }
    }

    /// Waits until a batch is being retried because its partition has too few in-sync replicas,
    /// which unlike a change of leader may not pass by itself.
    pub async fn short_of_replicas(&self) -> ProducerError {
        let is_short = |error: &ProducerError| error.code() == Some(ErrorCode::NotEnoughReplicas);
        self.shared.until(|buffer| buffer.trouble.clone().filter(is_short)).await
    }

    pub fn metrics(&self) -> ProducerMetrics {
        self.shared.buffer.lock().metrics
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.shared.buffer.lock().fail(ProducerError::Dropped);
    }
}

/// Fetches metadata when it is stale or old, and keeps a link to every leader.
async fn follow_leaders(shared: Arc<Shared>) {
    let (max_age, backoff) =
        shared.change(|buffer| (buffer.config.metadata_max_age, buffer.config.retry_backoff));
    let (mut linked, mut links) = (BTreeSet::new(), JoinSet::new());
    loop {
        let _ = timeout(max_age, shared.until(|buffer| buffer.stale.then_some(()))).await;
        let topics = shared.change(|buffer| {
            buffer.stale = false;
            buffer.topics()
        });
        let metadata = shared.cluster.metadata(Topics::CreatedIfMissing(&topics)).await;
        let leaders = shared.change(|buffer| match metadata {
            Ok(metadata) => buffer.learn(&metadata),
            Err(error) => {
                (buffer.stale, buffer.trouble) = (true, Some(error.into()));
                BTreeSet::new()
            }
        });
        for leader in leaders.into_iter().filter(|&leader| linked.insert(leader)) {
            links.spawn(Link::new(shared.clone(), leader).run());
        }
        sleep(backoff).await;
    }
}

async fn expire_batches(shared: Arc<Shared>) {
    loop {
        sleep_until(shared.change(|buffer| buffer.expire(Instant::now()))).await;
    }
}
