//! The APIs of the transaction coordinator, and WriteTxnMarkers, with which it reaches partitions.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::{join_all, try_join_all};
use kafka_protocol::messages::add_partitions_to_txn_request::{
    AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction,
};
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    self, AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest,
    InitProducerIdResponse, WriteTxnMarkersRequest, WriteTxnMarkersResponse,
};
use zurau_wire::config::keys;
use zurau_wire::ids::{CoordinatorEpoch, ProducerEpoch, ProducerId, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, TRANSACTION_ABORTABLE, VERIFY_ONLY_VERSION, Wire, code};
use zurau_wire::record::{Marker, Outcome};
use zurau_wire::security::acl::{Operation, Resource};

use crate::coordinator::{Producer, coordinator_partition, partition_for};
use crate::server::close::CloseReason;
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};
use crate::transaction::{InitRequest, SUPERSEDED, TransactionalId, Verification};

pub const ROUTES: &[Route] = &[
    route!(InitProducerIdRequest => init_producer_id),
    route!(AddPartitionsToTxnRequest => add_partitions_to_txn, or close),
    route!(AddOffsetsToTxnRequest => add_offsets_to_txn, or close),
    route!(EndTxnRequest => end_txn, or close),
    route!(WriteTxnMarkersRequest => write_txn_markers, or close),
];

pub(super) fn authorize_transaction(
    broker: &Broker,
    call: &Call,
    id: &str,
) -> Result<(), ErrorCode> {
    broker.authorize(call, Operation::Write, Resource::TransactionalId(id))
}

async fn init_producer_id(
    broker: &Broker,
    call: &Call,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let result = async {
        match &request.transactional_id {
            Some(id) => authorize_transaction(broker, call, id)?,
            // Producers are idempotent by default, so whoever may write gets an id (KIP-679).
            None if broker.may_write_some_topic(call) => {}
            None => broker.authorize(call, Operation::IdempotentWrite, Resource::Cluster)?,
        }
        let current = producer(request.producer_id, request.producer_epoch);
        let current = match (current.id, current.epoch) {
            (ProducerId::NONE, ProducerEpoch::NONE) => None,
            (ProducerId::NONE, _) | (_, ProducerEpoch::NONE) => {
                return Err(ErrorCode::InvalidRequest);
            }
            _ => Some(current),
        };
        let Some(id) = &request.transactional_id else {
            return broker.transactions.init_idempotent().await;
        };
        let asked =
            InitRequest { timeout_ms: request.transaction_timeout_ms, current, fresh: None };
        broker.transactions.init(&TransactionalId::new(id), asked).await
    };
    let result = name_fencing(result.await, call.version >= 4);
    let producer = result.unwrap_or(Producer { id: ProducerId::NONE, epoch: ProducerEpoch::NONE });
    InitProducerIdResponse::default()
        .with_error_code(code(&result))
        .with_producer_id(producer.id.wire())
        .with_producer_epoch(producer.epoch.0)
}

async fn add_partitions_to_txn(
    broker: &Broker,
    call: &Call,
    request: AddPartitionsToTxnRequest,
) -> Result<AddPartitionsToTxnResponse, CloseReason> {
    let response = AddPartitionsToTxnResponse::default();
    if call.version < VERIFY_ONLY_VERSION {
        let asked = AddPartitionsToTxnTransaction::default()
            .with_transactional_id(request.v3_and_below_transactional_id)
            .with_producer_id(request.v3_and_below_producer_id)
            .with_producer_epoch(request.v3_and_below_producer_epoch)
            .with_topics(request.v3_and_below_topics);
        let results = add_partitions(broker, call, asked).await?;
        return Ok(response.with_results_by_topic_v3_and_below(results));
    }
    if let Err(error) = broker.authorize(call, Operation::ClusterAction, Resource::Cluster) {
        return Ok(response.with_error_code(error.code()));
    }
    let results = request.transactions.into_iter().map(|asked| async move {
        let id = asked.transactional_id.clone();
        let results = if asked.verify_only {
            // The partitions of one transaction share its verdict.
            let verdict = match verify_transaction(broker, &asked).await {
                Err(ErrorCode::InvalidTxnState) if call.version >= 5 => Err(TRANSACTION_ABORTABLE),
                verdict => name_fencing(verdict, true),
            };
            topic_results(asked.topics, |_, _| verdict)
        } else {
            add_partitions(broker, call, asked).await?
        };
        let result = AddPartitionsToTxnResult::default().with_transactional_id(id);
        Ok::<_, CloseReason>(result.with_topic_results(results))
    });
    Ok(response.with_results_by_transaction(try_join_all(results).await?))
}

/// Adds all of the partitions, or none.
async fn add_partitions(
    broker: &Broker,
    call: &Call,
    asked: AddPartitionsToTxnTransaction,
) -> Result<Vec<AddPartitionsToTxnTopicResult>, CloseReason> {
    let (id, is_client) = (&asked.transactional_id, call.version < VERIFY_ONLY_VERSION);
    let allowed = if is_client { authorize_transaction(broker, call, id) } else { Ok(()) };
    let admit = |topic: &str, index| {
        allowed?;
        if is_client {
            broker.authorize(call, Operation::Write, Resource::Topic(topic))?;
        }
        match existing(broker, topic, index) {
            None => Err(ErrorCode::UnknownTopicOrPartition),
            // Only coordinators write the internal topics, so a client enlists one only through
            // AddOffsetsToTxn.
            Some(id) if is_client && id.topic.is_internal() => {
                Err(ErrorCode::TopicAuthorizationFailed)
            }
            Some(id) => Ok(id),
        }
    };
    let admitted = (asked.topics.iter())
        .flat_map(|topic| topic.partitions.iter().map(|&index| admit(&topic.name, index)))
        .collect();
    let producer = producer(asked.producer_id, asked.producer_epoch);
    let result = match allowed.and(admitted) {
        Ok(partitions) => add(broker, call, id, producer, partitions).await,
        Err(_) => Err(ErrorCode::OperationNotAttempted),
    };
    let result = answer_of_coordinator(result, call, "AddPartitionsToTxn")?;
    Ok(topic_results(asked.topics, |topic, index| admit(topic, index).and(result)))
}

/// Answers a leader that asks whether a write belongs to an open transaction.
async fn verify_transaction(
    broker: &Broker,
    asked: &AddPartitionsToTxnTransaction,
) -> Result<(), ErrorCode> {
    let mut partitions = BTreeSet::new();
    for topic in &asked.topics {
        let name = TopicName::new(&topic.name).map_err(|_| ErrorCode::InvalidTxnState)?;
        partitions.extend(topic.partitions.iter().map(|&index| name.partition(index)));
    }
    let id = TransactionalId::new(&asked.transactional_id);
    let producer = producer(asked.producer_id, asked.producer_epoch);
    broker.transactions.verify_here(Verification { id, producer, partitions }).await
}

fn topic_results(
    topics: Vec<AddPartitionsToTxnTopic>,
    result: impl Fn(&str, i32) -> Result<(), ErrorCode>,
) -> Vec<AddPartitionsToTxnTopicResult> {
    let results = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|&index| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(code(&result(&topic.name, index)))
        });
        let results = partitions.collect();
        AddPartitionsToTxnTopicResult::default()
            .with_name(topic.name)
            .with_results_by_partition(results)
    });
    results.collect()
}

async fn add_offsets_to_txn(
    broker: &Broker,
    call: &Call,
    request: AddOffsetsToTxnRequest,
) -> Result<AddOffsetsToTxnResponse, CloseReason> {
    let (topic, group) = (TopicName::consumer_offsets(), &request.group_id);
    // Clients look for the group's coordinator, and so create its topic, only after this request.
    let partition =
        coordinator_partition(&broker.metadata.view(), &topic, group).unwrap_or_else(|| {
            let partitions = broker.settings.current().get(keys::OFFSETS_TOPIC_NUM_PARTITIONS);
            topic.partition(partition_for(group, partitions))
        });
    let producer = producer(request.producer_id, request.producer_epoch);
    let result = async {
        authorize_transaction(broker, call, &request.transactional_id)?;
        broker.authorize(call, Operation::Read, Resource::Group(group))?;
        add(broker, call, &request.transactional_id, producer, [partition].into()).await
    };
    let result = answer_of_coordinator(result.await, call, "AddOffsetsToTxn")?;
    Ok(AddOffsetsToTxnResponse::default().with_error_code(code(&result)))
}

async fn add(
    broker: &Broker,
    call: &Call,
    id: &str,
    producer: Producer,
    partitions: BTreeSet<TopicPartition>,
) -> Result<(), ErrorCode> {
    let (handle, id) = (broker.transactions.coordinator(id)?, TransactionalId::new(id));
    let connected_at = call.connected_at;
    handle
        .ask(move |it, now, reply| {
            it.add_partitions(&id, producer, partitions, connected_at, now, reply)
        })
        .await
}

/// For the three requests that change a transaction, which all learnt PRODUCER_FENCED in version 2.
fn answer_of_coordinator(
    result: Result<(), ErrorCode>,
    call: &Call,
    api: &'static str,
) -> Result<Result<(), ErrorCode>, CloseReason> {
    match result {
        Err(SUPERSEDED) => Err(CloseReason::Superseded(api)),
        _ => Ok(name_fencing(result, call.version >= 2)),
    }
}

/// A client that knows PRODUCER_FENCED takes INVALID_PRODUCER_EPOCH as a passing error.
fn name_fencing<T>(result: Result<T, ErrorCode>, knows_fenced: bool) -> Result<T, ErrorCode> {
    match result {
        Err(ErrorCode::InvalidProducerEpoch) if knows_fenced => Err(ErrorCode::ProducerFenced),
        _ => result,
    }
}

async fn end_txn(
    broker: &Broker,
    call: &Call,
    request: EndTxnRequest,
) -> Result<EndTxnResponse, CloseReason> {
    let id = TransactionalId::new(&request.transactional_id);
    let producer = producer(request.producer_id, request.producer_epoch);
    let (outcome, connected_at) = (outcome(request.committed), call.connected_at);
    let result = async {
        authorize_transaction(broker, call, &id)?;
        let handle = broker.transactions.coordinator(&id)?;
        handle
            .ask(move |it, now, reply| it.end(&id, producer, outcome, connected_at, now, reply))
            .await
    };
    let result = answer_of_coordinator(result.await, call, "EndTxn")?;
    Ok(EndTxnResponse::default().with_error_code(code(&result)))
}

async fn write_txn_markers(
    broker: &Broker,
    call: &Call,
    request: WriteTxnMarkersRequest,
) -> Result<WriteTxnMarkersResponse, CloseReason> {
    // An administrator may abort a transaction that hangs. Only a coordinator commits.
    let only_aborts = request.markers.iter().all(|marker| !marker.transaction_result);
    let is_broker = broker.allows(call, Operation::ClusterAction, Resource::Cluster);
    let right = if only_aborts && !is_broker { Operation::Alter } else { Operation::ClusterAction };
    let allowed = broker.authorize(call, right, Resource::Cluster);
    if allowed.is_ok() {
        let topics = request.markers.iter().flat_map(|marker| &marker.topics);
        let partitions = Vec::from_iter(topics.flat_map(|topic| existing_of(broker, topic)));
        broker.transactions.markers.wait_for_new_leaders(&partitions).await;
    }
    if is_broker && broker.transactions.is_superseded_sender(&call.client_id, call.connected_at) {
        return Err(CloseReason::Superseded("WriteTxnMarkers"));
    }
    let markers = request.markers.iter().map(|marker| async move {
        let topics = marker.topics.iter().map(|topic| mark_topic(broker, allowed, marker, topic));
        WritableTxnMarkerResult::default()
            .with_producer_id(marker.producer_id)
            .with_topics(join_all(topics).await)
    });
    Ok(WriteTxnMarkersResponse::default().with_markers(join_all(markers).await))
}

fn existing_of(broker: &Broker, topic: &WritableTxnMarkerTopic) -> BTreeSet<TopicPartition> {
    let indexes = topic.partition_indexes.iter();
    indexes.filter_map(|&index| existing(broker, &topic.name, index)).collect()
}

async fn mark_topic(
    broker: &Broker,
    allowed: Result<(), ErrorCode>,
    asked: &WritableTxnMarker,
    topic: &WritableTxnMarkerTopic,
) -> WritableTxnMarkerTopicResult {
    let producer = producer(asked.producer_id, asked.producer_epoch);
    let marker = Marker {
        outcome: outcome(asked.transaction_result),
        coordinator_epoch: CoordinatorEpoch(asked.coordinator_epoch),
    };
    let known = existing_of(broker, topic).into_iter().filter(|_| allowed.is_ok());
    let written = known.map(|id| async move {
        (id.partition, broker.transactions.markers.write(&id, producer, marker).await)
    });
    let written = BTreeMap::from_iter(join_all(written).await);
    let partitions = BTreeSet::from_iter(&topic.partition_indexes).into_iter().map(|index| {
        let result = written.get(index).unwrap_or(&Err(ErrorCode::UnknownTopicOrPartition));
        WritableTxnMarkerPartitionResult::default()
            .with_partition_index(*index)
            .with_error_code(code(&allowed.and(*result)))
    });
    WritableTxnMarkerTopicResult::default()
        .with_name(topic.name.clone())
        .with_partitions(partitions.collect())
}

fn outcome(committed: bool) -> Outcome {
    if committed { Outcome::Commit } else { Outcome::Abort }
}

pub(super) fn producer(id: messages::ProducerId, epoch: i16) -> Producer {
    Producer { id: ProducerId(id.0), epoch: ProducerEpoch(epoch) }
}

/// The partition that a request names, if the cluster has it.
pub(super) fn existing(broker: &Broker, topic: &str, index: i32) -> Option<TopicPartition> {
    let view = broker.metadata.view();
    let (topic, partitions) = view.topics.get_key_value(topic)?;
    partitions.contains_key(&index).then(|| topic.partition(index))
}
