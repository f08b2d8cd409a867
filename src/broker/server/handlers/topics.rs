//! CreateTopics, CreatePartitions and DeleteTopics, and the automatic creation of topics.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use itertools::Itertools;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteTopicsRequest, DeleteTopicsResponse,
};
use tokio::time::timeout;
use zurau_wire::clock;
use zurau_wire::config::{Properties, Settings, keys};
use zurau_wire::ids::{TopicId, TopicName};
use zurau_wire::protocol::{ErrorCode, StrBytes, Wire, broker_ids, text};
use zurau_wire::security::acl::{Operation, Resource};

use crate::controller::Refusal;
use crate::controller::placement::{PlacementError, Racks};
use crate::controller::topics::{Layout, NewTopic, TopicEditor, TopicError};
use crate::quota;
use crate::replication::ClusterView;
use crate::server::routes::{Route, millis, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(CreateTopicsRequest => create_topics),
    route!(CreatePartitionsRequest => create_partitions),
    route!(DeleteTopicsRequest => delete_topics),
];

/// In CreateTopics, leaves a number to the broker's settings or to the given assignment.
const UNSET: i32 = -1;

/// Kafka 3 takes a folder of this topic for the log of a KRaft controller.
const KRAFT_TOPIC: &str = "__cluster_metadata";

/// How many new topics are written to ZooKeeper without waiting for each other.
const WRITES_IN_FLIGHT: usize = 500;

#[derive(Clone)]
struct Failure {
    code: ErrorCode,
    message: Option<StrBytes>,
}

impl Failure {
    fn new(code: ErrorCode, message: impl ToString) -> Self {
        Self { code, message: Some(text(message.to_string())) }
    }
}

impl From<ErrorCode> for Failure {
    fn from(code: ErrorCode) -> Self {
        Self { code, message: None }
    }
}

impl From<TopicError> for Failure {
    fn from(error: TopicError) -> Self {
        use TopicError::*;
        let code = match &error {
            Name(_) | Collides { .. } | BeingDeleted => ErrorCode::InvalidTopicException,
            Exists(_) => ErrorCode::TopicAlreadyExists,
            Unknown(_) => ErrorCode::UnknownTopicOrPartition,
            BeingReassigned(_) => ErrorCode::ReassignmentInProgress,
            NoPartitions | TooManyPartitions | Shrinks { .. } | SameSize(_) => {
                ErrorCode::InvalidPartitions
            }
            Assignment(_) | Placement(PlacementError::MissingRack(_)) => {
                ErrorCode::InvalidReplicaAssignment
            }
            Placement(_) => ErrorCode::InvalidReplicationFactor,
            Config(_) => ErrorCode::InvalidConfig,
            Zookeeper(zurau_zk::Error::TooLarge { .. }) => ErrorCode::InvalidRequest,
            // The session has ended, and the controller's role with it. Clients retry on this code.
            Zookeeper(zurau_zk::Error::NotRegistered) => ErrorCode::NotController,
            Zookeeper(zurau_zk::Error::Unreachable { .. }) => ErrorCode::RequestTimedOut,
            Zookeeper(_) => ErrorCode::UnknownServerError,
        };
        Self::new(code, error)
    }
}

/// One request's use of `controller_mutation_rate` (KIP-599).
struct MutationQuota<'a> {
    broker: &'a Broker,
    call: &'a Call,
    /// Whether a client that is in debt is refused. One with an older version is only made to wait.
    is_strict: bool,
    throttled_until: Instant,
}

impl<'a> MutationQuota<'a> {
    fn new(broker: &'a Broker, call: &'a Call, is_strict: bool) -> Self {
        Self { broker, call, is_strict, throttled_until: Instant::now() }
    }

    fn check(&mut self) -> Result<(), Failure> {
        if !self.is_strict {
            return Ok(());
        }
        let debt = self.spend(0);
        if debt.is_zero() {
            return Ok(());
        }
        self.throttled_until = Instant::now() + debt;
        let message = "The throttling quota has been exceeded.";
        Err(Failure::new(ErrorCode::ThrottlingQuotaExceeded, message))
    }

    fn record(&mut self, partitions: usize) {
        let debt = self.spend(partitions);
        if !self.is_strict {
            self.throttled_until = Instant::now() + debt;
        }
    }

    fn spend(&self, partitions: usize) -> Duration {
        let (resource, client) = (quota::Resource::ControllerMutations, self.call.client());
        self.broker.quotas.spend(resource, client, partitions as f64, Instant::now())
    }

    /// What is left of the throttle, now that the request has waited for the controller.
    fn throttle_time_ms(&self) -> i32 {
        millis(self.throttled_until.saturating_duration_since(Instant::now()))
    }
}

/// What the metadata shows of a topic once the controller has acted on a change.
struct Expectation {
    topic: TopicName,
    /// How many partitions, each with a leader. `None` if the topic is to be gone.
    partitions: Option<usize>,
}

impl Expectation {
    fn is_met(&self, view: &ClusterView) -> bool {
        match (view.topics.get(&self.topic), self.partitions) {
            (Some(shown), Some(wanted)) => {
                shown.len() >= wanted && shown.values().all(|it| it.leader.is_some())
            }
            (shown, wanted) => shown.is_none() && wanted.is_none(),
        }
    }
}

/// Waits until the metadata shows the changes. A late one stays in force, but gets a timeout.
async fn await_changes(
    broker: &Broker,
    timeout_ms: i32,
    changes: &mut [Result<Expectation, Failure>],
) {
    let mut waiting = changes.iter().flatten().map(|_| true).collect_vec();
    if let Ok(millis @ 1..) = u64::try_from(timeout_ms) {
        let shown = broker.metadata.until(|view| {
            for (waits, change) in waiting.iter_mut().zip(changes.iter().flatten()) {
                *waits = *waits && !change.is_met(view);
            }
            !waiting.contains(&true)
        });
        if timeout(Duration::from_millis(millis), shown).await.is_ok() {
            broker.controller.announced().await;
        }
    }
    let accepted = changes.iter_mut().filter(|change| change.is_ok());
    for (change, _) in accepted.zip(waiting).filter(|(_, late)| *late) {
        *change = Err(ErrorCode::RequestTimedOut.into());
    }
}

/// Only the controller takes these requests, although any broker could write the znodes.
async fn editor(broker: &Broker, validate_only: bool) -> Result<TopicEditor<'_>, Failure> {
    if !broker.controller.is_active() {
        return Err(Failure::new(ErrorCode::NotController, Refusal::NotController));
    }
    let editor = TopicEditor::new(&broker.zookeeper, Racks::Required).await;
    let level = broker.settings.current().level();
    Ok(editor.map_err(TopicError::from)?.at_level(level).validate_only(validate_only))
}

/// Create on the cluster is enough for any name.
pub fn authorize_creation(broker: &Broker, call: &Call, name: &str) -> Result<(), ErrorCode> {
    if broker.allows(call, Operation::Create, Resource::Cluster) {
        return Ok(());
    }
    broker.authorize(call, Operation::Create, Resource::Topic(name))
}

async fn create_topics(
    broker: &Broker,
    call: &Call,
    request: CreateTopicsRequest,
) -> CreateTopicsResponse {
    let mentions = request.topics.iter().counts_by(|topic| &topic.name);
    let asked = request.topics.iter().unique_by(|topic| &topic.name).collect_vec();
    let mut editor = editor(broker, request.validate_only).await;
    let mut quota = MutationQuota::new(broker, call, call.version >= 6 && !request.validate_only);
    let (mut planned, mut descriptions) = (Vec::new(), Vec::new());
    for topic in &asked {
        let mut description = CreatableTopicResult::default();
        let plan = match &mut editor {
            Err(failure) => Err(failure.clone()),
            Ok(_) if topic.name.as_str() == KRAFT_TOPIC => Err(Failure::new(
                ErrorCode::InvalidRequest,
                format!("Creation of internal topic {KRAFT_TOPIC} is prohibited."),
            )),
            Ok(_) if mentions[&topic.name] > 1 => Err(Failure::new(
                ErrorCode::InvalidRequest,
                "Found multiple entries for this topic.",
            )),
            Ok(editor) => {
                plan_topic(broker, editor, &mut quota, call, topic, &mut description).await
            }
        };
        if let (Ok(new), false) = (&plan, request.validate_only) {
            quota.record(new.assignment.len());
        }
        planned.push(plan);
        descriptions.push(description);
    }
    let mut changes = Vec::new();
    for some in planned.chunks(WRITES_IN_FLIGHT) {
        let writes = some.iter().map(|plan| store_topic(&editor, plan)).collect_vec();
        changes.extend(join_all(writes).await);
    }
    if !request.validate_only {
        await_changes(broker, request.timeout_ms, &mut changes).await;
    }
    let results =
        itertools::izip!(asked, changes, descriptions).map(|(topic, change, description)| {
            let result = match change {
                Ok(_) => description.with_error_message(None),
                Err(Failure { code, message }) => CreatableTopicResult::default()
                    .with_error_code(code.code())
                    .with_error_message(message),
            };
            result.with_name(topic.name.clone())
        });
    CreateTopicsResponse::default()
        .with_throttle_time_ms(quota.throttle_time_ms())
        .with_topics(results.collect())
}

async fn store_topic(
    editor: &Result<TopicEditor<'_>, Failure>,
    plan: &Result<NewTopic, Failure>,
) -> Result<Expectation, Failure> {
    let new = plan.as_ref().map_err(Failure::clone)?;
    editor.as_ref().map_err(Failure::clone)?.store(new).await?;
    Ok(Expectation { topic: new.name.clone(), partitions: Some(new.assignment.len()) })
}

async fn plan_topic(
    broker: &Broker,
    editor: &mut TopicEditor<'_>,
    quota: &mut MutationQuota<'_>,
    call: &Call,
    asked: &CreatableTopic,
    description: &mut CreatableTopicResult,
) -> Result<NewTopic, Failure> {
    authorize_creation(broker, call, &asked.name)?;
    let settings = broker.settings.current();
    let topic = TopicName::new(&asked.name).map_err(TopicError::from)?;
    let overrides = asked.configs.iter().map(|entry| {
        let no_value =
            || Failure::new(ErrorCode::InvalidConfig, format!("{} has no value.", entry.name));
        Ok((entry.name.to_string(), entry.value.as_ref().ok_or_else(no_value)?.to_string()))
    });
    let overrides = overrides.collect::<Result<Properties, Failure>>()?;
    let layout = layout(&settings, asked)?;
    quota.check()?;
    let new = editor.plan(&topic, layout, &overrides).await?;
    if call.version >= 7 {
        description.topic_id = TopicId::or_nil(new.id);
    }
    if call.version >= 5
        && !broker.allows(call, Operation::DescribeConfigs, Resource::Topic(&topic))
    {
        description.topic_config_error_code = ErrorCode::TopicAuthorizationFailed.code();
    } else if call.version >= 5 {
        let configs = settings.describe_topic(&overrides).into_iter().map(|setting| {
            CreatableTopicConfigs::default()
                .with_name(text(setting.name))
                .with_value(setting.value.map(text))
                .with_read_only(setting.read_only)
                .with_config_source(setting.source as i8)
                .with_is_sensitive(setting.sensitive)
        });
        description.configs = Some(configs.collect());
        description.num_partitions = new.assignment.len() as i32;
        description.replication_factor = new.assignment[&0].replicas.len() as i16;
    }
    Ok(new)
}

fn layout(settings: &Settings, asked: &CreatableTopic) -> Result<Layout, Failure> {
    let set = |number: i32| Some(number).filter(|&number| number != UNSET);
    match (set(asked.num_partitions), set(asked.replication_factor.into()), &asked.assignments[..])
    {
        (partitions, replicas, []) => Ok(spread(settings, partitions, replicas)),
        (None, None, rows) => Ok(Layout::Given(
            rows.iter().map(|row| (row.partition_index, broker_ids(&row.broker_ids))).collect(),
        )),
        _ => Err(Failure::new(
            ErrorCode::InvalidRequest,
            "Both numPartitions or replicationFactor and replicasAssignments were set. \
             Both cannot be used at the same time.",
        )),
    }
}

fn spread(settings: &Settings, partitions: Option<i32>, replicas: Option<i32>) -> Layout {
    Layout::Spread {
        partitions: partitions.unwrap_or(settings.get(keys::NUM_PARTITIONS)),
        replication_factor: replicas.unwrap_or(settings.get(keys::DEFAULT_REPLICATION_FACTOR)),
    }
}

async fn create_partitions(
    broker: &Broker,
    call: &Call,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let mentions = request.topics.iter().counts_by(|topic| &topic.name);
    let asked = request.topics.iter().unique_by(|topic| &topic.name).collect_vec();
    let mut editor = editor(broker, request.validate_only).await;
    let mut quota = MutationQuota::new(broker, call, call.version >= 3 && !request.validate_only);
    let mut changes = Vec::new();
    for topic in &asked {
        let grown = match &mut editor {
            Err(failure) => Err(failure.clone()),
            Ok(_) if mentions[&topic.name] > 1 => {
                Err(Failure::new(ErrorCode::InvalidRequest, "Duplicate topic in request."))
            }
            Ok(editor) => grow_topic(broker, editor, &mut quota, call, topic).await,
        };
        if let (Ok((_, added)), false) = (&grown, request.validate_only) {
            quota.record(*added);
        }
        changes.push(grown.map(|(expectation, _)| expectation));
    }
    if !request.validate_only {
        await_changes(broker, request.timeout_ms, &mut changes).await;
    }
    let results = asked.into_iter().zip(changes).map(|(topic, change)| {
        let failure = change.err();
        CreatePartitionsTopicResult::default()
            .with_name(topic.name.clone())
            .with_error_code(failure.as_ref().map_or(0, |failure| failure.code.code()))
            .with_error_message(failure.and_then(|failure| failure.message))
    });
    CreatePartitionsResponse::default()
        .with_throttle_time_ms(quota.throttle_time_ms())
        .with_results(results.collect())
}

/// Also gives the number of partitions that were added.
async fn grow_topic(
    broker: &Broker,
    editor: &mut TopicEditor<'_>,
    quota: &mut MutationQuota<'_>,
    call: &Call,
    asked: &CreatePartitionsTopic,
) -> Result<(Expectation, usize), Failure> {
    broker.authorize(call, Operation::Alter, Resource::Topic(&asked.name))?;
    let topic = TopicName::new(&asked.name);
    let topic = topic.map_err(|error| Failure::new(ErrorCode::UnknownTopicOrPartition, error))?;
    refuse_internal(&topic)?;
    let given = asked.assignments.as_ref();
    let given = given.map(|rows| rows.iter().map(|row| broker_ids(&row.broker_ids)).collect_vec());
    quota.check()?;
    let added = editor.grow(&topic, asked.count, given.as_deref()).await?;
    Ok((Expectation { topic, partitions: Some(asked.count as usize) }, added))
}

/// Deleting an internal topic would lose every group's offsets, or every transaction's state. So
/// would growing it, because an id is found by its hash over the number of partitions.
fn refuse_internal(topic: &TopicName) -> Result<(), Failure> {
    if topic.is_internal() {
        let message = format!("{topic} is internal, so it can be neither grown nor deleted.");
        return Err(Failure::new(ErrorCode::InvalidTopicException, message));
    }
    Ok(())
}

async fn delete_topics(
    broker: &Broker,
    call: &Call,
    request: DeleteTopicsRequest,
) -> DeleteTopicsResponse {
    let named = request.topic_names.into_iter();
    let named = named.map(|name| DeleteTopicState::default().with_name(Some(name)));
    let asked = named.chain(request.topics).unique_by(|it| (it.name.clone(), it.topic_id));
    let mut asked = asked.collect_vec();
    let refusal = check_deletion(broker, call, &asked);
    let mut quota = MutationQuota::new(broker, call, call.version >= 5);
    let mut changes = Vec::new();
    for topic in &mut asked {
        changes.push(match refusal.clone().and_then(|()| name_of(broker, call, topic)) {
            Ok(name) => {
                let id = TopicId::known(topic.topic_id);
                plan_deletion(broker, &mut quota, call, topic.name.insert(name), id).await
            }
            Err(failure) => Err(failure),
        });
    }
    let planned = changes.iter().zip(&asked).filter_map(|(change, asked)| {
        Some((change.as_ref().ok()?.topic.clone(), TopicId::known(asked.topic_id)))
    });
    let marks = broker.zookeeper.mark_each_for_deletion(&planned.collect_vec()).await;
    for (change, marked) in changes.iter_mut().filter(|change| change.is_ok()).zip(marks) {
        if let Err(error) = marked {
            *change = Err(TopicError::from(error).into());
        }
    }
    await_changes(broker, request.timeout_ms, &mut changes).await;
    let results = asked.into_iter().zip(changes).map(|(topic, change)| {
        let failure = change.err();
        DeletableTopicResult::default()
            .with_name(topic.name)
            .with_topic_id(topic.topic_id)
            .with_error_code(failure.as_ref().map_or(0, |failure| failure.code.code()))
            .with_error_message(failure.and_then(|failure| failure.message))
    });
    DeleteTopicsResponse::default()
        .with_throttle_time_ms(quota.throttle_time_ms())
        .with_responses(results.collect())
}

/// The reasons to refuse every topic of a request.
fn check_deletion(broker: &Broker, call: &Call, asked: &[DeleteTopicState]) -> Result<(), Failure> {
    if !broker.controller.is_active() {
        return Err(ErrorCode::NotController.into());
    }
    if !broker.settings.current().get(keys::DELETE_TOPIC_ENABLE) {
        let code = if call.version < 3 {
            ErrorCode::InvalidRequest
        } else {
            ErrorCode::TopicDeletionDisabled
        };
        return Err(code.into());
    }
    if asked.iter().any(|topic| topic.name.is_some() && !topic.topic_id.is_nil()) {
        return Err(ErrorCode::InvalidRequest.into());
    }
    Ok(())
}

/// The answer repeats the name, so the name of an id is found only for a caller with Describe.
fn name_of(
    broker: &Broker,
    call: &Call,
    asked: &DeleteTopicState,
) -> Result<kafka_protocol::messages::TopicName, Failure> {
    let Some(id) = TopicId::known(asked.topic_id) else {
        let neither = || Failure::new(ErrorCode::InvalidRequest, "A topic needs a name or an id.");
        return asked.name.clone().ok_or_else(neither);
    };
    let name = broker.metadata.view().topic_name(id).cloned().ok_or(ErrorCode::UnknownTopicId)?;
    broker.authorize(call, Operation::Describe, Resource::Topic(&name))?;
    Ok(name.wire())
}

async fn plan_deletion(
    broker: &Broker,
    quota: &mut MutationQuota<'_>,
    call: &Call,
    name: &str,
    id: Option<TopicId>,
) -> Result<Expectation, Failure> {
    broker.authorize(call, Operation::Delete, Resource::Topic(name))?;
    let known = (broker.metadata.view().topics.get_key_value(name))
        .map(|(topic, partitions)| (topic.clone(), partitions.len()));
    let (topic, partitions) = known.ok_or(ErrorCode::UnknownTopicOrPartition)?;
    refuse_internal(&topic)?;
    quota.check()?;
    if id.is_some() {
        // The metadata may still show an earlier topic of this name.
        let stored = broker.zookeeper.stored_topics(std::slice::from_ref(&topic)).await;
        if stored.map_err(TopicError::from)?.get(&topic).and_then(|it| it.id) != id {
            return Err(ErrorCode::UnknownTopicId.into());
        }
    }
    quota.record(partitions);
    Ok(Expectation { topic, partitions: None })
}

/// Limits the warning, because clients repeat FindCoordinator many times a second.
const SHORTAGE_WARNING_INTERVAL_MS: i64 = 10_000;

/// Creates a topic that a client asked for, and gives the error to answer with meanwhile.
pub async fn auto_create(broker: &Broker, topic: &TopicName) -> ErrorCode {
    if topic.as_str() == KRAFT_TOPIC {
        return ErrorCode::InvalidTopicException;
    }
    // Until the first UpdateMetadata, this broker cannot know that the topic is missing.
    if broker.metadata.view().brokers.is_empty() {
        return ErrorCode::LeaderNotAvailable;
    }
    let settings = broker.settings.current();
    let (layout, overrides) = match InternalTopic::named(topic, &settings) {
        Some(internal) if !internal.fits(broker, topic) => {
            return ErrorCode::InvalidReplicationFactor;
        }
        Some(internal) => (
            spread(&settings, Some(internal.partitions), Some(internal.replicas.into())),
            internal.overrides,
        ),
        None => (spread(&settings, None, None), Properties::new()),
    };
    let create = async {
        let editor = TopicEditor::new(&broker.zookeeper, Racks::IfAllHaveOne).await?;
        editor.at_level(settings.level()).create(topic, layout, &overrides).await
    };
    match create.await {
        Ok(created) => {
            tracing::info!(
                "Created topic {topic} on first use, with {} partitions",
                created.assignment.len()
            );
            ErrorCode::LeaderNotAvailable
        }
        Err(TopicError::Exists(_) | TopicError::Zookeeper(_)) => ErrorCode::LeaderNotAvailable,
        Err(error) => Failure::from(error).code,
    }
}

/// How a coordinator's topic is created.
struct InternalTopic {
    partitions: i32,
    replicas: i16,
    replicas_setting: &'static str,
    overrides: Properties,
}

impl InternalTopic {
    fn named(topic: &TopicName, settings: &Settings) -> Option<Self> {
        let compacted = |segment_bytes, others: &[(&str, &str)]| {
            let segment_bytes = i32::to_string(&settings.get(segment_bytes));
            let common = [("cleanup.policy", "compact"), ("segment.bytes", &segment_bytes)];
            common.iter().chain(others).map(|&(name, value)| (name.into(), value.into())).collect()
        };
        let (partitions, replicas, overrides) = match topic.as_str() {
            TopicName::CONSUMER_OFFSETS => (
                keys::OFFSETS_TOPIC_NUM_PARTITIONS,
                keys::OFFSETS_TOPIC_REPLICATION_FACTOR,
                compacted(keys::OFFSETS_TOPIC_SEGMENT_BYTES, &[("compression.type", "producer")]),
            ),
            TopicName::TRANSACTION_STATE => {
                let min_isr = settings.get(keys::TRANSACTION_STATE_LOG_MIN_ISR).to_string();
                let strict = [
                    ("compression.type", "uncompressed"),
                    ("unclean.leader.election.enable", "false"),
                    ("min.insync.replicas", &min_isr),
                ];
                (
                    keys::TRANSACTION_STATE_LOG_NUM_PARTITIONS,
                    keys::TRANSACTION_STATE_LOG_REPLICATION_FACTOR,
                    compacted(keys::TRANSACTION_STATE_LOG_SEGMENT_BYTES, &strict),
                )
            }
            _ => return None,
        };
        let (partitions, replicas_setting) = (settings.get(partitions), replicas.name);
        Some(Self { partitions, replicas: settings.get(replicas), replicas_setting, overrides })
    }

    /// Whether enough brokers are running. Clients only hang if not, so the log has to say why.
    fn fits(&self, broker: &Broker, topic: &TopicName) -> bool {
        static NEXT_WARNING_MS: [AtomicI64; 2] = [const { AtomicI64::new(0) }; 2];
        let running = broker.metadata.view().brokers.len();
        if running >= self.replicas as usize {
            return true;
        }
        let next = &NEXT_WARNING_MS[usize::from(topic.as_str() == TopicName::CONSUMER_OFFSETS)];
        if clock::now_ms() >= next.load(Relaxed) {
            next.store(clock::now_ms() + SHORTAGE_WARNING_INTERVAL_MS, Relaxed);
            tracing::warn!(
                "Cannot create {topic}: {} is {} but {running} brokers are running; start more \
                 brokers or lower that setting",
                self.replicas_setting,
                self.replicas
            );
        }
        false
    }
}
