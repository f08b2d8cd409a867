//! The one limit on faults: no protocol can keep a record whose last copy is destroyed.
//!
//! Any number of brokers may lose pages or disks, at any time. Only a log that is the last copy of
//! a committed record is spared. In the scratch topic not even that is, and the checks start
//! afresh.

use zurau_wire::ids::{BrokerId, TopicPartition};

use super::checks::{holds_all_committed, is_in_doubt};
use super::world::World;

/// Whether a fault that strikes the victim's disk must leave this log as it is.
pub fn spares(world: &World, victim: BrokerId, id: &TopicPartition) -> bool {
    if has_other_copy(world, victim, id) {
        return false;
    } else if id.topic == world.topics.scratch {
        world.note("last copy destroyed", format_args!("of {id} on {victim}"));
        world.ledgers.give_up(id);
        return false;
    }
    world.note("last copy spared", format_args!("of {id} on {victim}"));
    true
}

/// A copy that a reassignment may delete does not count. Cancelling one deletes the replicas that
/// it was adding. Ending one deletes all but the new replicas, of which one must therefore be
/// sound.
fn has_other_copy(world: &World, victim: BrokerId, id: &TopicPartition) -> bool {
    let znodes = world.zookeeper.read();
    let topic = znodes.assignments.get(&id.topic);
    let Some(assignment) = topic.and_then(|it| it.value.get(&id.partition)) else { return true };
    let holds = |&broker: &BrokerId| broker != victim && holds_all_committed(world, broker, id);
    let has_lost = |&broker: &BrokerId| {
        broker != victim
            && is_in_doubt(world, broker, id)
            && !holds_all_committed(world, broker, id)
    };
    assignment.origin().iter().any(holds)
        && !(world.has_reassignments && assignment.replicas.iter().any(has_lost))
}
