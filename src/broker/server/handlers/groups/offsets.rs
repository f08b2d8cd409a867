//! OffsetCommit and TxnOffsetCommit.

use std::collections::BTreeMap;

use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use zurau_wire::clock;
use zurau_wire::ids::{LeaderEpoch, Offset, TopicName, TopicPartition};
use zurau_wire::protocol::{ErrorCode, TRANSACTION_ABORTABLE};
use zurau_wire::security::acl::{Operation, Resource};

use super::membership::caller;
use super::outcomes::Outcomes;
use super::{named_coordinator, zookeeper_offsets};
use crate::coordinator::{Producer, coordinator_partition};
use crate::group::{Caller, Commit, Committer, GroupId, PartitionErrors};
use crate::server::handlers::transactions::{authorize_transaction, producer};
use crate::server::{Broker, Call};
use crate::transaction::{TransactionalId, Verification};

/// In place of a timestamp or a retention time: the broker chooses.
const DEFAULT: i64 = -1;

type Commits = BTreeMap<TopicPartition, Commit>;

pub async fn offset_commit(
    broker: &Broker,
    call: &Call,
    request: OffsetCommitRequest,
) -> OffsetCommitResponse {
    let (now, retention) = (clock::now_ms(), request.retention_time_ms);
    let group = &request.group_id;
    let allowed = broker.authorize(call, Operation::Read, Resource::Group(group));
    let mut outcomes =
        Outcomes::new(broker, call, allowed, request.topics.iter().map(|it| &it.name));
    let mut commits = Commits::new();
    for topic in &request.topics {
        for one in &topic.partitions {
            let commit = Commit {
                offset: Offset(one.committed_offset),
                leader_epoch: LeaderEpoch::known(one.committed_leader_epoch),
                metadata: one.committed_metadata.as_deref().unwrap_or_default().into(),
                committed_at: if one.commit_timestamp == DEFAULT {
                    now
                } else {
                    one.commit_timestamp
                },
                expires_at: (retention != DEFAULT).then(|| now.saturating_add(retention)),
            };
            let id = outcomes.admit(broker, &topic.name, one.partition_index);
            commits.extend(id.map(|id| (id, commit)));
        }
    }
    let errors = if call.version == 0 && !commits.is_empty() {
        Ok(zookeeper_offsets::commit(broker, group, commits).await)
    } else {
        let generation = request.generation_id_or_member_epoch;
        let caller = caller(&request.member_id, &request.group_instance_id, generation);
        commit(broker, group, caller, commits).await
    };

    outcomes.settle(&errors);
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|one| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(one.partition_index)
                .with_error_code(outcomes.code(&topic.name, one.partition_index))
        });
        let partitions = partitions.collect();
        OffsetCommitResponseTopic::default().with_name(topic.name).with_partitions(partitions)
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

pub async fn txn_offset_commit(
    broker: &Broker,
    call: &Call,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let (now, group) = (clock::now_ms(), &request.group_id);
    let allowed = authorize_transaction(broker, call, &request.transactional_id)
        .and_then(|()| broker.authorize(call, Operation::Read, Resource::Group(group)));
    let mut outcomes =
        Outcomes::new(broker, call, allowed, request.topics.iter().map(|it| &it.name));
    let mut commits = Commits::new();
    for topic in &request.topics {
        for one in &topic.partitions {
            let commit = Commit {
                offset: Offset(one.committed_offset),
                leader_epoch: LeaderEpoch::known(one.committed_leader_epoch),
                metadata: one.committed_metadata.as_deref().unwrap_or_default().into(),
                committed_at: now,
                expires_at: None,
            };
            let id = outcomes.admit(broker, &topic.name, one.partition_index);
            commits.extend(id.map(|id| (id, commit)));
        }
    }
    let producer = producer(request.producer_id, request.producer_epoch);
    let caller = caller(&request.member_id, &request.group_instance_id, request.generation_id);
    let id = &request.transactional_id;
    let errors = commit_in_transaction(broker, group, id, producer, caller, commits).await;
    let errors = errors.map_err(|error| match error {
        // The Java producers that send these versions take a load for a fatal error.
        ErrorCode::CoordinatorLoadInProgress if call.version < 2 => {
            ErrorCode::CoordinatorNotAvailable
        }
        ErrorCode::InvalidTxnState if call.version >= 4 => TRANSACTION_ABORTABLE,
        _ => error,
    });

    outcomes.settle(&errors);
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|one| {
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(one.partition_index)
                .with_error_code(outcomes.code(&topic.name, one.partition_index))
        });
        let partitions = partitions.collect();
        TxnOffsetCommitResponseTopic::default().with_name(topic.name).with_partitions(partitions)
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

async fn commit(
    broker: &Broker,
    group: &str,
    caller: Caller,
    commits: Commits,
) -> Result<PartitionErrors, ErrorCode> {
    // An empty commit would still bring the group into being, also for a caller who was refused.
    if commits.is_empty() {
        return Ok(PartitionErrors::new());
    }
    let (handle, group) = (broker.groups.coordinator(group)?, GroupId::new(group));
    let committer = Committer::Consumer(caller);
    handle
        .ask(move |groups, now, reply| groups.commit(&group, committer, commits, now, reply))
        .await
}

async fn commit_in_transaction(
    broker: &Broker,
    group: &str,
    id: &str,
    producer: Producer,
    caller: Caller,
    commits: Commits,
) -> Result<PartitionErrors, ErrorCode> {
    // No marker could ever end a transaction without a producer.
    let handle = match producer {
        _ if commits.is_empty() => return Ok(PartitionErrors::new()),
        _ if producer.id.0 < 0 => return Err(ErrorCode::InvalidProducerIdMapping),
        _ if producer.epoch.0 < 0 => return Err(ErrorCode::InvalidProducerEpoch),
        _ => named_coordinator(broker, group)?,
    };
    let home =
        coordinator_partition(&broker.metadata.view(), &TopicName::consumer_offsets(), group);
    let log = home.and_then(|home| broker.replicas.log(&home)).ok_or(ErrorCode::NotCoordinator)?;
    let status = log.transaction_status(producer.id, producer.epoch);
    if !status.is_open {
        let (id, partitions) = (TransactionalId::new(id), [log.partition().clone()].into());
        let asked = Verification { id, producer, partitions };
        // The group's coordinator is the right one, so the client need not look for it again.
        let unavailable = ErrorCode::CoordinatorNotAvailable;
        let verdict = broker.transactions.verify(asked, status.coordinator_epoch).await;
        verdict.map_err(|it| {
            if it == unavailable { ErrorCode::CoordinatorLoadInProgress } else { it }
        })?;
    }
    let (group, committer) = (GroupId::new(group), Committer::Transaction(producer, caller));
    let committed = handle.ask(move |groups, now, reply| {
        // The coordinator appends the markers too, so none comes between this check and the write.
        if log.transaction_status(producer.id, producer.epoch).guard == status.guard {
            groups.commit(&group, committer, commits, now, reply);
        } else {
            reply.send(Err(ErrorCode::CoordinatorLoadInProgress));
        }
    });
    committed.await
}
