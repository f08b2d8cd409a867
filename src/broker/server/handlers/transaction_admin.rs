//! What an administrator may ask about producers and transactions: DescribeProducers,
//! DescribeTransactions and ListTransactions.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse,
    list_transactions_response,
};
use zurau_client::admin::transactions::HIDDEN_TRANSACTIONS_TAG;
use zurau_storage::producers::ActiveProducer;
use zurau_wire::clock;
use zurau_wire::ids::{Offset, TopicName};
use zurau_wire::protocol::{ErrorCode, Wire, by_topic, code, text};
use zurau_wire::security::acl::{Operation, Resource};

use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};
use crate::transaction::{State, TransactionRecord, TransactionalId};

pub const ROUTES: &[Route] = &[
    route!(DescribeProducersRequest => describe_producers),
    route!(DescribeTransactionsRequest => describe_transactions),
    route!(ListTransactionsRequest => list_transactions),
];

/// States that Kafka has but never stores. A filter may name them, and matches nothing.
const PASSING_STATES: [&str; 2] = ["PrepareEpochFence", "Dead"];

/// Any replica answers, from its own log.
async fn describe_producers(
    broker: &Broker,
    call: &Call,
    request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    // An answer can be far larger than its question, so a repeated question gets none.
    let mut answered = HashSet::new();
    let topics = request.topics.iter().map(|topic| {
        let allowed = (broker.authorize(call, Operation::Read, Resource::Topic(&topic.name)))
            .and(TopicName::new(&topic.name).map_err(|_| ErrorCode::InvalidTopicException));
        let indexes = topic.partition_indexes.iter();
        let partitions =
            indexes.filter(|&index| answered.insert((&topic.name, index))).map(|&index| {
                let replica =
                    allowed.clone().and_then(|name| broker.replicas.partition(&name, index));
                let producers = replica.iter().flat_map(|replica| replica.log().active_producers());
                PartitionResponse::default()
                    .with_partition_index(index)
                    .with_error_code(code(&replica))
                    .with_active_producers(producers.map(producer_state).collect())
            });
        TopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    DescribeProducersResponse::default().with_topics(topics.collect())
}

fn producer_state(producer: ActiveProducer) -> ProducerState {
    ProducerState::default()
        .with_producer_id(producer.id.wire())
        .with_producer_epoch(producer.epoch.0.into())
        .with_last_sequence(producer.last_sequence.unwrap_or(-1))
        .with_last_timestamp(producer.last_timestamp)
        .with_coordinator_epoch(producer.coordinator_epoch.0)
        .with_current_txn_start_offset(producer.transaction.unwrap_or(Offset::NONE).0)
}

async fn describe_transactions(
    broker: &Broker,
    call: &Call,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let mut states = Vec::new();
    for id in request.transactional_ids.into_iter().unique() {
        let state = describe_transaction(broker, call, TransactionalId::new(&id)).await;
        let error_code = code(&state);
        states
            .push(state.unwrap_or_default().with_transactional_id(id).with_error_code(error_code));
    }
    DescribeTransactionsResponse::default().with_transaction_states(states)
}

async fn describe_transaction(
    broker: &Broker,
    call: &Call,
    id: TransactionalId,
) -> Result<TransactionState, ErrorCode> {
    broker.authorize(call, Operation::Describe, Resource::TransactionalId(&id))?;
    let coordinator = broker.transactions.coordinator(&id)?;
    let found = coordinator.call(move |it, _| it.describe(&id)).await?;
    let found = found.ok_or(ErrorCode::TransactionalIdNotFound)?;
    let topics = by_topic(found.partitions.iter().map(|id| (id, id.partition)))
        .filter(|(name, _)| broker.allows(call, Operation::Describe, Resource::Topic(name)))
        .map(|(name, indexes)| TopicData::default().with_topic(name).with_partitions(indexes));
    Ok(TransactionState::default()
        .with_transaction_state(text(format!("{:?}", found.state)))
        .with_transaction_timeout_ms(found.timeout_ms)
        .with_transaction_start_time_ms(found.started_at)
        .with_producer_id(found.producer_id.wire())
        .with_producer_epoch(found.producer_epoch.0)
        .with_topics(topics.collect()))
}

/// Lists those of this broker's coordinators.
async fn list_transactions(
    broker: &Broker,
    call: &Call,
    request: ListTransactionsRequest,
) -> ListTransactionsResponse {
    let names = request.state_filters.iter().unique();
    let states = names.clone().filter_map(|name| State::named(name)).collect_vec();
    let is_known = |name: &str| State::named(name).is_some() || PASSING_STATES.contains(&name);
    let unknown = names.filter(|name| !is_known(name)).cloned().collect();

    let producers: HashSet<_> = request.producer_id_filters.iter().map(|id| id.0).collect();
    let (any_state, duration, now) =
        (request.state_filters.is_empty(), request.duration_filter, clock::now_ms());
    let is_wanted = move |it: &TransactionRecord| {
        (producers.is_empty() || producers.contains(&it.producer_id.0))
            && (any_state || states.contains(&it.state))
            && (duration < 0 || now - it.started_at > duration)
    };
    let found = match broker.transactions.list(Arc::new(is_wanted)).await {
        Ok(found) => found,
        Err(error) => return ListTransactionsResponse::default().with_error_code(error.code()),
    };
    let (visible, hidden): (Vec<_>, Vec<_>) = (found.into_iter()).partition(|(id, ..)| {
        broker.allows(call, Operation::Describe, Resource::TransactionalId(id))
    });
    // Only an administrator learns whether there is anything to hide.
    let is_administrator = || {
        let rights = [Operation::Describe, Operation::ClusterAction];
        rights.into_iter().any(|right| broker.allows(call, right, Resource::Cluster))
    };
    let may_hide =
        !request.producer_id_filters.is_empty() && (!hidden.is_empty() || !is_administrator());
    let tag = may_hide.then_some((HIDDEN_TRANSACTIONS_TAG, Bytes::new()));
    let listed = visible.into_iter().map(|(id, producer_id, state)| {
        list_transactions_response::TransactionState::default()
            .with_transactional_id(text(&*id).into())
            .with_producer_id(producer_id.wire())
            .with_transaction_state(text(format!("{state:?}")))
    });
    ListTransactionsResponse::default()
        .with_unknown_state_filters(unknown)
        .with_transaction_states(listed.collect())
        .with_unknown_tagged_fields(tag.into_iter().collect())
}
