//! What brokers ask of the controller from level 2.7 on: AlterPartition and AllocateProducerIds.
//! Both are served at every level, because during a rolling restart a broker may be at a higher
//! level than the controller.

use kafka_protocol::messages::{
    AllocateProducerIdsRequest, AllocateProducerIdsResponse, AlterPartitionRequest,
    AlterPartitionResponse, alter_partition_request as request,
    alter_partition_response as response,
};
use zurau_wire::ids::{
    BrokerEpoch, BrokerId, LeaderEpoch, ProducerId, TopicId, TopicName, ZkVersion,
};
use zurau_wire::protocol::{ErrorCode, Wire, code, since};
use zurau_wire::security::acl::{Operation, Resource};
use zurau_zk::Versioned;

use crate::controller::machine::{INELIGIBLE_REPLICA, IsrOutcome, IsrProposal, ProposedTopic};
use crate::controller::{Refusal, tagged_fields};
use crate::server::routes::{Route, route};
use crate::server::{Broker, Call};

pub const ROUTES: &[Route] = &[
    route!(AlterPartitionRequest => alter_partition),
    route!(AllocateProducerIdsRequest => allocate_producer_ids),
];

async fn alter_partition(
    broker: &Broker,
    call: &Call,
    request: AlterPartitionRequest,
) -> AlterPartitionResponse {
    let topics = alter(broker, call, request).await;
    (AlterPartitionResponse::default().with_error_code(code(&topics)))
        .with_topics(topics.unwrap_or_default())
}

async fn alter(
    broker: &Broker,
    call: &Call,
    request: AlterPartitionRequest,
) -> Result<Vec<response::TopicData>, ErrorCode> {
    broker.authorize(call, Operation::ClusterAction, Resource::Cluster)?;

    let (mut proposals, mut malformed) = (Vec::new(), Vec::new());
    for topic in &request.topics {
        for partition in &topic.partitions {
            malformed.push(proposal(call.version, topic, partition).map(|it| proposals.push(it)));
        }
    }
    let (leader, epoch) = (BrokerId(request.broker_id.0), BrokerEpoch(request.broker_epoch));
    let outcomes = broker.controller.alter_partitions(leader, epoch, proposals).await;
    let mut outcomes = (outcomes.map_err(|refusal| match refusal {
        Refusal::NotController => ErrorCode::NotController,
        _ => ErrorCode::StaleBrokerEpoch,
    }))?
    .into_iter();
    let mut outcomes = (malformed.into_iter())
        .map(|parsed| parsed.and_then(|()| outcomes.next().expect("each proposal has one")));
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(asked, outcome)| {
            answer(call.version, outcome).with_partition_index(asked.partition_index)
        });
        response::TopicData::default()
            .with_partitions(partitions.collect())
            .with_topic_name(topic.topic_name)
            .with_topic_id(topic.topic_id)
    });
    Ok(topics.collect())
}

fn proposal(
    version: i16,
    topic: &request::TopicData,
    asked: &request::PartitionData,
) -> Result<IsrProposal, ErrorCode> {
    let named = if version >= since::ALTER_PARTITION_TOPIC_IDS {
        ProposedTopic::Id(TopicId::known(topic.topic_id).ok_or(ErrorCode::UnknownTopicId)?)
    } else {
        let name = TopicName::new(&topic.topic_name);
        ProposedTopic::Name(name.map_err(|_| ErrorCode::UnknownTopicOrPartition)?)
    };
    let is_recovering = match asked.leader_recovery_state {
        0 => false,
        1 => true,
        _ => return Err(ErrorCode::InvalidRequest),
    };
    // Each version has only one of the two lists.
    let with_epochs = (asked.new_isr_with_epochs.iter())
        .map(|it| (BrokerId(it.broker_id.0), BrokerEpoch::known(it.broker_epoch)));
    Ok(IsrProposal {
        topic: named,
        partition: asked.partition_index,
        incarnation: tagged_fields::incarnation(&topic.unknown_tagged_fields),
        leader_epoch: LeaderEpoch(asked.leader_epoch),
        version: ZkVersion(asked.partition_epoch),
        isr: asked.new_isr.iter().map(|id| (BrokerId(id.0), None)).chain(with_epochs).collect(),
        is_recovering,
    })
}

fn answer(version: i16, outcome: IsrOutcome) -> response::PartitionData {
    let answer = response::PartitionData::default();
    match outcome {
        Ok(Versioned { value: state, version }) => answer
            .with_leader_id(state.leader.unwrap_or(BrokerId::NONE).wire())
            .with_leader_epoch(state.leader_epoch.0)
            .with_isr(state.isr.wire())
            .with_leader_recovery_state(state.is_recovering.into())
            .with_partition_epoch(version.0),
        // The code came with the version that has topic ids.
        Err(INELIGIBLE_REPLICA) if version < since::ALTER_PARTITION_TOPIC_IDS => {
            answer.with_error_code(ErrorCode::OperationNotAttempted.code())
        }
        Err(error) => answer.with_error_code(error.code()),
    }
}

async fn allocate_producer_ids(
    broker: &Broker,
    call: &Call,
    request: AllocateProducerIdsRequest,
) -> AllocateProducerIdsResponse {
    let response = AllocateProducerIdsResponse::default();
    if let Err(denied) = broker.authorize(call, Operation::ClusterAction, Resource::Cluster) {
        return response.with_error_code(denied.code());
    }

    let (asker, epoch) = (BrokerId(request.broker_id.0), BrokerEpoch(request.broker_epoch));
    let error = match broker.controller.allocate_producer_ids(asker, epoch).await {
        Ok(block) => {
            return response
                .with_producer_id_start(ProducerId(*block.start()).wire())
                .with_producer_id_len(block.count() as i32);
        }
        Err(Refusal::NotController) => ErrorCode::NotController,
        Err(Refusal::UnknownBroker(_)) => ErrorCode::BrokerIdNotRegistered,
        Err(Refusal::StaleBrokerEpoch) => ErrorCode::StaleBrokerEpoch,
        Err(_) => ErrorCode::UnknownServerError,
    };
    response.with_error_code(error.code())
}
