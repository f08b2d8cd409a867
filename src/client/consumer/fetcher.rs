//! Fetches the assigned partitions, and returns their records one batch at a time.
//!
//! A partition is in one of two states:
//!
//! - Unresolved: its offset or its leader is unknown. A lookup job asks for both.
//! - Fetchable: it is part of every Fetch request to its leader. A retriable error clears the
//!   leader, and `OffsetOutOfRange` clears the offset, which makes it unresolved again.
//!
//! Every request runs as a separate job. A response is processed only when the previous one has
//! been consumed, and the next fetch starts at that moment. So brokers work while the caller does,
//! and at most one response from each waits in memory.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use itertools::Itertools;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use zurau_wire::ids::{BrokerId, Offset, ProducerId, TopicName, TopicPartition};
use zurau_wire::protocol::{self, ErrorCode, by_topic};
use zurau_wire::record::{Batch, BatchHeader, Batches, Corrupt, Outcome, Record, Records};

use super::{ConsumerConfig, ConsumerError, Event, Group, Offsets, Start};
use crate::Connection;
use crate::admin::{Admin, OffsetSpec};
use crate::cluster::{Cluster, ClusterError, Topics};

struct Cursor {
    /// Where to read next. Once resolved, it is the offset of the next record to return.
    position: Start,
    /// The offset of the next fetch, which is past the records that are already buffered.
    fetched_to: Offset,
    leader: Option<BrokerId>,
}

/// What a lookup found out about one partition.
type LookupResult = (TopicPartition, Option<Offset>, Option<BrokerId>);

enum JobResult {
    Lookup(Result<Vec<LookupResult>, ConsumerError>),
    Fetch(BrokerId, Result<Box<(Connection, FetchResponse)>, ClusterError>),
}

pub(super) struct Fetcher {
    cluster: Cluster,
    config: Arc<ConsumerConfig>,
    cursors: BTreeMap<TopicPartition, Cursor>,
    completed_fetches: VecDeque<CompletedFetch>,
    jobs: JoinSet<JobResult>,
    /// Whether the state has changed since `plan` last started jobs.
    needs_planning: bool,
    looking_up: bool,
    next_lookup: Instant,
    fetching: HashSet<BrokerId>,
    idle: HashMap<BrokerId, Connection>,
    pub fetches: u64,
}

impl Fetcher {
    pub fn new(cluster: Cluster, config: Arc<ConsumerConfig>) -> Self {
        Self {
            cluster,
            config,
            cursors: BTreeMap::new(),
            completed_fetches: VecDeque::new(),
            jobs: JoinSet::new(),
            needs_planning: false,
            looking_up: false,
            next_lookup: Instant::now(),
            fetching: HashSet::new(),
            idle: HashMap::new(),
            fetches: 0,
        }
    }

    /// The other partitions keep their positions.
    pub fn add(&mut self, partitions: &[TopicPartition]) {
        let fresh =
            || Cursor { position: Start::Committed, fetched_to: Offset::NONE, leader: None };
        self.cursors.extend(partitions.iter().map(|id| (id.clone(), fresh())));
        if !partitions.is_empty() {
            self.discard();
        }
    }

    pub fn remove(&mut self, partitions: &[TopicPartition]) {
        for id in partitions {
            self.cursors.remove(id);
        }
        self.discard();
    }

    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.cursors.keys().cloned().collect()
    }

    pub fn seek(&mut self, partition: &TopicPartition, to: Start) -> Result<(), ConsumerError> {
        let cursor = self.cursors.get_mut(partition);
        cursor.ok_or_else(|| ConsumerError::NotAssigned(partition.clone()))?.position = to;
        self.discard();
        Ok(())
    }

    pub fn positions(&self) -> Offsets {
        let known = |(id, cursor): (&TopicPartition, &Cursor)| match cursor.position {
            Start::Offset(offset) => Some((id.clone(), offset)),
            _ => None,
        };
        self.cursors.iter().filter_map(known).collect()
    }

    /// Drops buffered records and cancels all jobs, so that no stale response is used.
    fn discard(&mut self) {
        self.jobs = JoinSet::new();
        self.completed_fetches.clear();
        self.fetching.clear();
        (self.looking_up, self.needs_planning) = (false, true);
    }

    /// Cancel-safe. With no partitions it waits for ever.
    pub async fn next(&mut self) -> Result<Event, ConsumerError> {
        loop {
            if std::mem::take(&mut self.needs_planning) {
                self.plan();
            }
            if let Some(event) = self.next_buffered()? {
                return Ok(event);
            }
            let Some(done) = self.jobs.join_next().await else {
                return std::future::pending().await;
            };
            self.needs_planning = true;
            match self.on_job_done(done.expect("a job neither panics nor is aborted while awaited"))
            {
                Err(ConsumerError::Cluster(error)) if error.is_retriable() => {
                    if !matches!(error, ClusterError::Failed(..) | ClusterError::Refused { .. }) {
                        return Ok(Event::Delayed(error));
                    }
                }
                other => other?,
            }
        }
    }

    fn next_buffered(&mut self) -> Result<Option<Event>, ConsumerError> {
        while let Some(completed) = self.completed_fetches.front_mut() {
            let cursor = self.cursors.get_mut(&completed.partition);
            if let Some(Cursor { position: Start::Offset(position), .. }) = cursor {
                let fetched =
                    completed.next(position, self.config.check_crcs).map_err(|cause| {
                        ConsumerError::Corrupt {
                            partition: completed.partition.clone(),
                            offset: *position,
                            cause,
                        }
                    })?;
                if let Some(fetched) = fetched {
                    return Ok(Some(Event::Records(fetched)));
                }
            }
            self.completed_fetches.pop_front();
        }
        Ok(None)
    }

    fn plan(&mut self) {
        let mut unresolved = Vec::new();
        let mut ready: HashMap<BrokerId, Vec<_>> = HashMap::new();
        let buffered: HashSet<_> =
            self.completed_fetches.iter().map(|completed| &completed.partition).collect();
        for (id, cursor) in &mut self.cursors {
            match (cursor.position, cursor.leader) {
                (Start::Offset(_), Some(leader)) if self.fetching.contains(&leader) => {}
                (Start::Offset(position), Some(leader)) => {
                    if !buffered.contains(id) {
                        cursor.fetched_to = position;
                    }
                    ready.entry(leader).or_default().push((id.clone(), cursor.fetched_to));
                }
                (start, _) => unresolved.push((id.clone(), start)),
            }
        }
        ready.into_iter().for_each(|(broker, partitions)| self.start_fetch(broker, partitions));
        if !unresolved.is_empty() && !std::mem::replace(&mut self.looking_up, true) {
            let (cluster, config) = (self.cluster.clone(), self.config.clone());
            let not_before = self.next_lookup;
            self.jobs.spawn(async move {
                sleep_until(not_before).await;
                JobResult::Lookup(look_up(cluster, &config, unresolved).await)
            });
        }
    }

    fn start_fetch(&mut self, broker: BrokerId, mut partitions: Vec<(TopicPartition, Offset)>) {
        // A response that reaches `fetch.max.bytes` omits the last partitions. Rotating the order
        // keeps them from starving.
        let turn = self.fetches as usize % partitions.len();
        partitions.rotate_left(turn);
        let config = self.config.clone();
        let entries = partitions.iter().map(|(id, offset)| {
            let entry =
                FetchPartition::default().with_partition(id.partition).with_fetch_offset(offset.0);
            (id, entry.with_partition_max_bytes(config.max_partition_fetch_bytes))
        });
        let topics = by_topic(entries)
            .map(|(name, list)| FetchTopic::default().with_topic(name).with_partitions(list));
        let request = FetchRequest::default()
            .with_max_wait_ms(config.fetch_max_wait.as_millis() as i32)
            .with_min_bytes(config.fetch_min_bytes)
            .with_max_bytes(config.fetch_max_bytes)
            .with_isolation_level(config.isolation as i8)
            .with_topics(topics.collect());
        let (cluster, idle) = (self.cluster.clone(), self.idle.remove(&broker));
        let fetch = async move {
            let mut connection = match idle {
                Some(connection) => connection,
                None => {
                    let mut connection = cluster.connect(broker).await?;
                    connection.set_timeout(cluster.options().timeout + config.fetch_max_wait);
                    connection.set_buffer_sizes(None, config.receive_buffer);
                    connection
                }
            };
            let response = connection.call(&request).await;
            let response = response.map_err(|error| ClusterError::Failed(broker, error))?;
            protocol::outcome(response.error_code)?;
            Ok(Box::new((connection, response)))
        };
        self.jobs.spawn(async move { JobResult::Fetch(broker, fetch.await) });
        self.fetching.insert(broker);
        self.fetches += 1;
    }

    fn on_job_done(&mut self, done: JobResult) -> Result<(), ConsumerError> {
        match done {
            JobResult::Lookup(found) => {
                self.looking_up = false;
                self.next_lookup = Instant::now() + self.config.retry_backoff;
                for (id, offset, leader) in found? {
                    let Some(cursor) = self.cursors.get_mut(&id) else { continue };
                    cursor.position = offset.map_or(cursor.position, Start::Offset);
                    cursor.leader = leader;
                }
                Ok(())
            }
            JobResult::Fetch(broker, Ok(answered)) => {
                let (connection, response) = *answered;
                self.fetching.remove(&broker);
                self.idle.insert(broker, connection);
                for topic in response.responses {
                    let Ok(name) = TopicName::new(&topic.topic) else { continue };
                    for data in topic.partitions {
                        self.on_partition_data(name.partition(data.partition_index), data)?;
                    }
                }
                Ok(())
            }
            JobResult::Fetch(broker, Err(error)) => {
                self.fetching.remove(&broker);
                let led = self.cursors.values_mut().filter(|cursor| cursor.leader == Some(broker));
                led.for_each(|cursor| cursor.leader = None);
                Err(error.into())
            }
        }
    }

    fn on_partition_data(
        &mut self,
        id: TopicPartition,
        data: PartitionData,
    ) -> Result<(), ConsumerError> {
        let Some(cursor) = self.cursors.get_mut(&id) else { return Ok(()) };
        match protocol::outcome(data.error_code) {
            Ok(()) => {
                let Some(records) = data.records.filter(|bytes| !bytes.is_empty()) else {
                    return Ok(());
                };
                let aborts = data.aborted_transactions.into_iter().flatten();
                let aborts =
                    aborts.map(|one| (Offset(one.first_offset), ProducerId(one.producer_id.0)));
                let (upcoming_aborts, aborting) = (aborts.sorted().rev().collect(), HashSet::new());
                let completed =
                    CompletedFetch { partition: id, bytes: records, upcoming_aborts, aborting };
                cursor.fetched_to = cursor.fetched_to.max(completed.end().unwrap_or(Offset::NONE));
                self.completed_fetches.push_back(completed);
            }
            Err(ErrorCode::OffsetOutOfRange) => match self.config.auto_offset_reset {
                Some(position) => cursor.position = Start::At(position),
                None => return Err(ConsumerError::OutOfRange(id, cursor.fetched_to)),
            },
            Err(code) if code.is_retriable() && code != ErrorCode::CorruptMessage => {
                cursor.leader = None
            }
            Err(code) => return Err(ConsumerError::Refused(id, code)),
        }
        Ok(())
    }
}

/// Finds the leaders of these partitions, and the offsets of those that have none yet.
async fn look_up(
    cluster: Cluster,
    config: &ConsumerConfig,
    unresolved: Vec<(TopicPartition, Start)>,
) -> Result<Vec<LookupResult>, ConsumerError> {
    let (mut committed, mut unstable) = (Offsets::new(), HashSet::new());
    let resuming = unresolved.iter().filter(|(_, start)| *start == Start::Committed);
    let resuming = resuming.map(|(id, _)| id).collect_vec();
    if let Some(group) = config.group_id.as_ref().filter(|_| !resuming.is_empty()) {
        // At any isolation level, because the partition's last owner may have used transactions.
        (committed, unstable) = Group::new(&cluster, group).stable(&resuming).await?;
    }
    let (mut offsets, mut questions) = (Offsets::new(), BTreeMap::new());
    for (id, start) in &unresolved {
        match (*start, committed.get(id), config.auto_offset_reset) {
            (Start::Offset(_), ..) => {}
            // The next lookup asks again.
            _ if unstable.contains(id) => {}
            (Start::Committed, Some(&offset), _) => drop(offsets.insert(id.clone(), offset)),
            (Start::Committed, None, None) => return Err(ConsumerError::NoOffset(id.clone())),
            (Start::At(position), ..) | (Start::Committed, None, Some(position)) => {
                questions.insert(id.clone(), position);
            }
        }
    }
    let admin = Admin::new(cluster.clone());
    // If a lookup by time finds no record, the second round asks for the partition's end.
    for _ in 0..2 {
        if questions.is_empty() {
            break;
        }
        for (id, found) in
            admin.list_offsets(&std::mem::take(&mut questions), config.isolation).await?
        {
            match found {
                Ok(Some(offset)) => drop(offsets.insert(id, offset)),
                Ok(None) => drop(questions.insert(id, OffsetSpec::Latest)),
                Err(code) if code.is_retriable() => {}
                Err(code) => return Err(ConsumerError::Refused(id, code)),
            }
        }
    }
    let topics = unresolved.iter().map(|(id, _)| id.topic.clone()).dedup().collect_vec();
    let metadata = cluster.metadata(Topics::Named(&topics)).await?;
    let located = |(id, _): (TopicPartition, Start)| {
        let (offset, leader) = (offsets.get(&id).copied(), metadata.leader(&id).ok());
        (id, offset, leader)
    };
    Ok(unresolved.into_iter().map(located).collect())
}

/// The records of one batch, from the consumer's position on.
pub struct Fetched {
    pub partition: TopicPartition,
    records: Records<Bytes>,
    from: Offset,
}

impl Fetched {
    pub fn header(&self) -> &BatchHeader {
        self.records.header()
    }

    /// The offset at which these records start. Compaction may have removed the record there.
    pub fn first_offset(&self) -> Offset {
        self.from
    }

    pub fn records(&self) -> impl Iterator<Item = Result<Record<'_>, Corrupt>> {
        self.records
            .iter()
            .filter(|record| !matches!(record, Ok(early) if early.offset < self.from))
    }
}

/// One partition's part of a Fetch response, consumed a batch at a time.
struct CompletedFetch {
    pub partition: TopicPartition,
    bytes: Bytes,
    /// The first offset and producer of each aborted transaction still ahead, the latest first.
    upcoming_aborts: Vec<(Offset, ProducerId)>,
    /// The producers whose current transaction is known to end in an abort.
    aborting: HashSet<ProducerId>,
}

impl CompletedFetch {
    /// The offset after the last whole batch.
    pub fn end(&self) -> Option<Offset> {
        Batches::new(&self.bytes).map_while(Result::ok).last().map(|batch| batch.next_offset())
    }

    /// The next batch that the application may see. `position` moves past it, and past the markers
    /// and aborted batches before it.
    pub fn next(
        &mut self,
        position: &mut Offset,
        check_crcs: bool,
    ) -> Result<Option<Fetched>, Corrupt> {
        loop {
            let bytes = self.bytes.clone();
            let Some(batch) = Batches::new(&bytes).next().transpose()? else { return Ok(None) };
            if check_crcs {
                batch.verify()?;
            }
            let from = *position;
            let visible = self.is_visible(&batch)? && batch.last_offset >= from;
            let records = visible.then(|| batch.records()).transpose()?;
            self.bytes.advance(batch.size);
            *position = from.max(batch.next_offset());
            if let Some(records) = records {
                let (partition, records) = (self.partition.clone(), records.share(&bytes));
                return Ok(Some(Fetched { partition, records, from }));
            }
        }
    }

    fn is_visible(&mut self, batch: &Batch) -> Result<bool, Corrupt> {
        while let Some((_, producer)) =
            self.upcoming_aborts.pop_if(|abort| abort.0 <= batch.last_offset)
        {
            self.aborting.insert(producer);
        }
        if batch.marker()?.is_some_and(|marker| marker.outcome == Outcome::Abort) {
            self.aborting.remove(&batch.producer_id);
        }
        let aborted = batch.is_transactional && self.aborting.contains(&batch.producer_id);
        Ok(!batch.is_control && !aborted && batch.record_count > 0)
    }
}
