//! Creating and growing topics: the checks and znode writes that handlers and tools share.
//!
//! Whoever writes the znodes, the controller sees them and elects the leaders.

use std::collections::HashMap;

use itertools::Itertools;
use zurau_wire::config::{ConfigError, Properties, TopicConfig};
use zurau_wire::ids::{BrokerId, BrokerInfo, TopicId, TopicName};
use zurau_wire::protocol::InterBrokerVersion;
use zurau_zk::{
    InvalidTopicName, MAX_REPLICAS, TopicAssignment, Versioned, Zookeeper, are_replicas,
};

use super::placement::{PlacementError, Racks, Ring};

/// This is about as many partitions as fit in the largest znode.
pub const MAX_PARTITIONS_PER_REQUEST: usize = 50_000;
const SEPARATORS: [char; 2] = ['.', '_'];
/// Each separator doubles the names that a new topic could collide with. Past this many, all topics
/// are listed instead.
const MOST_SEPARATORS_TO_TRY: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum TopicError {
    #[error(transparent)]
    Name(#[from] InvalidTopicName),
    #[error("Topic '{0}' already exists.")]
    Exists(TopicName),
    #[error("Topic '{topic}' collides with existing topics: {existing}")]
    Collides { topic: TopicName, existing: TopicName },
    #[error("The topic '{0}' does not exist.")]
    Unknown(TopicName),
    #[error("The topic is queued for deletion.")]
    BeingDeleted,
    #[error("A partition reassignment is in progress for the topic '{0}'.")]
    BeingReassigned(TopicName),
    #[error("Number of partitions must be larger than 0.")]
    NoPartitions,
    #[error("One request may create at most {MAX_PARTITIONS_PER_REQUEST} partitions.")]
    TooManyPartitions,
    #[error(
        "Topic currently has {current} partitions, which is higher than the requested {wanted}."
    )]
    Shrinks { current: usize, wanted: i32 },
    #[error("Topic already has {0} partitions.")]
    SameSize(usize),
    #[error("{0}")]
    Assignment(String),
    #[error(transparent)]
    Placement(#[from] PlacementError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Zookeeper(#[from] zurau_zk::Error),
}

/// The partitions of a new topic.
#[derive(Clone, Debug)]
pub enum Layout {
    Spread {
        partitions: i32,
        replication_factor: i32,
    },
    /// Partition numbers and their replicas. The brokers need not be running yet.
    Given(Vec<(i32, Vec<BrokerId>)>),
}

#[derive(Debug)]
pub struct NewTopic {
    pub name: TopicName,
    pub id: Option<TopicId>,
    pub assignment: TopicAssignment,
    pub config: Properties,
}

/// Serves one request or command, which may name many topics.
pub struct TopicEditor<'a> {
    zookeeper: &'a Zookeeper,
    brokers: Vec<BrokerInfo>,
    racks: Racks,
    validate_only: bool,
    level: InterBrokerVersion,
    partitions_left: usize,
    /// Topics by their names in metrics, where `.` and `_` look alike: those that this editor has
    /// planned, and the others that it has read.
    by_metric_name: HashMap<String, TopicName>,
    has_listed_topics: bool,
}

impl<'a> TopicEditor<'a> {
    pub async fn new(zookeeper: &'a Zookeeper, racks: Racks) -> zurau_zk::Result<Self> {
        let brokers = zookeeper.brokers().await?.into_iter().map(|broker| broker.info).collect();
        Ok(Self {
            zookeeper,
            brokers,
            racks,
            validate_only: false,
            level: InterBrokerVersion::default(),
            partitions_left: MAX_PARTITIONS_PER_REQUEST,
            by_metric_name: HashMap::new(),
            has_listed_topics: false,
        })
    }

    /// Makes every check but writes nothing.
    pub fn validate_only(self, validate_only: bool) -> Self {
        Self { validate_only, ..self }
    }

    /// A tool does not know the level, and works at 2.4. The controller then adds the topic's id.
    pub fn at_level(self, level: InterBrokerVersion) -> Self {
        Self { level, ..self }
    }

    pub async fn create(
        &mut self,
        topic: &TopicName,
        layout: Layout,
        config: &Properties,
    ) -> Result<NewTopic, TopicError> {
        let new = self.plan(topic, layout, config).await?;
        self.store(&new).await.map(|()| new)
    }

    /// Makes the checks for a new topic, and places its replicas. [`Self::store`] creates it.
    pub async fn plan(
        &mut self,
        topic: &TopicName,
        layout: Layout,
        config: &Properties,
    ) -> Result<NewTopic, TopicError> {
        if self.zookeeper.assignment(topic).await?.is_some() {
            return Err(TopicError::Exists(topic.clone()));
        }
        TopicConfig::validate_at(self.level, config)?;
        self.check_collision(topic).await?;
        let assignment = match layout {
            Layout::Spread { partitions: ..=0, .. } => return Err(TopicError::NoPartitions),
            Layout::Spread { partitions, replication_factor } => {
                self.check_budget(partitions as usize)?;
                let ring = Ring::new(&self.brokers, self.racks)?;
                ring.assign(0..partitions, replication_factor, fastrand::usize(..))?
            }
            Layout::Given(mut rows) => {
                self.check_budget(rows.len())?;
                rows.sort_unstable();
                if !rows.iter().map(|(partition, _)| *partition).eq(0..rows.len() as i32) {
                    return Err(invalid(
                        "partitions should be a consecutive 0-based integer sequence",
                    ));
                }
                let replication_factor = rows.first().ok_or(TopicError::NoPartitions)?.1.len();
                checked(rows, replication_factor)?
            }
        };
        let id = (self.level.has_topic_ids() && !self.validate_only).then(TopicId::random);
        self.partitions_left -= assignment.len();
        self.by_metric_name.insert(metric_name(topic), topic.clone());
        Ok(NewTopic { name: topic.clone(), id, assignment, config: config.clone() })
    }

    pub async fn store(&self, topic: &NewTopic) -> Result<(), TopicError> {
        let NewTopic { name, id, assignment, config } = topic;
        if self.validate_only || self.zookeeper.create_topic(name, *id, assignment, config).await? {
            Ok(())
        } else {
            Err(TopicError::Exists(name.clone()))
        }
    }

    /// Grows a topic to `total` partitions. `given` holds the replicas of the new ones only.
    /// Returns how many were added.
    pub async fn grow(
        &mut self,
        topic: &TopicName,
        total: i32,
        given: Option<&[Vec<BrokerId>]>,
    ) -> Result<usize, TopicError> {
        if self.zookeeper.is_marked_for_deletion(topic).await? {
            return Err(TopicError::BeingDeleted);
        }
        let fenced = self.zookeeper.for_topic(topic).await?;
        let fenced = fenced.ok_or_else(|| TopicError::Unknown(topic.clone()))?;
        loop {
            let stored = self.zookeeper.assignment(topic).await?;
            let Versioned { value: mut assignment, version } =
                stored.ok_or_else(|| TopicError::Unknown(topic.clone()))?;
            if assignment.values().any(|partition| partition.is_moving()) {
                return Err(TopicError::BeingReassigned(topic.clone()));
            }
            let mut added = self.further_partitions(&assignment, total, given)?;
            let count = added.len();
            assignment.append(&mut added);
            if self.validate_only || fenced.set_assignment(topic, &assignment, version).await? {
                self.partitions_left -= count;
                return Ok(count);
            }
        }
    }

    fn further_partitions(
        &self,
        existing: &TopicAssignment,
        total: i32,
        given: Option<&[Vec<BrokerId>]>,
    ) -> Result<TopicAssignment, TopicError> {
        let current = existing.len();
        let numbers = current as i32..total;
        if total < numbers.start {
            return Err(TopicError::Shrinks { current, wanted: total });
        } else if numbers.is_empty() {
            return Err(TopicError::SameSize(current));
        }
        self.check_budget(numbers.len())?;
        let model = existing.get(&0).filter(|_| existing.keys().copied().eq(0..numbers.start));
        let model = model.ok_or_else(|| invalid("The topic's partition numbers have a gap."))?;
        let Some(given) = given else {
            let ring = Ring::new(&self.brokers, self.racks)?;
            let start = ring.position_of(model.replicas[0]);
            return Ok(ring.assign(numbers, model.replicas.len() as i32, start)?);
        };
        let running = |id: &BrokerId| self.brokers.iter().any(|broker| broker.id == *id);
        if let Some(unknown) = given.iter().flatten().find(|id| !running(id)) {
            return Err(invalid(format!("Unknown broker(s) in replica assignment: {unknown}.")));
        }
        if given.len() != numbers.len() {
            return Err(invalid(format!(
                "Increasing the number of partitions by {} but {} assignments provided.",
                numbers.len(),
                given.len()
            )));
        }
        checked(numbers.zip(given.iter().cloned()).collect(), model.replicas.len())
    }

    fn check_budget(&self, partitions: usize) -> Result<(), TopicError> {
        if partitions > self.partitions_left { Err(TopicError::TooManyPartitions) } else { Ok(()) }
    }

    async fn check_collision(&mut self, topic: &TopicName) -> Result<(), TopicError> {
        let existing = match topic.matches(SEPARATORS).count() {
            0 => return Ok(()),
            _ if self.has_listed_topics => Vec::new(),
            1..=MOST_SEPARATORS_TO_TRY => {
                self.zookeeper.stored_topics(&spellings(topic)).await?.into_keys().collect()
            }
            _ => {
                let all = self.zookeeper.topics().await?;
                self.has_listed_topics = true;
                all
            }
        };
        self.by_metric_name.extend(existing.into_iter().map(|it| (metric_name(&it), it)));
        match self.by_metric_name.get(&metric_name(topic)) {
            Some(existing) if existing != topic => {
                Err(TopicError::Collides { topic: topic.clone(), existing: existing.clone() })
            }
            _ => Ok(()),
        }
    }
}

fn metric_name(topic: &TopicName) -> String {
    topic.replace('.', "_")
}

/// Every name that looks like this one in metrics.
fn spellings(topic: &TopicName) -> Vec<TopicName> {
    let choices = |it| if SEPARATORS.contains(&it) { SEPARATORS.to_vec() } else { vec![it] };
    let names = topic.chars().map(choices).multi_cartesian_product();
    names.filter_map(|name| TopicName::new(&String::from_iter(name)).ok()).collect()
}

fn invalid(reason: impl Into<String>) -> TopicError {
    TopicError::Assignment(reason.into())
}

fn checked(
    rows: Vec<(i32, Vec<BrokerId>)>,
    replication_factor: usize,
) -> Result<TopicAssignment, TopicError> {
    let check = |(partition, replicas): (i32, Vec<BrokerId>)| {
        if !are_replicas(&replicas) {
            Err(invalid(format!(
                "Partition {partition} needs 1 to {MAX_REPLICAS} distinct broker ids."
            )))
        } else if replicas.len() != replication_factor {
            Err(invalid(format!(
                "All partitions should have the same number of replicas: partition 0 has \
                 {replication_factor} and partition {partition} has {}.",
                replicas.len()
            )))
        } else {
            Ok((partition, replicas.into()))
        }
    };
    rows.into_iter().map(check).collect()
}
