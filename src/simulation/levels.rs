//! The level at which a run begins, and the rolling restart that raises it.

use std::rc::Rc;

use zurau_wire::protocol::InterBrokerVersion;

use super::faults;
use super::scheduler::{random, sleep};
use super::world::World;

#[derive(Clone, Copy, Debug)]
pub struct Levels {
    pub first: InterBrokerVersion,
    pub last: InterBrokerVersion,
}

impl Levels {
    /// A quarter of the seeds each: the default level, the newest, every level in turn, and a raise
    /// to the newest, half of the time from the default.
    pub fn of(seed: u64) -> Self {
        let (default, newest) = (InterBrokerVersion::default(), InterBrokerVersion::NEWEST);
        let all = InterBrokerVersion::ALL;
        let in_turn = |turn: u64| all[turn as usize % all.len()];
        match seed % 8 {
            0 | 4 => Self::only(default),
            1 | 5 => Self::only(newest),
            2 | 6 => Self::only(in_turn(seed / 4)),
            3 => Self { first: default, last: newest },
            _ => Self { first: in_turn(seed / 8), last: newest },
        }
    }

    pub fn only(level: InterBrokerVersion) -> Self {
        Self { first: level, last: level }
    }
}

/// Restarts one broker after another at the last level, whatever the faults are doing meanwhile.
pub async fn raise(world: Rc<World>) {
    let level = world.scenario.levels.last;
    for (&id, host) in world.hosts.iter().filter(|(_, host)| host.level.get() != level) {
        sleep(random(1..=800)).await;
        host.level.set(level);
        world.note("level raised", format_args!("of {id} to {level}"));
        if let Some(broker) = world.broker(id) {
            faults::restart_cleanly(broker, random(1..=100));
        }
        while world.broker(id).is_none_or(|broker| broker.level != level) {
            sleep(20).await;
        }
    }
}
