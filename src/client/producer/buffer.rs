//! Everything that the producer holds: its topics, their queues, and the open transaction.
//!
//! It has no socket and no clock. The caller's `send` fills it, and the tasks empty it.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use indexmap::IndexMap;
use tokio::time::Instant;
use zurau_wire::ids::{BrokerId, TopicName, TopicPartition};
use zurau_wire::protocol::ErrorCode;
use zurau_wire::record::{BatchBuilder, BatchHeader};

use super::partitioner::first_available;
use super::queue::{Answer, Attempt, Queue, Settled, Stamp};
use super::{Delivery, Outgoing, ProducerConfig, ProducerError};
use crate::cluster::{ClusterError, Metadata};

/// Why a record could not be taken yet.
pub enum Obstacle {
    UnknownTopic,
    Full,
}

pub enum Pushed {
    Taken { delivery: Delivery, opened_batch: bool },
    Blocked(Obstacle),
}

#[derive(Default)]
pub struct Transaction {
    /// Whether the coordinator has heard of it.
    pub started: bool,
    pub failure: Option<ProducerError>,
}

/// What has been sent, repeats included.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProducerMetrics {
    pub requests: u64,
    pub batches: u64,
    pub records: u64,
    pub retried_records: u64,
}

#[derive(Default)]
struct Topic {
    /// Indexed by partition, like `available`. Empty until the topic is known to exist.
    queues: Vec<Queue>,
    available: Vec<bool>,
    sticky: usize,
    /// What the cluster last said in place of the topic's partitions.
    error: Option<ErrorCode>,
}

pub struct Buffer {
    pub config: ProducerConfig,
    pub first_stamp: Option<Stamp>,
    pub transaction: Option<Transaction>,
    /// Set once, after which nothing more is taken or sent.
    pub fatal: Option<ProducerError>,
    /// The latest failure that may pass, to explain a wait or a time-out with.
    pub trouble: Option<ProducerError>,
    /// A leader is suspected to have moved.
    pub stale: bool,
    pub metrics: ProducerMetrics,
    topics: IndexMap<TopicName, Topic>,
    bytes: usize,
}

impl Buffer {
    pub fn new(config: ProducerConfig, first_stamp: Option<Stamp>) -> Self {
        let (transaction, fatal, trouble, stale, metrics, topics, bytes) = Default::default();
        Self { config, first_stamp, transaction, fatal, trouble, stale, metrics, topics, bytes }
    }

    /// `now` is asked only when a batch ends or begins.
    pub fn push(
        &mut self,
        record: &Outgoing,
        timestamp: i64,
        now: impl FnOnce() -> Instant,
    ) -> Result<Pushed, ProducerError> {
        let size = BatchBuilder::size_bound(record.key, record.value, record.headers);
        self.admit(size + BatchHeader::SIZE)?;
        let Some(topic) = self.topics.get_mut(record.topic) else {
            self.topics.insert(record.topic.clone(), Topic::default());
            self.stale = true;
            return Ok(Pushed::Blocked(Obstacle::UnknownTopic));
        };
        if topic.queues.is_empty() {
            return match topic.error.filter(|code| !code.is_retriable()) {
                Some(code) => Err(ClusterError::from(code).into()),
                None => Ok(Pushed::Blocked(Obstacle::UnknownTopic)),
            };
        }
        if self.bytes + size + BatchHeader::SIZE > self.config.buffer_memory {
            return Ok(Pushed::Blocked(Obstacle::Full));
        }

        let config = &mut self.config;
        let now = LazyCell::new(now);
        let chosen =
            record.partition.or_else(|| config.partitioner.partition(record, &topic.available));
        let partition = chosen.unwrap_or_else(|| {
            if !topic.queues[topic.sticky].has_room(size, config) {
                topic.queues[topic.sticky].hurry(*now);
                topic.sticky = first_available(&topic.available, topic.sticky + 1);
            }
            topic.sticky as i32
        });
        let queue = usize::try_from(partition).ok().and_then(|index| topic.queues.get_mut(index));
        let queue =
            queue.ok_or_else(|| ProducerError::NoPartition(record.topic.partition(partition)))?;
        let opened_batch = !queue.has_room(size, config);
        if opened_batch {
            queue.open_batch(config, *now);
            self.bytes += BatchHeader::SIZE;
            self.stale |= queue.leader.is_none();
        }
        let (delivery, grown) = queue.push(record, timestamp);
        self.bytes += grown;
        Ok(Pushed::Taken { delivery, opened_batch })
    }

    fn admit(&self, size: usize) -> Result<(), ProducerError> {
        if let Some(error) = &self.fatal {
            return Err(error.clone());
        }
        if self.config.transactional_id.is_some() {
            self.healthy_transaction()?;
        }
        let ProducerConfig { max_request_size, buffer_memory, .. } = self.config;
        let limits = [("max.request.size", max_request_size), ("buffer.memory", buffer_memory)];
        match limits.into_iter().find(|&(_, limit)| size > limit) {
            Some((setting, limit)) => Err(ProducerError::TooLarge { size, setting, limit }),
            None => Ok(()),
        }
    }

    pub fn healthy_transaction(&self) -> Result<(), ProducerError> {
        match &self.transaction {
            None => Err(ProducerError::Misuse("no transaction is open")),
            Some(Transaction { failure: None, .. }) => Ok(()),
            Some(Transaction { failure: Some(error), .. }) => {
                Err(ProducerError::MustAbort(error.clone().into()))
            }
        }
    }

    pub fn queues(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.topics.values_mut().flat_map(|topic| &mut topic.queues)
    }

    pub fn queue(&mut self, id: &TopicPartition) -> &mut Queue {
        &mut self.topics[&id.topic].queues[id.partition as usize]
    }

    pub fn topics(&self) -> Vec<TopicName> {
        self.topics.keys().cloned().collect()
    }

    /// Ends all lingering.
    pub fn hurry(&mut self, now: Instant) {
        self.queues().for_each(|queue| queue.hurry(now));
    }

    /// Takes in new metadata, and gives the leaders.
    pub fn learn(&mut self, metadata: &Metadata) -> BTreeSet<BrokerId> {
        let enlisted = self.config.transactional_id.is_none();
        for (name, topic) in &mut self.topics {
            let partitions = metadata.partitions(name);
            topic.error = partitions.err();
            let partitions = partitions.unwrap_or_default();
            if topic.queues.is_empty() && !partitions.is_empty() {
                topic.sticky = fastrand::usize(..partitions.len());
            }
            for index in topic.queues.len()..partitions.len() {
                let id = name.partition(index as i32);
                topic.queues.push(Queue::new(id, self.first_stamp, enlisted));
            }
            for queue in &mut topic.queues {
                queue.leader = metadata.leader(&queue.id).ok();
                self.stale |= queue.leader.is_none() && !queue.is_empty();
            }
            topic.available = topic.queues.iter().map(|queue| queue.leader.is_some()).collect();
            self.stale |= topic.queues.is_empty() && topic.error.is_none_or(|e| e.is_retriable());
        }
        self.queues().filter_map(|queue| queue.leader).collect()
    }

    /// When there will be something to send to `broker`, if time alone can bring that about.
    pub fn next_for(&mut self, broker: BrokerId) -> Option<Instant> {
        self.queues().filter_map(|queue| Some(queue.next_for(broker)?.0)).min()
    }

    /// The batches for one request: at most one from each partition, the longest due first.
    pub fn take_for(&mut self, broker: BrokerId, now: Instant) -> Vec<Attempt> {
        let limit = self.config.max_request_size;
        let mut due: Vec<_> = (self.queues())
            .filter_map(|queue| Some((queue.next_for(broker).filter(|next| next.0 <= now)?, queue)))
            .collect();
        due.sort_by_key(|&((since, _), _)| since);
        let (mut attempts, mut total) = (Vec::new(), 0);
        for ((_, size), queue) in due {
            total += size;
            if total > limit && !attempts.is_empty() {
                break;
            }
            attempts.extend(queue.attempt(broker));
        }
        self.metrics.requests += u64::from(!attempts.is_empty());
        self.metrics.batches += attempts.len() as u64;
        self.metrics.records += attempts.iter().map(Attempt::record_count).sum::<u64>();
        attempts
    }

    pub fn answer(&mut self, attempt: &Attempt, answer: Answer, now: Instant) {
        match &answer {
            Answer::Stored(_) => self.trouble = None,
            Answer::Failed { error, .. } if error.is_retriable() => {
                (self.stale, self.trouble) = (true, Some(error.clone()));
            }
            Answer::Failed { .. } => {}
        }
        let TopicPartition { topic, partition } = &attempt.partition;
        let queue = &mut self.topics[topic].queues[*partition as usize];
        match queue.answer(attempt, answer, &self.config, now) {
            Some(settled) => self.account(settled),
            None => self.metrics.retried_records += attempt.record_count(),
        }
    }

    /// Gives up what is overdue, and says when to look again.
    pub fn expire(&mut self, now: Instant) -> Instant {
        let (mut expired, trouble) = (Vec::new(), self.trouble.clone());
        for queue in self.queues() {
            expired.extend(std::iter::from_fn(|| queue.expire(now, trouble.as_ref())));
        }
        expired.into_iter().for_each(|settled| self.account(settled));
        let earliest = self.queues().filter_map(|queue| queue.next_deadline(now)).min();
        earliest.unwrap_or(now + self.config.delivery_timeout)
    }

    fn account(&mut self, Settled { size, error, in_doubt }: Settled) {
        self.bytes -= size;
        let Some(error) = error else { return };
        let Some(transaction) = &mut self.transaction else { return };
        transaction.failure.get_or_insert(error.clone());
        // Without knowing whether the broker has the batch, no later sequence number is safe.
        if in_doubt || matches!(error, ProducerError::Fenced) {
            self.fail(error);
        }
    }

    /// Ends the producer's life.
    pub fn fail(&mut self, error: ProducerError) {
        self.queues().for_each(|queue| queue.abandon(&error));
        self.fatal.get_or_insert(error);
    }
}
