//! The admin client: topics, elections, offsets, settings, log directories and ACLs.
//!
//! Each call finds the right broker and retries retriable errors, unless it says otherwise.

pub mod metrics;
mod reassignments;
mod settings;
mod topic_ids;
pub mod transactions;

use std::collections::BTreeMap;

use futures_util::future::join_all;
use itertools::Itertools;
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::create_partitions_request::{
    CreatePartitionsAssignment, CreatePartitionsTopic,
};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{
    AlterReplicaLogDirsRequest, CreateAclsRequest, CreatePartitionsRequest, CreateTopicsRequest,
    DeleteAclsRequest, DeleteRecordsRequest, DeleteTopicsRequest, DescribeAclsRequest,
    DescribeConfigsRequest, DescribeLogDirsRequest, ElectLeadersRequest,
    IncrementalAlterConfigsRequest, ListOffsetsRequest,
};
use zurau_wire::config::{Described, Properties, Source, Synonym};
use zurau_wire::ids::{Address, BrokerId, Offset, TopicName, TopicPartition};
use zurau_wire::protocol::{self, ErrorCode, Request, StrBytes, Wire, by_topic, outcome, text};
use zurau_wire::security::acl::{Acls, Filter, InvalidAcl, wire};

pub use self::reassignments::{Reassignment, Reassignments};
pub use self::settings::{FeatureChange, ScramPassword};
use crate::cluster::{Cluster, ClusterError, Metadata, Topics};
use crate::{ClientError, Connection, flatten};

/// What became of each partition in a call.
pub type PerPartition<T> = BTreeMap<TopicPartition, Result<T, ErrorCode>>;

#[derive(Clone)]
pub struct Admin {
    cluster: Cluster,
}

impl Admin {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub async fn metadata(&self, topics: Topics<'_>) -> Result<Metadata, ClusterError> {
        self.cluster.retry(|| self.cluster.metadata(topics)).await
    }

    /// The metadata cached by one particular broker, which may be behind the controller's.
    pub async fn metadata_at(
        &self,
        broker: BrokerId,
        topics: Topics<'_>,
    ) -> Result<Metadata, ClusterError> {
        self.cluster.call(broker, &topics.request()).await.map(Metadata::from)
    }

    /// The `timeout_ms` to put in a request. It is below the client's own timeout, so that the
    /// broker's response arrives before the client gives up.
    fn broker_timeout_ms(&self) -> i32 {
        (self.cluster.options().timeout.as_millis() * 9 / 10).try_into().unwrap_or(i32::MAX)
    }

    /// Sends a request to the controller, and retries if the controller has moved. `error_codes`
    /// extracts the codes of a response, which are searched for `NotController`.
    async fn ask_controller<R: Request>(
        &self,
        request: &R,
        error_codes: impl Fn(&R::Response) -> Vec<i16>,
    ) -> Result<R::Response, ClusterError> {
        let attempt = || async {
            let response = self.cluster.call(self.cluster.controller().await?, request).await?;
            if error_codes(&response).contains(&ErrorCode::NotController.code()) {
                return Err(ClusterError::NoController);
            }
            Ok(response)
        };
        self.cluster.retry(attempt).await
    }

    /// Asks the controller for changes, and fails with the first that it refuses. `results` gives
    /// the code and the message of each.
    async fn change_at_controller<R: Request>(
        &self,
        request: &R,
        results: impl Fn(&R::Response) -> Vec<(i16, &Option<StrBytes>)>,
    ) -> Result<(), ClusterError> {
        let codes = |it: &R::Response| results(it).into_iter().map(|(code, _)| code).collect();
        let response = self.ask_controller(request, codes).await?;
        results(&response).into_iter().try_for_each(|(code, text)| ClusterError::check(code, text))
    }

    /// Groups `questions` by partition leader, and calls `ask` for all leaders concurrently. A
    /// partition whose leader has just moved is retried; one without a leader fails at once.
    async fn ask_leaders<Question: Copy, T, Answers>(
        &self,
        questions: &BTreeMap<TopicPartition, Question>,
        ask: impl Fn(BrokerId, BTreeMap<TopicPartition, Question>) -> Answers,
    ) -> Result<PerPartition<T>, ClusterError>
    where
        Answers: Future<Output = Result<PerPartition<T>, ClusterError>>,
    {
        let mut open = questions.clone();
        let mut results = PerPartition::new();
        let mut backoff = self.cluster.backoff();
        loop {
            let topics = open.keys().map(|id| id.topic.clone()).dedup().collect_vec();
            let metadata = self.metadata(Topics::Named(&topics)).await?;
            let mut by_leader: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
            open.retain(|id, &mut question| match metadata.leader(id) {
                Ok(leader) => {
                    by_leader.entry(leader).or_default().insert(id.clone(), question);
                    true
                }
                Err(code) => {
                    results.insert(id.clone(), Err(code));
                    false
                }
            });

            let mut failure = None;
            for answers in join_all(by_leader.into_iter().map(|(id, some)| ask(id, some))).await {
                match answers {
                    Ok(answers) => results.extend(answers),
                    Err(error) if error.is_retriable() => failure = Some(error),
                    Err(error) => return Err(error),
                }
            }
            open.retain(|id, _| match results.get(id) {
                Some(answer) => answer.as_ref().is_err_and(ErrorCode::is_retriable),
                None => true,
            });
            if open.is_empty() {
                return Ok(results);
            }
            if !backoff.pause().await {
                for id in open.into_keys() {
                    results.entry(id).or_insert(Err(ErrorCode::RequestTimedOut));
                }
                return failure.map_or(Ok(results), Err);
            }
        }
    }
}

/// Where a new topic's replicas go.
pub enum Layout {
    /// The controller chooses. A field that is `None` takes the broker's default.
    Spread { partitions: Option<i32>, replication_factor: Option<i16> },
    /// Each partition's replicas, from partition 0 on.
    Assigned(Vec<Vec<BrokerId>>),
}

impl Admin {
    pub async fn create_topic(
        &self,
        name: &TopicName,
        layout: &Layout,
        config: &Properties,
    ) -> Result<(), ClusterError> {
        let (partitions, replication_factor, assigned) = match layout {
            &Layout::Spread { partitions, replication_factor } => {
                (partitions, replication_factor, &[][..])
            }
            Layout::Assigned(assigned) => (None, None, &assigned[..]),
        };
        let assignments = assigned.iter().zip(0..).map(|(replicas, index)| {
            let entry = CreatableReplicaAssignment::default().with_partition_index(index);
            entry.with_broker_ids(replicas.wire())
        });
        let configs = config.iter().map(|(name, value)| {
            CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default()
            .with_name(name.wire())
            .with_num_partitions(partitions.unwrap_or(-1))
            .with_replication_factor(replication_factor.unwrap_or(-1))
            .with_assignments(assignments.collect())
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(self.broker_timeout_ms());
        self.change_at_controller(&request, |response| {
            response.topics.iter().map(|it| (it.error_code, &it.error_message)).collect()
        })
        .await
    }

    /// Raises the number of partitions to `count`. `added` gives the replicas of the new ones.
    pub async fn grow_topic(
        &self,
        name: &TopicName,
        count: i32,
        added: Option<&[Vec<BrokerId>]>,
    ) -> Result<(), ClusterError> {
        let assignment = |replicas: &Vec<BrokerId>| {
            CreatePartitionsAssignment::default().with_broker_ids(replicas.wire())
        };
        let topic = CreatePartitionsTopic::default()
            .with_name(name.wire())
            .with_count(count)
            .with_assignments(added.map(|added| added.iter().map(assignment).collect()));
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(self.broker_timeout_ms());
        self.change_at_controller(&request, |response| {
            response.results.iter().map(|it| (it.error_code, &it.error_message)).collect()
        })
        .await
    }

    pub async fn delete_topics(&self, names: &[TopicName]) -> Result<(), ClusterError> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(names.iter().map(Wire::wire).collect())
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self
            .ask_controller(&request, |response| {
                response.responses.iter().map(|topic| topic.error_code).collect()
            })
            .await?;
        // DeleteTopics responses have no error message, so the client supplies one.
        response.responses.iter().try_for_each(|topic| {
            protocol::outcome(topic.error_code).map_err(|code| {
                let name = topic.name.as_ref().map_or("", |name| name.as_str());
                let why = match code {
                    ErrorCode::TopicDeletionDisabled => "delete.topic.enable is false".into(),
                    ErrorCode::RequestTimedOut => {
                        "it is marked, and goes once every broker with a replica is up".into()
                    }
                    other => other.to_string(),
                };
                let message = Some(format!("Topic '{name}' was not deleted: {why}"));
                ClusterError::Refused { code, message }
            })
        })
    }
}

/// The kinds of leader election. The numbers are the protocol's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Election {
    /// Makes the first replica the leader, if it is in sync.
    Preferred = 0,
    /// Gives a partition without a leader any live replica, even one that lacks records.
    Unclean = 1,
}

impl Admin {
    /// Triggers leader elections. With `None` for `partitions`, it covers all that need one.
    pub async fn elect_leaders(
        &self,
        election: Election,
        partitions: Option<&[TopicPartition]>,
    ) -> Result<BTreeMap<TopicPartition, Result<(), ClusterError>>, ClusterError> {
        let topics = partitions.map(|partitions| {
            by_topic(partitions.iter().map(|id| (id, id.partition)))
                .map(|(name, list)| {
                    TopicPartitions::default().with_topic(name).with_partitions(list)
                })
                .collect()
        });
        let request = ElectLeadersRequest::default()
            .with_election_type(election as i8)
            .with_topic_partitions(topics)
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self
            .ask_controller(&request, |response| {
                let topics = response.replica_election_results.iter();
                let partitions = topics.flat_map(|topic| &topic.partition_result);
                partitions.map(|entry| entry.error_code).chain([response.error_code]).collect()
            })
            .await?;
        outcome(response.error_code)?;
        let topics = response.replica_election_results.iter();
        let topics = topics.map(|topic| (topic.topic.as_str(), &topic.partition_result));
        let results = flatten(topics, |entry| {
            (entry.partition_id, ClusterError::check(entry.error_code, &entry.error_message))
        });
        Ok(results.collect())
    }
}

/// Kafka's special replica id for debugging. With it, followers answer Fetch and ListOffsets too,
/// up to their log end offset.
pub const DEBUGGING_REPLICA: BrokerId = BrokerId(-2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetSpec {
    Earliest,
    Latest,
    /// The first record with this timestamp or a later one.
    Time(i64),
    /// The record with the highest timestamp.
    MaxTimestamp,
    /// The first offset on the broker's own disks, which differs only with tiered storage.
    EarliestLocal,
    /// The last offset in tiered storage.
    LatestTiered,
}

impl OffsetSpec {
    /// The request's `timestamp`, and the first version of ListOffsets that gives it this meaning.
    fn wire(self) -> (i64, i16) {
        match self {
            Self::Time(ms) => (ms.max(0), 0),
            Self::Latest => (-1, 0),
            Self::Earliest => (-2, 0),
            Self::MaxTimestamp => (-3, 7),
            Self::EarliestLocal => (-4, 8),
            Self::LatestTiered => (-5, 9),
        }
    }
}

/// Whether a client reads up to the high watermark or the last stable offset. The numbers are the
/// protocol's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IsolationLevel {
    ReadUncommitted = 0,
    ReadCommitted = 1,
}

impl Admin {
    /// Asks the leaders for offsets. An offset is `None` if no record is as late as the given time.
    pub async fn list_offsets(
        &self,
        positions: &BTreeMap<TopicPartition, OffsetSpec>,
        isolation: IsolationLevel,
    ) -> Result<PerPartition<Option<Offset>>, ClusterError> {
        let ask = |leader, some| self.list_offsets_at(leader, some, isolation, BrokerId::NONE);
        self.ask_leaders(positions, ask).await
    }

    /// The log end offsets of one broker's replicas, whether leaders or followers. Does not retry.
    pub async fn log_ends(
        &self,
        broker: BrokerId,
        partitions: impl IntoIterator<Item = TopicPartition>,
    ) -> Result<PerPartition<Option<Offset>>, ClusterError> {
        let positions = partitions.into_iter().map(|id| (id, OffsetSpec::Latest)).collect();
        self.list_offsets_at(broker, positions, IsolationLevel::ReadUncommitted, DEBUGGING_REPLICA)
            .await
    }

    /// Sends ListOffsets to one broker, without retries. `asker` is the request's replica id, which
    /// is [`BrokerId::NONE`] for an ordinary client.
    pub async fn list_offsets_at(
        &self,
        broker: BrokerId,
        positions: BTreeMap<TopicPartition, OffsetSpec>,
        isolation: IsolationLevel,
        asker: BrokerId,
    ) -> Result<PerPartition<Option<Offset>>, ClusterError> {
        // An older broker would take a newer lookup for a time, and answer with a wrong offset.
        let needed = positions.values().map(|position| position.wire().1).max().unwrap_or(0);
        if needed > 0 {
            let version = self.cluster.connect(broker).await?.version_of::<ListOffsetsRequest>();
            if version.map_err(|error| ClusterError::Failed(broker, error))? < needed {
                let message = Some(format!(
                    "Broker {broker} is too old for this lookup, which needs ListOffsets {needed}"
                ));
                return Err(ClusterError::Refused { code: ErrorCode::UnsupportedVersion, message });
            }
        }
        let partitions = positions.iter().map(|(id, position)| {
            let entry = ListOffsetsPartition::default().with_partition_index(id.partition);
            (id, entry.with_timestamp(position.wire().0))
        });
        let topics = by_topic(partitions)
            .map(|(name, list)| ListOffsetsTopic::default().with_name(name).with_partitions(list));
        let request = ListOffsetsRequest::default()
            .with_replica_id(asker.wire())
            .with_isolation_level(isolation as i8)
            .with_topics(topics.collect());
        let response = self.cluster.call(broker, &request).await?;
        let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions));
        let offsets = flatten(topics, |entry| {
            (entry.partition_index, outcome(entry.error_code).map(|()| Offset::known(entry.offset)))
        });
        Ok(offsets.collect())
    }

    /// Deletes the records before each offset, and returns the new log start offsets.
    /// [`Offset::NONE`] stands for the high watermark.
    pub async fn delete_records(
        &self,
        before: &BTreeMap<TopicPartition, Offset>,
    ) -> Result<PerPartition<Offset>, ClusterError> {
        self.ask_leaders(before, |leader, some| self.delete_records_at(leader, some)).await
    }

    async fn delete_records_at(
        &self,
        leader: BrokerId,
        before: BTreeMap<TopicPartition, Offset>,
    ) -> Result<PerPartition<Offset>, ClusterError> {
        let partitions = before.iter().map(|(id, offset)| {
            let entry = DeleteRecordsPartition::default().with_partition_index(id.partition);
            (id, entry.with_offset(offset.0))
        });
        let topics = by_topic(partitions).map(|(name, list)| {
            DeleteRecordsTopic::default().with_name(name).with_partitions(list)
        });
        let request = DeleteRecordsRequest::default()
            .with_topics(topics.collect())
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.cluster.call(leader, &request).await?;
        let topics = response.topics.iter().map(|topic| (topic.name.as_str(), &topic.partitions));
        let low_watermarks = flatten(topics, |entry| {
            (entry.partition_index, outcome(entry.error_code).map(|()| Offset(entry.low_watermark)))
        });
        Ok(low_watermarks.collect())
    }
}

/// A resource whose settings can be described or altered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConfigResource {
    Topic(TopicName),
    /// One broker, or the default for all of them.
    Broker(Option<BrokerId>),
    Loggers(BrokerId),
}

/// One step of IncrementalAlterConfigs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConfigChange {
    Set(String),
    Delete,
    /// Adds items to a setting whose value is a list.
    Append(String),
    Subtract(String),
}

impl ConfigResource {
    pub const TOPIC: i8 = 2;
    pub const BROKER: i8 = 4;
    pub const BROKER_LOGGER: i8 = 8;

    /// The broker that must be asked about this resource. `None` means that any broker can answer.
    pub fn broker(&self) -> Option<BrokerId> {
        match *self {
            Self::Topic(_) => None,
            Self::Broker(id) => id,
            Self::Loggers(id) => Some(id),
        }
    }

    fn wire(&self) -> (i8, StrBytes) {
        match self {
            Self::Topic(topic) => (Self::TOPIC, text(topic.as_str())),
            Self::Broker(None) => (Self::BROKER, text("")),
            Self::Broker(Some(id)) => (Self::BROKER, text(id.to_string())),
            Self::Loggers(id) => (Self::BROKER_LOGGER, text(id.to_string())),
        }
    }
}

impl ConfigChange {
    /// `None` if the operation is unknown, or lacks its value.
    pub fn from_wire(operation: i8, value: Option<&str>) -> Option<Self> {
        let value = value.map(str::to_owned);
        match operation {
            0 => value.map(Self::Set),
            1 => Some(Self::Delete),
            2 => value.map(Self::Append),
            3 => value.map(Self::Subtract),
            _ => None,
        }
    }

    fn wire(&self) -> (i8, &str) {
        match self {
            Self::Set(value) => (0, value),
            Self::Delete => (1, ""),
            Self::Append(items) => (2, items),
            Self::Subtract(items) => (3, items),
        }
    }
}

impl Admin {
    /// Every setting of each topic. A topic that has gone meanwhile is left out.
    pub async fn topic_configs(
        &self,
        topics: &[TopicName],
    ) -> Result<BTreeMap<TopicName, Vec<Described>>, ClusterError> {
        let request = describe(topics.iter().cloned().map(ConfigResource::Topic));
        let response = self.cluster.retry(|| self.cluster.call_any(&request)).await?;
        let present = (response.results.iter())
            .filter(|result| result.error_code != ErrorCode::UnknownTopicOrPartition.code())
            .filter_map(|result| Some((result.resource_name.parse().ok()?, result)));
        present.map(|(topic, result)| Ok((topic, entries(result)?))).collect()
    }

    /// Every setting of one resource, by name, with its synonyms.
    pub async fn config(&self, resource: &ConfigResource) -> Result<Vec<Described>, ClusterError> {
        let request = describe([resource.clone()]).with_include_synonyms(true);
        let response = self.cluster.call(self.broker_for(resource).await?, &request).await?;
        response.results.first().map_or(Ok(Vec::new()), entries)
    }

    /// Whether the broker at `at` has an id other than `id`. A broker refuses to describe another
    /// broker's settings, so that refusal gives the answer.
    pub async fn is_other_broker(&self, at: &Address, id: BrokerId) -> Result<bool, ClientError> {
        let request = describe([ConfigResource::Broker(Some(id))]);
        let response = Connection::open(at, self.cluster.options()).await?.call(&request).await?;
        Ok(response.results.iter().any(|it| it.error_code == ErrorCode::InvalidRequest.code()))
    }

    /// Makes all of the changes or none.
    pub async fn change_config(
        &self,
        resource: &ConfigResource,
        changes: &BTreeMap<String, ConfigChange>,
    ) -> Result<(), ClusterError> {
        let changes = changes.iter().map(|(name, change)| {
            let (operation, value) = change.wire();
            let entry = AlterableConfig::default().with_name(text(name));
            entry.with_config_operation(operation).with_value(Some(text(value)))
        });
        let (kind, name) = resource.wire();
        let entry = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_configs(changes.collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![entry]);
        let response = self.cluster.call(self.broker_for(resource).await?, &request).await?;
        let mut results = response.responses.iter();
        results.try_for_each(|result| ClusterError::check(result.error_code, &result.error_message))
    }

    /// Chooses the broker to ask. Settings that belong to no single broker are both written and
    /// read at the controller, so that a read sees the write before it.
    async fn broker_for(&self, resource: &ConfigResource) -> Result<BrokerId, ClusterError> {
        let metadata = self.metadata(Topics::Named(&[])).await?;
        let any = metadata.brokers.keys().next().copied();
        resource.broker().or(metadata.controller).or(any).ok_or(ClusterError::NoController)
    }
}

fn describe(resources: impl IntoIterator<Item = ConfigResource>) -> DescribeConfigsRequest {
    let resources = resources.into_iter().map(|resource| {
        let (kind, name) = resource.wire();
        let entry = DescribeConfigsResource::default().with_configuration_keys(None);
        entry.with_resource_type(kind).with_resource_name(name)
    });
    DescribeConfigsRequest::default().with_resources(resources.collect())
}

fn entries(result: &DescribeConfigsResult) -> Result<Vec<Described>, ClusterError> {
    ClusterError::check(result.error_code, &result.error_message)?;
    let source = |code| Source::from_code(code).unwrap_or(Source::Default);
    let entries = result.configs.iter().map(|entry| {
        let synonyms = entry.synonyms.iter().map(|synonym| Synonym {
            name: synonym.name.to_string(),
            value: synonym.value.as_deref().map(str::to_owned),
            source: source(synonym.source),
        });
        Described {
            name: entry.name.to_string(),
            value: entry.value.as_deref().map(str::to_owned),
            source: source(entry.config_source),
            read_only: entry.read_only,
            sensitive: entry.is_sensitive,
            config_type: entry.config_type,
            synonyms: synonyms.collect(),
        }
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

pub struct LogDir {
    pub path: String,
    /// Why the directory is offline.
    pub error: Option<ErrorCode>,
    pub replicas: Vec<(TopicPartition, StoredReplica)>,
    /// The folders of logs that the broker has set aside, each with its size in bytes.
    pub strays: Vec<(String, i64)>,
    /// Unknown if the directory is offline, or the broker is older than Kafka 3.3.
    pub space: Option<DiskSpace>,
}

/// The file system that holds a log directory.
#[derive(Clone, Copy)]
pub struct DiskSpace {
    pub total_bytes: u64,
    pub usable_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct StoredReplica {
    pub bytes: i64,
    pub offset_lag: i64,
    /// Whether this is a future replica: a copy that will replace the one in another directory.
    pub is_future: bool,
}

impl Admin {
    /// Describes a broker's log directories, without retries. Directories and replicas are sorted.
    pub async fn log_dirs(&self, broker: BrokerId) -> Result<Vec<LogDir>, ClusterError> {
        let request = DescribeLogDirsRequest::default().with_topics(None);
        let response = self.cluster.call(broker, &request).await?;
        // Every broker has a directory. Before version 3, this is how a refusal looks.
        if response.results.is_empty() {
            return Err(ErrorCode::ClusterAuthorizationFailed.into());
        }
        let directories = response.results.iter().map(|directory| {
            let topics = directory.topics.iter().map(|it| (it.name.as_str(), &it.partitions));
            let replicas = flatten(topics, |entry| {
                let (bytes, offset_lag) = (entry.partition_size, entry.offset_lag);
                let replica = StoredReplica { bytes, offset_lag, is_future: entry.is_future_key };
                (entry.partition_index, replica)
            });
            let strays = directory.topics.iter().filter(|it| TopicName::new(&it.name).is_err());
            let strays = strays.flat_map(|topic| {
                let folder = |index| format!("{}-{index}", topic.name.as_str());
                topic
                    .partitions
                    .iter()
                    .map(move |it| (folder(it.partition_index), it.partition_size))
            });
            let known = |bytes: i64| u64::try_from(bytes).ok();
            let space = known(directory.total_bytes).zip(known(directory.usable_bytes));
            LogDir {
                space: space
                    .map(|(total_bytes, usable_bytes)| DiskSpace { total_bytes, usable_bytes }),
                strays: strays.sorted().collect(),
                path: directory.log_dir.to_string(),
                error: outcome(directory.error_code).err(),
                replicas: replicas.sorted_by(|a, b| a.0.cmp(&b.0)).collect(),
            }
        });
        Ok(directories.sorted_by(|a, b| a.path.cmp(&b.path)).collect())
    }

    /// Moves replicas between a broker's log directories, without retries. A replica that the
    /// broker does not have yet fails as `ReplicaNotAvailable`, and will be created in the
    /// directory named.
    pub async fn move_to_log_dirs(
        &self,
        broker: BrokerId,
        moves: impl IntoIterator<Item = (&TopicPartition, &String)>,
    ) -> Result<PerPartition<()>, ClusterError> {
        let by_path = moves.into_iter().map(|(id, path)| (path, (id, id.partition)));
        let directories = by_path.into_group_map().into_iter().map(|(path, partitions)| {
            let topics = by_topic(partitions).map(|(name, list)| {
                AlterReplicaLogDirTopic::default().with_name(name).with_partitions(list)
            });
            AlterReplicaLogDir::default().with_path(text(path)).with_topics(topics.collect())
        });
        let request = AlterReplicaLogDirsRequest::default().with_dirs(directories.collect());
        let response = self.cluster.call(broker, &request).await?;
        let topics = response.results.iter().map(|it| (it.topic_name.as_str(), &it.partitions));
        Ok(flatten(topics, |entry| (entry.partition_index, outcome(entry.error_code))).collect())
    }
}

impl Admin {
    pub async fn acls(&self, filter: &Filter) -> Result<Acls, ClusterError> {
        let request = DescribeAclsRequest::from(filter);
        let response = self.cluster.retry(|| self.cluster.call_any(&request)).await?;
        ClusterError::check(response.error_code, &response.error_message)?;
        let acls: Result<Acls, InvalidAcl> =
            response.resources.iter().map(wire::read_description).collect();
        acls.map_err(|reason| ClusterError::Refused {
            code: ErrorCode::UnknownServerError,
            message: Some(format!("The broker lists an ACL that is not valid: {reason}")),
        })
    }

    pub async fn add_acls(&self, acls: &Acls) -> Result<(), ClusterError> {
        let request = CreateAclsRequest::default().with_creations(wire::creations(acls));
        let response = self.cluster.retry(|| self.cluster.call_any(&request)).await?;
        (response.results.iter())
            .try_for_each(|result| ClusterError::check(result.error_code, &result.error_message))
    }

    pub async fn remove_acls(&self, filters: &[Filter]) -> Result<(), ClusterError> {
        let filters = filters.iter().map(Into::into).collect();
        let request = DeleteAclsRequest::default().with_filters(filters);
        let response = self.cluster.retry(|| self.cluster.call_any(&request)).await?;
        for result in &response.filter_results {
            ClusterError::check(result.error_code, &result.error_message)?;
            for acl in &result.matching_acls {
                ClusterError::check(acl.error_code, &acl.error_message)?;
            }
        }
        Ok(())
    }
}
