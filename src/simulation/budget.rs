//! The budget within which nothing committed may be lost.
//!
//! One broker at a time may lose records, and only while others hold them. Kafka 2.4's protocol
//! leaves three windows in which even that is too much. They open only after the fault has struck,
//! so a run that meets one is counted and ends there.

use zurau_wire::ids::{BrokerId, TopicPartition};
use zurau_zk::{PartitionState, Zxid};

use super::checks::holds_all_committed;
use super::network::Node;
use super::world::World;
use super::zookeeper::Znodes;

pub const VOID: &str = "run past the budget";

/// A fetch, with what the real one cannot tell: which state of the follower's disk it speaks of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Evidence {
    pub follower: BrokerId,
    lost_at: Zxid,
}

impl Evidence {
    pub fn of(world: &World, follower: BrokerId) -> Self {
        Self { follower, lost_at: world.hosts[&follower].lost_at.get() }
    }
}

/// Whether every other broker is in good standing, and each ISR has one of them.
pub fn others_hold_everything(world: &World, victim: BrokerId) -> bool {
    let znodes = world.zookeeper.read();
    let is_sound = |&id: &BrokerId| {
        znodes.hears_from(id)
            && !world.network.is_cut(Node::Broker(id), Node::Zookeeper)
            && world.broker(id).is_some_and(|broker| broker.is_in_good_standing(&znodes))
    };
    world.hosts.keys().filter(|&&id| id != victim).all(is_sound)
        && znodes.states.values().all(|(state, _)| state.value.isr != [victim])
}

pub fn has_recovered(world: &World, id: BrokerId) -> bool {
    let znodes = world.zookeeper.read();
    world.broker(id).is_some_and(|broker| broker.is_in_good_standing(&znodes))
        && znodes.states.iter().all(|(partition, (state, _))| {
            !state.value.isr.contains(&id) || holds_all_committed(world, id, partition)
        })
}

/// A follower lost records between its fetch and the ISR write that this caused.
pub fn admitted(world: &World, id: &TopicPartition, isr: &[BrokerId], evidence: Evidence) {
    let follower = evidence.follower;
    if isr.contains(&follower)
        && evidence != Evidence::of(world, follower)
        && !holds_all_committed(world, follower, id)
    {
        void(world, "admitted on a fetch from before its loss");
    }
}

/// An ISR shrank to the broker that has lost records.
pub fn written(world: &World, state: &PartitionState, is_whole: impl Fn(BrokerId) -> bool) {
    if world.amnesiac.get().is_some_and(|it| state.isr == [it] && !is_whole(it)) {
        void(world, "left as the last of an ISR");
    }
}

/// A new controller tells a restart by a registration that is later than the partition's state. A
/// write that fell between that registration and the change of controller hides it.
pub fn taken_over(world: &World, znodes: &Znodes) {
    let Some(amnesiac) = world.amnesiac.get() else { return };
    let Some((registration, _)) = znodes.brokers.get(&amnesiac) else { return };
    let is_hidden = znodes.states.iter().any(|(id, (state, written))| {
        registration.epoch.began_after(world.hosts[&amnesiac].lost_at.get())
            && !registration.epoch.began_after(*written)
            && state.value.isr.contains(&amnesiac)
            && !holds_all_committed(world, amnesiac, id)
    });
    if is_hidden {
        void(world, "its restart is hidden from a new controller");
    }
}

fn void(world: &World, cause: &str) {
    if !world.is_void.replace(true) {
        world.note(VOID, format_args!("{cause}"));
    }
}
