//! What a healed cluster must come to.

use std::collections::BTreeSet;

use kafka_protocol::messages::LeaderAndIsrRequest;
use zurau_wire::ids::TopicPartition;
use zurau_wire::protocol::since::LEADER_AND_ISR_TOPIC_IDS;
use zurau_zk::ReplicaAssignment;

use super::{Anomaly, holds_all_committed};
use crate::scheduler::{Millis, now, sleep};
use crate::world::World;

macro_rules! require {
    ($condition:expr, $($complaint:tt)*) => {
        if !$condition {
            return Err(format!($($complaint)*));
        }
    };
}

pub async fn comes_to_rest(world: &World, patience: Millis) {
    let deadline = now() + patience;
    while let Err(complaint) = unrest(world) {
        if now() > deadline {
            return world.fail(Anomaly::Stuck, complaint);
        }
        sleep(100).await;
    }
}

/// The first thing found that is not yet as it should be.
pub fn unrest(world: &World) -> Result<(), String> {
    let znodes = world.zookeeper.read();
    let controllers = world.brokers().filter(|broker| broker.is_controller()).count();
    require!(controllers == 1, "{controllers} controllers act");
    require!(znodes.deletions.is_empty(), "a deletion does not end");
    require!(znodes.plan.is_none(), "a plan does not end");
    let mut partitions = BTreeSet::new();
    for &id in world.hosts.keys() {
        let is_back = world.broker(id).is_some_and(|broker| broker.is_in_good_standing(&znodes));
        require!(is_back, "broker {id} is not back");
    }
    for (topic, assignment) in &znodes.assignments {
        for (&index, assignment) in &assignment.value {
            partition_at_rest(world, &topic.partition(index), assignment)?;
            partitions.insert(topic.partition(index));
        }
    }
    for broker in world.brokers() {
        let known: usize = broker.metadata.view().topics.values().map(|topic| topic.len()).sum();
        require!(known == partitions.len(), "broker {} names a deleted partition", broker.id);
        for replica in broker.replicas.all() {
            let (id, is_idle) = (replica.id(), replica.inspect(|it| it.is_idle()));
            let is_member = znodes.state(id).is_some_and(|it| it.value.isr.contains(&broker.id));
            require!(is_member || is_idle, "broker {} still serves {id}", broker.id);
        }
    }
    Ok(())
}

fn partition_at_rest(
    world: &World,
    id: &TopicPartition,
    assignment: &ReplicaAssignment,
) -> Result<(), String> {
    let znodes = world.zookeeper.read();
    let state = &znodes.state(id).ok_or_else(|| format!("{id} has no state"))?.value;
    let is_full = BTreeSet::from_iter(&state.isr) == BTreeSet::from_iter(&assignment.replicas);
    require!(is_full && !assignment.is_moving(), "{id} has {assignment:?} and {state:?}");
    require!(state.leader.is_some(), "{id} has no leader");
    for broker in world.brokers() {
        let (me, view) = (broker.id, broker.metadata.view());
        let told = view.partition(&id.topic, id.partition);
        let is_current = told.is_some_and(|it| {
            (it.leader, &it.isr, &it.replicas) == (state.leader, &state.isr, &assignment.replicas)
        });
        require!(is_current, "broker {me} has {told:?} for {id}, which is {state:?}");
        if !state.isr.contains(&me) {
            continue;
        }
        let replica = broker.replicas.get(id).map_err(|_| format!("broker {me} lacks {id}"))?;
        let has_role = replica.inspect(|it| it.epoch() == state.leader_epoch && !it.is_idle())
            && broker.leads(id).is_some() == (state.leader == Some(me));
        require!(has_role, "broker {me} has not taken its role in {id}, which is {state:?}");
        let is_told = broker.level.version_of::<LeaderAndIsrRequest>() >= LEADER_AND_ISR_TOPIC_IDS;
        let topic_id = znodes.topic(&id.topic).and_then(|topic| topic.id).filter(|_| is_told);
        let has_id = topic_id.is_some() == is_told
            && [view.topic_id(&id.topic), replica.log().topic_id.get()] == [topic_id; 2];
        require!(has_id, "broker {me} does not know {id} by its topic's id, {topic_id:?}");
        let log = replica.log().contents.borrow();
        let is_level = log.high_watermark == log.end() && holds_all_committed(world, me, id);
        require!(is_level, "{id} on broker {me} is not level with the others");
        require!(!replica.log().is_in_doubt.get(), "{id} on broker {me} stays in doubt");
        require!(log.producers.first_unstable().is_none(), "a transaction hangs in {id}");
    }
    Ok(())
}
