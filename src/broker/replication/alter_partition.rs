//! Sends a leader's ISR changes to the controller, at whichever version the two have in common.

use std::collections::HashMap;

use indexmap::IndexMap;
use kafka_protocol::messages::alter_partition_request::{BrokerState, PartitionData, TopicData};
use kafka_protocol::messages::{AlterPartitionRequest, AlterPartitionResponse};
use zurau_wire::ids::{BrokerEpoch, BrokerId, LeaderEpoch, TopicId, ZkVersion};
use zurau_wire::protocol::{ErrorCode, Wire, broker_ids, outcome, since};
use zurau_zk::{PartitionState, Versioned};

use super::platform::IsrChangeRequest;
use super::rules::alter_partition::ControllerAnswer;
use crate::controller::{ControllerClient, tagged_fields};

/// `sender` is this broker, with its registration.
pub async fn send(
    controller: &ControllerClient,
    sender: (BrokerId, BrokerEpoch),
    changes: &[IsrChangeRequest],
) -> Result<Vec<ControllerAnswer>, String> {
    let all_have_ids = changes.iter().all(|it| it.topic_id.is_some());
    let newest = if all_have_ids { i16::MAX } else { since::ALTER_PARTITION_TOPIC_IDS - 1 };
    let answered =
        controller.call_at_most(newest, |version| request(version, sender, changes)).await;
    let (version, response) = answered.map_err(|error| error.to_string())?;
    Ok(answers(version, &response, changes))
}

fn request(
    version: i16,
    (me, epoch): (BrokerId, BrokerEpoch),
    changes: &[IsrChangeRequest],
) -> AlterPartitionRequest {
    let mut topics = IndexMap::new();
    for IsrChangeRequest { partition: id, topic_id, incarnation, change } in changes {
        // The leader recovery state keeps its default, which is that the leader has recovered.
        let mut partition = PartitionData::default()
            .with_partition_index(id.partition)
            .with_leader_epoch(change.epoch.0)
            .with_partition_epoch(change.version.0);
        if version >= since::ALTER_PARTITION_BROKER_EPOCHS {
            let members = change.members().map(|(id, epoch)| {
                let epoch = epoch.unwrap_or(BrokerEpoch::NONE);
                BrokerState::default().with_broker_id(id.wire()).with_broker_epoch(epoch.0)
            });
            partition.new_isr_with_epochs = members.collect();
        } else {
            partition.new_isr = change.isr.wire();
        }
        // The encoder takes the name or the id, whichever the version has.
        let topic = topics.entry((&id.topic, topic_id, incarnation.zxid)).or_insert_with(|| {
            TopicData::default()
                .with_topic_name(id.topic.wire())
                .with_topic_id(TopicId::or_nil(*topic_id))
                .with_unknown_tagged_fields(tagged_fields::with_incarnation(*incarnation))
        });
        topic.partitions.push(partition);
    }
    AlterPartitionRequest::default()
        .with_broker_id(me.wire())
        .with_broker_epoch(epoch.0)
        .with_topics(topics.into_values().collect())
}

/// In the order of the changes, which a Java controller does not keep.
fn answers(
    version: i16,
    response: &AlterPartitionResponse,
    changes: &[IsrChangeRequest],
) -> Vec<ControllerAnswer> {
    let mut found = HashMap::new();
    for topic in &response.topics {
        let (name, id) = (topic.topic_name.as_str(), TopicId::known(topic.topic_id));
        found.extend(topic.partitions.iter().map(|it| ((name, id, it.partition_index), it)));
    }
    let answer = |IsrChangeRequest { partition: id, topic_id, change, .. }: &IsrChangeRequest| {
        outcome(response.error_code)?;
        let key = if version >= since::ALTER_PARTITION_TOPIC_IDS {
            ("", *topic_id, id.partition)
        } else {
            (id.topic.as_str(), None, id.partition)
        };
        let data = found.get(&key).ok_or(ErrorCode::UnknownTopicOrPartition)?;
        outcome(data.error_code)?;
        let value = PartitionState {
            leader: BrokerId::known(data.leader_id.0),
            leader_epoch: LeaderEpoch(data.leader_epoch),
            isr: broker_ids(&data.isr),
            ..change.as_write(id).state
        };
        Ok(Versioned { value, version: ZkVersion(data.partition_epoch) })
    };
    changes.iter().map(answer).collect()
}
