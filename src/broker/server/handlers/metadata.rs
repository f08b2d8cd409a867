//! ApiVersions and Metadata.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use bytes::BytesMut;
use itertools::Itertools;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, MetadataRequest, MetadataResponse,
};
use tokio::time::timeout;
use zurau_wire::config::keys;
use zurau_wire::ids::{BrokerId, LeaderEpoch, TopicId, TopicName};
use zurau_wire::protocol::{self, Api, ErrorCode, Wire, code, text};
use zurau_wire::security::acl::{Operation, Resource};

use super::topics;
use crate::replication::{ClusterView, PartitionMetadata};
use crate::server::close::CloseReason;
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] =
    &[route!(ApiVersionsRequest => api_versions), route!(MetadataRequest => metadata)];

const NOT_ASKED: i32 = i32::MIN;
/// The most topics that one request creates. The client asks again for the others.
const MAX_CREATIONS: usize = 1000;
/// How long Metadata waits for the first UpdateMetadata after the broker's start.
const FIRST_UPDATE_WAIT: Duration = Duration::from_secs(1);
/// How long it waits, once, for an UpdateMetadata with topics. None comes if no topic has a leader.
const FIRST_TOPICS_WAIT: Duration = Duration::from_secs(5);

async fn api_versions(_: &Broker, call: &Call, request: ApiVersionsRequest) -> ApiVersionsResponse {
    let is_valid = |name: &str| {
        let (first, last) = (name.chars().next(), name.chars().next_back());
        name.chars().all(|c| c.is_ascii_alphanumeric() || c == '.' || c == '-')
            && [first, last].iter().all(|end| end.is_some_and(|c| c.is_ascii_alphanumeric()))
    };
    let software = [&request.client_software_name, &request.client_software_version];
    if call.version >= 3 && !software.iter().all(|name| is_valid(name)) {
        return ApiVersionsResponse::default().with_error_code(ErrorCode::InvalidRequest.code());
    }
    ApiVersionsResponse::default().with_api_keys(super::served().map(range_of).collect())
}

/// Answers an ApiVersions that is too new in the oldest layout, which every client can read.
pub fn refuse_api_versions(correlation_id: i32, buffer: &mut BytesMut) -> Result<(), CloseReason> {
    let response = ApiVersionsResponse::default()
        .with_error_code(ErrorCode::UnsupportedVersion.code())
        .with_api_keys(vec![range_of(Api::of::<ApiVersionsRequest>())]);
    protocol::encode_response::<ApiVersionsRequest>(buffer, 0, correlation_id, &response)
        .map_err(|cause| CloseReason::Unencodable("ApiVersions", cause))
}

fn range_of(api: &Api) -> ApiVersion {
    ApiVersion::default().with_api_key(api.key).with_max_version(api.served_version)
}

/// Whether the controller has told this broker of the cluster, or does so soon.
pub(super) async fn knows_cluster(broker: &Broker) -> bool {
    let told = broker.metadata.until(|view| !view.brokers.is_empty());
    if timeout(FIRST_UPDATE_WAIT, told).await.is_err() {
        return false;
    }
    let once = async || drop(timeout(FIRST_TOPICS_WAIT, Box::pin(first_topics(broker))).await);
    broker.has_awaited_topics.get_or_init(once).await;
    true
}

/// A new Java controller first names the brokers alone, and the topics in its next update. A client
/// that is told in between that its topic does not exist may fail its records.
async fn first_topics(broker: &Broker) {
    let has_topics = |view: &ClusterView| !view.topics.is_empty();
    let is_told = has_topics(&broker.metadata.view());
    if !is_told && broker.zookeeper.topics().await.is_ok_and(|topics| !topics.is_empty()) {
        broker.metadata.until(has_topics).await;
    }
}

async fn metadata(broker: &Broker, call: &Call, request: MetadataRequest) -> MetadataResponse {
    let is_by_id = |topic: &MetadataRequestTopic| !topic.topic_id.is_nil();
    let mut named = request.topics.iter().flatten();
    if (10..12).contains(&call.version) && named.any(|it| it.name.is_none() || is_by_id(it)) {
        return refuse_topic_ids(request);
    }
    if !knows_cluster(broker).await {
        // Clients ignore an answer that names nothing at all. Given a topic, librdkafka believes
        // the empty list of brokers too, and forgets the cluster for good.
        return MetadataResponse::default().with_cluster_id(Some(text(&broker.cluster_id)));
    }
    let may_create = request.allow_auto_topic_creation
        && broker.settings.current().get(keys::AUTO_CREATE_TOPICS_ENABLE);
    let mut topics = Vec::new();
    match request.topics.filter(|named| call.version > 0 || !named.is_empty()) {
        None => {
            let view = broker.metadata.view();
            let visible = (view.topics.iter()).filter(|(name, _)| {
                broker.allows(call, Operation::Describe, Resource::Topic(name))
            });
            topics.extend(visible.map(|(name, all)| describe(name, all, &view, call)));
        }
        // As in Kafka, names beside ids are ignored.
        Some(named) if named.iter().any(is_by_id) => {
            let view = broker.metadata.view();
            let ids = named.iter().filter_map(|it| TopicId::known(it.topic_id)).unique();
            topics.extend(ids.map(|id| {
                look_up_id(broker, call, &view, id).unwrap_or_else(|error| {
                    let unnamed = MetadataResponseTopic::default().with_name(None);
                    unnamed.with_topic_id(id.0).with_error_code(error.code())
                })
            }));
        }
        Some(named) => {
            let mut creations = 0..MAX_CREATIONS;
            for name in named.into_iter().map(|topic| topic.name.unwrap_or_default()).unique() {
                let topic = look_up(broker, call, &name, may_create, &mut creations).await;
                let error_code = code(&topic);
                topics.push(
                    topic.unwrap_or_default().with_name(Some(name)).with_error_code(error_code),
                );
            }
        }
    }
    if request.include_topic_authorized_operations {
        for topic in &mut topics {
            let Some(name) = &topic.name else { continue };
            topic.topic_authorized_operations = operations(broker, call, Resource::Topic(name));
        }
    }

    let view = broker.metadata.view();
    let brokers = view.brokers.values().filter_map(|info| {
        let address = info.address(&call.listener)?;
        let broker = MetadataResponseBroker::default()
            .with_node_id(info.id.wire())
            .with_host(text(&address.host))
            .with_port(address.port.into())
            .with_rack(info.rack.as_ref().map(text));
        Some(broker)
    });
    let asked = request.include_cluster_authorized_operations;
    let on_cluster = asked.then(|| operations(broker, call, Resource::Cluster));
    MetadataResponse::default()
        .with_brokers(brokers.collect())
        .with_cluster_id(Some(text(&broker.cluster_id)))
        .with_controller_id(view.controller.unwrap_or(BrokerId::NONE).wire())
        .with_topics(topics)
        .with_cluster_authorized_operations(on_cluster.unwrap_or(NOT_ASKED))
}

/// Versions 10 and 11 have the field for a topic id, but only version 12 may use it.
fn refuse_topic_ids(request: MetadataRequest) -> MetadataResponse {
    let topics = request.topics.into_iter().flatten().map(|topic| {
        MetadataResponseTopic::default()
            .with_name(Some(topic.name.unwrap_or_default()))
            .with_topic_id(topic.topic_id)
            .with_error_code(ErrorCode::InvalidRequest.code())
    });
    MetadataResponse::default().with_topics(topics.collect())
}

/// The authorized operations on a resource, which are revealed only to a caller with Describe.
pub(super) fn operations(broker: &Broker, call: &Call, resource: Resource) -> i32 {
    let may_describe = broker.allows(call, Operation::Describe, resource);
    if may_describe { broker.authorized_operations(call, resource) } else { 0 }
}

async fn look_up(
    broker: &Broker,
    call: &Call,
    name: &str,
    may_create: bool,
    creations: &mut Range<usize>,
) -> Result<MetadataResponseTopic, ErrorCode> {
    broker.authorize(call, Operation::Describe, Resource::Topic(name))?;
    {
        let view = broker.metadata.view();
        if let Some((name, partitions)) = view.topics.get_key_value(name) {
            return Ok(describe(name, partitions, &view, call));
        }
    }
    if may_create {
        topics::authorize_creation(broker, call, name)?;
    }
    Err(match TopicName::new(name) {
        Ok(name) if may_create || name.is_internal() => match creations.next() {
            Some(_) => topics::auto_create(broker, &name).await,
            None => ErrorCode::LeaderNotAvailable,
        },
        // The versions of Kafka 2.4.1 call an illegal name unknown, unless it is to be created.
        Err(_) if may_create || call.version >= 10 => ErrorCode::InvalidTopicException,
        _ => ErrorCode::UnknownTopicOrPartition,
    })
}

/// An id is no secret, but the name that it stands for is given only to a caller with Describe.
fn look_up_id(
    broker: &Broker,
    call: &Call,
    view: &ClusterView,
    id: TopicId,
) -> Result<MetadataResponseTopic, ErrorCode> {
    let topic = view.topic_name(id).and_then(|name| view.topics.get_key_value(name));
    let (name, partitions) = topic.ok_or(ErrorCode::UnknownTopicId)?;
    broker.authorize(call, Operation::Describe, Resource::Topic(name))?;
    Ok(describe(name, partitions, view, call))
}

fn describe(
    name: &TopicName,
    partitions: &BTreeMap<i32, PartitionMetadata>,
    view: &ClusterView,
    call: &Call,
) -> MetadataResponseTopic {
    let partitions = partitions.iter().map(|(&index, partition)| {
        describe_partition(partition, view, call).with_partition_index(index)
    });
    MetadataResponseTopic::default()
        .with_name(Some(name.wire()))
        .with_topic_id(TopicId::or_nil(view.topic_id(name).filter(|_| call.version >= 10)))
        .with_is_internal(name.is_internal())
        .with_partitions(partitions.collect())
}

fn describe_partition(
    partition: &PartitionMetadata,
    view: &ClusterView,
    call: &Call,
) -> MetadataResponsePartition {
    let is_reachable = |id: &BrokerId| view.address(*id, &call.listener).is_some();
    // Clients of v0 cannot cope with an id that is not among the brokers.
    let list = |ids: &[BrokerId]| -> Vec<_> {
        ids.iter().filter(|id| call.version > 0 || is_reachable(id)).map(Wire::wire).collect()
    };
    let (leader, replicas) = (partition.leader.filter(is_reachable), list(&partition.replicas));
    let leader_lives = partition.leader.is_some_and(|id| view.brokers.contains_key(&id));
    let outcome = match leader {
        None if leader_lives && call.version >= 6 => Err(ErrorCode::ListenerNotFound),
        None => Err(ErrorCode::LeaderNotAvailable),
        Some(_) if replicas.len() < partition.replicas.len() => Err(ErrorCode::ReplicaNotAvailable),
        Some(_) => Ok(()),
    };
    // In the versions that Kafka 2.4.1 has, an error comes without the epoch.
    let has_epoch = outcome.is_ok() || call.version >= 10;
    MetadataResponsePartition::default()
        .with_error_code(code(&outcome))
        .with_leader_id(leader.unwrap_or(BrokerId::NONE).wire())
        .with_leader_epoch(if has_epoch { partition.leader_epoch } else { LeaderEpoch::NONE }.0)
        .with_replica_nodes(replicas)
        .with_isr_nodes(list(&partition.isr))
        .with_offline_replicas(list(&partition.offline_replicas))
}
