//! Reads the assigned partitions: finds where each starts and who leads it, and fetches ahead.
//!
//! Every request runs as a job of its own. An answer is taken up only once the one before has been
//! handed out, and the next fetch starts at that moment. So each broker works while the caller
//! does, and at most one answer from each waits in memory.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use itertools::Itertools;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use zurau_wire::ids::{BrokerId, Offset, ProducerId, TopicName, TopicPartition};
use zurau_wire::protocol::{self, ErrorCode, by_topic};

use super::chunk::Chunk;
use super::{ConsumerConfig, ConsumerError, Event, Group, Offsets, Start};
use crate::Connection;
use crate::admin::{Admin, Position};
use crate::cluster::{Cluster, ClusterError, Topics};

struct Cursor {
    /// An offset, once it is known: that of the next record to hand out.
    position: Start,
    /// Where the next fetch begins, which is past what waits in the chunks.
    fetched_to: Offset,
    leader: Option<BrokerId>,
}

/// What a lookup found out about one partition.
type Located = (TopicPartition, Option<Offset>, Option<BrokerId>);

enum Done {
    Lookup(Result<Vec<Located>, ConsumerError>),
    Fetch(BrokerId, Result<Box<(Connection, FetchResponse)>, ClusterError>),
}

pub(super) struct Fetcher {
    cluster: Cluster,
    config: Arc<ConsumerConfig>,
    cursors: BTreeMap<TopicPartition, Cursor>,
    chunks: VecDeque<Chunk>,
    jobs: JoinSet<Done>,
    /// Whether anything has happened that may call for new jobs.
    unplanned: bool,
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
            chunks: VecDeque::new(),
            jobs: JoinSet::new(),
            unplanned: false,
            looking_up: false,
            next_lookup: Instant::now(),
            fetching: HashSet::new(),
            idle: HashMap::new(),
            fetches: 0,
        }
    }

    pub fn assign(&mut self, partitions: impl IntoIterator<Item = TopicPartition>) {
        let fresh =
            || Cursor { position: Start::Committed, fetched_to: Offset::NONE, leader: None };
        self.cursors = partitions.into_iter().map(|id| (id, fresh())).collect();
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

    /// Drops all that was fetched or asked for, so that no answer can be out of date.
    fn discard(&mut self) {
        self.jobs = JoinSet::new();
        self.chunks.clear();
        self.fetching.clear();
        (self.looking_up, self.unplanned) = (false, true);
    }

    /// Cancel-safe. With no partitions it waits for ever.
    pub async fn next(&mut self) -> Result<Event, ConsumerError> {
        loop {
            if std::mem::take(&mut self.unplanned) {
                self.plan();
            }
            if let Some(event) = self.hand_out()? {
                return Ok(event);
            }
            let Some(done) = self.jobs.join_next().await else {
                return std::future::pending().await;
            };
            self.unplanned = true;
            match self.take_up(done.expect("a job neither panics nor is aborted while awaited")) {
                Err(ConsumerError::Cluster(error)) if error.is_retriable() => {
                    if !matches!(error, ClusterError::Failed(..) | ClusterError::Refused { .. }) {
                        return Ok(Event::Delayed(error));
                    }
                }
                other => other?,
            }
        }
    }

    fn hand_out(&mut self) -> Result<Option<Event>, ConsumerError> {
        while let Some(chunk) = self.chunks.front_mut() {
            let cursor = self.cursors.get_mut(&chunk.partition);
            if let Some(Cursor { position: Start::Offset(position), .. }) = cursor {
                let fetched = chunk.next(position, self.config.check_crcs).map_err(|cause| {
                    ConsumerError::Corrupt {
                        partition: chunk.partition.clone(),
                        offset: *position,
                        cause,
                    }
                })?;
                if let Some(fetched) = fetched {
                    return Ok(Some(Event::Records(fetched)));
                }
            }
            self.chunks.pop_front();
        }
        Ok(None)
    }

    fn plan(&mut self) {
        let mut lost = Vec::new();
        let mut ready: HashMap<BrokerId, Vec<_>> = HashMap::new();
        let buffered: HashSet<_> = self.chunks.iter().map(|chunk| &chunk.partition).collect();
        for (id, cursor) in &mut self.cursors {
            match (cursor.position, cursor.leader) {
                (_, Some(leader)) if self.fetching.contains(&leader) && cursor.is_placed() => {}
                (Start::Offset(position), Some(leader)) => {
                    if !buffered.contains(id) {
                        cursor.fetched_to = position;
                    }
                    ready.entry(leader).or_default().push((id.clone(), cursor.fetched_to));
                }
                (start, _) => lost.push((id.clone(), start)),
            }
        }
        ready.into_iter().for_each(|(broker, partitions)| self.start_fetch(broker, partitions));
        if !lost.is_empty() && !std::mem::replace(&mut self.looking_up, true) {
            let (cluster, config) = (self.cluster.clone(), self.config.clone());
            let not_before = self.next_lookup;
            self.jobs.spawn(async move {
                sleep_until(not_before).await;
                Done::Lookup(look_up(cluster, &config, lost).await)
            });
        }
    }

    fn start_fetch(&mut self, broker: BrokerId, mut partitions: Vec<(TopicPartition, Offset)>) {
        // A full answer leaves out the last partitions, so each must come first in its turn.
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
        self.jobs.spawn(async move { Done::Fetch(broker, fetch.await) });
        self.fetching.insert(broker);
        self.fetches += 1;
    }

    fn take_up(&mut self, done: Done) -> Result<(), ConsumerError> {
        match done {
            Done::Lookup(found) => {
                self.looking_up = false;
                self.next_lookup = Instant::now() + self.config.retry_backoff;
                for (id, offset, leader) in found? {
                    let Some(cursor) = self.cursors.get_mut(&id) else { continue };
                    cursor.position = offset.map_or(cursor.position, Start::Offset);
                    cursor.leader = leader;
                }
                Ok(())
            }
            Done::Fetch(broker, Ok(answered)) => {
                let (connection, response) = *answered;
                self.fetching.remove(&broker);
                self.idle.insert(broker, connection);
                for topic in response.responses {
                    let Ok(name) = TopicName::new(&topic.topic) else { continue };
                    for data in topic.partitions {
                        self.take_partition(name.partition(data.partition_index), data)?;
                    }
                }
                Ok(())
            }
            Done::Fetch(broker, Err(error)) => {
                self.fetching.remove(&broker);
                let led = self.cursors.values_mut().filter(|cursor| cursor.leader == Some(broker));
                led.for_each(|cursor| cursor.leader = None);
                Err(error.into())
            }
        }
    }

    fn take_partition(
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
                let chunk = Chunk::new(id, records, aborts.collect());
                cursor.fetched_to = cursor.fetched_to.max(chunk.end().unwrap_or(Offset::NONE));
                self.chunks.push_back(chunk);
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

impl Cursor {
    fn is_placed(&self) -> bool {
        matches!(self.position, Start::Offset(_))
    }
}

/// Finds the leaders of these partitions, and the offsets of those that have none yet.
async fn look_up(
    cluster: Cluster,
    config: &ConsumerConfig,
    lost: Vec<(TopicPartition, Start)>,
) -> Result<Vec<Located>, ConsumerError> {
    let mut committed = Offsets::new();
    if let Some(group) = &config.group_id
        && lost.iter().any(|(_, start)| *start == Start::Committed)
    {
        committed = Group::new(&cluster, group).committed().await?;
    }
    let (mut offsets, mut questions) = (Offsets::new(), BTreeMap::new());
    for (id, start) in &lost {
        match (*start, committed.get(id), config.auto_offset_reset) {
            (Start::Offset(_), ..) => {}
            (Start::Committed, Some(&offset), _) => drop(offsets.insert(id.clone(), offset)),
            (Start::Committed, None, None) => return Err(ConsumerError::NoOffset(id.clone())),
            (Start::At(position), ..) | (Start::Committed, None, Some(position)) => {
                questions.insert(id.clone(), position);
            }
        }
    }
    let admin = Admin::new(cluster.clone());
    // The second round asks for the end of each partition that has no record as late as a time.
    for _ in 0..2 {
        if questions.is_empty() {
            break;
        }
        for (id, found) in
            admin.list_offsets(&std::mem::take(&mut questions), config.isolation).await?
        {
            match found {
                Ok(Some(offset)) => drop(offsets.insert(id, offset)),
                Ok(None) => drop(questions.insert(id, Position::Latest)),
                Err(code) if code.is_retriable() => {}
                Err(code) => return Err(ConsumerError::Refused(id, code)),
            }
        }
    }
    let topics = lost.iter().map(|(id, _)| id.topic.clone()).dedup().collect_vec();
    let metadata = cluster.metadata(Topics::Named(&topics)).await?;
    let located = |(id, _): (TopicPartition, Start)| {
        let (offset, leader) = (offsets.get(&id).copied(), metadata.leader(&id).ok());
        (id, offset, leader)
    };
    Ok(lost.into_iter().map(located).collect())
}
